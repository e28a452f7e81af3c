"""Branches and loops over nested nets.

Each runs in the fastest of three ways that its nets allow: compiled, with jumps; planned for the path that the values
take, if shapes depend on that path; or from Python, if a nested operator runs there.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from netbuilder import graph as g
from netbuilder.errors import ArgumentError, NetBuilderError, ShapeError
from netbuilder.graph import Tensor
from netbuilder.ops.registry import OpContext, operator
from netbuilder.proto.caffe2_pb2 import NetDef

Blobs = dict[str, Any]


def inputs_with_gradient(count: int, arguments: Mapping[str, Any]) -> list[int]:
    """All but the inputs that the recorder listed in `no_gradient`, such as labels and lengths."""
    return [place for place in range(count) if place not in arguments.get("no_gradient", ())]


def _after_the_condition(count: int, arguments: Mapping[str, Any]) -> list[int]:
    return [place for place in inputs_with_gradient(count, arguments) if place]


def run_nested(op: OpContext, net: NetDef, blobs: Blobs, iteration: Tensor | int = 0, certain: bool = True) -> Blobs:
    """`blobs` and all that `net` writes, as tensors or, on the host, as arrays."""
    return op.run(net, blobs) if op.on_host else op.expand(net, blobs, iteration=iteration, certain=certain)


def _outer(op: OpContext, blobs: Blobs) -> Blobs:
    """Without the blobs that belong to a nested net alone."""
    return {name: blobs[name] for name in (*op.inputs, *op.outputs) if name in blobs}


def _condition(op: OpContext, value: Any) -> Any:
    if getattr(value, "dtype", None) != np.dtype(bool) or value.size != 1:
        found = f"{value.dtype} {value.shape}" if hasattr(value, "dtype") else type(value).__name__
        raise ShapeError(f"The condition {op.inputs[0]!r} must be a single boolean, not {found}.")
    return value


def _holds(op: OpContext, condition: Any, obstacle: NetBuilderError | None) -> bool:
    """The condition's value, since `obstacle` stood in the way of compiling. Inside a loop there may be none."""
    try:
        return bool(op.value(condition).item())
    except ShapeError as error:
        raise obstacle or error from None


def _pull_back(op: OpContext, seeds: Sequence[Any], inner: Mapping[str, str]) -> list[Any]:
    """On the host: the gradients of the inputs, through the nested runs of the forward operator from last to first."""
    found = {inner.get(name, name): seed for name, seed in zip(op.outputs, seeds, strict=True)}
    for pull_back in reversed(op.pullbacks):
        found = pull_back(found)
    return [found.pop(inner.get(name, name), None) for name in op.inputs]


def _gradient(inputs: Sequence[Any], outputs: Sequence[Any], seeds: Sequence[Any], *, op: OpContext, **_: Any) -> Any:
    return _pull_back(op, seeds, {})


@operator("If", outputs=0, differentiable=_after_the_condition, gradient=_gradient, ignored=("no_gradient",))
def branch(
    condition: Tensor,
    *inputs: Tensor,
    then_net: NetDef,
    else_net: NetDef | None = None,
    own_scope: bool = False,
    op: OpContext,
) -> list[Tensor | None]:
    """Runs `then_net` if the single boolean holds, and else `else_net`. Record it with `ops.IfNet` or `brew.cond`.

    Without `own_scope`, the nets share all blobs with the net around them, listed or not.
    """
    blobs = dict(zip(op.inputs, (_condition(op, condition), *inputs), strict=True))

    def take(net: NetDef | None, certain: bool) -> list[Any]:
        after = blobs if net is None else run_nested(op, net, blobs, certain=certain)
        if not certain and (unset := [name for name in op.outputs if name not in after]):
            raise ShapeError(f"only one branch writes {unset[0]!r}. Give it a value first, and list it as an input")
        return [after.get(name) for name in op.outputs]

    obstacle = None
    if not (op.on_host or condition.is_static):
        try:
            return list(g.cond(condition, lambda: take(then_net, False), lambda: take(else_net, False)))
        except NetBuilderError as error:
            obstacle = error
    return take(then_net if _holds(op, condition, obstacle) else else_net, True)


@operator("While", outputs=0, differentiable=_after_the_condition, gradient=_gradient, ignored=("no_gradient",))
def loop(
    condition: Tensor,
    *inputs: Tensor,
    loop_net: NetDef,
    cond_net: NetDef | None = None,
    own_scope: bool = False,
    op: OpContext,
) -> list[Tensor | None]:
    """Runs `loop_net` while the single boolean holds; `cond_net` runs before each test of it.

    Record it with `ops.WhileNet` or `brew.loop`. `own_scope` is as for If.
    """

    def test(blobs: Blobs, trip: Tensor | int, certain: bool) -> Blobs:
        after = blobs if cond_net is None else _outer(op, run_nested(op, cond_net, blobs, 2 * trip, certain))
        _condition(op, after[op.inputs[0]])
        return after

    def turn(blobs: Blobs, trip: Tensor | int, certain: bool) -> Blobs:
        return test(_outer(op, run_nested(op, loop_net, blobs, 2 * trip + 1, certain)), trip + 1, certain)

    blobs, trip = test(dict(zip(op.inputs, (condition, *inputs), strict=True)), 0, True), 0
    while True:
        obstacle = None
        if not op.on_host:
            try:
                blobs = _compiled_loop(op, turn, blobs, trip)
                break
            except NetBuilderError as error:
                obstacle = error
        # Shapes often settle after a trip or two, and the rest of the loop is then compiled.
        if not _holds(op, blobs[op.inputs[0]], obstacle):
            break
        blobs, trip = turn(blobs, trip, True), trip + 1
    return [blobs.get(name) for name in op.outputs]


def _compiled_loop(op: OpContext, turn: Callable[[Blobs, Tensor, bool], Blobs], blobs: Blobs, trip: int) -> Blobs:
    names = list(dict.fromkeys([op.inputs[0], *op.outputs]))
    if unset := [name for name in names if name not in blobs]:
        raise ShapeError(f"{unset[0]!r} has no value before the loop. Give it one, and list it as an input")

    def step(trip: Tensor, *state: Tensor) -> list[Tensor]:
        after = turn({**blobs, **dict(zip(names, state, strict=True))}, trip, False)
        return [trip + 1, *(after[name] for name in names)]

    start = [g.constant(trip, np.int64), *(blobs[name] for name in names)]
    final = g.while_loop(lambda trip, condition, *_: condition, step, start)
    return dict(zip(names, final[1:], strict=True))


def _inner_names(op: OpContext, inner_blobs: Sequence[str], outer_blobs_idx: Sequence[int]) -> dict[str, str]:
    outer = list(dict.fromkeys([*op.inputs[:-1], *op.outputs[:-1]]))
    if len(inner_blobs) != len(outer_blobs_idx) or sorted(outer_blobs_idx) != list(range(len(outer))):
        raise ArgumentError(f"inner_blobs and outer_blobs_idx must give each of {outer} one inner name.")
    if len(set(inner_blobs)) != len(inner_blobs):
        raise ArgumentError(f"inner_blobs names a blob twice: {list(inner_blobs)}.")
    return {outer[place]: name for name, place in zip(inner_blobs, outer_blobs_idx, strict=True)}


def _do_gradient(
    inputs: Sequence[Any], outputs: Sequence[Any], seeds: Sequence[Any], *, op: OpContext, **arguments: Any
) -> Any:
    names = _inner_names(op, arguments.get("inner_blobs", ()), arguments.get("outer_blobs_idx", ()))
    return _pull_back(op, seeds, names)


@operator(
    "Do",
    differentiable=lambda count, arguments: range(count - 1),
    gradient=_do_gradient,
    ignored=("copy_external_blobs", "saved_fwd_blobs"),
    refused={"reuse_workspace": 0},
)
def do(
    first: Tensor,
    *rest: Tensor,
    net: NetDef,
    inner_blobs: Sequence[str] = (),
    outer_blobs_idx: Sequence[int] = (),
    op: OpContext,
) -> list[Tensor | None]:
    """Runs `net` on blobs of its own, of which `inner_blobs` stand for the inputs and outputs.

    The last input and the last output are a blob from CreateScope.
    """
    *inputs, scope = first, *rest
    if op.inputs[-1:] != op.outputs[-1:]:
        raise ArgumentError("The last input and the last output must be the same blob, from CreateScope.")
    inner = _inner_names(op, inner_blobs, outer_blobs_idx)
    after = run_nested(op, net, {inner[name]: x for name, x in zip(op.inputs, inputs, strict=False)})
    return [*(after.get(inner[name]) for name in op.outputs[:-1]), scope]


@operator("CreateScope", differentiable=False)
def create_scope() -> Tensor:
    """The last input of Do. It holds nothing, since a nested net's own blobs need no place between runs."""
    return g.constant(0, np.int32)

"""Turns instructions into tensors by calling their bodies. Nothing here has an effect."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from netbuilder import graph as g
from netbuilder.errors import ArgumentError, ShapeError
from netbuilder.execution import reporting
from netbuilder.execution.instructions import Instruction, is_hidden, visible
from netbuilder.execution.linking import instructions_of
from netbuilder.execution.templates import Templates
from netbuilder.graph import Tensor
from netbuilder.graph.autodiff import operator_body
from netbuilder.ops.derived import Derivation
from netbuilder.proto.caffe2_pb2 import NetDef


@dataclass(frozen=True)
class Mode:
    """How instructions are expanded."""

    training: bool = True
    key: Tensor | int = 0
    """The random key of this run; each operator derives its own from it."""
    first_row: Tensor | int = 0
    value_of: Callable[[Tensor], np.ndarray] | None = None
    """Gives the value of a tensor that decides a shape and is not constant."""
    count: Tensor | int = 0
    """The number of this run, for operators that have a seed of their own."""
    declared: dict[str, tuple[int, str, int]] | None = None
    """If given, inputs that share the name of a size must agree. It gets the size, input and axis of each name."""


class Context:
    """The part of `OpContext` that is the same for tensors and on the host."""

    padded = False

    def __init__(self, instruction: Instruction, mode: Mode) -> None:
        self.instruction, self.mode = instruction, mode
        self.type = instruction.schema.name
        self.inputs, self.outputs = instruction.recorded
        self.training, self.first_row = mode.training and not instruction.is_frozen, mode.first_row
        self.on_host = instruction.host
        self.is_particular = False
        """Whether the body has asked for what differs between instructions that look alike."""

    @property
    def key(self) -> Tensor:
        self.is_particular = True
        if self.instruction.stream is None:
            raise ArgumentError("it needs the random numbers of its forward operator. Run both in one net")
        if self.instruction.seed is not None:
            return g.random_key(self.instruction.seed, self.mode.count)
        return g.random_key(self.mode.key, self.instruction.stream)

    def value(self, tensor: Any) -> np.ndarray:
        value = g.static_value(tensor) if isinstance(tensor, Tensor) else np.asarray(tensor)
        if value is not None:
            return value
        if self.mode.value_of is None:
            raise ShapeError("a shape depends on the values of an input, which are not known here")
        self.is_particular = True
        return self.mode.value_of(tensor)

    def instructions_of(self, net: Any) -> list[Instruction]:
        net = net if isinstance(net, NetDef) else net.Proto()
        return self.instruction.nested[id(net)] if id(net) in self.instruction.nested else instructions_of(net.op)

    def expand(
        self,
        net: Any,
        blobs: Mapping[str, Tensor],
        *,
        iteration: Tensor | int = 0,
        certain: bool = True,
        same_draws: bool = False,
    ) -> dict[str, Tensor]:
        self.is_particular = True
        mode = dataclasses.replace(
            self.mode,
            key=g.random_key(self.mode.key if self.instruction.stream is None else self.key, iteration),
            count=g.random_key(self.mode.count, iteration),
            value_of=self.mode.value_of if certain else None,
            declared=None,
        )
        if same_draws:
            mode = dataclasses.replace(mode, key=self.mode.key, count=self.mode.count)
        instructions = self.instructions_of(net)
        if self.instruction.stream is None:
            instructions = [dataclasses.replace(instruction, stream=None) for instruction in instructions]
        return {name: x for name, x in expand(instructions, blobs, mode).items() if not is_hidden(name)}

    def call(self, function: Callable[..., Any], *inputs: Any) -> list[Any]:
        """The results of the body, or of its gradient, as a list."""
        extra = {"op": self} if self.instruction.schema.takes_context else {}
        with operator_body():
            results = function(*inputs, **self.instruction.keywords, **extra)
        return [] if results is None else list(results) if isinstance(results, tuple | list) else [results]

    def forward(self, inputs: Sequence[Any]) -> list[Any]:
        """One value for each recorded output."""
        results = self.call(self.instruction.schema.body, *inputs)
        if len(results) < len(self.outputs):
            raise ArgumentError(f"it names {len(self.outputs)} outputs, but has {len(results)}")
        return results[: len(self.outputs)]

    def written(self, results: Sequence[Any]) -> dict[str, Any]:
        """The results by name, without running state while training is off."""
        instruction = self.instruction
        frozen = () if self.training or instruction.derivation else instruction.schema.state
        pairs = enumerate(zip(instruction.outputs, results, strict=True))
        return {
            name: value
            for place, (name, value) in pairs
            if value is not None and not (place in frozen and self.outputs[place] in self.inputs)
        }


def expand(
    instructions: Iterable[Instruction],
    blobs: Mapping[str, Tensor],
    mode: Mode | None = None,
    templates: Templates | None = None,
) -> dict[str, Tensor]:
    """`blobs`, together with all that the instructions write. None of them may be a host instruction."""
    mode, blobs = mode or Mode(), dict(blobs)
    for instruction in instructions:
        if instruction.host:
            raise ArgumentError(
                f"{instruction}: this operator runs in Python, so it cannot be part of a compiled block."
            )
        for name in instruction.inputs:
            if name not in blobs:
                raise reporting.missing_input(instruction, name, blobs)
        inputs = [blobs[name] for name in instruction.inputs]
        try:
            with g.origin(instruction):
                written = _expand_one(Context(instruction, mode), inputs, templates)
        except reporting.BODY_FAULTS as error:
            reporting.raise_for_body(error, instruction, inputs)
        if mode.declared is not None and instruction.type == "Input":
            _require_declared_sizes(instruction, inputs[0], mode.declared)
        blobs.update(written)
    return blobs


def _require_declared_sizes(declaration: Instruction, x: Tensor, declared: dict[str, tuple[int, str, int]]) -> None:
    """A size of 1 would otherwise broadcast in silence."""
    own = declaration.recorded[0][0]
    for axis, (name, size) in enumerate(zip(declaration.keywords.get("shape", ()), x.shape, strict=True)):
        known, other, other_axis = declared.setdefault(name, (size, own, axis))
        if size != known:
            raise ShapeError(
                f"The inputs {other!r} and {own!r} are both declared with the size {name!r}, but it is {known} along "
                f"axis {other_axis} of the first and {size} along axis {axis} of the second. Make them agree, or "
                "declare two names if they may differ."
            )


def _results(op: Context, inputs: list[Tensor]) -> list[Tensor]:
    derivation = op.instruction.derivation
    return op.forward(inputs) if derivation is None else _derive(op, derivation, inputs)


def _expand_one(op: Context, inputs: list[Tensor], templates: Templates | None) -> dict[str, Tensor]:
    instruction = op.instruction
    written = op.written(templates.results(op, inputs, _results) if templates else _results(op, inputs))
    for name, value in written.items():
        if not isinstance(value, Tensor):
            raise ShapeError(f"its body gave {type(value).__name__} for {visible(name)!r}, not a Tensor")
    for name, recorded in zip(instruction.outputs, op.outputs, strict=False):
        if name not in written and recorded in op.inputs:
            written[name] = inputs[op.inputs.index(recorded)]
    return written


def _derive(op: Context, derivation: Derivation, given: list[Tensor]) -> list[Tensor]:
    """Expand the forward operator again, and differentiate it. The compiler merges the two expansions."""
    # Each input gets a node of its own: two may be one tensor, or one may be computed from another.
    inputs = [g.identity(x) if place in derivation.wanted else x for place, x in enumerate(given[: derivation.inputs])]
    results = op.forward(inputs)
    outputs = [results[place] for place in derivation.seeded]
    if unset := [op.outputs[place] for place in derivation.seeded if results[place] is None]:
        raise g.NoGradientError(f"it may leave {unset[0]!r} as it was, so it must list that blob as an input too")
    seeds = [
        _fitted(seed, output, op.outputs[place])
        for seed, output, place in zip(given[derivation.inputs :], outputs, derivation.seeded, strict=True)
    ]
    gradients = g.gradients(outputs, seeds, [inputs[place] for place in derivation.wanted])
    indices = op.instruction.schema.sparse_inputs(derivation.inputs, op.instruction.arguments)
    return [
        _rows(gradient, inputs[place], inputs[indices[place]])
        if place in derivation.sparse
        else g.dense(gradient, inputs[place])
        for place, gradient in zip(derivation.wanted, gradients, strict=True)
    ]


def _fitted(seed: Tensor, output: Tensor, name: str) -> Tensor:
    if seed.shape != output.shape and (seed.size, output.size) != (1, 1):
        raise ShapeError(f"{name!r} has the shape {output.shape}, but its gradient has {seed.shape}")
    return seed.reshape(output.shape).astype(output.dtype)


def _rows(gradient: g.Gradient, table: Tensor, indices: Tensor) -> Tensor:
    """The values of a sparse gradient: one row for each of `indices`."""
    shape = indices.shape + table.shape[1:]
    if gradient is None:
        return g.full(shape, 0, table.dtype)
    if not isinstance(gradient, g.Rows) or gradient.indices.size != indices.size:
        raise ShapeError("it declares a sparse gradient, but its body does not gather one row for each index")
    return gradient.values.reshape(shape)

"""Gradients as blobs of the forward pass, so that a loss may depend on them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from netbuilder.core.backward import IR
from netbuilder.core.blob import BlobReference, GradientSlice
from netbuilder.core.gradient_rules import backward_operator
from netbuilder.core.operators import CreateOperator
from netbuilder.graph import NoGradientError
from netbuilder.ops import derived, registry
from netbuilder.proto.caffe2_pb2 import NetDef, OperatorDef, Role
from netbuilder.proto.values import nested_operators

if TYPE_CHECKING:
    from netbuilder.core.net import Net


def record_derivative(net: Net, y: str, x: str, name: Any) -> BlobReference:
    """Record the gradient of the sum of `y` by `x` as the blob `name`."""
    import networkx as nx

    flow = net.graph
    x_writer, y_writer = (_last_writer(net, blob, len(flow)) for blob in (x, y))
    readers = {place for place in flow if place > x_writer and x in flow.nodes[place]["op"].input}
    after_x = {place for layer in nx.bfs_layers(flow, list(readers)) for place in layer}
    path = sorted(after_x & {y_writer, *nx.ancestors(flow, y_writer)}) if y_writer in after_x else []
    forward = [net.Proto().op[place] for place in path]
    backward, gradients = IR(forward).GetBackwardPass([y], wrt=[x])
    if not path or x not in gradients:
        raise NoGradientError(
            f"{y!r} has no gradient by {x!r}: it is not computed from that blob, or only through operators that pass "
            "no gradient on, such as StopGradient, a comparison or the labels of a loss."
        )
    result = gradients[BlobReference(x)]
    if isinstance(result, GradientSlice):
        backward.append(backward_operator(None, "DensifyGradientSlice", [*map(str, result), x], [x + "_grad"]))
        result = BlobReference(x + "_grad")
    inputs, arguments = _packed(net, path, backward, str(result), len(flow))
    return net.BrewDerivative(inputs, name, **arguments)


def move_gradients_forward(net: Net, losses: Iterable[str]) -> None:
    """Where `losses` are computed from an earlier backward pass, make them read a `BrewDerivative` of it instead."""
    import networkx as nx

    operators, flow = net.Proto().op, net.graph
    ends = {_last_writer(net, loss, len(flow)) for loss in losses} - {-1}
    backward = {place for place, op in enumerate(operators) if op.role is Role.BACKWARD}
    forward = flow.subgraph(place for place, op in enumerate(operators) if op.role is Role.FORWARD)
    needed = {place for end in ends & set(forward) for place in (end, *nx.ancestors(forward, end))}
    # From the back, so that an insertion moves no place that is still to come.
    for reader in sorted(needed, reverse=True):
        made = {}
        for writer in backward.intersection(flow.predecessors(reader)):
            chain = {writer, *nx.ancestors(flow.subgraph(backward), writer)}
            twins = {place for place in range(writer) for each in chain if _is_twin(operators[place], operators[each])}
            for blob, _ in flow.edges[writer, reader]["blobs"]:
                inputs, arguments = _packed(net, sorted(chain | twins), [], blob, reader)
                made[blob] = CreateOperator("BrewDerivative", inputs, net.NextBlob(blob + "_value"), **arguments)
        reads = operators[reader].input
        reads[:] = [made[name].output[0] if name in made else name for name in reads]
        for op in made.values():
            net.insert_op_at_idx(op, reader)


def _is_twin(op: OperatorDef, gradient: OperatorDef) -> bool:
    blobs = [*op.input, *op.output]
    return gradient.type == op.type + derived.SUFFIX and list(gradient.input)[: len(blobs)] == blobs


def _last_writer(net: Net, blob: str, before: int) -> int:
    return next((place for place in reversed(range(before)) if blob in net.Proto().op[place].output), -1)


def _packed(
    net: Net, places: Sequence[int], backward: Sequence[OperatorDef], result: str, at: int
) -> tuple[list[BlobReference], dict[str, Any]]:
    """The inputs and arguments of an operator at the place `at` that repeats `places`, and then runs `backward`."""
    operators, repeated = net.Proto().op, set(places)
    left_out = {tuple(op.output): place for place, op in reversed(list(enumerate(operators))) if place not in repeated}
    inputs: dict[str, None] = {}
    written: set[str] = set()
    for place in places:
        op = operators[place]
        _require_repeatable(op, has_namesake=left_out.get(tuple(op.output), at) < place)
        state = [op.output[each] for each in getattr(registry.find(op.type), "state", ()) if each < len(op.output)]
        for name in (name for name in op.input if name not in written):
            if name not in state and (writer := _last_writer(net, name, at)) >= place:
                raise NoGradientError(
                    f"The gradient needs the value that {name!r} had at {op.location}, but the operator "
                    f"at {operators[writer].location} overwrites it. Give its output another name."
                )
            inputs[name] = None
        written.update(op.output)
    known = [net._tensor_of(name) for name in inputs]
    return [BlobReference(name) for name in inputs], {
        "net": NetDef(name="derivative", op=[*(operators[place] for place in places), *backward]),
        "result": result,
        "no_gradient": [place for place, x in enumerate(known) if x is not None and x.dtype.kind != "f"] or None,
    }


def _require_repeatable(op: OperatorDef, has_namesake: bool) -> None:
    schemas = [schema for each in (op, *nested_operators(op)) if (schema := registry.find(each.type))]
    if host := next((schema.name for schema in schemas if schema.host), None):
        raise NoGradientError(
            f"{host} ({op.location}) runs in Python, so a gradient through it cannot be a blob of the forward pass. "
            "Write it as an operator on tensors, or use Trainer.gradients."
        )
    # Random numbers follow from an operator's outputs, and from how many before it had the same.
    if has_namesake and any(schema.takes_context for schema in schemas):
        raise NoGradientError(
            f"The {op.type} at {op.location} writes {op.output[0]!r}, as an earlier operator does, so the gradient "
            "could not repeat its random numbers. Give it an output of another name."
        )

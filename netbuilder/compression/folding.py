"""Turns a trained net into one for prediction alone, in which overridden parameters are plain arrays."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from netbuilder import execution as ex
from netbuilder.compression.links import CHANNEL_MASK, Link
from netbuilder.compression.low_rank import LoRA, LowRank
from netbuilder.compression.pruners import ChannelPruner
from netbuilder.proto import arguments_of, make_argument
from netbuilder.proto.caffe2_pb2 import OperatorDef
from netbuilder.proto.values import nested_operators

CONVOLUTIONS = ("Conv", "Conv1D", "Conv2D", "Conv3D")


@dataclass(frozen=True)
class Stored:
    """An array of the folded net. `bits` and `unit` say how each element was quantized, and have its shape."""

    values: np.ndarray
    bits: np.ndarray
    unit: np.ndarray
    factors: tuple[np.ndarray, np.ndarray] | None = None

    @classmethod
    def of(cls, values: np.ndarray, bits: Any = None, unit: Any = 1) -> Stored:
        bits = 8 * values.itemsize if bits is None else bits
        return cls(values, np.broadcast_to(bits, values.shape), np.broadcast_to(unit, values.shape))

    def keeping(self, kept: np.ndarray, axis: int) -> Stored:
        values, bits, unit = (np.compress(kept, each, axis) for each in (self.values, self.bits, self.unit))
        return Stored(values, bits, unit)


@dataclass
class Node:
    """An operator, and the layer that it is counted under."""

    op: OperatorDef
    layer: str

    @property
    def arguments(self) -> dict[str, Any]:
        return arguments_of(self.op)

    def set_argument(self, name: str, value: Any) -> None:
        others = [argument for argument in self.op.arg if argument.name != name]
        del self.op.arg[:]
        self.op.arg.extend([*others, make_argument(name, value)])


@dataclass
class FoldedNet:
    nodes: list[Node]
    stored: dict[str, Stored]
    outputs: list[str]

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        return {name: each.values for name, each in self.stored.items()}

    def steps(self) -> list[ex.Instruction]:
        return ex.instructions_of(node.op for node in self.nodes)

    def trace(self, data: Mapping[str, np.ndarray]) -> Iterator[tuple[Node, ex.Instruction, list[Any], list[Any]]]:
        """Run the net, and give each operator with the values that it read and wrote."""
        values = {**self.arrays, **data}
        for node, step in zip(list(self.nodes), self.steps(), strict=True):
            inputs = [values.get(name) for name in step.inputs]
            values.update(ex.evaluate(step, values))
            yield node, step, inputs, [values.get(name) for name in step.outputs]

    def unused_name(self, name: str) -> str:
        taken = {blob for node in self.nodes for blob in (*node.op.input, *node.op.output)} | self.stored.keys()
        while name in taken:
            name += "_"
        return name

    def drop_unread(self) -> None:
        read = {*ex.free_inputs(self.steps()), *self.outputs}
        self.stored = {name: each for name, each in self.stored.items() if name in read}


def make_operator(type: str, inputs: Sequence[str], output: str, **arguments: Any) -> OperatorDef:
    op = OperatorDef(type=type, input=list(inputs), output=[output])
    op.arg.extend(make_argument(name, value) for name, value in arguments.items())
    return op


def fold(operators: Sequence[OperatorDef], arrays: Mapping[str, np.ndarray], outputs: Sequence[str]) -> FoldedNet:
    """The operators, with each parameter's chain replaced by its result."""
    net = FoldedNet([], {name: Stored.of(np.asarray(array)) for name, array in arrays.items()}, list(outputs))
    net.nodes = [Node(op, op.output[0]) for op in _without_chains(copy.deepcopy(operators), net, set(), {})]
    net.drop_unread()
    return net


def merged_parameters(operators: Sequence[OperatorDef], arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """`arrays`, with each overridden parameter replaced by the end of its chain."""
    values, merged, owners = dict(arrays), dict(arrays), {name: name for name in arrays}
    for step in ex.instructions_of(op for outer in operators for op in (outer, *nested_operators(outer))):
        if _is_foldable(step) and step.inputs[0] in owners:
            values.update(ex.evaluate(step, values))
            owner = owners[step.outputs[0]] = owners[step.inputs[0]]
            merged[owner] = values[step.outputs[0]]
    return merged


def _is_foldable(step: ex.Instruction) -> bool:
    link = Link.of(step)
    return step.type == CHANNEL_MASK or (link is not None and link.kind == "parameter")


def _without_chains(
    operators: Sequence[OperatorDef], net: FoldedNet, written: set[str], heirs: dict[str, str]
) -> list[OperatorDef]:
    """The operators that remain. `heirs` learns, for each blob that a folded one read, the result that it went into."""
    kept = []
    for op, step in zip(operators, ex.instructions_of(operators), strict=True):
        link = Link.of(step)
        is_constant = all(name in net.stored and name not in written for name in step.inputs)
        if is_constant and _is_foldable(step):
            net.stored[step.outputs[0]] = _folded(step, link, net)
            heirs.update({name: step.outputs[0] for name in step.inputs if name not in heirs})
            continue
        if step.nested:
            _fold_nested(op, net, written, heirs)
        written.update(step.outputs)
        op.location = ""  # It would carry the paths of this machine to others.
        kept.append(_for_prediction(op, link, net) if link else op)
    return kept


def _fold_nested(op: OperatorDef, net: FoldedNet, written: set[str], heirs: dict[str, str]) -> None:
    """An operator lists what its nets read, by position. Results take the places of what is read no more."""
    bodies = [body for arg in op.arg for body in ([arg.n] if arg.HasField("n") else arg.nets)]
    own: dict[str, str] = {}
    for body in bodies:
        body.op[:] = _without_chains(list(body.op), net, set(written), own)
    read = {name for body in bodies for inner in body.op for name in inner.input}
    for place, name in enumerate(op.input):
        while name in own and name not in read:
            name = op.input[place] = own[name]
    heirs.update(own)


def _folded(step: ex.Instruction, link: Link | None, net: FoldedNet) -> Stored:
    x, arrays = net.stored[step.inputs[0]], net.arrays
    y = ex.evaluate(step, arrays)[step.outputs[0]] + 0.0  # -0.0 becomes 0.0
    if link is None:
        return Stored(y, x.bits, x.unit)
    site, overrider = link.site(arrays), link.overrider
    if not site.enabled or (overrider.waits(link.kind) and not site.updated):
        return dataclasses.replace(x, values=y)
    if isinstance(overrider, LowRank):
        return dataclasses.replace(Stored.of(y), factors=overrider.factors(site) if link.axis == 0 else None)
    if isinstance(overrider, LoRA):
        return Stored.of(y)
    bits, unit = site.evaluate(lambda _, site: overrider.stored_bits(site), y), site.evaluate(overrider.unit, x.values)
    return Stored.of(y, np.where(bits < 32, bits, x.bits), unit if (unit != 1).any() else x.unit)


def _for_prediction(op: OperatorDef, link: Link, net: FoldedNet) -> OperatorDef:
    """An activation's link, without what only training needs."""
    if not link.site(net.arrays).enabled:
        return make_operator("Copy", op.input[:1], op.output[0])
    if isinstance(link.overrider, ChannelPruner):
        return make_operator(CHANNEL_MASK, [op.input[0], link.slots["mask"]], op.output[0], axis=link.axis)
    return op


def restore_names(net: FoldedNet, links: Sequence[Link]) -> None:
    """Give the result of each parameter's chain the parameter's name, where nothing else holds on to either."""
    steps = net.steps()
    taken = {*net.outputs, *(name for step in steps if step.nested for name in step.inputs)}
    for link in links:
        if link.output in net.stored and link.output not in taken and link.tensor not in net.stored:
            net.stored[link.tensor] = net.stored.pop(link.output)
            for node in net.nodes:
                node.op.input[:] = [link.tensor if name == link.output else name for name in node.op.input]


def split_low_rank(net: FoldedNet) -> None:
    """Replace each layer whose weight is a product by two thin layers, where those are smaller."""
    nodes = []
    for node in net.nodes:
        op, arguments = node.op, node.arguments
        weight = net.stored.get(op.input[1]) if op.type in ("FC", *CONVOLUTIONS) else None
        is_plain = arguments.get("group", 1) == 1 and arguments.get("axis_w", 1) == 1
        if weight is None or weight.factors is None or not is_plain:
            nodes.append(node)
            continue
        (left, right), shape = weight.factors, weight.values.shape
        if left.size + right.size >= weight.values.size:
            nodes.append(node)
            continue
        first, second, zeros, reduced = (
            net.unused_name(f"{op.output[0]}_{suffix}") for suffix in ("right", "left", "zeros", "reduced")
        )
        net.stored[first] = Stored.of(right.reshape(-1, *shape[1:]))
        pointwise: dict[str, Any]
        if op.type == "FC":
            net.stored[zeros] = Stored.of(np.zeros(len(right), right.dtype), bits=0)
            inputs, point, pointwise = [op.input[0], first, zeros], left, {"axis": -1}
        else:
            order, ones = arguments.get("order", "NCHW"), [1] * (len(shape) - 2)
            point = left.reshape(*left.shape, *ones) if order == "NCHW" else left.reshape(len(left), *ones, -1)
            inputs, pointwise = [op.input[0], first], {"order": order, "kernels": ones}
        net.stored[second] = Stored.of(point)
        nodes.append(Node(make_operator(op.type, inputs, reduced, **arguments), node.layer))
        nodes.append(
            Node(make_operator(op.type, [reduced, second, *op.input[2:]], op.output[0], **pointwise), node.layer)
        )
    net.nodes = nodes
    net.drop_unread()

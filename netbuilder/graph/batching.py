"""Rules that turn one step of a loop into one operation on all its steps, stacked along a new first axis."""

from __future__ import annotations

from collections.abc import Sequence

from netbuilder.graph.autodiff import Identity
from netbuilder.graph.elementwise import Map
from netbuilder.graph.indexing import Gather, gather
from netbuilder.graph.reductions import MatMul, Reduce
from netbuilder.graph.regions import operands
from netbuilder.graph.tensor import Primitive, Tensor, origin
from netbuilder.graph.views import Broadcast, Concatenate, Embed, Reshape, Slice, Transpose, broadcast_to


def can_stack(node: Tensor, varies: Sequence[bool]) -> bool:
    """Whether `stack_steps` has a rule for `node`, given which of its operands change from step to step."""
    if isinstance(node.primitive, Gather):
        return not varies[0]
    kinds = Identity | Map | Reshape | Transpose | Broadcast | Slice | Embed | Concatenate | Reduce | MatMul
    return isinstance(node.primitive, kinds)


def repeated(x: Tensor, length: int) -> Tensor:
    """The stack of a value that is the same at each step."""
    return broadcast_to(x[None], (length, *x.shape))


def stack_steps(node: Tensor, stacks: Sequence[Tensor | None], length: int) -> Tensor:
    """The values of `node` at all steps, from those of its operands; None stands for one that does not change."""
    with origin(node.origin):
        shape, primitive = (length, *node.shape), node.primitive
        inputs = [repeated(x, length) if s is None else s for x, s in zip(operands(node), stacks, strict=True)]
        match primitive:
            case Identity() | Reshape():
                return inputs[0].reshape(shape)
            case Broadcast():
                return broadcast_to(inputs[0].reshape(length, *(node.inputs[0].shape or (1,) * node.ndim)), shape)
            case Gather():
                return gather(node.inputs[0], inputs[1])
            case MatMul() if stacks[1] is None:
                return inputs[0] @ node.inputs[1]
            case Embed():
                inputs[1] = node.inputs[1]
        return Tensor(_shifted(primitive), inputs, shape, node.dtype)


def _shifted(primitive: Primitive) -> Primitive:
    """The same primitive on tensors with one more axis in front."""
    match primitive:
        case Transpose(axes):
            return Transpose((0, *(axis + 1 for axis in axes)))
        case Slice(starts, steps) | Embed(starts, steps):
            return type(primitive)((0, *starts), (1, *steps))
        case Concatenate(axis):
            return Concatenate(axis + 1)
        case Reduce(kind, axes):
            return Reduce(kind, tuple(axis + 1 for axis in axes))
    return primitive


def sum_of_products(left: Tensor, right: Tensor) -> Tensor:
    """The sum of left[t] @ right[t] over all steps t, as one product with a long inner axis."""
    length, rows, inner = left.shape
    return left.T.reshape(length * inner, rows).T @ right.reshape(length * inner, right.shape[2])

"""Reductions along axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from netbuilder import graph as g
from netbuilder.errors import ArgumentError, ShapeError
from netbuilder.graph import Tensor
from netbuilder.ops.checks import as_matrix, bounded_lengths, per_row, require_floats, require_rank, sized
from netbuilder.ops.layout import BREW_ARGUMENTS
from netbuilder.ops.registry import OpContext, operator
from netbuilder.ops.uses import Use

_IGNORED = (*BREW_ARGUMENTS, "allow_broadcast_fastpath")


def _euclidean(x: Tensor, axes: Sequence[int], keepdims: bool) -> Tensor:
    """At zero the root has no slope, and the gradient is taken to be zero."""
    norm = g.sqrt((x * x).sum(axes, keepdims=True))
    return g.custom_gradient(norm, [x], lambda dy: [x * g.where(g.equal(norm, 0), 0, dy / norm)]).sum(axes, keepdims)


def _register_along_axes(name: str, function: Callable[[Tensor, Sequence[int], bool], Tensor], what: str) -> None:
    def body(x: Tensor, *, axes: Sequence[int] = (), keepdims: bool = True) -> Tensor:
        return function(x, axes or range(x.ndim), keepdims)

    body.__doc__ = f"The {what} along `axes`, or of all elements."
    operator(name, ignored=_IGNORED)(body)


_register_along_axes("ReduceSum", Tensor.sum, "sum")
_register_along_axes("ReduceMean", Tensor.mean, "mean")
_register_along_axes("ReduceMax", Tensor.max, "maximum")
_register_along_axes("ReduceMin", Tensor.min, "minimum")
_register_along_axes("ReduceL1", lambda x, axes, keepdims: abs(x).sum(axes, keepdims), "sum of absolute values")
_register_along_axes("ReduceL2", _euclidean, "Euclidean norm")


def _reduce_lines(kind: str, lines: Tensor, lengths: Tensor | None, op: OpContext) -> Tensor:
    """Reduce each row of a matrix, or only as many of its elements as `lengths` says."""
    reduction = getattr(Tensor, kind.lower())
    if lengths is None:
        return reduction(lines, 1)
    count, longest = lines.shape
    lengths = bounded_lengths(sized(lengths, "The lengths", count), longest, op.inputs[1], shortest=int(kind == "Max"))
    inside = g.arange(longest, lengths.dtype) < lengths[:, None]
    if kind == "Max":
        return g.where(inside, lines, -math.inf if lines.dtype.kind == "f" else lines.min()).max(1)
    total = g.where(inside, lines, 0).sum(1)
    return total if kind == "Sum" else total / g.maximum(lengths, 1).astype(total.dtype)


def _require_axis_count(x: Tensor, count: int) -> None:
    if not 0 <= count <= x.ndim:
        raise ShapeError(f"num_reduce_dim is {count}, but the shape {x.shape} has {x.ndim} axes.")


def _register_at_ends(kind: str) -> None:
    def front(x: Tensor, lengths: Tensor | None = None, *, num_reduce_dim: int = 1, op: OpContext) -> Tensor:
        _require_axis_count(x, num_reduce_dim)
        return _reduce_lines(kind, as_matrix(x, num_reduce_dim).T, lengths, op).reshape(x.shape[num_reduce_dim:])

    def back(x: Tensor, lengths: Tensor | None = None, *, num_reduce_dim: int = 1, op: OpContext) -> Tensor:
        _require_axis_count(x, num_reduce_dim)
        kept = x.ndim - num_reduce_dim
        return _reduce_lines(kind, as_matrix(x, kept), lengths, op).reshape(x.shape[:kept])

    for side, which, body in (("Front", "first", front), ("Back", "last", back)):
        body.__doc__ = f"The {kind.lower()} along the {which} `num_reduce_dim` axes, up to the lengths if given."
        operator(f"Reduce{side}{kind}", differentiable=(0,))(body)


_register_at_ends("Sum")
_register_at_ends("Mean")
_register_at_ends("Max")


@operator(
    "ReduceFrontWeightedSum",
    differentiable=lambda inputs, arguments: (0, 1) if arguments.get("grad_on_weights") else (0,),
)
def reduce_front_weighted_sum(
    x: Tensor, weights: Tensor, *, num_reduce_dim: int = 1, grad_on_weights: bool = False
) -> Tensor:
    """The weighted sum along the first `num_reduce_dim` axes."""
    _require_axis_count(x, num_reduce_dim)
    return (x * per_row(sized(weights, "The weights", *x.shape[:num_reduce_dim]), x)).sum(range(num_reduce_dim))


@operator("ReduceTailSum")
def reduce_tail_sum(x: Tensor) -> Tensor:
    """The sum along all axes but the first."""
    require_rank(x, "The input", 1)
    return x.sum(range(1, x.ndim))


@operator("SumElements")
def sum_elements(x: Tensor, *, average: bool = False) -> Tensor:
    """The sum, or the mean, of all elements."""
    return x.mean() if average else x.sum()


@operator("SumElementsInt", differentiable=False, uses=Use.EXACT)
def sum_elements_int(x: Tensor) -> Tensor:
    """The sum of all integers."""
    return (x.astype(np.int32) if x.dtype == bool else x).sum()


@operator("SumSqrElements")
def sum_sqr_elements(x: Tensor, *, average: bool = False) -> Tensor:
    """The sum, or the mean, of the squares of all elements."""
    return sum_elements(x * x, average=average)


@operator("LpNorm")
def lp_norm(x: Tensor, *, p: int = 2, average: bool = False) -> Tensor:
    """The sum, or the mean, of absolute values (p=1) or of squares (p=2), as one element. No root is taken."""
    if p not in (1, 2):
        raise ArgumentError(f"p must be 1 or 2, not {p}.")
    return sum_elements(abs(x) if p == 1 else x * x, average=average).reshape(1)


@operator("RowwiseMax")
def rowwise_max(x: Tensor) -> Tensor:
    """The maximum of each row of each matrix in a stack."""
    require_rank(x, "The input", 3, 3)
    return x.max(2)


@operator("ColwiseMax")
def colwise_max(x: Tensor) -> Tensor:
    """The maximum of each column of each matrix in a stack."""
    require_rank(x, "The input", 3, 3)
    return x.max(1)


@operator("Moments", outputs=2, ignored=_IGNORED)
def moments(x: Tensor, *, axes: Sequence[int] = (), keepdims: bool = True) -> tuple[Tensor, Tensor]:
    """The mean and the variance along `axes`, or of all elements."""
    require_floats(x)
    axes = axes or range(x.ndim)
    return x.mean(axes, keepdims), ((x - x.mean(axes, keepdims=True)) ** 2).mean(axes, keepdims)

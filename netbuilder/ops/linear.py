"""Matrix products, and products and distances of rows."""

from __future__ import annotations

from netbuilder import graph as g
from netbuilder.errors import ShapeError
from netbuilder.graph import Tensor
from netbuilder.ops.checks import as_matrix, require_alike, require_floats, require_rank, sized
from netbuilder.ops.layout import BREW_ARGUMENTS
from netbuilder.ops.registry import operator


def _affine(x: Tensor, matrix: Tensor, bias: Tensor | None, axis: int) -> Tensor:
    axis = g.normalize_axis(axis, x.ndim)
    rows = as_matrix(x, axis)
    features, units = matrix.shape
    if rows.shape[1] != features:
        raise ShapeError(
            f"The input of the shape {x.shape} has {rows.shape[1]} feature(s) from axis {axis} on, "
            f"but the weight is made for {features}."
        )
    y = rows @ matrix
    return (y if bias is None else y + sized(bias, "The bias", units)).reshape(*x.shape[:axis], units)


@operator("FC", ignored=BREW_ARGUMENTS)
def fc(x: Tensor, w: Tensor, b: Tensor | None = None, *, axis: int = 1, axis_w: int = 1) -> Tensor:
    """x @ w.T + b. The axes of x from `axis` on are the features."""
    return _affine(x, as_matrix(w, axis_w).T, b, axis)


@operator("FCTransposed", ignored=BREW_ARGUMENTS)
def fc_transposed(x: Tensor, w: Tensor, b: Tensor, *, axis: int = 1, axis_w: int = 1) -> Tensor:
    """x @ w + b."""
    return _affine(x, as_matrix(w, axis_w), b, axis)


@operator("MatMul", ignored=BREW_ARGUMENTS)
def matmul(
    a: Tensor, b: Tensor, *, axis_a: int = 1, axis_b: int = 1, trans_a: bool = False, trans_b: bool = False
) -> Tensor:
    """The product of two matrices, each made by merging the axes before and from `axis_a` or `axis_b`."""
    a, b = as_matrix(a, g.normalize_axis(axis_a, a.ndim)), as_matrix(b, g.normalize_axis(axis_b, b.ndim))
    return (a.T if trans_a else a) @ (b.T if trans_b else b)


@operator("BatchMatMul", ignored=(*BREW_ARGUMENTS, "use_scratch"))
def batch_matmul(
    a: Tensor, b: Tensor, *, trans_a: bool = False, trans_b: bool = False, broadcast: bool = False
) -> Tensor:
    """Products of stacks of matrices. With `broadcast`, it is `numpy.matmul`."""
    for x in (a, b):
        require_rank(x, "Each input", 1)
    if not broadcast and a.shape[:-2] != b.shape[:-2] and min(a.ndim, b.ndim) > 1:
        raise ShapeError(f"The stacks {a.shape} and {b.shape} differ in their leading axes, which needs broadcast=1.")
    left = a[None] if a.ndim == 1 else a.T if trans_a else a
    right = b[:, None] if b.ndim == 1 else b.T if trans_b else b
    y = left @ right
    return y[..., 0] if b.ndim == 1 else y[..., 0, :] if a.ndim == 1 else y


def _paired_rows(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    require_floats(a)
    require_alike(a, b)
    return as_matrix(a, min(a.ndim, 1)), as_matrix(b, min(a.ndim, 1))


@operator("DotProduct")
def dot_product(a: Tensor, b: Tensor) -> Tensor:
    """The dot product of each pair of rows."""
    a, b = _paired_rows(a, b)
    return (a * b).sum(1)


@operator("DotProductWithPadding")
def dot_product_with_padding(a: Tensor, b: Tensor, *, pad_value: float = 0.0, replicate: bool = False) -> Tensor:
    """The dot product of rows of unlike length: the shorter one is padded, or repeated."""
    for x in (a, b):
        require_rank(x, "Each input", 1)
    short, long = sorted((as_matrix(a), as_matrix(b)), key=lambda x: x.shape[1])
    if not replicate:
        return dot_product(g.pad(short, [(0, 0), (0, long.shape[1] - short.shape[1])], pad_value), long)
    if not short.shape[1] or long.shape[1] % short.shape[1]:
        raise ShapeError(f"Rows of {short.shape[1]} elements cannot be repeated to fill {long.shape[1]}.")
    return dot_product(short, long.reshape(long.shape[0], long.shape[1] // short.shape[1], short.shape[1]).sum(1))


@operator("CosineSimilarity")
def cosine_similarity(a: Tensor, b: Tensor) -> Tensor:
    """The cosine of the angle between each pair of rows."""
    length_a, length_b = (g.sqrt(g.maximum(dot_product(x, x), 1e-12)) for x in (a, b))
    return dot_product(a, b) / (length_a * length_b)


@operator("L1Distance")
def l1_distance(a: Tensor, b: Tensor) -> Tensor:
    """The sum of the absolute differences of each pair of rows."""
    a, b = _paired_rows(a, b)
    return abs(a - b).sum(1)


@operator("SquaredL2Distance")
def squared_l2_distance(a: Tensor, b: Tensor) -> Tensor:
    """Half the sum of the squared differences of each pair of rows."""
    a, b = _paired_rows(a, b)
    difference = a - b
    distance = 0.5 * (difference * difference).sum(1)
    return g.custom_gradient(distance, [difference], lambda dy: [difference * dy[:, None]])

"""Products with weights that are int8 codes times a scale. Each gets the kernel that is fastest for it.

| The other operand            | Kernel                                                              |
|------------------------------|---------------------------------------------------------------------|
| codes that cannot saturate   | `CodeGemm`; a convolution first copies its windows to rows          |
| floats, a few rows           | `WideningGemm`, if the weights are too large to stay in the cache   |
| anything else                | float32, on weights that are widened once                           |

Scales and offsets move behind the product, into its epilogue.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

import numpy as np

from netbuilder import graph as g
from netbuilder.compiler import codes
from netbuilder.compiler.codes import Coded
from netbuilder.compiler.emitter import Emitter, lowers
from netbuilder.compiler.lowering.convolution import winograd
from netbuilder.compiler.nests import BYTES_PER_CYCLE
from netbuilder.compiler.picks import narrows
from netbuilder.compiler.program import claims
from netbuilder.compiler.simplify import Simplifier, rewrites, shortens
from netbuilder.graph.elementwise import Map
from netbuilder.graph.indexing import Gather
from netbuilder.graph.reductions import MatMul
from netbuilder.graph.sizes import derive, is_free
from netbuilder.graph.tensor import Primitive, Tensor
from netbuilder.graph.windows import Conv
from netbuilder.kernels.integers import QUAD, CodeGemm, WideningGemm, multiplies_codes
from netbuilder.kernels.target import current_target
from netbuilder.kernels.values import F32

_LEAST_DEPTH, _MOST_DEPTH = 64, 1 << 16  # The sums of more would overflow 32 bits.
_LEAST_COLUMNS = 32
_LEAST_WIDENED = 1 << 17  # Fewer weights come from the cache as floats.
_MOST_WIDENING_TILES = 2
_BLOCK_ROWS = 48


@dataclass(frozen=True)
class PanelProduct(Primitive):
    """A dense matrix times weights that lie as `kernel` reads them."""

    kernel: CodeGemm | WideningGemm


rewrites(PanelProduct)(Simplifier.product)
narrows(PanelProduct, is_product=True)(lambda node, pick: None if pick.axis else [pick, None])


def _weights(w: Tensor, axes: range) -> Coded | None:
    """With the codes as the int8 that they are stored in."""
    found = codes.coded(w, axes) if w.dtype == F32 and not is_free(*w.shape) else None
    stored = codes.operands(found.codes, "cast") if found and found.offset is None else []
    return found._replace(codes=stored[0]) if found and stored and stored[0].dtype == np.int8 else None


def _code_kernel(a: Coded | None, b: Coded) -> CodeGemm | None:
    if a is None or not multiplies_codes(current_target()):
        return None
    largest = (a.high - a.low) * max(-b.low, b.high)
    return next((CodeGemm(depth) for depth in (4, 2) if depth * largest < 2**15), None)


def _product(kernel: CodeGemm | WideningGemm, a: Tensor, b: Tensor) -> Tensor:
    """The weights are rearranged in the graph, so that this happens once, whatever the number of rows."""
    target, (depth, n) = current_target(), b.shape
    width, spare = kernel.vectors(target) * target.lanes(), -depth % (2 * QUAD)
    blocks = g.pad(b, [(0, spare), (0, -n % width)]).reshape((depth + spare) // QUAD, QUAD, -1, width)
    panels = blocks.transpose(2, 0, 3, 1) if isinstance(kernel, CodeGemm) else blocks.transpose(2, 0, 1, 3)
    inputs = [g.pad(a, [(0, 0), (0, spare)]), panels.reshape(panels.shape[0], -1)]
    return Tensor(PanelProduct(kernel), inputs, (a.shape[0], n), F32)


def _code_product(kernel: CodeGemm, rows: Tensor, a: Coded, b: Coded) -> Tensor:
    """`rows` holds a's codes less the least of them. a's scale and offset are columns, and b's scale is a row."""
    sums, offset = _product(kernel, rows, b.codes), a.low if a.offset is None else a.offset + a.low
    if a.offset is not None or a.low:
        sums = sums + b.codes.astype(F32).sum(0, keepdims=True) * offset
    return sums * (a.scale * b.scale)


def _suits(depth: int, columns: int) -> bool:
    return _LEAST_DEPTH <= depth <= _MOST_DEPTH and columns >= _LEAST_COLUMNS


@shortens(MatMul)
def _matmul(_: MatMul, x: Tensor, w: Tensor) -> Tensor | None:
    if x.ndim != 2 or (b := _weights(w, range(1))) is None or not _suits(*w.shape):
        return None
    a, b = codes.coded(x, [1]), b._replace(scale=b.scale[:1])
    if a and (kernel := _code_kernel(a, b)):
        a = a._replace(scale=a.scale[:, :1], offset=None if a.offset is None else a.offset[:, :1])
        return _code_product(kernel, codes.converted(a.codes, -a.low, np.uint8), a, b)
    if w.size >= _LEAST_WIDENED and x.shape[0] <= _MOST_WIDENING_TILES * WideningGemm().tallest(current_target()):
        return _product(WideningGemm(), x, b.codes) * b.scale
    return None


@shortens(Conv)
def _conv(conv: Conv, x: Tensor, w: Tensor) -> Tensor | None:
    window, depth, filters = conv.window, math.prod(w.shape[:-1]), w.shape[-1]
    if conv.groups > 1 or (b := _weights(w, range(w.ndim - 1))) is None or not _suits(depth, filters):
        return None
    if x.shape[-1] < _LEAST_DEPTH:  # Copying the windows in such short runs costs more than the product saves.
        return None
    a = codes.coded(x, range(1, x.ndim))
    if a is None or (kernel := _code_kernel(a, b)) is None or winograd.applies(window, x.shape[-1] * filters):
        return None
    image, space = codes.converted(a.codes, -a.low, np.uint8), window.output_space(x.shape)
    if any(map(any, window.pads)):
        low, high, is_whole = codes.Bounds(0, 0, True) if a.offset is None else codes.bounds(a.offset)
        if not (is_whole and low == high and a.low <= -low <= a.high):  # Only a fixed code can stand for the padding.
            return None
        image = g.pad(image, [(0, 0), *window.pads, (0, 0)], int(-low) - a.low)
    taps = []
    for tap in itertools.product(*map(range, window.kernel)):
        axes = zip(tap, window.dilations, window.strides, space, strict=True)
        taps.append(image[(slice(None), *(slice(i * d, i * d + (n - 1) * s + 1, s) for i, d, s, n in axes))])

    def by_pixel(each: Tensor) -> Tensor:
        corner = each[(slice(None), *[slice(1)] * (x.ndim - 1))]
        return g.broadcast_to(corner, (x.shape[0], *space, 1)).reshape(-1, 1)

    a = a._replace(scale=by_pixel(a.scale), offset=None if a.offset is None else by_pixel(a.offset))
    b = b._replace(codes=b.codes.reshape(depth, filters), scale=b.scale[(0,) * (w.ndim - 1)][None])
    return _code_product(kernel, g.concatenate(taps, -1).reshape(-1, depth), a, b).reshape(x.shape[0], *space, filters)


@shortens(Gather)
def _lookup(_: Gather, table: Tensor, indices: Tensor) -> Tensor | None:
    """Only the rows that are looked up are widened."""

    def rows_of(x: Tensor) -> Tensor:
        if isinstance(x.primitive, Map):
            return Tensor(x.primitive, list(map(rows_of, x.inputs)), (indices.size, x.shape[1]), x.dtype)
        return g.gather(x, indices) if codes.varies_along(x, [0]) else g.broadcast_to(x[:1], (indices.size, x.shape[1]))

    found = _weights(table, range(1, 2)) if table.ndim == 2 else None
    return found and rows_of(found.codes).astype(F32) * g.gather(found.scale[:, :1], indices)


@lowers(PanelProduct, has_epilogue=True, free_sizes=True)
def _panel_product(e: Emitter, node: Tensor, product: PanelProduct) -> None:
    (m, n), kernel, target = node.shape, product.kernel, e.program.target
    a, b = e.dense(node.inputs[0]), e.dense(node.inputs[1])
    depth, panels, width = a.shape[1], b.shape[0], kernel.vectors(target) * target.lanes()
    traffic = a.size * a.dtype.itemsize + b.size + m * n * F32.itemsize
    cycles = m * n * depth / (3 * target.lanes()) + traffic / BYTES_PER_CYCLE
    units = -(-m // _BLOCK_ROWS) * panels
    shares = derive(min, units, e.program.shares(cycles))
    sums = kernel.tallest(target) * width
    arguments = {
        "a": a.address,
        "a_row": depth,
        "b": b.address,
        **{"m": m, "n": n, "quads": depth // QUAD, "panels": panels, "block_rows": _BLOCK_ROWS},
        "packed_a": sums,
        **claims(units, shares, e.program.threads),
        "epilogue": e.epilogue(node, (1, m, n))[0],
    }
    scratch_floats = sums + _BLOCK_ROWS * depth * isinstance(kernel, WideningGemm)
    e.program.emit(kernel, arguments, shares, cycles, scratch_floats * F32.itemsize, 2 * m * n * depth, traffic)

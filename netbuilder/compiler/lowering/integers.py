"""Products with weights that are int8 codes times a scale. Each gets the kernel that is fastest for it.

| The other operand            | Kernel                                                              |
|------------------------------|---------------------------------------------------------------------|
| codes that cannot saturate   | `CodeGemm`, for convolutions too                                    |
| floats, a few rows           | `WideningGemm`, if the weights are too large to stay in the cache   |
| anything else                | float32, on weights that are widened once                           |

Scales and offsets move behind the product, into its epilogue.
"""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass

import numpy as np

from netbuilder import graph as g
from netbuilder.compiler import codes
from netbuilder.compiler.codes import Coded
from netbuilder.compiler.emitter import Emitter, lowers
from netbuilder.compiler.lowering.blocking import even_block
from netbuilder.compiler.lowering.convolution import winograd
from netbuilder.compiler.nests import BYTES_PER_CYCLE
from netbuilder.compiler.picks import narrows
from netbuilder.compiler.program import claims
from netbuilder.compiler.simplify import Simplifier, rewrites, shortens
from netbuilder.compiler.strided import Strided
from netbuilder.graph.elementwise import Map
from netbuilder.graph.indexing import Gather
from netbuilder.graph.reductions import MatMul
from netbuilder.graph.sizes import derive, is_free
from netbuilder.graph.tensor import Primitive, Shape, Tensor
from netbuilder.graph.windows import Conv, Window
from netbuilder.kernels.gemm import tile_vectors
from netbuilder.kernels.integers import QUAD, CodeGemm, WideningGemm, code_depths
from netbuilder.kernels.target import current_target
from netbuilder.kernels.values import F32, I64

_LEAST_DEPTH, _MOST_DEPTH = 64, 1 << 16  # The sums of more would overflow 32 bits.
_LEAST_COLUMNS = 16
_LEAST_WIDENED = 1 << 17  # Fewer weights come from the cache as floats.
_MOST_WIDENING_TILES = 2
_BLOCK_ROWS = 48


@dataclass(frozen=True)
class PanelProduct(Primitive):
    """The rows of a matrix, or the `window`s of a padded image, times weights that lie as `kernel` reads them."""

    kernel: CodeGemm | WideningGemm
    window: Window | None = None


rewrites(PanelProduct)(Simplifier.product)
narrows(PanelProduct, is_product=True)(lambda node, pick: None if pick.axis or node.ndim > 2 else [pick, None])


def _weights(w: Tensor, axes: range) -> Coded | None:
    """With the codes as the int8 that they are stored in."""
    found = codes.coded(w, axes) if w.dtype == F32 and not is_free(*w.shape) else None
    stored = codes.operands(found.codes, "cast") if found and found.offset is None else []
    return found._replace(codes=stored[0]) if found and stored and stored[0].dtype == np.int8 else None


def _code_kernel(a: Coded, b: Coded, axes: int = 0) -> CodeGemm | None:
    target, largest = current_target(), (a.high - a.low) * max(-b.low, b.high)
    vectors = even_block(-(-b.codes.shape[-1] // target.lanes()), tile_vectors(target))
    return next((CodeGemm(vectors, depth, axes) for depth in code_depths(target) if depth * largest < 2**15), None)


def _runs(window: Window) -> Shape:
    """How many runs of bytes a window has along each axis. Taps that lie side by side make one."""
    return window.kernel if window.dilations[-1] > 1 else (*window.kernel[:-1], 1)


def _product(
    kernel: CodeGemm | WideningGemm, a: Tensor, b: Tensor, window: Window | None = None, padding: int = 0
) -> Tensor:
    """The weights are rearranged in the graph, so that this happens once, whatever the number of rows."""
    n, width = b.shape[-1], kernel.vectors * current_target().lanes()
    runs = b.reshape(math.prod(_runs(window)) if window else 1, -1, n)
    spare = -runs.shape[1] % (QUAD * kernel.quads_at_once)
    blocks = g.pad(runs, [(0, 0), (0, spare), (0, -n % width)]).reshape(-1, QUAD, -(-n // width), width)
    panels = blocks.transpose(2, 0, 3, 1) if isinstance(kernel, CodeGemm) else blocks.transpose(2, 0, 1, 3)
    # A run's spare bytes meet zero weights, but they must lie inside the array.
    space: Shape = ()
    pads = [(0, spare)]
    if window:
        *pads, (left, right) = window.pads
        space, pads = window.output_space(a.shape), [*pads, (left, right + -(-spare // a.shape[-1])), (0, 0)]
    inputs = [g.pad(a, [(0, 0), *pads], padding), panels.reshape(panels.shape[0], -1)]
    return Tensor(PanelProduct(kernel, window), inputs, (a.shape[0], *space, n), F32)


def _code_product(kernel: CodeGemm, a: Coded, b: Coded, window: Window | None = None, padding: int = 0) -> Tensor:
    """a's scale and offset go by its first axis, and b's scale by its last. Its bytes count from its least code."""
    product = _product(kernel, codes.converted(a.codes, -a.low, np.uint8), b.codes, window, padding)
    *leading, n = product.shape

    def by_row(x: Tensor) -> Tensor:
        return g.broadcast_to(x[(slice(None), *[slice(1)] * (x.ndim - 1))], (*leading, 1)).reshape(-1, 1)

    sums, offset = product.reshape(-1, n), a.low if a.offset is None else by_row(a.offset) + a.low
    if a.offset is not None or a.low:
        sums = sums + b.codes.reshape(-1, n).astype(F32).sum(0, keepdims=True) * offset
    return (sums * (by_row(a.scale) * b.scale[(0,) * (b.scale.ndim - 1)][None])).reshape(product.shape)


def _suits(depth: int, columns: int) -> bool:
    return _LEAST_DEPTH <= depth <= _MOST_DEPTH and columns >= _LEAST_COLUMNS


@shortens(MatMul)
def _matmul(_: MatMul, x: Tensor, w: Tensor) -> Tensor | None:
    if x.ndim != 2 or (b := _weights(w, range(1))) is None or not _suits(*w.shape):
        return None
    if (a := codes.coded(x, [1])) and (kernel := _code_kernel(a, b)):
        return _code_product(kernel, a, b)
    if w.size >= _LEAST_WIDENED and x.shape[0] <= _MOST_WIDENING_TILES * WideningGemm().tallest(current_target()):
        return _product(WideningGemm(), x, b.codes) * b.scale[:1]
    return None


@shortens(Conv)
def _conv(conv: Conv, x: Tensor, w: Tensor) -> Tensor | None:
    window, depth, filters = conv.window, math.prod(w.shape[:-1]), w.shape[-1]
    if conv.groups > 1 or (b := _weights(w, range(w.ndim - 1))) is None or not _suits(depth, filters):
        return None
    a = codes.coded(x, range(1, x.ndim))
    if a is None or (kernel := _code_kernel(a, b, x.ndim - 2)) is None:
        return None
    beats_winograd = kernel.depth == 1 and filters >= 2 * _LEAST_COLUMNS
    if not beats_winograd and winograd.applies(window, x.shape[-1] * filters):
        return None
    if not any(map(any, window.pads)):
        return _code_product(kernel, a, b, window)
    low, high, is_whole = codes.Bounds(0, 0, True) if a.offset is None else codes.bounds(a.offset)
    has_zero = is_whole and low == high and a.low <= -low <= a.high  # Only a fixed code can stand for the padding.
    return _code_product(kernel, a, b, window, int(-low) - a.low) if has_zero else None


@shortens(Gather)
def _lookup(_: Gather, table: Tensor, indices: Tensor) -> Tensor | None:
    """Only the rows that are looked up are widened."""

    def rows_of(x: Tensor) -> Tensor:
        if isinstance(x.primitive, Map):
            return Tensor(x.primitive, list(map(rows_of, x.inputs)), (indices.size, x.shape[1]), x.dtype)
        return g.gather(x, indices) if codes.varies_along(x, [0]) else g.broadcast_to(x[:1], (indices.size, x.shape[1]))

    found = _weights(table, range(1, 2)) if table.ndim == 2 else None
    return found and rows_of(found.codes).astype(F32) * g.gather(found.scale[:, :1], indices)


def _walk(a: Strided, rows: Shape, window: Window | None, quads: int) -> dict[str, object]:
    """The arguments that lead a kernel through `a`."""
    steps = {"rows": rows, "row": a.strides[:1], "runs": (), "run": ()}
    if window:
        steps["row"] += tuple(map(operator.mul, a.strides[1:], window.strides))
        steps |= {"runs": _runs(window), "run": tuple(map(operator.mul, a.strides[1:], window.dilations))}
    arguments = {f"{name}.{axis}": step for name, each in steps.items() for axis, step in enumerate(each)}
    return arguments | {"a": a.address, "run_quads": quads // math.prod(steps["runs"])}


@lowers(PanelProduct, has_epilogue=True, free_sizes=True)
def _panel_product(e: Emitter, node: Tensor, product: PanelProduct) -> None:
    (*rows, n), kernel, target = node.shape, product.kernel, e.program.target
    a, b, width = e.dense(node.inputs[0]), e.dense(node.inputs[1]), kernel.vectors * target.lanes()
    m, depth, panels = math.prod(rows), b.shape[1] // width, b.shape[0]
    traffic = a.size * a.dtype.itemsize + b.size + m * n * F32.itemsize
    cycles = m * n * depth / (3 * target.lanes()) + traffic / BYTES_PER_CYCLE
    units = -(-m // _BLOCK_ROWS) * panels
    shares = derive(min, units, e.program.shares(cycles))
    sums = kernel.tallest(target) * width
    arguments = {
        **_walk(a, tuple(rows), product.window, depth // QUAD),
        "b": b.address,
        **{"m": m, "n": n, "quads": depth // QUAD, "panels": panels, "block_rows": _BLOCK_ROWS, "block": sums},
        **claims(units, shares, e.program.threads),
        "epilogue": e.epilogue(node, (1, m, n))[0],
    }
    row_bytes = depth * F32.itemsize if isinstance(kernel, WideningGemm) else I64.itemsize
    scratch_bytes = sums * F32.itemsize + _BLOCK_ROWS * row_bytes
    e.program.emit(kernel, arguments, shares, cycles, scratch_bytes, 2 * m * n * depth, traffic)

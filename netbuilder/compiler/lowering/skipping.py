"""Which matrix products skip the zeros that `Relu` leaves in an operand, and their rows."""

from __future__ import annotations

from netbuilder.compiler.emitter import Emitter
from netbuilder.compiler.fusion import root
from netbuilder.compiler.lowering.blocking import even_block, round_up
from netbuilder.compiler.program import Program, claims
from netbuilder.compiler.strided import Strided
from netbuilder.graph.elementwise import Map
from netbuilder.graph.sizes import derive
from netbuilder.graph.tensor import Tensor
from netbuilder.kernels.gemm import Pack
from netbuilder.kernels.skipping import MOST_VECTORS, SLICE_DEPTH, MultiplyNonzeros, SkippingGemm, Transposing
from netbuilder.kernels.target import Target, first_level_cache_bytes
from netbuilder.kernels.values import F32
from netbuilder.runtime.tape import Call

_LEAST_ROWS = 32  # They repay packing B.
_LEAST_STEADY_ROWS = 128  # The dense product would pack a steady B only once.
_ENOUGH_VECTORS = 8  # So many sums hide the latency of an FMA.
_LEAST_VECTORS = 6
_LEAST_DEPTH, _MOST_DEPTH = 64, 4096
_BLOCK_ROWS = 64
_FLIPPED_BLOCK_ROWS = 512  # They are the columns of a weight, and its update streams best along whole rows.
_MOST_STEPS_BACK = 4


def _is_rectified(x: Tensor, steps_back: int = _MOST_STEPS_BACK) -> bool:
    """Whether `x` is the result or the gradient of `Relu`, perhaps after dropout. A wrong guess only costs time."""
    x = root(x)
    if not isinstance(x.primitive, Map) or not steps_back:
        return False
    sources = {"multiply": x.inputs, "divide": x.inputs[:1], "cast": x.inputs, "where": x.inputs[1:]}
    function = x.primitive.function
    return function == "relu" or any(_is_rectified(source, steps_back - 1) for source in sources.get(function, ()))


def _widest(target: Target) -> int:
    """The vectors in a panel whose slice takes three quarters of the first-level cache at most."""
    return min(MOST_VECTORS, first_level_cache_bytes() * 3 // 4 // (SLICE_DEPTH * target.vector_bytes))


def emit_skipping(e: Emitter, node: Tensor, a: Strided, b: Strided, cycles: float, traffic: int) -> bool:
    """Emit the product of the matrices `a` and `b` if it gains by skipping zeros, and say whether it does.

    In a weight's gradient the zeros are in B, so its transpose is computed.
    """
    target, flips = e.program.target, a.strides[1] != 1
    if flips:
        a, b = b.transpose((1, 0)), a.transpose((1, 0))
    (m, depth), n = a.shape, b.shape[1]
    vectors = -(-n // target.lanes())
    least_rows = _LEAST_STEADY_ROWS if e.is_steady(node.inputs[1]) else _LEAST_ROWS
    suits = (
        target.is_x86  # Its FMAs take an operand from memory at their full rate.
        and node.dtype == F32
        and _is_rectified(node.inputs[flips])
        and vectors >= max(_ENOUGH_VECTORS, _LEAST_VECTORS * -(-vectors // _widest(target)))
        and _widest(target) >= _ENOUGH_VECTORS
        and 1 in a.strides
        and 1 in b.strides
        and m >= least_rows
        and _LEAST_DEPTH <= depth <= _MOST_DEPTH
    )
    if suits:
        _emit(e, node, a if a.strides[1] == 1 else _by_rows(e.program, a), b, flips, cycles, traffic)
    return suits


def _spread(count: int, lanes: int) -> int:
    """A distance between rows of `count` elements that spreads them over the sets of the cache."""
    return round_up(count, 2 * lanes) | 2 * lanes


def _by_rows(program: Program, a: Strided) -> Strided:
    """A copy of a matrix whose columns are contiguous, with contiguous rows."""
    (rows, columns), lanes = a.shape, program.target.lanes()
    copy = program.temporary((rows, _spread(columns, lanes)), a.dtype).slice((0, 0), a.shape)
    arguments = {
        "source": a.address,
        "source_row": a.strides[1],
        "target": copy.address,
        "target_row": copy.strides[0],
        "rows": rows,
        "columns": columns,
        "transpose": Call(Pack(a.dtype, transposes=True), {}),
    }
    program.emit(Transposing(a.dtype), arguments, -(-rows // lanes), a.size, traffic=2 * a.size * a.dtype.itemsize)
    return copy


def _cut_up(m: int, vectors: int, widest: int, lanes: int, shares: int, flips: bool) -> dict[str, int]:
    panels = -(-vectors // widest)
    if vectors >= _ENOUGH_VECTORS * round_up(panels, shares):
        panels = round_up(panels, shares)
    rows = even_block(m, _FLIPPED_BLOCK_ROWS if flips else _BLOCK_ROWS, lanes, -(-shares // panels))
    return {"panels": panels, "rows": rows, "row_blocks": -(-m // rows)}


def _emit(e: Emitter, node: Tensor, a: Strided, b: Strided, flips: bool, cycles: float, traffic: int) -> None:
    program, (m, depth), n = e.program, a.shape, b.shape[1]
    lanes, shares = program.target.lanes(), program.shares(cycles)
    vectors = -(-n // lanes)
    panels, rows, row_blocks = derive(_cut_up, m, vectors, _widest(program.target), lanes, shares, flips).values()
    width, units, flipped_row = -(-vectors // panels) * lanes, panels * row_blocks, _spread(rows, lanes)
    shares = derive(min, shares, units)
    arguments = {
        "a": a.address,
        "a_row": a.strides[0],
        "b": b.address,
        **dict(zip(("b_depth", "b_column"), b.strides, strict=True)),
        **{"m": m, "n": n, "depth": depth, "panels": panels, "block_rows": rows, "row_blocks": row_blocks},
        "packed_b": rows * width,
        "flipped": (rows + depth) * width,
        "flipped_row": flipped_row,
        **claims(units, shares, program.threads),
        "multiply": Call(MultiplyNonzeros(node.dtype), {}),
        "copy": Call(Pack(node.dtype, transposes=False), {}),
        "transpose": Call(Pack(node.dtype, transposes=True), {}),
        "epilogue": e.epilogue(node, (1, n, m) if flips else (1, m, n))[0],
    }
    scratch_bytes = (rows + depth + flips * flipped_row) * width * node.dtype.itemsize
    program.emit(SkippingGemm(node.dtype, flips), arguments, shares, cycles, scratch_bytes, 2 * m * n * depth, traffic)

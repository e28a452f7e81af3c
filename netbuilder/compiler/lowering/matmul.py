"""Chooses the blocks of a matrix product, and what to pack. No choice here changes a bit of the result."""

from __future__ import annotations

import math

import numpy as np

from netbuilder.compiler.emitter import Emitter, lowers
from netbuilder.compiler.nests import BYTES_PER_CYCLE, dense, emit_copy
from netbuilder.compiler.strided import Strided
from netbuilder.graph.reductions import MatMul
from netbuilder.graph.tensor import Tensor
from netbuilder.kernels.gemm import Gemm, Multiply, Pack, tile_vectors
from netbuilder.kernels.target import second_level_cache_bytes
from netbuilder.runtime.tape import Call

_BLOCK_ROWS = 48  # A multiple of every tile's height and every vector's width.
_BLOCK_COLUMNS = 256
_DEEPEST_BLOCK = 1024
_SLICE_DEPTH = 256
_ROWS_THAT_REPAY_PACKING = 24
_FAR_STRIDE = 512  # Rows this many bytes apart crowd into a few sets of the cache, and defeat its prefetcher.


def _up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def _even_block(count: int, most: int, multiple: int = 1, parts: int = 1) -> int:
    """A size of about `most` or less that cuts `count` into equal blocks, a multiple of `parts` of them."""
    blocks = _up(-(-count // most), parts)
    return _up(-(-count // blocks), multiple)


def _stack(e: Emitter, x: Tensor, shape: tuple[int, ...], needs_unit_stride: bool) -> Strided:
    place = e.place(x).reshape(shape)
    if place is None or place.buffer is None or (needs_unit_stride and 1 not in place.strides[2:]):
        place = dense(e.program, e.place(x)).reshape(shape)
    assert place is not None
    return place


def _packed_once(e: Emitter, b: Strided, panel: int) -> Strided:
    """A steady matrix as (panels, depth, panel), with zeros after its last column. The setup packs it."""
    depth, n = b.shape[2:]
    whole, rest = divmod(n, panel)
    packed, (down, across) = e.program.temporary((whole + (rest > 0), depth, panel), b.dtype), b.strides[2:]
    panels = b._replace(shape=packed.shape, strides=(panel * across, down, across))
    with e.program.in_setup():
        if rest:
            last = packed.slice((whole, 0, 0), (1, depth, panel))
            emit_copy(e.program, e.program.constant(np.zeros((), b.dtype)).broadcast(last.shape), last)
        for starts, shape in (((0, 0, 0), (whole, depth, panel)), ((whole, 0, 0), (1, depth, rest))):
            emit_copy(e.program, panels.slice(starts, shape), packed.slice(starts, shape))
    return packed


@lowers(MatMul, has_epilogue=True)
def _matmul(e: Emitter, node: Tensor, _: MatMul) -> None:
    *batch, m, n = node.shape
    depth, itemsize = node.inputs[0].shape[-1], node.dtype.itemsize
    stack = (math.prod(batch[:-1]), math.prod(batch[-1:]))
    a = _stack(e, node.inputs[0], (*stack, m, depth), needs_unit_stride=False)
    b = _stack(e, node.inputs[1], (*stack, depth, n), needs_unit_stride=True)
    count, lanes = math.prod(stack), e.program.target.lanes(itemsize)
    widest = lanes * tile_vectors(e.program.target)
    traffic = itemsize * count * (m * depth + depth * n + m * n)
    cycles = count * m * (_up(n, lanes) // lanes) * (depth / 2 + 4) + traffic / BYTES_PER_CYCLE
    shares = e.program.shares(cycles)

    block_depth = _even_block(depth, _DEEPEST_BLOCK)
    fitting_columns = max(widest, second_level_cache_bytes() * 2 // 5 // (block_depth * itemsize) // widest * widest)
    # Threads split the rows, which keeps each sample on one core, unless too few would be left to repay packing.
    column_parts = min(-(-shares * _BLOCK_ROWS // (count * m)), shares, max(1, 2 * n // widest))
    is_b_steady = e.is_steady(node.inputs[1]) and b.buffer is e.place(node.inputs[1]).buffer
    packs_once = is_b_steady and count == 1 and not e.is_steady(node)
    if packs_once and m >= 8 * shares and 2 * b.size * itemsize <= second_level_cache_bytes():
        column_parts = 1
    block_columns = _even_block(
        n, min(fitting_columns, n if n <= 2 * _BLOCK_COLUMNS else _BLOCK_COLUMNS), lanes, math.gcd(shares, column_parts)
    )
    # A weight's gradient over many rows: each thread keeps all its sums in the cache, and packs A and B only once.
    is_deep = a.strides[2] == 1 and depth >= 2 * _SLICE_DEPTH and count == 1 and not packs_once
    is_deep &= max(m, n) >= shares * widest
    is_deep &= itemsize * (m * n // shares + _SLICE_DEPTH * (m + n)) <= second_level_cache_bytes() * 3 // 4
    if is_deep:
        block_depth, block_columns = _even_block(depth, _SLICE_DEPTH), _even_block(n, n, lanes, 1 if m > n else shares)
    panel = _even_block(block_columns, widest, lanes)
    block_columns = _up(block_columns, panel) if packs_once else block_columns
    column_blocks = -(-n // block_columns)
    row_parts = shares // math.gcd(shares, count * column_blocks)
    # With several blocks of depth, B is packed again for each block of rows.
    most_rows = m if is_deep else _BLOCK_ROWS if block_depth == depth else 5 * _BLOCK_ROWS
    block_rows = most_rows if m >= 16 * most_rows or row_parts == 1 else _even_block(m, most_rows, 2, row_parts)
    block_rows = min(block_rows, m)

    b_depth, b_column = (b.strides[2], 1) if n == 1 else b.strides[2:]
    always_pack = m >= _ROWS_THAT_REPAY_PACKING and b_depth > panel
    b_address = b.address
    if packs_once:
        b_address, b_depth, b_column = _packed_once(e, b, panel).address, panel, depth
    packs_a = a.strides[2] == 1 and a.strides[3] * itemsize >= _FAR_STRIDE and block_columns > panel
    packed_b = block_rows * block_columns
    packed_a = packed_b + block_depth * block_columns
    packed_a_row = _up(block_depth, lanes) | lanes  # An odd number of vectors, so that rows spread over the cache.
    epilogue = e.epilogue(node, (count, m, n))
    is_flat = epilogue.arguments["is_flat"] and column_blocks == 1 and block_depth == depth
    arguments = {
        "m": m,
        "n": n,
        "depth": depth,
        "inner_batch": stack[1],
        "a": a.address,
        "b": b_address,
        "b_is_packed": int(packs_once),
        **dict(zip(("a_outer", "a_inner", "a_row", "a_depth"), a.strides, strict=True)),
        **dict(zip(("b_outer", "b_inner", "b_depth", "b_column"), (*b.strides[:2], b_depth, b_column), strict=True)),
        "block_rows": block_rows,
        "block_columns": block_columns,
        "block_depth": block_depth,
        "row_blocks": -(-m // block_rows),
        "column_blocks": column_blocks,
        "panel": panel,
        "is_flat": int(is_flat),
        "sums_row": n if is_flat else block_columns,
        "always_pack": int(always_pack),
        "packed_b": packed_b,
        "packed_a": packed_a if packs_a else 0,
        "packed_a_row": packed_a_row,
        "copy": Call(Pack(node.dtype, transposes=False), {}),
        "transpose": Call(Pack(node.dtype, transposes=True), {}),
        "multiply": Call(Multiply(node.dtype), {}),
        "epilogue": epilogue,
    }
    e.program.emit(
        Gemm(node.dtype),
        arguments,
        units=count * column_blocks * -(-m // block_rows),
        cycles=cycles,
        scratch_bytes=itemsize * (packed_a + packs_a * packed_a_row * block_rows),
        flops=2 * node.size * depth,
        traffic=traffic,
    )

"""The row of a matrix product: what it packs, what it prefetches, and where that lies in its scratch memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from netbuilder.compiler.emitter import Emitter, lowers
from netbuilder.compiler.lowering.blocking import Blocks, Product, round_up
from netbuilder.compiler.lowering.skipping import emit_skipping
from netbuilder.compiler.nests import BYTES_PER_CYCLE, dense, emit_copy
from netbuilder.compiler.program import claims
from netbuilder.compiler.strided import Strided
from netbuilder.graph.reductions import MatMul
from netbuilder.graph.tensor import Tensor
from netbuilder.kernels.gemm import Gemm, Multiply, Pack, tile_vectors
from netbuilder.kernels.prefetching import ListStream, wish_bytes
from netbuilder.kernels.target import second_level_cache_bytes
from netbuilder.runtime.tape import Call

_ROWS_THAT_REPAY_PACKING = 24
_UNITS_THAT_REPAY_STEALING = 3  # For each thread.
_NEAR_BYTES = 16384  # A block that spans no more stays in the first-level cache as it lies.
_HALF_A_PAGE = 2048  # With rows so far apart, going down one panel at a time would visit each page again and again.
_FAR_STRIDE = 512  # Rows this many bytes apart crowd into a few sets of the cache, and defeat its prefetcher.


def _stack(e: Emitter, x: Tensor, shape: tuple[int, ...], needs_unit_stride: bool) -> Strided:
    place = e.place(x).reshape(shape)
    if place is None or place.buffer is None or (needs_unit_stride and 1 not in place.strides[2:]):
        place = dense(e.program, e.place(x)).reshape(shape)
    assert place is not None
    return place


def _matrix(stack: Strided) -> Strided:
    return stack._replace(shape=stack.shape[2:], strides=stack.strides[2:])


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


def _streams(places: Sequence[Strided], shape: tuple[int, int, int]) -> list[Strided]:
    """Those of an epilogue's places that it reads or writes along their rows, as (batch, rows, columns)."""
    shaped = (place.reshape(shape) for place in places if place.buffer is not None)
    return [place for place in shaped if place and place.strides[1] and place.strides[2] == 1]


def _listing(streams: Sequence[Strided]) -> Call | None:
    listing = None
    for place in streams:
        size = place.dtype.itemsize
        steps = {"batch_step": place.strides[0] * size, "row_step": place.strides[1] * size, "itemsize": size}
        listing = Call(ListStream(listing is not None), {"start": place.address, "next": listing, **steps})
    return listing


def _prefetching(product: Product, blocks: Blocks, a: Strided, streams: list[Strided]) -> tuple[dict[str, Any], int]:
    """The arguments that make the tiles prefetch A and the epilogue's arrays, and the bytes that their list takes."""
    arrays = [a, *streams]
    nbytes = sum(x.size * x.dtype.itemsize for x in arrays) + product.itemsize * product.depth * product.n
    if 4 * nbytes < second_level_cache_bytes() * product.shares:  # They will be in the cache already.
        return {"wishes_a": 0, "streams": 0}, 0
    a_shape = (blocks.rows, blocks.depth) if a.strides[3] == 1 else (blocks.depth, blocks.rows)
    room = wish_bytes(*a_shape, product.itemsize)
    room += sum(wish_bytes(blocks.rows, blocks.columns, x.dtype.itemsize) for x in streams)
    has_room = (
        4 * product.itemsize * blocks.depth * (2 * blocks.rows + blocks.columns) <= 3 * second_level_cache_bytes()
    )
    return {"wishes_a": int(has_room and 1 in a.strides[2:]), "streams": _listing(streams) or 0}, room


def _packing(e: Emitter, product: Product, blocks: Blocks, a: Strided, b: Strided, once: bool) -> dict[str, Any]:
    """The arguments that say where A and B lie, and which of them are copied to where in the scratch memory."""
    b_address, (b_depth, b_column) = b.address, (b.strides[2], 1) if product.n == 1 else b.strides[2:]
    always_pack = product.m >= _ROWS_THAT_REPAY_PACKING and b_depth > blocks.panel
    always_pack &= blocks.depth * b_depth * product.itemsize > _NEAR_BYTES
    if once:
        b_address, b_depth, b_column = _packed_once(e, b, blocks.panel).address, blocks.panel, product.depth
    keeps_b = blocks.depth == product.depth and blocks.rows < product.m
    packs_by_rows = (
        always_pack and keeps_b and b_column == 1 and not once and b_depth * product.itemsize >= _HALF_A_PAGE
    )
    packs_a = a.strides[2] == 1 and a.strides[3] * product.itemsize >= _FAR_STRIDE and blocks.columns > blocks.panel
    packed_b = blocks.rows * blocks.columns
    packed_a = packed_b + blocks.depth * (blocks.columns if keeps_b else blocks.panel)
    packed_a_row = round_up(blocks.depth, product.lanes) | product.lanes  # An odd number of vectors spreads the rows.
    return {
        "a": a.address,
        "b": b_address,
        **dict(zip(("a_outer", "a_inner", "a_row", "a_depth"), a.strides, strict=True)),
        **dict(zip(("b_outer", "b_inner", "b_depth", "b_column"), (*b.strides[:2], b_depth, b_column), strict=True)),
        "b_is_packed": int(once),
        "always_pack": int(always_pack),
        "packs_by_rows": int(packs_by_rows),
        "keeps_b": int(keeps_b),
        "packed_b": packed_b,
        "packed_a": packed_a if packs_a else 0,
        "packed_a_row": packed_a_row,
        "wishes": packed_a + packs_a * packed_a_row * blocks.rows,
        "copy": Call(Pack(a.dtype, transposes=False), {}),
        "transpose": Call(Pack(a.dtype, transposes=True), {}),
    }


@lowers(MatMul, has_epilogue=True)
def _matmul(e: Emitter, node: Tensor, _: MatMul) -> None:
    *batch, m, n = node.shape
    depth, itemsize = node.inputs[0].shape[-1], node.dtype.itemsize
    stack = (math.prod(batch[:-1]), math.prod(batch[-1:]))
    a = _stack(e, node.inputs[0], (*stack, m, depth), needs_unit_stride=False)
    b = _stack(e, node.inputs[1], (*stack, depth, n), needs_unit_stride=True)
    count, lanes = math.prod(stack), e.program.target.lanes(itemsize)
    traffic = itemsize * count * (m * depth + depth * n + m * n)
    cycles = count * m * -(-n // lanes) * (depth / 2 + 4) + traffic / BYTES_PER_CYCLE
    if count == 1 and emit_skipping(e, node, _matrix(a), _matrix(b), cycles, traffic):
        return
    widest = lanes * tile_vectors(e.program.target)
    product = Product(count, m, n, depth, itemsize, lanes, widest, e.program.shares(cycles))

    is_b_steady = e.is_steady(node.inputs[1]) and b.buffer is e.place(node.inputs[1]).buffer
    packs_once = is_b_steady and count == 1 and not e.is_steady(node)
    epilogue, places = e.epilogue(node, (count, m, n))
    streams = _streams(places, (count, m, n))
    blocks = product.blocks(a.strides[2] == 1, packs_once, updates=len(set(streams)) < len(streams))
    band_rows = product.band_rows(blocks.bands)
    row_blocks, column_blocks = -(-band_rows // blocks.rows), -(-n // blocks.columns)
    is_flat = epilogue.arguments["is_flat"] and column_blocks == 1 and blocks.depth == depth
    prefetching, wish_room = _prefetching(product, blocks, a, list(dict.fromkeys(streams)))
    arguments = {
        "m": m,
        "n": n,
        "depth": depth,
        "inner_batch": stack[1],
        **dict(zip(("block_rows", "block_columns", "block_depth", "panel", "bands"), blocks, strict=True)),
        "band_rows": band_rows,
        "row_blocks": row_blocks,
        "column_blocks": column_blocks,
        "is_flat": int(is_flat),
        "sums_row": n if is_flat else blocks.columns,
        "multiply": Call(Multiply(node.dtype), {}),
        "epilogue": epilogue,
        **prefetching,
        **_packing(e, product, blocks, a, b, packs_once),
    }
    units = count * blocks.bands * column_blocks * row_blocks
    steals = product.shares > 1 and units >= _UNITS_THAT_REPAY_STEALING * product.shares
    if steals:
        arguments |= claims(units, product.shares)
    e.program.emit(
        Gemm(node.dtype, steals),
        arguments,
        units=product.shares if steals else units,
        cycles=cycles,
        scratch_bytes=itemsize * arguments["wishes"] + wish_room,
        flops=2 * node.size * depth,
        traffic=traffic,
    )

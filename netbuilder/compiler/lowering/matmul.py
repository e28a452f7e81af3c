"""The row of a matrix product: what it packs, what it prefetches, and where that lies in its scratch memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from netbuilder.compiler.emitter import Emitter, lowers
from netbuilder.compiler.lowering.blocking import Blocks, Product, even_block, round_up
from netbuilder.compiler.lowering.skipping import emit_skipping
from netbuilder.compiler.nests import BYTES_PER_CYCLE, dense, emit_copy
from netbuilder.compiler.program import claims
from netbuilder.compiler.strided import Strided
from netbuilder.graph.reductions import MatMul
from netbuilder.graph.sizes import derive, is_free
from netbuilder.graph.tensor import Shape, Tensor
from netbuilder.kernels.gemm import Gemm, Multiply, Pack, tile_vectors
from netbuilder.kernels.prefetching import ListStream, wish_bytes
from netbuilder.kernels.target import second_level_cache_bytes
from netbuilder.runtime.tape import Call

_ROWS_THAT_REPAY_PACKING = 24
_FAR_BYTES_PER_CYCLE = 4
_STEALING_UNITS = 3  # So many for each thread repay it.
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


def _prefetching(product: Product, blocks: Blocks, setting: _Setting) -> tuple[dict[str, int], int]:
    """The arguments that make the tiles prefetch A, B and the epilogue's arrays, and the bytes of their list."""
    a, streams, size = setting.a, setting.streams, product.itemsize
    room = setting.is_b_far * wish_bytes(-(-blocks.columns // blocks.panel), blocks.depth * blocks.panel, size)
    wishes = {"wishes_a": 0, "wishes_b": int(setting.is_b_far), "wishes_streams": 0}
    elements = product.count * product.m * product.depth + product.depth * product.n
    nbytes = size * elements + product.count * product.m * product.n * sum(streams)
    if 4 * nbytes < second_level_cache_bytes() * product.shares:  # They will be in the cache already.
        return wishes, room
    a_shape = (blocks.rows, blocks.depth) if a[1] == 1 else (blocks.depth, blocks.rows)
    room += wish_bytes(*a_shape, size) + sum(wish_bytes(blocks.rows, blocks.columns, x) for x in streams)
    has_room = 4 * size * blocks.depth * (2 * blocks.rows + blocks.columns) <= 3 * second_level_cache_bytes()
    return wishes | {"wishes_a": int(has_room and 1 in a), "wishes_streams": int(bool(streams))}, room


def _packing(product: Product, blocks: Blocks, a: Shape, b: Shape, once: bool) -> dict[str, int]:
    """The arguments that say which of A and B are copied to where in the scratch memory."""
    b_depth, b_column = (b[0], 1) if product.n == 1 else b
    always_pack = product.m >= _ROWS_THAT_REPAY_PACKING and b_depth > blocks.panel
    always_pack &= blocks.depth * b_depth * product.itemsize > _NEAR_BYTES
    if once:
        b_depth, b_column = blocks.panel, product.depth
    keeps_b = blocks.depth == product.depth and blocks.rows < product.m
    packs_by_rows = (
        always_pack and keeps_b and b_column == 1 and not once and b_depth * product.itemsize >= _HALF_A_PAGE
    )
    packs_a = a[0] == 1 and a[1] * product.itemsize >= _FAR_STRIDE and blocks.columns > blocks.panel
    packed_b = blocks.rows * blocks.columns
    packed_a = packed_b + blocks.depth * (blocks.columns if keeps_b else blocks.panel)
    packed_a_row = round_up(blocks.depth, product.lanes) | product.lanes  # An odd number of vectors spreads the rows.
    return {
        "b_depth": b_depth,
        "b_column": b_column,
        "always_pack": int(always_pack),
        "packs_by_rows": int(packs_by_rows),
        "keeps_b": int(keeps_b),
        "packed_b": packed_b,
        "packed_a": packed_a if packs_a else 0,
        "packed_a_row": packed_a_row,
        "wishes": packed_a + packs_a * packed_a_row * blocks.rows,
    }


class _Setting(NamedTuple):
    """What besides its sizes decides how a product is cut up."""

    a: Shape  # The strides of one matrix.
    b: Shape
    streams: Shape  # The bytes of an element of each array that the epilogue goes through.
    updates: bool
    is_flat: bool
    packs_once: bool
    is_b_far: bool
    panel: int


def _cut_up(product: Product, setting: _Setting) -> dict[str, int]:
    """All the numbers of the row that are a matter of choice. With free sizes they are chosen anew for each."""
    blocks = product.blocks(setting.a[0] == 1, setting.packs_once, setting.updates, setting.panel)
    band_rows = product.band_rows(blocks.bands)
    row_blocks, column_blocks = -(-band_rows // blocks.rows), -(-product.n // blocks.columns)
    is_flat = setting.is_flat and column_blocks == 1 and blocks.depth == product.depth
    prefetching, wish_room = _prefetching(product, blocks, setting)
    packing = _packing(product, blocks, setting.a, setting.b, setting.packs_once)
    return {
        **dict(zip(("block_rows", "block_columns", "block_depth", "panel", "bands"), blocks, strict=True)),
        "band_rows": band_rows,
        "row_blocks": row_blocks,
        "column_blocks": column_blocks,
        "is_flat": int(is_flat),
        "sums_row": product.n if is_flat else blocks.columns,
        **prefetching,
        **packing,
        "units": product.count * blocks.bands * column_blocks * row_blocks,
        "scratch_bytes": product.itemsize * packing["wishes"] + wish_room,
    }


@lowers(MatMul, has_epilogue=True, free_sizes=True)
def _matmul(e: Emitter, node: Tensor, _: MatMul) -> None:
    *batch, m, n = node.shape
    depth, itemsize = node.inputs[0].shape[-1], node.dtype.itemsize
    stack = (math.prod(batch[:-1]), math.prod(batch[-1:]))
    a = _stack(e, node.inputs[0], (*stack, m, depth), needs_unit_stride=False)
    b = _stack(e, node.inputs[1], (*stack, depth, n), needs_unit_stride=True)
    count, lanes = math.prod(stack), e.program.target.lanes(itemsize)
    traffic = itemsize * count * (m * depth + depth * n + m * n)
    cycles = count * m * -(-n // lanes) * (depth / 2 + 4) + traffic / BYTES_PER_CYCLE
    if e.is_far(node.inputs[1]):  # Two cores fetch faster than one, even for a product that is otherwise too small.
        cycles += itemsize * node.inputs[1].size / _FAR_BYTES_PER_CYCLE
    if count == 1 and emit_skipping(e, node, _matrix(a), _matrix(b), cycles, traffic):
        return
    widest, shares = lanes * tile_vectors(e.program.target), e.program.shares(cycles)

    is_b_steady = e.is_steady(node.inputs[1]) and b.buffer is e.place(node.inputs[1]).buffer
    packs_once = is_b_steady and count == 1 and not e.is_steady(node) and not is_free(depth, n)
    panel = even_block(n, widest, lanes) if packs_once and is_free(cycles) else 0
    epilogue, places = e.epilogue(node, (count, m, n))
    streams = list(dict.fromkeys(listed := _streams(places, (count, m, n))))
    facts = tuple(x.dtype.itemsize for x in streams), len(streams) < len(listed), epilogue.arguments["is_flat"]
    setting = _Setting(a.strides[2:], b.strides[2:], *facts, packs_once, packs_once and e.is_far(node.inputs[1]), panel)
    chosen = derive(_cut_up, derive(Product, count, m, n, depth, itemsize, lanes, widest, shares), setting)
    wishes = is_free(chosen["wishes_streams"]) or chosen["wishes_streams"]
    arguments = {
        **chosen,
        **{"m": m, "n": n, "depth": depth, "inner_batch": stack[1], "b_is_packed": int(packs_once)},
        **dict(zip(("a_outer", "a_inner", "a_row", "a_depth"), a.strides, strict=True)),
        **dict(zip(("b_outer", "b_inner"), b.strides, strict=False)),
        "a": a.address,
        "b": (_packed_once(e, b, panel or chosen["panel"]) if packs_once else b).address,
        "multiply": Call(Multiply(node.dtype), {}),
        "copy": Call(Pack(a.dtype, transposes=False), {}),
        "transpose": Call(Pack(a.dtype, transposes=True), {}),
        "epilogue": epilogue,
        "streams": _listing(streams) if wishes and streams else 0,
    }
    units = chosen["units"]
    if steals := e.program.threads > 1 if is_free(units) else shares > 1 and units >= _STEALING_UNITS * shares:
        arguments |= claims(units, shares := derive(min, units, shares), e.program.threads)
    e.program.emit(
        Gemm(node.dtype, steals),
        arguments,
        units=shares if steals else units,
        cycles=cycles,
        scratch_bytes=chosen["scratch_bytes"],
        flops=2 * node.size * depth,
        traffic=traffic,
    )

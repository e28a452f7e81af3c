"""The row of an `Attention` node: its blocks of queries, and what lies where in its scratch memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from netbuilder.compiler.attention import Attention
from netbuilder.compiler.emitter import Emitter, lowers
from netbuilder.compiler.long_rows import RunningChain, is_long, running_chain
from netbuilder.compiler.lowering.blocking import even_block, round_up
from netbuilder.compiler.nests import Loop, Output, dense, emit_loop
from netbuilder.compiler.program import claims
from netbuilder.compiler.row_nests import band_arguments, bind_rows
from netbuilder.compiler.strided import Strided
from netbuilder.graph.sizes import derive, is_free
from netbuilder.graph.tensor import Tensor
from netbuilder.graph.views import inverse
from netbuilder.kernels.attention import CARRIED, Attend, Running
from netbuilder.kernels.chain import Chain
from netbuilder.kernels.gemm import Multiply, Pack
from netbuilder.kernels.prefetching import wish_bytes
from netbuilder.kernels.rowwise import REDUCTIONS, RowsOfBlock, passes_of
from netbuilder.runtime.tape import Call

_BLOCK_ROWS, _SHORT_BLOCK_ROWS = 48, 32
_SHORT_ROW = 256  # With no more keys, the masked corner of a block is a large part of it.
_SLICE_BYTES = 16384  # Of the values, which stay in the first-level cache while a block's rows pass over them.
_HEADS_PER_SHARE = 4  # With fewer, threads also share the queries of one head.
_LONG_HEAD = 512
_TILE_BYTES, _LEAST_TILE = 1 << 19, 128
_ALIGNMENT = 16  # Elements.


class _Arguments(dict[str, Any]):
    """Those of an `Attend`, and how many elements of scratch memory they have used."""

    used = 0

    def space(self, name: str, count: int) -> int:
        self[name], self.used = self.used, self.used + round_up(count, _ALIGNMENT)
        return self[name]

    def array(self, name: str, place: Strided) -> None:
        *outer, row, _ = place.strides
        self.update({name: place.address, f"{name}.row": row}, **{f"{name}.{i}": step for i, step in enumerate(outer)})

    def right_side(self, name: str, place: Strided, rows: int, width: int) -> None:
        """A matrix, `rows` of which are packed at a time."""
        transposes = place.strides[-1] != 1 and place.shape[-1] > 1
        self.array(f"{name}.b", place)
        self[f"{name}.b.column"] = place.strides[-1]
        self[f"{name}.stride"] = place.strides[-1 if transposes else -2]
        self[f"{name}.pack"] = Call(Pack(place.dtype, transposes), {})
        self.space(f"{name}.packed", rows * width)

    def wish_for(self, arrays: Sequence[Strided], is_wanted: int) -> None:
        """Have each head prefetch the next one's part of these."""
        nbytes, seen = 0, set()
        for i, place in enumerate(arrays):
            if place.strides[-1] != 1:
                place = place.transpose((*range(len(place.shape) - 2), -1, -2))
            rows = place.shape[-2] * (place.strides[-1] == 1 and place not in seen)
            seen.add(place)
            self.array(f"wish{i}", place)
            self.update({f"wish{i}.rows": rows, f"wish{i}.columns": place.shape[-1]})
            nbytes += wish_bytes(rows, place.shape[-1], place.dtype.itemsize)
        self["looks_ahead"] = is_wanted
        self.space("wishes", is_wanted * nbytes // arrays[0].dtype.itemsize)


def _in_memory(e: Emitter, x: Tensor, needs_unit_stride: bool = True) -> Strided:
    place = e.place(x)
    is_fit = place.buffer is not None and (not needs_unit_stride or 1 in (*place.strides[-2:], place.shape[-1]))
    return place if is_fit else dense(e.program, place)


def _cut_up(heads: int, queries: int, keys: int, skips: bool, may_split: bool, shares: int) -> dict[str, int]:
    """The rows of a block, the parts of a head, and the threads."""
    rows = even_block(queries, _SHORT_BLOCK_ROWS if skips and keys <= _SHORT_ROW else _BLOCK_ROWS, 8)
    parts = shares // math.gcd(shares, heads) if may_split and heads < _HEADS_PER_SHARE * shares else 1
    parts = min(parts, -(-queries // rows))
    return {"rows": rows, "parts": parts, "shares": min(shares, heads * parts)}


def _tiling(
    attention: Attention, operands: list[Strided], keys: int, key_bytes: int
) -> tuple[RunningChain | None, int]:
    """The running softmax if one is needed, and the keys of a tile. Each has `key_bytes` in scratch memory."""
    if not is_long(keys):
        return None, keys
    tile = derive(even_block, keys, max(_LEAST_TILE, _TILE_BYTES // key_bytes), _ALIGNMENT)
    if not any(step.function in REDUCTIONS for step in attention.steps):
        return None, tile
    products = [each for each in attention.yields if each.kind != "stored"]
    if [each.kind for each in products] != ["by_query"]:
        return None, keys
    is_wide = [True] * attention.sources + [place.strides[-1] != 0 for place in operands]
    stored = [each.value for each in attention.yields if each.kind == "stored"]
    running = running_chain(is_wide, attention.steps, products[0].value, stored)
    return running, tile if running else keys


def _looks_ahead(parts: int, rows: int) -> int:
    return int(parts == 1 and rows <= 2 * _SHORT_ROW)


@lowers(Attention, fills_results=True, free_sizes=True)
def _attention(e: Emitter, node: Tensor, attention: Attention) -> None:
    program, sides, dtype = e.program, node.inputs[: 2 * attention.sources], node.inputs[0].dtype
    *outer, queries, keys = shape = (*sides[0].shape[:-1], sides[1].shape[-1])
    rest = iter(node.inputs[len(sides) :])
    operands = [e.place(next(rest)) for _ in range(attention.operands)]
    others = {i: _in_memory(e, next(rest)) for i, each in enumerate(attention.yields) if each.kind != "stored"}
    heads, lanes = math.prod(outer), program.target.lanes(dtype.itemsize)
    depth = sum(x.shape[-1] for x in sides[::2]) + sum(x.shape[-1] for x in others.values())
    cycles = heads * queries * -(-keys // lanes) * (depth / 2 + 2 * len(attention.steps))
    # Sums by key would need a pass to join their parts, which only long heads repay.
    may_split = queries > _LONG_HEAD or all(each.kind != "by_key" for each in attention.yields)
    cut = derive(_cut_up, heads, queries, keys, attention.skips, may_split, program.shares(cycles))
    block_rows, shares = cut["rows"], cut["shares"]
    parts = cut["parts"] if may_split and program.threads > 1 else 1

    arguments = _Arguments(queries=queries, keys=keys, block_rows=block_rows, parts=parts)
    arguments.update({f"size.{axis}": size for axis, size in enumerate(outer)}, multiply=Call(Multiply(dtype), {}))
    running, tile = _tiling(attention, operands, keys, (depth + attention.sources * _BLOCK_ROWS) * dtype.itemsize)
    arguments["tile"] = tile
    pitch, blocks = _bind_chain(e, node, attention, running, operands, shape, arguments)
    arrays: list[Strided] = []
    for i, (a, b) in enumerate(zip(sides[::2], sides[1::2], strict=True)):
        left = _in_memory(e, a, needs_unit_stride=False)
        arguments.array(f"source{i}.a", left)
        arguments.update({f"source{i}.a.depth": left.strides[-1], f"source{i}.depth": a.shape[-1]})
        arguments.right_side(f"source{i}", right := _in_memory(e, b), a.shape[-1], pitch)
        arrays += [left, right]
    counts, joins = {"by_query": 0, "by_key": 0}, []
    for position, other in others.items():
        value, kind, order = attention.yields[position]
        name, columns, width = f"{kind}{counts[kind]}", other.shape[-1], round_up(other.shape[-1], lanes)
        counts[kind] += 1
        stored = e.result(node, position)
        assert stored is not None
        target = stored.transpose(inverse(order))
        arrays += [other, target]
        if kind == "by_key" and (is_free(parts) or parts > 1):
            partials, total = program.temporary((parts, *target.shape), dtype), target.reshape((1, *target.shape))
            assert total is not None
            joins.append(Loop(partials.shape, [partials], (), [Output(0, total, "sum")], (0,), joins=True))
            target = partials._replace(shape=target.shape, strides=partials.strides[1:])
        arguments.array(f"{name}.out", target)
        arguments.update({f"{name}.block": blocks[value], f"{name}.columns": columns, f"{name}.width": width})
        arguments[f"{name}.part"], arguments[f"{name}.slice"] = (
            target.size,
            -(-_SLICE_BYTES // (width * dtype.itemsize)),
        )
        arguments.right_side(name, other, block_rows if kind == "by_key" else tile, width)
        arguments.space(f"{name}.sums", (tile if kind == "by_key" else block_rows) * width)
    for name, x in zip(("first", "last"), rest, strict=False):
        arguments.array(name, e.place(x))
    arguments.wish_for(arrays, derive(_looks_ahead, parts, queries + keys))
    scaling = running.scaling if running else None
    program.emit(
        Attend(dtype, len(outer), attention.sources, counts["by_query"], counts["by_key"], attention.skips, scaling),
        arguments | claims(heads * parts, shares, program.threads),
        units=shares,
        cycles=cycles,
        scratch_bytes=arguments.used * dtype.itemsize,
        flops=2 * math.prod(shape) * depth,
        traffic=dtype.itemsize * (sum(x.size for x in sides) + 2 * sum(x.size for x in others.values())),
    )
    for loop in joins:
        emit_loop(program, loop)


def _bind_chain(
    e: Emitter,
    node: Tensor,
    attention: Attention,
    running: RunningChain | None,
    operands: list[Strided],
    shape: tuple[int, ...],
    arguments: _Arguments,
) -> tuple[int, dict[int, int]]:
    """Add the call that runs the chain on a block. Returns the pitch, and the block of each multiplied value."""
    dtype, yields = node.inputs[0].dtype, list(enumerate(attention.yields))
    multiplied = list(dict.fromkeys(each.value for _, each in yields if each.kind != "stored"))
    stored = [(each.value, place) for i, each in yields if each.kind == "stored" and (place := e.result(node, i))]
    steps, numbers = attention.steps, {each.value: each.value for _, each in yields}
    if running:
        steps, numbers = running.steps, running.numbers
        arguments.array("running", state := e.program.temporary((*shape[:-1], len(Running)), dtype))
        fields = [state.slice((0,) * (len(shape) - 1) + (i,), (*shape[:-1], 1)) for i in range(len(Running))]
        operands = operands + [field.broadcast(shape) for field in fields[:CARRIED]]
        stored = [*((numbers[value], place) for value, place in stored), *zip(running.state, fields, strict=True)]
    targets = [None] * len(multiplied) + [place.broadcast(shape) for _, place in stored]
    places = [None] * attention.sources + [*operands, *targets]
    stores = [(value, None) for value in (*map(numbers.__getitem__, multiplied), *(value for value, _ in stored))]
    chain, streams = bind_rows(places, [place.dtype if place else dtype for place in places], steps, stores)
    band, spare_bytes = band_arguments(e.program, chain, arguments["tile"])
    arguments.space("spare", -(-spare_bytes // dtype.itemsize))
    size = arguments["block_rows"] * band["pitch"]
    for i in range(attention.sources):
        streams[f"in{i}"] = arguments.space(f"source{i}.block", size)
    free, blocks = list(range(attention.sources)), {}
    for i, value in enumerate(multiplied):
        if (source := _finished_source(chain, numbers[value], free)) is None:
            blocks[value] = streams[f"out{i}"] = arguments.space(f"block{i}", size)
        else:
            free.remove(source)
            blocks[value] = streams[f"out{i}"] = streams[f"in{source}"]
    arguments.update(pitch=band["pitch"], rows=Call(RowsOfBlock(chain, len(shape) - 2), streams | band))
    return band["pitch"], blocks


def _finished_source(chain: Chain, value: int, sources: list[int]) -> int | None:
    """A source whose block no pass reads after the one that stores `value`."""
    passes = passes_of(chain)
    return next((i for i in sources if passes.last_read_in.get(i, 0) <= passes.ready[value]), None)

"""From a chain and the places of its operands to rows: merge axes, cut long ones into blocks, pick the kernel."""

from __future__ import annotations

import copy
import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from netbuilder.compiler.program import Program
from netbuilder.compiler.strided import Strided
from netbuilder.graph.sizes import derive, is_free, value_at_hand
from netbuilder.graph.tensor import Shape
from netbuilder.kernels.chain import Access, Chain, Operand, Step, Store
from netbuilder.kernels.functions import LIBM
from netbuilder.kernels.loops import ColumnEpilogue, Epilogue, Nest, Prologue, Single
from netbuilder.runtime.tape import Call, Row

# Long sums go in two stages, for accuracy and for threads. The blocks depend on shapes alone, and so do the bits.
_COLUMNS_PER_SUM = 4096
_ROWS_PER_SUM = 256
_LONG_ROW = 1024
_FEW_COLUMNS = 4
_ROWS_PER_BAND = 8  # Column totals stay in registers for so many rows. This changes no bit.
BYTES_PER_CYCLE = 12  # From the second-level cache, or from another core's.
_CYCLES = {"divide": 10, "sqrt": 15, "sigmoid": 25, "draw": 10, **dict.fromkeys(LIBM, 20)}  # For a vector.


class Output(NamedTuple):
    """Where a chain's value goes. The place of a reduction has size 1 along the reduced axes."""

    value: int
    place: Strided
    reduction: str | None = None


@dataclass(frozen=True)
class Loop:
    """Element-wise steps over `shape`."""

    shape: Shape
    operands: Sequence[Strided]
    steps: tuple[Step, ...]
    outputs: Sequence[Output]
    axes: Shape = ()
    joins: bool = False
    """Whether it finishes partial results. Their number may be free, and then is 1 without changing a bit."""

    @functools.cached_property
    def places(self) -> list[Strided]:
        return [*self.operands, *(output.place.broadcast(self.shape) for output in self.outputs)]

    def traffic(self) -> int:
        """The bytes read and written."""
        return sum(
            place.dtype.itemsize * math.prod(itertools.compress(place.shape, place.strides))
            for place in self.places
            if place.buffer is not None
        )

    def cycles_per_vector(self) -> float:
        return 1 + len(self.operands) / 2 + len(self.outputs) + sum(_CYCLES.get(s.function, 0.5) for s in self.steps)


class _Axis(NamedTuple):
    size: int
    strides: Shape  # One for each place.
    is_reduced: bool = False

    def blocks(self, length: int) -> _Axis:
        return _Axis(-(-self.size // length), tuple(stride * length for stride in self.strides))


def _is_single(size: int, loop: Loop) -> bool:
    return not (loop.joins and is_free(size)) and size == 1


def _merged_axes(loop: Loop, places: Sequence[Strided]) -> list[_Axis]:
    axes: list[_Axis] = []
    for position, size in enumerate(loop.shape):
        axis = _Axis(size, tuple(place.strides[position] for place in places), position in loop.axes)
        if axes and axes[-1][1:] == (axis.blocks(size).strides, axis.is_reduced):
            axes[-1] = axis._replace(size=axes[-1].size * size)
        elif not _is_single(size, loop):
            axes.append(axis)
    return axes


def _bind(
    loop: Loop, places: Sequence[Strided], outer: Sequence[_Axis], inner: _Axis, given: int | None = None
) -> tuple[Chain, dict[str, Any]]:
    """The chain, specialised to how each place lies along `inner`, and the arguments of its streams."""
    chain, names, strides = _specialised(
        loop.steps,
        tuple([(place.dtype, place.buffer is None) for place in places]),
        tuple([(output.value, output.reduction) for output in loop.outputs]),
        tuple([axis.strides for axis in outer]),
        inner.strides,
        not is_free(inner.size) and inner.size == 1,
        given,
    )
    starts = {name: places[i].offset if places[i].buffer is None else places[i].address for i, name in names}
    return chain, strides | starts


@functools.lru_cache(1024)  # The layers of a deep net differ only in their addresses.
def _specialised(
    steps: tuple[Step, ...],
    places: tuple[tuple[np.dtype, bool], ...],
    outputs: tuple[tuple[int, str | None], ...],
    outer: tuple[Shape, ...],
    inner: Shape,
    is_single: bool,
    given: int | None,
) -> tuple[Chain, list[tuple[int, str]], dict[str, Any]]:
    """The chain, the streams in memory by number and name, and their strides."""
    inputs, streams, names, strides = len(places) - len(outputs), [], [], dict[str, Any]()
    for i, ((dtype, is_position), stride) in enumerate(zip(places, inner, strict=True)):
        if i == given:
            streams.append(Operand(dtype, Access.GIVEN))
            continue
        if is_position:
            access = Access.POSITION
        elif i < inputs and not stride:
            access = Access.REPEATED if any(axis[i] for axis in outer) else Access.SCALAR
        else:
            access = Access.VECTOR if stride in (0, 1) or is_single else Access.STRIDED
        streams.append(Operand(dtype, access))
        name = f"in{i}" if i < inputs else f"out{i - inputs}"
        names.append((i, name))
        strides |= {f"{name}.inner": stride} | {f"{name}.{position}": axis[i] for position, axis in enumerate(outer)}
    stores = (Store(value, target, kind) for (value, kind), target in zip(outputs, streams[inputs:], strict=True))
    return Chain(tuple(streams[:inputs]), steps, tuple(stores)), names, strides


def epilogue_call(loop: Loop, given: int, shape: tuple[int, int, int]) -> Call | None:
    """`loop` as the epilogue of a product of (batch, rows, columns), if its places can be indexed that way."""
    places = [place for place in (place.reshape(shape) for place in loop.places) if place]
    if len(places) < len(loop.operands) + len(loop.outputs):
        return None
    *outer, inner = (_Axis(n, tuple(p.strides[i] * (n > 1) for p in places)) for i, n in enumerate(shape))
    chain, arguments = _bind(loop, places, outer, inner, given)
    arguments["is_flat"] = all(p.strides[1] == shape[2] * p.strides[2] for p in places)
    return Call(Epilogue(chain, places[given].dtype), arguments)


def prologue_call(loop: Loop) -> Call:
    """`loop`, whose operands are dense or the same for all rows of the last axis, as a `Prologue`."""
    rows = _Axis(0, tuple(loop.shape[-1] * place.is_dense for place in loop.operands))
    columns = _Axis(loop.shape[-1], tuple(place.strides[-1] for place in loop.operands))
    chain, arguments = _bind(loop, loop.operands, [rows], columns)
    result = Store(len(loop.operands) + len(loop.steps) - 1, Operand(loop.steps[-1].dtype, Access.GIVEN))
    return Call(Prologue(chain._replace(stores=(result,))), arguments)


def column_epilogue_call(program: Program, loop: Loop, slots: int) -> tuple[Call, Loop | None] | None:
    """Like `epilogue_call`, for rows of the last axis. Reductions over them go to `slots`, which a loop then joins."""
    columns, outputs = loop.shape[-1], list(loop.outputs)
    shape = (1, math.prod(loop.shape[:-1]), columns)
    places = [place for place in (place.reshape(shape) for place in loop.places) if place]
    if len(places) < len(loop.places):
        return None
    strides = [(0, place.strides[1], place.strides[2] * (columns > 1)) for place in places]
    partials: list[Strided] = []
    totals = []
    for i, output in enumerate(outputs, len(loop.operands)):
        if output.reduction:
            total = output.place._replace(shape=(1, columns), strides=(0, output.place.strides[-1]))
            totals.append(Output(len(partials), total, output.reduction if slots > 1 else None))
            partials.append(program.temporary((slots, columns), total.dtype))
            places[i], strides[i] = partials[-1], (columns, 0, 1)
    *outer, inner = (_Axis(*axis) for axis in zip(shape, zip(*strides, strict=True), strict=True))
    chain, arguments = _bind(loop, places, outer, inner, given=0)
    joining = Loop((slots, columns), partials, (), totals, (0,)) if totals else None
    return Call(ColumnEpilogue(chain, places[0].dtype), arguments), joining


def _rows_per_sum(rows: int, rest: int) -> int:
    return max(1, _ROWS_PER_SUM // rest) if rows * rest > 2 * _ROWS_PER_SUM else max(1, rows)


def _columns_per_sum(columns: int) -> int:
    return _COLUMNS_PER_SUM if columns > 2 * _COLUMNS_PER_SUM else max(1, columns)


def _may_grow_long(columns: Any) -> bool:
    """Numbers of ids come many to a plan, and a threshold for each would multiply the plans."""
    return bool(columns.sizes.counts) or columns.value > _COLUMNS_PER_SUM // 2


def _columns_per_share(columns: int, units: int, shares: int) -> int:
    """Rows that do not divide evenly among the threads are cut."""
    is_cut = units % shares and units < 8 * shares
    return max(1, min(columns, -(-columns // (16 * shares)) * 16) if is_cut else columns)


def emit_loop(program: Program, loop: Loop) -> None:
    """The layers of a deep net differ only in their addresses, so a row is worked out once and then copied."""
    if not loop.joins and not math.prod(loop.shape):
        return
    places = [*loop.operands, *[output.place for output in loop.outputs]]
    layout = [(place.buffer is None, place.shape, place.strides, place.dtype) for place in places]
    stores = [(output.value, output.reduction) for output in loop.outputs]
    key = (loop.shape, loop.steps, loop.axes, loop.joins, *layout, *stores)
    if (known := program.loops.get(key)) is None:
        count = len(program.rows)
        _emit_new_loop(program, loop)
        if len(program.rows) == count + 1:
            program.loops[key] = copy.copy(program.rows[-1])
        return
    arguments, inputs = dict(known.call.arguments), len(loop.operands)
    for i, place in enumerate(places):
        arguments[f"in{i}" if i < inputs else f"out{i - inputs}"] = place.address if place.buffer else place.offset
    call, costs = Call(known.call.kernel, arguments), (known.flops, known.traffic)
    program.rows.append(Row(call, known.units, known.shares, 0, None, *costs, program.origins))


def _is_short_and_strided(axis: _Axis, outer: _Axis) -> bool:
    """As an image's colours are when they become its innermost axis. Vectors then run better along the pixels."""
    if is_free(axis.size) or axis.size > _FEW_COLUMNS:
        return False
    pairs = zip(axis.strides, outer.strides, strict=True)
    return any(not is_free(step) and step == 1 and stride != 0 for stride, step in pairs)


def _emit_new_loop(program: Program, loop: Loop) -> None:
    places = loop.places
    *outer, inner = _merged_axes(loop, places) or [_Axis(1, (0,) * len(places))]
    if _is_single(inner.size, loop):
        chain, arguments = _bind(loop, places, [], inner)
        program.emit(Single(chain), arguments)
        return
    lanes = program.target.lanes()
    if outer and not loop.axes and _is_short_and_strided(inner, outer[-1]):
        outer[-1], inner = inner, outer[-1]
    kept, reduced = ([axis for axis in outer if axis.is_reduced == flag] for flag in (False, True))
    cycles = math.prod(axis.size for axis in outer) * (2 + -(-inner.size // lanes) * loop.cycles_per_vector())
    traffic = loop.traffic()
    cycles += traffic / BYTES_PER_CYCLE
    if any(abs(stride) > 1 for stride in inner.strides):
        cycles += math.prod(loop.shape)
    limits = {"all_rows": 0, "row_step": 0, "all_columns": inner.size, "column_step": 0}
    stages = []  # The kept axes along which there are partial results.

    if reduced:
        limits["all_rows"] = reduced[0].size
        rest = math.prod(axis.size for axis in reduced[1:])
        if (is_free(reduced[0].size, rest) and not loop.joins) or reduced[0].size * rest > 2 * _ROWS_PER_SUM:
            limits["row_step"] = rows = derive(_rows_per_sum, reduced[0].size, rest)
            kept.insert(0, reduced[0].blocks(rows))
            reduced[0] = reduced[0]._replace(size=rows)
            stages.append(0)
    units, shares = math.prod(axis.size for axis in kept), program.shares(cycles)
    if inner.is_reduced:
        is_long = is_free(inner.size) and not loop.joins and _may_grow_long(inner.size)
        is_cut, columns = is_long or inner.size > 2 * _COLUMNS_PER_SUM, derive(_columns_per_sum, inner.size)
        columns = columns if is_cut else inner.size
    elif is_free(columns := derive(_columns_per_share, inner.size, units, shares)):
        # One plan serves all sizes, so it cuts the rows only where their being few is likely, and the cut is cheap.
        is_cut = program.threads > 1 and (not kept or bool(reduced) or value_at_hand(inner.size) >= _LONG_ROW)
        columns = columns if is_cut else inner.size
    else:
        is_cut = columns < inner.size
    if is_cut:
        limits["column_step"] = columns
        stages += [len(kept)] * inner.is_reduced
        kept.append(inner.blocks(columns))
    kept = kept or [_Axis(1, (0,) * len(places))]

    second_stage = None
    if stages:
        second_stage, places, kept, inner = _with_partial_results(program, loop, kept, inner, stages, limits)
    chain, arguments = _bind(loop, places, kept + reduced, inner)
    arguments.update({f"size.{position}": axis.size for position, axis in enumerate(kept + reduced)})
    program.emit(
        Nest(chain, len(kept), len(reduced), inner.is_reduced),
        {**arguments, **limits, "columns": columns, "band": _ROWS_PER_BAND},
        units=math.prod(axis.size for axis in kept),
        cycles=cycles,
        flops=math.prod(loop.shape) * (len(loop.steps) + sum(bool(out.reduction) for out in loop.outputs)),
        traffic=traffic,
    )
    if second_stage:
        emit_loop(program, second_stage)


def _with_partial_results(
    program: Program, loop: Loop, kept: list[_Axis], inner: _Axis, stages: list[int], limits: dict[str, int]
) -> tuple[Loop, list[Strided], list[_Axis], _Axis]:
    """Send the reductions to temporaries that keep the `stages` axes; returns the loop that finishes them, too."""
    places = list(loop.places)
    is_chunked = bool(limits["column_step"]) and not inner.is_reduced
    axes = kept[: len(kept) - is_chunked] + [inner] * (not inner.is_reduced)
    shape = tuple(axis.size for axis in axes)
    columns = [list(axis.strides) for axis in axes]
    partials: list[Strided] = []
    outputs = []
    for i, output in enumerate(loop.outputs, len(loop.operands)):
        if output.reduction:
            final_shape = tuple(1 if position in stages else size for position, size in enumerate(shape))
            final = output.place._replace(shape=final_shape, strides=tuple(axis.strides[i] for axis in axes))
            outputs.append(Output(len(partials), final, output.reduction))
            places[i] = program.temporary(shape, final.dtype)
            partials.append(places[i])
            for strides, stride in zip(columns, places[i].strides, strict=True):
                strides[i] = stride
    axes = [axis._replace(strides=tuple(strides)) for axis, strides in zip(axes, columns, strict=True)]
    if not inner.is_reduced:
        inner = axes.pop()
        axes += [inner.blocks(limits["column_step"])] if is_chunked else []
    return (
        replace(loop, shape=shape, operands=partials, steps=(), outputs=outputs, axes=tuple(stages), joins=True),
        places,
        axes,
        inner,
    )


def emit_copy(program: Program, source: Strided, target: Strided) -> None:
    if source != target:
        if not target.is_dense:
            order = target.order
            source, target = source.transpose(order), target.transpose(order)
        emit_loop(program, Loop(target.shape, [source], (), [Output(0, target)]))


def dense(program: Program, place: Strided) -> Strided:
    """`place` if it is dense, or else a copy that is."""
    if place.is_dense:
        return place
    packed = program.temporary(place.shape, place.dtype)
    emit_copy(program, place, packed)
    return packed

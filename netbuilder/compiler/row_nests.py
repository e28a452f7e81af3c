"""From a `RowGroup` and the places of its operands to a row of the tape."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from netbuilder.compiler.fusion import root
from netbuilder.compiler.nests import BYTES_PER_CYCLE, Loop, Output, dense, emit_copy, emit_loop
from netbuilder.compiler.program import Program
from netbuilder.compiler.rowwise import RowGroup
from netbuilder.compiler.strided import Strided
from netbuilder.graph.elementwise import Map
from netbuilder.graph.reductions import Reduce
from netbuilder.graph.sizes import derive, is_free
from netbuilder.graph.tensor import Shape, Tensor
from netbuilder.kernels.chain import Access, Chain, Operand, Step, Store
from netbuilder.kernels.rowwise import MOST_BAND, RowNest, passes_of

_BAND_ELEMENTS = 1024
_BLOCK_ELEMENTS = 4096
_ROWS_PER_TOTAL = 64
_CYCLES_PER_PASS = 20


def bind_rows(
    places: Sequence[Strided | None], dtypes: Sequence[Any], steps: Sequence[Step], stores: Sequence[tuple[int, Any]]
) -> tuple[Chain, dict[str, Any]]:
    """A chain of `kernels.rowwise` and its arguments. `places` are the operands and then the stores; None is GIVEN."""
    inputs, streams, arguments = len(places) - len(stores), [], dict[str, Any]()
    for i, (place, dtype) in enumerate(zip(places, dtypes, strict=True)):
        if place is None:
            streams.append(Operand(dtype, Access.GIVEN))
            continue
        *outer, inner = place.strides
        access = Access.REPEATED if not inner else Access.VECTOR if inner == 1 else Access.STRIDED
        streams.append(Operand(dtype, Access.POSITION if place.buffer is None else access))
        name = f"in{i}" if i < inputs else f"out{i - inputs}"
        arguments |= {name: place.offset if place.buffer is None else place.address, f"{name}.inner": inner}
        arguments |= {f"{name}.{axis}": stride for axis, stride in enumerate(outer)}
    targets = (Store(value, target, kind) for (value, kind), target in zip(stores, streams[inputs:], strict=True))
    return Chain(tuple(streams[:inputs]), tuple(steps), tuple(targets)), arguments


def _band(columns: int, lanes: int) -> dict[str, int]:
    """Its rows, and their pitch: an odd number of vectors spreads them over the cache's sets."""
    return {"band": max(1, min(MOST_BAND, _BAND_ELEMENTS // columns)), "pitch": (-(-columns // lanes) | 1) * lanes}


def band_arguments(program: Program, chain: Chain, columns: int) -> tuple[dict[str, int], int]:
    """How the rows go through their passes, and the bytes that they need at the start of the scratch memory."""
    band = derive(_band, columns, program.target.lanes())
    return band, band["band"] * band["pitch"] * passes_of(chain).spare_bytes


def emit_rows(
    program: Program, group: RowGroup, place: Callable[[Tensor], Strided], outputs: Mapping[Tensor, Strided]
) -> None:
    """Emit the group's kernel. It stores the nodes that have `outputs`."""
    numbers = {x: i for i, x in enumerate(group.operands)}
    steps: list[Step] = []
    for node in group.body:
        inputs = tuple(numbers[x if x in numbers else root(x)] for x in node.inputs)
        if node in group.totals:
            numbers[node] = inputs[0]
        else:
            numbers[node] = len(group.operands) + len(steps)
            assert isinstance(node.primitive, Map | Reduce)
            function = node.primitive.function if isinstance(node.primitive, Map) else node.primitive.kind
            steps.append(Step(function, node.dtype, inputs))
    plain = {x: target for x, target in outputs.items() if x not in group.totals}
    wanted = [*map(place, group.operands), *plain.values()]
    shape = group.extent if all(_as_rows(x, group.extent) for x in wanted) or len(group.shape) < 2 else group.shape
    sources = [x if _as_rows(x, shape) else dense(program, x) for x in wanted[: len(group.operands)]]
    targets = [x if _as_rows(x, shape) else program.temporary(x.shape, x.dtype) for x in plain.values()]
    totals = [Output(numbers[x], outputs[x], x.primitive.kind) for x in outputs if x in group.totals]  # type: ignore[attr-defined]
    stores = [Output(numbers[x], target) for x, target in zip(plain, targets, strict=True)]
    _emit(program, shape, sources, steps, stores, totals)
    for target, home in zip(targets, plain.values(), strict=True):
        emit_copy(program, target, home)


def _as_rows(place: Strided, shape: Shape) -> Strided | None:
    if place.size == math.prod(shape):
        return place.reshape(shape)
    narrow = place.reshape((*shape[:-1], 1))
    return narrow and narrow.broadcast(shape)


def _emit(
    program: Program,
    shape: Shape,
    sources: Sequence[Strided],
    steps: Sequence[Step],
    stores: Sequence[Output],
    totals: Sequence[Output],
) -> None:
    *outer, rows, columns = shape
    block_rows = _ROWS_PER_TOTAL if totals else -(-_BLOCK_ELEMENTS // columns)
    blocks = (*outer, -(-rows // block_rows))
    units = math.prod(blocks)
    places = [x for x in (_as_rows(x, shape) for x in (*sources, *(store.place for store in stores))) if x]
    loop = Loop(shape, places, tuple(steps), [])
    places = [x._replace(strides=(*x.strides[:-2], 0, *x.strides[-2:])) for x in places]
    partials = [program.temporary((*blocks, columns), total.place.dtype) for total in totals]
    places += [x._replace(strides=(*x.strides[:-1], 0, 1)) for x in partials]
    kinds = [(store.value, store.reduction) for store in (*stores, *totals)]
    chain, arguments = bind_rows(places, [x.dtype for x in places], steps, kinds)
    band, spare_bytes = band_arguments(program, chain, columns)
    arguments |= {f"size.{axis}": size for axis, size in enumerate(blocks)}
    per_row = (
        -(-columns // program.target.lanes()) * loop.cycles_per_vector() + _CYCLES_PER_PASS * passes_of(chain).count
    )
    program.emit(
        RowNest(chain, len(outer)),
        {**arguments, **band, "rows": rows, "block_rows": block_rows, "columns": columns},
        units=units,
        cycles=math.prod(shape[:-1]) * per_row + loop.traffic() / BYTES_PER_CYCLE,
        scratch_bytes=spare_bytes,
        flops=math.prod(shape) * len(passes_of(chain).computed_in),
        traffic=loop.traffic(),
    )
    if totals:
        flat = [Strided.dense(x.buffer, (units, columns), x.dtype) for x in partials]
        are_many = is_free(units) or units > 1
        ends = [
            Output(i, Strided(x.buffer, (1, columns), (0, 1), x.dtype, x.offset), kind if are_many else None)
            for i, (_, x, kind) in enumerate(totals)
        ]
        emit_loop(program, Loop((units, columns), flat, (), ends, (0,), joins=True))

"""Joins the kernels around a reduction along rows into one, which visits each row once.

Any normalization, softmax or cross-entropy is such a run of kernels, and so is its gradient. Each of them is *wide*,
over all of (rows, columns), or *narrow*, over the rows alone.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from netbuilder.compiler.fusion import Group, producer, root
from netbuilder.compiler.nests import BYTES_PER_CYCLE, Loop, Output, dense, emit_copy, emit_loop
from netbuilder.compiler.program import Program
from netbuilder.compiler.strided import Bound, Strided
from netbuilder.graph.elementwise import Map
from netbuilder.graph.reductions import Reduce
from netbuilder.graph.sizes import derive, is_free
from netbuilder.graph.sources import Iota
from netbuilder.graph.tensor import Shape, Tensor
from netbuilder.graph.views import View
from netbuilder.kernels.chain import Access, Chain, Operand, Step, Store
from netbuilder.kernels.rowwise import MOST_BAND, RowNest, passes_of

MOST_STEPS = 96
_LONG_ROW, _LONGEST_ROW, _LEAST_LONG_ROWS = 8192, 65536, 8  # Threads share a few long rows better in pieces.
_FARTHEST = 64  # Kernels between two that are joined. The limit keeps planning linear.
_BAND_ELEMENTS = 1024
_BLOCK_ELEMENTS = 4096
_ROWS_PER_TOTAL = 64
_CYCLES_PER_PASS = 20


def strides_of(x: Tensor) -> Strided | None:
    """How `x` lies in the memory of its root."""
    if isinstance(x.primitive, View):
        place = strides_of(x.inputs[0])
        return place and place.through(x)
    return x.primitive.place if isinstance(x.primitive, Bound) else Strided.dense(None, x.shape, x.dtype)


def reads_own_row(x: Tensor, rows: int, columns: int) -> bool:
    """Whether row r of `x` is row r of its root, which is either as large as `x` or has one element for each row."""
    if x.size not in (rows, rows * columns) or root(x).size not in (rows, x.size):
        return False
    place = strides_of(x)
    place = place and place.reshape((rows, x.size // rows))
    if place is None or place.offset != 0:
        return False
    wanted = (columns, 1) if root(x).size != rows else (1, 0)
    return all(size == 1 or a == b for size, a, b in zip(place.shape, place.strides, wanted, strict=True))


def row_length(shape: Shape, axes: Shape) -> int | None:
    """How many elements a reduction covers, if they are the last of `shape`."""
    is_last = all(axis in axes or shape[axis] == 1 for axis in range(axes[0], len(shape)))
    return math.prod(shape[axes[0] :]) if is_last else None


def _leading(shape: Shape, columns: int) -> Shape | None:
    """The axes in front of those that make up a row."""
    return next((shape[:end] for end in range(len(shape), -1, -1) if math.prod(shape[end:]) == columns), None)


@dataclass(eq=False)
class RowGroup(Group):
    """Its `shape` ends in the columns. Nodes read each other through views that keep each row in its place."""

    totals: set[Tensor] = field(default_factory=set)  # The reductions over all rows, which nothing inside may read.
    joined: int = 1

    @property
    def extent(self) -> tuple[int, int]:
        return math.prod(self.shape[:-1]), self.shape[-1]

    @property
    def operands(self) -> list[Tensor]:
        inside = set(self.body)
        return list({x: None for node in self.body for x in node.inputs if root(x) not in inside})

    @classmethod
    def around(cls, group: Group) -> RowGroup | None:
        """A group that reduces rows, as the start of a larger one."""
        if group.head is not None or not group.axes or not (columns := row_length(group.shape, group.axes)):
            return None
        leading = group.shape[: group.axes[0]]
        if is_free(columns) and math.prod(leading) == 1:  # Such as a mean over the batch.
            return None
        if columns > _LONG_ROW and (columns > _LONGEST_ROW or math.prod(leading) < _LEAST_LONG_ROWS):
            return None
        host = cls((*leading, columns), group.position, is_open=False, joined=0)
        return host if host.fits(group) else None

    def fits(self, group: Group) -> bool:
        (rows, columns), size = self.extent, math.prod(group.shape)
        if group.head is not None or len(self.body) + len(group.body) > MOST_STEPS:
            return False
        if not (self._fits_narrow(group) if size == rows else size == rows * columns and self._fits_wide(group)):
            return False
        inside = set(self.body)
        own = (x for x in group.operands if root(x) in inside)
        return all(root(x) not in self.totals and reads_own_row(x, rows, columns) for x in own)

    def _is_along_rows(self, group: Group) -> bool:
        return group.axes is not None and row_length(group.shape, group.axes) == self.shape[-1]

    @staticmethod
    def _fits_narrow(group: Group) -> bool:
        return not group.axes and not any(isinstance(root(x).primitive, Iota) for x in group.operands)

    def _fits_wide(self, group: Group) -> bool:
        if (leading := _leading(group.shape, self.shape[-1])) is None:
            return False
        across_rows = tuple(axis for axis, size in enumerate(leading) if size != 1)
        if group.axes not in (None, across_rows) and not self._is_along_rows(group):
            return False
        return all((place := strides_of(x)) and place.reshape((*leading, self.shape[-1])) for x in group.operands)

    def take(self, group: Group) -> None:
        if group.axes and not self._is_along_rows(group):
            self.totals.update(node for node in group.body if isinstance(node.primitive, Reduce))
        leading = _leading(group.shape, self.shape[-1]) if math.prod(group.shape) == math.prod(self.shape) else None
        if leading and len(leading) >= len(self.shape):
            self.shape = (*leading, self.shape[-1])
        self.body = sorted(self.body + group.body, key=lambda node: node.serial)
        self.joined += 1


def join_rows(
    groups: Sequence[Group], steady: Collection[Tensor], kept: Collection[Tensor], state: Collection[Tensor]
) -> list[Group]:
    """The groups, in an order in which they can run.

    The `kept` nodes are stored in any case. Groups that write `state` stay as they are, to do so in place.
    """
    if not any(group.axes and row_length(group.shape, group.axes) for group in groups):
        return list(groups)
    order: list[Group] = []
    made_by: dict[Tensor, Group] = {}
    read_by: dict[Tensor, Group] = {}
    firsts: dict[Group, Group] = {}
    for group in groups:
        host, sources = None, [producer(x) for x in group.operands]
        if group.head is None and not any(node in state for node in group.body):
            for near in dict.fromkeys(known[x] for known in (made_by, read_by) for x in sources if x in known):
                is_alike = isinstance(near, RowGroup) and (near.body[0] in steady) == (group.body[0] in steady)
                if is_alike and near.fits(group) and _bring_forward(order, made_by, near, group):  # type: ignore[attr-defined]
                    host = near
                    break
            if host is None and (host := RowGroup.around(group)):
                order.append(host)
                firsts[host] = group
        if isinstance(host, RowGroup):
            host.take(group)
            read_by.update({x: host for x in sources if x.size == math.prod(host.shape) and not x.is_static})
        else:
            order.append(group)
        made_by.update(dict.fromkeys(group.members, host or group))
    order = [firsts[group] if isinstance(group, RowGroup) and group.joined == 1 else group for group in order]
    for position, group in enumerate(order):
        group.position = position
    _draw_in(order, steady, kept)
    return order


def _bring_forward(order: list[Group], made_by: Mapping[Tensor, Group], host: Group, group: Group) -> bool:
    """Move all that `group` needs in front of `host`, unless some of that needs `host`."""
    recent = order[-_FARTHEST:]
    if host not in recent:
        return False
    later = recent[recent.index(host) + 1 :]
    needed = {made_by.get(producer(x)) for x in group.operands} - {host}
    for other in reversed(later):
        if other in needed:
            needed.update(made_by.get(producer(x)) for x in other.operands)
    if host in needed:
        return False
    order[-len(later) - 1 :] = [*(x for x in later if x in needed), host, *(x for x in later if x not in needed)]
    return True


def _draw_in(groups: Sequence[Group], steady: Collection[Tensor], kept: Collection[Tensor]) -> None:
    """Take over the steps that an earlier kernel does for this one alone, on values that it stores anyway."""
    made_by = {node: group for group in groups for node in group.members}
    readers: dict[Tensor, set[Tensor]] = {node: set() for node in made_by}
    for node in made_by:
        for x in node.inputs:
            readers.get(root(x), set()).add(node)
    for host in groups:
        if not isinstance(host, RowGroup):
            continue
        for x in dict.fromkeys(map(root, host.operands)):
            maker = made_by.get(x)
            if maker is None or maker.head is None or not isinstance(x.primitive, Map) or x in kept or x in steady:
                continue
            uses = [source for node in readers[x] for source in node.inputs if root(source) is x]
            is_own = all(made_by[node] is host for node in readers[x]) and x.size == math.prod(host.shape)
            inner = [source for source in x.inputs if made_by.get(source) is maker]
            are_stored = all(any(made_by[node] is host for node in readers[source]) for source in inner)
            step = Group(x.shape, 0, body=[x])
            if is_own and are_stored and all(reads_own_row(use, *host.extent) for use in uses) and host.fits(step):
                maker.body.remove(x)
                host.take(step)
                made_by[x] = host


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
    shape = group.extent if all(_as_rows(x, group.extent) for x in wanted) else group.shape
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

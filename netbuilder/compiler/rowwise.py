"""Joins the kernels around a reduction along rows into one, which visits each row once.

Any normalization, softmax or cross-entropy is such a run of kernels, and so is its gradient. Each of them is *wide*,
over all of (rows, columns), or *narrow*, over the rows alone.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from netbuilder.compiler.fusion import Group, producer, root
from netbuilder.compiler.strided import Bound, Strided
from netbuilder.graph.elementwise import Map
from netbuilder.graph.reductions import Reduce
from netbuilder.graph.sizes import is_free, is_identical
from netbuilder.graph.sources import Iota
from netbuilder.graph.tensor import Shape, Tensor, by_age

MOST_STEPS = 96
_LONG_ROW, _LONGEST_ROW, _LEAST_LONG_ROWS = 8192, 65536, 8  # Threads share a few long rows better in pieces.
_FARTHEST = 64  # Kernels between two that are joined. The limit keeps planning linear.


def strides_of(x: Tensor) -> Strided | None:
    """How `x` lies in the memory of its root."""
    if x.base is not None:
        place = strides_of(x.inputs[0])
        return place and place.through(x)
    return x.primitive.place if isinstance(x.primitive, Bound) else Strided.dense(None, x.shape, x.dtype)


def reads_own_row(x: Tensor, rows: int, columns: int) -> bool:
    """Whether row r of `x` is row r of its root, which is either as large as `x` or has one element for each row."""
    if x.size not in (rows, rows * columns) or root(x).size not in (rows, x.size):
        return False
    if x.base is None and x.inputs:  # Dense.
        return True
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
    parts: list[Group] = field(default_factory=list)

    @property
    def extent(self) -> tuple[int, int]:
        return math.prod(self.shape[:-1]), self.shape[-1]

    @staticmethod
    def _read_by(members: list[Tensor]) -> list[Tensor]:
        inside = set(members)
        return list({x: None for node in members for x in node.inputs if x not in inside and x.base not in inside})

    @property
    def reduces_rows(self) -> bool:
        return any(map(self._is_along_rows, self.parts))

    @classmethod
    def around(cls, group: Group) -> RowGroup | None:
        """A group with a reduction, as the start of a larger one."""
        if not group.axes:
            return None
        columns = row_length(group.shape, group.axes)
        leading, columns = (group.shape[: group.axes[0]], columns) if columns else (group.shape[:-1], group.shape[-1])
        # One free row, such as a mean over the batch, stays a plain loop. Only along one axis are its bits the same.
        if math.prod(leading) == 1 and (is_free(columns) or len(group.axes) > 1):
            return None
        if columns > _LONG_ROW and (columns > _LONGEST_ROW or math.prod(leading) < _LEAST_LONG_ROWS):
            return None
        host = cls((*leading, columns), group.position, is_open=False)
        return host if columns != 1 and host.fits(group) else None

    def fits(self, group: Group) -> bool:
        (rows, columns), size = self.extent, math.prod(group.shape)
        if group.head is not None or len(self.body) + len(group.body) > MOST_STEPS:
            return False
        if not (group.axes or self.reduces_rows):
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
        self.body = sorted(self.body + group.body, key=by_age)
        self.parts.append(group)


def join_rows(
    groups: Sequence[Group], steady: Collection[Tensor], kept: Collection[Tensor], state: Collection[Tensor]
) -> list[Group]:
    """The groups, in an order in which they can run.

    The `kept` nodes are stored in any case. Groups that write `state` stay as they are, to do so in place.
    """
    if not any(group.axes and row_length(group.shape, group.axes) for group in groups):
        return list(groups)
    joiner = _Joiner(steady)
    for group in groups:
        if group.head is not None or any(node in state for node in group.body):
            joiner.append(group)
        elif not joiner.join(group):
            joiner.start(joiner.without_narrow_maps(group))
    order: list[Group] = []
    for group in joiner.order:
        is_needless = isinstance(group, RowGroup) and (len(group.parts) == 1 or not group.reduces_rows)
        order += group.parts if isinstance(group, RowGroup) and is_needless else [group]
    for position, group in enumerate(order):
        group.position = position
    _draw_in(order, steady, kept)
    return order


class _Joiner:
    """Builds up the order, a group at a time."""

    def __init__(self, steady: Collection[Tensor]) -> None:
        self.order: list[Group] = []
        self._steady = steady
        self._made_by: dict[Tensor, Group] = {}
        self._read_by: dict[Tensor, Group] = {}

    def append(self, group: Group) -> None:
        self.order.append(group)
        self._made_by.update(dict.fromkeys(group.members, group))

    def start(self, group: Group) -> None:
        self.append((host := RowGroup.around(group)) or group)
        if host:
            self._give(host, group)

    def join(self, group: Group, size: int | None = None) -> bool:
        """Give `group` to a kernel that makes or reads what it reads; with a `size`, to one of so many rows."""
        sources = [producer(x) for x in group.operands]
        for host in dict.fromkeys(known[x] for known in (self._made_by, self._read_by) for x in sources if x in known):
            if not isinstance(host, RowGroup) or (host.body[0] in self._steady) != (group.body[0] in self._steady):
                continue
            if (
                (size is None or is_identical([size], host.extent[:1]))
                and host.fits(group)
                and self._bring_forward(host, group)
            ):
                self._give(host, group)
                return True
        return False

    def without_narrow_maps(self, group: Group) -> Group:
        """The steps that lead up to a mean over the rows, as of a loss, are better off with those rows."""
        maps = [node for node in group.body if isinstance(node.primitive, Map)]
        if group.axes and maps and self.join(Group(group.shape, group.position, body=maps), math.prod(group.shape)):
            return replace(group, body=[node for node in group.body if isinstance(node.primitive, Reduce)])
        return group

    def _give(self, host: RowGroup, group: Group) -> None:
        host.take(group)
        self._made_by.update(dict.fromkeys(group.body, host))
        wide = (x for x in map(root, group.operands) if is_identical([x.size], [math.prod(host.shape)]))
        self._read_by.update({x: host for x in wide if not x.is_static})

    def _bring_forward(self, host: Group, group: Group) -> bool:
        """Move all that `group` needs in front of `host`, unless some of that needs `host`."""
        recent = self.order[-_FARTHEST:]
        if host not in recent:
            return False
        later = recent[recent.index(host) + 1 :]
        needed = {self._made_by.get(producer(x)) for x in group.operands} - {host}
        for other in reversed(later):
            if other in needed:
                needed.update(self._made_by.get(producer(x)) for x in other.operands)
        if host in needed:
            return False
        self.order[-len(later) - 1 :] = [
            *(x for x in later if x in needed),
            host,
            *(x for x in later if x not in needed),
        ]
        return True


def _draw_in(groups: Sequence[Group], steady: Collection[Tensor], kept: Collection[Tensor]) -> None:
    """Take over the steps that an earlier kernel does for this one alone, on values that it stores anyway."""
    made_by = {node: group for group in groups for node in group.members}
    in_epilogues = (node for group in groups if group.head is not None and group.body for node in group.members)
    readers: dict[Tensor, set[Tensor]] = {node: set() for node in in_epilogues}
    for node in made_by:
        for x in node.inputs:
            if x in readers or x.base in readers:
                readers[root(x)].add(node)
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

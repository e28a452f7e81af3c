"""Groups nodes into kernels, and puts the groups in order."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from netbuilder.graph.blocks import Result
from netbuilder.graph.elementwise import Map
from netbuilder.graph.reductions import Reduce
from netbuilder.graph.sizes import is_identical
from netbuilder.graph.tensor import Shape, Tensor, by_age
from netbuilder.graph.views import Reshape, Transpose, View

_LONGEST_CHAIN = 64  # Compile time grows faster than a chain does, and long chains run out of registers.


@dataclass(eq=False)
class Group:
    """What one kernel computes: a `head` with a kernel of its own, element-wise `body` nodes, or both in that order."""

    shape: Shape
    position: int  # Everything that the group reads is ready before this place in the order of the nodes.
    head: Tensor | None = None
    body: list[Tensor] = field(default_factory=list)
    axes: Shape | None = None  # What the reductions in the body reduce.
    is_open: bool = True
    _known: tuple[list[Tensor], list[Tensor]] | None = field(default=None, init=False, repr=False)

    @property
    def members(self) -> list[Tensor]:
        return self.body if self.head is None else [self.head, *self.body]

    @property
    def operands(self) -> list[Tensor]:
        """What it reads from outside. Each pass asks, and few groups change between them."""
        members = self.members
        if self._known is None or self._known[0] != members:
            self._known = members.copy(), self._read_by(members)
        return self._known[1]

    @staticmethod
    def _read_by(members: list[Tensor]) -> list[Tensor]:
        inside = set(members)
        return list({x: None for node in members for x in node.inputs if x not in inside})


def root(x: Tensor) -> Tensor:
    """The leaf or computed node whose memory `x` is a view of."""
    return x if x.base is None else x.base


def producer(x: Tensor) -> Tensor:
    x = x if x.base is None else x.base
    return x.inputs[0] if type(x.primitive) is Result else x


def _is_loop(node: Tensor) -> bool:
    return isinstance(node.primitive, (Map, Reduce))


def _scalars_first(nodes: Sequence[Tensor]) -> list[Tensor]:
    """Rates and counters need nothing from the net; computed first, they keep no update waiting."""
    early: dict[Tensor, None] = {}
    for node in nodes:
        if node.size == 1 and _is_loop(node) and all(x in early or not x.inputs for x in map(producer, node.inputs)):
            early[node] = None
    return [*early, *(node for node in nodes if node not in early)]


def fuse(
    nodes: Sequence[Tensor],
    has_epilogue: Callable[[Tensor], bool],
    totals_columns: Callable[[Tensor], bool],
    steady: Collection[Tensor],
) -> list[Group]:
    """Groups for the computed nodes, in an order in which they can run. `steady` nodes stay among themselves."""
    computed = _scalars_first([x for x in nodes if x.inputs and x.base is None and type(x.primitive) is not Result])
    groups = _sink(computed, has_epilogue, steady)
    merged = _merge(groups, totals_columns, steady)
    _lift(merged, steady)
    return merged


def _sink(nodes: Sequence[Tensor], has_epilogue: Callable[[Tensor], bool], steady: Collection[Tensor]) -> list[Group]:
    """Compute each value in the first kernel that needs it, if that kernel reads it element by element."""
    first_reader: dict[Tensor, Group] = {}
    is_direct: dict[Tensor, bool] = {}  # Whether that group reads it only element by element.
    read_by_more: set[Tensor] = set()
    groups = []
    after_product: set[Tensor] = set()
    for node in nodes:
        if not after_product.isdisjoint(node.inputs) if isinstance(node.primitive, Map) else has_epilogue(node):
            after_product.add(node)
    for position, node in reversed(list(enumerate(nodes))):
        group, is_loop = first_reader.pop(node, None), _is_loop(node)
        fits = (
            group is not None
            and group.is_open
            and len(group.body) < _LONGEST_CHAIN
            and is_direct[node]
            # A value that is stored anyway costs less in a product's epilogue than in a reduction's pass.
            and not (group.axes and node in after_product and node in read_by_more)
            and (node in steady) == (group.body[0] in steady)
        )
        if group and fits and isinstance(node.primitive, Map):
            group.body.append(node)
        elif group and fits and has_epilogue(node) and group.head is None and group.axes is None:
            group.head = node
        else:
            if is_loop:
                axes = node.primitive.axes if isinstance(node.primitive, Reduce) else None
                group = Group(node.inputs[0].shape, position, body=[node], axes=axes)
            else:
                group = Group(node.shape, position, head=node, is_open=has_epilogue(node))
            groups.append(group)
        for x in node.inputs:
            if not (source := producer(x)).inputs:
                continue
            if (first := first_reader.get(source)) is group:
                is_direct[source] &= is_loop and x is source
                continue
            if first is not None:
                read_by_more.add(source)
            if first is None or group.position < first.position:
                first_reader[source], is_direct[source] = group, is_loop and x is source
    return groups[::-1]


def _merge(
    groups: Sequence[Group], totals_columns: Callable[[Tensor], bool], steady: Collection[Tensor]
) -> list[Group]:
    """Move a loop up into an earlier one that makes or reads the same data, to save a pass over memory."""
    made_by: dict[Tensor, Group] = {}
    last_read_by: dict[Tensor, Group] = {}
    merged = []

    def accepts(host: Group, group: Group, operands: Sequence[Tensor]) -> bool:
        if not host.is_open or len(host.body) + len(group.body) > _LONGEST_CHAIN:
            return False
        # A product that has the shape of its input at one size alone is not worth a plan for that size.
        if not (host.shape == group.shape if host.head is None else is_identical(host.shape, group.shape)):
            return False
        if group.axes and host.axes not in (None, group.axes):
            return False
        is_by_column = group.axes == tuple(range(len(group.shape) - 1))
        if group.axes and host.head is not None and not (is_by_column and totals_columns(host.head)):
            return False
        for x in operands:
            maker = made_by.get(producer(x))
            if maker is host and (x is not producer(x) or isinstance(x.primitive, Reduce)):
                return False
            if maker and maker.position > host.position:
                return False
        return _is_alike(host, group, steady)

    for group in groups:
        operands, host = group.operands, None
        if group.head is None:
            hosts = [known[x] for known in (made_by, last_read_by) for x in operands if x in known]
            host = next((host for host in dict.fromkeys(hosts) if accepts(host, group, operands)), None)
        if host is None:
            merged.append(host := group)
        else:
            host.body += group.body
            host.axes = host.axes or group.axes
        made_by.update(dict.fromkeys(group.members, host))
        last_read_by.update({x: host for x in operands if not x.is_static and _is_all_of_its_root(x)})
    for group in merged:
        group.body.sort(key=by_age)
    return merged


def _is_all_of_its_root(x: Tensor) -> bool:
    while isinstance(x.primitive, Reshape | Transpose):
        x = x.inputs[0]
    return not isinstance(x.primitive, View)


def _lift(groups: Sequence[Group], steady: Collection[Tensor]) -> None:
    """Move work that needs only one earlier kernel's values into that kernel, if less is then stored.

    So an activation leaves its slope for the backward pass, rather than all that the slope is made from.
    """
    made_by = {node: group for group in groups for node in group.members}

    @functools.cache
    def readers() -> dict[Tensor, set[Tensor]]:
        found: dict[Tensor, set[Tensor]] = defaultdict(set)
        for node in made_by:
            for x in node.inputs:
                found[producer(x)].add(node)
        return found

    for group in groups:
        # It takes two values from one kernel to save one.
        if len(makers := [made_by[x] for x in group.operands if x in made_by]) == len(set(makers)):
            continue
        for host in (host for host, count in Counter(makers).items() if count > 1):
            if not host.is_open or host.shape != group.shape or not _is_alike(host, group, steady):
                continue
            known, moved = {x for x in host.members if not isinstance(x.primitive, Reduce)}, []
            for node in group.body[:-1]:
                if isinstance(node.primitive, Map) and all(x in known or _is_constant(x) for x in node.inputs):
                    known.add(node)
                    moved.append(node)
            if not moved or len(host.body) + len(moved) > _LONGEST_CHAIN:
                continue
            before, after = {*host.members}, {*host.members, *moved}
            stored = [sum(x.dtype.itemsize for x in nodes if not readers()[x] <= nodes) for nodes in (before, after)]
            if stored[1] < stored[0]:
                host.body = sorted(host.body + moved, key=by_age)
                group.body = [node for node in group.body if node not in after]
                made_by.update(dict.fromkeys(moved, host))


def _is_constant(x: Tensor) -> bool:
    return x.is_static and not root(x).inputs


def _is_alike(a: Group, b: Group, steady: Collection[Tensor]) -> bool:
    return (a.members[0] in steady) == (b.members[0] in steady)


def schedule(groups: Sequence[Group], urgent: Iterable[Group], waits: Mapping[Group, Sequence[Group]]) -> list[Group]:
    """The order to run in: `urgent` groups first, and each after its inputs and after the groups that it `waits` for.

    A product runs where it was recorded, and pulls its epilogue's inputs forward. So a weight is updated in the
    middle of the backward pass, while it and its gradient are still in the cache.
    """
    made_by = {node: group for group in groups for node in group.members}
    rest = sorted(groups, key=lambda group: (group.body[-1] if group.head is None else group.head).serial)
    done: dict[Group, None] = {}
    for goal in (*urgent, *rest):
        if goal in done:
            continue
        pending = [(goal, False)]
        while pending:
            group, is_ready = pending.pop()
            if is_ready:
                done[group] = None
            elif group not in done:
                makers = map(made_by.get, map(producer, group.operands))
                needs = {maker for maker in (*makers, *waits.get(group, ())) if maker and maker not in done}
                pending.append((group, True))
                pending += [(need, False) for need in sorted(needs, key=lambda need: -need.position)]
    return list(done)

"""Computes only what is read where a net goes on with one place of an axis, as a classifier does with its first token.

A value is *narrowed* to that place if all its readers pick it, or if it is zero everywhere else, as its gradient is.
So the last block of such a transformer works on one token, apart from its keys and values.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from netbuilder import graph as g
from netbuilder.compiler.revision import Revision, revise
from netbuilder.compiler.simplify import COPY, Simplifier
from netbuilder.graph.elementwise import Map
from netbuilder.graph.reductions import MatMul, Reduce
from netbuilder.graph.sizes import is_identical
from netbuilder.graph.tensor import Primitive, Shape, Tensor, toposort
from netbuilder.graph.views import Broadcast, Concatenate, Embed, Reshape, Slice, Transpose, embed, scalar_value


class Pick(NamedTuple):
    """With `axis` seen as three, (any, period, inner): one `place` of the middle one."""

    axis: int
    period: int
    inner: int
    place: int

    def narrowed(self, shape: Shape) -> Shape:
        return (*shape[: self.axis], shape[self.axis] // self.period, *shape[self.axis + 1 :])

    def take(self, x: Tensor) -> Tensor:
        split, one, starts = self._region(x.shape)
        return Tensor(Slice(starts, (1,) * len(one)), [x.reshape(split)], one, x.dtype).reshape(self.narrowed(x.shape))

    def among_zeros(self, x: Tensor, shape: Shape) -> Tensor:
        split, one, starts = self._region(shape)
        return embed(x.reshape(one), split, starts, (1,) * len(one)).reshape(shape)

    def _region(self, shape: Shape) -> tuple[Shape, Shape, Shape]:
        before = (*shape[: self.axis], shape[self.axis] // (self.period * self.inner))
        after = (self.inner, *shape[self.axis + 1 :])
        starts = (*(0,) * len(before), self.place, *(0,) * len(after))
        return (*before, self.period, *after), (*before, 1, *after), starts

    def reshaped(self, old: Shape, new: Shape) -> Pick | None:
        """The same elements, if the period lies within one of the new axes."""
        inner = self.inner * math.prod(old[self.axis + 1 :])
        for axis, size in enumerate(new):
            tail = math.prod(new[axis + 1 :])
            if is_identical([inner % tail, size * tail % (self.period * inner)], [0, 0]):
                return self._replace(axis=axis, inner=inner // tail)
        return None


Reads = list[Pick | None]  # For each input; None is all of it.
Rule = Callable[[Tensor, Pick], Reads | None]
_READS: dict[type[Primitive], Rule] = {}
_PRODUCTS: set[type[Primitive]] = set()


def narrows(*kinds: type[Primitive], is_product: bool = False) -> Callable[[Rule], Rule]:
    """Register which picks of its inputs give a pick of a node, if any do. Only a product repays this pass."""

    def register(rule: Rule) -> Rule:
        _READS.update(dict.fromkeys(kinds, rule))
        _PRODUCTS.update(kinds if is_product else ())
        return rule

    return register


narrows(Map, Reduce)(lambda node, pick: [pick] * len(node.inputs))


@narrows(Reshape)
def _reshape(node: Tensor, pick: Pick) -> Reads | None:
    moved = pick.reshaped(node.shape, node.inputs[0].shape)
    return moved and [moved]


@narrows(Transpose)
def _transpose(node: Tensor, pick: Pick) -> Reads:
    assert isinstance(node.primitive, Transpose)
    return [pick._replace(axis=node.primitive.axes[pick.axis])]


@narrows(Broadcast)
def _broadcast(node: Tensor, pick: Pick) -> Reads:
    return [pick if _has_axis_of(node.inputs[0], node, pick.axis) else None]


@narrows(Slice, Embed, Concatenate)
def _along_other_axes(node: Tensor, pick: Pick) -> Reads | None:
    is_in_order = not isinstance(node.primitive, Slice | Embed) or node.primitive.steps[pick.axis] == 1
    is_whole = is_in_order and _has_axis_of(node.inputs[0], node, pick.axis)
    is_joined = isinstance(node.primitive, Concatenate) and node.primitive.axis == pick.axis
    return [pick if x.ndim else None for x in node.inputs] if is_whole and not is_joined else None


@narrows(MatMul, is_product=True)
def _matmul(node: Tensor, pick: Pick) -> Reads:
    return [None if pick.axis == node.ndim - 1 else pick, None if pick.axis == node.ndim - 2 else pick]


def _has_axis_of(x: Tensor, node: Tensor, axis: int) -> bool:
    return bool(x.ndim) and is_identical([x.shape[axis]], [node.shape[axis]])


def _is_same(a: Pick | None, b: Pick | None) -> bool:
    return a is b or (a is not None and b is not None and is_identical(a, b))


def _is_zero(x: Tensor) -> bool:
    return x.is_static and scalar_value(x) == 0


def _pick_of(node: Tensor) -> Pick | None:
    """What a `Slice` takes, or an `Embed` puts among zeros, if that is one place of one axis, and so whole rows."""
    assert isinstance(node.primitive, Slice | Embed)
    whole, part = (node.inputs[0], node) if isinstance(node.primitive, Slice) else (node, node.inputs[0])
    cut = [axis for axis in range(node.ndim) if not _has_axis_of(part, whole, axis)]
    if len(cut) != 1 or (axis := cut[0]) == node.ndim - 1 or part.shape[axis] != 1:
        return None
    is_in_order = all(step == 1 for other, step in enumerate(node.primitive.steps) if other != axis)
    pick = Pick(axis, whole.shape[axis], 1, node.primitive.starts[axis])
    return pick if is_in_order and all(map(_is_zero, node.inputs[1:])) else None


def _unshaped(x: Tensor) -> Tensor:
    return x.inputs[0] if isinstance(x.primitive, Reshape) else x


def _stays_zero(node: Tensor, zeros: Sequence[bool]) -> bool:
    """Whether a node is zero where the inputs that are flagged are. Zero times anything counts as zero."""
    if not isinstance(node.primitive, Map):
        return any(zeros) if type(node.primitive) in _PRODUCTS else all(zeros)
    function = node.primitive.function
    if function == "where":
        return zeros[1] and (zeros[2] or _is_relu_gradient(node))
    if function in ("add", "subtract", "negative", "cast"):
        return all(zeros)
    return any(zeros) if function == "multiply" else function == "divide" and zeros[0]


def _is_relu_gradient(node: Tensor) -> bool:
    """where(0 < y, dy, y), for the result y of a ReLU."""
    test, _, y = map(_unshaped, node.inputs)
    is_sign = test.primitive == Map("less") and _is_zero(test.inputs[0])
    return is_sign and y.primitive == Map("relu") and _unshaped(test.inputs[1]) is y


class _Narrowing:
    """The `picks` to which nodes are narrowed, and what those and the sums over a pick then read."""

    def __init__(self, nodes: Sequence[Tensor], roots: Sequence[Tensor], regions: dict[Tensor, Pick]) -> None:
        self.regions = regions
        self.picks = {x: pick for x, pick in regions.items() if isinstance(x.primitive, Embed)}
        self.reads: dict[Tensor, Reads] = {}
        for node in nodes if self.picks else ():
            if node not in regions and type(node.primitive) in _READS:
                self._follow_zeros(node)
        wanted: dict[Tensor, Pick | None] = dict.fromkeys(roots)
        for node in reversed(nodes):
            if node in regions:
                self.reads[node] = [regions[node]] if node not in self.picks else [None, None]
            elif node not in self.reads and (pick := wanted[node]) and type(node.primitive) in _READS:
                self._narrow(node, pick, _READS[type(node.primitive)](node, pick))
            for x, read in zip(node.inputs, self.reads.get(node) or [None] * len(node.inputs), strict=True):
                wanted[x] = read if _is_same(wanted.get(x, read), read) else None

    def _narrow(self, node: Tensor, pick: Pick, reads: Reads | None) -> None:
        if reads:
            self.picks[node], self.reads[node] = pick, reads

    def _follow_zeros(self, node: Tensor) -> None:
        position = next((i for i, x in enumerate(node.inputs) if x in self.picks), None)
        if position is None:
            return
        x, primitive = node.inputs[position], node.primitive
        pick: Pick | None = self.picks[x]
        assert pick is not None
        if isinstance(primitive, Reduce) and pick.axis in primitive.axes:
            self.reads |= {node: [pick]} if primitive.kind == "sum" else {}
            return
        if isinstance(primitive, MatMul) and pick.axis == node.ndim - 1 - position:
            self.reads[node] = [pick._replace(axis=node.ndim - 1), pick._replace(axis=node.ndim - 2)]
            return
        if isinstance(primitive, Reshape):
            pick = pick.reshaped(x.shape, node.shape)
        elif isinstance(primitive, Transpose):
            pick = pick._replace(axis=primitive.axes.index(pick.axis))
        elif not _has_axis_of(x, node, pick.axis):
            return
        if pick and (reads := _READS[type(primitive)](node, pick)):
            pairs = zip(node.inputs, reads, strict=True)
            zeros = [_is_zero(x) or (read is not None and _is_same(self.picks.get(x), read)) for x, read in pairs]
            self._narrow(node, pick, reads if _stays_zero(node, zeros) else None)

    def as_read(self, s: Simplifier, x: Tensor, value: Tensor, read: Pick | None) -> Tensor:
        """`value` is that of `x`, narrowed if `x` is."""
        if _is_same(pick := self.picks.get(x), read):
            return value
        whole = pick.among_zeros(value, x.shape) if pick else value
        return s.adopt(read.take(whole) if read else whole, [value])

    def build(self, s: Simplifier, node: Tensor, values: list[Tensor]) -> Tensor:
        reads = self.reads.get(node) or [None] * len(values)
        inputs = [self.as_read(s, *each) for each in zip(node.inputs, values, reads, strict=True)]
        if node not in self.reads:
            return s.again(node, inputs)
        if node in self.regions or (node.primitive == COPY and node.dtype == inputs[0].dtype):
            return inputs[0]
        if isinstance(node.primitive, Reduce):
            smaller = g.reduce(node.primitive.kind, inputs[0], node.primitive.axes, keepdims=True)
        else:
            shape = self.picks[node].narrowed(node.shape) if node in self.picks else node.shape
            smaller = Tensor(node.primitive, inputs, shape, node.dtype)
        return smaller if smaller is inputs[0] else s.adopt(smaller, inputs)


def narrow_to_picks(s: Simplifier, outputs: Sequence[Tensor]) -> list[Tensor]:
    """The same outputs of a simplified graph."""
    regions = {x: pick for x in s.regions if (pick := _pick_of(x))}
    if not regions:
        return list(outputs)
    nodes = toposort(roots := [*outputs, *s.checks])
    found = _Narrowing(nodes, roots, regions)
    if _PRODUCTS.isdisjoint(type(node.primitive) for node in found.reads):
        return list(outputs)
    changed = (x for x in nodes if x in found.reads or any(source in found.picks for source in x.inputs))
    values = revise(s, outputs, {x: Revision(x.inputs, functools.partial(found.build, s, x)) for x in changed})
    return [found.as_read(s, x, value, None) for x, value in zip(outputs, values, strict=True)]

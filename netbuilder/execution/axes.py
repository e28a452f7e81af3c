"""Which axes of a segment's inputs are free. One becomes so when a second value of it turns up."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from netbuilder.execution.instructions import visible
from netbuilder.graph import FreeSizes, Shape
from netbuilder.graph.sizes import LEAST_FREE, Values

Axis = tuple[str, int]


class Pattern(NamedTuple):
    """The shapes of the inputs, in which the free size number i stands as -1 - i."""

    shapes: Mapping[str, Shape]
    values: Values
    axes: Sequence[Sequence[Axis]]
    """Where each free size occurs."""

    def symbolic(self) -> tuple[FreeSizes, dict[str, Shape]]:
        names = [f"<{visible(name)} axis {axis}, #{i}>" for i, ((name, axis), *_) in enumerate(self.axes)]
        sizes = FreeSizes(dict(zip(names, self.values, strict=True)))
        return sizes, {x: tuple(n if n >= 0 else sizes[names[~n]] for n in shape) for x, shape in self.shapes.items()}


class FreeAxes:
    """Axes that have always changed together share one size, as the lengths of the tokens and of their labels do."""

    def __init__(self) -> None:
        self._last: Mapping[str, Shape] = {}
        self._groups: dict[Axis, Hashable] = {}
        self.pinned: dict[Axis, Any] = {}
        """Axes that change, but get a plan for each value, with the operator that needs that or another reason."""

    def observe(self, shapes: Mapping[str, Shape]) -> None:
        groups = self._groups
        for name, shape in shapes.items():
            if shape != (last := self._last.get(name, shape)):
                for axis, (before, now) in enumerate(zip(last, shape, strict=False)):
                    if before != now and len(last) == len(shape):
                        groups.setdefault((name, axis), ("was", before))
        self._last = shapes
        numbers: dict[Hashable, int] = {}
        for (name, axis), group in groups.items():
            groups[name, axis] = numbers.setdefault((group, shapes[name][axis : axis + 1]), len(numbers))

    def pattern(self, fixed: Sequence[str] = ()) -> Pattern:
        """Of the shapes that were observed last. No axis of the inputs `fixed` is free."""
        shapes, found = dict(self._last), dict[Hashable, list[Axis]]()
        for (name, axis), group in self._groups.items():
            shape = shapes[name]
            if (
                axis < len(shape)
                and shape[axis] >= LEAST_FREE
                and (name, axis) not in self.pinned
                and name not in fixed
            ):
                found.setdefault(group, []).append((name, axis))
                shapes[name] = (*shape[:axis], ~list(found).index(group), *shape[axis + 1 :])
        axes = list(found.values())
        return Pattern(shapes, tuple(self._last[name][axis] for (name, axis), *_ in axes), axes)

    def pin(self, axes: Sequence[Axis], reason: Any) -> None:
        self.pinned |= {axis: reason for axis in axes if axis not in self.pinned}

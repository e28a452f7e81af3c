"""Which axes of a segment's inputs are free. One becomes so when it is declared, or a second value of it turns up."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from netbuilder.execution.instructions import Instruction, is_hidden, visible
from netbuilder.graph import FreeSizes, Shape
from netbuilder.graph.sizes import LEAST_FREE, Values

Axis = tuple[str, int]


class Pattern(NamedTuple):
    """The shapes of the inputs, in which the free size number i stands as -1 - i."""

    shapes: Mapping[str, Shape]
    values: Values
    axes: Sequence[Sequence[Axis]]
    """Where each free size occurs."""

    @property
    def small_axes(self) -> set[Axis]:
        """The numbers of ids that are 0 or 1."""
        return {axis for value, axes in zip(self.values, self.axes, strict=True) if value < LEAST_FREE for axis in axes}

    def values_for(self, shapes: Mapping[str, Shape]) -> Values | None:
        """Those of the free sizes if these inputs have other shapes, or None if that needs another pattern."""
        given: dict[int, int] = {}
        for name, shape in shapes.items():
            if len(marks := self.shapes.get(name, shape)) != len(shape):
                return None
            for mark, size in zip(marks, shape, strict=True):
                if size != (mark if mark >= 0 else given.setdefault(~mark, size)):
                    return None
        return tuple([given.get(number, value) for number, value in enumerate(self.values)])

    def symbolic(self) -> tuple[FreeSizes, dict[str, Shape]]:
        names = [f"<{visible(name)} axis {axis}, #{i}>" for i, ((name, axis), *_) in enumerate(self.axes)]
        sizes = FreeSizes({name: max(value, LEAST_FREE) for name, value in zip(names, self.values, strict=True)})
        return sizes, {x: tuple(n if n >= 0 else sizes[names[~n]] for n in shape) for x, shape in self.shapes.items()}

    def pinned(self, sizes: FreeSizes) -> dict[Axis, Any]:
        """The axes whose `symbolic` sizes have been pinned, each with the operator that did so."""
        pins, named = sizes.pinned_names(), zip(sizes.named, self.axes, strict=True)
        return {axis: pins[name] or "the compiler" for name, axes in named if name in pins for axis in axes}


def declared_sizes(instructions: Sequence[Instruction], inputs: Sequence[str]) -> dict[str, list[str]]:
    """For the inputs that `model.input` declared, perhaps after a cast, the name of each size; "" if it is fixed."""
    sources, declared = {name: name for name in inputs}, {}
    for instruction in instructions:
        source = sources.get(instruction.inputs[0]) if len(instruction.inputs) == 1 else None
        if source and instruction.type == "Input":
            declared[source] = [size * (not size.isdecimal()) for size in instruction.keywords.get("shape", ())]
        sources.update(dict.fromkeys(instruction.outputs, source or ""))
    return declared


class FreeAxes:
    """Axes that have always changed together share one size, as the lengths of the tokens and of their labels do."""

    def __init__(self, declared: Mapping[str, Sequence[str]] = {}, counts: Collection[Axis] = ()) -> None:
        self._declared = declared
        self.counts = set(counts)
        """The axes that are numbers of ids, and stay free at 0 and 1."""
        self._last: Mapping[str, Shape] = {}
        self._groups: dict[Axis, Hashable] = {}
        self.pinned: dict[Axis, Any] = {}
        """Axes that change, but get a plan for each value, with the operator that needs that or another reason."""

    def observe(self, shapes: Mapping[str, Shape]) -> None:
        groups = self._groups
        if not self._last and any(size not in ("batch", "") for sizes in self._declared.values() for size in sizes):
            self._free_declared(shapes)
        for name, shape in shapes.items():
            if shape != (last := self._last.get(name, shape)):
                for axis, (before, now) in enumerate(zip(last, shape, strict=False)):
                    if before != now and len(last) == len(shape):
                        groups.setdefault((name, axis), ("was", before))
        for name, axis in self.counts:
            if axis < len(shapes[name]) and shapes[name][axis] < LEAST_FREE:
                groups.setdefault((name, axis), "few")
        self._last = shapes
        numbers: dict[Hashable, int] = {}
        for (name, axis), group in groups.items():
            key = group, shapes[name][axis : axis + 1], (name, axis) in self.counts
            groups[name, axis] = numbers.setdefault(key, len(numbers))

    def _free_declared(self, shapes: Mapping[str, Shape]) -> None:
        """A batch is nearly always declared free and nearly always stays as it is, but a length is meant.

        Fed inputs that start with the same sizes, as undeclared labels do, are likely to change along.
        """
        for own, sizes in self._declared.items():
            for name in (name for name in shapes if name == own or (is_hidden(name) and name not in self._declared)):
                for axis, (size, a, b) in enumerate(zip(sizes, shapes[own], shapes[name], strict=False)):
                    if a != b:
                        break
                    if size:
                        self._groups.setdefault((name, axis), size)

    def pattern(self, fixed: Sequence[str] = ()) -> Pattern:
        """Of the shapes that were observed last. No axis of the inputs `fixed` is free."""
        shapes, found = dict(self._last), dict[Hashable, list[Axis]]()
        for (name, axis), group in self._groups.items():
            shape = shapes[name]
            if (
                axis < len(shape)
                and (shape[axis] >= LEAST_FREE or (name, axis) in self.counts)
                and (name, axis) not in self.pinned
                and name not in fixed
            ):
                found.setdefault(group, []).append((name, axis))
                shapes[name] = (*shape[:axis], ~list(found).index(group), *shape[axis + 1 :])
        axes = list(found.values())
        return Pattern(shapes, tuple(self._last[name][axis] for (name, axis), *_ in axes), axes)

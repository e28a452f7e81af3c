"""When a net cannot take the size of an input, finds the sizes that it can take, for the error's message."""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from netbuilder import graph as g
from netbuilder.errors import NetBuilderError, ShapeError, SizeError
from netbuilder.execution.expansion import Mode, expand
from netbuilder.execution.instructions import Instruction, prune, visible
from netbuilder.graph.guards import Check
from netbuilder.graph.sizes import value_at_hand
from netbuilder.graph.tensor import next_serial, toposort

_SMALL_SIZES = (2, 8, 32)
_GREATEST_MINIMUM = 1024
_MOST_CANDIDATES = 6


def static_checks(results: Sequence[g.Tensor]) -> list[g.Tensor]:
    """The checks that sizes alone decide, as that of the positions that are looked up in a table."""
    checks = (x for x in toposort(results) if isinstance(x.primitive, Check) and x.inputs[1].is_static)
    return [_on_its_own(x) for x in checks]


def _on_its_own(check: g.Tensor) -> g.Tensor:
    _, ok, shown = check.inputs
    with g.origin(check.origin):
        return g.Tensor(check.primitive, [ok, ok, shown if shown.is_static else ok], ok.shape, ok.dtype)


class _Prober:
    """Traces the instructions up to the first that fails, with one size changed wherever it occurs in the data."""

    def __init__(self, instructions: Sequence[Instruction], arrays: Mapping[str, Any], mode: Mode) -> None:
        self.arrays, self.mode = arrays, dataclasses.replace(mode, declared=None)
        passed = self._passed(instructions, {name: x.shape for name, x in arrays.items()})
        self.fails = passed < len(instructions)
        needed = prune(instructions[:passed], instructions[passed].inputs, effects=False) if self.fails else []
        self.instructions = [*needed, *instructions[passed : passed + 1]]

    def _passed(self, instructions: Sequence[Instruction], shapes: Mapping[str, g.Shape]) -> int:
        blobs = {name: g.placeholder(name, shape, self.arrays[name].dtype) for name, shape in shapes.items()}
        for place, instruction in enumerate(instructions):
            since = next_serial()
            try:
                written = expand([instruction], {x: blobs[x] for x in instruction.inputs if x in blobs}, self.mode)
                made = toposort(written.values(), since)
                g.evaluate([_on_its_own(x) for x in made if isinstance(x.primitive, Check) and x.inputs[1].is_static])
            except NetBuilderError:
                return place
            blobs.update(written)
        return len(instructions)

    def takes(self, data: Sequence[str], size: int, other: int) -> bool:
        changed = {name: tuple(other if n == size else n for n in self.arrays[name].shape) for name in data}
        shapes = {name: x.shape for name, x in self.arrays.items()} | changed
        return self._passed(self.instructions, shapes) == len(self.instructions)

    def limit(self, data: Sequence[str], size: int) -> str | None:
        """A limit has a range behind it, so two neighbouring sizes must both work."""

        def takes(other: int) -> bool:
            return self.takes(data, size, other)

        if small := next((n for n in _SMALL_SIZES if n < size and takes(n)), None):
            most = small + bisect.bisect(range(small + 1, size), False, key=lambda n: not takes(n))
            return f"at most {most}" if takes(most - 1) and not takes(2 * size) and not takes(most + 2) else None
        if size < _GREATEST_MINIMUM and takes(_GREATEST_MINIMUM) and takes(_GREATEST_MINIMUM - 1):
            least = size + bisect.bisect(range(size, _GREATEST_MINIMUM), False, key=takes)
            return f"at least {least}"
        return None


def size_error(
    error: Exception,
    instructions: Sequence[Instruction],
    arrays: Mapping[str, Any],
    mode: Mode,
    data: Sequence[str],
) -> Exception:
    """`error`, led by the input, its size and the limit, if one of the inputs `data` is beyond a limit."""
    prober = _Prober(instructions, arrays, mode)
    read = {name for instruction in prober.instructions for name in instruction.inputs}
    data = [name for name in data if name in read]
    axes = {n: (name, axis) for name in reversed(data) for axis, n in enumerate(arrays[name].shape)}
    for size in sorted(axes, reverse=True)[:_MOST_CANDIDATES]:
        name, axis = axes[size]
        alike = [[name], [x for x in data if size in arrays[x].shape]]
        if limit := prober.limit(alike[0], size) or (alike[1] != alike[0] and prober.limit(alike[1], size)):
            return SizeError(
                f"The input {visible(name)!r} has the size {size} along axis {axis}, but the net takes {limit} there. "
                f"Cut or pad the data to fit, or build the net for it. {error}"
            )
    return error


@contextlib.contextmanager
def naming_limits(
    instructions: Sequence[Instruction], blobs: Mapping[str, g.Tensor], mode: Mode, data: Sequence[str]
) -> Iterator[None]:
    """Around a trace that starts from `blobs`, of which `data` are the user's: see `size_error`."""
    given = dict(blobs)
    try:
        yield
    except (ShapeError, g.CheckError) as error:
        plain = {name: g.placeholder(name, list(map(value_at_hand, x.shape)), x.dtype) for name, x in given.items()}
        raise size_error(error, instructions, plain, mode, data) from error.__cause__

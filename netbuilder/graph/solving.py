"""Finds sizes that a net takes, where no data gives any: the comparison at which a trace fails says what is needed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from netbuilder.errors import ShapeError
from netbuilder.graph.measuring import AtSizes
from netbuilder.graph.sizes import LEAST_FREE, FreeSizes, Size, value_at_hand

T = TypeVar("T")
Moves = Callable[[Sequence[str], Mapping[str, int], int], Iterable[Mapping[str, int]]]
"""From the sizes in a comparison, all values so far and the number that it names, to new values, best first."""

_MOST_NEEDS = 64


class _Need(NamedTuple):
    """A comparison that must turn out otherwise than it did."""

    test: Callable[[Any, Any], bool]
    left: Size
    right: Any

    def is_met(self, values: Mapping[str, int]) -> bool:
        sizes = self.left.sizes
        at = AtSizes(sizes, [values[name] for name in sizes.named])
        try:
            return self.test(at(self.left), at(self.right)) != self.test(self.left.value, value_at_hand(self.right))
        except ArithmeticError:
            return False

    @property
    def names(self) -> list[str]:
        serials = [x.serial for x in (self.left, self.right) if type(x) is Size]
        return [x.arguments[0] for x in self.left.sizes.needed(serials) if not x.function]


def solved(
    trace: Callable[[Mapping[str, int]], T], values: Mapping[str, int], moves: Moves
) -> tuple[T, FreeSizes, dict[str, int]]:
    """The result of `trace` on free sizes that it takes, with those sizes and their values.

    It starts at `values`, and changes one only if the net refuses it. Raises that refusal if no move helps.
    """
    values, needs, errors = dict(values), list[_Need](), []
    while len(needs) < _MOST_NEEDS:
        sizes = FreeSizes({name: n for name, n in values.items() if n >= LEAST_FREE}, clips_in_expressions=True)
        try:
            return trace({**values, **{name: sizes[name] for name in sizes.named}}), sizes, values
        except ShapeError as error:
            errors.append(error)
        if sizes.last_comparison is None:
            break
        needs.append(need := _Need(*sizes.last_comparison))
        options = ({**values, **x} for x in moves(need.names, values, need.right if type(need.right) is int else 0))
        if (better := next((x for x in options if all(each.is_met(x) for each in reversed(needs))), None)) is None:
            break
        values = better
    raise errors[0]

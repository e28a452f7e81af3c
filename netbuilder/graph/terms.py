"""How a value is put together from sums over rows: the algebra that tells a sum, a mean and a masked mean apart."""

from __future__ import annotations

from typing import NamedTuple

from netbuilder.graph.tensor import Tensor


class Term(NamedTuple):
    """`sum / divisor * rows ** power`, times what does not depend on the batch. Each of the three may be missing.

    In a tensor that still has its rows, a term without a sum stands for each row's own value.
    """

    sum: Tensor | None = None
    divisor: Tensor | None = None
    """A count: another sum over rows, such as that of a mask."""
    power: int = 0

    @property
    def is_sum(self) -> bool:
        return self.sum is not None and self.divisor is None and self.power == 0

    @property
    def is_mean(self) -> bool:
        """Over the rows, or over what the count counts."""
        return self.sum is not None and self.power == (-1 if self.divisor is None else 0)


Terms = frozenset[Term] | None
"""Those that a value is the sum of; None if it is no such thing, as the root of a mean is not."""

PLAIN = frozenset([Term()])


def added(*parts: Terms) -> Terms:
    return None if None in parts else frozenset().union(*filter(None, parts))


def multiplied(first: Terms, second: Terms) -> Terms:
    if first is None or second is None:
        return None
    pairs = [(a, b) for a in first for b in second]
    if any(None not in (a.sum, b.sum) or None not in (a.divisor, b.divisor) for a, b in pairs):
        return None
    return frozenset(Term(_either(a.sum, b.sum), _either(a.divisor, b.divisor), a.power + b.power) for a, b in pairs)


def inverted(terms: Terms) -> Terms:
    """Only a single term has an inverse, and its sum must be one number."""
    if terms is None or len(terms) != 1:
        return None
    (term,) = terms
    if term.divisor is not None or (term.sum is not None and any(size != 1 for size in term.sum.shape)):
        return None
    return frozenset([Term(None, term.sum, -term.power)])


def _either(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    return b if a is None else a

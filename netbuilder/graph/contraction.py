"""Einstein's summation, as matrix products."""

from __future__ import annotations

import math
import re
import string
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from netbuilder.errors import ShapeError
from netbuilder.graph.elementwise import equal, where
from netbuilder.graph.sources import arange
from netbuilder.graph.tensor import Tensor
from netbuilder.graph.views import moveaxis

_TERM = r"[a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*"
_EQUATION = re.compile(rf"({_TERM}(?:,{_TERM})*)(?:->({_TERM}))?")
_UNNAMED = string.digits + "!#$%&*+/:;<=?@^_"  # For the axes that "..." stands for.


class _Factor(NamedTuple):
    """A tensor with a letter for each axis."""

    letters: str
    tensor: Tensor

    def sizes(self, letters: Sequence[str]) -> list[int]:
        return [self.tensor.shape[self.letters.index(letter)] for letter in letters]

    def arranged(self, *groups: Sequence[str]) -> Tensor:
        """With one axis for each group of letters."""
        order = [self.letters.index(letter) for group in groups for letter in group]
        return self.tensor.transpose(order).reshape([math.prod(self.sizes(group)) for group in groups])

    def summed_to(self, kept: str) -> _Factor:
        axes = [axis for axis, letter in enumerate(self.letters) if letter not in kept]
        return _Factor("".join(x for x in self.letters if x in kept), self.tensor.sum(axes) if axes else self.tensor)


def einsum(equation: str, *operands: Tensor) -> Tensor:
    """`numpy.einsum`, as in `einsum("bqd,bkd->bqk", queries, keys)`. The operands are multiplied from left to right."""
    terms, result = _parsed(equation, operands)
    factors = _without_broadcast_axes([_diagonals(_Factor(*pair)) for pair in zip(terms, operands, strict=True)])
    product = factors[0]
    for place, factor in enumerate(factors[1:], 2):
        product = _multiplied(product, factor, result + "".join(later.letters for later in factors[place:]))
    return product.summed_to(result).arranged(*result)


def _parsed(equation: str, operands: Sequence[Tensor]) -> tuple[list[str], str]:
    """The letters of each operand and of the result."""
    if not (match := _EQUATION.fullmatch(equation.replace(" ", ""))) or match[1].count(",") + 1 != len(operands):
        raise ShapeError(f"{equation!r} is no equation for {len(operands)} operand(s), such as 'ij,jk->ik' is for two")
    terms, most = [], 0
    for term, x in zip(match[1].split(","), operands, strict=True):
        unnamed = x.ndim - len(term.replace("...", ""))
        if unnamed < 0 or (unnamed and "..." not in term):
            raise ShapeError(f"{term!r} in {equation!r} does not name the axes of the shape {x.shape}")
        terms.append(term.replace("...", _UNNAMED[:unnamed][::-1]))
        most = max(most, unnamed)
    used = "".join(terms)
    written = match[2]
    if written is None:
        written = "..." + "".join(sorted(x for x in used if x.isalpha() and used.count(x) == 1))
    result = written.replace("...", _UNNAMED[:most][::-1])
    if len(set(result)) < len(result) or not set(result) <= set(used):
        raise ShapeError(f"each letter in the result of {equation!r} must be there once, and in an operand too")
    return terms, result


def _diagonals(factor: _Factor) -> _Factor:
    """A letter that an operand has twice picks a diagonal."""
    letters, x = factor
    for letter in dict.fromkeys(letters):
        while (first := letters.index(letter)) != (last := letters.rindex(letter)):
            if x.shape[first] != x.shape[last]:
                raise ShapeError(f"the letter {letter!r} names two axes of unlike size in the shape {x.shape}")
            x, places = moveaxis(moveaxis(x, last, -1), first, -2), arange(x.shape[first])
            x = where(equal(places[:, None], places), x, 0).sum(-1)
            letters = letters[:first] + letters[first + 1 : last] + letters[last + 1 :] + letter
    return _Factor(letters, x)


def _without_broadcast_axes(factors: Sequence[_Factor]) -> list[_Factor]:
    sizes: dict[str, int] = {}
    for letters, x in factors:
        for letter, size in zip(letters, x.shape, strict=True):
            if size != 1 and sizes.setdefault(letter, size) != size:
                raise ShapeError(f"the letter {letter!r} names axes of the sizes {sizes[letter]} and {size}")
    return [
        each.summed_to("".join(x for x, n in zip(each.letters, each.tensor.shape, strict=True) if n == sizes.get(x, 1)))
        for each in factors
    ]


def _multiplied(a: _Factor, b: _Factor, needed: str) -> _Factor:
    a, b = a.summed_to(needed + b.letters), b.summed_to(needed + a.letters)
    batch = [x for x in a.letters if x in b.letters and x in needed]
    inner = [x for x in a.letters if x in b.letters and x not in needed]
    rows, columns = [x for x in a.letters if x not in b.letters], [x for x in b.letters if x not in a.letters]
    left, right = a.arranged(*batch, rows, inner), b.arranged(*batch, inner, columns)
    if inner and (rows or columns) and left.dtype in (np.float32, np.float64):
        product = left @ right
    else:
        product = (left[..., None] * right[..., None, :, :]).sum(-2)
    return _Factor("".join(batch + rows + columns), product.reshape(a.sizes(batch + rows) + b.sizes(columns)))

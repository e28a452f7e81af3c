"""Polynomials with whole coefficients: the normal form in which 2 * (n + 1) and 2 * n + 2 are one size."""

from __future__ import annotations

from collections.abc import Sequence

Factors = tuple[int, ...]
"""The numbers of the variables in a product, greatest first, each as often as its power."""
Polynomial = dict[Factors, int]
"""The coefficient of each product. None is zero."""


def add(a: Polynomial, b: Polynomial, times: int = 1) -> Polynomial:
    """a + times * b."""
    total = dict(a)
    for factors, coefficient in b.items():
        if updated := total.pop(factors, 0) + times * coefficient:
            total[factors] = updated
    return total


def multiply(a: Polynomial, b: Polynomial) -> Polynomial:
    total: Polynomial = {}
    for own, coefficient in a.items():
        total = add(total, {tuple(sorted(own + other, reverse=True)): value for other, value in b.items()}, coefficient)
    return total


def _degree(factors: Factors) -> tuple[int, Factors]:
    return len(factors), factors


def _without(factors: Factors, removed: Factors) -> Factors | None:
    left = list(factors)
    for factor in removed:
        if factor not in left:
            return None
        left.remove(factor)
    return tuple(left)


def divide(a: Polynomial, b: Polynomial) -> tuple[Polynomial, Polynomial]:
    """Long division: a quotient and a rest such that a = quotient * b + rest. The rest is empty if b divides a."""
    quotient: Polynomial = {}
    rest: Polynomial = {}
    leading = max(b, key=_degree)
    while a:
        top = max(a, key=_degree)
        factors, (times, left) = _without(top, leading), divmod(a[top], b[leading])
        if factors is None or not times or (left and top):
            rest[top] = a[top]
            a = add(a, {top: a[top]}, -1)
        else:
            quotient[factors] = times
            a = add(a, multiply({factors: times}, b), -1)
    return quotient, rest


class Evaluator:
    """A polynomial as a function of its `variables`, in their order."""

    def __init__(self, terms: Polynomial, variables: Sequence[int]) -> None:
        ordered = sorted(terms, key=_degree, reverse=True)
        self.terms = [
            (terms[factors], [variables.index(factor) for factor in reversed(factors)]) for factors in ordered
        ]

    def __call__(self, *values: int) -> int:
        total = 0
        for product, positions in self.terms:
            for position in positions:
                product *= values[position]
            total += product
        return total

    def text(self, names: Sequence[str]) -> str:
        text = ""
        for coefficient, positions in self.terms:
            factors = [str(abs(coefficient))] * (abs(coefficient) != 1 or not positions) + [names[p] for p in positions]
            text += f" {'-' if coefficient < 0 else '+'} {' * '.join(factors)}"
        return text[3:] if text[1] == "+" else f"-{text[3:]}"

"""Free sizes: numbers in shapes that one graph leaves open, so that one plan serves many batches and lengths.

A `Size` stands in for an `int` and carries the value at hand, so ordinary code runs on it unchanged:

    n + 1, 2 * n, n // 4, 1 / n      give expressions
    n < 512, n == m, max(n, 1)       go by the values at hand, and record a guard
    int(n), range(n), np.ones(n)     pin it: the guard is "equals this value"

Wherever its guards hold, a graph is what the same code would have made from plain numbers.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from numbers import Real
from typing import Any, TypeVar, cast

import numpy as np

from netbuilder.graph import polynomials
from netbuilder.graph.polynomials import Polynomial

T = TypeVar("T")
Values = tuple[int, ...]
"""One for each named size, in their order."""

LEAST_FREE = 2
"""Sizes of 0 and 1 change what a graph is, by emptying and broadcasting, so they get graphs of their own."""

current_origin: ContextVar[Any] = ContextVar("origin", default=None)


class FreeSizes:
    """The named sizes of one graph, all expressions of them, and the guards on which the graph was built.

    Args:
        values: The value at hand of each size, 2 or more.
        clips_in_expressions: `x[:5]` is min(n, 5) long, where else it is 5 long under a guard. That is slower, but one
            graph then holds on both sides, as an exported one must.

        sizes = FreeSizes({"batch": 8, "time": 20})
        x = placeholder("x", (sizes["batch"], sizes["time"], 64))
    """

    def __init__(self, values: Mapping[str, int], clips_in_expressions: bool = False) -> None:
        if min(values.values(), default=LEAST_FREE) < LEAST_FREE:
            raise ValueError(f"a free size is {LEAST_FREE} or more, unlike one of {dict(values)}")
        self.clips_in_expressions = clips_in_expressions
        self.expressions: list[Size] = []
        self.named = {name: Size(self, value, None, (name,)) for name, value in values.items()}
        self.guards: dict[int, Any] = {}
        """The serials of the expressions that must keep their values, each with the operator that asked."""
        self.pins: dict[int, Any] = {}
        """Those of the guards that came of a need for a plain number."""
        self.counts: set[int] = set()
        """The serials of the named sizes for which whoever built the graph vouches that it holds at 0 and 1 too."""
        self.hashes_pin = True
        """A lookup by value is a comparison with every key. The compiler, whose tables only save work, ends this."""
        self.mentioned: dict[str, Size] = {}
        """The expressions that were written out, as in the message of a check."""
        self.last_comparison: tuple[Callable[[Any, Any], bool], Size, Any] | None = None
        """If a trace fails because of a size, this is why."""
        self._made: dict[Any, Size] = {}

    def __getitem__(self, name: str) -> int:
        return cast(int, self.named[name])

    def polynomial(self, terms: Polynomial) -> Any:
        """The one `Size` with these terms, or a number if it has no others."""
        if not any(terms):
            return terms.get((), 0)
        key = frozenset(terms.items())
        if key not in self._made:
            serials = sorted({serial for factors in terms for serial in factors})
            if len(terms) == 1 and terms.get((serials[0],)) == 1:
                return self.expressions[serials[0]]
            atoms = tuple(self.expressions[serial] for serial in serials)
            function = polynomials.Evaluator(terms, serials)
            self._made[key] = Size(self, function(*(atom.value for atom in atoms)), function, atoms, terms)
        return self._made[key]

    def applied(self, function: Callable[..., Any], arguments: Sequence[Any]) -> Size:
        """The one `Size` for this call."""
        key = (function, *[x.key if type(x) is Size else (type(x), x) for x in arguments])
        if key not in self._made:
            value = function(*[x.value if type(x) is Size else x for x in arguments])
            self._made[key] = Size(self, value, function, tuple(arguments))
        return self._made[key]

    def needed(self, serials: Iterable[int]) -> list[Size]:
        """These expressions and all that they are made of, in the order of their making."""
        seen = set(serials)
        pending = list(seen)
        while pending:
            for x in self.expressions[pending.pop()].arguments:
                if type(x) is Size and x.serial not in seen:
                    seen.add(x.serial)
                    pending.append(x.serial)
        return [self.expressions[serial] for serial in sorted(seen)]

    def pinned_names(self) -> dict[str, Any]:
        """The sizes that the graph is bound to, each with the first operator that needed a plain number."""
        pins = reversed(self.pins.items())
        return {x.arguments[0]: origin for serial, origin in pins for x in self.needed([serial]) if not x.function}


def _arithmetic(function: Callable[[Any, Any], Any], exact: Callable[..., Any] | None = None) -> tuple[Any, Any]:
    """An operator and its reflection. Whole numbers go through `exact`, if there is one."""

    def method(is_reflected: bool) -> Callable[[Size, Any], Any]:
        def apply(self: Size, other: Any) -> Any:
            if type(other) is int:
                key: Any = apply, other
            elif type(other) is Size:
                key = apply, other.key
            elif isinstance(other, Real):
                key = apply, type(other), other
            else:
                return NotImplemented
            if key not in self.known:
                other = self.operand(other)
                a, b = (other, self) if is_reflected else (self, other)
                is_whole = exact and isinstance(self.value, int) and isinstance(other, int)
                self.known[key] = exact(self.sizes, a, b) if exact and is_whole else derive(function, a, b)
            return self.known[key]

        return apply

    return method(False), method(True)


def _terms(x: Any) -> Polynomial:
    return x.terms if type(x) is Size else {(): int(x)} if x else {}


def _add(sizes: FreeSizes, a: Any, b: Any) -> Any:
    return sizes.polynomial(polynomials.add(_terms(a), _terms(b)))


def _subtract(sizes: FreeSizes, a: Any, b: Any) -> Any:
    return sizes.polynomial(polynomials.add(_terms(a), _terms(b), -1))


def _multiply(sizes: FreeSizes, a: Any, b: Any) -> Any:
    return sizes.polynomial(polynomials.multiply(_terms(a), _terms(b)))


def _floor_divide(sizes: FreeSizes, a: Any, b: Any) -> Any:
    if not b:
        raise ZeroDivisionError("integer division or modulo by zero")
    quotient, rest = map(sizes.polynomial, polynomials.divide(_terms(a), _terms(b)))
    return quotient if type(rest) is int and not rest else quotient + derive(operator.floordiv, rest, b)


def _comparison(function: Callable[[Any, Any], bool]) -> Callable[[Size, Any], Any]:
    def compare(self: Size, other: Any) -> Any:
        if type(other) is Size:
            key = function, other.key
        elif type(other) is int or isinstance(other, Real):
            key = function, other
        else:
            return NotImplemented
        self.sizes.last_comparison = function, self, other
        if key not in self.known:
            other = self.operand(other)
            if not _is_decided(function, self, other):
                self.sizes.guards.setdefault(self.sizes.applied(function, (self, other)).serial, current_origin.get())
            self.known[key] = bool(function(self.value, value_at_hand(other)))
        return self.known[key]

    return compare


def _is_decided(function: Callable[[Any, Any], bool], a: Size, b: Any) -> bool:
    """Whether a comparison has one outcome for all sizes, because the difference only grows away from it."""
    if not (isinstance(a, int) and isinstance(b, int)):
        return False
    terms = polynomials.add(a.terms, _terms(b), -1)
    if any(serial >= len(a.sizes.named) for factors in terms for serial in factors):
        return False
    signs = {math.copysign(1, coefficient) for factors, coefficient in terms.items() if factors}
    if len(signs) != 1:
        return not signs
    sign, least = signs.pop(), sum(coefficient * LEAST_FREE ** len(factors) for factors, coefficient in terms.items())
    return least * sign > 0 or (least == 0 and function(0, 0) == function(sign, 0))


class Size:
    """A number that depends on free sizes: `function(*arguments)`, or without a function the size of that name.

    Its `FreeSizes` makes each expression once, and whole numbers in one normal form, so equal ones are identical.
    """

    __slots__ = ("arguments", "function", "key", "known", "serial", "sizes", "terms", "value")

    def __init__(
        self,
        sizes: FreeSizes,
        value: Any,
        function: Callable[..., Any] | None,
        arguments: tuple[Any, ...],
        terms: Polynomial | None = None,
    ) -> None:
        self.sizes, self.value, self.function, self.arguments = sizes, value, function, arguments
        self.serial, self.key = len(sizes.expressions), object()
        self.terms = terms or {(self.serial,): 1}
        self.known: dict[Any, Any] = {}  # The results of arithmetic and of comparisons so far.
        sizes.expressions.append(self)

    def operand(self, other: Any) -> Any:
        if type(other) is Size:
            return other if other.sizes is self.sizes else other.pinned()
        return int(other) if isinstance(other, np.integer) else other

    def pinned(self) -> Any:
        """The value at hand, to which the graph is bound from now on."""
        self.sizes.guards.setdefault(self.serial, current_origin.get())
        self.sizes.pins.setdefault(self.serial, current_origin.get())
        return self.value

    __add__, __radd__ = _arithmetic(operator.add, _add)
    __sub__, __rsub__ = _arithmetic(operator.sub, _subtract)
    __mul__, __rmul__ = _arithmetic(operator.mul, _multiply)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv, _floor_divide)
    __mod__, __rmod__ = _arithmetic(operator.mod, lambda sizes, a, b: a - a // b * b)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv)
    __pow__, __rpow__ = _arithmetic(operator.pow)
    __and__, __rand__ = _arithmetic(operator.and_)
    __or__, __ror__ = _arithmetic(operator.or_)
    __xor__, __rxor__ = _arithmetic(operator.xor)
    __lshift__, __rlshift__ = _arithmetic(operator.lshift)
    __rshift__, __rrshift__ = _arithmetic(operator.rshift)
    __lt__, __le__, __gt__, __ge__ = map(_comparison, (operator.lt, operator.le, operator.gt, operator.ge))
    __eq__ = _comparison(operator.eq)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __neg__(self) -> Any:
        return self * -1

    def __pos__(self) -> Any:
        return self

    def __invert__(self) -> Any:
        return -1 - self

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __ceil__(self) -> Any:
        return self if isinstance(self.value, int) else derive(math.ceil, self)

    def __floor__(self) -> Any:
        return self if isinstance(self.value, int) else derive(math.floor, self)

    def __trunc__(self) -> Any:
        return self if isinstance(self.value, int) else derive(math.trunc, self)

    def __round__(self, digits: int | None = None) -> Any:
        return derive(round, self, digits)

    def __bool__(self) -> bool:
        return not self == 0  # noqa: SIM201

    def __index__(self) -> int:
        return operator.index(self.pinned())

    def __int__(self) -> int:
        return int(self.pinned())

    def __float__(self) -> float:
        return float(self.pinned())

    def __hash__(self) -> int:
        return hash(self.pinned() if self.sizes.hashes_pin else self.key)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.pinned(), dtype)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return type(self.value), (self.pinned(),)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance(n, int)` must take the branch that it takes for a plain number."""
        return type(self.value)

    def __getattr__(self, name: str) -> Any:
        getattr(self.value, name)
        return getattr(self.pinned(), name)

    def __format__(self, specification: str) -> str:
        return format(self.pinned(), specification) if specification else repr(self)

    def __repr__(self) -> str:
        self.sizes.mentioned[text := self._text()] = self
        return text

    def _text(self) -> str:
        if self.function is None:
            return str(self.arguments[0])
        if isinstance(self.function, polynomials.Evaluator):
            return self.function.text([repr(x) for x in self.arguments])
        if self.function in _SIGNS:
            a, b = (f"({x})" if " " in repr(x) else repr(x) for x in self.arguments)
            return f"({a} {_SIGNS[self.function]} {b})"
        return f"{getattr(self.function, '__name__', 'function')}({', '.join(map(repr, self.arguments))})"


_SIGNS = {
    operator.floordiv: "//",
    operator.truediv: "/",
    operator.mul: "*",
    operator.eq: "==",
    operator.lt: "<",
    operator.le: "<=",
    operator.gt: ">",
    operator.ge: ">=",
}


def is_free(*values: Any) -> bool:
    """Whether any of `values` is a `Size`."""
    return Size in map(type, values)


def whole_sizes(shape: Iterable[Any]) -> tuple[int, ...]:
    """`tuple(map(int, shape))`, but free sizes stay free."""
    return tuple([n if type(n) is int else math.trunc(n) if type(n) is Size else int(n) for n in shape])


def value_at_hand(x: Any) -> Any:
    """The value of `x` in the run that is being traced. It records nothing, so no result may depend on it."""
    return x.value if type(x) is Size else x


def is_identical(a: Sequence[Any], b: Sequence[Any]) -> bool:
    """Whether two shapes are equal for all sizes. Unlike `==` it records nothing, so use it only to save work."""
    if not is_free(*a, *b):
        return tuple(a) == tuple(b)
    return len(a) == len(b) and all(x is y or (not is_free(x, y) and x == y) for x, y in zip(a, b, strict=True))


def _tuple(*items: Any) -> tuple[Any, ...]:
    return items


def _packed(items: tuple[Any, ...]) -> Any:
    return derive(_tuple if type(items) is tuple else type(items), *items)


def derive(function: Callable[..., T], *arguments: Any) -> T:
    """`function(*arguments)`, called again with plain numbers for each set of sizes: its branches record no guards.

    The function is pure. The arguments are sizes, tuples with some, or hashable. A dict gives a dict of the same keys.

        shares = derive(min, rows, threads)
    """
    arguments = tuple([_packed(x) if issubclass(type(x), tuple) else x for x in arguments])
    if Size not in map(type, arguments):
        return function(*arguments)
    sizes = next(x.sizes for x in arguments if type(x) is Size)
    result = sizes.applied(function, [x.pinned() if type(x) is Size and x.sizes is not sizes else x for x in arguments])
    if isinstance(result.value, dict):
        return cast(T, {key: sizes.applied(operator.getitem, (result, key)) for key in result.value})
    return cast(T, result)


class Formulas:
    """Works out `wanted` expressions for other values of the sizes, under the guards that were recorded until now."""

    def __init__(self, sizes: FreeSizes, wanted: Sequence[Any] = ()) -> None:
        self._count = len(sizes.named)
        self._least = [0 if serial in sizes.counts else LEAST_FREE for serial in range(self._count)]
        self._start: list[Any] = [None] * self._count
        slots = {serial: serial for serial in range(self._count)}

        def slot(x: Any) -> int:
            if type(x) is Size:
                return slots[x.serial]
            self._start.append(x)
            return len(self._start) - 1

        self._steps: list[tuple[Callable[..., Any], Any, int, Any]] = []
        for x in sizes.needed([*sizes.guards, *(x.serial for x in wanted if type(x) is Size)]):
            function, arguments = (x.function, x.arguments) if x.function else (operator.pos, [x])
            places = [slot(argument) for argument in arguments]
            pick = operator.itemgetter(*places) if places[1:] else operator.itemgetter(slice(places[0], places[0] + 1))
            slots[x.serial] = slot(None)
            self._steps.append((function, pick, slots[x.serial], x.value if x.serial in sizes.guards else None))
        self._wanted = [slot(x) for x in wanted]

    def __call__(self, values: Sequence[int]) -> list[Any] | None:
        """`values` are those of the named sizes, in order. None if the graph does not hold for them."""
        if any(map(operator.lt, values, self._least)):
            return None
        known = [*values, *self._start[self._count :]]
        try:
            for function, pick, slot, expected in self._steps:
                value = known[slot] = function(*pick(known))
                if expected is not None and value != expected:
                    return None
        except (ArithmeticError, ValueError):  # Tracing for these sizes will say what is wrong.
            return None
        return [known[slot] for slot in self._wanted]

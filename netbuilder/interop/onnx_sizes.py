"""Free sizes as ONNX nodes: each expression is worked out once, from the shapes of the inputs."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from netbuilder.graph.polynomials import Evaluator
from netbuilder.graph.sizes import LEAST_FREE, FreeSizes, Size

if TYPE_CHECKING:
    from netbuilder.interop.onnx_graph import Draft

_TESTS = {operator.lt: "Less", operator.le: "LessOrEqual", operator.gt: "Greater", operator.ge: "GreaterOrEqual"}
_NODES = {operator.add: "Add", operator.sub: "Sub", operator.mul: "Mul", min: "Min", max: "Max", operator.eq: "Equal"}
_NODES |= _TESTS | {operator.truediv: "Div", operator.pow: "Pow", math.floor: "Floor", math.ceil: "Ceil"}
_ON_FLOATS = (operator.truediv, operator.pow, math.floor, math.ceil)
_NO_REAL_LIMIT = 2**31


class SizeWriter:
    """Each value is a vector of one element. `axes` names the input and the axis that tell each size."""

    def __init__(self, draft: Draft, axes: Mapping[str, tuple[str, int]]) -> None:
        self._draft, self._axes = draft, axes
        self._names: dict[int, str] = {}
        self.nodes: list[Any] = []
        """They go first in the outermost graph."""

    def write(self, x: Any, dtype: Any) -> str:
        d = self._draft
        if type(x) is not Size:
            return d.constant([x], dtype)
        if x.serial not in self._names:
            with d.nested() as nodes:
                self._names[x.serial] = self._expression(x)
                self.nodes += nodes
        return self._names[x.serial] if _type_of(x) is dtype else d.cast(self._names[x.serial], dtype)

    def _expression(self, x: Size) -> str:
        d, function = self._draft, x.function
        if function is None:
            blob, axis = self._axes[x.arguments[0]]
            return d.add("Shape", blob, start=axis, end=axis + 1)
        if not (isinstance(function, Evaluator) or function in (*_NODES, operator.floordiv, math.trunc)):
            return d.constant([x.pinned()], _type_of(x))
        dtype = np.float64 if function in _ON_FLOATS or np.float64 in map(_type_of, x.arguments) else np.int64
        inputs = [self.write(argument, dtype) for argument in x.arguments]
        if isinstance(function, Evaluator):
            terms = ([d.constant([k])] * (k != 1 or not at) + [inputs[i] for i in at] for k, at in function.terms)
            return self._folded("Add", [self._folded("Mul", factors) for factors in terms])
        if function is operator.floordiv and dtype is np.int64:  # Div truncates, but Mod has the divisor's sign.
            return d.add("Div", d.add("Sub", inputs[0], d.add("Mod", *inputs)), inputs[1])
        if function is operator.floordiv:
            return d.add("Floor", d.add("Div", *inputs))
        return d.cast(inputs[0] if function is math.trunc else d.add(_NODES[function], *inputs), _type_of(x))

    def _folded(self, kind: str, names: list[str]) -> str:
        return functools.reduce(functools.partial(self._draft.add, kind), names)

    def require(self, guard: Size) -> None:
        """Add a node that fails unless the guard has its value at hand, and whose name then says why."""
        d = self._draft
        value = self.write(guard, np.bool_)
        with d.nested() as nodes:
            index = d.cast(d.add("Not", value) if guard.value else value, np.int64)
            d.add("Gather", d.constant([0]), index)
            nodes[-1].name = f"this net was exported for {'' if guard.value else 'not '}{guard}"
            self.nodes += nodes


def _type_of(x: Any) -> type:
    return np.bool_ if isinstance(x, bool) else np.int64 if isinstance(x, int) else np.float64


def has_clip(x: Size) -> bool:
    """Whether `x` comes of the length of a slice, such as min(time, 512)."""
    return any(each.function in (min, max) for each in x.sizes.needed([x.serial]))


def _is_condition(guard: Size) -> bool:
    if guard.function is operator.eq:  # Where a size differs from some other, only a shortcut was missed.
        return guard.value
    numbers = [abs(x) for x in guard.arguments if type(x) is not Size] if guard.function in _TESTS else [math.inf]
    # Like the free sizes themselves, slices of them take the general way at lengths of 0 and 1 too.
    return not any(x >= _NO_REAL_LIMIT or (x < LEAST_FREE and has_clip(guard)) for x in numbers)


def conditions(sizes: FreeSizes, without: Collection[Any] = ()) -> list[Size]:
    """The guards that bound or tie sizes, but for those of the operators `without`."""
    serials = (serial for serial, origin in sizes.guards.items() if not any(origin is x for x in without))
    return [guard for serial in serials if _is_condition(guard := sizes.expressions[serial])]

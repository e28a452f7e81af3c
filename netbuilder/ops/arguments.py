"""Checks an operator's recorded arguments against the annotations of its body, and converts them."""

from __future__ import annotations

import functools
import inspect
import keyword
import types
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from netbuilder.errors import ArgumentError

_MISMATCH = object()
_SEQUENCES = (Sequence, tuple, list)
_NOUNS = {int: "an integer", float: "a number", bool: "a truth value", str: "a string", bytes: "a string"}


@dataclass(frozen=True)
class Parameter:
    """One keyword-only parameter of an operator's body."""

    name: str
    keyword: str
    annotation: Any
    default: Any

    @property
    def required(self) -> bool:
        return self.default is inspect.Parameter.empty

    @functools.cached_property
    def _options(self) -> tuple[Any, ...]:
        return _options(self.annotation)

    def convert(self, value: Any, operator: str) -> Any:
        """`value` as the annotated type. Lists become tuples unless a list is asked for."""
        options = self._options
        if type(value) in options:
            return value
        for option in options:
            converted = _convert(value, option)
            if converted is not _MISMATCH:
                return converted
        expected = " or ".join(_describe(option) for option in options if option is not type(None))
        raise ArgumentError(f"The argument {self.name!r} of {operator} must be {expected}, not {value!r:.80}.")


def parameters_of(body: Callable[..., Any]) -> dict[str, Parameter]:
    """The arguments of a body, by the names under which they are recorded."""
    namespace = getattr(inspect.unwrap(body), "__globals__", {})
    found = {}
    for name, parameter in inspect.signature(body).parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY and name != "op":
            recorded = name[:-1] if name.endswith("_") and keyword.iskeyword(name[:-1]) else name
            found[recorded] = Parameter(recorded, name, _resolve(parameter.annotation, namespace), parameter.default)
    return found


def _resolve(annotation: Any, namespace: dict[str, Any]) -> Any:
    """One annotation at a time, since names that are imported only for type checkers cannot be resolved."""
    if annotation is inspect.Parameter.empty:
        return Any
    try:
        return typing.get_type_hints(types.SimpleNamespace(__annotations__={"it": annotation}), namespace)["it"]
    except NameError:
        return Any


def _parts(annotation: Any) -> tuple[Any, tuple[Any, ...]]:
    """`list` and `(int,)` for `list[int]`."""
    if type(annotation) is type:
        return annotation, ()
    return typing.get_origin(annotation) or annotation, typing.get_args(annotation)


def _options(annotation: Any) -> tuple[Any, ...]:
    origin, arguments = _parts(annotation)
    return arguments if origin in (typing.Union, types.UnionType) else (annotation,)


def _convert(value: Any, wanted: Any) -> Any:
    origin, arguments = _parts(wanted)
    if origin is Literal:
        return value if value in arguments else _MISMATCH
    if origin in _SEQUENCES:
        return _convert_sequence(value, origin, (*arguments, Any)[0])
    if wanted is float:
        return float(value) if isinstance(value, int | float) else _MISMATCH
    if wanted in (int, bool):
        is_whole = isinstance(value, int) or (isinstance(value, float) and value.is_integer())
        return wanted(value) if is_whole else _MISMATCH
    if wanted is bytes and isinstance(value, str):
        return value.encode("utf-8", "surrogateescape")
    if wanted is Any or not isinstance(origin, type):
        return value
    return value if isinstance(value, origin) else _MISMATCH


def _convert_sequence(value: Any, container: Any, element: Any) -> Any:
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "iub" or (value.dtype.kind == "f" and element is not int):
            return value.ravel()  # Millions of weights must not become Python objects.
        value = value.ravel().tolist()
    items = value if isinstance(value, list | tuple) else [value]
    options = _options(element)
    if element is not Any and not set(map(type, items)) <= set(options):
        converted = ([_convert(item, option) for option in options] for item in items)
        items = [next((each for each in tried if each is not _MISMATCH), _MISMATCH) for tried in converted]
        if any(item is _MISMATCH for item in items):
            return _MISMATCH
    return list(items) if container is list else tuple(items)


def _describe(wanted: Any) -> str:
    origin, arguments = _parts(wanted)
    if origin is Literal:
        return "one of " + ", ".join(map(repr, arguments))
    if origin in _SEQUENCES:
        return f"a list, each element {_describe(arguments[0])}" if arguments else "a list"
    return _NOUNS.get(wanted) or f"a {getattr(wanted, '__name__', wanted)}"

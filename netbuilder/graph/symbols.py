"""Lets the graph's functions take blobs as they take tensors, without this layer knowing what a blob is."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from typing import Any

from netbuilder.errors import UsageError

RECORDABLE: dict[str, Callable[..., Any]] = {}
"""The functions that a net may call, by name."""

_IN_AN_OPERATOR = "Call it in the body of an operator: see netbuilder.ops.operator."
_TENSORS_ONLY = {
    **dict.fromkeys(("custom_gradient", "merge_rows", "scan", "update_rows"), _IN_AN_OPERATOR),
    **dict.fromkeys(("cond", "while_loop"), "Use brew.cond or brew.loop."),
    **dict.fromkeys(("evaluate", "static_value"), "Use Trainer.predict, or a workspace."),
    "gradients": "Use brew.gradient(model, y, x).",
}
_NO_TENSORS = ("accumulate", "broadcast_shapes", "dense", "derive", "normalize_axis", "origin", "placeholder")


class Symbol:
    """Stands for a value in a net. A function that is given one records a call of itself there."""

    __slots__ = ()

    def _record_call(self, function: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        raise NotImplementedError


def accept_symbols(namespace: MutableMapping[str, Any], names: Iterable[str]) -> None:
    """Wrap each function among `names`, so that it takes symbols too."""
    for name in names:
        if name[0].islower() and name not in _NO_TENSORS:
            if name not in _TENSORS_ONLY:
                RECORDABLE[name] = namespace[name]
            namespace[name] = _taking_symbols(name, namespace[name])


def _taking_symbols(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        symbol = _first_symbol((*args, *kwargs.values()) if kwargs else args)
        if symbol is None:
            return function(*args, **kwargs)
        if name in _TENSORS_ONLY:
            raise UsageError(f"graph.{name} takes tensors, and not the blob {str(symbol)!r}. {_TENSORS_ONLY[name]}")
        try:
            inspect.signature(function).bind(*args, **kwargs)
        except TypeError as error:
            raise UsageError(f"graph.{name}{inspect.signature(function)}: {error}.") from None
        return symbol._record_call(name, args, kwargs)

    call.__name__ = call.__qualname__ = name
    return call


def _first_symbol(values: Iterable[Any]) -> Symbol | None:
    for value in values:
        kind = type(value)
        if issubclass(kind, Symbol):
            return value
        if (kind is list or kind is tuple) and (symbol := _first_symbol(value)) is not None:
            return symbol
    return None

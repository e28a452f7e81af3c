"""Scoped contexts: objects that a `with` block makes current, so that code further in can find them.

All contexts share one stack, `UseOptimizer` and `NetBuilder` among them. It lives in a context variable, so each
thread and each asyncio task has its own.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any, ClassVar, TypeVar

from netbuilder.errors import UsageError

__all__ = ["DefaultManaged", "Managed", "define_context"]

T = TypeVar("T")

_stack: ContextVar[tuple[Any, ...]] = ContextVar("open contexts", default=())
_defaults: ContextVar[Mapping[type, Any]] = ContextVar("default contexts", default=MappingProxyType({}))


def stack() -> tuple[Any, ...]:
    """All that is open, outermost first."""
    return _stack.get()


def push(entry: object) -> None:
    _stack.set((*_stack.get(), entry))


def remove(entry: object, closes_too: Callable[[Any], bool] = lambda inner: False) -> None:
    """Close the innermost opening of `entry`, and those entries inside it that `closes_too` picks."""
    entries = _stack.get()
    place = max((place for place, each in enumerate(entries) if each is entry), default=None)
    if place is not None:
        _stack.set((*entries[:place], *(inner for inner in entries[place + 1 :] if not closes_too(inner))))


class Managed:
    """The base of a context of your own. An instance is a `with` block, or a decorator of functions::

        class Palette(context.Managed):
            def __init__(self, colour):
                self.colour = colour

        with Palette("red"):
            assert Palette.current().colour == "red"

    An instance of a subclass is current for its bases too.
    """

    _has_default: ClassVar[bool] = False

    @classmethod
    def current(cls, value: Any = None, required: bool = True) -> Any:
        """The innermost open instance, or `value` if one is given. If none is open and none is `required`, None."""
        if value is not None:
            if not isinstance(value, cls):
                raise UsageError(f"Expected a {cls.__name__}, not {type(value).__name__}.")
            return value
        for entry in reversed(_stack.get()):
            if isinstance(entry, cls):
                return entry
        if cls not in _defaults.get() and required:
            if not cls._has_default:
                raise UsageError(f"No {cls.__name__} is open. Do this inside `with {cls.__name__}(...):`.")
            default = cls()
            _defaults.set({**_defaults.get(), cls: default})
        return _defaults.get().get(cls)

    def __enter__(self: T) -> T:
        push(self)
        return self

    def __exit__(self, *error: Any) -> None:
        remove(self)

    def __call__(self, function: Callable[..., T]) -> Callable[..., T]:
        @functools.wraps(function)
        def inside(*args: Any, **kwargs: Any) -> T:
            with self:
                return function(*args, **kwargs)

        return inside


class DefaultManaged(Managed):
    """A `Managed` whose `current()` makes an instance without arguments if none is open, and keeps it."""

    _has_default = True


def define_context(arg_name: str | None = None, allow_default: bool = False) -> Callable[[type[T]], type[T]]:
    """A class decorator, the older way to get a `Managed`, or with `allow_default` a `DefaultManaged`.

    The class's own `__enter__` runs before an instance becomes current, and its `__exit__` after that has ended.
    `arg_name` changes nothing, as in Caffe2.
    """

    def decorate(cls: Any) -> Any:
        cls._has_default = allow_default or getattr(cls, "_has_default", False)
        if issubclass(cls, Managed):
            return cls
        own_enter, own_exit = getattr(cls, "__enter__", None), getattr(cls, "__exit__", None)

        def enter(self: Any) -> Any:
            if own_enter:
                own_enter(self)
            return Managed.__enter__(self)

        def leave(self: Any, *error: Any) -> None:
            Managed.__exit__(self, *error)
            if own_exit:
                own_exit(self, *error)

        cls.__enter__, cls.__exit__, cls.current = enter, leave, vars(Managed)["current"]
        if "__call__" not in dir(cls):
            cls.__call__ = Managed.__call__
        return cls

    return decorate

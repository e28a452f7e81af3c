"""What makes a function a helper: default arguments from scopes, and a place in the table of helpers."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any, ParamSpec, TypeVar

from netbuilder.errors import ModelError, NetBuilderError
from netbuilder.ops.counterparts import name_hint

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_HELPERS: dict[str, Callable[..., Any]] = {}
# Programs that are older than these helpers may have their own of the same names.
_REPLACEABLE = {
    "attention",
    "binary_cross_entropy",
    "cross_entropy",
    "gradient",
    "gru",
    "huber",
    "linear",
    "lstm",
    "mse",
    "rms_norm",
}
_SCOPE: ContextVar[Mapping[str, Mapping[str, Any]]] = ContextVar("netbuilder_arg_scope", default=MappingProxyType({}))


class HelperError(NetBuilderError, AttributeError):
    """A helper's name is unknown, or taken."""


def helper(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Register `function(model, ...)`, and let `model.arg_scope` and `brew.arg_scope` give it default arguments."""
    name = function.__name__
    parameters = inspect.signature(function).parameters
    positional = [key for key, each in parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD]
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())

    @functools.wraps(function)
    def with_defaults(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        model = args[0] if args else kwargs.get("model")
        model_scope = getattr(model, "arg_scope", None)
        if not isinstance(model_scope, Mapping):
            raise ModelError(f"The first argument of brew.{name} is a ModelHelper, and not {model!r:.60}.")
        defaults = {key: value for key, value in model_scope.items() if takes_any or key in parameters}
        defaults.update(_SCOPE.get().get(name, {}))
        for key in positional[: len(args)]:
            defaults.pop(key, None)
        return function(*args, **{**defaults, **kwargs})

    _HELPERS[name] = with_defaults
    return with_defaults


def Register(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Make `function(model, ...)` a helper, which is then called as `brew.<its name>`. It also serves as a decorator.

    A new definition from the same place replaces the old one, so a notebook's cell can run again.
    """
    name = function.__name__
    if (taken := _HELPERS.get(name)) is not None:
        is_same_place = (taken.__module__, taken.__qualname__) == (function.__module__, function.__qualname__)
        gives_way = name in _REPLACEABLE and taken.__module__.startswith("netbuilder.")
        if not (is_same_place or gives_way) or inspect.unwrap(taken) is inspect.unwrap(function):
            raise HelperError(f"A helper named {name} exists already. Give yours another name.")
        vars(sys.modules[__package__]).pop(name, None)  # `brew.<name>` then looks in the table.
    return helper(function)


def has_helper(helper_or_helper_name: Callable[..., Any] | str) -> bool:
    """Whether a helper of this name is registered."""
    return getattr(helper_or_helper_name, "__name__", helper_or_helper_name) in _HELPERS


def helper_names() -> list[str]:
    """The names of all registered helpers."""
    return list(_HELPERS)


def find_helper(name: str) -> Callable[..., Any]:
    """The helper of this name."""
    if name not in _HELPERS:
        raise HelperError(f"Helper function {name} not registered.{name_hint(name, _HELPERS)}")
    return _HELPERS[name]


@contextlib.contextmanager
def arg_scope(
    single_helper_or_list: Callable[..., Any] | Sequence[Callable[..., Any]] | Mapping[str, Mapping[str, Any]],
    **kwargs: Any,
) -> Iterator[Mapping[str, Mapping[str, Any]]]:
    """Give default arguments to some helpers inside this block: `with brew.arg_scope([brew.conv], pad=1):`.

    A call's own arguments win, then the innermost block's, then `model.arg_scope`. The block yields all defaults that
    are in force; pass them to `arg_scope` to have them again elsewhere.
    """
    if isinstance(single_helper_or_list, Mapping):
        if kwargs:
            raise ModelError(f"A saved arg_scope takes no more arguments. Nest another block for {', '.join(kwargs)}.")
        defaults = dict(single_helper_or_list)
    else:
        helpers = single_helper_or_list if isinstance(single_helper_or_list, list | tuple) else [single_helper_or_list]
        defaults = get_current_scope()
        for each in helpers:
            if not callable(each):
                raise ModelError(f"arg_scope takes helpers, such as brew.conv, and not {each!r}.")
            name = find_helper(each.__name__).__name__
            defaults[name] = {**defaults.get(name, {}), **kwargs}
    token = _SCOPE.set(defaults)
    try:
        yield get_current_scope()
    finally:
        _SCOPE.reset(token)


def get_current_scope() -> dict[str, Mapping[str, Any]]:
    """The default arguments that the open `arg_scope` blocks give, by helper."""
    return {name: dict(defaults) for name, defaults in _SCOPE.get().items()}

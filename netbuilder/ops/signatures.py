"""Lets many operators share one group of arguments, such as those of a sliding window."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any


def argument_group(name: str, group: type) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Show the fields of the dataclass `group` as arguments of a body, which receives them as one object, `name`."""
    fields = _fields(group)

    def decorate(body: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(body)
        def ungrouped(*inputs: Any, **arguments: Any) -> Any:
            given = {field: arguments.pop(field) for field in fields if field in arguments}
            return body(*inputs, **arguments, **{name: group(**given)})

        signature = inspect.signature(body)
        own = [parameter for parameter in signature.parameters.values() if parameter.name != name]
        ungrouped.__signature__ = signature.replace(parameters=[*own, *fields.values()])  # type: ignore[attr-defined]
        return ungrouped

    return decorate


@functools.cache
def _fields(group: type) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(group, eval_str=True).parameters
    return {name: parameter.replace(kind=parameter.KEYWORD_ONLY) for name, parameter in parameters.items()}

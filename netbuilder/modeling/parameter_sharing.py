"""Share parameters between name scopes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar

from netbuilder import scope
from netbuilder.errors import ModelError

__all__ = ["ParameterSharing", "ParameterSharingContext", "parameter_sharing_context"]

_REDIRECTS: ContextVar[tuple[Mapping[str, str], ...]] = ContextVar("netbuilder_shared_scopes", default=())


class ParameterSharingContext:
    """The open `ParameterSharing` blocks of this thread or task."""

    def get_parameter_name(self, name: str) -> str:
        """The full name of a parameter that is called `name` in the current name scope."""
        redirects = {source: target for block in _REDIRECTS.get() for source, target in block.items()}
        return _follow(scope.CurrentNameScope(), redirects, ()) + name

    def add_scope_overrides(self, shared_scopes: Mapping[str, str]) -> None:
        """Redirect whole scopes, each ending in a slash, until `pop`."""
        _REDIRECTS.set((*_REDIRECTS.get(), dict(shared_scopes)))

    def pop(self) -> None:
        """Undo the last `add_scope_overrides`."""
        if not _REDIRECTS.get():
            raise ModelError("No ParameterSharing block is open, so there is none to pop.")
        _REDIRECTS.set(_REDIRECTS.get()[:-1])


parameter_sharing_context = ParameterSharingContext()


@contextlib.contextmanager
def ParameterSharing(shared_scopes: Mapping[str, str]) -> Iterator[None]:
    """Inside, parameters of each key's scope are those of its value's scope. Both are relative to the current one.

    With `{"right": "left"}`, a layer "fc" under `NameScope("right")` uses "left/fc_w" and still writes "right/fc".
    """
    if not isinstance(shared_scopes, Mapping):
        raise ModelError(f"ParameterSharing takes a dict, such as {{'right': 'left'}}, not {shared_scopes!r}.")
    here = scope.CurrentNameScope()
    redirects = {as_prefix(here + source): as_prefix(here + target) for source, target in shared_scopes.items()}
    for source, target in redirects.items():
        if target.startswith(source):
            raise ModelError(f"The scope {source!r} cannot share its parameters with {target!r}, which is inside it.")
    parameter_sharing_context.add_scope_overrides(redirects)
    try:
        yield
    finally:
        parameter_sharing_context.pop()


def as_prefix(name_scope: str) -> str:
    """A name scope as it starts the names in it."""
    return name_scope if not name_scope or name_scope.endswith("/") else name_scope + "/"


def _follow(name_scope: str, redirects: Mapping[str, str], visited: tuple[str, ...]) -> str:
    """Replace the longest redirected prefix by its target, which may be redirected in turn."""
    source = max((source for source in redirects if name_scope.startswith(source)), key=len, default=None)
    if source is None:
        return name_scope
    if source in visited:
        raise ModelError(f"The shared scopes form a cycle: {' -> '.join((*visited, source))}.")
    return _follow(redirects[source], redirects, (*visited, source)) + name_scope[len(source) :]

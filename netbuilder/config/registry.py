"""The classes that a config may name as a `type`. A name is only ever looked up here, and never imported."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import TypeVar

from netbuilder import compression, optimizer, regularizer, training
from netbuilder.config.tree import Node, nearest
from netbuilder.errors import ArgumentError
from netbuilder.ops.counterparts import counterparts, name_hint

Class = TypeVar("Class", bound=type)

KINDS: dict[type, str] = {
    optimizer.Optimizer: "optimizer",
    regularizer.Regularizer: "regularizer",
    compression.Overrider: "overrider",
    training.Callback: "callback",
}

_CLASSES: dict[str, type] = {
    each.__name__: each
    for each in (
        *optimizer.OPTIMIZERS.values(),
        *(getattr(regularizer, name) for name in regularizer.__all__ if not name.startswith("Regulariz")),
        *(each for each in compression.OVERRIDERS.values() if each.__module__.startswith("netbuilder.")),
        compression.UpdateOverriders,
        training.EarlyStopping,
        training.GradientTolerance,
        training.ReduceRateOnPlateau,
    )
}


def register(cls: Class) -> Class:
    """Let configs name this optimizer, regularizer, overrider or callback class. It also serves as a decorator.

    Layers need no such step: a config may name what `brew.Register` or `ops.operator` has added.
    """
    if not (isinstance(cls, type) and issubclass(cls, tuple(KINDS))):
        raise ArgumentError(f"register takes a class of one of these kinds: {', '.join(KINDS.values())}; not {cls!r}.")
    if (taken := _CLASSES.get(cls.__name__, cls)).__module__ != cls.__module__:
        raise ArgumentError(f"{taken.__module__} has a class named {cls.__name__} already. Give yours another name.")
    _CLASSES[cls.__name__] = cls
    return cls


def find_class(base: type, name: Node) -> type:
    """The registered subclass of `base` that `name` names."""
    known = {key: each for key, each in _CLASSES.items() if issubclass(each, base)}
    if name.value not in known:
        noun = KINDS.get(base, base.__name__.lower())
        raise name.error(f"There is no {noun} of the type {name.describe()}.{type_hint(name.value, known)}")
    return known[name.value]


def type_hint(name: str, known: Collection[str]) -> str:
    if re.search(r"\w[.:]\w", name):
        return " A config imports nothing: pass --import MODULE, and name a class of it without the module."
    return name_hint(name, known) if counterparts(name) else nearest(name, known)

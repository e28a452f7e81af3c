"""Stacked contexts that choose something for each parameter by its tags.

`UseOptimizer`, `UseRegularizer` and `UseOverrider` are all this one mechanism:

1. The open contexts merge into one dict. For the same key, the inner one wins.
2. A key that is one of the parameter's tags wins over DEFAULT, even if the DEFAULT is further in.
3. NORM and EMBEDDING win over WEIGHT and BIAS. Any other two matching tags are an error.

The open blocks lie on the stack of `netbuilder.context`, so each thread and each asyncio task has its own.
"""

from __future__ import annotations

import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

from netbuilder import context, core
from netbuilder.errors import ModelError, NetBuilderWarning, did_you_mean
from netbuilder.modeling.parameter_info import ParameterTags

if TYPE_CHECKING:
    from netbuilder.model_helper import ModelHelper
    from netbuilder.modeling.parameter_info import ParameterInfo

__all__ = ["DEFAULT_MODIFIER", "Choice", "Layer", "ModifierContext", "UseModifierBase"]

DEFAULT_MODIFIER = "DEFAULT"

_BROAD_TAGS = (ParameterTags.WEIGHT, ParameterTags.BIAS)
_NARROW_TAGS = (ParameterTags.NORM, ParameterTags.EMBEDDING)

Modifier = TypeVar("Modifier")
Context = TypeVar("Context", bound="ModifierContext[Any]")


@dataclass(frozen=True)
class Choice(Generic[Modifier]):
    """One entry of an open context, and the line that opened it."""

    key: str
    modifier: Modifier
    location: str


@dataclass
class Layer:
    """The operator that a brew helper records. A context's hooks may replace its inputs and outputs."""

    type: str
    inputs: list[core.BlobReference]
    outputs: list[Any]
    arguments: dict[str, Any]


@dataclass(frozen=True, eq=False)
class _Frame:
    kind: type[ModifierContext[Any]]
    choices: dict[str, Choice[Any]]
    wanted: set[str] = field(default_factory=set)


def _kind_of(entry: object) -> type[ModifierContext[Any]] | None:
    """None for an entry of the stack that belongs to another sort of context."""
    return entry.kind if isinstance(entry, _Frame) else type(entry) if isinstance(entry, ModifierContext) else None


def _close(entry: _Frame | ModifierContext[Any]) -> None:
    """Close an entry, and with it the frames of its kind that were pushed inside it and left open."""
    context.remove(entry, lambda inner: _kind_of(inner) is _kind_of(entry))


def open_contexts() -> list[ModifierContext[Any]]:
    """One context of each kind that is open, outermost first."""
    return [kind.current() for kind in dict.fromkeys(map(_kind_of, context.stack())) if kind]


class ModifierContext(context.DefaultManaged, Generic[Modifier]):
    """A view of the open contexts of one kind. Each subclass is a kind, which does not see the others.

    Entering an instance (`with OptimizerContext():`) hides the contexts of that kind that are open outside.
    """

    noun: ClassVar[str] = "modifier"
    known_keys: ClassVar[tuple[str, ...]] = (DEFAULT_MODIFIER, *_BROAD_TAGS, *_NARROW_TAGS)

    @classmethod
    def current(cls: type[Context], value: Context | None = None, required: bool = True) -> Context:
        """The contexts that are open in this thread or task. There always is one, if only an empty one."""
        found = super().current(value)
        return found if value is not None or type(found) is cls else cls()

    def __exit__(self, *error: object) -> None:
        _close(self)

    def push_modifiers(self, modifiers: Modifier | Mapping[str, Modifier]) -> None:
        """Open a context by hand; `pop_modifiers` closes it."""
        context.push(self._frame(modifiers, core.user_location()))

    def pop_modifiers(self) -> None:
        """Close the innermost context."""
        frames = self._frames()
        if not frames:
            raise ModelError(f"No {self.noun} context is open, so there is none to pop.")
        _close(frames[-1])

    def choices(self) -> dict[str, Choice[Modifier]]:
        """The open contexts, merged."""
        return {key: choice for frame in self._frames() for key, choice in frame.choices.items()}

    def has_modifier(self, name: str) -> bool:
        """Whether an open context has this key."""
        self._want([name])
        return name in self.choices()

    def get_modifier(self, name: str) -> Modifier:
        """What the innermost context with this key gives it."""
        self._want([name])
        choices = self.choices()
        if name not in choices:
            raise ModelError(f"No open context has the {self.noun} {name!r}.{did_you_mean(str(name), choices)}")
        return choices[name].modifier

    _has_modifier, _get_modifier = has_modifier, get_modifier  # Subclasses written for Caffe2 call these.

    def choose(self, param_name: str, tags: Collection[str]) -> Choice[Modifier] | None:
        """The entry that a parameter with these tags gets, or None if it is left to the fallback."""
        self._want([*tags, DEFAULT_MODIFIER])
        choices = self.choices()
        matches = [key for key in choices if key in tags]
        if any(key in _NARROW_TAGS for key in matches):
            matches = [key for key in matches if key not in _BROAD_TAGS]
        if len(matches) > 1:
            listed = " and ".join(f"{key} ({choices[key].location})" for key in matches)
            raise ModelError(
                f"The parameter {param_name!r} matches more than one {self.noun}: {listed}. "
                "Drop one of these keys, or one of the parameter's tags."
            )
        return choices.get(matches[0] if matches else DEFAULT_MODIFIER)

    def check(self, key: str, modifier: Any) -> Modifier:
        """Hook: refuse what cannot be a modifier of this kind, or convert it."""
        return modifier

    def on_parameter(self, model: ModelHelper, info: ParameterInfo) -> None:
        """Hook: a parameter is being created."""

    def before_layer(self, model: ModelHelper, layer: Layer) -> None:
        """Hook: a helper is about to record `layer`. Replace one of its inputs to put operators in front of it."""

    def after_layer(self, model: ModelHelper, layer: Layer) -> None:
        """Hook: a helper has recorded `layer`. Replace one of its outputs to change what the helper returns."""

    def _frame(self, modifiers: Any, location: str) -> _Frame:
        entries = modifiers if isinstance(modifiers, Mapping) else {DEFAULT_MODIFIER: modifiers}
        for key in entries:
            if not isinstance(key, str):
                raise ModelError(f"The keys of a context are tags or names, such as 'WEIGHT', and not {key!r}.")
        return _Frame(type(self), {key: Choice(key, self.check(key, each), location) for key, each in entries.items()})

    def _frames(self) -> list[_Frame]:
        frames: list[_Frame] = []
        for entry in context.stack():
            if _kind_of(entry) is type(self):
                frames = [*frames, entry] if isinstance(entry, _Frame) else []
        return frames

    def _want(self, keys: Collection[str]) -> None:
        for frame in self._frames():
            frame.wanted.update(keys)


def note_tags(tags: Collection[str]) -> None:
    """Count these tags as matched, for a parameter that is shared and so was given its modifiers earlier."""
    for entry in context.stack():
        if isinstance(entry, _Frame):
            entry.wanted.update(tags, [DEFAULT_MODIFIER])


class UseModifierBase(Generic[Modifier]):
    """A `with` block that opens a context of the kind `context_class`.

    Args:
        modifier_or_dict: One modifier, which stands for `{"DEFAULT": modifier}`, or a dict from tags and names.
        warn_unused: Warn, when the block ends, of each key that no parameter matched and nobody asked for.
        location: What errors and `model.summary()` call this context; by default, the caller's file and line.
    """

    context_class: ClassVar[type[ModifierContext[Any]]]

    def __init__(
        self,
        modifier_or_dict: Modifier | Mapping[str, Modifier],
        *,
        warn_unused: bool = True,
        location: str | None = None,
    ) -> None:
        self._frame = self._context_class().current()._frame(modifier_or_dict, location or core.user_location())
        self._warn_unused = warn_unused

    def _context_class(self) -> type[ModifierContext[Any]]:
        """Subclasses written for Caffe2 override this, and set no `context_class`."""
        return self.context_class

    def __enter__(self) -> UseModifierBase[Modifier]:
        context.push(self._frame)
        return self

    def __exit__(self, error_type: type[BaseException] | None, *error: object) -> None:
        _close(self._frame)
        if error_type is None and self._warn_unused:
            for key, choice in self._frame.choices.items():
                if key not in self._frame.wanted:
                    warnings.warn(self._describe_unused(choice), NetBuilderWarning, stacklevel=2)

    def _describe_unused(self, choice: Choice[Modifier]) -> str:
        if choice.key == DEFAULT_MODIFIER:
            return (
                f"No parameter was created inside the {type(self).__name__} at {choice.location}, so it changes "
                "nothing. Open it around the helpers that create the parameters."
            )
        known = self._frame.kind.known_keys
        hint = "" if choice.key in known else did_you_mean(choice.key, sorted({*known, *self._frame.wanted}))
        return (
            f"{type(self).__name__} at {choice.location} has the key {choice.key!r}, "
            f"but no parameter created in it has that tag and nothing asked for it.{hint}"
        )

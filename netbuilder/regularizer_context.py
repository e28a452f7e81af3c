"""Choose each parameter's regularizer by where it is created and by its tags."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from netbuilder.errors import ModelError
from netbuilder.modifier_context import ModifierContext, UseModifierBase

if TYPE_CHECKING:
    from netbuilder.model_helper import ModelHelper
    from netbuilder.modeling.parameter_info import ParameterInfo
    from netbuilder.regularizer import Regularizer

__all__ = ["RegularizerContext", "UseRegularizer"]


class RegularizerContext(ModifierContext["Regularizer | None"]):
    """The open `UseRegularizer` blocks; `RegularizerContext.current()` gives access to them."""

    noun = "regularizer"

    def has_regularizer(self, name: str) -> bool:
        """Whether an open context has this key."""
        return self.has_modifier(name)

    def get_regularizer(self, name: str) -> Regularizer | None:
        """The regularizer that the innermost context with this key gives it."""
        return self.get_modifier(name)

    def push_regularizers(self, regularizers: Regularizer | Mapping[str, Regularizer | None]) -> None:
        """Open a context by hand; `pop_regularizers` closes it."""
        self.push_modifiers(regularizers)

    def pop_regularizers(self) -> None:
        """Close the innermost context."""
        self.pop_modifiers()

    def check(self, key: str, modifier: Any) -> Regularizer | None:
        if modifier is not None and (isinstance(modifier, type) or not callable(modifier)):
            raise ModelError(
                f"The entry {key!r} of UseRegularizer must be None or a regularizer, such as L2Norm(1e-4), "
                f"and not {modifier!r}."
            )
        return modifier

    def on_parameter(self, model: ModelHelper, info: ParameterInfo) -> None:
        if not info.is_computed and (choice := self.choose(info.name, info.tags)):
            info.regularizer = choice.modifier


class UseRegularizer(UseModifierBase["Regularizer | None"]):
    """Give a regularizer to the parameters that are created inside this block. Blocks nest as `UseOptimizer`'s do::

        with UseRegularizer({"WEIGHT": L2Norm(1e-4), "NORM": None}):
            ...

    Penalties join the loss when gradients are recorded, and projections follow the update. None exempts a tag.
    """

    context_class = RegularizerContext

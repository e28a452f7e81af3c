"""Choose each parameter's optimizer by where it is created and by its tags."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from netbuilder.errors import ModelError
from netbuilder.modifier_context import DEFAULT_MODIFIER, ModifierContext, UseModifierBase

if TYPE_CHECKING:
    from netbuilder.model_helper import ModelHelper
    from netbuilder.modeling.parameter_info import ParameterInfo
    from netbuilder.optimizer import Optimizer

__all__ = ["DEFAULT_OPTIM", "OptimizerContext", "UseOptimizer"]

DEFAULT_OPTIM = DEFAULT_MODIFIER


class OptimizerContext(ModifierContext["Optimizer"]):
    """The open `UseOptimizer` blocks; `OptimizerContext.current()` gives access to them."""

    noun = "optimizer"

    def has_optimizer(self, name: str) -> bool:
        """Whether an open context has this key."""
        return self.has_modifier(name)

    def get_optimizer(self, name: str) -> Optimizer:
        """The optimizer that the innermost context with this key gives it."""
        return self.get_modifier(name)

    def push_optimizers(self, optimizers: Optimizer | Mapping[str, Optimizer]) -> None:
        """Open a context by hand; `pop_optimizers` closes it."""
        self.push_modifiers(optimizers)

    def pop_optimizers(self) -> None:
        """Close the innermost context."""
        self.pop_modifiers()

    def check(self, key: str, modifier: Any) -> Optimizer:
        return checked_optimizer(modifier, f"The entry {key!r} of UseOptimizer")

    def on_parameter(self, model: ModelHelper, info: ParameterInfo) -> None:
        if not info.is_computed:
            info.choice = self.choose(info.name, info.tags)
            info.optimizer = info.choice.modifier if info.choice else None
            info.open_keys = {key: choice.location for key, choice in self.choices().items()}


class UseOptimizer(UseModifierBase["Optimizer"]):
    """Give an optimizer to the parameters that are created inside this block. Blocks nest::

        with UseOptimizer({"WEIGHT": MuonOptimizer(0.02), "DEFAULT": AdamOptimizer(1e-3)}):
            hidden = brew.fc(model, "data", "hidden", 784, 256)
            with UseOptimizer({"WEIGHT": SgdOptimizer(0.1)}):
                logits = brew.fc(model, hidden, "logits", 256, 10)

    For the same key the inner block wins, and a tag wins over DEFAULT at any depth. A key that is no tag names an
    optimizer for `OptimizerContext.current().get_optimizer`.
    """

    context_class = OptimizerContext


def checked_optimizer(value: Any, what: str) -> Optimizer:
    """`value`, if it is an optimizer; else an error about `what`."""
    if isinstance(value, type):
        raise ModelError(f"{what} is the class {value.__name__}. Make an optimizer of it: {value.__name__}(...).")
    if not callable(value):
        raise ModelError(
            f"{what} must be an optimizer, such as SgdOptimizer(0.1), and not {value!r}. "
            "To leave parameters alone, use optimizer.Frozen()."
        )
    return value

"""Make a pair of operators, dense and sparse, from a rule. Built-in rules and users' rules both come through here."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from netbuilder.errors import ModelError, ShapeError
from netbuilder.graph import Tensor
from netbuilder.ops import registry
from netbuilder.ops.registry import OpContext
from netbuilder.ops.updates.apply import Dedup, apply_rule, touched_rows
from netbuilder.ops.updates.state import Rule

_OPERATOR_NAMES: dict[Rule, str] = {}
_RESERVED = (
    "slots",
    "unset",
    "dedup",
    "op",
    "step",
    "rule",
    "param",
    "grad",
    "name",
    "arg",
    "device_option",
    "control_input",
)


@functools.cache
def settings_of(rule: Rule) -> Mapping[str, inspect.Parameter]:
    """A rule's keyword-only parameters, `lr` among them."""
    parameters = inspect.signature(rule).parameters.values()
    settings = {each.name: each for each in parameters if each.kind is each.KEYWORD_ONLY}
    if len(parameters) - len(settings) != 2 or "lr" not in settings:
        raise ModelError(
            f"The rule {rule.__qualname__} must have the form `def rule(param, grad, *, lr, other_settings...)`, "
            "with the star. In a class it is a @staticmethod, and takes its settings as arguments too."
        )
    for name in settings:
        if name in _RESERVED or name in registry.ENGINE_HINTS:
            raise ModelError(f"The rule {rule.__qualname__} cannot have a setting named {name!r}. Rename it.")
    return settings


def register_rule(rule: Rule, name: str) -> str:
    """Register `name` and `Sparse<name>`, numbered if another rule has the name. Returns the name of the first.

    The operators read `param, [indices,] grad, lr, *slots` and write `param, *slots`. The rate is positive.
    Their argument `slots` names the slots, and `unset` the settings that are None, which an argument cannot hold.
    """
    if rule in _OPERATOR_NAMES:
        return _OPERATOR_NAMES[rule]
    settings = [each for each in settings_of(rule).values() if each.name != "lr"]

    def dense(
        param: Tensor,
        grad: Any,
        lr: Tensor,
        *state: Tensor,
        slots: Sequence[str] = (),
        unset: Sequence[str] = (),
        **rest: Any,
    ) -> Any:
        if len(slots) != len(state):
            raise ShapeError(f"the argument 'slots' must name each of the {len(state)} inputs after the rate")
        given = {each.name: each.default for each in settings} | dict.fromkeys(unset) | rest
        return apply_rule(rule, param, grad, lr, dict(zip(slots, state, strict=True)), **given).state

    def sparse(
        param: Tensor, indices: Tensor, grad: Tensor, lr: Tensor, *state: Tensor,
        slots: Sequence[str] = (), unset: Sequence[str] = (), dedup: Dedup = "", op: OpContext, **rest: Any,
    ) -> Any:  # fmt: skip
        return dense(param, touched_rows(op, param, indices, grad, dedup), lr, *state, slots=slots, unset=unset, **rest)

    free, number = name, 1
    while registry.find(free) or registry.find("Sparse" + free):
        free, number = f"{name}_{number}", number + 1
    _describe(dense, rule, settings, inspect.getdoc(rule) or "A user's update rule.")
    _describe(sparse, rule, settings, f"`{free}` for a gradient of the rows `indices`.")
    registry.operator(free, outputs=lambda inputs, _: inputs - 2, differentiable=False)(dense)
    registry.operator("Sparse" + free, outputs=lambda inputs, _: inputs - 3, differentiable=False, ragged=(1, 2))(
        sparse
    )
    _OPERATOR_NAMES[rule] = free
    return free


def _describe(body: Callable[..., Any], rule: Rule, settings: list[inspect.Parameter], doc: str) -> None:
    """A body's signature is its schema: put the rule's settings in the place of `**rest`."""
    own = list(inspect.signature(body).parameters.values())[:-1]
    body.__signature__ = inspect.Signature([*own, *settings])  # type: ignore[attr-defined]
    body.__doc__, body.__module__ = doc, rule.__module__

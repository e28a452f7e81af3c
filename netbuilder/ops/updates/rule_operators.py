"""Make a pair of operators, dense and sparse, from a rule. Built-in rules and users' rules both come through here."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from netbuilder.errors import ModelError, ShapeError
from netbuilder.graph import Tensor
from netbuilder.ops import registry
from netbuilder.ops.registry import OperatorSchema
from netbuilder.ops.updates.apply import Dedup, apply_rule, touched_rows
from netbuilder.ops.updates.definitions import Definitions
from netbuilder.ops.updates.state import Rule

Body = Callable[..., Any]

_RECORDED_AS: dict[Rule, tuple[str, str | None]] = {}
_DEFINITIONS: dict[str, Definitions[list[OperatorSchema]]] = {}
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


def register_rule(rule: Rule, name: str) -> None:
    """Register the operators `name` and `Sparse<name>`. The sparse one merges repeated ids before the update.

    The operators read `param, [indices,] grad, lr, *slots` and write `param, *slots`. The rate is positive.
    Their argument `slots` names the slots, and `unset` the settings that are None, which an argument cannot hold.
    """
    _register(name, *_bodies(rule, name))
    _RECORDED_AS[rule] = name, None


def operator_of(rule: Rule, name: str) -> tuple[str, str | None]:
    """The operator to record for a rule, and its argument `rule`. A user's rule is registered here, as `name`.

    All definitions of one name share that operator, so a file does not depend on how often a cell has run.
    """
    if rule not in _RECORDED_AS:
        if name not in _DEFINITIONS and (registry.find(name) or registry.find("Sparse" + name)):
            name += "_1"
        bodies = _bodies(rule, name)
        if name in _DEFINITIONS:
            # Older files name the later definitions by their numbers.
            _register(f"{name}_{len(_DEFINITIONS[name])}", *bodies)
        else:
            _DEFINITIONS[name] = Definitions(name)
            _register(name, *_choosing_bodies(_DEFINITIONS[name]), numbered=True)
        schemas = [OperatorSchema(name, body) for body in bodies]
        _RECORDED_AS[rule] = name, _DEFINITIONS[name].add(rule, schemas)
    return _RECORDED_AS[rule]


def _register(name: str, dense: Body, sparse: Body, numbered: bool = False) -> None:
    registry.operator(name, outputs=lambda inputs, _: inputs - 2, differentiable=False)(dense)
    registry.operator("Sparse" + name, outputs=lambda inputs, _: inputs - 3, differentiable=False, ragged=(1, 2))(
        sparse
    )
    if numbered:
        registry.NUMBERED.update([name, "Sparse" + name])


def _bodies(rule: Rule, name: str) -> tuple[Body, Body]:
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
        slots: Sequence[str] = (), unset: Sequence[str] = (), dedup: Dedup = "sum", **rest: Any,
    ) -> Any:  # fmt: skip
        return dense(param, touched_rows(param, indices, grad, dedup), lr, *state, slots=slots, unset=unset, **rest)

    _describe(dense, rule, settings, inspect.getdoc(rule) or "A user's update rule.")
    _describe(sparse, rule, settings, f"`{name}` for a gradient of the rows `indices`.")
    return dense, sparse


def _choosing_bodies(definitions: Definitions[list[OperatorSchema]]) -> tuple[Body, Body]:
    def dense(param: Tensor, grad: Tensor, lr: Tensor, *state: Tensor, rule: str = "", **rest: Any) -> Any:
        """A user's update rule. The argument `rule` says which of its definitions."""
        schema = definitions.find(rule)[0]
        return schema.body(param, grad, lr, *state, **schema.bind(rest))

    def sparse(
        param: Tensor, indices: Tensor, grad: Tensor, lr: Tensor, *state: Tensor,
        rule: str = "", **rest: Any,
    ) -> Any:  # fmt: skip
        """A user's update rule, for a gradient of the rows `indices`."""
        schema = definitions.find(rule)[1]
        return schema.body(param, indices, grad, lr, *state, **schema.bind(rest))

    return dense, sparse


def _describe(body: Body, rule: Rule, settings: list[inspect.Parameter], doc: str) -> None:
    """A body's signature is its schema: put the rule's settings in the place of `**rest`."""
    own = list(inspect.signature(body).parameters.values())[:-1]
    body.__signature__ = inspect.Signature([*own, *settings])  # type: ignore[attr-defined]
    body.__doc__, body.__module__ = doc, rule.__module__

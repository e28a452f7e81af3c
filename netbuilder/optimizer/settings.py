"""Checks on an optimizer's settings, made where the user writes them."""

from __future__ import annotations

import functools
import inspect
import math
import sys
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from types import FrameType
from typing import Any, ParamSpec, TypeVar

import numpy as np

from netbuilder import graph as g
from netbuilder.errors import ArgumentError, ModelError, NetBuilderWarning, did_you_mean, real_number
from netbuilder.ops.registry import ENGINE_HINTS
from netbuilder.ops.updates.policies import POLICIES, policy_arguments, rate_factor
from netbuilder.optimizer.schedule import Policy, require_schedule

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_RATE_OPTIONS = ("iter_val", "learning_rate_blob")
_SYNONYMS = (
    ("lr", "base_learning_rate", "alpha", "learning_rate", "base_lr", "rate"),
    ("epsilon", "eps"),
    ("beta1", "beta_1"),
    ("beta2", "beta_2"),
    ("decay", "rho"),
)
# No program for Caffe2 passes these: whoever does means what PyTorch or Keras does with them.
_FOREIGN = frozenset(
    "amsgrad beta_1 beta_2 betas centered clipnorm clipvalue dampening eps global_clipnorm "  # noqa: SIM905
    "initial_accumulator_value lr_decay maximize rho".split()
)


def warn(message: str) -> None:
    """Warn at the user's line, however deep in this package the caller is."""
    level = 2
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__", "").startswith("netbuilder."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, NetBuilderWarning, stacklevel=level)


def require_range(owner: str, name: str, value: Any, below: float = math.inf, *, closed: bool = False) -> None:
    """A setting is a number from 0. Caffe2 asserts that, and its scripts may write False for 0."""
    number = int(value) if isinstance(value, bool) else value
    real_number(f"The {name} of {owner}", number, zero=True, below=below, closed=closed, error=ModelError)


def takes_synonyms(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Let a constructor or a builder take its settings under the names of PyTorch and Keras too."""
    names = list(inspect.signature(function).parameters)
    owner = function.__qualname__.removesuffix(".__init__")

    @functools.wraps(function)
    def translated(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return function(*args, **by_own_names(owner, kwargs, names, taken=names[: len(args)]))

    return translated


def by_own_names(owner: str, given: Mapping[str, Any], own: Collection[str], taken: Iterable[str] = ()) -> dict:
    """`given`, with each synonym under the name that `own` has for it. Those in `taken` have their values already."""
    renamed, written = {}, {name: name for name in taken}
    for name, value in given.items():
        targets = own_names(name, own) or (name,)
        if len(targets) > 1 and np.shape(value) != (len(targets),):
            raise ModelError(f"The {name} of {owner} must be a pair, such as (0.9, 0.999), not {value!r}.")
        for target, part in zip(targets, value if len(targets) > 1 else [value], strict=True):
            if target in written:
                hint = " The smoothing constant is 'decay'." if target == "alpha" and "decay" in own else ""
                raise ModelError(f"{owner} got both {written[target]!r} and {name!r}, which are one setting.{hint}")
            renamed[target], written[target] = part, name
    return renamed


def own_names(name: str, own: Collection[str]) -> tuple[str, ...]:
    """The settings among `own` that a keyword stands for: one, two for `betas`, or none."""
    if name in own:
        return (name,)
    if name == "betas":
        pair = own_names("beta1", own) + own_names("beta2", own)
        return pair if len(pair) == 2 else ()
    return tuple(each for group in _SYNONYMS if name in group for each in group if each in own)[:1]


def schedule_arguments(
    owner: str, rate: float, policy: Policy, given: Mapping[str, Any], own: Iterable[str], *, lenient: bool
) -> dict:
    """Those of `given` that the rate's policy reads. Any other is an error.

    With `lenient` it is a warning, because Caffe2 ignores such arguments and its programs pass them.
    """
    if callable(policy):
        require_schedule(owner, policy)
        policy = "fixed"
    try:
        known = [*policy_arguments(policy, given), *_RATE_OPTIONS]
        rate_factor(policy, g.placeholder("t", (), np.float64), {**given, "base_lr": rate or 1})
    except ArgumentError as error:
        raise ArgumentError(f"{owner}: {error}") from None
    for name in given:
        if name not in known and name not in ENGINE_HINTS:
            message, hint = f"{owner} with the policy {policy!r} has no argument {name!r}", _hint(name, [*own, *known])
            if not lenient or name in _FOREIGN:
                raise ModelError(f"{message}.{hint or ' Leave it out.'}")
            warn(f"{message}, so it changes nothing, as in Caffe2.{hint}")
    return {name: value for name, value in given.items() if name in known and name != "base_lr"}


def _hint(name: str, known: list[str]) -> str:
    if name == "weight_decay":
        return " Use optimizer.add_weight_decay, a regularizer, or AdamWOptimizer."
    if policies := [policy for policy in POLICIES if name in policy_arguments(policy, {})]:
        return f" It belongs to a schedule, such as policy={policies[0]!r}."
    return did_you_mean(name, known)


def require_engine_name(owner: str, engine: Any) -> None:
    """Where Caffe2 has `engine` in the place of the rate, a number there would be lost."""
    if not isinstance(engine, str | None):
        raise ModelError(f"The engine of {owner} is a name, not {engine!r}. Pass a rate as lr={engine!r}.")

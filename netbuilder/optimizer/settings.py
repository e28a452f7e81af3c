"""Checks on an optimizer's settings, made where the user writes them."""

from __future__ import annotations

import math
import numbers
import sys
import warnings
from collections.abc import Iterable, Mapping
from types import FrameType
from typing import Any

import numpy as np

from netbuilder import graph as g
from netbuilder.errors import ArgumentError, ModelError, NetBuilderWarning, did_you_mean
from netbuilder.ops.registry import ENGINE_HINTS
from netbuilder.ops.updates.policies import policy_arguments, rate_factor

_RATE_OPTIONS = ("iter_val", "learning_rate_blob")


def warn(message: str) -> None:
    """Warn at the user's line, however deep in this package the caller is."""
    level = 2
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__", "").startswith("netbuilder."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, NetBuilderWarning, stacklevel=level)


def require_range(owner: str, name: str, value: Any, high: float = math.inf, *, closed: bool = False) -> None:
    """Raise unless `value` is a number from 0 up to `high`, which itself is allowed only if `closed`."""
    number = float(value) if isinstance(value, numbers.Real) else math.nan
    if not (0 <= number < high or (closed and number == high)):
        bound = "finite" if high == math.inf else f"at most {high:g}" if closed else f"below {high:g}"
        raise ModelError(f"The {name} of {owner} must be a number that is at least 0 and {bound}, not {value!r}.")


def schedule_arguments(owner: str, rate: float, policy: str, given: Mapping[str, Any], own: Iterable[str]) -> dict:
    """Those of `given` that the rate's policy reads. The others, which Caffe2 ignores in silence, get a warning."""
    try:
        known = [*policy_arguments(policy, given), *_RATE_OPTIONS]
        rate_factor(policy, g.placeholder("t", (), np.float64), {**given, "base_lr": rate or 1})
    except ArgumentError as error:
        raise ArgumentError(f"{owner}: {error}") from None
    for name in given:
        if name not in known and name not in ENGINE_HINTS:
            hint = did_you_mean(name, [*own, *known])
            if name == "weight_decay":
                hint = " Use optimizer.add_weight_decay, a regularizer, or AdamWOptimizer."
            elif name in ("lr", "learning_rate", "rate"):
                hint = " Pass the rate as the first argument."
            warn(f"{owner} with the policy {policy!r} has no argument {name!r}, so it changes nothing.{hint}")
    return {name: value for name, value in given.items() if name in known and name != "base_lr"}

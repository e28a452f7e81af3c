"""A schedule of one's own: a function of the step, whose arithmetic is recorded beside the updates."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np

from netbuilder import core, scope
from netbuilder.errors import ModelError, NetBuilderError

Policy = str | Callable[[Any], Any]
"""The name of a built-in schedule, or a function from the step, which starts at 1, to the factor on the rate."""


def record_factor(schedule: Callable[[Any], Any], iteration: core.BlobReference) -> core.BlobReference:
    """What `schedule` gives at this iteration, as a float32 scalar."""
    step = iteration.astype(np.float64).reshape(())
    factor = schedule(step)
    if not isinstance(factor, core.BlobReference | Real):
        raise ModelError(f"it must return one number, but gave {factor!r:.60}")
    return (factor if isinstance(factor, core.BlobReference) else step * 0 + factor).astype(np.float32).reshape(())


def require_schedule(owner: str, schedule: Callable[[Any], Any]) -> None:
    """Raise at the optimizer's own line if the function cannot be recorded."""
    try:
        with scope.EmptyNameScope():
            record_factor(schedule, core.Net("schedule").Input("step", "step", shape=["1"], dtype="int64"))
    except (NetBuilderError, TypeError) as error:
        raise ModelError(
            f"The schedule of {owner} cannot be compiled: {str(error).rstrip('.')}. It gets the step as a blob, so "
            "write it with arithmetic and the graph's functions, such as graph.minimum, graph.where and graph.cos."
        ) from error

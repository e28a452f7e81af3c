"""Stops a run at the first step that is not finite, with the parameters from before it, and says what went wrong.

A guarded step checks its new parameters before it stores any, which keeps the update out of the backward pass. A
compiled epoch checks only the loss, and keeps a `Rollback` from which guarded steps can find the bad one again.
"""

from __future__ import annotations

import functools
import itertools
from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

from netbuilder import execution as ex
from netbuilder import graph as g
from netbuilder.errors import DivergenceError
from netbuilder.execution.instructions import visible
from netbuilder.graph.autodiff import Identity
from netbuilder.graph.indexing import Gather
from netbuilder.graph.views import Reshape
from netbuilder.training.state import SEED, STEPS, is_finite
from netbuilder.training.step.gradients import GradientHook

_LARGEST_SPARSE_STEP = 1e18
"""Its square, which adaptive optimizers keep, still fits in float32."""


def greatest_magnitude(x: g.Tensor) -> g.Tensor:
    """Finite if all of `x` is, at the price of one pass that stores nothing."""
    return abs(x).max()


def require_finite(token: g.Tensor, *values: g.Tensor) -> g.Tensor:
    """`token`, provided that all `values` are finite. They do not pass through, so that they stay free to fuse."""
    greatest: dict[np.dtype, g.Tensor] = {}
    floats = (x for x in values if x.dtype.kind == "f" and x.size)
    for (_, _, dtype), updated_together in itertools.groupby(floats, lambda x: (id(x.origin), x.shape, x.dtype)):
        size = functools.reduce(g.maximum, map(abs, updated_together)).max()
        greatest[dtype] = g.maximum(greatest[dtype], size) if dtype in greatest else size
    for size in greatest.values():
        token = g.check(token, g.isfinite(size), "not finite")
    return token


def require_bounded(token: g.Tensor, rate: g.Tensor, values: g.Tensor) -> g.Tensor:
    """`token`, provided that a sparse update is far from overflow. A table has no copy to go back to."""
    while isinstance(values.primitive, Gather | Identity | Reshape):  # Checks a bag's gradient once, not for each id.
        values = values.inputs[0]
    if not values.size:
        return token
    return g.check(token, abs(values).sum() * rate.astype(values.dtype) < _LARGEST_SPARSE_STEP, "not finite")


def is_guard(instruction: object) -> bool:
    return isinstance(instruction, ex.Instruction) and instruction.schema.body in (require_finite, require_bounded)


def diagnose(instructions: Sequence[ex.Instruction], store: ex.Store) -> DivergenceError:
    """The error for a step that a guard stopped. The step is taken again in NumPy, one operator at a time."""
    number = int(store[STEPS]) + 1
    culprit, blob, value = _first_fault(instructions, store)
    if culprit is None:
        cause = "its loss or its update is too large to be finite"
    else:
        what = "NaN" if np.isnan(value).any() else "infinity"
        operator = "A gradient callback" if isinstance(culprit.schema.body, GradientHook) else culprit
        cause = f"{operator} was the first operator to give {what}, in {visible(blob)!r}"
    error = DivergenceError(
        f"Training diverged at step {number}: {cause}. The trainer keeps the last finite parameters, those from "
        "before this step. Lower the learning rate, scale the data, or set max_gradient_norm."
    )
    vars(error).update(step=number, operator=None if culprit is None else culprit.type)
    return error


def _first_fault(instructions: Sequence[ex.Instruction], store: ex.Store) -> tuple[ex.Instruction | None, str, Any]:
    """Follows the value that a guard refuses back to its source. An infinite mask that does no harm is passed over."""
    values: MutableMapping[str, Any] = ChainMap({}, store)
    sources: dict[str, tuple[ex.Instruction, str, np.ndarray]] = {}
    for instruction in instructions:
        bad = sorted(
            (name for name in instruction.inputs if name in sources), key=lambda name: not np.isnan(values[name]).any()
        )
        source = sources[bad[0]] if bad else None
        if is_guard(instruction):
            if source is not None:
                return source
            values[instruction.outputs[0]] = values[instruction.inputs[0]]
        elif instruction.outputs and all(name in values for name in instruction.inputs):
            for name, value in _evaluated(instruction, values).items():
                values[name] = value
                if isinstance(value, np.ndarray) and not is_finite(value):
                    sources[name] = source or (instruction, name, value)
                else:
                    sources.pop(name, None)
    return None, "", None


def _evaluated(instruction: ex.Instruction, values: Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(hook := instruction.schema.body, GradientHook):
        return dict(zip(instruction.outputs, hook.last_results, strict=True))
    try:
        return ex.evaluate(instruction, values, True, int(values[SEED]), int(values[STEPS]))
    except g.CheckError:
        return {}

"""What happens between the backward pass and the update: accumulation, callbacks, the global norm and clipping."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from netbuilder import execution as ex
from netbuilder import graph as g
from netbuilder.execution.instructions import total_of
from netbuilder.training.gradients import Gradients
from netbuilder.training.state import PENDING_GRADIENT, PENDING_INDICES, PENDING_STEPS, PENDING_WEIGHT, hidden
from netbuilder.training.step.definition import GradientBlobs

Trained = Mapping[str, GradientBlobs]

NEW_ROWS = hidden("new rows", "gradient") + "/"
"""Starts the names of one batch's sparse gradients, which wait for Python to append them to the pending ones."""


def times(x: g.Tensor, factor: g.Tensor) -> g.Tensor:
    return x * factor.astype(x.dtype)


def flat_rows(values: g.Tensor, indices: g.Tensor, factor: g.Tensor) -> tuple[g.Tensor, g.Tensor]:
    """A sparse gradient times `factor`, with one axis of ids, so that others can be appended to it."""
    rows = times(values, factor).reshape(indices.size, *values.shape[indices.ndim :])
    return rows, indices.reshape(indices.size).astype(np.int64)


def accumulating(trained: Trained, weight: str, first: bool) -> list[ex.Instruction]:
    """Add this batch's gradients, times its `weight`, to the pending ones. The first batch overwrites them."""

    def add(value: g.Tensor, share: g.Tensor, *pending: g.Tensor) -> g.Tensor:
        return sum(pending, times(value, share))

    def count(share: g.Tensor, *pending: g.Tensor) -> tuple[g.Tensor, g.Tensor]:
        return (share, g.constant(1, np.int64)) if first else (pending[0] + share, pending[1] + 1)

    counters = [PENDING_WEIGHT, PENDING_STEPS]
    instructions = [ex.inline(count, [weight, *([] if first else counters)], counters)]
    for name, (values, indices) in trained.items():
        pending = PENDING_GRADIENT + name
        if indices is None:
            instructions.append(ex.inline(add, [values, weight, *([] if first else [pending])], [pending]))
        else:
            outputs = [NEW_ROWS + pending, NEW_ROWS + PENDING_INDICES + name]
            instructions.append(ex.inline(flat_rows, [values, indices, weight], outputs))
    return instructions


def from_pending(trained: Trained) -> list[ex.Instruction]:
    """Put the weighted mean of the pending gradients where the backward pass would have put one batch's."""

    def mean(total: g.Tensor, weight: g.Tensor) -> g.Tensor:
        return times(total, g.where(abs(weight) > 0, 1 / weight, 0))

    def none_pending() -> g.Tensor:
        return g.constant(0, np.int64)

    instructions = [ex.inline(none_pending, [], [PENDING_STEPS])]
    for name, (values, indices) in trained.items():
        instructions.append(ex.inline(mean, [PENDING_GRADIENT + name, PENDING_WEIGHT], [values]))
        instructions += [] if indices is None else [ex.inline(g.identity, [PENDING_INDICES + name], [indices])]
    return instructions


def _square_sum(values: g.Tensor, indices: g.Tensor | None = None) -> g.Tensor:
    if indices is not None:
        merged = g.merge_rows(g.Rows(indices, values))
        is_real = (merged.indices >= 0).reshape(-1, *(1 for _ in merged.values.shape[1:]))
        values = g.where(is_real, merged.values, 0)
    # Clipping is for gradients that explode, and their squares overflow float32 long before they do.
    wide = values.astype(np.float64)
    return (wide * wide).sum()


def _norm(*squares: g.Tensor) -> g.Tensor:
    return g.sqrt(total_of(*squares)) if squares else g.constant(0, np.float64)


def norms(trained: Trained, groups: Mapping[str, Sequence[str]]) -> list[ex.Instruction]:
    """Write to each key of `groups` the norm of its parameters' gradients, as if all were dense."""
    instructions = [
        ex.inline(_square_sum, filter(None, blobs), [hidden("square", name)]) for name, blobs in trained.items()
    ]
    return instructions + [
        ex.inline(_norm, [hidden("square", name) for name in names], [out]) for out, names in groups.items()
    ]


def clipping(trained: Trained, norm: str, most: float) -> list[ex.Instruction]:
    def clip(values: g.Tensor, total: g.Tensor) -> g.Tensor:
        return times(values, most / g.maximum(total, most))

    return [ex.inline(clip, [blobs.values, norm], [blobs.values]) for blobs in trained.values()]


class GradientHook:
    """The body of the host instruction that shows the gradients to `listeners`. Those change without a new plan."""

    __name__ = "on_gradients"

    def __init__(self, trained: Trained, listeners: list[Callable[[Gradients], object]]) -> None:
        self.trained, self.listeners = trained, listeners
        self.sparse = {name: blobs.indices for name, blobs in trained.items() if blobs.indices is not None}
        self.last_results: list[np.ndarray] = []
        """Explaining a divergence must not call the user's code a second time."""

    def instruction(self) -> ex.Instruction:
        values = [blobs.values for blobs in self.trained.values()]
        return ex.inline(self, [*values, *self.sparse.values()], values, host=True)

    def __call__(self, *arrays: np.ndarray) -> list[np.ndarray]:
        values = {name: np.array(array, order="C") for name, array in zip(self.trained, arrays, strict=False)}
        gradients = Gradients(values, dict(zip(self.sparse, arrays[len(values) :], strict=True)))
        for listener in self.listeners:
            if isinstance(replacements := listener(gradients), Mapping):
                gradients.update(replacements)
        self.last_results = list(gradients.values())
        return self.last_results

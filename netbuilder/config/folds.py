"""An ensemble over folds, trained as one net.

Each member is a copy of the layers that leaves one fold of the rows out. All members read every batch, and an input
weighs each one's loss on each row. With the weights reversed, the same rows score only the member that never saw them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

WEIGHTS = "fold_weights"
"""The input of shape (rows, members). Each row adds up to 1. Predictions do not need it."""

BLEND = "blend"
"""The members' outputs, mixed by those weights: what a split is scored by."""

Step = tuple[str, list[str], list[str], dict[str, Any]]
"""An operator's type, inputs, outputs and arguments."""


def held_out(folds: np.ndarray, members: int) -> np.ndarray:
    """The weights by which only the member that left out a row's fold counts."""
    return np.eye(members, dtype=np.float32)[folds]


def trained_on(folds: np.ndarray, members: int) -> np.ndarray:
    return ((1 - np.eye(members, dtype=np.float32)) / (members - 1))[folds]


def alike(rows: int, members: int) -> np.ndarray:
    """The weights for rows that no member has seen."""
    return np.full((rows, members), 1 / members, np.float32)


def head(outputs: Sequence[str], target: str, has_classes: bool) -> list[Step]:
    """The members' losses, added up as `loss`; their mean prediction, as `softmax` or `prediction`; and the blend."""

    def each(name: str) -> list[str]:
        return [f"fold{member + 1}_{name}" for member in range(len(outputs))]

    weights, losses, parts = each("weight"), each("loss"), each("part")
    predictions = each("softmax") if has_classes else list(outputs)
    steps: list[Step] = [("Split", [WEIGHTS], weights, {"axis": 1})]
    for output, prediction, weight, loss, part in zip(outputs, predictions, weights, losses, parts, strict=True):
        if has_classes:
            steps += [
                ("SoftmaxWithLoss", [output, target, weight], [prediction, loss], {"average_by_batch_size": True})
            ]
        else:
            steps += [
                ("SquaredL2Distance", [output, target], [f"{loss}_of_rows"], {}),
                ("RowMul", [f"{loss}_of_rows", weight], [f"{loss}_weighted"], {}),
                ("AveragedLoss", [f"{loss}_weighted"], [loss], {}),
            ]
        steps += [("Mul", [prediction, weight], [part], {})]
    steps += [("Sum", losses, ["loss"], {}), ("Sum", parts, [BLEND], {})]
    steps += [("Mean", predictions, ["softmax" if has_classes else "prediction"], {})]
    return [*steps, ("accuracy", [BLEND, target], ["accuracy"], {})] if has_classes else steps

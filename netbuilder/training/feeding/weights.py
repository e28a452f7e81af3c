"""The weights of rows and of classes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from netbuilder.errors import ArgumentError, DataError
from netbuilder.training.feeding.tables import as_array
from netbuilder.training.state import hidden

ROW_WEIGHTS = hidden("row weights")
"""The input that holds a weight for each row."""
CLASS_WEIGHTS = hidden("class weights")
"""The blob that holds a weight for each class, up to the last that was given one."""

_MOST_CLASSES = 1 << 26


class WeightedClasses(NamedTuple):
    """All that a step must know of `CLASS_WEIGHTS`, whose values may change without a new plan."""

    number: int
    are_all: bool
    """They came as a list, so a label beyond them is a slip. Otherwise it weighs 1."""


class RowWeights:
    """`fit`'s `class_weights` and `sample_weights`, checked."""

    def __init__(self, class_weights: Any, sample_weights: Any) -> None:
        self.key = sample_weights if isinstance(sample_weights, str) else None
        self.samples = None if self.key else sample_weights
        """Read anew with the data, since a callback may change them too."""
        if hasattr(class_weights, "to_dict"):  # A pandas series, which `value_counts` sorts by count and not by class.
            class_weights = class_weights.to_dict()
        self.by_class = np.ones(0) if class_weights is None else _by_class(class_weights)
        are_all = not isinstance(class_weights, Mapping)
        self.classes = None if class_weights is None else WeightedClasses(len(self.by_class), are_all)

    def of(self, data: Any, rows: int) -> np.ndarray:
        """The `ROW_WEIGHTS` of a table."""
        weights = np.ones(rows) if self.samples is None else _valid("sample_weights", self.samples)
        if self.key is not None:
            if self.key not in data:
                raise DataError(f"sample_weights names the key {self.key!r}, which the data does not have.")
            weights = _valid(self.key, data[self.key])
        if len(weights) != rows:
            raise DataError(f"There are {len(weights)} sample weights for {rows} rows.")
        return weights

    def require_some(self, rows: np.ndarray, labels: Any) -> None:
        """Given the `ROW_WEIGHTS`, and the labels if they are an input."""
        if not self.by_class.all() and isinstance(labels, np.ndarray) and labels.shape[:1] == rows.shape:
            rows = rows * ~np.isin(labels, np.flatnonzero(self.by_class == 0)).reshape(len(rows), -1).all(1)
        if not rows.any():
            raise DataError("Every row has the weight 0, so there is nothing to train on.")


def _by_class(given: Any) -> np.ndarray:
    if not isinstance(given, Mapping):
        return _valid("class_weights", given).astype(np.float64)
    values, classes = _valid("class_weights", list(given.values())), np.array(list(given))
    if classes.dtype.kind not in "iub" or not 0 <= classes.min() <= classes.max() < _MOST_CLASSES:
        raise ArgumentError(f"The keys of class_weights must be class numbers, not {list(given)}.")
    weights = np.ones(int(classes.max()) + 1)
    weights[classes.astype(np.int64)] = values
    return weights


def _valid(name: str, values: Any) -> np.ndarray:
    weights = as_array(name, values)
    if weights.ndim == 0 or weights.size != len(weights) or not weights.size:
        raise DataError(f"{name} must be a list of numbers, but has the shape {weights.shape}.")
    if (bad := np.flatnonzero(~((weights >= 0) & (weights < np.float64(1e30))))).size:
        raise DataError(f"{name} has {weights.flat[bad[0]]} in row {bad[0]}, but weights are finite and not negative.")
    return weights.reshape(-1)

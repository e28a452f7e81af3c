"""The weight of each row."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from netbuilder.errors import ArgumentError, DataError
from netbuilder.training.feeding.tables import Columns, as_array
from netbuilder.training.state import hidden

ROW_WEIGHTS = hidden("row weights")
"""The input that holds a weight for each row."""


class RowWeights:
    """Makes the weight of each row from `fit`'s `class_weights` and `sample_weights`."""

    def __init__(self, class_weights: Any, sample_weights: Any, labels: Sequence[str]) -> None:
        self.key = sample_weights if isinstance(sample_weights, str) else None
        self.samples = None if self.key or sample_weights is None else _valid("sample_weights", sample_weights)
        self.classes: tuple[np.ndarray, np.ndarray] | None = None
        if hasattr(class_weights, "to_dict"):  # A pandas series, which `value_counts` sorts by count and not by class.
            class_weights = class_weights.to_dict()
        self.lists_all_classes = not isinstance(class_weights, Mapping)
        if class_weights is not None:
            if len(labels) != 1:
                raise ArgumentError(
                    "class_weights needs one cross-entropy loss whose labels are an input of the net. "
                    "Give each row its weight through sample_weights instead."
                )
            self.label = labels[0]
            weights = _valid("class_weights", class_weights if self.lists_all_classes else list(class_weights.values()))
            classes = np.arange(len(weights)) if self.lists_all_classes else np.array(list(class_weights))
            if classes.dtype.kind not in "iub" or (classes < 0).any():
                raise ArgumentError(f"The keys of class_weights must be class numbers, not {list(class_weights)}.")
            self.classes = np.sort(classes), weights[np.argsort(classes)]

    def of(self, data: Any, columns: Columns, rows: int) -> np.ndarray:
        weights = np.ones(rows) if self.samples is None else self.samples
        if self.key is not None:
            if self.key not in data:
                raise DataError(f"sample_weights names the key {self.key!r}, which the data does not have.")
            weights = _valid(self.key, data[self.key])
        if len(weights) != rows:
            raise DataError(f"There are {len(weights)} sample weights for {rows} rows.")
        return weights if self.classes is None else weights * self._by_class(columns[self.label], *self.classes, rows)

    def _by_class(self, labels: np.ndarray, classes: np.ndarray, weights: np.ndarray, rows: int) -> np.ndarray:
        if (
            not isinstance(labels, np.ndarray)
            or labels.size != rows
            or (labels.dtype.kind == "f" and (labels % 1 > 0).any())
        ):
            raise DataError(f"class_weights needs one class number for each row in {self.label!r}.")
        places = np.minimum(np.searchsorted(classes, labels.reshape(-1)), len(classes) - 1)
        is_listed = classes[places] == labels.reshape(-1)
        if self.lists_all_classes and not is_listed.all():
            row = int(np.argmin(is_listed))
            raise DataError(f"{self.label!r} is {labels.flat[row]} in row {row}, but class_weights has {len(classes)}.")
        return np.where(is_listed, weights[places], 1.0)


def _valid(name: str, values: Any) -> np.ndarray:
    weights = as_array(name, values).astype(np.float64)
    if weights.ndim == 0 or weights.size != len(weights) or not weights.size:
        raise DataError(f"{name} must be a list of numbers, but has the shape {weights.shape}.")
    if (bad := np.flatnonzero(~((weights >= 0) & (weights < 1e30)))).size:
        raise DataError(f"{name} has {weights.flat[bad[0]]} in row {bad[0]}, but weights are finite and not negative.")
    return weights.reshape(-1)

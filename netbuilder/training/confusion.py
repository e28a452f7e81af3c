"""Which classes a classifier takes for which."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from netbuilder.errors import DataError
from netbuilder.limits import reserve
from netbuilder.training.history import literal, new_figure

_MOST_ANNOTATED_CLASSES = 20


@dataclass(frozen=True, eq=False)
class ConfusionMatrix:
    """`counts[i, j]` is the number of rows of class `i` that were predicted as class `j`."""

    counts: np.ndarray
    classes: tuple[str, ...]

    @property
    def accuracy(self) -> float:
        """The share of rows that were predicted right."""
        return float(np.trace(self.counts) / self.counts.sum())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.counts, dtype=dtype)

    def __str__(self) -> str:
        table = [["true \\ predicted", *self.classes]]
        table += [[name, *map(str, row)] for name, row in zip(self.classes, self.counts, strict=True)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        return "\n".join("  ".join(map(str.rjust, row, widths)) for row in table)

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Draw the counts and return the matplotlib figure; with `path`, save it. Needs the `plot` extra."""
        figure = new_figure((6.0, 5.0), shown=path is None)
        axes = figure.add_subplot(xlabel="predicted", ylabel="true")
        figure.colorbar(axes.imshow(self.counts, cmap="Blues"), label="rows")
        if len(self.classes) <= _MOST_ANNOTATED_CLASSES:
            names = [literal(name) for name in self.classes]
            axes.set_xticks(range(len(names)), names, rotation=45, ha="right")
            axes.set_yticks(range(len(names)), names)
            for (row, column), count in np.ndenumerate(self.counts):
                colour = "white" if count > self.counts.max() / 2 else "black"
                axes.text(column, row, str(count), ha="center", va="center", color=colour, fontsize="small")
        if path is not None:
            figure.savefig(path)
        return figure


def confusion_matrix(
    labels: ArrayLike, predictions: ArrayLike, classes: Sequence[object] | None = None
) -> ConfusionMatrix:
    """Count true classes against predicted ones.

    `labels` holds a class index for each row. `predictions` holds one too, or a score for each class, as
    `trainer.predict(data, "softmax")` gives. `classes` names the classes in the order of their indices.
    """
    predicted = np.asarray(predictions)
    count = None if classes is None else len(classes)
    if predicted.ndim == 2 and predicted.shape[1] > 1:
        if count not in (None, predicted.shape[1]):
            raise DataError(f"There are {count} class names, but the predictions score {predicted.shape[1]} classes.")
        for row in np.flatnonzero((predicted != predicted).any(axis=1))[:1]:
            raise DataError(f"The scores of row {row} are NaN, so they name no class.")
        count, predicted = predicted.shape[1], predicted.argmax(axis=1)
    true, predicted = _class_indices("labels", labels, count), _class_indices("predictions", predicted, count)
    if len(true) != len(predicted):
        raise DataError(f"There are {len(true)} labels but {len(predicted)} predictions.")
    count = count or int(max(true.max(), predicted.max())) + 1
    reserve(8 * count * count, f"a confusion matrix of {count:,} classes")
    counts = np.bincount(true * count + predicted, minlength=count * count).reshape(count, count)
    return ConfusionMatrix(counts, tuple(map(str, range(count) if classes is None else classes)))


def _class_indices(what: str, values: ArrayLike, count: int | None) -> np.ndarray:
    array = np.asarray(values)
    if array.size == 0 or array.dtype.kind not in "biuf" or array.shape[1:] not in ((), (1,)):
        raise DataError(f"The {what} must hold one class index for each row, but are {array.dtype} {array.shape}.")
    array = array.reshape(-1).astype(np.float64)
    limit = 2**31 if count is None else count
    bad = np.flatnonzero(~((array >= 0) & (array < limit) & (array == np.floor(array))))
    if bad.size:
        raise DataError(f"Row {bad[0]} of the {what} is {array[bad[0]]:g}, which is no class from 0 to {limit - 1}.")
    return array.astype(np.int64)

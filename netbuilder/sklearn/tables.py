"""Estimators that take a frame as it is, and train what `netbuilder train` trains on a table."""

from __future__ import annotations

import numbers
from collections.abc import Collection, Sequence
from typing import Any, TypeVar

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_array, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from netbuilder.config import Experiment
from netbuilder.config.merging import override
from netbuilder.config.sources import DATA
from netbuilder.config.tree import Mark, Node
from netbuilder.data import Table
from netbuilder.data.cells import NumberCells
from netbuilder.data.frames import as_table, is_frame, spell, table_of_series
from netbuilder.errors import DataError

Estimator = TypeVar("Estimator", bound="TableEstimator")


class TableEstimator(BaseEstimator):
    """What `TableClassifier` and `TableRegressor` share.

    Args:
        folds: Train an ensemble over so many folds, such as 5. It is more accurate, and takes a few times as long.
        categorical: Columns to treat as categories. `numeric`, `dates`, `text` and `ignore` overrule likewise.
        day_first: Whether 01/02/2024 is the first of February, where no date in its column shows.
        overrides: Changes to the default config, such as "train.epochs=20" or "model.layers.fc1.dim_out=64".
        random_state: Fixes the initial values, the shuffling and dropout.
        threads: The most threads to use.

    Attributes:
        encoding_: The `TableEncoding`. Its `describe()` says what each column became.
        trainer_: The `Trainer` underneath.
    """

    def __init__(
        self,
        *,
        folds: int | None = None,
        categorical: Collection[str] = (),
        numeric: Collection[str] = (),
        dates: Collection[str] = (),
        text: Collection[str] = (),
        ignore: Collection[str] = (),
        day_first: bool | None = None,
        overrides: Sequence[str] = (),
        random_state: Any = None,
        threads: int | None = None,
    ) -> None:
        self.folds = folds
        self.categorical = categorical
        self.numeric = numeric
        self.dates = dates
        self.text = text
        self.ignore = ignore
        self.day_first = day_first
        self.overrides = overrides
        self.random_state = random_state
        self.threads = threads

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.categorical = True
        return tags

    def _fit(self: Estimator, x: Any, targets: np.ndarray, task: str) -> Estimator:
        table = self._table(x, None)
        if len(targets) != len(table):
            raise DataError(f"X has {len(table)} rows, and y has {len(targets)}.")
        target = "y"
        while target in table:
            target += "'"
        experiment = Experiment(self._config(target, task), frame=table._with(target, NumberCells(targets)))
        trainer = experiment.new_trainer()
        experiment.fit(trainer, progress=False)
        assert experiment.data.encoding is not None
        self.trainer_, self.encoding_ = trainer, experiment.data.encoding
        self.n_features_in_, self._columns = len(table.columns), table.columns
        self.__dict__.pop("feature_names_in_", None)
        if is_frame(x):
            self.feature_names_in_ = np.array(table.columns, object)
        return self

    def _config(self, target: str, task: str) -> Node:
        lists = {key: getattr(self, key) for key in ("categorical", "numeric", "dates", "text", "ignore")}
        data = {key: [names] if isinstance(names, str) else list(map(str, names)) for key, names in lists.items()}
        seed = self.random_state
        if not isinstance(seed, numbers.Integral):
            seed = check_random_state(seed).randint(2**31)
        # A grid search hands over NumPy's integers.
        folds, threads = (x.item() if isinstance(x, np.generic) else x for x in (self.folds, self.threads))
        sections = {
            "data": {**data, "target": target, "task": task, "folds": folds},
            "train": {"seed": int(seed), "threads": threads},
        }
        tree = Node.of(sections, Mark(type(self).__name__))
        for setting in [self.overrides] if isinstance(self.overrides, str) else self.overrides:
            tree = override(tree, setting)
        return tree

    def _table(self, x: Any, names: Sequence[str] | None) -> Table:
        """A frame is matched by its columns' names, and an array by their order."""
        if is_frame(x) or isinstance(x, Table):
            return as_table(x, "X", day_first=self.day_first)
        array = check_array(x, dtype=None, ensure_all_finite=False)
        if names is not None and array.shape[1] != len(names):
            name = type(self).__name__
            raise DataError(f"X has {array.shape[1]} features, but {name} is expecting {len(names)} features as input.")
        names = names or [f"x{index}" for index in range(array.shape[1])]
        return table_of_series(list(zip(names, array.T, strict=True)), len(array), "X", day_first=self.day_first)

    def _outputs(self, x: Any) -> np.ndarray:
        check_is_fitted(self, "trainer_")
        return self.trainer_.predict({DATA: self.encoding_.features(self._table(x, self._columns))})


class TableClassifier(ClassifierMixin, TableEstimator):
    """Classes from a pandas or Polars frame with numbers, categories, dates, text and gaps. See `TableEstimator`.

    `TableClassifier(folds=5).fit(frame.drop(columns="kind"), frame["kind"]).predict(new_frame)`
    """

    def fit(self, X: Any, y: Any) -> TableClassifier:
        """Train on labels of any type. Rows whose label is missing are skipped, with a warning."""
        labels = column_or_1d(np.asarray(y), warn=True)
        is_known = np.array([spell(label) != "" for label in labels], bool)
        known = np.array(labels[is_known].tolist()) if labels.dtype == object else labels[is_known]
        check_classification_targets(known)
        indices = np.full(len(labels), np.nan)
        classes, indices[is_known] = np.unique(known, return_inverse=True)
        self._fit(X, indices, "classification")
        self.classes_ = classes[[int(index) for index in self.encoding_.classes or ()]]
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each of `classes_`, for each row."""
        probabilities = self._outputs(X).astype(np.float64)
        return probabilities / probabilities.sum(axis=1, keepdims=True)

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest label of each row."""
        indices = self._outputs(X).argmax(axis=1)
        return self.classes_[indices]


class TableRegressor(RegressorMixin, TableEstimator):
    """A number from a pandas or Polars frame with numbers, categories, dates, text and gaps. See `TableEstimator`.

    `TableRegressor().fit(frame.drop(columns="price"), frame["price"]).predict(new_frame)`
    """

    def fit(self, X: Any, y: Any) -> TableRegressor:
        """Train on one number for each row. Rows where it is missing are skipped, with a warning."""
        return self._fit(X, column_or_1d(y, dtype=np.float64, warn=True), "regression")

    def predict(self, X: Any) -> np.ndarray:
        """The value of each row, in the unit of `y`."""
        outputs = self._outputs(X)
        return self.encoding_.decode(outputs)

"""The classifier and the regressor: their targets, losses and predictions."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from scipy.special import expit, log_expit, log_softmax, softmax
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import column_or_1d, compute_class_weight
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets, is_multilabel, unique_labels

from netbuilder import ModelHelper
from netbuilder.errors import ArgumentError, DataError
from netbuilder.sklearn.fitting import (
    TARGET,
    TOTAL_WEIGHT,
    WEIGHT,
    NetEstimator,
    Samples,
    checked_weights,
    learns_by_steps,
)


def _weighted_mean(losses: Any, name: str) -> Any:
    return losses.Mul(WEIGHT, "weighted_losses").SumElements([], "total_loss").Div(TOTAL_WEIGHT, name)


class NetClassifier(ClassifierMixin, NetEstimator):
    """`MLPClassifier`, on netbuilder's kernels. `NetSettings` describes the arguments that scikit-learn lacks.

    Args:
        class_weight: "balanced", or a dict from labels to weights.
    """

    def __init__(
        self,
        hidden_layer_sizes: int | Iterable[int] = (100,),
        activation: str = "relu",
        *,
        solver: str = "adam",
        alpha: float = 1e-4,
        batch_size: int | str = "auto",
        learning_rate: str = "constant",
        learning_rate_init: float = 1e-3,
        power_t: float = 0.5,
        max_iter: int = 200,
        shuffle: bool = True,
        random_state: Any = None,
        tol: float = 1e-4,
        verbose: bool = False,
        warm_start: bool = False,
        momentum: float = 0.9,
        nesterovs_momentum: bool = True,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        n_iter_no_change: float = 10,
        max_fun: int = 15000,
        dropout: float = 0.0,
        optimizers: Any = None,
        build: Callable[..., Any] | None = None,
        threads: int | None = None,
        class_weight: Any = None,
    ) -> None:
        # scikit-learn finds an estimator's arguments in its signature, so they are all spelled out again.
        self.__dict__.update({name: value for name, value in locals().items() if name != "self"})

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> NetClassifier:
        """Train on labels of any type, or on a matrix of zeros and ones for several labels at once."""
        return self._fit(X, y, sample_weight, None, partial=False)

    @available_if(learns_by_steps)
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None, classes: Any = None) -> NetClassifier:
        """Train for one more epoch. The first call needs all the `classes`."""
        if classes is None and not self.__sklearn_is_fitted__():
            raise ArgumentError("classes must be passed on the first call to partial_fit.")
        if self.class_weight == "balanced":
            raise ArgumentError("class_weight 'balanced' needs all the data. Give partial_fit a dict of weights.")
        return self._fit(X, y, sample_weight, classes, partial=True)

    def _fit(self, x: Any, y: Any, sample_weight: Any, classes: Any, partial: bool) -> NetClassifier:
        is_fresh = self._starts_afresh(partial)
        x, y = self._checked(x, y, reset=is_fresh)
        y = y if is_multilabel(y) else column_or_1d(y, warn=True)
        check_classification_targets(y)
        weights = checked_weights(sample_weight, len(x))
        if is_fresh:
            self.classes_: np.ndarray = unique_labels(y if classes is None else classes)
            self._is_multilabel, self._label_type = y.ndim == 2, y.dtype
        elif classes is not None and not np.array_equal(unique_labels(classes), self.classes_):
            raise DataError(f"classes is {list(classes)}, but the net was made for {self.classes_.tolist()}.")
        if self._is_multilabel != (y.ndim == 2) or not np.isin(unique_labels(y), self.classes_).all():
            raise DataError(f"y has labels that are not among the net's classes, {self.classes_.tolist()}.")
        if self.class_weight is not None:
            weights = weights * self._class_weights(y, weights)
        targets = y.astype(np.float32) if self._is_multilabel else np.searchsorted(self.classes_, y).astype(np.int32)
        self._train(Samples(x, targets, weights), y.shape[1] if self._is_multilabel else len(self.classes_), partial)
        return self

    def _class_weights(self, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        if self._is_multilabel:
            raise ArgumentError("class_weight needs one label for each sample. Use sample_weight instead.")
        places = np.searchsorted(self.classes_, y)
        if self.class_weight != "balanced":
            return compute_class_weight(self.class_weight, classes=self.classes_, y=y)[places]
        totals = np.bincount(places, weights)
        return totals.sum() / np.count_nonzero(totals) / np.where(totals > 0, totals, 1)[places]

    def _record_losses(self, model: ModelHelper, output: Any) -> tuple[Any, Any]:
        if self._is_multilabel:
            mean = model.net.SigmoidCrossEntropyWithLogits([output, TARGET], "mean_over_labels")
            loss = _weighted_mean(mean.Scale([], "row_losses", scale=float(len(self.classes_))), "cross_entropy")
        else:
            _, loss = model.net.SoftmaxWithLoss([output, TARGET, WEIGHT], ["probabilities", "cross_entropy"])
        return loss, loss

    def _decide(self, logits: np.ndarray) -> np.ndarray:
        return (logits > 0).astype(self._label_type) if self._is_multilabel else logits.argmax(axis=1)

    def _score(self, outputs: np.ndarray, held_out: Samples) -> float:
        return accuracy_score(held_out.targets, self._decide(outputs), sample_weight=held_out.weights)

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest label of each sample."""
        logits = self._outputs(X)
        return self._decide(logits) if self._is_multilabel else self.classes_[self._decide(logits)]

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each of `classes_`, for each sample."""
        logits = self._outputs(X)
        return expit(logits) if self._is_multilabel else softmax(logits, axis=1)

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The logarithm of `predict_proba`, which stays finite."""
        logits = self._outputs(X)
        return log_expit(logits) if self._is_multilabel else log_softmax(logits, axis=1)


class NetRegressor(RegressorMixin, NetEstimator):
    """`MLPRegressor` with the squared error, on netbuilder's kernels. `NetSettings` describes the other arguments."""

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> NetRegressor:
        """Train on one target for each sample, or on a row of them."""
        return self._fit(X, y, sample_weight, partial=False)

    @available_if(learns_by_steps)
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> NetRegressor:
        """Train for one more epoch."""
        return self._fit(X, y, sample_weight, partial=True)

    def _fit(self, x: Any, y: Any, sample_weight: Any, partial: bool) -> NetRegressor:
        x, y = self._checked(x, y, reset=self._starts_afresh(partial), y_numeric=True)
        targets = y.astype(np.float32).reshape(len(y), -1)
        self._target_shape = y.shape[1:]
        self._train(Samples(x, targets, checked_weights(sample_weight, len(x))), targets.shape[1], partial)
        return self

    def _record_losses(self, model: ModelHelper, output: Any) -> tuple[Any, Any]:
        """scikit-learn trains on the sum over the targets, and reports their mean."""
        loss = _weighted_mean(model.net.SquaredL2Distance([output, TARGET], "row_losses"), "squared_error")
        return loss, loss.Scale([], "mean_squared_error", scale=1 / math.prod(self._target_shape))

    def _score(self, outputs: np.ndarray, held_out: Samples) -> float:
        return r2_score(held_out.targets, outputs, sample_weight=held_out.weights)

    def predict(self, X: Any) -> np.ndarray:
        """The targets of each sample, in the shape that `y` had."""
        return self._outputs(X).reshape(-1, *self._target_shape)

"""Fitting with scikit-learn's rules for when to stop and when to lower the rate."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.base import is_classifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import train_test_split
from sklearn.utils import check_array, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from netbuilder import ModelHelper, Trainer
from netbuilder.errors import ArgumentError, DataError
from netbuilder.limits import reserve
from netbuilder.regularizer import L2Norm
from netbuilder.sklearn.settings import DATA, NetSettings
from netbuilder.training import OnEpoch

TARGET = "target"
_REPORTED = "reported_loss"
_AUTOMATIC_BATCH = 200
_LEAST_ADAPTIVE_RATE = 1e-6


class Samples(NamedTuple):
    x: np.ndarray
    targets: np.ndarray
    weights: np.ndarray

    def take(self, rows: np.ndarray) -> Samples:
        return Samples(*(column[rows] for column in self))

    def merged(self) -> Samples:
        """Each distinct row once, in sorted order, with the sum of its weights."""
        whole = np.column_stack([self.x, self.targets])
        _, first, which = np.unique(whole, axis=0, return_index=True, return_inverse=True)
        return Samples(self.x[first], self.targets[first], np.bincount(which.ravel(), self.weights))


def dense(x: Any) -> np.ndarray:
    if not sparse.issparse(x):
        return x
    reserve(math.prod(x.shape) * x.dtype.itemsize, f"The dense form of a sparse matrix of {x.shape}")
    return x.toarray()


def checked_weights(sample_weight: Any, rows: int) -> np.ndarray:
    if sample_weight is None or np.isscalar(sample_weight):
        sample_weight = np.full(rows, 1 if sample_weight is None else sample_weight)
    weights = check_array(sample_weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    if weights.shape != (rows,):
        raise DataError(f"sample_weight has the shape {weights.shape}, but there are {rows} samples.")
    if (weights < 0).any():
        raise DataError(f"sample_weight is negative in row {np.argmax(weights < 0)}.")
    return weights


class NetEstimator(NetSettings):
    """What the classifier and the regressor share. After a fit, `trainer_` is the `Trainer` underneath."""

    _waited: int  # Epochs without improvement.

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "trainer_")

    @property
    def coefs_(self) -> list[np.ndarray]:
        """The weights of each layer, as (inputs, outputs)."""
        return [array.T for array in self.trainer_.get_params("WEIGHT").values()]

    @property
    def intercepts_(self) -> list[np.ndarray]:
        """The biases of each layer."""
        return list(self.trainer_.get_params("BIAS").values())

    def _record_losses(self, model: ModelHelper, output: Any) -> tuple[Any, Any]:
        """The loss to train on and the one to report, both without the penalty."""
        raise NotImplementedError

    def _score(self, outputs: np.ndarray, held_out: Samples) -> float:
        raise NotImplementedError

    def _starts_afresh(self, partial: bool) -> bool:
        """Check the settings, and drop the old net unless it is to be trained further."""
        self._check_settings()
        if partial and self.early_stopping:
            raise ArgumentError("partial_fit cannot stop early. Set early_stopping=False.")
        if not (partial or self.warm_start):
            self.__dict__.pop("trainer_", None)
        return not self.__sklearn_is_fitted__()

    def _checked(self, x: Any, y: Any, reset: bool, **checks: Any) -> tuple[np.ndarray, np.ndarray]:
        x, y = validate_data(
            self, x, y, reset=reset, accept_sparse="csr", dtype=np.float32, multi_output=True, **checks
        )
        return dense(x), dense(y)

    def _outputs(self, x: Any) -> np.ndarray:
        check_is_fitted(self)
        x = dense(validate_data(self, x, reset=False, accept_sparse="csr", dtype=np.float32))
        return self.trainer_.predict({DATA: x}).astype(np.float64).reshape(len(x), -1)

    def _train(self, samples: Samples, n_outputs: int, partial: bool) -> None:
        if not samples.weights.any():
            raise DataError("Every sample weight is zero, so there is nothing to fit.")
        samples = samples if samples.weights.all() else samples.take(samples.weights > 0)
        random = check_random_state(self.random_state)
        samples, held_out = self._split(samples, random) if self.early_stopping else (samples, None)
        batch_size = min(len(samples.x), _AUTOMATIC_BATCH if self.batch_size == "auto" else int(self.batch_size))
        if batch_size == len(samples.x) and not self.dropout and self.build is None:
            # A full batch is a weighted set: in this form, neither the order nor a repeat for a weight changes a bit.
            samples = samples.merged()
            batch_size = len(samples.x)
        if not self.__sklearn_is_fitted__():
            self._start(n_outputs, samples.weights.sum() * batch_size / len(samples.x), random)
        elif n_outputs != self.n_outputs_:
            raise DataError(f"y has {n_outputs} outputs, but the net that is trained further has {self.n_outputs_}.")

        epochs, done = 1 if partial else self.max_iter, self.n_iter_
        self._waited = self._waited if partial else 0
        self.trainer_.fit(
            {DATA: samples.x, TARGET: samples.targets},
            batch_size=batch_size,
            epochs=epochs,
            shuffle=bool(self.shuffle),
            sample_weights=None if np.ptp(samples.weights) == 0 else samples.weights,
            metrics=[_REPORTED],
            callbacks=[OnEpoch(self._after_epoch(len(samples.x), held_out))],
            progress=bool(self.verbose),
        )
        if (best := self.__dict__.pop("_best_params", None)) is not None:
            self.trainer_.set_params(best)
        if not partial and self.n_iter_ - done == epochs and self._waited <= self.n_iter_no_change:
            message = f"Training had not converged after max_iter={self.max_iter} epochs."
            warnings.warn(message, ConvergenceWarning, stacklevel=4)

    def _split(self, samples: Samples, random: np.random.RandomState) -> tuple[Samples, Samples]:
        classes = samples.targets if is_classifier(self) and samples.targets.ndim == 1 else None
        rows = np.arange(len(samples.x))
        parts = train_test_split(rows, test_size=self.validation_fraction, random_state=random, stratify=classes)
        return samples.take(parts[0]), samples.take(parts[1])

    def _start(self, n_outputs: int, batch_weight: float, random: np.random.RandomState) -> None:
        model, output = self._record(self.n_features_in_, n_outputs)
        losses = [[loss] for loss in self._record_losses(model, output)]
        for weight in model.weights if self.alpha else ():
            penalty = L2Norm(self.alpha / 2 / batch_weight)(model.net, model.param_init_net, weight, by="on_loss")
            scalar = model.net.Squeeze(penalty, f"{weight}_penalty", dims=[0])
            losses = [[*parts, scalar] for parts in losses]
        loss, _ = (model.net.Sum(parts, name) for parts, name in zip(losses, ("loss", _REPORTED), strict=True))
        seed = int(random.randint(2**31))
        self.trainer_ = Trainer(model, loss, optimizer=self._solver(), seed=seed, threads=self.threads)
        self.trainer_.outputs = str(output)
        self.n_outputs_, self.n_iter_, self.t_, self._waited = n_outputs, 0, 0, 0
        self.loss_curve_: list[float] = []
        self.validation_scores_: list[float] = []
        self.best_loss_, self.best_validation_score_ = math.inf, -math.inf

    def _after_epoch(self, rows: int, held_out: Samples | None) -> Callable[[Trainer, Any], None]:
        def after_epoch(trainer: Trainer, logs: Any) -> None:
            self.n_iter_, self.t_, self.loss_ = self.n_iter_ + 1, self.t_ + rows, logs[_REPORTED]
            self.loss_curve_.append(self.loss_)
            gain, self.best_loss_ = self.best_loss_ - self.loss_, min(self.best_loss_, self.loss_)
            if held_out is not None:
                outputs = trainer.predict({DATA: held_out.x}).reshape(len(held_out.x), -1)
                self.validation_scores_.append(self._score(outputs, held_out))
                gain = self.validation_scores_[-1] - self.best_validation_score_
                if gain > 0:
                    self.best_validation_score_, self._best_params = self.validation_scores_[-1], trainer.get_params()
            self._waited = 0 if gain >= self.tol else self._waited + 1
            self._steer(trainer)

        return after_epoch

    def _steer(self, trainer: Trainer) -> None:
        if self.learning_rate == "invscaling":
            trainer.rate_scale = (self.t_ + 1) ** -self.power_t
        if self._waited > self.n_iter_no_change:
            if self.learning_rate == "adaptive" and trainer.rate_scale * self.learning_rate_init > _LEAST_ADAPTIVE_RATE:
                trainer.rate_scale, self._waited = trainer.rate_scale / 5, 0
            else:
                trainer.stop()

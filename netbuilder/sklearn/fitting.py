"""Fitting with scikit-learn's rules for when to stop and when to lower the rate."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import train_test_split
from sklearn.utils import check_array, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from netbuilder import ModelHelper, Trainer
from netbuilder.errors import ArgumentError, DataError
from netbuilder.limits import reserve
from netbuilder.sklearn.lbfgs import minimize
from netbuilder.sklearn.settings import DATA, NetSettings
from netbuilder.training import OnEpoch

TARGET, WEIGHT, TOTAL_WEIGHT = "target", "sample_weight", "total_weight"
_REPORTED = "reported_loss"
_AUTOMATIC_BATCH = 200
_LEAST_ADAPTIVE_RATE = 1e-6


class Samples(NamedTuple):
    x: np.ndarray
    targets: np.ndarray
    weights: np.ndarray

    def take(self, rows: np.ndarray) -> Samples:
        return Samples(*(column[rows] for column in self))

    def batch(self) -> dict[str, np.ndarray]:
        return {DATA: self.x, TARGET: self.targets, WEIGHT: self.weights.astype(np.float32)}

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


def learns_by_steps(estimator: NetSettings) -> bool:
    return estimator.solver != "lbfgs"


class NetEstimator(NetSettings):
    """What the classifier and the regressor share. After a fit, `trainer_` is the `Trainer` underneath."""

    _waited: int  # Epochs without improvement.
    _made_from: list[Any]  # The `_net_settings` of `trainer_`.
    _reads_weights = False  # The net of an older pickle has no input for the samples' weights.

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.__sklearn_is_fitted__() and not self._reads_weights:
            self._made_from = self._net_settings()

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
        stops_early = self.early_stopping and learns_by_steps(self)
        samples, held_out = self._split(samples, random) if stops_early else (samples, None)
        if not self.__sklearn_is_fitted__():
            self._start(n_outputs, random)
        elif n_outputs != self.n_outputs_:
            raise DataError(f"y has {n_outputs} outputs, but the net that is trained further has {self.n_outputs_}.")
        elif not (partial and all(map(np.array_equal, self._made_from, self._net_settings()))):
            self._renew_trainer(random, self.trainer_.get_params())

        if learns_by_steps(self):
            has_converged = self._descend(samples, held_out, 1 if partial else int(self.max_iter)) or partial
        else:
            limits = {"maxiter": int(self.max_iter), "maxfun": int(self.max_fun), "gtol": float(self.tol)}
            self.loss_, self.n_iter_, has_converged = minimize(self.trainer_, samples.merged().batch(), limits)
        if not has_converged:
            message = f"Training had not converged after {self.n_iter_} iterations, with max_iter={self.max_iter}."
            warnings.warn(message, ConvergenceWarning, stacklevel=4)

    def _descend(self, samples: Samples, held_out: Samples | None, epochs: int) -> bool:
        """Train by steps, and say whether the stopping rule ended it."""
        rows = len(samples.x)
        batch_size = min(rows, _AUTOMATIC_BATCH if self.batch_size == "auto" else int(self.batch_size))
        if batch_size == rows and not self.dropout and self.build is None:
            # A full batch is a weighted set: in this form, neither the order nor a repeat for a weight changes a bit.
            samples = samples.merged()
            batch_size = len(samples.x)
        self.n_iter_ = 0
        if held_out is not None:
            self._best_params = self.trainer_.get_params()
        self.trainer_.fit(
            samples.batch(),
            batch_size=batch_size,
            epochs=epochs,
            shuffle=bool(self.shuffle),
            sample_weights=None if self._reads_weights else WEIGHT,
            metrics=[_REPORTED],
            callbacks=[OnEpoch(self._after_epoch(rows, held_out))],
            progress=bool(self.verbose),
        )
        if (best := self.__dict__.pop("_best_params", None)) is not None:
            self.trainer_.set_params(best)
        return self._waited > self.n_iter_no_change

    def _split(self, samples: Samples, random: np.random.RandomState) -> tuple[Samples, Samples]:
        """As in scikit-learn, only two classes are stratified: of many, one may be too rare for that."""
        is_binary = samples.targets.ndim == 1 and len(getattr(self, "classes_", ())) == 2
        rows, classes = np.arange(len(samples.x)), samples.targets if is_binary else None
        parts = train_test_split(rows, test_size=self.validation_fraction, random_state=random, stratify=classes)
        if len(parts[1]) < 2:
            raise DataError("The validation set is too small for early_stopping. Raise validation_fraction.")
        return samples.take(parts[0]), samples.take(parts[1])

    def _start(self, n_outputs: int, random: np.random.RandomState) -> None:
        self.n_outputs_, self.n_iter_, self.t_, self._waited = n_outputs, 0, 0, 0
        self.loss_curve_: list[float] = []
        self.validation_scores_: list[float] = []
        self.best_loss_, self.best_validation_score_ = math.inf, -math.inf
        self._renew_trainer(random, {})

    def _renew_trainer(self, random: np.random.RandomState, params: dict[str, np.ndarray]) -> None:
        """A trainer of the present settings, with a new optimizer, that starts from `params`."""
        model, output = self._record(self.n_features_in_, self.n_outputs_)
        if model.GetComputedParams() and not learns_by_steps(self):
            raise ArgumentError("solver 'lbfgs' takes no steps that could update running statistics. Use 'adam'.")
        total = model.net.SumElements(WEIGHT, TOTAL_WEIGHT)
        losses = [[loss] for loss in self._record_losses(model, output)]
        if self.alpha and model.weights:
            squares = model.net.Sum([model.net.SumSqrElements(x, f"{x}_squares") for x in model.weights], "squares")
            penalty = squares.Scale([], "batch_penalty", scale=float(self.alpha) / 2).Div(total, "penalty")
            losses = [[*parts, penalty] for parts in losses]
        loss, _ = (model.net.Sum(parts, name) for parts, name in zip(losses, ("loss", _REPORTED), strict=True))
        trainer = Trainer(model, loss, optimizer=self._solver(), seed=int(random.randint(2**31)), threads=self.threads)
        trainer.outputs = str(output)
        trainer.set_params(params)
        self.trainer_, self._made_from, self._reads_weights = trainer, self._net_settings(), True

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
        schedule = self.learning_rate if self.solver == "sgd" else "constant"
        if schedule == "invscaling":
            trainer.rate_scale = (self.t_ + 1) ** -float(self.power_t)
        if self._waited > self.n_iter_no_change:
            if schedule == "adaptive" and trainer.rate_scale * self.learning_rate_init > _LEAST_ADAPTIVE_RATE:
                trainer.rate_scale, self._waited = trainer.rate_scale / 5, 0
            else:
                trainer.stop()

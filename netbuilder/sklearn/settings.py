"""The estimators' arguments: what they mean, which values they take, and the net that they describe."""

from __future__ import annotations

import contextlib
import copy
import math
import warnings
from collections.abc import Callable, Iterable
from numbers import Integral, Real
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator

from netbuilder import ModelHelper, UseOptimizer, brew
from netbuilder.errors import ArgumentError, NetBuilderWarning
from netbuilder.ops.updates.modern import folded_adam
from netbuilder.optimizer import Optimizer, SgdOptimizer, update_rule

DATA = "data"
_ACTIVATIONS = {"relu": "Relu", "tanh": "Tanh", "logistic": "Sigmoid", "identity": None}
_CHOICES = {
    "activation": tuple(_ACTIVATIONS),
    "solver": ("adam", "sgd", "lbfgs"),
    "learning_rate": ("constant", "invscaling", "adaptive"),
}
_ANY_SIZE, _SHARE, _COUNT = (Real, 0, math.inf), (Real, 0, 1), (Integral, 1, math.inf)
_RANGES: dict[str, tuple[type, float, float]] = {
    **dict.fromkeys(("alpha", "learning_rate_init", "power_t", "tol", "epsilon"), _ANY_SIZE),
    **dict.fromkeys(("validation_fraction", "beta_1", "beta_2", "dropout"), _SHARE),
    **dict.fromkeys(("max_iter", "max_fun"), _COUNT),
    "momentum": (Real, 0, math.nextafter(1, 2)),
}
_OF_THE_NET = (
    *("hidden_layer_sizes", "activation", "dropout", "build", "alpha", "threads", "optimizers", "solver"),
    *("learning_rate_init", "momentum", "nesterovs_momentum", "beta_1", "beta_2", "epsilon"),
)
_FoldedAdam = update_rule(folded_adam)


class NetSettings(BaseEstimator):
    """The arguments that `NetClassifier` and `NetRegressor` share. Up to `max_fun`, they are scikit-learn's.

    Args:
        dropout: The share of each hidden layer's units that training drops.
        optimizers: What `UseOptimizer` takes, such as `{"WEIGHT": MuonOptimizer()}`. `solver` trains the rest.
        build: `build(model, data, n_features, n_outputs)` records any net with `brew`, and returns its output blob.
        threads: The most threads to use; by default, all the cores that this process may use.
    """

    max_fun = 15000  # Older pickles lack it.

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
    ) -> None:
        self.hidden_layer_sizes = hidden_layer_sizes
        self.activation = activation
        self.solver = solver
        self.alpha = alpha
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.learning_rate_init = learning_rate_init
        self.power_t = power_t
        self.max_iter = max_iter
        self.shuffle = shuffle
        self.random_state = random_state
        self.tol = tol
        self.verbose = verbose
        self.warm_start = warm_start
        self.momentum = momentum
        self.nesterovs_momentum = nesterovs_momentum
        self.early_stopping = early_stopping
        self.validation_fraction = validation_fraction
        self.beta_1 = beta_1
        self.beta_2 = beta_2
        self.epsilon = epsilon
        self.n_iter_no_change = n_iter_no_change
        self.max_fun = max_fun
        self.dropout = dropout
        self.optimizers = optimizers
        self.build = build
        self.threads = threads

    def _check_settings(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise ArgumentError(f"{name} is {getattr(self, name)!r}, but must be one of {', '.join(choices)}.")
        numbers = [(name, getattr(self, name), limits) for name, limits in _RANGES.items()]
        numbers += [("hidden_layer_sizes", size, _COUNT) for size in self._hidden_sizes()]
        numbers += [("batch_size", self.batch_size, _COUNT)] * bool(self.batch_size != "auto")
        numbers += [("n_iter_no_change", self.n_iter_no_change, _COUNT)] * bool(self.n_iter_no_change != math.inf)
        for name, value, (kind, low, high) in numbers:
            if not (isinstance(value, kind) and low <= value < high):  # type: ignore[operator]
                what = "a whole number" if kind is Integral else "a number"
                raise ArgumentError(f"{name} is {value!r}, but must be {what} in [{low}, {high:g}).")
        if self.build is not None and not callable(self.build):
            raise ArgumentError("build must be a function of (model, data, n_features, n_outputs).")
        if self.solver == "lbfgs" and (self.dropout or self.optimizers is not None):
            raise ArgumentError("solver 'lbfgs' goes with neither dropout nor optimizers. Use 'adam'.")
        self._warn_of_idle_settings()

    def _warn_of_idle_settings(self) -> None:
        idle = {
            "solver is not 'sgd'": ["momentum", "nesterovs_momentum", "learning_rate"] * (self.solver != "sgd"),
            "solver is not 'adam'": ["beta_1", "beta_2", "epsilon"] * (self.solver != "adam"),
            "solver is not 'lbfgs'": ["max_fun"] * (self.solver != "lbfgs"),
            "solver is 'lbfgs'": ["batch_size", "learning_rate_init", "shuffle", "early_stopping", "n_iter_no_change"]
            * (self.solver == "lbfgs"),
            "learning_rate is not 'invscaling'": ["power_t"] * (self.learning_rate != "invscaling"),
            "early_stopping is off": ["validation_fraction"] * (not self.early_stopping),
            "build makes the net": ["hidden_layer_sizes", "activation", "dropout"] * (self.build is not None),
        }
        defaults = NetSettings()
        for reason, names in idle.items():
            for name in names:
                if not np.array_equal(getattr(self, name), getattr(defaults, name)):
                    warnings.warn(f"{name} changes nothing, since {reason}.", NetBuilderWarning, stacklevel=5)

    def _hidden_sizes(self) -> list[int]:
        sizes = self.hidden_layer_sizes
        return list(sizes) if isinstance(sizes, Iterable) else [sizes]

    def _net_settings(self) -> list[Any]:
        """The settings that a trainer holds, so that a change of one needs a new trainer."""
        return [getattr(self, name) for name in _OF_THE_NET]

    def _solver(self) -> Optimizer:
        rate = float(self.learning_rate_init)
        if self.solver == "adam":
            return _FoldedAdam(rate, beta1=float(self.beta_1), beta2=float(self.beta_2), epsilon=float(self.epsilon))
        return SgdOptimizer(rate, momentum=float(self.momentum), nesterov=bool(self.nesterovs_momentum))

    def _record(self, n_features: int, n_outputs: int) -> tuple[ModelHelper, Any]:
        """The net and its output."""
        model = ModelHelper("estimator")
        with contextlib.nullcontext() if self.optimizers is None else UseOptimizer(copy.deepcopy(self.optimizers)):
            output = (self.build or self._perceptron)(model, DATA, n_features, n_outputs)
        if output is None:
            raise ArgumentError("build returned nothing. Return the blob that holds the net's output.")
        return model, output

    def _perceptron(self, model: ModelHelper, x: Any, n_features: int, n_outputs: int) -> Any:
        sizes = [n_features, *self._hidden_sizes(), n_outputs]
        for layer in range(1, len(sizes)):
            bound = math.sqrt((2 if self.activation == "logistic" else 6) / (sizes[layer - 1] + sizes[layer]))
            glorot = ("UniformFill", {"min": -bound, "max": bound})
            x = brew.fc(model, x, f"fc{layer}", sizes[layer - 1], sizes[layer], glorot, glorot)
            if layer < len(sizes) - 1:
                if operator := _ACTIVATIONS[self.activation]:
                    x = getattr(model.net, operator)(x, f"hidden{layer}")
                if self.dropout:
                    x = brew.dropout(model, x, f"dropout{layer}", ratio=float(self.dropout), is_test=False)
        return x

"""Measures that are no mean over rows, and so need all rows at once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

from netbuilder.errors import ArgumentError


class Metric:
    """A function of whole blobs, for `metrics=` in `fit` and `evaluate`.

    Args:
        name: Its name in the logs and the history. For the validation data it is "val_" + name.
        function: Gets one array for each of `blobs`, with all rows in test mode, and returns a number. Under `pad=`,
            the rows of a blob that has a time axis are joined without their padding.
        blobs: Inputs of the net, or blobs of its forward pass.
        mode: Whether a higher value is better ("max") or a lower one ("min"). Monitors follow it.

        trainer.fit(data, batch_size=64, epochs=9, metrics=[Metric("auc", roc_auc_score, "label", "score")])
    """

    def __init__(
        self, name: str, function: Callable[..., Any], *blobs: Any, mode: Literal["min", "max"] = "max"
    ) -> None:
        if not isinstance(name, str) or not callable(function) or not blobs:
            raise ArgumentError(
                'A Metric needs a name, a function and blobs, as in Metric("auc", f, "label", "score").'
            )
        if mode not in ("min", "max"):
            raise ArgumentError(f"mode must be 'min' or 'max', not {mode!r}.")
        self.name, self.function, self.blobs, self.mode = name, function, tuple(map(str, blobs)), mode

    def __repr__(self) -> str:
        return f"Metric({self.name!r})"

    def __call__(self, *arrays: Any) -> float:
        value = self.function(*arrays)
        try:
            return float(value)
        except (TypeError, ValueError):
            raise ArgumentError(f"The function of {self} must return one number, not {value!r:.60}.") from None

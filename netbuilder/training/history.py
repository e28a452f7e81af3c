"""Per-epoch values of a run, and a plot of them."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from typing import Any

from netbuilder.errors import ArgumentError, did_you_mean, require


class History(dict[str, list[float]]):
    """A dict from a name, such as "loss" or "val_loss", to its value in each epoch.

    All lists are equally long: an epoch in which a value was not measured holds NaN.
    """

    def __init__(self, values: Mapping[str, list[float]] | None = None, first_epoch: int = 1) -> None:
        super().__init__({name: list(column) for name, column in (values or {}).items()})
        self.first_epoch = first_epoch

    def __missing__(self, name: str) -> list[float]:
        raise KeyError(f"{name!r} is not in the history, which has {list(self)}.{did_you_mean(str(name), self)}")

    @property
    def epochs(self) -> range:
        """The number of each epoch, counted from 1 over the trainer's whole life."""
        return range(self.first_epoch, self.first_epoch + max(map(len, self.values()), default=0))

    def append(self, logs: Mapping[str, float]) -> None:
        """Add one epoch."""
        count = len(self.epochs)
        for name in logs:
            if name not in self:
                self[name] = [math.nan] * count
        for name, column in self.items():
            column.append(logs.get(name, math.nan))

    def _amend(self, logs: Mapping[str, float]) -> None:
        """Add values to the last epoch."""
        count = len(self.epochs)
        for name, value in logs.items():
            self.setdefault(name, [math.nan] * count)[-1] = value

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Draw one panel for each value, training beside validation, and return the matplotlib figure.

        With `path`, the figure is saved there and no window is opened. Needs the `plot` extra.
        """
        if not self.epochs:
            raise ArgumentError("The history is empty: train at least one epoch before plotting it.")
        panels = list(dict.fromkeys(name.removeprefix("val_").split("gradient_norm/")[0] or _NORM for name in self))
        columns = min(len(panels), 3)
        rows = math.ceil(len(panels) / columns)
        figure = new_figure((4.5 * columns, 3.2 * rows), shown=path is None)
        for position, panel in enumerate(panels, 1):
            axes = figure.add_subplot(rows, columns, position)
            for name, values in self.items():
                if name.removeprefix("val_") == panel or (panel == _NORM and name.startswith(_NORM + "/")):
                    axes.plot(self.epochs, values, marker="." if len(values) < 50 else None, label=literal(name))
            axes.set(xlabel="epoch", title=literal(panel))
            axes.xaxis.get_major_locator().set_params(integer=True)
            axes.grid(alpha=0.3)
            axes.legend(handles=list(axes.lines))
        if path is not None:
            figure.savefig(path)
        return figure


_NORM = "gradient_norm"


def new_figure(size: tuple[float, float], shown: bool) -> Any:
    """A figure. pyplot keeps its figures until they are closed, so it makes only those that may be shown."""
    if shown:
        return require("matplotlib.pyplot", "plot").figure(figsize=size, layout="constrained")
    return require("matplotlib.figure", "plot").Figure(figsize=size, layout="constrained")


def literal(text: str) -> str:
    """Keep matplotlib from reading the user's text as a formula."""
    return text.replace("$", r"\$")

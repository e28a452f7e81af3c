"""Opens trained nets, feeds them from files, and scores them."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from netbuilder import interop
from netbuilder.cli.runs import Run
from netbuilder.config import folds, transfer
from netbuilder.config.sources import Split, rows_in
from netbuilder.errors import ArgumentError, NetBuilderWarning
from netbuilder.training import TrainedNet, Trainer

ONNX = ".onnx"


def open_net(path: Path, threads: int | None) -> TrainedNet:
    """The net of a run's folder, a checkpoint, an exported file or an ONNX file."""
    if path.suffix.lower() == ONNX:
        return interop.load_onnx(path, threads=threads)
    if path.is_dir() and not Run.open(path).record["finished"]:
        warnings.warn(
            f"The run {path} has not finished. Its latest checkpoint is used.", NetBuilderWarning, stacklevel=2
        )
    return transfer.load_net(path, threads)


def output_of(net: TrainedNet, chosen: str | None) -> str:
    """The blob to predict: the user's choice, or else the net's own."""
    names = [chosen] if chosen else net.outputs if isinstance(net.outputs, list) else [net.outputs]
    if len(names) != 1 or not names[0]:
        raise ArgumentError("The net does not say which one blob is its prediction. Name it with --output BLOB.")
    return names[0]


def is_array_file(path: Path) -> bool:
    name = path.name.lower().removesuffix(".gz")
    return name.endswith((".npy", ".npz", ".idx", "ubyte"))


def refuse_csv_options(options: Mapping[str, Any]) -> None:
    for name in (name for name, value in options.items() if value is not None):
        raise ArgumentError(f"--{name.replace('_', '-')} is for a table's file, and none is named.")


def fed(net: TrainedNet, split: Split) -> Split:
    return {name: array for name, array in split.items() if name in net.inputs}


def scores(net: TrainedNet, split: Split) -> dict[str, float]:
    """The net's own loss and metrics, where it has them, and how near its predictions are to the target."""
    measured: dict[str, float] = {"rows": rows_in(split)}
    is_ensemble = isinstance(net, Trainer) and folds.WEIGHTS in net.inputs
    if is_ensemble and folds.WEIGHTS not in split:
        split = {**split, folds.WEIGHTS: folds.alike(rows_in(split), net.metadata[transfer.MEMBERS])}
    if isinstance(net, Trainer):
        measured |= net.evaluate(fed(net, split))
    target = split.get(net.metadata.get(transfer.TARGET) or "label")
    if target is None or not isinstance(net.outputs, str) or "accuracy" in measured:
        return measured
    predicted = net.predict(fed(net, split), folds.BLEND if is_ensemble else None)
    if target.dtype.kind != "f" and target.ndim == 1 and predicted.ndim == 2 and predicted.shape[1] > 1:
        return measured | {"accuracy": float(np.mean(predicted.argmax(1) == target))}
    if predicted.shape != target.shape:
        return measured
    if encoding := transfer.encoding_of(net):
        predicted, target = encoding.decode(predicted), encoding.decode(target)
    errors = predicted.astype(np.float64) - target
    squared, variance = float(np.mean(errors**2)), float(np.var(target.astype(np.float64), axis=0).mean())
    explained = 1 - squared / variance if variance else math.nan
    return measured | {"rmse": math.sqrt(squared), "mae": float(np.abs(errors).mean()), "r2": explained}

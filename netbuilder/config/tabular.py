"""The net and the training that a config without layers gets. A run stores them in its own config."""

from __future__ import annotations

import math
from typing import Any

from netbuilder.config.sources import Data, rows_in
from netbuilder.data.embedding import learns_vectors

_SMALL, _LARGE = 500, 5000
_BATCH_SIZES = ((200_000, 512), (20_000, 256), (1500, 128), (_SMALL, 64), (0, 32))
_FEWEST_STEPS, _MOST_ROWS_SEEN = 1000, 3_000_000
_ADAMW = {"type": "AdamWOptimizer", "weight_decay": 0.05}
_STEPS, _PATIENCE_STEPS, _MOST_STEPS = 8000, 1500, 500_000


def default_config(data: Data, has_optimizer: bool) -> dict[str, Any]:
    """The sections `model` and `train`. A config that `has_optimizer` of its own gets none by tag."""
    if not data.embeds:
        return _perceptron(data)
    return {"model": {"layers": _embedding_layers(data, has_optimizer)}, "train": _embedding_training(data)}


def _embedding_layers(data: Data, has_optimizer: bool) -> dict[str, Any]:
    def prior(kind: str, strength: float, fewest_rows: int) -> dict[str, Any]:
        """It fades as the rows grow. Each member of an ensemble has only its share of the loss."""
        return {"type": kind, "reg_lambda": float(f"{strength / max(data.rows, fewest_rows) / data.members:.2g}")}

    # The prior holds a rare category at the average, and a number's curve straight, until the data says otherwise.
    embed: dict[str, Any] = {"type": "embed_columns"}
    if data.encoding and learns_vectors(data.encoding):
        embed["regularizer"] = {"EMBEDDING": prior("L2Norm", 8, 2000)}
        if not has_optimizer:
            embed["optimizer"] = {"EMBEDDING": {**_ADAMW, "lr": 0.01}}
    width = 256 if data.rows >= _SMALL else 128
    if data.members > 1:  # the ensemble makes up for narrower members
        width = 192 if data.rows >= 3 * _SMALL else 128
    layers = {"embed": embed}
    for number in (1, 2):
        layers[f"fc{number}"] = {"type": "fc", "dim_out": width}
        layers[f"relu{number}"] = {"type": "relu"}
        if data.classes:
            layers[f"dropout{number}"] = {"type": "dropout", "ratio": 0.15}
    # Many columns of a table say nothing. This prior lets the net drop them.
    layers["fc1"]["regularizer"] = {"WEIGHT": prior("L1Norm", 0.5, 200)}
    return layers | {"output": {"type": "fc", "dim_out": data.outputs}}


def _embedding_training(data: Data) -> dict[str, Any]:
    batch_size = next(size for rows, size in _BATCH_SIZES if data.rows >= rows)
    steps = math.ceil(data.rows / batch_size)
    longest = 100 if data.members > 1 else max(200, math.ceil(_FEWEST_STEPS / steps))
    epochs = max(8, min(longest, _MOST_ROWS_SEEN // data.rows))
    stopping: dict[str, Any] = {"type": "EarlyStopping", "patience": max(3, min(epochs // 4, 2000 // steps))}
    train: dict[str, Any] = {
        "epochs": epochs,
        "batch_size": batch_size,
        "optimizer": {**_ADAMW, "lr": 0.003},
        # Averaged weights do what a falling rate does, wherever training stops.
        "average": 0.998 if data.rows >= 4 * _LARGE else 0.99,
        "callbacks": {"early_stopping": stopping},
    }
    # Among many classes, the accuracy goes on rising long after the loss has turned, and smoothing keeps the
    # probabilities sound until then. Two classes are often ranked or uneven, where the accuracy says little.
    if (data.classes or 0) > 2 and "validation" in data.splits and rows_in(data.splits["validation"]) >= _SMALL / 2:
        train["label_smoothing"] = 0.1
        stopping |= {"monitor": "val_accuracy", "patience": max(3, epochs // 3)}
    return train


def _perceptron(data: Data) -> dict[str, Any]:
    """For arrays, and tables without embeddings. Old runs resume from their first command only with these values."""
    is_large = data.rows >= _LARGE
    width, batch_size = (256, 128) if is_large else (128, 32)
    steps = math.ceil(data.rows / batch_size)
    epochs = max(math.ceil(_STEPS / max(steps, 8)), min(60, math.ceil(_MOST_STEPS / steps)))
    # Many columns of a table say nothing. This prior lets the net drop them, and fades as the rows grow.
    selection = {"WEIGHT": {"type": "L1Norm", "reg_lambda": float(f"{0.5 / max(data.rows, 200):.2g}")}}
    layers = {
        "fc1": {"type": "fc", "dim_out": width, "regularizer": selection},
        "relu1": {"type": "relu"},
        "fc2": {"type": "fc", "dim_out": width},
        "relu2": {"type": "relu"},
        "output": {"type": "fc", "dim_out": data.outputs},
    }
    patience = max(8, min(math.ceil(_PATIENCE_STEPS / steps), 200))
    train = {
        "epochs": epochs,
        "batch_size": batch_size,
        "optimizer": {"type": "AdamWOptimizer", "lr": 0.003 if is_large else 0.005, "weight_decay": 0.05},
        # Averaged weights do what a falling rate does, wherever training stops.
        "average": 0.998 if is_large else 0.99,
        "callbacks": {"early_stopping": {"type": "EarlyStopping", "patience": patience}},
    }
    return {"model": {"layers": layers}, "train": train}

"""The net and the training that a config without layers gets. A run stores them, so they are free to improve."""

from __future__ import annotations

import math
from typing import Any

from netbuilder.config.sources import Data

_LARGE = 5000
_STEPS, _PATIENCE_STEPS, _MOST_STEPS = 8000, 1500, 500_000


def default_config(data: Data) -> dict[str, Any]:
    """A perceptron with two hidden layers. Lengths are set in steps, since an epoch may be one step or thousands."""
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

"""The net and the training that a config without layers gets."""

from __future__ import annotations

import math
from typing import Any

from netbuilder.config.sources import Data


def default_config(data: Data, target_steps: int = 0) -> dict[str, Any]:
    """A perceptron with two hidden layers, sized by the data."""
    rows = data.rows
    width = 128 if rows < 5000 else 256
    batch_size = 32 if rows < 5000 else 128
    steps = math.ceil(rows / batch_size)
    layers: dict[str, Any] = {}
    for number in (1, 2):
        layers[f"fc{number}"] = {"type": "fc", "dim_out": width}
        layers[f"relu{number}"] = {"type": "relu"}
    layers["output"] = {"type": "fc", "dim_out": data.outputs}
    train = {
        "batch_size": batch_size,
        "epochs": max(30, math.ceil(3000 / steps)),
        "optimizer": {"type": "AdamWOptimizer", "lr": 0.002},
        "callbacks": {"early_stopping": {"type": "EarlyStopping", "patience": 20}},
    }
    return {"model": {"layers": layers}, "train": train}

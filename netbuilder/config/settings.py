"""The `train` and `search` sections."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from netbuilder.compression import Target, UpdateOverriders
from netbuilder.config.objects import Count, Share, Whole, construct, make_object, type_of
from netbuilder.config.sources import Data
from netbuilder.config.tree import Node
from netbuilder.errors import NetBuilderWarning
from netbuilder.training import Callback, EarlyStopping

DEFAULT_BATCH_SIZE, DEFAULT_EPOCHS = 64, 10


@dataclass(frozen=True, kw_only=True)
class TrainSettings:
    """The arguments of `Trainer` and of `fit`. `init` is a run or a checkpoint whose parameters to start from."""

    epochs: Whole = DEFAULT_EPOCHS
    batch_size: Count = DEFAULT_BATCH_SIZE
    shuffle: bool = True
    seed: Whole | None = None
    threads: Count | None = None
    init: Path | None = None
    optimizer: Node | None = None
    callbacks: Node | None = None
    max_gradient_norm: float | None = None
    accumulate: Count = 1
    label_smoothing: Share = 0.0
    average: Share | None = None
    class_weights: Sequence[float] | Mapping[str, float] | None = None
    gradient_norms: bool = False


@dataclass(frozen=True, kw_only=True)
class SearchSettings:
    """The arguments of `compression.search`."""

    targets: Node
    metric: str = "accuracy"
    tolerance: Share = 0.01
    epochs: Whole = 1
    cost_key: str = "stored_bits"
    mode: Literal["layer", "global"] = "layer"
    baseline: float | None = None
    max_steps: Whole | None = None
    callbacks: Node | None = None

    def make_targets(self) -> list[Target]:
        return [construct(Target, each, "A target") for each in items_of(self.targets)]


def items_of(node: Node | None) -> list[Node]:
    """The objects in a list, or in a mapping whose keys only serve to change or remove one later."""
    if node is None or node.value is None:
        return []
    if not isinstance(node.value, dict | list) or (node.is_mapping and {"type", "setting"} & set(node.value)):
        return [node]
    return [each for each in node.children if each.value is not None]


def updates_overriders(callback: Node) -> bool:
    return type_of(callback).value == UpdateOverriders.__name__


def make_callbacks(node: Node | None, data: Data) -> list[Callback]:
    def fixed(callback: Node) -> dict[str, Any]:
        return {"data": data.sample()} if updates_overriders(callback) else {}

    callbacks = {each: make_object(Callback, each, **fixed(each)) for each in items_of(node)}
    if any(isinstance(each, UpdateOverriders) and each.values for each in callbacks.values()):
        for entry, callback in callbacks.items():
            if isinstance(callback, EarlyStopping):
                message = f"{entry.mark}: EarlyStopping may end with an epoch before the overriders' last values."
                warnings.warn(f"{message} To avoid that, set it to null.", NetBuilderWarning, stacklevel=2)
    return list(callbacks.values())

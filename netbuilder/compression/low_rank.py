"""The overriders that replace a weight by the product of two thin factors, or add such a product to it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from netbuilder import graph as g
from netbuilder.compression.overrider import Overrider, fixed, setting
from netbuilder.compression.site import Kind, Site, Slot
from netbuilder.errors import ArgumentError, ModelError
from netbuilder.graph import Tensor

LORA = "LORA"


@dataclass(frozen=True)
class LowRank(Overrider):
    """The weight as `left @ right`, of the shapes (outputs, rank) and (rank, rest).

    The first update takes the factors from the weight's singular value decomposition; from then on they are trained
    in its place. `rank` can be lowered later, and the next update then factors their product.
    """

    rank: int = setting(low=1, high=2**24, whole=True)

    kinds = ("parameter",)

    def slots(self, shape: tuple[int, ...], site: Site[Any]) -> dict[str, Slot]:
        outputs, rest = _matrix_shape(self, shape, site)
        rank = min(self.rank, outputs, rest)
        return {"left": Slot((outputs, rank), trained=True), "right": Slot((rank, rest), trained=True), "used": Slot()}

    def waits(self, kind: Kind) -> bool:
        return True

    def check_change(self, changes: Mapping[str, Any]) -> None:
        super().check_change(changes)
        if changes.get("rank", 0) > self.rank:
            raise ArgumentError(f"The factors were made for rank {self.rank}, so it cannot rise to {changes['rank']}.")

    def apply(self, x: Tensor, site: Site[Tensor]) -> Tensor:
        left = g.where(g.arange(site["left"].shape[1], x.dtype) < site["used"], site["left"], 0)
        product = (left @ site["right"]).reshape(g.moveaxis(x, site.axis, 0).shape)
        return g.where(site.updated, g.moveaxis(product, 0, site.axis), x)

    def update(self, x: np.ndarray, site: Site[np.ndarray]) -> None:
        outputs, room = site["left"].shape
        rank = min(int(site["rank"]), room)
        if site.updated and rank == site["used"]:
            return  # Factoring again would only part the factors from their optimizer's state.
        matrix = np.moveaxis(site.evaluate(self.apply, x), site.axis, 0).reshape(outputs, -1)
        left, values, right = np.linalg.svd(matrix.astype(np.float64), full_matrices=False)
        roots = np.sqrt(values[:room]) * (np.arange(room) < rank)
        site["left"], site["right"], site["used"] = left[:, :room] * roots, roots[:, None] * right[:room], rank

    def factors(self, site: Site[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """The parts of `left` and `right` that are in use."""
        return site["left"][:, : int(site["used"])], site["right"][: int(site["used"])]


@dataclass(frozen=True)
class LoRA(Overrider):
    """A low-rank adapter (Hu et al., 2021): the weight plus `alpha / rank * up @ down`.

    `down` is (rank, inputs) and starts at random; `up` is (outputs, rank) and starts at zero, so at first nothing
    changes. Both are tagged LORA, and named `<weight>_lora_down` and `<weight>_lora_up`. Freeze the rest to train them
    alone. `export`, `export_onnx` and `to_torch` merge them into the weight.

    Args:
        alpha: By default the rank, which makes the factor 1.

        with UseOverrider({"WEIGHT": LoRA(8)}), UseOptimizer({"LORA": AdamOptimizer(1e-3), "DEFAULT": Frozen()}):
            hidden = brew.fc(model, "data", "hidden", 784, 256)
    """

    rank: int = fixed(low=1, high=2**24, whole=True)
    alpha: float | None = fixed(None, low=0)

    kinds = ("parameter",)
    stem = "lora"

    def slots(self, shape: tuple[int, ...], site: Site[Any]) -> dict[str, Slot]:
        outputs, inputs = _matrix_shape(self, shape, site)
        return {
            "down": Slot((self.rank, inputs), trained=True, spread=max(inputs, 1) ** -0.5, tag=LORA),
            "up": Slot((outputs, self.rank), trained=True, tag=LORA),
        }

    def apply(self, x: Tensor, site: Site[Tensor]) -> Tensor:
        factor = g.where(
            site.enabled, g.constant((self.rank if self.alpha is None else self.alpha) / self.rank, x.dtype), 0
        )
        change = ((site["up"] * factor) @ site["down"]).reshape(g.moveaxis(x, site.axis, 0).shape)
        return x + g.moveaxis(change, 0, site.axis)

    def transform(self, x: Tensor, site: Site[Tensor]) -> Tensor:
        """The switch is in the small factor, so that the compiler sees a plain sum, and never forms the product."""
        return self.apply(x, site)


def _matrix_shape(overrider: Overrider, shape: tuple[int, ...], site: Site[Any]) -> tuple[int, int]:
    """A weight's outputs, and the product of its other sizes."""
    if len(shape) < 2:
        name = type(overrider).__name__
        raise ModelError(f"{name} needs a matrix, but {site.name!r} has the shape {shape}. Use a key like WEIGHT.")
    return shape[site.axis], math.prod(shape) // max(shape[site.axis], 1)

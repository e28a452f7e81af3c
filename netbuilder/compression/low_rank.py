"""The overrider that replaces a weight by the product of two thin factors."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from netbuilder import graph as g
from netbuilder.compression.overrider import Overrider, setting
from netbuilder.compression.site import Kind, Site, Slot
from netbuilder.errors import ArgumentError, ModelError
from netbuilder.graph import Tensor


@dataclass(frozen=True)
class LowRank(Overrider):
    """The weight as `left @ right`, of the shapes (outputs, rank) and (rank, rest).

    The first update takes the factors from the weight's singular value decomposition; from then on they are trained
    in its place. `rank` can be lowered later, and the next update then factors their product.
    """

    rank: int = setting(low=1, high=2**24, whole=True)

    kinds = ("parameter",)

    def slots(self, shape: tuple[int, ...], site: Site[Any]) -> dict[str, Slot]:
        if len(shape) < 2:
            raise ModelError(f"LowRank needs a matrix, but {site.name!r} has the shape {shape}. Use the key WEIGHT.")
        outputs = shape[site.axis]
        rest = math.prod(shape) // outputs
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

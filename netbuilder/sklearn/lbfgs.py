"""The solver "lbfgs": SciPy chooses the points, and a trainer gives the loss and its gradient at each."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from scipy import optimize

from netbuilder import Trainer


def minimize(trainer: Trainer, batch: dict[str, np.ndarray], limits: Mapping[str, float]) -> tuple[float, int, bool]:
    """Leave `trainer` at a minimum. Returns the loss there, the iterations taken, and whether no limit ended them."""
    start = trainer.get_params(list(trainer.gradients(batch)))
    ends = np.cumsum([x.size for x in start.values()])

    def flat(arrays: Mapping[str, np.ndarray]) -> np.ndarray:
        return np.concatenate([arrays[name].ravel() for name in start], dtype=np.float64)

    def move_to(point: np.ndarray) -> None:
        parts = zip(start.items(), np.split(point, ends[:-1]), strict=True)
        trainer.set_params({name: part.reshape(like.shape).astype(like.dtype) for (name, like), part in parts})

    def loss_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        move_to(point)
        return trainer.evaluate(batch)["loss"], flat(trainer.gradients(batch))

    found = optimize.minimize(loss_and_gradient, flat(start), method="L-BFGS-B", jac=True, options=limits)
    move_to(found.x)
    # Status 2 is a line search that float32 can no longer tell from the minimum.
    return float(found.fun), int(found.nit), found.status != 1

"""ONNX's Resize. Along each axis, an output is a weighted sum of a few inputs; NumPy finds them while planning."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from netbuilder import graph as g
from netbuilder.errors import ArgumentError
from netbuilder.graph import Tensor
from netbuilder.limits import reserve
from netbuilder.ops.onnx.table import defines, integers, known
from netbuilder.ops.registry import OpContext

_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _sources(mode: str, old: int, new: int, scale: float, region: Sequence[float]) -> np.ndarray:
    """Where each output lies among the inputs."""
    at, exact = np.arange(new, dtype=np.float64), old * scale
    centered = (at + 0.5) / scale - 0.5
    if mode in ("align_corners", "tf_crop_and_resize"):
        start, end = region if mode == "tf_crop_and_resize" else (0, 1)
        alone = np.full(new, 0.5 * (mode == "tf_crop_and_resize"))
        return (start + (end - start) * (at / (new - 1) if new != 1 else alone)) * (old - 1)
    choices = {
        "half_pixel": centered,
        "half_pixel_symmetric": centered + old / 2 * (1 - new / exact),
        "pytorch_half_pixel": centered if new != 1 else at - 0.5,
        "asymmetric": at / scale,
    }
    if mode not in choices:
        raise ArgumentError(f"coordinate_transformation_mode {mode!r} is not supported")
    return choices[mode]


def _taps(at: np.ndarray, cubic: float | None, stretch: float) -> tuple[np.ndarray, np.ndarray]:
    """The inputs around each place, and their weights under a triangle or Keys' cubic, widened by `stretch`."""
    reach = math.ceil((1 if cubic is None else 2) * stretch)
    taps = np.floor(at)[:, None] + np.arange(1 - reach, reach + 1)
    d = np.abs(taps - at[:, None]) / stretch
    if cubic is None:
        return taps, np.maximum(0, 1 - d)
    near, far = ((cubic + 2) * d - (cubic + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * cubic
    return taps, np.where(d <= 1, near, np.where(d < 2, far, 0))


@defines("Resize", data=(0,))
def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    /,
    *,
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    op: OpContext,
    opset: int,
) -> Tensor:
    if opset < 11 or mode not in ("nearest", "linear", "cubic") or nearest_mode not in _ROUNDINGS:
        raise ArgumentError(f"the modes {mode!r} and {nearest_mode!r} are not supported in opset {opset}")
    axes = [g.normalize_axis(axis, x.ndim) for axis in axes] or range(x.ndim)
    olds = np.array([x.shape[axis] for axis in axes])
    if sizes is not None and sizes.size:
        news = np.array(integers(op, sizes))
        factors = news / olds
        if keep_aspect_ratio_policy != "stretch":
            factors = np.full(len(olds), factors.min() if keep_aspect_ratio_policy == "not_larger" else factors.max())
            news = np.floor(factors * olds + 0.5)
    else:
        factors = known(op, scales).astype(np.float64)
        news = np.floor(factors * olds)
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    regions = known(op, roi).reshape(2, -1).T.tolist() if crops and roi is not None else [(0, 1)] * len(olds)

    y, inside = (x if mode == "nearest" or x.dtype == np.float64 else x.astype(np.float32)), g.constant(True)
    for axis, old, new, scale, region in zip(axes, olds.tolist(), map(int, news), factors, regions, strict=True):
        reserve(256 * (new + old), "A resized axis")
        at = _sources(coordinate_transformation_mode, old, new, scale, region)
        if np.array_equal(at, np.arange(old)):
            continue
        trailing = (1,) * (x.ndim - 1 - axis)
        inside = inside & g.constant(((at >= 0) & (at <= old - 1)).reshape(new, *trailing))
        if mode == "nearest":
            y = g.gather(y, g.constant(np.clip(_ROUNDINGS[nearest_mode](at), 0, old - 1), np.int64), axis)
            continue
        taps, weights = _taps(at, cubic_coeff_a if mode == "cubic" else None, max(1, 1 / scale) if antialias else 1)
        weights = weights * ((taps >= 0) & (taps < old)) if exclude_outside else weights
        weights = (weights / weights.sum(1, keepdims=True)).reshape(*taps.shape, *trailing)
        y = (g.gather(y, g.constant(np.clip(taps, 0, old - 1), np.int64), axis) * weights).sum(axis + 1)
    y = g.where(inside, y, extrapolation_value) if crops else y
    return (g.rint(y) if y.dtype.kind == "f" and x.dtype.kind != "f" else y).astype(x.dtype)

"""ONNX's Resize. Along each axis, an output is a weighted sum of a few inputs; NumPy finds them while planning."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from netbuilder import graph as g
from netbuilder.graph import Tensor
from netbuilder.graph.sizes import is_free, value_at_hand
from netbuilder.graph.sources import tabulate
from netbuilder.limits import reserve
from netbuilder.ops.onnx.table import defines, integers, known
from netbuilder.ops.registry import OpContext

Placement = Literal[
    "align_corners",
    "asymmetric",
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_crop_and_resize",
    "tf_half_pixel_for_nn",
]

_TIE = 1e-6  # So near to a half is a half.
_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5 - _TIE),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5 + _TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _sources(mode: str, old: int, new: int, scale: np.float32, region: Sequence[float]) -> np.ndarray:
    """Where each output lies among the inputs. float32 decides which is nearest, as in onnxruntime."""
    at, half, last = np.arange(new, dtype=np.float32), np.float32(0.5), np.float32(old - 1)
    if mode in ("align_corners", "tf_crop_and_resize"):
        start, end = map(np.float32, region if mode == "tf_crop_and_resize" else (0, 1))
        alone = at + half * (start + end) * last * (mode == "tf_crop_and_resize")
        return start * last + at * (end - start) * last / np.float32(new - 1) if new != 1 else alone
    if scale == 1:
        return at
    centered = (at + half) / scale - half
    shift = np.float32(old / 2) * (np.float32(1) - np.float32(new) / (scale * np.float32(old)))
    return {
        "half_pixel": centered,
        "half_pixel_symmetric": (shift + (at.astype(np.float64) + 0.5) / scale - 0.5).astype(np.float32),
        "pytorch_half_pixel": centered if new != 1 else at,
        "asymmetric": at / scale,
        "tf_half_pixel_for_nn": (at + half) / scale,
    }[mode]


def _reach(cubic: float | None, stretch: float) -> int:
    return math.ceil((1 if cubic is None else 2) * stretch)


def _taps(at: np.ndarray, cubic: float | None, stretch: float) -> tuple[np.ndarray, np.ndarray]:
    """The inputs around each place, and their weights under a triangle or Keys' cubic, widened by `stretch`."""
    reach = _reach(cubic, stretch)
    taps = np.floor(at)[:, None] + np.arange(1 - reach, reach + 1)
    d = np.abs(taps - at[:, None]) / stretch
    if cubic is None:
        return taps, np.maximum(0, 1 - d)
    near, far = ((cubic + 2) * d - (cubic + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * cubic
    return taps, np.where(d <= 1, near, np.where(d < 2, far, 0))


def _changes_nothing(*line: Any) -> bool:
    return np.array_equal(_sources(*line), np.arange(line[1]))


def _are_inside(*line: Any) -> np.ndarray:
    return ((at := _sources(*line)) >= 0) & (at <= line[1] - 1)


def _nearest(rounding: str, *line: Any) -> np.ndarray:
    return np.clip(_ROUNDINGS[rounding](_sources(*line).astype(np.float64)), 0, line[1] - 1)


def _taps_or_weights(which: int, cubic: float | None, stretch: float, excludes_outside: int, *line: Any) -> np.ndarray:
    old, (taps, weights) = line[1], _taps(_sources(*line).astype(np.float64), cubic, stretch)
    weights = weights * ((taps >= 0) & (taps < old)) if excludes_outside else weights
    return weights / weights.sum(1, keepdims=True) if which else np.clip(taps, 0, old - 1)


def _quotient(new: int, old: int) -> np.float32:
    return np.float32(new) / np.float32(old)


def _rounded_down(old: int, factor: np.float32, extra: float) -> int:
    return math.floor(factor * np.float32(old) + np.float32(extra))


def _scaled(old: int, factor: Any, extra: float = 0) -> int:
    is_whole = not is_free(factor) and float(factor).is_integer()
    return old * int(factor) if is_whole else g.derive(_rounded_down, old, factor, extra)


def _by_sizes(olds: list[int], news: list[int], policy: str) -> tuple[list[int], list[Any]]:
    """The new sizes, and the factor of each."""
    factors = [g.derive(_quotient, new, old) for old, new in zip(olds, news, strict=True)]
    if policy == "stretch":
        return news, factors
    factor = g.derive(min if policy == "not_larger" else max, factors[0], *factors)
    return [_scaled(old, factor, 0.5) for old in olds], [factor] * len(olds)


@defines("Resize", data=(0,))
def resize(
    x: Tensor,
    roi: Any = None,
    scales: Any = None,
    sizes: Tensor | None = None,
    /,
    *,
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: Placement = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"] = "round_prefer_floor",
    op: OpContext,
    opset: int,
) -> Tensor:
    if opset < 11:  # It had no region yet, and one placement.
        roi, scales, coordinate_transformation_mode = None, roi, "asymmetric"
    axes = [g.normalize_axis(axis, x.ndim) for axis in axes] or range(x.ndim)
    olds = [x.shape[axis] for axis in axes]
    if sizes is not None and sizes.size:
        news, factors = _by_sizes(olds, integers(op, sizes), keep_aspect_ratio_policy)
    else:
        factors = list(known(op, scales).astype(np.float32))
        news = [_scaled(old, factor) for old, factor in zip(olds, factors, strict=True)]
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    regions = known(op, roi).reshape(2, -1).T.tolist() if crops and roi is not None else [(0, 1)] * len(olds)

    y, inside = (x if mode == "nearest" or x.dtype == np.float64 else x.astype(np.float32)), g.constant(True)
    for axis, old, new, scale, region in zip(axes, olds, news, factors, regions, strict=True):
        reserve(256 * value_at_hand(new + old), "A resized axis")
        line, trailing = (coordinate_transformation_mode, old, new, scale, tuple(region)), (1,) * (x.ndim - 1 - axis)
        if (olds == news and not crops) or (new == old and g.derive(_changes_nothing, *line)):
            continue
        inside = inside & tabulate(_are_inside, line, (new, *trailing), bool) if crops else inside
        if mode == "nearest":
            rounding = nearest_mode if opset >= 11 else "ceil" if scale < 1 else "floor"
            y = g.gather(y, tabulate(_nearest, (rounding, *line), (new,), np.int64), axis)
            continue
        cubic, stretch = cubic_coeff_a if mode == "cubic" else None, g.derive(max, 1, 1 / scale) if antialias else 1
        kernel, shape = (cubic, stretch, exclude_outside, *line), (new, 2 * _reach(cubic, stretch))
        taps = tabulate(_taps_or_weights, (0, *kernel), shape, np.int64)
        weights = tabulate(_taps_or_weights, (1, *kernel), (*shape, *trailing), y.dtype)
        y = (g.gather(y, taps, axis) * weights).sum(axis + 1)
    y = g.where(inside, y, extrapolation_value) if crops else y
    return (g.rint(y) if y.dtype.kind == "f" and x.dtype.kind != "f" else y).astype(x.dtype)


@defines("Upsample", data=(0,))
def upsample(x: Tensor, /, scales: Any, *, mode: Literal["nearest", "linear"] = "nearest", op: OpContext) -> Tensor:
    return resize(x, scales, mode=mode, op=op, opset=10)

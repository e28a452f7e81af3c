"""Shows images, filters and activations with matplotlib, which is loaded at the first call."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from netbuilder.errors import ShapeError, require

__all__ = ["NCHW", "NHWC", "ChannelFirst", "ChannelLast", "PatchVisualizer"]


def ChannelFirst(arr: np.ndarray) -> np.ndarray:
    """HWC images as CHW."""
    return np.moveaxis(arr, -1, -3)


def ChannelLast(arr: np.ndarray) -> np.ndarray:
    """CHW images as HWC."""
    return np.moveaxis(arr, -3, -1)


def _as_image(patch: np.ndarray) -> np.ndarray:
    """(height, width) for gray, or (height, width, 3 or 4). A vector is taken for a square."""
    for channels in (1, 3) if patch.ndim == 1 else ():
        if (side := math.isqrt(patch.size // channels)) ** 2 * channels == patch.size:
            return _as_image(patch.reshape(side, side, channels))
    if patch.ndim == 3 and patch.shape[2] == 1:
        return patch[:, :, 0]
    if patch.ndim != 2 and not (patch.ndim == 3 and patch.shape[2] in (3, 4)):
        raise ShapeError(f"An image has 1, 3 or 4 channels, and {patch.shape} is none. ShowChannels shows any number.")
    return patch


def _draw(image: np.ndarray, cmap: Any) -> np.ndarray:
    pyplot = require("matplotlib.pyplot", "plot")
    scaled = (image - image.min()) / (float(image.max() - image.min()) or 1.0)
    pyplot.imshow(scaled, cmap=cmap or "gray", interpolation="nearest")
    pyplot.axis("off")
    return scaled


class PatchVisualizer:
    """Draws channels-last patches on the current axes, scaled to [0, 1], and returns the picture."""

    def __init__(self, gap: int = 1) -> None:
        self.gap = gap

    def ShowSingle(self, patch: np.ndarray, cmap: Any = None) -> np.ndarray:
        return _draw(_as_image(np.asarray(patch, np.float64)), cmap)

    def ShowMultiple(
        self, patches: np.ndarray, ncols: int | None = None, cmap: Any = None, bg_func: Callable[..., Any] = np.mean
    ) -> np.ndarray:
        """A grid of the patches along the first axis, on a background of the value `bg_func(patches)`."""
        images = np.stack([_as_image(patch) for patch in np.asarray(patches, np.float64)])
        count, height, width, *channels = images.shape
        columns = ncols or math.ceil(math.sqrt(count))
        pitch_y, pitch_x = height + self.gap, width + self.gap
        size = (math.ceil(count / columns) * pitch_y - self.gap, columns * pitch_x - self.gap, *channels)
        grid = np.full(size, bg_func(images))
        for index, image in enumerate(images):
            top, left = index // columns * pitch_y, index % columns * pitch_x
            grid[top : top + height, left : left + width] = image
        return _draw(grid, cmap)

    ShowImages = ShowMultiple

    def ShowChannels(self, patch: np.ndarray, cmap: Any = None, bg_func: Callable[..., Any] = np.mean) -> np.ndarray:
        """A grid of one patch's channels."""
        return self.ShowMultiple(ChannelFirst(np.asarray(patch)), cmap=cmap, bg_func=bg_func)


class _ChannelsFirstVisualizer:
    """The methods of `PatchVisualizer`, for patches with their channels first."""

    def ShowSingle(self, patch: np.ndarray, *args: Any, **kwargs: Any) -> np.ndarray:
        return NHWC.ShowSingle(ChannelLast(patch), *args, **kwargs)

    def ShowMultiple(self, patch: np.ndarray, *args: Any, **kwargs: Any) -> np.ndarray:
        return NHWC.ShowMultiple(ChannelLast(patch), *args, **kwargs)

    ShowImages = ShowMultiple

    def ShowChannels(self, patch: np.ndarray, *args: Any, **kwargs: Any) -> np.ndarray:
        return NHWC.ShowChannels(ChannelLast(patch), *args, **kwargs)


NHWC = PatchVisualizer()
NCHW = _ChannelsFirstVisualizer()

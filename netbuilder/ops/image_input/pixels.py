"""Decodes, scales and perturbs one image: an array of rows, columns and channels in OpenCV's order, BGR."""

from __future__ import annotations

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from netbuilder.errors import ArgumentError, require
from netbuilder.proto.wire import DecodeError

_FORMATS = ("JPEG", "PNG", "BMP", "PPM", "TIFF", "WEBP", "GIF", "JPEG2000")
_LUMA = np.array([0.114, 0.587, 0.299], np.float32)
# The principal components of ImageNet's colours, on a scale of 255, with a row each for red, green and blue.
_EIGENVECTORS = np.array([[-144.7125, 183.396, 102.2295], [-148.104, -1.1475, -207.57], [-148.818, -177.174, 107.1765]])
_EIGENVALUES = np.array([0.2175, 0.0188, 0.0045])


def decoded(image: bytes | np.ndarray, channels: int) -> np.ndarray:
    """An image file's content, or raw pixels, with one channel or three."""
    if isinstance(image, bytes):
        image = _from_file(image)
    if image.shape[2] not in (1, 3):
        raise DecodeError(f"its image has {image.shape[2]} channels, not 1 or 3")
    if image.shape[2] > channels:
        return np.rint(image @ _LUMA).astype(np.uint8)[..., None]
    return np.broadcast_to(image, (*image.shape[:2], channels))


def _from_file(content: bytes) -> np.ndarray:
    pillow, operations = require("PIL.Image", "interop"), require("PIL.ImageOps", "interop")
    try:
        image = operations.exif_transpose(pillow.open(io.BytesIO(content), formats=_FORMATS))
        if image.mode.startswith("I"):  # Pillow would clip 16 bits of grey, not scale them.
            return (np.asarray(image) >> 8).astype(np.uint8)[..., None]
        return np.asarray(image.convert("RGB"))[..., ::-1]
    except pillow.UnidentifiedImageError as error:
        raise DecodeError(f"its {len(content)} bytes are no image file of a known kind") from error
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise DecodeError(f"its image cannot be decoded: {error}") from error


def boxed(image: np.ndarray, box: Sequence[int]) -> np.ndarray:
    """The part within (top, left, height, width). As in Caffe2, a box that does not fit stands for the whole image."""
    top, left, height, width = box
    fits = 0 <= top < top + height <= image.shape[0] and 0 <= left < left + width <= image.shape[1]
    return image[top : top + height, left : left + width] if fits else image


def _averaged(image: np.ndarray, size: int, wanted: range) -> np.ndarray:
    """Some of the rows of the image, stretched to `size` rows. Each is the mean over the area that it covers."""
    step = len(image) / size
    starts = np.array(wanted)[:, None] * step
    rows = np.floor(starts).astype(int) + np.arange(math.ceil(step) + 1)
    shares = np.clip(np.minimum(rows + 1, starts + step) - np.maximum(rows, starts), 0, None) / step
    rows, total = np.minimum(rows, len(image) - 1), np.zeros((len(wanted), *image.shape[1:]), np.float32)
    for row, share in zip(rows.T, shares.T.astype(np.float32), strict=True):
        total += image[row] * share[:, None, None]
    return total


def _window(image: np.ndarray, size: Sequence[int], corner: Sequence[int], side: int) -> np.ndarray:
    """A square of the image as OpenCV's INTER_AREA scales it. Pillow's box filter takes no parts of pixels."""
    for length, start in zip(size, corner, strict=True):
        image = _averaged(image, length, range(start, start + side)).swapaxes(0, 1)
    return np.rint(image)


@dataclass(frozen=True)
class Scaling:
    """Brings the shorter side, or with `warp` both, to a length from `least` to `most`, and cuts out a square."""

    least: int
    most: int
    shrinks: bool
    warp: bool
    crop: int

    @classmethod
    def of(cls, scale: int, minsize: int, random_scale: Sequence[int], warp: bool, crop: int) -> Scaling:
        is_random = bool(random_scale) and -1 not in random_scale
        if is_random and not (len(random_scale) == 2 and random_scale[0] <= random_scale[1]):
            raise ArgumentError(f"random_scale is the least and the most, not {list(random_scale)}")
        if (scale > 0) == (minsize > 0 or is_random):
            raise ArgumentError("it needs either scale, or else minsize or random_scale")
        least, most = random_scale if is_random else [max(scale, minsize)] * 2
        if least < crop:
            raise ArgumentError(f"a crop of {crop} does not fit in images that are scaled to {least}")
        return cls(least, most, scale > 0, warp, crop)

    def cropped(self, image: np.ndarray, rng: np.random.Generator, centred: bool) -> np.ndarray:
        shorter, shape = int(rng.integers(self.least, self.most + 1)), image.shape[:2]
        size = [shorter if self.warp else side * shorter // min(shape) for side in shape]
        if not self.shrinks and min(shape) >= shorter:
            size = list(shape)
        corner = [(side - self.crop) // 2 if centred else int(rng.integers(side - self.crop + 1)) for side in size]
        return _window(image, size, corner, self.crop)


def random_patch(image: np.ndarray, side: int, rng: np.random.Generator) -> np.ndarray | None:
    """Inception's crop: 8 to 100% of the area, of an aspect from 3:4 to 4:3. None if ten such do not fit."""
    for _ in range(10):
        area, aspect = rng.uniform(0.08, 1) * math.prod(image.shape[:2]), rng.uniform(3 / 4, 4 / 3)
        height, width = int(math.sqrt(area / aspect)), int(math.sqrt(area * aspect))
        if 1 <= height <= image.shape[0] and 1 <= width <= image.shape[1]:
            top, left = rng.integers([image.shape[0] - height + 1, image.shape[1] - width + 1])
            return _window(image[top : top + height, left : left + width], (side, side), (0, 0), side)
    return None


def jittered(
    image: np.ndarray, saturation: float, brightness: float, contrast: float, rng: np.random.Generator
) -> np.ndarray:
    """Moves pixels by random shares to or from their grey, black, and the mean grey, in a random order."""
    for kind in rng.permutation(3):
        grey = (image @ _LUMA)[..., None]
        anchor, reach = ((grey, saturation), (0, brightness), (grey.mean(), contrast))[kind]
        image = anchor + (image - anchor) * (1 + reach * rng.uniform(-1, 1))
    return image


def lighting(deviation: float, rng: np.random.Generator) -> np.ndarray:
    """AlexNet's random shift of all pixels' colour."""
    return (_EIGENVECTORS @ (_EIGENVALUES * deviation * rng.standard_normal(3)))[::-1]

"""Counter-based random numbers: each is a pure function of a key and of its position."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from netbuilder.graph.elementwise import apply, cos, define, log, sqrt
from netbuilder.graph.sizes import is_free
from netbuilder.graph.sources import arange, constant
from netbuilder.graph.tensor import Tensor

if TYPE_CHECKING:
    from numpy.typing import DTypeLike


def _mix(key: np.ndarray, value: np.ndarray) -> np.ndarray:
    """Output number `value` of the SplitMix64 generator seeded with `key`."""
    z = key.astype(np.uint64) + (value.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        z = (z ^ (z >> np.uint64(shift))) * np.uint64(factor)
    return (z ^ (z >> np.uint64(31))).astype(np.int64)


def _draw(key: np.ndarray, position: np.ndarray) -> np.ndarray:
    """Two rounds of a 32-bit hash, each keyed by half of `key`: 64-bit products are slow in most vector units."""
    z = position.astype(np.uint32)
    if key.size and not any(key.strides):  # One key for all, as nearly always.
        key = key.flat[0]
    for half in (key, key >> 32):
        z ^= half.astype(np.uint32)
        for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B)):
            z ^= z >> np.uint32(shift)
            z *= np.uint32(factor)
    return (z >> np.uint32(8)).astype(np.int32).astype(np.float32) * np.float32(2.0**-24)


define("mix", _mix)
define("draw", _draw)


def _int64(value: Tensor | int) -> Tensor:
    if isinstance(value, Tensor):
        return value.astype(np.int64).reshape(())
    return constant(value if is_free(value) else (int(value) + 2**63) % 2**64 - 2**63, np.int64)


def random_key(seed: Tensor | int, *values: Tensor | int) -> Tensor:
    """An int64 key that depends on all its arguments, such as a seed, an operator and a step."""
    key = _int64(seed)
    for value in values or (0,):
        key = apply("mix", [key, _int64(value)], key.dtype)
    return key


def uniform(shape: Sequence[int], key: Tensor, offset: Tensor | int = 0, dtype: DTypeLike = np.float32) -> Tensor:
    """Multiples of 2**-24 in [0, 1), drawn at the positions offset, offset + 1, ... under a `random_key`."""
    positions = arange(math.prod(shape)).astype(np.int32).reshape(shape) + _int64(offset).astype(np.int32)
    return apply("draw", [_int64(key), positions], np.dtype(np.float32)).astype(dtype)


def normal(shape: Sequence[int], key: Tensor, offset: Tensor | int = 0, dtype: DTypeLike = np.float32) -> Tensor:
    """Standard normal numbers, by the Box-Muller transform."""
    radius, turn = (uniform(shape, random_key(key, part), offset, dtype) for part in range(2))
    return sqrt(-2 * log(1 - radius)) * cos(2 * math.pi * turn)

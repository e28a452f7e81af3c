"""Lossless packing of arrays that hold many zeros or few distinct values.

An array passes through the stages that make it smaller: whole multiples of a scale for each channel; the gaps between
its nonzero elements, and those alone; a table of its values, and a code for each element. The bytes that remain are
entropy-coded by zlib or LZMA.
"""

from __future__ import annotations

import lzma
import math
import zlib
from typing import Any

import numpy as np

from netbuilder.limits import reserve

Packed = tuple[dict[str, Any], bytes]
"""A JSON-ready description, and the bytes that it describes."""

_SKIP = 255
"""In a list of gaps: so many zeros, and no element after them."""
_LZMA_LIMIT = 1 << 20  # It codes a few megabytes a second, and gains a few percent.
_SMALL = 1 << 15
# Weights are close to independent, so contexts would only dilute the coder's statistics.
_LZMA_FILTERS = [{"id": lzma.FILTER_LZMA2, "lc": 0, "lp": 0, "pb": 0, "dict_size": _LZMA_LIMIT}]


def pack(array: np.ndarray, unit: np.ndarray | None = None) -> Packed:
    """`array` in few bytes. `unit` may broadcast against it, and is used if its elements are multiples of that."""
    if unit is not None and array.size and (unit != 1).any():
        unit = _without_repeats(np.where(unit == 0, 1, unit).astype(array.dtype))
        multiples = np.rint(array / unit)
        if np.array_equal(multiples * unit, array):
            return _joined({"stage": "scaled"}, pack(multiples), pack(unit))
    options = [_tabled(array.ravel())]
    places = np.flatnonzero(array)
    if 2 * len(places) < array.size:
        options.append(_joined({"stage": "sparse"}, _coded(_gaps(places)), _tabled(array.ravel()[places])))
    return _joined({"stage": "shaped", "shape": list(array.shape)}, min(options, key=lambda option: len(option[1])))


def unpack(description: dict[str, Any], data: bytes, size: int | None = None) -> np.ndarray:
    """The inverse of `pack`, except that -0.0 may come back as 0.0. Damage raises a built-in error."""
    stage = description["stage"]
    if stage == "coded":
        return _decoded(description, data)
    if stage == "shaped":
        shape = [int(each) for each in description["shape"]]
        return unpack(description["parts"][0], data, math.prod(shape)).reshape(shape)
    cut = int(description["cut"])
    first, second = unpack(description["parts"][0], data[:cut]), unpack(description["parts"][1], data[cut:])
    if stage == "scaled":
        return first * second
    if stage == "tabled":
        return first[second]
    if stage != "sparse" or size is None:
        raise ValueError(f"unknown stage {stage!r}")
    reserve(size * second.itemsize, "An array in the file")
    array, is_element = np.zeros(size, second.dtype), first != _SKIP
    array[np.cumsum(first.astype(np.int64) + is_element)[is_element] - 1] = second
    return array


def _without_repeats(unit: np.ndarray) -> np.ndarray:
    for axis in range(unit.ndim):
        if (unit == unit.take([0], axis)).all():
            unit = unit.take([0], axis)
    return unit


def _joined(description: dict[str, Any], *parts: Packed) -> Packed:
    cut = {"cut": len(parts[0][1])} if len(parts) > 1 else {}
    return {**description, **cut, "parts": [part[0] for part in parts]}, b"".join(part[1] for part in parts)


def _gaps(places: np.ndarray) -> np.ndarray:
    """How many zeros come before each place, in bytes."""
    skips, rests = np.divmod(np.diff(places, prepend=-1) - 1, _SKIP)
    gaps = np.full(len(places) + skips.sum(), _SKIP, np.uint8)
    gaps[np.cumsum(skips + 1) - 1] = rests
    return gaps


def _tabled(values: np.ndarray) -> Packed:
    table, codes = np.unique(values, return_inverse=True)
    if len(table) > min(len(values) // 4, 1 << 16) or values.itemsize == 1:
        return _coded(values)
    return _joined(
        {"stage": "tabled"}, _coded(table), _coded(codes.astype(np.uint8 if len(table) <= 256 else np.uint16))
    )


def _coded(values: np.ndarray) -> Packed:
    """The values' bytes in planes, so that the exponents of floats, which are alike, lie together."""
    little = np.ascontiguousarray(values, values.dtype.newbyteorder("<"))
    planes = little.view(np.uint8).reshape(len(values), values.itemsize).T.tobytes()
    huffman = zlib.compressobj(wbits=-15, memLevel=9, strategy=zlib.Z_HUFFMAN_ONLY)
    options = {"raw": planes, "zlib": huffman.compress(planes) + huffman.flush()}
    is_noise = len(planes) > _SMALL and 4 * len(options["zlib"]) > 3 * len(planes)  # As unpruned weights are.
    if len(planes) <= _LZMA_LIMIT and not is_noise:
        options["lzma"] = lzma.compress(planes, lzma.FORMAT_RAW, filters=_LZMA_FILTERS)
    codec = min(options, key=lambda name: len(options[name]))
    return {"stage": "coded", "codec": codec, "dtype": little.dtype.str, "count": len(values)}, options[codec]


def _decoded(description: dict[str, Any], data: bytes) -> np.ndarray:
    dtype, count, codec = np.dtype(str(description["dtype"])), int(description["count"]), description["codec"]
    if dtype.kind not in "fiub" or count < 0 or codec not in ("raw", "zlib", "lzma"):
        raise ValueError(f"{count} elements of {dtype} cannot be coded by {codec!r}")
    size = count * dtype.itemsize
    reserve(2 * size, "An array in the file")
    try:
        if codec == "zlib":
            data = zlib.decompressobj(wbits=-15).decompress(data, size + 1)
        elif codec == "lzma":
            data = lzma.LZMADecompressor(lzma.FORMAT_RAW, filters=_LZMA_FILTERS).decompress(data, size + 1)
    except (zlib.error, lzma.LZMAError) as error:
        raise ValueError(str(error)) from error
    planes = np.frombuffer(data, np.uint8).reshape(dtype.itemsize, count)
    return planes.T.copy().view(dtype).reshape(count).astype(dtype.newbyteorder("="), copy=False)

"""Caffe2's numbers for element types, and the type that float16 is computed in."""

from __future__ import annotations

import numpy as np

from netbuilder.errors import ArgumentError
from netbuilder.graph import Tensor

_TYPES = {
    (1, "FLOAT"): np.float32,
    (2, "INT32"): np.int32,
    (5, "BOOL"): np.bool_,
    (6, "UINT8"): np.uint8,
    (7, "INT8"): np.int8,
    (8, "UINT16"): np.uint16,
    (9, "INT16"): np.int16,
    (10, "INT64"): np.int64,
    (12, "FLOAT16"): np.float16,
    (13, "DOUBLE"): np.float64,
}


def element_type(code: int | str) -> np.dtype:
    """The NumPy type for a member of `core.DataType`, given by number or by name."""
    for spellings, dtype in _TYPES.items():
        if (code.upper() if isinstance(code, str) else code) in spellings:
            return np.dtype(dtype)
    known = ", ".join(f"{name} ({number})" for number, name in _TYPES)
    raise ArgumentError(f"{code!r} is not a numeric element type. Choose one of {known}.")


def widened(x: Tensor) -> Tensor:
    """Values may be stored as float16, but their sums and products are taken in float32."""
    return x.astype(np.float32) if x.dtype == np.float16 else x

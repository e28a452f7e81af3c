"""Kernels that are plain Python for numba: branchy code, where explicit vectors would gain nothing."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Jitted:
    """Names a function in `module` that returns a kernel for numba, given `types`.

    That module imports numba, which takes longer than a whole warm start: it is loaded only on a cache miss.
    """

    module: str
    function: str
    arguments: tuple[str, ...] = ()
    types: tuple[np.dtype, ...] = ()


def argsort(dtype: np.dtype) -> Jitted:
    """Needs one int32 of scratch memory for each column. A unit of work is one row."""
    return Jitted("netbuilder.kernels.searching", "argsort", ("keys", "out", "columns"), (dtype,))


def first_occurrence(dtype: np.dtype) -> Jitted:
    """Needs 2 ** `bits` int32 of scratch memory, which must be more than `count`."""
    return Jitted("netbuilder.kernels.searching", "first_occurrence", ("keys", "out", "count", "bits"), (dtype,))

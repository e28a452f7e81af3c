"""Trials that tell whether running a net on a few rows at a time gives what running it on all of them would."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

Run = Callable[[np.ndarray], Sequence[np.ndarray]]
"""From the numbers of some rows to copies of the net's results on them."""


def keeps_rows_apart(run: Run, rows: int, size: int) -> bool | None:
    """Whether a row gets the same results among other rows. None if it does, but the rows are too alike to tell."""
    half = size // 2
    shared, others = np.arange(half), np.linspace(half, rows - 1, 2 * (size - half)).astype(np.int64)
    first, second = (run(np.concatenate([shared, part])) for part in np.split(others, 2))
    if not all(_agree(a[:half], b[:half]) for a, b in zip(first, second, strict=True)):
        return False
    return None if any(np.array_equal(a, b) for a, b in zip(first, second, strict=True)) else True


def gives_means(run: Run, rows: int, size: int) -> bool:
    """Whether each result for some rows is the mean of those for their two halves, as a sum over rows is not."""
    spread = np.linspace(0, rows - 1, size).astype(np.int64)
    # Large halves are much alike, which hides a root or a ratio of means. Copies of two single rows are not.
    for chosen in (spread, np.repeat(spread[[0, -1]], size // 2)):
        whole, first, second = (np.array(run(part), np.float64) for part in (chosen, *np.split(chosen, 2)))
        with np.errstate(invalid="ignore"):
            if (abs(whole - (first + second) / 2) > 1e-7 + 1e-4 * (abs(first) + abs(second))).any():
                return False
    return True


def _agree(a: np.ndarray, b: np.ndarray) -> bool:
    return np.allclose(a, b, rtol=1e-5, atol=1e-6 * float(np.abs(a.astype(np.float64)).max(initial=0)), equal_nan=True)

"""Checks of numeric arguments, with errors that name them."""

from __future__ import annotations

import math
import numbers

from netbuilder.errors import ArgumentError


def whole_number(name: str, value: object, least: int = 1) -> int:
    """`value` as an int, if it is a whole number from `least` that fits in 63 bits."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) < 2**63:
        raise ArgumentError(f"{name} must be a whole number of at least {least} (and below 2**63), not {value!r}.")
    return int(value)


def real_number(name: str, value: object, *, zero: bool = False, below: float = math.inf) -> float:
    """`value` as a float, if it is positive (or 0, with `zero`) and under `below`."""
    number = float(value) if isinstance(value, numbers.Real) and not isinstance(value, bool) else math.nan
    if not (0 < number < below or (zero and number == 0)):
        upper = "" if below == math.inf else f" and below {below:g}"
        raise ArgumentError(f"{name} must be a finite number {'from' if zero else 'above'} 0{upper}, not {value!r}.")
    return number

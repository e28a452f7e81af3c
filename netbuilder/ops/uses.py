"""What an operator does with an input. From this, `Trainer` knows in which type to feed one that nobody declared."""

from __future__ import annotations

import enum


class Use(enum.Flag):
    """For `operator(uses=)`. Join several with `|`."""

    FLOATS = 0
    """It computes in the parameters' float type."""
    EXACT = enum.auto()
    """Integers and booleans must stay as they come."""
    CONVERTED = enum.auto()
    """Any type will do."""
    SHAPE = enum.auto()
    """Only the shape is read."""
    MOVED = enum.auto()
    """The elements go into the result unchanged, so they need whatever type that does."""
    REGROUPED = enum.auto()
    """With `MOVED`: they may end up in another number of rows."""
    ARITHMETIC = enum.auto()
    """The result has the input's type: if that serves as indices, the input is whole numbers."""
    COMPARED = enum.auto()
    """Only equality matters, so strings will do."""
    PROBABILITIES = enum.auto()
    """Soft labels. They stay floats even where another operator takes them for classes."""
    NAN = enum.auto()
    """NaN is expected, and is no fault of the data."""

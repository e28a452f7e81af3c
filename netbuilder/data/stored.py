"""A column's description in JSON's types. Version 1 has only numeric and categorical columns, with their first keys."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from netbuilder.data.columns import CategoricalColumn, Column, DateColumn, LogScale, NumericColumn, WordsColumn
from netbuilder.data.dates import PARTS

_TYPES = {NumericColumn: "numeric", CategoricalColumn: "categorical", DateColumn: "date", WordsColumn: "words"}


def column_to_dict(column: Column) -> dict[str, Any]:
    """Later keys are left out while they have their defaults."""
    described: dict[str, Any] = {"type": _TYPES[type(column)]}
    for field in dataclasses.fields(column):
        value = getattr(column, field.name)
        if field.name == "parts":
            described[field.name] = list(map(column_to_dict, value))
        elif isinstance(value, LogScale):
            described[field.name] = dataclasses.asdict(value)
        elif value != field.default or field.name == "flags_missing":
            described[field.name] = list(value) if isinstance(value, tuple) else value
    return described


def column_from_dict(description: Mapping[str, Any]) -> Column:
    """The inverse of `column_to_dict`. A faulty description raises KeyError, TypeError or ValueError."""
    name, kind = description["name"], description["type"]
    if not isinstance(name, str):
        raise ValueError(f"the name {name!r} is not text")
    if kind == "numeric":
        return _numeric(description)
    if kind == "categorical":
        categories, rare = description["categories"], int(description.get("rare", 0))
        if isinstance(categories, list) and 0 <= rare < len(categories) and all(isinstance(x, str) for x in categories):
            return CategoricalColumn(name, tuple(categories), rare, bool(description.get("matches_gaps")))
    elif kind == "date":
        parts, day_first = tuple(map(_numeric, description["parts"])), description["day_first"]
        if parts and all(part.name in PARTS for part in parts) and day_first in (None, True, False):
            return DateColumn(name, parts, day_first, bool(description["flags_missing"]))
    elif kind == "words":
        buckets, slots = int(description["buckets"]), int(description["slots"])
        if min(buckets, slots) > 0:
            return WordsColumn(name, buckets, slots)
    raise ValueError(f"column {name!r} is not a valid column of the type {kind!r}")


def _numeric(description: Mapping[str, Any]) -> NumericColumn:
    mean, scale = float(description["mean"]), float(description["scale"])
    knots = tuple(map(float, description.get("knots", ())))
    log = LogScale(**description["log_scale"]) if "log_scale" in description else None
    numbers = (mean, scale, *knots, *(dataclasses.astuple(log) if log else ()))
    if not all(map(math.isfinite, numbers)) or min((scale, log.knee, log.scale) if log else (scale,)) <= 0:
        raise ValueError(f"column {description['name']!r} is not a valid numeric column")
    return NumericColumn(description["name"], mean, scale, bool(description["flags_missing"]), log, knots)

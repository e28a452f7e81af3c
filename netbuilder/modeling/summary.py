"""The table that `model.summary()` returns."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from netbuilder.model_helper import ModelHelper
    from netbuilder.modeling.parameter_info import ParameterInfo

PARAMETERS_ATTRIBUTE = "parameters and their fallbacks"
CONSTANTS_ATTRIBUTE = "imported weights that are not trained, with their shapes"
HEADER = ("parameter", "shape", "tags", "optimizer", "chosen at")


class _Table(str):
    """Text that shows as itself at a prompt."""

    def __repr__(self) -> str:
        return str(self)


def optimizer_label(model: ModelHelper, info: ParameterInfo) -> str:
    """What updates a parameter, in a few words."""
    optimizer = info.optimizer or model._updated_by.get(info.name)
    return "(computed)" if info.is_computed else "(fallback)" if optimizer is None else repr(optimizer)


def parameter_rows(model: ModelHelper) -> list[tuple[str, ...]]:
    """One row under `HEADER` for each parameter."""
    return [
        (
            info.name,
            "?" if info.shape is None else str(tuple(info.shape)),
            ", ".join(info.tags),
            optimizer_label(model, info),
            f"{_short(info.choice.location)} ({info.choice.key})" if info.choice else "",
        )
        for info in model.parameter_infos().values()
    ]


def parameter_table(model: ModelHelper) -> str:
    """The rows in aligned columns, above a line with the totals."""
    constants = [each for found in model.net.get_attributes(CONSTANTS_ATTRIBUTE) for each in found.items()]
    rows = [HEADER, *parameter_rows(model), *((name, str(shape), "", "(constant)", "") for name, shape in constants)]
    widths = [max(len(cell) for cell in column) for column in zip(*rows, strict=True)]
    rows.insert(1, tuple("-" * width for width in widths))
    lines = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]
    infos = model.parameter_infos().values()
    trained = sum(info.size or 0 for info in infos if not (info.is_computed or info.is_frozen))
    total = f"{sum(info.size or 0 for info in infos):,} values, of which {trained:,} are trained"
    return _Table("\n".join([*lines, total]))


def _short(location: str) -> str:
    """A location without the working folder."""
    return location.removeprefix(os.getcwd() + os.sep)

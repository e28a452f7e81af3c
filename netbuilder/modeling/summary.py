"""The table that `model.summary()` returns."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from netbuilder.core import Role
from netbuilder.proto.values import arguments_of

if TYPE_CHECKING:
    from netbuilder.model_helper import ModelHelper
    from netbuilder.modeling.parameter_info import ParameterInfo

PARAMETERS_ATTRIBUTE = "parameters and their fallbacks"
CONSTANTS_ATTRIBUTE = "imported weights that are not trained, with their shapes"
HEADER = ("parameter", "shape", "tags", "optimizer", "chosen at")
LAYER_HEADER = ("layer", "operator", "output", "parameters", "recorded at")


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


def layer_rows(model: ModelHelper) -> list[tuple[str, ...]]:
    """One row under `LAYER_HEADER` for each forward operator. A shared parameter counts where it is first read."""
    uncounted = {name: info.size or 0 for name, info in model.parameter_infos().items()}
    rows: list[tuple[str, ...]] = []
    for op, tensor in zip(model.net.Proto().op, model.net._followed().first_outputs(), strict=True):
        if op.role == Role.FORWARD and op.output:
            kind = arguments_of(op)["function"] if op.type == "Apply" else op.type
            shape = "?" if tensor is None else f"{tensor.dtype} {tensor.shape}"
            count = sum(uncounted.pop(name, 0) for name in op.input)
            rows.append((op.output[0], kind, shape, f"{count:,}" if count else "", _short(op.location)))
    return rows


def parameter_table(model: ModelHelper) -> str:
    constants = [each for found in model.net.get_attributes(CONSTANTS_ATTRIBUTE) for each in found.items()]
    rows = [*parameter_rows(model), *((name, str(shape), "", "(constant)", "") for name, shape in constants)]
    return _table(model, HEADER, rows)


def layer_table(model: ModelHelper) -> str:
    return _table(model, LAYER_HEADER, layer_rows(model))


def _table(model: ModelHelper, header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """The rows in aligned columns, above a line with the totals."""
    widths = [max(len(cell) for cell in column) for column in zip(header, *rows, strict=True)]
    rows = [header, ["-" * width for width in widths], *rows]
    lines = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]
    infos = model.parameter_infos().values()
    trained = sum(info.size or 0 for info in infos if not (info.is_computed or info.is_frozen))
    total = f"{sum(info.size or 0 for info in infos):,} values, of which {trained:,} are trained"
    return _Table("\n".join([*lines, total]))


def _short(location: str) -> str:
    """A location without the working folder."""
    return location.removeprefix(os.getcwd() + os.sep)

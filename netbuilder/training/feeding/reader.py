"""Reads the tables of one call, and keeps what a net remembers of its data."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from netbuilder import execution as ex
from netbuilder.training.feeding.tables import Columns, Inputs, column_names, columns_of

FRAME_COLUMNS = "frame_columns"
"""The key of `metadata` that lists the columns of each input that was trained on a frame."""


@dataclass(frozen=True)
class TableReader:
    known: Collection[str]
    """The keys that a table may have without a warning."""
    pad: Mapping[str, Any]
    input_types: dict[str, tuple[tuple[int, ...], np.dtype]]
    metadata: dict[str, Any]
    inputs: Collection[str]
    """Those of the net, as against blobs from its middle."""
    is_training: bool = False

    def __call__(self, table: Any, inputs: Inputs) -> Columns:
        needed = {name: blob for name, blob in inputs.items() if not ex.is_hidden(name)}
        columns = columns_of(table, needed, self.known, self.pad, self.metadata.get(FRAME_COLUMNS, {}))
        self.input_types.update({name: (x.shape, x.dtype) for name, x in columns.items() if name in self.inputs})
        for key, value in table.items() if self.is_training and isinstance(table, Mapping) else ():
            if key in needed and (names := column_names(value)):
                self.metadata.setdefault(FRAME_COLUMNS, {}).setdefault(str(key), names)
        return columns

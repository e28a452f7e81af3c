"""Initial values that are computed only for the rows that a rank holds."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from netbuilder import execution as ex
from netbuilder import graph as g
from netbuilder.errors import ArgumentError
from netbuilder.graph.pieces import Pieces
from netbuilder.proto.caffe2_pb2 import OperatorDef
from netbuilder.training.files.lazy import LazyArray


def lazy_values(operators: Iterable[OperatorDef], seed: int) -> dict[str, Any]:
    """What `execution.initial_values` gives, bit for bit, with a `LazyArray` for each blob that has rows."""
    steps = ex.instructions_of(operators)
    if host := next((step for step in steps if step.host), None):
        raise ArgumentError(f"ParameterServer does not support {host} among the initializers: it runs in Python.")
    with ex.explained():
        blobs = ex.expand(steps, {}, ex.Mode(key=g.random_key(seed, 0)))
    return {
        name: LazyArray(x.shape, x.dtype, functools.partial(_rows, x)) if x.ndim else np.array(g.evaluate([x])[0])
        for name, x in blobs.items()
        if not ex.is_hidden(name)
    }


def _rows(x: g.Tensor, start: int, stop: int) -> np.ndarray:
    rows = np.empty((stop - start, *x.shape[1:]), x.dtype)
    Pieces(x).write(rows.reshape(-1), start * math.prod(x.shape[1:]))
    return rows

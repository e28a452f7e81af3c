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
from netbuilder.graph.autodiff import Identity
from netbuilder.graph.elementwise import Map
from netbuilder.graph.sources import Iota
from netbuilder.graph.views import Broadcast, Reshape
from netbuilder.proto.caffe2_pb2 import OperatorDef
from netbuilder.training.lazy import LazyArray

_PIECE_ELEMENTS = 1 << 15  # Small enough for the temporaries to stay in the cache.


def lazy_values(operators: Iterable[OperatorDef], seed: int) -> dict[str, Any]:
    """What `execution.initial_values` gives, bit for bit, with a `LazyArray` for each blob that has rows."""
    steps = ex.snapshot(operators)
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
    width, wholes = math.prod(x.shape[1:]), dict[g.Tensor, np.ndarray]()
    flat = np.empty((stop - start) * width, x.dtype)
    with np.errstate(all="ignore"):
        for first in range(0, flat.size, _PIECE_ELEMENTS):
            piece, offset = flat[first : first + _PIECE_ELEMENTS], start * width + first
            piece[...] = _elements(x, slice(offset, offset + piece.size), wholes)
    return flat.reshape(stop - start, *x.shape[1:])


def _elements(x: g.Tensor, span: slice, wholes: dict[g.Tensor, np.ndarray]) -> np.ndarray:
    """`x.flat[span]`. A random fill is an element-wise function of each element's position, so no more is computed."""
    if isinstance(x.primitive, Iota):
        return np.arange(span.start, span.stop).astype(x.dtype)
    if isinstance(x.primitive, Reshape | Identity):
        return _elements(x.inputs[0], span, wholes)
    if isinstance(x.primitive, Map) and x.size > 1:
        return np.asarray(x.primitive.evaluate(x, *(_elements(each, span, wholes) for each in x.inputs)), x.dtype)
    if x not in wholes:
        wholes[x] = g.evaluate([x])[0]
    if isinstance(x.primitive, Broadcast) and x.inputs[0].size == 1:
        return np.broadcast_to(wholes[x].flat[0], span.stop - span.start)
    return wholes[x].flat[span]

"""Turns a pair of exported nets back into a model that can be trained."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from netbuilder import core, execution
from netbuilder.errors import MissingBlobError, did_you_mean
from netbuilder.execution.trust import require_self_contained
from netbuilder.model_helper import ModelHelper
from netbuilder.predictor.net_files import read_net
from netbuilder.proto.caffe2_pb2 import NetDef
from netbuilder.workspace.nets import as_net_def

Tags = tuple[str, ...]

_LINEAR: dict[int, Tags] = {1: ("WEIGHT",), 2: ("BIAS",)}
_NORM: dict[int, Tags] = {1: ("WEIGHT", "NORM"), 2: ("BIAS", "NORM")}
_TABLE: dict[int, Tags] = {0: ("WEIGHT", "EMBEDDING")}
_TAGS_BY_PLACE: dict[str, dict[int, Tags]] = {
    **dict.fromkeys(["FC", "FCTransposed", "Conv", "Conv1D", "Conv2D", "Conv3D", "ConvTranspose"], _LINEAR),
    **dict.fromkeys(["ElementwiseLinear", "AffineChannel", "PRelu", "MatMul"], _LINEAR),
    **dict.fromkeys(["InstanceNorm", "GroupNorm", "LayerNorm"], _NORM),
    **dict.fromkeys(["Gather", "SparseLengthsSum", "SparseLengthsMean", "SparseLengthsWeightedSum"], _TABLE),
    "SpatialBN": {**_NORM, 3: ("COMPUTED_PARAM",), 4: ("COMPUTED_PARAM",)},
}
_TAGS_BY_SUFFIX: dict[str, Tags] = {"_w": ("WEIGHT",), "_b": ("BIAS",)}


def load_model(
    init_net: Any,
    predict_net: Any,
    *,
    inputs: Iterable[Any] | None = None,
    tags: Mapping[Any, str | Iterable[str]] | None = None,
) -> ModelHelper:
    """A model with the operators of `predict_net`, whose parameters start at the values of `init_net`.

    Each is a path, a net, a `NetDef` or its bytes. The `UseOptimizer` contexts that are open around the call apply.
    A blob becomes a parameter if a layer reads it as its weight, bias, table or statistics, or if its name ends in
    `_w` or `_b`. Other blobs of the init net stay constant.

    Args:
        inputs: The blobs that you will feed. By default: those that the init net leaves out or only gives a dummy.
        tags: More parameters, or other tags for some, by name.
    """
    init, predict = (
        read_net(x) if isinstance(x, str | os.PathLike) else as_net_def(x) for x in (init_net, predict_net)
    )
    require_self_contained([init, predict])
    values = execution.initial_values(init.op)
    read = execution.free_inputs(execution.instructions_of(predict.op))
    chosen = {str(name): (each,) if isinstance(each, str) else tuple(each) for name, each in (tags or {}).items()}
    found = _tags_by_use(predict) | chosen
    fed = [str(name) for name in inputs] if inputs is not None else _likely_inputs(predict, read, values, found)
    for name in [*fed, *chosen]:
        if name not in read:
            raise MissingBlobError(f"The predict net reads no blob {name!r}.{did_you_mean(name, read)}")

    model = ModelHelper(predict.name or "loaded")
    model.net.AppendNet(core.Net(predict))
    model.param_init_net.extend_ops(op for op in init.op if not set(op.output) <= set(fed))
    for name in read:
        is_real = isinstance(values.get(name), np.ndarray) and values[name].dtype.kind == "f"
        if name in found and name not in fed and is_real:
            model.AddParameter(core.BlobReference(name, model.param_init_net), found[name], values[name].shape)
    return model


def _tags_by_use(net: NetDef) -> dict[str, Tags]:
    found: dict[str, Tags] = {}
    for op in net.op:
        by_place = _TAGS_BY_PLACE.get(op.type, {})
        for place, name in enumerate(op.input):
            if tags := by_place.get(place) or _TAGS_BY_SUFFIX.get(name[-2:]):
                found.setdefault(name, tags)
    return found


def _likely_inputs(net: NetDef, read: list[str], values: Mapping[str, Any], params: Mapping[str, Tags]) -> list[str]:
    """Exporters fill each input with zeros, of one element or of a sample's shape, or Caffe2 would refuse the net."""

    def is_dummy(name: str) -> bool:
        stands_out = np.shape(values[name]) == (1, 1) or name in net.external_input[:1]
        return stands_out and name not in params and not np.any(values[name])

    return [name for name in read if name not in values or is_dummy(name)]

"""Stores a predict net with its parameters in one database, and loads it again."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from netbuilder import core, scope, workspace
from netbuilder.errors import UsageError
from netbuilder.execution.trust import require_self_contained
from netbuilder.predictor import predictor_py_utils as parts
from netbuilder.predictor.keys import predictor_constants
from netbuilder.proto import DecodeError, blob_files, databases
from netbuilder.proto.caffe2_pb2 import DeviceOption, NetDef
from netbuilder.proto.metanet_pb2 import MetaNetDef
from netbuilder.workspace.nets import as_net_def

__all__ = [
    "PredictorExportMeta",
    "get_meta_net_def",
    "load_from_db",
    "predictor_constants",
    "prepare_prediction_net",
    "save_to_db",
    "set_model_info",
]

Path = str | os.PathLike[str]
_READER = predictor_constants.PREDICTOR_DBREADER


class PredictorExportMeta:
    """What to export. `shapes` gives those of the inputs and outputs; one that is missing comes from the workspace."""

    def __init__(
        self,
        predict_net: Any,
        parameters: Iterable[Any],
        inputs: Iterable[Any],
        outputs: Iterable[Any],
        shapes: Mapping[Any, Sequence[int]] | None = None,
        name: str = "",
        extra_init_net: Any = None,
        global_init_net: Any = None,
        net_type: str | None = None,
        num_workers: int | None = None,
        trainer_prefix: str | None = None,
    ) -> None:
        self.predict_net = as_net_def(predict_net)
        self.parameters, self.inputs, self.outputs = ([*map(str, blobs)] for blobs in (parameters, inputs, outputs))
        self.shapes = {str(blob): shape for blob, shape in (shapes or {}).items()}
        self.name, self.extra_init_net, self.global_init_net = name, extra_init_net, global_init_net
        self.net_type, self.num_workers, self.trainer_prefix = net_type, num_workers, trainer_prefix
        if both := set(self.parameters) & {*self.inputs, *self.outputs}:
            raise UsageError(f"{sorted(both)} cannot be parameters and also inputs or outputs.")
        if len(set(self.inputs)) < len(self.inputs):
            raise UsageError(f"The inputs {self.inputs} name a blob twice.")

    def inputs_name(self) -> str:
        return parts.get_comp_name(predictor_constants.INPUTS_BLOB_TYPE, self.name)

    def outputs_name(self) -> str:
        return parts.get_comp_name(predictor_constants.OUTPUTS_BLOB_TYPE, self.name)

    def parameters_name(self) -> str:
        return parts.get_comp_name(predictor_constants.PARAMETERS_BLOB_TYPE, self.name)

    def global_init_name(self) -> str:
        return parts.get_comp_name(predictor_constants.GLOBAL_INIT_NET_TYPE, self.name)

    def predict_init_name(self) -> str:
        return parts.get_comp_name(predictor_constants.PREDICT_INIT_NET_TYPE, self.name)

    def predict_net_name(self) -> str:
        return parts.get_comp_name(predictor_constants.PREDICT_NET_TYPE, self.name)


def _init_net(name: str, operators: list[Any], extra: Any, **externals: list[str]) -> NetDef:
    net = NetDef(name=name, op=operators, **externals)
    if extra is not None:
        net.op.extend(as_net_def(extra).op)
    return net


def get_meta_net_def(
    predictor_export_meta: PredictorExportMeta, ws: Any = None, db_type: str | None = None
) -> MetaNetDef:
    """The nets and blob lists that `save_to_db` stores."""
    meta, ws = predictor_export_meta, ws or workspace.Workspace.current
    ends = list(dict.fromkeys(meta.inputs + meta.outputs))
    shapes = {name: meta.shapes[name] if name in meta.shapes else np.shape(ws.fetch_blob(name)) for name in ends}
    with scope.EmptyNameScope():
        zeros = [core.CreateOperator("ConstantFill", [], name, shape=shapes[name], value=0.0) for name in ends]
        load = core.CreateOperator("Load", _READER, meta.parameters)
    predict = copy.copy(meta.predict_net)
    predict.MergeFrom(NetDef(type=meta.net_type, num_workers=meta.num_workers))
    predict.external_input.extend(
        [name for name in meta.inputs + meta.parameters if name not in predict.external_input]
    )
    predict.external_output[:] = meta.outputs

    described = MetaNetDef()
    parts.AddNet(described, meta.predict_init_name(), _init_net("predict-init", zeros, meta.extra_init_net))
    externals = {"external_input": [_READER], "external_output": meta.parameters}
    parts.AddNet(
        described, meta.global_init_name(), _init_net("global-init", [load], meta.global_init_net, **externals)
    )
    parts.AddNet(described, meta.predict_net_name(), predict)
    parts.AddBlobs(described, meta.parameters_name(), meta.parameters)
    parts.AddBlobs(described, meta.inputs_name(), meta.inputs)
    parts.AddBlobs(described, meta.outputs_name(), meta.outputs)
    return described


def set_model_info(meta_net_def: MetaNetDef, project_str: str, model_class_str: str, version: str) -> None:
    info = meta_net_def.modelInfo
    info.project, info.modelClass, info.version = project_str, model_class_str, version


def save_to_db(
    db_type: str, db_destination: Path, predictor_export_meta: PredictorExportMeta, use_ideep: bool = False
) -> None:
    """Write the nets, and the parameters as the current workspace holds them. `use_ideep` changes nothing."""
    values = {predictor_constants.META_NET_DEF: get_meta_net_def(predictor_export_meta).SerializeToString()}
    values |= {name: workspace.Workspace.current.fetch_blob(name) for name in predictor_export_meta.parameters}
    records = (record for name, value in values.items() for record in blob_files.to_records(name, value))
    databases.write(db_type, os.fspath(db_destination), records)


def load_from_db(filename: Path, db_type: str, device_option: DeviceOption | None = None) -> MetaNetDef:
    """The stored nets. The workspace gets a reader, through which the global init net loads the parameters."""
    path, key = os.fspath(filename), predictor_constants.META_NET_DEF
    stored = next((value for name, value in databases.records(db_type, path) if name == key.encode()), None)
    try:
        content = None if stored is None else blob_files.from_blob_bytes(stored)
        if not isinstance(content, bytes):
            raise DecodeError("It holds no predictor. To read plain blobs, use the Load operator.")
        described = MetaNetDef.FromString(content)
    except DecodeError as error:
        raise DecodeError(f"{path!r}: {error}") from error
    workspace.Workspace.current.store.update({_READER: databases.Reader(db_type, path), key: content})
    if option := device_option or scope.CurrentDeviceScope():
        for op in (op for entry in described.nets for op in entry.value.op):
            op.device_option.CopyFrom(option)
    return described


def prepare_prediction_net(filename: Path, db_type: str, device_option: DeviceOption | None = None) -> core.Net:
    """Load the parameters into the current workspace, and create the predict net, ready for `RunNet`."""
    described = load_from_db(filename, db_type, device_option)
    keys = ("GLOBAL_INIT_NET_TYPE", "PREDICT_INIT_NET_TYPE", "PREDICT_NET_TYPE")
    *init_nets, predict = nets = [parts.GetNet(described, key) for key in keys]
    require_self_contained(nets, _READER)
    for init_net in init_nets:
        workspace.RunNetOnce(init_net)
    net = core.Net(predict)
    workspace.CreateNet(net)
    return net

"""Reads and edits the parts of a `MetaNetDef`. Where a key appears twice, the first counts."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from netbuilder import core
from netbuilder.errors import MissingBlobError, did_you_mean
from netbuilder.proto.caffe2_pb2 import Argument, NetDef, PlanDef
from netbuilder.proto.metanet_pb2 import MetaNetDef

__all__ = [
    "AddBlobs",
    "AddNet",
    "AddPlan",
    "GetApplicationSpecificInfo",
    "GetArgumentByName",
    "GetBlobs",
    "GetNet",
    "GetNetOriginal",
    "GetPlan",
    "GetPlanOriginal",
    "ReplaceBlobs",
    "get_comp_name",
]


def get_comp_name(string: str, name: str) -> str:
    """The key of a part of the model `name`."""
    return f"{string}_{name}" if name else string


def _find(entries: Iterable[Any], key: str) -> Any:
    return next((entry.value for entry in entries if entry.key == key), None)


def _require(entries: Iterable[Any], key: str) -> Any:
    if (value := _find(entries, key)) is None:
        raise MissingBlobError(f"The model has no part {key!r}.{did_you_mean(key, (entry.key for entry in entries))}")
    return value


def GetNet(meta_net_def: MetaNetDef, key: str) -> NetDef:
    return _require(meta_net_def.nets, key)


def GetPlan(meta_net_def: MetaNetDef, key: str) -> PlanDef:
    return _require(meta_net_def.plans, key)


GetNetOriginal, GetPlanOriginal = GetNet, GetPlan


def GetBlobs(meta_net_def: MetaNetDef, key: str) -> Any:
    return _find(meta_net_def.blobs, key) or []


def GetApplicationSpecificInfo(meta_net_def: MetaNetDef, key: str) -> str | None:
    return _find(meta_net_def.applicationSpecificInfo, key)


def GetArgumentByName(net_def: NetDef, arg_name: str) -> Argument | None:
    return next((arg for arg in net_def.arg if arg.name == arg_name), None)


def AddBlobs(meta_net_def: MetaNetDef, blob_name: str, blob_def: Iterable[Any]) -> None:
    if _find(meta_net_def.blobs, blob_name) is None:
        meta_net_def.blobs.add(key=blob_name)
    _find(meta_net_def.blobs, blob_name).extend(map(str, blob_def))


def ReplaceBlobs(meta_net_def: MetaNetDef, blob_name: str, blob_def: Iterable[Any]) -> None:
    _require(meta_net_def.blobs, blob_name)[:] = map(str, blob_def)


def AddNet(meta_net_def: MetaNetDef, net_name: str, net_def: core.Net | NetDef) -> None:
    meta_net_def.nets.add(key=net_name, value=net_def.Proto() if isinstance(net_def, core.Net) else net_def)


def AddPlan(meta_net_def: MetaNetDef, plan_name: str, plan_def: PlanDef) -> None:
    meta_net_def.plans.add(key=plan_name, value=plan_def)

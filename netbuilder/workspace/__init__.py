"""Caffe2's `workspace`: blobs by name, and the nets that run on them. Feeding and fetching copy."""

import numpy as np

from netbuilder.core import GlobalInit
from netbuilder.proto import caffe2_pb2
from netbuilder.workspace import native as C
from netbuilder.workspace.current import (
    BenchmarkNet,
    BenchmarkNetOnce,
    Blobs,
    CreateBlob,
    CreateNet,
    CurrentWorkspace,
    DeserializeBlob,
    FeedBlob,
    FetchBlob,
    FetchBlobs,
    GetBlobSizeBytes,
    GetNameScope,
    GetNetName,
    HasBlob,
    Nets,
    RegisteredOperators,
    ResetBlob,
    ResetWorkspace,
    RootFolder,
    RunNet,
    RunNetOnce,
    RunOperatorMultiple,
    RunOperatorOnce,
    RunOperatorsOnce,
    RunPlan,
    RunPlanInBackground,
    SerializeBlob,
    StringifyBlobName,
    StringifyNetName,
    StringifyProto,
    SwitchWorkspace,
    WorkspaceGuard,
    Workspaces,
    blobs,
)
from netbuilder.workspace.immediate import (
    FeedImmediate,
    FetchImmediate,
    ImmediateBlobs,
    IsImmediate,
    RunOperatorImmediate,
    StartImmediate,
    StopImmediate,
)
from netbuilder.workspace.inference import InferShapesAndTypes
from netbuilder.workspace.predictor import Predictor
from netbuilder.workspace.space import Workspace

has_gpu_support = has_cuda_support = C.has_gpu_support
has_hip_support = has_fbgemm = is_asan = False
GpuDeviceType = caffe2_pb2.CUDA
NumGpuDevices = NumCudaDevices = C.num_cuda_devices


def GetGpuPeerAccessPattern() -> np.ndarray:
    """Which GPU can read which other's memory: all can."""
    return np.ones((NumGpuDevices(),) * 2, bool)


def GetCuDNNVersion() -> int:
    """0, as in a build of Caffe2 without CUDA."""
    return 0


GetCudaPeerAccessPattern = GetGpuPeerAccessPattern
GetCUDAVersion = GetCuDNNVersion

__all__ = [
    "BenchmarkNet",
    "BenchmarkNetOnce",
    "Blobs",
    "C",
    "CreateBlob",
    "CreateNet",
    "CurrentWorkspace",
    "DeserializeBlob",
    "FeedBlob",
    "FeedImmediate",
    "FetchBlob",
    "FetchBlobs",
    "FetchImmediate",
    "GetBlobSizeBytes",
    "GetCUDAVersion",
    "GetCuDNNVersion",
    "GetGpuPeerAccessPattern",
    "GetNameScope",
    "GetNetName",
    "GlobalInit",
    "GpuDeviceType",
    "HasBlob",
    "ImmediateBlobs",
    "InferShapesAndTypes",
    "IsImmediate",
    "Nets",
    "NumCudaDevices",
    "NumGpuDevices",
    "Predictor",
    "RegisteredOperators",
    "ResetBlob",
    "ResetWorkspace",
    "RootFolder",
    "RunNet",
    "RunNetOnce",
    "RunOperatorImmediate",
    "RunOperatorMultiple",
    "RunOperatorOnce",
    "RunOperatorsOnce",
    "RunPlan",
    "RunPlanInBackground",
    "SerializeBlob",
    "StartImmediate",
    "StopImmediate",
    "StringifyBlobName",
    "StringifyNetName",
    "StringifyProto",
    "SwitchWorkspace",
    "Workspace",
    "WorkspaceGuard",
    "Workspaces",
    "blobs",
    "has_cuda_support",
    "has_gpu_support",
    "has_hip_support",
]

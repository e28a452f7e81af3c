"""Device options by a short name, and a sum of blobs over devices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from netbuilder import core
from netbuilder.errors import ArgumentError
from netbuilder.proto import caffe2_pb2

__all__ = [
    "Allreduce",
    "Allreduce2",
    "Allreduce4",
    "Allreduce4Group2",
    "Allreduce8",
    "AllreduceFallback",
    "OnCPU",
    "OnGPU",
]


def OnGPU(gpu_id: int) -> caffe2_pb2.DeviceOption:
    """The option of a GPU. It runs, on the CPU, only with NETBUILDER_GPU_ON_CPU=1."""
    return core.DeviceOption(caffe2_pb2.CUDA, gpu_id)


def OnCPU() -> caffe2_pb2.DeviceOption:
    return caffe2_pb2.DeviceOption(device_type=caffe2_pb2.CPU)


def Allreduce(
    net: core.Net, blobs: Sequence[Any], reduced_affix: str = "_reduced", gpu_indices: Sequence[int] | None = None
) -> list[core.BlobReference]:
    """Record the sum of `blobs`, one for each GPU, and write it to each one's name plus `reduced_affix`."""
    gpus = range(len(blobs)) if gpu_indices is None else gpu_indices
    if len(gpus) != len(blobs):
        raise ArgumentError(f"Allreduce needs a GPU for each of its {len(blobs)} blobs, but has {list(gpus)}.")
    total = net.Sum(blobs, blobs[0] + reduced_affix, device_option=OnGPU(gpus[0]))
    others = zip(blobs[1:], gpus[1:], strict=True)
    return [total, *(net.Copy(total, blob + reduced_affix, device_option=OnGPU(gpu)) for blob, gpu in others)]


# These differed in the links between GPUs that they used.
Allreduce2 = Allreduce4 = Allreduce4Group2 = Allreduce8 = AllreduceFallback = Allreduce

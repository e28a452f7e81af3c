"""Which device options can run. There is only the CPU, but it can stand in for GPUs."""

from __future__ import annotations

import os

from netbuilder.errors import ArgumentError
from netbuilder.proto.caffe2_pb2 import CPU, CUDA, HIP, IDEEP, MKLDNN, DeviceOption, DeviceTypeProto

GPU_SWITCH = "NETBUILDER_GPU_ON_CPU"
GPU_TYPES = (CUDA, HIP)


def cpu_stands_in() -> bool:
    """Whether the user has asked for GPU device options to run on the CPU."""
    return os.environ.get(GPU_SWITCH, "").strip().lower() not in ("", "0", "false", "no", "off")


def require_cpu(option: DeviceOption) -> None:
    if option.device_type in (CPU, MKLDNN, IDEEP) or (option.device_type in GPU_TYPES and cpu_stands_in()):
        return
    names = {number: name.removeprefix("PROTO_") for name, number in DeviceTypeProto.items()}
    device = names.get(option.device_type, option.device_type)
    way_out = "Use core.DeviceOption(caffe2_pb2.CPU), or no device option."
    if option.device_type in GPU_TYPES:
        way_out = f"Set the environment variable {GPU_SWITCH}=1 to do the work of GPUs on the CPU."
    raise ArgumentError(f"netbuilder runs on the CPU alone, and this asks for the device {device}. {way_out}")

"""Compares an operator's results under several device options. Here they are all the CPU."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from netbuilder.proto.caffe2_pb2 import DeviceOption, NetDef, OperatorDef
from netbuilder.workspace import Workspace
from netbuilder.workspace.nets import as_net_def

__all__ = ["DeviceChecker"]


class DeviceChecker:
    """Runs the same thing under each device option, each time in a new workspace."""

    def __init__(self, threshold: float, device_options: Sequence[DeviceOption]) -> None:
        self._threshold, self._device_options = threshold, device_options

    def CheckSimple(
        self, op: OperatorDef, inputs: Sequence[Any], outputs_to_check: Sequence[int], input_device_options: Any = None
    ) -> bool:
        outputs = [op.output[place] for place in outputs_to_check]
        return self.CheckNet(NetDef(op=[op]), dict(zip(op.input, inputs, strict=True)), outputs)

    def CheckNet(self, net: Any, inputs: Any = None, blobs_to_check: Any = None, ignore: Any = None) -> bool:
        proto = copy.copy(as_net_def(net))
        names = blobs_to_check if blobs_to_check is not None else [name for op in proto.op for name in op.output]
        results = []
        for option in self._device_options:
            ws = Workspace()
            for name, value in (inputs or {}).items():
                ws.feed_blob(name, value, option)
            for op in proto.op:
                op.device_option.MergeFrom(option)
            ws.run(proto)
            results.append([ws.fetch_blob(name) for name in names if name not in (ignore or ())])
        return all(
            np.allclose(actual, expected, atol=self._threshold, rtol=self._threshold, equal_nan=True)
            for other in results[1:]
            for actual, expected in zip(other, results[0], strict=True)
        )

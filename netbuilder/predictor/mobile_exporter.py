"""Exports a net and its weights as the pair `init_net.pb` and `predict_net.pb`."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any

import numpy as np

from netbuilder import core, scope
from netbuilder.core.cloning import derive_externals
from netbuilder.core.constants import constant_fill
from netbuilder.proto.caffe2_pb2 import NetDef
from netbuilder.proto.values import data_type_of
from netbuilder.workspace import Workspace
from netbuilder.workspace.nets import as_net_def

__all__ = ["Export", "add_tensor"]


def add_tensor(net: NetDef, name: Any, blob: np.ndarray) -> None:
    """Append to `net` the operators that give the blob `name` this value."""
    array, output = np.asarray(blob), core.BlobReference(name)
    arguments: dict[str, Any]
    if array.dtype == np.uint8:
        op_type, arguments = "GivenTensorByteStringToUInt8Fill", {"shape": array.shape, "values": [array.tobytes()]}
    else:
        op_type, arguments = constant_fill(array)
    with scope.EmptyDeviceScope():
        net.op.append(core.CreateOperator(op_type, [], output, **arguments))
        if op_type == "GivenTensorFill" and array.dtype != np.float32:
            net.op[-1].output[0] = staging = f"{output}_float"
            net.op.append(
                core.CreateOperator("Cast", core.BlobReference(staging), output, to=data_type_of(array.dtype))
            )


def Export(workspace: Any, net: Any, params: Iterable[Any]) -> tuple[NetDef, NetDef]:
    """An init net that holds the present values of `params`, and a predict net with its inputs and outputs listed.

    `workspace` is the module, a `Workspace`, or a `Trainer`. What the net reads and `params` leave out is an input,
    so list the running statistics of batch normalization too.
    """
    predict_net, init_net = copy.copy(as_net_def(net)), NetDef()
    names = list(dict.fromkeys(str(param) for param in params))
    if hasattr(workspace, "get_params"):
        fetch = workspace.get_params().__getitem__
    else:
        fetch = (workspace if isinstance(workspace, Workspace) else Workspace.current).fetch_blob
    for name in names:
        add_tensor(init_net, name, fetch(name))
    derive_externals(predict_net)
    inputs = [name for name in predict_net.external_input if name not in set(names)]
    # Caffe2 creates a net only if all its inputs exist.
    for name in inputs:
        add_tensor(init_net, name, np.zeros((1, 1), np.float32))
    predict_net.external_input[:] = inputs + names
    return init_net, predict_net

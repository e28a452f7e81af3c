"""Join a model's nets, take them apart, and cut out the part that predicts."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from typing import Any

from netbuilder import core
from netbuilder.core.cloning import rename_blobs
from netbuilder.errors import ModelError
from netbuilder.proto.caffe2_pb2 import DeviceOption, NetDef, OperatorDef
from netbuilder.proto.dependencies import needed_places
from netbuilder.proto.values import arguments_of

_INIT_MARK = "/param_init_net"


def filled_shapes(init_net: core.Net) -> dict[str, list[int]]:
    """The shapes of the blobs that fills of a stated shape write last."""
    shapes = {}
    for op in init_net.Proto().op:
        if op.type.endswith("Fill") and op.output:
            shape = next((list(arg.ints) or [arg.i] * arg.HasField("i") for arg in op.arg if arg.name == "shape"), None)
            shapes[op.output[0]] = shape
    return {name: shape for name, shape in shapes.items() if shape is not None}


def join(init_net: core.Net, net: core.Net, name: str) -> core.Net:
    """Both nets in one, with a mark on each operator of the first."""
    joined = init_net.Clone(name)
    for op in joined.Proto().op:
        op.debug_info += _INIT_MARK
    if net.Proto().HasField("type"):
        joined.Proto().type = net.Proto().type
    return joined.AppendNet(net)


def split(net: core.Net) -> tuple[core.Net, core.Net]:
    """The init net and the net that `join` made one."""
    is_init = [op.debug_info.endswith(_INIT_MARK) for op in net.Proto().op]
    init_net, main_net = (
        net.Clone(net.Name() + suffix, op_id_mask=[i for i, mark in enumerate(is_init) if mark == wanted],
                  update_external_list=True)
        for suffix, wanted in (("_init", True), ("_main", False))
    )  # fmt: skip
    return init_net, main_net


def ExtractPredictorNet(
    net_proto: NetDef,
    input_blobs: Iterable[Any],
    output_blobs: Iterable[Any],
    device: DeviceOption | None = None,
    renames: Mapping[str, str] | None = None,
    disabled_inputs: Iterable[Any] | None = None,
) -> tuple[core.Net, list[str]]:
    """The operators of a test net that lead from `input_blobs` to `output_blobs`, and the other blobs that they read.

    The latter are the parameters to export. `renames` renames blobs, and `disabled_inputs` are dropped as inputs.
    """
    inputs, outputs = [str(blob) for blob in input_blobs], [str(blob) for blob in output_blobs]
    disabled = {str(blob) for blob in disabled_inputs or ()}
    names = {str(old): str(new) for old, new in (renames or {}).items()}
    operators = _between(net_proto, inputs, outputs, disabled)

    proto, defined, parameters = NetDef(name=net_proto.name + "_predict"), set(inputs), []
    for op in map(copy.deepcopy, operators):
        reads = [name for name in op.input if name not in disabled]
        parameters += [name for name in dict.fromkeys(reads) if name not in defined]
        defined.update(reads, op.output)
        op.input[:] = reads
        rename_blobs(op, names)
        for each in _with_nested(op) if device is not None else ():
            each.device_option.CopyFrom(device)
        proto.op.append(op)
    proto.external_input.extend(names.get(name, name) for name in [*inputs, *parameters])
    proto.external_output.extend(names.get(name, name) for name in outputs)
    return core.Net(proto, inplace=True), [names.get(name, name) for name in parameters]


def _with_nested(op: OperatorDef) -> list[OperatorDef]:
    return [op, *(each for arg in op.arg if arg.HasField("n") for inner in arg.n.op for each in _with_nested(inner))]


def _between(net: NetDef, inputs: list[str], outputs: list[str], disabled: set[str]) -> list[OperatorDef]:
    start = next((place for place, op in enumerate(net.op) if not set(inputs).isdisjoint(op.input)), None)
    if start is None:
        raise ModelError(f"No operator of {net.name!r} reads any of the inputs {inputs}.")
    usable = [
        op
        for place, op in enumerate(net.op)
        if op.role == core.Role.FORWARD and (place >= start or set(inputs).isdisjoint(op.output))
    ]
    accesses = (([name for name in op.input if name not in disabled], op.output) for op in usable)
    kept = [usable[place] for place in needed_places(accesses, outputs)]
    if bad := next((x for op in kept for x in _with_nested(op) if not arguments_of(x).get("is_test", True)), None):
        raise ModelError(
            f"The {bad.type} that writes {bad.output[0]!r} has is_test=0. Extract from a net built for testing."
        )
    if missing := [name for name in outputs if not any(name in op.output for op in kept)]:
        raise ModelError(f"No operator of {net.name!r} writes the outputs {missing}.")
    return kept

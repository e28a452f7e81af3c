"""What the nets of a model file may do: compute, and no more."""

from __future__ import annotations

from collections.abc import Iterable

from netbuilder.errors import ArgumentError
from netbuilder.proto.caffe2_pb2 import NetDef, OperatorDef
from netbuilder.proto.values import arguments_of, nested_operators

FILE_OPERATORS = frozenset({"Checkpoint", "CreateDB", "DBExists", "Load", "Save", "Snapshot"})
_OUTWARD = FILE_OPERATORS | {"CreateBlobsQueue", "ImageInput", "Python", "TensorProtosDBInput"}


def prints_to_file(op: OperatorDef) -> bool:
    return any(arg.name == "to_file" for arg in op.arg) and bool(arguments_of(op)["to_file"])


def require_self_contained(nets: Iterable[NetDef], reader: str | None = None) -> None:
    """Refuse operators that came from a file and reach files or code. `Load` may read the blob `reader`.

    An operator that this program recorded has a location, and is trusted.
    """
    for op in (each for net in nets for outer in net.op for each in (outer, *nested_operators(outer))):
        if not op.location and _reaches_out(op, reader):
            raise ArgumentError(
                f"The model has the operator {op.type}, which reaches files or code outside the model. "
                "If you trust it, run its nets yourself with workspace.RunNetOnce."
            )


def _reaches_out(op: OperatorDef, reader: str | None) -> bool:
    names = {arg.name for arg in op.arg}
    if reader in op.output:
        return True
    if op.type == "Load" and op.input == [reader] and "load_all" not in names:
        return False
    return op.type in _OUTWARD or prints_to_file(op)

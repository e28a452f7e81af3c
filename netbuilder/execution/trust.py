"""What the nets of a model file may do: compute, and no more."""

from __future__ import annotations

import warnings
from collections.abc import Iterable

from netbuilder.errors import ArgumentError, NetBuilderWarning
from netbuilder.ops import derived, registry
from netbuilder.proto.caffe2_pb2 import NetDef, OperatorDef
from netbuilder.proto.values import arguments_of, nested_operators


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


def without_file_access(operators: Iterable[OperatorDef], path: str) -> list[OperatorDef]:
    """A net from a file must not reach other files: whoever wrote it chose their names."""
    kept = []
    for op in operators:
        if any(map(_reaches_files, (op, *nested_operators(op)))):
            message = f"The net in {path!r} has a {op.type} operator that reads or writes files. It is left out."
            warnings.warn(message, NetBuilderWarning, stacklevel=4)
        else:
            kept.append(op)
    return kept


def _reach(op: OperatorDef) -> str | None:
    """That of a gradient is its forward operator's."""
    schema = registry.find(op.type.removesuffix(derived.SUFFIX))
    return None if schema is None else schema.reaches


def _reaches_files(op: OperatorDef) -> bool:
    prints_to_file = any(arg.name == "to_file" for arg in op.arg) and bool(arguments_of(op)["to_file"])
    return prints_to_file or _reach(op) == "files"


def _reaches_out(op: OperatorDef, reader: str | None) -> bool:
    if reader in op.output:
        return True
    if op.type == "Load" and op.input == [reader] and all(arg.name != "load_all" for arg in op.arg):
        return False
    return _reach(op) is not None or _reaches_files(op)

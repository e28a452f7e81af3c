"""For hand-written gradient rules that record If operators. Derived gradients need none of this."""

from __future__ import annotations

from typing import Any

from netbuilder.proto.caffe2_pb2 import OperatorDef

__all__ = ["disambiguate_grad_if_op_output"]


def disambiguate_grad_if_op_output(grad_op: OperatorDef, idx: int, new_grad_output: Any) -> None:
    """Rename output `idx` of an If operator, and the blob in its branches from its first write on."""
    old, new = grad_op.output[idx], str(new_grad_output)
    grad_op.output[idx] = new
    for branch in (argument.n for argument in grad_op.arg if argument.HasField("n")):
        is_written = False
        for op in branch.op:
            for blobs in (op.input, op.output) if is_written else (op.output,):
                blobs[:] = [new if name == old else name for name in blobs]
            is_written = is_written or new in op.output

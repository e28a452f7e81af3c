"""Records If and While operators around nested nets. Of what those write, only blobs of the outer scope are kept."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Any

from netbuilder import core
from netbuilder.core import BlobReference, Net
from netbuilder.core.gradient_rules import differentiable_inputs
from netbuilder.errors import UsageError, did_you_mean
from netbuilder.graph import NoGradientError
from netbuilder.proto.caffe2_pb2 import OperatorDef

__all__ = ["add_if_op", "add_while_op", "get_external_blob_names"]


def reference(blob: Any) -> Any:
    """A blob under its full name, so that it means the same in any name scope. None stays None."""
    return blob if blob is None or isinstance(blob, BlobReference) else core.ScopedBlobReference(blob)


def reads_and_writes(net: Net) -> tuple[list[str], list[str]]:
    """The blobs that a net reads before it writes them, and those that it writes, each in the order of first use."""
    reads: dict[str, None] = {}
    writes: dict[str, None] = {}
    for op in net.Proto().op:
        reads.update((name, None) for name in op.input if name not in writes)
        writes.update(dict.fromkeys(op.output))
    return list(reads), list(writes)


def places_without_gradient(inputs: Sequence[str], nets: Iterable[Net], passed_on: Collection[str] = ()) -> list[int]:
    """Those of `inputs` that no operator of `nets` passes a gradient to, unless they may be `passed_on` unchanged."""
    reached = {op.input[place] for net in nets for op in net.Proto().op for place in _places_with_gradient(op)}
    return [place for place, name in enumerate(inputs) if name not in reached and name not in passed_on]


def _places_with_gradient(op: OperatorDef) -> Iterable[int]:
    try:
        return differentiable_inputs(op)
    except NoGradientError:  # It is reported if a gradient ever gets there.
        return range(len(op.input))


def get_external_blob_names(net: Net, lexical_scope: Iterable[Any]) -> tuple[list[str], list[str]]:
    """The blobs of the outer scope that `net` reads, and those that it writes. It may read no others from outside."""
    outer = {str(blob) for blob in lexical_scope}
    reads, writes = reads_and_writes(net)
    for name in reads:
        if name not in outer:
            reader = next(op for op in net.Proto().op if name in op.input)
            raise UsageError(
                f"Input blob {name} is undefined: {reader.type} ({reader.location}) reads it inside a block. List it "
                f"in external_blobs, or in the NetBuilder's initial_scope.{did_you_mean(name, outer)}"
            )
    return reads, [name for name in writes if name in outer]


def add_if_op(
    if_net: Net, cond_blob: Any, lexical_scope: Iterable[Any], then_net: Net, else_net: Net | None = None
) -> None:
    """Add to `if_net` an operator that runs `then_net` if `cond_blob` holds, and else `else_net`."""
    outer = list(lexical_scope)
    then_reads, then_writes = get_external_blob_names(then_net, outer)
    else_reads, else_writes = ([], []) if else_net is None else get_external_blob_names(else_net, outer)
    writes = then_writes + else_writes
    passed_on = [name for name in writes if name not in then_writes or name not in else_writes]
    reads = [str(cond_blob), *then_reads, *else_reads]
    _record(if_net, "If", reads, writes, passed_on, then_net=then_net, else_net=else_net)


def add_while_op(
    while_net: Net,
    cond_blob: Any,
    lexical_scope: Iterable[Any],
    loop_body_net: Net,
    condition_body_net: Net | None = None,
) -> None:
    """Add to `while_net` an operator that runs `loop_body_net` while `cond_blob` holds.

    `condition_body_net` computes `cond_blob` before each test. Without it, the body has to.
    """
    condition = str(cond_blob)
    outer = [*lexical_scope, condition]
    body_reads, body_writes = get_external_blob_names(loop_body_net, outer)
    reads, writes = ([], []) if condition_body_net is None else get_external_blob_names(condition_body_net, outer)
    if condition not in (body_writes if condition_body_net is None else writes):
        culprit = "body" if condition_body_net is None else "condition"
        raise UsageError(f"The {culprit} of a loop must write its condition {condition!r}, or the loop cannot end.")
    if condition in writes and condition not in reads:
        while_net.ConstantFill([], BlobReference(condition), value=False, dtype=core.DataType.BOOL)
    inputs = [condition, *reads, *(name for name in body_reads if name not in writes)]
    passed_on = [name for name in body_writes if name not in writes]
    nets = {"loop_net": loop_body_net, "cond_net": condition_body_net}
    _record(while_net, "While", inputs, body_writes + writes, passed_on, **nets)


def _record(
    net: Net, op_type: str, reads: list[str], writes: list[str], passed_on: list[str], **nested: Net | None
) -> None:
    """`passed_on` are the outputs that may keep their values, which makes them inputs as well."""
    inputs = list(dict.fromkeys(reads + passed_on))
    no_gradient = places_without_gradient(inputs, filter(None, nested.values()), passed_on)
    blobs = ([BlobReference(name) for name in names] for names in (inputs, dict.fromkeys(writes)))
    getattr(net, op_type)(*blobs, **nested, no_gradient=no_gradient or None, own_scope=True)

"""Copies of nets, with blobs renamed and operators left out."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from netbuilder.core import dag
from netbuilder.errors import MissingBlobError, UsageError, did_you_mean
from netbuilder.ops.recurrent import BLOB_ARGUMENTS
from netbuilder.proto.caffe2_pb2 import NetDef, OperatorDef
from netbuilder.proto.values import make_argument, value_of

RemapFunctions = Mapping[str, Callable[[OperatorDef, str, dict[str, str]], Any]]


def rename_blobs(op: OperatorDef, names: Mapping[str, str]) -> None:
    """Rename an operator's blobs in place, those of its nested nets too."""
    for blobs in (op.input, op.output, op.control_input):
        blobs[:] = [names.get(name, name) for name in blobs]
    for argument in op.arg:
        if op.type.startswith("RecurrentNetwork") and argument.name in BLOB_ARGUMENTS:
            value = value_of(argument)
            renamed = names.get(value, value) if isinstance(value, str) else [names.get(name, name) for name in value]
            argument.CopyFrom(make_argument(argument.name, renamed))
        for nested in [argument.n, *argument.nets] if argument.HasField("n") else argument.nets:
            for inner in nested.op:
                rename_blobs(inner, names)
            _rename_externals(nested, names)


def _rename_externals(proto: NetDef, names: Mapping[str, str]) -> None:
    for blobs in (proto.external_input, proto.external_output):
        blobs[:] = [names.get(name, name) for name in blobs]


def clone(
    source: NetDef, name: str, names: dict[str, str], kept: Iterable[int] | None, remap_funcs: RemapFunctions | None
) -> NetDef:
    proto = NetDef(**{field.name: value for field, value in source.present_fields() if field.name != "op"})
    proto.name = name
    proto.op.extend(source.op if kept is None else (source.op[index] for index in kept))
    for op in proto.op if names or remap_funcs else ():
        rename_blobs(op, names)
        if remap_funcs and op.type in remap_funcs:
            remap_funcs[op.type](op, name + "/" if name else "", names)
    _rename_externals(proto, names)
    return proto


def derive_externals(proto: NetDef) -> None:
    """List as inputs the blobs that are read first, and as outputs those whose last value nothing reads."""
    final: dict[str, int] = {}
    ssa = dag.versioned(proto.op, final)
    read = dict.fromkeys(value for reads, _ in ssa for value in reads)
    proto.external_input[:] = [name for name, version in read if version == 0]
    proto.external_output[:] = [name for name, version in final.items() if (name, version) not in read]


def clone_partial(
    source: NetDef, name: str, inputs: dict[str, str], outputs: list[str], remap_funcs: RemapFunctions | None
) -> NetDef:
    ssa, versions = dag.get_ssa(source)
    for blob in [*inputs, *outputs]:
        if blob not in versions:
            raise MissingBlobError(f"The net {source.name!r} has no blob {blob!r}.{did_you_mean(blob, versions)}")
    kept = dag.get_op_ids_in_path(ssa, versions, inputs, outputs)
    written = {value for index in kept for value in ssa[index][1]}
    if clash := [blob for blob in inputs if (blob, versions[blob]) in written]:
        raise UsageError(f"The clone would compute its own inputs {clash}. Leave them out of `inputs`.")
    if unused := set(dag.get_op_ids_in_path(ssa, versions, [], inputs)) & set(kept):
        raise UsageError(f"Operator {min(unused)} is needed both before and after the inputs. Name more inputs.")
    names = {blob: f"{name}/{blob}" if name else blob for blob, _ in written} | inputs
    proto = clone(source, name, names, kept, remap_funcs)
    free = dict.fromkeys(value[0] for index in kept for value in ssa[index][0] if value not in written)
    proto.external_input[:] = dict.fromkeys([*inputs.values(), *(names.get(blob, blob) for blob in free)])
    proto.external_output[:] = [names.get(blob, blob) for blob in outputs]
    return proto

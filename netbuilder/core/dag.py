"""The data flow of a list of operators. Each write makes a new version of its blob, so the flow has no cycle."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from netbuilder.proto.caffe2_pb2 import NetDef, OperatorDef
from netbuilder.proto.dependencies import dependency_graph, needed_places

if TYPE_CHECKING:
    import networkx as nx

Value = tuple[str, int]
"""A blob's name and version. Version 0 is what the blob held before the first operator."""
Ssa = list[tuple[list[Value], list[Value]]]


def versioned(operators: Iterable[OperatorDef], versions: dict[str, int]) -> Ssa:
    """What each operator reads and writes. `versions` ends up with the last version of every blob."""
    ssa = []
    for op in operators:
        reads = [(name, versions.setdefault(name, 0)) for name in op.input]
        writes = []
        for name in op.output:
            versions[name] = versions.get(name, 0) + 1
            writes.append((name, versions[name]))
        ssa.append((reads, writes))
    return ssa


def build_graph(operators: Sequence[OperatorDef]) -> nx.DiGraph:
    """The graph that `Net.graph` describes."""
    graph = dependency_graph((op.input, op.output) for op in operators)
    for index, (op, (reads, writes)) in enumerate(zip(operators, versioned(operators, {}), strict=True)):
        graph.add_node(index, op=op, type=op.type, reads=reads, writes=writes)
        for _, _, edge in graph.in_edges(index, data=True):
            edge["blobs"] = [(name, dict(reads)[name]) for name in edge.pop("names")]
    return graph


def get_ssa(net: Any, blob_versions: dict[str, int] | None = None) -> tuple[Ssa, dict[str, int]]:
    """The versioned reads and writes of each operator of a net, or of a list of nets, and the final versions."""
    versions = {} if blob_versions is None else blob_versions
    ssa: Ssa = []
    for each in net if isinstance(net, list) else [net]:
        proto = each if isinstance(each, NetDef) else each.Proto()
        for name in proto.external_input:
            versions.setdefault(name, 0)
        ssa += versioned(proto.op, versions)
    return ssa, versions


def get_undefined_blobs(ssa: Ssa) -> set[str]:
    """The blobs that are read before any operator writes them."""
    return {name for reads, _ in ssa for name, version in reads if version == 0}


def get_output_producers(ssa: Ssa) -> dict[Value, int]:
    """The index of the operator that writes each version."""
    return {value: index for index, (_, writes) in enumerate(ssa) for value in writes}


def get_op_ids_in_path(
    ssa: Ssa, blob_versions: Mapping[str, int], inputs: Iterable[Any], outputs: Iterable[Any]
) -> list[int]:
    """The operators that compute the final `outputs`, given the final `inputs`."""
    given, wanted = ([repr((str(blob), blob_versions[str(blob)])) for blob in blobs] for blobs in (inputs, outputs))
    accesses = ((list(map(repr, reads)), list(map(repr, writes))) for reads, writes in ssa)
    return needed_places(accesses, wanted, given=given)

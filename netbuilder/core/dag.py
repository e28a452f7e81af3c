"""The data flow of a list of operators. Each write makes a new version of its blob, so the flow has no cycle."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from netbuilder.proto.caffe2_pb2 import NetDef, OperatorDef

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
    import networkx as nx  # It takes a tenth of a second to load, and running a net does not need it.

    ssa = versioned(operators, {})
    producers = get_output_producers(ssa)
    graph = nx.DiGraph()
    for index, (op, (reads, writes)) in enumerate(zip(operators, ssa, strict=True)):
        graph.add_node(index, op=op, type=op.type, reads=reads, writes=writes)
        for value in dict.fromkeys(reads):
            if value in producers:
                graph.add_edge(producers[value], index)
                graph.edges[producers[value], index].setdefault("blobs", []).append(value)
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
    given = {(str(blob), blob_versions[str(blob)]) for blob in inputs}
    needed = {(str(blob), blob_versions[str(blob)]) for blob in outputs} - given
    path = []
    for index in reversed(range(len(ssa))):
        reads, writes = ssa[index]
        if not needed.isdisjoint(writes):
            path.append(index)
            needed.update(value for value in reads if value not in given)
    return path[::-1]

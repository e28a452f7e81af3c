"""What depends on what, among operators that read and write blobs by name. Every layer asks here."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import networkx as nx

Access = tuple[Sequence[str], Sequence[str]]
"""The blobs that one operator reads, and those that it writes."""

_GOAL = -1


def dependency_graph(accesses: Iterable[Access]) -> nx.DiGraph:
    """A node for each operator's place, and an edge from the latest writer of each blob to its reader.

    An edge's "names" are the blobs that it carries. `graph.graph["writers"]` has the last writer of each blob.
    """
    import networkx as nx  # It is slow to load, and running a net in a workspace does not need it.

    writers: dict[str, int] = {}
    edges: dict[tuple[int, int], list[str]] = defaultdict(list)
    place = -1
    for place, (reads, writes) in enumerate(accesses):
        for name in reads:
            if name in writers and name not in (names := edges[writers[name], place]):
                names.append(name)
        for name in writes:
            writers[name] = place
    graph = nx.DiGraph(writers=writers)
    graph.add_nodes_from(range(place + 1))
    graph.add_edges_from([(writer, reader, {"names": names}) for (writer, reader), names in edges.items()])
    return graph


def needed_places(
    accesses: Iterable[Access], wanted: Iterable[str], also: Iterable[int] = (), given: Collection[str] = ()
) -> list[int]:
    """In order, the operators that the final values of `wanted` need, and those at `also` with all that they need.

    The final values of `given` are at hand, so nothing is needed for their sake.
    """
    import networkx as nx

    graph = dependency_graph(accesses)
    writers = graph.graph["writers"]
    for writer in {writers[name] for name in given if name in writers}:
        at_hand = {name for name in given if writers.get(name) == writer}
        edges = graph.out_edges(writer, data="names")
        graph.remove_edges_from([edge for edge in edges if at_hand.issuperset(edge[2])])
    goals = [*also, *(writers[name] for name in wanted if name in writers and name not in given)]
    graph.add_node(_GOAL)
    graph.add_edges_from((goal, _GOAL) for goal in goals)
    return sorted(nx.ancestors(graph, _GOAL))

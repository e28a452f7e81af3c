"""Draw a model, a net or a plan as a pydot graph, with parameters coloured by optimizer.

This needs the `plot` extra, and Graphviz to turn a graph into a picture (`graph.write_svg(path)`). In a notebook, a
model shows itself without either.
"""

from __future__ import annotations

import json
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from netbuilder import core
from netbuilder.core.dag import build_graph
from netbuilder.errors import NetBuilderWarning, require
from netbuilder.model_helper import ModelHelper
from netbuilder.modeling.notebook import parameter_colours
from netbuilder.proto.caffe2_pb2 import NetDef, OperatorDef, PlanDef

__all__ = [
    "BLOB_STYLE",
    "OP_STYLE",
    "GetBlobNodeProducer",
    "GetGraphInJson",
    "GetGraphPngSafe",
    "GetOpNodeProducer",
    "GetOperatorMapForPlan",
    "GetPlanGraph",
    "GetPydotGraph",
    "GetPydotGraphMinimal",
]

OP_STYLE = {"shape": "box", "style": "filled,rounded", "fillcolor": "#f4f4f4"}
BLOB_STYLE = {"shape": "ellipse"}

Drawable = ModelHelper | core.Net | NetDef | Iterable[OperatorDef]


def GetOpNodeProducer(append_output: bool, **kwargs: Any) -> Callable[[OperatorDef, int], Any]:
    """A function `(op, op_id) -> pydot.Node`. `kwargs` are Graphviz attributes."""

    def produce(op: OperatorDef, op_id: int) -> Any:
        title = f"{op.name}/{op.type}" if op.name else op.type
        lines = [f"{title} (op#{op_id})", *(op.output if append_output else ())]
        return _pydot().Node(f"op{op_id}", label=_quoted(*lines), **kwargs)

    return produce


def GetBlobNodeProducer(**kwargs: Any) -> Callable[..., Any]:
    """A function `(node_name, label) -> pydot.Node`. `kwargs` are Graphviz attributes."""
    return lambda node_name, label: _pydot().Node(node_name, label=label, **kwargs)


def GetPydotGraph(
    operators_or_net: Drawable,
    name: str | None = None,
    rankdir: str = "LR",
    op_node_producer: Callable[[OperatorDef, int], Any] | None = None,
    blob_node_producer: Callable[..., Any] | None = None,
) -> Any:
    """A graph with a node for each operator, and one for each value that a blob takes."""
    operators, graph, colours = _begin(operators_or_net, name, rankdir)
    op_node = op_node_producer or GetOpNodeProducer(False, **OP_STYLE)
    blob_node = blob_node_producer or GetBlobNodeProducer(**BLOB_STYLE)
    latest: dict[str, Any] = {}

    def new_value(blob: str, node_name: str) -> Any:
        latest[blob] = node = blob_node(node_name, label=_quoted(blob))
        if blob in colours:
            _colour(node, blob, *colours[blob])
        graph.add_node(node)
        return node

    for op_id, op in enumerate(operators):
        node = op_node(op, op_id)
        graph.add_node(node)
        for place, blob in enumerate(op.input):
            graph.add_edge(_pydot().Edge(latest.get(blob) or new_value(blob, f"in{op_id}_{place}"), node))
        for place, blob in enumerate(op.output):
            graph.add_edge(_pydot().Edge(node, new_value(blob, f"out{op_id}_{place}")))
    return graph


def GetPydotGraphMinimal(
    operators_or_net: Drawable,
    name: str | None = None,
    rankdir: str = "LR",
    minimal_dependency: bool = False,
    op_node_producer: Callable[[OperatorDef, int], Any] | None = None,
) -> Any:
    """A graph of the operators and the parameters. `minimal_dependency` drops edges that a longer path implies."""
    import networkx as nx

    operators, graph, colours = _begin(operators_or_net, name, rankdir)
    op_node = op_node_producer or GetOpNodeProducer(False, **OP_STYLE)
    nodes, shown = [op_node(op, op_id) for op_id, op in enumerate(operators)], set()
    for op, node in zip(operators, nodes, strict=True):
        graph.add_node(node)
        for blob in op.input:
            if blob in colours and blob not in shown:
                shown.add(blob)
                parameter = _colour(_pydot().Node(f"parameter{len(shown)}", **BLOB_STYLE), blob, *colours[blob])
                graph.add_node(parameter)
                graph.add_edge(_pydot().Edge(parameter, node))
    dag = build_graph(operators)
    for source, target in (nx.transitive_reduction(dag) if minimal_dependency else dag).edges:
        graph.add_edge(_pydot().Edge(nodes[source], nodes[target]))
    return graph


def GetOperatorMapForPlan(plan_def: PlanDef) -> dict[str, Sequence[OperatorDef]]:
    """The operators of each net of a plan, under `<plan>_<net>`."""
    return {f"{plan_def.name}_{net.name or f'network_{place}'}": net.op for place, net in enumerate(plan_def.network)}


def GetPlanGraph(plan_def: PlanDef, name: str | None = None, rankdir: str = "TB") -> Any:
    """A graph of a plan's steps. Solid edges lead to what runs next, and dashed ones to what a step contains."""
    pydot = _pydot()
    graph = pydot.Dot(_quoted(name or plan_def.name or "plan"), graph_type="digraph", rankdir=rankdir)

    def add(label: str, after: Any, inside: Any, **style: str) -> Any:
        node = pydot.Node(f"step{len(graph.get_nodes())}", label=_quoted(label), **style)
        graph.add_node(node)
        if after or inside:
            graph.add_edge(pydot.Edge(after or inside, node, style="solid" if after else "dashed"))
        return node

    def add_steps(steps: Iterable[Any], parent: Any, concurrent: bool) -> None:
        previous = None
        for step in steps:
            repeats = f" x {step.num_iter}" if step.num_iter > 1 else ""
            previous, net_node = add(step.name + repeats, None if concurrent else previous, parent, **OP_STYLE), None
            for net in step.network:
                net_node = add(net, net_node, previous, **BLOB_STYLE)
            add_steps(step.substep, previous, step.concurrent_substeps)

    add_steps(plan_def.execution_step, None, False)
    return graph


def GetGraphInJson(operators_or_net: Drawable, output_filepath: str) -> None:
    """Write the nodes and edges of `GetPydotGraph` as JSON. It needs no extra."""
    nodes: list[dict[str, Any]] = []
    edges, latest = [], {}

    def add(label: str, kind: str, **more: Any) -> int:
        nodes.append({"id": len(nodes), "label": label, "type": kind, **more})
        return len(nodes) - 1

    for op_id, op in enumerate(_operators(operators_or_net)):
        node = add(op.type, "op", op_id=op_id)
        for blob in op.input:
            if blob not in latest:
                latest[blob] = add(blob, "blob")
            edges.append({"source": latest[blob], "target": node})
        for blob in op.output:
            latest[blob] = add(blob, "blob")
            edges.append({"source": node, "target": latest[blob]})
    with open(output_filepath, "w", encoding="utf-8") as file:
        json.dump({"nodes": nodes, "edges": edges}, file)


def GetGraphPngSafe(func: Callable[..., Any], *args: Any, **kwargs: Any) -> bytes:
    """`func(*args, **kwargs).create_png()`; if pydot or Graphviz is missing or fails, a warning and no bytes."""
    try:
        return func(*args, **kwargs).create_png()
    except (ImportError, OSError, AssertionError) as error:
        warnings.warn(f"The graph was not drawn: {error}", NetBuilderWarning, stacklevel=2)
        return b""


def _pydot() -> Any:
    return require("pydot", "plot")


def _operators(source: Drawable) -> list[OperatorDef]:
    proto = source.Proto() if isinstance(source, ModelHelper | core.Net) else source
    return list(proto.op if isinstance(proto, NetDef) else proto)


def _begin(source: Drawable, name: str | None, rankdir: str) -> tuple[list[OperatorDef], Any, dict[str, Any]]:
    """The operators, an empty graph, and the colours of the parameters if `source` knows its model."""
    net = source.net if isinstance(source, ModelHelper) else source
    title = name or (net.Name() if isinstance(net, core.Net) else getattr(net, "name", "")) or "unnamed"
    graph = _pydot().Dot(_quoted(title), graph_type="digraph", rankdir=rankdir)
    return _operators(net), graph, parameter_colours(net) if isinstance(net, core.Net) else {}


def _colour(node: Any, blob: str, colour: str, optimizer: str) -> Any:
    node.set("style", "filled")
    node.set("fillcolor", colour)
    node.set("label", _quoted(blob, optimizer))
    return node


def _quoted(*lines: str) -> str:
    """A label in Graphviz's syntax, whatever characters the names hold."""
    return '"' + "\\n".join(line.replace("\\", "\\\\").replace('"', '\\"') for line in lines) + '"'

"""A program: blocks of operators, of which the first runs and may refer to the others by number."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from netbuilder import net_drawer
from netbuilder.errors import require
from netbuilder.proto import arguments_of
from netbuilder.proto.caffe2_pb2 import NetDef, OperatorDef

_BLOCK_SUFFIX = "_block"
_LONGEST_ARGUMENT = 200


@dataclass(frozen=True, repr=False)
class Program:
    """Print it, or `draw` it. An argument such as `optimize_block=1` stands for `blocks[1]` of this same program."""

    name: str
    blocks: list[NetDef]

    def __repr__(self) -> str:
        lines = [f"program {self.name}"]
        for number, block in enumerate(self.blocks):
            lines += [f"  block {number}: {block.name}", *(f"    {describe(op)}" for op in block.op)]
        return "\n".join(lines)

    def draw(self, rankdir: str = "LR") -> Any:
        """A pydot graph with a box for each block. Needs the `plot` extra; Graphviz makes `.write_svg(path)` work."""
        pydot = require("pydot", "plot")
        graph = pydot.Dot("program", graph_type="digraph", rankdir=rankdir, compound="true")
        for number, block in enumerate(self.blocks):
            drawn, box = (
                net_drawer.GetPydotGraph(block),
                pydot.Cluster(str(number), label=f'"block {number}: {block.name}"'),
            )
            for node in drawn.get_nodes():
                box.add_node(pydot.Node(f"b{number}{node.get_name()}", **node.get_attributes()))
            for edge in drawn.get_edges():
                box.add_edge(pydot.Edge(f"b{number}{edge.get_source()}", f"b{number}{edge.get_destination()}"))
            graph.add_subgraph(box)
            for place, op in enumerate(block.op):
                for target in (arg.i for arg in op.arg if arg.name.endswith(_BLOCK_SUFFIX) and self.blocks[arg.i].op):
                    edge = pydot.Edge(f"b{number}op{place}", f"b{target}op0", lhead=f"cluster_{target}", style="dashed")
                    graph.add_edge(edge)
        return graph


def block_of(name: str, operators: Iterable[OperatorDef]) -> NetDef:
    block = NetDef(name=name)
    block.op.extend(operators)
    return block


def describe(op: OperatorDef, renamed: Mapping[str, str] = {}) -> str:
    """One line, as in `y = FC(x, w, b, axis=1)`."""
    shown = {name: value for name, value in arguments_of(op).items() if not name.startswith("derived_")}
    inputs, outputs = ([renamed.get(name, name) for name in names] for names in (op.input, op.output))
    listed = ", ".join([*inputs, *(f"{name}={_short(value)}" for name, value in shown.items())])
    return f"{', '.join(outputs)}{' = ' if outputs else ''}{op.type}({listed})"


def _short(value: Any) -> str:
    if isinstance(value, NetDef):
        return f"<net {value.name}>"
    if isinstance(value, float):
        return str(np.float32(value))
    text = " ".join(repr(value).split())
    return text if len(text) <= _LONGEST_ARGUMENT else text[:_LONGEST_ARGUMENT] + "..."

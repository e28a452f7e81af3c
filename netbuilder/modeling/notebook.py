"""A model as HTML: its graph and its table, with parameters coloured by optimizer. It needs no other program."""

from __future__ import annotations

import itertools
from html import escape
from typing import TYPE_CHECKING

from netbuilder import core
from netbuilder.modeling.summary import HEADER, PARAMETERS_ATTRIBUTE, parameter_rows

if TYPE_CHECKING:
    from netbuilder.model_helper import ModelHelper

# Light enough for black text, and told apart by most colour-blind readers.
_PALETTE = ("#77aadd", "#ee8866", "#eedd88", "#44bb99", "#ffaabb", "#99ddff", "#bbcc33", "#aaaa00")
_FROZEN, _UNCHOSEN = "#dddddd", "#ffffff"
_MOST_OPERATORS = 400
_LINE, _CHARACTER, _GAP = 16, 7, 22


def parameter_colours(net: core.Net) -> dict[str, tuple[str, str]]:
    """For each parameter of the model that owns `net`, its optimizer's colour and description."""
    palette, by_optimizer, colours = itertools.cycle(_PALETTE), {}, {}
    for infos, fallbacks in net.get_attributes(PARAMETERS_ATTRIBUTE):
        for name, info in infos.items():
            optimizer = info.optimizer or fallbacks.get(name)
            if optimizer is None:
                colours[name] = _UNCHOSEN, "(computed)" if info.is_computed else "(fallback)"
                continue
            if id(optimizer) not in by_optimizer:
                by_optimizer[id(optimizer)] = _FROZEN if getattr(optimizer, "frozen", False) else next(palette)
            colours[name] = by_optimizer[id(optimizer)], repr(optimizer)
    return colours


def model_html(model: ModelHelper) -> str:
    """The forward graph beside the table of parameters."""
    colours = parameter_colours(model.net)
    rows = ["".join(f'<th style="text-align:left">{title}</th>' for title in HEADER)]
    for name, shape, tags, optimizer, location in parameter_rows(model):
        chip = f'<span style="color:{colours.get(name, (_UNCHOSEN,))[0]}">&#9632;</span> {escape(optimizer)}'
        cells = escape(name), shape, escape(tags), chip, escape(location)
        rows.append("".join(f'<td style="text-align:left">{cell}</td>' for cell in cells))
    table = f"<table><caption>{escape(model.name)}</caption>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"
    picture = f'<div style="max-height:40em;overflow:auto">{_forward_svg(model.net, colours)}</div>'
    return f'<div style="display:flex;flex-wrap:wrap;gap:2em;align-items:flex-start">{picture}{table}</div>'


def _forward_svg(net: core.Net, colours: dict[str, tuple[str, str]]) -> str:
    """One box for each forward operator, in rows by depth. An edge that skips rows bows out to the right."""
    import networkx as nx

    graph = net.graph.subgraph(node for node, op in net.graph.nodes(data="op") if op.role == core.Role.FORWARD)
    if len(graph) > _MOST_OPERATORS:
        return f"{len(graph):,} operators: too many to show here. Draw them with netbuilder.net_drawer."
    shapes, ports, top, right = [], {}, 2, 0
    for depth, generation in enumerate(nx.topological_generations(graph)):
        left, tallest = 2, 0
        for node in sorted(generation):
            op = graph.nodes[node]["op"]
            lines = [(f"{op.type}: {op.output[0]}" if op.output else op.type, "#f4f4f4")]
            lines += [(name, colours[name][0]) for name in op.input if name in colours]
            width, height = _CHARACTER * max(len(text) for text, _ in lines) + 12, _LINE * len(lines)
            shapes += [_strip(left, top + _LINE * place, width, *line) for place, line in enumerate(lines)]
            ports[node] = depth, left + 30, left + width, top, top + height
            left, tallest = left + width + _GAP, max(tallest, height)
        top, right = top + tallest + _GAP, max(right, left)
    edges = []
    for source, target in graph.edges:
        (upper, x1, side1, _, y1), (lower, x2, side2, y2, _) = ports[source], ports[target]
        bow = f"M{side1},{y1} C{right + _GAP},{y1} {right + _GAP},{y2} {side2},{y2}"
        path = f"M{x1},{y1} L{x2},{y2}" if lower == upper + 1 else bow
        edges.append(f'<path d="{path}" fill="none" stroke="#888"/>')
    frame = f'width="{right + _GAP}" height="{top}" font-family="monospace" font-size="11"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>{"".join(edges + shapes)}</svg>'


def _strip(left: int, top: int, width: int, text: str, colour: str) -> str:
    box = f'<rect x="{left}" y="{top}" width="{width}" height="{_LINE}" fill="{colour}" stroke="#888"/>'
    return f'{box}<text x="{left + 6}" y="{top + _LINE - 4}" fill="black">{escape(text)}</text>'

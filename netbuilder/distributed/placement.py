"""Which server holds which rows of each parameter."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

LEAST_SPLIT = 1 << 16
"""A dense parameter with fewer elements is not worth the messages."""


class Piece(NamedTuple):
    """The rows from `start` up to `stop` of a parameter, and the server that holds them."""

    server: int
    start: int
    stop: int

    @property
    def rows(self) -> slice:
        return slice(self.start, self.stop)


def place(
    shapes: Mapping[str, tuple[int, ...]], divisible: Collection[str], tables: Collection[str], servers: int
) -> dict[str, list[Piece]]:
    """Tables are cut evenly, since only some of their rows move. The rest is balanced by size.

    Whole parameters go first, the largest to the emptiest server. Then the divisible ones fill up what is uneven.
    """
    sizes = {name: math.prod(shape) for name, shape in shapes.items()}
    cut = {name for name in divisible if shapes[name][:1] > (1,) and (name in tables or sizes[name] >= LEAST_SPLIT)}
    loads, pieces = [0.0] * servers, {}
    for name in sorted(shapes, key=lambda name: (name in cut, -sizes[name])):
        rows = shapes[name][0] if shapes[name] else 1
        if name not in cut:
            server = loads.index(min(loads))
            pieces[name] = [Piece(server, 0, rows)]
            loads[server] += sizes[name]
        elif name in tables:
            pieces[name] = _cut(rows, [1.0] * servers)
        else:
            pieces[name] = _cut(rows, _room(loads, sizes[name]))
            for piece in pieces[name]:
                loads[piece.server] += (piece.stop - piece.start) * sizes[name] / rows
    return {name: pieces[name] for name in shapes}


def _room(loads: list[float], amount: float) -> list[float]:
    """How much of `amount` each server takes, so that the emptiest ones end level."""
    ordered = sorted(loads)
    level = min((sum(ordered[:count]) + amount) / count for count in range(1, len(loads) + 1))
    return [max(level - load, 0.0) for load in loads]


def _cut(rows: int, parts: list[float]) -> list[Piece]:
    ends = [round(rows * sum(parts[: server + 1]) / sum(parts)) for server in range(len(parts))]
    spans = enumerate(zip([0, *ends], ends, strict=False))
    return [Piece(server, start, stop) for server, (start, stop) in spans if start < stop]

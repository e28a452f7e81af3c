"""Where each array of a trainer lies, in a job with parameter servers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from netbuilder.distributed.placement import Piece
from netbuilder.distributed.transpiler import Transpiled
from netbuilder.training.state import AVERAGE
from netbuilder.training.step.definition import BACKWARD, FORWARD, NetDefinition

Homes = dict[int, Piece | None]
"""The servers that hold an array, each with its piece, or with None for all of it."""


class Layout:
    """Tables and slots lie on their servers alone. Every rank has a copy of all else."""

    def __init__(
        self, definition: NetDefinition, programs: Transpiled, values: Mapping[str, Any], workers: int
    ) -> None:
        self.programs, self.workers = programs, workers
        self.servers = range(len(programs.servers))
        self.homes: dict[str, Homes] = {}
        for parameter, pieces in programs.pieces.items():
            for name in (parameter, *definition.slots.get(parameter, ()), AVERAGE + parameter):
                if name in values:
                    # Each piece has its own copy of a slot without rows, such as a count of steps.
                    is_cut = len(pieces) > 1 and values[name].shape[:1] == values[parameter].shape[:1]
                    self.homes[name] = {piece.server: piece if is_cut else None for piece in pieces}
        read = {
            name for op in (*definition.operators_in(FORWARD, BACKWARD), *definition.evaluation) for name in op.input
        }
        read |= {*definition.parameters, *(name for name in values if name.startswith(AVERAGE))}
        self.remote = {name for name in self.homes if name in programs.tables or name not in read}

    def rank_of(self, server: int) -> int:
        return self.workers + server

    def is_spokesman(self, name: str, server: int) -> bool:
        """Whether this server's part of an array is needed to make the whole."""
        homes = self.homes[name]
        return server in homes and (homes[server] is not None or server == min(homes))

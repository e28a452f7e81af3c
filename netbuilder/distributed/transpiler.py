"""Rewrites one training program into a trainer's program and a program for each parameter server."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from netbuilder import execution as ex
from netbuilder import graph as g
from netbuilder.distributed.fills import lazy_values
from netbuilder.distributed.placement import Piece, place
from netbuilder.distributed.prefetch import SERVERS, only_looked_up, prefetching
from netbuilder.distributed.program import Program, block_of, describe
from netbuilder.errors import ArgumentError, NetBuilderError, whole_number
from netbuilder.graph.rows import ROWS, RowFlow
from netbuilder.graph.sizes import value_at_hand
from netbuilder.proto import make_argument
from netbuilder.proto.caffe2_pb2 import NetDef, OperatorDef, Role
from netbuilder.training.step.builder import Settings
from netbuilder.training.step.definition import BACKWARD, FORWARD, UPDATE, GradientBlobs, NetDefinition
from netbuilder.training.step.recording import Recording, recorded

SEND, RECEIVE, SUM_OVER_SERVERS = "Send", "Receive", "SumOverServers"


@dataclass(frozen=True, repr=False)
class Transpiled:
    """Print it for all the programs.

    Attributes:
        trainer: What each worker runs: the forward and backward pass, with `Prefetch`, `Send` and `Receive`.
        servers: For each server, a `Receive` operator and the optimize block that it runs for each batch.
        pieces: For each parameter that servers hold, a `(server, start, stop)` for each run of its rows.
        tables: The parameters of which workers fetch only the rows that they look up.
    """

    trainer: Program
    servers: list[Program]
    pieces: dict[str, list[Piece]]
    tables: list[str]

    def __repr__(self) -> str:
        return "\n\n".join(map(repr, [self.trainer, *self.servers]))


def transpile(
    model: Any, loss: Any, *, optimizer: Any = None, workers: int = 1, servers: int = 1, staleness: int = 0
) -> Transpiled:
    """The programs that `Trainer(model, loss, strategy=ParameterServer(...))` runs. Needs no MPI."""
    counts = whole_number("workers", workers), whole_number("servers", servers)
    recording = recorded(model, loss, optimizer, Settings())
    values = lazy_values(recording.fills, seed=0)
    return split(recording, values, *counts, whole_number("staleness", staleness, least=0))


def split(recording: Recording, values: Mapping[str, Any], workers: int, servers: int, staleness: int) -> Transpiled:
    """`values` gives the shape of each blob that the init net makes."""
    definition, program, _ = recording
    passes, updates = definition.operators_in(FORWARD, BACKWARD), Updates(definition, values)
    candidates = [name for name, blobs in definition.gradients.items() if blobs.indices]
    candidates += [
        name for name, tags in definition.parameters.items() if "EMBEDDING" in tags and name not in definition.gradients
    ]
    looked_up = only_looked_up([*passes, *definition.evaluation], candidates)
    tables = {name: values[name].shape[0] for name in candidates if name in looked_up}
    shapes = {
        name: values[name].shape for name in definition.parameters if name in definition.gradients or name in tables
    }
    divisible = [name for name in shapes if updates.acts_on_rows(name, program.optimizers.get(name))]
    pieces = place(shapes, divisible, tables, servers)

    sends, receives, programs = [], [], []
    for server in range(servers):
        own = {name: piece for name in pieces for piece in pieces[name] if piece.server == server}
        trained = [name for name in own if name in definition.gradients]
        where = {
            "parameters": list(own),
            "starts": [x.start for x in own.values()],
            "stops": [x.stop for x in own.values()],
        }
        sent = [blob for name in trained for blob in definition.gradients[name] if blob]
        sends.append(_operator(SEND, [SERVERS, *sent], [], server=server, **where))
        receives.append(_operator(RECEIVE, [SERVERS], [name for name in trained if name not in tables], server=server))
        received = [blob for name in trained for blob in server_gradient(definition, name) if blob]
        receive = _operator(RECEIVE, [], received, optimize_block=1, workers=workers, staleness=staleness, **where)
        blocks = [block_of("serve", [receive]), block_of("optimize", updates.of(trained, is_first=server == 0))]
        programs.append(Program(f"server {server}", blocks))
    trainer = Program("trainer", [block_of("step", [*prefetching(passes, tables), *sends, *receives])])
    return Transpiled(trainer, programs, pieces, list(tables))


def optimize_block(program: Program) -> NetDef:
    """The block that a server's receive operator refers to."""
    (receive,) = (op for op in program.blocks[0].op if op.type == RECEIVE)
    return program.blocks[next(arg.i for arg in receive.arg if arg.name == "optimize_block")]


def server_gradient(definition: NetDefinition, name: str) -> GradientBlobs:
    """Two tables may be read by the same ids, but a server gets only those in its own rows of each."""
    values, indices = definition.gradients[name]
    return GradientBlobs(values, indices and f"{name}/{indices}")


def _operator(type: str, inputs: Sequence[str], outputs: Sequence[str], **arguments: Any) -> OperatorDef:
    made = [make_argument(name, value) for name, value in arguments.items() if value != []]
    op = OperatorDef(type=type, input=list(inputs), output=list(outputs), arg=made)
    op.role = Role.UPDATE
    return op


class Updates:
    """The update operators, each with the parameter whose data flows into it. Counters and rates have none."""

    def __init__(self, definition: NetDefinition, held: Mapping[str, Any]) -> None:
        self.definition, self.held = definition, held
        self.entries: list[tuple[OperatorDef, str | None]] = []
        self.terms: dict[int, list[str]] = {}
        """For each sum of one number from each parameter, as in a global norm, the parameter of each term."""
        owners = {
            blob: name
            for name, blobs in definition.gradients.items()
            for blob in (name, blobs.values, *definition.slots[name])
        }
        writers: dict[str, OperatorDef] = {}
        for op in definition.operators_in(UPDATE):
            found = list(dict.fromkeys(owners[blob] for blob in op.input if blob in owners))
            is_owned = all(blob in owners and blob in writers for blob in op.input)
            if op.type == "Sum" and is_owned and all(self._is_number(writers[x], owners[x]) for x in op.input):
                self.terms[id(op)], found = [owners[blob] for blob in op.input], []
            elif len(found) > 1:
                raise ArgumentError(
                    f"ParameterServer does not support `{describe(op)}` (recorded at {op.location}), which ties the "
                    f"updates of {found[0]!r} and {found[1]!r} together. Use AllReduce."
                )
            found = found or [owners[blob] for blob in op.output if blob in owners and blob in held]
            writers.update(dict.fromkeys(op.output, op))
            for blob in op.output:
                owners.pop(blob, None)
                owners.update((blob, name) for name in found[:1])
            self.entries.append((op, found[0] if found else None))

    def acts_on_rows(self, name: str, optimizer: Any) -> bool:
        """Whether some rows of the parameter can be updated without the others."""
        if name not in self.definition.gradients:
            return True
        own = [op for op, owner in self.entries if owner == name]
        update = next((place for place, op in enumerate(own) if name in op.output), len(own))
        others = [op for at, op in enumerate(own) if at > update or op.role != Role.UPDATE or self._is_term(op)]
        splits = getattr(optimizer, "splits_by_rows", None)
        return splits is not None and splits(self.held[name].shape) and all(self._may_split(op, name) for op in others)

    def _may_split(self, op: OperatorDef, name: str) -> bool:
        """Decay or a projection beside the optimizer's operators. One that takes ids acts on the rows of those."""
        if self._is_term(op):  # The pieces' numbers must add up.
            flow, results = self._follow([op], name, 0)
            return bool(flow and all(flow.is_total(x) for x in results))
        return bool(ex.instructions_of([op])[0].index_places) or self._keep_apart([op], name, 0)

    def _is_term(self, op: OperatorDef) -> bool:
        readers = [other for other, _ in self.entries if self.terms and not set(op.output).isdisjoint(other.input)]
        return bool(readers) and all(id(other) in self.terms for other in readers)

    def _is_number(self, op: OperatorDef, name: str) -> bool:
        flow, results = self._follow([op], name, 0)
        return flow is not None and all(value_at_hand(x.size) == 1 for x in results)

    def is_element_wise(self, name: str) -> bool:
        """Whether a dense update treats each element alone, so that the parameter can be cut along any axis."""
        operators = self.of([name], is_first=False)
        return all(self._keep_apart(operators, name, axis) for axis in range(len(self.held[name].shape)))

    def _keep_apart(self, operators: Sequence[OperatorDef], name: str, axis: int) -> bool:
        flow, results = self._follow(operators, name, axis)
        return flow is not None and all(flow[x] is None or flow.keeps_apart(x, axis) for x in results)

    def _follow(self, operators: Sequence[OperatorDef], name: str, axis: int) -> tuple[RowFlow | None, list[g.Tensor]]:
        """Where the parameter's slices along `axis` go, if a trace can tell, and all that the operators write.

        Blobs that no init net makes are like the parameter if they are its own, and else numbers such as a rate.
        """
        like, instructions = self.held[name], ex.instructions_of(operators)
        own = {blob for op, owner in self.entries if owner == name for blob in op.output}
        own |= {name, self.definition.gradients[name].values, *self.definition.slots[name]}
        sizes = g.FreeSizes({ROWS: max((2, *like.shape[axis:][:1]))})
        shape, blobs = (*like.shape[:axis], sizes[ROWS], *like.shape[axis + 1 :]), {}
        for blob in ex.free_inputs(instructions):
            x = self.held.get(blob, like if blob in own else np.ones(1, like.dtype))
            if blob in own and x.shape != like.shape and math.prod(x.shape) > 1:
                return None, []
            blobs[blob] = g.placeholder(blob, shape if blob in own and x.shape == like.shape else x.shape, x.dtype)
        try:
            traced = ex.trace(instructions, blobs)
        except NetBuilderError:
            return None, []
        written = [blob for instruction in instructions for blob in instruction.outputs]
        results = [traced[blob] for blob in written if blob in traced]
        return RowFlow(results, sizes) if len(results) == len(written) else None, results

    def of(self, names: Sequence[str], is_first: bool) -> list[OperatorDef]:
        """The updates of `names`, and the counters and rates that they need. The first server keeps all counters."""
        kept: list[OperatorDef] = []
        needed = {blob for op, owner in self.entries if owner is None and is_first for blob in op.output}
        needed.intersection_update(self.held)
        for op, owner in reversed(self.entries):
            if id(op) in self.terms:  # All servers take part, whether they need the sum or not.
                terms = [blob for blob, name in zip(op.input, self.terms[id(op)], strict=True) if name in names]
                op = _operator(SUM_OVER_SERVERS, terms, op.output)
            elif owner is not None and owner in names:
                op, indices = copy.deepcopy(op), self.definition.gradients[owner].indices
                op.input[:] = [server_gradient(self.definition, owner).indices if x == indices else x for x in op.input]
            elif owner is not None or needed.isdisjoint(op.output):
                continue
            kept.append(op)
            needed.difference_update(blob for blob in op.output if blob not in self.held)
            needed.update(op.input)
        return kept[::-1]

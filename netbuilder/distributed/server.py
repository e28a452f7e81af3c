"""A parameter server: it holds its rows, runs its optimize block, and answers questions about them at any time."""

from __future__ import annotations

import dataclasses
import functools
import os
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from netbuilder import execution as ex
from netbuilder.distributed import shares
from netbuilder.distributed.job import Job
from netbuilder.distributed.layout import Layout
from netbuilder.distributed.messages import Mailbox, Tag
from netbuilder.distributed.stepping import join_rows, update_call
from netbuilder.distributed.transpiler import SUM_OVER_SERVERS, optimize_block, server_gradient
from netbuilder.errors import NetBuilderError
from netbuilder.ops.registry import operator
from netbuilder.training.files import shards
from netbuilder.training.files.lazy import LazyArray
from netbuilder.training.state import AVERAGE_MASS, RATE_SCALE, SEED, STEPS, State
from netbuilder.training.step.builder import RATE, StepBuilder, StepKind
from netbuilder.training.step.definition import NetDefinition
from netbuilder.training.step.measures import last

_PEERS = "trainer:peers"
_IDLE_SECONDS = 2e-3


class Gradients(NamedTuple):
    """From a worker: its part of one step."""

    tallies: np.ndarray
    dense: dict[str, np.ndarray]
    sparse: dict[str, Any]


class Updated(NamedTuple):
    """From a server: the merged measures of one step, and its new rows of what all ranks keep a copy of."""

    tallies: np.ndarray
    logs: dict[str, float]
    arrays: dict[str, np.ndarray]


@operator(SUM_OVER_SERVERS, host=True, differentiable=False)
def sum_over_servers(*terms: np.ndarray, op: Any) -> np.ndarray:
    """The sum of the inputs on all servers, as float32."""
    return op.blobs[_PEERS](np.sum([x.reshape(()) for x in terms], dtype=np.float64)).astype(np.float32)


class _BlockBuilder(StepBuilder):
    """Takes the norms over all servers' rows. Its definition has only this server's parameters; `whole` has all."""

    def __init__(self, server: Server, whole: StepBuilder) -> None:
        settings = dataclasses.replace(whole.settings, label_smoothing=0.0)
        super().__init__(server.definition, settings, {}, server.state, whole.frozen)
        self.whole, self.add_up = whole, server.add_up

    def norm_groups(self, kind: StepKind) -> dict[str, list[str]]:
        return self.whole.norm_groups(kind)

    def _measure_norms(self, groups: Mapping[str, list[str]]) -> list[ex.Instruction]:
        def joined(*norms: np.ndarray) -> list[np.ndarray]:
            return [np.asarray(norm) for norm in np.sqrt(self.add_up(np.square(norms)))]

        own = super()._measure_norms({blob: [x for x in names if x in self.trained] for blob, names in groups.items()})
        return [*own, ex.inline(joined, groups, groups, host=True), ex.inline(_note, groups, [], host=True)]

    def updates(self, kind: StepKind, before: Sequence[ex.Instruction] = ()) -> list[ex.Instruction]:
        sums = [x.outputs[0] for x in self.phases.update if x.type == SUM_OVER_SERVERS]
        return super().updates(kind, before) + [ex.inline(_note, [name], [], host=True) for name in sums]


def _note(*values: np.ndarray) -> None:
    """Keeps a sum over all servers from being pruned on one that has no use for it, since the others wait for it."""


class Server:
    """While the main thread runs the user's script, a thread of its own answers. So no rank waits for it in vain."""

    def __init__(
        self, job: Job, channel: Any, peers: Any, layout: Layout, definition: NetDefinition, values: Mapping[str, Any]
    ) -> None:
        self.job, self.layout, self.number, self._peers = job, layout, job.rank - layout.workers, peers
        block = optimize_block(layout.programs.servers[self.number])
        self.pieces = {name: homes[self.number] for name, homes in layout.homes.items() if self.number in homes}
        self.definition = dataclasses.replace(
            definition,
            operators=list(block.op),
            parameters={name: tags for name, tags in definition.parameters.items() if name in self.pieces},
            gradients={name: server_gradient(definition, name) for name in definition.gradients if name in self.pieces},
        )
        used = {AVERAGE_MASS, *(name for op in block.op for name in (*op.input, *op.output))}
        self.state = State({}, 0, job.threads)
        self.state.names = {
            name: None for name in values if name in self.pieces or (name in used and name not in layout.homes)
        }
        self.state.store[_PEERS] = self.add_up
        self.lock = threading.RLock()
        self.assign(values)
        self._inbox = [deque[Gradients]() for _ in range(layout.workers)]
        self._gradients, self._updated, self._questions, self._answers = (Mailbox(job, channel, tag) for tag in Tag)
        self._saved: tuple[Any, Any] = (None, None)
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._listen, name="netbuilder server", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        self.state.store.pop(_PEERS)

    def assign(self, arrays: Mapping[str, Any]) -> None:
        """Take this server's rows of whole arrays. Of a `LazyArray`, no others are made."""
        with self.lock:
            for name in self.state.names.keys() & arrays.keys():
                self.state.revision += 1
                array, piece = arrays[name], self.pieces.get(name)
                shape = array.shape if piece is None else (piece.stop - piece.start, *array.shape[1:])
                target = self.state.memory.writable(name, shape, array.dtype)
                if isinstance(array, LazyArray):
                    array.read_into(target, piece.start if piece else 0)
                else:
                    target[...] = array[piece.rows] if piece else array

    def collect(self, value: Any) -> list[Any]:
        """Each server's `value`."""
        return self.job.collect(self._peers, value)

    def add_up(self, values: np.ndarray) -> np.ndarray:
        return np.sum(self.collect(values), axis=0)

    def update(self, whole: StepBuilder, kind: StepKind) -> Updated:
        """Wait for one batch's gradients from all workers, apply them, and tell the workers."""
        builder = whole.once(Server, lambda: _BlockBuilder(self, whole))
        with self.lock:
            polls = self.job.polls()
            while not all(self._inbox):
                next(polls)
                for worker in self._gradients.senders():
                    if (message := self._gradients.poll(worker)) is not None:
                        self._inbox[worker].append(message)
                self._updated.is_sending()
                if self._answer() | self._answers.is_sending():
                    polls = self.job.polls()
            parts = [queue.popleft() for queue in self._inbox]
            tallies, logs = np.sum([part.tallies for part in parts], axis=0), {}
            if not np.isnan(tallies[0]):
                logs = self._apply(builder, kind, whole.state, parts)
            result = Updated(tallies, logs, self.copied_arrays())
            for worker in range(self.layout.workers):
                self._updated.send(worker, result)
        return result

    def _apply(self, builder: StepBuilder, kind: StepKind, clock: State, parts: list[Gradients]) -> dict[str, float]:
        state, memory = self.state, self.state.memory
        state.assign({name: clock.memory[name] for name in (SEED, STEPS, RATE_SCALE)})
        for name in parts[0].dense:
            memory.put(shares.values_blob(name), functools.reduce(np.add, (part.dense[name] for part in parts)))
        for name in parts[0].sparse:
            join_rows(state, name, [part.sparse[name] for part in parts])
        try:
            update_call(state, builder, kind).run()
        except NetBuilderError as error:  # Other servers may have updated, so there is no state to go on from.
            self.job.abort(error)
        return {name: float(memory[last(name)]) for name in (*builder.norm_groups(kind), RATE)}

    def copied_arrays(self) -> dict[str, np.ndarray]:
        """This server's rows of the arrays that all ranks keep a copy of. The first speaks for the counters."""
        layout = self.layout
        return {
            name: self.state.memory[name]
            for name in self.state.names
            if name not in layout.remote
            and (layout.is_spokesman(name, self.number) if name in layout.homes else not self.number)
        }

    def finish_sending(self) -> None:
        """Until the workers have all updates; one that lags may need rows first."""
        with self.lock:
            for _ in self.job.polls():
                self._answer()
                if not self._updated.is_sending():
                    return

    def _listen(self) -> None:
        try:
            while not self._closed.wait(_IDLE_SECONDS):
                with self.lock:
                    polls = self.job.polls()
                    while self._answer() | self._answers.is_sending():
                        next(polls)
        except BaseException as error:
            self.job.abort(error)

    def _answer(self) -> bool:
        """Answer what has been asked, and say whether there was anything."""
        senders = self._questions.senders()
        for rank in senders:
            if (question := self._questions.poll(rank)) is not None:
                try:
                    self._answers.send(rank, (getattr(self, "_read_" + question[0])(*question[1:]), None))
                except NetBuilderError as error:
                    self._answers.send(rank, (None, error))
        return bool(senders)

    def _read_rows(self, name: str, rows: Any) -> np.ndarray:
        return np.asarray(self.state.memory[name][rows])

    def _read_shard(self, folder: str, run: str) -> Any:
        """Write this server's file of a checkpoint. If every rank asks for the same one, it is written once."""
        key, entry = self._saved
        if key != (folder, self.state.revision) or not os.path.exists(os.path.join(folder, entry["file"])):
            names = [name for name in self.layout.remote if self.layout.is_spokesman(name, self.number)]
            arrays = {name: self.state.memory[name] for name in names}
            starts = {name: piece.start for name in names if (piece := self.pieces[name])}
            entry = shards.write_shard(folder, f"{run}-{self.state.revision}-{self.number}", arrays, starts)
            self._saved = (folder, self.state.revision), entry
        return entry

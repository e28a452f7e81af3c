"""Training with parameter servers, as each rank sees it."""

from __future__ import annotations

import dataclasses
import os
import warnings
from collections import deque
from typing import Any

import numpy as np

from netbuilder import execution as ex
from netbuilder.distributed import shares
from netbuilder.distributed.client import Client, ServedState
from netbuilder.distributed.fills import lazy_values
from netbuilder.distributed.layout import Layout
from netbuilder.distributed.lockstep import LockstepSource
from netbuilder.distributed.prefetch import prefetching
from netbuilder.distributed.server import Gradients, Updated
from netbuilder.distributed.stepping import SharedStepper
from netbuilder.distributed.trainer import SharedTrainer
from netbuilder.distributed.transpiler import RECEIVE, SEND, Transpiled, split
from netbuilder.errors import DistributedError, NetBuilderError, NetBuilderWarning
from netbuilder.optimizer.program import TrainingProgram
from netbuilder.proto.caffe2_pb2 import OperatorDef
from netbuilder.training import EarlyStopping, History
from netbuilder.training.archive import PathLike
from netbuilder.training.files import shards
from netbuilder.training.files.checkpoint import Contents
from netbuilder.training.files.container import read_archive
from netbuilder.training.loop.epochs import EpochRunner, StreamEpochs
from netbuilder.training.loop.fit import Fit
from netbuilder.training.state import State
from netbuilder.training.step.builder import RATE, Settings, StepBuilder, StepKind, last
from netbuilder.training.step.definition import NetDefinition
from netbuilder.training.step.recording import initial_state


class ServedStepper(SharedStepper):
    """A server applies each batch whole and in order. With staleness, a worker does not wait for the latest ones."""

    client: Client
    staleness: int
    server_builder: StepBuilder

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._unanswered: deque[tuple[float, int]] = deque()
        self._replies: dict[int, Updated] = {}

    def _exchange(self, fault: NetBuilderError | None, has_rows: bool, weight: float, rows: int) -> None:
        client = self.client
        if client.server is not None:
            updated = client.server.update(self.server_builder, self.kind, self.state)
            if np.isnan(updated.tallies[0]):
                self._fail(None)
            self._record(updated.tallies, updated.logs, weight, rows)
            return
        for server, gradients in enumerate(self._by_server(fault, has_rows)):
            client.gradients.send(client.layout.rank_of(server), gradients)
        client.gradients.flush()
        self._unanswered.append((weight, rows))
        self._take_updates(self.staleness, fault)

    def _by_server(self, fault: NetBuilderError | None, has_rows: bool) -> list[Gradients]:
        layout, memory = self.client.layout, self.state.memory
        messages = [Gradients(self._own_tallies(fault), {}, {}) for _ in layout.servers]
        for name, blobs in self.builder.trained.items() if fault is None else ():
            runs = self._sparse_rows(name, has_rows) if blobs.indices else None
            for server, piece in layout.homes[name].items():
                if runs is None:
                    messages[server].dense[name] = memory[shares.values_blob(name)][piece.rows if piece else ...]
                elif piece is None:
                    messages[server].sparse[name] = runs
                else:
                    inside = ((ids, rows, (ids >= piece.start) & (ids < piece.stop)) for ids, rows in runs)
                    messages[server].sparse[name] = [(ids[own] - piece.start, rows[own]) for ids, rows, own in inside]
        return messages

    def _take_updates(self, may_lack: int, fault: NetBuilderError | None = None) -> None:
        """Take in all updates that have arrived, and wait for more until no more than `may_lack` are missing."""
        layout, replies, polls = self.client.layout, self._replies, self.job.polls()
        while self._unanswered:
            next(polls)
            for server in layout.servers:
                if server not in replies and (reply := self.client.updated.poll(layout.rank_of(server))) is not None:
                    replies[server] = reply
            if len(replies) == len(layout.servers):
                if np.isnan(replies[0].tallies[0]):
                    self._fail(fault)
                logs = replies[0].logs | {RATE: max(reply.logs[RATE] for reply in replies.values())}
                self._record(replies[0].tallies, logs, *self._unanswered.popleft())
                for server in layout.servers:
                    self._store(server, replies.pop(server).arrays)
            elif len(self._unanswered) <= may_lack:
                return

    def _fail(self, fault: NetBuilderError | None) -> None:
        self.catch_up_servers()
        self.job.raise_first("a failed step", fault)

    def _store(self, server: int, arrays: dict[str, np.ndarray]) -> None:
        for name, array in arrays.items():
            piece = self.client.layout.homes.get(name, {}).get(server)
            self.state.memory[name][piece.rows if piece else ...] = array

    def catch_up(self) -> None:
        if self.client.server is None:
            self._take_updates(0)
        self.catch_up_servers()

    def catch_up_servers(self) -> None:
        """A server runs the script too, so it needs its copies of the others' parameters."""
        self.state.revision += 1
        if (server := self.client.server) is not None:
            server.finish_sending()
            rate = self.state.memory.get(last(RATE), 0.0)
            everyones = server.collect((server.copied_arrays(), float(rate)))
            for number, (arrays, _) in enumerate(everyones):
                self._store(number, arrays)
            self.state.memory.put(last(RATE), max(rate for _, rate in everyones))


class ServedTrainer(SharedTrainer):
    """`programs` shows what the workers and the servers run."""

    _strategy: Any

    programs: Transpiled

    def _start_rank(
        self, definition: NetDefinition, program: TrainingProgram, settings: Settings, seed: int, threads: int
    ) -> None:
        job, strategy = self._job, self._strategy
        if job.mpi.Query_thread() < job.mpi.THREAD_MULTIPLE:
            raise DistributedError("ParameterServer needs MPI_THREAD_MULTIPLE. Leave mpi4py's thread level as it is.")
        self._workers = job.size - strategy.servers
        values = initial_state(definition, lazy_values(program.param_init_net.Proto().op, seed), settings)
        self.programs = split(definition, program, values, self._workers, strategy.servers, strategy.staleness)
        self._client = Client(job, Layout(definition, self.programs, values, self._workers), definition, values)
        job.keep_for(self, self._client.close, at_exit=True)
        if self._client.server is not None:
            self._client.server.state.threads = threads
        self._open_trainer(definition, settings, values, seed, threads)

    def _new_state(self, values: dict[str, Any], seed: int, threads: int | None) -> State:
        return ServedState(self._client, values, seed, threads)

    def _new_builder(self) -> StepBuilder:
        """Of the trainer's program. The stepper does its sending and receiving."""
        operators = [op for op in self.programs.trainer.blocks[0].op if op.type not in (SEND, RECEIVE)]
        definition = dataclasses.replace(self._definition, operators=operators)
        return StepBuilder(definition, self._settings, self._inputs, self._state.names, self._frozen)

    def _forward_steps(self, operators: list[OperatorDef]) -> list[ex.Instruction]:
        tables = {name: self._client.types[name][0][0] for name in self.programs.tables}
        return ex.instructions_of(prefetching(operators, tables))

    def _test_routine(self, names: list[str], means: bool) -> Any:
        if whole := [name for name in names if name in self.programs.tables]:
            raise self._refusal(f"the table {whole[0]!r} as an output", "Use get_params.")
        return super()._test_routine(names, means)

    def _stepper(self, kind: StepKind) -> ServedStepper:
        if kind.hooked:
            raise self._refusal("gradient callbacks", "No rank has all of a step's gradients; use AllReduce.")
        builder, server = self._steps_builder(), self._client.server
        stepper = ServedStepper(self._state, builder, kind, self._job, self._workers)
        stepper.client, stepper.staleness = self._client, self._strategy.staleness if kind.cursor else 0
        stepper.is_synchronous = not stepper.staleness
        if server is not None:
            if "server" not in builder.derived:
                builder.derived["server"] = server.builder_for(builder, self._settings, self._frozen)
            stepper.server_builder = builder.derived["server"]
        return stepper

    def _run_fit(self, fit: Fit, epochs: int, show_progress: bool) -> History:
        is_sharded = any(len(self.programs.pieces[name]) > 1 for name in self.programs.tables)
        if is_sharded and any(isinstance(each, EarlyStopping) and each.restore_best for each in fit.hooks.all):
            raise self._refusal(
                "EarlyStopping(restore_best=True) with sharded tables",
                "Each rank would keep a whole copy. Pass restore_best=False, and keep a Checkpoint of each epoch.",
            )
        return super()._run_fit(fit, epochs, show_progress)

    def _lockstep(self, source: EpochRunner) -> LockstepSource:
        lockstep = super()._lockstep(source)
        if isinstance(source, StreamEpochs) and not lockstep.stepper.is_synchronous:
            lockstep.stepper.compares_batches = source.steps_per_epoch is None
            if source.steps_per_epoch is None:
                message = "staleness= is not used: with batches of unknown number, the ranks meet before each one."
                warnings.warn(message, NetBuilderWarning, stacklevel=5)
        return lockstep

    def run_net(self, net: Any, outputs: Any = ()) -> dict[str, np.ndarray]:
        raise self._refusal("run_net, on which the updates of overriders rest", "Use AllReduce.")

    def _write(self, path: PathLike, contents: Contents) -> None:
        contents.arrays = {name: x for name, x in contents.arrays.items() if name not in self._client.types}
        archive = contents.to_archive()
        if self._client.types:
            shards.write_sharded(path, archive, self._client.write_shards(shards.shard_folder(path)))
        else:
            super()._write(path, contents)

    def _read_on_rank(self, path: PathLike) -> tuple[Contents, str]:
        """Only one rank checks each file, and each reads only its own rows."""
        job = self._job
        archive = read_archive(path, lazy=True, verify=job.rank == 0)
        contents = Contents.from_archive(archive, os.fspath(path), lambda x: job.size - 1 - x % job.size == job.rank)
        return contents, archive.digest

"""Any rank's view of the arrays that lie on the servers."""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from typing import Any

import numpy as np

from netbuilder.distributed.job import Job
from netbuilder.distributed.layout import Layout
from netbuilder.distributed.messages import Mailbox, Tag
from netbuilder.distributed.prefetch import SERVERS
from netbuilder.distributed.server import Server
from netbuilder.errors import ShapeError
from netbuilder.training.files.lazy import LazyArray
from netbuilder.training.state import State
from netbuilder.training.step.definition import NetDefinition


class Client:
    """The connection of one rank to all servers, its own among them if it is one."""

    def __init__(self, job: Job, layout: Layout, definition: NetDefinition, values: Mapping[str, Any]) -> None:
        self.job, self.layout, self._channel = job, layout, job.channel()
        self.types = {name: (values[name].shape, values[name].dtype) for name in layout.remote}
        self._run = job.gather("Trainer(...)", secrets.token_hex(6))[0]
        is_server = job.rank >= layout.workers
        self._peers = self._channel.Split(int(is_server))
        self.server = Server(job, self._channel, self._peers, layout, definition, values) if is_server else None
        self.gradients, self.updated, self._questions, self._answers = (Mailbox(job, self._channel, tag) for tag in Tag)

    def close(self) -> None:
        """Once no rank has a use for the trainer."""
        if self.server is not None:
            self.server.close()
        self._peers.Free()
        self._channel.Free()

    def _ask(self, questions: Mapping[int, tuple[Any, ...]]) -> list[Any]:
        for server, question in questions.items():
            self._questions.send(self.layout.rank_of(server), question)
        replies = [self._answers.receive(self.layout.rank_of(server)) for server in questions]
        self._questions.flush()
        for _, error in replies:
            if error is not None:
                raise error
        return [answer for answer, _ in replies]

    def fetch_rows(self, name: str, ids: np.ndarray) -> np.ndarray:
        """The rows with these ascending ids."""
        shape, dtype = self.types[name]
        questions = {}
        for server, piece in self.layout.homes[name].items():
            start, stop = (0, shape[0]) if piece is None else (piece.start, piece.stop)
            own = ids[np.searchsorted(ids, start) : np.searchsorted(ids, stop)]
            if len(own) and self.layout.is_spokesman(name, server):
                questions[server] = ("rows", name, own - start)
        return np.concatenate([np.empty((0, *shape[1:]), dtype), *self._ask(questions)])

    def fetch(self, name: str) -> np.ndarray:
        """A whole array."""
        shape, dtype = self.types[name]
        if not shape:
            return self._ask({min(self.layout.homes[name]): ("rows", name, ())})[0]
        return np.asarray(LazyArray(shape, dtype, lambda start, stop: self.fetch_rows(name, np.arange(start, stop))))

    def write_shards(self, folder: str) -> list[Any]:
        """Have each server write its file, and return their entries for the checkpoint."""
        return self._ask(dict.fromkeys(self.layout.servers, ("shard", folder, self._run)))


class ServedState(State):
    """An array that lies on the servers has a stand-in here, which has its shape and type but takes no memory."""

    def __init__(self, client: Client, values: dict[str, Any], seed: int, threads: int | None) -> None:
        names, self.client = dict.fromkeys(values), client
        super().__init__({name: np.asarray(x) for name, x in values.items() if name not in client.types}, seed, threads)
        self.names, self.store[SERVERS] = names, client
        for name, (shape, dtype) in client.types.items():
            self.memory.borrow(name, np.broadcast_to(np.array(np.nan if dtype.kind == "f" else 0, dtype), shape))

    def copy_of(self, name: str) -> np.ndarray:
        return self.client.fetch(name) if name in self.client.types else super().copy_of(name)

    def _converted(self, name: str, value: Any, finite: bool) -> Any:
        if name not in self.client.types or not isinstance(value, LazyArray):
            return super()._converted(name, value, finite)
        if (value.shape, value.dtype) != (held := self.client.types[name]):
            raise ShapeError(f"{name!r} is {held[1]} {held[0]}, but was given {value.dtype} {value.shape}.")
        return value

    def assign(self, arrays: Mapping[str, Any]) -> None:
        """All ranks are given the same arrays, so each takes its part without a message."""
        super().assign({name: array for name, array in arrays.items() if name not in self.client.types})
        if self.client.server is not None:
            self.client.server.assign(arrays)

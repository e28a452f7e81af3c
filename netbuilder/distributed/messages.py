"""Messages between workers and servers. Nothing here blocks inside MPI, so a rank that waits can still answer."""

from __future__ import annotations

import enum
from typing import Any

from netbuilder.distributed.job import Job


class Tag(enum.IntEnum):
    GRADIENTS, UPDATED, QUESTION, ANSWER = range(4)


class Mailbox:
    """The messages of one tag, for one thread at a time. Those from one rank arrive in the order of their sending."""

    def __init__(self, job: Job, channel: Any, tag: Tag) -> None:
        self.job, self.channel, self.tag = job, channel, tag
        self._sending: list[Any] = []
        self._arriving: dict[int, Any] = {}

    def send(self, rank: int, value: Any) -> None:
        """Start to send a copy of `value`."""
        self._sending.append(self.channel.isend(value, rank, self.tag))

    def is_sending(self) -> bool:
        """Move the messages on, and say whether any is still on its way."""
        self._sending = [request for request in self._sending if not request.Test()]
        return bool(self._sending)

    def poll(self, rank: int) -> Any:
        """The next message from `rank` if it is all here, else None."""
        if rank not in self._arriving:
            if (message := self.channel.improbe(rank, self.tag)) is None:
                return None
            self._arriving[rank] = message.irecv()
        is_here, value = self._arriving[rank].test()
        if is_here:
            del self._arriving[rank]
        return value

    def senders(self) -> set[int]:
        """Some ranks whose messages have begun to arrive; none only if there are none."""
        status = self.job.mpi.Status()
        waiting = {status.source} if self.channel.Iprobe(self.job.mpi.ANY_SOURCE, self.tag, status) else set()
        return waiting | self._arriving.keys()

    def receive(self, rank: int) -> Any:
        return next(value for _ in self.job.polls() if (value := self.poll(rank)) is not None)

    def flush(self) -> None:
        for _ in self.job.polls():
            if not self.is_sending():
                return

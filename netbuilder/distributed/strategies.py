"""The ways in which a job's processes can share a trainer's work."""

from __future__ import annotations

import warnings
from dataclasses import dataclass

from netbuilder.distributed import job
from netbuilder.errors import ArgumentError, NetBuilderWarning, whole_number
from netbuilder.training.strategy import Peers, Strategy


@dataclass(frozen=True)
class AllReduce(Strategy):
    """Each process holds the whole net and takes a part of each batch. All apply the sum of their gradients.

    Args:
        bucket_bytes: The most that one of MPI's reductions carries.
        shared_memory: If all processes are on one machine, let them keep one copy of the large parameters, and each
            update a part of it.
    """

    bucket_bytes: int = 1 << 22
    shared_memory: bool = True

    def __post_init__(self) -> None:
        whole_number("bucket_bytes", self.bucket_bytes, least=64)

    def _join(self) -> Peers:
        from netbuilder.distributed.all_reduce import AllReducePeers

        return Peers() if (joined := job.current()) is None else AllReducePeers(joined, self, joined.size)


@dataclass(frozen=True)
class ParameterServer(Strategy):
    """The last `servers` processes hold the tables and the optimizers' state, and update. The others take the batches.

    Args:
        staleness: How many updates a worker's parameters may lack. With 0, training is synchronous.
    """

    servers: int = 1
    staleness: int = 0

    def __post_init__(self) -> None:
        whole_number("servers", self.servers)
        whole_number("staleness", self.staleness, least=0)

    def _join(self) -> Peers:
        from netbuilder.distributed.served import ServedPeers

        advice = f"Start at least {self.servers + 1}: mpiexec -n {self.servers + 2} python train.py"
        if (joined := job.current()) is None:
            message = f"This job has one process, so it trains alone, and servers={self.servers} is not used."
            warnings.warn(f"{message} {advice}", NetBuilderWarning, stacklevel=4)
            return Peers()
        if job.size() <= self.servers:
            raise ArgumentError(f"servers={self.servers} leaves no worker among {job.size()} processes. {advice}")
        return ServedPeers(joined, self, joined.size - self.servers)

"""Every rank holds the whole net, and applies the sum of all ranks' gradients."""

from __future__ import annotations

import os
from collections.abc import Collection
from typing import Any

import numpy as np

from netbuilder.compiler.memory import ALIGNMENT, Memory, allocate
from netbuilder.distributed import shares
from netbuilder.distributed.job import Job
from netbuilder.distributed.stepping import SharedStepper, join_rows, update_call
from netbuilder.distributed.trainer import SharedTrainer
from netbuilder.errors import NetBuilderError
from netbuilder.training.archive import PathLike, read_archive
from netbuilder.training.checkpoint import Contents
from netbuilder.training.tasks import Variant, last


class FlatGradients:
    """One buffer for each type, in which the backward pass writes the dense gradients and the update reads them.

    Each gradient is laid out as rank 0's kernels keep its parameter, so neither side needs a copy.
    """

    def __init__(self, job: Job, memory: Memory, names: Collection[str], bucket_bytes: int) -> None:
        own = {name: memory.order(name) or tuple(range(memory[name].ndim)) for name in names}
        orders = job.gather("the first step", own)[0]
        self.buckets: list[np.ndarray] = []
        for dtype in dict.fromkeys(memory[name].dtype for name in names):
            line, members = ALIGNMENT // dtype.itemsize, [name for name in names if memory[name].dtype == dtype]
            starts = np.cumsum([0, *(-(-memory[name].size // line) * line for name in members)]).tolist()
            flat = allocate([starts[-1]], dtype)
            for name, start in zip(members, starts, strict=False):
                like, order, blob = memory[name], orders[name], shares.values_blob(name)
                view = flat[start : start + like.size].reshape([like.shape[axis] for axis in order])
                view = view.transpose(np.argsort(order))
                view[...] = memory.get(blob, 0)
                memory.adopt(blob, view, order)
            count = bucket_bytes // dtype.itemsize
            self.buckets += [flat[start : start + count] for start in range(0, len(flat), count)]


class AllReduceStepper(SharedStepper):
    bucket_bytes: int

    def _exchange(self, fault: NetBuilderError | None, has_rows: bool, weight: float, rows: int) -> None:
        job, state, builder = self.job, self.state, self.builder
        if FlatGradients not in builder.derived:
            dense = [name for name, blobs in builder.trained.items() if blobs.indices is None]
            builder.derived[FlatGradients] = FlatGradients(job, state.memory, dense, self.bucket_bytes)
        tallies = self._own_tallies(fault)
        job.wait(
            [job.world.Iallreduce(job.mpi.IN_PLACE, x) for x in (tallies, *builder.derived[FlatGradients].buckets)]
        )
        if np.isnan(tallies[0]):
            job.raise_first("a failed step", fault)
        if builder.is_sparse:
            own = {name: self._sparse_rows(name, has_rows) for name, blobs in builder.trained.items() if blobs.indices}
            by_worker = job.collect(job.world, own)
            for name in own:
                join_rows(state, name, [each[name] for each in by_worker])
        update_call(state, builder, self.variant).run()
        norms = {name: float(state.memory[last(name)]) for name in builder.norm_groups(self.variant)}
        self._record(tallies, norms, weight, rows)


class AllReduceTrainer(SharedTrainer):
    _strategy: Any

    def _start_rank(self, *arguments: Any) -> None:
        self._workers = self._job.size
        super()._start_rank(*arguments)

    def _stepper(self, variant: Variant) -> AllReduceStepper:
        stepper = AllReduceStepper(self._state, self._steps_builder(), variant, self._job, self._workers)
        stepper.bucket_bytes = self._strategy.bucket_bytes
        return stepper

    def _read_on_rank(self, path: PathLike) -> tuple[Contents, str]:
        archive = read_archive(path)
        return Contents.from_archive(archive, os.fspath(path)), archive.digest

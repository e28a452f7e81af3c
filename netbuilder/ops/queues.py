"""Queues of blobs, through which threads hand batches to a net."""

from __future__ import annotations

import collections
import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from netbuilder.errors import ArgumentError, NetBuilderError, ShapeError
from netbuilder.ops.checks import require_at_least
from netbuilder.ops.registry import OpContext, operator

Record = Sequence[Any]

WAITING_OPERATORS = ("DequeueBlobs", "EnqueueBlobs", "SafeDequeueBlobs", "SafeEnqueueBlobs")
_NAP_SECONDS = 0.05
"""On Windows, Ctrl-C is noticed only between two waits."""


class QueueError(NetBuilderError, RuntimeError):
    """A queue is closed, or gave nothing in time."""


class BlobsQueue:
    """Holds up to `capacity` records of `width` blobs. Once it is closed, nobody waits on it, but it can be emptied."""

    def __init__(self, capacity: int, width: int) -> None:
        self.capacity, self.width = capacity, width
        self.is_closed = self._is_dropped = False
        self._records: collections.deque[Record] = collections.deque()
        self._changed = threading.Condition()

    def __repr__(self) -> str:
        return f"<{'a closed' if self.is_closed else 'a'} queue with {len(self._records)} of {self.capacity} records>"

    def put(self, record: Record) -> bool:
        """False if the queue is closed and full."""
        with self._changed:
            if fits := self._wait(lambda: len(self._records) < self.capacity, math.inf):
                self._records.append(record)
                self._changed.notify_all()
            return fits

    def get(self, seconds: float = math.inf) -> Record | None:
        """None if the queue is closed and empty, or stays empty for so long."""
        with self._changed:
            if not self._wait(lambda: bool(self._records), seconds):
                return None
            self._changed.notify_all()
            return self._records.popleft()

    def _wait(self, is_ready: Callable[[], bool], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not (is_ready() or self.is_closed) and (left := deadline - time.monotonic()) > 0:
            self._changed.wait(min(left, _NAP_SECONDS))
        return is_ready()

    def close(self, drop: bool = False) -> None:
        """Wake all who wait. With `drop` they fail, since their workspace is gone."""
        with self._changed:
            self.is_closed, self._is_dropped = True, self._is_dropped or drop
            self._changed.notify_all()

    @contextlib.contextmanager
    def visited(self, op: OpContext) -> Iterator[None]:
        with others_may_run(op):
            yield
        if self._is_dropped:
            raise QueueError("the workspace was reset while this waited on its queue")


def others_may_run(op: OpContext) -> contextlib.AbstractContextManager[None]:
    """Let other threads use the workspace, while a host operator waits or runs a user's code."""
    try:
        return op.blobs.owner.unlocked()
    except (AttributeError, ReferenceError):  # A trainer has no workspace, and a net may outlive its own.
        return contextlib.nullcontext()


def _queue(value: Any, blobs: int | None = None) -> BlobsQueue:
    if not isinstance(value, BlobsQueue):
        raise ArgumentError("its first input must be a queue, which CreateBlobsQueue makes")
    if blobs not in (None, value.width):
        raise ArgumentError(f"it names {blobs} blob(s) of a record, but the queue has num_blobs={value.width}")
    return value


@operator(
    "CreateBlobsQueue",
    host=True,
    differentiable=False,
    ignored=("enforce_unique_name", "field_names"),
    reaches="readers",
)
def create_blobs_queue(*, capacity: int = 1, num_blobs: int = 1, op: OpContext) -> BlobsQueue:
    """A queue of up to `capacity` records, each of `num_blobs` blobs. One that it replaces is closed."""
    require_at_least(1, capacity=capacity, num_blobs=num_blobs)
    for replaced in map(op.blobs.get, op.outputs):
        if isinstance(replaced, BlobsQueue):
            replaced.close()
    return BlobsQueue(capacity, num_blobs)


@operator("CloseBlobsQueue", outputs=0, host=True, differentiable=False)
def close_blobs_queue(queue: BlobsQueue) -> None:
    """Wakes all who wait on a queue. What it holds can still be read."""
    _queue(queue).close()


def _enqueue(queue: BlobsQueue, blobs: Sequence[Any], op: OpContext) -> tuple[list[Any], bool]:
    """The outputs for the blobs, and whether they went in."""
    record = [blob.copy() if isinstance(blob, np.ndarray) else blob for blob in blobs]
    with _queue(queue, len(blobs)).visited(op):
        fitted = queue.put(record)
    # An output that is its input stays as it is: another thread may have fed it during the wait.
    names = zip(op.inputs[1:], op.outputs, record, strict=False)
    return [None if source == target else blob for source, target, blob in names], fitted


@operator("SafeEnqueueBlobs", outputs=lambda inputs, arguments: inputs, host=True, differentiable=False)
def safe_enqueue_blobs(queue: BlobsQueue, *blobs: Any, op: OpContext) -> list[Any]:
    """Adds a copy of the blobs, and waits for room. Gives them, and then whether the queue was closed and full."""
    if len(op.outputs) != len(blobs) + 1:
        raise ArgumentError(f"it needs {len(blobs) + 1} outputs: one for each blob, and the last for the status")
    outputs, fitted = _enqueue(queue, blobs, op)
    return [*outputs, np.array(not fitted)]


@operator("EnqueueBlobs", outputs=lambda inputs, arguments: inputs - 1, host=True, differentiable=False)
def enqueue_blobs(queue: BlobsQueue, *blobs: Any, op: OpContext) -> list[Any]:
    """The same, but a queue that is closed and full is an error."""
    outputs, fitted = _enqueue(queue, blobs, op)
    if not fitted:
        raise QueueError("the queue is closed and full. SafeEnqueueBlobs reports that in its last output")
    return outputs


@operator("DequeueBlobs", host=True, differentiable=False)
def dequeue_blobs(queue: BlobsQueue, *, timeout_secs: float = 0.0, op: OpContext) -> list[Any]:
    """Takes the oldest record, and waits for one. A queue that is closed and empty is an error, as is a timeout."""
    with _queue(queue, len(op.outputs)).visited(op):
        record = queue.get(timeout_secs if timeout_secs > 0 else math.inf)
    if record is None and queue.is_closed:
        raise QueueError("the queue is closed and empty. SafeDequeueBlobs reports that in its last output")
    if record is None:
        raise QueueError(f"the queue stayed empty for {timeout_secs:g} s")
    return list(record)


@operator("SafeDequeueBlobs", outputs=2, host=True, differentiable=False)
def safe_dequeue_blobs(queue: BlobsQueue, *, num_records: int = 1, op: OpContext) -> list[Any]:
    """Takes `num_records` records and joins their rows. The last output says that the queue is closed and gave none."""
    require_at_least(1, num_records=num_records)
    records: list[Record] = []
    with _queue(queue, len(op.outputs) - 1).visited(op):
        while len(records) < num_records and (record := queue.get()) is not None:
            records.append(record)
    if not records:
        return [*[None] * queue.width, np.array(True)]
    return [*map(_joined, zip(*records, strict=True), op.outputs), np.array(False)]


def _joined(parts: Sequence[Any], name: str) -> Any:
    if len(parts) > 1 and (not all(map(np.ndim, parts)) or len({(x.shape[1:], x.dtype) for x in parts}) > 1):
        raise ShapeError(f"the records' values of {name!r} need rows of one shape and type, to be joined")
    return np.concatenate(parts) if len(parts) > 1 else parts[0]

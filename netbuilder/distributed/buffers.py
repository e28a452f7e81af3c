"""Gradients in flat buffers, where the backward pass writes them and MPI or the update reads them without a copy."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from netbuilder.compiler.memory import ALIGNMENT, Memory, allocate
from netbuilder.distributed import shares
from netbuilder.distributed.job import Job

Orders = dict[str, tuple[int, ...]]
"""For each array, its axes as they lie in memory."""


def agreed_orders(job: Job, memory: Memory, names: Collection[str]) -> Orders:
    """The layouts that rank 0's kernels have chosen."""
    return job.gather(
        "the first step", {name: memory.order(name) or tuple(range(memory[name].ndim)) for name in names}
    )[0]


def flat_bytes(memory: Memory, names: Collection[str]) -> int:
    return sum(-(-memory[name].nbytes // ALIGNMENT) * ALIGNMENT for name in names)


def views_of(flat: np.ndarray, memory: Memory, orders: Orders) -> dict[str, np.ndarray]:
    """Arrays like those named, one after the other in the bytes `flat`, each starting on a cache line."""
    views, start = {}, 0
    for name, order in orders.items():
        like = memory[name]
        view = flat[start : start + like.nbytes].view(like.dtype).reshape([like.shape[axis] for axis in order])
        views[name] = view.transpose(np.argsort(order))
        start += flat_bytes(memory, [name])
    return views


def adopt_gradients(memory: Memory, views: dict[str, np.ndarray], orders: Orders) -> None:
    """Move the gradients of these parameters to `views`."""
    for name, view in views.items():
        view[...] = memory.get(shares.values_blob(name), 0)
        memory.adopt(shares.values_blob(name), view, orders[name])


def gradient_buckets(job: Job, memory: Memory, names: Collection[str], bucket_bytes: int) -> list[np.ndarray]:
    """Move the gradients of these parameters to one buffer for each type, and cut those into buckets."""
    agreed, buckets = agreed_orders(job, memory, names), []
    for dtype in dict.fromkeys(memory[name].dtype for name in names):
        orders = {name: order for name, order in agreed.items() if memory[name].dtype == dtype}
        flat = allocate([flat_bytes(memory, orders)], np.dtype(np.uint8))
        adopt_gradients(memory, views_of(flat, memory, orders), orders)
        numbers, count = flat.view(dtype), bucket_bytes // dtype.itemsize
        buckets += [numbers[start : start + count] for start in range(0, len(numbers), count)]
    return buckets

"""Caffe2 renamed a net's blobs here, so that they would share memory.

Our compiler shares the memory of all that is not kept, so each function returns a copy of the net as it is. A workspace
keeps every named blob; a `Trainer` keeps only those that it is asked for.
"""

from __future__ import annotations

import copy
import enum
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from netbuilder import core
from netbuilder.proto.caffe2_pb2 import NetDef

__all__ = [
    "AssignmentAlgorithm",
    "Optimization",
    "optimize_inference_fast",
    "optimize_inference_for_dag",
    "optimize_interference",
    "release_blobs_when_used",
    "share_grad_blobs",
]


class AssignmentAlgorithm(enum.Enum):
    """Accepted by `optimize_interference`."""

    GREEDY = 0
    DYNAMIC_PROGRAMMING = 1


class Optimization(NamedTuple):
    """A net, the groups of blobs that were merged in it, and their new names. The last two are empty."""

    net: NetDef
    assignments: list[Any]
    blob_assignments: dict[str, str]


def _copy_of(net: core.Net | NetDef) -> NetDef:
    return copy.deepcopy(net.Proto() if isinstance(net, core.Net) else net)


def share_grad_blobs(
    net: core.Net,
    losses: Iterable[Any],
    param_grads: Iterable[Any],
    namescope: str,
    dont_share_blobs: Iterable[Any] | None = None,
    share_activations: bool = False,
    blob_shapes: Any = None,
) -> NetDef:
    """An unchanged copy of the net's proto."""
    return _copy_of(net)


def optimize_inference_for_dag(net: core.Net, input_blobs: Iterable[Any], namescope: str = "") -> NetDef:
    """An unchanged copy of the net's proto."""
    return _copy_of(net)


def optimize_inference_fast(net: NetDef, static_blobs: Iterable[Any]) -> NetDef:
    """An unchanged copy of the proto."""
    return _copy_of(net)


def release_blobs_when_used(
    netproto: NetDef, dont_free_blobs: Iterable[Any], selector_fun: Callable[[str], bool] | None = None
) -> NetDef:
    """An unchanged copy of the proto."""
    return _copy_of(netproto)


def optimize_interference(
    net: NetDef,
    static_blobs: Iterable[Any],
    ordering_function: Any = None,
    blob_sizes: Any = None,
    algo: AssignmentAlgorithm = AssignmentAlgorithm.GREEDY,
) -> Optimization:
    """An unchanged copy of the proto, in which no blobs were merged."""
    return Optimization(_copy_of(net), [], {})

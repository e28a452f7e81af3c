"""Immediate mode: each operator runs as it is made, in a workspace of its own. It is for debugging."""

from __future__ import annotations

import contextlib
import tempfile
from typing import Any

from netbuilder.core import operators
from netbuilder.errors import ArgumentError
from netbuilder.proto.caffe2_pb2 import OperatorDef
from netbuilder.workspace.space import Workspace

_cleanup = contextlib.ExitStack()
_active: list[Workspace] = []


def _workspace() -> Workspace:
    if not _active:
        raise ArgumentError("Immediate mode is off. Call StartImmediate first.")
    return _active[0]


def IsImmediate() -> bool:
    return bool(_active)


def StartImmediate(i_know: bool = False) -> None:
    """Start afresh. `i_know` silenced a warning in Caffe2, and there is none here."""
    StopImmediate()
    _active.append(Workspace(_cleanup.enter_context(tempfile.TemporaryDirectory())))
    operators.observers.append(RunOperatorImmediate)
    _cleanup.callback(operators.observers.remove, RunOperatorImmediate)


def StopImmediate() -> None:
    _active.clear()
    _cleanup.close()


def ImmediateBlobs() -> list[str]:
    return list(_workspace().blobs)


def RunOperatorImmediate(op: OperatorDef) -> None:
    _workspace().run_operator(op)


def FetchImmediate(name: Any) -> Any:
    return _workspace().fetch_blob(name)


def FeedImmediate(name: Any, arr: Any, device_option: Any = None) -> bool:
    return _workspace().feed_blob(name, arr, device_option)

"""Helpers for `unittest` tests of nets."""

from __future__ import annotations

import shutil
import tempfile
import unittest
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from netbuilder import core, workspace

__all__ = ["TestCase", "numOps", "randBlob", "randBlobFloat32", "randBlobsFloat32", "rand_array", "str_compare"]


def rand_array(*dims: int) -> np.ndarray:
    """float32 numbers between -0.5 and 0.5."""
    return np.asarray(np.random.random(dims) - 0.5, np.float32)


def randBlob(name: Any, type: Any, *dims: int, offset: float = 0.0) -> None:
    """Feed a blob numbers between `offset` and `offset + 1`."""
    workspace.FeedBlob(name, np.asarray(np.random.random(dims) + offset, type))


def randBlobFloat32(name: Any, *dims: int, offset: float = 0.0) -> None:
    randBlob(name, np.float32, *dims, offset=offset)


def randBlobsFloat32(names: Iterable[Any], *dims: int, offset: float = 0.0) -> None:
    for name in names:
        randBlobFloat32(name, *dims, offset=offset)


def numOps(net: core.Net) -> int:
    return len(net.Proto().op)


def str_compare(a: str | bytes, b: str | bytes, encoding: str = "utf8") -> bool:
    """Whether two strings are equal, be they text or bytes."""
    return len({text.decode(encoding) if isinstance(text, bytes) else text for text in (a, b)}) == 1


def get_default_test_flags() -> list[str]:
    return ["caffe2", "--caffe2_log_level=0"]


class TestCase(unittest.TestCase):
    """Each test starts with an empty current workspace, and with one of its own in `self.ws`."""

    def setUp(self) -> None:
        self.ws = workspace.Workspace()
        workspace.ResetWorkspace()

    def tearDown(self) -> None:
        workspace.ResetWorkspace()

    def make_tempdir(self) -> Path:
        """A folder that is removed after the test."""
        folder = tempfile.mkdtemp()
        self.addCleanup(shutil.rmtree, folder, ignore_errors=True)
        return Path(folder)

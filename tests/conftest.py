"""What every test shares: a kernel cache of the run's own, and the choice of engine."""

from __future__ import annotations

import os
import shutil
import signal
import tempfile

import pytest


def pytest_configure(config: pytest.Config) -> None:
    """Keep the run out of the user's kernel cache. Workers and subprocesses inherit the variable."""
    if os.environ.get("NETBUILDER_CACHE_DIR"):
        return
    folder = os.environ["NETBUILDER_CACHE_DIR"] = tempfile.mkdtemp(prefix="netbuilder-tests-")
    config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


@pytest.fixture
def reference_engine(monkeypatch: pytest.MonkeyPatch) -> None:
    """Run the test on the NumPy engine, which compiles nothing."""
    monkeypatch.setenv("NETBUILDER_ENGINE", "reference")


@pytest.fixture(params=["reference", "jit"])
def engine(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> str:
    """Run the test once on each engine; the value is the engine's name."""
    if request.param == "reference":
        monkeypatch.setenv("NETBUILDER_ENGINE", "reference")
    else:
        monkeypatch.delenv("NETBUILDER_ENGINE", raising=False)
    return str(request.param)


@pytest.fixture(params=os.environ.get("NETBUILDER_VECTOR_BITS", "128 256 512").split())
def vector_width(request, monkeypatch):
    """The vectors and tiles of NEON, AVX2 and AVX-512, whatever this CPU has, or only those that the run has set."""
    monkeypatch.setenv("NETBUILDER_VECTOR_BITS", request.param)


@pytest.fixture
def small_tiles(monkeypatch):
    """Attention takes more than 32 keys in tiles of 32."""
    monkeypatch.setattr("netbuilder.compiler.long_rows._MOST_WHOLE_ROW", 32)
    monkeypatch.setattr("netbuilder.compiler.lowering.attention._TILE_BYTES", 0)
    monkeypatch.setattr("netbuilder.compiler.lowering.attention._LEAST_TILE", 32)


@pytest.fixture
def default_sigint():
    """A shell starts background jobs with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)

"""Scripts that the distributed tests run under mpiexec, and the way to start them."""

import importlib.util
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
MPIEXEC = shutil.which("mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))

needs_mpi = pytest.mark.skipif(not (MPIEXEC and importlib.util.find_spec("mpi4py")), reason="needs mpiexec and mpi4py")


def start(ranks, *arguments, folder, engine="reference"):
    """`python *arguments` on so many ranks, or without mpiexec for None."""
    environment = os.environ | {"PYTHONPATH": str(ROOT), "NETBUILDER_ENGINE": engine, "OPENBLAS_NUM_THREADS": "1"}
    launcher = [MPIEXEC, "-n", str(ranks)] if ranks else []
    return subprocess.Popen(
        [*launcher, sys.executable, *map(str, arguments)],
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process, seconds=180):
    """The status and all output. A job that hangs fails the test."""
    try:
        output = process.communicate(timeout=seconds)[0]
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGTERM)
        pytest.fail(f"The job hangs:\n{process.communicate(timeout=30)[0]}")
    return process.returncode, output


def run(ranks, script, *arguments, folder, engine="reference"):
    """Run one of the scripts here."""
    return finish(start(ranks, "-m", f"{__name__}.{script}", *arguments, folder=folder, engine=engine))

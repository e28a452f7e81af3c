"""`--workers`: the command starts itself again under mpiexec, and there the first rank speaks and writes for all."""

from __future__ import annotations

import contextlib
import ctypes
import os
import secrets
import shutil
import signal
import subprocess
import sys
import sysconfig
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import click

from netbuilder.errors import ArgumentError, DistributedError, MissingExtraError, require
from netbuilder.training.strategy import Strategy

_SIGNAL_ON_DEATH_OF_PARENT = 1
# Open MPI would refuse more ranks than cores, and tie each rank's threads to one core. Versions 4 and 5 name it apart.
_OPEN_MPI_SETTINGS = {
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}
_END = "the end of the command"


@dataclass(frozen=True)
class Crew:
    """This process's place among those that train."""

    strategy: Strategy | None = None
    seed: int | None = None
    """For a config that names none."""
    is_first: bool = True


def find_launcher() -> str:
    """The mpiexec beside this Python belongs to the MPI that mpi4py loads, so it comes before any other."""
    from netbuilder.distributed.job import INSTALL_MPI

    require("mpi4py", "distributed")
    folders = (sysconfig.get_path("scripts"), str(Path(sys.executable).parent), None)
    if launcher := next(filter(None, (shutil.which("mpiexec", path=folder) for folder in folders)), None):
        return launcher
    raise MissingExtraError(f"--workers needs mpiexec. {INSTALL_MPI}")


@contextlib.contextmanager
def crew_of(workers: int | None, words: Sequence[str]) -> Iterator[Crew]:
    """For several workers, join the launcher's job; or, without one, run `words` on a new job and exit as it does."""
    if workers is None or workers == 1:
        yield Crew()
        return
    from netbuilder.distributed import AllReduce, job

    if (joined := job.current()) is None:
        raise click.exceptions.Exit(_launch(workers, words))
    if joined.rank:
        warnings.simplefilter("ignore")
    try:
        if workers != joined.size:
            raise ArgumentError(f"--workers is {workers}, but the launcher started {joined.size} processes.")
        yield Crew(AllReduce(), joined.gather("the command", secrets.randbits(31))[0], joined.rank == 0)
    except (Exception, KeyboardInterrupt) as error:
        is_common = isinstance(error, DistributedError)
        with contextlib.suppress(DistributedError):
            is_common = all(joined.gather(_END, True))
        if joined.rank == 0 or not is_common:
            raise
    else:
        joined.gather(_END, False)


def _launch(workers: int, words: Sequence[str]) -> int:
    from netbuilder.distributed.job import RANK_PID

    variables = _OPEN_MPI_SETTINGS | {name: value for name, value in os.environ.items() if name != RANK_PID}
    command = [find_launcher(), "-n", str(workers), sys.executable, "-m", "netbuilder", *words]
    # In a session of its own, mpiexec gets no Ctrl-C, about which it would print. Ranks take SIGTERM for one.
    tie = _die_with_parent if sys.platform == "linux" else None
    with subprocess.Popen(
        command, env=variables, stdin=subprocess.DEVNULL, start_new_session=True, preexec_fn=tie
    ) as process:
        while True:
            try:
                return process.wait() % 256
            except KeyboardInterrupt:
                process.terminate()


def _die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_SIGNAL_ON_DEATH_OF_PARENT, signal.SIGKILL)

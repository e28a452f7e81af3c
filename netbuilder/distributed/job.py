"""The processes of an MPI job: how they wait, agree, and end together."""

from __future__ import annotations

import atexit
import contextlib
import dis
import faulthandler
import functools
import gc
import importlib
import os
import pickle
import socket
import sys
import threading
import time
import traceback
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType, TracebackType
from typing import Any, NoReturn, TypeVar

import numpy as np

from netbuilder.errors import DistributedError, MissingExtraError, NetBuilderError, require
from netbuilder.limits import allowed_cpus, available_cores, most_threads

T = TypeVar("T")

_SIZE_VARIABLES = {
    "PMI_SIZE": "",
    "OMPI_COMM_WORLD_SIZE": "",
    "MV2_COMM_WORLD_SIZE": "",
    "MPI_LOCALNRANKS": "",
    "WORLD_SIZE": "torchrun and its kin cannot start an MPI job. ",
    "SLURM_STEP_NUM_TASKS": "Pass --mpi=pmi2 or --mpi=pmix to srun, or call mpiexec in the batch script. ",
}
"""Where launchers say how many processes they started, with advice. An inner launcher comes before an outer one."""
_CONTACT_VARIABLES = ("PMIX_RANK", "PMI_PORT")
"""With these, only MPI knows."""
RANK_PID = "NETBUILDER_RANK_PID"
INSTALL_MPI = (
    "Install Microsoft MPI, or run: pip install impi-rt"
    if sys.platform == "win32"
    else "In netbuilder's checkout, run: pip install '.[distributed]'"
)
_JOIN_VARIABLE = "NETBUILDER_JOIN_SECONDS"
_SLOT_BYTES = 256
"""A message that fits here is gathered in one round."""
_VOTE_SECONDS = 2.0
"""How long a rank that has failed waits for all others to fail alike."""
_LONGEST_SLEEP = 1e-3
_yield_core = getattr(os, "sched_yield", functools.partial(time.sleep, 0))
_END = "the end of its script"


def rank() -> int:
    """The number of this process in its job, from 0. Rank 0 is always a worker."""
    return 0 if (job := current()) is None else job.rank


def size() -> int:
    """How many processes the job has: 1 under plain `python`."""
    return 1 if (job := current()) is None else job.size


def current() -> Job | None:
    """The job of this process; None if it is alone, which needs no MPI."""
    launched = _sign_of_others() is not None or any(name in os.environ for name in _CONTACT_VARIABLES)
    if (mpi := sys.modules.get("mpi4py.MPI")) and mpi.Is_initialized() and not mpi.Is_finalized():
        launched = launched or mpi.COMM_WORLD.size > 1
    return _joined() if launched and not _is_helper() else None


def _sign_of_others() -> str | None:
    """The variable by which the innermost launcher says that it started several processes."""
    name = next((name for name in _SIZE_VARIABLES if os.environ.get(name, "").isdecimal()), None)
    return name if name and int(os.environ[name]) > 1 else None


def _is_helper() -> bool:
    """A process that a rank has started, to load data say, inherits the launcher's variables but is no rank."""
    return os.environ.setdefault(RANK_PID, str(os.getpid())) != str(os.getpid())


@functools.cache
def _joined() -> Job | None:
    mpi = _wait_for_all_ranks_to_start()
    if mpi.COMM_WORLD.size > 1:
        return Job(mpi)
    if name := _sign_of_others():
        raise DistributedError(
            f"The launcher started several processes ({name} is {os.environ[name]}), but MPI sees only this one, so "
            f"each would train alone. {_SIZE_VARIABLES[name]}Use the mpiexec of the MPI that mpi4py loads: the one "
            f"beside this Python, with the distributed extra. If the processes are meant to work apart, unset {name}."
        )
    return None


def _wait_for_all_ranks_to_start() -> Any:
    """A launcher overlooks a rank that ends before MPI_Init. That call holds the GIL, so Python cannot time it."""
    setting = os.environ.get(_JOIN_VARIABLE, "120")
    if not setting.isdecimal() or not int(setting):
        raise DistributedError(f"{_JOIN_VARIABLE} is {setting!r}, but must be a whole number of seconds.")
    require("mpi4py", "distributed")
    faulthandler.dump_traceback_later(int(setting), file=2, exit=True)
    try:
        return importlib.import_module("mpi4py.MPI")
    except (ImportError, RuntimeError) as error:
        raise MissingExtraError(f"mpi4py finds no MPI library. {INSTALL_MPI}") from error
    finally:
        faulthandler.cancel_dump_traceback_later()


class Job:
    """Every meeting of the ranks goes through `gather`, under a name. So ranks that go different ways are told so."""

    def __init__(self, mpi: Any) -> None:
        self.mpi, self.rank, self.size = mpi, mpi.COMM_WORLD.rank, mpi.COMM_WORLD.size
        self._kept: list[tuple[weakref.ref[Any], Callable[[], None], bool]] = []
        self._pid, self._meetings, self._depth, self._spin_seconds = os.getpid(), 0, 0, 0.0
        self._last_exit: tuple[SystemExit, FrameType] | None = None
        self._failed_exit: SystemExit | None = None
        self._watch_the_end()
        self.world, self._alarms = self.channel(), self.channel()
        host, cores = socket.gethostname(), allowed_cpus()
        places = self.gather("the import of netbuilder.distributed", (host, cores))
        neighbours = sum(host == other and not cores.isdisjoint(theirs) for other, theirs in places)
        self.is_one_machine = len({other for other, _ in places}) == 1
        self.threads = available_cores(neighbours)
        """This rank's part of the cores that it shares with others."""
        self.is_crowded = any(self.collect(self.world, neighbours > most_threads()))
        """Whether some ranks have no core to themselves."""
        self._spin_seconds = 2e-4 if self.is_crowded else 0.02

    def channel(self) -> Any:
        """A new communicator of all ranks, whose messages mix with no others."""
        channel, request = self.mpi.COMM_WORLD.Idup()
        self.wait([request])
        return channel

    def keep_for(self, owner: object, release: Callable[[], None], at_exit: bool) -> None:
        """Call `release` on all ranks once `owner` is gone on all: one rank's trainer may need another's part."""
        self._kept.append((weakref.ref(owner), release, at_exit))

    def release_unused(self, place: str) -> None:
        if self._kept:
            gc.collect()
            uses = self.gather(place, [owner() is not None for owner, _, _ in self._kept])
            for entry, *used in zip(list(self._kept), *uses, strict=True):
                if not any(used):
                    self._kept.remove(entry)
                    entry[1]()

    def polls(self) -> Iterator[float]:
        """Yields the seconds so far, with pauses that grow. MPI's own waits spin, and starve other ranks."""
        began, waited = time.perf_counter(), 0.0
        while True:
            yield waited
            waited = time.perf_counter() - began
            if self._failed_exit is not None and waited > _VOTE_SECONDS:
                self.abort(self._failed_exit)
            if waited < self._spin_seconds:
                _yield_core()
            else:
                time.sleep(min(waited / 32, _LONGEST_SLEEP))

    def wait(self, requests: Sequence[Any]) -> None:
        for _ in self.polls():
            if self.mpi.Request.Testall(requests):
                return

    def collect(self, channel: Any, value: T) -> list[T]:
        """The `value` of each rank of `channel`."""
        message = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        slots = np.empty((channel.size, _SLOT_BYTES), np.uint8)
        own = (len(message).to_bytes(8, "little") + message[: _SLOT_BYTES - 8]).ljust(_SLOT_BYTES, b"\0")
        self.wait([channel.Iallgather(own, slots)])
        lengths = slots.view("<i8")[:, 0].tolist()
        if max(lengths) <= _SLOT_BYTES - 8:
            return [pickle.loads(slot[8:].data) for slot in slots]
        joined = np.empty(sum(lengths), np.uint8)
        self.wait([channel.Iallgatherv(message, (joined, lengths))])
        return [pickle.loads(part.data) for part in np.split(joined, np.cumsum(lengths)[:-1])]

    def gather(self, place: str, value: T) -> list[T]:
        """Each rank's `value`, once all have come to the `place`."""
        self._meetings += 1
        places, values = zip(*self.collect(self.world, (place, value)), strict=True)
        if (other := _dissenter(places)) is not None:
            raise DistributedError(
                f"Rank 0 is at {places[0]}, but rank {other} is at {places[other]}. All ranks must make the same "
                "calls that train or change a trainer; predict, evaluate, get_params and save are free."
            )
        return list(values)

    def agree(self, place: str, facts: Mapping[str, object] = {}) -> None:
        """Meet at `place`, and require that all ranks state the same `facts`."""
        if _dissenter(self.gather(place, zlib.crc32(repr(facts).encode()))) is None:
            return
        stated = self.gather(place, {name: repr(fact) for name, fact in facts.items()})
        other = _dissenter(stated) or 0
        name = next((x for x in (*stated[0], *stated[other]) if stated[0].get(x) != stated[other].get(x)), "order")
        first, second = (stated[each].get(name, "missing")[:300] for each in (0, other))
        raise DistributedError(
            f"The ranks differ at {place}: {name} is {first} on rank 0, but {second} on rank {other}. Every rank must "
            "build the same model, and pass the same arguments and the whole data. Seed what is random in them."
        )

    def raise_first(self, place: str, error: NetBuilderError | None) -> None:
        """If any rank has an error, raise the first one on all."""
        for number, found in enumerate(self.gather(place, None if error is None else _portable(error))):
            if found is not None:
                raise error if number == self.rank and error is not None else found

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Around work of all ranks. An exception gets out only if it is raised on all; otherwise it ends the job."""
        self._depth += 1
        try:
            yield
        except BaseException as error:
            if self._depth == 1:
                self._fail(error)
            raise
        finally:
            self._depth -= 1

    def _fail(self, error: BaseException) -> None:
        own, votes = (
            np.array([zlib.crc32(type(error).__name__.encode()), self._meetings]),
            np.empty((self.size, 2), int),
        )
        request = self._alarms.Iallgather(own, votes)
        for waited in self.polls():
            if request.Test():
                break
            if waited > _VOTE_SECONDS:
                self.abort(error)
        if (votes != own).any():
            self.abort(error)
        vars(error)["is_on_every_rank"] = True

    def abort(self, error: BaseException) -> NoReturn:
        """End all ranks, after saying why."""
        status = error.code if isinstance(error, SystemExit) and isinstance(error.code, int) else 1
        try:
            cause = "".join(traceback.format_exception(error.with_traceback(None) if self._failed_exit else error))
            print(f"{cause}netbuilder: rank {self.rank} of {self.size} has failed, so the job ends.", file=sys.stderr)
            sys.stderr.flush()
            sys.stdout.flush()
            time.sleep(0.2)  # The launcher drops what it has not yet passed on.
        finally:
            self.mpi.COMM_WORLD.Abort(130 if isinstance(error, KeyboardInterrupt) else status % 256 or 1)
            os._exit(1)

    def _watch_the_end(self) -> None:
        """Left alone, a rank that ends would wait in MPI_Finalize for others that wait for it."""
        show, leave = sys.excepthook, sys.exit

        def on_exception(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
            if os.getpid() == self._pid and not hasattr(error, "is_on_every_rank"):
                self._fail(error)
            if self.rank == 0 or os.getpid() != self._pid:
                show(kind, error, trace)

        @functools.wraps(leave)
        def noted_exit(status: Any = None, /) -> NoReturn:
            try:
                leave(status)
            except SystemExit as error:  # Python tells no hook of the status with which it ends.
                if error.code and threading.current_thread() is threading.main_thread():
                    self._last_exit = error, list(traceback.walk_stack(sys._getframe()))[-1][0]
                raise

        sys.excepthook, sys.exit = on_exception, noted_exit
        atexit.register(self._end)

    def _end(self) -> None:
        if os.getpid() != self._pid or self.mpi.Is_finalized():
            return
        if self._last_exit is not None and not _has_returned(self._last_exit[1]):
            self._failed_exit = self._last_exit[0]
        try:
            self.gather(_END, None)
        except BaseException as error:
            self.abort(self._failed_exit or error.with_traceback(None))
        for _, release, at_exit in self._kept:
            if at_exit:
                release()


def _has_returned(frame: FrameType) -> bool:
    """Whether a finished frame came to its end, so that an exception raised under it was caught."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")


def _portable(error: NetBuilderError) -> NetBuilderError:
    """A twin that can be pickled."""
    twin = next(base for base in type(error).__mro__ if base.__module__ == NetBuilderError.__module__)(str(error))
    vars(twin).update({name: x for name, x in vars(error).items() if isinstance(x, int | str | None)})
    return twin


def _dissenter(values: Sequence[object]) -> int | None:
    return next((number for number, value in enumerate(values) if value != values[0]), None)

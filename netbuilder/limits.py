"""What this process may use of the machine: cores and memory, under affinity, cgroups and rlimits."""

from __future__ import annotations

import functools
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from netbuilder.errors import MemoryLimitError

CGROUPS = Path("/sys/fs/cgroup")
CPUS = Path("/sys/devices/system/cpu")
MEMBERSHIP = Path("/proc/self/cgroup")
_TOO_SMALL_TO_ASK = 1 << 24


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """This process's control group and its ancestors, in version 1 or 2: a limit on any of them holds."""
    for line in _words(MEMBERSHIP):
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            path = Path(group.lstrip("/"))
            yield from (CGROUPS / controllers / part for part in (path, *path.parents))


@functools.cache
def _cpu_quota() -> float:
    quota = math.inf
    for folder in _cgroup_folders("cpu"):
        share = _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        if len(share) == 2 and all(word.isdigit() for word in share):
            quota = min(quota, int(share[0]) / int(share[1]))
    return quota


def allowed_cpus() -> frozenset[int]:
    """The numbers of the logical processors that this process may run on."""
    return frozenset(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def most_threads() -> int:
    """How many threads can run at once."""
    return max(1, int(min(len(allowed_cpus()), _cpu_quota() + 0.5)))


@functools.cache
def _physical_cores(cpus: frozenset[int]) -> int:
    if sys.platform == "linux":  # psutil counts the whole machine's, and a job may have been given any of them.
        siblings = (_words(CPUS / f"cpu{cpu}/topology/thread_siblings_list") or [str(cpu)] for cpu in cpus)
        return len(set(map(tuple, siblings)))
    import psutil

    return psutil.cpu_count(logical=False) or len(cpus)


def available_cores(processes: int = 1) -> int:
    """The default number of threads: this process's part of the physical cores, or OMP_NUM_THREADS if that is less.

    Kernels keep a core's vector units busy, so a second thread on the same core only halves its caches.
    """
    cores = max(1, min(most_threads(), _physical_cores(allowed_cpus())) // processes)
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()  # A list gives the levels of nesting.
    return min(cores, int(asked) or cores) if asked.isdecimal() else cores


def _physical_memory() -> int:
    if sys.platform == "linux":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    import psutil

    return psutil.virtual_memory().total


def available_memory() -> float:
    """The most bytes that one more allocation could get."""
    limits = [_physical_memory()]
    for folder in _cgroup_folders("memory"):
        words = _words(folder / "memory.max") + _words(folder / "memory.limit_in_bytes")
        limits += [int(word) for word in words if word.isdigit()]
    if sys.platform != "win32":
        import resource

        pages = _words(Path("/proc/self/statm"))
        for kind, column in ((resource.RLIMIT_AS, 0), (resource.RLIMIT_DATA, 5)):
            cap = resource.getrlimit(kind)[0]
            if cap != resource.RLIM_INFINITY:
                limits.append(max(0, cap - (int(pages[column]) * resource.getpagesize() if pages else 0)))
    return min(limits)


def describe_size(nbytes: float) -> str:
    units = ["bytes", "KiB", "MiB", "GiB", "TiB", "PiB"]
    power = min(int(math.log2(max(nbytes, 1))) // 10, len(units) - 1)
    return f"{nbytes / 1024**power:,.{1 if power else 0}f} {units[power]}"


def reserve(nbytes: int, what: str) -> None:
    """Refuse, before anything is allocated, a need that this process cannot meet."""
    if nbytes > _TOO_SMALL_TO_ASK and nbytes > (limit := available_memory()):
        raise MemoryLimitError(
            f"{what} needs {describe_size(nbytes)} of memory, but this process can have only "
            f"{describe_size(limit)}. Use smaller sizes or a smaller batch."
        )

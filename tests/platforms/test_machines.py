"""Cores, caches and clocks, as each system tells them; and kernels for a Mac."""

import sys

import numpy as np
import pytest
from llvmlite import binding
from packaging.requirements import Requirement

from netbuilder import limits
from netbuilder.kernels import caches
from netbuilder.kernels.builder import ENTRY
from netbuilder.proto import databases
from netbuilder.runtime import native
from tests.platforms.emulate import requirements
from tests.platforms.for_macos import missing_functions


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text + "\n")


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems are asked through psutil")
@pytest.mark.parametrize(
    ("allowed", "variable", "processes", "threads"),
    [
        (range(8), "", 1, 4),
        (range(4), "", 1, 4),
        ([0, 4, 1, 5], "", 1, 2),
        (range(8), "3", 1, 3),
        (range(8), "2,4", 1, 2),
        (range(8), "64", 1, 4),
        (range(8), "0", 1, 4),
        (range(8), "many", 1, 4),
        (range(8), "2", 2, 2),
        (range(8), "", 8, 1),
    ],
)
def test_the_default_threads_are_physical_cores(monkeypatch, tmp_path, allowed, variable, processes, threads):
    write(tmp_path, {f"cpu{cpu}/topology/thread_siblings_list": f"{cpu % 4},{cpu % 4 + 4}" for cpu in range(8)})
    monkeypatch.setattr(limits, "CPUS", tmp_path)
    monkeypatch.setattr(limits, "_physical_cores", limits._physical_cores.__wrapped__)
    monkeypatch.setattr(limits, "_cpu_quota", lambda: 100)
    monkeypatch.setattr(limits.os, "sched_getaffinity", lambda _: set(allowed))
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    assert (limits.available_cores(processes), limits.most_threads()) == (threads, len(allowed))


def test_this_machine_tells_its_memory_and_cores():
    assert 2**28 < limits.available_memory() < 2**50
    assert 1 <= limits.available_cores() <= limits.most_threads()


def test_caches_on_linux_and_macos(monkeypatch, tmp_path):
    for place, entry in enumerate([("1", "Instruction", "64K"), ("1", "Data", "48K"), ("2", "Unified", "1280K")]):
        write(tmp_path / f"index{place}", dict(zip(("level", "type", "size"), entry, strict=True)))
    monkeypatch.setattr(caches, "LINUX_CACHES", tmp_path)
    assert [caches._on_linux(level) >> 10 for level in (1, 2, 3)] == [48, 1280, 0]

    intel = {"hw.l1dcachesize": 32 << 10, "hw.l2cachesize": 256 << 10}
    apple = {
        "hw.perflevel0.l1dcachesize": 128 << 10,
        "hw.perflevel0.l2cachesize": 12 << 20,
        "hw.perflevel0.cpusperl2": 4,
    }
    for answers, expected in ((intel, [32, 256]), (intel | apple, [128, 3072])):
        monkeypatch.setattr(caches, "_sysctl", lambda name, answers=answers: answers.get(name, 0))
        assert [caches._on_macos(level) >> 10 for level in (1, 2)] == expected


@pytest.mark.skipif(sys.platform != "win32", reason="It asks Windows")
def test_caches_on_windows():
    assert 16 << 10 <= caches.data_cache_bytes(1) < caches.data_cache_bytes(2) <= 32 << 20


FILL = f"""
define i64 @{ENTRY}(ptr %to, i64 %bytes, ptr %pattern, i64 %unused) {{
  call void @memset_pattern16(ptr %to, ptr %pattern, i64 %bytes)
  ret i64 0
}}
declare void @memset_pattern16(ptr, ptr, i64)
"""


@pytest.mark.parametrize("size", [0, 4, 16, 44])
def test_a_kernel_brings_apples_fill_function(size):
    fill = native._native(FILL, native.current_target(), lambda: (binding.parse_assembly(FILL), ()))
    pattern, filled = np.arange(1, 17, dtype=np.uint8), np.zeros(50, np.uint8)
    fill.function(filled.ctypes.data, size, pattern.ctypes.data, 0)
    assert filled.tolist() == [*np.resize(pattern, size), *[0] * (50 - size)]


@pytest.mark.skipif(sys.platform == "win32", reason="llvmlite makes no Mach-O there")
def test_the_check_for_macos_sees_the_calls_that_llvm_adds():
    quotient = f"define i128 @{ENTRY}(i128 %a, i128 %b) {{\n %c = sdiv i128 %a, %b\n ret i128 %c\n}}"
    assert missing_functions(binding.parse_assembly(quotient)) == {"__divti3"}
    assert missing_functions(binding.parse_assembly(FILL)) == set()


def test_no_extra_asks_for_mpich_on_windows():
    wanted = [each for each in map(Requirement, requirements("test")) if each.name == "mpich"]
    assert [each.marker.evaluate({"sys_platform": system}) for each in wanted for system in ("linux", "win32")] == [
        1,
        0,
    ]


def test_an_lmdb_file_is_about_as_large_as_its_data(tmp_path):
    pytest.importorskip("lmdb")
    items = [(key.to_bytes(3, "big"), b"") for key in range(250_000)]  # Their overhead makes the map grow.
    path = str(tmp_path / "db")
    databases.write("lmdb", path, items[:1])
    assert (tmp_path / "db/data.mdb").stat().st_size < 2**20
    databases.write("lmdb", path, items[1:], append=True)
    assert (tmp_path / "db/data.mdb").stat().st_size < 2**25
    assert list(databases.records("lmdb", path)) == items

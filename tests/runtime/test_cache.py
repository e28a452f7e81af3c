"""The kernel cache, used by real processes."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import netbuilder

ROOT = Path(netbuilder.__file__).parent.parent
SCRIPT = """
import sys
import numpy as np
from netbuilder import graph as g
from netbuilder.compiler import Memory, compile_plan
from netbuilder.runtime.native import Statistics

memory = Memory()
memory.put("x", np.arange(100, dtype=np.float32))
compile_plan({"y": (g.placeholder("x", [100]) * 2).sum()}, memory).run()
print(memory["y"], Statistics.kernels, "numba" in sys.modules)
"""


def start(cache, root=ROOT, **settings):
    environment = {**os.environ, "NETBUILDER_CACHE_DIR": str(cache), "NETBUILDER_ENGINE": "jit"}
    command = [sys.executable, "-c", SCRIPT]
    return subprocess.Popen(
        command, cwd=root, env=environment | settings, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def finish(process):
    """How many kernels it compiled, whether it loaded numba, and what it told the user."""
    out, err = process.communicate(timeout=300)
    assert process.returncode == 0, err
    value, compiled, used_numba = out.split()
    assert value == "9900.0"
    return int(compiled), used_numba == "True", err


@pytest.fixture(scope="module")
def filled_by_four_at_once(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache") / "kernels"
    return folder, [finish(process) for process in [start(folder) for _ in range(4)]]


@pytest.fixture
def cache(filled_by_four_at_once, tmp_path):
    return shutil.copytree(filled_by_four_at_once[0], tmp_path / "kernels")


def test_a_cold_start_says_that_it_compiles(filled_by_four_at_once):
    folder, outcomes = filled_by_four_at_once
    assert any("compiling" in said for _, _, said in outcomes)
    assert {path.suffix for path in folder.iterdir()} == {".kernel"}


def test_a_warm_start_is_silent_and_needs_no_numba(cache):
    assert finish(start(cache)) == (0, False, "")


@pytest.mark.parametrize("damage", ["cut", "zeroed", "emptied", "swapped"])
def test_a_damaged_cache_heals(cache, damage):
    files = sorted(cache.iterdir())
    contents = [path.read_bytes() for path in files]
    for path, data, other in zip(files, contents, contents[1:] + contents[:1], strict=True):
        zeroed = data[:150] + bytes(256) + data[406:]
        path.write_bytes({"cut": data[: len(data) // 2], "zeroed": zeroed, "emptied": b"", "swapped": other}[damage])
    assert finish(start(cache))[0] == len(files)
    assert finish(start(cache))[0] == 0


def test_a_cache_that_cannot_be_written_is_bypassed(tmp_path):
    (tmp_path / "file").touch()
    assert finish(start(tmp_path / "file" / "kernels"))[0] > 0


def test_another_cpu_gets_code_of_its_own(cache):
    before = len(list(cache.iterdir()))
    assert finish(start(cache, NUMBA_CPU_NAME="generic"))[0] == before
    assert finish(start(cache))[0] == 0


def test_changed_sources_find_no_stale_code(cache, tmp_path):
    package = shutil.copytree(ROOT / "netbuilder", tmp_path / "changed" / "netbuilder")
    with (package / "kernels" / "values.py").open("a") as file:
        file.write("# Another version.\n")
    assert finish(start(cache, package.parent))[0] > 0

import multiprocessing
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from netbuilder import graph as g
from netbuilder import limits
from netbuilder.compiler import Memory, compile_plan


def rotation(threads):
    """Each step moves every column one place on, in a product large enough to be split."""
    memory = Memory()
    memory.put("x", np.arange(128 * 128, dtype=np.float32).reshape(128, 128))
    shift = g.constant(np.roll(np.eye(128, dtype=np.float32), 1, axis=1))
    plan = compile_plan({"x": g.placeholder("x", (128, 128)) @ shift}, memory, threads=threads, engine="jit")
    assert plan.prepare().tape.threads > 1
    return plan


def turns_correctly(plan, steps=300):
    before = plan.memory["x"].copy()
    for _ in range(steps // 3):
        plan.run(3)
    return (plan.memory["x"] == np.roll(before, steps, axis=1)).all()


@pytest.mark.parametrize("threads", [2, 64])
def test_any_number_of_threads(threads):
    assert turns_correctly(rotation(threads))


def test_plans_in_several_threads_share_the_team():
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(lambda _: turns_correctly(rotation(2)), range(3)))


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_runs_its_own_copy():
    plan = rotation(2)
    plan.run()
    before = plan.memory["x"].copy()
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(not turns_correctly(plan)))
    child.start()
    child.join(120)
    assert child.exitcode == 0
    assert (plan.memory["x"] == before).all()
    assert turns_correctly(plan)


def test_denormals_are_flushed_only_during_a_call():
    memory, small = Memory(), np.full(3, 1e-20, np.float32)
    memory.put("x", small)
    compile_plan({"y": g.placeholder("x", [3]) ** 2}, memory, engine="jit").run()
    assert not memory["y"].any()
    assert (small * small).all()


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/jobs/one",
            {"jobs/cpu.max": "100000 100000", "jobs/one/cpu.max": "max 100000", "jobs/memory.max": "20000000"},
        ),
        (
            "4:cpu,cpuacct:/\n3:memory:/",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": "50000",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "20000000",
            },
        ),
    ],
)
def test_control_groups_limit_cores_and_memory(monkeypatch, tmp_path, membership, files):
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(limits, "CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(limits, "_cpu_quota", limits._cpu_quota.__wrapped__)
    assert (limits.available_cores(), limits.available_memory()) == (1, 20_000_000)


def test_affinity_limits_cores(monkeypatch):
    monkeypatch.setattr(limits.os, "sched_getaffinity", lambda _: {5}, raising=False)
    assert limits.available_cores() == 1

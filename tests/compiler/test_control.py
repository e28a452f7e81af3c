"""Compiled branches and loops against the reference engine."""

import signal
import threading

import numpy as np
import pytest

from netbuilder import graph as g
from netbuilder.compiler import Memory, compile_plan
from netbuilder.compiler.lowering import control
from tests.support.control_cases import CASES, build, random_case
from tests.support.engines import assert_engines_agree, run


@pytest.mark.parametrize("case", [*CASES, *map(random_case, range(6))], ids=lambda case: case.__name__)
def test_values_and_gradients_agree(case):
    inputs, outputs, feeds = build(case, dtype=np.float32)
    found = g.gradients(outputs, [y if y.dtype.kind == "f" else None for y in outputs], list(inputs.values()))
    dense = [g.dense(dx, x) for dx, x in zip(found, inputs.values(), strict=True)]
    assert_engines_agree([*outputs, *dense], feeds, threads=(3,), steps=2, tolerance=1e-4)


def test_a_check_in_an_untaken_branch_does_not_fire():
    x = g.placeholder("x", ())
    (y,) = g.cond(x > -5, lambda: [g.check(x, x >= 0, "{value} is negative")], lambda: [3 * x])
    assert run({"y": y}, {"x": np.float32(-7)})["y"] == -21
    with pytest.raises(g.CheckError, match=r"-1\.0 is negative"):
        run({"y": y}, {"x": np.float32(-1)})


@pytest.mark.parametrize("reverse", [False, True])
def test_a_check_in_a_scan_names_its_value_and_leaves_the_state(reverse):
    def step(total, row):
        return [total + g.check(row, row >= 0, "{value} at {index}")]

    memory, rows = Memory(), np.ones((4, 3), np.float32)
    (total,), _ = g.scan(step, [g.placeholder("total", (3,))], [g.placeholder("rows", (4, 3))], reverse)
    plan = compile_plan({"total": total}, memory, engine="jit")
    memory.put("total", np.zeros(3, np.float32))
    memory.put("rows", rows)
    memory["rows"][2, 1] = -8
    with pytest.raises(g.CheckError, match=r"-8\.0 at 1"):
        plan.run()
    assert not memory["total"].any()
    memory.borrow("rows", rows)  # Another address, and a loop that was left half way.
    plan.run(2)
    assert memory["total"].tolist() == [8, 8, 8]


def test_one_plan_serves_every_trip_count():
    x, trips, memory = g.placeholder("x", ()), g.placeholder("trips", (), np.int32), Memory()
    _, y = g.while_loop(lambda i, y: i < trips, lambda i, y: [i + 1, y * x], [g.constant(0, np.int32), g.ones_like(x)])
    plan = compile_plan({"slope": g.gradients([y], None, [x])[0]}, memory, engine="jit")
    memory.put("x", np.float32(1.001))
    for count in (0, 1, 5, 1000):
        memory.put("trips", np.int32(count))
        plan.run()
        assert memory["slope"] == pytest.approx(count * 1.001 ** (count - 1), rel=1e-3)


def counting_plan(memory, limit):
    """Each step counts to `trips` in a loop, adds that to `total`, which must stay under `limit`, and counts itself."""
    for name, value in {"trips": 5, "total": 0, "steps": 0}.items():
        memory.put(name, np.int64(value))
    trips, total, steps = (g.placeholder(name, (), np.int64) for name in ("trips", "total", "steps"))
    (count,) = g.while_loop(lambda i: i < trips, lambda i: [i + 1], [g.constant(0, np.int64)])
    total = g.check(total + count, total + count < limit, "{value} is too much")
    return compile_plan({"steps": steps + 1, "total": total}, memory, engine="jit")


@pytest.mark.parametrize("cycles", [0, 200, 700])
def test_pauses_lose_no_trip_no_step_and_no_failure(cycles, monkeypatch):
    monkeypatch.setattr(control, "_CYCLES_BETWEEN_PAUSES", cycles)
    plan = counting_plan(memory := Memory(), limit=60)
    plan.run(7)
    assert (memory["steps"], memory["total"]) == (7, 35)
    with pytest.raises(g.CheckError, match="60 is too much"):
        plan.run(7)
    assert (memory["steps"], memory["total"]) == (11, 55)


def test_ctrl_c_ends_a_loop_and_leaves_the_state(default_sigint):
    plan = counting_plan(memory := Memory(), limit=2**62)
    plan.run()
    memory["trips"][...] = 10**10  # Minutes, but not for ever if this breaks.
    presser = threading.Timer(0.05, signal.raise_signal, [signal.SIGINT])
    with pytest.raises(KeyboardInterrupt):
        presser.start()
        plan.run(2)
    presser.join()
    assert (memory["steps"], memory["total"]) == (1, 5)
    memory["trips"][...] = 3
    plan.run()
    assert (memory["steps"], memory["total"]) == (2, 8)

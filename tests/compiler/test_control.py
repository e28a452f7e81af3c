"""Compiled branches and loops against the reference engine."""

import numpy as np
import pytest

from netbuilder import graph as g
from netbuilder.compiler import Memory, compile_plan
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

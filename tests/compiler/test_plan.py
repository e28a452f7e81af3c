import gc
import weakref

import numpy as np
import pytest

from netbuilder import graph as g
from netbuilder.compiler import Memory, compile_plan
from netbuilder.compiler.profiler import profile
from netbuilder.errors import ArgumentError, MemoryLimitError, NetBuilderWarning, ShapeError
from netbuilder.runtime.native import Statistics
from tests.support.engines import placeholders


def filled(**arrays):
    memory = Memory()
    for name, array in arrays.items():
        memory.put(name, np.asarray(array, np.float32))
    return memory, placeholders(memory)


def momentum_step(batch, sizes):
    rng = np.random.default_rng(0)
    arrays = {"x": rng.standard_normal((batch, sizes[0]))}
    for layer, shape in enumerate(zip(sizes[1:], sizes, strict=False)):
        arrays |= {f"w{layer}": rng.standard_normal(shape) / shape[1], f"v{layer}": np.zeros(shape)}
    memory, (h, *state) = filled(**arrays)
    for w in state[::2]:
        h = g.tanh(h @ w.T)
    results = {}
    for layer, dw in enumerate(g.gradients([h * h], None, state[::2])):
        results[f"v{layer}"] = state[2 * layer + 1] * 0.9 + dw
        results[f"w{layer}"] = state[2 * layer] - 0.01 * results[f"v{layer}"]
    return compile_plan(results, memory, threads=1, engine="jit")


def test_results_are_assigned_all_at_once(engine):
    memory, (a, b, c) = filled(a=[1, 2], b=[3, 4], c=[[1, 2], [3, 4]])
    compile_plan({"a": b, "b": a + b[::-1], "c": c.T @ c.T}, memory).run()
    assert [memory[name].tolist() for name in "abc"] == [[3, 4], [5, 5], [[7, 15], [10, 22]]]


def test_a_result_may_change_the_shape_of_its_input(engine):
    memory, (x,) = filled(x=[[1, 2], [3, 4]])
    plan = compile_plan({"x": x.sum(0).astype(np.int32)}, memory)
    plan.run()
    assert (list(memory), memory["x"].tolist(), memory["x"].dtype) == (["x"], [4, 6], np.int32)
    with pytest.raises(ShapeError, match="'x' is int32"):
        plan.run()


def test_a_failed_check_leaves_the_state_of_the_step_before(engine):
    memory, (count, x) = filled(count=0, x=[[0, 0], [2, 0]])
    with g.origin("the operator"):
        checked = g.check(x + count, x + count < 5, "{value} at {index}")
    with pytest.raises(g.CheckError, match=r"5.0 at \(1, 0\)") as failure:
        compile_plan({"count": count + 1, "y": checked}, memory).run(steps=10)
    assert (memory["count"], failure.value.origin) == (3, "the operator")


@pytest.mark.parametrize(
    "arrange",
    [np.asfortranarray, lambda a: a[::-1].copy()[::-1], lambda a: a.astype(">f4"), lambda a: a.repeat(2, 1)[:, ::2]],
)
def test_a_plan_follows_a_borrowed_array_of_any_layout(engine, arrange):
    array = np.arange(60, dtype=np.float32).reshape(3, 20)
    memory, (x,) = filled(x=np.zeros_like(array))
    plan = compile_plan({"y": x @ x.T, "row": g.gather(x, g.constant(2))}, memory)
    plan.run()
    memory.borrow("x", arrange(array))
    plan.run()
    np.testing.assert_array_equal(memory["y"], array @ array.T)
    np.testing.assert_array_equal(memory["row"], array[2])


def test_a_borrowed_array_is_neither_written_nor_kept(engine):
    memory, array = Memory(), np.broadcast_to(np.float32(2), (5,))
    memory.borrow("x", array)
    plan = compile_plan({"x": g.placeholder("x", (5,)) * 2}, memory)
    plan.run()
    assert (array.tolist(), memory["x"].tolist()) == ([2] * 5, [4] * 5)
    watcher = weakref.ref(array)
    del array
    gc.collect()
    assert watcher() is None


def test_an_older_plan_survives_a_change_of_layout():
    memory, (x, w) = filled(x=np.eye(3), w=np.arange(48).reshape(16, 3))
    doubling = compile_plan({"w": w * 2}, memory)
    doubling.run()
    compile_plan({"y": x @ w.T}, memory).run()
    doubling.run()
    assert memory["w"].flags.f_contiguous
    assert memory["w"].ravel().tolist() == list(range(0, 192, 4))


def test_work_on_steady_inputs_waits_for_a_refresh():
    memory, (x, scale) = filled(x=[1, 2], scale=[4, 9])
    plan = compile_plan({"y": x * g.sqrt(scale)}, memory, steady=["scale"], engine="jit")
    plan.run()
    memory.put("scale", np.float32([1, 1]))
    memory.put("x", np.float32([10, 20]))
    plan.run()
    assert memory["y"].tolist() == [20, 60]
    plan.refresh()
    plan.run()
    assert memory["y"].tolist() == [10, 20]


def test_empty_tensors(engine):
    memory, (x, w) = filled(x=np.zeros((0, 3)), w=np.ones((3, 2)))
    compile_plan({"y": x @ w, "dw": x.T @ (x @ w), "total": x.sum(0), "joined": g.concatenate([x, w.T])}, memory).run()
    assert (memory["y"].shape, memory["dw"].any(), memory["total"].tolist()) == ((0, 2), False, [0, 0, 0])
    assert memory["joined"].tolist() == [[1, 1, 1]] * 2


def test_activations_and_updates_run_inside_the_products():
    kernels = [row.kernel for row in profile(momentum_step(32, [20, 40, 30]), steps=1)]
    assert kernels == ["Gemm"] * 5


def test_other_sizes_compile_nothing():
    momentum_step(32, [20, 40, 30]).run()
    compiled = Statistics.kernels
    momentum_step(7, [131, 100, 50]).run()
    assert Statistics.kernels == compiled


def test_a_deep_chain_reuses_its_buffers():
    memory, (x,) = filled(x=np.ones((64, 64)))
    y = x
    for _ in range(2000):
        y = y @ x / 64
    plan = compile_plan({"y": y}, memory, threads=1, engine="jit")
    plan.run()
    assert (memory["y"] == 1).all()
    assert plan.prepare().arena_bytes < 8 * memory["y"].nbytes


def sums_of_squares(memory, rows):
    """A plan with a large temporary, a constant, and a steady result of its setup."""
    memory.put(f"x{rows}", np.full((rows, 64), 2, np.float32))
    x, w = (g.placeholder(name, memory[name].shape, np.float32) for name in (f"x{rows}", "w"))
    hidden = x @ (w + g.constant(np.eye(64), np.float32))
    return compile_plan({f"y{rows}": (hidden.T @ hidden).max()}, memory, steady=["w"], engine="jit")


def test_plans_that_take_turns_share_an_arena_as_it_grows_and_shrinks():
    memory = Memory(takes_turns=True)
    memory.put("w", 3 * np.eye(64, dtype=np.float32))
    plans = {rows: sums_of_squares(memory, rows) for rows in (16, 16384, 1024)}
    for rows in [16, 16384, 16, 1024, 16384, 16]:
        memory.writable(f"y{rows}", (), np.dtype(np.float32))[...] = 0
        plans[rows].run()
        assert memory[f"y{rows}"] == rows * 8**2
    shared = memory.arena_for(plans[16], 0)
    assert 16384 * 64 * 4 < shared.space.nbytes <= plans[16384].prepare().arena_bytes

    del plans[16384]
    memory.arena_for(plans[16], 0)
    assert shared.space.nbytes <= plans[1024].prepare().arena_bytes
    memory["y16"][...] = 0
    plans[16].run()
    assert memory["y16"] == 16 * 8**2


def test_a_plan_too_large_for_the_machine_is_refused(engine):
    memory, (x,) = filled(x=np.ones(2_000_000))
    square = x[:, None] * x
    with pytest.raises(MemoryLimitError, match="TiB"):
        compile_plan({"y": (square @ square).sum()}, memory).run()


def test_settings_are_honoured_or_refused(monkeypatch):
    memory, (x,) = filled(x=[1])
    monkeypatch.delenv("NETBUILDER_ENGINE", raising=False)
    with pytest.raises(ArgumentError, match="threads is 0"):
        compile_plan({"y": x}, memory, threads=0)
    monkeypatch.setenv("NUMBA_DISABLE_JIT", "1")
    with pytest.warns(NetBuilderWarning, match="NUMBA_DISABLE_JIT"):
        compile_plan({"y": x + 1}, memory).run()
    assert memory["y"] == 2
    monkeypatch.setenv("NETBUILDER_ENGINE", "fast")
    with pytest.raises(ArgumentError, match="NETBUILDER_ENGINE is 'fast'"):
        compile_plan({"y": x}, memory)

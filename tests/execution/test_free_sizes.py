"""A runner frees the axes whose sizes change, and plans for each size only where an operator needs that."""

import gc
import tracemalloc

import numpy as np
import pytest

from netbuilder import core, execution
from netbuilder import graph as g
from netbuilder.compiler import Memory, resizable
from netbuilder.errors import DataError, ShapeError, SizeError
from netbuilder.execution import Runner, Store, inline, segment
from netbuilder.ops.checks import checked_indices
from netbuilder.runtime.tape import Tape

TABLE = np.arange(400, dtype="f").reshape(100, 4)


def _runner(body, inputs=("x",), outputs=("y",), **blobs):
    store = Store()
    store.update(blobs)
    return Runner([inline(body, inputs, outputs)], store), store


def _run(runner, store, **blobs):
    store.update(blobs)
    runner.run()
    return store["y"]


def test_any_sizes_take_few_plans(engine):
    runner, store = _runner(
        lambda x, w: g.tanh(x @ w).sum(1) / x.shape[0] if x.size else x[:, :0], ("x", "w"), w=TABLE.T / 400
    )
    rng = np.random.default_rng(0)
    for _ in range(60):
        x = rng.uniform(-1, 1, (*rng.choice([0, 1, 2, 3, 5, 16, 17, 23], 2), 4)).astype("f")
        expected = np.tanh(x @ TABLE.T / 400).sum(1) / len(x) if x.size else x[:, :0]
        np.testing.assert_allclose(_run(runner, store, x=x), expected, atol=1e-4)
    assert len(store.plans) <= 14  # Each of the two axes is 0, 1 or free; and the first few before both were.
    assert not runner.pins()


def test_axes_that_changed_together_can_part(engine):
    runner, store = _runner(lambda a, b: a[:, None] * b, ("a", "b"))
    for m, n in [(2, 2), (3, 3), (4, 4), (4, 5), (6, 3), (3, 3), (1, 7)]:
        a, b = np.arange(m, dtype="f"), np.arange(n, dtype="f")
        np.testing.assert_array_equal(_run(runner, store, a=a, b=b), np.outer(a, b))


def _exact_type(x):
    if type(x.shape[1]) is not int:
        raise TypeError("an int is required")
    return x * x.shape[1]


@pytest.mark.parametrize(
    "body",
    [
        lambda x: x * int(x.shape[1]),
        lambda x: x * sum(1 for _ in range(x.shape[1])),
        lambda x: x * g.constant(np.full(x.shape[1], x.shape[1], "f")),
        lambda x: x * {n: n for n in range(9)}[x.shape[1]],
        _exact_type,
    ],
)
def test_an_operator_that_needs_a_plain_number_gets_a_plan_for_each(body, engine):
    runner, store = _runner(body)
    for shape in [(2, 3), (3, 4), (4, 5), (5, 4), (2, 3)]:
        np.testing.assert_array_equal(_run(runner, store, x=np.ones(shape, "f")), np.full(shape, shape[1]))
    assert any("Axis 1 of 'x' is pinned by" in line for line in runner.pins())
    assert len(runner.pins()) == 1 + (body is _exact_type)


def test_a_branch_on_a_size_is_taken_afresh(engine):
    runner, store = _runner(lambda x: x + 1 if x.shape[0] in (3, 8) or x.shape[0] > 10 else x - 1)
    for n in [4, 5, 3, 6, 8, 11, 7, 12, 10, 3]:
        assert set(_run(runner, store, x=np.zeros(n, "f"))) == {1 if n in (3, 8) or n > 10 else -1}


def test_a_shape_that_comes_of_values_stays_right(reference_engine):
    net = core.Net("n")
    net.BooleanMask(["x", "mask"], "y")
    store = Store()
    runner = Runner(execution.instructions_of(net.Proto().op), store)
    for n in [4, 5, 6, 5, 9]:
        x, mask = np.arange(n, dtype="f"), np.random.default_rng(n).random(n) < 0.5
        np.testing.assert_array_equal(_run(runner, store, x=x, mask=mask), x[mask])
    assert "BooleanMask" in runner.pins()[0]


def test_a_failed_check_speaks_of_the_present_sizes(engine):
    runner, store = _runner(lambda x, ids: g.gather(x, checked_indices(ids, x.shape[0], "ids")), ("x", "ids"))
    for n in (3, 4, 6):
        _run(runner, store, x=np.ones(n, "f"), ids=np.arange(n))
    with pytest.raises(DataError, match="index 9 at position 2, but there are 9 rows, numbered 0 to 8"):
        _run(runner, store, x=np.ones(9, "f"), ids=np.array([0, 1, 9]))


def _sliced(x, table):
    return x + table[: x.shape[1]]


def _looked_up(x, table):
    return x + g.gather(table, checked_indices(g.arange(x.shape[1]), table.shape[0], "positions"))


@pytest.mark.parametrize("body", [_sliced, _looked_up])
@pytest.mark.parametrize("before", [(), (5, 100, 7)])
def test_a_size_beyond_a_table_names_the_input_and_the_limit(body, before, engine):
    runner, store = _runner(body, ("x", "table"), table=TABLE)
    for n in before:
        _run(runner, store, x=np.zeros((2, n, 4), "f"))
    with pytest.raises(SizeError, match="'x' has the size 101 along axis 1, but the net takes at most 100"):
        _run(runner, store, x=np.zeros((2, 101, 4), "f"))
    np.testing.assert_array_equal(_run(runner, store, x=np.zeros((1, 9, 4), "f"))[0], TABLE[:9])
    assert not runner.pins()


def test_an_image_that_is_too_small_names_the_limit_and_a_wrong_width_does_not(reference_engine):
    runner, store = _runner(lambda x: g.max_pool(g.max_pool(x, [3], 3), [4]) @ g.constant(TABLE.T))
    with pytest.raises(SizeError, match="'x' has the size 7 along axis 1, but the net takes at least 12"):
        _run(runner, store, x=np.zeros((2, 7, 4), "f"))
    with pytest.raises(ShapeError) as caught:
        _run(runner, store, x=np.zeros((2, 12, 5), "f"))
    assert not isinstance(caught.value, SizeError)


def _counting(total, table, extent):
    rows, columns, _ = extent.shape
    part = table[:rows, :columns]
    return g.check(total * 0.5 + part.mean(), total < 1e6, "too much")


def test_steps_of_changing_sizes_run_in_one_call(engine, monkeypatch):
    runner, store = _runner(
        _counting, ("y", "table", "extent"), y=np.float32(0), table=TABLE, extent=np.empty((1, 1, 0))
    )
    shapes = [(5, 2, 0), (90, 3, 0), (3, 3, 0), (5, 2, 0), (1, 2, 0), (7, 3, 0), (8, 3, 0)]
    runner.plan_for(schedule := [{"extent": shape} for shape in shapes])
    calls, original = [], Tape.run
    monkeypatch.setattr(
        Tape, "run", lambda tape, steps: (tape.rows and calls.append(steps)) or original(tape, steps) or None
    )
    runner.run_through(schedule)
    expected = 0
    for rows, columns, _ in shapes:
        expected = expected * 0.5 + TABLE[:rows, :columns].mean()
    assert store["y"] == pytest.approx(expected)
    assert calls == ([4, 1, 2] if engine == "jit" else [])


def test_memory_stays_flat_over_many_shapes(monkeypatch):
    monkeypatch.setattr(resizable, "_FIT_BYTES", 100_000)
    monkeypatch.setattr(segment, "_MOST_KNOWN", 50)

    def body(x, w):
        hidden = g.tanh(x @ w)
        return (hidden @ hidden.T).sum(1)

    store = Store(Memory(takes_turns=True))
    store["w"] = TABLE.T / 400
    runner = Runner([inline(body, ["x", "w"], ["y"])], store, threads=1)
    shapes = [(b, t, 4) for b in range(2, 12) for t in range(16, 66)]
    np.random.default_rng(0).shuffle(shapes)
    tracemalloc.start()
    for count, shape in enumerate([(2, 16, 4), (11, 65, 4), *shapes]):
        _run(runner, store, x=np.zeros(shape, "f"))
        if count == 200:
            gc.collect()
            early = tracemalloc.get_traced_memory()[0]
    gc.collect()
    late = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert late - early < 100_000  # What the cache may hold. Without its bounds, it grows five times as much.
    grown = store.memory._arena.space.nbytes
    fixed, _ = _runner(body, ("x", "w"), w=store["w"], x=np.zeros((11, 65, 4), "f"))
    assert grown <= 2 * fixed.plan().prepare().arena_bytes

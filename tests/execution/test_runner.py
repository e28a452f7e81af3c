import numpy as np
import pytest

from netbuilder import core, execution
from netbuilder import graph as g
from netbuilder.errors import DataError, NetBuilderWarning
from netbuilder.execution import expansion, plans, segment

pytestmark = pytest.mark.usefixtures("reference_engine")


@pytest.fixture
def compiled(monkeypatch):
    """The results of each plan that is compiled."""
    calls, original = [], segment.compile_plan
    monkeypatch.setattr(
        segment, "compile_plan", lambda results, *rest: calls.append(results) or original(results, *rest)
    )
    return calls


def runner_of(net, options=None, **blobs):
    store = execution.Store()
    store.update(blobs)
    return execution.Runner(execution.instructions_of(net.Proto().op), store, **(options or {})), store


def test_plans_are_cached_by_shape_and_bounded_by_bytes(compiled, monkeypatch):
    net = core.Net("n")
    net.Relu("x", "y")
    runner, store = runner_of(net)

    def run(*ranks):
        for rank in ranks:
            store["x"] = np.ones((2,) * rank, "f")
            runner.run()
            assert store["y"].shape == (2,) * rank

    run(1, 2, 1, 2, 3, 1)
    assert len(compiled) == 3
    monkeypatch.setattr(plans, "MOST_BYTES", 5000)
    run(4, 1)
    assert (len(compiled), len(store.plans)) == (4, 2)
    with pytest.warns(NetBuilderWarning, match="made again and again") as caught:
        run(2, 3, 4, 2, 3, 4)
    assert (len(caught), len(store.plans)) == (1, 2)


def test_plans_are_cached_by_the_values_that_decide_shapes(compiled):
    net = core.Net("n")
    net.Reshape(["x", "shape"], ["y", "old"])
    runner, store = runner_of(net, x=np.ones(6, "f"))
    for shape in [(2, 3), (3, 2), (2, 3)]:
        store["shape"] = np.array(shape)
        runner.run()
        assert store["y"].shape == shape
    assert len(compiled) == 2
    assert runner.plan() is None


def test_fills_compile_nothing_and_follow_their_seed(compiled):
    net = core.Net("init")
    net.ConstantFill(net.GaussianFill([], "a", shape=[50]), "zeros")
    net.GaussianFill([], "b", shape=[50])
    first, again, other = (execution.initial_values(net.Proto().op, seed) for seed in (1, 1, 2))
    assert set(first) == {"a", "b", "zeros"}
    np.testing.assert_array_equal(first["a"], again["a"])
    assert not np.array_equal(first["a"], other["a"])
    assert not np.array_equal(first["a"], first["b"])
    assert not compiled


def test_kept_blobs_are_written_only_when_the_whole_run_succeeds():
    seen = []
    steps = [
        execution.inline(lambda w: (w + 1, w * 2), ["w"], ["w", "scratch"]),
        execution.inline(lambda w: seen.append(float(w)), ["w"], [], host=True),
        execution.inline(lambda w: g.check(w, w < 2, "too large"), ["w"], ["checked"]),
    ]
    store = execution.Store()
    store["w"] = np.float32(0)
    runner = execution.Runner(steps, store, keep=["w", "checked"])
    runner.run()
    with pytest.raises(DataError, match="too large"):
        runner.run()
    assert (seen, store["w"], sorted(store)) == ([1, 2], 1, ["checked", "w"])
    runner.close()
    assert len(store.memory) == 2


def test_running_state_is_not_written_while_training_is_off():
    net = core.Net("n")
    net.SpatialBN(["x", "s", "b", "mean", "var"], ["y", "mean", "var", "sm", "sv"], is_test=0)
    blobs = {
        "x": np.arange(4, dtype="f").reshape(4, 1, 1, 1),
        **dict.fromkeys(["s", "b", "mean", "var"], np.ones(1, "f")),
    }
    for training in (False, True):
        runner, store = runner_of(net, {"training": training}, **blobs)
        runner.run()
        assert (store["mean"] != 1) == training


def test_pruning_follows_versions():
    net = core.Net("n")
    net.Relu("unused", "h")
    net.Relu("x", "h").Tanh([], "h").Exp([], "loss").Print([], [])
    steps = execution.instructions_of(net.Proto().op)
    assert [step.type for step in execution.prune(steps, ["h"], effects=False)] == ["Relu", "Tanh"]
    assert execution.free_inputs(execution.prune(steps, ["h"])) == ["x"]
    assert execution.prune(steps, ["h"])[-1].type == "Print"


def test_like_operators_are_expanded_once_and_keep_their_own_inputs_and_draws(monkeypatch):
    expanded, original = [], expansion._results
    monkeypatch.setattr(expansion, "_results", lambda op, inputs: expanded.append(op.type) or original(op, inputs))
    net = core.Net("n")
    for name in "abc":
        net.Softmax(name, f"soft_{name}")
        net.Dropout(name, f"kept_{name}", is_test=0)
    blobs = {name: np.random.default_rng(place).normal(size=(2, 40)).astype("f") for place, name in enumerate("abc")}
    runner, store = runner_of(net, **blobs)
    runner.run()
    assert (expanded.count("Softmax"), expanded.count("Dropout")) == (1, 3)
    for name, x in blobs.items():
        np.testing.assert_allclose(store[f"soft_{name}"], np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-5)
    assert len({(store[f"kept_{name}"] == 0).tobytes() for name in blobs}) == 3

"""The number of ids is a free size down to 0, where nothing but our own operators for bags sees it."""

import numpy as np
import pytest

from netbuilder import ModelHelper, Trainer, brew, core
from netbuilder import execution as ex
from netbuilder import graph as g
from netbuilder.ops import lookup, operator
from netbuilder.optimizer import AdagradOptimizer
from netbuilder.training.loop.stepping import Stepper
from netbuilder.training.state import PENDING_GRADIENT, PENDING_INDICES
from tests.support.engines import guarded
from tests.support.training import assert_close, assert_same_bits, bag_model, bags

FOR_BAGS = {
    "DensifyGradientSlice": "ids rows table",
    "SparseLengthsSum": "table ids lengths",
    "SparseLengthsMean": "table ids lengths",
    "SparseLengthsWeightedSum": "table weights ids lengths",
    "SparseAdagrad": "table table ids rows one",
    "RowWiseSparseAdagrad": "table column ids rows one",
    "SparseAdadelta": "table table table ids rows one",
    "SparseWngrad": "table one ids rows one",
    "SparseStorm": "table table one rows ids one",
    "SparseAdam": "table table table ids rows one count",
    "RowWiseSparseAdam": "table table column ids rows one count",
    "SparseNormalize": "table ids rows",
    "ScatterWeightedSum": "table one ids rows one",
    "SparseMomentumSGDUpdate": "rows table one table ids",
}
COMPILED = ["SparseLengthsWeightedSum", "SparseStorm"]


def _with_ids(name, count):
    rng = np.random.default_rng(count)
    shapes = {"table": (5, 3), "column": (5,), "one": (1,), "rows": (count, 3), "weights": (count,)}
    arrays = {kind: rng.random(shape, "f") for kind, shape in shapes.items()}
    arrays |= {"ids": rng.integers(5, size=count), "lengths": np.array([count // 2, 0, count - count // 2])}
    return {f"x{place}": arrays.get(kind, np.array([3])) for place, kind in enumerate(FOR_BAGS[name].split())}


def _compare_with_exact_traces(name):
    inputs = list(_with_ids(name, 0))
    outputs = [f"y{place}" for place in range(lookup(name).outputs)]
    (step,) = ex.instructions_of([core.CreateOperator(name, inputs, outputs)])
    store = ex.Store()
    runner = ex.Runner([step], store, threads=2)
    for count in (1, 0, 7, 0, 1, 2):
        arrays = _with_ids(name, count)
        store.update(arrays)
        runner.run()
        for y, expected in ex.evaluate(step, arrays, training=True).items():
            assert (store[y].shape, store[y].dtype) == (expected.shape, expected.dtype), f"{y} at {count}"
            np.testing.assert_allclose(store[y], expected, 1e-4, 1e-6, err_msg=f"{y} at {count}")
    return len(store.plans)


@pytest.mark.parametrize("name", FOR_BAGS)
def test_one_graph_serves_any_number_of_ids(name, reference_engine):
    assert _compare_with_exact_traces(name) == 1


@pytest.mark.parametrize("name", COMPILED)
def test_kernels_take_no_id_and_one(name):
    with guarded(exactly=True):
        assert _compare_with_exact_traces(name) == 1


@operator("AddOneIfSingle", differentiable=False, ragged=(1,))
def _add_one_if_single(x, ids):
    return x + int(ids.shape[0] == 1)


def test_a_users_operator_sees_the_true_count(reference_engine):
    net, store = core.Net("bags"), ex.Store()
    net.AddOneIfSingle([net.SparseLengthsSum(["table", "ids", "lengths"], "sums"), "ids"], "y")
    runner = ex.Runner(ex.instructions_of(net.Proto().op), store)
    for count in (3, 4, 1, 0, 5, 1):
        store.update(table=np.ones((2, 1), "f"), ids=np.zeros(count, "i"), lengths=np.array([count], "i"))
        runner.run()
        assert store["y"].item() == count + (count == 1)
    assert not runner.pins()


def _greatest(x):
    return x.max() if x.size else g.constant(7.0)


_greatest.__module__ = "netbuilder.ops"


def test_the_greatest_of_no_ids_is_left_to_an_exact_plan(reference_engine):
    store = ex.Store()
    runner = ex.Runner([ex.inline(_greatest, ["x"], ["y"], ragged=[0])], store)
    for count in (3, 4, 0, 1):
        store["x"] = np.ones(count, "f")
        runner.run()
        assert store["y"] == (1 if count else 7)


def _two_features():
    model = ModelHelper("features")
    x, y = (brew.embedding(model, f"ids{k}", f"bag{k}", 12, 4, lengths=f"lengths{k}") for k in range(2))
    model.net.SoftmaxWithLoss([brew.fc(model, x + y, "logits", 4, 3), "label"], ["softmax", "loss"])
    return Trainer(model, "loss", optimizer=AdagradOptimizer(0.1), seed=0, threads=1)


def _rare_features(rng, rows):
    data = {f"lengths{k}": rng.integers(3, size=rows) * (rng.random(rows) < 0.6) for k in range(2)}
    data |= {f"ids{k}": rng.integers(12, size=data[f"lengths{k}"].sum()) for k in range(2)}
    return data | {"label": rng.integers(3, size=rows)}


def test_an_epoch_of_uneven_bags_is_compiled_and_takes_the_same_steps(monkeypatch):
    rng = np.random.default_rng(0)
    batches = [_rare_features(rng, 2) for _ in range(16)]
    data = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
    stepped, fitted = _two_features(), _two_features()
    with guarded(exactly=True):
        for batch in batches:
            stepped.step(batch)
    assert len(stepped._state.store.plans) <= 4
    monkeypatch.delattr(Stepper, "step_rows")
    with guarded():
        fitted.fit(data, batch_size=2, epochs=1, shuffle=False)
    assert_close(fitted.get_state(), stepped.get_state(), 1e-5)
    assert len(fitted._state.store.plans) <= 2  # The other checks the data.
    assert not fitted.profile(data, batch_size=2, steps=2).pins


def test_padding_among_the_pending_ids_of_an_old_checkpoint_is_dropped(reference_engine, tmp_path):
    old, plain = (Trainer(bag_model(), "loss", optimizer=AdagradOptimizer(0.1), seed=0, accumulate=2) for _ in "ab")
    for trainer in (old, plain):
        trainer.step(bags([1, 2]))
    memory = old._state.memory
    for prefix, fill in ((PENDING_INDICES, -1), (PENDING_GRADIENT, 0)):
        pile = memory[prefix + "bag_w"]
        memory.put(prefix + "bag_w", np.concatenate([pile, np.full_like(pile, fill)]))
    old.save(tmp_path / "old")
    old.load(tmp_path / "old")
    for trainer in (old, plain):
        trainer.step(bags([3, 1]))
    assert_same_bits(old.get_state(), plain.get_state())

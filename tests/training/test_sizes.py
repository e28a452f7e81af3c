"""A trainer on batches whose sizes change."""

import copy

import numpy as np
import pytest

from netbuilder import ModelHelper, Trainer, brew, load
from netbuilder.errors import ShapeError, SizeError
from netbuilder.execution import segment
from netbuilder.modeling.initializers import Initializer
from netbuilder.ops import operator
from netbuilder.optimizer import AdamOptimizer
from tests.support.training import assert_same_bits


@operator("AddPositions")
def add_positions(x, table):
    return x + table[: x.shape[1]]


@operator("CountsItsSteps")
def counts_its_steps(x):
    return x / len(range(x.shape[1]))


def _trainer(declares=False, pins=False):
    model = ModelHelper("net")
    tokens = model.input("tokens", ["batch", "time"], "int32") if declares else "tokens"
    table = model.create_param("positions", [40, 16], Initializer("XavierFill"))
    x = model.net.AddPositions([brew.embedding(model, tokens, "words", 11, 16), table])
    x = model.net.CountsItsSteps(x, "counted") if pins else x
    x = brew.fc(model, model.net.Tanh(brew.layer_norm(model, x, "norm", 16, axis=2)[0]), "logits", 16, 11, axis=2)
    loss = model.net.SoftmaxWithLoss([x, "label"], ["p", "loss"], axis=2)[1]
    return Trainer(model, loss, optimizer=AdamOptimizer(0.01), seed=0, threads=2)


def _batch(rows, length):
    tokens = np.random.default_rng(length).integers(11, size=(rows, length), dtype=np.int32)
    return {"tokens": tokens, "label": tokens[:, ::-1].copy()}


@pytest.fixture
def plans(monkeypatch):
    made, original = [], segment.compile_plan
    monkeypatch.setattr(segment, "compile_plan", lambda *given: made.append(1) or original(*given))
    return made


def test_bits_do_not_depend_on_the_sizes_that_came_before():
    trainer = _trainer()
    for sizes in [(3, 5), (20, 40), (3, 7), (1, 7), (20, 33), (3, 5), (2, 2)]:
        fresh, batch = copy.deepcopy(trainer), _batch(*sizes)
        assert trainer.predict(batch, "p").tobytes() == fresh.predict(batch, "p").tobytes()
        assert trainer.step(batch) == fresh.step(batch)
        assert all(x.tobytes() == fresh.get_state()[name].tobytes() for name, x in trainer.get_state().items())


@pytest.mark.parametrize("declares", [False, True])
def test_one_plan_serves_all_lengths(declares, plans, reference_engine, tmp_path):
    trainer = _trainer(declares)
    plans.clear()
    for length in [9, 12, 30, 9, 40, 12, 5]:
        trainer.step(_batch(4, length))
        assert trainer.input_types["tokens"][0] == (4, length)
    assert len(plans) == 2 - declares
    trainer.save(tmp_path / "net.safetensors")
    net = load(tmp_path / "net.safetensors")
    plans.clear()
    for length in [9, 12, 30, 9, 40, 12, 5]:
        assert net.predict(_batch(1, length), "p").shape == (1, length, 11)
    assert len(plans) == 2 - declares


def test_a_row_longer_than_the_table_is_refused_and_changes_nothing(reference_engine):
    trainer = _trainer()
    for length in (5, 9):
        trainer.step(_batch(2, length))
    before = trainer.get_state()
    rows = {name: [*x, *_batch(1, 43)[name]] for name, x in _batch(8, 6).items()}
    for call in (
        lambda: trainer.step(_batch(2, 43)),
        lambda: trainer.predict(_batch(2, 43), "p"),
        lambda: trainer.predict(_batch(900, 43), "p"),
        lambda: trainer.fit(_batch(4, 43), batch_size=2, epochs=1),
        lambda: trainer.evaluate(rows, pad={"tokens": 0, "label": 0}),
        lambda: trainer.fit(rows, batch_size=2, epochs=1, pad={"tokens": 0, "label": 0}),
    ):
        with pytest.raises(SizeError, match=r"'tokens.* has the size 43 along axis ., but the net takes at most 40"):
            call()
    assert all(np.array_equal(x, before[name]) for name, x in trainer.get_state().items())


@pytest.mark.parametrize("pins", [False, True])
def test_the_profile_names_the_operator_that_pins_a_size(pins):
    profile = _trainer(pins=pins).profile(_batch(8, 5), batch_size=4, steps=1)
    assert ("Axis 1 of 'tokens' is pinned by CountsItsSteps" in str(profile)) == pins == bool(profile.pins)


@pytest.mark.parametrize("before", [(), (4, 6)])
@pytest.mark.parametrize("other", [1, 3])
def test_inputs_that_share_the_name_of_a_size_must_agree(before, other, reference_engine):
    model = ModelHelper("net")
    x, mask = (model.input(name, ["batch", "time", 2]) for name in ("x", "mask"))
    loss = (brew.linear(model, x, "y", 2) * mask).mean()
    trainer = Trainer(model, loss, optimizer=AdamOptimizer(0.01), seed=0)
    for length in before:
        trainer.step({"x": np.ones((4, length, 2), "f"), "mask": np.ones((4, length, 2), "f")})
    bad, state = {"x": np.ones((4, 5, 2), "f"), "mask": np.ones((4, other, 2), "f")}, trainer.get_state()
    for call in (trainer.step, trainer.evaluate, lambda data: trainer.fit(data, batch_size=2, epochs=1)):
        with pytest.raises(ShapeError, match=f"'x' and 'mask' are both .* 'time', but it is 5 .* and {other} along"):
            call(bad)
    assert_same_bits(trainer.get_state(), state)

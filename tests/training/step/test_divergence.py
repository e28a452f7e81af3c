"""A run that diverges stops with its step, the operator to blame, and the last finite parameters."""

import numpy as np
import pytest

from netbuilder import ModelHelper, Trainer, brew
from netbuilder.errors import DivergenceError
from netbuilder.modeling.initializers import Initializer
from netbuilder.optimizer import AdagradOptimizer
from netbuilder.training import OnGradients, OnStep
from tests.support.training import assert_same_bits, bag_model, bags, classifier_trainer, plain_sgd, points, rows_of

pytestmark = pytest.mark.usefixtures("reference_engine")


def root_trainer():
    """At x = 0 its loss and its last layer's gradient are finite, and its first layer's is not."""
    model = ModelHelper("root")
    root = model.net.Sqrt(model.net.Mul([model.net.Sqr(brew.fc(model, "x", "first", 1, 1)), "x"]), "root")
    model.net.AveragedLoss(brew.fc(model, root, "last", 1, 1), "loss")
    return Trainer(model, "loss", optimizer=plain_sgd(0.01), seed=0)


@pytest.mark.parametrize(("bad_row", "large_bytes"), [(0, 100), (5, 100), (9, 100), (9, 0)])
def test_a_nan_in_the_first_layers_gradient_leaves_all_layers_as_they_were(engine, bad_row, large_bytes, monkeypatch):
    monkeypatch.setattr("netbuilder.training.loop.rollback._LARGE_BYTES", large_bytes)
    data = {"x": np.ones((10, 1), np.float32)}
    data["x"][bad_row] = 0
    expected = root_trainer()
    for row in range(bad_row):
        expected.step(rows_of(data, [row]))

    def by_steps(trainer):
        for row in range(10):
            trainer.step(rows_of(data, [row]))

    def look(trainer, logs):
        assert all(np.isfinite(x).all() for x in trainer.get_params().values())

    for run in (
        by_steps,
        lambda trainer: trainer.fit(data, batch_size=1, epochs=2, shuffle=False),
        lambda trainer: trainer.fit(data, batch_size=1, epochs=2, shuffle=False, callbacks=[OnStep(look)]),
    ):
        trainer = root_trainer()
        with pytest.raises(DivergenceError, match=rf"step {bad_row + 1}: SqrtGradient.*test_divergence\.py:\d+"):
            run(trainer)
        assert_same_bits(trainer.get_state(), expected.get_state())
        assert trainer.steps == bad_row


@pytest.mark.parametrize("place", [0, 70_001, 131_070])
def test_one_nan_anywhere_in_a_large_parameter_is_seen(engine, place):
    model = ModelHelper("wide")
    weights = model.create_param("w", shape=[131_071], initializer=Initializer("ConstantFill", value=1.0))
    model.net.AveragedLoss(model.net.Sqrt(model.net.Mul(["x", weights], "product"), "root"), "loss")
    data = {"x": np.ones((2, 131_071), np.float32)}
    data["x"][1, place] = 0
    trainer = Trainer(model, "loss", optimizer=plain_sgd())
    with pytest.raises(DivergenceError, match="step 2: SqrtGradient"):
        trainer.fit(data, batch_size=1, epochs=1, shuffle=False)
    assert np.isfinite(trainer.get_params()["w"]).all()


def test_a_rate_that_is_too_high_is_survived(engine):
    model = ModelHelper("line")
    model.net.AveragedLoss(model.net.SquaredL2Distance([brew.fc(model, "x", "y", 1, 1), "x"], "rows"), "loss")
    trainer = Trainer(model, "loss", optimizer=plain_sgd(10.0), seed=0)
    data = {"x": np.ones((64, 1), np.float32)}
    with pytest.raises(DivergenceError, match=r"SquaredL2Distance.*infinity, in 'rows'") as caught:
        trainer.fit(data, batch_size=1, epochs=1)
    assert caught.value.step == trainer.steps + 1 and caught.value.operator == "SquaredL2Distance"
    assert 1e18 < abs(trainer.get_params()["y_w"]) < 1e21
    trainer.set_params({"y_w": [[0.0]], "y_b": [0.0]})
    trainer.rate_scale = 0.01
    trainer.fit(data, batch_size=1, epochs=1)
    assert trainer.evaluate(data)["loss"] < 1e-6


def test_an_update_can_be_the_first_to_go_wrong():
    trainer, data = classifier_trainer(AdagradOptimizer(0.1, epsilon=0.0)), points()
    data["data"][:, 0] = 0
    before = trainer.get_state()
    with pytest.raises(DivergenceError, match=r"step 1: Adagrad.*NaN, in 'fc1_w'"):
        trainer.fit(data, batch_size=20, epochs=1)
    assert_same_bits(trainer.get_state(), before)


def test_a_table_stays_finite_without_a_snapshot():
    trainer = Trainer(bag_model(), "loss", optimizer=plain_sgd(3e38), seed=0)
    trainer.freeze("logits_*")
    with pytest.raises(DivergenceError):
        trainer.fit(bags([50] * 8), batch_size=1, epochs=3)
    assert np.isfinite(trainer.get_params()["bag_w"]).all()


def test_a_gradient_callback_is_blamed_and_not_called_again():
    calls = []

    def spoil(trainer, gradients):
        calls.append(trainer.steps)
        gradients["fc1_b"] = np.nan

    with pytest.raises(DivergenceError, match="gradient callback"):
        classifier_trainer().fit(points(), batch_size=4, epochs=1, callbacks=[OnGradients(spoil)])
    assert calls == [0]

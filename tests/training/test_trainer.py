"""fit, step, gradients and the parameters, against NumPy, finite differences and the workspace."""

import numpy as np
import pytest

from netbuilder import ModelHelper, NetBuilderError, Trainer, UseOptimizer, brew, core, optimizer, workspace
from netbuilder.errors import ArgumentError, NetBuilderWarning
from netbuilder.optimizer import AdamOptimizer, Frozen
from tests.support.training import (
    assert_close,
    assert_same_bits,
    classifier,
    classifier_trainer,
    finite_differences,
    numpy_loss,
    plain_sgd,
    points,
    rows_of,
)

pytestmark = pytest.mark.usefixtures("reference_engine")


def test_step_returns_the_loss_before_it_and_follows_the_gradient(engine):
    trainer, data = classifier_trainer(), points(8)
    for _ in range(2):  # The second call takes the short way in.
        before = trainer.get_params()
        gradients = finite_differences(lambda params: numpy_loss(params, data), before)
        assert_close(trainer.gradients(data), gradients)
        loss = trainer.step(data)
        assert type(loss) is float and loss == pytest.approx(numpy_loss(before, data), rel=1e-5)
        assert_close(trainer.get_params(), {name: before[name] - 0.1 * gradients[name] for name in before})


def test_fit_takes_the_same_steps_and_its_means_are_over_rows(engine):
    data, fitted, stepped = points(20), classifier_trainer(), classifier_trainer()
    history = fitted.fit(data, batch_size=8, epochs=1, shuffle=False)
    losses = [stepped.step(rows_of(data, slice(start, start + 8))) for start in (0, 8, 16)]
    assert history == {"loss": [pytest.approx(np.average(losses, weights=[8, 8, 4]), rel=1e-6)]}
    assert_close(fitted.get_params(), stepped.get_params(), 1e-6)
    assert (fitted.steps, fitted.epochs) == (3, 1)


def test_fit_learns_and_reports_metrics_and_validation():
    trainer, held_out = classifier_trainer(AdamOptimizer(0.05)), points(50, seed=1)
    history = trainer.fit(points(200), batch_size=32, epochs=6, validation=held_out, metrics=["accuracy"])
    assert list(history) == ["loss", "accuracy", "val_loss", "val_accuracy"]
    assert history["val_loss"][-1] == pytest.approx(numpy_loss(trainer.get_params(), held_out), rel=1e-5)
    right = trainer.predict(held_out, "softmax").argmax(1) == held_out["label"]
    assert history["val_accuracy"][-1] == pytest.approx(right.mean()) and right.mean() > 0.85


def test_each_shuffled_epoch_sees_every_row_once_in_a_new_order():
    seen = []
    model = classifier()
    model.net.Python(lambda inputs, outputs: seen.extend(inputs[0].data[:, 0].tolist()))(["data"], [])
    data = points(10)
    Trainer(model, "loss", optimizer=plain_sgd(), seed=0).fit(data, batch_size=4, epochs=2)
    assert sorted(seen[:10]) == sorted(seen[10:]) == sorted(data["data"][:, 0].tolist())
    assert seen[:10] != seen[10:] != data["data"][:, 0].tolist()


def test_the_seed_fixes_initial_values_shuffling_and_dropout():
    def trained(seed, epochs):
        trainer = classifier_trainer(net={"dropout": 0.3}, seed=seed)
        for count in epochs:
            trainer.fit(points(), batch_size=8, epochs=count)
        return trainer

    assert_same_bits(trained(1, [2]).get_params(), trained(1, [1, 0, 1]).get_params())
    drawn = trained(None, [1])
    assert_same_bits(drawn.get_params(), trained(drawn.seed, [1]).get_params())
    assert not np.array_equal(drawn.get_params()["fc1_w"], trained(None, [1]).get_params()["fc1_w"])


def test_gradients_change_nothing_and_draw_the_next_steps_dropout():
    trainer, data = classifier_trainer(net={"dropout": 0.5, "batch_norm": True}), points()
    before = trainer.get_state()
    gradients = trainer.gradients(data)
    assert_same_bits(trainer.get_state(), before)
    trainer.step(data)
    assert_close(trainer.get_params(list(gradients)), {name: before[name] - 0.1 * x for name, x in gradients.items()})
    assert not np.array_equal(trainer.get_params()["bn_rm"], before["bn_rm"])


def test_a_prepared_model_trains_as_in_a_workspace_and_stays_untouched():
    model, data = classifier(batch_norm=True), points()
    model.AddGradientOperators(["loss"])
    optimizer.add_weight_decay(model, 0.1)
    optimizer.build_adam(model, 0.05, policy="step", stepsize=2, gamma=0.5)
    recorded = str(model.net.Proto())
    workspace.ResetWorkspace()
    workspace.RunNetOnce(model.param_init_net)
    trainer = Trainer(model, "loss")
    trainer.set_params({name: workspace.FetchBlob(name) for name in trainer.get_params()})
    for name, array in data.items():
        workspace.FeedBlob(name, array)
    for _ in range(4):
        trainer.step(data)
        workspace.RunNetOnce(model.net)
    # The bias in front of a batch norm has a gradient of pure rounding, which Adam magnifies.
    names = [name for name in trainer.get_params() if name not in ("fc1_b", "bn_rm")]
    assert_close(trainer.get_params(names), {name: workspace.FetchBlob(name) for name in names})
    assert str(model.net.Proto()) == recorded
    workspace.ResetWorkspace()


def test_contexts_choose_the_optimizers_and_frozen_ones_get_no_gradient():
    with UseOptimizer({"BIAS": Frozen()}):
        model = classifier()
    trainer = Trainer(model, "loss", optimizer=plain_sgd())
    assert list(trainer.gradients(points())) == ["fc1_w", "logits_w"]
    trainer.step(points())
    assert not trainer.get_params()["fc1_b"].any()
    with pytest.raises(ArgumentError, match="cannot be thawed"):
        trainer.thaw("fc1_b")


def test_freezing_keeps_all_slots_and_thawing_goes_on():
    trainer = classifier_trainer(AdamOptimizer(0.01))
    trainer.step(points())
    before = trainer.get_state()
    trainer.freeze("fc1_*")
    trainer.step(points())
    trainer.fit(points(), batch_size=8, epochs=1)
    after = trainer.get_state()
    for name in before:
        assert np.array_equal(after[name], before[name]) == name.startswith("fc1_"), name
    trainer.thaw()
    assert_same_bits(trainer.get_state(), after)
    trainer.step(points())
    assert not np.array_equal(trainer.get_params()["fc1_w"], before["fc1_w"])


def test_parameters_are_copied_both_ways_and_a_bad_one_changes_none():
    trainer = classifier_trainer()
    before = trainer.get_params()
    trainer.get_params()["fc1_w"][...] = 7
    for bad, message in [
        ({"fc1_W": 0}, "Did you mean 'fc1_w'"),
        ({"fc1_w": np.zeros((4, 8))}, r"\(8, 4\)"),
        ({"fc1_w": np.full((8, 4), 1e300)}, "too large"),
    ]:
        with pytest.raises(NetBuilderError, match=message):
            trainer.set_params({"fc1_b": np.ones(8), **bad})
    assert_same_bits(trainer.get_params(), before)
    given = np.asfortranarray(np.arange(32.0).reshape(8, 4))
    trainer.set_params({"fc1_w": given})
    assert_same_bits(trainer.get_params(), {**before, "fc1_w": given.astype(np.float32)})


def test_a_side_net_reads_and_writes_the_state():
    trainer, side = classifier_trainer(), core.Net("side")
    before, data = trainer.get_params(), points()
    trainer.predict(data, "logits")
    side.SumElements("fc1_w", "total")
    side.Scale("logits_w", "logits_w", scale=0.0)
    assert trainer.run_net(side, ["total"])["total"] == pytest.approx(before["fc1_w"].sum(), abs=1e-5)
    assert not trainer.predict(data, "logits").any()


def test_a_python_operator_with_a_gradient_trains():
    def double(inputs, outputs):
        outputs[0].feed(2 * inputs[0].data)

    def doubled_gradient(inputs, outputs):
        outputs[0].feed(2 * inputs[2].data)

    def trained(activation):
        trainer = classifier_trainer(net={"activation": activation})
        trainer.fit(points(), batch_size=8, epochs=1)
        return trainer.get_params()

    in_python = trained(lambda model, x, y: model.net.Python(double, doubled_gradient)(x, y))
    assert_close(in_python, trained(lambda model, x, y: model.net.Scale(x, y, scale=2.0)))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"data": np.zeros((20, 5), np.float32)}, r"'data'.*training\.py:\d+"),
        ({"data": None}, r"no 'data'.*training\.py:\d+"),
        ({"label": np.arange(20) // 19 * 3}, r"training\.py:\d+.*'label' has the label 3 in row 19"),
    ],
)
def test_errors_name_the_blob_and_the_users_line_and_change_nothing(engine, fault, message):
    trainer = classifier_trainer()
    before = trainer.get_state()
    data = {name: array for name, array in {**points(), **fault}.items() if array is not None}
    for run in (trainer.step, trainer.evaluate, lambda data: trainer.fit(data, batch_size=4, epochs=1)):
        with pytest.raises(NetBuilderError, match=message):
            run(data)
    assert_same_bits(trainer.get_state(), before)


def test_faults_of_the_model_are_named():
    with pytest.raises(NetBuilderError, match=r"'fc1_w'.*training\.py:\d+.*no optimizer"):
        Trainer(classifier(), "loss")
    with pytest.raises(ArgumentError, match="Did you mean 'loss'"):
        Trainer(classifier(), "los", optimizer=plain_sgd())
    with pytest.raises(ArgumentError, match="one blob"):
        Trainer(classifier(), ("softmax", "loss"), optimizer=plain_sgd())

    by_hand = classifier()
    gradients = by_hand.AddGradientOperators(["loss"])
    by_hand.net.Sub(["fc1_w", gradients["fc1_w"]], "fc1_w")
    with pytest.raises(NetBuilderError, match="'fc1_w' by hand"):
        Trainer(by_hand, "loss", optimizer=plain_sgd())

    twice = classifier()
    twice.AddGradientOperators(["loss"])
    optimizer.build_sgd(twice, 0.1, max_gradient_norm=1.0)
    with pytest.raises(ArgumentError, match="twice"):
        Trainer(twice, "loss", max_gradient_norm=1.0)

    unfilled = ModelHelper("test", init_params=False)
    unfilled.net.AveragedLoss(brew.fc(unfilled, "data", "fc", 4, 1), "loss")
    with pytest.raises(NetBuilderError, match="init_params"):
        Trainer(unfilled, "loss", optimizer=plain_sgd())


@pytest.mark.parametrize(
    "bad", [{"seed": -1}, {"seed": 0.5}, {"threads": 0}, {"max_gradient_norm": 0}, {"accumulate": True}, {"average": 1}]
)
def test_bad_settings_are_refused_by_name(bad):
    with pytest.raises(ArgumentError, match=next(iter(bad))):
        classifier_trainer(**bad)


@pytest.mark.parametrize(
    "bad", [{"batch_size": 0}, {"batch_size": None}, {"batch_size": 2.5}, {"epochs": -1}, {"metrics": ["acuracy"]}]
)
def test_bad_arguments_of_fit_are_refused_by_name(bad):
    with pytest.raises(ArgumentError, match=next(iter(bad)).removesuffix("s")):
        classifier_trainer().fit(points(), **{"batch_size": 4, "epochs": 1, **bad})


def test_training_that_can_change_nothing_is_reported():
    with pytest.warns(NetBuilderWarning, match="No gradient of 'accuracy' reaches a parameter"):
        Trainer(classifier(), "accuracy", optimizer=plain_sgd())
    with pytest.raises(ValueError, match="Every row has the weight 0"):
        classifier_trainer().fit(points(), batch_size=8, epochs=1, class_weights=[0, 0, 0])

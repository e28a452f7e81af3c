"""The order of callbacks, and the ones that come with the package."""

import csv
import struct

import numpy as np
import pytest

import netbuilder
from netbuilder import Trainer
from netbuilder.errors import ArgumentError, MissingBlobError, ShapeError
from netbuilder.training import (
    Callback,
    Checkpoint,
    CsvLog,
    EarlyStopping,
    GradientTolerance,
    OnEpoch,
    OnGradients,
    OnStep,
    ReduceRateOnPlateau,
    TensorBoard,
)
from netbuilder.training.loop import compiled
from tests.support.training import (
    assert_close,
    assert_same_bits,
    bag_model,
    bags,
    classifier_trainer,
    interrupt_at,
    plain_sgd,
    points,
    rows_of,
)

pytestmark = pytest.mark.usefixtures("reference_engine")

CONTRARY = {**points(), "label": (points()["label"] + 1) % 3}
"""Its loss rises as the net learns `points()`."""


def test_hooks_run_in_order():
    calls = []
    hooks = ["on_fit_begin", "on_gradients", "on_step_end", "on_epoch_end", "on_fit_end", "close"]
    recorder = type("Recorder", (Callback,), {hook: lambda *_, hook=hook: calls.append(hook) for hook in hooks})
    classifier_trainer().fit(points(), batch_size=10, epochs=1, callbacks=[recorder()])
    assert calls == [hooks[0], *hooks[1:3] * 2, *hooks[3:]]


def test_the_norm_clipping_and_the_tolerance_see_what_a_gradient_callback_left(engine):
    def edit(trainer, gradients):
        for name in gradients:
            gradients[name] *= 0
        gradients["logits_b"] = [3, 0, 4] if trainer.steps < 2 else [0, 1e-4, 0]

    trainer, norms = classifier_trainer(max_gradient_norm=1.0), []
    before = trainer.get_params()
    callbacks = [
        OnGradients(edit),
        GradientTolerance(1e-3),
        OnStep(lambda t, logs: norms.append(logs["gradient_norm"])),
    ]
    history = trainer.fit(points(), batch_size=4, epochs=3, callbacks=callbacks)
    assert norms == pytest.approx([5, 5, 1e-4]) and len(history["loss"]) == 1
    assert_close(trainer.get_params(), {**before, "logits_b": [-0.12, -1e-5, -0.16]}, 1e-7)


def test_a_gradient_callback_that_fails_leaves_the_step_undone():
    trainer = classifier_trainer(net={"batch_norm": True})
    before = trainer.get_state()
    with pytest.raises(ShapeError, match="'fc1_b'"):
        trainer.fit(points(), batch_size=4, epochs=1, callbacks=[OnGradients(lambda t, x: x.update(fc1_b=[1, 2]))])
    assert_same_bits(trainer.get_state(), before)


def test_a_sparse_gradient_comes_as_rows_with_their_ids():
    trainer, data, dense = Trainer(bag_model(), "loss", optimizer=plain_sgd()), bags([4, 5]), np.zeros((12, 4))
    expected = trainer.gradients(data)["bag_w"]
    collect = OnGradients(lambda t, gradients: np.add.at(dense, gradients.indices["bag_w"], gradients["bag_w"]))
    trainer.fit(data, batch_size=2, epochs=1, callbacks=[collect])
    np.testing.assert_allclose(dense, expected, atol=1e-7)


def test_callbacks_of_epochs_and_of_rare_steps_leave_the_steps_between_in_one_call(engine, monkeypatch):
    counts, advance = [], compiled.CompiledEpoch.advance
    monkeypatch.setattr("netbuilder.training.loop.stepping.Stepper.slice_seconds", 1e9)
    monkeypatch.setattr(compiled.CompiledEpoch, "advance", lambda *a: counts.append(advance(*a)) or counts[-1])
    callbacks = [EarlyStopping(), OnStep(lambda *_: None, every_steps=30)]
    classifier_trainer().fit(points(160), batch_size=8, epochs=2, callbacks=callbacks)
    assert counts == [1, 19, 10, 10]


def test_early_stopping_restores_the_best_epoch():
    trainer, states, stopper = classifier_trainer(), [], EarlyStopping(patience=2)
    callbacks = [stopper, OnEpoch(lambda t, logs: states.append(t.get_params()))]
    history = trainer.fit(points(), batch_size=4, epochs=20, validation=CONTRARY, callbacks=callbacks)
    best = int(np.argmin(history["val_loss"]))
    assert len(states) == best + 3 < 20 and stopper.best_epoch == best + 1
    assert_same_bits(trainer.get_params(), states[best])


def test_a_plateau_lowers_the_rate_down_to_its_floor():
    scales = []
    callbacks = [
        ReduceRateOnPlateau(patience=2, factor=0.5, min_scale=0.3, min_delta=9),
        OnEpoch(lambda t, _: scales.append(t.rate_scale)),
    ]
    classifier_trainer().fit(points(), batch_size=20, epochs=7, callbacks=callbacks)
    assert scales == [1, 1, 0.5, 0.5, 0.3, 0.3, 0.3]


def test_a_run_resumes_from_its_checkpoint_with_the_state_of_its_callbacks(tmp_path):
    def run(trainer, folder, *more):
        callbacks = [
            Checkpoint(folder / "last", every_steps=2),
            EarlyStopping(patience=4),
            ReduceRateOnPlateau(patience=2),
        ]
        callbacks += [CsvLog(folder / "log.csv"), *more]
        trainer.fit(points(), batch_size=4, epochs=20 - trainer.epochs, validation=CONTRARY, callbacks=callbacks)
        return trainer

    whole = run(classifier_trainer(), tmp_path / "a")
    with pytest.raises(KeyboardInterrupt):
        run(classifier_trainer(), tmp_path / "b", interrupt_at(whole.steps - 6))
    resumed = run(netbuilder.load(tmp_path / "b" / "last"), tmp_path / "b")
    assert_same_bits(resumed.get_state(), whole.get_state())
    assert resumed.history == whole.history and resumed.rate_scale == whole.rate_scale < 1
    with open(tmp_path / "b" / "log.csv", newline="") as file:
        assert [float(row["val_loss"]) for row in csv.DictReader(file)] == whole.history["val_loss"]


def test_checkpoints_can_be_kept_by_epoch(tmp_path):
    classifier_trainer().fit(
        points(), batch_size=20, epochs=5, callbacks=[Checkpoint(tmp_path / "{epoch}", every_epochs=2)]
    )
    assert {path.name: netbuilder.load(path).epochs for path in tmp_path.iterdir()} == {"2": 2, "4": 4, "5": 5}


def test_tensorboard_gets_each_epochs_values(tmp_path):
    event_pb2 = pytest.importorskip("tensorboardX.proto.event_pb2")
    history = classifier_trainer().fit(points(), batch_size=20, epochs=2, callbacks=[TensorBoard(tmp_path)])
    content, found = next(tmp_path.iterdir()).read_bytes(), []
    while content:
        (size,) = struct.unpack("<Q", content[:8])
        event, content = event_pb2.Event.FromString(content[12 : 12 + size]), content[16 + size :]
        found += [(event.step, value.tag, value.simple_value) for value in event.summary.value]
    assert found == [(epoch, "loss", pytest.approx(loss)) for epoch, loss in enumerate(history["loss"], 1)]


def test_slips_are_refused_before_the_first_step(tmp_path):
    trainer = classifier_trainer()
    for callback, message in [
        (print, "no callback"),
        (EarlyStopping("val_loss"), "Pass validation="),
        (Checkpoint(tmp_path), "Cannot write"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            trainer.fit(points(), batch_size=4, epochs=1, callbacks=[callback])
    assert trainer.steps == 0
    with pytest.raises(ArgumentError, match="cannot take a step"):
        trainer.fit(points(), batch_size=4, epochs=1, callbacks=[OnEpoch(lambda t, _: t.step(points()))])


def test_gradients_that_a_callback_returns_are_used():
    trainer = classifier_trainer()
    before = trainer.get_params()
    trainer.fit(
        points(), batch_size=8, epochs=1, callbacks=[OnGradients(lambda _, given: {"fc1_w": 0 * given["fc1_w"]})]
    )
    assert [name for name, x in trainer.get_params().items() if np.array_equal(x, before[name])] == ["fc1_w"]


@pytest.mark.filterwarnings("ignore:The plans for all shapes")
@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("data", [points(8), [points(4), points(4, seed=1)]], ids=["arrays", "batches"])
def test_a_gradient_callback_may_use_the_trainer_without_losing_its_step(data, accumulate, monkeypatch):
    monkeypatch.setattr("netbuilder.execution.plans.MOST_BYTES", 0)

    def look_around(trainer, gradients):
        for rows in range(1, 5):
            trainer.predict(points(rows), "softmax")
        trainer.gradients(points())

    plain, curious = (classifier_trainer(accumulate=accumulate) for _ in range(2))
    plain.fit(data, batch_size=4, epochs=1, callbacks=[OnGradients(lambda trainer, gradients: None)])
    curious.fit(data, batch_size=4, epochs=1, callbacks=[OnGradients(look_around)])
    assert_same_bits(curious.get_state(), plain.get_state())


@pytest.mark.parametrize(
    ("data", "monitor"), [(rows_of(CONTRARY, slice(16)), "loss"), (CONTRARY, None)], ids=["other data", "other value"]
)
def test_fine_tuning_does_not_inherit_a_best_value_that_means_nothing_to_it(tmp_path, data, monitor):
    callbacks = [EarlyStopping(), ReduceRateOnPlateau(), Checkpoint(tmp_path / "{epoch}")]
    classifier_trainer().fit(points(), batch_size=4, epochs=6, callbacks=callbacks)
    tuned, plain = (netbuilder.load(tmp_path / "5") for _ in range(2))
    callbacks = [EarlyStopping(monitor), ReduceRateOnPlateau(monitor, patience=1)]
    tuned.fit(data, batch_size=4, epochs=3, validation=data, callbacks=callbacks)
    plain.fit(data, batch_size=4, epochs=3)
    assert_same_bits(tuned.get_state(), plain.get_state())


def test_the_tolerance_sees_the_update_that_ends_an_accumulating_epoch():
    trainer = classifier_trainer(accumulate=100)
    trainer.fit(points(), batch_size=4, epochs=3, callbacks=[GradientTolerance(1e-9)])
    trainer.fit(points(), batch_size=4, epochs=3, callbacks=[GradientTolerance(1e9)])
    assert trainer.epochs == 4


def test_a_slip_in_a_list_of_validation_batches_shows_before_the_first_step():
    trainer = classifier_trainer()
    with pytest.raises(MissingBlobError, match="In the validation data: The data has no 'label'"):
        trainer.fit(points(), batch_size=4, epochs=1, validation=[{"data": points()["data"]}])
    assert trainer.steps == 0

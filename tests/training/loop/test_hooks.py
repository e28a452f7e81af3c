"""What callbacks may change and add, in any order."""

import csv

import numpy as np
import pytest

from netbuilder import ModelHelper, Trainer, UseOverrider, brew, compression
from netbuilder.errors import ArgumentError
from netbuilder.optimizer import AdamOptimizer
from netbuilder.training import CsvLog, EarlyStopping, Metric, OnEpoch, OnStep
from tests.support.training import classifier_trainer, numpy_logits, plain_sgd, points, rows_of

pytestmark = pytest.mark.usefixtures("reference_engine")

LAYOUTS = {
    "C": np.ascontiguousarray,
    "Fortran": np.asfortranarray,
    "strided": lambda x: np.repeat(x, 2, 1)[:, ::2],
    "big-endian": lambda x: x.astype(">f4"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("kind", "expected"), [(OnEpoch, [0, 1, 2]), (OnStep, [0.5, 2.5, 4.5])])
def test_data_that_a_callback_changes_is_seen_in_any_layout(layout, kind, expected, engine):
    model = ModelHelper("line")
    model.net.AveragedLoss(brew.fc(model, "data", "y", 4, 1), "loss")
    model.net.AveragedLoss("data", "mean")
    data = {"data": LAYOUTS[layout](np.zeros((8, 4), np.float32))}
    change = kind(lambda *_: np.add(data["data"], 1, out=data["data"]))
    trainer = Trainer(model, "loss", optimizer=plain_sgd(0.01))
    history = trainer.fit(data, batch_size=4, epochs=3, metrics=["mean"], callbacks=[change], validation=data)
    assert (history["mean"], history["val_mean"][-1]) == (expected, 2 if kind is OnEpoch else 6)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("values", [None, {"density": [0.5, 0.25, 0.1]}])
def test_the_best_epoch_is_the_net_that_was_scored_and_is_pruned_as_planned(order, values):
    with UseOverrider({"WEIGHT": compression.MagnitudePruner(0.1)}):
        trainer = classifier_trainer(AdamOptimizer(0.05), net={"hidden": 20})
    stopper, held_out = EarlyStopping(patience=2), points(30, seed=1)
    callbacks = [compression.UpdateOverriders(every_epochs=3, values=values), stopper][::order]
    history = trainer.fit(points(60), validation=held_out, batch_size=20, epochs=13, callbacks=callbacks)
    assert trainer.evaluate(held_out)["loss"] == pytest.approx(history["val_loss"][stopper.best_epoch - 1])
    assert compression.get_state(trainer)["fc1_w/MagnitudePruner"]["mask"].mean() == pytest.approx(0.1)


def test_a_callback_in_front_cannot_spoil_the_best_epoch():
    trainer, stopper = classifier_trainer(), EarlyStopping()
    spoil = OnEpoch(lambda trainer, _: trainer.set_params({"logits_b": np.array([9.0, 0, 0])}))
    history = trainer.fit(points(), validation=points(), batch_size=20, epochs=3, callbacks=[spoil, stopper])
    assert trainer.evaluate(points())["loss"] == pytest.approx(min(history["val_loss"]))


@pytest.mark.parametrize("order", [1, -1])
def test_a_value_that_a_callback_adds_reaches_the_history_the_log_and_a_monitor(order, tmp_path):
    trainer, stopper = classifier_trainer(), EarlyStopping("own", patience=2, mode="max")
    add = OnEpoch(lambda trainer, logs: logs.update(own=np.float32(-abs(trainer.epochs - 2)), note="text"))
    history = trainer.fit(
        points(), batch_size=20, epochs=9, callbacks=[add, stopper, CsvLog(tmp_path / "log")][::order]
    )
    assert (history["own"], trainer.history["own"], stopper.best_epoch) == ([-1, 0, -1, -2], [-1, 0, -1, -2], 2)
    assert [float(row["own"]) for row in csv.DictReader((tmp_path / "log").read_text().splitlines())] == history["own"]
    with pytest.raises(ArgumentError, match="Did you mean 'own'"):
        trainer.fit(points(), batch_size=20, epochs=1, callbacks=[add, EarlyStopping("owm", mode="max")])


def median_margin(labels, logits):
    return np.median(logits[np.arange(len(labels)), labels] - logits.mean(1))


@pytest.mark.parametrize("mode", ["min", "max"])
def test_a_metric_gets_all_rows_and_monitors_follow_its_mode(mode):
    trainer, data, held_out, stopper = classifier_trainer(), points(), points(11, seed=1), EarlyStopping("val_margin")
    metric, batches = Metric("margin", median_margin, "label", "logits", mode=mode), [rows_of(held_out, slice(4))] * 2
    history = trainer.fit(
        data, batch_size=8, epochs=3, metrics=[metric, "accuracy"], validation=held_out, callbacks=[stopper]
    )
    assert stopper.best_epoch == 1 + getattr(np, "arg" + mode)(history["val_margin"])
    for name, rows in (("margin", data), ("val_margin", held_out)):
        expected = median_margin(rows["label"], numpy_logits(trainer.get_params(), rows["data"]))
        assert history[name][stopper.best_epoch - 1] == pytest.approx(expected, rel=1e-5)
    assert trainer.evaluate(iter(batches)) == pytest.approx(trainer.evaluate(batches[0]))
    assert list(trainer.evaluate(data)) == ["loss", "accuracy", "margin"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metrics": [Metric("m", len, "logit")]}, "Did you mean 'logits'"),
        ({"metrics": [Metric("loss", len, "logits")]}, "named 'loss'"),
        ({"metrics": [Metric("m", np.abs, "logits")]}, "one number"),
        ({"metrics": ["hidden"], "callbacks": [EarlyStopping("hidden")]}, "fall or rise"),
    ],
)
def test_a_bad_metric_is_refused(options, message):
    with pytest.raises(ArgumentError, match=message):
        classifier_trainer().fit(points(), batch_size=20, epochs=1, **options)

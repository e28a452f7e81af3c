"""A frame is matched by the names of its columns."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest

import netbuilder
from netbuilder import ModelHelper, Trainer, brew, compression
from netbuilder.errors import DataError, ShapeError
from netbuilder.ops import operator
from tests.support.training import classifier_trainer, plain_sgd, points

pytestmark = pytest.mark.usefixtures("reference_engine")


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_columns_may_come_in_any_order_also_after_a_load(frame, tmp_path):
    trainer, data = classifier_trainer(), points()
    table = frame(dict(zip(["age", "income", "debt", "rent"], data["data"].T, strict=True)))
    trainer.fit({**data, "data": table}, batch_size=8, epochs=1)
    expected = trainer.predict(data, "logits")
    trainer.save(tmp_path / "checkpoint")
    compression.export(trainer, tmp_path / "export", "logits", data)
    loaded = [netbuilder.load(tmp_path / name) for name in ("checkpoint", "export")]
    for net in (trainer, pickle.loads(pickle.dumps(trainer)), *loaded):
        found = net.predict({"data": table[["rent", "age", "debt", "income"]]}, "logits")
        np.testing.assert_allclose(found, expected, atol=1e-6)
    with pytest.raises(DataError, match="no column 'income'"):
        trainer.predict({"data": table[["rent", "age", "debt"]]}, "logits")


@operator("NearCentroids", differentiable=(0,))
def near_centroids(x, centroids):
    return ((x - centroids) ** 2).mean()


def test_only_whole_words_make_an_input_an_index():
    model = ModelHelper("m")
    model.net.NearCentroids([brew.fc(model, "x", "y", 2, 2), "c"], "loss")
    assert (
        Trainer(model, "loss", optimizer=plain_sgd()).step({"x": np.zeros((4, 2)), "c": np.full((4, 2), 0.5)}) == 0.25
    )


def test_soft_labels_train_beside_an_accuracy_that_cannot_read_them():
    model = ModelHelper("mixup")
    model.net.SoftmaxWithLoss([brew.fc(model, "x", "y", 2, 2), "label"], ["p", "loss"], label_prob=True)
    brew.accuracy(model, ["p", "label"], "accuracy")
    trainer, data = Trainer(model, "loss", optimizer=plain_sgd()), {"x": np.zeros((1, 2)), "label": [[0.3, 0.7]]}
    assert trainer.step(data) == pytest.approx(np.log(2))
    with pytest.raises(ShapeError, match="Accuracy"):
        trainer.evaluate(data, ["accuracy"])

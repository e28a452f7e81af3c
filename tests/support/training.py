"""Small nets and data sets for the tests of training."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from netbuilder import ModelHelper, Trainer, brew
from netbuilder.optimizer import SgdOptimizer
from netbuilder.training import OnStep
from netbuilder.training.step.bound import BoundRoutine


def plain_sgd(rate=0.1):
    return SgdOptimizer(rate, nesterov=False)


def classifier(*, dropout=0.0, batch_norm=False, hidden=8, activation=brew.tanh):
    """4 features, 3 classes. Its blobs: "logits", "softmax", "loss" and "accuracy"."""
    model = ModelHelper("classifier")
    x = brew.fc(model, "data", "fc1", 4, hidden)
    if batch_norm:
        x = brew.spatial_bn(model, model.net.ExpandDims(x, "image", dims=[2, 3]), "bn", hidden, is_test=False)
    x = activation(model, x, "hidden")
    if dropout:
        x = brew.dropout(model, x, "dropped", ratio=dropout, is_test=False)
    model.net.SoftmaxWithLoss([brew.fc(model, x, "logits", hidden, 3), "label"], ["softmax", "loss"])
    model.net.Accuracy(["softmax", "label"], "accuracy")
    return model


def classifier_trainer(optimizer=None, *, net=None, seed=0, **arguments):
    return Trainer(classifier(**net or {}), "loss", optimizer=optimizer or plain_sgd(), seed=seed, **arguments)


def points(rows=20, seed=0):
    x = np.random.default_rng(seed).normal(size=(rows, 4)).astype(np.float32)
    return {"data": x, "label": x[:, :3].argmax(1).astype(np.int32)}


def rows_of(data, rows):
    return {name: array[rows] for name, array in data.items()}


def bag_model(table_rows=12):
    """Sums bags of "ids", divided by "lengths", from the table "bag_w"."""
    model = ModelHelper("bags")
    pooled = brew.embedding(model, "ids", "bag", table_rows, 4, lengths="lengths")
    model.net.SoftmaxWithLoss([brew.fc(model, pooled, "logits", 4, 3), "label"], ["softmax", "loss"])
    return model


def bags(lengths, seed=0):
    rng = np.random.default_rng(seed)
    return {
        "ids": rng.integers(0, 12, sum(lengths)),
        "lengths": np.array(lengths, np.int32),
        "label": rng.integers(0, 3, len(lengths)),
    }


def numpy_logits(params, x):
    return np.tanh(x @ params["fc1_w"].T + params["fc1_b"]) @ params["logits_w"].T + params["logits_b"]


def numpy_loss(params, data, weights=None, smoothing=0.0):
    """The plain `classifier`'s loss, in float64."""
    logits = numpy_logits(params, data["data"].astype(np.float64))
    logs = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    targets = np.eye(3)[data["label"]] * (1 - smoothing) + smoothing / 3
    return np.average(-(targets * logs).sum(1), weights=weights)


def finite_differences(function, params):
    params = {name: value.astype(np.float64) for name, value in params.items()}
    gradients = {name: np.zeros_like(value) for name, value in params.items()}
    for name, value in params.items():
        for index in np.ndindex(value.shape):
            for sign in (1, -1):
                moved = value.copy()
                moved[index] += sign * 1e-5
                gradients[name][index] += sign * function({**params, name: moved}) / 2e-5
    return gradients


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_array_equal(actual[name], value, err_msg=name, strict=True)


def assert_close(actual, expected, tolerance=1e-5):
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(actual[name], value, rtol=tolerance, atol=tolerance, err_msg=name)


def interrupt_at(step):
    """A callback that acts like Ctrl-C after that step."""

    def interrupt(trainer, logs):
        if trainer.steps == step:
            raise KeyboardInterrupt

    return OnStep(interrupt, every_steps=step)


def run_python(code, *arguments, **variables):
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2]), **variables}
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def batch_sizes(monkeypatch):
    """A list that gets the number of rows of each batch that is run from now on."""
    sizes, run = [], BoundRoutine.run
    monkeypatch.setattr(BoundRoutine, "run", lambda self, *rest: sizes.append(self.rows) or run(self, *rest))
    return sizes

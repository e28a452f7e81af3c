"""However a net treats its rows, predict and evaluate give what one whole run in a workspace gives."""

import numpy as np
import pytest

from netbuilder import ModelHelper, Trainer, brew, rnn_cell, workspace
from tests.support.training import batch_sizes, plain_sgd, rows_of

pytestmark = pytest.mark.usefixtures("reference_engine")

STEPS = WIDTH = 4
"""Each layer takes (rows, STEPS, WIDTH) to the same."""


def time_major(model, x, name):
    return rnn_cell.LSTM(model, x, None, None, WIDTH, WIDTH, name, forget_bias=2.0)[0]


def batch_major(model, x, name):
    states = time_major(model, model.net.Transpose(x, name + "_steps", axes=[1, 0, 2]), name + "_lstm")
    return model.net.Transpose(states, name, axes=[1, 0, 2])


def attention_over_rows(model, x, name):
    flat = model.net.Flatten(x, name + "_flat")
    shares = model.net.Softmax(model.net.MatMul([flat, flat], name + "_scores", trans_b=1), name + "_shares")
    mixed = model.net.MatMul([shares, flat], name + "_mixed")
    return model.net.Reshape(mixed, [name, name + "_old"], shape=[-1, STEPS, WIDTH])[0]


def by_their_number(model, x, name):
    count = model.net.Cast(model.net.Size(x, name + "_size"), name + "_count", to=1)
    return model.net.Mul([x, model.net.Sin(count, name + "_factor")], name, broadcast=1)


APART = [
    lambda model, x, name: brew.tanh(model, brew.fc(model, x, name + "_fc", WIDTH, WIDTH, axis=2), name),
    lambda model, x, name: model.net.BatchMatMul([model.net.Softmax(x, name + "_p", axis=2), x], name),
    lambda model, x, name: brew.spatial_bn(model, x, name, STEPS, is_test=True),
    lambda model, x, name: model.net.TopK(x, [name, name + "_places"], k=WIDTH)[0],
    lambda model, x, name: model.net.Add([x, brew.embedding(model, "ids", name + "_e", 9, WIDTH)], name),
    batch_major,
]
MIXING = [
    lambda model, x, name: model.net.Sub([x, model.net.ReduceFrontMean(x, name + "_mean")], name),
    lambda model, x, name: model.net.Div([x, model.net.ReduceL2(x, name + "_norm")], name),
    lambda model, x, name: model.net.Gather([x, "neighbour"], name),
    time_major,
    attention_over_rows,
    by_their_number,
]
LOSSES = [
    lambda net, y: net.AveragedLoss(net.Sqr(y), "loss"),
    lambda net, y: net.SoftmaxWithLoss([y, "label", "mask"], ["p", "loss"], axis=2)[1],
    lambda net, y: net.SumElements(net.Sqr(y), "loss"),
    lambda net, y: net.Sqrt(net.AveragedLoss(net.Sqr(y)), "loss"),
    lambda net, y: net.Div([net.SumElements(net.Mul([net.ReduceBackSum(y), "mask"])), net.SumElements("mask")], "loss"),
    lambda net, y: net.Add([net.SoftmaxWithLoss([y, "label", "mask"], 2, axis=2)[1], net.AveragedLoss(y)], "loss"),
]


def random_data(rng, rows, names):
    """Later rows differ from earlier ones in size and in how much of them counts, so that no mistake averages out."""
    ramp = np.linspace(0.1, 1, rows)[:, None]
    data = {
        "x": (rng.normal(size=(rows, STEPS, WIDTH)) * ramp[..., None] + ramp[..., None]).astype(np.float32),
        "ids": rng.integers(0, 9, (rows, STEPS)).astype(np.int32),
        "neighbour": rng.integers(0, rows, rows).astype(np.int32),
        "label": rng.integers(0, WIDTH, (rows, STEPS)).astype(np.int32),
        "mask": ((rng.random((rows, STEPS)) < ramp) | (np.arange(STEPS) == 0)).astype(np.float32),
    }
    return {name: data[name] for name in names}


def in_a_workspace(model, trainer, data, names):
    workspace.ResetWorkspace()
    workspace.RunNetOnce(model.param_init_net)
    for name, value in {**trainer.get_params(), **data}.items():
        workspace.FeedBlob(name, value)
    workspace.RunNetOnce(model.net)
    return [workspace.FetchBlob(name) for name in names]


@pytest.mark.parametrize("seed", range(36))
def test_predict_and_evaluate_equal_one_whole_run(seed, monkeypatch):
    monkeypatch.setattr("netbuilder.training.predicting.cuts._LEAST_PIECE", 4)
    monkeypatch.setattr("netbuilder.training.predicting.cuts._GREATEST_PIECE", 4)
    rng, model = np.random.default_rng(seed), ModelHelper("random")
    layers = [APART[seed % 6], *rng.choice(APART, 1), *([MIXING[seed // 2 % 6]] if seed % 2 else [])]
    y = APART[0](model, "x", "first")
    for number, layer in enumerate(rng.permutation(layers)):
        y = layer(model, y, f"layer{number}")
    trainer = Trainer(model, LOSSES[seed // 6](model.net, y), optimizer=plain_sgd(1e-3), seed=seed)
    calls = [trainer.step, trainer.evaluate, trainer.gradients, lambda data: trainer.predict(data, [y, "loss"])]
    for call in rng.choice(calls, 3):
        data = random_data(rng, rng.choice([2, 4, 9]), trainer.inputs)
        call(rows_of(data, [0] * len(data["x"])) if rng.integers(2) and seed % 2 == 0 else data)
    data, sizes = random_data(rng, rng.choice([12, 13, 18]), trainer.inputs), batch_sizes(monkeypatch)
    expected, loss = in_a_workspace(model, trainer, data, [y, "loss"])
    np.testing.assert_allclose(trainer.predict(data, y), expected, rtol=1e-4, atol=1e-5)
    assert (len(sizes) == 1) == bool(seed % 2), "only a net that mixes its rows may cost the memory of them all"
    assert trainer.evaluate(data)["loss"] == pytest.approx(loss, rel=1e-4, abs=1e-6)
    assert trainer.predict(data, "loss") == pytest.approx(loss, rel=1e-4, abs=1e-6)


def test_a_stated_batch_size_that_changes_the_result_brings_a_warning():
    model = ModelHelper("series")
    y = time_major(model, "x", "lstm")
    trainer = Trainer(model, LOSSES[0](model.net, y), optimizer=plain_sgd())
    with pytest.warns(UserWarning, match="RecurrentNetwork.*depends on batch_size=4"):
        trainer.predict(random_data(np.random.default_rng(0), 9, ["x"]), y, batch_size=4)

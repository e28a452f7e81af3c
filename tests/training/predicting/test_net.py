"""Test mode: predict and evaluate."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from netbuilder import core
from netbuilder.errors import ArgumentError, DataError, MemoryLimitError
from netbuilder.training import TrainedNet
from tests.support.training import (
    assert_same_bits,
    batch_sizes,
    classifier_trainer,
    numpy_logits,
    numpy_loss,
    points,
    rows_of,
)

pytestmark = pytest.mark.usefixtures("reference_engine")


def test_predict_needs_only_its_inputs_and_returns_arrays_of_its_own(engine):
    trainer, x = classifier_trainer(), points()["data"]
    results = [trainer.predict({"data": x[row : row + 1]}, "logits") for row in range(3)]
    np.testing.assert_allclose(np.concatenate(results), numpy_logits(trainer.get_params(), x[:3]), atol=1e-6)
    for _ in range(2):
        assert [type(x) for x in trainer.predict({"data": x}, ["logits"])] == [np.ndarray]
        assert [x.shape for x in trainer.predict({"data": x}, ("softmax", "hidden"))] == [(20, 3), (20, 8)]


def test_predict_follows_every_change_of_the_parameters(engine):
    trainer, data = classifier_trainer(net={"batch_norm": True, "dropout": 0.5}), points(8)

    def expected():
        p = trainer.get_params()
        x = (data["data"] @ p["fc1_w"].T + p["fc1_b"] - p["bn_rm"]) / np.sqrt(p["bn_riv"] + 1e-5)
        return np.tanh(x * p["bn_s"] + p["bn_b"]) @ p["logits_w"].T + p["logits_b"]

    for change in (
        lambda: trainer.step(data),
        lambda: trainer.step(data),
        lambda: trainer.fit(data, batch_size=8, epochs=1),
        lambda: trainer.set_params({"bn_riv": np.full(8, 3.0)}),
    ):
        change()
        before = trainer.get_state()
        np.testing.assert_allclose(trainer.predict(data, "logits"), expected(), atol=1e-5)
        assert_same_bits(trainer.get_state(), before)


def test_many_rows_go_in_pieces_with_the_same_result():
    trainer, data = classifier_trainer(), points(1300)
    params = trainer.get_params()
    logits, loss = trainer.predict(data, "logits"), trainer.predict(data, "loss")
    np.testing.assert_allclose(logits, numpy_logits(params, data["data"]), atol=1e-6)
    batches = [rows_of(data, slice(0, 1299)), rows_of(data, slice(1299, None))]
    np.testing.assert_allclose(trainer.predict(batches, "logits"), logits, atol=1e-6)
    for result in (loss, *(trainer.evaluate(form)["loss"] for form in (data, batches))):
        assert result == pytest.approx(numpy_loss(params, data), rel=1e-5)
    data["data"][1234, 2] = np.inf
    with pytest.raises(DataError, match=r"'data' has an infinity \(inf\) in row 1234"):
        trainer.predict(data, "logits")


def test_a_net_that_mixes_rows_is_not_cut_into_pieces():
    net = core.Net("centre")
    net.Sub(["x", net.ReduceFrontMean("x", "mean")], "y")
    x = np.arange(3000, dtype=np.float32).reshape(-1, 1)
    np.testing.assert_allclose(TrainedNet(net.Proto().op, {}).predict({"x": x}, "y"), x - x.mean())


def test_rows_that_are_all_alike_do_not_hide_that_a_net_mixes_them():
    net = core.Net("centre")
    net.Sub(["x", net.ReduceFrontMean("x", "mean")], "y")
    trained, x = TrainedNet(net.Proto().op, {}), np.zeros((3000, 1), np.float32)
    trained.predict({"x": x}, "y")
    x[2000:] = 3
    np.testing.assert_allclose(trained.predict({"x": x}, "y"), x - 1)


def test_a_loss_that_sums_over_rows_is_evaluated_on_all_of_them():
    net = core.Net("total")
    net.SumElements("x", "loss")
    assert TrainedNet(net.Proto().op, {}, loss="loss").evaluate({"x": np.ones((3000, 1))}) == {"loss": 3000}


def test_a_root_of_a_mean_is_evaluated_on_all_rows():
    net = core.Net("rmse")
    net.Sqrt(net.AveragedLoss(net.Sqr("x", "squares"), "mean"), "loss")
    x = np.random.default_rng(0).normal(size=(4096, 1))
    x[2001:2008] *= 100
    loss = TrainedNet(net.Proto().op, {}, loss="loss").evaluate({"x": x})["loss"]
    assert loss == pytest.approx(np.sqrt(np.mean(x**2)), rel=1e-5)


def test_a_mean_is_still_evaluated_in_pieces(monkeypatch):
    trainer, data, sizes = classifier_trainer(), points(3000), batch_sizes(monkeypatch)
    assert trainer.evaluate(data, ["accuracy"])["loss"] == pytest.approx(numpy_loss(trainer.get_params(), data))
    assert sizes == [512] * 5 + [440]


@pytest.mark.parametrize("rows", [16, 17, 20])
def test_a_parameter_as_long_as_a_piece_is_not_taken_for_rows(rows):
    trainer = classifier_trainer()
    _, weights = trainer.predict(points(rows), ["softmax", "fc1_w"], batch_size=8)
    np.testing.assert_array_equal(weights, trainer.get_params()["fc1_w"], strict=True)


def test_a_result_whose_width_is_the_number_of_rows_is_not_joined_from_pieces():
    net, x = core.Net("gram"), points(9)["data"]
    net.MatMul(["x", "x"], "y", trans_b=1)
    np.testing.assert_allclose(TrainedNet(net.Proto().op, {}).predict({"x": x}, "y", batch_size=8), x @ x.T, atol=1e-5)


def test_the_forward_net_predicts_on_its_own_and_pickles():
    trainer, data = classifier_trainer(net={"dropout": 0.5}, average=0.9), points()
    trainer.fit(data, batch_size=4, epochs=1)
    net = pickle.loads(pickle.dumps(TrainedNet(*trainer.forward_net("softmax"), outputs="softmax")))
    assert net.inputs == ["data"]
    np.testing.assert_array_equal(net.predict({"data": data["data"]}), trainer.predict(data, "softmax"))


def test_an_unknown_output_and_a_result_beyond_memory_are_refused():
    with pytest.raises(ArgumentError, match="Did you mean 'softmax'"):
        classifier_trainer().predict(points(), "sofmax")
    with pytest.raises(MemoryLimitError, match="TiB"):
        classifier_trainer().predict({"data": np.broadcast_to(np.float32(1), (10**12, 4))}, "logits")


def test_threads_that_share_a_net_get_their_own_predictions(engine):
    trainer, x = classifier_trainer(), points(200)["data"]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda row: trainer.predict({"data": row[None]}, "logits")[0], x))
    np.testing.assert_allclose(results, numpy_logits(trainer.get_params(), x), atol=1e-6)

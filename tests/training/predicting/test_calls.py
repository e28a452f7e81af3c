"""Random numbers in predict, blobs from the middle, and other threads and processes."""

import copy
import os
import signal
import threading

import numpy as np
import pytest

from netbuilder import ModelHelper, Trainer, brew, core
from netbuilder import graph as g
from netbuilder.ops import operator
from netbuilder.training import OnGradients, TrainedNet
from tests.support.training import assert_same_bits, classifier_trainer, numpy_logits, plain_sgd, points

pytestmark = pytest.mark.usefixtures("reference_engine")


@operator("NoiseWithoutOffset")
def noise_without_offset(x, *, op):
    return x + g.uniform(x.shape, op.key)


def sampler(noise="GaussianFill"):
    model = ModelHelper("sampler")
    mean = brew.fc(model, "x", "mean", 4, 2)
    model.net.AveragedLoss(model.net.Add([mean, getattr(model.net, noise)(mean, "noise")], "sample"), "loss")
    return Trainer(model, "loss", optimizer=plain_sgd(), seed=0)


@pytest.mark.parametrize("noise", ["GaussianFill", "NoiseWithoutOffset"])
@pytest.mark.parametrize("form", ["whole", "stated size", "batches"])
def test_each_row_gets_noise_of_its_own(noise, form):
    data = {"x": np.zeros((3000, 4), np.float32)}
    data = [{"x": x} for x in np.split(data["x"], 3)] if form == "batches" else data
    with pytest.warns(UserWarning) if (noise, form) == ("NoiseWithoutOffset", "stated size") else np.errstate():
        samples = sampler(noise).predict(data, "sample", batch_size=500 if form == "stated size" else None)
    assert len(np.unique(samples, axis=0)) == 3000


def test_calls_draw_afresh_and_a_seed_repeats_them_in_any_pieces(engine):
    trainer, data = sampler(), {"x": np.zeros((10, 4), np.float32)}
    calls = [trainer.predict(data, "sample") for _ in range(4)]
    assert len(np.unique(calls, axis=0)) == 4
    np.testing.assert_array_equal(sampler().predict(data, "sample"), calls[0])
    first, other = trainer.predict(data, "sample", seed=0), trainer.predict(data, "sample", seed=1)
    np.testing.assert_array_equal(trainer.predict(data, "sample", seed=0, batch_size=3), first)
    assert not np.isin(first, other).any()


def test_predicting_with_dropout_changes_no_bit_of_later_training():
    plain, curious = (classifier_trainer(net={"dropout": 0.5, "batch_norm": True}) for _ in range(2))
    kept, dropped = curious.predict(points(), ["hidden", "dropped"], training=True)
    np.testing.assert_array_equal(kept, plain.predict(points(), "hidden"))
    assert 0.3 < (dropped == 0).mean() < 0.7 and np.allclose(dropped[dropped != 0], 2 * kept[dropped != 0])
    for trainer in (plain, curious):
        trainer.fit(points(), batch_size=8, epochs=1)
    assert_same_bits(curious.get_state(), plain.get_state())


def test_a_blob_from_the_middle_stands_for_its_final_value():
    model = ModelHelper("in place")
    code = brew.relu(model, brew.fc(model, "x", "code", 4, 3), "code")
    model.net.AveragedLoss(model.net.Add([brew.fc(model, code, "image", 3, 2), "shift"], "y"), "loss")
    trainer, given = Trainer(model, "loss", optimizer=plain_sgd()), -np.ones((5, 3))
    expected = given @ trainer.get_params()["image_w"].T + 1
    for _ in range(2):
        np.testing.assert_allclose(trainer.predict({"code": given, "shift": np.ones((5, 2))}, "y"), expected, atol=1e-6)
    with pytest.warns(UserWarning, match="'image' is no input"):
        assert trainer.predict({"code": given, "image": 0}, "image").shape == (5, 2)
    assert "code" not in trainer.input_types


def test_weights_that_were_packed_for_a_gradient_callback_are_not_used_again(monkeypatch):
    monkeypatch.delenv("NETBUILDER_ENGINE")
    model = ModelHelper("wide")
    model.net.SoftmaxWithLoss(
        [brew.fc(model, brew.fc(model, "data", "fc", 288, 256), "y", 256, 3), "label"], ["p", "loss"]
    )
    data = {"data": np.random.default_rng(0).normal(size=(32, 288)), "label": np.arange(32) % 3}
    trainer = Trainer(model, "loss", optimizer=plain_sgd(), seed=0)
    trainer.fit(
        data, batch_size=32, epochs=2, callbacks=[OnGradients(lambda trainer, _: trainer.evaluate(data) and None)]
    )
    assert trainer.evaluate(data) == pytest.approx(copy.deepcopy(trainer).evaluate(data))


def meeting_trainer(barrier):
    """A prediction ends only once another has begun."""

    def meet(inputs, outputs):
        if barrier:
            barrier[0].wait(30)
        outputs[0].feed(inputs[0].data)

    model = ModelHelper("meeting")
    model.net.AveragedLoss(brew.fc(model, "data", "y", 4, 3), "loss")
    model.net.Python(meet)("y", "met")
    return Trainer(model, "loss", optimizer=plain_sgd(), seed=0)


def test_threads_predict_at_once_and_follow_the_weights(engine):
    barrier, data = [], {"data": points()["data"]}
    trainer = meeting_trainer(barrier)
    for _ in range(2):
        expected, results = trainer.predict(data, "y"), []
        with trainer._state.lock:  # As if a first thread were predicting, so that a second sets itself up.
            second = threading.Thread(target=lambda: trainer.predict(data, "y"))
            second.start()
            second.join(0.2)
        second.join()
        barrier.append(threading.Barrier(2))
        threads = [threading.Thread(target=lambda out=results: out.append(trainer.predict(data, "met"))) for _ in "ab"]
        for call in (threading.Thread.start, threading.Thread.join):
            list(map(call, threads))
        np.testing.assert_array_equal(results, [expected, expected])
        barrier.clear()
        trainer.step(data)


def test_no_thread_sees_a_step_half_done():
    trainer, x, seen = classifier_trainer(), points()["data"], []
    versions = [
        {name: np.full_like(value, fill) for name, value in trainer.get_params().items()} for fill in (0.1, 0.2)
    ]
    trainer.set_params(versions[0])
    threads = [
        threading.Thread(target=lambda: seen.extend(trainer.predict({"data": x}, "logits") for _ in range(150)))
        for _ in range(3)
    ]
    list(map(threading.Thread.start, threads))
    while any(thread.is_alive() for thread in threads):
        versions.reverse()
        trainer.set_params(versions[0])
    assert len(seen) == 450
    assert all(any(np.allclose(y, numpy_logits(params, x), atol=1e-5) for params in versions) for y in seen)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("call", ["predict", "fit"])
def test_a_child_that_is_forked_during_a_call_can_go_on_and_draws_its_own_noise(call):
    trainer, data = sampler(), {"x": np.zeros((2, 4), np.float32)}
    inside, forked = threading.Event(), threading.Event()

    def batches():
        yield data
        inside.set()
        forked.wait()

    run = {"predict": lambda: trainer.predict(batches, "sample"), "fit": lambda: trainer.fit(batches, epochs=1)}[call]
    (thread := threading.Thread(target=run)).start()
    inside.wait()
    read, write = os.pipe()
    if not (child := os.fork()):
        signal.alarm(60)
        try:
            trainer.step(data)
            os.write(write, trainer.predict(data, "noise").tobytes())
        finally:
            os._exit(0)
    forked.set()
    thread.join()
    os.close(write)
    theirs = os.read(read, 16)
    os.waitpid(child, 0)
    assert len(theirs) == 16 and theirs != trainer.predict(data, "noise").tobytes()


def test_a_blob_from_the_middle_is_used_whatever_keys_came_before():
    trainer, data = classifier_trainer(), points(3)
    trainer.predict(data, "logits")
    logits = trainer.predict({"data": data["data"], "hidden": np.zeros((3, 8), np.float32)}, "logits")
    np.testing.assert_array_equal(logits, np.tile(trainer.get_params()["logits_b"], (3, 1)))


def test_the_plans_of_forgotten_outputs_are_freed(monkeypatch):
    monkeypatch.setattr("netbuilder.training.predicting.predictor._MOST_QUERIES", 2)
    trainer, data = classifier_trainer(), points(3)
    for name in ("fc1", "hidden", "softmax", "logits"):
        result = trainer.predict(data, name)
    assert len(trainer._state.store.plans) == 2
    np.testing.assert_allclose(result, numpy_logits(trainer.get_params(), data["data"]), rtol=1e-5)


def test_an_operator_with_its_own_seed_draws_afresh_for_each_seed_and_batch():
    net, batch = core.Net("noise"), {"x": np.zeros((2, 1))}
    net.GaussianFill(["x"], "noise", device_option=core.DeviceOption(0, random_seed=4))
    noise = TrainedNet(net.Proto().op, {})
    assert len(np.unique([noise.predict([batch, batch], "noise", seed=seed) for seed in range(5)])) == 20

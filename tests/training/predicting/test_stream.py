"""A stream gives, piece by piece, what `predict` gives for the whole sequence; or it refuses the net."""

import gc

import numpy as np
import pytest

import netbuilder
from netbuilder import ModelHelper, NetBuilderError, NetBuilderWarning, Trainer, brew
from netbuilder import graph as g
from netbuilder.compiler.profiler import profile
from netbuilder.optimizer import SgdOptimizer
from tests.support.training import plain_sgd

RANDOM = np.random.default_rng(0)
TOKENS = RANDOM.integers(0, 9, (3, 70)).astype(np.int32)


def trained(layers, time="time", **options):
    model = ModelHelper("streamed")
    tokens = model.input("tokens", ["batch", time], "int32")
    y = layers(model, brew.embedding(model, tokens, "words", 9, 8), tokens).named("y")
    return Trainer(model, (y**2).mean(), optimizer=SgdOptimizer(0.1), seed=0, **options)


def streamed(stream, cuts, tokens=TOKENS, **others):
    return np.concatenate([stream({"tokens": piece, **others}) for piece in np.split(tokens, cuts, 1)], 1)


def every_kind(model, x, tokens):
    time = x.shape[1]
    x = x + model.net.Const(RANDOM.normal(size=(80, 8)))[:time] + g.sin(g.arange(time, np.float32))[:, None]
    x = x + brew.attention(model, x, "a", 2, causal=True, rope=True, kv_heads=1, mask=tokens > 2, dropout=0.5)
    x = brew.gru(model, brew.lstm(model, brew.rms_norm(model, x, "norm"), "lstm", 4, layers=2), "gru", 4)
    return x + brew.attention(model, x, "b", 1, causal=True)


def test_a_stream_equals_predict_through_growth_resets_and_files(engine, tmp_path):
    trainer = trained(every_kind, average=0.5)
    trainer.step({"tokens": TOKENS})
    trainer.save(tmp_path / "net")
    whole, stream = trainer.predict({"tokens": TOKENS}, "y"), trainer.stream("y")
    np.testing.assert_allclose(streamed(stream, [5, 6, 6, 7, *range(62, 68)]), whole, atol=1e-5)
    with pytest.raises(NetBuilderError, match="80"):
        stream({"tokens": TOKENS[:, :11]})
    assert stream.length == 70
    stream.reset()
    np.testing.assert_allclose(streamed(stream, [5], TOKENS[:, :6]), whole[:, :6], atol=1e-5)
    if engine == "jit":
        kernels = profile(stream._session._bound.runner.plan(), 1).kernels
        moved = [x.bytes for x in kernels if "BrewAttention" in str(x.operators) and x.kernel == "Nest"]
        assert moved and max(moved) < 2 * 64 * 3 * 4 * 4  # A copy would read and write a whole cache.
    else:
        loaded = netbuilder.load(tmp_path / "net").stream("y")
        np.testing.assert_allclose(streamed(loaded, range(1, 20), TOKENS[1:2, :20]), whole[1:2, :20], atol=1e-5)


@pytest.mark.usefixtures("reference_engine")
def test_a_decoder_streams_beside_a_whole_source():
    def layers(model, x, tokens):
        source = model.input("source", ["batch", "source_time", 2])
        memory = brew.lstm(model, source, "encoder", 3, bidirectional=True)
        x = brew.gru(model, x, "decoder", 4, lengths=model.input("lengths", ["batch"], "int32"))
        return brew.attention(model, x, "across", 2, memory=memory)

    trainer, others = trained(layers), {"source": RANDOM.normal(size=(3, 4, 2)), "lengths": np.int32([6, 2, 0])}
    whole = trainer.predict({"tokens": TOKENS[:, :6], **others}, "y")
    np.testing.assert_allclose(streamed(trainer.stream("y"), [4, 5], TOKENS[:, :6], **others), whole, atol=1e-6)


@pytest.mark.usefixtures("reference_engine")
def test_streams_are_apart_and_a_failed_call_changes_nothing():
    trainer = trained(lambda model, x, _: brew.lstm(model, x, "lstm", 3), time=70)
    whole, first, second = trainer.predict({"tokens": TOKENS}, "y"), trainer.stream("y"), trainer.stream(["y"])
    first({"tokens": TOKENS[:, :2]})
    np.testing.assert_allclose(second({"tokens": TOKENS[:, :1]})[0], whole[:, :1], atol=1e-6)
    for tokens, message in ((TOKENS[:, :2] + 9, "9 rows"), (TOKENS[:1, :2], r"reset\(\)")):
        with pytest.raises(NetBuilderError, match=message):
            first({"tokens": tokens})
    np.testing.assert_allclose(first({"tokens": TOKENS[:, 2:4]}), whole[:, 2:4], atol=1e-6)
    del first
    gc.collect()
    np.testing.assert_allclose(trainer.stream("y")({"tokens": TOKENS[:, :2]}), whole[:, :2], atol=1e-6)
    trainer.step({"tokens": TOKENS})
    with pytest.warns(NetBuilderWarning, match="has changed"):
        second({"tokens": TOKENS[:, :1]})


@pytest.mark.usefixtures("reference_engine")
@pytest.mark.parametrize(
    ("layers", "message"),
    [
        (lambda model, x, _: brew.attention(model, x, "a", 2), "causal=True"),
        (lambda model, x, _: brew.lstm(model, x, "l", 2, bidirectional=True), "bidirectional"),
        (lambda model, x, _: brew.lstm(model, x - x.mean(1, keepdims=True), "l", 2), "mixes time steps"),
        (lambda model, x, tokens: brew.lstm(model, x, "l", 2, lengths=(tokens > 0).sum(1)), "mixes time steps"),
        (lambda model, x, _: g.cumsum(x, 1), "mixes time steps"),
        (lambda model, x, _: x[:, ::-1], "mixes time steps"),
        (lambda model, x, _: x[:, 1:], "mixes time steps"),
        (lambda model, x, _: x / x.shape[1], "their number"),
        (lambda model, x, _: x[:, :8], "mixes time steps"),
        (lambda model, x, _: model.net.Python(print, print)(x, "printed"), "runs in Python"),
    ],
)
def test_a_net_that_looks_at_other_steps_is_refused(layers, message):
    trainer = trained(layers)
    with pytest.raises(NetBuilderError, match=f"(?s)cannot stream.*{message}"):
        streamed(trainer.stream("y"), range(1, 70))


def test_noise_for_a_whole_sequence_lasts_until_the_reset_and_is_then_drawn_afresh():
    model = ModelHelper("sampler")
    x = model.input("x", ["batch", "time", 2])
    y = brew.linear(model, x, "y", 2) + model.net.GaussianFill([], "latent", shape=[2])
    trainer, step, drawn = Trainer(model, y.mean(), optimizer=plain_sgd()), {"x": np.zeros((1, 1, 2))}, set()
    stream = trainer.stream(y)
    for _ in range(3):
        first = stream(step)
        drawn |= {first.tobytes(), trainer.stream(y)(step).tobytes()}
        np.testing.assert_array_equal(stream(step), first)
        stream.reset()
    assert len(drawn) == 6

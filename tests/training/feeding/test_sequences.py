"""pad=: lists of arrays of any lengths, against the same batches padded by hand."""

import numpy as np
import pytest

import netbuilder
from netbuilder import ModelHelper, Trainer, brew
from netbuilder.errors import ArgumentError, DataError, NetBuilderError
from netbuilder.optimizer import AdamOptimizer
from netbuilder.training import Metric, OnStep
from netbuilder.training.feeding.sequences import Sequences, like_batches
from tests.support.training import assert_close, assert_same_bits, interrupt_at, plain_sgd

pytestmark = pytest.mark.usefixtures("reference_engine")

PAD = {"tokens": 0}


def language_model(**options):
    model = ModelHelper("lm")
    tokens = model.input("tokens", ["batch", "time"], "int32")
    hidden = brew.gru(model, brew.embedding(model, tokens, "words", 9, 4), "gru", 4)
    logits = brew.linear(model, hidden, "logits", 9)
    brew.cross_entropy(model, logits[:, :-1].named("shifted"), tokens[:, 1:], "loss", ignore=0)
    hidden[:, 0].named("first")
    return Trainer(model, "loss", optimizer=AdamOptimizer(0.01), seed=0, **options)


def sentences(count=23, seed=0, longest=12):
    rng = np.random.default_rng(seed)
    return [rng.integers(1, 9, length) for length in rng.integers(1, longest, count)]


def padded(rows):
    return {"tokens": np.array([np.pad(row, (0, max(map(len, rows)) - len(row))) for row in rows])}


@pytest.mark.parametrize("accumulate", [1, 2])
def test_fit_takes_the_steps_of_batches_that_are_padded_by_hand(engine, accumulate):
    trainer, twin, rows = language_model(accumulate=accumulate), language_model(accumulate=accumulate), sentences()
    history = trainer.fit({"tokens": rows}, batch_size=5, epochs=2, shuffle=False, pad=PAD, validation={"tokens": rows})
    batches = [padded(rows[start : start + 5]) for start in range(0, 23, 5)]
    assert_close(history, twin.fit(batches, epochs=2, validation=padded(rows)))
    assert_close(trainer.get_params(), twin.get_params(), 1e-4)


def test_rows_of_like_length_share_a_batch_and_each_comes_once():
    rng = np.random.default_rng(0)
    lengths = Sequences.of("x", [np.zeros(n) for n in rng.integers(1, 100, 3001)], 0)
    orders = [like_batches(rng.permutation(3001), [lengths], 8) for _ in range(2)]
    assert sorted(orders[0]) == list(range(3001))
    first, second = (lengths.lengths[order[:3000]].reshape(-1, 8) for order in orders)
    assert first.max(1).sum() < 1.03 * first.mean(1).sum()
    assert abs(np.corrcoef([np.arange(375), first.max(1), second.max(1)])[0, 1:]).max() < 0.2


def test_a_shuffled_epoch_resumes_to_the_same_bits(engine, tmp_path):
    whole, cut, options = language_model(), language_model(), {"batch_size": 4, "epochs": 2, "pad": PAD}
    whole.fit({"tokens": sentences()}, **options)
    with pytest.raises(KeyboardInterrupt):
        cut.fit({"tokens": sentences()}, callbacks=[interrupt_at(3)], **options)
    cut.save(tmp_path / "cut")
    resumed = netbuilder.load(tmp_path / "cut")
    resumed.fit({"tokens": sentences()}, **options)
    assert_same_bits(resumed.get_state(), whole.get_state())
    assert resumed.history == whole.history
    with pytest.warns(UserWarning, match="starts again"):
        cut.fit({"tokens": sentences(seed=1)}, **options)


@pytest.mark.parametrize("size", [None, 1, 5])
def test_predictions_come_in_the_callers_order_each_as_long_as_its_row(size):
    trainer, rows = language_model(), sentences(40)
    logits, shifted, first = trainer.predict({"tokens": rows}, ["logits", "shifted", "first"], pad=PAD, batch_size=size)
    assert first.shape == (40, 4) and [len(x) for x in shifted] == [len(row) - 1 for row in rows]
    for row, result in zip(rows, logits, strict=True):
        np.testing.assert_allclose(result, trainer.predict({"tokens": row[None]}, "logits")[0], atol=1e-5)
    loss = float(trainer.predict(padded(rows), "loss"))
    steps = Metric("steps", len, "tokens")
    found = trainer.evaluate({"tokens": rows}, [steps], pad=PAD, batch_size=size)
    assert found == pytest.approx({"loss": loss, "steps": sum(map(len, rows))}, rel=1e-5)
    assert trainer.predict({"tokens": rows}, "loss", pad=PAD) == pytest.approx(loss)


def test_inputs_have_lengths_and_fills_of_their_own(engine):
    model = ModelHelper("pairs")
    a, b = model.input("a", [None, "s", 2]), model.input("b", [None, "t"], "int32")
    loss = (brew.linear(model, a.sum(1), "y", 1).mean() + b.astype("float32").mean()).named("loss")
    trainer = Trainer(model, loss, optimizer=AdamOptimizer(0.01))
    data, pad = (
        {"a": [np.ones((2, 2)), [], np.ones((1, 2))], "b": [np.uint8([1]), np.uint8([2, 3, 4]), []]},
        {"a": 0.5, "b": -1},
    )
    assert [row.tolist() for row in trainer.predict(data, "b", pad=pad)] == [[1], [2, 3, 4], []]
    history = trainer.fit(data, batch_size=3, epochs=1, metrics=["a", "b"], pad=pad)
    assert (history["a"], history["b"]) == ([pytest.approx(9 / 12)], [pytest.approx(5 / 9)])


def test_a_row_longer_than_the_position_table_is_refused_before_any_step(engine):
    model = ModelHelper("positions")
    x = model.input("x", ["batch", "time"])
    table = model.create_param("places", [8], netbuilder.modeling.initializers.Initializer("ConstantFill"))
    trainer = Trainer(model, ((x + table[: x.shape[1]]) ** 2).mean(), optimizer=AdamOptimizer(0.01))
    with pytest.raises(NetBuilderError, match=r"(?s)(?=.*'x')(?=.*\b9\b)(?=.*\b8\b)"):
        trainer.fit({"x": [np.ones(n) for n in (3, 4, 5, 9)]}, batch_size=1, epochs=1, shuffle=False, pad={"x": 0})
    assert trainer.steps == 0


@pytest.mark.parametrize(
    ("rows", "pad", "message"),
    [
        ([[1, 2], [3]], None, "pass pad="),
        ([[1, 2], [3]], {"token": 0}, "Did you mean 'tokens'"),
        ([[1, 2], [3]], {"tokens": "0"}, "must be a number"),
        ([[1, 2], [[3]]], PAD, "Row 1"),
        ([[1, 2], [3], [4, np.nan]], PAD, "NaN in row 2"),
        ([[1, 2], [3], [4, 9]], PAD, "9 in row 2"),
        ([], PAD, "no rows"),
    ],
)
def test_bad_sequences_are_refused(rows, pad, message):
    trainer = language_model()
    with pytest.raises((ArgumentError, DataError), match=message):
        trainer.fit({"tokens": rows}, batch_size=1, epochs=1, pad=pad, callbacks=[OnStep(lambda *_: 1 / 0)])


@pytest.mark.parametrize("is_pooled", [False, True])
def test_behind_python_an_axis_is_cut_only_if_it_follows_the_lengths(is_pooled):
    """There are as many units as the longest row has steps."""
    model, lengths = ModelHelper("opaque"), (1, 3, 2)
    x = model.input("x", ["batch", "time", 2])
    y = brew.linear(model, x.sum(1) if is_pooled else x, "y", 3)
    model.net.Python(lambda inputs, outputs: outputs[0].feed(inputs[0].data))([y], ["z"])
    trainer = Trainer(model, y.mean(), optimizer=plain_sgd())
    rows = trainer.predict({"x": [np.ones((n, 2)) for n in lengths]}, "z", pad={"x": 0})
    assert [row.shape for row in rows] == [(3,) if is_pooled else (n, 3) for n in lengths]

"""Masked means are over what they count, and masks of minus infinity do no harm."""

import numpy as np
import pytest

from netbuilder import ModelHelper, Trainer, brew
from netbuilder import graph as g
from netbuilder.errors import ArgumentError, DivergenceError
from netbuilder.ops import operator
from netbuilder.ops.uses import Use
from netbuilder.optimizer import AdamOptimizer
from tests.support.training import assert_close, plain_sgd, rows_of

pytestmark = pytest.mark.usefixtures("reference_engine")


def tagged():
    """The first rows count for little, and two for nothing."""
    rng, lengths = np.random.default_rng(0), np.array([0, 0, 1, 2, 6, 6, 5])
    mask, label = np.arange(6) < lengths[:, None], rng.integers(0, 3, (7, 6))
    x = rng.normal(size=(7, 6, 5))
    return {"x": x, "label": label, "mask": mask.astype(np.float32), "ignoring": np.where(mask, label, -1)}


@operator("OwnMaskedMean", differentiable=(0,))
def own_masked_mean(y, mask):
    return ((y * y).sum(-1) * mask).sum() / g.maximum(mask.sum(), 1)


def by_hand(model, y):
    net = model.net
    total = net.SumElements(masked_squares(model, y))
    return net.Div([total, net.Clip(net.SumElements("mask"), min=1e-6)])


def pixels(model, y):
    image = model.net.ExpandDims(model.net.Transpose(y, axes=[0, 2, 1]), dims=[3])
    return model.net.SpatialSoftmaxWithLoss([image, "ignoring"], 2)[1]


def softmax(model, y):
    return model.net.SoftmaxWithLoss([y, "label", "mask"], 2, axis=2)[1]


def unguarded(model, y):
    return model.net.Div([model.net.SumElements(masked_squares(model, y)), model.net.SumElements("mask")])


def masked_squares(model, y):
    return model.net.Mul([model.net.ReduceBackSum(model.net.Sqr(y)), "mask"])


@operator("OwnUnguardedMean", differentiable=(0,), uses=(Use.FLOATS, Use.EXACT))
def own_unguarded_mean(y, labels):
    return g.where(labels >= 0, (y * y).sum(-1), 0).sum() / (labels >= 0).astype(np.int32).sum().astype(y.dtype)


MASKED = {
    "0 / 0": unguarded,
    "0 / 0 in an operator": lambda model, y: model.net.OwnUnguardedMean([y, "ignoring"]),
    "0 / 0 twice": lambda model, y: model.net.Add([unguarded(model, y), unguarded(model, model.net.Tanh(y))]),
    "weights": softmax,
    "pixels": pixels,
    "ignore": lambda model, y: brew.cross_entropy(model, y, "ignoring", "ignored", ignore=-1),
    "by hand": by_hand,
    "own operator": lambda model, y: model.net.OwnMaskedMean([y, "mask"]),
    "one mask twice, and a penalty": lambda model, y: model.net.Sum(
        [softmax(model, y), by_hand(model, y), model.net.SumSqrElements("y_w")]
    ),
}


def two_counts(model, y):
    return model.net.Sum([unguarded(model, y), model.net.AveragedLoss(model.net.Sqr(y)), pixels(model, y)])


def trainer_of(make, **options):
    model = ModelHelper("tagger")
    model.net.Copy(make(model, brew.fc(model, "x", "y", 5, 3, axis=2)), "loss")
    trainer = Trainer(model, "loss", optimizer=plain_sgd(0.5), seed=0, **options)
    return trainer, {name: tagged()[name] for name in trainer.inputs}


@pytest.mark.parametrize("weights", [None, np.array([1, 2, 0.5, 3, 0, 0, 2])])
@pytest.mark.parametrize("name", MASKED)
def test_accumulation_makes_the_update_of_the_whole_batch(name, weights):
    results = []
    for accumulate, size in ((1, 7), (4, 2)):
        trainer, data = trainer_of(MASKED[name], accumulate=accumulate)
        history = trainer.fit(data, batch_size=size, epochs=1, shuffle=False, sample_weights=weights)
        results.append(trainer.get_params() | {"loss": history["loss"][0]})
    assert_close(*results)


@pytest.mark.parametrize("make", [*MASKED.values(), two_counts], ids=[*MASKED, "two counts"])
@pytest.mark.parametrize("size", [1, 3])
def test_every_reported_loss_is_that_of_all_rows(make, size):
    trainer, data = trainer_of(make)
    trainer.rate_scale, whole = 0, float(trainer.predict(data, "loss"))
    batches = [rows_of(data, slice(start, start + size)) for start in range(0, 7, size)]
    history = trainer.fit(data, batch_size=size, epochs=1, validation=data)
    reported = [*history["loss"], *history["val_loss"], *trainer.fit(batches, epochs=1)["loss"]]
    reported += [trainer.evaluate(batches)["loss"], trainer.evaluate(data, batch_size=size)["loss"]]
    assert reported == pytest.approx([whole] * 5, rel=1e-5)


def test_a_masked_metric_is_over_its_own_count_on_the_compiled_epoch(monkeypatch):
    monkeypatch.delenv("NETBUILDER_ENGINE")
    model = ModelHelper("tagger")
    y = brew.fc(model, "x", "y", 5, 3, axis=2)
    metric = by_hand(model, y)
    trainer = Trainer(model, model.net.AveragedLoss(y, "loss"), optimizer=plain_sgd(), seed=0)
    trainer.rate_scale, data = 0, {name: tagged()[name] for name in trainer.inputs}
    history = trainer.fit(data, batch_size=2, epochs=1, metrics=[metric])
    assert history[metric] == [pytest.approx(trainer.predict(data, metric), rel=1e-5)]


def test_accumulation_refuses_unlike_counts_and_warns_of_rows_that_meet():
    trainer, data = trainer_of(two_counts, accumulate=2)
    with pytest.raises(ArgumentError, match="different counts"):
        trainer.fit(data, batch_size=2, epochs=1)
    trainer, data = trainer_of(lambda model, y: model.net.Sqrt(model.net.AveragedLoss(model.net.Sqr(y))), accumulate=2)
    with pytest.warns(UserWarning, match="Sqrt.*ties the rows"):
        trainer.step(data)


def test_a_batch_that_weighs_nothing_changes_nothing_whatever_the_count_is_made_of():
    def over_labels(model, y):
        return model.net.Div([model.net.SumElements(masked_squares(model, y)), model.net.SumElements("label")])

    (weighted, data), (alone, _) = trainer_of(over_labels), trainer_of(over_labels)
    weighted.fit(data, batch_size=4, epochs=1, shuffle=False, sample_weights=np.arange(7) >= 4)
    alone.step(rows_of(data, slice(4, 7)))
    assert_close(weighted.get_params(), alone.get_params())


@pytest.mark.parametrize("has_own_count", [False, True])
def test_a_metric_is_not_weighted_by_sharing_the_count_of_the_loss(has_own_count):
    model, data = ModelHelper("tagger"), {name: tagged()[name] for name in ("x", "mask")}
    y = brew.linear(model, model.input("x", ["batch", 6, 5]), "y", 1, bias=False)[..., 0]
    mask = model.input("mask", ["batch", 6])
    count = mask.sum()
    positive = ((y > 0) * mask).sum() / (mask.sum() if has_own_count else count)
    trainer = Trainer(model, (y * y * mask).sum() / count, optimizer=plain_sgd(0))
    history = trainer.fit(data, batch_size=3, epochs=1, metrics=[positive], sample_weights=np.arange(7.0) ** 3)
    y, weights = data["x"] @ trainer.get_params()["y_w"][0], np.arange(7.0)[:, None] ** 3 * data["mask"]
    assert history[positive] == [pytest.approx(np.average(y > 0, weights=data["mask"]))]
    assert history["loss"] == [pytest.approx(np.average(y * y, weights=weights), rel=1e-5)]


def test_a_metric_that_never_counts_anything_is_nan():
    model = ModelHelper("tagger")
    y = brew.fc(model, "x", "y", 5, 3, axis=2)
    metric, data = unguarded(model, y), {"x": tagged()["x"], "mask": np.zeros((7, 6))}
    trainer = Trainer(model, model.net.AveragedLoss(y, "loss"), optimizer=plain_sgd())
    history = trainer.fit(data, batch_size=4, epochs=1, metrics=[metric], validation=data)
    assert np.isnan(history[metric] + history[f"val_{metric}"]).all()


@pytest.mark.parametrize("divide", [lambda x, n: x / g.maximum(n, 1), lambda x, n: g.where(n > 0, x / n, 0)])
def test_a_sum_over_all_rows_that_is_divided_by_a_few_loses_none(divide):
    """As a detector's loss is divided by the number of objects, which many images lack."""
    model = ModelHelper("detector")
    x, found = model.input("x", ["batch", 2]), model.input("found", ["batch"], "int32")
    loss = divide((brew.linear(model, x, "y", 1, bias=False) ** 2).sum(), found.sum())
    trainer = Trainer(model, loss, optimizer=plain_sgd(), accumulate=2)
    data = {"x": np.random.default_rng(0).normal(size=(2000, 2)), "found": np.arange(2000) < 5}
    params = trainer.get_params()
    assert trainer.evaluate(data)["loss"] == pytest.approx(((data["x"] @ params["y_w"].T) ** 2).sum() / 5, rel=1e-5)
    with pytest.warns(UserWarning, match="may add up more than its divisor counts"):
        trainer.step(rows_of(data, slice(4)))


def test_evaluating_in_batches_warns_of_a_sum_that_is_lost():
    model = ModelHelper("detector")
    x, found = model.input("x", ["batch", 2]), model.input("found", ["batch"], "int32")
    loss = (brew.linear(model, x, "y", 1) ** 2).sum() / g.maximum(found.sum(), 1)
    with pytest.warns(UserWarning, match="a batch that counts nothing is left out"):
        Trainer(model, loss, optimizer=plain_sgd()).evaluate(
            {"x": np.ones((4, 2)), "found": [1, 1, 0, 0]}, batch_size=2
        )


def test_accumulation_warns_of_a_mean_over_rows_that_python_picks():
    model = ModelHelper("picking")
    picked = model.net.BooleanMask([brew.fc(model, "x", "y", 30, 3), model.net.Cast("keep", to="bool")], 1)
    trainer = Trainer(model, model.net.AveragedLoss(picked), optimizer=plain_sgd(), accumulate=2)
    with pytest.warns(UserWarning, match="ties the rows"):
        trainer.step({"x": tagged()["x"], "keep": np.arange(7) % 2})


@pytest.mark.parametrize("name", MASKED)
def test_a_weight_of_two_is_a_row_twice_and_one_of_zero_none(name):
    (weighted, data), (repeated, _) = trainer_of(MASKED[name]), trainer_of(MASKED[name])
    weights = np.array([1, 0, 2, 1, 0, 3, 1])
    weighted.fit(data, batch_size=7, epochs=1, sample_weights=weights)
    repeated.step(rows_of(data, np.repeat(np.arange(7), weights)))
    assert_close(weighted.get_params(), repeated.get_params())


def test_weights_reach_a_loss_behind_an_operator_in_python():
    def through_python(model, y):
        model.net.Python(lambda inputs, outputs: outputs[0].feed(inputs[0].data))("mask", "copied")
        return model.net.SoftmaxWithLoss([y, "label", "copied"], 2, axis=2)[1]

    results = []
    for make in (through_python, softmax):
        trainer, data = trainer_of(make, accumulate=2)
        history = trainer.fit(data, batch_size=4, epochs=1, sample_weights=np.arange(7))
        results.append(trainer.get_params() | {"loss": history["loss"][0]})
    assert_close(*results)


CLASSIFIERS = {
    "SoftmaxWithLoss": lambda model, y: model.net.SoftmaxWithLoss([y, "label"], 2)[1],
    "two operators": lambda model, y: model.net.AveragedLoss(
        model.net.LabelCrossEntropy([model.net.Softmax(y), "label"])
    ),
    "cross_entropy": lambda model, y: brew.cross_entropy(model, y, "label", "loss"),
}
OPTIONS = [{"label_smoothing": 0.2}, {"average": 0.9}, {"accumulate": 2}, {"max_gradient_norm": 0.1}]


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: next(iter(options)))
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_a_class_that_a_bias_masks_out_is_as_if_it_were_not_there(name, options):
    results, data = [], {"x": tagged()["x"][:, 0], "label": np.arange(7) % 3}
    for classes in (4, 3):
        model = ModelHelper("masked")
        bias = ("GivenTensorFill", {"values": np.float32([0, 0, 0, -np.inf][:classes])})
        y = brew.fc(model, "x", "y", 5, classes, weight_init=("ConstantFill", {}), bias_init=bias)
        trainer = Trainer(model, CLASSIFIERS[name](model, y), optimizer=AdamOptimizer(0.1), seed=0, **options)
        history = trainer.fit(data, batch_size=4, epochs=2, class_weights={0: 2}, validation=data)
        results.append({**history, "y": trainer.predict(data, y)[:, :3]})
    assert_close(*results)


@pytest.mark.parametrize("loss", ["SigmoidCrossEntropyWithLogits", "BrewBinaryCrossEntropy"])
def test_a_masked_logit_of_a_sigmoid_costs_nothing(loss):
    model = ModelHelper("masked")
    y = model.net.SequenceMask([brew.fc(model, "x", "y", 1, 2), "lengths"], mode="sequence")
    trainer = Trainer(model, getattr(model.net, loss)([y, "t"]), optimizer=plain_sgd(), label_smoothing=0.2)
    assert trainer.step({"x": [[0.0]], "lengths": [1], "t": [[1, 0]]}) == pytest.approx(np.log(2) / 2)


def test_a_sequence_that_is_masked_throughout_attends_to_nothing(engine):
    torch = pytest.importorskip("torch")
    model = ModelHelper("pooling")
    scores = model.net.SequenceMask([brew.fc(model, "x", "scores", 5, 4), "lengths"], mode="sequence")
    loss = model.net.AveragedLoss(model.net.Sqr(model.net.Softmax(scores, "shares")))
    trainer, data = Trainer(model, loss, optimizer=plain_sgd()), {"x": tagged()["x"][:3, 0], "lengths": [2, 0, 4]}
    trainer.step(data)
    expected = torch.tensor(trainer.predict(data, "scores")).masked_fill(
        torch.arange(4) >= torch.tensor([[2], [0], [4]]), -np.inf
    )
    np.testing.assert_allclose(trainer.predict(data, "shares"), expected.softmax(1).nan_to_num(), atol=1e-6)


@pytest.mark.parametrize("is_table", [False, True])
@pytest.mark.parametrize("call", ["step", "fit"])
def test_a_slot_that_overflows_is_a_divergence(call, is_table):
    model = ModelHelper("huge")
    y = brew.embedding(model, "x", "y", 2, 1) if is_table else brew.fc(model, "x", "y", 1, 1)
    trainer = Trainer(model, model.net.AveragedLoss(model.net.Scale(y, scale=1e25)), optimizer=AdamOptimizer(0.1))
    before, data = trainer.get_state(), {"x": np.ones((2, 1), int)}
    with pytest.raises(DivergenceError, match="step 1"):
        trainer.step(data) if call == "step" else trainer.fit(data, batch_size=2, epochs=1)
    assert_close(trainer.get_state(), before, tolerance=0)

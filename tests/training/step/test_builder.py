"""What a step can do besides the plain update: clipping, accumulation, weights, smoothing, averages, norms."""

import numpy as np
import pytest

from netbuilder import ModelHelper, Trainer, UseOptimizer, brew, optimizer
from netbuilder import graph as g
from netbuilder.errors import ArgumentError, DataError
from netbuilder.optimizer import AdamOptimizer, ScheduleFreeAdamWOptimizer, SgdOptimizer
from netbuilder.training import OnStep
from tests.support.training import (
    assert_close,
    assert_same_bits,
    bag_model,
    bags,
    classifier,
    classifier_trainer,
    finite_differences,
    numpy_logits,
    numpy_loss,
    plain_sgd,
    points,
)

pytestmark = pytest.mark.usefixtures("reference_engine")


def norm(arrays):
    return np.sqrt(sum(np.square(x, dtype=np.float64).sum() for x in arrays))


def test_clipping_covers_all_contexts_and_repeated_ids(engine):
    with UseOptimizer({"EMBEDDING": plain_sgd(0.5), "DEFAULT": plain_sgd(0.1)}):
        trainer = Trainer(bag_model(), "loss", seed=0, max_gradient_norm=0.01)
    data = bags([9, 9, 9])
    before, gradients = trainer.get_params(), trainer.gradients(data)
    history = trainer.fit(data, batch_size=3, epochs=1, gradient_norms=True)
    scale = 0.01 / norm(gradients.values())
    assert scale < 0.1
    rates = {name: 0.5 if name == "bag_w" else 0.1 for name in before}
    assert_close(
        trainer.get_params(), {name: before[name] - rates[name] * scale * gradients[name] for name in before}, 1e-6
    )
    assert history["gradient_norm"] == [pytest.approx(norm(gradients.values()))]
    assert history["gradient_norm/EMBEDDING"] == [pytest.approx(norm([gradients["bag_w"]]))]
    assert history["gradient_norm/BIAS"] == [pytest.approx(norm([gradients["logits_b"]]))]


def test_a_gradient_whose_square_overflows_is_still_clipped():
    model = ModelHelper("steep")
    model.net.AveragedLoss(brew.fc(model, "x", "y", 1, 1), "loss")
    trainer = Trainer(model, "loss", optimizer=plain_sgd(1.0), max_gradient_norm=1.0)
    before = trainer.get_params()["y_w"]
    trainer.step({"x": np.array([[1e25]], np.float32)})
    assert before - trainer.get_params()["y_w"] == pytest.approx(1.0)


def test_weight_decay_comes_after_clipping():
    model = classifier()
    model.AddGradientOperators(["loss"])
    optimizer.add_weight_decay(model, 0.5)
    trainer = Trainer(model, "loss", optimizer=plain_sgd(), max_gradient_norm=1e-9)
    before = trainer.get_params()["fc1_w"]
    trainer.step(points())
    np.testing.assert_allclose(trainer.get_params()["fc1_w"], before * 0.95, rtol=1e-6)


@pytest.mark.parametrize(("model", "data"), [(classifier, points(22)), (bag_model, bags([1, 4, 0, 2, 3] * 4 + [2, 2]))])
def test_accumulation_equals_the_larger_batch(model, data):
    def trained(batch_size, accumulate):
        chosen = AdamOptimizer(0.01, sparse_dedup_aggregator="sum")
        trainer = Trainer(model(), "loss", optimizer=chosen, seed=0, accumulate=accumulate, max_gradient_norm=0.3)
        return trainer.fit(data, batch_size=batch_size, epochs=2, gradient_norms=True), trainer.get_state()

    for actual, expected in zip(trained(4, 4), trained(16, 1), strict=True):
        assert_close(actual, expected)


def test_step_accumulates_too(engine):
    trainer, whole = classifier_trainer(accumulate=2), classifier_trainer()
    before = trainer.get_params()
    trainer.step(points(8))
    assert_same_bits(trainer.get_params(), before)
    trainer.step(points(8))
    whole.step(points(8))
    assert_close(trainer.get_params(), whole.get_params())


def two_operator_classifier():
    model = classifier()
    model.net.AveragedLoss(model.net.LabelCrossEntropy([brew.softmax(model, "logits", "p"), "label"], "rows"), "mean")
    model.AddGradientOperators(["mean"])
    return model, "mean"


@pytest.mark.parametrize("build", [lambda: (classifier(), "loss"), two_operator_classifier])
def test_weights_and_smoothing_follow_their_formula(build):
    trainer, data = Trainer(*build(), optimizer=plain_sgd(), label_smoothing=0.2), points()
    samples, before = np.arange(20.0), trainer.get_params()

    def loss(params):
        return numpy_loss(params, data, samples * np.array([1, 5, 0.5])[data["label"]], smoothing=0.2)

    history = trainer.fit(data, batch_size=20, epochs=1, class_weights={1: 5, 2: 0.5}, sample_weights=samples)
    gradients = finite_differences(loss, before)
    assert history["loss"] == [pytest.approx(loss(before), rel=1e-5)]
    assert_close(trainer.get_params(), {name: before[name] - 0.1 * gradients[name] for name in before})
    assert trainer.evaluate(data)["loss"] == pytest.approx(numpy_loss(trainer.get_params(), data), rel=1e-5)


def test_the_epochs_loss_is_the_weighted_mean_even_if_a_batch_has_no_weight():
    trainer, data, weights = classifier_trainer(), points(), np.r_[np.zeros(8), np.arange(12.0)]
    trainer.rate_scale = 0
    history = trainer.fit({**data, "w": weights}, batch_size=8, epochs=1, shuffle=False, sample_weights="w")
    assert history["loss"] == [pytest.approx(numpy_loss(trainer.get_params(), data, weights), rel=1e-5)]


def test_the_labels_of_pixels_are_smoothed_as_in_pytorch():
    torch, rng = pytest.importorskip("torch"), np.random.default_rng(0)
    data = {"image": rng.normal(size=(2, 3, 2, 2)), "label": rng.integers(-1, 3, (2, 2, 2))}
    model = ModelHelper("pixels")
    model.net.SpatialSoftmaxWithLoss([brew.conv(model, "image", "logits", 3, 3, kernel=1), "label"], ["p", "loss"])
    trainer = Trainer(model, "loss", optimizer=plain_sgd(), seed=0, label_smoothing=0.2)
    logits = torch.tensor(trainer.predict(data, "logits"), requires_grad=True)
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor(data["label"]), ignore_index=-1, label_smoothing=0.2)
    loss.backward()
    assert_close(trainer.gradients(data, wrt="logits"), {"logits": logits.grad.numpy()})
    assert trainer.step(data) == pytest.approx(loss.item(), rel=1e-5)


@pytest.mark.parametrize(("ignore", "accumulate"), [(None, 1), (0, 1), (0, 2), (255, 1)])
def test_class_weights_go_to_each_token_as_in_pytorch(ignore, accumulate):
    torch, rng = pytest.importorskip("torch"), np.random.default_rng(0)
    model = ModelHelper("tokens")
    tokens = model.input("tokens", ["batch", "time"], "int32")
    logits = brew.linear(model, brew.embedding(model, g.minimum(tokens, 3), "words", 4, 3), "logits", 4)
    loss = brew.cross_entropy(model, logits[:, :-1], tokens[:, 1:], "loss", ignore=ignore)
    trainer = Trainer(model, loss, optimizer=plain_sgd(), seed=0, accumulate=accumulate)
    rows = [rng.integers(1, 4, length) for length in (3, 5, 2, 6)]
    padded = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True, ignore or 0)
    params = {name: torch.tensor(x, requires_grad=True) for name, x in trainer.get_params().items()}
    scores = params["words_w"][padded[:, :-1].clamp(max=3)] @ params["logits_w"].T + params["logits_b"]
    weights, skipped = [2.0, 1.0, 5.0, 0.5], -100 if ignore is None else ignore
    expected = torch.nn.functional.cross_entropy(scores.mT, padded[:, 1:], torch.tensor(weights), ignore_index=skipped)
    expected.backward()
    options = {"batch_size": 4 // accumulate, "shuffle": False, "pad": {"tokens": ignore or 0}}
    history = trainer.fit({"tokens": rows}, epochs=1, class_weights=weights, **options)
    assert history["loss"] == [pytest.approx(expected.item(), rel=1e-5)]
    assert_close(trainer.get_params(), {name: (x - 0.1 * x.grad).detach().numpy() for name, x in params.items()})


@pytest.mark.parametrize("is_one_hot", [False, True])
def test_class_weights_are_refused_where_a_sum_has_no_loss_for_each_label(is_one_hot):
    model, labels = ModelHelper("odd"), np.eye(2)[[0, 1, 1, 0]] if is_one_hot else np.eye(4, 2, dtype=int)
    x = brew.fc(model, "data", "x", 4, 2 if is_one_hot else 4)
    loss = brew.cross_entropy(model, x if is_one_hot else x.reshape(-1, 2, 2), "label", "entropy")
    trainer = Trainer(model, loss if is_one_hot else loss + (x[:, :2] ** 2).mean(), optimizer=plain_sgd())
    with pytest.raises(ArgumentError, match="does not add up one loss for each"):
        trainer.fit({**points(4), "label": labels}, batch_size=4, epochs=1, class_weights=[1, 2])


def test_sigmoid_targets_are_smoothed_towards_a_half():
    model = ModelHelper("binary")
    model.net.AveragedLoss(model.net.SigmoidCrossEntropyWithLogits([brew.fc(model, "x", "y", 1, 1), "t"], "e"), "loss")
    trainer = Trainer(model, "loss", optimizer=plain_sgd(), label_smoothing=0.2)
    assert trainer.gradients({"x": [[0.0]], "t": [[1]]})["y_b"] == pytest.approx(0.5 - 0.9)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"sample_weights": np.ones(19)}, "19 sample weights for 20 rows"),
        ({"sample_weights": np.r_[np.ones(19), -1]}, "-1.0 in row 19"),
        ({"class_weights": [1, 2]}, "class_weights has 2"),
        ({"class_weights": {"cat": 2}}, "class numbers"),
        ({"class_weights": {1: 2, 2: 1, 3: 4}}, "the class 3, which the net has not"),
        ({"class_weights": [1, 1, 1, 4]}, "the class 3, which the net has not"),
    ],
)
def test_bad_weights_are_refused(weights, message):
    with pytest.raises((ArgumentError, DataError), match=message):
        classifier_trainer().fit(points(), batch_size=4, epochs=1, **weights)


def test_predictions_use_the_average_of_the_weights():
    trainer, data, seen = classifier_trainer(average=0.5), points(), []
    trainer.fit(data, batch_size=8, epochs=1, callbacks=[OnStep(lambda t, logs: seen.append(t.get_params()))])
    mean = {name: np.average([params[name] for params in seen], axis=0, weights=[1, 2, 4]) for name in seen[0]}
    assert_close(trainer.get_params(evaluation=True), mean)
    np.testing.assert_allclose(trainer.predict(data, "logits"), numpy_logits(mean, data["data"]), atol=1e-5)
    trainer.set_params(seen[0])
    assert_same_bits(trainer.get_params(evaluation=True), seen[0])


def test_schedule_free_predicts_with_its_evaluation_weights():
    trainer, data = classifier_trainer(ScheduleFreeAdamWOptimizer(0.1)), points()
    trainer.fit(data, batch_size=4, epochs=1)
    params, weights = trainer.get_params(), trainer.get_params(evaluation=True)
    assert np.abs(weights["fc1_w"] - params["fc1_w"]).max() > 1e-3
    np.testing.assert_allclose(trainer.predict(data, "logits"), numpy_logits(weights, data["data"]), atol=1e-5)
    trainer.set_params(weights)
    assert_close(trainer.get_params(evaluation=True), weights)


def test_a_schedule_warms_up_and_falls_under_the_rate_scale():
    trainer, rates = classifier_trainer(SgdOptimizer(1.0, policy="warmupCosine", num_iter=2, max_iter=6)), []
    trainer.rate_scale = 0.1
    trainer.fit(
        points(6), batch_size=1, epochs=1, callbacks=[OnStep(lambda t, logs: rates.append(logs["learning_rate"]))]
    )
    np.testing.assert_allclose(rates, [0.05, *(0.05 * (1 + np.cos(np.pi * np.arange(5) / 4)))], atol=1e-7)


def squares(net, x):
    return net.Sqr(x, "squares")


@pytest.mark.parametrize("rows", [8, 5])  # With 8, each of these tensors has as many rows as the batch.
@pytest.mark.parametrize(
    ("term", "expected"),
    [
        (lambda net: net.SumElements(squares(net, "fc1_w"), "term"), lambda p, h, mean: (p["fc1_w"] ** 2).sum()),
        (lambda net: net.AveragedLoss("loss", "term"), None),
        (
            lambda net: net.AveragedLoss(net.ReduceFrontMean(squares(net, "hidden"), "columns"), "term"),
            lambda p, h, mean: mean(h**2),
        ),
        (lambda net: net.SumSqrElements("hidden", "term", average=True), lambda p, h, mean: mean(h**2)),
        (lambda net: net.LpNorm("hidden", "term", p=1, average=True), lambda p, h, mean: mean(abs(h))),
        (lambda net: net.LpNorm("hidden", "term", average=True), lambda p, h, mean: mean(h**2)),
    ],
)
def test_weights_reach_each_term_of_the_loss_once_and_no_penalty(term, expected, rows):
    model, data, weights = classifier(), points(rows), np.arange(rows)
    model.net.Add([term(model.net), "loss"], "total", broadcast=1)
    trainer = Trainer(model, "total", optimizer=plain_sgd(), seed=0)
    before = trainer.get_params()

    def total(params):
        loss, hidden = numpy_loss(params, data, weights), np.tanh(data["data"] @ params["fc1_w"].T + params["fc1_b"])
        return loss + (expected(params, hidden, lambda x: np.average(x.mean(1), weights=weights)) if expected else loss)

    history = trainer.fit(data, batch_size=rows, epochs=1, sample_weights=weights)
    gradients = finite_differences(total, before)
    assert history["loss"] == [pytest.approx(total(before), rel=1e-5)]
    assert_close(trainer.get_params(), {name: before[name] - 0.1 * gradients[name] for name in before})


@pytest.mark.parametrize("end", ["transposed back", "mean over time", "time-major"])
def test_weights_never_go_to_time_steps_in_place_of_rows(end):
    model, x, weights = ModelHelper("sequences"), np.random.default_rng(0).normal(size=(4, 8, 2)), np.arange(4)
    losses = squares(model.net, brew.fc(model, model.net.Transpose("x", "steps", axes=[1, 0, 2]), "y", 2, 1, axis=2))
    if end == "transposed back":
        losses = model.net.Transpose(losses, "rows", axes=[1, 0, 2])
    elif end == "mean over time":
        losses = model.net.ReduceFrontMean(losses, "rows")
    trainer = Trainer(model, model.net.AveragedLoss(losses, "loss"), optimizer=plain_sgd())
    expected = np.average(trainer.predict({"x": x}, "squares").mean((0, 2)), weights=weights)
    assert trainer.fit({"x": x}, batch_size=4, epochs=1, sample_weights=weights)["loss"] == [pytest.approx(expected)]


def test_a_term_that_cannot_weigh_its_rows_is_refused():
    model = classifier()
    model.net.Add([model.net.ReduceL2("hidden", "norm", keepdims=False), "loss"], "total")
    with pytest.raises(ArgumentError, match=r"ReduceL2.*cannot weigh its rows"):
        Trainer(model, "total", optimizer=plain_sgd()).fit(points(), batch_size=4, epochs=1, class_weights={0: 2})


def test_a_series_of_class_weights_is_read_by_its_index():
    weights, trainer, data = pytest.importorskip("pandas").Series({2: 5, 0: 1, 1: 2}), classifier_trainer(), points()
    expected = numpy_loss(trainer.get_params(), data, np.array([1, 2, 5])[data["label"]])
    assert trainer.fit(data, batch_size=20, epochs=1, class_weights=weights)["loss"] == [pytest.approx(expected)]


def test_a_class_with_a_weight_need_not_be_in_the_data():
    trainer, data = classifier_trainer(), {**points(), "label": points()["label"] % 2}
    expected = numpy_loss(trainer.get_params(), data)
    assert trainer.fit(data, batch_size=20, epochs=1, class_weights={2: 9})["loss"] == [pytest.approx(expected)]


@pytest.mark.parametrize("batch_size", [20, 3, 1])
def test_a_metric_that_is_a_term_of_the_loss_is_its_weighted_mean(batch_size):
    model, data, weights = classifier(), points(), np.arange(20.0) ** 3
    trainer = Trainer(
        model, model.net.Scale(model.net.Copy("loss", "term"), "twice", scale=2.0), optimizer=plain_sgd(0)
    )
    history = trainer.fit(data, batch_size=batch_size, epochs=1, metrics=["term", "accuracy"], sample_weights=weights)
    assert history["term"] == [pytest.approx(numpy_loss(trainer.get_params(), data, weights), rel=1e-5)]
    assert history["accuracy"] == [pytest.approx(trainer.evaluate(data)["accuracy"])]


@pytest.mark.parametrize("dtype", [np.float64, np.uint8])
def test_sample_weights_that_a_callback_changes_are_seen_from_the_next_step(dtype):
    trainer, data, weights = classifier_trainer(plain_sgd(0)), points(), np.ones(20, dtype)
    change = OnStep(lambda *_: weights[10:15].fill(0))
    history = trainer.fit(data, batch_size=10, epochs=1, shuffle=False, sample_weights=weights, callbacks=[change])
    assert history["loss"] == [pytest.approx(numpy_loss(trainer.get_params(), data, weights), rel=1e-5)]


def test_batches_too_refuse_a_weight_for_a_class_that_the_net_has_not():
    with pytest.raises(ArgumentError, match="the class 3, which the net has not"):
        classifier_trainer().fit([points()], epochs=1, class_weights={1: 1, 2: 2, 3: 4})


def test_an_accumulating_step_gives_outputs_also_when_it_updates():
    trainer, data = classifier_trainer(accumulate=2), points()
    for _ in range(3):
        expected = numpy_logits(trainer.get_params(), data["data"])
        np.testing.assert_allclose(trainer.step(data, outputs=["logits"])[1][0], expected, atol=1e-5)


def test_the_gradients_of_another_loss_are_smoothed_like_its_step():
    model = ModelHelper("two heads")
    losses = [brew.cross_entropy(model, brew.fc(model, "x", x, 2, 3), "label", f"{x}_loss") for x in "ab"]
    trainer = Trainer(model, losses[0], optimizer=plain_sgd(), label_smoothing=0.3)
    trainer.set_params({"b_w": np.zeros((3, 2))})
    slopes = trainer.gradients({"x": np.ones((1, 2)), "label": [0]}, of=losses[1])
    np.testing.assert_allclose(slopes["b_b"], 1 / 3 - np.array([0.8, 0.1, 0.1]), rtol=1e-5)

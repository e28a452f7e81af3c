"""Where `UseOverrider` puts overriders, and what it refuses."""

from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import netbuilder
from netbuilder import ModelHelper, Trainer, UseOptimizer, UseOverrider, brew, core, optimizer, workspace
from netbuilder import compression as c
from netbuilder import graph as g
from netbuilder.modeling.initializers import Initializer
from netbuilder.training.callbacks import OnGradients
from tests.support.compression import Probe, blobs, classifier, mlp

pytestmark = pytest.mark.usefixtures("reference_engine")

WHOLE = c.FixedPointQuantizer(8, 8)
IMAGES = blobs(16, (2, 4, 4))


def normalized(model):
    brew.conv(model, "data", "conv", 2, 6, 3, pad=1)
    brew.spatial_bn(model, "conv", "bn", 6, init_bias=0.5)
    brew.relu(model, "bn", "relu")
    return brew.fc(model, "relu", "fc", 96, 3)


def test_blocks_stack_as_optimizers_do():
    def build(model):
        x = brew.fc(model, "data", "a", 12, 12)
        with UseOverrider({"DEFAULT": c.ShiftQuantizer()}):
            x = brew.fc(model, x, "b", 12, 12)
        with UseOverrider({"WEIGHT": None}):
            return brew.fc(model, x, "c", 12, 3)

    state = c.get_state(classifier(build, {"WEIGHT": [c.NMPruner(), WHOLE, WHOLE]}))
    chain = ["NMPruner", "FixedPointQuantizer", "FixedPointQuantizer2"]
    assert list(state) == [f"{name}/{link}" for name in ("a_w", "b_w") for link in chain] + ["b_b/ShiftQuantizer"]


def test_only_the_key_norm_reaches_a_normalization():
    assert list(c.get_state(classifier(normalized, {"WEIGHT": WHOLE}))) == [
        "conv_w/FixedPointQuantizer",
        "fc_w/FixedPointQuantizer",
    ]
    assert [name[:4] for name in c.get_state(classifier(normalized, {"NORM": WHOLE}))] == ["bn_s", "bn_b"]


def test_an_activation_is_overridden_after_batch_norm_and_before_relu():
    names = ["conv", "bn", "relu"]
    plain = classifier(normalized, {}).predict(IMAGES, names)
    conv, bn, relu = classifier(normalized, {"ACTIVATION": WHOLE}).predict(IMAGES, names)
    assert_array_equal(conv, plain[0])
    assert_array_equal(bn, np.round(plain[1]))
    assert_array_equal(relu, np.maximum(bn, 0))


def test_the_input_of_a_nonlinearity_is_overridden_for_it_alone():
    def build(model):
        return brew.fc(model, brew.relu(model, model.net.Scale("data", "scaled", scale=3.0), "relu"), "fc", 12, 3)

    scaled, relu = classifier(build, {"ACTIVATION": WHOLE}).predict(blobs(), ["scaled", "relu"])
    assert_array_equal(scaled, 3 * blobs()["data"])
    assert_array_equal(relu, np.maximum(np.round(scaled), 0))


def test_clipped_activations_pass_no_gradient():
    trainer, data = classifier(mlp, {"ACTIVATION": c.FixedPointQuantizer(8, 3)}), blobs(1)
    trainer.set_params({"fc1_w": np.zeros((16, 12)), "fc1_b": np.repeat([1.0, 5.0], 8)})
    trainer.set_params({"fc2_w": np.arange(48).reshape(3, 16) / 999})
    assert_array_equal(trainer.gradients(data)["fc1_b"] != 0, np.repeat([True, False], 8))


@pytest.mark.parametrize(
    "overrider", [c.MagnitudePruner(0.5), c.NMPruner(), c.MeanStdPruner(0), c.Int8Quantizer(), c.TernaryQuantizer()]
)
def test_a_sample_s_activations_do_not_depend_on_its_batch(overrider):
    trainer, x = classifier(mlp, {"ACTIVATION": overrider}), blobs(5)["data"]
    together = trainer.predict({"data": x}, "fc1")
    assert not np.array_equal(together, classifier(mlp, {}).predict({"data": x}, "fc1"))
    assert_allclose(together[2:3], trainer.predict({"data": x[2:3]}, "fc1"), atol=1e-6)


def test_gradient_overriders_come_before_callbacks_and_the_norm():
    data, seen = blobs(), {}
    expected = {name: np.round(x * 16) / 16 for name, x in classifier(mlp, {}).gradients(data).items()}
    history = classifier(mlp, {"GRADIENT": c.FixedPointQuantizer(8, 4)}).fit(
        data,
        batch_size=96,
        epochs=1,
        gradient_norms=True,
        callbacks=[OnGradients(lambda _, gradients: seen.update({name: x.copy() for name, x in gradients.items()}))],
    )
    for name, gradient in expected.items():
        assert_array_equal(seen[name], gradient)
    assert history["gradient_norm"][0] == pytest.approx(np.sqrt(sum((x**2).sum() for x in expected.values())))


@pytest.mark.parametrize("key", ["EMBEDDING", "GRADIENT"])
def test_a_table_with_repeated_ids(key):
    def build(model):
        return brew.embedding(model, "ids", "table", 5, 3)

    data = {"ids": np.int32([1, 1, 1, 4]), "label": np.int32([0, 0, 2, 1])}
    trainer, plain = classifier(build, {key: c.FixedPointQuantizer(8, 4)}), classifier(build, {})
    plain.set_params({"table_w": trainer.predict({"ids": np.arange(5)}, "table")})
    expected = plain.gradients(data)["table_w"]
    assert_allclose(trainer.gradients(data)["table_w"], np.round(expected * 16) / 16 if key == "GRADIENT" else expected)


def test_operators_recorded_without_a_helper_see_the_overridden_parameter():
    def build(model):
        w = model.create_param("w", [3, 12], Initializer("GaussianFill", std=3.0), "WEIGHT")
        model.net.Copy(w, "seen")
        return model.net.MatMul(["data", w], "logits", trans_b=1)

    trainer = classifier(build, {"WEIGHT": WHOLE})
    assert_array_equal(trainer.predict({}, "seen"), np.round(trainer.get_params()["w"]))


def test_a_filter_s_mask_covers_its_bias_and_its_batch_norm():
    trainer = classifier(normalized, {"WEIGHT": c.FilterPruner(0.5)})
    trainer.set_params({"conv_b": np.ones(6)})
    c.update(trainer, only="conv_w")
    mask = c.get_state(trainer)["conv_w/FilterPruner"]["mask"] > 0
    for blob in trainer.predict(IMAGES, ["conv", "bn"]):
        assert_array_equal(blob.any((0, 2, 3)), mask)
    c.configure(trainer, enable=False)
    assert trainer.predict(IMAGES, "bn").any((0, 2, 3)).all()


def two_norms(model):
    x = "data"
    for name, sizes in (("a", (2, 4)), ("b", (4, 4))):
        x = brew.relu(model, brew.spatial_bn(model, brew.conv(model, x, name, *sizes, 1), name + "_bn", 4), name + "_r")
    return brew.fc(model, x, "fc", 64, 3)


SCALES = {"a_bn_s": np.float32([-9, 8, 7, 2]), "b_bn_s": np.float32([2, -2, 1, 0])}


@pytest.mark.parametrize(
    ("options", "first", "second"),
    [
        ({}, [1, 1, 1, 1, 0, 0, 0, 0], [1, 1, 1, 1, 0, 0, 0, 0]),
        ({"global_threshold": False}, [1, 1, 0, 0, 1, 1, 0, 0], [1, 1, 0, 0, 1, 1, 0, 0]),
        ({"incremental": True}, [1, 1, 1, 1, 0, 0, 0, 0], [1, 1, 0, 0, 0, 0, 0, 0]),
    ],
)
def test_slimming_ranks_the_magnitudes_of_scales(options, first, second):
    trainer = classifier(two_norms, {"ACTIVATION": c.SlimmingPruner(0.5, **options)})
    trainer.set_params(SCALES)
    for expected in (first, second):
        c.update(trainer)
        assert_array_equal(
            np.concatenate([x.any((0, 2, 3)) for x in trainer.predict(IMAGES, ["a_bn", "b_bn"])]), expected
        )


def test_slimming_adds_its_penalty():
    trainers = [classifier(two_norms, entries) for entries in ({"ACTIVATION": c.SlimmingPruner(0.5, 0.25)}, {})]
    for trainer in trainers:
        trainer.set_params(SCALES)
    slimmed, plain = (trainer.gradients(IMAGES) for trainer in trainers)
    for name, scale in SCALES.items():
        assert_allclose(slimmed[name] - plain[name], 0.25 * np.sign(scale), atol=1e-5)


def test_trained_slots_follow_their_parameter_s_optimizer():
    def build(model):
        with UseOptimizer({"WEIGHT": optimizer.Frozen()}):
            hidden = brew.fc(model, "data", "fc1", 12, 16)
        return brew.fc(model, hidden, "fc2", 16, 3)

    trained = classifier(build, {"WEIGHT": [c.LowRank(2), c.TernaryQuantizer()]}).gradients(blobs())
    assert [name for name in trained if name.startswith("fc1")] == ["fc1_b"]
    assert {"fc2_w_low_rank_left", "fc2_w_ternary_quantizer_scale"} <= trained.keys()


def test_the_workspace_runs_overriders_too(tmp_path):
    workspace.ResetWorkspace()
    model, data = ModelHelper("net"), blobs()
    with core.NameScope("scoped"), UseOverrider({"WEIGHT": c.MagnitudePruner(0.25)}):
        _, loss = model.net.SoftmaxWithLoss([mlp(model), "label"], ["softmax", "loss"])
    model.AddGradientOperators([loss])
    optimizer.build_sgd(model, 0.1)
    workspace.RunNetOnce(model.param_init_net)
    batch = {f"scoped/{name}": array for name, array in data.items()}
    for name, array in batch.items():
        workspace.FeedBlob(name, array)
    c.update(model)
    c.export(model, tmp_path / "net", "scoped/softmax", batch)
    workspace.RunNetOnce(model.net)
    assert np.count_nonzero(workspace.FetchBlob("scoped/fc2_w_magnitude_pruner")) == 12
    predicted = netbuilder.load(tmp_path / "net").predict({"scoped/data": data["data"]})
    assert_allclose(predicted, workspace.FetchBlob("scoped/softmax"), atol=1e-6)


@dataclass(frozen=True)
class Clamp(c.Overrider):
    limit: float = c.setting(1.0, low=0)

    def apply(self, x, site):
        return g.clip(x, -site["limit"], site["limit"])


def test_an_overrider_of_the_user_s_own():
    assert_array_equal(Probe(Clamp(2), [1, -3]).update(limit=1.5).y, [1, -1.5])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: c.MagnitudePruner(1.5), "density of MagnitudePruner must be a finite number from 0 to 1"),
        (lambda: c.MagnitudePruner("0.5"), "density"),
        (lambda: c.MeanStdPruner(float("nan")), "alpha"),
        (lambda: c.FixedPointQuantizer(2.5), "width .* whole"),
        (lambda: c.Int8Quantizer(enable="no"), "enable"),
        (lambda: c.NMPruner(5, 4), "n=5"),
        (lambda: c.SurgeryPruner(off_factor=2), "off_factor"),
        (lambda: c.FloatingPointQuantizer(width=2, mantissa_width=3), "exponent's width"),
        (lambda: c.IncrementalQuantizer(c.NMPruner()), "must be a quantizer"),
        (lambda: c.MixedQuantizer([]), "list"),
        (lambda: c.MixedQuantizer([WHOLE], index=1), "index"),
        (lambda: UseOverrider({"WEIGHT": c.Int8Quantizer}), "must be an overrider"),
        (lambda: UseOverrider({"WEIGHT": c.SlimmingPruner(0.5)}), "under ACTIVATION"),
        (lambda: UseOverrider({"ACTIVATION": c.LowRank(2)}), "under WEIGHT"),
        (lambda: classifier(mlp, {"BIAS": c.LowRank(2)}), "'fc1_b' has the shape"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(netbuilder.NetBuilderError, match=message):
        make()


@pytest.mark.parametrize(
    ("entries", "message"), [({"WEIGHTS": WHOLE}, "WEIGHTS"), ({"ACTIVATION": c.SlimmingPruner(0.5)}, "spatial_bn")]
)
def test_an_entry_without_effect_is_warned_of(entries, message):
    with pytest.warns(netbuilder.NetBuilderWarning, match=message):
        assert isinstance(classifier(mlp, entries), Trainer)

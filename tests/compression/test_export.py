"""An exported net is smaller, and predicts what its trainer did."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import netbuilder
from netbuilder import UseOverrider, brew
from netbuilder import compression as c
from netbuilder import graph as g
from netbuilder.compression.packing import pack, unpack
from netbuilder.errors import CheckpointError
from netbuilder.modeling.initializers import Initializer
from netbuilder.training.files.container import read_archive, write_archive
from tests.support.compression import blobs, classifier, mlp

pytestmark = pytest.mark.usefixtures("reference_engine")

IMAGES = blobs(12, (2, 6, 6))
HALF = {"WEIGHT": c.FilterPruner(0.5)}


def exported(trainer, data, path, outputs="softmax"):
    """The shapes in the file, once its predictions have proved equal."""
    report = c.export(trainer, path, outputs, data)
    inputs = {"data": blobs(7, data["data"].shape[1:], seed=5)["data"]}
    assert_allclose(netbuilder.load(path).predict(inputs), trainer.predict(inputs, outputs), atol=2e-6)
    return {
        name.removesuffix("_filter_pruner").removesuffix("_masked"): shape for name, (shape, _) in report.arrays.items()
    }


def trained(build, entries, data=IMAGES):
    trainer = classifier(build, entries)
    trainer.fit(data, batch_size=12, epochs=2)
    if entries:
        c.update(trainer, data=data)
    trainer.step(data)
    return trainer


def head(model, x, features):
    with UseOverrider({"WEIGHT": None, "ACTIVATION": None}, warn_unused=False):
        return brew.fc(model, x, "fc", features, 3)


@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
@pytest.mark.parametrize("flatten", ["implicit", "Flatten", "Reshape"])
def test_filters_go_through_norm_activation_pooling_and_flattening(order, flatten, tmp_path):
    def build(model):
        x = brew.conv(model, "data", "conv1", 2, 8, 3, pad=1, order=order)
        x = brew.relu(model, brew.spatial_bn(model, x, "bn", 8, init_bias=0.3, order=order), "bn")
        x = brew.max_pool(model, x, "pool", kernel=2, stride=2, order=order)
        x = brew.prelu(model, brew.conv(model, x, "conv2", 8, 6, 3, pad=1, order=order), "prelu", 6, order=order)
        x = brew.dropout(model, x, "dropout", is_test=False)
        if flatten != "implicit":
            x = model.net.Flatten(x, "flat") if flatten == "Flatten" else model.net.Reshape(x, 2, shape=[-1, 54])[0]
        return head(model, x, 54)

    data = IMAGES if order == "NCHW" else blobs(12, (6, 6, 2))
    shapes = exported(trained(build, HALF, data), data, tmp_path / "net")
    assert shapes["conv2_w"] == ((3, 4, 3, 3) if order == "NCHW" else (3, 3, 3, 4))
    assert (shapes["bn_riv"], shapes["prelu_slope"], shapes["fc_w"]) == ((4,), (3,), (3, 27))


@pytest.mark.parametrize(("pad", "no_bias", "channels"), [(0, False, 4), (0, True, 4), (1, False, 8)])
def test_a_constant_channel_moves_into_the_next_bias_unless_padding_shows_it(pad, no_bias, channels, tmp_path):
    def build(model):
        x = model.net.Sigmoid(brew.conv(model, "data", "conv1", 2, 8, 1), "sigmoid")
        x = brew.conv(model, x, "conv2", 8, 4, 3, pad=pad, no_bias=no_bias)
        return head(model, model.net.Sigmoid(x, "last"), 4 * (4 + 2 * pad) ** 2)

    assert exported(trained(build, HALF), IMAGES, tmp_path / "net")["conv2_w"] == (2, channels, 3, 3)


@pytest.mark.parametrize(("join", "left"), [("Sum", 3), ("Mul", 1), ("Concat", 4), ("Max", 4)])
def test_branches(join, left, tmp_path):
    def build(model):
        branches = [brew.conv(model, "data", name, 2, 4, 1) for name in "ab"]
        joined = (
            brew.concat(model, branches, "join") if join == "Concat" else getattr(model.net, join)(branches, "join")
        )
        return head(model, joined, 36 * (8 if join == "Concat" else 4))

    trainer = classifier(build, HALF)
    sizes = {"a_w": [0.4, 0.3, 0.2, 0.1], "b_w": [0.1, 0.4, 0.3, 0.2]}
    trainer.set_params({name: np.repeat(size, 2).reshape(4, 2, 1, 1) for name, size in sizes.items()})
    c.update(trainer)
    assert exported(trainer, IMAGES, tmp_path / "net")["fc_w"] == (3, 36 * left)


def test_depthwise_convolutions_shrink_with_their_input(tmp_path):
    def build(model):
        x = brew.conv(model, "data", "conv", 2, 8, 1)
        with UseOverrider({"WEIGHT": None}):
            return head(model, brew.conv(model, x, "depthwise", 8, 8, 3, group=8, pad=1), 288)

    assert exported(trained(build, HALF), IMAGES, tmp_path / "net")["depthwise_w"] == (4, 1, 3, 3)


@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
def test_transposed_convolutions(order, tmp_path):
    def build(model):
        x = brew.conv(model, "data", "conv", 6, 4, 3, stride=3, order=order)
        return head(model, brew.conv_transpose(model, x, "up", 4, 6, 3, stride=2, order=order), 150)

    data = blobs(12, (6, 6, 6))
    shapes = exported(trained(build, HALF, data), data, tmp_path / "net")
    assert (shapes["up_w"], shapes["fc_w"]) == ((2, 3, 3, 3), (3, 75))


def test_slimming_removes_the_filters_before_it(tmp_path):
    def build(model):
        x = brew.spatial_bn(model, brew.conv(model, "data", "conv", 2, 8, 3), "bn", 8)
        return head(model, brew.relu(model, x, "relu"), 128)

    trainer = trained(build, {"ACTIVATION": [c.SlimmingPruner(0.25), c.FixedPointQuantizer(6, 3)]})
    shapes = exported(trainer, IMAGES, tmp_path / "net")
    assert (shapes["conv_w"], shapes["fc_w"]) == ((2, 2, 3, 3), (3, 32))


def test_units_go_through_blob_arithmetic(tmp_path):
    def build(model):
        gate, up = (brew.linear(model, "data", name, 8, bias=False, dim_in=12) for name in ("gate", "up"))
        return head(model, g.silu(gate) * up, 8)

    shapes = exported(trained(build, HALF, blobs()), blobs(), tmp_path / "net")
    assert shapes["gate_w"] == shapes["up_w"] == (shapes["fc_w"][1], 12) and shapes["fc_w"][1] <= 4


def test_parameters_that_only_arithmetic_reads_are_overridden(tmp_path):
    def build(model):
        first, second = (model.create_param(name, [12, 12], Initializer("XavierFill"), "WEIGHT") for name in "ab")
        return head(model, g.tanh(model.input("data", [None, 12]) @ first) @ second, 12)

    trainer = trained(build, {"WEIGHT": c.MagnitudePruner(0.5)}, blobs())
    assert [op.input[0] for op in trainer.forward_net()[0] if op.type == "Override"][:2] == ["a", "b"]
    exported(trainer, blobs(), tmp_path / "net")


def test_an_output_keeps_its_channels_and_a_dead_layer_keeps_one(tmp_path):
    trainer = trained(mlp, {"WEIGHT": c.FilterPruner(0)}, blobs())
    assert exported(trainer, blobs(), tmp_path / "net")["fc2_w"] == (3, 1)
    assert exported(trainer, blobs(), tmp_path / "net", ["relu1"])["fc1_w"] == (16, 12)


@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
def test_a_low_rank_layer_becomes_two(order, tmp_path):
    def build(model):
        x = brew.conv(model, "data", "conv", 6, 8, 3, stride=2, pad=1, order=order)
        return brew.fc(model, brew.tanh(model, x, "tanh"), "fc", 72, 3)

    data = blobs(12, (6, 6, 6))
    shapes = exported(trained(build, {"WEIGHT": c.LowRank(2)}, data), data, tmp_path / "net")
    assert [np.prod(shapes[name]) for name in ("conv_right", "conv_left", "fc_right", "fc_left")] == [108, 16, 144, 6]


@pytest.mark.parametrize(
    ("chain", "bits"),
    [
        (c.DynamicFixedPointQuantizer(4), 4),
        (c.Int8Quantizer(), 8.3),
        (c.TernaryQuantizer(per_channel=True), 2),
        (c.RecentralizedQuantizer(c.ShiftQuantizer(2)), 4.2),
        (c.IncrementalQuantizer(c.Int8Quantizer(), 1), 8.3),
        (c.MixedQuantizer([c.Int8Quantizer()], interval=1), 8.3),
        (c.MagnitudePruner(0.1), 3.7),
        ([c.MagnitudePruner(0.05), c.FloatingPointQuantizer(3, mantissa_width=1)], 0.5),
    ],
    ids=lambda value: type(value).__name__,
)
def test_weights_take_no_more_bits_than_their_overriders_left(chain, bits, tmp_path):
    data = blobs(12, (256,))
    trainer = trained(lambda model: head(model, brew.fc(model, "data", "wide", 256, 64), 64), {"WEIGHT": chain}, data)
    exported(trainer, data, tmp_path / "net")
    report = c.export(trainer, tmp_path / "net", "softmax")
    assert max(size for name, (_, size) in report.arrays.items() if "wide_w" in name) * 8 <= bits * 256 * 64
    assert (report.bytes, report.float32_bytes) == ((tmp_path / "net").stat().st_size, 4 * (257 * 64 + 65 * 3))


@pytest.mark.parametrize("seed", range(30))
def test_packing_loses_nothing(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.choice([0, 1, 3, 40, 70], rng.integers(4), p=[0.04, 0.16, 0.2, 0.3, 0.3]))
    values = np.round(rng.normal(size=shape) * rng.choice([1, 100, 1e6])) * (
        rng.random(shape) < rng.choice([0.002, 0.3, 1])
    )
    with np.errstate(all="ignore"):
        array = np.asarray(values).astype(rng.choice(["f4", "f8", "f2", "i4", "i8", "u1", "?"]))
    unpacked = unpack(*pack(array))
    assert (unpacked.dtype, unpacked.shape) == (array.dtype, array.shape)
    assert_array_equal(unpacked, array)


@pytest.mark.parametrize("gap", [254, 255, 256, 510])
def test_gaps_at_the_limit_of_a_byte(gap):
    array = np.zeros(5000, np.float32)
    array[gap :: gap + 1] = 1.5
    assert_array_equal(unpack(*pack(array)), array)


def test_the_file_has_averaged_weights_and_metadata_and_no_paths(tmp_path):
    model = netbuilder.ModelHelper("net")
    _, loss = model.net.SoftmaxWithLoss([mlp(model), "label"], ["softmax", "loss"])
    trainer = netbuilder.Trainer(model, loss, optimizer=netbuilder.optimizer.SgdOptimizer(0.1), average=0.9)
    trainer.fit(blobs(), batch_size=16, epochs=1)
    exported(trainer, blobs(), tmp_path / "net")
    c.export(trainer, tmp_path / "net", "softmax", metadata={"classes": ["a", "b", "c"]})
    loaded = netbuilder.load(tmp_path / "net")
    assert (loaded.metadata, loaded.inputs) == ({"classes": ["a", "b", "c"]}, ["data"])
    assert not any(op.location for op in loaded.forward_net()[0])


def test_overriders_that_never_ran_are_warned_of(tmp_path):
    with pytest.warns(netbuilder.NetBuilderWarning, match="fc1_w/FilterPruner.*never updated"):
        c.export(classifier(mlp, HALF), tmp_path / "net", "softmax", blobs())


def test_damaged_and_newer_files_are_refused(tmp_path):
    path = tmp_path / "net"
    c.export(trained(mlp, HALF, blobs()), path, "softmax")
    whole, archive = path.read_bytes(), read_archive(path)
    for damaged in (whole[:-9], whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:]):
        path.write_bytes(damaged)
        with pytest.raises(CheckpointError, match="damaged"):
            netbuilder.load(path)
    short = {**archive.arrays, "payload": archive.arrays["payload"][:-5]}
    for changes, message in [({"version": 3}, "newer"), ({"arrays": short}, "not a whole")]:
        write_archive(path, dataclasses.replace(archive, **changes))
        with pytest.raises(CheckpointError, match=message):
            netbuilder.load(path)


def test_a_loaded_net_writes_no_files(tmp_path, monkeypatch):
    def build(model):
        model.net.Summarize(logits := mlp(model), "summary", to_file=1)
        return logits

    monkeypatch.chdir(tmp_path)
    c.export(classifier(build, {}), "net", "summary", blobs())
    with pytest.warns(netbuilder.NetBuilderWarning, match="Summarize operator that reads or writes files"):
        assert "Summarize" not in [op.type for op in netbuilder.load("net").forward_net()[0]]


def test_version_1_opens():
    net = netbuilder.load(Path(__file__).with_name("export_v1.safetensors"))
    assert_allclose(net.predict({"data": np.float32(net.metadata["data"])}), net.metadata["softmax"], atol=1e-6)

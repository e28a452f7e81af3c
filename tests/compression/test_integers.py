"""Quantized activations, and int8 nets in our files and in ONNX."""

from pathlib import Path

import numpy as np
import pytest

import netbuilder
from netbuilder import ModelHelper, NetBuilderError, Trainer, UseOverrider, brew
from netbuilder import compression as c
from netbuilder.optimizer import AdamOptimizer, SgdOptimizer

pytestmark = pytest.mark.usefixtures("reference_engine")
RNG = np.random.default_rng(0)
IMAGES = {"data": RNG.standard_normal((64, 3, 8, 8), np.float32), "label": RNG.integers(0, 4, 64)}
CHAINS = {
    "weights": {"WEIGHT": c.Int8Quantizer()},
    "inputs": {"WEIGHT": c.Int8Quantizer(), "INPUT": c.ActivationQuantizer()},
    "learned": {"WEIGHT": c.Int7Quantizer(), "INPUT": c.ActivationQuantizer(8, 0.01, learned=True)},
    "results": {"WEIGHT": c.Int8Quantizer(), "ACTIVATION": c.ActivationQuantizer()},
    "dynamic": {"WEIGHT": c.Int8Quantizer(), "INPUT": c.DynamicActivationQuantizer()},
    "pruned": {"WEIGHT": [c.FilterPruner(0.5), c.DynamicFixedPointQuantizer(4)]},
}


def trained(overriders):
    model = ModelHelper("net")
    with UseOverrider(overriders):
        x = brew.spatial_bn(model, brew.conv(model, "data", "conv", 3, 16, 3, no_bias=True), "norm", 16, is_test=False)
        x = brew.max_pool(model, brew.relu(model, x, "relu1"), "pool", kernel=2, stride=2)
        x = brew.relu(model, brew.fc(model, x, "fc", 144, 256), "relu2")
    _, loss = model.net.SoftmaxWithLoss([brew.fc(model, x, "logits", 256, 4), "label"], ["softmax", "loss"])
    trainer = Trainer(model, loss, optimizer=AdamOptimizer(0.01), seed=0)
    trainer.fit(IMAGES, batch_size=16, epochs=2)
    c.update(trainer, data=IMAGES)
    trainer.step(IMAGES)
    return trainer


def assert_alike(got, want):
    """A value that lies at a half may round the other way."""
    assert np.median(abs(got - want)) < 1e-5 * abs(want).max()
    np.testing.assert_allclose(got, want, atol=0.02 * abs(want).max())


@pytest.mark.parametrize("name", list(CHAINS)[:-1])
def test_an_export_keeps_int8_weights_and_rounds_no_more(name, tmp_path):
    trainer = trained(CHAINS[name])
    c.export(trainer, tmp_path / "net.safetensors", "logits")
    net = netbuilder.load(tmp_path / "net.safetensors")
    assert_alike(net.predict({"data": IMAGES["data"]}), trainer.predict(IMAGES, "logits"))
    operators, arrays = net.forward_net()
    assert max(arrays.values(), key=np.size).dtype == np.int8
    if name == "results":
        assert [op.type for op in operators[2:8]] == [
            "Conv",
            "SpatialBN",
            "Relu",
            "MaxPool",
            "QuantizeActivations",
            "FC",
        ]


@pytest.mark.parametrize("name", CHAINS)
def test_onnx_has_the_small_net_and_imports_again(name, tmp_path):
    onnxruntime, onnx = pytest.importorskip("onnxruntime"), pytest.importorskip("onnx")
    from netbuilder.interop import export_onnx, load_onnx

    trainer, path, data = trained(CHAINS[name]), tmp_path / "net.onnx", {"data": IMAGES["data"]}
    export_onnx(trainer, path, "logits")
    graph, want = onnx.load(path).graph, trainer.predict(data, "logits")
    kinds, largest = {node.op_type for node in graph.node}, max(graph.initializer, key=lambda x: np.prod(x.dims))
    assert "BatchNormalization" not in kinds
    assert ("QuantizeLinear" in kinds) == (name in ("inputs", "learned", "results"))
    assert (largest.name, largest.data_type) == ("fc_w_codes", onnx.TensorProto.INT8)
    assert list(largest.dims) == [256, 144] if name != "pruned" else np.prod(largest.dims) <= 128 * 72
    assert path.stat().st_size < 4 * (16 * 27 + 256 * 145 + 4 * 257) / 3
    assert_alike(load_onnx(path).predict(data), want)
    (got,) = onnxruntime.InferenceSession(path).run(None, data)
    np.testing.assert_allclose(got, want, atol=0.02 * abs(want).max())


def quantizing(quantizer, x):
    """A layer that passes its quantized input on."""
    model = ModelHelper("net")
    with UseOverrider({"INPUT": quantizer}):
        y = brew.fc(model, "x", "y", 4, 4, weight_init=("GivenTensorFill", {"values": np.eye(4).ravel()}))
    trainer = Trainer(model, model.net.SumElements(y, "loss"), optimizer=SgdOptimizer(0.1))
    c.update(trainer, data={"x": x})
    return trainer


def test_a_calibrated_grid_holds_zero_and_clips_beyond_its_ends():
    trainer = quantizing(c.ActivationQuantizer(width=2, learned=True), np.float32([[-1, 0, 1, 2]]))
    data = {"x": np.float32([[-3, 0.4, 0.7, 9]])}
    np.testing.assert_array_equal(trainer.predict(data, "y"), [[-1, 0, 1, 2]])
    # By the logarithm of the scale: the rounding errors inside the range, and the ends for what is clipped.
    gradient = trainer.gradients(data)["y_input_activation_quantizer_log_factor"]
    assert gradient == pytest.approx(-1 + (0 - 0.4) + (1 - 0.7) + 2)


def test_a_dynamic_grid_is_each_rows_own():
    x = np.float32([[-1, 0.4, 0.7, 2], [10, 14, 26, 30], [0, 0, 0, 0]])
    y = quantizing(c.DynamicActivationQuantizer(width=2), x).predict({"x": x}, "y")
    np.testing.assert_allclose(y, [[-1, 0, 1, 2], [10, 10, 30, 30], [0, 0, 0, 0]])


def test_the_name_of_another_format_is_refused(tmp_path):
    with pytest.raises(NetBuilderError, match=r"no \.onnx files.*export_onnx"):
        c.export(trained(CHAINS["weights"]), tmp_path / "net.onnx", "logits")
    assert not list(tmp_path.iterdir())


def test_a_file_of_version_2_loads():
    net = netbuilder.load(Path(__file__).with_name("export_v2.safetensors"))
    x, y = (np.float32(net.metadata[name]) for name in "xy")
    np.testing.assert_allclose(net.predict({"x": x}), y, atol=1e-6)

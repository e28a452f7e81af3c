"""Low-rank adapters, on built and on imported nets."""

import numpy as np
import pytest

import netbuilder
from netbuilder import ModelHelper, Trainer, UseOptimizer, UseOverrider, brew, compression
from netbuilder.compression import LoRA
from netbuilder.optimizer import AdamOptimizer, Frozen, SgdOptimizer

pytestmark = pytest.mark.usefixtures("reference_engine")
RNG = np.random.default_rng(0)
DATA = {"x": RNG.standard_normal((32, 2, 4, 4), np.float32), "label": RNG.integers(0, 5, 32)}
ADAPTERS = ["conv_w_lora_down", "conv_w_lora_up", "y_w_lora_down", "y_w_lora_up"]


def built(overrider, seed=0):
    model = ModelHelper("net")
    optimizers = {"LORA": AdamOptimizer(0.05), "DEFAULT": Frozen()} if overrider else SgdOptimizer(0.1)
    with UseOverrider({"WEIGHT": overrider}), UseOptimizer(optimizers):
        y = brew.fc(model, brew.tanh(model, brew.conv(model, "x", "conv", 2, 3, 3), "tanh"), "y", 12, 5)
    return Trainer(model, model.net.SoftmaxWithLoss([y, "label"], ["p", "loss"])[1], seed=seed)


def test_it_starts_as_no_change_and_trains_alone():
    trainer, plain = built(LoRA(2, alpha=6)), built(None)
    before = trainer.get_params()
    plain.set_params({name: before[name] for name in plain.get_params()})
    np.testing.assert_array_equal(trainer.predict(DATA, "y"), plain.predict(DATA, "y"))
    assert [name for name, tags in trainer.parameter_tags.items() if tags == ("LORA",)] == ADAPTERS

    losses = trainer.fit(DATA, batch_size=32, epochs=10)["loss"]
    after = trainer.get_params()
    assert losses[-1] < 0.8 * losses[0]
    assert sorted(name for name in after if (after[name] != before[name]).any()) == ADAPTERS
    for name in ("conv_w", "y_w"):
        change = 3 * after[f"{name}_lora_up"] @ after[f"{name}_lora_down"]
        plain.set_params({name: before[name] + change.reshape(before[name].shape)})
    np.testing.assert_allclose(trainer.predict(DATA, "y"), plain.predict(DATA, "y"), atol=1e-5)
    full = plain.gradients(DATA)["y_w"]
    np.testing.assert_allclose(trainer.gradients(DATA)["y_w_lora_up"], 3 * full @ after["y_w_lora_down"].T, atol=1e-5)


def test_a_file_of_the_adapters_alone_moves_them_to_another_trainer(tmp_path):
    trainer, other = built(LoRA(2)), built(LoRA(2))
    trainer.fit(DATA, batch_size=32, epochs=3)
    trainer.save(tmp_path / "adapters", names="LORA")
    assert sum(name.encode() in (tmp_path / "adapters").read_bytes() for name in [*ADAPTERS, 'y_w"']) == 4
    other.load(tmp_path / "adapters", names="LORA")
    np.testing.assert_array_equal(other.predict(DATA, "y"), trainer.predict(DATA, "y"))


def test_an_export_merges_it_and_it_can_be_switched_off(tmp_path):
    trainer = built(LoRA(2))
    first = trainer.predict(DATA, "y")
    trainer.fit(DATA, batch_size=32, epochs=3)
    assert len(compression.export(trainer, tmp_path / "net", "y").arrays) == 4
    merged = netbuilder.load(tmp_path / "net").predict({"x": DATA["x"]})
    np.testing.assert_allclose(merged, trainer.predict(DATA, "y"), atol=1e-5)
    compression.configure(trainer, enable=False)
    np.testing.assert_array_equal(trainer.predict(DATA, "y"), first)


def test_an_imported_weight_may_have_its_outputs_last(tmp_path):
    onnx = pytest.importorskip("onnx")
    from netbuilder.interop import export_onnx, import_onnx, load_onnx

    proto = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 18]> net (float[n, 7] x) => (float[n, 5] y) { y = MatMul (x, w) }'
    )
    proto.graph.initializer.append(onnx.numpy_helper.from_array(RNG.standard_normal((7, 5), np.float32), "w"))
    onnx.save(proto, tmp_path / "net.onnx")
    with UseOverrider({"ADAPT": LoRA(2)}), UseOptimizer({"LORA": AdamOptimizer(0.05), "DEFAULT": Frozen()}):
        model = import_onnx(tmp_path / "net.onnx", tags={"*": "ADAPT"})
    trainer = Trainer(model, model.net.SoftmaxWithLoss(["y", "label"], ["p", "loss"])[1], seed=0)
    data = {"x": RNG.standard_normal((32, 7), np.float32)}
    trainer.fit({**DATA, **data}, batch_size=32, epochs=3)
    assert trainer.get_params()["w_lora_up"].shape == (5, 2)
    assert trainer.get_params()["w_lora_up"].any()
    export_onnx(trainer, tmp_path / "merged.onnx", "y")
    assert [x.name for x in onnx.load(tmp_path / "merged.onnx").graph.initializer] == ["w"]
    np.testing.assert_allclose(load_onnx(tmp_path / "merged.onnx").predict(data), trainer.predict(data, "y"), atol=1e-5)

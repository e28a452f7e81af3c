"""Exported nets, run by onnxruntime."""

import importlib

import numpy as np
import pytest

pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

import onnx
import onnxruntime

from netbuilder import ModelHelper, NetBuilderError, NetBuilderWarning, Trainer, brew, core
from netbuilder import graph as g
from netbuilder.compression import FixedPointQuantizer, MagnitudePruner, ShiftQuantizer, UseOverrider, update
from netbuilder.interop import export_onnx, load_onnx
from netbuilder.ops import operator
from netbuilder.optimizer import SgdOptimizer
from netbuilder.training import TrainedNet

pytestmark = pytest.mark.usefixtures("reference_engine")


def session_of(path):
    onnx.checker.check_model(path, full_check=True)
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])


def assert_same_outputs(net, session, data, outputs):
    feeds = {value.name: np.ascontiguousarray(data[value.name]) for value in session.get_inputs()}
    for got, want in zip(session.run(None, feeds), net.predict(feeds, outputs), strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)


def example_data(name, module):
    rng = np.random.default_rng(0)
    if name.startswith("fashion"):
        return {"data": rng.integers(0, 256, (7, 1, 28, 28), np.uint8), "label": rng.integers(0, 10, 7)}
    if name in ("char_lstm", "gpt"):
        return {"tokens": rng.integers(0, 256, (7, 9), np.int32)}
    data = module.make_data(8)
    return {key: array[:7] for key, array in data.items()}


@pytest.mark.parametrize(
    "name", ["spirals", "fashion_mlp", "fashion_lenet", "resnet", "char_lstm", "recommender", "gpt", "wgan"]
)
def test_every_example_for_any_batch(name, tmp_path):
    module = importlib.import_module(f"examples.{name}")
    trainer, data = Trainer(*module.build_model(), seed=0), example_data(name, module)
    trainer.fit(data, batch_size=7, epochs=1)
    outputs = [{"wgan": "fake", "gpt": "logits", "char_lstm": "logits"}.get(name, "softmax")]
    export_onnx(trainer, tmp_path / "net.onnx", outputs)
    session = session_of(tmp_path / "net.onnx")
    assert [value.name for value in session.get_outputs()] == outputs
    for rows in (1, 5):
        assert_same_outputs(trainer, session, {key: array[:rows] for key, array in data.items()}, outputs)


def small_convnet(pool):
    model = ModelHelper("convnet")
    x = brew.conv(model, "data", "conv", 3, 4, 3, stride=2)
    x = brew.relu(model, brew.spatial_bn(model, x, "bn", 4, is_test=False), "bn")
    x = brew.dropout(model, brew.average_pool(model, x, "pool", **pool), "dropped", is_test=False)
    _, loss = model.net.SoftmaxWithLoss([brew.fc(model, x, "logits", 4, 3), "label"], ["softmax", "loss"])
    return Trainer(model, loss, optimizer=SgdOptimizer(0.1), seed=0)


def test_layers_and_names_are_kept_and_come_back(tmp_path):
    trainer, path = small_convnet({"global_pooling": True}), tmp_path / "net.onnx"
    export_onnx(trainer, path, ["softmax", "conv"])
    model = onnx.load(path)
    kinds = "Conv BatchNormalization Relu GlobalAveragePool Identity Flatten Gemm Softmax"
    assert [node.op_type for node in model.graph.node] == kinds.split()
    assert {tensor.name for tensor in model.graph.initializer} == set(trainer.get_params())
    assert {"conv", "bn", "pool", "logits"} <= {name for node in model.graph.node for name in node.output}
    assert model.opset_import[0].version == 20
    data = {"data": np.random.default_rng(0).standard_normal((2, 3, 11, 9), np.float32)}
    assert_same_outputs(trainer, session_of(path), data, ["softmax", "conv"])
    assert_same_outputs(load_onnx(path), session_of(path), data, ["softmax", "conv"])


def net_of(record, **arrays):
    net = core.Net("net")
    record(net)
    return TrainedNet(net.Proto().op, arrays)


@operator("EveryPrimitiveForExport")
def every_primitive(x):
    ids = (x[:, 0] * 3).astype(np.int32)
    lengths = g.constant([1, 0, 2])
    image, w = x.reshape(-1, 3, 2, 2), x[0].reshape(1, 3, 2, 2)
    looped = g.while_loop(lambda v: abs(v).sum() < 500, lambda v: [v * 2], [x])[0]
    branch = g.cond(x.sum() > 0, lambda: [x + 1], lambda: [x.max(0) - x])[0]
    (last,), (history,) = g.scan(lambda h, row: [g.tanh(h + row), h * row], [x[:, 0]], [x.T], reverse=True)
    return [
        *(f(x) for f in (g.expm1, g.cbrt, g.trunc, g.binade, g.rint, g.cumsum, g.sort, g.argmax, g.isnan)),
        *(g.scatter(x[:1].T, ids, x[:, :1], mode) for mode in ("add", "maximum")),
        g.log1p(abs(x)) % 0.3 + x.mean(0) + (x > 0).max(1, keepdims=True).astype(x.dtype),
        g.gather(x.T, ids).sum(1) + g.first_occurrence(ids).astype(x.dtype),
        g.segment_sum(x.T, lengths),
        g.pad(x[::-1, 9:2:-2], [(1, 0), (2, 1)], fill=7),
        g.embed(x, (x.shape[0], 30), (0, 1), (1, 2)),
        g.conv(image, w, (2, 1), 1),
        g.conv_transpose(image, w, (6, 3), (2, 1), [(0, 0), (1, 0)]),
        g.max_pool(image, (2, 2), 1, 1) + g.average_pool(image, (2, 2), 1, 1),
        looped + branch + history.T + last[:, None],
    ]


def test_every_primitive_with_a_free_batch(tmp_path):
    names = [f"y{i}" for i in range(20)]
    net = net_of(lambda net: net.EveryPrimitiveForExport("x", names))
    export_onnx(net, tmp_path / "net.onnx", names, shapes={"x": (None, 12)})
    for rows in (1, 2, 9):
        data = {"x": np.random.default_rng(rows).standard_normal((rows, 12), np.float32)}
        assert_same_outputs(net, session_of(tmp_path / "net.onnx"), data, names)


def test_bags_of_any_size(tmp_path):
    table = np.random.default_rng(0).standard_normal((9, 4), np.float32)
    net = net_of(lambda net: net.SparseLengthsMean(["table", "ids", "lengths"], "bags"), table=table)
    net.predict({"ids": np.arange(5), "lengths": np.int32([2, 3])}, "bags")
    export_onnx(net, tmp_path / "net.onnx", "bags")
    data = {"ids": np.array([8, 8, 0, 3, 4, 1, 1]), "lengths": np.int32([0, 3, 0, 4, 0])}
    assert_same_outputs(net, session_of(tmp_path / "net.onnx"), data, ["bags"])


def test_overridden_weights(tmp_path):
    model = ModelHelper("compressed")
    with UseOverrider(
        {"WEIGHT": [MagnitudePruner(density=0.5), ShiftQuantizer()], "ACTIVATION": FixedPointQuantizer()}
    ):
        y = brew.relu(model, brew.fc(model, "data", "fc", 6, 4), "y")
    trainer = Trainer(model, y.AveragedLoss([], "loss"), optimizer=SgdOptimizer(0.1), seed=0)
    update(trainer)
    export_onnx(trainer, tmp_path / "net.onnx", "y")
    data = {"data": np.random.default_rng(0).standard_normal((5, 6), np.float32)}
    assert_same_outputs(trainer, session_of(tmp_path / "net.onnx"), data, ["y"])


def test_a_guessed_size_that_is_built_in_is_pointed_out(tmp_path):
    def record(net):
        net.Conv(["x", "w"], "conv", kernel=3).ReduceBackMean([], "mean", num_reduce_dim=2)

    with pytest.warns(NetBuilderWarning, match=r"'x' was never given.*2, 3, 3"):
        export_onnx(net_of(record, w=np.ones((1, 2, 3, 3), np.float32)), tmp_path / "net.onnx", "mean")


@pytest.mark.parametrize(
    ("record", "shapes", "message"),
    [
        (lambda net: net.Unique("x", "y"), {"x": (None,)}, "Unique.*test_exporting.py"),
        (lambda net: net.GaussianFill("x", "y"), {"x": (None,)}, "GaussianFill.*random"),
        (
            lambda net: net.Reshape(["x", net.Cast("sizes", "whole", to=10)], ["y", "old"]),
            {"x": (None,), "sizes": (1,)},
            "values in 'sizes'",
        ),
        (lambda net: net.Relu("x", "y"), {}, "shape of the input 'x'"),
        (lambda net: net.Relu("x", "y"), {"X": (1,)}, "Did you mean 'x'"),
    ],
)
def test_what_cannot_be_exported_is_named_and_the_old_file_stays(tmp_path, record, shapes, message):
    (tmp_path / "net.onnx").write_text("old")
    with pytest.raises(NetBuilderError, match=message):
        export_onnx(net_of(record), tmp_path / "net.onnx", "y", shapes=shapes)
    assert (tmp_path / "net.onnx").read_text() == "old"

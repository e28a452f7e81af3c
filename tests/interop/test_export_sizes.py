"""Exported nets work out their sizes from the shapes of their inputs."""

import numpy as np
import pytest

pytest.importorskip("onnxruntime")

import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from benchmarks.operator_blocks import add_block
from netbuilder import ModelHelper, NetBuilderError, Trainer, brew, core, rnn_cell
from netbuilder import graph as g
from netbuilder.errors import SizeError
from netbuilder.interop import export_onnx, import_onnx, load_onnx
from netbuilder.ops import operator
from netbuilder.optimizer import AdamOptimizer
from netbuilder.training import TrainedNet

pytestmark = pytest.mark.usefixtures("reference_engine")
SIZES = [(1, 1), (2, 2), (7, 5), (3, 3), (1, 8), (4, 23)]
BODIES = {
    "products": lambda x: (x @ x.T).reshape(-1) / x.size,
    "roots": lambda x: x.mean(1) * x.shape[1] ** -0.5 + (x.shape[0] + 1) // 2,
    "clipped": lambda x: x[:, :4].mean(1) + x[:, -3:].sum(1) + x[:, ::-2].sum(1) + x[:, -1],
    "shifted": lambda x: g.pad(x[:, 1:] - x[:, :-1], [(0, 0), (1, 0), (0, 0)]),
    "shape": lambda x: g.constant(x.shape, np.float32) + x.sum(),
    "branching": lambda x: x + 1 if x.shape[1] > 4 else x - 1,
    "grouped": lambda x: x.reshape(-1, 7, *x.shape[1:]).sum(1),
    "limited": lambda x: x + g.constant(np.arange(16, dtype="f"))[: x.shape[1]],
    "counting": lambda x: x * len(range(x.shape[1])),
}


@operator("OfSizes")
def of_sizes(x, *, body: str):
    return BODIES[body](x)


def _exported(net, folder, output, shapes):
    export_onnx(net, folder / "net.onnx", [output], shapes=shapes)
    onnx.checker.check_model(folder / "net.onnx", full_check=True)
    return onnxruntime.InferenceSession(folder / "net.onnx")


def _assert_same(net, session, output, batches):
    for batch in batches:
        theirs, ours = session.run(None, batch)[0], net.predict(batch, output)
        assert (theirs.shape, theirs.dtype) == (ours.shape, ours.dtype)
        np.testing.assert_allclose(theirs, ours, atol=1e-5)


def _rows(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def _net_of(body):
    return TrainedNet([core.CreateOperator("OfSizes", "x", "y", body=body)], {})


@pytest.mark.parametrize("body", ["products", "roots", "clipped", "shifted", "shape"])
def test_expressions_of_sizes(body, tmp_path):
    session = _exported(net := _net_of(body), tmp_path, "y", {"x": (None, "time", 3)})
    _assert_same(net, session, "y", [{"x": _rows(*sizes, 3)} for sizes in SIZES])


@pytest.mark.parametrize("kind", ["MaxPool", "AveragePool", "LpPool"])
@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
def test_global_pooling_over_free_sizes(kind, order, tmp_path):
    net = TrainedNet([core.CreateOperator(kind, "x", "y", global_pooling=True, order=order)], {})
    session = _exported(net, tmp_path, "y", {"x": (None, "a", "b", "c")})
    _assert_same(net, session, "y", [{"x": _rows(*shape)} for shape in [(2, 3, 4, 5), (1, 7, 1, 2)]])


def test_the_file_refuses_sizes_that_take_another_branch(tmp_path):
    session = _exported(net := _net_of("branching"), tmp_path, "y", {"x": (None, "time")})
    _assert_same(net, session, "y", [{"x": _rows(2, 5)}])
    with pytest.raises(Exception, match=r"exported for \(time > 4"):
        session.run(None, {"x": _rows(2, 4)})


def test_an_operator_that_needs_a_plain_number_is_named(tmp_path):
    with pytest.raises(NetBuilderError, match=r"OfSizes.*'time' is free.*shapes="):
        _exported(_net_of("counting"), tmp_path, "y", {"x": (None, "time")})


@pytest.mark.parametrize(("body", "shapes"), [("grouped", [(7, 3), (21, 1)]), ("limited", [(1, 1), (5, 16), (13, 13)])])
def test_a_net_that_takes_only_some_sizes_needs_no_data(body, shapes, tmp_path):
    session = _exported(net := _net_of(body), tmp_path, "y", {"x": (None, "time")})
    _assert_same(net, session, "y", [{"x": _rows(*shape)} for shape in shapes])


def _lenet(model, channels, order):
    x = brew.max_pool(
        model, brew.conv(model, "x", "a", channels, 4, 5, order=order), "b", kernel=2, stride=2, order=order
    )
    x = brew.max_pool(model, brew.conv(model, x, "c", 4, 2, 5, order=order), "d", kernel=2, stride=2, order=order)
    return brew.fc(model, x, "y", 2 * 4 * 4, 3)


@pytest.mark.filterwarnings("ignore:The input 'x' was never given")
@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (lambda m: brew.fc(m, brew.relu(m, "x", "a"), "y", 1, 3), [[1]]),
        (lambda m: brew.fc(m, "x", "y", 2, 3), [[2]]),
        (lambda m: brew.fc(m, m.net.Add(["x", "z"], "a"), "y", 1500, 3), [[1500], [1500]]),
        (lambda m: _lenet(m, 1, "NCHW"), [[1, None, None]]),
        (lambda m: _lenet(m, 3, "NHWC"), [[28, 28, 3]]),
        (lambda m: brew.fc(m, brew.embedding(m, "x", "a", 9, 4), "y", 4, 3), [[]]),
        (lambda m: brew.fc(m, brew.embedding(m, "x", "a", 9, 4), "y", 20, 3), [[5]]),
        (lambda m: brew.fc(m, brew.embedding(m, "x", "a", 9, 4).mean(1), "y", 4, 3), [["x_1"]]),
    ],
)
def test_the_layers_tell_the_shapes_of_inputs_that_were_never_given(record, expected, tmp_path):
    model = ModelHelper("net")
    session = _exported(_trainer(model, record(model)), tmp_path, "y", None)
    assert [x.shape for x in session.get_inputs()] == [["batch", *sizes] for sizes in expected]


def _trainer(model, y):
    return Trainer(model, model.net.AveragedLoss(y, "loss"), optimizer=AdamOptimizer(0.01), seed=0)


def test_attention(tmp_path):
    model = ModelHelper("net")
    trainer = _trainer(model, add_block(model, "x", "y", 8, 2))
    session = _exported(trainer, tmp_path, "y", {"x": (None, "time", 8)})
    assert session.get_outputs()[0].shape == ["batch", "time", 8]
    _assert_same(trainer, session, "y", [{"x": _rows(*sizes, 8)} for sizes in SIZES])


def test_an_lstm_with_lengths(tmp_path):
    model = ModelHelper("net")
    steps = model.net.Transpose("x", "steps", axes=[1, 0, 2])
    last = rnn_cell.LSTM(model, steps, "lengths", None, dim_in=3, dim_out=[8, 8], scope="lstm")[1]
    trainer = _trainer(model, brew.fc(model, model.net.Squeeze(last, dims=[0]), "y", 8, 2))
    batches = [{"x": _rows(b, t, 3), "lengths": np.arange(b, dtype=np.int32) % (t + 1)} for b, t in SIZES]
    trainer.step(batches[0])
    _assert_same(trainer, _exported(trainer, tmp_path, "y", {"x": (None, "time", 3)}), "y", batches)


def test_images_of_any_height_and_width(tmp_path):
    model = ModelHelper("net")
    hidden = brew.average_pool(model, brew.conv(model, "x", "conv", 2, 3, 3, pad=1), "pool", kernel=2, stride=2, pad=1)
    trainer = _trainer(model, model.net.ResizeNearest(hidden, "y", width_scale=2.0, height_scale=3.0))
    session = _exported(trainer, tmp_path, "y", {"x": (None, 2, "height", "width")})
    _assert_same(trainer, session, "y", [{"x": _rows(2, 2, *sizes)} for sizes in SIZES])


def test_an_imported_net_that_slices_a_table_of_positions(tmp_path):
    arrays = {"words": _rows(50, 8), "places": _rows(40, 8), "position_ids": np.arange(40)[None]}
    arrays |= {"zero": np.array([0]), "one": np.array([1])}
    nodes = [
        helper.make_node("Shape", ["ids"], ["shape"]),
        helper.make_node("Gather", ["shape", "one"], ["length"]),
        helper.make_node("Slice", ["position_ids", "zero", "length", "one"], ["positions"]),
        helper.make_node("Gather", ["words", "ids"], ["by_word"]),
        helper.make_node("Gather", ["places", "positions"], ["by_place"]),
        helper.make_node("Add", ["by_word", "by_place"], ["y"]),
    ]
    given = helper.make_tensor_value_info("ids", TensorProto.INT64, ["batch", "length"])
    result = helper.make_tensor_value_info("y", TensorProto.FLOAT, ["batch", "length", 8])
    graph = helper.make_graph(
        nodes, "net", [given], [result], list(map(numpy_helper.from_array, arrays.values(), arrays))
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)]), tmp_path / "in.onnx")
    trainer = _trainer(import_onnx(tmp_path / "in.onnx"), "y")
    batches = [{"ids": np.random.default_rng(0).integers(50, size=sizes)} for sizes in [*SIZES, (2, 40)]]
    trainer.step(batches[2])
    _assert_same(trainer, _exported(trainer, tmp_path, "y", {"ids": (None, "length")}), "y", batches)
    with pytest.raises(SizeError, match="'ids' has the size 41 along axis 1, but the net takes at most 40"):
        trainer.predict({"ids": np.zeros((2, 41), int)}, "y")


@pytest.mark.parametrize(
    ("kind", "given", "attributes"),
    [
        ("Resize", {"": None, "scales": np.array([1, 1, 2, 1.5], "f")}, {"mode": "linear"}),
        ("Resize", {"": None, "scales": np.array([1, 1, 2, 2], "f")}, {"mode": "nearest"}),
        ("Resize", {"": None, "none": np.zeros(0, "f"), "to": np.array([5, 6])}, {"mode": "cubic", "axes": [2, 3]}),
        ("Pad", {"pads": np.array([0, 0, 1, 2, 0, 0, 2, 1])}, {"mode": "reflect"}),
    ],
)
def test_imported_images_keep_their_sizes_free(kind, given, attributes, tmp_path):
    ends = [helper.make_tensor_value_info(name, TensorProto.FLOAT, [None] * 4) for name in "xy"]
    constants = [numpy_helper.from_array(array, name) for name, array in given.items() if name]
    node = helper.make_node(kind, ["x", *given], ["y"], **attributes)
    graph = helper.make_graph([node], "net", ends[:1], ends[1:], constants)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9), tmp_path / "in.onnx")
    net, session = load_onnx(tmp_path / "in.onnx"), onnxruntime.InferenceSession(tmp_path / "in.onnx")
    _assert_same(net, session, "y", [{"x": _rows(n, 2, n + 4, 2 * n + 3)} for n in (2, 4, 3, 7, 5)])
    assert len(net._state.store.plans) == 2

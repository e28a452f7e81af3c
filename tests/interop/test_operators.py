"""Imported operators against onnxruntime, where the onnx package's cases are too few."""

import itertools

import numpy as np
import pytest

pytest.importorskip("onnxruntime")

import onnx
import onnxruntime
from onnx import helper, numpy_helper

from netbuilder import NetBuilderError, Trainer
from netbuilder.interop import import_onnx, load_onnx
from netbuilder.optimizer import SgdOptimizer

pytestmark = pytest.mark.usefixtures("reference_engine")
RNG = np.random.default_rng(0)


def saved(path, nodes, x, weights, opset=19):
    inputs = [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, x.shape)]
    outputs = [helper.make_empty_tensor_value_info(name) for name in nodes[-1].output]
    arrays = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, "net", inputs, outputs, arrays)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9), path / "net.onnx")
    return path / "net.onnx"


def assert_agrees(path, nodes, x, weights, opset=19):
    path, options = saved(path, nodes, x, weights, opset), onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    wanted = onnxruntime.InferenceSession(path, options).run(None, {"x": x})
    for got, want in zip(load_onnx(path).predict({"x": x}, list(nodes[-1].output)), wanted, strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        np.testing.assert_allclose(got, want, atol=2e-4, err_msg=f"{nodes} {x.shape} {weights}")


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


PLACEMENTS = ["asymmetric", "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners"]
MODES = [{"mode": "linear"}, {"mode": "cubic"}]
MODES += [{"nearest_mode": name} for name in ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")]


@pytest.mark.parametrize("placement", [*PLACEMENTS, "tf_half_pixel_for_nn"])
def test_resize(tmp_path, placement):
    if "half_pixel" in placement:
        pytest.importorskip("onnxruntime", "1.27", "Up to 1.26, onnxruntime picks other nearest pixels at some sizes")
    rng = np.random.default_rng(1)
    for mode, scale in itertools.product(MODES[2 * (placement not in PLACEMENTS) :], (1 / 3, 0.6, 0.7, 1.02, 2, None)):
        x = normal(1, 1, 30, rng.integers(4, 50))
        given = (
            {"scales": np.float32([1, 1, scale, scale])} if scale else {"sizes": np.r_[1, 1, rng.integers(1, 70, 2)]}
        )
        inputs = ["x", "", "scales"] if scale else ["x", "", "", "sizes"]
        if placement not in PLACEMENTS:  # Opset 11 wants an empty tensor where later ones leave an input out.
            inputs, given = [name or "none" for name in inputs], given | {"none": np.float32([])}
        node = helper.make_node("Resize", inputs, ["y"], coordinate_transformation_mode=placement, **mode)
        assert_agrees(tmp_path, [node], x, given, 19 if placement in PLACEMENTS else 11)


@pytest.mark.parametrize(("kind", "opset", "scale"), [("Upsample", 9, 2.5), ("Resize", 10, 0.6), ("Resize", 10, 1.5)])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resize_of_old_opsets(tmp_path, kind, opset, scale, mode):
    node = helper.make_node(kind, ["x", "scales"], ["y"], mode=mode)
    assert_agrees(tmp_path, [node], normal(1, 2, 7, 10), {"scales": np.float32([1, 1, scale, scale])}, opset)


@pytest.mark.parametrize(
    ("kind", "gates", "options"),
    [
        ("LSTM", 4, {}),
        ("LSTM", 4, {"clip": 0.5, "input_forget": 1}),
        ("GRU", 3, {}),
        ("GRU", 3, {"linear_before_reset": 1}),
        ("RNN", 1, {"activations": ["Relu", "Tanh"]}),
    ],
)
def test_recurrent_layers_in_both_directions_with_lengths(tmp_path, kind, gates, options):
    weights = {"w": normal(2, 3 * gates, 5), "r": normal(2, 3 * gates, 3), "b": normal(2, 6 * gates)}
    weights |= {"lengths": np.int32([6, 1, 4, 3]), "h": normal(2, 4, 3)}
    weights |= {"c": normal(2, 4, 3), "p": normal(2, 9)} if kind == "LSTM" else {}
    outputs = ["y", "last", "cell"][: 2 + (kind == "LSTM")]
    node = helper.make_node(kind, ["x", *weights], outputs, direction="bidirectional", hidden_size=3, **options)
    assert_agrees(tmp_path, [node], normal(6, 4, 5), weights)


def test_gradients_pass_computed_statistics_and_a_norm_of_zero(tmp_path):
    nodes = nodes_of("""
        scaled = Mul (x, w)  mean = ReduceMean <keepdims = 0> (scaled, rows)
        centered = BatchNormalization (scaled, w, w, mean, ones)  zero = Sub (scaled, scaled)
        norm = ReduceL2 (zero)  both = Add (centered, norm)  y = ReduceSum <keepdims = 0> (both)""")
    x, weights = normal(5, 3), {"w": normal(3), "rows": np.int64([0]), "ones": np.ones(3, np.float32)}
    trainer = Trainer(import_onnx(saved(tmp_path, nodes, x, weights)), "y", optimizer=SgdOptimizer(0.1))
    np.testing.assert_allclose(trainer.gradients({"x": x})["w"], 5, atol=1e-5)  # Only the bias is left in the sum.


def nodes_of(text):
    return list(onnx.parser.parse_graph(f"net () => () {{ {text} }}").node)


def test_sequences_of_known_length(tmp_path):
    nodes = nodes_of("""
        even = SplitToSequence <axis = 1> (x, three)  rest = SequenceAt (even, back)
        rows = SplitToSequence <axis = 1, keepdims = 0> (x)  row = SequenceAt (rows, three)
        stated = SplitToSequence <axis = 1> (x, sizes)  fewer = SequenceErase (stated, zero)
        more = SequenceInsert (fewer, rest, zero)  joined = ConcatFromSequence <axis = 1> (more)
        total = ReduceSum <keepdims = 0> (joined, one)  pair = SequenceConstruct (row, total)
        y = ConcatFromSequence <axis = -1, new_axis = 1> (pair)""")
    numbers = {"three": 3, "back": -1, "zero": 0, "one": [1], "sizes": [1, 2, 4]}
    assert_agrees(tmp_path, nodes, normal(2, 7), {name: np.array(value, np.int64) for name, value in numbers.items()})


def test_random_operators_have_their_distributions(tmp_path):
    nodes = nodes_of("""
        a = RandomUniformLike <low = 2.0, high = 4.0> (x)  b = RandomNormalLike <mean = -1.0, scale = 3.0> (x)
        c = RandomUniform <shape = [1, 20000]> ()  d = RandomNormal <shape = [1, 20000]> ()  e = Bernoulli (x)
        y = Concat <axis = 0> (a, b, c, d, e)""")
    x = np.full((1, 20000), 0.2, np.float32)
    y = load_onnx(saved(tmp_path, nodes, x, {})).predict({"x": x})
    np.testing.assert_allclose(y.mean(1), [3, -1, 0.5, 0, 0.2], atol=0.07)
    np.testing.assert_allclose(y.std(1), [3**-0.5, 3, 12**-0.5, 1, 0.4], rtol=0.03)
    assert abs(np.corrcoef(y) - np.eye(5)).max() < 0.03


def test_what_cannot_run_is_refused_at_once_and_together(tmp_path):
    nodes = nodes_of("""
        a = Resize <mode = "area"> (x, , x)  b = ScatterND <reduction = "mul"> (a, x, x)
        c = GRU <activations = ["Elu", "Tanh"]> (b, x, x)  s = SplitToSequence (c)  y = SequenceAt (s, x)""")
    message = "GRU with activations='Elu', Resize with mode='area', ScatterND with reduction='mul', SequenceAt with a"
    with pytest.raises(NetBuilderError, match=message):
        load_onnx(saved(tmp_path, nodes, normal(2), {}))

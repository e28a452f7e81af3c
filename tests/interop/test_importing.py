"""Importing whole models: tags, training, and files that are damaged or hostile."""

import subprocess
import sys

import numpy as np
import pytest

pytest.importorskip("onnx")

import onnx
from onnx import TensorProto, numpy_helper
from onnx.reference import ReferenceEvaluator

from netbuilder import NetBuilderError, Trainer, UseOptimizer
from netbuilder.errors import MemoryLimitError
from netbuilder.interop import import_onnx, load_onnx
from netbuilder.optimizer import AdamOptimizer, Frozen, SgdOptimizer


def model_of(text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def classifier():
    rng = np.random.default_rng(0)
    shapes = {"filters": (4, 2, 3, 3), "scale": (4,), "shift": (4,), "mean": (4,), "variance": (4,), "table": (9, 4)}
    shapes |= {"mixer": (4, 4), "offset": (4,), "w": (3, 8), "b": (3,)}
    weights = {name: rng.uniform(0.1, 0.5, shape).astype(np.float32) for name, shape in shapes.items()}
    text = """net (float[n, 2, 5, 5] image, int64[n] word) => (float[n, 3] logits) {
        conv = Conv <pads = [1, 0, 1, 0], strides = [2, 1]> (image, filters)
        norm = BatchNormalization (conv, scale, shift, mean, variance)
        pool = GlobalAveragePool (norm)
        rows = Shape <end = 1> (pool)
        rest = Constant <value_ints = [-1]> ()
        sizes = Concat <axis = 0> (rows, rest)
        flat = Reshape (pool, sizes)
        embedded = Gather (table, word)
        turned = Transpose (mixer)
        mixed = MatMul (embedded, turned)
        moved = Add (offset, mixed)
        top = Constant <value = float {6}> ()
        clipped = Clip (moved, , top)
        joined = Concat <axis = 1> (flat, clipped)
        logits = Gemm <transB = 1> (joined, w, b)
    }"""
    data = {"image": rng.standard_normal((6, 2, 5, 5), np.float32), "word": rng.integers(-9, 9, 6)}
    return model_of(text, **weights), data


@pytest.fixture
def path(tmp_path):
    onnx.save(classifier()[0], tmp_path / "net.onnx")
    return tmp_path / "net.onnx"


def trainer_of(model, **options):
    return Trainer(model, model.net.SoftmaxWithLoss(["logits", "label"], ["softmax", "loss"])[1], seed=0, **options)


def labelled():
    return {**classifier()[1], "label": np.arange(6) % 3}


def test_it_predicts_as_onnx_does(path, engine):
    proto, data = classifier()
    (want,) = ReferenceEvaluator(proto).run(None, data)
    np.testing.assert_allclose(load_onnx(path).predict(data), want, rtol=1e-5)


def test_data_is_taken_in_the_files_types(tmp_path, reference_engine):
    onnx.save(model_of("net (float[n] x) => (float[n] y) { y = Mul (x, w) }", w=np.float32(0.5)), tmp_path / "net.onnx")
    assert load_onnx(tmp_path / "net.onnx").predict({"x": np.uint8([3])}) == [1.5]


def test_the_open_contexts_apply_by_tag(path):
    with UseOptimizer(
        {"DEFAULT": Frozen(), "BIAS": SgdOptimizer(0.1), "EMBEDDING": AdamOptimizer(0.1), "NORM": Frozen()}
    ):
        trainer = trainer_of(import_onnx(path, tags={"b": None}))
    before = trainer.get_params()
    trainer.fit(labelled(), batch_size=4, epochs=2)
    assert {name for name, array in trainer.get_params().items() if (array != before[name]).any()} == {
        "offset",
        "table",
    }
    assert set(before) == {"filters", "scale", "shift", "mean", "variance", "table", "mixer", "offset", "w"}


@pytest.mark.parametrize("train_batch_norm", [False, True])
def test_gradients_match_finite_differences(path, train_batch_norm):
    trainer = trainer_of(import_onnx(path, train_batch_norm=train_batch_norm), optimizer=SgdOptimizer(0.1))
    start, data, rng = trainer.get_params(), labelled(), np.random.default_rng(1)
    gradients = trainer.gradients(data)
    assert len(gradients) == 8
    for name, gradient in gradients.items():
        direction, losses = rng.standard_normal(gradient.shape), []
        for h in (1e-2, -1e-2):
            trainer.set_params({**start, name: start[name] + h * direction})
            losses.append(trainer.step(data))
        assert (gradient * direction).sum() == pytest.approx((losses[0] - losses[1]) / 2e-2, rel=0.02, abs=1e-4), name
    assert (trainer.get_params()["mean"] != start["mean"]).any() == train_batch_norm


def test_a_checkpoint_of_it_opens_without_onnx(path, tmp_path):
    trainer, data = trainer_of(import_onnx(path), optimizer=SgdOptimizer(0.1)), classifier()[1]
    trainer.save(tmp_path / "saved")
    np.savez(tmp_path / "data.npz", **data)
    script = """
import sys, numpy, netbuilder
print(netbuilder.load(sys.argv[1] + "/saved").predict(dict(numpy.load(sys.argv[1] + "/data.npz")), "logits").sum())
assert "onnx" not in sys.modules"""
    printed = subprocess.run(
        [sys.executable, "-c", script, tmp_path], capture_output=True, text=True, check=True
    ).stdout
    assert float(printed) == pytest.approx(trainer.predict(data, "logits").sum())


def test_one_error_lists_all_that_is_missing(tmp_path):
    text = """net (float[2, 2] x, string[1] s) => (float y) {
        a = Det (x)  b = my.Thing (a)  c = Relu <odd = 1> (b)  y = NonZero (c)
    }"""
    onnx.save(model_of(text), tmp_path / "net.onnx")
    with pytest.raises(NetBuilderError, match=r"Det, NonZero, Relu with odd, my.Thing, the input 's' of type STRING"):
        import_onnx(tmp_path / "net.onnx")


def test_a_cut_or_foreign_file_is_refused_by_name(path):
    whole = path.read_bytes()
    for content in [*(whole[:end] for end in range(0, len(whole), 37)), whole[:-6], b"name,age\nAda,36\n"]:
        path.write_bytes(content)
        with pytest.raises(NetBuilderError, match=r"net\.onnx"):
            import_onnx(path)


@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_gives_a_result_or_our_error(path, reference_engine):
    whole, rng, refused = path.read_bytes(), np.random.default_rng(0), 0
    for _ in range(300):
        damaged = bytearray(whole)
        damaged[rng.integers(min(len(whole), 900))] = rng.integers(256)
        path.write_bytes(damaged)
        try:
            load_onnx(path).predict(classifier()[1])
        except NetBuilderError:
            refused += 1
    assert 0 < refused < 300


def test_weights_may_lie_beside_the_model_but_not_elsewhere(tmp_path):
    (tmp_path / "model").mkdir()
    path, (proto, data) = tmp_path / "model" / "net.onnx", classifier()
    (want,) = ReferenceEvaluator(proto).run(None, data)
    onnx.save(proto, path, save_as_external_data=True, location="weights", size_threshold=0)
    np.testing.assert_allclose(load_onnx(path).predict(data), want, rtol=1e-5)

    (tmp_path / "model" / "weights").rename(tmp_path / "secret")
    (tmp_path / "model" / "link").symlink_to(tmp_path / "secret")
    for location in ("../secret", str(tmp_path / "secret"), "link"):
        for tensor in proto.graph.initializer:
            tensor.external_data[0].value = location
        path.write_bytes(proto.SerializeToString())
        with pytest.raises(NetBuilderError, match="no file in that folder"):
            import_onnx(path)


def test_a_small_file_cannot_ask_for_huge_arrays(tmp_path):
    claims = model_of("net (float[1] x) => (float[1] y) { y = Add (x, w) }")
    claims.graph.initializer.append(TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[2**22, 2**22]))
    fills = model_of(
        "net (float[1] x) => (float y) { big = ConstantOfShape (s) y = Add (x, big) }", s=np.int64([2**22] * 2)
    )
    for proto in (claims, fills):
        (tmp_path / "net.onnx").write_bytes(proto.SerializeToString())
        with pytest.raises(MemoryLimitError, match="TiB"):
            load_onnx(tmp_path / "net.onnx").predict({"x": np.ones(1, np.float32)})


def test_links_into_one_folder_load_as_in_hugging_faces_cache(tmp_path, reference_engine):
    (proto, data), blobs, snapshot = classifier(), tmp_path / "blobs", tmp_path / "snapshots" / "main"
    (want,) = ReferenceEvaluator(proto).run(None, data)
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    onnx.save(proto, snapshot / "net.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    for number, name in enumerate(["net.onnx", "weights"]):
        (snapshot / name).rename(blobs / str(number))
        (snapshot / name).symlink_to(f"../../blobs/{number}")
    np.testing.assert_allclose(load_onnx(snapshot / "net.onnx").predict(data), want, rtol=1e-5)


def test_masks_and_factors_stay_constant_and_the_summary_says_so(tmp_path):
    text = """net (float[n, 3, 4] x) => (float[n, 4, 4] y) {
        wide = Shape <end = 1> (x)  rest = Constant <value_ints = [1, 1]> ()  sizes = Concat <axis = 0> (wide, rest)
        tokens = Expand (token, sizes)  joined = Concat <axis = 1> (tokens, x)  scores = MatMul (joined, w)
        scaled = Mul (scores, factor)  hidden = Add (scaled, causal)  kept = Mul (hidden, band)  y = Add (kept, old)
    }"""
    rng, ones = np.random.default_rng(0), np.ones((4, 4))
    weights = {"token": np.zeros((1, 1, 4)), "w": rng.normal(size=(4, 4)), "factor": [0.5], "band": np.tril(ones)}
    weights |= {"causal": np.triu(ones * -np.inf, 1), "old": np.triu(ones * -1e4, 1)}
    onnx.save(model_of(text, **{name: np.float32(x) for name, x in weights.items()}), tmp_path / "net.onnx")
    model = import_onnx(tmp_path / "net.onnx")
    assert model.params == ["token", "w"]
    constant = [line.split()[0] for line in model.summary().splitlines() if "(constant)" in line]
    assert constant == ["factor", "band", "causal", "old"]
    model = import_onnx(tmp_path / "net.onnx", tags={"*": "ALL", "fact*": "SCALE", "w": None})
    assert {name: info.tags for name, info in model.parameter_infos().items()} == {
        "token": ("ALL",),
        "factor": ("SCALE",),
    }
    with pytest.raises(NetBuilderError, match=r"no float weight 'tokem'. Did you mean 'token'"):
        import_onnx(tmp_path / "net.onnx", tags={"tokem": "ALL"})


def test_pytorchs_notes_say_what_the_parameters_are(tmp_path):
    """As its exporter leaves a module with two new norms, a class token, a buffer and a tied head."""
    text = """net (float[2, 3, 4] x) => (float[2, 4, 5] y) {
        joined = Concat <axis = 1> (expand, x)  moved = Add (joined, table)  looked = Gather (words, ids)
        a = LayerNormalization (moved, first)  b = LayerNormalization (a, first)  y = MatMul (b, val_1)
    }"""
    rng = np.random.default_rng(0)
    words, table = rng.standard_normal((5, 4), np.float32), rng.standard_normal((4, 4), np.float32)
    weights = {"expand": np.ones((2, 1, 4), np.float32), "first": np.ones(4, np.float32), "ids": np.int64([1])}
    proto = model_of(text, words=words, val_1=words.T, table=table, **weights)
    held = [f"p_{name}: PARAMETER target='{name}'" for name in ("token", "first", "second", "words")]
    signature = "\n".join([*held, "b_table: BUFFER target='table'"])
    proto.graph.metadata_props.add(key="pkg.torch.export.ExportedProgram.graph_signature", value=signature)
    for name, origin in (("expand", "token"), ("val_1", "words")):
        notes = proto.graph.value_info.add(name=name).metadata_props
        notes.add(key="pkg.onnxscript.optimizer.folded_from", value=repr([origin]))
    for node, name in zip(proto.graph.node[3:5], ("first", "second"), strict=True):
        node.metadata_props.add(key="pkg.torch.onnx.fx_node", value=f"layer_norm(args = (%add, [4], %p_{name}))")
    onnx.save(proto, tmp_path / "net.onnx")
    shapes = {name: info.shape for name, info in import_onnx(tmp_path / "net.onnx").parameter_infos().items()}
    assert shapes == {"words": (5, 4), "first": (4,), "second": (4,), "token": (1, 1, 4)}

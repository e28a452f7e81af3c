"""Writes the files of this folder with real Caffe2 (PyTorch 1.10.2): `python record.py`.

`python record.py FOLDER` does the opposite: it runs the files that `test_caffe2_files.py` wrote there with netbuilder.
"""

import json
import os
import sys

import numpy as np
from caffe2.proto import caffe2_pb2
from caffe2.python import brew, core, model_helper, utils, workspace
from caffe2.python.predictor import mobile_exporter, predictor_exporter

TYPES = ["bool", "int8", "uint8", "int16", "uint16", "int32", "int64", "float16", "float32", "float64"]

# Nets as (type, inputs, outputs), and their losses.
GRADIENT_CASES = [
    ([("Sum", "a b", "c"), ("Relu", "a", "d"), ("Sum", "c d a", "e")], "e"),
    ([("Sum", "a a", "e")], "e"),
    ([("Mul", "a a", "e")], "e"),
    ([("Relu", "x", "a"), ("Relu", "a", "b")], "a b"),
    ([("FC", "x w b", "h"), ("Relu", "h", "h"), ("SoftmaxWithLoss", "h label", "p loss")], "loss"),
    ([("Gather", "w i", "e")], "e"),
    ([("SparseLengthsSum", "w i n", "e")], "e"),
    ([("Gather", "w i", "a"), ("SparseLengthsSum", "w j n", "b"), ("Add", "a b", "e")], "e"),
    ([("Tanh", "x", "a"), ("StopGradient", "a", "a"), ("Add", "a y", "e")], "e"),
]


def gradient_names():
    for operators, losses in GRADIENT_CASES:
        net = core.Net("case")
        for kind, inputs, outputs in operators:
            getattr(net, kind)(inputs.split(), outputs.split())
        found = net.AddGradientOperators(losses.split())
        names = {str(k): [*map(str, v)] if isinstance(v, tuple) else str(v) for k, v in found.items()}
        yield {"operators": operators, "losses": losses.split(), "gradients": names}


def record():
    rng = np.random.RandomState(0)
    model = model_helper.ModelHelper("small")
    x = brew.conv(model, "data", "conv", 2, 3, kernel=3, pad=1)
    x = brew.relu(model, brew.spatial_bn(model, x, "bn", 3, is_test=True), "relu")
    x = brew.max_pool(model, x, "pool", kernel=2, stride=2)
    brew.softmax(model, brew.fc(model, x, "fc", 12, 4), "prob")
    workspace.RunNetOnce(model.param_init_net)
    params = model.GetAllParams()
    for name in params:
        workspace.FeedBlob(
            name, rng.uniform(0.1 if "riv" in str(name) else -1, 1, workspace.blobs[name].shape).astype("f")
        )
    data = rng.randn(5, 2, 4, 4).astype("f")
    workspace.FeedBlob("data", data)
    workspace.RunNetOnce(model.net)
    np.savez("expected.npz", data=data, prob=workspace.FetchBlob("prob"))
    for name, net in zip(["init_net", "predict_net"], mobile_exporter.Export(workspace, model.net, params)):  # noqa: B905
        with open(name + ".pb", "wb") as binary, open(name + ".pbtxt", "w") as text:
            binary.write(net.SerializeToString())
            text.write(str(net))
    meta = predictor_exporter.PredictorExportMeta(model.net.Proto(), params, ["data"], ["prob"])
    predictor_exporter.save_to_db("minidb", "predictor.minidb", meta)

    for dtype in TYPES:
        workspace.FeedBlob(dtype, np.arange(10).reshape(2, 5).astype(dtype))
    workspace.FeedBlob("strings", np.array([b"a", b"\xff\0"], object))
    save = core.CreateOperator("Save", [*TYPES, "strings"], [], db="blobs.minidb", db_type="minidb", chunk_size=4)
    workspace.RunOperatorOnce(save)

    database = workspace.C.create_db("minidb", "samples.minidb", workspace.C.Mode.new)
    transaction = database.new_transaction()
    for row in range(3):
        tensors = [np.full((1, 2), row, "f"), np.array(row, "i")]
        sample = caffe2_pb2.TensorProtos(protos=[utils.NumpyArrayToCaffe2Tensor(tensor) for tensor in tensors])
        transaction.put(str(row), sample.SerializeToString())
    del transaction, database
    with open("gradient_names.json", "w") as file:
        file.write("[\n" + ",\n".join(map(json.dumps, gradient_names())) + "\n]\n")


def check():
    expected = np.load("expected.npz")
    with open("init_net.pb", "rb") as init, open("predict_net.pb", "rb") as predict:
        (prob,) = workspace.Predictor(init.read(), predict.read()).run([expected["data"]])
    np.testing.assert_allclose(prob, expected["prob"], atol=1e-6)
    net = predictor_exporter.prepare_prediction_net("predictor.minidb", "minidb")
    workspace.FeedBlob("data", expected["data"])
    workspace.RunNet(net)
    np.testing.assert_allclose(workspace.FetchBlob("prob"), expected["prob"], atol=1e-6)
    workspace.RunOperatorOnce(core.CreateOperator("Load", [], TYPES, db="blobs.minidb", db_type="minidb"))
    for dtype in TYPES:
        assert workspace.FetchBlob(dtype).dtype == dtype
        np.testing.assert_array_equal(workspace.FetchBlob(dtype), np.arange(10).reshape(2, 5).astype(dtype))
    print("Caffe2 reads these files, and gets the same numbers.")


if __name__ == "__main__":
    os.chdir(sys.argv[1] if sys.argv[1:] else os.path.dirname(os.path.abspath(__file__)))
    check() if sys.argv[1:] else record()

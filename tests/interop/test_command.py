import json

import numpy as np
import pytest

pytest.importorskip("onnxruntime")

import onnxruntime

import netbuilder
from netbuilder import ModelHelper, brew, workspace
from netbuilder.cli import main
from netbuilder.predictor import mobile_exporter, write_net


@pytest.fixture
def caffe2_files(tmp_path, monkeypatch):
    """A small convolutional net as Caffe2's two files, with an input and its output."""
    monkeypatch.chdir(tmp_path)
    workspace.ResetWorkspace()
    model = ModelHelper("lenet")
    features = brew.max_pool(model, brew.conv(model, "data", "conv", 1, 4, 5), "pool", kernel=2, stride=2)
    brew.softmax(model, brew.fc(model, brew.relu(model, features, features), "fc", 4 * 5 * 5, 3), "softmax")
    x = np.random.default_rng(0).standard_normal((3, 1, 14, 14), np.float32)
    workspace.FeedBlob("data", x)
    workspace.RunNetOnce(model.param_init_net)
    workspace.RunNetOnce(model.net)
    for net, name in zip(
        mobile_exporter.Export(workspace, model.net, model.params), ("init.pb", "predict.pb"), strict=True
    ):
        write_net(net, name)
    return x, workspace.FetchBlob("softmax")


def test_from_caffe2_to_onnx_and_on_to_our_own_file(caffe2_files, capsys):
    x, want = caffe2_files
    assert main(["convert", "init.pb", "predict.pb", "--out", "net.onnx", "--shape", "data=n,1,14,14", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["path"] == "net.onnx"
    np.testing.assert_allclose(onnxruntime.InferenceSession("net.onnx").run(None, {"data": x})[0], want, atol=1e-6)

    assert main(["convert", "net.onnx", "--out", "net.safetensors"]) == 0
    np.testing.assert_allclose(netbuilder.load("net.safetensors").predict({"data": x}), want, atol=1e-6)
    assert main(["export", "net.safetensors", "--out", "again.onnx"]) == 0

    np.save("x.npy", x)
    capsys.readouterr()
    assert main(["predict", "again.onnx", "x.npy"]) == 0
    np.testing.assert_allclose(np.loadtxt(capsys.readouterr().out.splitlines()[1:], delimiter=","), want, atol=1e-6)


def test_a_net_of_plain_layers_needs_no_shape(caffe2_files):
    x, want = caffe2_files
    assert main(["convert", "init.pb", "predict.pb", "--out", "net.onnx"]) == 0
    np.testing.assert_allclose(onnxruntime.InferenceSession("net.onnx").run(None, {"data": x})[0], want, atol=1e-6)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--out", "init.pb"], "init.pb"),
        (["--out", "net.tflite"], "writes no .tflite files"),
        (["--out", "net.onnx", "--shape", "data=1x2"], "1x2"),
        (["--out", "net.safetensors", "--shape", "data=1"], "--shape is for ONNX"),
    ],
)
def test_mistakes_are_named(caffe2_files, capsys, words, message):
    assert main(["convert", "init.pb", "predict.pb", *words]) != 0
    assert message in capsys.readouterr().err

"""Calls of helpers and ready-made nets, and what they record.

The same calls run on netbuilder in the tests and on real Caffe2 to record the expected operators::

    /path/to/caffe2/python tests/support/model_cases.py
"""

from __future__ import annotations

import gzip
import importlib
import json
import pathlib

RECORDED = pathlib.Path(__file__).parent.parent / "brew" / "caffe2_nets.json.gz"

_HINTS = {"use_cudnn", "cudnn_exhaustive_search", "exhaustive_search", "ws_nbytes_limit"}
_READ_ORDER = {"Conv", "ConvTranspose", "MaxPool", "AveragePool", "SpatialBN", "InstanceNorm", "LRN", "Concat"}

_CALLS = """
brew.fc(m, "x", "y", 3, 4, axis=2, weight_init=("GaussianFill", {"std": 0.5}))
brew.fc(m, brew.fc(m, "x", "y", 3, 3), "y", 3, 3)
brew.elementwise_linear(m, "x", "y", 4)
brew.conv(m, "x", "y", 4, 6, 3, pad=1, group=2)
brew.conv(m, "x", "y", 4, 6, [3, 2], no_bias=True, stride=2)
brew.conv_transpose(m, "x", "y", 4, 6, 3, stride=2)
brew.conv_nd(m, "x", "y", 4, 6, [3, 2, 2], order="NCHW")
brew.group_conv(m, "x", "y", 4, 6, 3, group=2)
brew.max_pool(m, "x", "y", kernel=2, stride=2)
brew.average_pool(m, "x", "y", kernel=3, pad=1)
brew.spatial_bn(m, "x", "y", 3, is_test=0, epsilon=0.5, init_scale=2.0)
brew.spatial_bn(m, "x", "y", 3, is_test=1)
brew.spatial_gn(m, "x", "y", 4, group=2)
brew.instance_norm(m, "x", "y", 3)
brew.layer_norm(m, "x", "y", [4, 5], axis=2, initial_scale=2.0)
brew.lrn(m, "x", "y", size=3)
brew.dropout(m, "x", "y", ratio=0.25, is_test=0)
brew.tanh(m, brew.relu(m, brew.prelu(m, "x", "p", 3), "r"), "y")
brew.softmax(m, "x", "y", axis=2)
brew.concat(m, ["a", "b"], "y")
brew.concat(m, ["a", "b"], "y", axis=2)
brew.transpose(m, brew.sum(m, ["a", brew.sub(m, ["a", "b"], "d")], "s"), "y", axes=[1, 0])
brew.arg_min(m, brew.reduce_sum(m, "x", "s", axes=[1]), "y")
brew.batch_mat_mul(m, [brew.mat_mul(m, ["a", "b"], "p"), "b"], "y", trans_b=1)
brew.iter(m, "y")
"""
_NETS = """
resnet.create_resnet_32x32(m, "data", 3, 1, 10)
resnet.create_resnet50(m, "data", 3, 10, label="label")
resnet.create_resnext(m, "data", 1, 10, 18, 1, 64, is_test=True, conv1_kernel=3, conv1_stride=1)
resnet.create_resnext(m, "data", 3, 10, 34, 2, 4, no_loss=True, bn_epsilon=0.5, bn_momentum=0.25)
"""
CASES = [
    *(f"{setting}: {call}" for call in _CALLS.strip().splitlines() for setting in ("plain", "NHWC in a scope")),
    *(f"plain: {call}" for call in _NETS.strip().splitlines()),
]


def _describe(op) -> list:
    arguments = {}
    for arg in op.arg:
        if arg.name not in _HINTS and (arg.name != "order" or op.type in _READ_ORDER):
            single = [getattr(arg, field) for field in ("f", "i", "s") if arg.HasField(field)]
            values = [*single, *arg.ints, *arg.floats]
            arguments[arg.name] = [value.decode() if isinstance(value, bytes) else f"{value:.6g}" for value in values]
    if arguments.get("global_pooling"):
        arguments = {name: value for name, value in arguments.items() if name not in ("kernel", "stride")}
    return [op.type, list(op.input), list(op.output), arguments]


def run(package: str, case: str) -> dict:
    """The operators and the lists of parameters that a case records."""
    names = {"brew": "brew", "core": "core", "model_helper": "model_helper", "resnet": "models.resnet"}
    modules = {name: importlib.import_module(f"{package}.{path}") for name, path in names.items()}
    setting, call = case.split(": ", 1)
    model = modules["model_helper"].ModelHelper("m", arg_scope={"order": "NCHW" if setting == "plain" else "NHWC"})
    with modules["core"].NameScope("" if setting == "plain" else "scope"):
        result = eval(call, {**modules, "m": model})
    lists = {name: getattr(model, name) for name in ("params", "weights", "biases")}
    lists.update(computed=model.GetComputedParams(), result=result if isinstance(result, tuple) else [result])
    return {
        "init": [_describe(op) for op in model.param_init_net.Proto().op],
        "net": [_describe(op) for op in model.net.Proto().op],
        **{name: [str(blob) for blob in blobs] for name, blobs in lists.items()},
    }


if __name__ == "__main__":
    RECORDED.write_bytes(
        gzip.compress(json.dumps({case: run("caffe2.python", case) for case in CASES}).encode(), mtime=0)
    )

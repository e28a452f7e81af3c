"""Recurrent layers, and their parameters, outputs and gradients.

The same calls run on netbuilder in the tests, and on real Caffe2 to record what is expected::

    /path/to/caffe2/python tests/support/recurrent_cases.py
"""

from __future__ import annotations

import gzip
import importlib
import json
import pathlib
import zlib

import numpy as np

RECORDED = pathlib.Path(__file__).parent.parent / "rnn_cell" / "caffe2_results.json.gz"
STEPS, ROWS, INPUTS = 4, 3, 2

# In front of each call: the places of the results that get a gradient. Caffe2 has to be told them too.
# Its gradient through a residual layer that feeds another layer is wrong, so those cases have none.
CASES = """
0: rnn.LSTM(m, x, lengths, [h, c], 2, 3, "s")
0 1 2 3: rnn.LSTM(m, x, lengths, [h, c], 2, 3, "s", outputs_with_grads=[0, 1, 2, 3], forget_bias=1.5)
1: rnn.LSTM(m, x, lengths, [h, c], 2, 3, "s", outputs_with_grads=[1], drop_states=True, memory_optimization=True)
0: rnn.LSTM(m, x, None, [flat, vector], 2, 3)
0: rnn.LSTM(m, x, lengths, None, 2, 3, "s")
0: rnn.LSTM(m, x, lengths, None, 2, [4, 3, 2], "s")
4: rnn.LSTM(m, x, None, [h, c, flat, vector], 2, [3, 3], return_last_layer_only=False)
0: rnn.LSTM(m, x, lengths, [h, c], 2, 3, "s", static_rnn_unroll_size=4)
0: rnn.MILSTM(m, x, lengths, [h, c], 2, 3, "s", forget_bias=-0.5)
0: rnn.LayerNormLSTM(m, x, lengths, [h, c], 2, 3, "s")
0: rnn.LayerNormMILSTM(m, x, lengths, [h, c], 2, 3, "s")
0: rnn.BasicRNN(m, x, None, [h], 2, 3, "s", activation="relu")
: rnn.BasicRNN(m, x, lengths, [h], 2, 3, "s", activation="tanh", forward_only=True)
: rnn.BasicRNN(m, x, lengths, [flat], 2, 3, "s", activation="tanh", forward_only=True, drop_states=True)
0: gru.GRU(m, x, lengths, [h], 2, 3, "s")
0 1: gru.GRU(m, x, lengths, [h], 2, 3, "s", outputs_with_grads=[0, 1], linear_before_reset=True, drop_states=True)
: gru.GRU(m, x, None, [h, c], 2, [3, 3], "s", forward_only=True, return_last_layer_only=False)
: rnn.MultiRNNCell(cells(3), [1, 2], name="s").apply_over_sequence(m, x, lengths, None, [0, 4, 8])[:1]
0: rnn.MultiRNNCell(cells(3), [2], name="s").apply_over_sequence(m, x, lengths, None, [4, 8])[:1]
: rnn.MultiRNNCell(cells(4), [1, 3], name="s").apply_over_sequence(m, x, lengths, None, [8, 12])[:1]
: rnn.DropoutCell(cells(1)[0], 0.5, is_test=1, name="d").apply_over_sequence(m, x, lengths, [h, c])[:1]
: rnn.DropoutCell(cells(1)[0], 0.5, is_test=0, forward_only=True).apply_over_sequence(m, x, lengths, [h, c])[:1]
0 1: rnn.LSTMCell(3, 3, 0.5, False, name="s").apply(m, c, lengths, (h, c), step)[1]
""".strip().splitlines()


def _values(name: str, shape: tuple[int, ...]) -> np.ndarray:
    return np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape).astype(np.float32)


def run(package: str, case: str) -> dict:
    """The names of the parameters, and the results and gradients by name."""
    core, workspace, helper, rnn, gru = (
        importlib.import_module(f"{package}.{name}")
        for name in ("core", "workspace", "model_helper", "rnn_cell", "gru_cell")
    )
    shapes = {"x": (STEPS, ROWS, INPUTS), "h": (1, ROWS, 3), "c": (1, ROWS, 3), "flat": (ROWS, 3), "vector": (3,)}
    feeds = {name: _values(name, shape) for name, shape in shapes.items()}
    feeds.update(lengths=np.array([4, 0, 2], np.int32), step=np.array([2], np.int32))

    def cells(count: int) -> list:
        return [rnn.LSTMCell(3 if i else INPUTS, 3, 0.0, False, name=f"cell{i}") for i in range(count)]

    workspace.ResetWorkspace()
    seeded, call = case.split(": ", 1)
    model = helper.ModelHelper("m")
    blobs = {name: model.net.AddExternalInput(name) for name in feeds}
    with core.NameScope("" if "unroll" in call else "outer"):  # In a scope, Caffe2 garbles the unrolled names.
        results = eval(call, {"rnn": rnn, "gru": gru, "m": model, "cells": cells, **blobs})
    workspace.RunNetOnce(model.param_init_net)
    params = [str(param) for param in model.params]
    first_values = {name: workspace.FetchBlob(name) for name in params}
    feeds.update({name: _values(name, array.shape) for name, array in first_values.items()})
    for name, array in feeds.items():
        workspace.FeedBlob(name, array)
    workspace.RunNetOnce(model.net)
    arrays = {str(blob): workspace.FetchBlob(blob) for blob in results}
    if seeds := {results[int(place)]: model.net.AddExternalInput("seed" + place) for place in seeded.split()}:
        for blob, seed in seeds.items():
            workspace.FeedBlob(seed, _values(str(seed), arrays[str(blob)].shape))
        gradients = model.net.AddGradientOperators(seeds)
        workspace.RunNetOnce(model.net)
        arrays.update({f"d {name}": workspace.FetchBlob(gradients[name]) for name in feeds if name in gradients})
    constants = {name: float(array.flat[0]) for name, array in first_values.items() if np.ptp(array) == 0}
    return {"params": params, "constants": constants, "arrays": {name: x.tolist() for name, x in arrays.items()}}


def record_net_file() -> dict:
    """A net with an LSTM, a loop and a branch in Caffe2's own bytes, with its inputs and its result `y`."""
    from caffe2.python import model_helper, rnn_cell, workspace
    from caffe2.python.net_builder import NetBuilder, ops

    model = model_helper.ModelHelper("file")
    _, last, _, _ = rnn_cell.LSTM(model, "x", None, None, INPUTS, 3, "s")
    with NetBuilder(initial_scope=[last], _use_control_ops=True) as builder:
        y, limit = ops.Copy(last, "y"), ops.Const(5.0)
        with ops.WhileNet():
            with ops.Condition():
                ops.LT([ops.SumSqrElements(y), limit])
            with ops.IfNet(ops.GT([ops.SumSqrElements(y), ops.Const(1.0)])):
                ops.Scale(y, y, scale=-1.1)
            with ops.Else():
                ops.Scale(y, y, scale=2.0)
    net = model.net.AppendNet(builder.get()[0])
    workspace.RunNetOnce(model.param_init_net)
    feeds = {str(name): _values(str(name), workspace.FetchBlob(name).shape) for name in model.params}
    feeds["x"] = _values("x", (STEPS, ROWS, INPUTS))
    for name, array in feeds.items():
        workspace.FeedBlob(name, array)
    workspace.RunNetOnce(net)
    arrays = {name: workspace.FetchBlob(name).tolist() for name in [*feeds, "y"]}
    return {"net": net.Proto().SerializeToString().hex(), "arrays": arrays}


if __name__ == "__main__":
    recorded = json.dumps({**{case: run("caffe2.python", case) for case in CASES}, "file": record_net_file()})
    RECORDED.write_bytes(gzip.compress(recorded.encode(), mtime=0))

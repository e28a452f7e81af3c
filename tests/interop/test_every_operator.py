"""Every case of every compiled operator, exported with its other inputs as weights, and run by onnxruntime."""

import numpy as np
import pytest

pytest.importorskip("onnxruntime")

import onnxruntime

from netbuilder import core
from netbuilder.interop import export_onnx
from netbuilder.ops import lookup
from netbuilder.training import TrainedNet
from tests.support.operator_cases import CASES


def is_data(x):
    return x.dtype == np.float32 and x.size and np.isfinite(x).all()


def is_exportable(case):
    if lookup(case.operator).host or case.random or case.operator.endswith(("Range", "WeightedSample", "Gradient")):
        return False
    return bool(case.output_names) and any(map(is_data, case.inputs()[:1]))


CHOSEN = [case for case in CASES if is_exportable(case)]


@pytest.mark.parametrize("case", CHOSEN, ids=[case.id for case in CHOSEN])
def test_onnxruntime_computes_the_same(case, tmp_path, reference_engine):
    (name, x), *weights = zip(case.input_names, case.inputs(), strict=True)
    operator = core.CreateOperator(case.operator, case.input_names, case.output_names, **case.arguments)
    net, output = TrainedNet([operator], dict(weights)), case.output_names[0]
    export_onnx(net, tmp_path / "net.onnx", output, shapes={name: x.shape})
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(tmp_path / "net.onnx", options)
    (got,) = session.run(None, {value.name: x for value in session.get_inputs()})
    want = net.predict({name: x}, output)
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    np.testing.assert_allclose(got, want, rtol=2e-3, atol=1e-4)

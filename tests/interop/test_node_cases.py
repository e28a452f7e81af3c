"""The cases that the onnx package generates for each operator, for all operators and element types that we claim."""

import warnings
from fnmatch import fnmatch

import numpy as np
import pytest

pytest.importorskip("onnx")

import onnx
from onnx.backend.test.case.node import collect_testcases
from packaging.version import Version

from netbuilder import workspace
from netbuilder.interop import import_onnx, onnx_operators
from netbuilder.ops.onnx.table import ELEMENT_TYPES

IS_OLD = Version(onnx.__version__) < Version("1.24")


def is_claimed(case):
    graph = case.model.graph
    types = [value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)]
    # onnxruntime and PyTorch do not count the overhang of a ceil_mode window as padding. This case does.
    is_disputed = case.name.endswith("dilations_large_count_include_pad_is_1_ceil_mode_is_True")
    # Old versions of these miss the last corner.
    is_disputed |= IS_OLD and fnmatch(case.name, "test_resize_downsample_scales_*_align_corners")
    draws_numpys_numbers = case.name.startswith(("test_training_dropout", "test_bernoulli"))
    draws_numpys_numbers &= "zero_ratio" not in case.name
    is_disputed |= any(a.name == "reduction" and a.s in (b"mul", b"mean") for a in graph.node[0].attribute)
    is_one_node = len(graph.node) == 1 and not graph.node[0].domain
    is_known = is_one_node and graph.node[0].op_type in onnx_operators()
    return is_known and set(types) <= set(ELEMENT_TYPES) and not (draws_numpys_numbers or is_disputed)


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = [case for case in collect_testcases(None) if is_claimed(case)]
    return {name: [case for case in found if case.model.graph.node[0].op_type == name] for name in onnx_operators()}


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def check(case, path):
    onnx.save(case.model, path)
    model = import_onnx(path)
    inputs, outputs = case.data_sets[0]
    workspace.ResetWorkspace()
    for value, array in zip(case.model.graph.input, inputs, strict=True):
        workspace.FeedBlob(value.name, as_array(array))
    workspace.RunNetOnce(model.param_init_net)
    workspace.RunNetOnce(model.net)
    for value, want in zip(case.model.graph.output, map(as_array, outputs), strict=True):
        got = workspace.FetchBlob(value.name)
        assert (got.shape, got.dtype) == (want.shape, want.dtype), case.name
        rtol = 4e-3 if want.dtype == np.float16 else case.rtol
        np.testing.assert_allclose(got, want, rtol=rtol, atol=max(case.atol, 1e-6), err_msg=case.name)


# The package's cases of these give sequences or random numbers. test_operators.py has them.
WITHOUT_CASES = ("Bernoulli", "Random", "Sequence", "SplitToSequence", "ConcatFromSequence")


@pytest.mark.parametrize("op_type", [name for name in onnx_operators() if not name.startswith(WITHOUT_CASES)])
def test_node_cases(cases, op_type, tmp_path, monkeypatch):
    if IS_OLD and not cases[op_type]:
        pytest.skip("This onnx has no case of the operator")
    assert cases[op_type]
    check(cases[op_type][0], tmp_path / "case.onnx")
    monkeypatch.setenv("NETBUILDER_ENGINE", "reference")
    for case in cases[op_type]:
        check(case, tmp_path / "case.onnx")

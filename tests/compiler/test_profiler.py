from types import SimpleNamespace

import numpy as np
import pytest

from netbuilder import graph as g
from netbuilder.compiler import Memory, compile_plan
from netbuilder.compiler.profiler import KernelTime, Profile, profile


def test_totals_come_largest_first_and_the_rest_is_one_line():
    kernels = [KernelTime("Gemm", (f"FC -> fc{i}",), i * 1e-3, 100, 10, 2, f"fc{i % 20}") for i in range(100)]
    report = Profile([KernelTime("Attend", ("Softmax -> p",), 6.0, 100, 10, 2, "(Softmax)"), *kernels])
    assert report.by_kind() == {"attention": 6.0, "matrix products": pytest.approx(4.95)}
    assert list(report.by_kind()) == ["attention", "matrix products"]
    assert list(report.by_layer())[:3] == ["(Softmax)", "fc19", "fc18"]
    assert len(str(report).splitlines()) < 40 and "89 more" in str(report)
    assert len(report.table().splitlines()) == 102


def test_an_imported_operator_has_its_own_name_and_a_kernel_its_parameter_s():
    memory = Memory()
    for name in ("x", "encoder.query.weight"):
        memory.put(name, np.ones((20, 20), np.float32))
    names = {"inputs": ("hidden", "encoder.query.weight"), "outputs": ("y",)}
    with g.origin(SimpleNamespace(type="Onnx", arguments={"kind": "MatMul"}, **names)):
        y = g.placeholder("x", (20, 20)) @ g.placeholder("encoder.query.weight", (20, 20))
    (kernel,) = profile(compile_plan({"y": y}, memory, threads=1, engine="jit"), steps=1)
    assert (kernel.operators, kernel.layer) == (("MatMul -> y",), "encoder.query")

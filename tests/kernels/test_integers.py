"""Products with int8 weights against exact arithmetic, and which kernel each gets."""

import re

import numpy as np
import pytest

from netbuilder import core
from netbuilder.compiler.program import Program
from netbuilder.kernels.integers import CodeGemm, WideningGemm, code_depths
from netbuilder.kernels.target import current_target
from netbuilder.training import TrainedNet
from tests.support.engines import guarded

RNG = np.random.default_rng(0)


@pytest.fixture(params=["as it is", "without VNNI"])
def cpu(request, monkeypatch):
    features = current_target().features
    if request.param == "without VNNI":
        if code_depths(current_target()) != [1]:
            pytest.skip("this CPU has no VNNI")
        monkeypatch.setenv("NUMBA_CPU_FEATURES", re.sub(r"\+(\w+vnni)", r"-\1", features))


@pytest.fixture
def kernels(monkeypatch):
    """The int8 kernels that have been planned: the depth of each `CodeGemm`, or "widening"."""
    found, emit = set(), Program.emit

    def noting(program, kernel, *arguments, **options):
        found.update([getattr(kernel, "depth", "widening")] if isinstance(kernel, CodeGemm | WideningGemm) else [])
        return emit(program, kernel, *arguments, **options)

    monkeypatch.delenv("NETBUILDER_ENGINE", raising=False)
    monkeypatch.setattr(Program, "emit", noting)
    return found


def where_possible(kernel):
    """With VNNI, all codes have one kernel."""
    depths = code_depths(current_target())
    return {1} if depths == [1] else {kernel} if kernel and depths else set()


def layer(kind, codes, scale, limit=128, grid=None, **arguments):
    operators = [core.CreateOperator("DequantizeWeights", ["codes", "scale"], "w", limit=limit)]
    operators += [core.CreateOperator("QuantizeActivations", "x", "q", **grid)] if grid else []
    inputs = ["w", "x"] if kind == "Gather" else ["q" if grid else "x", "w"]
    operators.append(core.CreateOperator(kind, inputs, "y", **arguments))
    return TrainedNet(operators, {"codes": codes.astype(np.int8), "scale": np.float32(scale)}, outputs="y", threads=2)


def assert_as_reference(monkeypatch, build, x):
    got = build().predict({"x": x})
    monkeypatch.setenv("NETBUILDER_ENGINE", "reference")
    want = build().predict({"x": x})
    monkeypatch.delenv("NETBUILDER_ENGINE")
    np.testing.assert_allclose(got, want, atol=3e-6 * abs(want).max())


@pytest.mark.parametrize(
    ("top", "limit", "kernel"),
    [(127, 128, 2), (255, 64, 2), (127, 64, 4), (255, 128, None)],
)
@pytest.mark.parametrize("bits", ["256", "512"])
def test_no_sum_saturates_at_the_extremes(monkeypatch, cpu, kernels, top, limit, kernel, bits):
    monkeypatch.setenv("NETBUILDER_VECTOR_BITS", bits)
    codes, x = RNG.integers(-limit, min(limit, 127) + 1, (70, 77)), RNG.integers(0, top + 1, (103, 77))
    codes[0], codes[1], x[:2] = -limit, min(limit, 127), [[top], [1000]]
    got = layer("FC", codes, np.ones(70), limit, {"top": top, "scale": 1.0}).predict({"x": np.float32(x)})
    np.testing.assert_array_equal(got, x.clip(0, top) @ codes.T)
    assert kernels == where_possible(kernel)


def test_a_limit_holds_even_if_a_file_breaks_it(kernels):
    net = layer("FC", np.full((32, 64), 127), np.ones(32), 64, {"top": 127, "scale": 1.0})
    assert (net.predict({"x": np.full((2, 64), 127, np.float32)}) == 64 * 64 * 127).all()


@pytest.mark.parametrize("grid", [{"scale": 0.03, "zero": 50}, {}], ids=["fixed", "by row"])
@pytest.mark.parametrize("shape", [(1, 1), (3, 19)])
def test_scales_and_offsets_move_behind_the_product(monkeypatch, cpu, kernels, grid, shape):
    codes, scale, x = RNG.integers(-127, 128, (40, 64)), RNG.random(40), RNG.standard_normal((*shape, 64), np.float32)
    assert_as_reference(monkeypatch, lambda: layer("FC", codes, scale, grid={"top": 127, **grid}, axis=2), x)
    assert kernels == where_possible(2)


def test_few_rows_of_floats_widen_large_weights_in_registers(monkeypatch, kernels, vector_width):
    codes, scale = RNG.integers(-128, 128, (333, 402)), RNG.random(333)
    assert_as_reference(monkeypatch, lambda: layer("FC", codes, scale), RNG.standard_normal((64, 402), np.float32))
    assert not kernels
    for rows in (1, 11):
        x = RNG.standard_normal((rows, 402), np.float32)
        assert_as_reference(monkeypatch, lambda: layer("FC", codes, scale), x)
    assert kernels == {"widening"}


FIXED = {"scale": 0.03, "zero": 50}


@pytest.mark.parametrize(
    ("channels", "filters", "window", "grid", "kernel"),
    [
        (65, 33, {"kernels": [1, 1]}, {"axis": 1}, 2),
        (65, 33, {"kernels": [3, 3], "stride": 2, "pad": 1, "dilation": 2}, FIXED, 2),
        (3, 70, {"kernels": [5, 7], "strides": [1, 2], "pads": [2, 3, 1, 0]}, FIXED, 2),
        (21, 17, {"kernels": [2, 3]}, {"axis": 1}, 2),
        (23, 33, {"kernels": [3], "pads": [2, 0]}, FIXED, 2),
        (9, 33, {"kernels": [2, 2, 2], "pad": 1}, FIXED, 2),
        (65, 33, {"kernels": [2, 2], "pad": 1}, {"axis": 1}, None),
        (65, 17, {"kernels": [3, 3]}, FIXED, None),
    ],
    ids=["pointwise", "dilated", "colours", "by image", "series", "volume", "padded by image", "Winograd's"],
)
def test_convolutions_of_changing_sizes(monkeypatch, cpu, kernels, channels, filters, window, grid, kernel):
    codes, scale = RNG.integers(-127, 128, (filters, channels, *window["kernels"])), RNG.random(filters)
    net, reference = (layer("Conv", codes, scale, grid={"top": 127, **grid}, **window) for _ in range(2))
    for rows, *space in [(2, 7, 6, 5), (3, 9, 13, 4), (5, 6, 7, 3)]:
        x = {"x": RNG.standard_normal((rows, channels, *space[: codes.ndim - 2]), np.float32)}
        with monkeypatch.context() as patch:
            patch.setenv("NETBUILDER_ENGINE", "reference")
            want = reference.predict(x)
        with guarded():
            got = net.predict(x)
        np.testing.assert_allclose(got, want, atol=3e-6 * abs(want).max())
    assert kernels == (where_possible(kernel) if kernel else set())


def test_only_vnni_takes_a_wide_layer_from_winograds_method(monkeypatch, cpu, kernels):
    codes, scale = RNG.integers(-127, 128, (33, 65, 3, 3)), RNG.random(33)
    x = RNG.standard_normal((2, 65, 7, 6), np.float32)
    assert_as_reference(monkeypatch, lambda: layer("Conv", codes, scale, grid={"top": 127, "scale": 0.03}, kernel=3), x)
    assert kernels == where_possible(None)


def test_the_deepest_sums_do_not_overflow(cpu):
    codes, x = np.full((16, 1 << 16), -128), np.full((1, 1 << 16), 255, np.float32)
    got = layer("FC", codes, np.ones(16), grid={"top": 255, "scale": 1.0}).predict({"x": x})
    np.testing.assert_allclose(got, np.full((1, 16), -128.0 * 255 * 2**16), rtol=1e-3)


def test_a_table_is_widened_only_where_it_is_looked_up(kernels):
    codes, scale, ids = RNG.integers(-64, 65, (50, 9)), np.float32(RNG.random(50)), RNG.integers(0, 50, (2, 3))
    got = layer("Gather", codes, scale, 64).predict({"x": ids})
    np.testing.assert_array_equal(got, (np.float32(codes) * scale[:, None])[ids])

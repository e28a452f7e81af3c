import numpy as np
import pytest

from netbuilder import graph as g
from netbuilder.compiler import Memory, compile_plan
from netbuilder.compiler.lowering import matmul, skipping
from netbuilder.kernels.skipping import SkippingGemm
from netbuilder.kernels.target import current_target
from tests.support.engines import assert_engines_agree, guarded, placeholders, run

pytestmark = pytest.mark.skipif(not current_target().is_x86, reason="only x86 skips zeros")


@pytest.fixture(autouse=True)
def roomy_cache(monkeypatch):
    """So that the widest vectors skip zeros on any machine."""
    monkeypatch.setattr(skipping, "first_level_cache_bytes", lambda: 64 * 1024)


def skipping_kernels(results, feeds):
    memory = Memory()
    for name, array in feeds.items():
        memory.put(name, array)
    rows = compile_plan(results, memory, engine="jit").prepare().tape.rows
    return [row.call.kernel for row in rows if isinstance(row.call.kernel, SkippingGemm)]


def layer_step(rng, rows, inputs, units):
    """The three products of a layer between two Relus, with the weights updated in place."""
    shapes = {"x": (rows, inputs), "w": (inputs, units), "dy": (rows, units)}
    feeds = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    x, w, dy = placeholders(feeds)
    y = g.relu(g.relu(x) @ w)
    dx, dw = g.gradients([y], [dy], [x, w])
    return {"y": y, "dx": dx, "w": w - 0.01 * dw}, feeds


@pytest.mark.parametrize("sizes", [(64, 128, 128), (65, 191, 130), (131, 300, 257), (100, 137, 531)])
def test_a_layer_of_ragged_sizes(vector_width, sizes):
    results, feeds = layer_step(np.random.default_rng(0), *sizes)
    assert sorted(kernel.flips for kernel in skipping_kernels(results, feeds)) == [False, False, True]
    assert_engines_agree(results, feeds, threads=(1, 2, 3, 16))


@pytest.mark.parametrize("seed", range(8))
def test_skipping_changes_no_value(vector_width, seed, monkeypatch):
    rng = np.random.default_rng(seed)
    results, feeds = layer_step(rng, *rng.integers((32, 128, 128), 330).tolist())
    feeds["x"] += rng.uniform(-4, 4, (len(feeds["x"]), 1)).astype(np.float32)  # From no zeros to nothing else.
    assert skipping_kernels(results, feeds)
    with guarded():
        skipped = run(results, feeds, threads=1 + seed % 3, steps=2)
    monkeypatch.setattr(matmul, "emit_skipping", lambda *_: False)
    for name, dense in run(results, feeds, steps=2).items():
        np.testing.assert_array_equal(skipped[name], dense, err_msg=name)


def test_operands_are_read_through_views(vector_width):
    rng = np.random.default_rng(1)
    feeds = {"x": rng.standard_normal((90, 150), np.float32), "w": rng.standard_normal(400 * 300, np.float32)}
    x, w = placeholders(feeds)
    hidden, w = g.relu(x)[::-2, 7:], w.reshape(400, 300)
    results = {"rows": hidden @ w[::-2, 5:][:143], "columns": hidden @ w[::-2, 5:148].T}
    assert len(skipping_kernels(results, feeds)) == 2
    assert_engines_agree(results, feeds)


def test_a_nan_spreads_unless_its_factor_is_zero():
    feeds = {"x": np.ones((64, 64), np.float32), "w": np.ones((64, 128), np.float32)}
    feeds["x"][0, 0], feeds["x"][1, 5], feeds["w"][5, 7] = np.nan, -1, np.inf
    x, w = placeholders(feeds)
    y = run({"y": g.relu(x) @ w}, feeds)["y"]
    assert np.isnan(y[0]).all()
    assert (y[1] == 63).all()
    assert np.isinf(y[2:, 7]).all()


def test_only_what_relu_has_made_is_expected_to_hold_zeros():
    feeds = {"x": np.ones((64, 128), np.float32), "w": np.ones((128, 128), np.float32)}
    x, w = placeholders(feeds)
    dropout = g.where(x > 0.5, g.constant(2.0), 0)
    operands = [g.relu(x) * dropout, x * dropout, g.tanh(x), g.relu(x) + 1]
    assert [len(skipping_kernels({"y": a @ w}, feeds)) for a in operands] == [1, 0, 0, 0]

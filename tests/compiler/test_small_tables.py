import numpy as np
import pytest

from netbuilder import graph as g
from netbuilder.compiler import Memory, compile_plan
from netbuilder.graph.autodiff import dense
from netbuilder.kernels.gemm import Gemm
from tests.support.engines import assert_engines_agree, placeholders

WIDTH, UNITS = 35, 41


def lookup_feeds(rows=9, dtype=np.float32, ids=(3, 4, 5)):
    """Some ids lie outside the table."""
    rng = np.random.default_rng(0)
    shapes = {"table": (rows, WIDTH), "w": (WIDTH, UNITS)}
    floats = {name: rng.standard_normal(shape).astype(dtype) for name, shape in shapes.items()}
    return {**floats, "ids": rng.integers(-1, rows + 1, ids)}


def layer(feeds, axes=(0, 1, 2, 3)):
    table, w, ids = placeholders(feeds)
    y = g.tanh(g.transpose(g.gather(table, ids), axes) @ w / 8)
    places = g.arange(y.size).reshape(y.shape).astype(y.dtype)  # So that no two rows have one gradient.
    d_table, d_w = g.gradients([(y * g.sin(places)).sum()], None, [table, w])
    return {"y": y, "d_table": dense(d_table, table), "d_w": d_w}


def multiplications(results, feeds):
    memory = Memory()
    for name, array in feeds.items():
        memory.put(name, array)
    rows = compile_plan(results, memory, threads=1, engine="jit").prepare().tape.rows
    return sum(row.flops for row in rows if isinstance(row.call.kernel, Gemm)) // 2


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (1, 0, 2, 3), (1, 2, 0, 3), (2, 0, 1, 3)])
def test_a_layer_on_a_small_table_multiplies_each_row_once(axes, dtype):
    feeds = lookup_feeds(dtype=dtype)
    assert multiplications(layer(feeds, axes), feeds) == 3 * 9 * WIDTH * UNITS
    assert_engines_agree(layer(feeds, axes), feeds)


def test_a_large_table_is_not_multiplied():
    feeds = lookup_feeds(rows=100)
    assert multiplications(layer(feeds), feeds) == 3 * 60 * WIDTH * UNITS


def test_a_transpose_that_mixes_the_rows_is_no_lookup():
    feeds = lookup_feeds(ids=(2, 3, WIDTH))
    assert_engines_agree(layer(feeds, (0, 1, 3, 2)), feeds)


def test_the_gradient_of_a_transposed_weight():
    feeds = lookup_feeds(ids=60) | {"dy": np.random.default_rng(1).standard_normal((60, UNITS), np.float32)}
    table, _, ids, dy = placeholders(feeds)
    results = {"d_w": dy.T @ g.gather(table, ids)}
    assert multiplications(results, feeds) == 9 * WIDTH * UNITS
    assert_engines_agree(results, feeds)


def test_a_row_that_is_not_looked_up_reaches_no_result():
    feeds = lookup_feeds()
    feeds["ids"][feeds["ids"] == 4], feeds["table"][4] = 5, np.nan
    assert_engines_agree(layer(feeds), feeds)


def test_the_table_and_the_weight_are_each_updated_from_the_others_old_value():
    feeds = lookup_feeds()
    table, w, ids = placeholders(feeds)
    d_table, d_w = g.gradients([g.tanh(g.gather(table, ids) @ w / 8).sum()], None, [table, w])
    assert_engines_agree({"table": g.scatter(table, *d_table), "w": w + d_w / 8}, feeds, steps=3, tolerance=1e-4)

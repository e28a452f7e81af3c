import numpy as np
import pytest

from netbuilder import graph as g
from tests.support.engines import assert_engines_agree, placeholders, run

REDUCTIONS = [
    ((37,), 0),
    ((9001,), 0),
    ((5, 9001), 1),
    ((700, 19), 0),
    ((700, 19), 1),
    ((600, 300), 0),
    ((33, 5, 31), (0, 2)),
    ((601, 2, 3), (0, 2)),
    ((3, 530, 7), 1),
    ((31, 2, 23, 5), (0, 2)),
    ((520, 2, 8300), (0, 2)),
]


@pytest.mark.parametrize(("shape", "axes"), REDUCTIONS)
def test_reductions_with_a_fused_map(vector_width, shape, axes):
    feeds = {"x": np.random.default_rng(0).standard_normal(shape, np.float32)}
    y = placeholders(feeds)[0] + 1
    assert_engines_agree([y, y.sum(axes), y.max(axes)], feeds, threads=(3,))


@pytest.mark.parametrize("dtype", ["float64", "int32", "int64", "uint8"])
def test_each_reduction_of_other_types(dtype):
    feeds = {"x": np.random.default_rng(0).integers(1, 3, (5, 19)).astype(dtype)}
    (x,) = placeholders(feeds)
    results = [g.reduce(kind, x, axis) for kind in ("sum", "prod", "max", "min") for axis in (0, 1)]
    assert_engines_agree([*results, (x > 1).max(1), (x > 1).min(0)], feeds)


def test_a_nan_wins_every_maximum():
    feeds = {"x": np.where(np.eye(19), np.nan, 1).astype(np.float32)}
    (x,) = placeholders(feeds)
    got = run({"across": x.max(0), "along": x.min(1), "where": g.argmax(x)}, feeds)
    assert np.isnan([got["across"], got["along"]]).all()
    assert got["where"].tolist() == list(range(19))


def test_a_long_sum_stays_accurate():
    feeds = {"x": np.full((2_000_000, 2), 0.1, np.float32)}
    (x,) = placeholders(feeds)
    got = run({"all": x.sum(), "columns": x.sum(0)}, feeds)
    np.testing.assert_allclose([got["all"], *got["columns"]], [4e5, 2e5, 2e5], rtol=2e-5)


def test_strided_broadcast_and_counted_operands(vector_width):
    feeds = {"x": np.random.default_rng(0).standard_normal((6, 21, 35), np.float32)}
    (x,) = placeholders(feeds)
    counter = g.arange(6 * 21 * 35).reshape(35, 6, 21).transpose(1, 2, 0).astype(np.float32)
    assembled = g.concatenate([x[:, ::2], g.pad(x[..., :3], [(0, 0), (1, 0), (30, 2)], fill=2)], axis=1)
    assert_engines_agree([x[::-1, :, ::-1] * x[:, :1] + x[..., :1], x + counter, assembled, x.T.reshape(-1)], feeds)


@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_a_few_colours_become_the_innermost_axis(dtype):
    feeds = {"x": np.arange(2 * 3 * 5 * 7).reshape(2, 3, 5, 7).astype(dtype)}
    (x,) = placeholders(feeds)
    assert_engines_agree([g.pad(x.transpose(0, 2, 3, 1), [(0, 0), (1, 1), (2, 0), (0, 0)], fill=9)], feeds)

import numpy as np
import pytest

from netbuilder import graph as g
from netbuilder.compiler.lowering.convolution import winograd
from netbuilder.graph.tensor import toposort
from tests.support.engines import assert_engines_agree, guarded, placeholders, run

THREADS = (1, 2, 3, 16)


def random_window(rng):
    """The spatial sizes of an image, a kernel, and strides, pads and dilations that fit."""
    rank = rng.integers(1, 4)
    kernel, strides, dilations = (rng.integers(1, top, rank).tolist() for top in (7 - rank, 4, 3))
    pads = rng.integers(0, 3, (rank, 2)).tolist()
    least = [max(1, (k - 1) * d + 1 - sum(pad)) for k, d, pad in zip(kernel, dilations, pads, strict=True)]
    space = [size + int(rng.integers(0, (300, 20, 6)[rank - 1])) for size in least]
    return space, kernel, (strides, pads, dilations)


def with_gradients(rng, y, feeds):
    inputs = [x for x in toposort([y]) if getattr(x.primitive, "name", None) in feeds]
    feeds["dy"] = rng.standard_normal(y.shape).astype(y.dtype)
    return [y, *g.gradients([y], [g.placeholder("dy", y.shape, y.dtype)], inputs)], feeds


def convolution(rng, batch, space, kernel, channels, filters, slide=(), groups=1, dtype=np.float32):
    feeds = {
        "x": rng.standard_normal((batch, *space, channels * groups)).astype(dtype),
        "w": rng.standard_normal((*kernel, channels, filters * groups)).astype(dtype),
    }
    return with_gradients(rng, g.conv(*placeholders(feeds), *slide, groups=groups), feeds)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_ragged_convolutions(vector_width, dtype):
    rng = np.random.default_rng(0)
    for case in range(24):
        space, kernel, slide = random_window(rng)
        channels, filters = rng.choice([1, 2, 3, 5, 16, 20, 33], 2).tolist()
        batch, groups = int(rng.integers(1, 6)), int(rng.choice([1, 1, 2, 3]))
        results, feeds = convolution(rng, batch, space, kernel, channels, filters, slide, groups, dtype)
        assert_engines_agree(results, feeds, threads=(THREADS[case % 4],))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_ragged_depthwise_convolutions_and_pools(vector_width, dtype):
    rng = np.random.default_rng(1)
    for case in range(24):
        space, kernel, slide = random_window(rng)
        batch, channels = int(rng.integers(1, 4)), int(rng.choice([1, 2, 5, 16, 20, 67]))
        if case % 3 == 0:
            results, feeds = convolution(rng, batch, space, kernel, 1, 1, slide, channels, dtype)
        else:
            feeds = {"x": rng.integers(-3, 3, (batch, *space, channels)).astype(dtype)}  # Full of ties.
            pool = g.max_pool if case % 3 == 1 else g.average_pool
            results, feeds = with_gradients(rng, pool(*placeholders(feeds), kernel, *slide), feeds)
        assert_engines_agree(results, feeds, threads=(THREADS[case % 4],))


@pytest.mark.parametrize(("space", "channels", "filters"), [((5, 4), 70, 290), ((61, 50), 3, 7), ((1, 1), 140, 50)])
def test_several_blocks_and_bands(space, channels, filters):
    for stride in (1, 2):
        case = convolution(np.random.default_rng(2), 3, space, (3, 3), channels, filters, (stride, 1))
        assert_engines_agree(*case, threads=(2,))


def test_an_empty_batch_has_a_zero_filter_gradient():
    results, feeds = convolution(np.random.default_rng(3), 0, (5, 5), (3, 3), 2, 4)
    assert_engines_agree([*results, g.max_pool(results[0], (2, 2))], feeds)


def test_the_same_thread_count_gives_the_same_bits():
    results, feeds = convolution(np.random.default_rng(4), 9, (12, 12), (3, 3), 16, 20, (1, 1))
    named = dict(zip("abc", results, strict=True))
    with guarded():
        first, second = (run(named, feeds, threads=3) for _ in range(2))
    assert all(first[name].tobytes() == second[name].tobytes() for name in named)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_winograd_on_ragged_shapes(vector_width, dtype, monkeypatch):
    monkeypatch.setattr(winograd, "suits", lambda layer: True)
    rng = np.random.default_rng(5)
    for case in range(12):
        size, pads = (3, 5)[case % 2], rng.integers(0, 4 if case % 3 else 1, (2, 2)).tolist()
        space = rng.integers(size, (10, 40)[case // 6], 2).tolist()
        channels, filters = rng.choice([3, 16, 21, 50], 2).tolist()
        batch = int(rng.integers(1, 8))
        results, feeds = convolution(rng, batch, space, (size, size), channels, filters, (1, pads), dtype=dtype)
        assert_engines_agree(results, feeds, threads=(THREADS[case % 4],))

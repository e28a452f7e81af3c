import numpy as np
import pytest

from netbuilder import graph as g
from netbuilder.compiler import Memory, compile_plan, emitter
from netbuilder.compiler.lowering.convolution import deep, layer, winograd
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


def planned(results, feeds, threads=1, steady=()):
    memory = Memory()
    for name, array in feeds.items():
        memory.put(name, array)
    plan = compile_plan({f"result{i}": x for i, x in enumerate(results)}, memory, threads, steady, engine="jit")
    return plan, memory


def kernels(rows):
    return [type(row.call.kernel).__name__ for row in rows]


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
            size = (1, 4, 1, 2, 1, 8, 1, 1)[case // 3]
            results, feeds = convolution(rng, batch, space, kernel, size, size, slide, channels, dtype)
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


@pytest.mark.parametrize(("channels", "filters", "size", "groups"), [(5, 150, 1, 1), (70, 21, 1, 1), (1, 1, 3, 200)])
def test_pointwise_and_depthwise_layers_of_several_pieces(channels, filters, size, groups):
    for stride in (1, 2):
        case = convolution(
            np.random.default_rng(2), 2, (23, 19), (size, size), channels, filters, (stride, size // 2), groups
        )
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


def test_winograd_on_ragged_shapes(vector_width, monkeypatch):
    monkeypatch.setattr(winograd, "suits", lambda layer: True)
    rng = np.random.default_rng(5)
    for case in range(12):
        size, pads = (3, 5)[case % 2], rng.integers(0, 4 if case % 3 else 1, (2, 2)).tolist()
        space = rng.integers(size, (10, 40)[case // 6], 2).tolist()
        channels, filters = rng.choice([3, 16, 21, 50], 2).tolist()
        batch = int(rng.integers(1, 8))
        results, feeds = convolution(rng, batch, space, (size, size), channels, filters, (1, pads))
        assert_engines_agree(results, feeds, threads=(THREADS[case % 4],))


def test_deep_layers_on_ragged_maps(vector_width, monkeypatch):
    monkeypatch.setattr(deep, "suits", lambda layer: True)
    rng = np.random.default_rng(7)
    for case, (batch, space, channels, filters) in enumerate(
        [(3, (4, 4), 64, 96), (11, (7, 5), 96, 64), (1, (26, 29), 64, 32)]
    ):
        results, feeds = convolution(
            rng, batch, space, (3, 3), channels, filters, (1, rng.integers(0, 3, (2, 2)).tolist())
        )
        assert_engines_agree(results, feeds, threads=(THREADS[case + 1],))


@pytest.mark.parametrize("size", [3, 5])
def test_winograd_is_chosen_for_large_layers_and_stays_accurate(size):
    results, feeds = convolution(np.random.default_rng(6), 8, (16, 16), (size, size), 32, 48, (1, 1))
    plan, memory = planned(results, feeds)
    plan.run()
    assert kernels(plan.prepare().program.rows).count("TransformFilters") == 2
    wide, wide_feeds = convolution(np.random.default_rng(6), 8, (16, 16), (size, size), 32, 48, (1, 1), 1, np.float64)
    for i, want in enumerate(g.evaluate(wide, wide_feeds)):
        assert np.abs(memory[f"result{i}"] - want).max() < 1e-5 * np.abs(want).max()


@pytest.mark.parametrize("groups", [1, 2])
def test_filters_that_overflow_the_cache_go_in_blocks(monkeypatch, groups):
    monkeypatch.setattr(layer, "second_level_cache_bytes", lambda: 4096)
    for kernel in ((1, 1), (2, 3)):
        case = convolution(np.random.default_rng(7), 2, (5, 6), kernel, 128, 70, (2, 0), groups)
        assert_engines_agree(*case, threads=(3,))


@pytest.mark.parametrize("channels", [1, 3, 11])
def test_inputs_with_channels_first_or_gaps(channels):
    rng = np.random.default_rng(8)
    feeds = {"x": rng.standard_normal(2 * channels * 20 * 18, np.float32)}  # Flat, so that its layout is fixed.
    feeds["w"] = rng.standard_normal((3, 3, channels, 5), np.float32)
    x, w = placeholders(feeds)
    for image in (x.reshape(2, channels, 20, 18).transpose(0, 2, 3, 1), x.reshape(2, 20, 18, channels)[:, ::-1, ::2]):
        y = g.conv(image, w, pads=1)
        assert_engines_agree([y, *g.gradients([y], [y], [w])], feeds)


def test_totals_of_channels_run_in_the_epilogue(vector_width):
    (y, *_), feeds = convolution(np.random.default_rng(9), 3, (15, 14), (3, 3), 3, 21, (1, 1))
    results = [y.sum((0, 1, 2)), (y * y).max((0, 1, 2))]
    assert_engines_agree(results, feeds)
    assert all(row.traffic < y.size for row in planned(results, feeds)[0].prepare().program.rows[2:])
    assert_engines_agree(
        [y.sum((1, 2)), (y * y[:, :1, :1]).sum((0, 1, 2)), g.sum_pool(y, (2, 2)).min((0, 1, 2))], feeds
    )


@pytest.mark.parametrize(("batch", "filters"), [(2, 1), (2, 4), (40, 1)])
def test_totals_of_one_piece_or_one_channel(batch, filters):
    (y, *_), feeds = convolution(np.random.default_rng(12), batch, (5, 4), (2, 2), 3, filters)
    assert_engines_agree([(y * y).sum((0, 1, 2)), y.min((0, 1, 2))], feeds)


@pytest.mark.parametrize("size", [3, 4])
def test_steady_filters_are_prepared_once(size):
    (y, *_), feeds = convolution(np.random.default_rng(10), 8, (16, 16), (size, size), 32, 32, (1, 1))
    plan, memory = planned([y], feeds, steady=["w"])
    plan.run()
    assert kernels(plan.prepare().program.rows) == ["Convolve"]
    memory.put("w", 2 * feeds["w"])
    plan.refresh()
    plan.run()
    np.testing.assert_allclose(memory["result0"], 2 * g.evaluate([y], feeds)[0], atol=2e-3)


@pytest.mark.parametrize(("side", "size", "filters"), [(3, 1, 150), (2, 3, 140), (7, 2, 300)])
def test_far_filters_on_few_pixels(vector_width, side, size, filters, monkeypatch):
    monkeypatch.setattr(emitter, "second_level_cache_bytes", lambda: 0)
    (y, *_), feeds = convolution(np.random.default_rng(14), 1, (side, side), (size, size), 21, filters, (1, size // 2))
    with guarded():
        plan, memory = planned([y], feeds, threads=2, steady=["w"])
        plan.run()
    assert plan.prepare().program.rows[0].call.arguments["multiply"].kernel.lines_ahead
    np.testing.assert_allclose(memory["result0"], g.evaluate([y], feeds)[0], atol=2e-4)


@pytest.mark.parametrize(("batch", "side", "stride"), [(64, 8, 1), (50, 32, 2), (1, 128, 1)])
def test_sixteen_threads_all_get_work(batch, side, stride):
    results, feeds = convolution(np.random.default_rng(11), batch, (side, side), (3, 3), 32, 32, (stride, 1))
    rows = planned(results, feeds, threads=16)[0].prepare().program.rows
    heavy = [row for row in rows if type(row.call.kernel).__name__ in ("Convolve", "Correlate")]
    assert len(heavy) == 3
    assert all(row.shares == 16 and row.call.arguments["units"] >= 16 for row in heavy)


@pytest.mark.parametrize("threads", THREADS[1:])
@pytest.mark.parametrize("kernel", ["WindowMaxima", "WindowSums", "Correlate"])
def test_spare_units_for_a_faster_thread_change_no_bit(kernel, threads):
    rng = np.random.default_rng(13)
    if kernel == "Correlate":
        results, feeds = convolution(rng, 181, (23, 27), (4, 4), 2, 21)
    else:
        feeds = {"x": rng.standard_normal((37, 23, 27, 21), np.float32)}
        results, feeds = with_gradients(rng, g.max_pool(*placeholders(feeds), (3, 3), 2, 1), feeds)
    plan, memory = planned(results, feeds, threads)
    rows = plan.prepare().program.rows
    row = rows[kernels(rows).index(kernel)]
    assert row.call.arguments["units"] > row.shares > 1
    assert_engines_agree(results, feeds, threads=(threads,))
    outcomes = set()
    for _ in range(10):
        plan.run()
        outcomes.add(b"".join(memory[f"result{i}"].tobytes() for i in range(len(results))))
    assert len(outcomes) == 1


def pooled(image, *window):
    """The max pool of one plane, and the gradient of its sum."""
    feeds = {"x": np.array(image, np.float32)[None, :, :, None]}
    (x,) = placeholders(feeds)
    y = g.max_pool(x, *window)
    with guarded():
        outcome = run({"y": y, "dx": g.gradients([y], [g.full(y.shape, 1, y.dtype)], [x])[0]}, feeds)
    return outcome["y"][0, :, :, 0].tolist(), outcome["dx"][0, :, :, 0].tolist()


def test_padding_never_wins_a_max_pool():
    assert pooled([[-1, -2], [-3, -4]], (2, 2), 2, 1) == ([[-1, -2], [-3, -4]], [[1, 1], [1, 1]])


def test_a_window_of_minus_infinity_has_a_winner():
    assert pooled(np.full((2, 2), -np.inf), (3, 3), 2, 1) == ([[-np.inf]], [[1, 0], [0, 0]])


def test_the_first_of_tied_maxima_gets_the_gradient():
    assert pooled([[0, 5], [5, 5]], (2, 2)) == ([[5]], [[0, 1], [0, 0]])


def test_a_nan_wins_a_max_pool():
    y, dx = pooled([[1, np.nan], [np.nan, 9]], (2, 2))
    assert np.isnan(y).all()
    assert dx == [[0, 1], [0, 0]]

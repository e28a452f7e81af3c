import numpy as np
import pytest

from netbuilder import graph as g
from netbuilder.compiler import emitter
from netbuilder.compiler.lowering import blocking, matmul
from tests.support.engines import assert_engines_agree, guarded, placeholders, run

SIZES = [1, 2, 3, 7, 8, 15, 17, 40, 50, 64, 67, 100, 131]


def product(rng, m, depth, n, dtype, flip_a, flip_b):
    feeds = {
        "a": rng.standard_normal((depth, m) if flip_a else (m, depth)).astype(dtype),
        "b": rng.standard_normal((n * depth,)).astype(dtype),  # Flat, so that the compiler cannot choose its layout.
        "bias": rng.standard_normal(n).astype(dtype),
    }
    a, b, bias = placeholders(feeds)
    return g.relu((a.T if flip_a else a) @ (b.reshape(n, depth).T if flip_b else b.reshape(depth, n)) + bias), feeds


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_ragged_products_in_every_orientation(vector_width, dtype):
    rng = np.random.default_rng(0)
    for case in range(48):
        y, feeds = product(rng, *rng.choice(SIZES, 3).tolist(), dtype, case & 1, case & 2)
        assert_engines_agree([y], feeds, threads=(1, 2, 3, 16)[case // 4 % 4 :][:1])


@pytest.mark.parametrize("sizes", [(256, 40, 300), (53, 2100, 70), (300, 1030, 290), (1000, 5, 3), (141, 600, 17)])
def test_products_of_several_blocks(vector_width, sizes):
    for case in range(4):
        y, feeds = product(np.random.default_rng(1), *sizes, np.float32, case & 1, case & 2)
        assert_engines_agree([y], feeds, threads=(2,))


def test_attention_reads_heads_where_they_lie(vector_width):
    rng = np.random.default_rng(2)
    feeds = {name: rng.standard_normal((3, 7, 2, 5), np.float32) for name in "qkv"}
    q, k, v = (x.transpose(0, 2, 1, 3) for x in placeholders(feeds))
    y = ((q @ k.T * 0.5) @ v).transpose(0, 2, 1, 3)
    assert_engines_agree([y, q[:, :1] @ k.T, q[..., ::2] @ k[..., ::-2].T], feeds)


def test_an_epilogue_whose_operands_need_more_axes_runs_afterwards():
    rng = np.random.default_rng(3)
    feeds = {"a": rng.standard_normal((2, 3, 4, 5), np.float32), "bias": rng.standard_normal((3, 1, 4), np.float32)}
    a, bias = placeholders(feeds)
    assert_engines_agree([g.tanh(a @ a.T + bias)], feeds)


def test_the_number_of_threads_changes_no_bit():
    y, feeds = product(np.random.default_rng(4), 100, 300, 131, np.float32, False, True)
    results = {"y": y, "total": y.sum(), "columns": y.sum(0)}
    alone = run(results, feeds)
    for threads in (2, 5):
        with guarded():
            together = run(results, feeds, threads=threads)
        assert all(together[name].tobytes() == alone[name].tobytes() for name in results)


@pytest.mark.parametrize("sizes", [(141, 600, 170), (700, 530, 300), (301, 70, 530)])
def test_prefetching_stays_inside_its_scratch_memory(vector_width, sizes, monkeypatch):
    """With a small cache every product prefetches, and a deep one has several blocks each way."""
    for module in (blocking, matmul):
        monkeypatch.setattr(module, "second_level_cache_bytes", lambda: 64 * 1024)
    for case in range(2):
        rng = np.random.default_rng(5)
        y, feeds = product(rng, *sizes, np.float32, case, not case)
        feeds["total"] = rng.standard_normal(y.shape, np.float32)
        assert_engines_agree({"y": y, "total": placeholders(feeds)[-1] + y}, feeds, steps=2)


@pytest.mark.parametrize("sizes", [(1, 70, 1100), (64, 1100, 130), (101, 200, 590)])
def test_prefetching_far_weights_changes_no_bit(vector_width, sizes, monkeypatch):
    y, feeds = product(np.random.default_rng(9), *sizes, np.float32, False, True)
    plain = run({"y": y}, feeds)["y"]
    monkeypatch.setattr(emitter, "second_level_cache_bytes", lambda: 0)
    for threads in (1, 3):
        with guarded():
            assert run({"y": y}, feeds, threads=threads, steady=["b"])["y"].tobytes() == plain.tobytes()


@pytest.mark.parametrize("sizes", [(65, 40, 1100), (13, 130, 70), (197, 300, 530), (66, 3, 2100)])
def test_an_update_in_place_is_cut_into_bands(vector_width, sizes):
    """With 16 threads, the last bands of 65 and 66 rows are short or empty."""
    for case in range(4):
        rng = np.random.default_rng(7)
        y, feeds = product(rng, *sizes, np.float32, case & 1, case & 2)
        feeds["total"] = rng.standard_normal(y.shape, np.float32)
        assert_engines_agree({"total": placeholders(feeds)[-1] * 0.5 + y}, feeds, threads=(2, 3, 16), steps=2)


@pytest.mark.parametrize("n", [512, 520, 1030])
def test_rows_that_are_pages_apart_are_packed_row_by_row(vector_width, n):
    y, feeds = product(np.random.default_rng(8), 110, 70, n, np.float32, False, False)
    assert_engines_agree([y], feeds)


def test_the_gradient_of_transposed_keys():
    rng = np.random.default_rng(6)
    feeds = {name: rng.standard_normal((2, 3, size, 5)) for name, size in (("q", 4), ("k", 6))}
    feeds["dy"] = rng.standard_normal((2, 3, 4, 6))
    q, k, dy = placeholders(feeds)
    got = run({"dk": g.gradients([q @ k.T], [dy], [k])[0]}, feeds)
    np.testing.assert_allclose(got["dk"], np.einsum("abqk,abqd->abkd", feeds["dy"], feeds["q"]))

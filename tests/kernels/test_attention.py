import numpy as np
import pytest

from netbuilder import graph as g
from netbuilder.kernels.attention import Attend
from tests.support.engines import assert_engines_agree, assert_same_bits, executable_of, kernels_of, placeholders


def random_feeds(batch, heads, queries, keys, size, value_size=None, key_heads=None, dtype=np.float32):
    rng, key_heads, value_size = np.random.default_rng(0), key_heads or heads, value_size or size
    shapes = {
        "q": (batch, queries, heads, size),
        "k": (batch, keys, key_heads, size),
        "v": (batch, keys, key_heads, value_size),
        "dy": (batch, queries, heads, value_size),
        "bias": (heads, queries, keys),
    }
    feeds = {name: rng.standard_normal(shape).astype(dtype) for name, shape in shapes.items()}
    feeds["mask"] = (np.arange(keys) < rng.integers(1, keys + 1, (batch, 1))) & (rng.random((batch, keys)) < 0.9)
    feeds["mask"][0, : keys // 2] = False
    return feeds


def forward_and_backward(attend, feeds, by_bias=False, through_y=False):
    q, k, v, dy, bias, mask = placeholders(feeds)
    y = attend(*(x.transpose(0, 2, 1, 3) for x in (q, k, v)), bias, mask[:, None, None]).transpose(0, 2, 1, 3)
    slopes = g.gradients([y], [dy + y if through_y else dy], [q, k, v, bias][: 3 + by_bias])
    return {f"result{i}": x.reshape(x.shape[0], -1) for i, x in enumerate([y, *slopes])}


def causal(q, k, v, bias, mask):
    return g.attention(q, k, v, causal=True)


def padded(q, k, v, bias, mask):
    return g.attention(q, k, v, causal=True, mask=mask)


def with_everything(q, k, v, bias, mask):
    return g.attention(q, k, v, mask=mask, bias=bias, softcap=4, dropout=0.2, key=g.random_key(1), offset=5)


def spelt_out(q, k, v, bias, mask):
    """As exports have it: one axis of heads, a mask that is added, and no shortcut for the softmax's gradient."""
    scores = q.reshape(-1, *q.shape[2:]) @ k.reshape(-1, *k.shape[2:]).T / 4
    scores = scores.reshape(*q.shape[:3], -1) + g.where(mask, g.constant(0, q.dtype), np.finfo(np.float32).min)
    powers = g.exp(scores - g.stop_gradient(scores.max(-1, keepdims=True)))
    return powers / powers.sum(-1, keepdims=True) @ v


def test_ragged_heads(vector_width):
    for sizes in [(2, 3, 53, 53, 20, 70), (3, 2, 2, 131, 5, 3), (2, 2, 101, 67, 33, 16)]:
        feeds = random_feeds(*sizes)
        assert_engines_agree(forward_and_backward(padded, feeds), feeds, threads=(1, 3, 16))


@pytest.mark.parametrize("attend", [causal, with_everything])
def test_grouped_heads(attend):
    feeds = random_feeds(2, 6, 35, 50, 16, key_heads=2)
    assert_engines_agree(forward_and_backward(attend, feeds, by_bias=attend is with_everything), feeds, threads=(2,))


def test_spelt_out_attention_keeps_its_meaning_for_a_query_without_keys():
    feeds = random_feeds(3, 2, 40, 40, 16)
    feeds["mask"][1] = False
    assert_engines_agree(forward_and_backward(spelt_out, feeds), feeds, threads=(2,))


def test_gradients_of_gradients_and_weights_that_are_fetched():
    feeds = random_feeds(1, 2, 19, 19, 19, dtype=np.float64)
    q, k, v = (x.transpose(0, 2, 1, 3) for x in placeholders(feeds)[:3])
    y = g.attention(q, k, v, causal=True)
    (slope,) = g.gradients([(y * y).sum()], None, [q])
    powers = g.exp(q @ k.T)
    weights = powers / powers.sum(-1, keepdims=True)
    results = [*g.gradients([(slope * slope).sum()], None, [k, v]), weights, weights @ v + weights.T]
    assert_engines_agree(results, feeds, threads=(2,))


def test_products_of_two_types_and_heads_of_one_unit():
    feeds = random_feeds(2, 2, 20, 20, 1)
    q, k, v = (x.transpose(0, 2, 1, 3) for x in placeholders(feeds)[:3])
    mixed = g.softmax(q @ v.T).astype(np.float64) @ k.astype(np.float64)
    assert_engines_agree([mixed, g.attention(q, k, v, causal=True)], feeds, threads=(2,))


@pytest.mark.parametrize("attend", [causal, padded, spelt_out])
def test_masked_keys_are_skipped_and_memory_is_linear_in_the_length(attend):
    sizes = []
    for length in (512, 2048):
        feeds = {**random_feeds(1, 2, length, 1, 16), "mask": np.ones((1, length), bool)}
        feeds["k"] = feeds["v"] = feeds["q"]
        executable = executable_of(forward_and_backward(attend, feeds), feeds)
        kernels = [row.call.kernel for row in executable.tape.rows if isinstance(row.call.kernel, Attend)]
        assert kernels and all(kernel.skips for kernel in kernels)
        sizes.append(executable.arena_bytes)
    assert sizes[1] <= 4.1 * sizes[0]


def test_heads_are_read_and_written_where_they_lie():
    feeds = random_feeds(2, 3, 20, 20, 16)
    results = forward_and_backward(lambda q, k, v, *_: g.attention(q, k, v), feeds)
    assert kernels_of(results, feeds) == ["Attend"]


def test_the_same_number_of_threads_gives_the_same_bits():
    feeds = random_feeds(1, 2, 150, 150, 16)
    assert_same_bits(forward_and_backward(padded, feeds), feeds, threads=(3, 3, 3))


def tiles_of(results, feeds):
    calls = (row.call for row in executable_of(results, feeds).tape.rows)
    return [call.arguments["tile"] for call in calls if isinstance(call.kernel, Attend)]


def test_ragged_tiles_of_keys(small_tiles, vector_width):
    for sizes in [(2, 3, 53, 53, 20, 70), (3, 2, 2, 131, 5, 3), (2, 1, 101, 67, 33, 16)]:
        feeds = random_feeds(*sizes)
        results = forward_and_backward(padded, feeds, through_y=True)
        assert tiles_of(results, feeds) == [32, 32]
        assert_engines_agree(results, feeds, threads=(3, 16))


def test_tiles_with_grouped_heads_a_bias_and_dropout(small_tiles):
    feeds = random_feeds(2, 6, 35, 70, 16, key_heads=2)
    results = forward_and_backward(with_everything, feeds, by_bias=True, through_y=True)
    assert tiles_of(results, feeds) == [32, 32]
    assert_engines_agree(results, feeds, threads=(2,))


@pytest.mark.parametrize("low", [-1e4, np.finfo(np.float32).min, -np.inf])
def test_a_running_softmax_keeps_its_meaning_where_tiles_or_rows_are_masked(small_tiles, low):
    feeds = random_feeds(3, 2, 40, 90, 16)
    feeds["bias"] *= 40  # The maximum then jumps from tile to tile.
    feeds["bias"][:, 0], feeds["bias"][:, 1, :70], feeds["bias"][:, 2, 20:] = low, low, low
    q, k, v, _, bias, _ = placeholders(feeds)
    q, k, v = (x.transpose(0, 2, 1, 3) for x in (q, k, v))
    scores = g.rint(q @ k.T) + bias
    powers = g.exp(scores - scores.max(-1, keepdims=True))
    results = {"plain": powers / powers.sum(-1, keepdims=True) @ v, "ours": g.attention(k[:, :, :40], k, v, bias=bias)}
    assert tiles_of(results, feeds) == [32, 32]
    assert_engines_agree(results, feeds, threads=(2,))


def test_weights_that_are_no_plain_softmax_keep_their_whole_rows(small_tiles):
    feeds = random_feeds(1, 2, 20, 70, 16)
    q, k, v = (x.transpose(0, 2, 1, 3) for x in placeholders(feeds)[:3])
    weights = g.softmax(q @ k.T)
    results = {"squared": (weights * weights) @ v}
    assert tiles_of(results, feeds) == [70]
    assert_engines_agree(results, feeds, threads=(2,))

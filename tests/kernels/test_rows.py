import numpy as np
import pytest

from netbuilder import graph as g
from tests.support.engines import assert_engines_agree, placeholders


def table_feeds(row, index_type=np.int32, count=700):
    rng = np.random.default_rng(0)
    ids = rng.integers(-2, 53, count).astype(index_type)
    ids[:2] = np.iinfo(index_type).min, np.iinfo(index_type).max
    return {
        "table": rng.standard_normal((50, *row), np.float32),
        "ids": ids,
        "values": rng.standard_normal((count, *row), np.float32),
        "lengths": np.array([0, 3, -4, 100, 1, 0, 500, 90], index_type),
    }


@pytest.mark.parametrize("row", [(), (1,), (5,), (32,), (3, 13), (77,)])
def test_indices_outside_the_table_touch_nothing(vector_width, row):
    feeds = table_feeds(row)
    table, ids, values, lengths = placeholders(feeds)
    weights = values.reshape(700, -1)[:, 0].reshape((700,) + (1,) * len(row))
    rows = g.gather(table, ids)
    bags = [g.segment_sum(x, lengths) for x in (rows, rows * weights, values)]
    scatters = [g.scatter(table, ids, values, mode) for mode in ("add", "set", "maximum")]
    assert_engines_agree(
        [rows, *bags, *scatters, g.gradients([bags[0]], [bags[2]], [table])[0].dense(table.shape)], feeds
    )


def test_lengths_beyond_the_data_are_cut_off():
    feeds = table_feeds((5,), np.int64, count=200)
    feeds["lengths"][4] = 2**62
    table, ids, _, lengths = placeholders(feeds)
    assert_engines_agree([g.segment_sum(g.gather(table, ids), lengths), g.segment_ids(lengths, 200)], feeds)


def test_bags_are_summed_into_their_places_in_a_concatenation(vector_width):
    feeds = table_feeds((37,))
    table, ids, values, lengths = placeholders(feeds)
    bags = [g.segment_sum(g.gather(table[:, :columns], ids), lengths) for columns in (37, 1, 33)]
    stacked = g.concatenate([g.segment_sum(x, lengths) for x in (values, values * values)], 0)
    assert_engines_agree([g.concatenate(bags, 1), stacked], feeds)


def test_an_update_of_more_rows_than_are_sorted_at_once():
    feeds = table_feeds((9,), count=5000)
    table, ids, values, _ = placeholders(feeds)
    assert_engines_agree([g.scatter(table, ids, values, mode) for mode in ("add", "set")], feeds)


def test_gathering_along_other_axes_and_from_views():
    feeds = table_feeds((6, 7))
    table, ids, *_ = placeholders(feeds)
    picks = [g.gather(table, ids[:40] % 6, axis) for axis in (1, 2)] + [g.gather(table[:, ::2, ::-1], ids)]
    assert_engines_agree([*picks, g.gather(g.arange(5000), ids)], feeds)


@pytest.mark.parametrize("columns", [1, 19, 32])
def test_a_rule_sees_repeated_rows_one_after_another(vector_width, columns):
    feeds = {**table_feeds((columns,)), "squares": np.zeros(50, np.float32), "rate": np.float32(0.1)}
    table, ids, values, _, squares, rate = placeholders(feeds)

    def row_wise_adagrad(row, square, gradient):
        square = square + (gradient * gradient).mean()
        return row - rate * gradient / (g.sqrt(square) + 1e-4), square

    updated = g.update_rows([table, squares], ids, [values], row_wise_adagrad)
    assert_engines_agree(dict(zip(["table", "squares"], updated, strict=True)), feeds, steps=2)


def test_a_rule_may_do_anything_to_its_row():
    feeds = {**table_feeds((4, 4), count=90), "rate": np.float32(0.1)}
    table, ids, values, _, rate = placeholders(feeds)

    def rule(row, value, other):
        return [g.stack([row[0], row[3], (row @ value)[1] * rate, other.sum(0)])]

    assert_engines_agree(
        {"table": g.update_rows([table], ids, [values, g.gather(values, ids)], rule)[0]}, feeds, steps=2
    )


@pytest.mark.parametrize("index_type", [np.int32, np.int64])
def test_merging_repeated_rows(index_type):
    feeds = table_feeds((5,), index_type)
    _, ids, values, _ = placeholders(feeds)
    assert_engines_agree([*g.merge_rows(g.Rows(ids, values)), *g.merge_rows(g.Rows(ids, values), average=True)], feeds)


@pytest.mark.parametrize("columns", [1, 2, 13, 64])
def test_sorting_is_stable_and_puts_nan_last(columns):
    x = np.random.default_rng(0).choice([0, -0.0, 1, 2, -3, np.nan, np.inf], (7, columns)).astype(np.float32)
    (keys,) = placeholders({"x": x})
    results = [g.argsort(keys), g.argsort(keys, 0, descending=True), g.argsort(keys > 0), g.cumsum(keys, 0)]
    assert_engines_agree(results, {"x": x})

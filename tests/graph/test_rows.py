"""Where the rows of a batch go. A claim that rows stay apart is checked by running the graph on parts."""

import numpy as np
import pytest

from netbuilder import graph as g
from netbuilder.graph.rows import MEMBERS, ROWS, RowFlow

W = g.constant(np.random.default_rng(0).normal(size=(4, 4)).astype(np.float32))


def followed(function, rows=4):
    """As many rows as steps and features, so that no size tells the axes apart."""
    sizes = g.FreeSizes({ROWS: rows})
    y = function(g.placeholder("x", (sizes[ROWS], 4, 4)))
    return RowFlow([y], sizes), y


def recurrent(x):
    first = g.full((x.shape[1], 4), 0.0)
    return g.scan(lambda h, row: [g.tanh(h @ W + row)] * 2, [first], [x])[1][0]


def value(function, x):
    return g.evaluate([function(g.constant(x))])[0]


APART = {
    "product": lambda x: g.relu(x @ W) + 1,
    "attention": lambda x: (x @ x.T) @ x,
    "norm": lambda x: (x - x.mean(-1, keepdims=True)) / x.max((1, 2), keepdims=True),
    "merged with time": lambda x: (x.transpose(1, 0, 2).reshape(-1, 4) @ W + W[0]).reshape(4, -1, 4).transpose(1, 0, 2),
    "recurrent": lambda x: recurrent(x.transpose(1, 0, 2)).transpose(1, 0, 2),
    "convolution": lambda x: g.max_pool(g.conv(x, W[None]), [2]),
    "sorted": lambda x: g.cumsum(g.sort(x, 1)),
    "joined": lambda x: g.concatenate([g.full((x.shape[0], 1, 4), 1.0), g.pad(x[:, 1:], [(0, 0), (0, 1), (0, 0)])], 1),
    "looked up": lambda x: g.gather(W, g.argmax(x)) + g.gather(x, g.arange(4), 1),
    "branch": lambda x: g.cond(W[0, 0] > 0, lambda: [x + 1], lambda: [x * 2])[0],
}
TIED = {
    "centred": lambda x: x - x.mean(0),
    "gram": lambda x: x[:, 0] @ x[:, 0].T,
    "time-major": recurrent,
    "neighbours": lambda x: g.gather(x, g.argmax(x[:, 0])),
    "running sum": lambda x: g.cumsum(x, 0),
    "flipped": lambda x: x[::-1],
    "position": lambda x: x + g.arange(x.shape[0], np.float32)[:, None, None],
    "count": lambda x: x / x.shape[0],
    "count as an int": lambda x: x * float(np.sqrt(x.shape[0])),
    "scrambled": lambda x: x.reshape(4, -1, 4).transpose(1, 0, 2),
    "branch on a row": lambda x: g.cond(x[0, 0, 0] > 0, lambda: [x + 1], lambda: [x * 2])[0],
    "tied in a loop": lambda x: g.scan(lambda h, row: [h + row - h.mean(0)], [x[:, 0]], [x.transpose(1, 0, 2)])[0][0],
    "same noise in each part": lambda x: x + g.uniform(x.shape, g.random_key(0)),
}


@pytest.mark.parametrize("name", APART)
def test_rows_that_stay_apart(name):
    flow, y = followed(APART[name])
    assert flow.keeps_apart(y) and flow.holds_for(1000)
    x = np.random.default_rng(1).normal(size=(7, 4, 4)).astype(np.float32)
    parts = [value(APART[name], part) for part in np.split(x, [4, 5])]
    np.testing.assert_allclose(np.concatenate(parts), value(APART[name], x), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", TIED)
def test_rows_that_meet(name):
    flow, y = followed(TIED[name])
    assert not flow.keeps_apart(y)


def test_a_branch_on_the_number_of_rows_holds_only_on_its_side():
    flow, y = followed(lambda x: x * 2 if x.shape[0] < 100 else x)
    assert (flow.keeps_apart(y), flow.holds_for(99), flow.holds_for(100)) == (True, True, False)


def test_bags_come_back_to_their_rows():
    sizes = g.FreeSizes({ROWS: 4, MEMBERS: 4})
    ids, lengths = (g.placeholder(name, (sizes[name],), np.int32) for name in (MEMBERS, ROWS))
    members = g.gather(W, ids)
    sums, means = g.segment_sum(members, lengths), g.segment_sum(members - members.mean(0), lengths)
    maxima = g.scatter(g.full(sums.shape, -9.0), g.segment_ids(lengths, ids.size), members, "maximum")
    flow = RowFlow([sums, means, maxima], sizes)
    assert [flow.keeps_apart(x) for x in (sums, maxima, means, members)] == [True, True, False, False]


def mask(x):
    return (x > 0).astype(np.float32)


@pytest.mark.parametrize(
    ("function", "kinds"),
    [
        (lambda x: x.mean() * 3 + (W * W).sum(), {"mean"}),
        (lambda x: x.mean(0).sum(), {"mean"}),
        (lambda x: (x / x.shape[0]).sum(), {"mean"}),
        (lambda x: x.sum() - x.mean(), {"sum", "mean"}),
        (lambda x: (x * mask(x)).sum() / mask(x).sum(), {"counted"}),
        (lambda x: (x * mask(x)).mean() / mask(x).mean(), {"counted"}),
        (lambda x: (x * (mask(x) / (mask(x).sum() + 1e-8))).sum(), {"counted"}),
        (lambda x: (x * mask(x)).sum() / g.maximum(mask(x).sum(0).sum(), 1), {"counted"}),
        (lambda x: x.sum() * g.where(mask(x).sum() > 0, 1 / mask(x).sum(), 0) + x.mean(), {"counted", "mean"}),
        (lambda x: ((x * mask(x)).sum(1) / mask(x).sum(1)).mean(), {"mean"}),
        (lambda x: g.sqrt((x * x).mean()), None),
        (lambda x: x.sum() / (mask(x).sum() + 1), None),
        (lambda x: x.mean() * x.mean(), None),
        (lambda x: x.max(), None),
    ],
)
def test_sums_means_and_masked_means_are_told_apart(function, kinds):
    flow, y = followed(function)
    terms = flow[y].terms
    found = terms and {
        "sum" if x.is_sum else "counted" if x.divisor is not None else "mean" for x in terms if x.sum is not None
    }
    assert (found, flow[y].tie is None) == (kinds, kinds is not None)


@pytest.mark.parametrize("index", [2, -3])
def test_an_index_along_an_axis_is_checked(index):
    x = g.constant(np.float32([[1, 2]]))
    assert g.evaluate([g.take_along_axis(x, g.constant([[-1, 0]]))])[0].tolist() == [[2, 1]]
    with pytest.raises(g.CheckError, match=f"index {index} .* 2 elements"):
        g.evaluate([g.take_along_axis(x, g.constant([[index]]))])

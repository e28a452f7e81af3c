import numpy as np
import pytest

from netbuilder import graph as g
from tests.support.engines import assert_engines_agree, placeholders, rows_of

ROWS, INPUTS, UNITS, RANK = 90, 70, 80, 4


def adapted(scaled, uses):
    rng = np.random.default_rng(0)
    shapes = {"x": (ROWS, INPUTS), "w": (UNITS, INPUTS), "up": (UNITS, RANK), "down": (RANK, INPUTS)}
    feeds = {name: rng.standard_normal(shape, np.float32) / 4 for name, shape in shapes.items()}
    x, w, up, down = placeholders(feeds)
    weight = w + scaled(up @ down)
    loss = sum(g.tanh((x + use) @ weight.T).sum() for use in range(uses))
    return dict(zip(("dup", "ddown", "dw"), g.gradients([loss], None, [up, down, w]), strict=True)), feeds


def dense_products(results, feeds):
    return sum(row.flops == 2 * ROWS * INPUTS * UNITS for row in rows_of(results, feeds))


@pytest.mark.parametrize(("scaled", "uses"), [(lambda x: x, 1), (lambda x: 2 * x, 2), (lambda x: x / 3, 1)])
def test_an_adapter_needs_no_dense_gradient(scaled, uses):
    results, feeds = adapted(scaled, uses)
    del results["dw"]
    assert dense_products(results, feeds) == uses
    assert_engines_agree(results, feeds, threads=(2,))


def test_a_dense_gradient_that_is_needed_anyway_is_used():
    results, feeds = adapted(lambda x: 2 * x, 1)
    assert not any(row.flops == 2 * ROWS * INPUTS * RANK for row in rows_of(results, feeds))
    assert_engines_agree(results, feeds, threads=())

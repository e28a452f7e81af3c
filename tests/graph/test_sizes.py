"""Free sizes act as plain numbers do, wherever the guards that they recorded hold."""

import copy
import math
import operator

import numpy as np
import pytest

from netbuilder import graph as g
from netbuilder.graph.measuring import AtSizes, static_numbers
from netbuilder.graph.sizes import Formulas

OPERATIONS = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, min, max]


def test_equal_expressions_are_one_object():
    sizes = g.FreeSizes({"batch": 3, "time": 7})
    b, t = sizes["batch"], sizes["time"]
    assert 2 * (t + 1) is t + 2 + t
    assert b * (t - 1) * 8 // ((t - 1) * 2) is 4 * b
    assert (t + 2 - 3) // 1 + 1 is t
    assert (4 * t + 5) // 2 is 2 * t + 2
    assert t - t == b * t % t == 0
    assert [repr(x) for x in (b * t, t - 1, 5 - 2 * t, t // 2)] == [
        "batch * time",
        "time - 1",
        "-2 * time + 5",
        "(time // 2)",
    ]
    assert max(1, b * t) > 1 and t != 1 and t
    assert not sizes.guards


@pytest.mark.parametrize("seed", range(20))
def test_random_arithmetic_gives_what_plain_numbers_give(seed):
    def program(a, b):
        rng, values = np.random.default_rng(seed), [a, b, 1, -2, 3, 8]
        for _ in range(12):
            x, y = (values[i] for i in rng.integers(len(values), size=2))
            operation = OPERATIONS[rng.integers(len(OPERATIONS))]
            values.append(operation(x, y) if y != 0 else x)
        return [*values, 1 / a, b**-0.5, math.ceil(a / 3)]

    sizes = g.FreeSizes({"a": 9, "b": 14})
    formulas = Formulas(sizes, program(sizes["a"], sizes["b"]))
    found = {(a, b): formulas([a, b]) for a in range(20) for b in range(20)}
    assert found[9, 14] is not None
    assert found[1, 14] is None
    assert all(values == program(*at) for at, values in found.items() if values is not None)


@pytest.mark.parametrize(
    "use",
    [int, float, range, np.zeros, np.sqrt, math.sqrt, hash, copy.deepcopy, "{:d}".format, lambda n: n.bit_length()],
)
def test_a_need_for_a_plain_number_pins_the_size(use):
    sizes = g.FreeSizes({"batch": 3, "time": 7})
    with g.origin("the operator"):
        assert np.all(use(sizes["time"] + 1) == use(8))
    assert sizes.pinned_names() == {"time": "the operator"}
    assert Formulas(sizes)([5, 7]) is not None
    assert Formulas(sizes)([3, 8]) is None


def test_a_size_passes_for_an_int():
    n = g.FreeSizes({"n": 5})["n"]
    assert isinstance(n, int) and isinstance(n / 2, float) and not isinstance(n, float)


def test_a_derived_size_records_no_guards():
    sizes = g.FreeSizes({"n": 5})
    found = g.derive(lambda n: {"small": min(n, 6), "odd": n % 2}, sizes["n"])
    assert Formulas(sizes, list(found.values()))([10]) == [6, 0]


@pytest.mark.parametrize("step", [None, 2, -1, -3])
def test_slices_of_a_free_axis(step):
    ends = [None, 0, 1, 4, -1, -4, 100, -100, lambda n: n - 2, lambda n: -n, lambda n: n // 2]
    for start in ends:
        for stop in ends:

            def key(n, start=start, stop=stop):
                return slice(*(end(n) if callable(end) else end for end in (start, stop)), step)

            sizes = g.FreeSizes({"n": 9})
            part = g.arange(sizes["n"])[key(sizes["n"])]
            assert not sizes.pins
            for n in (n for n in (2, 3, 4, 5, 9, 10, 101) if Formulas(sizes)([n]) is not None):
                assert g.evaluate([AtSizes(sizes, [n])(part)])[0].tolist() == list(range(n))[key(n)]


def test_arithmetic_on_a_shape_stays_free():
    sizes = g.FreeSizes({"batch": 4, "time": 7})
    shape = g.constant((sizes["batch"], sizes["time"], 12), np.int64)
    wanted = g.concatenate([g.gather(shape, g.constant([1, 0])) * 2, shape.prod(keepdims=True) / 3, g.constant([-1])])
    root = g.floor(g.sqrt(shape[1].astype(np.float32))).astype(np.int64)
    numbers = [*static_numbers(g.where(g.equal(wanted, -1), 1, wanted)), *static_numbers(root)]
    assert not sizes.pins
    assert Formulas(sizes, numbers)([5, 17]) == [34, 10, 340, 1, 4]


def test_the_message_of_a_check_gets_the_values():
    sizes = g.FreeSizes({"<rows>": 4})
    message = f"{sizes['<rows>']} rows, numbered 0 to {sizes['<rows>'] - 1}"
    assert AtSizes(sizes, [9]).text(message) == "9 rows, numbered 0 to 8"

"""Small graphs with branches and loops. Each takes the control functions, and then inputs of its default shapes."""

import inspect
import random
from types import SimpleNamespace

import numpy as np

from netbuilder import graph as g

CASES = []
_feeds = {}


def case(function):
    CASES.append(function)
    return function


def _holds(test):
    return bool(g.evaluate([test], _feeds)[0])


def _while_loop(test, step, state):
    while _holds(test(*state)):
        state = step(*state)
    return state


def _scan(step, state, sequences, reverse=False):
    outputs = {}
    for t in range(sequences[0].shape[0])[:: -1 if reverse else 1]:
        values = step(*state, *(x[t] for x in sequences))
        state, outputs[t] = values[: len(state)], values[len(state) :]
    return state, [g.stack(column) for column in zip(*(outputs[t] for t in sorted(outputs)), strict=True)]


PLAIN = SimpleNamespace(cond=lambda test, a, b: a() if _holds(test) else b(), while_loop=_while_loop, scan=_scan)
"""The control functions as Python's own `if`, `while` and `for`."""


def build(function, control=g, dtype=np.float64):
    """A case's placeholders by name, its outputs, and arrays to feed."""
    rng = np.random.default_rng(0)
    shapes = {name: p.default for name, p in list(inspect.signature(function).parameters.items())[1:]}
    _feeds.clear()
    _feeds.update({name: np.asarray(0.7 * rng.normal(size=shape), dtype) for name, shape in shapes.items()})
    inputs = {name: g.placeholder(name, shape, dtype) for name, shape in shapes.items()}
    return inputs, list(function(control, **inputs)), dict(_feeds)


def _count(c, trips, step, state):
    start = [g.constant(0, np.int32), *state]
    return c.while_loop(lambda i, *_: i < trips, lambda i, *rest: [i + 1, *step(*rest)], start)


@case
def both_branches(c, x=(3, 4), w=(4, 4)):
    twice = 2 * x  # Both this and `x` are captured, and one depends on the other.
    branches = (lambda: [g.tanh(x @ w) * twice, x]), (lambda: [twice, g.ones_like(x)])
    return [*c.cond((x * x).sum() > 0, *branches), *c.cond((x * x).sum() < 0, *branches)]


@case
def counted_loop(c, x=(2, 3), w=(3, 3), b=(3,)):
    return _count(c, 7, lambda h, total: [g.tanh(h @ w + b), total + h.sum()], [x, b[0]])


@case
def loop_that_the_data_ends(c, x=(3,), rate=()):
    return c.while_loop(lambda y: (y * y).sum() < 50, lambda y: [y * (1.5 + rate * rate)], [x])


@case
def loop_that_never_runs(c, x=(3,), w=(3,)):
    return _count(c, 0, lambda y: [y * w], [x])


@case
def swapped_states(c, x=(3,), y=(3,), xs=(4, 3)):
    final, outputs = c.scan(lambda a, b, same, row: [b, a * row, same, a, same], [x, y, x], [xs])
    return [*_count(c, 3, lambda a, b: [b, a], [x, y]), *final, *outputs]


@case
def branch_in_loop_in_loop(c, x=(3,), w=(3,)):
    def inner(y):
        return c.cond(y.sum() > 0, lambda: [g.sin(y * w) - 0.5], lambda: [y * y + w])

    return _count(c, 3, lambda y: _count(c, 2, inner, [y])[1:], [x])


@case
def stacked_layers(c, xs=(5, 2, 3), h=(2, 4), u=(4, 3), w=(4, 4), v=(4, 4), r=(4, 4), b=(4,), out=(4, 2)):
    def step(low, high, x):
        low = g.tanh(x @ u.T + low @ w.T + b)
        high = g.sigmoid(low @ v.T + high @ r.T) * high
        return [low, high, high @ out, low]

    final, outputs = c.scan(step, [h, h], [xs])
    return [*final, *outputs]


@case
def reversed_with_a_mask(c, xs=(4, 3, 6), h=(3, 3), w=(3, 6)):
    def step(state, count, x, t):
        gate, candidate = g.split(state @ w + x, [3, 3], axis=1)
        updated = g.where((t < g.constant([4, 2, 0], np.int32))[:, None], g.sigmoid(gate) * candidate, state)
        return [updated, count + t, g.concatenate([updated, x], 1).max(1), w.T @ state, w]

    final, outputs = c.scan(step, [h, g.constant(0, np.int32)], [xs, g.arange(4)], reverse=True)
    return [*final, *outputs]


@case
def rows_of_a_table(c, table=(6, 3), h=(2, 3), w=(3, 3)):
    ids = g.constant([[0, 5], [5, 5], [2, 1]], np.int32)

    def step(state, row):
        looked_up = g.gather(table, g.check(row, row < 6, "no such row"))
        state = g.tanh(looked_up @ w + state * g.gather(table, row))
        return [state, g.cumsum(state, 1), g.gather(state, row % 2)]

    return c.scan(step, [h], [ids])[1]


@case
def custom_gradients_inside(c, xs=(3, 4), w=(4,)):
    def softplus(x):
        slope = g.sigmoid(x * w)  # Only the gradient reads this.
        return g.custom_gradient(g.log1p(g.exp(x * w)), [x, w], lambda dy: [dy * slope * w, dy * slope * x])

    (scanned,), outputs = c.scan(lambda h, x: [softplus(h + x), softplus(x)], [w], [xs])
    (branched,) = c.cond(scanned.sum() > 0, lambda: [softplus(scanned)], lambda: [w])
    return [*outputs, *_count(c, 2, lambda y: [softplus(y)], [branched])]


@case
def all_nested(c, xs=(3, 2, 3), h=(3,), w=(3,)):
    def over(rows, start):
        return c.scan(lambda state, row: [g.tanh(state * w + row)], [start], [rows])[0]

    def step(state, rows):
        (state,) = c.cond(
            rows.sum() > 0, lambda: over(rows, state), lambda: _count(c, 2, lambda y: [y * w], [state])[1:]
        )
        return [*over(rows, state), state]

    (final,), outputs = c.scan(step, [h], [xs])
    return [*outputs, *_count(c, 2, lambda y: over(xs[0], y), [final])]


def random_case(seed):
    """A random program of nested branches, loops and scans over 4 by 4 matrices, in which anything reads anything."""

    def block(c, values, count, depth, seed):
        rng, values = random.Random(seed), list(values)
        for _ in range(rng.randint(1, 4)):
            values += statement(c, values, depth, rng)
        return [rng.choice(values[-5:] if rng.random() < 0.8 else values) for _ in range(count)]

    def statement(c, values, depth, rng):
        seen, (a, b) = list(values), (rng.choice(values[-4:]), rng.choice(values))
        count, first, second = rng.randint(1, 3), rng.random(), rng.random()
        state = [rng.choice(seen) for _ in range(count)]

        def inner(seed, extra=0):
            return lambda *given: block(c, [*seen, *given], count + extra, depth - 1, seed)

        kind = rng.randrange(9 if depth else 5)
        if kind == 5:
            return c.cond(a[0, 1] > 0.01, inner(first), inner(second))
        if kind == 6:
            return _count(c, rng.randrange(4), inner(first), state)[1:]
        if kind > 6:
            final, (outputs,) = c.scan(inner(first, 1), state, [g.stack([a, b.T, a * b])], reverse=second < 0.5)
            return [*final, outputs.mean(0)]
        left, right = g.split(a, [1, 3], 1)
        return [
            [g.tanh(a @ b), g.sin(a + b), a.T, g.concatenate([right * b[:, :3], g.cos(left)], 1), a * b.mean(0)][kind]
        ]

    def program(c, x=(4, 4), y=(4, 4)):
        return block(c, [x, y, *block(c, [x, y], 2, 2, seed)], 3, 2, -seed - 0.5)

    program.__name__ = f"random_{seed}"
    return program

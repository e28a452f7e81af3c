"""Branches, and loops whose length is known only when they run."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from netbuilder.errors import ShapeError
from netbuilder.graph.autodiff import Gradient, accumulate, dense
from netbuilder.graph.blocks import results
from netbuilder.graph.elementwise import equal, where
from netbuilder.graph.indexing import gather, scatter
from netbuilder.graph.regions import Body, Region, describe, differentiable, through_rewritten, types_of
from netbuilder.graph.sizes import derive
from netbuilder.graph.sources import constant, full, zeros_like
from netbuilder.graph.tensor import Primitive, Tensor

Step = Callable[..., Sequence[Tensor]]

# A loop's gradient keeps this many of the loop's states: as many as fit in the bytes, within the two limits.
_CHECKPOINT_BYTES = 2**22
_FEWEST_CHECKPOINTS, _MOST_CHECKPOINTS = 8, 256


@dataclass(frozen=True)
class Cond(Primitive):
    """Runs one of two bodies. Inputs: a boolean, the arguments of `then`, and those of `otherwise`."""

    then: Body
    otherwise: Body

    def evaluate(self, node: Tensor, /, *arrays: Any) -> list[np.ndarray]:
        split = 1 + len(self.then.parameters)
        return self.then.evaluate(arrays[1:split]) if arrays[0] else self.otherwise.evaluate(arrays[split:])

    def gradient(self, node: Tensor, dy: Mapping[int, Tensor], /) -> Sequence[Gradient]:
        def rewrite(test: Tensor, *inputs: Tensor) -> list[Tensor]:
            split = len(self.then.parameters)
            return cond(test, lambda: self.then.inline(inputs[:split]), lambda: self.otherwise.inline(inputs[split:]))

        return through_rewritten(node, dy, rewrite)


@dataclass(frozen=True)
class While(Primitive):
    """Replaces the state by the body's outputs while its first value, a boolean, holds.

    Inputs: the state, then what the body captured.
    """

    body: Body

    def evaluate(self, node: Tensor, /, *arrays: Any) -> Sequence[np.ndarray]:
        count = len(self.body.outputs)
        state: Sequence[np.ndarray] = arrays[:count]
        while state[0]:
            state = self.body.evaluate([*state, *arrays[count:]])
        return state

    def gradient(self, node: Tensor, dy: Mapping[int, Tensor], /) -> Sequence[Gradient]:
        def rewrite(*inputs: Tensor) -> list[Tensor]:
            start, captured = inputs[: len(self.body.outputs)], inputs[len(self.body.outputs) :]
            return while_loop(lambda going, *_: going, lambda *state: self.body.inline([*state, *captured]), start)

        return through_rewritten(node, dy, rewrite)


def _truth(test: Tensor) -> Tensor:
    if test.dtype != bool or test.size != 1:
        raise ShapeError(f"a condition must be a single boolean, not {describe([test])}")
    return test.reshape(())


def cond(test: Tensor, then: Step, otherwise: Step) -> list[Tensor]:
    """The tensors that `then()` returns if `test` holds, and else those of `otherwise()`, of the same shapes.

    Only the chosen branch runs: the other one's checks cannot fail, and its NaN cannot reach a gradient.
    """
    test = _truth(test)
    first, second = Region(then, []), Region(otherwise, [])
    if types_of(first.outputs) != types_of(second.outputs):
        raise ShapeError(f"one branch gives {describe(first.outputs)}, but the other {describe(second.outputs)}")
    inputs = list(dict.fromkeys(first.captured + second.captured))

    def backward(seeds: list[Tensor | None]) -> Sequence[Gradient]:
        def through(branch: Region) -> list[Tensor]:
            found = dict(zip(branch.captured, branch.pull_back(seeds), strict=True))
            given = {seed: seed for seed in seeds if seed is not None}
            return branch.replay([dense(found.get(x), x) for x in inputs], given)

        return cond(test, lambda: through(first), lambda: through(second))

    (then_body, then_inputs), (else_body, else_inputs) = first.close(), second.close()
    values = results(Cond(then_body, else_body), [test, *then_inputs, *else_inputs], first.outputs)
    return differentiable(values, inputs, backward)


def while_loop(test: Callable[..., Tensor], step: Step, state: Sequence[Tensor]) -> list[Tensor]:
    """The state after `state = step(*state)` has been repeated while `test(*state)` holds. Its shapes cannot change.

    The gradient replays the loop from checkpoints. Up to their number, that takes time in proportion to the trips;
    beyond it, each trip is recomputed from the checkpoint before it.
    """

    def counted_step(going: Tensor, trips: Tensor, *before: Tensor) -> list[Tensor]:
        after = list(step(*before))
        if types_of(after) != types_of(before):
            raise ShapeError(f"a loop starts from {describe(before)}, but its body gives {describe(after)}")
        return [_truth(test(*after)), trips + 1, *after]

    start = [_truth(test(*state)), constant(0, np.int64), *state]
    region = Region(counted_step, types_of(start))
    body, captured = region.close()
    _, trips, *final = results(While(body), [*start, *captured], start)

    def backward(seeds: list[Tensor | None]) -> Sequence[Gradient]:
        state_before = _replayer(lambda *values: body.inline([*values, *captured]), start, trips)
        return _unwind(region, state_before, trips, [dense(seed, x) for seed, x in zip(seeds, final, strict=True)])

    return differentiable(final, [*state, *region.captured], backward)


def _repeat(count: Tensor, step: Step, state: Sequence[Tensor]) -> list[Tensor]:
    """The state after `state = step(trip, *state)` for each trip in range(count)."""
    start = [constant(0, np.int64), *state]
    return while_loop(lambda trip, *_: trip < count, lambda trip, *rest: [trip + 1, *step(trip, *rest)], start)[1:]


def _replayer(step: Step, start: Sequence[Tensor], trips: Tensor) -> Callable[[Tensor], list[Tensor]]:
    """A function from the number of a trip to the state before it."""
    state_bytes = sum(x.size * x.dtype.itemsize for x in start)
    capacity = derive(min, derive(max, _CHECKPOINT_BYTES // state_bytes, _FEWEST_CHECKPOINTS), _MOST_CHECKPOINTS)
    spacing = (trips + (capacity - 1)) / capacity
    count = len(start)

    def record(trip: Tensor, *values: Tensor) -> list[Tensor]:
        state, tables = values[:count], values[count:]
        row = where(equal(trip % spacing, 0), trip / spacing, -1)
        return [*step(*state), *(scatter(table, row, x, "set") for table, x in zip(tables, state, strict=True))]

    checkpoints = _repeat(trips, record, [*start, *(full((capacity, *x.shape), 0, x.dtype) for x in start)])[count:]

    def state_before(trip: Tensor) -> list[Tensor]:
        nearest = [gather(table, trip / spacing) for table in checkpoints]
        return _repeat(trip % spacing, lambda _, *state: step(*state), nearest)

    return state_before


def _unwind(
    region: Region, state_before: Callable[[Tensor], list[Tensor]], trips: Tensor, seeds: Sequence[Tensor]
) -> list[Tensor]:
    """The gradients of a loop's first state and of what it captured, from the last trip to the first."""
    count, state = len(seeds), region.parameters[2:]

    def undo_trip(done: Tensor, *sums: Tensor) -> list[Tensor]:
        found = region.pull_back([None, None, *sums[:count]])[2:]
        updated = [dense(gradient, x) for gradient, x in zip(found, state, strict=False)]
        for total, gradient in zip(sums[count:], found[count:], strict=True):
            updated.append(total if gradient is None else dense(accumulate([total, gradient]), total))
        before = dict(zip(region.parameters, state_before(trips - 1 - done), strict=True))
        return region.replay(updated, before)

    return _repeat(trips, undo_trip, [*seeds, *map(zeros_like, region.captured)])

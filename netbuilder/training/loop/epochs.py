"""Where the batches of an epoch come from."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Iterator, Sized
from typing import Any

import numpy as np

from netbuilder.errors import DataError, NetBuilderError, NetBuilderWarning, ShapeError
from netbuilder.training.feeding.tables import Columns, Dataset
from netbuilder.training.loop.rollback import Rollback
from netbuilder.training.loop.stepping import CompiledEpoch, Stepper
from netbuilder.training.state import CURSOR, SEED


class EpochRunner:
    """Runs the rest of an epoch, from the place that the state's cursor holds, a few steps at a time."""

    identity: list[Any]
    """An interrupted epoch can go on only with a source of the same identity."""
    steps_per_epoch: int | None
    batch_shapes: object = None
    """Equal for sources whose steps take equally long."""
    slice_seconds = 0.05
    """How long one `advance` should take. Python's signal handlers run only between two compiled calls."""

    def __init__(self, stepper: Stepper) -> None:
        self.stepper, self.state = stepper, stepper.state

    def begin(self, epoch: int) -> None:
        raise NotImplementedError

    def advance(self, most: int) -> int | None:
        """Take up to `most` steps and say how many; None at the end of the epoch."""
        raise NotImplementedError

    def steps_done(self) -> int:
        """Of the present epoch."""
        raise NotImplementedError

    def settle(self) -> None:
        """Make sure that the parameters are finite, before anyone else sees them."""

    def close(self) -> None:
        """Let go of the user's data."""


class ArrayEpochs(EpochRunner):
    """Batches of a data set, in an order that depends only on the seed and the epoch."""

    def __init__(self, stepper: Stepper, rollback: Rollback, data: Dataset, batch_size: int, shuffle: bool) -> None:
        super().__init__(stepper)
        self.data, self.batch_size, self.shuffle = data, batch_size, shuffle
        self.identity = ["rows", data.rows, shuffle]
        self.steps_per_epoch = -(-data.rows // batch_size)
        self.batch_shapes = batch_size, [array.size // data.rows for array in data.columns.values()]
        tables = data.gatherable() if stepper.compiles_epochs else None
        self.compiled = None if tables is None else CompiledEpoch(stepper, rollback, data, tables, batch_size)

    def begin(self, epoch: int) -> None:
        self.order = np.arange(self.data.rows, dtype=np.int64)
        if self.shuffle:
            self.order = _shuffled(self.order, self.state.count(SEED), epoch)
        if self.compiled is not None:
            self.stepper.flush()
            self.stepper.has_updated = True
            self.compiled.open()
            self.compiled.begin(self.order)

    def advance(self, most: int) -> int | None:
        cursor = self.state.count(CURSOR)
        if cursor >= self.data.rows:
            return None
        if self.compiled is not None:
            return self.compiled.advance(most)
        self.stepper.step_rows(self.data, self.order[cursor : cursor + self.batch_size])
        return 1

    def steps_done(self) -> int:
        return -(-self.state.count(CURSOR) // self.batch_size)

    def settle(self) -> None:
        if self.compiled is not None:
            self.compiled.settle()

    def close(self) -> None:
        if self.compiled is not None:
            self.compiled.close()


def _shuffled(rows: np.ndarray, seed: int, epoch: int) -> np.ndarray:
    """Sorts by random high bits. That is quicker than NumPy's shuffle, and the same in all its versions."""
    low = np.int64((1 << len(rows).bit_length()) - 1)
    keys = np.random.PCG64([seed, epoch]).random_raw(len(rows)).view(np.int64)
    keys &= ~low
    keys |= rows
    keys.sort()
    keys &= low
    return keys


class StreamEpochs(EpochRunner):
    """The batches of an iterable, as they come."""

    def __init__(
        self, stepper: Stepper, batches: Any, convert: Callable[[Any], Columns], batch_size: int | None
    ) -> None:
        super().__init__(stepper)
        self.batches, self.convert, self.batch_size = batches, convert, batch_size
        try:
            self.steps_per_epoch = len(batches) if isinstance(batches, Sized) else None
        except TypeError:  # A loader over a stream has the method, but no length.
            self.steps_per_epoch = None
        self.identity = ["batches", self.steps_per_epoch]

    def begin(self, epoch: int) -> None:
        batches = self.batches() if callable(self.batches) else self.batches
        try:
            self._iterator = iter(batches)
        except TypeError:
            raise DataError(f"The data function must return batches, but gave {type(batches).__name__}.") from None
        self._is_empty = not (done := self.steps_done())
        # An iterator stands where the interrupted fit, or its owner, left it. All else starts from the top.
        if not isinstance(self.batches, Iterator) and sum(1 for _ in itertools.islice(self._iterator, done)) < done:
            message = f"The interrupted epoch had taken {done} batches, but this data has fewer: that epoch ends here."
            warnings.warn(message, NetBuilderWarning, stacklevel=5)

    def advance(self, most: int) -> int | None:
        try:
            batch = next(self._iterator)
        except StopIteration:
            if self._is_empty:
                raise DataError(
                    "The data is empty: it gave no batch. A generator can be run through only once."
                ) from None
            self.steps_per_epoch = self.steps_done()
            return None
        try:
            rows = self.stepper.step_batch(self.convert(batch))
        except (DataError, ShapeError) as error:
            raise _in_batch(error, self.steps_done()) from error.__cause__
        if self.batch_size not in (None, rows) and (rows > (self.batch_size or 0) or self.steps_per_epoch != 1):
            message = (
                f"batch_size={self.batch_size} is not used: batches are taken as they come, here with {rows} rows."
            )
            warnings.warn(message, NetBuilderWarning, stacklevel=5)
        self._is_empty, self.batch_size = False, None
        return 1

    def steps_done(self) -> int:
        return self.state.count(CURSOR)


def _in_batch(error: NetBuilderError, number: int) -> NetBuilderError:
    error.args = (f"In batch {number}: {error}",)
    return error

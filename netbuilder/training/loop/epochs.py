"""Where the batches of an epoch come from."""

from __future__ import annotations

import itertools
import warnings
import zlib
from collections.abc import Callable, Iterator, Sized
from typing import Any

import numpy as np

from netbuilder.errors import DataError, NetBuilderWarning, ShapeError
from netbuilder.training.feeding.checks import DataChecker
from netbuilder.training.feeding.sequences import like_batches
from netbuilder.training.feeding.tables import NO_BATCH, Columns, Dataset, count_rows, row_columns
from netbuilder.training.loop.compiled import CompiledEpoch
from netbuilder.training.loop.hooks import Hooks
from netbuilder.training.loop.picking import Picker
from netbuilder.training.loop.stepping import Stepper
from netbuilder.training.state import CURSOR, SEED


class EpochRunner:
    """Runs the rest of an epoch, from the place that the state's cursor holds, a few steps at a time."""

    identity: list[Any]
    """An interrupted epoch can go on only with a runner of the same identity."""
    steps_per_epoch: int | None
    batch_shapes: object = None
    """Equal for runners whose steps take equally long."""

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

    def __init__(
        self,
        stepper: Stepper,
        read: Callable[[], Dataset],
        checker: DataChecker,
        batch_size: int,
        shuffle: bool,
        hooks: Hooks,
    ) -> None:
        super().__init__(stepper)
        self.batch_size, self.shuffle = batch_size, shuffle
        self._read, self._checker, self._hooks = read, checker, hooks
        self._open(read())
        rows = self.data.rows
        self.identity = ["rows", rows, shuffle]
        if self.data.sequences:  # Their order depends on the batch size and on the lengths.
            self.identity += [batch_size, *(zlib.crc32(each.lengths.data) for each in self.data.sequences.values())]
        self.steps_per_epoch = -(-rows // batch_size)
        self.batch_shapes = batch_size, [array.size // rows for array in self.data.columns.values()]

    def _open(self, data: Dataset) -> None:
        self.data = data
        picker = self.picker() if self.stepper.compiles_epochs else None
        self.compiled = None if picker is None else CompiledEpoch(self.stepper, picker, self.batch_size)
        self._checker.check(data, self.batch_size, self.compiled.unscanned if self.compiled else ())

    def picker(self) -> Picker | None:
        """A callback may change the arrays, and steps must see that whether or not their layout calls for a copy."""
        may_copy = not self._hooks.may_change_in_epoch
        tables = self.data.gatherable(may_copy)
        return None if tables is None else Picker(self.state.memory, self.data, tables, may_copy)

    def begin(self, epoch: int) -> None:
        if self._hooks.may_change:
            if (data := self._read()).rows != self.data.rows:
                raise DataError(f"The data had {self.data.rows} rows when fit began, and now has {data.rows}.")
            self._open(data)
        self.order = np.arange(self.data.rows, dtype=np.int64)
        if self.shuffle:
            self.order = _shuffled(self.order, self.state.count(SEED), epoch)
            if self.data.sequences:
                self.order = like_batches(self.order, list(self.data.sequences.values()), self.batch_size)
        if self.compiled is not None:
            self.stepper.flush()
            self.stepper.has_updated = True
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
        self.stepper.close()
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
                raise DataError(NO_BATCH) from None
            self.steps_per_epoch = self.steps_done()
            return None
        try:
            self.stepper.step_batch(columns := self.convert(batch))
        except (DataError, ShapeError) as error:
            error.args = (f"In batch {self.steps_done()}: {error}",)
            raise
        if (size := self.batch_size) is not None:
            rows = count_rows(row_columns(columns, self.stepper.inputs))
            if rows > size or (rows < size and self.steps_per_epoch != 1):
                message = f"batch_size={size} is not used: batches are taken as they come, here with {rows} rows."
                warnings.warn(message, NetBuilderWarning, stacklevel=6)
        self._is_empty, self.batch_size = False, None
        return 1

    def steps_done(self) -> int:
        return self.state.count(CURSOR)

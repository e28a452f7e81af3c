"""From the data that `fit` was given to epochs that can run. Whatever is wrong with it shows before the first step."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from netbuilder import execution as ex
from netbuilder.errors import ArgumentError, DataError, NetBuilderError
from netbuilder.limits import reserve
from netbuilder.training.feeding.checks import DataChecker
from netbuilder.training.feeding.tables import (
    Columns,
    Dataset,
    Inputs,
    Reader,
    count_rows,
    is_stream,
    row_columns,
    whole,
)
from netbuilder.training.feeding.weights import CLASS_WEIGHTS, ROW_WEIGHTS, RowWeights, WeightedClasses
from netbuilder.training.loop.epochs import ArrayEpochs, EpochRunner, StreamEpochs
from netbuilder.training.loop.hooks import Hooks
from netbuilder.training.loop.stepping import Stepper
from netbuilder.training.state import CURSOR
from netbuilder.training.step import objective
from netbuilder.training.step.builder import StepBuilder


def require_repeatable(**given: Any) -> None:
    for name, data in given.items():
        if isinstance(data, Iterator):
            raise ArgumentError(
                f"{name} is a generator or iterator, which is used up after one epoch. Pass a list of batches, "
                "or the generator's function itself, which is then called for each epoch."
            )


def row_weights(builder: StepBuilder, class_weights: Any, sample_weights: Any) -> RowWeights | None:
    if class_weights is None and sample_weights is None:
        return None
    weights = RowWeights(class_weights, sample_weights)
    if weights.classes is not None:
        builder.state.memory.put(CLASS_WEIGHTS, weights.by_class)
    return weights


def epochs_of(
    stepper: Stepper,
    data: Any,
    read: Reader,
    batch_size: int | None,
    shuffle: bool,
    weights: RowWeights | None,
    hooks: Hooks,
) -> EpochRunner:
    inputs, builder, classes = stepper.inputs, stepper.builder, stepper.kind.classes
    label = classes and objective.labelled(builder.definition.forward_instructions, builder.loss).inputs[1]

    def columns_of(table: Any) -> Columns:
        columns = read(table, inputs)
        if weights is None:
            return columns
        return {ROW_WEIGHTS: weights.of(table, count_rows(row_columns(columns, inputs)))} | columns

    def dataset() -> Dataset:
        found = Dataset(columns_of(data), inputs)
        if weights is not None:
            weights.require_some(found.columns[ROW_WEIGHTS], found.columns.get(label or ""))
        if batch_size is None:
            raise ArgumentError("fit needs a batch_size to cut arrays into batches.")
        if not row_columns(found.columns, inputs):
            raise DataError("The loss reads no input with rows, so there is nothing to cut into batches. Use step.")
        reserve(16 * found.rows, f"The order of {found.rows:,} rows")
        return found

    if stepper.kind.cursor == "rows":
        return ArrayEpochs(stepper, dataset, _checker(stepper, classes), batch_size or 1, shuffle, hooks)
    if weights is not None and weights.samples is not None:
        raise ArgumentError("With batches, put each one's weights in it, and pass their key as sample_weights.")

    def batch_of(table: Any) -> Columns:
        batch = whole(columns_of(table), inputs)
        if classes is not None and not stepper.state.count(CURSOR):  # No step sees a class that the net has not.
            _checker(stepper, classes).check(Dataset(batch, inputs), len(batch[ROW_WEIGHTS]))
        return batch

    return StreamEpochs(stepper, data, batch_of, batch_size)


def check_validation(stepper: Stepper, data: Any, read: Reader, inputs: Inputs, batch_size: int | None) -> None:
    """A slip must not wait for the end of a long epoch."""
    try:
        if not is_stream(data):
            columns = read(data, inputs)
            if batch_size is not None:
                _checker(stepper).check(Dataset(columns, inputs), batch_size)
        elif isinstance(data, list | tuple):
            if not data:
                raise DataError("The data is empty: it has no batch.")
            read(data[0], inputs)
    except NetBuilderError as error:
        error.args = (f"In the validation data: {error}",)
        raise


def _checker(stepper: Stepper, classes: WeightedClasses | None = None) -> DataChecker:
    def checker() -> DataChecker:
        forward = ex.prune(builder.definition.forward_instructions, [builder.loss, *metrics], effects=False)
        forward += [] if classes is None else objective.class_checks(forward, builder.loss, classes)
        return DataChecker(forward, builder.inputs, builder.state.store, builder.state.threads)

    builder, metrics = stepper.builder, stepper.kind.metrics
    return builder.once((DataChecker, metrics, classes), checker)

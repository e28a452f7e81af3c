"""Seeded mutations of every case: an operator gives a result or one of our own errors, and nothing else."""

from __future__ import annotations

import random
import warnings
from collections import defaultdict

import numpy as np
import pytest

from netbuilder import core
from netbuilder.errors import ArgumentError, DataError, NetBuilderError, ShapeError
from netbuilder.graph import NoGradientError
from netbuilder.ops import lookup
from tests.support.operator_cases import CASES
from tests.support.operator_cases.case import Case
from tests.support.operators import apply, forward, forward_and_backward

pytestmark = pytest.mark.usefixtures("reference_engine")

TRIALS = 30
GUARDED = ("labels", "indices", "lengths", "segment_ids", "ranges")
BY_OPERATOR = defaultdict(list)
for each in CASES:
    BY_OPERATOR[each.operator].append(each)


def mutated_array(x, rng):
    shape = list(x.shape)
    choice = rng.randrange(6)
    if choice == 0:
        return (
            x.astype(rng.choice([np.float32, np.float64, np.int32, np.int64, np.uint8, bool]))
            if x.dtype != object
            else np.zeros(x.shape)
        )
    if choice == 1 and x.size and x.dtype.kind in "if":
        x = x.copy()
        wrong = [np.nan, np.inf, -1.0, 0.0] if x.dtype.kind == "f" else [-1, -7, 0, 9, np.iinfo(x.dtype).min]
        x.flat[rng.randrange(x.size)] = rng.choice(wrong)
        return x
    if choice == 2:
        shape.insert(rng.randint(0, len(shape)), rng.choice([1, 2]))
    elif choice == 3 and shape:
        del shape[rng.randrange(len(shape))]
    elif choice == 4 and shape:
        shape[rng.randrange(len(shape))] = rng.choice([0, 1, 5])
    else:
        shape = rng.choice([[], [0], [1]])
    return np.resize(x if x.size else np.full(1, b"" if x.dtype == object else 0, x.dtype), shape)


def mutated_argument(value, rng):
    if isinstance(value, list):
        return rng.choice([value[1:], value * 2, [mutated_argument(each, rng) for each in value]])
    if isinstance(value, str):
        return "other"
    return rng.choice([-3, -1, 0, 1, 2, 7]) if isinstance(value, int) else rng.choice([-1.0, 0.0, 9.0, np.inf, np.nan])


def mutated(case, rng):
    inputs, arguments = case.inputs(), dict(case.arguments)
    for _ in range(rng.randint(1, 2)):
        if arguments and (not inputs or rng.random() < 0.3):
            name = rng.choice(sorted(arguments))
            arguments[name] = mutated_argument(arguments[name], rng)
        elif inputs and rng.random() < 0.1:
            inputs.pop()
        elif inputs and rng.random() < 0.2:
            seed = rng.random()
            inputs = [mutated_array(x, random.Random(seed)) for x in inputs]
        elif inputs:
            place = rng.randrange(len(inputs))
            inputs[place] = mutated_array(inputs[place], rng)
    return Case(case.operator, *inputs, outputs=len(case.output_names), seeded=case.seeded, **arguments)


@pytest.mark.parametrize("operator", sorted(BY_OPERATOR))
def test_mutated_cases_give_a_result_or_a_clear_error(operator):
    rng = random.Random(operator)
    for _ in range(TRIALS):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            case = mutated(rng.choice(BY_OPERATOR[operator]), rng)
            try:
                forward_and_backward(case)
            except NetBuilderError as error:
                assert operator in str(error), case.id
                assert error.__cause__ is None, f"{case.id} has no check of its own for: {error}"


def guarded_inputs():
    for case in CASES:
        names = [name for name, p in lookup(case.operator).signature.parameters.items() if p.kind != p.KEYWORD_ONLY]
        for place, (name, x) in enumerate(zip(names, case.inputs(), strict=False)):
            if name in GUARDED and x.size and x.dtype.kind == "i":
                yield pytest.param(case, place, id=f"{case.id}-{name}")


@pytest.mark.parametrize(("case", "place"), list(guarded_inputs()))
def test_a_negative_or_fractional_label_index_or_length_is_refused_by_name(case, place):
    inputs = case.inputs()
    inputs[place].flat[-1] = -9
    with pytest.raises((DataError, ShapeError), match=f"'in{place}'"):
        forward(case, inputs)
    inputs[place] = case.inputs()[place].astype(np.float32) + 0.9
    with pytest.raises(ShapeError, match=f"'in{place}'"):
        forward(case, inputs)


# These have no upper bound, or take their output's size from the input.
UNBOUNDED = ("SparseToDenseMask", "SequenceMask", "UnpackSegments")


@pytest.mark.parametrize(("case", "place"), [p for p in guarded_inputs() if p.values[0].operator not in UNBOUNDED])
def test_an_int64_that_would_wrap_to_a_valid_int32_is_refused(case, place):
    inputs = case.inputs()
    inputs[place] = inputs[place].astype(np.int64)
    inputs[place].flat[-1] += 2**48
    with pytest.raises(NetBuilderError):
        forward(case, inputs)


@pytest.mark.parametrize("operator", ["SoftmaxWithLoss", "LabelCrossEntropy", "Accuracy"])
@pytest.mark.parametrize("label", [2, 5, 2**32])
def test_a_label_beyond_the_classes_is_reported_with_its_row(operator, label):
    with pytest.raises(DataError, match=f"'in1' has the label {label} at position 1, but there are 2 classes"):
        apply(operator, [[0.5, 0.5], [0.5, 0.5]], np.array([0, label]), outputs=2 if "Loss" in operator else 1)


@pytest.mark.parametrize(
    ("operator", "inputs", "arguments", "error", "message"),
    [
        ("SparseLengthsSum", ([[1.0]], [0, 0, 0], [1, 1]), {}, DataError, "add up to 2, not to the 3 rows"),
        ("SparseLengthsSum", ([[1.0]], [0, -1], [1]), {}, DataError, "'in1' has the index -1|add up to 1"),
        ("Gather", ([1.0, 2.0], [0, 2]), {}, DataError, "index 2 at position 1, but there are 2 rows"),
        ("SortedSegmentSum", ([1.0, 2.0], [1, 0]), {}, DataError, "count up from 0"),
        ("Div", ([1], [0]), {}, DataError, "divisor 'in1' is zero"),
        ("SoftmaxWithLoss", ([[1.0, 2.0]], [[0.5, 0.6]]), {"label_prob": 1, "outputs": 2}, DataError, "add up to 1.1"),
        ("FC", ([[1.0, 2.0]], [[1.0]], [0.0]), {}, ShapeError, "2 feature.* made for 1"),
        ("Sum", ([1.0], [1.0, 2.0]), {}, ShapeError, "must agree in shape"),
        ("Conv", (np.ones((1, 1, 3, 3)),) * 2, {"kernel": 2}, ShapeError, r"kernel is \(2, 2\)"),
        ("Conv", (np.ones((1, 1, 3, 3)),) * 2, {"stride": 1, "stride_h": 2}, ArgumentError, "disagree"),
        ("MaxPool", (np.ones((1, 1, 3, 3)),), {"kernel": 2, "pad": 2}, ArgumentError, "smaller than the kernel"),
        ("SpatialBN", ([[1.0]], *[[1.0]] * 4), {"num_batches": 2}, ArgumentError, "num_batches"),
        ("ConstantFill", (), {"value": 1.5, "dtype": 2}, ArgumentError, "1.5 does not fit in int32"),
        ("Cast", ([1.0],), {"to": 4}, ArgumentError, "not a numeric element type"),
    ],
)
def test_errors_say_what_is_wrong(operator, inputs, arguments, error, message):
    with pytest.raises(error, match=message):
        apply(operator, *inputs, **arguments)


def test_a_loss_that_depends_on_a_gradient_operator_is_refused():
    net = core.Net("penalty")
    with pytest.raises(NoGradientError, match="StopGradient"):
        net.AddGradientOperators([net.TanhGradient(["y", "dy"], "slope")])

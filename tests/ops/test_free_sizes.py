"""Each operator, traced once with free sizes, gives at other sizes what a trace for those gives."""

import numpy as np
import pytest

from netbuilder import core
from netbuilder import execution as ex
from netbuilder import graph as g
from netbuilder.graph.measuring import AtSizes
from netbuilder.graph.sizes import Formulas
from netbuilder.ops import lookup
from tests.support.operator_cases import CASES

PINNING = {"GivenTensorFill"}
TRACED = [c for c in CASES if not lookup(c.operator).host and all(x.dtype.kind in "fiub" for x in c.inputs())]


class NeedsValueError(BaseException):
    pass


def _refuse(x):
    raise NeedsValueError


def _trace(case, size_of):
    pairs = zip(case.input_names, case.inputs(), strict=True)
    inputs = {name: g.placeholder(name, [size_of.get(n, n) for n in x.shape], x.dtype) for name, x in pairs}
    operator = core.CreateOperator(case.operator, case.input_names, case.output_names, **case.arguments)
    blobs = ex.expand(ex.instructions_of([operator]), inputs, ex.Mode(value_of=_refuse))
    outputs = [blobs[name] for name in case.output_names]
    try:
        found = g.gradients([y * y for y in outputs if y.dtype.kind == "f"], None, list(inputs.values()))
    except g.NoGradientError:
        return outputs
    return outputs + [g.dense(dx, x) for dx, x in zip(found, inputs.values(), strict=True)]


def _outcome(outputs, feeds, text=str):
    try:
        return g.evaluate(outputs, feeds)
    except g.CheckError as error:
        return [np.array(text(str(error)))]


@pytest.mark.parametrize("operator", dict.fromkeys(case.operator for case in TRACED))
def test_one_trace_serves_other_sizes(operator):
    for case in (case for case in TRACED if case.operator == operator):
        plain = sorted({n for x in case.inputs() for n in x.shape if n > 1})
        sizes = g.FreeSizes({f"<{n}>": n for n in plain})
        try:
            outputs = _trace(case, {n: sizes[f"<{n}>"] for n in plain})
        except NeedsValueError:
            continue
        assert not sizes.pins or operator in PINNING
        tries = [[n + 6 for n in plain], *([n * (1 + (n == m)) for n in plain] for m in plain), plain]
        values = next(values for values in tries if Formulas(sizes)(values) is not None)
        size_of, at = dict(zip(plain, values, strict=True)), AtSizes(sizes, values)
        pairs = zip(case.input_names, case.inputs(), strict=True)
        feeds = {name: np.resize(x, [size_of.get(n, n) for n in x.shape]) for name, x in pairs}
        expected = _outcome(_trace(case, size_of), feeds)
        for ours, theirs in zip(_outcome(at.graph(outputs), feeds, at.text), expected, strict=True):
            np.testing.assert_array_equal(ours, theirs, case.id, strict=True)

"""Every case against what real Caffe2 gave for it. `record_caffe2.py` makes the records."""

from __future__ import annotations

import functools

import pytest

from netbuilder.ops import lookup, operator_names
from tests.support.operator_cases import CASES, FAMILIES, records
from tests.support.operators import assert_same, forward_and_backward

pytestmark = [pytest.mark.usefixtures("reference_engine"), pytest.mark.filterwarnings("error")]
read = functools.cache(records.read)


@pytest.mark.parametrize(
    ("family", "case"),
    [pytest.param(family, case, id=case.id) for family, cases in FAMILIES.items() for case in cases],
)
def test_outputs_and_gradients_match_caffe2(family, case):
    record = read(family)[case.id]
    result = forward_and_backward(case)
    for place, (ours, theirs) in enumerate(zip(result.outputs, record["outputs"], strict=True)):
        if theirs is not None and (case.random or case.differs == "outputs"):
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        elif theirs is not None:
            assert_same(ours, theirs, f"output {place}")
    for place, theirs in enumerate(record.get("gradients", ())):
        if theirs is not None:
            assert result.gradients[place] is not None, f"input {place} has no gradient"
            assert result.sparse[place] == record["sparse"][place]
            if case.differs != "gradients":
                assert_same(result.gradients[place], theirs, f"gradient {place}")


def test_every_operator_of_a_family_with_cases_has_one():
    """Update rules, control blocks and files need more than one call, and have tests of their own."""
    covered = {case.operator for case in CASES}
    families = {lookup(name).body.__module__ for name in covered}
    assert [name for name in operator_names() if lookup(name).body.__module__ in families and name not in covered] == []
    assert len(covered) > 300

"""The compiled engine gives what the reference engine does, for the first and the last case of each operator."""

from __future__ import annotations

import pytest

from netbuilder.ops import lookup
from tests.support.operator_cases import CASES
from tests.support.operators import assert_same, forward_and_backward

COMPILED = [case for case in CASES if not lookup(case.operator).host and not case.random]
CHOSEN = {case.id: case for cases in (COMPILED[::-1], COMPILED) for case in {c.operator: c for c in cases}.values()}


@pytest.mark.parametrize("case", CHOSEN.values(), ids=list(CHOSEN))
def test_the_engines_agree(case, monkeypatch):
    monkeypatch.setenv("NETBUILDER_ENGINE", "reference")
    expected = forward_and_backward(case)
    monkeypatch.delenv("NETBUILDER_ENGINE")
    actual = forward_and_backward(case, like=expected.outputs)
    for ours, theirs in zip(actual.outputs + actual.gradients, expected.outputs + expected.gradients, strict=True):
        if theirs is not None:
            assert_same(ours, theirs)

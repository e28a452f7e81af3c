"""The table of operator cases. It needs only NumPy, so that real Caffe2's Python can read it too."""

from __future__ import annotations

from tests.support.operator_cases import arrays, elementwise, gradients, layers, losses, segments
from tests.support.operator_cases.case import Case

FAMILIES: dict[str, list[Case]] = {
    name: cases
    for module in (elementwise, layers, losses, arrays, segments, gradients)
    for name, cases in module.FAMILIES.items()
}
CASES: list[Case] = [case for cases in FAMILIES.values() for case in cases] + layers.UNRECORDED

"""Helpers and ready-made nets record the operators, blob names and shapes that real Caffe2 recorded."""

import gzip
import json

import pytest

from tests.support import model_cases as cases

RECORDED = json.loads(gzip.decompress(cases.RECORDED.read_bytes()))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("case", cases.CASES)
def test_records_what_caffe2_does(case):
    ours = cases.run("netbuilder", case)
    for part, expected in RECORDED[case].items():
        assert ours[part] == expected, part

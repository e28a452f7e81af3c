"""Optimizers, policies, regularizers and update operators give the numbers that real Caffe2 gave."""

import functools

import numpy as np
import pytest

from tests.support import optimizer_cases as cases

pytestmark = pytest.mark.filterwarnings("ignore:.*changes? nothing for")

# One case for each kind of generated kernel; the reference engine sweeps the arguments.
JITTED = [
    "sgd-sparse",
    "sgd-dense-momentum=0.9",
    "adam-dense",
    "adagrad-sparse-sparse_dedup_aggregator=sum",
    "adagrad-sparse-rowWise=True",
    "ftrl-sparse-beta=0.5-lambda1=2.0-lambda2=0.3",
    "policy-cosine-period=3-t_mult=2.0",
]


@functools.cache
def recorded():
    by_case = {}
    with np.load(cases.RECORDED) as archive:
        for key in archive.files:
            label, blob = key.split("|")
            by_case.setdefault(label, {})[blob] = archive[key]
    return by_case


def compare(label):
    ours, expected = cases.run(cases.library("netbuilder"), label), recorded()[label]
    assert ours.keys() == expected.keys()
    # Caffe2 computes RAdam's rectifier from a difference of float32 numbers near 2,000.
    tolerance = 5e-3 if label == "adam-sparse-enableRAdam=True" else 1e-4
    for blob, value in expected.items():
        assert (ours[blob].shape, ours[blob].dtype) == (value.shape, value.dtype), blob
        np.testing.assert_allclose(ours[blob], value, rtol=tolerance, atol=tolerance / 50, err_msg=blob)


@pytest.mark.usefixtures("reference_engine")
@pytest.mark.parametrize("label", cases.CASES)
def test_reference_engine(label):
    compare(label)


@pytest.mark.parametrize("label", JITTED)
def test_default_engine(label):
    compare(label)

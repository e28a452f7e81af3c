"""Values at the edges, where Caffe2 or another trainer has gone wrong."""

from __future__ import annotations

import math

import numpy as np
import pytest

from tests.support.operator_cases.case import seed_for
from tests.support.operators import apply, case_of, forward_and_backward

reference = pytest.mark.usefixtures("reference_engine")
UNBOUNDED = ["Relu", "LeakyRelu", "ThresholdedRelu", "Elu", "Selu", "Gelu", "Softplus", "Swish", "Mish"]
LOSS = {"outputs": 2, "seeded": (1,)}


def test_huge_logits_keep_their_loss(engine):
    result = forward_and_backward(case_of("SoftmaxWithLoss", [[1e8, 1e8]], [0], **LOSS))
    assert result.outputs[0].tolist() == [[0.5, 0.5]]
    assert result.outputs[1] == pytest.approx(0.693147)
    assert result.gradients[0] / seed_for((), 1) == pytest.approx(np.array([[-0.5, 0.5]]))


def test_a_masked_logit_gets_no_probability_and_no_gradient(engine):
    result = forward_and_backward(case_of("SoftmaxWithLoss", [[-np.inf, 3.0]], [1], **LOSS))
    assert (result.outputs[0].tolist(), result.outputs[1], result.gradients[0].tolist()) == ([[0, 1]], 0, [[0, 0]])


def test_tanh_and_exp_are_exact_at_their_ends(engine):
    assert apply("Tanh", [1e-6, 1e-8]) == pytest.approx([1e-6, 1e-8], rel=1e-6, abs=0)
    assert apply("Exp", [-np.inf]) == 0


@reference
@pytest.mark.parametrize("operator", [*UNBOUNDED, "ReluN", "Sigmoid", "HardSigmoid", "Tanh", "Softsign", "Clip"])
def test_activations_keep_nan(operator):
    assert np.isnan(apply(operator, [np.nan, 1.0])).tolist() == [True, False]


def test_relu_keeps_nan_in_its_gradient(engine):
    assert np.isnan(forward_and_backward(case_of("Relu", [np.nan, -1.0])).gradients[0]).tolist() == [True, False]


@reference
@pytest.mark.parametrize("operator", [*UNBOUNDED, "Softsign"])
def test_activations_and_their_gradients_do_not_overflow(operator):
    result = forward_and_backward(case_of(operator, [-1e4, -100.0, 100.0, 1e4]))
    assert np.isfinite(result.outputs[0]).all()
    assert np.isfinite(result.gradients[0]).all()


@reference
def test_a_diverged_net_has_no_accuracy():
    assert apply("Accuracy", [[np.nan, np.nan], [np.nan, 0.0]], [0, 0]) == 0


@reference
@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.int64, np.uint64])
def test_labels_may_be_of_any_integer_type(dtype):
    _, loss = apply("SoftmaxWithLoss", np.zeros((1, 300), np.float32), np.array([99], dtype), outputs=2)
    assert loss == pytest.approx(math.log(300))


@reference
def test_both_outputs_of_softmax_with_loss_carry_a_gradient():
    logits = [[0.5, -1.0, 2.0]]
    both = forward_and_backward(case_of("SoftmaxWithLoss", logits, [1], outputs=2, seeded=(0, 1))).gradients[0]
    of_loss = forward_and_backward(case_of("SoftmaxWithLoss", logits, [1], **LOSS)).gradients[0]
    of_softmax = forward_and_backward(case_of("Softmax", logits)).gradients[0]
    assert both == pytest.approx(of_loss + of_softmax)


@reference
def test_the_scale_of_the_spatial_loss_reaches_the_loss():
    _, loss = apply("SpatialSoftmaxWithLoss", np.zeros((1, 2, 1, 1)), [[[0]]], scale=0.5, outputs=2)
    assert loss == pytest.approx(0.5 * math.log(2))


def batch_norm(x, **options):
    one, zero = np.ones(x.shape[1], x.dtype), np.zeros(x.shape[1], x.dtype)
    return forward_and_backward(case_of("SpatialBN", x, one, zero, zero, one, outputs=5, is_test=0, **options))


@reference
def test_batch_norm_of_one_value_for_each_channel_stays_finite():
    result = batch_norm(np.float32([1, 2, 3]).reshape(1, 3, 1, 1))
    assert result.outputs[1] == pytest.approx([0.1, 0.2, 0.3])
    assert result.outputs[2].tolist() == [1, 1, 1]
    assert not result.gradients[0].any()


def test_batch_norm_finds_a_small_variance_beside_a_large_mean(engine):
    x = np.random.default_rng(0).normal(1e4, 1, (16, 3, 8, 8)).astype(np.float32)
    result = batch_norm(x, momentum=0.0)
    assert result.outputs[2] == pytest.approx(x.astype(np.float64).var((0, 2, 3), ddof=1), rel=1e-4)
    assert result.outputs[0].std((0, 2, 3)) == pytest.approx(1, rel=1e-3)


def max_pool(pixels, **window):
    result = forward_and_backward(case_of("MaxPool", np.float32(pixels)[None, None], kernel=2, stride=2, **window))
    return result.outputs[0][0, 0].tolist(), (result.gradients[0][0, 0] != 0).tolist()


def test_max_pool_at_padding_ties_and_infinity(engine):
    assert max_pool([[-1, -2], [-3, -4]], pad=1) == ([[-1, -2], [-3, -4]], [[True, True], [True, True]])
    assert max_pool([[1, 1], [1, 1]]) == ([[1]], [[True, False], [False, False]])
    assert max_pool([[-np.inf] * 2] * 2) == ([[-np.inf]], [[True, False], [False, False]])


@reference
def test_max_pool_with_index_points_at_the_first_maximum():
    image = np.float32([[-1, -5, -2], [-1, -3, -np.inf]])[None, None]
    values, indices = apply("MaxPoolWithIndex", image, kernel=2, stride=2, pad_r=1, outputs=2)
    assert (values.ravel().tolist(), indices.ravel().tolist()) == ([-1, -2], [0, 2])


@reference
@pytest.mark.parametrize(
    "case",
    [
        case_of("Max", [2.0], [2.0], [2.0]),
        case_of("Min", [2.0], [2.0]),
        case_of("ReduceMax", [2.0, 2.0, 2.0]),
        case_of("ReduceFrontMax", [[2.0], [2.0]]),
        case_of("LengthsMax", [2.0, 2.0], [2]),
    ],
    ids=lambda case: case.operator,
)
def test_tied_maxima_get_the_gradient_once_between_them(case):
    gradients = forward_and_backward(case).gradients
    assert sum(each.sum() for each in gradients if each is not None) == pytest.approx(seed_for((), 0))


@reference
def test_norms_of_zero_stay_finite():
    assert apply("NormalizeL1", [[0.0, 0.0]]).tolist() == [[0, 0]]
    assert not forward_and_backward(case_of("LpPool", np.zeros((1, 1, 2, 2)), kernel=2)).gradients[0].any()


@reference
def test_position_zero_has_an_encoding():
    assert apply("SinusoidPositionEncoding", [[0]], embedding_size=4).tolist() == [[[0, 1, 0, 1]]]


@reference
def test_a_single_side_can_be_padded():
    assert apply("Conv", np.ones((1, 1, 1, 1)), np.ones((1, 1, 2, 1)), pad_t=1).tolist() == [[[[1]]]]


@reference
def test_transposed_convolution_takes_an_adj_of_a_whole_stride():
    y = apply("ConvTranspose", np.ones((1, 1, 1, 1)), np.ones((1, 1, 1, 1)), kernel=1, stride=1, adj=1)
    assert y.tolist() == [[[[1, 0], [0, 0]]]]


def test_a_column_minus_a_vector_gets_a_warning():
    with pytest.warns(UserWarning, match=r"Sub of the shapes \(3, 1\) and \(3,\)"):
        apply("Sub", np.ones((3, 1), np.float32), np.ones(3, np.float32))

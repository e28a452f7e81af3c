"""The optimizers that Caffe2 never had, against PyTorch and against plain statements of their papers' formulas."""

import numpy as np
import pytest

from netbuilder import core, workspace
from netbuilder.optimizer import (
    AdamWOptimizer,
    LambOptimizer,
    LionOptimizer,
    MuonOptimizer,
    RmsPropOptimizer,
    ScheduleFreeAdamWOptimizer,
    SgdOptimizer,
)
from tests.support.updates import problem, train

reference = pytest.mark.usefixtures("reference_engine")


def close(ours, expected, tolerance=2e-5):
    np.testing.assert_allclose(ours, expected, rtol=tolerance, atol=tolerance)


def in_torch(name, start, gradients, **settings):
    torch = pytest.importorskip("torch")
    param = torch.tensor(start, requires_grad=True)
    optimizer = getattr(torch.optim, name)([param], **settings)
    for gradient in gradients:
        param.grad = torch.tensor(gradient)
        optimizer.step()
    return param.detach().numpy()


def adam_steps(gradients, beta1, beta2, epsilon):
    mean = squares = 0.0
    for t, gradient in enumerate(np.float64(gradients), 1):
        mean, squares = beta1 * mean + (1 - beta1) * gradient, beta2 * squares + (1 - beta2) * gradient**2
        yield mean / (1 - beta1**t) / (np.sqrt(squares / (1 - beta2**t)) + epsilon)


def test_adamw_follows_its_paper(engine):
    w, gradients = problem((5, 7))
    ours = train(AdamWOptimizer(0.05, 0.8, 0.95, 0.1, weight_decay=0.3), w, gradients)[-1]
    for step in adam_steps(gradients, 0.8, 0.95, 0.1):
        w = w - 0.05 * (step + 0.3 * w)
    close(ours, w)


@reference
def test_defaults_and_momentum_match_pytorch():
    start, gradients = problem((6, 4))
    close(train(AdamWOptimizer(), start, gradients)[-1], in_torch("AdamW", start, gradients))
    # PyTorch orthogonalizes in bfloat16.
    expected = in_torch("Muon", start, gradients, lr=0.02, weight_decay=0.1)
    close(train(MuonOptimizer(0.02, weight_decay=0.1), start, gradients)[-1], expected, 3e-3)
    expected = in_torch("RMSprop", start, gradients, lr=0.01, alpha=0.9, momentum=0.8, eps=0)
    close(train(RmsPropOptimizer(0.01, momentum=0.8, epsilon=0), start, gradients)[-1], expected)


def muon_in_numpy(w, gradients, nesterov):
    velocity = 0.0
    for gradient in np.float64(gradients):
        velocity = 0.9 * velocity + gradient
        matrix = (gradient + 0.9 * velocity if nesterov else velocity).reshape(len(w) if w.ndim > 1 else 1, -1)
        u, s, vt = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
        for _ in range(5):
            s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
        w = w - 0.1 * (0.2 * w + max(1, len(u) / vt.shape[1]) ** 0.5 * (u * s @ vt).reshape(w.shape))
    return w


@reference
@pytest.mark.parametrize("nesterov", [True, False])
@pytest.mark.parametrize("shape", [(3, 7), (7, 3), (4, 2, 3, 3), (5,), (1, 1)])
def test_muon_acts_on_singular_values(shape, nesterov):
    w, gradients = problem(shape)
    ours = train(MuonOptimizer(0.1, 0.9, nesterov, weight_decay=0.2), w, gradients)[-1]
    close(ours, muon_in_numpy(w, gradients, nesterov), 2e-4)


def test_muon_compiles():
    w, gradients = problem((7, 3), steps=3)
    close(train(MuonOptimizer(0.1, 0.9, weight_decay=0.2), w, gradients)[-1], muon_in_numpy(w, gradients, True), 2e-4)


@reference
def test_lion_follows_its_paper():
    w, gradients = problem((5, 7))
    ours, momentum = train(LionOptimizer(0.05, 0.7, 0.9, weight_decay=0.3), w, gradients)[-1], 0.0
    for gradient in gradients:
        w = w - 0.05 * (np.sign(0.7 * momentum + 0.3 * gradient) + 0.3 * w)
        momentum = 0.9 * momentum + 0.1 * gradient
    close(ours, w)


@reference
@pytest.mark.parametrize("scale", [1, 0])
def test_lamb_follows_its_paper(scale):
    w, gradients = problem((5, 7))
    w = w * scale
    ours = train(LambOptimizer(0.05, 0.8, 0.95, 0.1, weight_decay=0.3), w, gradients)[-1]
    for step in adam_steps(gradients, 0.8, 0.95, 0.1):
        step = step + 0.3 * w
        w = w - 0.05 * (np.linalg.norm(w) / np.linalg.norm(step) or 1) * step
    close(ours, w)


@reference
@pytest.mark.parametrize("warmup", [0, 4])
def test_schedule_free_follows_its_paper(warmup):
    start, gradients = problem((5, 7))
    optimizer = ScheduleFreeAdamWOptimizer(0.05, 0.8, 0.95, 0.1, weight_decay=0.3, warmup_steps=warmup)
    trained = train(optimizer, start, gradients)[-1]
    x, z, squares, total = start, start, 0.0, 0.0
    for t, gradient in enumerate(np.float64(gradients), 1):
        rate, y = 0.05 * min(1, t / max(warmup, 1)), 0.2 * z + 0.8 * x
        squares, total = 0.95 * squares + 0.05 * gradient**2, total + rate**2
        z = z - rate * (gradient / (np.sqrt(squares / (1 - 0.95**t)) + 0.1) + 0.3 * y)
        x = x + rate**2 / total * (z - x)
    close(trained, 0.2 * z + 0.8 * x)
    evaluation = core.Net("evaluation")
    optimizer.record_evaluation(evaluation, core.BlobReference("w"))
    workspace.RunNetOnce(evaluation)
    close(workspace.FetchBlob("w"), x)


@reference
@pytest.mark.parametrize(
    "make", [AdamWOptimizer, LambOptimizer, LionOptimizer, MuonOptimizer, ScheduleFreeAdamWOptimizer]
)
def test_a_zero_gradient_changes_nothing(make):
    start, _ = problem((3, 4))
    close(train(make(0.1, weight_decay=0), start, [np.zeros_like(start)] * 2)[-1], start)


@reference
def test_warmup_then_cosine():
    optimizer = SgdOptimizer(2.0, policy="warmupCosine", num_iter=4, max_iter=12, end_multiplier=0.1)
    rates = np.diff([0, *np.ravel(train(optimizer, np.zeros(1, np.float32), [-np.ones(1, np.float32)] * 14))])
    falling = 0.2 + 1.8 * np.cos(np.pi / 2 * np.arange(1, 9) / 8) ** 2
    close(rates, [0.5, 1.0, 1.5, 2.0, *falling, 0.2, 0.2])

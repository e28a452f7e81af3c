import numpy as np
import pytest

from netbuilder import graph as g
from netbuilder.compiler import emitter, prologues
from netbuilder.compiler.lowering.convolution import winograd
from netbuilder.ops.normalization import _batch_moments, _normalized
from tests.support.engines import assert_engines_agree, placeholders, run


def batch_norm(x, scale, bias):
    mean, variance = _batch_moments(x)
    return _normalized(x, mean, 1 / g.sqrt(variance + 1e-5), scale, bias)


def residual_step(channels, stride, groups):
    """One step of descent, in place, for a stem and a block with a shortcut."""
    rng = np.random.default_rng(0)
    shapes = {
        "x": (3, 9, 22, 2),
        "stem": (3, 3, 2, channels),
        "body": (3, 3, channels // groups, channels),
        "shortcut": (1, 1, channels, channels),
        "scale": (channels,),
        "bias": (channels,),
    }
    feeds = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    x, *parameters = placeholders(feeds)
    stem, body, shortcut, scale, bias = parameters
    hidden = g.relu(batch_norm(g.conv(x, stem, pads=1), scale, bias))
    y = batch_norm(g.conv(hidden, body, stride, 1, groups=groups), scale, bias)
    y = g.tanh(y + batch_norm(g.conv(hidden, shortcut, stride), scale, bias))
    gradients = g.gradients([y], [y], parameters)
    return {name: p - 0.01 * dp for name, p, dp in zip(list(feeds)[1:], parameters, gradients, strict=True)}, feeds


@pytest.mark.parametrize(("channels", "stride", "groups"), [(5, 1, 1), (20, 2, 2), (32, 1, 1), (6, 1, 6)])
def test_batch_norm_between_convolutions(vector_width, monkeypatch, channels, stride, groups):
    monkeypatch.setattr(winograd, "suits", lambda layer: layer.channels == 32 and layer.window.kernel[-1] == 3)
    assert_engines_agree(*residual_step(channels, stride, groups), threads=(3,), tolerance=1e-4)


def test_recomputing_changes_no_bit(monkeypatch):
    results, feeds = residual_step(20, 2, 1)
    found = []

    def spy(*arguments):
        twins = prologues.recompute(*arguments)
        found.extend(x for x in twins.values() if isinstance(x.primitive, prologues.WithPrologues))
        return twins

    monkeypatch.setattr(emitter, "recompute", spy)
    recomputed = run(results, feeds)
    assert len(found) == 7  # Every convolution and gradient but the stem's forward pass.
    monkeypatch.setattr(emitter, "recompute", lambda *arguments: {})
    stored = run(results, feeds)
    assert all(recomputed[name].tobytes() == stored[name].tobytes() for name in results)


def test_fused_moments_survive_a_large_mean():
    x = 1e4 + np.random.default_rng(1).standard_normal((8, 20, 20, 3), np.float32)
    feeds = {"x": x, "w": np.eye(3, dtype=np.float32).reshape(1, 1, 3, 3)}
    _, variance = _batch_moments(g.conv(*placeholders(feeds)))
    np.testing.assert_allclose(run({"v": variance}, feeds)["v"].ravel(), x.astype(float).var((0, 1, 2)), rtol=1e-5)

"""For tests of operators that hold nets."""

import numpy as np
import pytest

from netbuilder import workspace


def doubled_in_python(net, blob, calls=None):
    """2 * blob, by a host operator that appends to `calls`."""

    def forward(inputs, outputs):
        outputs[0].feed(2 * inputs[0].data)
        if calls is not None:
            calls.append(inputs[0].data)

    return net.Python(forward, lambda inputs, outputs: outputs[0].feed(2 * inputs[2].data))(blob, 1)


def assert_gradients_match_differences(net, loss, names):
    """On the float64 values that the workspace holds, each along one random direction."""
    start = {name: workspace.FetchBlob(name) for name in workspace.Blobs() if net.UsesBlob(name)}
    forward = net.Clone("forward")

    def run(net, **changed):
        for name, array in {**start, **changed}.items():
            workspace.FeedBlob(name, array)
        workspace.RunNetOnce(net)
        return workspace.FetchBlob(loss).sum()

    found = net.AddGradientOperators([loss])
    run(net)
    rng = np.random.default_rng(0)
    for name, gradient in {name: workspace.FetchBlob(found[name]) for name in names}.items():
        direction = rng.normal(size=start[name].shape)
        up, down = (run(forward, **{name: np.asarray(start[name] + step * direction)}) for step in (1e-6, -1e-6))
        assert (gradient * direction).sum() == pytest.approx((up - down) / 2e-6, rel=1e-5, abs=1e-7), name

"""The gradient of the data is computed only when it is asked for, and nobody can tell."""

import numpy as np
import pytest

from netbuilder import core, workspace
from tests.support.workspaces import feed, fresh_workspace  # noqa: F401

SIZE = 128


def created_net(scale=1.0):
    """y = x w' + b with the seed `scale`, and an update that overwrites w."""
    net = core.Net("layer")
    net.Scale(net.FC(["x", "w", "b"], "h"), "y", scale=scale)
    net.Sub(["w", net.AddGradientOperators(["y"])["w"]], "w")
    workspace.CreateNet(net)
    return net


def step(net, rows=SIZE, repeats=1):
    """Run, and return the true gradient of x, which the weights before the last update decide."""
    workspace.FeedBlob("x", np.full((rows, SIZE), 1 / rows, "f"))
    before = workspace.FetchBlob("w") - (repeats - 1)
    workspace.RunNet(net, repeats)
    return np.broadcast_to(before.sum(0), (rows, SIZE))


def is_deferred():
    return workspace.HasBlob("x_grad") and "x_grad" not in workspace.Workspace.current.store.memory


@pytest.fixture(autouse=True)
def blobs(fresh_workspace, engine):  # noqa: F811
    w = np.random.default_rng(0).integers(5, size=(SIZE, SIZE)).astype("f")
    feed(x=np.ones((SIZE, SIZE), "f"), w=w, b=np.zeros(SIZE, "f"))


@pytest.mark.parametrize(("rows", "repeats"), [(SIZE, 1), (2 * SIZE, 4)])
def test_it_is_right_after_all_its_sources_have_changed(rows, repeats):
    net = created_net()
    step(net)
    expected = step(net, rows, repeats)
    feed(x=np.zeros(1), h_grad=np.zeros((rows, SIZE), "f"), w=np.ones((SIZE, SIZE), "f"))
    assert is_deferred()
    np.testing.assert_allclose(workspace.FetchBlob("x_grad"), expected, rtol=1e-5)
    expected = step(net)
    assert not is_deferred()
    np.testing.assert_allclose(workspace.FetchBlob("x_grad"), expected, rtol=1e-5)


def test_another_net_reads_it_and_it_outlives_its_own():
    net = created_net()
    expected = step(net)
    workspace.RunOperatorOnce(core.CreateOperator("Negative", "x_grad", "negated"))
    np.testing.assert_allclose(workspace.FetchBlob("negated"), -expected, rtol=1e-5)
    del workspace.blobs["x_grad"]
    expected = step(net := created_net())
    assert is_deferred()
    workspace.CreateNet(net, overwrite=True)
    np.testing.assert_allclose(workspace.FetchBlob("x_grad"), expected, rtol=1e-5)


def test_the_last_writer_wins():
    first, second = created_net(), created_net(scale=0.0)
    for net in first, second, first, second:
        step(net)
    expected = step(first)
    np.testing.assert_allclose(workspace.FetchBlob("x_grad"), expected, rtol=1e-5)
    step(second)
    assert not workspace.FetchBlob("x_grad").any()
    del workspace.blobs["x_grad"]
    step(created_net())
    workspace.FeedBlob("x_grad", np.ones(1))
    assert workspace.FetchBlob("x_grad") == 1


@pytest.mark.parametrize("is_read", [False, True])
def test_it_waits_beside_an_operator_in_python_unless_that_reads_it(is_read):
    net, seen = core.Net("layer"), []
    net.FC(["x", "w", "b"], "y")
    net.Sub(["w", net.AddGradientOperators(["y"])["w"]], "w")
    net.Python(lambda inputs, outputs: seen.append(inputs[0].data.copy()))(["x_grad" if is_read else "y"], [])
    net.Negative("y", "later")
    workspace.CreateNet(net)
    step(net)
    expected = step(net, repeats=2)
    assert is_deferred() != is_read
    np.testing.assert_allclose(seen[-1] if is_read else workspace.FetchBlob("x_grad"), expected, rtol=1e-5)

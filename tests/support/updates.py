"""Run one optimizer on one parameter, with gradients that the test chooses."""

import numpy as np

from netbuilder import core, workspace


def train(optimizer, start, gradients):
    """The parameter after each step. A gradient is an array, or (ids, rows) if it is sparse."""
    workspace.ResetWorkspace()
    net, init_net = core.Net("net"), core.Net("init")
    workspace.FeedBlob("w", start)
    is_sparse = isinstance(gradients[0], tuple)
    dense = core.BlobReference("g")
    optimizer(net, init_net, "w", core.GradientSlice(core.BlobReference("ids"), dense) if is_sparse else dense)
    workspace.RunNetOnce(init_net)
    history = []
    for gradient in gradients:
        if is_sparse:
            workspace.FeedBlob("ids", np.asarray(gradient[0], np.int32))
        workspace.FeedBlob("g", gradient[1] if is_sparse else gradient)
        if not history:
            workspace.CreateNet(net)
        workspace.RunNet(net)
        history.append(workspace.FetchBlob("w"))
    return history


def problem(shape, steps=10, seed=0):
    """A start, and a gradient for each step."""
    start, *gradients = np.random.default_rng(seed).standard_normal((steps + 1, *shape), np.float32)
    return start, gradients

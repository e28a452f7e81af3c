"""Runs a net that is written with declared inputs in the workspace, where any blob and gradient can be fetched."""

import numpy as np

from netbuilder import ModelHelper, workspace


def declared(arrays, free=()):
    """A model, and an input like each array. Its first axes have the `free` names."""
    model = ModelHelper("net")
    shapes = {name: [*free[: x.ndim], *x.shape[len(free) :]] for name, x in arrays.items()}
    return model, [model.input(name, shapes[name], x.dtype) for name, x in arrays.items()]


def run(model, arrays, *blobs):
    workspace.ResetWorkspace()
    workspace.RunNetOnce(model.param_init_net)
    for name, array in arrays.items():
        workspace.FeedBlob(name, np.asarray(array))
    workspace.RunNetOnce(model.net)
    return [workspace.FetchBlob(blob) for blob in blobs]

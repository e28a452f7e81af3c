"""A fixture for tests that use the module `workspace`."""

import pytest

from netbuilder import workspace


@pytest.fixture(autouse=True)
def fresh_workspace(tmp_path):
    """Each test gets an empty current workspace, whose folder is its `tmp_path`."""
    with workspace.WorkspaceGuard("test"):
        workspace.ResetWorkspace(tmp_path)
        yield
        workspace.ResetWorkspace()


def feed(**arrays):
    for name, array in arrays.items():
        workspace.FeedBlob(name, array)


def run(model, **arrays):
    """The blobs after one run of a model in an emptied workspace."""
    workspace.ResetWorkspace()
    feed(**arrays)
    workspace.RunNetOnce(model.param_init_net)
    workspace.RunNetOnce(model.net)
    return workspace.blobs

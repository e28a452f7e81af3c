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

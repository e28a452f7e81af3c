"""What the operators that show and check blobs write and raise."""

from __future__ import annotations

import numpy as np
import pytest

from netbuilder import core, workspace
from netbuilder.errors import ArgumentError, DataError
from tests.support.operators import apply

pytestmark = pytest.mark.usefixtures("reference_engine")


@pytest.fixture
def net(tmp_path):
    before = workspace.RootFolder()
    workspace.ResetWorkspace(str(tmp_path / "logs"))
    workspace.FeedBlob("x", np.float32([[1.5, 2, 7]]))
    yield core.Net("shown")
    workspace.ResetWorkspace(before)


def run(net, times):
    workspace.CreateNet(net, overwrite=True)
    workspace.RunNet(net, times)


def test_print_shows_every_nth_run_in_caffe2s_format(net, capsys):
    net.Print("x", [], every_n=2, limit=2)
    run(net, 3)
    assert capsys.readouterr().err == "Tensor x of type float. Dims: (1,3,): 1.5,2\n" * 2


def test_files_get_a_line_for_each_run_of_the_latest_net(net, tmp_path):
    net.Print("x", [], to_file=1)
    net.Summarize("x", [], to_file=1)
    run(net, 1)
    run(net, 2)
    assert (tmp_path / "logs/x.log").read_text() == "Tensor x of type float. Dims: (1,3,): 1.5,2,7\n" * 2
    assert (tmp_path / "logs/x.summary").read_text() == "1.5 7 3.5 3.04138\n" * 2


def test_a_summary_is_of_the_value_at_its_place_and_exact_far_from_zero(net, tmp_path, engine):
    x = (1e6 + np.random.default_rng(0).normal(size=(50, 70))).astype(np.float32)
    workspace.FeedBlob("big", x)
    net.Summarize("big", "summary", to_file=1)
    net.Scale("summary", "summary", scale=2.0)
    net.Scale("big", "big", scale=0.0)
    run(net, 1)
    expected = np.array([x.min(), x.max(), x.mean(dtype=float), x.std(dtype=float, ddof=1)])
    np.testing.assert_allclose(workspace.FetchBlob("summary"), 2 * expected, rtol=1e-6)
    np.testing.assert_allclose(np.loadtxt(next(tmp_path.rglob("big.summary"))), expected, rtol=1e-5)


def test_a_blobs_name_cannot_lead_a_file_out_of_the_folder(net, tmp_path):
    workspace.FeedBlob("../x", np.float32([1]))
    net.Print("../x", [], to_file=1)
    with pytest.raises(ArgumentError, match="outside"):
        run(net, 1)
    assert not (tmp_path / "x.log").exists()


def test_histograms_accumulate_over_runs(net):
    net.AccumulateHistogram("x", ["now", "ever"], lower_bound=0.0, upper_bound=4.0, num_buckets=2)
    run(net, 3)
    assert (workspace.FetchBlob("now").tolist(), workspace.FetchBlob("ever").tolist()) == ([0, 1, 1, 1], [0, 3, 3, 3])


def test_failed_checks_name_the_blob_and_the_element():
    with pytest.raises(DataError, match=r"element 1 of 'in0'\. too few"):
        apply("Assert", [True, False], error_msg="too few", outputs=0)
    with pytest.raises(DataError, match="'in0' has inf at position 1"):
        apply("EnforceFinite", [0.0, np.inf], outputs=0)
    with pytest.raises(DataError, match="'in0' has nan at position 0"):
        apply("NanCheck", [np.nan])

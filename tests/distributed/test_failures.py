"""A fault in one rank ends the job, with its cause. A job that hangs fails by the helper's timeout."""

import numpy as np
import pytest

import netbuilder
from netbuilder.optimizer import AdamOptimizer
from tests.support.ranks import finish, needs_mpi, nets, run, start

pytestmark = [needs_mpi, pytest.mark.usefixtures("reference_engine")]


@pytest.mark.parametrize(
    ("servers", "rank", "way", "moment", "cause"),
    [
        (0, 1, "raise", "start", "the disk is on fire"),
        (0, 1, "exit0", "start", "rank 1 is at the end of its script"),
        (0, 1, "exit3", "end", "SystemExit: 3"),
        (0, 0, "raise", "end", "the disk is on fire"),
        (0, 1, "exit0", "5", "SystemExit: 0"),
        (0, 1, "kill", "5", "Killed"),
        (1, 1, "raise", "5", "the disk is on fire"),
        (1, 1, "kill", "5", "Killed"),
    ],
)
def test_one_rank_ends_the_job(servers, rank, way, moment, cause, tmp_path):
    status, output = run(2, "failing", servers, rank, way, moment, folder=tmp_path)
    assert status != 0
    assert cause in output
    if moment == "5":
        resumed = netbuilder.load(tmp_path / "last.safetensors")
        assert resumed.steps == 3
        alone = netbuilder.Trainer(nets.classifier(), "loss", optimizer=AdamOptimizer(0.01), seed=1)
        losses = [trainer.fit(nets.points(20), batch_size=4, epochs=2)["loss"] for trainer in (resumed, alone)]
        np.testing.assert_allclose(*losses, rtol=1e-5)


def test_a_rank_that_never_joins_is_not_awaited_for_ever(tmp_path, monkeypatch):
    monkeypatch.setenv("NETBUILDER_JOIN_SECONDS", "1")
    script = "import os; assert os.getenv('PMI_RANK', os.getenv('PMIX_RANK')) == '0'; import netbuilder.distributed"
    status, output = finish(start(2, "-c", script, folder=tmp_path))
    assert status != 0
    assert "AssertionError" in output


def test_ctrl_c_on_one_rank_interrupts_all_after_the_same_step(tmp_path):
    status, output = run(2, "failing", 0, 1, "interrupt", 4, folder=tmp_path)
    assert (status, output.count("interrupted after 4.")) == (0, 2), output

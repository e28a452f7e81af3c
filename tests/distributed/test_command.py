"""`netbuilder train --workers`."""

import json
import signal
import time

import pytest

from tests.support.ranks import ROOT, finish, needs_mpi, start

pytestmark = needs_mpi


def test_workers_train_as_one_process_does_and_resume_its_run(tmp_path):
    def train(*words):
        status, output = finish(start(None, "-m", "netbuilder", "train", "--quiet", "--json", *words, folder=tmp_path))
        return status, output.splitlines()

    table = [ROOT / "examples" / "spirals.yaml", "--epochs", "3"]
    status, [shared] = train(*table, "--out", "shared", "--workers", "2")
    assert status == 0
    _, [alone] = train(*table, "--out", "alone", "--seed", json.loads(shared)["seed"])
    assert json.loads(shared)["train"] == pytest.approx(json.loads(alone)["train"], rel=1e-3)
    _, [resumed] = train("alone", "--epochs", "4", "--workers", "2")
    assert json.loads(resumed)["epochs"] == 4
    status, lines = train(*table, "train.batch_size=0", "--workers", "2")
    assert (status, sum(line.startswith("error:") for line in lines)) == (2, 1), lines


def test_ctrl_c_saves_the_run(tmp_path, default_sigint):
    words = [ROOT / "examples" / "spirals.yaml", "--epochs", "100000", "--out", "run", "--workers", "2"]
    process = start(None, "-m", "netbuilder", "train", *words, folder=tmp_path)
    while process.poll() is None and not (tmp_path / "run" / "history.csv").exists():
        time.sleep(0.05)
    process.send_signal(signal.SIGINT)
    status, output = finish(process)
    assert (status, output.count("To resume: netbuilder train run")) == (130, 1), output

"""`netbuilder train --workers`."""

import json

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

"""A process that was started as one of several joins the others, or says that it cannot."""

import os
import subprocess
import sys

import pytest

from netbuilder.cli.workers import find_launcher
from netbuilder.distributed import job

SIZE = [sys.executable, "-c", "from netbuilder import distributed; print(distributed.size())"]


def run(command, **variables):
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=300)


def test_a_task_of_srun_without_pmi_does_not_train_alone():
    pytest.importorskip("mpi4py")
    result = run(SIZE, SLURM_STEP_NUM_TASKS="2", SLURM_PROCID="1")
    assert result.returncode and "SLURM_STEP_NUM_TASKS is 2" in result.stderr and "--mpi=pmi2" in result.stderr


def test_mpiexec_with_a_port_starts_one_job():
    pytest.importorskip("mpi4py")
    if "HYDRA" not in run([find_launcher(), "--version"]).stdout:
        pytest.skip("Only MPICH's launcher has -pmi-port")
    assert run([find_launcher(), "-pmi-port", "-n", "2", *SIZE]).stdout.count("2") == 2


@pytest.mark.parametrize(
    ("variables", "sign"),
    [
        ({"SLURM_NTASKS": "8"}, None),  # A batch script is one process.
        ({"SLURM_STEP_NUM_TASKS": "8", "PMI_SIZE": "1"}, None),
        ({"SLURM_STEP_NUM_TASKS": "1", "OMPI_COMM_WORLD_SIZE": "4"}, "OMPI_COMM_WORLD_SIZE"),
        ({"WORLD_SIZE": "2"}, "WORLD_SIZE"),
    ],
)
def test_the_innermost_launcher_counts(monkeypatch, variables, sign):
    monkeypatch.setattr(os, "environ", variables)
    assert job._sign_of_others() == sign

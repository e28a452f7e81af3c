"""Sharded checkpoints: they resume on any number of processes, and no server needs room for a whole table."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import netbuilder
from netbuilder.errors import CheckpointError
from tests.support.ranks import finish, needs_mpi, nets, resuming, run, start

pytestmark = pytest.mark.usefixtures("reference_engine")

FORMATS = Path(__file__).parents[1] / "training" / "files" / "formats"


@needs_mpi
def test_a_run_goes_on_across_numbers_of_processes(tmp_path):
    for steps, (ranks, servers) in enumerate([(3, 2), (None, 0), (3, 2), (2, 1), (2, 0)], start=1):
        status, output = run(ranks, "resuming", servers, 2 * steps - 1, folder=tmp_path)
        assert status == 0, output
        assert len(list(tmp_path.glob("*.shards/*"))) == servers
    resumed = netbuilder.load(tmp_path / resuming.PATH)
    alone = resuming.train(netbuilder.Trainer(nets.recommender(), "loss", seed=1), steps=9)
    nets.assert_close(resumed.get_state(), alone.get_state())
    nets.assert_close(resumed.history, alone.history)


def test_version_2_opens():
    trainer = netbuilder.load(FORMATS / "checkpoint-2.safetensors")
    np.testing.assert_array_equal(trainer.get_params()["rows_w"], np.arange(10).reshape(5, 2))
    assert trainer.steps == 1
    assert trainer.get_state()["rows_w_squared_sum"].any(axis=1).tolist() == [True, False, False, False, True]


@pytest.mark.parametrize(
    ("damage", "message"), [("flip", "checksum"), ("lose", "not there"), ("swap", "not the shard")]
)
def test_a_bad_shard_is_named(damage, message, tmp_path):
    shutil.copytree(FORMATS, tmp_path, dirs_exist_ok=True)
    first, second = sorted(tmp_path.glob("*.shards/*"))
    if damage == "lose":
        first.unlink()
    else:
        first.write_bytes(second.read_bytes() if damage == "swap" else first.read_bytes()[:-1] + b"\x55")
    with pytest.raises(CheckpointError, match=f"{first.name}.*{message}"):
        netbuilder.load(tmp_path / "checkpoint-2.safetensors")


@needs_mpi
@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak memory")
def test_two_servers_each_need_half_the_memory(tmp_path):
    pytest.importorskip("safetensors", minversion="0.8")  # Earlier ones copy all that they save.
    rows, width = 400_000, 64
    call = json.dumps(["servers", str(tmp_path), 2, rows, width])
    status, output = finish(start(3, "-m", "benchmarks.ranks", call, folder=tmp_path, engine="jit"))
    assert status == 0, output
    worker, *servers = (peak - before for before, peak in json.loads(output.splitlines()[-1]))
    # The worker's growth is that of the compiler, which the servers have too. Table and slot are 8 bytes an element.
    for server in servers:
        assert 0.2 < (server - worker) / (8 * rows * width) < 0.7

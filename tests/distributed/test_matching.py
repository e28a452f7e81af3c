"""Real jobs against training in one process. tests/support/ranks/matching.py has the checks; a launch runs many."""

import re

import pytest

from tests.support.ranks import needs_mpi, run

pytestmark = needs_mpi

ALL = "everything weights_steps_and_streams losses recorded_updates large_layers"
ALL += " masked_losses subclass odd_tables callbacks batch_norm reading refusals"


@pytest.mark.parametrize(
    ("workers", "servers", "engine", "checks"),
    [
        (2, 0, "jit", "large_layers"),
        (2, 0, "reference", "everything reading overriders"),
        (3, 0, "reference", ALL),
        (2, 1, "reference", "everything recorded_updates reading"),
        (3, 1, "reference", "everything"),
        (2, 2, "reference", ALL),
        (3, 2, "reference", "everything"),
    ],
    ids=lambda value: str(value)[:10],
)
def test_synchronous_training_matches_one_process(workers, servers, engine, checks, tmp_path):
    status, output = run(workers + servers, "matching", servers, *checks.split(), folder=tmp_path, engine=engine)
    assert (status, re.findall(r"passed (\w+)", output)) == (0, checks.split()), output


def test_staleness_is_used_and_bounded(tmp_path):
    status, output = run(3, "stale", folder=tmp_path)
    assert status == 0, output
    assert len(re.findall("result", output)) == 3
    assert len(set(re.findall(r"\[.*?\]", output))) == 1

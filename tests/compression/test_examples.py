"""The LeNet recipes and the benchmark suite, on a few made-up rows."""

import pytest

from benchmarks.settings import Settings
from benchmarks.suites import SUITES
from netbuilder import compression as c
from netbuilder import config
from tests.support.idx import write_fashion_files

pytestmark = pytest.mark.usefixtures("reference_engine")


def experiment(name, folder, pytestconfig, *overrides):
    write_fashion_files(folder)
    files = [pytestconfig.rootpath / "examples" / "lenet" / f"{each}.yaml" for each in ("dense", name)]
    return config.load(*files, overrides=[f"data.folder={folder}", "data.validation=4", "train.epochs=1", *overrides])


def test_the_search_of_small(tmp_path, pytestconfig):
    small = experiment(
        "small",
        tmp_path,
        pytestconfig,
        "search.max_steps=1",
        "search.epochs=0",
        "search.metric=loss",
        "search.tolerance=0.9",
    )
    result = small.search(small.new_trainer())
    assert result.trials[1].changes == {"fc3_w/MagnitudePruner.density": 0.1}


def test_the_filters_of_fast(tmp_path, pytestconfig):
    fast = experiment("fast", tmp_path, pytestconfig, "train.optimizer.num_iter=0")
    fast.fit(trainer := fast.new_trainer())
    shapes = [shape for shape, _ in c.export(trainer, tmp_path / "net").arrays.values() if len(shape) > 1]
    assert sorted(shapes) == [(8, 1, 5, 5), (10, 160), (32, 8, 5, 5), (160, 512)]


def test_the_benchmark_has_a_row_for_each_variant():
    report = SUITES["compression"](
        Settings(1, sizes={"channels": 2, "units": 4, "batch": 2, "steps": 1}, seconds=0, rounds=1)
    )
    assert [row["action"] for row in report.rows] == ["train a step"] * 4 + ["predict a batch"] * 2

"""The benchmark's own logic. Nothing here judges a time."""

import json
from types import SimpleNamespace
from unittest import mock
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from benchmarks import chart
from benchmarks.__main__ import main
from benchmarks.engines import ENGINES
from benchmarks.process import SideBySide, Worker
from benchmarks.settings import Settings
from benchmarks.suites.scaling import threads
from benchmarks.suites.steps import losses_agree
from benchmarks.worker import Session
from benchmarks.workloads import CHANGING, WORKLOADS, at_first_size, make_workload, sizes_of

pytestmark = pytest.mark.usefixtures("reference_engine")

SMALL = {"batch": 3, "steps": 2, "units": 7, "channels": 2, "table_rows": 20}
SMALL_MODERN = {
    **{name: {"units": 8, "depth": 1, "length": 5} for name in ("long", "gpt", "minilm", "lora")},
    "vit": {"units": 8, "depth": 1, "side": 8},
    "resnet18": {"channels": 2, "side": 40},
    "mobilenet": {"channels": 4, "side": 40},
}


def losses_of(engine, workload):
    session = Session()
    session.start(engine, workload, {name: size for name, size in SMALL.items() if name in sizes_of(workload)}, 1)
    own = session.warm_up()
    return session.comparable_losses() or own


@pytest.mark.parametrize("workload", [name for name in WORKLOADS if name not in {*SMALL_MODERN, *CHANGING}])
def test_both_ways_to_run_reach_the_same_loss(workload):
    losses = losses_of("netbuilder", workload)
    assert losses[3] < losses[0]
    assert losses_agree(losses_of("workspace", workload), losses)


@pytest.mark.parametrize("workload", SMALL_MODERN)
def test_the_modern_nets_are_those_that_pytorch_runs(workload):
    pytest.importorskip("torch")
    sizes = {"batch": 4, "steps": 1, "words": 9, **SMALL_MODERN[workload]}
    small = make_workload(workload, {name: size for name, size in sizes.items() if name in sizes_of(workload)})
    with mock.patch("torch.set_flush_denormal"), mock.patch("torch.set_num_threads"):  # They would outlast the test.
        ours, theirs = (ENGINES[name].load()(small, 1) for name in ("netbuilder", "torch"))
    assert ours.step(0) == pytest.approx(theirs.step(0), rel=1e-3)


@pytest.mark.parametrize("workload", CHANGING)
def test_the_nets_of_changing_sizes_are_those_that_pytorch_runs(workload):
    pytest.importorskip("torch")
    sizes = {"units": 8, "depth": 1, "length": 6}
    small = make_workload(workload, {name: size for name, size in sizes.items() if name in sizes_of(workload)})
    with mock.patch("torch.set_flush_denormal"), mock.patch("torch.set_num_threads"):
        ours, theirs = (ENGINES[name].load()(small, 1) for name in ("netbuilder", "torch"))
    assert len({batch["data"].shape for batch in ours.batches}) == small.steps > 3
    assert [ours.step(i) for i in range(3)] == pytest.approx([theirs.step(i) for i in range(3)], rel=1e-3)


@pytest.mark.parametrize("workload", ["transformer", "lstm", "lengths"])
@pytest.mark.parametrize("is_free", [False, True])
def test_only_one_of_the_plans_that_are_compared_has_free_sizes(workload, is_free, reference_engine):
    small = make_workload(workload, {"units": 8, "depth": 1})
    engine = ENGINES["netbuilder"].load()(at_first_size(small, is_free), 1)
    engine.first_step()
    assert engine.batches[0]["data"].shape == small.batches(small.data())[0]["data"].shape
    assert any(graph.sizes for graph in engine.trainer._state.store.plans._graphs.values()) == is_free


def test_the_loss_check_notices_a_slightly_wrong_rate_and_a_nan():
    reference = [2.30, 2.28, 2.26]
    assert losses_agree([2.30, 2.28001, 2.26001], reference)
    assert not losses_agree([2.30, 2.2805, 2.261], reference)
    assert not losses_agree([2.30, 2.28, float("nan")], reference)


def test_flops_count_three_products_a_layer_and_two_in_the_first():
    assert make_workload("mlp", {"batch": 50}).flops == 2 * 50 * (2 * 784 * 256 + 3 * 256 * 128 + 3 * 128 * 10)


def test_an_engine_that_does_not_answer_is_ended():
    with Worker("netbuilder", "tiny", Settings(threads=1, timeout=1e-3)) as worker:
        assert worker.has_failed and "no answer" in worker.problem
        assert worker.call("warm_up") is None


def test_workers_side_by_side_add_their_speeds():
    workers = [SimpleNamespace(problem=None, time=lambda *_, seconds=seconds: seconds) for seconds in (3.0, 6.0)]
    assert SideBySide(workers).time("epoch", 1) == pytest.approx(2.0)


@pytest.mark.parametrize("timeout, has_failed", [(180, False), (1e-3, True)])
def test_the_threads_suite_gives_both_ratios_or_the_fault(timeout, has_failed):
    report = threads(Settings(2, ["tiny"], sizes={"steps": 2}, seconds=0.01, rounds=2, timeout=timeout))
    (row,) = report.rows
    assert report.has_failed == bool(row["note"]) == has_failed
    assert ({"ratio", "ceiling"} <= row.keys()) != has_failed


def test_the_command_writes_its_table_json_and_chart(tmp_path):
    files = ["--json", str(tmp_path / "out.json"), "--chart", str(tmp_path / "out.svg")]
    options = "-w tiny -e netbuilder,workspace --steps 2 --units 5 --seconds 0.01 --threads 1"
    result = CliRunner().invoke(main, [*options.split(), *files], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    rows = json.loads((tmp_path / "out.json").read_text())["suites"]["steps"]["rows"]
    assert [(row["engine"], row["note"]) for row in rows] == [("netbuilder", "reference"), ("workspace", "same")]
    assert "tiny steps=2 units=5" in (tmp_path / "out.svg").read_text(encoding="utf-8")


@pytest.mark.parametrize("options", ["-w tiny --channels 5", "-e tensorflow", "-s latency --chart x.svg"])
def test_an_option_that_cannot_be_honoured_is_refused(options):
    assert CliRunner().invoke(main, options.split()).exit_code == 2


def test_the_chart_shows_each_library_by_its_fastest_engine():
    times = dict(zip(ENGINES, [10, 30, 40, 20], strict=False))
    rows = [{"workload": "a", "engine": name, "microseconds": time, "failed": False} for name, time in times.items()]
    bars = [bar for bar in ElementTree.fromstring(chart.draw(rows, "<CPU>")) if bar.get("class") in ("ours", "peer")]
    ours, peer = (float(bar.get("width")) for bar in bars)
    assert ours == 2 * peer

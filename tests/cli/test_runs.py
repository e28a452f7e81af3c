"""A run's folder: what it holds, how it resumes, and that nothing in it is lost."""

import contextlib
import json
import os
import shutil
import sys
from pathlib import Path

import pytest

import netbuilder
from netbuilder.cli.runs import Run
from netbuilder.training.loop.fit import Fit
from tests.support.commands import contents, result_of, run, succeed, write_pets

SEARCH = """\
model: {overrider: {WEIGHT: {type: MagnitudePruner, density: 1}}}
search: {tolerance: 0.05, targets: [{setting: density, from: 0.9, to: 0.3, step: -0.3, min_step: 0.2}]}
"""


def state(folder):
    return {name: x.tobytes() for name, x in netbuilder.load(f"{folder}/checkpoint.safetensors").get_state().items()}


@contextlib.contextmanager
def interrupted_at(steps):
    advance = Fit._advance

    def interrupting(self):
        if self.trainer.steps >= steps:
            raise KeyboardInterrupt
        self._slice = 1
        return advance(self)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Fit, "_advance", interrupting)
        yield


def test_a_run_holds_its_config_history_plot_and_checkpoint():
    result = result_of("train net.yaml train.epochs=4 --out run")
    names = {"run.json", "config.yaml", "history.csv", "history.svg", "checkpoint.safetensors"}
    assert {path.name for path in Path("run").iterdir()} == names
    header, *rows = Path("run/history.csv").read_text().splitlines()
    assert header == "epoch,loss,accuracy,val_loss,val_accuracy" and len(rows) == result["epochs"] == 4
    assert float(rows[-1].split(",")[3]) == pytest.approx(result["validation"]["loss"], rel=1e-5)
    succeed("train run/config.yaml --out again")
    assert state("again") == state("run")


def test_matplotlib_draws_the_plot_where_it_is_installed(monkeypatch):
    monkeypatch.delitem(sys.modules, "matplotlib.figure")
    pytest.importorskip("matplotlib")
    succeed("train net.yaml --out run")
    assert Path("run/history.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("start", ["net.yaml", "pets.csv --target kind --seed 3 --epochs 3"])
@pytest.mark.parametrize("steps", [0, 6])
def test_an_interrupted_run_resumes_to_the_same_bits(start, steps):
    succeed(f"train {start} --out whole")
    with interrupted_at(steps):
        outcome = run(f"train {start} --out cut")
    assert outcome.code == 130 and "netbuilder train cut" in outcome.err
    assert "has not finished" in run("predict cut pets.csv").err
    succeed("train cut" if steps else f"train {start} --out cut")
    assert state("cut") == state("whole")
    assert Path("cut/history.csv").read_text() == Path("whole/history.csv").read_text()


def test_a_finished_run_goes_on_only_to_more_epochs():
    succeed("train net.yaml --epochs 5 --out whole")
    first = result_of("train net.yaml --out run")
    before = contents("run")
    assert result_of("train run") == result_of("train net.yaml --out run") == first
    assert contents("run") == before
    succeed("train run train.epochs=5")
    assert state("run") == state("whole")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("train net.yaml --seed 2 --out run", "train.seed is 1, not 2"),
        ("train run train.batch_size=7", "train.batch_size"),
        ("train net.yaml data.path=other.csv --out run", "other data"),
        ("train pets.csv --target Price --out run", "--force"),
        ("train run --force", "source"),
        ("train net.yaml --init run --out run --force", "starts from"),
        ("train net.yaml train.epochs=x --out run --force", "whole number"),
        ("train net.yaml --out pets.csv --force", "is a file"),
        ("train net.yaml --out mine --force", "config.yaml"),
        ("search net.yaml --out run", "netbuilder train"),
        ("export run --out run/checkpoint.safetensors --force", "input"),
        ("export run --out other.csv", "--force"),
        ("predict run pets.csv --out other.csv", "--force"),
        ("predict run pets.csv --out pets.csv --force", "input"),
    ],
)
def test_nothing_is_overwritten(line, words):
    succeed("train net.yaml --out run")
    write_pets("other.csv", rows=100)
    Path("mine").mkdir()
    Path("mine/config.yaml").write_text("precious")
    before = contents(".")
    outcome = run(line)
    assert outcome.code in (1, 2) and words in outcome.err
    assert contents(".") == before


def test_force_replaces_only_the_runs_own_files():
    succeed("train net.yaml --out run")
    Path("run/notes.txt").write_text("mine")
    assert result_of("train net.yaml --seed 2 --out run --force")["seed"] == 2
    assert Path("run/notes.txt").read_text() == "mine"


def test_runs_without_a_name_are_numbered():
    assert [Path(result_of("train net.yaml")["run"]) for _ in range(2)] == [Path("runs/net"), Path("runs/net-2")]


def test_a_refused_run_leaves_no_folder():
    assert run("train net.yaml train.callbacks=[{type:EarlyStopping}]").code == 2
    assert run(["train", "net.yaml", "train.callbacks={type: EarlyStopping, monitor: val_los}"]).code == 2
    assert not Path("runs").exists()


def test_two_writers_are_kept_apart():
    succeed("train net.yaml --out run")
    with contextlib.ExitStack() as cleanup:
        Run(Path("run")).lock(cleanup)
        assert "Another process" in run("train run --epochs 9").err
        assert "Another process" in run("train net.yaml --out run --force").err


def test_a_history_that_excel_holds_open_neither_ends_a_run_nor_loses_it(monkeypatch):
    def replace(source, target, real=os.replace):
        if Path(target).name == "history.csv":
            raise PermissionError(13, "Access is denied")
        real(source, target)

    succeed("train net.yaml --out run")
    with open("run/history.csv"), monkeypatch.context() as patch:
        if sys.platform == "win32":
            assert run("train net.yaml --out run --force").code == 1
        else:
            patch.setattr(os, "replace", replace)
        outcome = run("train run --epochs 5")
    assert outcome.code == 0 and "after epoch 3" in outcome.err and "history.csv could not be replaced" in outcome.err
    succeed("train run --epochs 6")
    assert len(Path("run/history.csv").read_text().splitlines()) == 7


def test_a_search_resumes_and_its_export_predicts_the_same():
    Path("search.yaml").write_text(SEARCH)
    succeed("train net.yaml data.test=20 --out dense")
    whole = result_of("search dense search.yaml --out whole")
    assert whole["finished"] and min(whole["settings"].values()) < 0.9
    assert whole["baseline"] == result_of("eval dense --split validation")["accuracy"]
    assert not result_of("search dense search.yaml search.max_steps=1 --out cut")["finished"]
    assert result_of("search cut search.max_steps=")["trials"] == whole["trials"]
    assert state("cut") == state("whole")
    succeed("export whole --out small.safetensors")
    assert succeed("predict small.safetensors pets.csv") == succeed("predict whole pets.csv")
    assert result_of("eval small.safetensors whole")["accuracy"] == pytest.approx(result_of("eval whole")["accuracy"])


def test_a_search_that_cannot_start_leaves_no_folder():
    Path("search.yaml").write_text(SEARCH)
    succeed("train net.yaml --out dense")
    assert "trained net" in run("search net.yaml search.yaml --out small").err
    assert "search section" in run("search dense --out small").err
    assert "'density'" in run("search dense search.yaml search.targets.0.setting=densty --out small").err
    assert not Path("small").exists()


def test_a_run_of_version_1_predicts_and_resumes():
    shutil.copytree(Path(__file__).with_name("run_version_1"), "old")
    Path("new.csv").write_text("weight,coat,price\n4,long,990\n22,short,1120\n")
    assert succeed("predict old new.csv") == "Kind\ncat\ndog\n"
    assert result_of("train old --epochs 4")["steps"] == 16


@pytest.mark.parametrize(("change", "words"), [({"version": 2}, "Upgrade"), ({"kind": "other"}, "damaged")])
def test_a_foreign_record_is_refused(change, words):
    succeed("train net.yaml --out run")
    Path("run/run.json").write_text(json.dumps(json.loads(Path("run/run.json").read_text()) | change))
    assert words in run("train run").err
    assert words in run("train net.yaml --out run --force").err

"""A cell that defines a helper, an operator or a rule can run again, and the checkpoints of its nets still load."""

import copy
import subprocess
import sys

import numpy as np
import pytest

import netbuilder
from netbuilder import NetBuilderError, brew, core, workspace

pytestmark = pytest.mark.usefixtures("reference_engine")

CELL = """
import numpy as np
from netbuilder import ModelHelper, Trainer, brew
from netbuilder.ops import operator
from netbuilder.optimizer import update_rule

@operator("CellGain")
def cell_gain(x):
    return x * FACTOR

@brew.Register
def cell_layer(model, x, name):
    return model.net.CellGain(brew.fc(model, x, "y", 1, 1), name)

@update_rule
def CellRule(param, grad, *, lr=1.0):
    return param - lr * FACTOR

def moved(trainer):
    before = trainer.get_params()["y_b"]
    trainer.step({"x": np.ones((1, 1))})
    return round((before - trainer.get_params()["y_b"]).item(), 3)

model = ModelHelper("cell")
trainer = Trainer(model, model.net.AveragedLoss(brew.cell_layer(model, "x", "z"), "loss"), optimizer=CellRule())
"""


def run_cell(factor):
    names = {"__name__": "notebook"}
    exec(CELL.replace("FACTOR", str(factor)), names)
    return names["trainer"], names["moved"]


def test_each_trainer_keeps_its_definition_through_copies_and_files(tmp_path):
    (first, moved), (second, _) = run_cell(2), run_cell(3)
    for trainer, factor in ((first, 2), (second, 3)):
        trainer.save(tmp_path / "run")
        twins = netbuilder.load(tmp_path / "run"), copy.deepcopy(trainer), trainer
        assert {moved(each) for each in twins} == {factor}
    first.load(tmp_path / "run")
    assert moved(first) == 2


def test_another_process_finds_the_definition_that_was_saved(tmp_path):
    for factor in (5, 5, 7):
        run_cell(factor)[0].save(tmp_path / str(factor))
    script = "".join(CELL.replace("FACTOR", factor) for factor in "759")
    script += "import netbuilder\nprint([moved(netbuilder.load(name)) for name in '57'])"
    run = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert run.stdout.strip() == "[5.0, 7.0]", run.stderr


def test_a_numbered_rule_of_an_older_file_falls_back_to_the_plain_one():
    @netbuilder.optimizer.update_rule
    def Older(param, grad, *, lr):
        return param - 2 * lr * grad

    workspace.FeedBlob("one", np.ones(1, np.float32))
    workspace.RunOperatorOnce(core.CreateOperator("OlderUpdate_3", ["one"] * 3, "new"))
    assert workspace.FetchBlob("new") == -1


def test_a_new_net_runs_the_new_operator():
    workspace.FeedBlob("one", np.ones(1, np.float32))
    for factor in (2, 3):
        run_cell(factor)
        workspace.RunOperatorOnce(core.CreateOperator("CellGain", "one", "gained"))
        assert workspace.FetchBlob("gained") == factor


def test_a_helper_from_elsewhere_is_not_replaced():
    def fc(model): ...

    with pytest.raises(NetBuilderError, match="exists already"):
        brew.Register(fc)

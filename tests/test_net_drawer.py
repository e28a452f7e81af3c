"""Drawings, and a model in a notebook."""

import json
import shutil
from xml.etree import ElementTree

import pytest

from netbuilder import ModelHelper, UseOptimizer, brew, core, net_drawer, optimizer

AWKWARD = 'a:<b> & "c"\\'


@pytest.fixture
def model():
    model = ModelHelper("net <1>")
    with UseOptimizer({"WEIGHT": optimizer.AdamOptimizer(0.5)}):
        first = brew.fc(model, AWKWARD, "first", 2, 2)
        second = brew.fc(model, brew.relu(model, first, first), "second", 2, 2)
    model.AddGradientOperators([brew.sum(model, [first, second], AWKWARD + "sum")])
    optimizer.build_sgd(model, 0.25)
    return model


def test_a_model_shows_itself_with_parameters_coloured_by_optimizer(model):
    page = ElementTree.fromstring(model._repr_html_())
    svg = "{http://www.w3.org/2000/svg}"
    colours = {
        text.text: box.get("fill") for box, text in zip(page.iter(svg + "rect"), page.iter(svg + "text"), strict=True)
    }
    assert colours["first_w"] == colours["second_w"] != colours["first_b"] == colours["second_b"]
    assert f"Sum: {AWKWARD}sum" in colours and "SgdOptimizer(0.25)" in "".join(page.itertext())


@pytest.mark.parametrize("draw", [net_drawer.GetPydotGraph, net_drawer.GetPydotGraphMinimal])
def test_graphs_colour_parameters_by_optimizer(model, draw):
    pytest.importorskip("pydot")
    graph = draw(model.net, rankdir="TB")
    colours = {node.get("label"): node.get("fillcolor") for node in graph.get_nodes()}
    adam, sgd = r"\nAdamOptimizer(0.5)", r"\nSgdOptimizer(0.25)"
    assert colours[f'"first_w{adam}"'] == colours[f'"second_w{adam}"'] != colours[f'"first_b{sgd}"']
    if shutil.which("dot"):
        assert any(text == AWKWARD for text in ElementTree.fromstring(graph.create_svg()).itertext()) == (
            draw is net_drawer.GetPydotGraph
        )


def test_minimal_dependency_drops_implied_edges(model):
    pytest.importorskip("pydot")
    forward = model.Proto().op[:4]
    counts = [
        len(net_drawer.GetPydotGraphMinimal(forward, minimal_dependency=each).get_edges()) for each in (False, True)
    ]
    assert counts == [4, 3]


def test_a_plan_is_drawn(model):
    pytest.importorskip("pydot")
    plan = core.Plan("plan")
    plan.AddStep(core.ExecutionStep("init", model.param_init_net))
    plan.AddStep(core.ExecutionStep("train", model.net, num_iter=3))
    graph = net_drawer.GetPlanGraph(plan.Proto())
    assert (len(graph.get_nodes()), len(graph.get_edges())) == (4, 3)
    assert len(net_drawer.GetOperatorMapForPlan(plan.Proto())) == 2


def test_json_has_a_node_for_each_version_of_a_blob(model, tmp_path):
    net_drawer.GetGraphInJson(model.Proto().op[:2], tmp_path / "net.json")
    graph = json.loads((tmp_path / "net.json").read_text())
    assert [node["label"] for node in graph["nodes"]] == ["FC", AWKWARD, "first_w", "first_b", "first", "Relu", "first"]
    assert len(graph["edges"]) == 6

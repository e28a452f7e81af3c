import asyncio
import copy
import pickle
import warnings

import networkx as nx
import pytest

from netbuilder import NetBuilderError, NetBuilderWarning, core, data_parallel_model, dyndep, scope


def test_an_unknown_operator_fails_where_it_is_recorded():
    net = core.Net("n")
    for recorder in net, net.Relu("x", "y"):
        with pytest.raises(AttributeError, match="Did you mean 'Sigmoid'") as caught:
            recorder.Sigmod("x", "y")
        assert isinstance(caught.value, NetBuilderError)


def test_an_unknown_argument_warns_at_the_users_line():
    with pytest.warns(NetBuilderWarning, match="'axes'.*Did you mean 'axis'") as caught:
        core.Net("n").FC(["x", "w", "b"], "y", axes=2)
    assert caught[0].filename == __file__


def test_engine_hints_pass_quietly():
    net = core.Net("n")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        net.Relu("x", "y", use_cudnn=True, engine="CUDNN", cudnn_exhaustive_search=False)
    assert net.Proto().op[0].engine == "CUDNN"


def test_the_graph_versions_each_write_and_follows_edits():
    net = core.Net("n")
    net.Relu("x", "x")
    net.Tanh("x", "x")
    net.Mul(["x", "x"], "y")
    assert nx.is_directed_acyclic_graph(net.graph)
    assert list(net.graph.edges(data="blobs")) == [(0, 1, [("x", 1)]), (1, 2, [("x", 2)])]
    held = net.Proto().op[1]
    assert net.graph.nodes[1]["op"] is held
    held.output[0] = "z"
    assert list(net.graph.edges) == [(0, 1), (0, 2)]
    assert net.BlobIsDefined("z")
    del net.Proto().op[1:]
    assert len(net.graph) == 1
    assert not net.BlobIsDefined("z")


def test_names_are_caffe2s():
    net = core.Net("naming")
    assert core.Net("naming").Name() == "naming_1"
    assert [net.Relu("a"), net.Relu("a")] == ["naming/Relu", "naming/Relu_2"]
    assert net.Split("a", 2) == ("naming/Split:0", "naming/Split:1")
    assert [net.NextBlob(), net.NextBlob(), net.NextName()] == ["unnamed", "unnamed_auto_0", "naming_blob_0"]
    with core.NameScope("s"):
        assert net.Add(["a", core.BlobReference("b")], "c") + "_d" == "s/c_d"
    assert net.external_inputs == ["a", "s/a", "b"]


def test_scopes_unwind_and_belong_to_their_task():
    async def inside(name):
        with core.NameScope(name):
            await asyncio.sleep(0)
            return scope.CurrentNameScope()

    async def both():
        return await asyncio.gather(inside("a"), inside("b"))

    assert asyncio.run(both()) == ["a/", "b/"]
    with pytest.raises(KeyError), core.NameScope("a"), core.DeviceScope(core.DeviceOption(0)):
        raise KeyError
    assert (scope.CurrentNameScope(), scope.CurrentDeviceScope()) == ("", None)


def test_a_clone_is_renamed_and_independent():
    net = core.Net("n")
    net.Relu("x", "h").Tanh([], "y")
    twin = net.Clone("twin", {"x": "other", "h": "g"})
    twin.Exp("y", "z")
    assert [list(op.input) for op in twin.Proto().op] == [["other"], ["g"], ["y"]]
    assert [list(op.input) for op in net.Proto().op] == [["x"], ["h"]]
    assert twin.Proto().op[0].location == net.Proto().op[0].location


def test_a_partial_clone_holds_only_the_path():
    net = core.Net("n")
    net.Relu("x", "h").Add(["b"], "y").Exp([], "z")
    part, outputs = net.ClonePartial("part", {"h": "given"}, ["y"])
    assert outputs == ["part/y"]
    assert [(op.type, list(op.input)) for op in part.Proto().op] == [("Add", ["given", "b"])]
    assert part.external_inputs == ["given", "b"]


def test_an_appended_net_needs_only_the_inputs_that_are_not_defined():
    first, second = core.Net("a"), core.Net("b")
    first.Relu("x", "h")
    second.AddExternalOutput(second.Add(["h", "b"], "y"))
    first.AppendNet(second)
    assert (first.external_inputs, first.external_outputs) == (["x", "b"], ["y"])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
def test_a_copied_net_stays_live(duplicate):
    net = core.Net("n")
    net.add_attribute("outputs", {net.Relu("x", "h"): 1})
    twin = duplicate(net)
    twin.Proto().op[0].output[0] = "g"
    assert (twin.BlobIsDefined("g"), net.BlobIsDefined("g")) == (True, False)
    assert twin.get_attributes("outputs") == [{"h": 1}]


@pytest.mark.parametrize(
    ("call", "way_out"),
    [
        (lambda: dyndep.InitOpsLibrary("ops.so"), "ops.operator"),
        (lambda: data_parallel_model.Parallelize_BMUF(None), "netbuilder.distributed"),
        (lambda: core.Net("n").RunAllOnGPU(), "CPU alone"),
    ],
)
def test_what_is_left_out_names_the_way_to_do_it(call, way_out):
    with pytest.raises(NetBuilderError, match=way_out):
        call()

import warnings

import numpy as np
import pytest

from netbuilder import NetBuilderError, NetBuilderWarning, core, utils, workspace
from netbuilder.execution import segment
from netbuilder.proto import caffe2_pb2
from tests.support.workspaces import feed, fresh_workspace  # noqa: F401

pytestmark = pytest.mark.usefixtures("reference_engine")


def counting_net():
    net = core.Net("count")
    net.Add(["count", "one"], "count")
    feed(count=np.zeros(1, "i"), one=np.ones(1, "i"))
    return net


def test_a_hand_written_loop_follows_numpy(engine):
    rng = np.random.default_rng(0)
    w, b = rng.normal(size=(1, 3)).astype("f"), np.zeros(1, "f")
    net = core.Net("regression")
    loss = net.FC(["x", "w", "b"], "y").SquaredL2Distance(["target"], "distance").AveragedLoss([], "loss")
    gradients = net.AddGradientOperators([loss])
    for name in "wb":
        net.WeightedSum([name, "one", gradients[name], "rate"], name)
    feed(w=w, b=b, one=np.ones(1, "f"), rate=np.full(1, -0.1, "f"))
    workspace.CreateNet(net, input_blobs=["x", "target"])
    for rows, repeats in [(4, 1), (4, 5), (7, 1), (4, 1)]:
        x, target = rng.normal(size=(rows, 3)).astype("f"), rng.normal(size=(rows, 1)).astype("f")
        feed(x=x, target=target)
        workspace.RunNet(net, repeats)
        for _ in range(repeats):
            y = x @ w.T + b
            w, b = w - 0.1 * (y - target).T @ x / rows, b - 0.1 * (y - target).mean(0)
        np.testing.assert_allclose(workspace.FetchBlobs(["y", "target"]), [y, target], atol=1e-5)
        np.testing.assert_allclose(workspace.FetchBlob("w"), w, atol=1e-5)


def test_an_operator_may_change_the_shape_and_type_of_its_input(engine):
    net = core.Net("n")
    net.Cast("x", "x", to=core.DataType.FLOAT)
    net.Concat(["x", "x"], ["x", "split"], axis=0)
    feed(x=np.array([3], np.uint8))
    workspace.CreateNet(net)
    workspace.RunNet(net, 3)
    np.testing.assert_array_equal(workspace.FetchBlob("x"), np.full(8, 3, "f"), strict=True)


def test_random_numbers_differ_by_run_and_repeat_by_seed(engine):
    def draws(seed):
        net = core.Net("n")
        net.UniformFill([], "u", shape=[5], random_seed=seed)
        workspace.CreateNet(net)
        return [workspace.RunNet(net) and workspace.FetchBlob("u").tolist() for _ in range(3)]

    seeded = draws(7)
    assert seeded == draws(7) != draws(8)
    assert len({tuple(each) for each in seeded + draws(None) + draws(None)}) == 9


@pytest.mark.parametrize("make", [np.asfortranarray, lambda x: x[::-1], lambda x: x.astype(">f4"), lambda x: x[:0]])
def test_feeding_and_fetching_copy_any_layout(make):
    array = make(np.arange(6, dtype="f").reshape(2, 3))
    expected = array.copy()
    workspace.FeedBlob("x", array)
    array += 1
    workspace.FetchBlob("x")[...] = 9
    np.testing.assert_array_equal(workspace.FetchBlob("x"), expected)
    assert workspace.FetchBlob("x").flags.c_contiguous


@pytest.mark.parametrize("value", [[1.0], 1.0, None, np.ones(2, complex), np.array([None])])
def test_a_bad_feed_is_refused_and_keeps_the_blob(value):
    feed(x=np.ones(1))
    with pytest.raises(RuntimeError, match="'x'"):
        workspace.FeedBlob("x", value)
    assert workspace.FetchBlob("x") == 1


def test_a_created_net_is_a_snapshot_and_run_once_is_not():
    net = counting_net()
    workspace.CreateNet(net)
    workspace.RunNetOnce(net)
    net.Proto().op[0].type = "Sub"
    workspace.RunNet(net.Name(), num_iter=10)
    workspace.RunNetOnce(net)
    assert workspace.FetchBlob("count") == 10
    with pytest.raises(RuntimeError, match="overwrite=True"):
        workspace.CreateNet(net)


def test_running_many_things_once_leaves_nothing_behind(monkeypatch):
    monkeypatch.setattr("netbuilder.workspace.space._REMEMBERED", 8)
    feed(x=np.ones(2, "f"))
    sizes = []
    for index in range(60):
        workspace.FeedBlob(f"y{index}", np.ones(2, "f"))
        workspace.RunOperatorOnce(core.CreateOperator("Tanh", f"y{index}", f"y{index}"))
        sizes.append(len(workspace.Workspace.current.store.memory) - len(workspace.Blobs()))
    assert sizes[-1] == sizes[20]


@pytest.mark.parametrize(
    ("blobs", "message"),
    [
        ({"x": np.ones((2, 5), "f")}, r"FC.*'x' is float32 \(2, 5\)"),
        ({"label": np.array([0, 2], "i")}, "SoftmaxWithLoss.*'label'"),
        ({"x": np.array([b"text"])}, "FC.*'x' holds strings"),
    ],
)
def test_errors_name_blob_operator_and_line_and_change_no_parameter(blobs, message, engine):
    net = core.Net("n")
    net.FC(["x", "w", "b"], "h").SoftmaxWithLoss(["label"], ["p", "loss"])
    net.Add(["w", net.AddGradientOperators(["loss"])["w"]], "w")
    feed(x=np.ones((2, 3), "f"), w=np.ones((2, 3), "f"), b=np.ones(2, "f"), label=np.zeros(2, "i"))
    workspace.CreateNet(net)
    feed(**blobs)
    with pytest.raises(RuntimeError, match=message) as caught:
        workspace.RunNet(net)
    assert isinstance(caught.value, NetBuilderError)
    assert __file__ in str(caught.value)
    assert workspace.RunNet(net, allow_fail=True) is False
    assert (workspace.FetchBlob("w") == 1).all()


def test_missing_things_are_named_with_the_nearest():
    net = core.Net("train")
    net.Relu("data", "y")
    feed(dta=np.ones(1, "f"))
    with pytest.raises(RuntimeError, match=r"Relu.*test_running.py.*'data'.*Did you mean 'dta'"):
        workspace.CreateNet(net)
    with pytest.raises(RuntimeError, match="Did you mean 'dta'"):
        workspace.FetchBlob("data")
    with pytest.raises(RuntimeError, match="CreateNet"):
        workspace.RunNet(net)


def test_a_blob_without_a_value_warns_when_fetched_and_fails_when_read():
    net = core.Net("n")
    net.Relu("x", "y")
    workspace.CreateNet(net, input_blobs=["x"])
    with pytest.warns(NetBuilderWarning, match="'y' has no value"):
        assert b"uninitialized" in workspace.FetchBlob("y")
    with pytest.raises(RuntimeError, match="'x' has no value"):
        workspace.RunNet(net)


def test_a_gpu_is_refused():
    net, gpu = core.Net("n"), core.DeviceOption(caffe2_pb2.CUDA, 0)
    with core.DeviceScope(gpu):
        net.ConstantFill([], "x", shape=[1])
    for call in lambda: workspace.RunNetOnce(net), lambda: workspace.FeedBlob("x", np.ones(1), gpu):
        with pytest.raises(RuntimeError, match="CPU alone"):
            call()


def test_an_unknown_argument_warns_once_even_if_it_is_edited_in():
    net = counting_net()
    net.Proto().op[0].arg.append(utils.MakeArgument("brodcast", 1))
    with pytest.warns(NetBuilderWarning, match="'broadcast'"):
        workspace.CreateNet(net)
    with pytest.warns(NetBuilderWarning):
        op = core.CreateOperator("Copy", "one", "two", nonsense=1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        workspace.RunOperatorOnce(op)


def test_strings_can_be_moved():
    net = core.Net("n")
    net.Gather([net.Const(["a", "b", "c"]), net.Cast("x", "ids", to=core.DataType.INT32)], "picked").Copy([], "out")
    feed(x=np.array([2.0, 0.0], "f"))
    workspace.RunNetOnce(net)
    assert workspace.FetchBlob("out").tolist() == [b"c", b"a"]


def test_named_workspaces_are_separate():
    feed(x=np.ones(1))
    with workspace.WorkspaceGuard("other"):
        assert (workspace.CurrentWorkspace(), workspace.Blobs()) == ("other", [])
    assert list(workspace.blobs) == ["x"]
    with pytest.raises(RuntimeError, match="Did you mean 'other'"):
        workspace.SwitchWorkspace("othr")


def test_immediate_mode_runs_operators_as_they_are_recorded():
    workspace.StartImmediate()
    try:
        core.Net("n").Const([1, 2], "c").Negative([], "d")
        assert workspace.FetchImmediate("d").tolist() == [-1, -2]
    finally:
        workspace.StopImmediate()
    assert not workspace.Blobs()


def test_plans_nest_stop_and_report():
    count, check, report = counting_net(), core.Net("check"), core.Net("report")
    stop = check.GE(["count", check.Const(np.int32(7))], "stop")
    report.Copy("count", "reported")
    inner = core.execution_step("inner", count, num_iter=3)
    workspace.RunPlan(
        core.execution_step("outer", [inner, check], should_stop_blob=stop, report_net=report, report_interval=1000)
    )
    assert workspace.FetchBlob("reported") == workspace.FetchBlob("count") == 9


def test_concurrent_steps_can_wait_for_each_other():
    count, wait = counting_net(), core.Net("wait")
    stop = wait.GE(["count", wait.Const(np.int32(4))], "stop")
    steps = [
        core.execution_step("waits", wait, should_stop_blob=stop),
        core.execution_step("counts", count, num_iter=2),
    ]
    workspace.RunPlan(core.execution_step("both", steps, concurrent_substeps=True, num_concurrent_instances=2))
    assert workspace.FetchBlob("count") == 4


def test_shapes_are_inferred_without_running():
    net = core.Net("n")
    net.FC(["x", "w", "b"], "h").SoftmaxWithLoss(["label"], ["p", "loss"])
    net.AddGradientOperators(["loss"])
    net.Unique("label", "unknown").Copy([], "unknown too")
    shapes, types = workspace.InferShapesAndTypes([net], {"x": [8, 3], "w": [5, 3], "b": [5], "label": [8]})
    assert (shapes["p"], shapes["loss"], shapes["w_grad"], types["p"]) == ([8, 5], [], [5, 3], core.DataType.FLOAT)
    assert not {"unknown", "unknown too"} & set(shapes)


class TestBagsOfChangingSize:
    @pytest.fixture(autouse=True)
    def net(self):
        net = core.Net("bags")
        net.SparseLengthsWeightedSum(["table", "weights", "ids", "lengths"], "y")
        self.gradient = net.AddGradientOperators(["y"])["table"]
        net.ScatterWeightedSum(["table", "one", *self.gradient, "one"], "table")
        feed(table=np.zeros((9, 2), "f"), one=np.ones(1, "f"))
        workspace.CreateNet(net, input_blobs=["weights", "ids", "lengths"])
        return net

    def feed_bags(self, rng, count):
        ids, weights = rng.integers(9, size=count), rng.random(count, "f")
        feed(ids=ids, weights=weights, lengths=np.array([count // 3, count - count // 3], "i"))
        return ids, weights

    def test_they_share_a_plan_and_every_blob_has_its_true_shape(self, net, monkeypatch, engine):
        plans, original = [], segment.compile_plan
        monkeypatch.setattr(segment, "compile_plan", lambda *given: plans.append(1) or original(*given))
        rng, table = np.random.default_rng(0), np.zeros((9, 2), "f")
        for count in range(40, 20, -1):
            ids, weights = self.feed_bags(rng, count)
            workspace.RunNet(net)
            rows = table[ids] * weights[:, None]
            expected = [rows[: count // 3].sum(0), rows[count // 3 :].sum(0)]
            np.testing.assert_allclose(workspace.FetchBlob("y"), expected, rtol=1e-4)
            np.testing.assert_allclose(workspace.FetchBlob(self.gradient.values), np.stack([weights] * 2, 1))
            np.add.at(table, ids, weights[:, None])
        assert len(plans) == 2

    @pytest.mark.parametrize(
        "bad",
        [
            {"lengths": np.array([2, 2], "i")},
            {"lengths": np.array([2, 4], "i")},
            {"ids": np.array([0, 1, 2, 3, 9])},
            {"ids": np.array([0, 1, 2, 3, -1])},
            {"ids": np.array([0, 1, 2, 3, -1]), "lengths": np.array([2, 2], "i")},
            {"weights": np.ones(4, "f")},
        ],
    )
    def test_a_free_count_hides_no_fault(self, net, bad):
        rng = np.random.default_rng(0)
        for count in (8, 7, 6, 5):
            self.feed_bags(rng, count)
            workspace.RunNet(net)
        feed(**bad)
        with pytest.raises(NetBuilderError, match="SparseLengthsWeightedSum"):
            workspace.RunNet(net)


def test_a_deep_net_gives_its_gradient_one_operator_at_a_time():
    net, x = core.Net("deep"), np.float32([0.3, -0.2])
    net.Copy("x", "y0")
    for index in range(6):
        net.Sin(f"y{index}", f"sine{index}")
        net.Scale(f"y{index}", f"y{index}", scale=0.5)  # Overwrites what the sine has read.
        net.Tanh(net.Add([f"y{index}", f"sine{index}"], f"y{index + 1}"), f"y{index + 1}")
    net.AddGradientOperators(["y6"])
    y, slope = x, 1
    for _ in range(6):
        slope, y = slope * (0.5 + np.cos(y)), np.tanh(0.5 * y + np.sin(y))
        slope *= 1 - y**2
    for start in (x + 1, x):
        feed(x=start)
        workspace.RunOperatorsOnce(net.Proto().op)
    np.testing.assert_allclose(workspace.FetchBlob("x_grad"), slope, rtol=1e-5)


def test_the_gradient_of_a_hidden_twin_is_refused_one_operator_at_a_time():
    net = core.Net("twins")
    net.AddGradientOperators([net.Copy("x", "y").Sin([], "y").Sin([], "y")])
    feed(x=np.ones(2, "f"))
    with pytest.raises(RuntimeError, match="Run one net"):
        workspace.RunOperatorsOnce(net.Proto().op)


def test_a_python_operator_finds_its_outputs_as_they_were():
    def accumulate(inputs, outputs):
        inputs[0].data[...] += 1
        outputs[1].data[...] += outputs[0].data

    net = core.Net("n")
    net.Python(accumulate)(["x"], ["x", "total", "untouched"])
    feed(x=np.zeros(2, "f"), total=np.ones(2, "f"), untouched=np.arange(3))
    workspace.CreateNet(net)
    workspace.RunNet(net, 3)
    assert [x.tolist() for x in workspace.FetchBlobs(["x", "total", "untouched"])] == [[3, 3], [7, 7], [0, 1, 2]]

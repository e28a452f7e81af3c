import json
from pathlib import Path

import numpy as np
import pytest
from netbuilder.gradient_checker import GradientChecker, GradientMismatchError, NetGradientChecker

from netbuilder import NetBuilderError, core, execution, workspace
from netbuilder import graph as g
from tests.support.workspaces import feed, fresh_workspace  # noqa: F401

pytestmark = pytest.mark.usefixtures("reference_engine")

RECORDED = json.loads((Path(__file__).parents[1] / "predictor/recorded/gradient_names.json").read_text())


@pytest.mark.parametrize("case", RECORDED)
def test_gradient_names_are_caffe2s(case):
    net = core.Net("case")
    for kind, inputs, outputs in case["operators"]:
        getattr(net, kind)(inputs.split(), outputs.split())
    found = net.AddGradientOperators(case["losses"])
    assert {blob: list(x) if isinstance(x, tuple) else x for blob, x in found.items()} == case["gradients"]


def cube(inputs, outputs):
    outputs[0].feed(inputs[0].data ** 3 / 9)


def cube_gradient(inputs, outputs):
    outputs[0].feed(inputs[0].data ** 2 / 3 * inputs[2].data)


def random_net(rng):
    """Few names for many operators, so that blobs are shared, overwritten, and gathered from."""
    net, names = core.Net("random"), ["a", "b", "c", "d"]
    for _ in range(rng.integers(3, 12)):
        x, y, z, out = map(str, rng.choice(names, 4))
        [
            lambda x, y, z, out: net.Sum([x, y, z][: rng.integers(1, 4)], out),
            lambda x, y, z, out: net.Sum([x, y], x),
            lambda x, y, z, out: net.Mul([x, y], out).Tanh([], out),
            lambda x, y, z, out: net.Sub([x, y], out),
            lambda x, y, z, out: net.Sin(x, x),
            lambda x, y, z, out: net.Gather([x, "ids"], out),
            lambda x, y, z, out: net.SparseLengthsSum([x, "ids", "lengths"], out),
            lambda x, y, z, out: net.Python(cube, cube_gradient)(net.Tanh(x, out), out),
        ][rng.integers(8)](x, y, z, out)
    return net, [name for name in names if net.BlobIsDefined(name)]


@pytest.mark.parametrize("seed", range(60))
def test_gradients_agree_with_differences_whatever_is_overwritten(seed):
    rng = np.random.default_rng(seed)
    body, used = random_net(rng)
    # Leaves that nothing overwrites, as parameters are, besides those that are.
    net = core.Net("checked")
    for name in "ab":
        net.Sum([name + "0"], name)
    net.AppendNet(body)
    losses = list(rng.choice(used, rng.integers(1, len(used) + 1), replace=False))
    values = {name: rng.normal(size=(3, 2)) for name in ["a0", "b0", "c", "d"]}
    integers = {"ids": np.array([2, 0, 2]), "lengths": np.array([2, 0, 1], np.int32)}

    def run(net, values):
        feed(**values, **integers)
        workspace.RunNetOnce(net)

    def loss(step):
        run(net, {name: value + step * direction[name] for name, value in values.items()})
        return sum(workspace.FetchBlob(name).sum() for name in losses)

    both = net.Clone("both")
    read = execution.free_inputs(execution.prune(execution.instructions_of(net.Proto().op), losses))
    direction = {name: rng.normal(size=(3, 2)) * (name in read) for name in values}
    gradients = both.AddGradientOperators(losses)
    run(both, values)
    slope = 0.0
    for name in set(values) & set(read):
        if isinstance(gradient := gradients[name], core.GradientSlice):
            slope += (direction[name][workspace.FetchBlob(gradient.indices)] * workspace.blobs[gradient.values]).sum()
        else:
            slope += (direction[name] * workspace.FetchBlob(gradient)).sum()
    assert slope == pytest.approx((loss(1e-6) - loss(-1e-6)) / 2e-6, rel=1e-5, abs=1e-6)


def test_a_fed_seed_is_never_overwritten():
    net = core.Net("n")
    net.Scale(net.Scale("x", "a", scale=2.0), "b", scale=3.0)
    gradients = net.AddGradientOperators({"a": "seed_a", "b": "seed_b"})
    feed(x=np.ones(1, "f"), seed_a=np.full(1, 10, "f"), seed_b=np.ones(1, "f"))
    workspace.CreateNet(net)
    workspace.RunNet(net, 2)
    assert workspace.FetchBlob(gradients["x"]) == 26


def test_wrt_leaves_out_the_other_gradients():
    net = core.Net("n")
    net.FC(["x", "w1", "b1"], "h").FC(["w2", "b2"], "y")
    assert set(net.AddGradientOperators(["y"], wrt=["w2"])) == {"y", "w2"}
    assert [op.output for op in net.Proto().op if op.is_gradient_op] == [["w2_grad"]]
    assert {op.role for op in net.Proto().op[2:]} == {core.Role.BACKWARD}


def test_distinct_blobs_do_not_share_a_gradient():
    net = core.Net("n")
    gradients = net.AddGradientOperators([net.Sum(["a", "b"], "y")], distinct=["a", "b"])
    assert (gradients["a"], gradients["b"]) == ("a_grad", "b_grad")


def test_dropout_and_its_gradient_use_one_mask_across_a_host_step():
    net = core.Net("n")
    net.Dropout("x", ["y", "mask"], ratio=0.5, is_test=0)
    net.Python(lambda inputs, outputs: None)("y", [])
    net.AddGradientOperators(["y"])
    feed(x=np.ones(200, "f"))
    workspace.CreateNet(net)
    seen = []
    for _ in range(2):
        workspace.RunNet(net)
        seen.append(workspace.FetchBlob("y"))
        np.testing.assert_array_equal(workspace.FetchBlob("x_grad"), seen[-1])
    assert not np.array_equal(*seen)


@pytest.mark.parametrize(("kind", "arguments"), [("Sigmoid", {}), ("Dropout", {"is_test": 0})])
def test_an_in_place_operator_and_its_gradient_can_run_one_at_a_time(kind, arguments):
    op = core.CreateOperator(kind, "x", "x", **arguments)
    agrees, gradient, _ = GradientChecker(1e-4, 1e-5).CheckSimple(op, [np.linspace(1, 2, 30)], 0, [0])
    assert agrees
    assert gradient.any()


@pytest.mark.parametrize(("op", "message"), [(("Sigmoid", "x", "x"), "overwrites"), (("Dropout", "x", "y"), "random")])
def test_a_backward_net_refuses_what_it_cannot_replay(op, message):
    forward, backward = core.Net("forward"), core.Net("backward")
    loss = getattr(forward, op[0])(*op[1:], **({"is_test": 0} if op[0] == "Dropout" else {}))
    backward.extend_ops(core.GradientRegistry.GetBackwardPass(forward.Proto().op, [loss])[0])
    feed(x=np.ones(3, "f"))
    workspace.RunNetOnce(forward)
    with pytest.raises(NetBuilderError, match=message):
        workspace.RunNetOnce(backward)


def test_no_gradient_is_dropped_in_silence():
    net = core.Net("n")
    with pytest.raises(g.NoGradientError, match="grad_f"):
        net.AddGradientOperators([net.Python(cube)("x", "y")])
    with pytest.raises(KeyError, match="Did you mean 'y'"):
        net.AddGradientOperators(["yy"])
    net = core.Net("n")
    gradient = net.AddGradientOperators([net.Python(cube, cube)("x", "y")])["x"]
    with pytest.raises(g.NoGradientError, match="runs in Python"):
        net.AddGradientOperators([net.Sqr(gradient, "penalty")])


def test_the_checkers_catch_a_wrong_gradient():
    op = core.CreatePythonOperator(cube, "x", "y", grad_f=lambda inputs, outputs: outputs[0].feed(inputs[2].data))
    assert not GradientChecker(1e-4, 1e-3).CheckSimple(op, [np.array([1.0, 3.0])], 0, [0])[0]
    net = core.Net("n")
    net.extend_ops([op])
    with pytest.raises(GradientMismatchError):
        NetGradientChecker.Check(net, ["y"], {"x": np.array([1.0, 3.0])}, "x")


def test_ten_thousand_operators_need_no_recursion():
    net, x = core.Net("deep"), "x"
    for _ in range(5000):
        x = net.Sum([net.Negative(x), "shared"], 1)
    gradients = net.AddGradientOperators([x])
    feed(x=np.ones(1, "f"), shared=np.ones(1, "f"))
    workspace.RunNetOnce(net)
    assert workspace.blobs[gradients["x"]] == 1


def test_a_registered_rule_inside_a_nested_net_is_refused(monkeypatch):
    branch, net = core.Net("branch"), core.Net("outer")
    branch.Tanh("x", "y")
    net.If(["condition", "x", "y"], "y", then_net=branch.Proto())
    monkeypatch.setitem(core.GradientRegistry.gradient_registry_, "Tanh", lambda op, seeds: ([], seeds))
    with pytest.raises(RuntimeError, match=r"Tanh .* RegisterGradient, which cannot apply inside If"):
        net.AddGradientOperators(["y"])

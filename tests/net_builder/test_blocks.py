"""Branches and loops as users write them, against the same programs in Python and against finite differences."""

import numpy as np
import pytest
from netbuilder.control_ops_grad import disambiguate_grad_if_op_output

from netbuilder import ModelHelper, Trainer, brew, core, execution, load, workspace
from netbuilder import graph as g
from netbuilder.errors import DataError, NetBuilderError, UsageError
from netbuilder.net_builder import NetBuilder, ops
from netbuilder.optimizer import SgdOptimizer
from tests.support.nested_nets import assert_gradients_match_differences, doubled_in_python
from tests.support.workspaces import feed, fresh_workspace  # noqa: F401

pytestmark = pytest.mark.usefixtures("reference_engine")

both_forms = pytest.mark.parametrize("one_net", [False, True], ids=["plan", "net"])
on_host_too = pytest.mark.parametrize("on_host", [False, True], ids=["compiled", "host"])


def results(builder, *blobs):
    workspace.RunPlan(core.to_execution_step(builder))
    return [workspace.FetchBlob(blob).tolist() for blob in blobs]


def doubled(blob, on_host):
    return doubled_in_python(ops.net(), blob) if on_host else ops.Scale(blob, scale=2.0)


@both_forms
def test_nested_counted_loops_with_a_chain_of_branches(one_net):
    with NetBuilder(_use_control_ops=one_net) as builder:
        sums = [ops.Const(0) for _ in range(3)]
        with ops.loop(5) as outer, ops.loop(outer.iter()) as inner:
            value = ops.Mul([outer.iter(), inner.iter()])
            with ops.If(ops.GT([value, ops.Const(6)])) as chain:
                ops.Add([sums[0], value], sums[0])
            with chain.Elif(ops.GT([value, ops.Const(2)])) as chain:
                ops.Add([sums[1], value], sums[1])
            with chain.Else():
                ops.Add([sums[2], value], sums[2])
    values = [i * j for i in range(5) for j in range(i)]
    expected = [sum(v for v in values if low < v <= high) for low, high in ((6, 99), (2, 6), (-1, 2))]
    assert results(builder, *sums) == expected
    assert (len(builder.get()) == 1) == one_net


@both_forms
def test_a_stop_ends_the_innermost_block_at_once(one_net):
    with NetBuilder(_use_control_ops=one_net) as builder:
        n, late = ops.Const(1), ops.Const(0)
        with ops.loop():
            with ops.stop_guard() as guard:
                ops.Add([n, n], n)
                ops.stop_if(ops.LT([n, ops.Const(10)]))
                ops.Add([late, ops.Const(1)], late)
            ops.stop_if(ops.GT([n, ops.Const(50)]))
            ops.stop_if(ops.And([guard.has_stopped(), ops.GT([late, n])]))
            ops.Add([n, ops.Const(1)], n)
        with ops.stop_guard() as stopped:
            ops.stop()
        with ops.stop_guard() as empty:
            pass
    assert results(builder, n, late, stopped.has_stopped(), empty.has_stopped()) == [62, 3, True, False]


def test_conditions_of_one_element_in_a_vector_still_compile():
    with NetBuilder(initial_scope=["n"], _use_control_ops=True) as builder, ops.loop():
        ops.stop_if(ops.GT(["n", ops.Const(20)]))
        with ops.If(ops.GT(["n", ops.Const(0)])):
            ops.Add(["n", "n"], "n")
    # Without a way to ask for values, only a compiled loop can be expanded.
    blobs = execution.expand(
        execution.instructions_of(builder.get()[0].Proto().op), {"n": g.placeholder("n", [1], int)}
    )
    assert g.evaluate([blobs["n"]], {"n": [3]})[0] == 24


@pytest.mark.parametrize(("start", "trips"), [(1, 0), (6, 8), (27, 111)])
def test_collatz(engine, start, trips):
    with NetBuilder(initial_scope=["n"]) as builder:
        count, one = ops.Const(0), ops.Const(1)
        with ops.WhileNet():
            with ops.Condition():
                ops.NE(["n", one])
            ops.Add([count, one], count)
            with ops.IfNet(ops.EQ([ops.Mod("n", "own", divisor=2), one])):
                ops.Sum(["n", "n", "n", one], "n")
            with ops.Else():
                ops.Div(["n", ops.Const(2)], "n")
    feed(n=np.array(start))
    assert results(builder, "n", count) == [1, trips]
    assert not workspace.HasBlob("own")


@on_host_too
@pytest.mark.parametrize("trips", [0, 1, 4])
def test_gradients_through_a_branch_in_a_loop_and_one_after_it(on_host, trips):
    with NetBuilder(initial_scope=["x", "w", "i"], _use_control_ops=True) as builder:
        y = ops.Copy("x", "y")
        with ops.WhileNet():
            with ops.Condition():
                ops.LE([ops.Add(["i", ops.Const(1)], "i"), ops.Const(trips)])
            with ops.IfNet(ops.LT(["i", ops.Const(3)])):
                ops.Tanh(doubled(ops.Mul([y, "w"], y), on_host), y)
            ops.Add([y, "x"], y)
        with ops.IfNet(ops.GT(["i", ops.Const(2)])):
            ops.Sqr(doubled(y, on_host), y)
        loss = ops.SumSqrElements(y)
    feed(x=np.array([0.3, -0.6]), w=np.array([0.5, 0.9]), i=np.array(0))
    assert_gradients_match_differences(builder.get()[0], loss, ["x", "w"])


@pytest.mark.parametrize("limit", [0.1, 1.0, 9.0])
def test_shapes_may_depend_on_the_path(limit):
    with NetBuilder(initial_scope=["x", "limit"], _use_control_ops=True) as builder:
        y = ops.Copy("x", "y")
        with ops.loop():
            ops.stop_if(ops.GT([ops.SumElements(y), "limit"]))
            ops.Concat([y, ops.Tanh(y)], [y, "sizes"], axis=0)
        with ops.IfNet(ops.GT([ops.Size(y), ops.Const(2)])):
            ops.Slice(y, y, starts=[3], ends=[-1])  # It would not fit the shortest.
        loss = ops.SumSqrElements(y)
    x = y = np.array([0.2, 0.3])
    while y.sum() <= limit:
        y = np.concatenate([y, np.tanh(y)])
    feed(x=x, limit=np.array(limit))
    np.testing.assert_allclose(results(builder, "y")[0], y[3:] if len(y) > 2 else y)
    assert_gradients_match_differences(builder.get()[0], loss, ["x"])


def test_a_check_fires_only_in_the_taken_branch(engine):
    with NetBuilder(initial_scope=["table", "id"], _use_control_ops=True) as builder:
        row = ops.Const([-1.0])
        with ops.IfNet("look"):
            ops.Gather(["table", "id"], row)
    feed(table=np.arange(3, dtype=np.float32), id=np.array([7]), look=np.array(False))
    assert results(builder, row) == [[-1]]
    feed(look=np.array(True))
    with pytest.raises(DataError, match=r"test_blocks\.py.*index 7"):
        results(builder, row)


def gated_model(on_host, calls=None):
    """Batch norm and dropout on batches whose sum is positive, and a plain layer on the others."""
    model = ModelHelper("gated")
    then, otherwise = (ModelHelper(name, param_model=model) for name in ("then", "else"))
    x = doubled_in_python(then.net, "x", calls) if on_host else then.net.Scale("x", scale=2.0)
    hidden = brew.spatial_bn(then, brew.fc(then, x, "fc", 2, 6), "bn", 6, is_test=False)
    brew.dropout(then, hidden, "y", ratio=0.5, is_test=False)
    brew.fc(otherwise, "x", "y", 2, 6)
    positive = model.net.GT([model.net.SumElements("x"), model.net.Const(0.0)])
    brew.cond(model, positive, ["x", "y"], then, otherwise)
    return model, model.net.SumElements("y", "loss")


@on_host_too
def test_a_trainer_trains_the_taken_branch_and_turns_its_training_off(on_host):
    trainer = Trainer(*gated_model(on_host), optimizer=SgdOptimizer(0.01), seed=0)
    x = np.random.default_rng(0).uniform(1, 2, (8, 2)).astype(np.float32)

    def changed_by(action):
        before = trainer.get_params()
        action()
        return {name for name, array in trainer.get_params().items() if not np.array_equal(array, before[name])}

    assert changed_by(lambda: trainer.step({"x": -x})) == {"y_w", "y_b"}
    assert changed_by(lambda: trainer.step({"x": x})) - {"fc_b"} == {"fc_w", "bn_s", "bn_b", "bn_rm", "bn_riv"}
    assert not changed_by(lambda: trainer.evaluate({"x": x}))
    p = trainer.get_params()
    expected = (2 * x @ p["fc_w"].T + p["fc_b"] - p["bn_rm"]) / np.sqrt(p["bn_riv"] + 1e-5) * p["bn_s"] + p["bn_b"]
    np.testing.assert_allclose(trainer.predict({"x": x}, "y"), expected, 1e-4, 1e-5)


@on_host_too
def test_a_gradient_sees_the_mask_of_its_forward_pass_and_runs_no_python_again(on_host):
    calls = []
    model, loss = gated_model(on_host, calls)
    model.AddGradientOperators([loss])
    feed(x=np.random.default_rng(0).uniform(1, 2, (8, 2)).astype(np.float32))
    workspace.RunNetOnce(model.param_init_net)
    workspace.CreateNet(model.net)
    for _ in range(3):
        workspace.RunNet(model.net)
        np.testing.assert_array_equal(workspace.FetchBlob("bn_b_grad"), 2 * (workspace.FetchBlob("y") != 0).sum(0))
    assert len(calls) == 3 * on_host


def test_a_model_with_a_loop_trains_in_compiled_code_and_resumes_from_a_file(tmp_path, monkeypatch):
    monkeypatch.delenv("NETBUILDER_ENGINE")
    model = ModelHelper("refining")
    body, test = ModelHelper("body", param_model=model), ModelHelper("test")
    model.net.Copy("x", "h"), model.net.Const(0, "i")
    body.net.Add(["h", brew.dropout(body, brew.fc(body, "h", "fc", 2, 2), "kept", ratio=0.01, is_test=False)], "h")
    test.net.LE([test.net.Add(["i", test.net.Const(1)], "i"), test.net.Const(3)], "go")
    brew.loop(model, "go", ["h", "i"], body, test)
    loss = model.net.AveragedLoss(model.net.SquaredL2Distance(["h", "target"]), "loss")
    x = np.random.default_rng(0).normal(size=(64, 2)).astype(np.float32)
    data, trainer = {"x": x, "target": 0.5 * x}, Trainer(model, loss, optimizer=SgdOptimizer(0.01), seed=0)
    before = trainer.evaluate(data)["loss"]
    trainer.fit(data, batch_size=16, epochs=30)
    assert trainer.evaluate(data)["loss"] < before / 10
    trainer.save(tmp_path / "loop.nb")
    assert load(tmp_path / "loop.nb").step(data) == trainer.step(data)


def test_an_output_of_a_branch_is_renamed_where_it_is_written_and_after():
    then = core.Net("then")
    then.Sqr(then.Relu("y", "y"), "z")
    op = core.CreateOperator("If", ["go", "y"], ["y", "z"], then_net=then)
    disambiguate_grad_if_op_output(op, 0, "new")
    assert [(*x.input, *x.output) for x in (op, *op.arg[0].n.op)] == [
        ("go", "y", "new", "z"),
        ("y", "new"),
        ("new", "z"),
    ]


def test_brew_loop_computes_its_own_condition():
    model, body, test = (ModelHelper(name) for name in ("m", "body", "test"))
    body.net.Add(["y", "y"], "y")
    test.net.LT(["y", "limit"], "go")
    brew.loop(model, "go", ["go", "y", "limit"], body, test)
    feed(y=np.array([3]), limit=np.array([40]))
    workspace.RunNetOnce(model.net)
    assert workspace.FetchBlob("y") == 48


def test_hand_written_operators_share_their_blobs_as_in_caffe2():
    net, then, inner = (core.Net(name) for name in ("net", "then", "inner"))
    inner.Mul(["a", inner.Copy("a", "own")], "b")
    scope = net.CreateScope([], "scope")
    then.Do(["x", scope], ["y", scope], net=inner, inner_blobs=["a", "b"], outer_blobs_idx=[0, 1])
    net.If("go", [], then_net=then)
    for go, expected in [(False, 1), (True, 9)]:
        feed(go=np.array(go), x=np.array(3.0), y=np.array(1.0))
        workspace.RunNetOnce(net)
        assert workspace.FetchBlob("y") == expected
    assert not workspace.HasBlob("own")


@pytest.mark.parametrize(("inputs", "go"), [(["go"], True), (["go", "x"], False)])
def test_a_gradient_that_would_miss_an_unlisted_blob_is_refused(inputs, go):
    net, then = core.Net("net"), core.Net("then")
    then.Mul(["x", "x"], "y")
    net.Copy("x", "y")
    net.If([*inputs, "z"], "y", then_net=then)
    net.AddGradientOperators(["y"])
    feed(go=np.array(go), x=np.array(3.0), z=np.array(1.0))
    with pytest.raises(NetBuilderError, match="as an input"):
        workspace.RunNetOnce(net)


@pytest.mark.parametrize(
    ("program", "message"),
    [
        ("with ops.loop(): pass", "never end"),
        ("with ops.loop(2.5): pass", "whole number"),
        ("with ops.Else(): pass", "directly follow"),
        ("with ops.IfNet('c'): pass\nops.Const(1)\nwith ops.Else(): pass", "directly follow"),
        ("with ops.WhileNet(): pass", "Condition"),
        ("with ops.Condition(): pass", "WhileNet"),
        ("with ops.IfNet('c'): ops.Relu('stranger')", "stranger is undefined"),
        ("ops.task_init()", "left out"),
    ],
)
def test_a_misplaced_block_is_refused_and_leaves_no_builder_open(program, message):
    with pytest.raises(UsageError, match=message), NetBuilder():
        exec(program)
    assert NetBuilder.current(required=False) is None


def test_a_condition_must_be_one_boolean():
    with NetBuilder() as builder, ops.IfNet(ops.Const([1.0, 2.0], "many")):
        pass
    with pytest.raises(NetBuilderError, match="'many' must be a single boolean"):
        results(builder)

"""The programs, the placement and the fills. None of this needs MPI."""

import inspect

import numpy as np
import pytest

from netbuilder import ModelHelper, NetBuilderWarning, Trainer, brew, execution
from netbuilder.distributed import AllReduce, ParameterServer, transpile
from netbuilder.distributed.fills import lazy_values
from netbuilder.distributed.placement import place
from netbuilder.distributed.transpiler import optimize_block
from netbuilder.errors import ArgumentError
from netbuilder.optimizer import AdamOptimizer, LambOptimizer, MuonOptimizer, SgdOptimizer, build_sgd
from netbuilder.proto import make_argument
from tests.support.ranks import nets

pytestmark = pytest.mark.usefixtures("reference_engine")


@pytest.fixture(scope="module")
def programs():
    return transpile(nets.recommender(), "loss", workers=3, servers=2)


def test_an_optimize_block_updates_exactly_what_its_server_owns(programs):
    for number, program in enumerate(programs.servers):
        block = optimize_block(program)
        assert block is program.blocks[1]
        owned = {name for name, pieces in programs.pieces.items() if number in (piece.server for piece in pieces)}
        touched = {blob for op in block.op for blob in (*op.input, *op.output)}
        assert touched & programs.pieces.keys() == owned
        assert not [blob for blob in touched for name in programs.pieces.keys() - owned if blob.startswith(name)]
        assert all(
            op.output[0] in {x for other in block.op for x in other.input}
            for op in block.op
            if op.type == "LearningRate"
        )


def test_the_trainer_neither_updates_nor_reads_a_table(programs):
    operators = programs.trainer.blocks[0].op
    assert programs.tables == ["bags_w", "users_w", "other_w"]
    assert not {blob for op in operators for blob in op.input} & set(programs.tables)
    assert [op.type for op in operators].count("Prefetch") == 4
    assert {op.type for op in operators if programs.pieces.keys() & set(op.output)} == {"Receive"}


def test_only_rules_that_act_on_rows_are_split():
    rules = [SgdOptimizer(0.1), AdamOptimizer(), MuonOptimizer(), LambOptimizer(), SgdOptimizer(0.1, lars=0.5)]
    split = [
        transpile(nets.classifier(units=30000), "loss", optimizer=rule, servers=2).pieces["fc1_w"] for rule in rules
    ]
    assert list(map(len, split)) == [2, 2, 1, 1, 1]


@pytest.mark.parametrize(("average", "pieces"), [(False, 2), (True, 1)])
def test_a_parameter_under_a_global_norm_is_split_only_if_its_pieces_add_up(average, pieces):
    model = nets.classifier(units=30000)
    model.AddGradientOperators(["loss"])
    build_sgd(model, 0.01, max_gradient_norm=0.1)
    for op in model.net.Proto().op:
        if op.type == "SumSqrElements":
            op.arg.append(make_argument("average", average))
    assert len(transpile(model, "loss", servers=2).pieces["fc1_w"]) == pieces


@pytest.mark.parametrize("seed", range(20))
def test_pieces_cover_each_parameter_and_balance_the_servers(seed):
    rng = np.random.default_rng(seed)
    shapes = {f"p{n}": (int(rng.integers(1, 900)), int(rng.integers(1, 300))) for n in range(8)} | {"big": (9000, 900)}
    servers = int(rng.integers(1, 6))
    loads = np.zeros(servers)
    for name, pieces in place(shapes, ["big", "p0", "p1"], [], servers).items():
        assert [row for piece in pieces for row in range(piece.start, piece.stop)] == list(range(shapes[name][0]))
        for piece in pieces:
            loads[piece.server] += (piece.stop - piece.start) * shapes[name][1]
    assert loads.max() < 1.02 * loads.mean()


def test_programs_print_and_draw(programs):
    assert "Receive(optimize_block=1, workers=3" in str(programs.servers[1])
    assert "= Prefetch(" in str(programs)
    pytest.importorskip("pydot")
    assert "b0op0 -> b1op0" in programs.servers[0].draw().to_string()
    assert "SoftmaxWithLossGradient" in programs.trainer.draw().to_string()


@pytest.mark.parametrize("fill", ["XavierFill", "MSRAFill", "GaussianFill", "UniformFill", "ConstantFill", "RangeFill"])
def test_some_rows_of_a_fill_are_those_of_the_whole(fill):
    net = ModelHelper("fills").param_init_net
    net.Scale(getattr(net, fill)([], "x", shape=[300, 131]), "y", scale=3.0)
    whole = execution.initial_values(net.Proto().op, seed=7)["y"]
    np.testing.assert_array_equal(lazy_values(net.Proto().op, seed=7)["y"].rows(17, 290), whole[17:290])


def test_a_table_of_any_size_can_be_planned_for():
    model = ModelHelper("huge")
    loss = model.net.AveragedLoss(brew.embedding(model, "ids", "rows", 10**10, 64), "loss")
    assert transpile(model, loss, optimizer=SgdOptimizer(0.1), servers=2).pieces["rows_w"][1] == (1, 5 * 10**9, 10**10)


def test_plain_python_is_a_job_of_one_rank():
    def trained(strategy):
        trainer = Trainer(nets.classifier(), "loss", optimizer=SgdOptimizer(0.1), seed=0, strategy=strategy)
        return trainer.fit(nets.points(9), batch_size=4, epochs=1)

    with pytest.warns(NetBuilderWarning, match="one process"):
        assert trained(AllReduce()) == trained(ParameterServer(2)) == trained(None)
    assert {"model", "strategy"} <= inspect.signature(Trainer).parameters.keys()


def test_bad_arguments_are_named():
    for name, make in {"servers": lambda: ParameterServer(0), "staleness": lambda: ParameterServer(1, -1)}.items():
        with pytest.raises(ArgumentError, match=name):
            make()
    with pytest.raises(ArgumentError, match="strategy must be an object"):
        Trainer(nets.classifier(), "loss", strategy=AllReduce)

"""Trains with a strategy and without, and compares. Arguments: the number of servers, and the checks to run."""

import copy
import itertools
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
from mpi4py import MPI

import netbuilder
from netbuilder import Trainer, UseRegularizer, brew, compression, distributed, optimizer, regularizer
from netbuilder.errors import ArgumentError, CheckpointError, DataError, DistributedError, DivergenceError
from netbuilder.modeling.initializers import Initializer
from netbuilder.optimizer import AdamOptimizer, SgdOptimizer
from netbuilder.training import Checkpoint, CsvLog, EarlyStopping, OnGradients, OnStep, ReduceRateOnPlateau
from tests.support.ranks import nets
from tests.support.ranks.nets import assert_close

RANK, SERVERS = distributed.rank(), int(sys.argv[1])
STRATEGY = nets.strategy(SERVERS)


def everyones(value):
    from netbuilder.distributed.job import current

    return current().collect(MPI.COMM_WORLD, value)


def compare(model, train, loss="loss", **options):
    """`train(trainer)` returns a mapping, which must be the same on all ranks, and close to one process's."""
    shared = Trainer(model, loss, seed=1, strategy=STRATEGY, **options)
    result = train(shared)
    assert all(other == result for other in everyones(result))
    if RANK in (0, distributed.size() - 1):
        alone = Trainer(model, loss, seed=1, threads=1, **options)
        assert_close(result, train(alone))
        assert_close(shared.get_state(), alone.get_state())
        assert (shared.steps, shared.epochs) == (alone.steps, alone.epochs)
    return shared


def everything():
    """The last batch has one row, so some workers have none."""
    data, held_out = nets.purchases(21), nets.purchases(25, seed=1)

    def train(trainer):
        options = {"validation": held_out, "metrics": ["accuracy"], "gradient_norms": True}
        return trainer.fit(data, batch_size=10, epochs=2, **options)

    trainer = compare(nets.recommender(), train, max_gradient_norm=0.5)
    assert min(trainer.history["gradient_norm"]) > 0.5


def weights_steps_and_streams():
    data, weights = nets.purchases(16), np.arange(16.0) % 5 * (np.arange(16) > 3)
    batches = [nets.purchases(rows, seed=rows) for rows in (7, 2)]

    def train(trainer):
        first = trainer.fit(data, batch_size=7, epochs=1, shuffle=False, sample_weights=weights, class_weights={1: 3.0})
        trainer.freeze(["users_w", "wide_w"])
        trainer.rate_scale = 0.5
        loss = trainer.step(batches[0])
        trainer.thaw()
        return {"fit": first["loss"], "step": loss, "stream": trainer.fit(lambda: iter(batches), epochs=1)["loss"]}

    compare(nets.recommender(), train, label_smoothing=0.1, average=0.5)


def losses():
    rng = np.random.default_rng(0)
    data = nets.points(11) | {"target": rng.normal(size=(11, 3)), "weight": rng.random(11)}

    def check(make_loss, **options):
        with UseRegularizer({"WEIGHT": regularizer.L2Norm(0.1)}):
            model, logits = nets.mlp()
        loss = make_loss(model.net, logits)

        def train(trainer):
            return trainer.fit({name: data[name] for name in trainer.inputs}, batch_size=5, epochs=1, **options)

        compare(model, train, loss, optimizer=SgdOptimizer(0.02))

    def distances(net, logits):
        return net.SquaredL2Distance([logits, "target"], "distances")

    def mixed(net, logits):
        total = net.Scale(net.SumElements(distances(net, logits), "sum"), "part", scale=0.3)
        return net.Add([total, net.SoftmaxWithLoss([logits, "label", "weight"], ["softmax", "mean"])[1]], "loss")

    def with_share(net, logits):
        """The loss needs as a sum what a metric divides by a count."""
        loss = mixed(net, logits)
        net.Div(["sum", net.SumElements("weight", "mass")], "share")
        return loss

    def pixels(net, logits):
        image = net.Tile(net.ExpandDims(logits, "dot", dims=[2, 3]), "image", tiles=2, axis=3)
        return net.SpatialSoftmaxWithLoss([image, "pixels"], ["softmax", "loss"])[1]

    data["pixels"] = rng.integers(-1, 3, (11, 1, 2))
    check(pixels, class_weights=[3, 1, 0.5])
    check(distances)
    check(lambda net, logits: net.ReduceBackSum(distances(net, logits), "loss"))
    check(mixed)
    check(with_share, metrics=["share"])
    check(mixed, sample_weights=np.arange(11.0))
    model, logits = nets.mlp()
    root = model.net.Sqrt(model.net.AveragedLoss(distances(model.net, logits), "mean"), "loss")
    trainer = Trainer(model, root, optimizer=SgdOptimizer(0.1), strategy=STRATEGY)
    with pytest.warns(netbuilder.NetBuilderWarning, match="Sqrt.*ties the rows"):
        trainer.step({name: data[name] for name in trainer.inputs})


def masked_losses():
    """Each term is a mean over a count of its own, also where a worker's rows have nothing to count.

    A parameter multiplies one of them.
    """
    rng = np.random.default_rng(0)
    data = nets.points(11) | {
        "target": rng.normal(size=(11, 3)),
        "mask": rng.random((11, 3)) < np.arange(11)[:, None] / 11,
    }
    model, logits = nets.mlp()
    net = model.net
    errors = net.Mul([net.Sqr(net.Sub([logits, "target"], "error"), "squares"), "mask"], "masked")
    masked = net.Div([net.SumElements(errors, "total"), net.SumElements("mask", "count")], "mean")
    trust = model.create_param("trust", [], Initializer("ConstantFill", value=0.5))
    net.Add([masked * trust, net.SoftmaxWithLoss([logits, "label"], ["softmax", "classes"])[1]], "loss")
    options = {"batch_size": 6, "epochs": 2, "shuffle": False, "metrics": ["mean", "count"], "validation": data}
    compare(model, lambda trainer: trainer.fit(data, **options), optimizer=SgdOptimizer(0.05))


def subclass():
    class Own(Trainer):
        def __init__(self, model):
            super().__init__(model, "loss", optimizer=SgdOptimizer(0.1), strategy=STRATEGY)

    assert len(set(everyones(Own(nets.classifier()).step(nets.points(5))))) == 1


def odd_tables():
    """One that is tied to the output, one that is frozen, and one under a rule that needs all of it."""
    data = {"ids": np.array([[0, 4], [4, 4], [1, 3], [0, 2], [4, 0]]), "label": np.arange(5)}
    for rule, is_tied in ((AdamOptimizer(0.1), True), (optimizer.LambOptimizer(0.1), False)):
        model = netbuilder.ModelHelper("tables")
        with netbuilder.UseOptimizer(optimizer.Frozen()):
            fixed = brew.embedding(model, "ids", "fixed", 5, 5)
        rows = model.net.Add([brew.embedding(model, "ids", "rows", 5, 5), fixed], "both")
        logits = model.net.ReduceMean(rows, "mean", axes=[1], keepdims=False)
        logits = model.net.MatMul([logits, "rows_w"], "logits", trans_b=True) if is_tied else logits
        model.net.SoftmaxWithLoss([logits, "label"], ["softmax", "loss"])
        compare(model, lambda t: t.fit(data, batch_size=3, epochs=2), optimizer=rule, max_gradient_norm=0.1)


def recorded_updates():
    """Weight decay, and Caffe2's clipping of the rate, which needs a sum over all servers."""
    model, data = nets.classifier(units=22000), nets.points(9)
    model.AddGradientOperators(["loss"])
    optimizer.add_weight_decay(model, 0.1)
    optimizer.build_sgd(model, 0.01, momentum=0.9, max_gradient_norm=0.1)
    compare(model, lambda trainer: trainer.fit(data, batch_size=5, epochs=1))
    schedule_free = optimizer.ScheduleFreeAdamWOptimizer(0.01)
    compare(nets.classifier(), lambda t: t.fit(data, batch_size=5, epochs=2, validation=data), optimizer=schedule_free)


def large_layers():
    """With no need for a norm, ranks on one machine each update a part of one copy."""
    data = nets.points(11)

    def train(trainer):
        halve = OnStep(lambda t, _: t.set_params({"wide_w": t.get_params()["wide_w"] / 2}), every_steps=4)
        losses = trainer.fit(data, batch_size=5, epochs=2, callbacks=[halve])["loss"] + [trainer.step(data)]
        trainer.freeze("fc1_*")
        losses += trainer.fit(data, batch_size=5, epochs=1)["loss"]
        trainer.rate_scale, trainer.outputs = 1e300, "softmax"
        if not SERVERS:
            with pytest.raises(DivergenceError, match="step 11"):
                trainer.fit(data, batch_size=5, epochs=1)
        return {"losses": losses, "softmax": trainer.predict(data).tolist()}

    model, hidden = nets.mlp(units=260)[0], "hidden"
    hidden = brew.dropout(model, brew.fc(model, hidden, "wide", 260, 261), "dropped", ratio=0.2, is_test=False)
    model.net.SoftmaxWithLoss(
        [model.net.Add([brew.fc(model, hidden, "more", 261, 3), "logits"]), "label"], ["softmax", "loss"]
    )
    compare(model, train, optimizer=optimizer.AdamWOptimizer(0.002, epsilon=1e-4), average=0.5)


def callbacks():
    data, runs = nets.points(12), itertools.count()

    def train(trainer):
        name = f"alone{RANK}" if next(runs) else "shared"
        listed = [EarlyStopping(patience=2, min_delta=9.0), ReduceRateOnPlateau(patience=1, min_delta=9.0)]
        listed += [Checkpoint(name, every_steps=2), CsvLog(name + ".csv")]
        listed += [] if SERVERS else [OnGradients(lambda _, gradients: gradients["fc1_w"].__imul__(0.5))]
        history = trainer.fit(data, batch_size=5, epochs=9, callbacks=listed)
        assert len(Path(name + ".csv").read_text().splitlines()) == 4
        assert_close(netbuilder.load(name).get_state(), trainer.get_state(), tolerance=0)
        return history

    trainer = compare(nets.classifier(), train, optimizer=AdamOptimizer(0.01))
    stop = OnStep(lambda trainer, _: RANK == 1 and trainer.steps == 11 and trainer.stop())
    trainer.fit(data, batch_size=5, epochs=9, callbacks=[stop])
    assert trainer.steps == 11


def overriders():
    with netbuilder.UseOverrider({"WEIGHT": compression.MagnitudePruner(density=0.5)}):
        model = nets.classifier(units=22000)
    data, update = nets.points(12), compression.UpdateOverriders(every_epochs=1, stop=1)
    compare(model, lambda t: t.fit(data, batch_size=4, epochs=2, callbacks=[update]), optimizer=SgdOptimizer(0.001))


def batch_norm():
    """Workers normalize their own rows, and their running statistics are averaged."""
    data, model = nets.points(12), nets.classifier(norm=True)
    trainer = Trainer(model, "loss", optimizer=SgdOptimizer(0.1), seed=1, strategy=STRATEGY)
    trainer.step(data)
    twin = Trainer(model, "loss", optimizer=SgdOptimizer(0.1), seed=1, strategy=STRATEGY)
    twin.fit({name: np.concatenate([x] * 4) for name, x in data.items()}, batch_size=12, epochs=1, shuffle=False)
    parts = []
    for rows in np.split(np.arange(12), distributed.size() - SERVERS):
        alone = Trainer(model, "loss", optimizer=SgdOptimizer(0.1), seed=1)
        alone.step({name: array[rows] for name, array in data.items()})
        parts.append(alone.get_params())
    assert_close(trainer.get_params(), {name: np.mean([part[name] for part in parts], axis=0) for name in parts[0]})
    for _ in range(3):
        trainer.step(data)
    assert_close(twin.get_params(), trainer.get_params())


def reading():
    """Calls that only read, on all ranks and on one, while the others have gone on."""
    data, model = nets.purchases(9), nets.recommender()
    trainer, alone = Trainer(model, "loss", seed=1, strategy=STRATEGY), Trainer(model, "loss", seed=1)
    assert_close(trainer.get_state(), alone.get_state(), tolerance=0)
    for each in (trainer, alone):
        each.set_params({"bags_w": np.arange(92.0).reshape(23, 4) / 50, "lars_b": np.arange(3.0)})
        each.step(data)
    trainer.save("all.safetensors")
    assert_close(netbuilder.load("all.safetensors").get_state(), alone.get_state())
    assert_close(trainer.evaluate(data), alone.evaluate(data))
    for rank in (distributed.size() - 1, 0):
        if rank == RANK:
            assert_close({"": trainer.predict(data, "softmax")}, {"": alone.predict(data, "softmax")})
            assert_close(trainer.gradients(data), alone.gradients(data))
            assert_close(copy.deepcopy(trainer).get_state(), alone.get_state())
            trainer.save("one.safetensors")
        trainer.step(data), alone.step(data)
    trainer.load("all.safetensors", names="bags_w")
    assert_close(trainer.get_params("bags_w"), netbuilder.load("all.safetensors").get_params("bags_w"), tolerance=0)
    assert len(list(Path("one.safetensors.shards").glob("*"))) == SERVERS


def refusals():
    """Errors that all ranks raise can be caught, and training goes on."""
    data, options = nets.points(9), {"optimizer": SgdOptimizer(0.1), "strategy": STRATEGY}
    with pytest.raises(DistributedError, match=r"model's initializer 0 is .*\[8, 6\].* on rank 0, but .*\[9, 6\]"):
        Trainer(nets.classifier(units=8 + (RANK == 1)), "loss", **options)
    for _ in range(RANK):
        Trainer(nets.classifier(), "loss", optimizer=SgdOptimizer(0.1))  # Other models are no difference.
    Trainer(nets.recommender(), "loss", strategy=STRATEGY)
    with pytest.raises(DistributedError, match="the seed is 0 on rank 0, but 1 on rank 1"):
        Trainer(nets.classifier(), "loss", seed=RANK, **options)
    with pytest.raises(ArgumentError, match="does not support accumulate="):
        Trainer(nets.classifier(), "loss", accumulate=2, **options)
    trainer = Trainer(nets.classifier(), "loss", **options)
    before = trainer.get_state()
    with pytest.raises(DistributedError, match=r"the array 'data'.*whole data"):
        trainer.fit(nets.points(9, seed=RANK), batch_size=4, epochs=1)
    with pytest.raises(DistributedError, match="Rank 0 is at set_params, but rank 1 is at step"):
        trainer.step(data) if RANK else trainer.set_params({})
    with pytest.raises(DataError, match="label 7 in row 8"):
        trainer.step(data | {"label": np.arange(9) // 8 * 7})
    with pytest.raises(CheckpointError, match="no file"):
        trainer.load("missing")
    if SERVERS:
        with pytest.raises(ArgumentError, match="does not support gradient callbacks"):
            trainer.fit(data, batch_size=4, epochs=1, callbacks=[OnGradients(print)])
    assert_close(trainer.get_state(), before, tolerance=0)
    assert len(set(everyones((trainer.seed, trainer.step(data))))) == 1
    trainer.set_params({"logits_b": np.array([3e38, -3e38, 0])})
    with pytest.raises(DivergenceError, match=r"step 2.*SoftmaxWithLoss"):
        trainer.fit(data, batch_size=9, epochs=1)
    assert trainer.steps == 1

    model = netbuilder.ModelHelper("time-major")
    outputs = netbuilder.rnn_cell.LSTM(model, "data", None, None, 2, 2, "lstm")[0]
    trainer = Trainer(model, model.net.AveragedLoss(brew.tanh(model, outputs, "y"), "loss"), **options)
    with pytest.raises(ArgumentError, match="time-major"):
        trainer.step({"data": np.ones((4, 4, 2))})


if __name__ == "__main__":
    import netbuilder.rnn_cell

    warnings.simplefilter("error")
    for name in sys.argv[2:]:
        globals()[name]()
        if RANK == 0:
            print("passed", name, flush=True)

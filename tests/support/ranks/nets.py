"""Nets and data that every rank builds alike."""

import numpy as np

from netbuilder import ModelHelper, UseOptimizer, brew, optimizer
from netbuilder.distributed import AllReduce, ParameterServer
from netbuilder.optimizer import AdagradOptimizer, AdamOptimizer, LambOptimizer, MuonOptimizer, SgdOptimizer

TABLE_ROWS = 23


def strategy(servers, **options):
    return ParameterServer(int(servers), **options) if int(servers) else AllReduce(bucket_bytes=1 << 16)


def recommender():
    """Three tables, of which one is read twice and two by the same ids, and a rule of each kind."""
    model = ModelHelper("recommender")
    with UseOptimizer({"EMBEDDING": AdagradOptimizer(0.3)}):
        bags = brew.embedding(model, "ids", "bags", TABLE_ROWS, 4, lengths="lengths")
        again = model.net.Gather(["bags_w", "user"], "again")
    with UseOptimizer({"EMBEDDING": optimizer.AdamWOptimizer(0.05)}):
        user = brew.embedding(model, "user", "users", TABLE_ROWS, 4, weight_init=("MSRAFill", {}))
    with UseOptimizer({"EMBEDDING": SgdOptimizer(0.2, momentum=0.5)}):
        other = brew.embedding(model, "user", "other", TABLE_ROWS + 9, 4)
    joined = brew.concat(model, [bags, again, model.net.Add([user, other], "both"), "data"], "joined")
    with UseOptimizer({"WEIGHT": MuonOptimizer(0.02), "BIAS": AdamOptimizer(0.01, policy="inv", gamma=0.3, power=1.0)}):
        hidden = brew.tanh(model, brew.fc(model, joined, "muon", 18, 260), "first")
        with UseOptimizer({"WEIGHT": SgdOptimizer(0.1, momentum=0.9, policy="step", stepsize=2, gamma=0.7)}):
            hidden = brew.fc(model, brew.dropout(model, hidden, "dropped", ratio=0.3, is_test=False), "wide", 260, 260)
        with UseOptimizer({"WEIGHT": LambOptimizer(0.01)}):
            hidden = brew.tanh(model, brew.fc(model, hidden, "lamb", 260, 8), "second")
        with UseOptimizer({"WEIGHT": SgdOptimizer(0.1, lars=0.5)}):
            logits = brew.fc(model, hidden, "lars", 8, 3)
    softmax, _ = model.net.SoftmaxWithLoss([logits, "label"], ["softmax", "loss"])
    model.net.Accuracy([softmax, "label"], "accuracy")
    return model


def purchases(rows, seed=0):
    rng = np.random.default_rng(seed)
    lengths, x = rng.integers(0, 5, rows), rng.normal(size=(rows, 6))
    ids, users = rng.integers(0, TABLE_ROWS, lengths.sum()), rng.integers(0, TABLE_ROWS, rows)
    return {"ids": ids, "lengths": lengths, "user": users, "data": x, "label": x[:, :3].argmax(1)}


def mlp(units=8, norm=False):
    model = ModelHelper("mlp")
    hidden = brew.fc(model, "data", "fc1", 6, units)
    if norm:
        hidden = brew.spatial_bn(
            model, model.net.ExpandDims(hidden, "image", dims=[2, 3]), "norm", units, is_test=False
        )
    logits = brew.fc(model, brew.tanh(model, hidden, "hidden"), "logits", units, 3)
    return model, logits


def classifier(**options):
    model, logits = mlp(**options)
    model.net.SoftmaxWithLoss([logits, "label"], ["softmax", "loss"])
    return model


def points(rows, seed=0):
    return {name: array for name, array in purchases(rows, seed).items() if name in ("data", "label")}


def assert_close(ours, expected, tolerance=2e-5):
    assert sorted(ours) == sorted(expected)
    for name in expected:
        np.testing.assert_allclose(ours[name], expected[name], rtol=10 * tolerance, atol=tolerance, err_msg=name)

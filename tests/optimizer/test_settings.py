"""A setting is honoured under each of its usual names, or refused."""

import math
import pickle

import pytest

from netbuilder import ModelHelper, NetBuilderError, Trainer, brew, optimizer
from netbuilder import graph as g
from netbuilder.optimizer import update_rule

TRAINING = sorted(optimizer.OPTIMIZERS.keys() - {"Frozen"})
BUILDERS = [name for name in optimizer.__all__ if name.startswith("build_") and name != "build_fp16_sgd"]


@update_rule
def leaky(param, grad, *, lr=0.1, alpha=0.5, eps=1e-3):
    return param - lr * alpha * grad - eps


def differentiated():
    model = ModelHelper("line")
    model.AddGradientOperators([model.net.SumElements(brew.fc(model, "x", "y", 2, 1), "loss")])
    return model


@pytest.mark.parametrize("name", TRAINING)
@pytest.mark.parametrize("keyword", ["lr", "learning_rate", "base_learning_rate", "alpha"])
def test_the_rate_has_all_its_names(name, keyword):
    make = optimizer.OPTIMIZERS[name]
    assert make(**{keyword: 0.37}).attributes == make(0.37).attributes != make().attributes


@pytest.mark.parametrize("name", TRAINING)
@pytest.mark.parametrize(
    ("given", "own"), [({"eps": 0.25}, {"epsilon": 0.25}), ({"betas": (0.5, 0.999)}, {"beta1": 0.5, "beta2": 0.999})]
)
def test_pytorchs_names_are_honoured_or_refused(name, given, own):
    make = optimizer.OPTIMIZERS[name]
    if own.keys() <= make().attributes.keys():
        assert make(**given).attributes == make().attributes | own
    else:
        with pytest.raises(NetBuilderError, match=next(iter(given))):
            make(**given)


@pytest.mark.parametrize("name", BUILDERS)
def test_every_builder_takes_lr(name):
    assert "(0.37)" in repr(getattr(optimizer, name)(differentiated(), lr=0.37))


def test_a_rules_own_names_come_first():
    assert leaky(learning_rate=0.2, alpha=0.3, epsilon=0.4).attributes == leaky(0.2, alpha=0.3, eps=0.4).attributes
    assert leaky(alpha=0.3).lr == 0.1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: optimizer.AdamOptimizer(0.1, lr=0.2), "both 'alpha' and 'lr'"),
        (lambda: optimizer.AdamWOptimizer(0.1, learning_rate=0.2), "both 'lr' and 'learning_rate'"),
        (lambda: leaky(0.1, learning_rate=0.2), "both 'lr' and 'learning_rate'"),
        (lambda: optimizer.RmsPropOptimizer(lr=0.1, alpha=0.99), "'decay'"),
        (lambda: optimizer.AdamWOptimizer(beta1=0.8, betas=(0.9, 0.9)), "both 'beta1' and 'betas'"),
        (lambda: optimizer.AdamWOptimizer(betas=0.9), "a pair"),
        (lambda: optimizer.AdamOptimizer(betas=(0.9, 1)), "beta2 .* below 1"),
        (lambda: optimizer.AdamOptimizer(amsgrad=True), "'amsgrad'"),
        (lambda: optimizer.AdamWOptimizer(weight_decy=0.1), "Did you mean 'weight_decay'"),
        (lambda: optimizer.AdamWOptimizer(max_iter=100), "policy="),
        (lambda: optimizer.build_sgd(differentiated(), 0.1, lr=0.2), "build_sgd got both"),
        (lambda: optimizer.SgdOptimizer(policy=lambda step: min(step, 1)), "graph.minimum"),
        (lambda: optimizer.SgdOptimizer(policy=lambda step: math.cos(step)), "graph.cos"),
        (lambda: optimizer.SgdOptimizer(policy=lambda step: None), "one number"),
        (lambda: optimizer.build_ftrl(differentiated(), 0.1), "lr=0.1"),
    ],
)
def test_a_setting_that_would_be_lost_is_refused(make, message):
    with pytest.raises(NetBuilderError, match=message):
        make()


@pytest.mark.parametrize("make", [optimizer.SgdOptimizer, leaky])
def test_a_schedule_of_ones_own_resumes_without_its_code(make, engine):
    def warm_up(step):
        return g.where(step < 4, step / 4, 1)

    def trained(**schedule):
        model = ModelHelper("line")
        loss = brew.linear(model, model.input("x", [None, 1]), "y", 1).sum()
        trainer = Trainer(model, loss, optimizer=make(0.5, **schedule), seed=0)
        for _ in range(5):
            trainer.step({"x": [[1.0]]})
            trainer = pickle.loads(pickle.dumps(trainer)) if trainer.steps == 2 else trainer
            trainer.rate_scale = 0.5
        return trainer.get_params()["y_b"]

    assert trained(policy=warm_up) == pytest.approx(trained(policy="linearWarmup", num_iter=4))

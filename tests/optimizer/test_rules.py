"""Users' rules: slots, sparse gradients, and what goes wrong."""

import copy
import pickle

import numpy as np
import pytest

from netbuilder import NetBuilderError, NetBuilderWarning, core, optimizer, workspace
from netbuilder import graph as g
from netbuilder.optimizer import RuleOptimizer, update_rule
from tests.support.updates import problem, train

reference = pytest.mark.usefixtures("reference_engine")


@update_rule
def rms_scaled(param, grad, *, lr=1e-3, decay=0.99, eps=1e-8):
    mean_square = param.slot("mean_square", init=1.0)
    smoothed = mean_square.assign(decay * mean_square + (1 - decay) * grad**2)
    return param - lr * grad / (g.sqrt(smoothed) + eps)


class Anchored(RuleOptimizer):
    @staticmethod
    def rule(param, grad, *, lr, pull=0.5):
        return param - lr * (grad if pull is None else grad + pull * (param - param.slot("start", init=param)))


def sparse_problem(shape, seed):
    random = np.random.default_rng(seed)
    ids = [random.integers(shape[0], size=6) for _ in range(4)]
    gradients = [(each, random.standard_normal((6, *shape[1:]), np.float32)) for each in ids]
    return random.standard_normal(shape, np.float32), gradients


def densified(shape, gradients):
    for ids, rows in gradients:
        dense = np.zeros(shape, np.float32)
        np.add.at(dense, ids, rows)
        yield dense


def test_a_rule_runs_once_on_each_touched_row(engine):
    w, gradients = sparse_problem((5, 3), 0)
    ours, squares = train(rms_scaled(0.1, decay=0.5), w, gradients)[-1], np.ones_like(w)
    for (ids, _), dense in zip(gradients, densified(w.shape, gradients), strict=True):
        for row in set(ids):
            gradient = dense[row]
            squares[row] = 0.5 * squares[row] + 0.5 * gradient**2
            w[row] -= 0.1 * gradient / np.sqrt(squares[row])
    np.testing.assert_allclose(ours, w, atol=1e-5)
    np.testing.assert_allclose(workspace.FetchBlob("w_mean_square"), squares, atol=1e-5)


@reference
@pytest.mark.parametrize("shape", [(4,), (4, 1), (4, 3), (4, 2, 3)])
@pytest.mark.parametrize(
    "name", sorted(optimizer.OPTIMIZERS.keys() - {"GFtrlOptimizer", "RmsPropOptimizer", "YellowFinOptimizer"})
)
def test_a_sparse_gradient_of_every_row_is_the_dense_one(name, shape):
    start, gradients = problem(shape, steps=3)
    settings = {"DecayAdagradOptimizer": {}, "Frozen": {}}.get(name, {"sparse_dedup_aggregator": "sum"})
    ids = [3, 1, 0, 2] * (1 + len(settings))
    sparse = [(ids, gradient[ids] / (1 + len(settings))) for gradient in gradients]
    make = optimizer.OPTIMIZERS[name]
    np.testing.assert_allclose(train(make(**settings), start, sparse), train(make(), start, gradients), atol=1e-6)


@reference
@pytest.mark.parametrize("name", ["AdamW", "Lamb", "Lion", "Muon", "ScheduleFreeAdamW"])
def test_repeated_ids_are_merged_unless_the_optimizer_is_caffe2s(name):
    start, gradients = problem((3, 2), steps=3)
    ids = [0, 1, 2, 0, 0]
    shares = np.float32([[0.5], [1], [1], [2], [-1.5]])
    make = optimizer.OPTIMIZERS[name + "Optimizer"]
    sparse = train(make(0.1), start, [(ids, gradient[ids] * shares) for gradient in gradients])
    np.testing.assert_allclose(sparse, train(make(0.1), start, gradients), atol=1e-5)


@reference
@pytest.mark.parametrize(
    "step",
    [
        lambda param, grad: grad / g.sqrt((grad * grad).sum()),
        lambda param, grad: grad - grad.mean(0, keepdims=True),
        lambda param, grad: grad / param.shape[0],
        lambda param, grad: grad[::-1],
        lambda param, grad: grad * g.arange(param.shape[0], np.float32)[:, None],
        lambda param, grad: grad + (param - param.slot("start", init=param)),
    ],
)
def test_a_rule_that_mixes_rows_gets_a_dense_gradient(step):
    make = update_rule(lambda param, grad, *, lr: param - lr * step(param, grad))
    start, gradients = sparse_problem((9, 3), 1)
    assert not make(0.1).splits_by_rows(start.shape)
    expected = train(make(0.1), start, list(densified(start.shape, gradients)))
    np.testing.assert_allclose(train(make(0.1), start, gradients), expected, atol=1e-6)


def test_which_optimizers_split_by_rows():
    whole = {name for name, make in optimizer.OPTIMIZERS.items() if not make().splits_by_rows((8, 4))}
    assert whole == {f"{name}Optimizer" for name in ("GFtrl", "Lamb", "Muon", "Storm", "Wngrad", "YellowFin")}
    assert optimizer.AdagradOptimizer(rowWise=True).splits_by_rows((8, 4))
    assert not optimizer.SgdOptimizer(lars=0.5).splits_by_rows((8, 4))


@reference
@pytest.mark.parametrize("pull", [0.5, None])
def test_a_slot_may_start_as_the_parameter_and_a_setting_may_be_none(pull):
    start, gradients = problem((2, 3), steps=3)
    w = start
    for gradient in gradients:
        w = w - 0.1 * (gradient + (pull or 0) * (w - start))
    np.testing.assert_allclose(train(Anchored(0.1, pull=pull), start, gradients)[-1], w, atol=1e-6)


@reference
def test_a_row_wise_slot_needs_no_known_shape():
    start, gradients = sparse_problem((5, 3), 2)
    train(optimizer.AdagradOptimizer(rowWise=True), start, gradients)
    assert workspace.FetchBlob("w_avg_squared_sum").shape == (5,)


@reference
def test_float64_parameters_train():
    start, gradients = problem((2, 3), steps=2)
    ours = train(optimizer.AdamOptimizer(0.1), np.float64(start), list(np.float64(gradients)))[-1]
    assert ours.dtype == np.float64
    np.testing.assert_allclose(ours, train(optimizer.AdamOptimizer(0.1), start, gradients)[-1], atol=1e-6)


@pytest.mark.parametrize("bad", [5, -1, -2])
def test_an_id_outside_the_table_changes_nothing(engine, bad):
    start = np.ones((5, 3), np.float32)
    with pytest.raises(NetBuilderError, match=f"index {bad} at position 1"):
        train(optimizer.AdagradOptimizer(), start, [([0, bad], np.ones((2, 3), np.float32))])
    np.testing.assert_array_equal(workspace.FetchBlob("w"), start)


@reference
def test_a_gradient_of_the_wrong_size_is_refused():
    with pytest.raises(NetBuilderError, match=r"\(3,\).*\(2, 3\)"):
        train(optimizer.AdamOptimizer(), np.ones((2, 3), np.float32), [np.ones(3, np.float32)])


def test_copies_with_another_rate_do_not_share_it():
    first = rms_scaled(0.1)
    second = pickle.loads(pickle.dumps(first))
    second.scale_learning_rate(2)
    net, init_net = core.Net("net"), core.Net("init")
    for name, each in {"a": first, "b": second, "c": copy.deepcopy(first)}.items():
        each(net, init_net, name, name + "_grad")
    a, b, c = (op.input[2] for op in net.Proto().op if op.type == "RmsScaledUpdate")
    assert a == c != b


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: update_rule(lambda param, grad, lr: param), "with the star"),
        (lambda: update_rule(lambda param, grad, *, lr, policy=1: param), "named 'policy'"),
        (lambda: Anchored(), "needs the argument 'lr'"),
        (lambda: train(update_rule(lambda param, grad, *, lr: None)(0.1), np.ones(2), [1]), "'w'.*must return"),
        (lambda: rms_scaled(decy=0.5), "Did you mean 'decay'"),
        (lambda: optimizer.SgdOptimizer(-0.1), "base_learning_rate of SgdOptimizer"),
        (lambda: optimizer.AdamOptimizer(float("nan")), "alpha of AdamOptimizer"),
        (lambda: optimizer.AdamWOptimizer("1e-3"), "lr of AdamWOptimizer"),
        (lambda: optimizer.AdamOptimizer(beta2=1), "beta2 .* below 1"),
        (lambda: optimizer.SgdOptimizer(policy="stepp"), "Did you mean 'step'"),
        (lambda: optimizer.SgdOptimizer(policy="step", gamma=0.5), "needs the argument 'stepsize'"),
        (lambda: optimizer.SgdOptimizer(policy="step", gamma=0.5, stepsize=0), "positive stepsize"),
        (lambda: optimizer.LionOptimizer(policy="warmupCosine", num_iter=9, max_iter=5), "must end before"),
        (lambda: optimizer.SgdOptimizer(sparse_dedup_aggregator="max"), "'sum', 'mean'"),
        (lambda: optimizer.AdagradOptimizer(ema_options={"ema_alpha": 0.9}), "ema_options"),
        (lambda: train(optimizer.AdamOptimizer(rowWise=True), np.ones(2), [1]), "'w' is dense"),
        (lambda: train(optimizer.RmsPropOptimizer(), np.ones(2), [(0, 1)]), "'w' is sparse"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(NetBuilderError, match=message):
        make()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: optimizer.AdagradOptimizer(decay_=1), "'decay_'.*Did you mean 'decay'"),
        (lambda: optimizer.SgdOptimizer(weight_decay=1e-4), "'weight_decay'.*add_weight_decay"),
        (lambda: optimizer.SgdOptimizer(gamma=0.5), "'fixed' has no argument 'gamma'"),
    ],
)
def test_an_argument_that_changes_nothing_warns_at_the_users_line(make, message):
    with pytest.warns(NetBuilderWarning, match=message) as caught:
        make()
    assert [warning.filename for warning in caught] == [__file__]

import pickle

import numpy as np
import pytest

pytest.importorskip("sklearn")

from sklearn.datasets import load_digits, make_multilabel_classification, make_regression
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from netbuilder import NetBuilderError, NetBuilderWarning, brew
from netbuilder.optimizer import Frozen
from netbuilder.sklearn import NetClassifier, NetRegressor

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.fixture(scope="module")
def digits():
    x, y = load_digits(return_X_y=True)
    return x / 16, y


@parametrize_with_checks([NetClassifier(learning_rate_init=0.01, max_iter=40), NetRegressor(max_iter=100)])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def problem(name):
    if name == "labels":
        return NetClassifier, MLPClassifier, *make_multilabel_classification(90, 6, n_classes=4, random_state=0)
    x, y = make_regression(90, 6, n_targets=3, random_state=0)
    return (
        (NetRegressor, MLPRegressor, x, y / 100) if name == "values" else (NetClassifier, MLPClassifier, x, y.argmax(1))
    )


@pytest.mark.parametrize("name", ["classes", "labels", "values"])
@pytest.mark.parametrize(
    "settings",
    [
        {"activation": "tanh", "beta_1": 0.8, "epsilon": 0.01, "batch_size": 40},
        {"solver": "sgd", "learning_rate_init": 0.02},
        {"solver": "sgd", "activation": "logistic", "nesterovs_momentum": False, "learning_rate": "invscaling"},
    ],
)
def test_the_same_weights_train_as_in_scikit_learn(name, settings):
    ours, theirs, x, y = problem(name)
    settings = {"hidden_layer_sizes": (7, 5), "batch_size": 30, "shuffle": False, "random_state": 0, **settings}
    ours, theirs = twins(ours, theirs, max_iter=5, alpha=0.5, **settings)
    theirs.fit(x, y)
    ours.fit(x, y)
    assert_alike(ours, theirs)


def twins(ours, theirs, **settings):
    """Two estimators that start from the same weights, provided that scikit-learn's is fitted first."""
    ours, theirs = ours(**settings), theirs(**settings)
    start = {}
    initial = theirs._init_coef

    def recorded(*arguments):
        weights, biases = initial(*arguments)
        layer = len(start) // 2 + 1
        start.update({f"fc{layer}_w": weights.T.copy(), f"fc{layer}_b": biases.copy()})
        return weights, biases

    theirs._init_coef = recorded
    begin = ours._start
    ours._start = lambda *arguments: (begin(*arguments), ours.trainer_.set_params(start))
    return ours, theirs


def assert_alike(ours, theirs):
    assert (ours.n_iter_, ours.t_) == (theirs.n_iter_, theirs.t_)
    np.testing.assert_allclose(ours.loss_curve_, theirs.loss_curve_, rtol=1e-4)
    for got, want in zip(ours.coefs_ + ours.intercepts_, theirs.coefs_ + theirs.intercepts_, strict=True):
        np.testing.assert_allclose(got, want, atol=1e-4)


@pytest.mark.usefixtures("reference_engine")
@pytest.mark.filterwarnings("ignore:learning_rate changes nothing")
@pytest.mark.parametrize("settings", [{"learning_rate": "invscaling"}, {"solver": "sgd", "momentum": 1.0}])
def test_later_calls_mean_what_they_do_in_scikit_learn(settings):
    *kinds, x, y = problem("classes")
    counts = {"hidden_layer_sizes": np.array([4]), "max_iter": np.int64(2), "n_iter_no_change": np.int32(5)}
    ours, theirs = twins(*kinds, alpha=np.float32(0.5), shuffle=np.False_, **counts, **settings)
    for net in (theirs, ours):
        net.partial_fit(x[:1], y[:1], classes=[0, 1, 2]).partial_fit(x, y)
        net.set_params(warm_start=True, alpha=2.0, learning_rate_init=0.01, batch_size=np.int64(50)).fit(x, y).fit(x, y)
    assert_alike(ours, theirs)


@pytest.mark.usefixtures("reference_engine")
def test_lbfgs_takes_the_steps_of_scikit_learn():
    *kinds, x, y = problem("classes")
    ours, theirs = twins(*kinds, solver="lbfgs", hidden_layer_sizes=5, activation="tanh", alpha=0.5, max_iter=8)
    for net in (theirs, ours):
        with pytest.warns(ConvergenceWarning):
            net.fit(x, y)
    assert (ours.n_iter_, ours.loss_) == (theirs.n_iter_, pytest.approx(theirs.loss_, rel=1e-3))
    np.testing.assert_allclose(ours.predict_proba(x), theirs.predict_proba(x), atol=1e-3)
    assert not hasattr(ours, "partial_fit")


@pytest.mark.usefixtures("reference_engine")
def test_early_stopping_takes_a_class_of_one_sample():
    *_, x, y = problem("classes")
    assert 7 in NetClassifier((4,), early_stopping=True, max_iter=2).fit(x, np.r_[7, y[1:]]).classes_


def test_a_search_over_a_pipeline_in_two_processes(digits):
    pipeline = make_pipeline(StandardScaler(), NetClassifier(max_iter=15, batch_size=32, random_state=0))
    search = GridSearchCV(pipeline, {"netclassifier__dropout": [0.0, 0.2]}, cv=2, n_jobs=2).fit(*digits)
    assert search.best_score_ > 0.88
    restored = pickle.loads(pickle.dumps(search.best_estimator_))
    np.testing.assert_array_equal(restored.predict_proba(digits[0]), search.predict_proba(digits[0]))


def test_early_stopping_keeps_the_best_epoch(digits):
    settings = {"early_stopping": True, "n_iter_no_change": 2, "learning_rate_init": 0.03, "random_state": 0}
    stopped = NetClassifier(**settings).fit(*digits)
    best_epoch = int(np.argmax(stopped.validation_scores_)) + 1
    assert stopped.n_iter_ == best_epoch + 3
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        cut_short = NetClassifier(max_iter=best_epoch, **settings).fit(*digits)
    np.testing.assert_array_equal(stopped.coefs_[0], cut_short.coefs_[0])


def test_an_adaptive_rate_falls_before_training_stops(digits):
    net = NetClassifier(solver="sgd", learning_rate="adaptive", tol=100, n_iter_no_change=1).fit(*digits)
    assert net.trainer_.rate_scale == pytest.approx(5.0**-5)


def test_training_goes_on_as_if_it_had_never_paused(digits):
    whole = NetClassifier(max_iter=3, random_state=0).fit(*digits)
    parts = NetClassifier(random_state=0).partial_fit(*digits, classes=range(10))
    parts = pickle.loads(pickle.dumps(parts.partial_fit(*digits))).partial_fit(*digits)
    assert parts.loss_curve_ == whole.loss_curve_


def test_class_weights_are_sample_weights_by_label(digits):
    x, y = digits[0], np.where(digits[1] == 0, "zero", "other")
    weights = np.where(y == "zero", 1 / (y == "zero").mean(), 1 / (y != "zero").mean()) / 2
    balanced, plain = (NetClassifier(max_iter=2, random_state=0, class_weight=c) for c in ("balanced", None))
    np.testing.assert_allclose(balanced.fit(x, y).loss_curve_, plain.fit(x, y, weights).loss_curve_, rtol=1e-5)
    assert balanced.loss_ != pytest.approx(plain.fit(x, y).loss_, rel=1e-2)


def convolutional(model, data, n_features, n_outputs):
    image = model.net.Reshape(data, ["image", "old_shape"], shape=[0, 1, 8, 8])[0]
    features = brew.relu(model, brew.conv(model, image, "conv", 1, 8, 3), "features")
    return brew.fc(model, features, "logits", 8 * 36, n_outputs)


def test_any_net_with_optimizers_by_tag(digits):
    net = NetClassifier(build=convolutional, optimizers={"BIAS": Frozen()}, batch_size=32, max_iter=8, random_state=0)
    assert net.fit(*digits).score(*digits) > 0.9
    assert not any(bias.any() for bias in net.intercepts_)


@pytest.mark.parametrize(
    "setting",
    [{"solver": "newton"}, {"hidden_layer_sizes": (4, 0)}, {"dropout": 1}, {"batch_size": "all"}, {"build": 3}],
)
def test_a_bad_setting_is_refused_by_name(digits, setting):
    with pytest.raises(NetBuilderError, match=next(iter(setting))):
        NetClassifier(**setting).fit(*digits)


def test_a_setting_that_changes_nothing_is_pointed_out(digits):
    with pytest.warns(NetBuilderWarning, match="momentum changes nothing"):
        NetClassifier(momentum=0.5, max_iter=1).fit(*digits)

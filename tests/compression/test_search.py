"""The search: its order, its backing off, and its resumption."""

import shutil
from pathlib import Path

import pytest
from numpy.testing import assert_array_equal

import netbuilder
from netbuilder import compression as c
from tests.support.compression import blobs, classifier, mlp

pytestmark = pytest.mark.usefixtures("reference_engine")

DATA, VALIDATION = blobs(), blobs(seed=1)
DENSITY = c.Target(setting="density", to=0, step=-0.4, min_step=0.1)
WIDTH = c.Target(setting="width", from_=6, to=1, step=-3, min_step=1)


def dense():
    trainer = classifier(mlp, {"WEIGHT": [c.MagnitudePruner(1), c.DynamicFixedPointQuantizer(8)]})
    trainer.fit(DATA, batch_size=32, epochs=4)
    return trainer


def run(trainer, targets=(DENSITY, WIDTH), **options):
    return c.search(trainer, DATA, VALIDATION, **{"targets": targets, "batch_size": 96, "tolerance": 0.03, **options})


def test_it_ends_within_the_budget_at_the_last_accepted_trial():
    trainer = dense()
    before = c.estimate(trainer).total.stored_bits
    result = run(trainer)
    assert result.finished
    assert result.floor == pytest.approx(0.97 * result.baseline)
    assert trainer.evaluate(VALIDATION, ["accuracy"])["accuracy"] == result.score >= result.floor
    assert c.estimate(trainer).total.stored_bits == result.cost < before / 4
    assert list(result.trials[1].changes) == ["fc1_w/MagnitudePruner.density"]  # the costlier layer first
    assert not all(trial.accepted for trial in result.trials)
    for name, value in result.settings.items():
        link, setting = name.split(".")
        assert c.get_state(trainer)[link][setting] == pytest.approx(value)


def scripted(trainer, passes, monkeypatch):
    """Let `passes(width)` stand for the validation score."""

    def evaluate(data, metrics):
        return {"accuracy": float(passes(c.get_state(trainer)["fc1_w/DynamicFixedPointQuantizer"]["width"]))}

    monkeypatch.setattr(trainer, "evaluate", evaluate)


@pytest.mark.parametrize(("least", "tried"), [(12, [16, 11, 13, 10, 11, 12, 11]), (0, [16, 11, 6, 3, 2])])
def test_whole_steps_halve_upwards_and_never_pass_the_end(least, tried, monkeypatch):
    trainer = dense()
    scripted(trainer, lambda width: width >= least, monkeypatch)
    target = c.Target(setting="width", from_=16, to=2, step=-5, min_step=1, only="fc1_w")
    result = run(trainer, [target], epochs=0, baseline=1)
    assert [value for trial in result.trials for value in trial.changes.values()] == tried
    assert list(result.settings.values()) == [max(least, 2)]


def test_a_loss_may_rise_by_the_tolerance():
    trainer = dense()
    before = trainer.evaluate(VALIDATION)["loss"]
    result = run(trainer, [DENSITY], metric="loss", tolerance=0.5)
    assert result.floor == pytest.approx(-1.5 * before)
    assert trainer.evaluate(VALIDATION)["loss"] <= 1.5 * before
    assert not all(trial.accepted for trial in result.trials)


def test_global_mode_moves_all_layers_together():
    result = run(dense(), [DENSITY], mode="global", max_steps=1)
    assert (list(result.trials[1].changes.values()), result.finished) == ([0.6, 0.6], False)


def test_an_interrupted_search_resumes_to_the_same_bits(tmp_path):
    def interrupt(trial):
        if trial.number == 4:
            raise KeyboardInterrupt

    whole, resumed = dense(), dense()
    expected = run(whole, max_steps=8)
    with pytest.raises(KeyboardInterrupt):
        run(dense(), folder=tmp_path, on_trial=interrupt)
    seen = []
    assert run(resumed, folder=tmp_path, max_steps=8, on_trial=seen.append) == expected
    assert seen == expected.trials[5:]
    for name, array in whole.get_state().items():
        assert_array_equal(resumed.get_state()[name], array)
    assert len(list(tmp_path.iterdir())) == 2
    with pytest.raises(netbuilder.NetBuilderError, match="other tolerance"):
        run(resumed, folder=tmp_path, tolerance=0.5)


def test_a_search_stored_in_version_1_goes_on(tmp_path):
    folder, seen = shutil.copytree(Path(__file__).with_name("search_v1"), tmp_path / "search"), []
    result = run(dense(), folder=folder, max_steps=4, on_trial=seen.append)
    assert [trial.number for trial in result.trials] == [0, 1, 2, 3, 4]
    assert seen == result.trials[3:]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"targets": [c.Target(setting="density", from_=0, to=1, step=0.5)]}, "already miss the floor"),
        ({"targets": [c.Target(setting="density", to=0, step=0.5)]}, "do not lead"),
        ({"targets": [c.Target(setting="width", to=0, step=-1)]}, "width"),
        ({"targets": [c.Target(setting="widht", to=2, step=-1)]}, "Did you mean 'width'"),
        ({"targets": [DENSITY, DENSITY]}, "Two targets"),
        ({"targets": []}, "targets"),
        ({"cost_key": "stored_bit"}, "Did you mean 'stored_bits'"),
        ({"metric": "acuracy"}, "Did you mean 'accuracy'"),
        ({"tolerance": 1}, "tolerance"),
    ],
)
def test_a_refusal_leaves_the_trainer_as_it_was(options, message):
    trainer = dense()
    before = trainer.get_state()
    with pytest.raises(netbuilder.NetBuilderError, match=message):
        run(trainer, **options)
    for name, array in trainer.get_state().items():
        assert_array_equal(array, before[name])

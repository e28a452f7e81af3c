"""Explicit and scheduled updates, switches, and the state's place in checkpoints."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import netbuilder
from netbuilder import compression as c
from netbuilder.execution import segment
from netbuilder.training.callbacks import OnStep
from tests.support.compression import Probe, blobs, classifier, mlp

pytestmark = pytest.mark.usefixtures("reference_engine")

DATA = blobs()


def pruned(density=0.5):
    return classifier(mlp, {"WEIGHT": [c.MagnitudePruner(density), c.DynamicFixedPointQuantizer(6, stochastic=True)]})


def kept(trainer, name="fc1_w"):
    return int(c.get_state(trainer)[f"{name}/MagnitudePruner"]["mask"].sum())


def test_switching_off_and_holding():
    probe = Probe(c.MagnitudePruner(0.5), [1, 2]).update()
    assert_array_equal(probe.set([4, 3]).y, [0, 3])
    assert_array_equal(probe.update(should_update=False).y, [0, 3])
    assert_array_equal(probe.update(enable=False).y, [4, 3])
    assert_array_equal(probe.gradients(1)["w"], [1, 1])
    assert_array_equal(probe.update(enable=True).y, [0, 3])
    assert_array_equal(probe.update(should_update=True).y, [4, 0])


def test_each_link_is_updated_on_its_own_input():
    probe = Probe([c.FixedPointQuantizer(8, 1), c.DynamicFixedPointQuantizer(8)], [100, 0.5]).update()
    assert c.get_state(probe.trainer)["w/DynamicFixedPointQuantizer"]["point"] == 1


@pytest.mark.parametrize("only", ["fc1_w", "fc1*", "fc1_w/MagnitudePruner", ["fc1_w", c.DynamicFixedPointQuantizer]])
def test_only(only):
    trainer = pruned()
    c.update(trainer, only=only)
    assert (kept(trainer), kept(trainer, "fc2_w")) == (96, 48)


def test_a_wrapped_quantizer_s_setting():
    probe = Probe(c.IncrementalQuantizer(c.FixedPointQuantizer(8, 2), 1), [0.3]).update(width=3)
    assert (probe.y[0], probe.state["quantizer.width"]) == (0.5, 3)


@pytest.mark.parametrize("key", ["ACTIVATION", "GRADIENT"])
def test_activations_and_gradients_are_measured_on_a_batch(key):
    trainer, plain = classifier(mlp, {key: c.DynamicFixedPointQuantizer(16)}), classifier(mlp, {})
    with pytest.raises(netbuilder.NetBuilderError, match="Pass data="):
        c.update(trainer)
    c.update(trainer, data=DATA)
    name, x = (
        ("fc1", plain.predict(DATA, "fc1")) if key == "ACTIVATION" else ("fc1_w_grad", plain.gradients(DATA)["fc1_w"])
    )
    assert c.get_state(trainer)[f"{name}/DynamicFixedPointQuantizer"]["point"] == np.ceil(np.log2(abs(x).max())) + 1


def test_a_change_of_settings_plans_nothing(monkeypatch):
    trainer = pruned()
    trainer.step(DATA)
    monkeypatch.setattr(segment, "compile_plan", None)
    c.configure(trainer, density=0.125, width=3)
    c.update(trainer)
    trainer.step(DATA)
    monkeypatch.undo()
    weight = trainer.predict({}, "fc1_w_dynamic_fixed_point_quantizer")
    assert np.count_nonzero(weight) <= 24
    assert 2 < len(np.unique(weight)) <= 8


@pytest.mark.parametrize(
    ("schedule", "counts"),
    [
        ({"every_steps": 2}, [192, 96, 96, 48, 48, 24, 24, 24, 24]),
        ({"every_steps": 4, "start": 0, "stop": 7}, [96, 96, 96, 48, 48, 48, 48, 48, 48]),
        ({"every_steps": 3, "start": 1}, [96, 96, 96, 48, 48, 48, 24, 24, 24]),
        ({"every_epochs": 1}, [192, 192, 192, 96, 96, 96, 48, 48, 48]),
    ],
)
def test_schedules(schedule, counts):
    trainer, seen = pruned(), []
    updates = c.UpdateOverriders(**schedule, values={"density": [0.5, 0.25, 0.125]})
    trainer.fit(DATA, batch_size=32, epochs=3, callbacks=[updates, OnStep(lambda t, _: seen.append(kept(t)))])
    assert seen == counts


@pytest.mark.parametrize("way", ["load", "open", "pickle"])
def test_a_resumed_run_has_the_same_bits(way, tmp_path):
    def fit(trainer, epochs):
        schedule = c.UpdateOverriders(every_steps=2, values={"density": [0.8, 0.6, 0.4, 0.2]})
        trainer.fit(DATA, batch_size=32, epochs=epochs, callbacks=[schedule])
        return trainer

    half, resumed = fit(pruned(), 2), pruned()
    half.save(tmp_path / "half")
    resumed.load(tmp_path / "half")
    resumed = {"load": resumed, "open": netbuilder.load(tmp_path / "half"), "pickle": pickle.loads(pickle.dumps(half))}[
        way
    ]
    actual = fit(resumed, 1).get_params()
    for name, array in fit(pruned(), 3).get_params().items():
        assert_array_equal(actual[name], array)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: c.configure(t, densty=0.1), "Did you mean 'density'"),
        (lambda t: c.configure(t, density=0.1, width=0), "width"),
        (lambda t: c.configure(t, stochastic=False), "'stochastic' that can be changed"),
        (lambda t: c.update(t, only="fc1w"), "Did you mean 'fc1_w'"),
        (lambda t: c.update(classifier(mlp, {})), "no overriders"),
        (lambda t: c.update("model"), "Expected a Trainer"),
        (lambda t: c.UpdateOverriders(), "every_steps or every_epochs"),
        (lambda t: c.configure(classifier(mlp, {"WEIGHT": c.LowRank(2)}), rank=3), "made for rank 2"),
        (
            lambda t: t.fit(
                DATA, batch_size=8, epochs=9, callbacks=[c.UpdateOverriders(every_epochs=1, values={"density": [1, 2]})]
            ),
            "density",
        ),
    ],
)
def test_a_refusal_changes_nothing(call, message):
    trainer = pruned()
    before = trainer.get_params()
    with pytest.raises(netbuilder.NetBuilderError, match=message):
        call(trainer)
    for name, array in trainer.get_params().items():
        assert_array_equal(array, before[name])

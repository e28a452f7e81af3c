"""A batch norm's running statistics belong to the weights that they are used with."""

import numpy as np
import pytest

import netbuilder
from netbuilder.optimizer import AdamOptimizer, ScheduleFreeAdamWOptimizer
from netbuilder.training.archive import Archive
from netbuilder.training.files.container import read_archive, write_archive
from tests.support.training import assert_close, assert_same_bits, classifier_trainer, finite_differences, points

pytestmark = pytest.mark.usefixtures("reference_engine")

NET = {"batch_norm": True}


def test_frozen_statistics_normalize_in_training_too():
    trainer, data = classifier_trainer(net=NET), points()
    trainer.set_params({"bn_rm": np.full(8, 0.5), "bn_riv": np.full(8, 3.0)})
    trainer.freeze(["bn_rm", "bn_riv"])

    def loss(p):
        x = (data["data"] @ p["fc1_w"].T + p["fc1_b"] - 0.5) / np.sqrt(3 + 1e-5) * p["bn_s"] + p["bn_b"]
        logits = np.tanh(x) @ p["logits_w"].T + p["logits_b"]
        return (np.log(np.exp(logits).sum(1)) - logits[np.arange(20), data["label"]]).mean()

    params = trainer.get_params(["WEIGHT", "BIAS"])
    assert_close(trainer.gradients(data), finite_differences(loss, params))
    assert trainer.step(data) == pytest.approx(loss(params), rel=1e-5)
    trainer.thaw()
    assert trainer.evaluate(data)["loss"] != pytest.approx(trainer.step(data), rel=1e-2)


@pytest.mark.parametrize(
    ("optimizer", "options"), [(AdamOptimizer(0.1), {"average": 0.999}), (ScheduleFreeAdamWOptimizer(0.1), {})]
)
def test_the_weights_to_predict_with_get_statistics_of_their_own(optimizer, options):
    trainer, data = classifier_trainer(optimizer, net=NET, **options), points(64)
    data["data"] += 1
    trainer.fit(data, batch_size=64, epochs=120)
    used, features = trainer.get_params(evaluation=True), trainer.predict(data, "fc1")
    error, others = (abs(params["bn_rm"] - features.mean(0)).max() for params in (used, trainer.get_params()))
    assert error < 0.1 and (error < others / 3 or not options)
    np.testing.assert_allclose(used["bn_riv"], features.var(0, ddof=1), rtol=0.15)


def test_a_checkpoint_without_averaged_statistics_predicts_with_the_running_ones(tmp_path):
    trainer, data = classifier_trainer(net=NET, average=0.9), points()
    trainer.fit(data, batch_size=8, epochs=2)
    trainer.save(tmp_path / "new")
    archive = read_archive(tmp_path / "new")
    arrays = {name: x for name, x in archive.arrays.items() if not name.startswith("trainer:average/bn_r")}
    write_archive(tmp_path / "old", Archive(archive.kind, archive.version, archive.description, arrays))
    trainer.load(tmp_path / "old")
    for each in (trainer, netbuilder.load(tmp_path / "old")):
        assert_same_bits(each.get_params("bn_r*", evaluation=True), trainer.get_params("bn_r*"))
        assert_same_bits(each.get_params("fc1_w", evaluation=True), {"fc1_w": arrays["trainer:average/fc1_w"]})

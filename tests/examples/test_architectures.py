"""The examples of well-known architectures run from their command line, and learn."""

import numpy as np
import pytest

from benchmarks.engines.caffe2_api import NetbuilderTrainer
from benchmarks.workloads import make_workload
from examples import char_lstm, gan, recommender, resnet, transformer
from netbuilder import Trainer


def test_the_lstm_learns_to_spell(capsys):
    history = char_lstm.main(["--epochs", "2", "--units", "48"])
    assert history["loss"][-1] < 0.6  # Knowing only how common each character is gives 2.6.
    assert " plus " in capsys.readouterr().out[char_lstm.LENGTH :]


def test_the_transformer_learns_to_repeat():
    assert transformer.main(["--epochs", "4", "--units", "32", "--length", "8"]) > 0.9


def test_the_resnet_tells_directions():
    assert resnet.main(["--channels", "8", "--side", "12"])["val_accuracy"][-1] > 0.7


def test_the_recommender_finds_the_tastes():
    assert recommender.main([])["val_accuracy"][-1] > 0.85  # Without user and item together, 0.6 is the most.


def test_the_gan_covers_the_ring():
    points = gan.main([])
    assert np.abs(np.linalg.norm(points, axis=1) - gan.RADIUS).mean() < 0.3
    sectors, _ = np.histogram(np.arctan2(*points.T), 8, (-np.pi, np.pi))
    assert sectors.min() > len(points) / 40


@pytest.mark.usefixtures("reference_engine")
@pytest.mark.parametrize(("name", "example"), [("lstm", char_lstm), ("transformer", transformer)])
def test_the_benchmark_times_the_model_of_the_example(name, example):
    workload = make_workload(name, {"batch": 2, "steps": 1})
    trainer = Trainer(*example.build_model(), seed=0)
    assert trainer.get_params().keys() == workload.parameters().keys()
    trainer.set_params(workload.parameters())
    assert trainer.step(workload.data()) == pytest.approx(NetbuilderTrainer(workload, 1).step(0), rel=1e-5)

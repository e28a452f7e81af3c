"""The examples of well-known architectures run from their command line, and learn."""

import numpy as np
import pytest

from examples import char_lstm, gpt, pinn, ppo, recommender, resnet, wgan


@pytest.mark.parametrize(("example", "epochs"), [(char_lstm, "8"), (gpt, "2")])
def test_a_language_model_learns_to_spell(example, epochs, tmp_path, capsys):
    (tmp_path / "text").write_bytes(gpt.make_text(600).replace(b"plus", "plüs".encode()))
    history = example.main(["--text", str(tmp_path / "text"), "--units", "32", "--length", "32", "--epochs", epochs])
    assert history["loss"][-1] < 1  # Knowing only how common each byte is gives 2.6.
    assert " is " in capsys.readouterr().out[8:]


def test_the_pinn_solves_its_equation():
    assert pinn.main(["--epochs", "20"]) < 0.02


def test_ppo_finds_the_centre():
    distances = ppo.main(["--games", "15"])
    assert distances[-1] < distances[0] / 3


def test_the_resnet_tells_directions():
    assert resnet.main(["--channels", "8", "--side", "12"])["val_accuracy"][-1] > 0.7


def test_the_recommender_finds_the_tastes():
    assert recommender.main([])["val_accuracy"][-1] > 0.85  # Without user and item together, 0.6 is the most.


def test_the_gan_covers_the_ring():
    points = wgan.main(["--rounds", "400"])
    assert np.abs(np.linalg.norm(points, axis=1) - wgan.RADIUS).mean() < 0.3
    sectors, _ = np.histogram(np.arctan2(*points.T), 8, (-np.pi, np.pi))
    assert sectors.min() > len(points) / 40

"""What the release pickled opens, predicts as it did, and trains on as it would have."""

import pickle
from pathlib import Path

import numpy as np
import pytest

FILES = Path(__file__).with_name("files")
RESULTS = dict(np.load(FILES / "results.npz"))
DATA = {name: RESULTS[name] for name in ("data", "label")}

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")


def opened(name):
    return pickle.loads((FILES / f"{name}.pickle").read_bytes())


def assert_close(actual, name):
    np.testing.assert_allclose(actual, RESULTS[name], rtol=1e-4, atol=1e-6)


def test_a_trainer_predicts_and_trains_on():
    trainer = opened("trainer")
    assert (trainer.epochs, trainer.steps, trainer.metadata) == (2, 6, {"classes": ["a", "b", "c"]})
    assert_close(trainer.predict(DATA, "softmax"), "softmax")
    assert_close(trainer.fit(DATA, batch_size=16, epochs=2)["loss"], "losses")


def test_a_loaded_net_predicts():
    assert_close(opened("net").predict({"data": DATA["data"]}), "softmax")


@pytest.mark.parametrize(
    ("name", "method", "y"),
    [("classifier", "predict_proba", DATA["label"]), ("regressor", "predict", DATA["data"][:, 0])],
)
def test_an_estimator_predicts_and_trains_on(name, method, y):
    estimator = opened(name)
    assert_close(getattr(estimator, method)(DATA["data"]), name)
    assert_close(getattr(estimator.partial_fit(DATA["data"], y), method)(DATA["data"]), f"{name}_next")

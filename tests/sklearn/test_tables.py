"""The estimators that take a frame."""

import pickle

import numpy as np
import pytest

pd = pytest.importorskip("pandas")
pytest.importorskip("sklearn")

from sklearn.base import clone  # noqa: E402
from sklearn.exceptions import NotFittedError  # noqa: E402

from netbuilder.errors import DataError, NetBuilderWarning  # noqa: E402
from netbuilder.sklearn import TableClassifier, TableRegressor  # noqa: E402
from tests.support.commands import result_of, succeed, write_pets  # noqa: E402

QUICK = ["train.epochs=12", "model.layers.fc2.dim_out=16"]


@pytest.fixture
def pets(tmp_path, monkeypatch, reference_engine):
    monkeypatch.chdir(tmp_path)
    write_pets()
    return pd.read_csv("pets.csv").drop(columns="id")


def test_the_regressor_trains_what_the_command_trains(pets):
    net = clone(TableRegressor(overrides=QUICK, random_state=3)).fit(pets.drop(columns="Price"), pets.Price)
    succeed(f"train pets.csv --target price --seed 3 {' '.join(QUICK)} --out run")
    by_command = [row["Price"] for row in result_of("predict run pets.csv")["predictions"]]
    np.testing.assert_allclose(net.predict(pets[["Kind", "Coat", "Weight"]]), by_command, rtol=1e-6)
    assert net.score(pets, pets.Price) > 0.8


def test_the_classifier_keeps_its_labels_type_and_skips_gaps(pets):
    x, y = pets[["Weight", "Coat"]].rename(columns={"Coat": "y"}), pets.Kind.map({"cat": 10, "dog": 2}).astype("Int64")
    with pytest.warns(NetBuilderWarning, match="1 of 120"):
        net = TableClassifier(folds=np.int64(2), overrides=QUICK, random_state=0).fit(x, y.mask(y.index == 5))
    net = pickle.loads(pickle.dumps(net))
    assert net.classes_.tolist() == [2, 10] and net.feature_names_in_.tolist() == ["Weight", "y"]
    assert (net.predict(x) == y).all() and (net.predict_proba(x)[y.to_numpy(int) == 10, 1] > 0.5).all()
    np.testing.assert_array_equal(net.predict_proba(x.to_numpy()), net.predict_proba(x))


def test_misuse_is_named(pets):
    with pytest.raises(NotFittedError):
        TableClassifier().predict(pets)
    with pytest.raises(DataError, match="120 rows, and y has 2"):
        TableRegressor().fit(pets, [1, 2])
    with pytest.raises(ValueError, match="no column 'wieght'"):
        TableRegressor(ignore=["wieght"]).fit(pets, pets.Price)

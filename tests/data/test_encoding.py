"""The vocabulary and scaling learnt from one table apply to another."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from netbuilder.data import TableEncoding, read_csv
from netbuilder.errors import ArgumentError, DataError, NetBuilderWarning, ShapeError

pytestmark = pytest.mark.filterwarnings("error")

PETS = "Body Size,colour,kind\n1,red,dog\n3,blue,cat\n1,red,cat\n3,red,dog\n"


@pytest.fixture
def table(tmp_path):
    def table(text):
        (tmp_path / "pets.csv").write_text(text)
        return read_csv(tmp_path / "pets.csv")

    return table


def test_numbers_are_standardised_and_text_is_one_hot(table):
    pets = table(PETS)
    encoding = TableEncoding.fit(pets, "KIND")
    assert (encoding.classes, encoding.target_column, encoding.width) == (("cat", "dog"), "kind", 3)
    assert_allclose(encoding.features(pets), [[-1, 0, 1], [1, 1, 0], [-1, 0, 1], [1, 0, 1]])
    assert encoding.targets(pets).tolist() == [1, 0, 0, 1]
    assert (encoding.features(pets).dtype, encoding.targets(pets).dtype) == (np.float32, np.int32)
    assert encoding.decode([[0.9, 0.1], [0.2, 0.8]]).tolist() == encoding.decode([0, 1]).tolist() == ["cat", "dog"]


def test_a_new_file_is_matched_by_name_and_scaled_as_the_old(table):
    saved = json.dumps(TableEncoding.fit(table(PETS), "kind").to_dict())
    encoding = TableEncoding.from_dict(json.loads(saved))
    assert_allclose(encoding.features(table("note;COLOUR;body_size\nx;Blue;4,5\n")), [[2.5, 1, 0]])
    with pytest.raises(DataError, match=r"no column 'colour'.*Did you mean 'color'"):
        encoding.features(table("body size,color\n1,red\n"))
    with pytest.raises(DataError, match="line 2, column 'kind': 'fox' is not one of the classes"):
        encoding.targets(table("x,kind\n1,fox\n"))


def test_version_1_opens_and_warns_of_what_it_fills_in(table):
    encoding = TableEncoding.from_dict(json.loads(Path(__file__).with_name("encoding_v1.json").read_text()))
    with pytest.warns(NetBuilderWarning) as caught:
        features = encoding.features(table("size,colour\n3,red\nNA,green\n"))
    assert features.tolist() == [[2, 0, 0, 1], [0, 1, 0, 0]]
    assert ["line 3" in str(warning.message) for warning in caught] == [True, True]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "Upgrade"),
        ({"inputs": 3}, "damaged"),
        ({"target": {"type": "numeric", "name": "y", "mean": 0, "scale": 0, "flags_missing": False}}, "damaged"),
    ],
)
def test_a_faulty_description_is_refused(table, change, message):
    with pytest.raises(DataError, match=message):
        TableEncoding.from_dict(TableEncoding.fit(table(PETS), "kind").to_dict() | change)


def test_a_regression_is_scaled_and_comes_back_in_its_unit(table):
    houses = table("rooms,fixed,price\n1,0.1,100.5\n2,0.1,200\n3,0.1,1e300\n")
    encoding = TableEncoding.fit(houses, "price")
    assert encoding.classes is None
    assert_allclose(encoding.targets(houses).std(), 1, rtol=1e-6)
    assert_allclose(encoding.decode(encoding.targets(houses))[2], 1e300, rtol=1e-6)
    assert not encoding.features(houses)[:, 1].any()
    with pytest.raises(ShapeError):
        encoding.decode(np.zeros((3, 2)))
    with pytest.raises(DataError, match=r"line 2.*too large for float32"):
        encoding.features(table("rooms,fixed\n1e300,0\n"))


def test_numeric_labels_sort_as_numbers_and_ignore_their_spelling(table):
    digits = table("x,y\n1,10\n2,2\n3,2.0\n4,10\n")
    encoding = TableEncoding.fit(digits, "y")
    assert (encoding.classes, encoding.targets(digits).tolist()) == (("2", "10"), [1, 0, 0, 1])
    assert TableEncoding.fit(digits, "y", task="regression").classes is None


def test_held_out_rows_do_not_set_the_scaling(table):
    data = table("x,y\n1,a\n3,b\n100,c\n")
    encoding = TableEncoding.fit(data, "y", rows=[0, 1])
    assert_allclose(encoding.features(data)[:, 0], [-1, 1, 98])
    assert encoding.classes == ("a", "b", "c")


def test_columns_that_name_the_rows_are_left_out(table):
    people = table(",name,zip,age,y\n" + "".join(f"{i},n{i},{i % 2},{i % 7},{i % 3}\n" for i in range(30)))
    with pytest.warns(NetBuilderWarning, match="left out"):
        assert TableEncoding.fit(people, "y").input_columns == ("zip", "age")
    assert TableEncoding.fit(people, "y", ignore=["Unnamed: 0", "name"], categorical=["zip"]).width == 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,y\n1,a\n2,b\n3O,a\n", "line 4, column 'x': '3O' is not a number"),
        ("x,y\n1,\n2,NA\n", "'y' is missing in every row"),
        ("x,y\n1,a\n2,a\n", "'a' in every row"),
        ("w,x,y\nkg,cm,\n1,2,a\n3,4,b\n", "line 2 looks like units"),
        ("y\na\nb\n", "no column to predict 'y' from"),
    ],
)
def test_tables_that_cannot_be_learnt_are_refused(table, text, message):
    with pytest.raises(DataError, match=message):
        TableEncoding.fit(table(text), "y")


@pytest.mark.parametrize("options", [{"task": "ranking"}, {"ignore": ["kind"]}, {"rows": np.zeros(4, bool)}])
def test_bad_options_are_refused(table, options):
    with pytest.raises(ArgumentError):
        TableEncoding.fit(table(PETS), "kind", **options)


def test_a_long_tail_gets_a_second_input_on_a_log_scale(tmp_path):
    logs = np.random.default_rng(0).normal(size=200) * 2
    rows = "".join(f"{np.exp(x):.6g},{x:.4f},{n + 7},{n % 2}\n" for n, x in enumerate(logs))
    (tmp_path / "tail.csv").write_text("income,even,CustomerId,y\n" + rows)
    table = read_csv(tmp_path / "tail.csv")
    with pytest.warns(NetBuilderWarning, match="'CustomerId' is left out"):
        encoding = TableEncoding.fit(table, "y")
    features = TableEncoding.from_dict(json.loads(json.dumps(encoding.to_dict()))).features(table)
    assert features.shape == (200, 3)
    assert np.corrcoef(features[:, 1], logs)[0, 1] > 0.97
    np.testing.assert_allclose([features.mean(0), features.std(0)], [[0] * 3, [1] * 3], atol=1e-5)


def test_a_target_that_never_repeats_is_not_taken_for_classes(tmp_path):
    (tmp_path / "units.csv").write_text("x,y\n" + "".join(f"{n},{n} kg\n" for n in range(30)))
    with pytest.raises(DataError, match=r"never repeats.*'0 kg'"):
        TableEncoding.fit(read_csv(tmp_path / "units.csv"), "y")


def test_a_row_of_empty_cells_among_the_rows_is_not_skipped_in_silence(tmp_path):
    (tmp_path / "gap.csv").write_text("x,y\n1,2\n,\n3,4\n,\n")
    with pytest.warns(NetBuilderWarning, match="line 3 has only empty cells"):
        assert read_csv(tmp_path / "gap.csv").lines == [2, 4]

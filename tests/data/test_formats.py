"""A table gives the same inputs as CSV, Parquet, a workbook or a frame."""

import datetime
import sys

import numpy as np
import pytest

from netbuilder.data import TableEncoding, read_table
from netbuilder.errors import ArgumentError, DataError, MissingExtraError, NetBuilderWarning

pd, pl, openpyxl, pa = map(pytest.importorskip, ["pandas", "polars", "openpyxl", "pyarrow"])

pytestmark = pytest.mark.filterwarnings("ignore::netbuilder.errors.NetBuilderWarning")


@pytest.fixture
def frame():
    random, rows = np.random.default_rng(0), np.arange(60)
    return pd.DataFrame(
        {
            "day": [datetime.datetime(2023, 1, 1) + datetime.timedelta(days=7 * row, hours=row) for row in range(60)],
            "price": np.where(rows % 9 == 0, np.nan, random.uniform(1, 2000, 60).round(2)),
            "shop_id": pd.array([None if row == 4 else row % 5 for row in rows], "Int64"),
            "colour": [["=red", "Grün", None][row % 3] for row in rows],
            "open": rows % 4 == 0,
            "note": [f"sold {row} big things" for row in rows],
            "y": random.choice(["no", "yes"], 60),
        }
    )


def write_workbook(frame, path):
    book = openpyxl.Workbook()
    rows = frame.astype(object).where(frame.notna(), None).to_numpy().tolist()
    for row in [["Sales"], [], list(frame.columns), *rows]:
        book.active.append(row)
    for cell in book.active["D"]:
        cell.data_type = "s"  # text, and no formula
    book.save(path)


def write_as_a_spreadsheet_does(frame, path):
    spelt = frame.assign(open=frame.open.map({True: "TRUE", False: "FALSE"}))
    spelt.to_csv(path, sep=";", decimal=",", date_format="%d.%m.%Y %H:%M", encoding="utf-8-sig", index=False)


WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path, index=False, na_rep="NA"),
    "csv with an index": lambda frame, path: frame.to_csv(path),
    "spreadsheet": write_as_a_spreadsheet_does,
    "parquet": lambda frame, path: frame.set_axis(frame.index[::-1].to_numpy() ** 2).to_parquet(path),
    "xlsx": write_workbook,
}
FRAMES = {
    "polars": pl.from_pandas,
    "arrow": pa.Table.from_pandas,
    "dates as the index": lambda frame: frame.set_index("day"),
    "a time zone": lambda frame: pl.from_pandas(frame.assign(day=frame.day.dt.tz_localize("Asia/Tokyo"))),
    "other types": lambda frame: frame.astype({"colour": "category", "price": "Float64", "shop_id": float}),
    "objects": lambda frame: frame.astype(object),
}


@pytest.mark.parametrize("form", [*WRITERS, *FRAMES])
def test_every_form_gives_the_same_inputs(form, frame, tmp_path):
    if form in WRITERS:
        WRITERS[form](frame, tmp_path / "table")
    other = read_table(tmp_path / "table") if form in WRITERS else FRAMES[form](frame)
    ours, theirs = (TableEncoding.fit(each, "y", embed=True) for each in (frame, other))
    assert ours.input_columns == theirs.input_columns == tuple(frame.columns[:-1])
    for encoding, table in [(ours, other), (theirs, other), (theirs, frame)]:
        np.testing.assert_array_equal(encoding.features(table), ours.features(frame))
        np.testing.assert_array_equal(encoding.targets(table), frame.y == "yes")


def test_a_frame_is_matched_by_name_and_its_faults_name_the_row(frame):
    encoding = TableEncoding.fit(frame, "y")
    np.testing.assert_array_equal(encoding.features(frame[frame.columns[::-1]]), encoding.features(frame))
    with pytest.raises(DataError, match="row 1, column 'price': 'inf' is infinite"):
        encoding.features(frame.assign(price=[1, np.inf] * 30))
    with pytest.raises(DataError, match="2 columns are named 'price'"):
        encoding.features(frame[["price", "price"]])
    with pytest.raises(DataError, match="no rows"):
        encoding.features(frame[:0])
    with pytest.raises(DataError, match=r"read_csv.*not a ndarray"):
        TableEncoding.fit(np.zeros((3, 3)), "y")


def test_long_ids_and_declared_categories_stay_codes():
    ids = pd.array([2**60 + row % 3 for row in range(29)] + [None], "Int64")
    frame = pd.DataFrame({"user_id": ids, "ward": pd.Categorical([1, 2] * 15), "y": [0, 1, 1] * 10})
    described = TableEncoding.fit(frame, "y").describe()
    assert (described["user_id"], described["ward"]) == ("4 categories", "2 categories")


def test_the_sheet_is_chosen_by_name(tmp_path):
    book = openpyxl.Workbook()
    for sheet, name in ((book.active, "a"), (book.create_sheet("More"), "b")):
        sheet.append([name, "y"])
        sheet.append([1, 2])
    book.save(path := tmp_path / "book.xlsx")
    with pytest.warns(NetBuilderWarning, match="not .'More'"):
        assert read_table(path).columns == ("a", "y")
    assert read_table(path, sheet="More").columns == ("b", "y")
    with pytest.raises(ArgumentError, match="Did you mean 'More'"):
        read_table(path, sheet="more")
    with pytest.raises(ArgumentError, match="delimiter"):
        read_table(path, delimiter=";")


@pytest.mark.parametrize(("form", "module"), [("parquet", "pyarrow.parquet"), ("xlsx", "openpyxl")])
def test_a_damaged_file_and_a_missing_extra_are_named(form, module, frame, tmp_path, monkeypatch):
    WRITERS[form](frame, path := tmp_path / "table")
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(DataError, match="table is damaged"):
        read_table(path)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(MissingExtraError, match="tables"):
        read_table(path)

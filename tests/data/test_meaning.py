"""Columns and rows are read by what they mean."""

import datetime
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from netbuilder.data import Table, TableEncoding, read_csv
from netbuilder.data.cells import BLOCK_ROWS, Cells
from netbuilder.data.dates import parse_date
from netbuilder.errors import ArgumentError, DataError, NetBuilderWarning

pytestmark = pytest.mark.filterwarnings("error")

ROWS = 120
NOISE = np.random.default_rng(0).normal(size=ROWS).round(4)
DAYS = [datetime.datetime(2022, 1, 1) + datetime.timedelta(days=5 * row, hours=row) for row in range(ROWS)]


def table(day_first=None, **columns):
    cells = [[str(cell) for cell in column] for column in columns.values()]
    return Table(list(columns), cells, range(2, 2 + len(cells[0])), source="t.csv", day_first=day_first)


def fit(day_first=None, options=None, **columns):
    return TableEncoding.fit(table(day_first, **columns, noise=NOISE, y=NOISE**2), "y", **options or {})


def drawn(values):
    return np.random.default_rng(1).choice(values, ROWS)


@pytest.mark.parametrize(
    "spelling",
    [
        "%Y-%m-%d %H:%M:%S",
        "%Y-%m-%dT%H:%M:%S.000Z",
        "%Y-%m-%d %H:%M+02:00",
        "%Y/%m/%d %H:%M",
        "%d/%m/%Y %H:%M",
        "%m/%d/%y %I:%M %p",
        "%d.%m.%Y %H:%M",
        "%d-%b-%y %H:%M",
        "%B %d, %Y at %I:%M %p",
        "%a, %d %b %Y %H:%M:%S GMT",
        "%a %b %d %H:%M:%S %Y",
        "%Y%m%d %H:%M",
    ],
)
def test_a_date_gives_the_same_inputs_in_any_spelling(spelling):
    spelt = [day.strftime(spelling) for day in DAYS]
    features = fit(day=spelt).features(table(day=spelt, noise=NOISE))
    np.testing.assert_array_equal(features, fit(day=DAYS).features(table(day=DAYS, noise=NOISE)))


def test_a_spreadsheets_serial_numbers_are_dates_where_a_date_is_expected():
    serials = [(day - datetime.datetime(1899, 12, 30)) / datetime.timedelta(1) for day in DAYS]
    expected = fit(date=DAYS).features(table(date=DAYS, noise=NOISE))
    for encoding in fit(date=DAYS), fit(date=serials):
        np.testing.assert_allclose(encoding.features(table(date=serials, noise=NOISE)), expected, atol=1e-6)
    assert fit(salary=serials).describe()["salary"] == "a number"


def test_a_dates_parts_are_those_of_the_calendar():
    encoding = fit(day=DAYS, options={"embed": True})
    later = [day + datetime.timedelta(900) for day in DAYS]
    parts = [[x.timestamp(), x.month, x.timetuple().tm_yday, x.day, x.weekday(), x.hour] for x in later]
    features = encoding.features(table(day=later, noise=NOISE))
    assert np.corrcoef(features.T[:6], np.transpose(parts)).diagonal(6) == pytest.approx([1] * 6)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.datetimes(datetime.datetime(1000, 1, 1)))
def test_any_moment_is_its_days_since_1970(moment):
    days = (moment - datetime.datetime(1970, 1, 1)) / datetime.timedelta(1)
    assert parse_date(str(moment)) == pytest.approx(days, abs=1e-8)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.sampled_from([*"019:-/., T+²٣", "12", "2024", "Jan", "Mon", "pm", "UTC", "nan", "inf", "h"])))
def test_any_text_is_a_date_or_none(pieces):
    assert not np.isinf(parse_date("".join(pieces), serials=True))


@pytest.mark.parametrize("cell", ["may", "12", "1.5", "10-20", "1.2.10", "SEPT2", "MAR-12", "12345678", "45:10", ""])
def test_these_are_no_dates(cell):
    assert np.isnan(parse_date(cell))


def test_the_order_of_day_and_month_is_never_guessed():
    months = [f"01/{row % 12 + 1:02}/2023" for row in range(ROWS)]
    with pytest.warns(NetBuilderWarning, match="line 3.*day-first or month-first"):
        assert fit(day=months).describe()["day"] == "12 categories"
    with pytest.raises(DataError, match="day-first or month-first"):
        fit(day=months, options={"dates": ["day"]})
    stated = fit(True, day=months)
    inputs = stated.features(table(day=["01/02/2024", "2024-02-01"], noise=[0, 0]))
    assert (inputs[0] == inputs[1]).all()
    with pytest.raises(DataError, match="day-first or month-first"):
        fit(day=DAYS).features(table(day=["01/02/2024"], noise=[0]))
    with pytest.raises(DataError, match=r"line 3.*cannot have the day first"):
        stated.features(table(day=["13/02/2024", "02/13/2024"], noise=[0, 0]))


def test_a_cell_that_is_no_date_is_a_gap():
    days = ["0000-00-00", *DAYS[1:]]
    with pytest.warns(NetBuilderWarning, match="line 2.*is no date"):
        first = fit(day=days).features(table(day=days, noise=NOISE))[0]
    assert first[:-1].tolist() == [0] * 16 + [1]


@pytest.mark.parametrize(
    ("name", "cells", "becomes"),
    [
        ("zone", drawn(["01234", "00501", "10001"]), "3 categories"),
        ("shop_id", drawn([7, 8, 900]), "3 categories"),
        ("ZipCode", drawn([10001, 94110]), "2 categories"),
        ("python", drawn(["3.1", "3.10", "3.9"]), "3 categories"),
        ("tag", list(range(100_003, 999_999, 30_001)) * 4, "30 categories"),
        ("Store", drawn(range(1, 40)), "categories"),
        ("card", drawn([4000123412341234, 5100987698769876]), "2 categories"),
        ("grade", drawn(["2", "2.0", "2.50", "3"]), "a number"),
        ("salary", list(range(20_000, 95_000, 2500)) * 4, "a number"),
        ("lipid", drawn(range(50)), "a number"),
        ("income", np.random.default_rng(0).permutation(10**6)[:ROWS], "a number"),
        ("hour", [row % 24 for row in range(ROWS)], "a number"),
        ("opened", [f"{day:%Y%m%d}" for day in DAYS], "a date"),
        ("city", drawn(["New York", "San Luis Obispo"]), "2 categories"),
        ("review", [f"It was good for {row} days" for row in range(ROWS)], "free text"),
        ("title", [f"第{row}号の商品" for row in range(ROWS)], "free text"),
    ],
)
def test_what_a_column_becomes(name, cells, becomes):
    assert becomes in fit(**{name: cells}).describe()[name]


@pytest.mark.parametrize(
    "counter",
    [
        range(ROWS),
        range(5000, 5000 - ROWS, -1),
        range(0, 10 * ROWS, 10),
        np.random.default_rng(0).permutation(400)[:ROWS],
    ],
)
def test_a_row_counter_is_left_out_whatever_its_name_and_order(counter):
    with pytest.warns(NetBuilderWarning, match="'Nr' is left out, because it counts the rows"):
        assert fit(Nr=counter).input_columns == ("noise",)
    assert fit(Nr=counter, options={"numeric": ["nr"]}).input_columns == ("Nr", "noise")
    assert TableEncoding.fit(table(x=counter, y=NOISE), "y").input_columns == ("x",)


def test_each_choice_can_be_overruled_but_only_once():
    assert fit(a=drawn(["x y", "y z"]), options={"text": "a"}).describe()["a"].startswith("free text")
    with pytest.raises(ArgumentError, match="both numeric and text"):
        fit(a=NOISE, options={"text": ["a"], "numeric": ["a"]})
    with pytest.raises(DataError, match=r"line 2.*is no date"):
        fit(a=NOISE, options={"dates": ["a"]})


def test_codes_stay_apart_and_survive_a_spreadsheet():
    codes = ["3.1", "3.10", "007", "7", "0042"]
    encoding = TableEncoding.fit(table(x=NOISE, y=codes * (ROWS // 5)), "y")
    assert sorted(encoding.classes) == sorted(codes)
    assert encoding.decode(encoding.targets(table(y=[*codes, "42"]))).tolist() == [*codes, "0042"]


def test_a_target_of_ids_is_classes_however_many():
    assert len(TableEncoding.fit(table(x=NOISE, shop_id=list(range(30)) * 4), "shop_id").classes) == 30


def test_labels_keep_both_of_wekas_quotes(tmp_path):
    (tmp_path / "weka.csv").write_text("x,y\n0.5,'-1'\n1.5,'+'\n")
    assert read_csv(tmp_path / "weka.csv").text("y") == ["'-1'", "'+'"]


@pytest.mark.parametrize("embed", [False, True])
def test_thousands_of_categories_are_all_told_apart(embed):
    shops = table(shop=[f"S{row % 1500}" for row in range(3000)], y=[row % 2 for row in range(3000)])
    encoding = TableEncoding.fit(shops, "y", embed=embed)
    assert len({row.tobytes() for row in encoding.features(shops)}) == 1500
    assert encoding.width == (1 if embed else 1000 + 2 * 23)


@pytest.mark.parametrize("embed", [False, True])
def test_every_kind_of_column_survives_json(embed):
    columns = {"day": DAYS, "note": [f"so good, {row}" for row in range(ROWS)], "kind": drawn(["a", "b"])}
    encoding = fit(**columns, options={"embed": embed})
    again = TableEncoding.from_dict(json.loads(json.dumps(encoding.to_dict())))
    assert again == encoding and again.describe() == encoding.describe()


def test_a_bag_of_words_ignores_order_case_and_punctuation():
    encoding = fit(note=[f"very good {row}" for row in range(ROWS)])
    first, same, other = encoding.features(table(note=["very good", "Good, VERY!", "very bad"], noise=[0] * 3))
    assert (first == same).all() and (first != other).any()


@pytest.mark.parametrize("labels", [["a", "none", "NA", "", "?"], ["1.5", "2.5", "-", "", "NaN"]])
def test_rows_without_a_target_are_skipped_with_a_count(labels):
    gappy = table(x=NOISE, y=labels * (ROWS // 5))
    with pytest.warns(NetBuilderWarning, match="line 4.*skipped: 72 of 120"):
        encoding = TableEncoding.fit(gappy, "y")
        labelled = encoding.labelled(gappy)
    assert labelled.text("y") == labels[:2] * 24 and labelled.lines[:3] == [2, 3, 7]
    assert encoding.features(labelled).mean() == pytest.approx(0, abs=1e-6)
    with pytest.raises(DataError, match="labelled"):
        encoding.targets(gappy)


def test_a_declared_class_is_no_gap():
    regions = table(x=NOISE, y=["EU", "NA"] * (ROWS // 2))
    encoding = TableEncoding.fit(regions, "y", categorical=["y"])
    assert encoding.classes == ("EU", "NA") and len(encoding.labelled(regions)) == ROWS


AMOUNTS = [round(50 + 10 * x, 2) for x in NOISE[:30]]
PLAIN = [("north", amount) for amount in AMOUNTS]


@pytest.mark.parametrize(
    "rows",
    [
        [*PLAIN, ("Total", sum(AMOUNTS))],
        [*PLAIN, ("", round(sum(AMOUNTS)))],
        [("All", sum(AMOUNTS)), *PLAIN],
        [*PLAIN, ("Summe", sum(AMOUNTS)), ("Average", np.mean(AMOUNTS))],
        [*PLAIN[:9], ("A Total", sum(AMOUNTS[:9])), *PLAIN[9:], ("B Total", sum(AMOUNTS[9:])), ("Total", sum(AMOUNTS))],
    ],
)
def test_rows_of_totals_are_left_out(rows):
    sales = table(**dict(zip(["side", "y"], zip(*rows, strict=True), strict=True)))
    with pytest.warns(NetBuilderWarning, match="row of totals"):
        assert TableEncoding.fit(sales, "y").to_dict()["target"]["scale"] == pytest.approx(np.std(AMOUNTS))
    assert len(TableEncoding.fit(sales, "y", keep_totals=True).labelled(sales)) == len(rows)


def test_a_category_named_total_and_a_large_last_row_are_samples():
    claims = table(loss=drawn(["total", "partial"]), cars=drawn([1, 2, 3]), y=[*NOISE[1:], 1e6])
    assert len(TableEncoding.fit(claims, "y").labelled(claims)) == ROWS


@pytest.mark.parametrize("rows", [1, BLOCK_ROWS, 2 * BLOCK_ROWS + 1])
def test_packed_cells_are_the_list_that_they_came_from(rows):
    texts = ["" if row % 7 == 3 else "word" if row % 11 == 5 else str(row) for row in range(rows)]
    cells, chosen = Cells(texts), np.flatnonzero(np.random.default_rng(1).random(rows) < 0.6)
    assert list(cells) == texts and cells[rows - 1] == texts[-1]
    assert list(cells.take(chosen)) == [texts[row] for row in chosen]
    values, is_text = cells.parse(".")
    assert is_text.tolist() == [text == "word" for text in texts]
    np.testing.assert_array_equal(values, [int(text) if text.isdigit() else np.nan for text in texts])

"""A CSV file as people save it reads the same as a clean one, or is refused by line."""

import csv
import gzip
import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import netbuilder
from netbuilder import config
from netbuilder.data import read_array, read_csv, write_csv
from netbuilder.data.numbers import parse_number
from netbuilder.errors import ArgumentError, CheckpointError, DataError, MissingFileError, NetBuilderWarning
from netbuilder.predictor.net_files import read_net
from netbuilder.proto.databases import DatabaseError

CLEAN = "length,weight,city\n1.5,1200,Zürich\n-0.25,30.5,Köln\n3,7,São Paulo\n"
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
VARIANTS = {
    "clean": CLEAN.encode(),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "semicolons": SEMICOLONS.encode(),
    "excel's hint": f"sep=;\n{SEMICOLONS}".encode(),
    "tabs in utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "thousands": SEMICOLONS.replace("1200", "1.200").encode(),
    "quoted thousands": CLEAN.replace("1200", '"1,200"').encode(),
    "empty rows": ("\n" + CLEAN.replace("\n", "\n,,\n\n")).encode(),
    "title": f'"Fish" of the lake, 2024\n\n{CLEAN}'.encode(),
    "padded title": f"Fish;;\nExported;today;\n;;\n{SEMICOLONS}".encode(),
    "label of a group of columns": f",,Place\n{CLEAN}".encode(),
    "header's case": CLEAN.replace("length,weight", "LENGTH, Weight ").encode(),
    "trailing delimiter": CLEAN.replace("\n", ",\n").encode(),
    "aligned": CLEAN.replace("1.5,", '"1.5"  ,  ').encode(),
    "decomposed accents": CLEAN.replace("ü", "u\u0308").encode(),
    "joined files": CLEAN.replace("\n3", "\n\ufefflength,weight,city\n3").encode(),
    "fenced": f"```csv\n{CLEAN}```\n".encode(),
    "full-width digits": CLEAN.replace("1.5", "\uff11\uff0e\uff15").encode(),
    "savetxt": f"# {CLEAN}# the end\n".encode(),
}


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "fish.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_csv(path, **options)

    return read


@pytest.mark.parametrize("columns", [(), ["city"]])
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.filterwarnings("ignore:.*only empty cells", "ignore:.*read as UTF-16")
def test_variants_read_like_the_clean_file(read, variant, columns):
    table = read(VARIANTS[variant], columns=columns)
    assert [name.lower() for name in table.columns] == ["length", "weight", "city"]
    assert table.numbers("length").tolist() == [1.5, -0.25, 3]
    assert table.numbers("weight").tolist() == [1200, 30.5, 7]
    assert table.text("city") == ["Zürich", "Köln", "São Paulo"]


def test_windows_text_is_read_with_a_warning(read):
    with pytest.warns(NetBuilderWarning, match="Windows-1252"):
        assert read(CLEAN.encode("cp1252")).text("city")[0] == "Zürich"
    assert read("a,b\n1,Łódź\n".encode("cp1250"), encoding="cp1250").text("b") == ["Łódź"]


@pytest.mark.parametrize("rows", [1, 100_000])
def test_one_accent_at_the_end_of_a_file_decides_its_encoding(read, rows):
    text = "number,city\n" + "1,London\n" * rows + "2,Zürich\n"
    assert read(text.encode()).text("city")[-1] == "Zürich"
    with pytest.warns(NetBuilderWarning, match="Windows-1252"):
        assert read(text.encode("cp1252")).text("city")[-1] == "Zürich"
    with pytest.raises(DataError, match="not valid utf-8"):
        read(text.encode("cp1252"), encoding="utf-8")


def test_a_file_without_a_header_keeps_its_first_row(read):
    with pytest.warns(NetBuilderWarning, match="line 1 looks like data"):
        assert read("1.5,a\n2.5,b\n").numbers("column1").tolist() == [1.5, 2.5]
    assert read("a,x\nb,y\n", header=False).text("column2") == ["x", "y"]
    assert read("400,410\n1,2\n", header=True).columns == ("400", "410")
    assert read("0,1\n5,2\n0,1\n").text("0") == ["5", "0"]


@pytest.mark.filterwarnings("ignore:.*looks like data")
@pytest.mark.parametrize("header", [None, False])
@pytest.mark.parametrize("top", ["1.5,2,", "1.5,,", "1.5,NA,7", "1.5,,\n1.5,2,", "Title\n1.5,?,"])
def test_gaps_in_the_first_rows_of_data_do_not_make_them_a_header_or_a_title(read, top, header):
    table = read(f"{top}\n3,4,5\n6,7,8\n9,1,2\n", header=header)
    assert table.numbers("column1").tolist() == [1.5] * top.count("1.5") + [3, 6, 9]


def test_a_short_first_row_of_data_is_refused(read):
    with pytest.raises(DataError, match="line 2 has 3 cells, but line 1 has 2"):
        read("1.5,2\n3,4,5\n6,7,8\n", header=False)


@pytest.mark.parametrize("header", [None, True])
@pytest.mark.parametrize(
    ("text", "name"),
    [
        (",a\n0,5\n1,6\n", "a"),
        (",a\nx,5\ny,6\n", "a"),
        (",,a,b\nx,x,5,1\nx,y,6,1\n", "a"),
        ("a,b,\n5,2,3\n6,2,3\n", "a"),
        (",0,1\n0,5,2\n1,6,2\n", "0"),
    ],
)
def test_a_header_with_unnamed_columns_is_no_title(read, text, name, header):
    assert read(text, header=header).text(name) == ["5", "6"]


def test_text_under_an_unnamed_index_keeps_its_header(read):
    assert read(",a\nx,cat\ny,dog\n").text("a") == ["cat", "dog"]


def test_an_empty_cell_of_the_only_column_is_not_skipped_in_silence(read):
    with pytest.warns(NetBuilderWarning, match="line 5 is empty"):
        assert read('a\n"x\ny"\nz\n\nw\n\n').text("a") == ["x\ny", "z", "w"]


@pytest.mark.parametrize("text", [",b,y\n0,a,y\n1,n,n\n", "y,\ny,1\nn,2\n", "Target,y\na,b,y\nq,r,y\ns,t,n\n"])
def test_a_value_or_a_title_that_equals_an_expected_name_is_no_header(read, text):
    assert read(text, columns=["y"]).text("y") == ["y", "n"]


@pytest.mark.parametrize("text", ["a;b\n1,234;1\n2,500;2\n", "a\n1,234\n2,5\n", "a,b\n1.234,1\n2.500,2\n"])
def test_the_delimiter_tells_the_decimal_mark_where_no_cell_does(read, text):
    assert read(text).numbers("a").tolist() == [1.234, 2.5]


def test_lines_count_titles_gaps_and_breaks_within_cells(read):
    assert read('Title\n\na,b\n1,"x\ny"\n\n2,z\n').lines == [4, 7]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("a,b\n", "no rows"),
        ("a,b,c\n1,2,3\n4,5\n6,7,8\n", "line 3 has 2 cells, but line 1 has 3"),
        ("a,b\n1,2\n1,5,2\n3,4\n", "line 3 has 3 cells"),
        ("a,b\n1,5,2,5\n3,5,4,5\n", "line 2 has 4 cells"),
        ('a,b\n1,x\n2,"y\n3,z\n', "line 3: a quote is not closed"),
        ("a,a\n1,2\n", "2 columns are named 'a'"),
        ("a,b\n1,2\nten,3\n", "line 3, column 'a': 'ten' is not a number"),
        ("a,b\n1,2\n1e999,3\n", "line 3, column 'a': '1e999' is infinite"),
        ("a;b\n1.5;2\n2,5;3\n", "line 3, column 'a': '2,5'"),
        ('a,b\n"1,234",2\n', "line 2, column 'a': '1,234' may have a decimal mark"),
        ("a;b\n1.234;2\n", "line 2, column 'a': '1.234' may have a decimal mark"),
        (b"a,b\n1,\x81\x8d\x90", "not text in an encoding that can be told"),
        ("a,b\n1,2\n3,\0\n", "line 3: there is a NUL"),
        (b"PK\x03\x04rest", "workbook"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], "cut short"),
        ("alpha,b\n1,2\n", "no column 'a'"),
    ],
)
def test_faults_name_the_file_the_line_and_the_cause(read, content, message):
    with pytest.raises(DataError, match=rf"fish\.csv.*{message}"):
        read(content).numbers("a")


def test_the_decimal_option_settles_an_ambiguity(read):
    assert [read("a;b\n1.234;2\n", decimal=mark).numbers("a")[0] for mark in ".,"] == [1.234, 1234]


@pytest.mark.parametrize("option", [{"delimiter": "::"}, {"decimal": "x"}, {"encoding": "klingon"}, {"header": 2}])
def test_bad_options_are_refused_by_name(read, option):
    with pytest.raises(ArgumentError, match=next(iter(option))):
        read(CLEAN, **option)


@pytest.mark.parametrize(
    ("reader", "kind"),
    [
        (read_csv, DataError),
        (read_array, DataError),
        (netbuilder.load, CheckpointError),
        (config.load, config.ConfigError),
        (read_net, DatabaseError),
    ],
)
def test_a_missing_file_is_one_error_whichever_reader_misses_it(tmp_path, reader, kind):
    with pytest.raises(MissingFileError, match="absent") as caught:
        reader(tmp_path / "absent")
    assert isinstance(caught.value, kind) and isinstance(caught.value, FileNotFoundError)


@pytest.mark.parametrize(
    ("cell", "value"),
    [("$1,234.50", 1234.5), ("(12)", -12), ("45%", 0.45), ("\u22123", -3), ("1\xa0000", 1000), ("1_0", None)],
)
def test_numbers_as_people_write_them(cell, value):
    assert parse_number(cell, ".") == value


@settings(derandomize=True, max_examples=40, deadline=None)
@given(values=st.lists(st.floats(allow_nan=False, allow_infinity=False), max_size=6), mark=st.sampled_from(".,"))
def test_any_float_survives_either_decimal_mark(tmp_path_factory, values, mark):
    path = tmp_path_factory.getbasetemp() / "floats.csv"
    path.write_text("x;y\n" + "".join(f"{value!r};a\n".replace(".", mark) for value in [0.5, *values]))
    assert read_csv(path).numbers("x").tolist() == [0.5, *values]


@settings(derandomize=True, max_examples=150, deadline=None)
@given(text=st.text('ab1.,;" \n\t#', max_size=30))
def test_any_text_gives_a_table_or_our_error(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "noise.csv"
    path.write_text(text)
    try:
        table = read_csv(path, header=True)
    except DataError as error:
        assert "noise.csv" in str(error)
    else:
        assert {len(table.text(name)) for name in table.columns} == {len(table)}


def test_written_text_cannot_be_a_formula_and_reads_back(tmp_path):
    texts = ["=1+1", "+SUM(A1)", "-2+3", "@x", "'=1", 'a,"b"', "-1"]
    path = tmp_path / "out.csv"
    write_csv(path, ["=name", "value"], [(text, np.float32(-1.5)) for text in texts])
    written = list(csv.reader(io.StringIO(path.read_text())))
    assert [row[0] for row in written] == ["'=name", "'=1+1", "'+SUM(A1)", "'-2+3", "'@x", "''=1", 'a,"b"', "-1"]
    assert written[1][1] == "-1.5"
    assert read_csv(path).text("=name") == texts


def test_a_carriage_return_cannot_start_a_new_cell():
    stream = io.StringIO()
    write_csv(stream, ["a"], [["x\r=1"]])
    assert stream.getvalue() == 'a\n"x\r=1"\n'


def test_a_failed_write_keeps_the_old_file(tmp_path):
    path = tmp_path / "out.csv"
    path.write_text("old")
    with pytest.raises(ZeroDivisionError):
        write_csv(path, ["a"], ([1 / divisor] for divisor in (1, 0)))
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]

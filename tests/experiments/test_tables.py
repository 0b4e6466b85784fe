import csv
import io
from datetime import datetime

import numpy as np
import openpyxl
import pandas as pd
import pytest

import dubio
from dubio.experiments.tables.options import ReadOptions
from dubio.experiments.tables.reading import read_cells, typed_table
from dubio.experiments.tables.writing import to_csv


def read_table(path, needed, options=None, **more):
    options = options or ReadOptions()
    return typed_table(read_cells(path, needed, options), path, needed, options, **more)


CLEAN = "temp,solvent,dry,day,yield\n20.5,water,true,2024-01-31,1200\n-3,éther,false,2024-02-01,\n"
NAMES = ["temp", "solvent", "dry", "day", "yield"]
EXPECTED = [[20.5, "water", True, datetime(2024, 1, 31), 1200], [-3, "éther", False, datetime(2024, 2, 1), None]]


@pytest.fixture
def read(tmp_path):
    def read(contents, needed=NAMES, **options):
        path = tmp_path / "runs [1].csv"
        path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        return read_table(path, needed, ReadOptions(**options))

    return read


def cells(table):
    return table.astype(object).where(table.notna(), None).to_numpy().tolist()


def dated(first, second):
    return CLEAN.replace("2024-01-31", first).replace("2024-02-01", second)


SAVED = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 1),
    "empty rows": CLEAN.replace("\n", "\n\n  \n,,,,\n"),
    "title": "Yield, by day, for 2024\n\n" + CLEAN.replace(",", ";"),
    "title that is the name": "Yield,,,,\n" + CLEAN,
    "wordy title": "Notes on yield, by day, lab, lot, run, operator, year\n" + CLEAN.replace(",", ";"),
    "title that starts with the name": "Yield, 2024\n" + CLEAN,
    "spaces": CLEAN.replace(",", " , "),
    "quotes": "\n".join(", ".join(f'"{cell}"' for cell in line.split(",")) for line in CLEAN.splitlines()),
    "case": CLEAN.replace("yield", "YIELD").replace("true", "TRUE"),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "short row": CLEAN.replace(",\n", "\n"),
    "n/a": CLEAN.replace(",\n", ",n/a\n"),
    "totals": CLEAN + "Total,,,,1200\n",
    "typography": CLEAN.replace("-3", "\u22123").replace("é", "e\u0301").replace("1200", "1\xa0200"),
    "day first": dated("31/01/2024", "01/02/2024"),
    "month first": dated("1/31/24", "2/1/24"),
    "dots": dated("31.01.2024", "01.02.2024"),
    "month names": dated("31 Jan 2024", '"February 1, 2024"'),
    "offsets": dated("2024-01-31T00:00:00Z", "2024-02-01 05:30+05:30"),
}


@pytest.mark.parametrize("needed", [NAMES, ["yield"]])
@pytest.mark.parametrize("how", SAVED)
def test_a_file_as_people_save_it_reads_as_the_clean_one(read, how, needed):
    table = read(SAVED[how], needed)
    assert list(table.columns) == NAMES
    assert cells(table) == EXPECTED


AMBIGUOUS = [
    (CLEAN.replace(",", ";").replace(".", ","), "row 2, column 'temp'.*--decimal-comma", {"decimal_comma": True}),
    (CLEAN.replace("1200", '"1,200"'), "row 2, column 'yield'.*--thousands", {"thousands": ","}),
    (CLEAN.encode("cp1252"), "row 3 is not utf-8.*--encoding", {"encoding": "cp1252"}),
    (CLEAN.encode("utf-16"), "row 1 is not utf-8.*--encoding", {"encoding": "utf-16"}),
    ("Runs\n\n" + CLEAN.replace(",\n", ",lost\n"), "row 5, column 'yield': 'lost'.*--blank", {"blank": ["lost"]}),
    (CLEAN.replace(",", ":"), "no column", {"separator": ":"}),
]


@pytest.mark.parametrize(("contents", "message", "options"), AMBIGUOUS)
def test_a_doubt_names_its_place_and_the_option_that_settles_it(read, contents, message, options):
    with pytest.raises(dubio.InputError, match=message):
        read(contents)
    assert cells(read(contents, **options)) == EXPECTED


def test_one_column_with_decimal_commas(read):
    with pytest.raises(dubio.InputError, match="--decimal-comma"):
        read("yield\n1,5\n2\n", ["yield"])
    assert cells(read("yield\n1,5\n2\n", ["yield"], decimal_comma=True)) == [[1.5], [2]]


def test_the_order_of_day_and_month_is_never_guessed(read):
    with pytest.raises(dubio.InputError, match=r"row 2, column 'day'.*--day-first"):
        read("day\n01/02/2024\n", ["day"])
    assert cells(read("day\n01/02/2024\n", ["day"], day_first=True)) == [[datetime(2024, 2, 1)]]
    assert cells(read("day\n01/02/2024\n", ["day"], day_first=False)) == [[datetime(2024, 1, 2)]]
    with pytest.raises(dubio.InputError, match=r"row 3.*does not have its day first"):
        read("day\n31/01/2024\n01/31/2024\n", ["day"])


@pytest.mark.parametrize(
    "column",
    [["12 g", "1 kg"], ["12kg", "13kg"], ["$1", "$2"], ["5%", "6%"], ["<0.1", "3"], ["1", "2", *["failed"] * 9]],
)
def test_numbers_become_labels_only_on_request(read, column):
    contents = "\n".join(["mass", *column])
    with pytest.raises(dubio.InputError, match="--text"):
        read(contents, ["mass"])
    assert list(read(contents, ["mass"], text=["mass"]).mass) == column


@pytest.mark.parametrize(
    "column", [["1a", "1b", "2a"], ["NA", "EU", "None"], ["2-propanol", "1-butanol"], ["1_1", "1_2"]]
)
def test_labels_stay_labels(read, column):
    assert list(read("\n".join(["yield", *column]), ["yield"])["yield"]) == column


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("", "it is empty"),
        ("a,yeild\n1,2\n", "no column 'yield'; did you mean 'yeild'"),
        ("a,yield\n1,5,2\n", "row 2 has 3 cells"),
        ("a,a,yield\n1,2,3\n", "more than one column named 'a'"),
        ('a,yield\n1,2\n"x,3\ny,4\n', "row 3 .*quotation mark"),
    ],
)
def test_a_broken_file_is_refused(read, contents, message):
    with pytest.raises(dubio.InputError, match=message):
        read(contents, ["yield"])


def test_workbooks_and_parquet_read_as_the_text_does(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me"])
    sheet = book.create_sheet("runs")
    for row in [["Title"], [], NAMES, *EXPECTED]:
        sheet.append([None, *row])
    book.save(tmp_path / "runs.XLSX")
    table = read_table(tmp_path / "runs.XLSX", ["yield"], ReadOptions(decimal_comma=True))
    assert (cells(table), list(table.index)) == (EXPECTED, [4, 5])
    pd.DataFrame(EXPECTED, columns=NAMES).to_parquet(tmp_path / "runs.parquet")
    assert cells(read_table(tmp_path / "runs.parquet", ["yield"])) == EXPECTED


def test_written_text_cannot_run_and_reads_back(read):
    labels = ["=1+1", "@SUM(A1)", "+x", "-", "a,b"]
    text = to_csv(pd.DataFrame({"=name": labels, "y": [-1.5, np.nan, 0.1, 2, 3]}))
    rows = list(csv.reader(io.StringIO(text)))
    assert [row[0] for row in rows] == ["'=name", "'=1+1", "'@SUM(A1)", "'+x", "'-", "a,b"]
    assert [row[1] for row in rows[1:4]] == ["-1.5", "", "0.1"]
    assert list(read(text, ["=name"])["=name"]) == labels


def test_a_row_of_totals_is_left_out_though_a_footnote_follows(read):
    table = read("store,area\na,1\nb,2\nTotal,3\n\nSource: head office\n", ["area"])
    assert table["area"].dropna().tolist() == [1, 2]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["25/03/55", "26/03/56"], "1955 or 2055"),
        (["900g", "1.2kg", "750g"], "not a number"),
        (["USD 12", "USD 15.5"], "not a number"),
    ],
)
def test_what_would_silently_become_something_else_is_refused(read, values, message):
    with pytest.raises(dubio.InputError, match=message):
        read("a,b\n" + "".join(f"{value},1\n" for value in values), ["a", "b"])


def test_a_parquet_index_that_is_also_a_column_is_read_once(tmp_path):
    pd.DataFrame({"id": [5, 7], "y": [1.5, 2.5]}).set_index("id", drop=False).to_parquet(tmp_path / "t.parquet")
    assert cells(read_table(tmp_path / "t.parquet", ["y"], ReadOptions())) == [[5, 1.5], [7, 2.5]]

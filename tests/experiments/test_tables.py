import csv
import gzip
import io
import lzma
import re
import subprocess
import sys
import zipfile
from datetime import datetime

import numpy as np
import openpyxl
import pandas as pd
import pytest

import dubio
from dubio.core.progress import note
from dubio.experiments.tables import formats
from dubio.experiments.tables.options import ReadOptions
from dubio.experiments.tables.reading import read_cells, typed_table
from dubio.experiments.tables.writing import to_csv


def read_table(path, needed, options=None, **more):
    options = options or ReadOptions()
    note.cache_clear()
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
    "UTF-16 with its mark": CLEAN.replace(",", "\t").encode("utf-16"),
    "big-endian UTF-16": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "spaces between cells": CLEAN.replace(",\n", ",NA\n").replace(",", "   ").replace("\n", " \n "),
    "R's write.table": '"temp" "solvent" "dry" "day" "yield"\n"a" 20.5 "water" TRUE 2024-01-31 1200\n'
    '"b" -3 "éther" FALSE 2024-02-01 NA\n',
    "R's row numbers": CLEAN.replace(",", "\t").replace("\n2", "\n1\t2").replace("\n-", "\n2\t-"),
    "units in the cells": CLEAN.replace("20.5", "20.5 °C").replace("-3,", "-3°C,").replace("1200", "$1200"),
    "a row of units": CLEAN.replace("\n", "\n°C,,-,,mg/m3\n", 1),
    "a row of no units": CLEAN.replace("\n", "\n-,,,,-\n", 1),
    "footnotes": CLEAN + "\nSource: head office\nprovisional\n",
    "a code fence": f"```csv\n{CLEAN}```\n",
    "units in brackets": CLEAN.replace("\n", "\n[K],[name],,,[widgets]\n", 1),
    "a note beside a row": CLEAN.replace("1200", "1200,,ask Ann"),
    "a note beside the header": CLEAN.replace("yield", "yield,,,Ask Ann"),
    "the header twice": CLEAN.replace("\n-3", "\n" + ",".join(NAMES) + "\n-3"),
    "day first": dated("31/01/2024", "01/02/2024"),
    "month first": dated("1/31/24", "2/1/24"),
    "dots": dated("31.01.2024", "01.02.2024"),
    "month names": dated("31 Jan 2024", '"February 1, 2024"'),
    "offsets": dated("2024-01-31T00:00:00Z", "2024-02-01 05:30+05:30"),
}


@pytest.mark.parametrize(("needed", "chunk"), [(NAMES, 10), (["yield"], formats.CHUNK_CELLS)])
@pytest.mark.parametrize("how", SAVED)
def test_a_file_as_people_save_it_reads_as_the_clean_one(read, monkeypatch, how, needed, chunk):
    monkeypatch.setattr(formats, "CHUNK_CELLS", chunk)
    table = read(SAVED[how], needed)
    assert list(table.columns) == NAMES
    assert cells(table) == EXPECTED


AMBIGUOUS = [
    (CLEAN.replace(",", ";").replace(".", ","), "row 2, column 'temp'.*--decimal-comma", {"decimal_comma": True}),
    (CLEAN.replace("1200", '"1,200"'), "row 2, column 'yield'.*--thousands", {"thousands": ","}),
    (CLEAN.encode("cp1252"), "row 3 is not utf-8.*--encoding", {"encoding": "cp1252"}),
    (CLEAN.replace(",", ";").replace(".", ",").replace("1200", "1.200"), "--decimal-comma", {"thousands": "."}),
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
    [["12 g", "1 kg"], ["$1", "€2"], ["5%", "0.06"], ["5", "6%"], ["<0.1", "3"], ["1", "2", *["failed"] * 9]],
)
def test_numbers_become_labels_only_on_request(read, column):
    contents = "\n".join(["mass", *column])
    with pytest.raises(dubio.InputError, match="--text"):
        read(contents, ["mass"])
    assert list(read(contents, ["mass"], text=["mass"]).mass) == column


@pytest.mark.parametrize(
    "column",
    [
        ["1a", "1b", "2a"],
        ["NA", "EU", "None"],
        ["2-propanol", "1-butanol"],
        ["1_1", "1_2"],
        ["10x10", "20x10"],
        ["1st", "2nd"],
    ],
)
def test_labels_stay_labels(read, column):
    assert list(read("\n".join(["yield", *column]), ["yield"])["yield"]) == column


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("", "it is empty"),
        ("a,yeild\n1,2\n", "no column 'yield'; did you mean 'yeild'"),
        ("a,yield\n1,5,2\n", "row 2 has 3 cells"),
        ("a,yield\n1,5,2\n2,6,3\n", "row 2 has 3 cells"),
        ("run\tyield\n1\t5\tok\n2\t6\tok\n", "row 2 has 3 cells.*R's row names"),
        ('yield\tnote\n1\t"bubbles\n2\n3\t"cloudy\n', "quotation mark in row 2 makes one cell of the next 3"),
        (gzip.compress(b"yield\n1\n"), "it is compressed"),
        (b"yield\n" + b"1\n" * 9000 + b"\xe9\n", "row 9002 is not utf-8"),
        ("a,a,yield\n1,2,3\n", "more than one column named 'a'"),
        ('a,yield\n1,2\n"x,3\ny,4\n', "row 3 .*quotation mark"),
    ],
    ids=lambda value: repr(value[:20]) if isinstance(value, str) else "bytes",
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
        (["USD 12", "EUR 15.5"], "not a number"),
    ],
)
def test_what_would_silently_become_something_else_is_refused(read, values, message):
    with pytest.raises(dubio.InputError, match=message):
        read("a,b\n" + "".join(f"{value},1\n" for value in values), ["a", "b"])


def test_a_parquet_index_that_is_also_a_column_is_read_once(tmp_path):
    pd.DataFrame({"id": [5, 7], "y": [1.5, 2.5]}).set_index("id", drop=False).to_parquet(tmp_path / "t.parquet")
    assert cells(read_table(tmp_path / "t.parquet", ["y"], ReadOptions())) == [[5, 1.5], [7, 2.5]]


@pytest.mark.parametrize(("suffix", "pack"), [("gz", gzip.compress), ("xz", lzma.compress)])
def test_a_compressed_file_is_read_unless_it_is_cut_short(tmp_path, suffix, pack):
    (path := tmp_path / f"runs.csv.{suffix}").write_bytes(pack(CLEAN.encode()))
    assert cells(read_table(path, NAMES)) == EXPECTED
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(dubio.InputError, match="cut short"):
        read_table(path, NAMES)


@pytest.mark.parametrize(
    ("spelled", "unit"),
    [("{}%", "%"), ("${}", "$"), ("{} °C", "°C"), ("{} mg/m3", "mg/m3"), ("{}kg", "kg"), ("USD {}", "USD")],
)
def test_a_column_in_one_unit_is_numbers(read, capsys, spelled, unit):
    contents = "\n".join(["a;b", *(f"{spelled.format(value)};1" for value in ("43.5", "-2", "1e3")), "NA;1"])
    assert cells(read(contents, ["a"])[["a"]]) == [[43.5], [-2], [1000], [None]]
    assert f"'a' is read as numbers in {unit}\n" in capsys.readouterr().err
    assert read(contents, ["a"], text=["a"]).a.iloc[0] == spelled.format("43.5")


def test_units_go_together_with_the_other_spellings(read, capsys):
    assert cells(read('a\n"-$2,543.50"\n$7\n', ["a"], thousands=",")) == [[-2543.5], [7]]
    assert cells(read("a;b\n1,5 €;1 day\n2 €;3 days\n", ["a"], decimal_comma=True)) == [[1.5, 1], [2, 3]]
    with pytest.raises(dubio.InputError, match=r"row 4, column 'a': 'lost' is not a number.*--blank"):
        read("a\n1 g\n2 g\nlost\n", ["a"])
    assert list(read("a\n10 mg/m3\n2 ug/m3\n", ["a"]).a) == ["10 mg/m3", "2 ug/m3"]
    assert "not all of it is in one unit" in capsys.readouterr().err


@pytest.mark.parametrize("first", ["A,failed,failed", "A,n.d.,5", "B,%,g"])
def test_a_first_run_without_a_result_is_no_row_of_units(read, first):
    with pytest.raises(dubio.InputError, match="row 2, column 'yield'"):
        read(f"catalyst,yield,waste\n{first}\nB,1,2\nC,3,4\n", ["yield"])


def test_a_last_row_with_only_its_name_is_no_footnote_and_serial_dates_are_pointed_out(read, capsys):
    assert list(read("id,day,yield\nS1,45400,2\nS2,,\n* not yet checked\n", ["yield"]).id) == ["S1", "S2"]
    assert "'day' counts as numbers" in capsys.readouterr().err


def test_a_point_that_may_group_thousands_is_not_guessed(read, capsys):
    contents = "rpm;yield\n400;31\n800;40\n1.200;52\n1.600;47\n"
    with pytest.raises(dubio.InputError, match=r"row 4, column 'rpm': '1.200' could be 1.2 or 1200.*--thousands"):
        read(contents, ["yield"])
    assert list(read(contents, ["yield"], thousands=".").rpm) == [400, 800, 1200, 1600]
    assert list(read(contents, ["yield"], thousands=",").rpm) == [400, 800, 1.2, 1.6]
    for clear in ("rpm;yield\n0.400;31\n1.200;52\n", "rpm,yield\n1.400,31\n1.200,52\n", "rpm;yield\n1.200;5.2\n"):
        read(clear, ["yield"])
    assert capsys.readouterr().err == ""
    for doubtful in (contents.replace(";", "\t"), contents.replace("31", "31.5"), "rpm;yield\n1.250;3\n1.600;4\n"):
        assert read(doubtful, ["yield"]).rpm.iloc[-1] == 1.6
        assert "--thousands" in capsys.readouterr().err


@pytest.mark.parametrize("marks", [('"bubbles', '"cloudy'), ('"', '"'), ('"bubbles', 'a 5"')])
@pytest.mark.parametrize("row", ["{}\t{}\tx", "{}\t{}", "{},{}"])
def test_stray_quotation_marks_swallow_no_rows(read, capsys, marks, row):
    notes = ["ok", marks[0], "ok", "ok", marks[1], "ok"]
    table = read("\n".join([row.format("yield", "note"), *map(row.format, range(6), notes)]), ["yield"])
    assert (list(table["yield"]), list(table.note), list(table.index)) == ([*range(6)], notes, [*range(2, 8)])
    assert "rows 3 and 6" in capsys.readouterr().err


def test_a_cell_of_several_lines_stays_one(read):
    table = read('yield,note\n1,"dull, wet\nthen clear, dry"\n2,"a ""b""\nc" \n', ["yield"])
    assert cells(table) == [[1, "dull, wet then clear, dry"], [2, 'a "b" c']]


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_a_second_sheet_with_the_same_columns_is_named(tmp_path, capsys):
    path = workbook(tmp_path / "t.xlsx", May=[["a", "y"], [1, 2]], notes=[["Ann"]], June=[["Runs"], ["y", "a"], [4, 3]])
    assert cells(read_table(path, ["y"])) == [[1, 2]]
    assert re.search("warning.*'May', 'June'.*--sheet", capsys.readouterr().err)
    assert cells(read_table(path, ["y"], ReadOptions(sheet="june"))) == [[4, 3]]
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("notes", [{"C3": "?"}, {"E9": "ask Ann"}, {"D1": "Notes", "D2": "best", "E2": 7, "D12": "x"}])
def test_notes_beside_a_sheets_table_are_left_out(tmp_path, capsys, notes):
    rows = [[row, row % 3] for row in range(6)]
    book = openpyxl.load_workbook(path := workbook(tmp_path / "t.xlsx", runs=[["a", "y"], *rows]))
    for cell, text in notes.items():
        book.active[cell] = text
    book.save(path)
    assert cells(read_table(path, ["y"])) == rows
    assert "left out" in capsys.readouterr().err


def test_formulas_are_read_as_their_saved_values_and_need_them(tmp_path, capsys):
    path = workbook(
        tmp_path / "t.xlsx", runs=[["a", "y", "z"], [1, 5], [2, "=A3*7", "=1"], [3, '=""'], ["Total", "=SUM(B2:B4)"]]
    )
    with pytest.raises(dubio.InputError, match="row 3, column 'z' has a formula that was never calculated"):
        read_table(path, ["z"])
    assert list(read_table(path, ["y"]).a) == [1, 2, 3]
    assert "row 3, column 'y' has a formula that was never calculated" in capsys.readouterr().err
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(saved := tmp_path / "saved.xlsx", "w") as copy:
        for name in source.namelist():
            xml = re.sub(rb"(A3\*7</f>)<v ?/>", rb"\1<v>14</v>", source.read(name).replace(b"<v></v>", b"<v/>"))
            copy.writestr(name, xml.replace(b'r="B4"', b'r="B4" t="str"'))
    assert cells(read_table(saved, ["y"])[["a", "y"]]) == [[1, 5], [2, 14], [3, None]]


def test_a_period_in_parquet_is_a_date_in_a_fresh_process(tmp_path):
    pd.DataFrame({"month": pd.period_range("2024-06", periods=1, freq="M")}).to_parquet(tmp_path / "t.parquet")
    script = (
        "import pathlib, dubio.experiments.tables.formats as f; print(*f.parquet_chunks(pathlib.Path('t.parquet')))"
    )
    assert "2024-06" in subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)


def test_a_named_index_of_parquet_is_a_column_in_every_chunk(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "CHUNK_CELLS", 2)
    pd.DataFrame({"y": [1.5, 9, 4]}, pd.RangeIndex(10, 16, 2, name="t")).to_parquet(tmp_path / "t.parquet")
    assert cells(read_table(tmp_path / "t.parquet", ["y"])) == [[10, 1.5], [12, 9], [14, 4]]


@pytest.mark.parametrize(("extra", "warns"), [([4.2, 6.1], True), (["redo"], False), ([None, 4.2], False)])
def test_a_workbooks_row_that_runs_past_the_header_gets_a_warning(tmp_path, capsys, extra, warns):
    book = openpyxl.Workbook()
    for row in (["temp", "yield"], [20, 3.5], [40, 4.5], [60, 5.1, *extra]):
        book.active.append(row)
    book.save(path := tmp_path / "runs.xlsx")
    assert read_table(path, ["yield"])["yield"].tolist() == [3.5, 4.5, 5.1]
    assert ("last named column, in row 4;" in capsys.readouterr().err) == warns

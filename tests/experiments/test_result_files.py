import errno
import io
import os
import stat
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch

import dubio
from dubio import models
from dubio.core.files import write_whole
from dubio.core.progress import note
from dubio.experiments import cli
from dubio.experiments.commands.predict import predicting
from dubio.experiments.tables import formats, writing
from tests.checks import check_close

RNG = np.random.default_rng(0)
RUNS = pd.DataFrame(
    {
        "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(RNG.integers(0, 12, 60), "D"),
        "solvent": RNG.choice(["water", "=oil"], 60),
        "temp": RNG.uniform(20, 80, 60).round(1),
    }
)
YIELD = (RUNS.temp / 2 + RUNS.day.dt.day + RNG.normal(size=60)).round(1).rename("yield")
FIT = "fit runs.csv --target yield --model linear_regression --folds 0"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command, with tables read in chunks of a few rows, and returns its output and its messages."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(formats, "CHUNK_CELLS", 50)
    RUNS.join(YIELD).to_csv("runs.csv", index=False)
    dubio.fit(models.LinearRegression(), RUNS, YIELD).save("model")

    def run(command, code=0):
        note.cache_clear()
        monkeypatch.setattr(sys, "argv", ["dubio", *command.split()])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        out, err = capsys.readouterr()
        assert stop.value.code == code, err
        return out, err

    return run


def test_chunks_give_what_the_whole_table_gives(run, monkeypatch):
    # Only the last date shows that the day comes first, and only the far rows' count spans chunks.
    new = RUNS.assign(temp=RUNS.temp.mask(RUNS.index % 7 == 0, 900))
    new.loc[59, "day"] = pd.Timestamp("2024-01-13")
    new.assign(temp=new.temp.map("{} °C".format)).to_csv("new.csv", index=False, date_format="%d/%m/%Y")
    out, err = run("predict model new.csv --flag-outside")
    table, posterior = pd.read_csv(io.StringIO(out)), dubio.load("model")
    check_close(table.yield_mean, posterior.predict(new).mean)
    assert table.yield_outside.tolist() == posterior.outside(new).tolist()
    assert f"{table.yield_outside.sum()} rows far outside the training data (rows 2, 9, 16, 23, 30, 37 and" in err
    assert "1 row beyond the training dates (row 61)" in err
    monkeypatch.setattr(formats, "CHUNK_CELLS", 10**6)
    whole, messages = run("predict model new.csv --flag-outside")
    pd.testing.assert_frame_equal(pd.read_csv(io.StringIO(whole)), table, rtol=1e-12)
    assert messages == err


@pytest.mark.parametrize(
    ("column", "cells", "message"),
    [
        ("temp", ["1"] * 59 + ["hot"], "row 61, column 'temp': 'hot' is not a number"),
        ("temp", ["1"] * 48 + ["1 K"] * 12, "row 50, column 'temp': '1 K' is not a number without a unit"),
        ("temp", ["1 K"] * 48 + ["1"] * 12, "row 50, column 'temp': '1' is not a number in K"),
        ("temp", ["400"] * 48 + ["1.200"] * 12, "row 50, column 'temp': '1.200' could be 1.2 or 1200"),
        ("day", ["13/01/2024"] * 48 + ["01/13/2024"] * 12, "row 50, column 'day': '01/13/2024' does not have its day"),
        ("temp", ["1"] * 59 + [None], "row 61, column 'temp': the value is missing"),
        ("solvent", ["water"] * 59 + ["milk"], "row 61, column 'solvent': the category 'milk'"),
    ],
)
def test_a_fault_in_a_later_chunk_names_its_row_and_leaves_no_results(run, column, cells, message):
    RUNS.assign(id=1, **{column: cells}).to_csv("new.csv", index=False, sep=";")
    before = set(Path().iterdir())
    for option in ("", "--out p.parquet"):
        out, err = run(f"predict model new.csv {option}", code=2)
        assert (out, message in err, set(Path().iterdir())) == ("", True, before)


@pytest.mark.parametrize("source", ["new.csv", "new.xlsx", "new.parquet"])
def test_every_format_holds_the_same_results_and_text_stays_text(run, source):
    new = RUNS.assign(
        code=["7"] * 59 + ["007"], remark=[None] * 57 + ["=1+1", "#N/A", "é"], count=pd.array([*range(59), None])
    )
    with Path(source).open("wb") as file:
        writing.write_table([new], file, Path(source))
    expected = dubio.load("model").predict(RUNS).mean
    for name in ("p.xlsx", "p.parquet", "p.tsv", "p.csv.gz") * (1 + (source == "new.csv")):  # and replace them
        assert run(f"predict model {source} --out {name}")[0] == ""
    check_close(pd.read_csv("p.tsv", sep="\t").yield_mean, expected)
    check_close(pd.read_csv("p.csv.gz").yield_mean, expected)
    table = pd.read_parquet("p.parquet")
    check_close(table.yield_mean, expected)
    for name, column in new.items():
        assert table[name].dropna().tolist() == column.dropna().tolist()
    header, *rows = openpyxl.load_workbook("p.xlsx").active.iter_rows()
    assert [cell.value for cell in header] == list(table.columns)
    check_close([row[6].value for row in rows], expected)
    assert [[cell.value for cell in row[:6]] for row in rows] == new.astype(object).where(
        new.notna(), None
    ).to_numpy().tolist()
    assert {cell.data_type for row in rows for cell in row if isinstance(cell.value, str)} == {"s"}


def test_a_column_of_several_kinds_is_text_in_parquet_and_an_empty_table_has_its_header(run):
    RUNS.assign(solvent="water", remark=[1] * 58 + [datetime(2024, 1, 1), "x"], dose=[1] * 59 + [1.5]).to_excel(
        "new.xlsx", index=False
    )
    run("predict model new.xlsx --out p.parquet")
    table = pd.read_parquet("p.parquet")
    assert (table.remark.tolist()[-3:], table.dose.tolist()[-2:]) == (["1", "2024-01-01 00:00:00", "x"], [1, 1.5])
    RUNS[:0].to_csv("none.csv", index=False)
    assert run("predict model none.csv")[0] == "day,solvent,temp,yield_mean,yield_sd,yield_lower,yield_upper\n"


def test_more_rows_than_a_sheet_holds_are_refused(run, monkeypatch):
    monkeypatch.setattr(writing, "_SHEET_ROWS", 60)
    assert "write Parquet or CSV" in run("predict model runs.csv --out p.xlsx", code=2)[1]


def test_suggestions_are_replaced_only_until_someone_adds_to_them(run):
    RUNS.join(YIELD)[:3].to_csv("runs.csv", index=False)
    suggest = "suggest runs.csv --maximize yield --out next.xlsx"
    assert run(suggest)[0] == run(suggest)[0] == ""
    pd.read_excel("next.xlsx").assign(**{"yield": 5}).to_excel("next.xlsx", index=False)
    assert "next.xlsx exists" in run(suggest, code=2)[1]
    assert pd.read_excel("next.xlsx")["yield"].tolist() == [5]


@pytest.mark.parametrize("command", [f"{FIT} --out", f"{FIT} --out model --report", "predict model runs.csv --out"])
def test_no_other_file_is_replaced_and_links_and_modes_are_kept(run, command):
    (mine := Path("mine")).write_text("day,solvent,temp\n")
    (link := Path("link")).symlink_to(mine)
    for name in (mine, link):
        assert "exists, and" in run(f"{command} {name}", code=2)[1]
    assert mine.read_text() == "day,solvent,temp\n"
    mine.write_text("")
    mine.chmod(0o640)
    for name in (mine, link):
        run(f"{command} {name}")
        assert (link.is_symlink(), stat.S_IMODE(mine.stat().st_mode), mine.stat().st_size > 0) == (True, 0o640, True)


def test_pipes_are_read_and_written(run):
    expected = run("predict model runs.csv")[0]
    for name in ("in", "out"):
        os.mkfifo(name)
    with ThreadPoolExecutor() as pool:
        pool.submit(Path("in").write_bytes, Path("runs.csv").read_bytes())
        received = pool.submit(Path("out").read_text)
        run("predict model in --out out")
    assert (received.result(), Path("out").is_fifo()) == (expected, True)


def test_a_link_that_the_user_did_not_name_is_not_followed(tmp_path):
    (tmp_path / "mine").write_text("kept")
    (tmp_path / "results.csv").symlink_to("mine")
    write_whole(tmp_path / "results.csv", b"new", through_link=False)
    assert ((tmp_path / "mine").read_text(), (tmp_path / "results.csv").read_text()) == ("kept", "new")


@pytest.mark.parametrize("allocate", [np.empty, torch.empty])
def test_running_out_of_memory_takes_one_line(run, monkeypatch, allocate):
    monkeypatch.setattr(predicting, "encode", lambda *_: allocate(2**58))
    assert run("predict model runs.csv", code=1)[1].startswith("dubio: out of memory")


def test_a_full_standard_output_takes_one_line(run, monkeypatch):
    class Full(io.BytesIO):
        def write(self, _):
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", io.TextIOWrapper(Full()))
        err = run("predict model runs.csv", code=1)[1]
    assert err == "dubio: cannot write to standard output or the temporary folder: No space left on device\n"


def test_blank_inputs_and_unseen_labels_get_predictions_and_notes(run):
    run(f"{FIT} --out model")
    new = RUNS.copy()
    new.loc[[40, 59], "temp"], new.loc[[30, 59], "solvent"] = None, "milk"
    new.iloc[:, ::-1].to_csv("new.csv", index=False)
    err = run("predict model new.csv --out p.parquet")[1]
    table, expected = pd.read_parquet("p.parquet"), dubio.load("model").predict(new)
    check_close(table.yield_mean, expected.mean)
    check_close(table.yield_sd, expected.variance.sqrt())
    unseen = "solvent 'milk' was not in the training data"
    assert table.yield_note.dropna().to_dict() == {30: unseen, 40: "temp is blank", 59: f"{unseen}; temp is blank"}
    assert "2 rows with a blank input, in 'temp' (rows 42, 61)" in err
    assert "2 rows with an unseen label, such as 'milk' in 'solvent' (rows 32, 61)" in err
    assert "no prediction for 2 rows" in run("predict model new.csv --out p.parquet --skip-incomplete")[1]
    table = pd.read_parquet("p.parquet")
    assert (np.flatnonzero(table.yield_mean.isna()).tolist(), table.solvent.notna().all()) == ([40, 59], True)
    assert table.day.tolist() == new.day.tolist()


def test_a_label_that_is_often_blank_widens_the_interval_of_any_model(run):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"u": rng.normal(size=900), "k": rng.choice(["a", "b"], 900)})
    table["yield"] = table.u + 6 * (table.k == "b") + rng.normal(size=900)
    table[:600].assign(k=table.k.where(table.index >= 60)).to_csv("runs.csv", index=False)
    run(f"{FIT} --out model")
    low, high = dubio.load("model").predict(table[600:][["u", "k"]].assign(k=None)).interval(0.9)
    assert table["yield"][600:].between(low.numpy(), high.numpy()).mean() > 0.9 - 4 * (0.09 / 300) ** 0.5


def test_a_column_must_be_in_the_unit_that_it_had_in_training(run):
    def written(name, spelling):
        RUNS.join(YIELD).assign(temp=RUNS.temp.map(spelling.format)).to_csv(name, index=False)

    written("runs.csv", "{} °C")
    run(f"{FIT} --out model")
    written("new.csv", "{} °F")
    assert "is in °F, but was in °C" in run("predict model new.csv", code=2)[1]
    written("new.csv", "{}")
    assert "taken to be in °C" in run("predict model new.csv")[1]
    Path("new.csv").write_text("day,solvent,temp\n,,[K]\n2024-01-02,water,300\n")
    assert "is in K, but was in °C" in run("predict model new.csv", code=2)[1]


def test_postcodes_keep_their_zeros_and_money_in_brackets_is_negative(run):
    rows = [
        f"{['01067', '80331'][at % 2]},{['$3.50', '($2.50)'][at // 2 % 2]},{[3.5, -2.5][at // 2 % 2]}"
        for at in range(12)
    ]
    Path("runs.csv").write_text("\n".join(["zip,profit,yield", *rows]))
    assert "has '01067'; give --text" in run(f"{FIT} --out model")[1]
    run("predict model runs.csv --out found.parquet")
    found = pd.read_parquet("found.parquet")
    assert found.zip[:2].tolist() == ["01067", "80331"]
    assert found.profit.tolist() == found["yield"].tolist()

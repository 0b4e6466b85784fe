import itertools

import numpy as np
import pandas as pd
import pytest

from dubio.core.progress import note
from dubio.experiments.tables import formats
from dubio.experiments.tables.options import ReadOptions
from dubio.experiments.tables.reading import read_cells

RUNS = pd.DataFrame(
    {
        "sample": [f"S{row}" for row in range(12)],
        "temp": [20, 35, 50, 65, 80, 30, 45, 72, 58, 24, 77, 41],
        "rate": [1.25, 0.42, 2.91, 1.77, 0.86, 2.33, 1.08, 0.51, 2.64, 1.49, 1.93, 0.77],
        "yield": [31.2, 40.5, 44.1, 59.8, 63.3, 35.9, 47.4, 55.6, 52.7, 28.8, 66.1, 39.0],
    }
)
NUMBERS = RUNS.drop(columns="sample")


def summary(how, label=None, of=RUNS, **cells):
    row = of.select_dtypes("number").agg(how).round(2).to_dict() | ({"sample": label} if "sample" in of else {})
    return pd.DataFrame([row | cells], [-1])


def with_subtotals(table, size, *summaries):
    groups = [table[start : start + size] for start in range(0, len(table), size)]
    return [part for group in groups for part in (group, *(summary(*each, of=group) for each in summaries))]


NUMBERED = NUMBERS.assign(run=range(1, 13))
SUMMARIES = {
    "total and mean": [RUNS, summary("sum", "Total"), summary("mean", "Mean")],
    "German": [RUNS, summary("sum", "Summe"), summary("mean", "Mittelwert")],
    "a language without a word list": [RUNS, summary("sum", "Jumla"), summary("mean", "Wastani")],
    "mean alone": [RUNS, summary("mean", "Average:")],
    "statistics around the mean": [RUNS, summary("min", "Min"), summary("mean", "Mean"), summary("std", "SD")],
    "blank label": [RUNS, summary("sum")],
    "blank label and means": [RUNS, summary("mean")],
    "numbers alone": [NUMBERS, summary("sum", of=NUMBERS)],
    "numbers alone and means": [NUMBERS, summary("mean", of=NUMBERS)],
    "one cell": [NUMBERS, summary("sum", of=NUMBERS, temp=None, rate=None)],
    "sums and means in a row": [RUNS, summary("sum", temp=49.75)],
    "the word in a column of numbers": [NUMBERED, summary("mean", of=NUMBERED, run="Mean")],
    "the counter goes on": [NUMBERED, summary("sum", of=NUMBERED, run=13)],
    "out of date": [RUNS, summary("sum", "Total", of=RUNS[:-1])],
    "on top": [summary("sum", "Total"), RUNS],
    "on top without a word": [summary("sum", of=NUMBERS), NUMBERS],
    "subtotals": [*with_subtotals(RUNS, 4, ("sum", "Batch total")), summary("sum", "Grand Total")],
    "subtotals of one row": with_subtotals(RUNS, 11, ("sum", "Subtotal")),
    "means of groups": with_subtotals(RUNS, 3, ("mean", "mean"), ("std", "sd")),
    "means of groups with blank labels": with_subtotals(RUNS, 4, ("mean",)),
    "subtotals without a word": [*with_subtotals(NUMBERS, 3, ("sum",)), summary("sum", of=NUMBERS)],
    "nested": [
        *with_subtotals(RUNS[:6], 3, ("sum", "Subtotal")),
        summary("sum", "North total", of=RUNS[:6]),
        *with_subtotals(RUNS[6:], 3, ("sum", "Subtotal")),
        summary("sum", "South total", of=RUNS[6:]),
    ],
}


@pytest.fixture
def left_out(tmp_path):
    """The positions of the rows that reading drops."""

    def left_out(table, name="t.csv", **options):
        note.cache_clear()
        path = tmp_path / name
        if name == "t.csv":
            table.to_csv(path, index=False, sep=";", decimal="," if options.get("decimal_comma") else ".")
        else:
            (table.to_excel if name == "t.xlsx" else table.to_parquet)(path, index=False)
        kept = read_cells(path, ["yield"], ReadOptions(separator=";", **options)).index - 1 - (name != "t.parquet")
        return sorted(set(range(len(table))) - set(kept))

    return left_out


@pytest.mark.parametrize("chunk", [formats.CHUNK_CELLS, 36])
@pytest.mark.parametrize("how", SUMMARIES)
def test_rows_that_sum_or_average_others_are_left_out_with_a_note(left_out, capsys, monkeypatch, how, chunk):
    monkeypatch.setattr(formats, "CHUNK_CELLS", chunk)
    table = pd.concat(SUMMARIES[how])
    assert left_out(table) == (rows := np.flatnonzero(table.index < 0).tolist())
    assert f"left out row{'s' * (len(rows) > 1)} {rows[0] + 2}" in capsys.readouterr().err


def test_they_are_found_in_any_format_and_spelling_and_can_be_kept(left_out):
    table = pd.concat(SUMMARIES["a language without a word list"])
    assert left_out(table, "t.xlsx") == left_out(table, "t.parquet") == left_out(table, decimal_comma=True) == [12, 13]
    assert left_out(table.assign(temp=table.temp.map("${:,.2f}".format), rate=table.rate.map("{}%".format))) == [12, 13]
    assert left_out(table.replace({"rate": {1.25: "\uff11.\uff12\uff15"}})) == [12, 13]  # full-width digits
    assert left_out(pd.concat([RUNS, summary("mean", "Mean")]).map(lambda x: x if type(x) is str else f"{x}m²")) == [12]
    assert left_out(table, keep_totals=True) == []


@pytest.mark.parametrize("summaries", [[("mean", "Average")], [("sum", "Total")], [("mean", "Mean"), ("std", "SD")]])
@pytest.mark.parametrize("rows", [[3], [4], [11], [1, 4, 9], [4, 8], [3, 7]])
@pytest.mark.parametrize(
    ("column", "cell"), [("yield", "n.d."), ("yield", "N/A"), ("sample", "N-butanol"), ("remark", "out of range")]
)
def test_a_run_beside_a_summary_is_data_whatever_words_it_has(left_out, summaries, rows, column, cell):
    runs = RUNS.assign(remark="")
    runs.loc[rows, "yield"] = np.nan if column == "yield" else runs["yield"]
    table = pd.concat(with_subtotals(runs, 4, *summaries)).astype(object)
    table.loc[rows, column] = cell
    assert left_out(table, blank=["n.d."]) == np.flatnonzero(table.index == -1).tolist()


@pytest.mark.parametrize("rows", [[1], [3], [4], [1, 6, 10], [3, 4, 11]])
def test_a_person_called_max_is_told_from_the_maximum(left_out, rows):
    runs = RUNS.assign(sample=RUNS["sample"].mask(RUNS.index.isin(rows), "Max"))
    table = pd.concat(with_subtotals(runs, 4, ("min", "Min"), ("max", "Max"), ("mean", "Mean")))
    assert left_out(table) == np.flatnonzero(table.index == -1).tolist()


def test_a_word_for_no_value_is_no_label(left_out):
    """In a long table the mean is the same without that row, so the numbers could not tell."""
    runs = pd.concat([RUNS] * 100, ignore_index=True).astype({"rate": object})
    runs.loc[1199, ["temp", "rate", "yield"]] = 50, "n/a", 47.0
    assert left_out(pd.concat([runs, summary("mean", "Mean", of=runs)])) == [1200]


def linear(design):
    table = pd.DataFrame(design).add_prefix("x")
    return table.assign(**{"yield": 10 + table @ np.arange(1.5, 1 + table.shape[1])})


ORDINARY = {
    "a run at the mean": pd.concat([RUNS, summary("mean", "S12")]),
    "a numbered run at the mean": pd.concat([NUMBERED, summary("mean", of=NUMBERED, run=13)]),
    "a run at the mean in the middle": pd.concat([NUMBERS[:8], summary("mean", of=NUMBERS[:8]), NUMBERS[8:]]),
    "a centre point": linear([*itertools.product([20, 81], [1, 2], [5, 10]), (50.5, 1.5, 7.5)]),
    "a coded centre point": linear([*itertools.product([-1, 1], repeat=5), (0,) * 5]),
    "a pending centre point": linear([*itertools.product([20, 80], [1, 2]), (50, 1.5)]).replace(
        {"yield": {88.75: None}}
    ),
    "one and two make three": linear([(x, np.pi * x, np.e * x) for x in (0, 1, 2, 3, 6)]),
    "doubling": pd.DataFrame({"dose": [1, 1, 2, 4, 8, 16], "yield": [5, 5, 10, 20, 40, 80]}),
    "zeros": pd.DataFrame({"dose": [0, 0, 0, 5, 5], "yield": 0}),
    "a firm called Total": RUNS.replace({"S11": "Total"}),
    "a method called mean": RUNS.assign(sample=["max", "median", "mean"] * 4),
    "a grade called average": pd.DataFrame({"health": ["poor", "good", "average"] * 4, "yield": [1, 3, 2, 4] * 3}),
}


@pytest.mark.parametrize("how", ORDINARY)
def test_an_ordinary_row_that_agrees_with_others_is_kept(left_out, how):
    assert left_out(ORDINARY[how]) == []


def test_a_row_that_is_kept_in_spite_of_a_doubt_is_named(left_out, capsys):
    for how in ("a run at the mean", "a firm called Total"):
        left_out(ORDINARY[how])
        assert f"row {len(ORDINARY[how]) + 1} counts as data" in capsys.readouterr().err

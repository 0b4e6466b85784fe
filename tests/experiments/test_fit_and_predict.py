import io
import sys

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import dubio
from dubio import models
from dubio.core.progress import note
from dubio.experiments import cli
from tests.checks import check_close

RNG = np.random.default_rng(0)
RUNS = pd.DataFrame(
    {
        "day": (pd.Timestamp("2024-01-01") + pd.to_timedelta(RNG.integers(0, 300, 200), "D")).strftime("%Y-%m-%d"),
        "dry": RNG.random(200) < 0.5,
        "solvent": RNG.choice(["water", "+éther", "<b>oil</b>"], 200),
        "temp": RNG.uniform(20, 80, 200).round(1),
    }
)
RUNS["yield"] = (0.5 * RUNS.temp + 8 * (RUNS.solvent == "water") + 4 * RUNS.dry + RNG.normal(size=200)).round(2)
FIT = "fit runs.csv --target yield --out model --model linear_regression"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command, checks its exit code, and returns its table and its messages."""
    monkeypatch.chdir(tmp_path)
    RUNS.to_csv("runs.csv", index=False)

    def run(command, *more, code=0):
        note.cache_clear()
        monkeypatch.setattr(sys, "argv", ["dubio", *command.split(), *more])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        out, err = capsys.readouterr()
        assert stop.value.code == code, err
        table = pd.read_csv(io.StringIO(out)) if out else None
        return (table.set_index("metric").value if out.startswith("metric") else table), err

    return run


def test_fit_and_predict_give_what_python_gives(run, tmp_path):
    scores, err = run(f"{FIT} --report report.html")
    assert (scores.rows, scores.held_out_rows) == (200, 200)
    assert abs(scores.rmse - 1) < 4 / 400**0.5
    assert abs(scores.coverage - 0.9) < 4 * 0.3 / 200**0.5
    check_close(scores.baseline_rmse, RUNS["yield"].std(), rtol=0.02)
    assert "warning" not in err
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert (page.count("<img"), "<b>oil" in page, "&lt;b&gt;oil" in page) == (3, False, True)

    table, err = run("predict model runs.csv --level 0.5")
    assert list(table.columns) == [*RUNS.columns, "yield_mean", "yield_sd", "yield_lower", "yield_upper"]
    expected = dubio.fit(models.LinearRegression(), RUNS.iloc[:, :4], RUNS["yield"]).predict(RUNS)
    check_close(table.yield_mean, expected.mean)
    check_close(table.yield_upper - table.yield_lower, 2 * stats.norm.ppf(0.75) * table.yield_sd)
    assert (set(table.solvent), err) == ({"water", "'+éther", "<b>oil</b>"}, "")


def test_every_format_and_layout_gives_the_same_model(run, tmp_path):
    scores, expected = run(FIT)[0], run("predict model runs.csv")[0].yield_mean
    messy = RUNS.iloc[:, ::-1].assign(sample=[f"S{row}" for row in range(200)], empty=None).rename(columns=str.upper)
    messy.to_excel("runs.xlsx", startrow=2, index=False)
    messy.to_parquet("runs.parquet")
    (tmp_path / "runs.tsv").write_text("Yields\n\n" + messy.to_csv(sep="\t", decimal=","), encoding="utf-8-sig")
    for name in ("runs.xlsx", "runs.parquet", "runs.tsv --decimal-comma"):
        found, err = run(FIT.replace("runs.csv", name))
        assert found.equals(scores)
        assert "left out the column 'SAMPLE'" in err
        assert run("predict model runs.csv")[0].yield_mean.equals(expected)
        assert run(f"predict model {name}")[0].yield_mean.equals(expected)


def test_blank_targets_are_counted_and_blank_inputs_are_kept(run):
    RUNS.mask(np.eye(200, 5, 3, bool) | np.eye(200, 5, -1, bool)).drop(index=[1, 2, 3, 4]).to_csv(
        "runs.csv", index=False
    )
    scores, err = run(FIT)
    assert scores.rows == 195
    assert "kept 1 row with a blank input (in 'temp')" in err
    scores, err = run(f"{FIT} --skip-incomplete")
    assert (scores.rows, scores.rows_left_out) == (194, 2)
    assert "1 row with a blank 'yield' (row 3)" in err
    assert run("predict model runs.csv")[0].yield_note[0] == "temp is blank"
    assert run("predict model runs.csv --skip-incomplete")[0].yield_mean.isna().tolist() == [True] + [False] * 195
    assert run(f"{FIT} --ignore TEMP")[0].rows == 195


def test_far_rows_are_flagged_with_their_reason(run):
    run(f"{FIT} --folds 0")
    RUNS[:3].assign(temp=[50, 500, 50], day=["2024-05-01", "2024-05-01", "2031-01-01"]).to_csv("new.csv", index=False)
    table, err = run("predict model new.csv --flag-outside")
    assert table.yield_outside.tolist() == [False, True, True]
    assert "row 3: 'temp' is 500" in err
    assert "row 4: 'day' is 2031-01-01" in err
    assert "2 rows far outside" in run("predict model new.csv")[1]


@pytest.mark.parametrize(
    ("target", "columns"), [("dry", ["dry_p_False", "dry_p_True"]), ("solvent", ["solvent_p_+éther"])]
)
def test_a_column_of_labels_gets_a_classifier(run, target, columns):
    scores, _ = run(
        f"fit runs.csv --target {target} --out model --folds 1 --report r.html --model", '{ kind = "auto", effort = 2 }'
    )
    assert scores.log_likelihood > scores.baseline_log_likelihood
    table = run("predict model runs.csv")[0]
    assert list(table.columns[5 : 6 + len(columns)]) == [f"{target}_predicted", *columns]
    check_close(table.iloc[:, 6:].sum(axis=1), np.ones(200))
    assert (table[f"{target}_predicted"] == table[target]).mean() > scores.baseline_accuracy


def test_the_default_model_is_auto_and_tells_its_weights(run):
    RUNS[:30].to_csv("few.csv", index=False)
    assert "the stack is" in run("fit few.csv --target yield --out model --folds 0")[1]
    assert dubio.load("model").model == models.Auto()
    table = run("predict model runs.csv")[0][30:]
    assert (table.yield_mean - table["yield"]).std() < 1.5  # the noise has sd 1, and the target 9


def test_intervals_that_do_not_hold_are_pointed_out_and_can_be_mended(run):
    narrow = (FIT.removesuffix("linear_regression"), '{ kind = "linear_regression", noise_variance = 0.1 }')
    assert "too narrow" in run(*narrow)[1]
    # Five calibrations on 32 rows each, and 200 rows to test on.
    assert abs(run(*narrow, "--calibrate", "conformal")[0].coverage - 0.9) < 4 * 0.3 * (1 / 160 + 1 / 200) ** 0.5
    RUNS.assign(**{"yield": np.random.default_rng(1).normal(size=200)}).to_csv("runs.csv", index=False)
    assert "no better than the mean" in run(FIT)[1]


def test_a_model_saved_from_arrays_reads_columns_by_position(run):
    dubio.fit(models.LinearRegression(), RUNS.temp.to_numpy(), np.c_[RUNS.temp, -RUNS.temp]).save("model")
    RUNS[["temp"]].to_csv("new.csv", index=False)
    check_close(run("predict model new.csv")[0].y1_mean, -RUNS.temp, atol=1e-3)
    assert "knows no column names" in run("predict model runs.csv", code=2)[1]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (FIT.replace("yield", "yeild"), "did you mean 'yield'"),
        (FIT.replace("yield", "day"), "holds dates"),
        (FIT.replace("yield", "solvent"), "holds labels"),
        (FIT.replace("out model", "out ./runs.csv"), "would overwrite the data"),
        (FIT.replace("out model", "out nowhere/model"), "a folder that exists"),
        (FIT.replace("linear_regression", "linear"), "did you mean 'linear_regression'"),
        (f"{FIT} --ignore tmep", "did you mean 'temp'"),
        (f"{FIT} --calibrate temperature", "not for regression"),
        ("predict model runs.csv --level 90", "--level"),
        ("predict runs.csv model", "not a dubio file"),
        ("predict model absent.csv", "cannot read absent.csv"),
        ("predict model lacking.csv", "no column 'dry'"),
        ("predict model taken.csv", "already has the columns 'yield_sd'"),
    ],
)
def test_bad_input_exits_with_2_and_names_the_cause(run, command, message):
    run(f"{FIT} --folds 0")
    RUNS[:1].drop(columns="dry").to_csv("lacking.csv", index=False)
    RUNS[:1].assign(yield_sd=1).to_csv("taken.csv", index=False)
    table, err = run(command, code=2)
    assert table is None
    assert message in err


def test_a_config_compares_classifiers(run, tmp_path):
    (tmp_path / "iris.toml").write_text("""
        seeds = [0]
        [[task]]
        name = "iris"
        kind = "classification"
        data = { kind = "sklearn", name = "iris" }
        [[task.arm]]
        name = "network"
        model = { kind = "neural_network", task = "classification" }
        method = { kind = "ensemble", members = 2, steps = 200 }
    """)
    scores = run("run iris.toml")[0].groupby("metric").value.mean()
    assert set(scores.index) == {"log_likelihood", "accuracy", "brier", "ece", "calibration"}
    assert scores.accuracy > 0.8


def test_copies_of_rows_do_not_leak_into_the_calibration(run):
    once, _ = run(f"{FIT} --calibrate conformal")
    pd.concat([RUNS] * 3).to_csv("runs.csv", index=False)
    thrice, err = run(f"{FIT} --calibrate conformal --report report.html")
    assert "left out 400 rows that only repeat others" in err
    assert (thrice.rmse, thrice.coverage) == (once.rmse, once.coverage)


def test_the_group_decides_what_is_held_out_and_is_no_input(run):
    rng, site = np.random.default_rng(0), np.repeat(np.arange(40), 6)
    table = pd.DataFrame({"row": np.arange(240), "site": [f"s{at}" for at in site], "dose": rng.normal(size=240)})
    table.assign(y=table.dose + rng.normal(size=40)[site] + 0.1 * rng.normal(size=240)).to_csv("runs.csv", index=False)
    command = "fit runs.csv --target y --out model --model linear_regression"
    scores, err = run(command)
    assert scores.rmse < 0.3
    assert "'row' counts the rows" in err
    assert "may name 40 groups of rows; if new rows will come from new ones, give --group 'site'" in err
    scores, err = run(f"{command} --group SITE --ignore row")
    check_close(scores.rmse, 1, rtol=4 / 80**0.5)
    assert "of other 'SITE' groups" in err
    assert dubio.load("model").columns == ("dose",)
    assert "cannot be the target" in run(f"{command} --group y", code=2)[1]
    assert "--time 'site' must be numbers or dates" in run(f"{command} --time site", code=2)[1]


def test_with_a_date_the_terminal_says_how_the_latest_rows_fare(run):
    days = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=200)})
    days.assign(y=np.minimum(np.arange(200), 150) + RNG.normal(size=200)).to_csv("runs.csv", index=False)
    command = "fit runs.csv --target y --out model --model linear_regression"
    scores, err = run(command)
    assert scores.latest_rmse > 2 * scores.rmse
    assert "--time 'day' scores forecasts alone" in err
    assert "models.Structural" in err
    timed, err = run(f"{command} --time day --folds 1")
    check_close(timed.rmse, scores.latest_rmse)
    assert "later in 'day'" in err
    assert "models.Structural" in err

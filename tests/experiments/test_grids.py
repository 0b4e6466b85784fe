import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import stats

import dubio
from dubio.experiments.config.parsing import parse_config
from dubio.experiments.problems.objectives import SyntheticObjective
from dubio.experiments.reports.ranking import ranking
from dubio.experiments.reports.summaries import curves, final_values
from dubio.experiments.tasks.optimization import OptimizationTask
from tests.experiments.studies import LINEAR, table

GRID = LINEAR + 'grid = { model.prior_variance = [1, 1e6], "model.intercept" = [true, false] }\n'


def arms_of(text, tmp_path, **options):
    return {arm.name: arm for _, arms in parse_config(text, "", tmp_path, **options).tasks for arm in arms}


def test_a_grid_gives_what_its_arms_give_when_written_out(dubio_run):
    results = table(dubio_run(GRID)[1])
    assert results.arm.nunique() == 4
    single = LINEAR.replace('"linear_regression"', '"linear_regression", prior_variance = 1e6, intercept = false')
    expected = table(dubio_run(single, "--out", "single")[1]).value.tolist()
    assert results[results.arm == "linear (prior_variance=1000000; intercept=false)"].value.tolist() == expected
    assert "4 trials to run, 8 already done" in dubio_run(GRID.replace("[1, 1e6]", "[5, 1, 1e6]"))[2]


def test_grids_reach_tasks_whole_tables_defaults_and_none(tmp_path):
    text = LINEAR.replace("data =", "grid.test_fraction = [0.1, 0.5]\ndata =")
    text += 'grid = { model.noise_variance = ["none", 2], model = ["linear_regression", { kind = "local_gp" }] }'
    with pytest.raises(dubio.InputError, match="not valid TOML"):
        parse_config(text, "", tmp_path)
    tasks = parse_config(text.replace("model.noise_variance", '"model.noise_variance"'), "", tmp_path).tasks
    assert [(task.name, task.test_fraction) for task, _ in tasks][1] == ("diabetes (test_fraction=0.5)", 0.5)
    assert [(arm.model.kind, arm.model.noise_variance) for arm in tasks[1][1]] == [
        (kind, noise) for noise in (None, 2) for kind in ("linear_regression", "local_gp")
    ]


def test_overrides_change_what_they_name_and_beat_a_grid(dubio_run, tmp_path):
    options = (
        "--seeds",
        "3-4,9",
        "--set",
        "task.*.test_fraction=0.5",
        "--set",
        "task.diabetes.arm.linear.model=local_gp",
    )
    written = LINEAR.replace("[0, 1]", "[3, 4, 9]").replace("data =", "test_fraction = 0.5\ndata =")
    assert (
        dubio_run(GRID, *options)[:2] == dubio_run(written.replace("linear_regression", "local_gp"), "--out", "b")[:2]
    )
    arms = arms_of(GRID, tmp_path, overrides={"task.*.arm.*.model.intercept": False})
    assert [(arm.model.prior_variance, arm.model.intercept) for arm in arms.values()] == [(1, False), (1e6, False)]
    kinds = LINEAR + 'grid.model = ["linear_regression", "local_gp"]'
    arms = arms_of(kinds, tmp_path, overrides={'task."diabetes".arm.*.model.noise_variance': 3})
    assert [arm.model.noise_variance for arm in arms.values()] == [3, 3]


@pytest.mark.parametrize(
    ("addition", "options", "message"),
    [
        ("grid = { model.intercpt = [true] }", (), "unknown key 'intercpt'; did you mean 'intercept'?"),
        ("grid = { model.intercept = true }", (), "model.intercept should be a list"),
        ("grid = { model.intercept = [true, true] }", (), "more than one arm is named"),
        ("grid = [1, 2]", (), "grid should be a table"),
        ("[task.arm.grid]\n" + "".join(f"k{i} = [1, 2, 3]\n" for i in range(60)), (), "and the limit is 20,000"),
        ("grid = { model.intercept = [true, false] }", ("--seeds", "1-60000"), "120,000 trials with its grids"),
        ("", ("--seeds", "0-999999999999"), "more than the limit"),
        ("", ("--seeds", "5-2"), "rising ranges"),
        ("", ("--set", "seeds=3"), "{ count = 3 }"),
        ("", ("--set", "seeds={ count = 1000000000000 }"), "the limit is 100,000"),
        ("", ("--set", "task.diabtes.test_fraction=0.5"), "did you mean 'diabetes'?"),
        ("", ("--set", "diabetes.test_fraction=0.5"), "should be task.TASK.KEY=VALUE"),
        ("", ("--set", "task.*.test_fraction"), "should be KEY=VALUE"),
        ("", ("--set", "task.*.test_fraction=half"), "test_fraction cannot be 'half'"),
        ("", ("--jobs", "2", "--cluster", "tcp://127.0.0.1:1"), "not both"),
    ],
)
def test_a_faulty_grid_or_override_fails_before_any_work(dubio_run, tmp_path, addition, options, message):
    status, output, error = dubio_run(LINEAR + addition, *options)
    assert (status, output, (tmp_path / "runs").exists()) == (2, "", False)
    assert message in error


def test_intervals_over_seeds_are_students_and_gaps_are_paired(tmp_path):
    task = parse_config(LINEAR, "", tmp_path).tasks[0][0]
    a = np.array([10.0, 30, 20, 50, 40])
    scores = {"worse": a - [1, 1.2, 0.8, 1.1, 0.9], "best": a, "close": a - [1, -1, 2, -2, 0.5]}
    rows = [(arm, seed, 0, "log_likelihood", value) for arm in scores for seed, value in enumerate(scores[arm])]
    results = pd.DataFrame(rows, columns=["arm", "seed", "step", "metric", "value"])
    low, high = stats.ttest_1samp(a, 0).confidence_interval()
    assert final_values(results, {"log_likelihood": "fit"}).fit["best"] == f"30 ± {(high - low) / 2:.0f}"
    low, high = stats.ttest_rel(a, scores["worse"]).confidence_interval()
    ranked = ranking(task.rank_by, results)
    assert (ranked.arms, ranked.gaps_to_best["worse"]) == (["best", "close", "worse"], f"1.00 ± {(high - low) / 2:.2f}")
    assert "cannot tell it from 1 of the other 2" in ranked.verdict


def test_the_report_claims_no_more_than_the_seeds_show(tmp_path):
    def rows(metric, **arms):
        listed = [(arm, seed, 0, metric, value) for arm in arms for seed, value in enumerate(arms[arm])]
        return pd.DataFrame(listed, columns=["arm", "seed", "step", "metric", "value"]).astype({"arm": "category"})

    task = parse_config(LINEAR, "", tmp_path).tasks[0][0]
    assert "says nothing about luck" in ranking(task.rank_by, rows("log_likelihood", a=[2, 2, 2], b=[1, 1, 1])).verdict
    ranked = ranking(task.rank_by, rows("log_likelihood", a=[5, 0, 0], b=[4, 9, 9], diverged=[1, np.nan, np.nan]))
    assert (ranked.gaps_to_best["b"], "Only 1 of 3 seeds" in ranked.verdict) == ("1", True)

    axes = Figure().subplots()
    curves(axes, pd.concat([rows("calibration", a=[0.1, 0.1]), rows("calibration", a=[0.9]).assign(step=1)]))
    assert axes.lines[0].get_ydata().tolist() == [0.1, 0.9]

    task = OptimizationTask(name="branin", objective=SyntheticObjective(name="branin"))
    results = pd.concat([rows("value", a=[1, np.nan], b=[1, 1]), rows("best", a=[1, 1], b=[1, 1])])
    assert task.table(results)["failed runs"].tolist() == ["50%", "0%"]

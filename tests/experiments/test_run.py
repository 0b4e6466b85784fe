import json

import filelock
import pandas as pd
import pytest
from sklearn.datasets import load_diabetes

import dubio
from dubio.experiments import cli
from dubio.experiments.config.parsing import parse_config, read_config
from tests.experiments.studies import LINEAR

OTHER_TASKS = """
[[task.arm]]
name = "a <b>net</b> at $5_$"
model = { kind = "neural_network", hidden = [8] }
method = { kind = "ensemble", steps = 50 }

[[task]]
name = "schools"
kind = "sampling"
program = "dubio.experiments.examples:eight_schools"
arguments = { y = [1, 2], sigma = [3, 4] }
arm = [{ name = "short", method = { kind = "nuts", draws = 20 } }]

[[task]]
name = "branin"
kind = "optimization"
objective = { kind = "test_function", name = "branin" }
budget = 8
arm = [{ name = "ucb", acquisition = { kind = "ucb" } }]

[[task]]
name = "cartpole"
kind = "control"
environment = "CartPole-v1"
steps = 40
episodes = 1
seeds = [7]

[[task.arm]]
name = "mpc"
agent = { kind = "mpc", model = { kind = "linear_regression" }, planner = { kind = "cross_entropy", horizon = 2 } }
"""


def test_a_run_writes_everything_and_is_the_same_in_parallel_and_from_its_resolved_config(dubio_run, tmp_path):
    status, output, _ = dubio_run(LINEAR + OTHER_TASKS)
    folder = tmp_path / "runs" / "study"
    assert (status, output) == (0, (folder / "results.csv").read_text())
    results = pd.read_csv(folder / "results.csv")
    assert list(results) == ["task", "arm", "seed", "step", "metric", "value"]
    assert results.groupby("task").seed.nunique().to_dict() == {"diabetes": 2, "schools": 2, "branin": 2, "cartpole": 1}
    assert 45 < results.query("arm == 'linear' and metric == 'rmse'").value.mean() < 65
    record = json.loads((folder / "run.json").read_text())
    assert record["versions"]["dubio"] == dubio.__version__
    assert len(record["data_sha256"]["diabetes"]) == 64
    assert len([dubio.load(path) for path in folder.rglob("*.dubio")]) == 9
    model = dubio.load(folder / "trials" / "diabetes" / "linear" / "seed-0" / "model.dubio")
    assert model.predict(load_diabetes().data).mean.shape == (442,)
    report = (folder / "report.html").read_text()
    assert report.count("data:image/svg+xml") == 4
    assert "a &lt;b&gt;net&lt;/b&gt;" in report
    assert "<b>" not in report
    assert "do not trust this NUTS fit" in report
    assert dubio_run((folder / "config.toml").read_text(), "--out", "again", "--jobs", "2")[:2] == (0, output)


def test_a_rerun_does_only_what_is_missing_and_a_trial_ignores_its_neighbours(dubio_run, tmp_path):
    output = dubio_run(LINEAR)[1]
    (tmp_path / "runs/study/trials/diabetes/linear/seed-1/result.json").write_text('{"cut of')
    assert "1 trial to run, 1 already done" in (again := dubio_run(LINEAR))[2]
    assert again[1] == output
    status, more, messages = dubio_run(LINEAR.replace("[0, 1]", "[0, 1, 2]"))
    assert "1 trial to run, 2 already done" in messages
    assert (status, more[: len(output)]) == (0, output)
    assert dubio_run(LINEAR.replace("[0, 1]", "[2]"), "--out", "alone")[1].split("\n", 1)[1] == more[len(output) :]


def test_a_changed_config_a_busy_folder_and_a_users_files_are_protected(dubio_run, tmp_path):
    output = dubio_run(LINEAR)[1]
    status, _, message = dubio_run(LINEAR.replace('"linear_regression"', '"linear_regression", noise_variance = 1'))
    assert (status, (tmp_path / "runs/study/results.csv").read_text()) == (2, output)
    assert "before a change to arm.model.noise_variance" in message
    with filelock.FileLock(tmp_path / "runs/study/.lock"):
        assert "another run is using" in dubio_run(LINEAR)[2]
    (tmp_path / "results.csv").write_text("mine")
    assert "would be overwritten" in dubio_run(LINEAR, "--out", ".")[2]


def test_a_failing_trial_is_reported_and_does_not_stop_the_others(dubio_run, tmp_path):
    (tmp_path / "faulty_code.py").write_text("def program(x, y=None):\n    raise ZeroDivisionError('my fault')\n")
    arm = '[[task.arm]]\nname = "own"\nmodel = { kind = "pyro_program", program = "faulty_code:program" }\n'
    status, output, _ = dubio_run(LINEAR.replace("[[task.arm]]", arm + "[[task.arm]]"))
    assert status == 1
    assert "diabetes,linear,1" in output
    assert "ZeroDivisionError: my fault" in (tmp_path / "runs/study/report.html").read_text()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seeds", "seed", "unknown key 'seed'; did you mean 'seeds'?"),
        ('"regression"', '"regresion"', "task 'diabetes': unknown kind 'regresion'; did you mean 'regression'?"),
        (
            '"linear_regression"',
            '"linear_regression", intercpt = true',
            "arm 'linear', model: unknown key 'intercpt'; did you mean 'intercept'?",
        ),
        (
            '"linear_regression" }',
            '"linear_regression" }\nmethod = { kind = "ensemble" }',
            "Ensemble cannot fit LinearRegression; use",
        ),
        ('"linear_regression"', '"neural_network", hidden = [0]', "hidden cannot be [0]"),
        ("task.arm", "task.arms", "did you mean 'arm'?"),
        ("[[task]]", "[task]", "double brackets"),
        ("data =", "# data =", "the key 'data' is missing"),
        ("[0, 1]", "[0, 0]", "different seeds"),
        ('"linear"', '"=cmd()"', "starts with a letter or a digit"),
        ('"linear"', "linear", "not valid TOML: Invalid value (at line 10"),
        ('name = "linear"', 'name =\xa0"linear"', r"""in 'name =\xa0"linear"'"""),
        ('"linear_regression"', '"pyro_program", program = "absent:f"', "cannot import 'absent'"),
    ],
)
def test_a_faulty_config_fails_before_any_work(dubio_run, tmp_path, old, new, message):
    status, output, error = dubio_run(LINEAR.replace(old, new))
    assert (status, output, (tmp_path / "runs").exists()) == (2, "", False)
    assert message in error


def test_a_config_saved_on_windows_reads_the_same_or_names_its_encoding(dubio_run):
    assert dubio_run(LINEAR.replace("\n", "\r\n").encode("utf-8-sig"), "--out", "windows")[:2] == dubio_run(LINEAR)[:2]
    assert "save it as UTF-8" in dubio_run(LINEAR.encode("utf-16"))[2]


def test_the_shipped_config_resolves_to_itself_and_is_listed(tmp_path, capsys):
    resolved = read_config("quickstart").resolved()
    assert parse_config(resolved, "again", tmp_path).resolved() == resolved
    with pytest.raises(dubio.InputError, match="did you mean 'quickstart'"):
        read_config("quikstart")
    cli.list_kinds()
    assert "quickstart" in (listed := capsys.readouterr().out)
    assert "ensemble (default)" in listed.split("  neural_network:")[1].split("methods:")[1].splitlines()[0]

"""Users' own tables, code, objectives and environments, in configs and from Python."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import dubio
from dubio import experiments, inference, models
from dubio.experiments.objectives import waves
from tests.checks import python
from tests.experiments.studies import LINEAR, OWN, table, write_own_files

EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("*.py"))


def test_they_run_and_the_resolved_config_finds_them_from_anywhere(dubio_run, tmp_path, monkeypatch):
    write_own_files(tmp_path)
    status, output, _ = dubio_run(OWN)
    results = table(output)
    assert (status, results.task.unique().tolist()) == (0, ["generated", "table", "bowl", "coin"])
    assert results.query("metric == 'evaluation_return'").value.between(5, 6).all()
    model = dubio.load(tmp_path / "runs/study/trials/table/linear/seed-0/model.dubio")
    assert model.predict(pd.DataFrame({"batch": ["b"], "dose": [2.0]})).mean.item() == pytest.approx(6.7, abs=1.5)
    (elsewhere := tmp_path / "elsewhere").mkdir()
    shutil.copy(tmp_path / "runs/study/config.toml", elsewhere)
    monkeypatch.chdir(elsewhere)
    pd.testing.assert_frame_equal(experiments.run("config.toml").table, results, check_exact=True)


@pytest.mark.parametrize(
    ("file", "old", "new", "change", "doubt"),
    [
        ("constants.py", "3", "40", "code.constants.py", "other code, in constants.py"),
        ("offset.txt", "0.25", "0.5", "code.offset.txt", "other code, in offset.txt"),
        ("runs.csv", "0.143", "0.9", "task.data.path", "other data, in table"),
    ],
)
def test_a_change_is_refused_in_the_folder_and_warned_of_in_another(dubio_run, tmp_path, file, old, new, change, doubt):
    write_own_files(tmp_path)
    dubio_run(OWN, "--seeds", "0")
    (tmp_path / file).write_text((tmp_path / file).read_text().replace(old, new))
    status, _, message = dubio_run(OWN, "--seeds", "0")
    assert status == 2
    assert change in message
    with pytest.warns(UserWarning, match="results") as caught:
        experiments.run("runs/study/config.toml", "again")
    assert doubt in (said := " ".join(str(warning.message) for warning in caught))
    assert "the results are not the same" in said
    assert doubt in (tmp_path / "again/report.html").read_text()


def test_other_versions_are_warned_of_and_a_true_copy_is_confirmed(dubio_run, tmp_path, capsys):
    dubio_run(LINEAR)
    experiments.run("runs/study", "same")
    assert "byte for byte" in capsys.readouterr().err
    for name in ("run.json", "trials/diabetes/linear/seed-1/result.json"):
        record = json.loads((path := tmp_path / "runs/study" / name).read_text())
        path.write_text(json.dumps(record | {"versions": record["versions"] | {"torch": "1.0"}}))
    with pytest.warns(UserWarning, match=r"original run had other versions \(torch 1.0, not"):
        experiments.run("runs/study/config.toml", "again")
    assert "some trials had other versions (torch 1.0" in dubio_run(LINEAR)[2]


def test_objects_from_python_give_what_the_config_gives(dubio_run):
    data = '{ kind = "python", function = "dubio.experiments.objectives:waves" }'
    text = LINEAR.replace('{ kind = "sklearn", name = "diabetes" }', data) + "grid.model.intercept = [true, false]"
    arm = {"name": "linear", "model": models.LinearRegression(), "method": inference.Exact()}
    task = {"name": "diabetes", "kind": "regression", "data": {"kind": "python", "function": waves}}
    task["arm"] = [arm | {"grid": {"model.intercept": np.array([True, False])}}]
    results = experiments.run({"seeds": range(2), "task": [task]}, "scripted")
    assert (results.folder / "results.csv").read_text() == dubio_run(text)[1]
    with pytest.raises(dubio.InputError, match="define it with def at the top"):
        experiments.run({"task": [task | {"data": {"kind": "python", "function": lambda: 0}}]}, "other")


def test_modules_features_and_arguments_can_be_named(dubio_run, tmp_path):
    (tmp_path / "parts.py").write_text(
        "import gpytorch, torch\n"
        "def net(): return torch.nn.Sequential(torch.nn.Linear(10, 3), torch.nn.Tanh(), torch.nn.Linear(3, 1))\n"
        "kernel = gpytorch.kernels.RBFKernel()\n"
        "def squares(x): return x**2\n"
        "def schools(): return {'y': torch.tensor([1.0, 2]), 'sigma': [3, 4]}\n"
    )
    text = f"""{LINEAR}grid.model.features = ["none", "parts:squares"]
        [[task.arm]]
        name = "net"
        model = {{ kind = "neural_network", module = "parts:net" }}
        method = {{ kind = "ensemble", steps = 5, members = 2 }}
        [[task.arm]]
        name = "gp"
        model = {{ kind = "gaussian_process", kernel = "parts:kernel", restarts = 1 }}
        [[task]]
        name = "schools"
        kind = "sampling"
        program = "dubio.experiments.examples:eight_schools"
        arguments = "parts:schools"
        arm = [{{ name = "nuts", method.draws = 100 }}]"""
    status, output, _ = dubio_run(text, "--seeds", "0")
    assert (status, table(output).query("metric == 'rmse'").value.nunique()) == (0, 4)
    assert dubio_run((tmp_path / "runs/study/config.toml").read_text(), "--out", "again", "--jobs", "2")[:2] == (
        0,
        output,
    )


def test_a_measured_campaign_is_replayed_and_labels_keep_their_names(dubio_run, tmp_path):
    write_own_files(tmp_path)
    (tmp_path / "done.csv").write_text(
        "solvent;temp;yield\nwater;20;1\nwater;20;3\nwater;30,5;9\noil;20;4\noil;30,5;5\n"
    )
    text = """[[task]]
        name = "replay"
        kind = "optimization"
        objective = { kind = "measured", path = "done.csv", target = "yield", maximize = true }
        budget = 4
        arm = [{ name = "default" }]
        [[task]]
        name = "labels"
        kind = "classification"
        data = { kind = "table", path = "runs.csv", target = "batch" }
        arm = [{ name = "logistic", model = "logistic_regression", method = "laplace" }]"""
    assert "give decimal_comma = true" in dubio_run(text)[2]
    results = table(dubio_run(text := text.replace("maximize", "decimal_comma = true, maximize"))[1])
    assert sorted(results.query("metric == 'value'").value) == [2, 4, 5, 9]
    assert results.query("task == 'replay' and step == 4").value.tolist()[1:] == [9, 0, 7 + 5 + 4]
    assert list(dubio.load(next(tmp_path.rglob("model.dubio"))).predict([[1, 2]]).classes) == ["a", "b"]
    regression = text.replace('"classification"', '"regression"').replace("logistic_regression", "linear_regression")
    assert "holds labels (a, b)" in dubio_run(regression)[2]


@pytest.mark.parametrize("script", EXAMPLES, ids=lambda script: script.name)
def test_the_example_scripts_run(script, tmp_path):
    finished = python(script, cwd=tmp_path)
    assert finished.returncode == 0, finished.stderr
    assert "arning" not in finished.stderr
    if script.name == "radon.py":
        assert finished.stdout.index("with uranium") < finished.stdout.index("without")
    else:
        assert len(pd.read_csv(next(tmp_path.glob("runs/*/results.csv")))) > 5

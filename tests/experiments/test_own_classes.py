"""Users' own classes as kinds: in configs, from Python and on the command line."""

import importlib
import json
import shutil
import sys
import tomllib

import numpy as np
import pandas as pd
import pytest
import torch

import dubio
from dubio import experiments
from dubio.experiments import cli
from dubio.experiments.commands.catalogue import catalogue
from dubio.experiments.user_code.imports import IMPORTS
from tests.checks import python
from tests.experiments.studies import table

METHODS = '''
from dataclasses import dataclass
import torch
from dubio import inference, models
from units import SCALE

@dataclass(frozen=True)
class Flat(inference.Belief):
    level: torch.Tensor

    def predict(self, x):
        return inference.GaussianMixture(self.level.expand(1, len(x), 1), 0.0, torch.ones(()).double())

    def draw(self, count, generator):
        return lambda x: (self.level + 0 * x[..., :1].expand(count, -1, 1), torch.ones(()).double())

@dataclass(frozen=True)
class Guess(inference.Method):
    """Predicts a constant."""

    level: float = 0.0

@inference.fits(Guess, models.Model)
def guess(method, model, data, seed, start):
    return Flat(data.scaling.y.to_model(torch.tensor([method.level * SCALE]).double()))
'''
PROBLEMS = '''
import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
import torch
from dubio import InputError, agents, experiments, models

@dataclass(frozen=True)
class Fives(experiments.Dataset):
    rows: int = 10

    def load(self):
        print("loading")
        return torch.rand(self.rows), [5.0, 5.0] * (self.rows // 2)

@dataclass(frozen=True)
class Hill(experiments.Objective):
    top: float = 1.0
    maximize = True

    def space(self):
        return agents.Space({"a": agents.Real(0, 1)})

    def values(self, settings):
        return self.top - (settings.a - 0.5) ** 2

    def optimum(self):
        return self.top

class Sign(enum.Enum):
    UP, DOWN = 1, -1

@dataclass(frozen=True)
class Count(experiments.Task):
    """Counts <up>.

    Not this."""

    until: int = 3
    sign: Sign = Sign.UP
    where: Path = Path("here")
    link: Callable = lambda value: value
    weights: torch.Tensor = field(default_factory=lambda: torch.ones(2))
    twice: int = field(init=False, default=0)
    rank_by = {"total": "minimize"}

    @dataclass(frozen=True)
    class Arm(experiments.Arm):
        stride: int = 1

    def check(self, arm):
        if 6 // arm.stride < 0:
            raise InputError("it counts up")

    def run(self, arm, trial):
        trial.log("total", self.link(self.sign.value * arm.stride * torch.arange(1, self.until + 1)))
        trial.log("task_seed", trial.task_seed % 1000)
        trial.log("arm_seed", trial.arm_seed % 1000)

class Idle(experiments.Task):
    pass

class Silent(experiments.Task):
    def run(self, arm, trial):
        return {"score": 1}

class Unplotted(Count):
    def plot(self, results, figure):
        raise KeyError("my plot")

class Unranked(Count):
    rank_by = {"total": "max"}

@dataclass(frozen=True)
class Touchy(models.LinearRegression):
    def __post_init__(self):
        {}["size"]

@dataclass(frozen=True)
class Lopsided(experiments.Dataset):
    def load(self):
        return [1, 2, 3]

instance = models.LinearRegression()
'''
STUDY = """
[[task]]
name = "fives"
kind = "regression"
data = { kind = "problems:Fives", rows = 20 }
arm = [
    { name = "guess", model = "linear_regression", method = "front:Renamed", grid.method.level = [1, 2] },
    { name = "exact", model = "linear_regression" },
]

[[task]]
name = "hill"
kind = "optimization"
objective = "problems:Hill"
budget = 2
arm = [{ name = "default" }]

[[task]]
name = "count"
kind = "problems:Count"
sign = -1
arm = [{ name = "slow" }, { name = "fast", stride = 5 }]
"""
COUNT = STUDY[STUDY.rindex("[[task]]") :]


@pytest.fixture(autouse=True)
def modules(tmp_path, monkeypatch):
    files = {"methods": METHODS, "problems": PROBLEMS, "units": "SCALE = 2", "broken": "x = 1\nimport absent_library"}
    for name, text in (files | {"front": "from methods import Guess as Renamed"}).items():
        (tmp_path / f"{name}.py").write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    IMPORTS.forget()
    for name in files:
        sys.modules.pop(name, None)


def test_classes_run_take_grids_and_overrides_and_come_back_from_the_resolved_config(dubio_run, tmp_path):
    status, output, _ = dubio_run(STUDY, "--set", "task.hill.objective.top=7")
    results = table(output).set_index(["arm", "metric"]).sort_index().value
    assert status == 0
    assert [results[f"guess (level={level})", "rmse"].item() for level in (1, 2)] == pytest.approx([3, 1])
    assert results["default", "best"].to_numpy() + results["default", "regret"].to_numpy() == pytest.approx([7, 7])
    assert results["fast", "total"].tolist() == [-5, -10, -15]
    resolved = tomllib.loads((tmp_path / "runs/study/config.toml").read_text())
    assert resolved["task"][0]["arm"][0]["method"] == {"kind": "front:Renamed", "level": 1}
    assert dubio_run((tmp_path / "runs/study/config.toml").read_text(), "--out", "again")[:2] == (0, output)

    IMPORTS.forget()
    saved = next(tmp_path.glob("runs/study/trials/fives/guess-level-2*/seed-0/model.dubio"))
    assert dubio.load(saved, code=importlib.import_module("methods")).predict([0.3]).mean.item() == pytest.approx(4)


@pytest.mark.parametrize("file", ["front.py", "methods.py", "units.py"])
def test_an_edit_outdates_just_the_trials_that_use_the_class(dubio_run, tmp_path, file):
    dubio_run(STUDY)
    with (tmp_path / file).open("a") as module:
        module.write("\nEDITED = True")
    status, _, message = dubio_run(STUDY)
    assert (status, f"guess (level=1) / seed 0 from before a change to code.{file}" in message) == (2, True)
    for arm in tmp_path.glob("runs/study/trials/fives/guess*"):
        shutil.rmtree(arm)
    assert "2 trials to run, 4 already done" in dubio_run(STUDY)[2]


def test_a_task_with_only_run_gets_seeds_a_report_and_resumes_with_nothing_saved(dubio_run, tmp_path):
    results = table(dubio_run(COUNT, "--seeds", "0-2")[1])
    seeds = results.groupby(["metric", "seed"]).value.nunique()
    assert (seeds["task_seed"].tolist(), seeds["arm_seed"].tolist()) == ([1] * 3, [2] * 3)
    report = (tmp_path / "runs/study/report.html").read_text()
    assert "<p>Counts &lt;up&gt;.</p>" in report
    assert "<tr><th>fast</th><td>-15</td>" in report
    assert "fast has the best total" in report
    assert "data:image/svg+xml" in report
    assert "0 trials to run, 6 already done" in dubio_run(COUNT, "--seeds", "0-2")[2]


def test_a_fault_in_a_plot_spares_the_table_and_a_run_that_logs_nothing_fails(dubio_run, tmp_path):
    silent = '[[task]]\nname = "silent"\nkind = "problems:Silent"\narm = [{ name = "one" }]'
    status, _, message = dubio_run(COUNT.replace("Count", "Unplotted") + silent)
    assert (status, "Silent.run recorded nothing; call trial.log" in message) == (1, True)
    report = (tmp_path / "runs/study/report.html").read_text()
    assert ("my plot" in report, "<td>-15</td>" in report) == (True, True)


@pytest.mark.parametrize(
    ("old", "new", "place", "cause"),
    [
        ("front:Renamed", "methods:Gess", "method", "has no class 'Gess'; did you mean 'Guess'?"),
        ("front:Renamed", "problems:Hill", "method", "Hill is not a subclass of dubio's Method"),
        ("front:Renamed", "problems:instance", "method", "a kind is a class"),
        ("front:Renamed", "broken:Guess", "method", "broken.py, line 2: ModuleNotFoundError"),
        ("front:Renamed", "absent:Guess", "method", "cannot import 'absent'"),
        ("front:Renamed", "./methods.py:Guess", "method", "should name a module"),
        ("method.level", "method.levle", "method", "did you mean 'level'?"),
        ('"linear_regression" }', '"problems:Touchy" }', "arm 'exact'", "problems.py, line 78: KeyError"),
        ('"problems:Fives", rows = 20', '"problems:Lopsided"', "task 'fives'", "must return just x, y"),
        ("rows = 20", "rows = -2", "task 'fives'", "Fives's load failed at problems.py, line 15"),
        ("problems:Count", "problems:Unranked", "task 'count'", "Unranked.rank_by cannot be"),
        ('"problems:Count"\nsign = -1', '"problems:Idle"', "task 'count'", "must define run(self, arm, trial)"),
        ("stride = 5", "stride = -5", "arm 'fast'", "it counts up"),
        ("stride = 5", "stride = 0", "arm 'fast'", "ZeroDivisionError"),
        ("stride = 5", 'stride = "far"', "arm 'fast'", "stride cannot be 'far'"),
    ],
)
def test_a_faulty_class_is_located_before_any_work(dubio_run, tmp_path, old, new, place, cause):
    status, _, message = dubio_run(STUDY.replace(old, new))
    assert (status, (tmp_path / "runs").exists()) == (2, False)
    assert place in message
    assert cause in message


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("=cmd", 1), "starts with a letter"),
        (("score", "high"), "should be a number"),
        (("score", None), "should be a number"),
        (("score", np.ones((2, 2))), "flat sequence"),
        (("score", [1, [2, 3]]), "flat sequence"),
        (("score", [1, 2], [1]), "step for each value"),
        (("score", 1, 0.5), "whole-number step"),
        (("score", 1, np.nan), "whole-number step"),
    ],
)
def test_a_result_that_is_no_number_is_refused_where_it_is_logged(arguments, cause):
    with pytest.raises(dubio.InputError, match=cause):
        experiments.Trial(0, 0).log(*arguments)


def test_numbers_are_logged_in_any_form():
    trial, loss = experiments.Trial(0, 0), torch.tensor(2.0, requires_grad=True)
    trial.log("a", loss)
    trial.log("b", [loss, np.float32(3)], range(0, 20, 10))
    trial.log("c", pd.Series([True]))
    trial.log("d", [])
    assert trial._rows == [(0, "a", 2), (0, "b", 2), (10, "b", 3), (1, "c", 1)]


def test_what_cannot_be_saved_costs_no_results():
    class Unsavable:
        def save(self, path):
            raise dubio.InputError("it holds a lock")

    with pytest.warns(UserWarning, match="the policy was not saved: it holds a lock"):
        experiments.Trial(0, 0).save(Unsavable(), "policy")
    with pytest.raises(dubio.InputError, match="and a word"):
        experiments.Trial(0, 0).save(Unsavable(), "../policy")


def test_an_edit_to_ones_own_botorch_acquisition_outdates_its_trials(dubio_run, tmp_path):
    text = "from botorch.acquisition import UpperConfidenceBound\nclass Guess(UpperConfidenceBound): pass\n"
    (tmp_path / "methods.py").write_text(text)
    task = """[[task]]
        name = "branin"
        kind = "optimization"
        objective = { kind = "test_function", name = "branin" }
        budget = 1
        arm = [{ name = "own", acquisition = { kind = "front:Renamed", beta = 9.0 } }]"""
    assert dubio_run(task)[0] == 0
    assert "0 trials to run" in dubio_run((tmp_path / "runs/study/config.toml").read_text())[2]
    (tmp_path / "methods.py").write_text(text + "EDITED = True")
    assert "change to code.methods.py" in dubio_run(task)[2]


SCRIPT = """
if __name__ == "__main__":
    import dubio
    from dubio import experiments

    arm = {"name": "guess", "model": models.LinearRegression(), "method": Guess(level=100)}
    task = {"name": "d", "kind": "regression", "data": {"kind": "sklearn", "name": "diabetes"}, "arm": [arm]}
    assert not experiments.run({"seeds": [0, 1], "task": [task]}, "out", jobs=2).failures
    posterior = dubio.load("out/trials/d/guess/seed-1/model.dubio", code=Guess)
    assert posterior.method == Guess(level=100)
    print(round(posterior.predict([[0] * 10]).mean.item()))
"""


def test_a_class_of_the_running_script_reaches_other_processes_and_loads_there_again(tmp_path):
    (tmp_path / "script.py").write_text(METHODS + SCRIPT)
    finished = python("script.py", cwd=tmp_path)
    assert (finished.returncode, finished.stdout) == (0, "200\n"), finished.stderr
    assert json.loads((tmp_path / "out/run.json").read_text())["code_sha256"].keys() == {"script.py", "units.py"}


def test_a_class_with_no_name_is_refused_and_no_class_is_listed(dubio_run):
    class Local(experiments.Task):
        def run(self, arm, trial):
            trial.log("score", 1)

    with pytest.raises(dubio.InputError, match="define it with class at the top"):
        experiments.run({"task": [{"name": "local", "kind": Local, "arm": [{"name": "one"}]}]}, "out")
    before = catalogue()
    assert dubio_run(STUDY)[0] == 0
    assert catalogue() == before


def test_fit_and_predict_take_classes_and_functions(tmp_path, monkeypatch, capsys):
    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["dubio", *arguments])
        with pytest.raises(SystemExit):
            cli.main()
        return capsys.readouterr()

    (tmp_path / "rows.csv").write_text("x,y\n" + "".join(f"{i},{i * i}\n" for i in range(-4, 5)))
    fit, predict = ["fit", "rows.csv", "--target", "y", "--out", "m.dubio"], ["predict", "m.dubio", "rows.csv"]
    command(*fit, "--model", "linear_regression", "--method", '{ kind = "methods:Guess", level = 3 }')
    assert "--code MODULE" in command(*predict).err
    assert table(command(*predict, "--code", "methods").out).y_mean.tolist() == pytest.approx([6] * 9)

    (tmp_path / "units.py").write_text("print('noisy')\ndef squares(x): return x * x")
    command(*fit, "--model", model := '{ kind = "linear_regression", features = "units:squares" }')
    assert "--code '{" in command(*predict).err
    predicted = table(command(*predict, "--code", model).out)
    assert predicted.y_mean.tolist() == pytest.approx(predicted.y.tolist(), abs=0.05)

"""Ordinary habits in users' code and scripts, none of which may change a result unnoticed."""

import importlib
import json
import os
import sys

import pytest
import tomli_w

import dubio
from dubio import experiments
from dubio.core.settings import Settings, kinds_of
from dubio.experiments import cli
from dubio.experiments.commands.catalogue import catalogue
from tests.experiments.studies import LINEAR, table


def task(function, module="habits"):
    objective = {"kind": "function", "function": f"{module}:{function}", "factors": {"a": {"low": 0, "high": 1}}}
    return {"name": function, "kind": "optimization", "objective": objective, "budget": 1, "arm": [{"name": "one"}]}


def values(tasks, out, **options):
    return experiments.run({"task": tasks}, out, **options).table.query("metric == 'value'").value.tolist()


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    sys.modules.pop("habits", None)


HABITS = """
import os, random
import gymnasium, numpy as np, pyro, torch

torch.set_default_dtype(torch.float64)
rng, old, plain, own = np.random.default_rng(0), np.random.RandomState(), random.Random(), torch.Generator()

def noisy(a):
    return rng.random() + old.rand() + plain.random() + torch.rand(1, generator=own).item()

def third(a):
    return torch.tensor(1 / 3).item()

def learned(a):
    return pyro.param("weight", torch.tensor(a)).item()

def wandering(a):
    os.makedirs("scratch", exist_ok=True)
    os.chdir("scratch")
    return a

class Maze(gymnasium.Env):
    def __init__(self, prizes):
        self.observation_space, self.action_space = gymnasium.spaces.Box(0, 1), gymnasium.spaces.Discrete(2)
        prizes.append(np.random.rand())
        self.prize = sum(prizes)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return (seen := self.observation_space.sample()), self.prize + seen[0], True, False, {}
"""
MAZE = {"name": "maze", "kind": "control", "environment": "habits:Maze", "options": {"prizes": [5]}, "steps": 2}
MAZE["arm"] = [{"name": "mpc", "agent": {"kind": "mpc", "model": "linear_regression", "planner": {"horizon": 1}}}]


def test_state_in_a_module_does_not_pass_from_trial_to_trial(here):
    (here / "habits.py").write_text(HABITS)
    config = {"task": [*map(task, ("noisy", "third", "learned", "wandering")), MAZE]}
    whole = experiments.run(config, "whole", seeds=[0, 1]).table
    assert whole.query("task == 'third'").value.tolist() == [1 / 3] * 4
    assert whole.query("task == 'noisy'").value.nunique() == 2
    experiments.run(config, "parts", seeds=[1])
    experiments.run(config, "parts", seeds=[0, 1], jobs=2)
    assert (here / "parts/results.csv").read_text() == (here / "whole/results.csv").read_text()


def test_the_code_that_runs_is_the_code_that_was_hashed(here):
    def write(number):
        (here / "constants.py").write_text(f"C = {number}")
        os.utime(here / "constants.py", (0, 0))  # as within one second, when Python trusts its compiled copy

    for name in ("habits", "my-2nd"):
        (here / f"{name}.py").write_text("from constants import C\ndef f(a): return C\ng = f")
    write(1)
    tasks = [task("f"), task("g", "my-2nd")]
    assert values(tasks, "first") == [1, 1]
    write(2)
    assert values(tasks, "second") == [2, 2]
    edit = "def edit(a):\n    open('constants.py', 'w').write('C = 33')\n    return 0\n"
    (here / "habits.py").write_text(f"{edit}def late(a):\n    from constants import C\n    return C")
    assert values([task("edit"), task("late")], "third") == [0, 2]


def test_a_module_that_the_caller_holds_is_read_again_and_left_alone(here):
    (here / "habits.py").write_text("SCALE = 1\ndef f(a): return SCALE")
    habits, path = importlib.import_module("habits"), list(sys.path)
    (here / "habits.py").write_text("SCALE = 1\ndef f(a): return 20 * SCALE")
    own = task("f")
    own["objective"]["function"] = habits.f
    assert values([own], "edited") == [20]
    assert (sys.modules["habits"], sys.path) == (habits, path)
    habits.SCALE = 3
    with pytest.warns(UserWarning, match=r"habits\.SCALE is 3 here, but trials .* 1"):
        assert values([own], "set") == [20]


def test_a_listed_file_that_changes_during_the_run_stops_it(here):
    (here / "gain.txt").write_text("1")
    (here / "habits.py").write_text("def f(a):\n    open('gain.txt', 'w').write('22')\n    return a")
    with pytest.raises(dubio.InputError, match=r"gain\.txt changed during the run"):
        experiments.run({"files": ["gain.txt"], "task": [task("f")]}, "out")
    assert not list(here.rglob("result.json"))


def test_a_function_in_an_override_keeps_the_configs_own_folders(here):
    (here / "project").mkdir()
    (here / "project/other.py").write_text("def g(a): return 7")
    (here / "habits.py").write_text("def f(a): return 8")
    experiments.run({"folders": ["project"], "task": [task("g", "other"), task("f")]}, "first")
    overrides = {"task.f.objective.function": importlib.import_module("habits").f}
    assert experiments.run("first", "second", overrides=overrides).table.value.tolist() == [7, 7, 8, 8]


def test_none_is_not_turned_into_a_word(here):
    (here / "habits.py").write_text(HABITS)
    with pytest.raises(dubio.InputError, match=r"options, prizes: .* None"):
        experiments.run({"task": [MAZE | {"options": {"prizes": None}}]}, "out")
    (here / "t.csv").write_text("x,y\n" + "".join(f"{i % 7},{i}\n" for i in range(20)))
    data = {"kind": "table", "path": "t.csv", "target": "y", "time": None}
    arms = [{"name": "linear", "model": "linear_regression"}]
    assert not experiments.run({"task": [{"name": "t", "kind": "regression", "data": data, "arm": arms}]}, "t").failures


def test_standard_output_holds_only_the_results(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "loud.py").write_text(
        "import os, gymnasium\n"
        "def f(a): return os.system('echo simulating')\n"
        "def make():\n    print('making')\n    return gymnasium.make('CartPole-v1', max_episode_steps=2)"
    )
    config = {"task": [task("f", "loud"), MAZE | {"environment": "loud:make", "options": {}}]}
    (tmp_path / "study.toml").write_text(tomli_w.dumps(config))
    cli.run("study.toml")
    assert capfd.readouterr().out == (tmp_path / "runs/study/results.csv").read_text()


def test_a_folders_own_config_goes_on_with_it_whatever_the_order_of_keys(dubio_run, tmp_path):
    (tmp_path / "nested.py").write_text(
        "import pyro\n"
        "def f(a, a_rather_long_name_for_a_factor): return a\n"
        "def program(prior, y): pyro.sample('x', pyro.distributions.Normal(y, 1.0))\n"
        "def arguments(): return {'prior': {(0, 1): lambda: 0}, 'y': 1.0}"
    )
    text = """[[task]]
        name = "constrained"
        kind = "optimization"
        budget = 1
        arm = [{ name = "one" }]
        [task.objective]
        kind = "function"
        function = "nested:f"
        factors = { a = { low = 0, high = 1 }, a_rather_long_name_for_a_factor = { low = 0, high = 1 } }
        linear = [{ weights = { a = 1, a_rather_long_name_for_a_factor = 1 }, at_most = 1 }]
        [[task]]
        name = "program"
        kind = "sampling"
        program = "nested:program"
        grid.arguments = [{ prior = { scale = 2 }, y = 1.0 }, "nested:arguments"]
        arm = [{ name = "one", method = "laplace" }]"""
    assert dubio_run(text)[0] == 0
    message = dubio_run((tmp_path / "runs/study/config.toml").read_text())[2]
    assert "0 trials to run" in message
    assert "warning" not in message


def test_other_seeds_do_not_let_a_changed_arm_into_a_folder(dubio_run):
    dubio_run(LINEAR)
    status, _, message = dubio_run(LINEAR, "--seeds", "5", "--set", "task.*.test_fraction=0.5")
    assert (status, "seed 0 from before a change to task.test_fraction" in message) == (2, True)
    _, output, message = dubio_run(LINEAR, "--seeds", "5")
    assert (set(table(output).seed), "leave out 2 trials" in message) == ({5}, True)


def test_another_programs_folder_is_left_alone(dubio_run, tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"status": "COMPLETED"}))
    assert "run.json would be overwritten" in dubio_run(LINEAR, "--out", ".")[2]


CONTROL = '[[task]]\nname = "c"\nkind = "control"\nsteps = 1\narm = [{ name = "a", agent = "mpc" }]\n'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CONTROL + 'environment = "FrozenLake-v1"\noptions.map_name = "9x9"', "cannot make the environment"),
        (CONTROL + 'environment = "CartPole-v1"\ncopies = 1_000_000_000', "copies cannot be"),
        ("threads = 1_000_000\n" + CONTROL, "threads cannot be"),
        (LINEAR.replace('"linear_regression"', '"neural_network", module = "torch.nn:Linear"'), "failed at"),
        (LINEAR.replace('"linear_regression"', '"pyro_program", program = "json:a.b"'), "has no function 'a.b'"),
    ],
    ids=["options", "copies", "threads", "module", "attribute"],
)
def test_bad_input_gets_a_message_before_any_work(dubio_run, tmp_path, text, message):
    status, _, error = dubio_run(text)
    assert (status, message in error, (tmp_path / "runs").exists()) == (2, True, False)


def test_an_objective_that_gives_no_number_says_so(here):
    (here / "habits.py").write_text("def pair(a): return a, a\ndef huge(a): return 1e999\ndef forgot(a): pass")
    with pytest.warns(UserWarning, match="2 trials failed"):
        failures = experiments.run({"task": [*map(task, ("pair", "huge", "forgot"))]}, "out").failures
    assert all("or None for a failed run" in text for text in failures.values())
    assert "every run of the objective failed" in (here / "out/report.html").read_text()


def test_every_kind_is_listed():
    listed = {line.split(":")[0].strip() for line in catalogue().splitlines()}
    assert listed >= {kind for kind, cls in kinds_of(Settings).items() if cls.__module__.startswith("dubio.")}

import pandas as pd
import pytest

import dubio
from dubio.experiments.config.parsing import parse_config, read_config
from dubio.experiments.execution.runner import run_experiment
from dubio.experiments.problems.objectives import FunctionObjective
from tests.checks import check_close

CONFIG = """
seeds = [0, 1]

[[task]]
name = "arms"
kind = "bandit"
bandit = { kind = "process_arms", count = 5 }
steps = 30
arm = [{ name = "ucb", policy = { kind = "ucb", multiplier = "schedule" } }, { name = "thompson" }]

[[task]]
name = "labels"
kind = "active_learning"
data = { kind = "python", function = "dubio.experiments.objectives:waves" }
budget = 15
arm = [
  { name = "greedy", model = "linear_regression" },
  { name = "random", model = "linear_regression", rule = "random" },
]

[[task]]
name = "noisy"
kind = "optimization"
objective = { kind = "test_function", name = "branin" }
budget = 7
batch = 6
noise_sd = 1000
arm = [{ name = "default" }, { name = "random", random_every = 1 }]
"""


def test_the_decision_tasks_give_curves_from_a_common_start(tmp_path):
    assert not run_experiment(parse_config(CONFIG, "decisions", tmp_path), tmp_path / "out", 1).failures
    results = pd.read_csv(tmp_path / "out" / "results.csv")
    values = results.set_index(["task", "metric", "arm", "step", "seed"]).value.sort_index()
    assert (values["arms", "cumulative_regret", "ucb"] < values["arms", "bound", "ucb"]).all()
    check_close(
        values["arms", "average_regret", "thompson", 30] * 30, values["arms", "cumulative_regret", "thompson", 30]
    )
    assert values["labels", "rmse", "greedy", 10].equals(values["labels", "rmse", "random", 10])
    assert not values["labels", "rmse", "greedy", 15].equals(values["labels", "rmse", "random", 15])
    assert values["noisy", "value", "default", 6].equals(values["noisy", "value", "random", 6])
    assert values["noisy", "regret"].min() > 0
    assert (tmp_path / "out" / "report.html").read_text(encoding="utf-8").count("<img") == 3
    assert dubio.load(tmp_path / "out/trials/arms/ucb/seed-0/bandit.dubio").summary().pulls.sum() == 30


@pytest.mark.parametrize("name", ["optimization", "active-learning", "bandits"])
def test_a_shipped_config_resolves_to_itself(name, tmp_path):
    resolved = read_config(name).resolved()
    assert parse_config(resolved, name, tmp_path).resolved() == resolved


def test_a_function_objective_keeps_to_its_cardinality():
    factors, rule = {name: {"low": 0, "high": 1} for name in "abc"}, {"factors": ["a", "b", "c"], "at_most": 1}
    objective = FunctionObjective(function=lambda a, b, c: a + b + c, factors=factors, cardinality=[rule])
    settings = dubio.agents.Optimizer(objective.space(), maximize="y").ask(8)[list("abc")]
    assert (settings != 0).sum(axis=1).max() == 1

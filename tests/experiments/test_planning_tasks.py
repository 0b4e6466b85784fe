from io import StringIO

import pandas as pd
import pytest

import dubio
from dubio.experiments.config.parsing import parse_config, read_config
from dubio.experiments.execution.runner import run_experiment
from tests.checks import check_close

CONFIG = """
[[task]]
name = "cliff"
kind = "mdp"
environment = "CliffWalking-v1"
discount = 0.9
episodes = 3
arm = [{ name = "fastest" }, { name = "plain", solver = "value_iteration" }]

[[task]]
name = "chain"
kind = "exploration"
environment = "dubio/Chain-v0"
options = { states = 4 }
discount = 0.5
steps = 100
arm = [
  { name = "rmax", agent = { kind = "rmax", discount = 0.5, visits = 1 } },
]
"""


def test_the_tasks_give_exact_values_and_regret(tmp_path):
    assert not run_experiment(parse_config(CONFIG, "planning", tmp_path), tmp_path / "out", 1).failures
    values = pd.read_csv(tmp_path / "out/results.csv").set_index(["metric", "arm", "step"]).value.sort_index()
    check_close([*values["start_value"][["fastest", "plain"]], *values["return"]], [-7.458134] * 4, atol=1e-6)
    # Drifting from the start is worth 0.005 + 0.5 * 0.25, where swimming is worth 0.25.
    assert values["cumulative_regret", "rmax", 50] == values["cumulative_regret", "rmax", 100] > 0.12
    check_close(values["start_value", "rmax", 100], 0.25)
    assert (tmp_path / "out/report.html").read_text(encoding="utf-8").count("<img") >= 2
    assert dubio.load(tmp_path / "out/trials/cliff/plain/seed-0/solution.dubio").policy[36] == 0


def test_an_agent_is_not_judged_at_a_discount_that_it_was_not_given(tmp_path):
    with pytest.raises(dubio.InputError, match="give both the same"):
        parse_config(CONFIG.replace('"rmax", discount = 0.5', '"rmax"'), "planning", tmp_path)


@pytest.mark.parametrize("name", ["mdp", "exploration"])
def test_a_shipped_config_resolves_to_itself(name, tmp_path):
    resolved = read_config(name).resolved()
    assert parse_config(resolved, name, tmp_path).resolved() == resolved


LOGGED = """
import numpy as np


def table():
    x, target, a = np.random.default_rng(0).uniform(-1, 1, (3, 200))
    now, then = np.stack([x, target], 1), np.stack([x + 0.1 * a, target], 1)
    return {"observations": now, "actions": a, "rewards": -((x - target) ** 2), "next_observations": then}
"""


def test_a_config_begins_an_agent_from_a_log_and_reports_its_held_out_error(dubio_run, tmp_path):
    (tmp_path / "plant_history.py").write_text(LOGGED)
    task = '[[task]]\nname = "servo"\nkind = "control"\nenvironment = "dubio/Servo-v0"\nsteps = 1\nepisodes = 1\n'
    status, out, err = dubio_run(task + 'arm = [{ name = "a", agent = { kind = "mpc" }, log = "plant_history:table" }]')
    assert status == 0, err
    # One step teaches nothing, so only the log, which is exactly linear, can explain so small an error.
    assert pd.read_csv(StringIO(out)).set_index("metric").value["held_out_error"] < 0.1
    assert "held-out error" in (tmp_path / "runs/study/report.html").read_text(encoding="utf-8")

import pandas as pd
import pytest

import dubio
from dubio import models
from dubio.experiments.config.parsing import parse_config, read_config
from dubio.experiments.execution.runner import run_experiment

CONFIG = """
[[task]]
name = "mine"
kind = "pomdp"
problem = { kind = "pomdp_file", path = "mine.pomdp" }
backups = 1000
episodes = 50
arm = [{ name = "mixed" }, { name = "pbvi", search = "pbvi" }]

[[task]]
name = "solved at once"
kind = "pomdp"
problem = { kind = "tiger", discount = 0 }
arm = [{ name = "mixed" }]
"""


def test_a_users_file_gives_bounds_over_work(tmp_path):
    models.POMDP.tiger(discount=0.75).write(tmp_path / "mine.pomdp")
    assert not run_experiment(parse_config(CONFIG, "mine", tmp_path), tmp_path / "out", 1).failures
    results = pd.read_csv(tmp_path / "out" / "results.csv")
    values = results.set_index(["task", "metric", "arm", "step"]).value.sort_index()
    assert values["mine", "lower"].max() < 1.9334395
    assert values["mine", "upper"].min() > 1.9334385
    assert values["mine", "gap", "mixed"].iloc[-1] < 1e-4 < values["mine", "gap", "mixed", 0]
    assert (tmp_path / "out" / "report.html").read_text(encoding="utf-8").count("<img") == 2
    assert dubio.load(tmp_path / "out/trials/mine/pbvi/seed-0/plan.dubio").lower == pytest.approx(1.9334, abs=0.01)


@pytest.mark.parametrize(("text", "message"), [("discount: 1", "discount below 1"), ("discount: x", "line 1: 'x'")])
def test_a_file_that_cannot_be_solved_is_refused_before_any_work(text, message, tmp_path):
    (tmp_path / "mine.pomdp").write_text(f"{text} states: 1 actions: 1 observations: 1 T: 0 1 O: 0 1")
    with pytest.raises(dubio.InputError, match=f"task 'mine'.*{message}"):
        parse_config(CONFIG, "mine", tmp_path)


def test_the_shipped_config_resolves_to_itself(tmp_path):
    resolved = read_config("pomdp").resolved()
    assert parse_config(resolved, "pomdp", tmp_path).resolved() == resolved

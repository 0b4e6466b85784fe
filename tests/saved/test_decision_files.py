"""An optimizer with every kind of goal and constraint, and a bandit, as format 1 wrote them."""

from pathlib import Path

import pytest

import dubio
from dubio import agents, models
from tests.checks import check_close

FOLDER = Path(__file__).parent / "format-1"


def test_an_optimizer_keeps_its_goals_constraints_and_pending_run():
    optimizer = dubio.load(FOLDER / "optimizer_goals.dubio")
    assert optimizer.pareto_front().index.tolist() == [2, 3]
    assert optimizer.pending.to_numpy().tolist() == [[0.7, 0.3, 6]]
    run = optimizer.ask().iloc[0]
    assert abs(run.a + run.b - 1) < 1e-12
    assert 4 * run.a + run.k <= 9
    assert 0 <= run.p_feasible <= 1


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("optimizer", [1.053097, 1.423216]),
        ("optimizer_pool", [1.052281, 1.420291]),
        ("optimizer_thompson", [1.049569, 1.410456]),
        ("optimizer_goals", [1.790609, 2.024273, 6.698895, 7.249745, 5.6983, 6.227993]),
    ],
)
def test_an_optimizer_predicts_what_it_did(name, expected):
    optimizer = dubio.load(FOLDER / f"{name}.dubio")
    # The file holds the runs, not the fit, so the two agree only as closely as the search converges.
    check_close(optimizer.predict(optimizer.results[:1]).filter(regex="_(mean|upper)$").iloc[0], expected, 1e-4)


def test_the_first_optimizers_keep_the_model_and_the_acquisition_that_they_had():
    state = dubio.load(FOLDER / "optimizer.dubio")._state()
    assert state["acquisition"] == agents.ExpectedImprovement(over="predicted")
    assert (state["model"], state["tuned"]) == (models.GaussianProcess(), False)


def test_a_bandit_goes_on_choosing_as_it_did():
    bandit = dubio.load(FOLDER / "bandit.dubio")
    assert bandit.summary()["mean"].tolist() == [3 / 5, 1 / 3]
    assert "".join(bandit.choose() for _ in range(12)) == "uuuuuuuuuuvu"

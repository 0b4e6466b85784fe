import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import dubio
from dubio import agents, inference, models
from dubio.agents import Category, Integer, Optimizer, Pool, Real, Space
from dubio.agents.optimization.surrogate import Surrogate
from dubio.core.scaling import Units
from tests.checks import check_close, double

ACQUISITIONS = [agents.UCB(), agents.Thompson(), agents.ExpectedImprovement()]
MIXED = Space(
    {"temp": Real(20, 100), "rate": Real(0.3, 5, log=True), "cycles": Integer(1, 4), "solvent": Category(["w", "e"])}
)


def outcome(table):
    return -(((table.temp - 70) / 20) ** 2) + np.log(table.rate) + 0.2 * table.cycles + (table.solvent == "w")


def campaign(optimizer, sizes, function=outcome):
    for size in sizes:
        batch = optimizer.ask(size)
        optimizer.tell(batch.assign(y=function(batch), note="ignored"))
    return optimizer.results


def surrogate(model, method=None):
    x = np.linspace(0, 1, 8)
    posterior = dubio.fit(model, x, (1e9 + 1e-3 * np.sin(5 * x))[:, None], method)
    return posterior, Surrogate(posterior, Units.identity(1), Units(double([1e9]), double([1e-3])), 0)


def test_ucb_and_expected_improvement_have_their_closed_forms_in_any_units():
    (posterior, model), points = surrogate(models.GaussianProcess()), double([[0.27], [0.35]])
    predictive, observed = posterior.predict(points), double([[0.0], [2 / 7]])
    mean, sd = (predictive.mean[:, 0] - 1e9) / 1e-3, predictive.epistemic_variance[:, 0].sqrt() / 1e-3
    check_close(agents.UCB(multiplier=3)._build(model, observed, None, 0)(points[:, None]), mean + 3 * sd, atol=2e-4)
    z = (mean - (posterior.predict(observed).mean.max() - 1e9) / 1e-3) / sd
    improvement = agents.ExpectedImprovement()._build(model, observed, None, 0)(points[:, None]).exp()
    check_close(improvement, sd * (z * stats.norm.cdf(z) + stats.norm.pdf(z)), atol=3e-4)


def test_thompson_picks_an_arm_with_the_probability_that_it_is_best():
    _, model = surrogate(models.GaussianProcess(noise_variance=1e-7))
    arms, count = double([[0.2], [0.45]]), 300
    law = model.posterior(arms).distribution
    difference = double([1, -1])
    chance = stats.norm.cdf(float(difference @ law.mean / (difference @ law.covariance_matrix @ difference).sqrt()))
    wins = [agents.Thompson()._build(model, arms, None, seed)(arms[:, None]).argmax() == 0 for seed in range(count)]
    assert 0.1 < chance < 0.9
    assert abs(np.mean(wins) - chance) < 4 * (chance * (1 - chance) / count) ** 0.5


@pytest.mark.parametrize("acquisition", ACQUISITIONS, ids=repr)
def test_a_neural_acquisition_is_a_fixed_differentiable_function(acquisition):
    _, model = surrogate(models.NeuralNetwork(), inference.Ensemble(steps=50))
    score, points = (
        acquisition._build(model, double([[0.1]]), None, 0),
        double([[[0.4]], [[0.9]], [[0.4]]]).requires_grad_(),
    )
    values = score(points)
    check_close(values[[0, 0]].detach(), [values[2].item(), score(points[:1]).item()])
    assert torch.autograd.grad(values.sum(), points)[0].isfinite().all()


def test_it_finds_a_mixed_optimum_on_an_edge_with_valid_settings_and_predictions():
    optimizer = Optimizer(MIXED, maximize="y")
    results = campaign(optimizer, [4] * 6)
    assert results.y.max() > np.log(5) + 1.8 - 0.01
    assert results.rate.between(0.3, 5).all()
    assert set(results.cycles) <= {1, 2, 3, 4}
    batch = optimizer.ask(3)
    assert list(batch) == ["temp", "rate", "cycles", "solvent", "y_mean", "y_lower", "y_upper"]
    check_close(batch.y_mean, outcome(batch), atol=0.3)


@pytest.mark.parametrize("acquisition", ACQUISITIONS, ids=repr)
def test_minimising_mirrors_maximising(acquisition):
    up, down = (
        Optimizer(MIXED, acquisition=acquisition, initial=6, **{goal: "y"}) for goal in ("maximize", "minimize")
    )
    campaign(up, [6, 2])
    campaign(down, [6, 2], lambda table: -outcome(table))
    high, low = up.ask(1), down.ask(1)
    assert high[list(MIXED.factors)].equals(low[list(MIXED.factors)])
    check_close(low[["y_mean", "y_lower", "y_upper"]], -high[["y_mean", "y_upper", "y_lower"]])


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("told", [True, False])
def test_a_small_grid_is_used_up_without_a_repeat(size, told):
    optimizer, batches = Optimizer(Space({"a": Integer(1, 4), "b": Integer(1, 4)}), maximize="y"), []
    for _ in range(16 // size):
        batches.append(optimizer.ask(size))
        if told:
            optimizer.tell(batches[-1].assign(y=batches[-1].a * batches[-1].b))
    assert len(pd.concat(batches)[["a", "b"]].drop_duplicates()) == 16
    with pytest.raises(dubio.SpaceExhausted):
        optimizer.ask()


def test_a_pool_offers_only_its_rows_and_a_failed_run_is_not_repeated(tmp_path):
    pool = pd.DataFrame({"dose": [0.5, 1.5, 2.5, 2.5], "salt": ["a", "b", "a", "a"], "batch": 7})
    optimizer = Optimizer(Pool(pool), minimize="y")
    optimizer.tell(pool[:1].assign(y=np.nan))
    optimizer.save(tmp_path / "pool")
    with pytest.warns(UserWarning, match="only 2 untried"):
        assert sorted(dubio.load(tmp_path / "pool").ask(3).dose) == [1.5, 2.5]
    assert optimizer.results.y.isna().all()


def test_a_reopened_optimizer_continues_exactly(tmp_path):
    whole, first, retold = (Optimizer(MIXED, maximize="y", initial=2, seed=5) for _ in range(3))
    retold.tell(campaign(first, [1] * 3))
    first.save(tmp_path / "optimizer")
    expected = campaign(whole, [1] * 6)
    assert campaign(dubio.load(tmp_path / "optimizer"), [1] * 3).equals(expected)
    assert campaign(retold, [1] * 3).equals(expected)


def test_a_setting_that_the_lab_rounded_is_no_longer_pending():
    optimizer = Optimizer(MIXED, maximize="y")
    optimizer.tell(optimizer.ask(3)[:2].round({"temp": 0}).assign(y=[1, 2]))
    assert "2 results, 1 pending" in repr(optimizer)


ROW = {"temp": [30], "rate": [1.0], "cycles": [2], "solvent": ["w"], "y": [1.0]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"solvent": ["W"]}, r"unknown value 'W' \(row 0\); did you mean 'w'"),
        ({"cycles": [2.5]}, "whole numbers"),
        ({"rate": [0]}, "must be positive"),
        ({"temp": [np.nan]}, "'temp' has 1 missing value"),
        ({"y": ["high"]}, "the column 'y' must be"),
        ({"y": [np.inf]}, "infinite"),
    ],
)
def test_bad_results_are_refused_whole(change, message):
    optimizer = Optimizer(MIXED, maximize="y")
    with pytest.raises(dubio.InputError, match=message):
        optimizer.tell(pd.DataFrame(ROW | change))
    assert optimizer.results.empty


def test_a_classifier_is_asked_about_the_rows_nearest_its_boundary():
    x = np.linspace(-3, 3, 60)
    posterior = dubio.fit(models.LogisticRegression(), x, x + np.sin(20 * x) > 0)
    assert agents.select(posterior, [-2.0, 0.05, 2.5, -0.8], 2).tolist() == [1, 3]
    with pytest.raises(dubio.InputError, match="cannot select 3 of 2"):
        agents.select(posterior, [0, 1], 3)


@pytest.mark.parametrize("seed", range(3))
def test_suggestions_move_away_from_where_runs_fail(seed):
    optimizer = Optimizer(Space({"x": Real(0, 1)}), maximize="y", seed=seed)
    results = campaign(optimizer, [1] * 20, lambda table: table.x.where(table.x <= 0.8))
    assert results.y.max() > 0.75
    assert results.y[10:].isna().mean() <= 0.3


def test_a_pool_knows_its_rows_after_they_have_been_float32():
    pool = pd.DataFrame({"x": [0.1, 0.2, 0.3]})
    optimizer = Optimizer(Pool(pool), maximize="y")
    optimizer.tell(pool.astype("float32").assign(y=[1, 2, 3]))
    with pytest.raises(dubio.SpaceExhausted):
        optimizer.ask()

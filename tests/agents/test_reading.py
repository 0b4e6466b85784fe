"""What an optimizer says about its campaign, and whether that can be believed."""

import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from scipy.special import logsumexp

import dubio
from dubio import agents, models
from dubio.agents import Category, Optimizer, Pool, Real, Space
from dubio.agents.optimization.fitting.hyperparameters import Hyperposterior, NoiseAlone, matern
from dubio.agents.optimization.fitting.mixture import ProcessMixture
from dubio.inference.gp.posteriors.exact import ExactBelief
from tests.checks import check_close, double

SQUARE, CUBE = (Space(dict.fromkeys(names, Real(0, 1))) for names in ("ab", "abc"))


def runs(count, names="abc", seed=0):
    return pd.DataFrame(stats.qmc.LatinHypercube(len(names), rng=seed).random(count), columns=list(names))


def told(space, table, **options):
    optimizer = Optimizer(
        space, **(options if {"maximize", "minimize"} & set(options) else options | {"maximize": "y"})
    )
    optimizer.tell(table)
    return optimizer


def bowl(table):
    return (table.a - 0.3) ** 2 + (table.b - 0.4) ** 2


def test_the_sampler_and_the_evidence_agree_with_weighted_draws_from_the_prior():
    x, rng = np.linspace(0, 1, 9)[:, None], np.random.default_rng(0)
    density = Hyperposterior(x, stats.zscore(np.sin(5 * x[:, 0]) + 0.4 * np.cos(40 * x[:, 0])), [0])
    prior = rng.standard_normal((12_000, density.size))
    logs = np.array([density(point, False)[0] + point @ point / 2 for point in prior])
    weights = np.exp(logs - logsumexp(logs))
    root, evidence = density.laplace(mode := density.mode())
    assert abs(evidence - logsumexp(logs, b=1 / len(logs))) < 0.7  # Laplace's error: a factor of 2 in the odds
    chain = density.sample(mode, root, 4000, rng)
    for power in (1, 2):
        batches, exact = (chain**power).reshape(20, -1, density.size).mean(1), weights @ prior**power
        errors = np.sqrt(batches.var(0, ddof=1) / 20 + weights**2 @ (prior**power - exact) ** 2)
        assert (np.abs(batches.mean(0) - exact) < 5 * errors).all()


def test_the_evidence_for_noise_alone_is_the_integral_over_its_priors():
    y, logs = np.array([-1.2, 0.1, 0.4, 1.5, 0.3]), np.linspace(-6, 6, 121)
    each = [stats.multivariate_normal.logpdf(y, cov=1 + np.exp(log) * np.eye(5)) for log in logs]
    check_close(NoiseAlone.of(y).log_evidence, logsumexp(each + stats.norm.logpdf(logs), b=0.1), 1e-6)


def test_the_mixture_has_the_moments_and_gradients_of_its_exact_processes():
    rng = np.random.default_rng(0)
    x, y, points = rng.random((12, 3)), rng.normal(size=12), double(rng.random((2, 3, 3)))
    points[1, 1:] = points[0, 1:]
    draws = Hyperposterior(x, y, [0, 1]).hyperparameters(0.5 * rng.normal(size=(4, 6)))
    mixture, parts = ProcessMixture(draws, x, y), []
    for kernel, noise, (level, slope) in zip(*draws, strict=True):
        exact = ExactBelief(matern(kernel), noise, double(x[:, :2]), double(y - level - slope * x[:, 2]))
        mean, covariance = exact.joint(points[..., :2])
        parts.append((mean + level + slope * points[..., 2], covariance))
    means, covariances = map(torch.stack, zip(*parts, strict=True))
    offsets = (means - means.mean(0))[..., None]
    expected = means.mean(0), (covariances + offsets @ offsets.mT).mean(0)
    for at in (points, points.clone().requires_grad_()):
        for found, exact in zip(mixture.joint(at), expected, strict=True):
            check_close(found.detach(), exact, atol=1e-9)
        check_close(mixture.predict(at[0]).epistemic_variance[:, 0].detach(), expected[1][0].diagonal(), atol=1e-9)
    assert torch.autograd.gradcheck(mixture.joint, at, atol=1e-4)
    values = mixture.draw(2000, torch.Generator().manual_seed(0))(points[:1])[0][..., 0]
    assert ((values.mean(0) - expected[0][0]).abs() < 5 * values.std(0) / 2000**0.5).all()


def test_pure_noise_gets_a_best_near_its_mean_an_interval_that_covers_and_a_word():
    chances, excess, words = [], [], 0
    grid = Pool(runs(200))
    for seed in range(20):
        table = runs(20, seed=seed).assign(y=np.random.default_rng(seed).normal(50, 5, 20))
        with warnings.catch_warnings(record=True, action="always") as caught:
            best = told(grid, table).best_predicted()
        words += any("no signal yet in y" in str(warning.message) for warning in caught)
        chances.append(np.diff(stats.norm.cdf([best["y_lower"], best["y_upper"]], 50, 5)))
        excess.append(best["y_mean"] - 50)
    assert words >= 17  # the odds of a false signal are bounded by 1 in 9, and are far less in practice
    assert abs(np.mean(chances) - 0.9) < 0.05 + 3 * stats.sem(chances)
    assert np.median(excess) < 2.5  # the best of 20 measurements is 9 above the mean


def test_a_clear_pattern_gets_no_such_word():
    table = runs(20).assign(y=lambda t: 10 * t.a + np.random.default_rng(0).normal(size=20))
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert told(CUBE, table).best_predicted()["a"] > 0.8


def test_a_penalty_in_a_corner_does_not_hide_the_bowl():
    optimizer = agents.minimize(lambda a, b: 1000 if a > 0.6 < b else (a - 0.3) ** 2 + (b - 0.4) ** 2, SQUARE, 25)
    assert optimizer.best_observed()["value"] < 1e-3
    optimizer = told(
        SQUARE, runs(40, "ab").assign(y=lambda t: bowl(t).mask((t.a > 0.6) & (t.b > 0.6), 1e3)), minimize="y"
    )
    corner, bottom = optimizer.predict(pd.DataFrame({"a": [0.85, 0.3], "b": [0.85, 0.4]})).y_mean
    assert corner > 500
    assert abs(bottom) < 0.01


@pytest.mark.parametrize("slip", [100, -100])
def test_one_wild_result_does_not_move_the_best(slip):
    table = runs(25, "ab").assign(y=bowl)
    table.loc[table.y.argsort()[8], "y"] = slip
    best = told(SQUARE, table, minimize="y").best_predicted()
    check_close([best["a"], best["b"], best["y_mean"]], [0.3, 0.4, 0], atol=0.03)


def test_a_far_worse_result_that_the_front_needs_is_kept():
    table = runs(20, "ab").assign(y=lambda t: t.a + (t.b > 0.7), cost=lambda t: t.a + 100 * (t.b > 0.7))
    assert told(SQUARE, table, maximize="y", minimize="cost")._known().ordinary.all()
    assert not told(SQUARE, table, minimize="cost")._known().ordinary.all()


def test_importance_has_intervals_ignores_a_fixed_factor_and_is_the_same_for_a_limit():
    noise = np.random.default_rng(0).normal(size=30)
    table = runs(30).assign(c=0.5, y=lambda t: 2 * t.a + t.b + 0.05 * noise, cost=lambda t: t.b)
    shares = told(CUBE, table).importance(intervals=True)
    check_close(shares.y, [0.8, 0.2, 0], atol=0.08)
    assert (shares.y_lower < shares.y)[:2].all()
    assert (shares.y < shares.y_upper)[:2].all()
    assert shares.y_lower.isna().tolist() == [False, False, True]
    vague = told(CUBE, table.assign(y=table.y + 0.3 * noise)).importance(intervals=True)
    assert (vague.y_upper - vague.y_lower).a > 2 * (shares.y_upper - shares.y_lower).a
    limited = told(CUBE, table, minimize="cost", limits={"y": (1.5, None)}).importance()
    assert list(limited) == ["cost", "y"]
    check_close(limited.y, shares.y)


def test_no_setting_within_the_limits_is_predicted_to_beat_the_best_predicted():
    names, rng = "abcdef", np.random.default_rng(0)
    table = runs(40, names).assign(cost=lambda t: t[[*names]] @ np.arange(1, 7))
    table["strength"] = np.sqrt(table[[*names]] + 0.1).sum(axis=1) + 0.05 * rng.normal(size=40)
    space = Space(dict.fromkeys(names, Real(0, 1)))
    optimizer = told(space, table, minimize="cost", limits={"strength": (4.6, None)})
    best = optimizer.best_predicted()
    nearby = (np.array([best[name] for name in names]) + 0.1 * rng.normal(size=(2000, 6))).clip(0, 1)
    rivals = optimizer.predict(pd.concat([table, optimizer.ask(), pd.DataFrame(nearby, columns=[*names])]))
    assert best["p_feasible"] >= 0.5
    assert best["cost_mean"] < rivals.cost_mean[rivals.p_feasible >= 0.5].min() + 0.01 * table.cost.std()


@pytest.mark.parametrize("model", [None, models.LinearRegression()], ids=["default", "linear"])
def test_a_held_out_prediction_is_that_of_an_optimizer_that_was_not_told_the_run_or_its_replicate(model):
    table = runs(10).iloc[[*range(10), 3]].assign(y=lambda t: t.a + 0.1 * np.sin(np.arange(11)))
    table.iloc[7, -1] = np.nan
    found, others = told(CUBE, table, model=model).cross_validate(), told(CUBE, table.drop(3), model=model)
    assert list(found) == [*"abc", "y", "y_mean", "y_lower", "y_upper"]
    check_close(found.y.fillna(9), table.y.fillna(9))
    check_close(found.iloc[[3, 10], 4:], others.predict(table.loc[3]).iloc[:, 3:6], 1e-9)
    assert Optimizer(CUBE, maximize="y").cross_validate().empty


def test_the_hint_gives_the_chance_of_a_stated_gain():
    """Under a line with a known posterior, the chance is that of its slope."""
    x = np.tile(np.linspace(0.5, 0, 10), 2)
    table = pd.DataFrame({"x": x, "y": x + 0.1 * np.random.default_rng(0).normal(size=20)})
    optimizer = told(Space({"x": Real(0, 1)}), table, model=models.LinearRegression())
    gains = optimizer._known().fits["y"].posterior.draw(20_000)([[0.5], [1.0]]).diff(dim=1).flatten()
    for chance in (0.2, 0.7):
        hint = optimizer.stopping_hint(gain=float(gains.quantile(1 - chance)))
        assert abs(hint.chance - chance) < 4 * (chance * (1 - chance) / 256) ** 0.5
        assert not hint.stop
    assert "the chance that more runs gain 5 in y is under 1%" in str(hint := optimizer.stopping_hint(5))
    assert hint.stop
    with pytest.raises(dubio.InputError, match="'z', which is no objective"):
        optimizer.stopping_hint({"z": 1})


def test_the_hint_does_not_stop_on_a_plateau_on_noise_or_after_two_runs_of_a_new_substrate():
    pool = pd.DataFrame({"x": np.linspace(0, 1, 61)})
    plateau = pool[::2].assign(y=lambda t: np.tanh(8 * t.x).round(2))
    assert "plateau" in told(Pool(pool), plateau).stopping_hint().reason
    assert "no signal" in told(CUBE, runs(24).assign(y=np.tile([1.0, -1, 0.3, -0.4], 6))).stopping_hint().reason
    old = pd.DataFrame({"x": np.linspace(0.6, -0.35, 20) % 1, "substrate": "old"})
    table = pd.concat([old, old[:2].assign(substrate="new")]).assign(y=lambda t: -((t.x - 0.6) ** 2))
    assert told(Space({"x": Real(0, 1)}), table[:20]).stopping_hint().stop
    assert not told(Space({"x": Real(0, 1), "substrate": Category(["old", "new"])}), table).stopping_hint().stop


def test_no_campaign_on_branin_stalls():
    def branin(a, b):
        return (b - 5.1 * (a / 2 / np.pi) ** 2 + 5 * a / np.pi - 6) ** 2 + 10 * (1 - 1 / 8 / np.pi) * np.cos(a) + 10

    for seed in range(4):
        optimizer = Optimizer(Space({"a": Real(-5, 10), "b": Real(0, 15)}), minimize="y", seed=seed)
        for _ in range(10):
            optimizer.tell(optimizer.ask(4).assign(y=lambda t: branin(t.a, t.b)))
        assert optimizer.best_observed()["y"] < 0.3979 + 0.2  # a stall on the edge leaves 1.55


def test_a_peak_that_was_found_with_one_solvent_is_expected_with_another():
    space, x = Space({"x": Real(0, 1), "solvent": Category(list("pqr"))}), np.linspace(0, 1, 9)
    table = pd.DataFrame({"x": [*x, 0, 1, 0, 1], "solvent": [*"p" * 9, *"qqrr"]})
    optimizer = told(space, table.assign(y=np.exp(-(((table.x - 0.5) / 0.25) ** 2))))
    assert optimizer.predict(pd.DataFrame({"x": [0.5], "solvent": ["r"]})).y_upper[0] > 0.9


def test_intervals_cover_the_suggestions_from_a_rugged_pool():
    """As with the crossed barrels, each row has a merit of its own, which grows with the result."""
    inside = []
    for seed in range(6):
        pool = runs(300, seed=seed)
        merits = np.exp(-4 * bowl(pool) + 0.2 * np.random.default_rng(seed).normal(size=300))
        optimizer = told(Pool(pool), (known := pool.assign(y=merits))[:12])
        for _ in range(7):
            optimizer.tell(batch := optimizer.ask(4).merge(known))
            inside.append(batch.y.between(batch.y_lower, batch.y_upper).mean())
    assert abs(np.mean(inside) - 0.9) < 0.05 + 3 * (0.09 / (4 * len(inside))) ** 0.5


def test_two_factors_that_matter_are_found_among_thirty():
    names = ["a", "b", *(f"idle{i}" for i in range(28))]
    table = runs(140, names).assign(y=lambda t: np.sin(5 * t.a) + np.cos(4 * t.b))
    found = told(Space(dict.fromkeys(names, Real(0, 1))), table[:40]).predict(table[40:])
    assert (found.y_mean - table.y[40:]).std() < 0.4 * table.y.std()

import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import dubio
from dubio import agents, inference, models
from dubio.agents import Category, Integer, Optimizer, Pool, Real, Space
from dubio.inference.warping import YeoJohnsonWarp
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


def test_it_finds_a_mixed_optimum_on_an_edge_with_valid_settings_and_predictions():
    optimizer = Optimizer(MIXED, maximize="y")
    results = campaign(optimizer, [4] * 6)
    assert results.y.max() > np.log(5) + 1.8 - 0.01
    assert results.rate.between(0.3, 5).all()
    assert set(results.cycles) <= {1, 2, 3, 4}
    batch = optimizer.ask(3)
    assert list(batch) == ["temp", "rate", "cycles", "solvent", "y_mean", "y_lower", "y_upper", "y_p_improve"]
    near = optimizer.predict(results.nlargest(3, "y").assign(temp=lambda t: t.temp - 2))  # the batch may now explore
    check_close(near.y_mean, outcome(near), atol=0.3)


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
    check_close(low.y_p_improve, high.y_p_improve)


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


LINE = Space({"x": Real(0, 1)})


def told(table, space=LINE, **options):
    optimizer = Optimizer(
        space, **(options if {"maximize", "minimize"} & set(options) else options | {"maximize": "y"})
    )
    optimizer.tell(pd.DataFrame(table))
    return optimizer


def hill(x, noise=0.0):
    return -10 * (x - 0.6) ** 2 + noise * np.random.default_rng(0).normal(size=len(x))


def test_warm_starts_do_not_make_a_suggestion_depend_on_how_the_results_arrived(tmp_path):
    options = {"maximize": "y", "model": models.NeuralNetwork(hidden=(8,)), "method": inference.Ensemble(steps=60)}
    stepwise, at_once = Optimizer(MIXED, **options), Optimizer(MIXED, **options)
    at_once.tell(campaign(stepwise, [10, 1, 2, 1]))
    stepwise.save(tmp_path / "optimizer")
    expected = stepwise.ask(1)
    assert at_once.ask(1).equals(expected)
    assert dubio.load(tmp_path / "optimizer").ask(1).equals(expected)


def test_suggestions_change_with_the_units_and_with_nothing_else():
    x = np.linspace(0.05, 0.95, 9)
    plain = told({"x": x, "y": hill(x, 0.1)}).ask(1)
    odd = told({"x": 1e9 + 1e3 * x, "y": 1e-9 * hill(x, 0.1) + 1e-3}, Space({"x": Real(1e9, 1e9 + 1e3)})).ask(1)
    check_close((odd.x - 1e9) / 1e3, plain.x, atol=1e-3)
    check_close((odd.y_upper - 1e-3) / 1e-9, plain.y_upper, atol=1e-3)


def test_the_chance_of_improving_is_that_of_the_predicted_measurement():
    x = np.linspace(0, 1, 12)
    optimizer = told({"x": x, "y": (y := hill(x, 0.3))}, model=models.GaussianProcess())
    batch = optimizer.ask(3)
    sd = (batch.y_upper - batch.y_lower) / (2 * stats.norm.ppf(0.95))
    check_close(batch.y_p_improve, stats.norm.sf(y.max(), batch.y_mean, sd), atol=1e-9)
    assert optimizer.predict(batch[::-1]).round(9).equals(batch[::-1].round(9))


def test_a_lucky_run_is_the_best_observed_but_not_the_best_predicted():
    x = np.repeat(np.linspace(0, 1, 11), 4)
    y = hill(x, 0.4)
    y[12] = 1.2
    optimizer = told({"x": x, "y": y})
    assert optimizer.best_observed() == {"x": pytest.approx(0.3), "y": 1.2}
    best = optimizer.best_predicted()
    assert abs(best["x"] - 0.6) < 0.12
    assert best["y_lower"] < 0 < best["y_upper"]
    assert Optimizer(LINE, maximize="y").best_observed() is Optimizer(LINE, maximize="y").best_predicted() is None


@pytest.mark.parametrize("acquisition", ACQUISITIONS, ids=repr)
def test_a_large_batch_is_spread_out_even_when_the_best_is_a_corner(acquisition):
    x = np.linspace(0, 1, 6)
    batch = told({"x": x, "y": x}, acquisition=acquisition).ask(12)
    assert np.diff(np.sort(batch.x)).min() >= 0.01
    assert not batch.x.isin(x).any()


def test_replicates_and_repeats_happen_only_when_asked_for():
    grid, runs = Space({"x": Integer(1, 4)}), {"x": [1, 2, 3, 4], "y": [1, 5, 2, np.nan]}
    with pytest.raises(dubio.SpaceExhausted):
        told(runs, grid).ask()
    optimizer = told(runs, grid, repeats=True)
    batch = optimizer.ask(3, replicates=2)
    assert sorted(batch.x) == [1, 1, 2, 2, 3, 3]
    optimizer.tell(batch[:1].assign(y=4))
    assert optimizer.pending.x.tolist() == batch.x[1:].tolist()


def test_runs_under_way_are_avoided_until_they_are_cancelled():
    optimizer, busy = Optimizer(Space({"x": Integer(1, 3)}), maximize="y"), pd.DataFrame({"x": [1, 3]})
    optimizer.add_pending(busy)
    assert optimizer.ask().x.tolist() == [2]
    optimizer.cancel(busy[:1])
    with pytest.raises(dubio.InputError, match=r"not pending \(rows 0\)"):
        optimizer.cancel(busy)
    assert optimizer.ask().x.tolist() == [1]


def test_a_neighbouring_coarse_step_does_not_clear_a_pending_run():
    optimizer = Optimizer(Space({"x": Integer(0, 40), "z": Real(0, 1)}), maximize="y")
    batch = optimizer.ask()
    optimizer.tell(batch.assign(x=batch.x + 1, y=1))
    assert len(optimizer.pending) == 1


def test_random_picks_ignore_the_results():
    x = np.linspace(0, 1, 7)
    up, down = (told({"x": x, "y": sign * x}, random_every=3).ask(2).x for sign in (1, -1))
    assert up[0] > 0.8 > 0.2 > down[0]
    assert up[1] == down[1]


def test_a_better_run_outside_the_ranges_informs_without_setting_the_bar():
    x = np.array([*np.linspace(0, 1, 8), 3.0])
    batch = told({"x": x, "y": np.where(x > 2, 3.0, hill(x))}, model=models.GaussianProcess()).ask()
    assert abs(batch.x[0] - 0.6) < 0.05


def test_the_stopping_hint_waits_for_the_optimum_and_then_gives_its_reason():
    optimizer = Optimizer(LINE, maximize="y")
    campaign(optimizer, [4], lambda table: hill(table.x))
    assert "too early" in optimizer.stopping_hint().reason
    while not (hint := optimizer.stopping_hint()).stop and len(optimizer.results) < 25:
        campaign(optimizer, [1], lambda table: hill(table.x))
    assert str(hint).startswith("Consider stopping: the best result has not clearly improved")
    assert optimizer.best_observed()["y"] > -1e-3
    assert "all 2 settings" in told({"x": [1, 2], "y": [0, 1]}, Space({"x": Integer(1, 2)})).stopping_hint().reason


def test_the_hint_says_to_go_on_while_most_of_the_space_is_unseen():
    x = np.linspace(0.15, 0, 14)
    hint = told({"x": x, "y": np.sin(10 * x)}).stopping_hint()
    assert not hint.stop
    assert hint.chance > 0.1


def test_a_campaign_that_has_found_nothing_is_not_told_to_stop():
    x = np.linspace(0, 1, 14)
    assert "all the same" in told({"x": x, "y": 0}).stopping_hint().reason
    assert "fewer than two" in told({"x": x, "y": np.nan}).stopping_hint().reason


def test_the_warp_has_an_inverse_everywhere_and_is_scipys_transform_within_the_data():
    values = -np.random.default_rng(0).lognormal(size=(40, 1))
    warp, far = YeoJohnsonWarp.of(double(values)), double([[-1e3], [-1.0], [0.0], [1e3]])
    assert warp.power > 2
    check_close(warp.to_model(double(values))[:, 0], stats.yeojohnson(stats.zscore(values[:, 0]), warp.power))
    check_close(warp.to_user(warp.to_model(far)), far, atol=1e-9)


def test_warped_predictions_agree_with_each_other():
    x = np.linspace(0, 1, 12)
    optimizer, at = told({"x": x, "y": -np.exp(hill(x, 0.3) * -1)}), pd.DataFrame({"x": [0.05]})
    fit, (_, mean, low, high, _) = optimizer._known().fits["y"], optimizer.predict(at).iloc[0]
    check_close(fit.chance_between(fit.predict(double([[0.05]])), low, high), [0.9])
    edges = np.linspace(6 * low - 5 * high, 6 * high - 5 * low, 330)
    shares = [float(fit.chance_between(fit.predict(double([[0.05]])), *ends)) for ends in itertools.pairwise(edges)]
    check_close(np.dot(shares, edges[1:] + edges[:-1]) / 2, mean, atol=2e-3 * (high - low))


def test_importance_is_each_factors_share_of_the_variance():
    space = Space({"a": Real(0, 1), "b": Real(0, 1), "idle": Real(0, 1), "c": Category(["u", "v"])})
    optimizer = Optimizer(space, maximize="y", model=models.LinearRegression(), initial=32)
    campaign(optimizer, [32], lambda table: 2 * table.a + table.b + (table.c == "u"))
    check_close(optimizer.importance().y, np.array([4, 1, 0, 3]) / 8, atol=0.07)


def test_minimize_takes_keywords_or_a_dictionary_and_keeps_failures():
    space = Space({"x": Real(-1, 1), "k": Integer(0, 2)})
    by_keyword = agents.minimize(lambda x, k: None if k == 0 else (x - 0.3) ** 2 + k, space, 16, seed=1)
    by_dictionary = agents.minimize(lambda p: np.nan if p["k"] == 0 else (p["x"] - 0.3) ** 2 + p["k"], space, 9, seed=1)
    assert by_dictionary.results.equals(by_keyword.results[:9])
    assert by_keyword.results.value.isna().any()
    assert by_keyword.best_observed()["value"] < 1.001
    assert len(agents.minimize(lambda k: k, Space({"k": Integer(0, 2)}), 10).results) == 3
    with pytest.raises(dubio.InputError, match="one number"):
        agents.minimize(lambda x, k: [x, k], space, 3)
    with pytest.raises(dubio.InputError, match="keywords x, k"):
        agents.minimize(lambda a, b: a, space, 3)


def test_a_given_prior_mean_keeps_its_sign_when_minimising():
    model = models.GaussianProcess(mean=50.0, kernel=models.kernels.Matern(lengthscale=0.05, variance=1.0))
    optimizer = Optimizer(Space({"x": Real(0, 1)}), minimize="y", model=model)
    optimizer.tell(pd.DataFrame({"x": [0, 0.1, 0.2], "y": [49, 51, 50.5]}))
    check_close(optimizer.predict(pd.DataFrame({"x": [1.0]})).y_mean, [50], 1e-6)


def test_fine_steps_are_rounded_by_the_lab_and_spaced_like_continuous_ones():
    optimizer = Optimizer(Space({"n": Integer(100, 3000), "x": Real(0, 1)}), maximize="y")
    batch = optimizer.ask(3)
    optimizer.tell(batch.assign(n=batch.n.round(-1), y=1.0))
    assert optimizer.pending.empty
    optimizer, temp = Optimizer(Space({"t": Real(20, 100, step=0.01)}), maximize="y"), np.linspace(20, 97, 12)
    optimizer.tell(pd.DataFrame({"t": temp, "y": -((temp - 69) ** 2)}))
    assert np.diff(np.sort(optimizer.ask(4).t)).min() >= 0.8

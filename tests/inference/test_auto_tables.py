"""Auto on tables as they come: blanks, labels, far rows, targets with limits, groups and the future."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import integrate, stats

import dubio
from dubio import inference
from dubio.core.holdout import Holdout
from dubio.inference.auto.boosting import boost
from dubio.inference.auto.label_effects import label_effects
from dubio.inference.auto.support import Support
from dubio.models import Auto, LinearRegression
from tests.checks import check_close, double

QUICK = Auto(effort=2)


def covered(predictive, y):
    low, high = predictive.interval(0.9)
    return (low.numpy() <= np.asarray(y)) & (np.asarray(y) <= high.numpy())


def check_coverage(hits, *independent):
    """`independent` counts the separate errors behind the intervals, and behind `hits`."""
    assert abs(hits.mean() - 0.9) < 4 * sum(0.09 / count for count in independent) ** 0.5


def widths(predictive):
    low, high = predictive.interval(0.9)
    return (high - low).numpy()


def reopened(posterior, folder):
    posterior.save(folder / "model")
    return dubio.load(folder / "model")


def survey(rows, seed):
    rng = np.random.default_rng(seed)
    x = pd.DataFrame({"a": rng.normal(size=rows), "b": rng.normal(size=rows), "c": rng.choice([*"pqr"], rows)})
    return x, 2 * x.a + x.b + x.c.map({"p": -1.5, "q": 0, "r": 1.5}) + 0.3 * rng.normal(size=rows)


@pytest.mark.parametrize("blank_share", [0, 0.25], ids=["never blank in training", "often blank"])
def test_a_blank_input_widens_the_interval_by_what_it_hides(blank_share, tmp_path):
    (x, y), (new, truth) = survey(600, 0), survey(500, 1)
    x.loc[x.index < 600 * blank_share, "a"] = np.nan
    posterior = reopened(dubio.fit(QUICK, x, y), tmp_path)
    whole, blank = posterior.predict(new), posterior.predict(new.assign(a=np.nan))
    check_close(np.median(widths(whole)), 3.29 * 0.3, rtol=0.3)
    check_close(np.median(widths(blank)), 3.29 * (4 + 0.09) ** 0.5, rtol=0.3)
    check_coverage(covered(blank, truth), 150, 500)
    assert posterior.draw(3)(new.assign(a=np.nan)).isfinite().all()


def test_a_label_that_is_often_blank_gets_the_noise_that_it_hides():
    (x, y), (new, truth) = survey(800, 0), survey(1000, 1)
    x.loc[x.index < 100, "c"] = None
    posterior = dubio.fit(QUICK, x, y)
    check_coverage(covered(posterior.predict(new.assign(c=None)), truth), 100, 1000)
    check_close(np.median(widths(posterior.predict(new))), 3.29 * 0.3, rtol=0.3)


def test_an_unseen_label_is_predicted_as_any_of_the_seen_ones():
    (x, y), (new, truth) = survey(300, 0), survey(500, 1)
    posterior = dubio.fit(QUICK, x, y)
    unseen = posterior.predict(new.assign(c="never seen"))
    # The 32 completions estimate the labels' variance of 1.5 to about an eighth.
    check_close(unseen.variance.median(), 1.5 + 0.09, rtol=0.5)
    check_close(unseen.cdf(unseen.quantile(0.3)), 0.3, rtol=1e-6)
    check_coverage(covered(unseen, truth), 300, 500)
    mixed = posterior.predict(new[:4].assign(c=["p", None, "q", "z"]))
    check_close(mixed.mean[[0, 2]], posterior.predict(new[:4].assign(c=[*"ppqq"])).mean[[0, 2]])


def test_a_label_with_thousands_of_values_is_pooled():
    rng = np.random.default_rng(0)
    effects, shop, size = rng.normal(size=1200), rng.integers(1200, size=7200), rng.normal(size=7200)
    x = pd.DataFrame({"shop": [f"shop {number}" for number in shop], "size": size})
    y = effects[shop] + size + 0.5 * rng.normal(size=7200)
    predictive = dubio.fit(Auto(effort=1), x[:4800], y[:4800]).predict(x[4800:])
    # What the exact posterior leaves, given the number of rows that each shop had.
    best = 0.25 + 1 / (1 + np.bincount(shop[:4800], minlength=1200)[shop[4800:]] / 0.25)
    check_close(np.mean((predictive.mean.numpy() - y[4800:]) ** 2), best.mean(), rtol=0.2)


def test_label_effects_are_the_best_linear_predictions_and_leave_out_a_rows_own_fold():
    rng = np.random.default_rng(0)
    code, folds = torch.arange(4000) % 400, torch.arange(4000) // 400
    y = double(rng.normal(size=400))[code, None] + double(rng.normal(size=(4000, 1)))
    ((effects, own),) = label_effects([code], torch.zeros(4000, 1).double(), y, folds)
    sums = (y - y.mean()).reshape(10, 400).sum(0)
    check_close(effects[:, 0], sums / 11, atol=0.03, rtol=0.04)
    check_close(own[:400, 0], (sums - (y - y.mean())[:400, 0]) / 10, atol=0.03, rtol=0.04)


@pytest.mark.parametrize("far", [9999, -1e9])
def test_a_far_row_does_not_flatten_the_rest(far):
    rng, grid = np.random.default_rng(0), np.linspace(0.2, 9.8, 200)
    x = np.r_[rng.uniform(0, 10, 200), far]
    predictive = dubio.fit(QUICK, x, np.sin(x) + 0.1 * rng.normal(size=201)).predict(grid)
    assert np.sqrt(np.mean((predictive.mean.numpy() - np.sin(grid)) ** 2)) < 0.05


@pytest.mark.parametrize(
    ("y", "expected"),
    [
        (np.arange(-1.5, 30), Support()),
        (np.arange(0.5, 30), Support(0)),
        (np.arange(30.0), Support(0, whole=True)),
        (np.arange(1990.0, 2020), Support(0)),
        (np.linspace(0.01, 0.99, 200), Support(0, 1)),
        (np.linspace(0, 1, 200), Support(0)),
        (np.arange(0.5, 5), Support()),
    ],
)
def test_the_support_is_read_from_the_target(y, expected):
    assert Support.inferred(double(y)[:, None]) == expected


@pytest.mark.parametrize(
    ("support", "y", "message"),
    [("positive", -1, "outside support"), ("count", 0.5, r"such as 0\.5 \(rows 2\)"), ((0, 2), 3, "outside support")],
)
def test_a_target_outside_a_given_support_is_refused(support, y, message):
    with pytest.raises(dubio.InputError, match=message):
        dubio.fit(Auto(support=support), [1, 2, 3], [1, 2, y])


def check_draws(posterior, row):
    functions, predictive = posterior.draw(1000), posterior.predict(row)
    values = functions(row)
    # Winsorising moves each a little.
    check_close(values.mean(), predictive.mean, rtol=0.02, atol=float(4 * values.std() / 1000**0.5))
    check_close(values.var() + functions.noise_variance(row).mean(), predictive.variance, rtol=0.1)


def test_counts_with_excess_zeros_get_probabilities_of_whole_numbers(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3000, 2))
    rate, active = np.exp(1 + 0.6 * x[:, 0]), stats.logistic.cdf(1 + 2 * x[:, 1])
    y = rng.poisson(rate) * (rng.random(3000) < active)
    posterior = reopened(dubio.fit(QUICK, x[:1000], y[:1000]), tmp_path)
    predictive, truth = (
        posterior.predict(x[1000:]),
        np.log(active * stats.poisson.pmf(y, rate) + (1 - active) * (y == 0)),
    )
    assert predictive.log_prob(y[1000:]).mean() > truth[1000:].mean() - 0.06
    low, high = predictive.interval(0.9)
    assert (low >= 0).all()
    assert (high == high.round()).all()
    assert (predictive.cdf(high) - predictive.cdf(low - 1) >= 0.9 - 1e-9).all()
    assert (predictive.cdf(high - 1) - predictive.cdf(low - 1) < 0.9).all()

    diagram = inference.reliability(predictive, y[1000:])
    check_close(diagram.observed, diagram.claimed, atol=4 * (0.25 / 1000 + 0.25 / 2000) ** 0.5)

    counts, row = np.arange(300.0), [[0.5, 0.0]]
    probs = posterior.predict(row * 300).log_prob(counts).exp().numpy()
    check_close(probs.cumsum(), posterior.predict(row * 300).cdf(counts), atol=1e-9)
    check_close(probs.sum(), 1, rtol=1e-5)
    check_close(posterior.predict(row).mean, probs @ counts, rtol=0.01)
    check_close(posterior.predict(row).variance, probs @ counts**2 - (probs @ counts) ** 2, rtol=0.05)
    check_draws(posterior, row)


@pytest.mark.parametrize("clipped", [False, True], ids=["inside", "piled at the limits"])
def test_a_bounded_target_stays_within_its_limits(clipped):
    rng = np.random.default_rng(0)
    x = rng.normal(size=2600)
    latent = 2 * x + rng.normal(size=2600)
    y = np.clip(50 + 20 * latent, 0, 100) if clipped else 100 * stats.logistic.cdf(latent)
    posterior = dubio.fit(Auto(effort=2, support=(0, 100)), x[:600], y[:600])
    for end in posterior.predict(np.linspace(-30, 30, 61)).interval(0.999):
        assert ((end >= 0) & (end <= 100)).all()
    assert 0.85 < covered(posterior.predict(x[600:]), y[600:]).mean() < 0.97
    assert posterior.predict([0.0]).log_prob(100.5) == -np.inf
    grid = np.linspace(1, 99, 2001)
    density = posterior.predict(np.full(2001, 0.5)).log_prob(grid).exp().numpy()
    check_close(integrate.simpson(density, x=grid), posterior.predict([0.5, 0.5]).cdf([1, 99]).diff(), rtol=1e-3)
    check_draws(posterior, [[0.5]])


def test_no_mean_runs_away_for_a_rare_label_or_a_far_row():
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"a": rng.normal(size=400), "kind": ["rare", "rarer", "rare", *["common"] * 397]})
    y = np.exp(x.a + rng.standard_t(5, 400))
    predictive = dubio.fit(QUICK, x, y).predict(
        pd.DataFrame({"a": [0, 0, 0, 2.5], "kind": ["rare", "rarer", "new", "rare"]})
    )
    assert (predictive.mean < y.max()).all()
    assert (predictive.interval(0.99)[0] >= 0).all()


def animals(count, seed):
    """Each has an effect of its own, which its constant `mark` would let a model memorise."""
    rng, animal = np.random.default_rng(seed), np.repeat(np.arange(count), 8)
    x = pd.DataFrame({"day": np.tile(np.arange(8), count), "mark": rng.normal(size=count)[animal], "animal": animal})
    return x, x.day + rng.normal(size=count)[animal] + 0.1 * rng.normal(size=len(x))


def test_groups_are_held_out_whole_so_that_new_ones_are_covered():
    (x, y), (new, truth) = animals(60, 0), animals(400, 1)
    with pytest.warns(UserWarning, match="'animal' may name 60 groups"):
        assert dubio.fit(QUICK, x, y).hyperparameters["held_out_rmse"] < 0.6
    posterior = dubio.fit(QUICK, x, y, groups=x.animal)
    check_close(posterior.hyperparameters["held_out_rmse"], 1, rtol=4 / 120**0.5)
    check_coverage(covered(posterior.predict(new), truth), 60, 400)
    check_close(posterior.predict(new).mean, posterior.predict(new.assign(animal=7)).mean)


def test_folds_and_origins_keep_groups_and_times_apart():
    generator = torch.Generator().manual_seed(0)
    groups, times = torch.randint(23, (500,), generator=generator), torch.randint(40, (500,), generator=generator)
    folds = Holdout(groups).folds(500, 0)
    assert len((groups * 5 + folds).unique()) == 23
    assert folds.bincount().min() > 60
    origins = Holdout(groups, times.double()).origins(4, 0)
    assert len(origins) == 4
    for before, after in origins:
        assert times[before].max() < times[after].min()
        assert not torch.isin(groups[after], groups[before]).any()


@pytest.mark.filterwarnings("ignore:on held-out rows")
@pytest.mark.parametrize("given", [False, True], ids=["a date among the inputs", "times="])
def test_the_future_of_a_random_walk_gets_intervals_that_widen(given, tmp_path):
    days, hits = pd.DataFrame({"day": pd.date_range("2020-01-01", periods=150)}), []
    for seed in range(6):
        y = np.random.default_rng(seed).normal(size=150).cumsum() - 100
        posterior = dubio.fit(Auto(effort=1), days[:120], y[:120], times=days.day[:120] if given else None)
        hits.append(covered(future := posterior.predict(days[120:]), y[120:]))
        assert widths(future)[-1] > widths(future)[0]
    assert np.mean(hits) > 0.7  # one walk's coverage has an sd of 0.2
    assert ("forecast_rmse" in posterior.hyperparameters) != given
    check_close(reopened(posterior, tmp_path).predict(days).variance, posterior.predict(days).variance)
    assert not posterior.outside(days[:125]).any()
    check_draws(posterior, days[140:141])


@pytest.mark.filterwarnings("ignore:on held-out rows")
def test_counts_that_have_stopped_are_forecast_as_zero():
    t = np.arange(200.0)
    posterior = dubio.fit(Auto(effort=1), t, np.random.default_rng(0).poisson(4, 200) * (t < 80), times=t)
    assert posterior.predict([200.0, 210.0]).quantile(0.5).tolist() == [0, 0]
    assert 2.5 < posterior.predict([40.0]).mean < 5.5


@pytest.mark.filterwarnings("error")
def test_a_rare_class_that_is_never_the_likelier_still_counts_as_signal():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1.7, 1.7, (3000, 2))
    chance = 1 / (1 + np.exp(3.3 - x[:, 0]))  # at most 0.17
    probs = dubio.fit(Auto(effort=1, task="classification"), x, rng.random(3000) < chance).predict(x).probs[:, 1]
    assert probs.max() < 0.5
    assert stats.spearmanr(probs, chance).statistic > 0.7


def test_a_model_that_checks_no_forecasts_flags_every_later_date():
    days = pd.DataFrame({"day": pd.date_range("2020-01-01", periods=103)})
    posterior = dubio.fit(LinearRegression(), days[:100], np.sin(np.arange(100.0)))
    assert posterior.outside(days).tolist() == [False] * 100 + [True] * 3


def test_a_date_brings_its_weekly_cycle_into_a_forecast():
    days, rng = pd.DataFrame({"day": pd.date_range("2020-01-01", periods=240)}), np.random.default_rng(0)
    truth = 3.0 * (days.day.dt.day_of_week >= 5).to_numpy() - 1
    predictive = dubio.fit(Auto(effort=1), days[:200], (truth + 0.2 * rng.normal(size=240))[:200]).predict(days[200:])
    assert np.abs(predictive.mean.numpy() - truth[200:]).mean() < 0.2


def test_classes_can_be_held_out_by_group_and_time():
    x, y = animals(60, 0)
    labels, model = np.where(y > 3.5, "heavy", "light"), Auto(effort=1, task="classification")
    new, truth = animals(200, 1)
    for how in ({"groups": x.animal}, {"groups": x.animal, "times": x.animal}):
        predictive = dubio.fit(model, x, labels, **how).predict(new)
        assert inference.score(predictive, np.where(truth > 3.5, "heavy", "light")).log_likelihood > -0.35


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"groups": "animal"}, r"one value for each of the 40 rows, such as x\['animal'\]"),
        ({"groups": [1, 2] * 20}, "2 distinct values"),
        ({"groups": [None, *range(39)]}, "1 missing value"),
        ({"times": [*"abcd"] * 10}, "numbers or dates"),
    ],
)
def test_groups_and_times_that_cannot_be_used_are_refused(arguments, message):
    with pytest.raises(dubio.InputError, match=message):
        dubio.fit(QUICK, *animals(5, 0), **arguments)
    with pytest.raises(dubio.InputError, match="holds no rows out"):
        dubio.fit(LinearRegression(), *animals(5, 0), **arguments)


def test_ids_counters_and_copies_of_the_target_are_named():
    x, y = survey(60, 0)
    x = x.assign(
        row=np.arange(60), name=[f"n{at}" for at in range(60)], cents=100 * y, gross=y * (1.1 + 0.1 * (x.c == "p"))
    )
    with pytest.warns(UserWarning, match="the column") as caught:
        dubio.fit(Auto(effort=1), x, y)
    assert [str(warning.message).split(";")[0] for warning in caught] == [
        "the column 'row' counts the rows",
        "the column 'name' is another in nearly every row, like an id",
        "the column 'cents' is the target in other units",
        f"the column 'gross' is nearly the target (their correlation is {x.gross.corr(y):.3f})",
    ]


@pytest.mark.parametrize("classifies", [False, True])
def test_each_native_tree_takes_the_newton_step_on_its_own_leaves(classifies):
    rng = np.random.default_rng(0)
    x = double(rng.integers(-200, 200, (300, 2)) / 64)
    y = (x[:, :1] > 0).double() + (x[:, 1:] > 1) * (1 if classifies else 0.5)
    counts = (torch.arange(300) % 3 > 0).double()[None]
    trees, _ = boost(x, y, classifies, counts, 3, 50, 0.3, 0)
    targets, scores = (y == double([1, 2])).double() if classifies else y, trees.start.repeat(300, 1)
    for splits, values in zip(trees.splits[0].long(), trees.values[0], strict=True):
        edges = torch.cat([trees.edges, torch.full((2, 20), torch.inf)], 1)[splits[:, 0], splits[:, 1] - 1]
        leaf = ((x[:, splits[:, 0]] > edges) * 2 ** torch.arange(3)).sum(1)
        fitted = scores.exp() / (1 + scores.exp().sum(1, keepdim=True)) if classifies else scores
        members = torch.nn.functional.one_hot(leaf, 8).T * counts
        curvature = fitted * (1 - fitted) if classifies else torch.ones_like(fitted)
        check_close(values.double(), 0.3 * members @ (targets - fitted) / (members @ curvature + 3), atol=1e-6)
        scores = scores + values[leaf]
    check_close(trees(x)[0], scores)
    assert (targets - fitted).abs().mean() < 0.05

"""Importance and effects, against closed forms."""

import io

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import special, stats

import dubio
from dubio import models

WEIGHTS, NOISE = np.array([1.0, 0.5, 0.0]), 0.5
SURE = 1 - 1e-6


def linear_rows(rng, count):
    x = rng.normal(size=(count, 3))
    return x, x @ WEIGHTS + NOISE * rng.normal(size=count)


def exact_importance():
    """The rise in the Brier score of y <= t is E(F - F')^2, and each E(F F') is a bivariate normal probability."""
    signal, levels = WEIGHTS @ WEIGHTS, (np.arange(20) + 0.5) / 20

    def both_below(shared):
        rho = shared / (signal + NOISE**2)
        return levels - 2 * special.owens_t(stats.norm.ppf(levels), np.sqrt((1 - rho) / (1 + rho)))

    return np.array([2 * (both_below(signal) - both_below(signal - w**2)).sum() for w in WEIGHTS]) / (
        levels @ (1 - levels)
    )


@pytest.fixture(scope="module")
def linear():
    """With so many rows it is the true model, to within a hundredth."""
    return dubio.fit(models.LinearRegression(), *linear_rows(np.random.default_rng(0), 200_000))


@pytest.fixture(scope="module")
def runs():
    rng = np.random.default_rng(0)
    x = pd.DataFrame(
        {
            "price in $ or US$": rng.integers(0, 15, 90) * 10,
            "site": rng.choice(["_north", "$south$", "east"], 90),
            "dry": rng.random(90) < 0.3,
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.permutation(90), "D"),
        },
        index=rng.permutation(90),
    )
    y = 0.02 * x.iloc[:, 0] + 3 * (x.site == "east") + 0.3 * rng.normal(size=90)
    return x, y.rename("gain"), dubio.fit(models.LinearRegression(), x, y.rename("gain"))


def test_importance_is_the_closed_form_of_a_linear_model(linear):
    found = linear.importance(*linear_rows(np.random.default_rng(1), 30_000), level=SURE)
    assert list(found.columns) == ["importance", "lower", "upper"]
    assert list(found.index) == [0, 1, 2]
    assert (abs(found.importance - exact_importance()) < found.upper - found.importance + 0.005).all()
    assert (found.upper - found.lower).max() < 0.25


def test_the_interval_is_as_wide_as_importance_varies_with_the_rows(linear):
    rng = np.random.default_rng(2)
    each = [linear.importance(*linear_rows(rng, 150), level=0.6827, seed=seed)[:2] for seed in range(100)]
    spread = np.std([found.importance for found in each], 0)
    claimed = np.mean([found.upper - found.importance for found in each], 0)
    # A standard deviation of 100 values is known to 7%, and the interval errs on the wide side.
    assert (claimed / spread > 0.72).all()
    assert (claimed / spread < 1.75).all()


def test_a_classifier_s_importance_is_the_rise_in_brier_s_score_over_every_pair_of_rows(runs):
    x, y, _ = runs
    labels = pd.cut(y, 3, labels=["low", "mid", "high"]).astype(str)
    posterior = dubio.fit(models.NeuralNetwork(task="classification"), x, labels)
    x, labels = (pd.concat([rows[labels == "low"][:5], rows[labels != "low"][:6]]) for rows in (x, labels))
    truth = labels.to_numpy()[:, None] == np.array(posterior.predict(x).classes)

    def brier(table):
        return ((posterior.predict(table).probs.numpy() - truth) ** 2).sum(1).mean()

    found = posterior.importance(x, labels)
    for name in x:
        shuffled = np.mean([brier(x.assign(**{name: np.roll(x[name].to_numpy(), by)})) for by in range(1, 11)])
        assert found.importance[name] == pytest.approx((shuffled - brier(x)) / truth.var(0).sum(), abs=1e-6)
    effects = posterior.effects(x)["site"]
    assert set(effects["class"]) == {"low", "mid", "high"}
    assert effects.groupby("value").effect.sum().abs().max() < 1e-5


def test_several_targets_count_equally_whatever_their_units_and_blanks(runs):
    x, y, _ = runs
    both = pd.DataFrame({"gain": y, "cost": 1e6 * (x.dry + np.random.default_rng(1).normal(0, 0.2, 90))})
    posterior, *apart = (dubio.fit(models.LinearRegression(), x, each) for each in (both, both.gain, both.cost))
    both.iloc[:30, 1] = np.nan
    alone = [one.importance(x, both[name]) for one, name in zip(apart, both, strict=True)]
    found = posterior.importance(x.iloc[:, ::-1], both.iloc[:, ::-1])
    pd.testing.assert_series_equal(found.importance, (alone[0].importance + alone[1].importance) / 2, atol=1e-6)
    effects = posterior.effects(x, columns=["dry"])["dry"].set_index(["target", "value"]).effect
    assert effects["cost", True] - effects["cost", False] == pytest.approx(1e6, rel=0.25)


def test_a_linear_model_s_effects_and_bands_are_those_of_its_weights(runs):
    x, _, posterior = runs
    found, weights = posterior.effects(x), posterior.weights
    assert list(found) == list(x)
    typical = x.iloc[[0]]
    for name, table in found.items():
        assert set(table.value) <= set(x[name])
        if name == "day":  # 20 of its 90 values
            assert table.value.is_monotonic_increasing
            continue

        def design(values, name=name):
            rows = pd.concat([typical] * len(values)).assign(**{name: np.asarray(values)})
            return posterior._layout.rows(rows).numpy()

        contrasts = design(table.value) - design(x[name]).mean(0)
        mean = contrasts @ weights.mean[1:].numpy()
        sd = np.sqrt(np.einsum("vi,ij,vj->v", contrasts, weights.covariance[1:, 1:].numpy(), contrasts))
        # Of 200 draws, the mean has an error of 0.071 sd, and a 5% quantile one of 0.15 sd.
        assert (abs(table.effect - mean) <= 5 * 0.071 * sd + 1e-9).all()
        assert (abs(table.lower - (mean - 1.645 * sd)) <= 5 * 0.15 * sd + 1e-9).all()
        assert (abs(table.upper - (mean + 1.645 * sd)) <= 5 * 0.15 * sd + 1e-9).all()


def test_a_gaussian_process_s_effect_follows_a_curve_in_an_array():
    rng = np.random.default_rng(0)
    x = rng.uniform(-3, 3, (150, 2))
    posterior = dubio.fit(models.GaussianProcess(), x, 100 * np.sin(x[:, 0]) + 10 * x[:, 1] + rng.normal(size=150))
    table = posterior.effects(x.tolist(), columns=[0])[0]
    assert np.std(table.effect - 100 * np.sin(table.value)) < 1


def test_a_blank_is_a_value_and_many_labels_are_one_column():
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"dose": rng.random(400), "town": rng.choice([f"town {n}" for n in range(40)], 400)})
    x["site"] = rng.choice(np.array(["a", "b", None]), 400)
    y = 5 * x.site.isna() + 4 * x.dose + 0.1 * rng.normal(size=400)
    x.loc[::4, "dose"] = np.nan
    posterior = dubio.fit(models.Auto(effort=1), x[:300], y[:300])
    found = posterior.importance(x[300:].assign(town=x.town.where(x.index % 2 == 0, "new")), y[300:])
    assert found.lower[["site", "dose"]].min() > found.upper["town"]
    effects = posterior.effects(x)
    site = effects["site"]
    assert site.effect[site.value.isna()].item() - site.effect[site.value == "a"].item() == pytest.approx(5, abs=1)
    assert (effects["dose"].value.isna().sum(), len(effects["town"])) == (1, 20)


def test_a_posterior_without_draws_has_effects_but_no_band():
    x = np.linspace(0, 6, 60)
    posterior = dubio.fit(models.LocalGP(), x, np.sin(x) + 0.05 * np.random.default_rng(0).normal(size=60))
    table = posterior.effects(x)[0]
    mean = posterior.predict(table.value).mean.numpy()
    assert table.effect.to_numpy() == pytest.approx(mean - mean.mean())
    assert table[["lower", "upper"]].isna().all(axis=None)


def test_the_plot_shows_names_labels_and_dates_as_they_are(runs):
    x, _, posterior = runs
    figure = posterior.effects(x).plot(Figure(layout="constrained"))
    figure.savefig(io.BytesIO())
    price, site, _, day = figure.axes
    assert (price.get_title(), price.get_ylabel()) == ("price in $ or US$", "effect on gain")
    assert ("$south$", False) in [(tick.get_text(), tick.get_parse_math()) for tick in site.get_xticklabels()]
    assert "Feb" in [tick.get_text() for tick in day.get_xticklabels()]


def test_bad_input_is_named(runs):
    x, y, posterior = runs
    for call, message in [
        (lambda: posterior.importance(x, y.iloc[:50]), "90 rows but y has 50"),
        (lambda: posterior.importance(x, 0 * y), "fewer than two different values"),
        (lambda: posterior.importance(x, np.c_[y, y]), "y has 2 columns, but the model has 1"),
        (lambda: posterior.importance(x, y, level=90), "the level"),
        (lambda: posterior.effects(x.iloc[:1]), "at least 2"),
        (lambda: posterior.effects(x.drop(columns="dry")), "lacks the columns 'dry'"),
        (lambda: posterior.effects(x, columns=["wet"]), "takes some of"),
        (lambda: posterior.effects(posterior._layout.rows(x)), "encoded already"),
    ]:
        with pytest.raises(dubio.InputError, match=message):
            call()

import math
import warnings
from dataclasses import replace

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from statsmodels.datasets import nile
from statsmodels.tsa.api import UnobservedComponents

import dubio
from dubio import inference
from dubio.inference.state_space.mixture import MixtureForecast, Moments
from dubio.inference.state_space.structural_search import StructuralSearch
from dubio.models import Structural
from tests.checks import check_close

pytestmark = pytest.mark.xdist_group("state_space")
PLAIN = {"autoregressive": 0, "log": False}
MONTHS = pd.date_range("2010-01-01", periods=132, freq="MS")


def wave(period, steps=132):
    return np.sin(math.tau * np.arange(steps) / period)


def noise(steps=132, seed=0):
    return np.random.default_rng(seed).normal(size=steps)


SALES = pd.Series(100 * np.exp(0.02 * np.arange(132) + 0.3 * wave(12) + 0.03 * noise()), MONTHS)


@pytest.fixture(scope="module")
def sales():
    return inference.maximum_likelihood(Structural(seasons=[12]), SALES[:120].drop(MONTHS[[30, 31]])[::-1])


def test_a_local_level_on_the_nile_has_the_published_variances():
    fit = inference.maximum_likelihood(Structural(slope=False, **PLAIN), nile.load_pandas().data["volume"])
    check_close([fit.model.noise_sd**2, fit.model.level_sd**2], [15099, 1469.1], 1e-3)
    check_close(fit.components["level"].mean[0], 1111.668, 1e-5)


def test_with_known_parameters_the_forecast_and_the_parts_are_those_of_statsmodels():
    x = noise(212, 1)
    y = noise(200).cumsum() + 3 * wave(7.5, 200) + 2 * x[:200] + noise(200, 2)
    sds = {"noise_sd": 0.8, "level_sd": 0.7, "slope_sd": 0.1, "season_sds": 0.2, "ar_sd": 0.5}
    model = Structural(seasons=[7.5], harmonics=[2], ar_coefficients=[0.5, -0.3], **sds)
    fit = inference.maximum_likelihood(model, y, x[:200])
    options = {"freq_seasonal": [{"period": 7.5, "harmonics": 2}], "autoregressive": 2, "mle_regression": False}
    with warnings.catch_warnings(action="ignore"):
        peer = UnobservedComponents(y, "local linear trend", exog=x[:200], **options)
        peer = peer.smooth([*np.square([*sds.values()]), 0.5, -0.3])
        expected = peer.get_forecast(12, exog=x[200:])
    ahead = fit.forecast(12, x[200:])
    # The two priors differ, which the end of the series has forgotten but for the constant coefficient.
    check_close([ahead.mean, ahead.variance], [expected.predicted_mean, expected.var_pred_mean], 1e-3, 1e-2)
    check_close(fit.components["season 7.5"].mean[100:], peer.freq_seasonal[0].smoothed[100:], atol=1e-2)
    check_close(fit.coefficients["mean"], peer.regression_coefficients.smoothed[:, -1], 1e-3)


def test_the_searchs_gradient_is_the_slope_of_the_models_own_density():
    model = Structural(seasons=[4], slope="damped", autoregressive=3, log=True, level_sd=0.01)
    search = StructuralSearch(model, model._prepare(SALES, None), type("Bar", (), {"update": lambda _: None})())
    point, direction = np.r_[-6, -9, -5, -8, 0.3, 1, -0.5, 0.2], noise(8)
    value, gradient = search(point)
    low, middle, high = (search.fitted(point + step * direction).log_prob(SALES) for step in (-1e-4, 0, 1e-4))
    check_close([value, gradient @ direction], [middle, (high - low) / 2e-4], 1e-4)


def test_growth_is_forecast_on_the_log_scale_with_its_dates(sales):
    ahead = sales.forecast(12)
    assert sales.model.log is True
    assert list(ahead.index) == list(MONTHS[120:])
    check_close(ahead.mean, SALES[120:], 0.15)  # five standard deviations of the noise
    check_close(sales.log_likelihood, sales.model.log_prob(SALES[:120].drop(MONTHS[[30, 31]])), 1e-6)
    assert not sales.check().problems


def test_the_fit_does_not_depend_on_units():
    y = 0.3 * noise().cumsum() + 2 * wave(4) + noise(seed=1)
    small, large = (inference.maximum_likelihood(Structural(seasons=[4]), y * scale) for scale in (1e-6, 1e8))
    check_close(
        torch.stack(small.forecast(8).interval()) * 1e6, torch.stack(large.forecast(8).interval()) / 1e8, 0, 0.02
    )


def test_two_seasons_of_which_one_is_long_and_fractional_are_found():
    truth = 10 + wave(7, 730) + 3 * wave(91.3, 730) + wave(91.3 / 3, 730)
    fit = inference.maximum_likelihood(
        Structural(seasons=[7, 91.3], slope=False, **PLAIN), truth[:700] + 0.2 * noise(700)
    )
    assert fit.model.harmonics[1] >= 3
    check_close(fit.forecast(30).mean, truth[700:], 0, 0.4)


def test_a_cycle_gets_an_autoregression_and_a_season_that_was_left_out_is_named():
    y = noise(300)
    for t in range(2, 300):
        y[t] += 1.4 * y[t - 1] - 0.8 * y[t - 2]
    check_close(inference.maximum_likelihood(Structural(), y).model.ar_coefficients, [1.4, -0.8], 0, 0.2)
    with pytest.warns(dubio.ConvergenceWarning, match="add 12 to seasons"):
        inference.maximum_likelihood(Structural(), noise(240) + 10 * (np.arange(240) % 12 == 0))


def test_regressors_are_matched_by_date_and_by_name(tmp_path):
    x = pd.DataFrame({"price": noise(seed=1), "offer": noise(seed=2) > 1}, MONTHS)
    y = 50 - 3 * x.price + 5 * x.offer + 0.1 * noise()
    fit = inference.maximum_likelihood(Structural(slope=False, **PLAIN), y[:120].drop(MONTHS[9]), x[::-1])
    check_close(fit.coefficients["mean"][["price", "offer"]], [-3, 5], 0, 0.15)
    fit.save(tmp_path / "fit.dubio")
    check_close(dubio.load(tmp_path / "fit.dubio").forecast(12, x[["offer", "price"]]).mean, y[120:], 0, 0.6)
    for controls, message in ((None, "needs their next 13 rows"), (x, "no row for 2021-01-01")):
        with pytest.raises(dubio.InputError, match=message):
            fit.forecast(13, controls)


def test_a_mixture_of_normals_and_log_normals_has_scipys_moments_and_quantiles():
    parts = [
        Moments(*torch.tensor(pair, dtype=torch.float64).reshape(2, 1, 1), log)
        for *pair, log in [(3, 4, False), (1, 0.25, True)]
    ]
    mixture, each = (
        MixtureForecast._of(parts, [0.3, 0.7], [0.0], None),
        [stats.norm(3, 2), stats.lognorm(0.5, 0, math.e)],
    )
    mean, square = (np.dot([0.3, 0.7], [one.moment(order) for one in each]) for order in (1, 2))
    check_close([mixture.mean, mixture.variance], [[mean], [square - mean**2]])
    for end, chance in zip(mixture.interval(0.98), (0.01, 0.99), strict=True):
        check_close(np.dot([0.3, 0.7], [one.cdf(end.item()) for one in each]), chance)


def test_the_plots_show_each_part_and_the_forecast_against_dates(sales):
    figure, axes = sales.plot(), sales.forecast(12).plot()
    assert [panel.get_ylabel().split("\n")[0] for panel in figure.axes][:-1] == list(sales.components)
    assert axes.lines[-1].get_xdata()[0] == MONTHS[120]
    plt.close("all")


def test_a_fitted_model_is_applied_to_more_data_as_it_is(sales):
    again = inference.maximum_likelihood(sales.model, SALES)
    assert (again.parameters, repr(again.model)) == ({}, repr(sales.model))
    assert list(inference.maximum_likelihood(replace(sales.model, noise_sd=None), SALES).parameters) == ["noise_sd"]


@pytest.mark.parametrize("step", [0, 50, 119])
def test_a_lone_spike_counts_as_missing_unless_a_regressor_marks_it(step):
    y, marked = SALES[:120].copy(), np.arange(120) == step
    y[marked], model = 1e6, Structural(seasons=[12], slope=True, autoregressive=0)
    with pytest.warns(UserWarning, match=f"1e.06 at {MONTHS[step].date()}"):
        fit = inference.maximum_likelihood(model, y)
    check_close(fit.forecast(12).mean, SALES[120:], 0.15)
    assert inference.maximum_likelihood(model, y, marked).coefficients["mean"][0] > 5


def test_a_series_without_noise_is_forecast_with_a_warning():
    with pytest.warns(dubio.ConvergenceWarning, match="exactly"):
        fit = inference.maximum_likelihood(Structural(), np.arange(30.0))
    check_close(fit.forecast(2).mean, [30, 31], 1e-5)


@pytest.mark.parametrize(
    ("settings", "y", "message"),
    [
        ({"seasons": [1]}, SALES, "at least 2 steps"),
        ({"seasons": [12], "harmonics": [7]}, SALES, r"up to \[6\]"),
        ({"slope": False, "slope_sd": 1}, SALES, "no such part"),
        ({"ar_coefficients": [1.1]}, SALES, "stationary"),
        ({"log": True}, [1, 2, 0, 3, 4, 5, 6], "not at step 2"),
        ({}, [1, 2], "needs at least"),
        ({}, np.ones((9, 2)), "one series"),
    ],
)
def test_what_cannot_be_fitted_is_refused(settings, y, message):
    with pytest.raises(dubio.InputError, match=message):
        inference.maximum_likelihood(Structural(**settings), y)

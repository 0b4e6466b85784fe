import numpy as np
import pandas as pd
import pyro
import pytest

import dubio
from dubio import inference
from dubio.models import LinearGaussian, StateSpace, Structural
from tests.checks import check_close

pytestmark = pytest.mark.xdist_group("state_space")
LEVEL = LinearGaussian(transition=1, observation=1, transition_cov=1, observation_cov=2)
PUSHED = LinearGaussian(transition=1, observation=1, transition_cov=1, observation_cov=2, control=1)
VALUES = np.random.default_rng(0).normal(size=40).cumsum()
MONTHS = pd.date_range("2020-01-01", periods=43, freq="MS")
FREQUENCIES = ("MS", "ME", "QS", "QE", "YS", "BME", "W-WED", "D", "B", "h", "15min")
INDEXES = [
    *(pd.date_range("2020-01-01", periods=43, freq=frequency) for frequency in FREQUENCIES),
    pd.date_range("2020-01-15", periods=43, freq=pd.DateOffset(months=1)),
    pd.date_range("2021-03-10", periods=43).tz_localize("Europe/Paris"),
    pd.date_range("2021-03-27", periods=43, freq="h", tz="Europe/Paris"),
    pd.period_range("2001", periods=43, freq="Q"),
    pd.period_range("2001", periods=43, freq="2M"),
    pd.to_timedelta(np.arange(43) * 5, "s"),
    pd.Index(np.arange(1900, 1943), name="year"),
    pd.Index(np.arange(43) / 4),
]


@pytest.mark.parametrize("gaps", [[], [7, 8, 20]])
@pytest.mark.parametrize("index", INDEXES)
def test_a_shuffled_series_with_gaps_is_sorted_and_filled_and_its_labels_go_on(index, gaps, tmp_path):
    series, filled = pd.Series(VALUES, index[:40]).drop(index[gaps]).sample(frac=1, random_state=0), VALUES.copy()
    filled[gaps] = np.nan
    inference.kalman_smoother(LEVEL, series).save(tmp_path / "states.dubio")
    states = dubio.load(tmp_path / "states.dubio")
    check_close(states.mean, inference.kalman_smoother(LEVEL, filled).mean)
    assert list(states.index) == list(index[:40])
    assert list(states.forecast(3).index) == list(index[40:])


def test_dates_as_text_and_a_clock_with_jitter_are_read():
    text = pd.Series(VALUES, MONTHS[:40].strftime("%Y-%m"))[::-1]
    assert list(inference.kalman_filter(LEVEL, text).forecast(3).index) == list(MONTHS[40:])
    late = pd.to_timedelta(np.random.default_rng(0).integers(0, 30, 40), "ms")
    logged = pd.Series(VALUES, pd.date_range("2020", periods=40, freq="s") + late)
    assert inference.kalman_filter(LEVEL, logged.drop(logged.index[5])).residuals[5].isnan()


def test_controls_follow_their_own_index_or_the_rows_of_y():
    y, controls = pd.Series(VALUES, MONTHS[:40]), pd.Series(np.arange(40.0), MONTHS[:40])
    expected = inference.kalman_filter(PUSHED, VALUES, controls.to_numpy()).mean
    check_close(inference.kalman_filter(PUSHED, y[::-1], controls).mean, expected)
    check_close(inference.kalman_filter(PUSHED, y[::-1], controls.to_numpy()[::-1]).mean, expected)
    assert len(inference.kalman_filter(PUSHED, y.drop(MONTHS[3]), controls)) == 40
    with pytest.raises(dubio.InputError, match="controls has no row for 2020-04-01"):
        inference.kalman_filter(PUSHED, y.drop(MONTHS[3]), controls.drop(MONTHS[3]))


def test_duplicates_are_refused():
    with pytest.raises(dubio.InputError, match="duplicates: 2020-02-01"):
        inference.kalman_filter(LEVEL, pd.Series(VALUES[:3], MONTHS[[0, 1, 1]]))


def test_rows_that_cannot_be_placed_are_steps_with_a_warning():
    uneven = pd.Series(VALUES[:5], pd.to_datetime("2020") + pd.to_timedelta([0, 10, 24, 41, 50], "h"))
    varying = LinearGaussian(transition=1, observation=np.ones((5, 1, 1)), transition_cov=1, observation_cov=2)
    for model, y, message in [
        (LEVEL, uneven, "not evenly spaced"),
        (LEVEL, pd.Series(VALUES[:5], [4, 0, 2, 9, 9]), "row numbers"),
        (varying, uneven, "varies in time"),
    ]:
        with pytest.warns(UserWarning, match=message):
            check_close(inference.kalman_filter(model, y).mean, inference.kalman_filter(LEVEL, VALUES[:5]).mean)


FLOWS = pd.DataFrame({"in": [5.0, 5, 5, 50, 500, 0], "out": 1.0}, MONTHS[:6])
LEVELS = pd.Series([0.001, 3.998, 8.002], MONTHS[:3])
NOISES = {"transition_cov": 1e-6, "observation_cov": 1e-6, "initial_mean": [0], "initial_cov": 1e-6}
TANK = LinearGaussian(transition=1, observation=1, control=[[1, -1]], **NOISES)
CURVED_TANK = StateSpace(transition=lambda x, u: x + u[0] - u[1], observation=lambda x: x, **NOISES)


def observed_tank(model):
    def program():
        pyro.sample("unused", pyro.distributions.Normal(0.0, 1.0))
        model.observe("y", LEVELS, FLOWS)

    return dubio.sample(program, method=inference.MAP())


@pytest.mark.parametrize(
    "found",
    [
        lambda: inference.kalman_smoother(TANK, LEVELS, FLOWS),
        lambda: inference.extended_kalman_filter(CURVED_TANK, LEVELS, FLOWS),
        lambda: inference.particle_filter(CURVED_TANK, LEVELS, FLOWS),
        lambda: observed_tank(TANK),
    ],
)
def test_a_forecast_finds_its_controls_by_date_and_name(found):
    states = found()
    for table in (FLOWS, FLOWS[2:5][::-1], FLOWS[["out", "in"]]):
        check_close(states.forecast(3, table).mean.ravel(), [12, 61, 560], atol=0.1)
    with pytest.warns(UserWarning, match="no row for 2020-03-01, so their rows are taken by position"):
        check_close(states.forecast(3, FLOWS[3:]).mean.ravel(), [57, 556, 555], atol=0.1)
    with pytest.raises(dubio.InputError, match="no row for 2020-07-01"):
        states.forecast(5, FLOWS)


def test_a_traces_forecast_finds_its_regressors_by_name():
    x = pd.DataFrame({"offer": np.arange(43) % 4 // 3, "heat": np.sin(np.arange(43))}, MONTHS)
    truth = 100 + 30 * x.offer - 5 * x.heat

    def program():
        noise = pyro.sample("noise", pyro.distributions.LogNormal(-4.0, 0.1))
        Structural(slope=False, log=False, noise_sd=noise, level_sd=0.01).observe("y", truth[:40], x)

    trace = dubio.sample(program, method=inference.MAP())
    check_close(trace.forecast(3, x[["heat", "offer"]]).mean, truth[40:], atol=0.1)

"""Hidden Markov models and their results in format 1. Never write these files again."""

import math
from pathlib import Path

import pytest

import dubio
from tests.checks import check_close

FOLDER = Path(__file__).parent / "format-1"
pytestmark = pytest.mark.xdist_group("hidden_markov")


def test_a_fit_scores_and_forecasts_as_it_did():
    fit = dubio.load(FOLDER / "hidden_markov_fit.dubio")
    check_close(
        [fit.log_likelihood, fit.model.log_prob([0.1, -0.4, 0.3, 5.2, 4.7, 5.5, math.nan, 4.9, 0.2, -0.1])],
        -5.696158882534843,
    )
    check_close(fit.forecast(2).mean, [[1.3661882454383925], [2.055392018963847]])
    assert str(fit.forecast(2).index[0].date()) == "2020-01-11"


def test_states_draw_paths_and_forecast():
    states = dubio.load(FOLDER / "state_probabilities.dubio")
    assert states.draw().tolist() == [[0, 1, 1]]
    check_close(states.forecast(1).symbol_probs, [[0.2, 0.8]])

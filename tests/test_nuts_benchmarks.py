"""The rules by which the NUTS benchmarks count."""

from pathlib import Path

import numpy as np
import pytest
from scipy.signal import lfilter

from benchmarks import nuts, references
from benchmarks.posteriors import accuracy, agreement
from benchmarks.posteriors.data import POSTERIORS, capture_summaries, load
from benchmarks.posteriors.simulated import SIMULATORS


def run(ess, seconds, mass="diagonal", **rest):
    return {"mass": mass, "ess": ess, "seconds": seconds, "error": 0.0, **rest}


def test_the_ratio_is_to_the_best_peer_at_its_best_mass_matrix(capsys):
    found = {
        "dubio": [run(1000, 1, "default", tracing=1)],
        "stan": [run(100, 1), run(200, 1, "dense")],
        "nutpie": [run(100, 1), run(110, 1), run(900, 1)],
        "numpyro": [],
    }
    nuts.report({"radon": found})
    assert "| radon | 1,000 | 110 (diagonal) | 200 (dense) |  | 5.00 | 2.50 |" in capsys.readouterr().out


def test_a_peer_that_is_cut_off_counts_at_its_bound(capsys):
    found = {"dubio": [run(1000, 1, "default")], "stan": [run(100, 1)], "nutpie": []}
    nuts.report({"radon": found | {"numpyro": [run(5000, 10, cut_off=True)]}})
    assert "| < 500 (diagonal) | 2.00 |" in capsys.readouterr().out


def test_there_is_no_ratio_until_every_peer_is_measured(capsys):
    nuts.report({"radon": {"dubio": [run(1000, 1, "default")], "stan": [run(100, 1)]}})
    assert "median" not in capsys.readouterr().out


def test_a_run_is_cut_off_only_when_it_can_no_longer_win():
    antithetic = lfilter([1.0], [1.0, 0.9], np.random.default_rng(0).normal(size=(4, 1000)))
    assert accuracy.smallest_ess({"x": antithetic}) / nuts.time_limit("radon", 500.0) == pytest.approx(500.0)


@pytest.mark.parametrize(("mean", "sd", "right"), [(0.0, 1.0, True), (0.2, 1.0, False), (0.0, 1.15, False)])
def test_a_seed_is_right_only_if_its_mean_and_sd_are(mean, sd, right):
    draws = {"x": np.random.default_rng(0).normal(mean, sd, (4, 1000, 2))}
    found = accuracy.errors(draws, {"x[1]": {"mean": 0.0, "sd": 1.0, "mcse_mean": 0.01}})
    assert references.is_right(found, accuracy.limit(4000)) == right


def test_an_animal_is_known_to_survive_from_its_first_capture_to_its_last():
    survived, caught, missed, last = capture_summaries(np.array([[0, 1, 0, 1, 0], [1, 0, 0, 0, 0]]))
    assert survived.tolist() == [[0, 1, 1, 0], [0, 0, 0, 0]]
    assert (caught.tolist(), missed.tolist(), last.tolist()) == ([1, 0], [1, 0], [3, 0])


def test_every_posterior_has_a_stan_program():
    assert {path.stem for path in Path(agreement.__file__).parent.glob("stan/*.stan")} == set(POSTERIORS)


@pytest.mark.parametrize("name", SIMULATORS)
def test_simulated_data_are_the_same_every_time(name):
    np.testing.assert_equal(load(Path(), name), load(Path(), name))

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import signal, stats

import dubio
from dubio.experiments.examples import eight_schools
from dubio.inference import prior_predictive
from dubio.inference.diagnostics.convergence import diagnose, energy_fraction
from dubio.inference.diagnostics.psis import pareto_smoothed
from tests.checks import arviz, check_close, check_moments

SIGMA, EFFECTS = np.array([15, 10, 16, 11, 9, 11, 10, 18.0]), np.array([28, 8, -3, 7, -1, 1, 18, 12.0])


def autoregressive(rho, shape):
    return signal.lfilter([1], [1, -rho], np.random.default_rng(0).normal(size=shape))


@pytest.mark.parametrize(
    "draws",
    [
        autoregressive(0.0, (4, 1000)),
        autoregressive(0.95, (4, 500)),
        autoregressive(-0.6, (2, 400)),
        np.exp(3 * autoregressive(0.5, (3, 300))),
        autoregressive(0.5, (4, 300)).round(),
        autoregressive(0.2, (4, 300)) + np.arange(4)[:, None],
        autoregressive(0.2, (4, 300)) * np.array([1, 1, 1, 4])[:, None],
    ],
    ids=["independent", "sticky", "antithetic", "heavy", "tied", "apart", "unequal"],
)
def test_diagnostics_equal_arvizs(draws):
    expected = [arviz.mcse(draws), arviz.ess(draws, method="bulk"), arviz.ess(draws, method="tail"), arviz.rhat(draws)]
    check_close(np.ravel(diagnose(draws[..., None])), np.hstack(expected), rtol=5e-3)
    check_close(energy_fraction(draws), arviz.bfmi(draws))


def test_an_autoregressive_chain_has_the_known_effective_size():
    check_close(diagnose(autoregressive(0.6, (4, 50_000))[..., None]).ess_bulk, 200_000 * 0.4 / 1.6, rtol=0.06)


def test_pareto_smoothing_equals_arvizs():
    log_ratios = 2 * autoregressive(0.0, 1000)
    (weights, shape), (log_weights, expected_shape) = pareto_smoothed(log_ratios), arviz.psislw(log_ratios.copy())
    check_close(np.r_[weights, shape], np.r_[np.exp(log_weights), expected_shape], 1e-6)


@pytest.fixture(scope="module")
def trace():
    return dubio.sample(eight_schools, (SIGMA, EFFECTS))


def test_the_export_serves_summary_loo_and_bfmi(trace):
    exported, ours = trace.to_arviz(), trace.summary()
    theirs = arviz.summary(exported, round_to="none")
    assert sorted(ours.index) == sorted(theirs.index)
    theirs = theirs.loc[ours.index]  # ArviZ sorts the sites where dm-tree is installed
    for column in ("mean", "sd", "ess_bulk", "ess_tail", "r_hat"):
        check_close(ours[column], theirs[column], rtol=5e-3)
    check_close(exported.log_likelihood["y"], stats.norm(trace["theta"], SIGMA).logpdf(EFFECTS))
    assert -31.5 < arviz.loo(exported).elpd_loo < -30
    assert (arviz.bfmi(exported) > 0.6).all()
    assert int(exported.sample_stats.diverging.sum()) == trace.divergences


def test_posterior_predictive_draws_add_the_noise_for_any_arguments(trace):
    check_moments((trace.predictive()["y"] - trace["theta"]) / torch.tensor(SIGMA), 0, 1)
    check_moments(trace.predictive((np.full(8, 0.5),), seed=1)["y"] - trace["theta"], 0, 0.5)
    with pytest.raises(dubio.InputError, match="'offset' was fitted with shape"):
        trace.predictive((np.ones(3),))


@pytest.mark.parametrize("branches", [False, True])
def test_prior_predictive_draws_ignore_the_observations(branches):
    def program(y):
        rate = pyro.sample("rate", dist.Gamma(4.0, 2.0))
        pyro.sample("y", dist.Poisson(rate if not branches or rate > 0 else 1.0), obs=y)

    draws = prior_predictive(program, ([50.0, 60.0],), draws=2000)
    assert draws["y"].shape == (2000, 2)
    check_moments(draws["y"][None], 2, 3**0.5)


def test_a_trace_saves_and_suggests_spellings(trace, tmp_path):
    trace.save(tmp_path / "trace")
    assert dubio.load(tmp_path / "trace").summary().equals(trace.summary())
    with pytest.raises(KeyError, match="did you mean 'theta'"):
        trace["thetas"]

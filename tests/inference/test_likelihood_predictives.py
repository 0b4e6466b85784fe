"""Predictives of counts and of Student-t noise, against SciPy's distributions on a dense grid of the latent value."""

import numpy as np
import pytest
import torch
from scipy import special, stats

from dubio import inference
from dubio.inference.likelihoods.predictive import predictive_of
from tests.checks import check_close, double

Z = np.linspace(-12, 12, 4801)[:, None]
WEIGHTS = special.softmax(-0.5 * Z[:, 0] ** 2)
MEANS = np.array([-3.0, 0.5, 3.0, 5.0])
CASES = [("poisson", []), *(("negative_binomial", [a]) for a in (1e-4, 0.5, 20.0))]
CASES += [("student_t", [0.2, 0.05]), ("student_t", [1.5, 30.0])]
each_case = pytest.mark.parametrize(("likelihood", "values"), CASES)


def given(likelihood, values, f):
    if likelihood == "student_t":
        return stats.t(2 + values[1], f, values[0])
    return stats.nbinom(1 / values[0], 1 / (1 + values[0] * np.exp(f))) if values else stats.poisson(np.exp(f))


def ours(likelihood, values, sd, means=MEANS):
    return predictive_of(likelihood, double(means)[None, :, None], double(sd**2), double([values]))._flattened()


@each_case
@pytest.mark.parametrize("sd", [0.0, 0.05, 0.3, 0.9, 2.0])
def test_probabilities_are_right_whichever_of_function_and_noise_is_wider(likelihood, values, sd):
    predictive, dense = ours(likelihood, values, sd), given(likelihood, values, MEANS + sd * Z)
    y = np.array([1.0, 0.0, 25.0, 140.0])
    log_probs = dense.logpdf(y) if likelihood == "student_t" else dense.logpmf(y)
    check_close(predictive.log_prob(y), special.logsumexp(log_probs, 0, WEIGHTS[:, None]), atol=1e-6)
    check_close(predictive.cdf(y), WEIGHTS @ dense.cdf(y), atol=1e-6)
    mean = WEIGHTS @ dense.mean()
    check_close(predictive.mean, mean, rtol=1e-4)
    check_close(predictive.epistemic_variance, WEIGHTS @ (dense.mean() - mean) ** 2, rtol=1e-4, atol=1e-12)
    check_close(predictive.aleatoric_variance, WEIGHTS @ dense.var(), rtol=1e-4)


@each_case
@pytest.mark.parametrize("sd", [0.0, 0.4, 3.0])
def test_quantiles_invert_the_cdf_and_intervals_of_counts_are_no_wider_than_needed(likelihood, values, sd):
    predictive = ours(likelihood, values, sd)
    for probability in (1e-4, 0.3, 0.999):
        found = predictive.quantile(probability)
        if likelihood == "student_t":
            check_close(predictive.cdf(found), np.full(4, probability), rtol=1e-8)
        else:
            assert torch.equal(found, found.round())
            assert ((predictive.cdf(found - 1) < probability) & (probability <= predictive.cdf(found))).all()
    if likelihood != "student_t":
        low, high = predictive.interval(0.9)
        below = predictive.cdf(low - 1)
        assert ((predictive.cdf(high - 1) - below < 0.9) & (predictive.cdf(high) - below >= 0.9 - 1e-12)).all()


def test_only_whole_numbers_from_zero_have_probability():
    predictive = ours("poisson", [], 0.5)
    assert (predictive.log_prob([-1, 0.5, -0.1, np.inf]) == -np.inf).all()
    check_close(predictive.cdf([-0.5, 1.9, np.inf, -np.inf]), [0, float(predictive.cdf(1)[1]), 1, 0])


@pytest.mark.parametrize(("likelihood", "values"), CASES[:4])
def test_a_wild_extrapolation_still_gives_numbers(likelihood, values):
    predictive = ours(likelihood, values, 5.0, np.array([-5000.0, 45.0, 5000.0]))
    assert torch.stack([predictive.mean, predictive.variance, *predictive.interval(0.9)]).isfinite().all()


def test_the_crps_of_counts_is_the_sum_over_whole_numbers():
    y, counts = np.array([0, 4, 20, 600]), np.arange(2000)[:, None]
    expected = ((given("negative_binomial", [0.1], MEANS).cdf(counts) - (y <= counts)) ** 2).sum(0).mean()
    check_close(inference.score(ours("negative_binomial", [0.1], 0.0), y).crps, expected, rtol=1e-6)

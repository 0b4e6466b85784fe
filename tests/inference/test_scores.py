import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import integrate, stats
from sklearn import metrics

import dubio
from dubio import inference
from dubio.core.distributions.derived import Affine
from dubio.core.distributions.predictive import GaussianMixture
from dubio.inference.calibration.scores import crps
from dubio.inference.program_models.likelihoods import SitePredictive
from tests.checks import check_close, double


def site(fn):
    """A predictive whose one draw has this distribution `[N]`."""

    def each(read):
        with pyro.validation_enabled(False):
            return {name: value.reshape(1, -1, 1) for name, value in read(fn).items()}

    return SitePredictive(fn.mean[None], fn.variance[None], each)


def test_regression_scores_of_a_unit_normal():
    scores = inference.score(GaussianMixture(double([[0, 0]]), 0.25, 0.75), [0, 2])
    check_close(scores.log_likelihood, stats.norm.logpdf([0, 2]).mean())
    check_close(scores.rmse, math.sqrt(2))
    at_2 = 2 * (2 * stats.norm.cdf(2) - 1) + 2 * stats.norm.pdf(2) - 1 / math.sqrt(math.pi)
    check_close(scores.crps, ((math.sqrt(2) - 1) / math.sqrt(math.pi) + at_2) / 2)
    check_close(scores.coverage, 0.5)
    check_close(scores.width, 2 * stats.norm.ppf(0.95))
    assert repr(scores).startswith("Scores(log_likelihood=-1.919, rmse=1.414, ")


def test_each_target_is_scored_in_its_own_units():
    scores = inference.score(GaussianMixture(double([[[0, 0]]]), 0, double([1, 1e6])), [[1, 1000]])
    check_close(scores.crps[1], 1000 * scores.crps[0])


def test_only_the_proper_scores_are_best_at_the_true_variance():
    y = 2 * stats.norm.ppf((np.arange(2000) + 0.5) / 2000)
    narrow, true, wide = (inference.score(GaussianMixture(double(0 * y[None]), 0, v), y) for v in (3, 4, 5))
    assert narrow.log_likelihood < true.log_likelihood > wide.log_likelihood
    assert narrow.crps > true.crps < wide.crps
    assert narrow.rmse == true.rmse == wide.rmse


def test_crps_by_quadrature_agrees_with_the_closed_form_for_mixtures():
    rng = np.random.default_rng(0)
    mixture = GaussianMixture(double(rng.normal(size=(6, 50))), 0, double(rng.uniform(0.2, 2, (6, 50))))
    y = double([*rng.normal(size=46), 9, -40, 3e3, 1e7])
    check_close(crps(Affine(mixture, double(0), double(1)), y), crps(mixture, y), rtol=1e-4)


@pytest.mark.parametrize(
    ("fn", "peer"),
    [
        (dist.LogNormal(double([0] * 3), 1.5), stats.lognorm(1.5)),
        (dist.StudentT(double([2.5] * 3)), stats.t(2.5)),
    ],
)
def test_crps_of_skewed_and_heavy_tailed_predictions(fn, peer):
    y = [0.2, 1.5, 30.0]
    expected = [
        integrate.quad(lambda t: peer.cdf(t) ** 2, peer.support()[0], value)[0]
        + integrate.quad(lambda t: peer.sf(t) ** 2, value, np.inf)[0]
        for value in y
    ]
    check_close(crps(site(fn), double(y)), expected, rtol=1e-3)


def test_crps_of_counts_is_a_sum():
    y, grid = np.array([0, 3, 200]), np.arange(400)[:, None]
    expected = ((stats.poisson.cdf(grid, [0.3, 4, 50]) - (grid >= y)) ** 2).sum(0)
    check_close(crps(site(dist.Poisson(double([0.3, 4, 50]))), double(y)), expected, rtol=1e-6)


def test_a_confidence_of_one_is_in_the_last_bin():
    check_close(inference.score([[0.92, 0.08], [1, 0]], [0, 1]).ece, 0.46)
    check_close(inference.score([[0.9, 0.1]] * 5, [0, 0, 0, 1, 1]).ece, 0.3)


def test_class_scores_match_scikit_learn_and_labels_drawn_from_the_predictions_are_calibrated():
    rng, rows = np.random.default_rng(0), 40_000
    probs = rng.dirichlet([0.5] * 3, rows)
    y = rng.multinomial(1, probs).argmax(1)
    scores, diagram = inference.score(probs, y), inference.reliability(probs, y)
    check_close(scores.log_likelihood, -metrics.log_loss(y, probs))
    check_close(scores.brier, metrics.brier_score_loss(y, probs))
    check_close(scores.accuracy, metrics.accuracy_score(y, probs.argmax(1)))
    assert ((diagram.observed - diagram.claimed).abs() < 4 * 0.5 / diagram.counts.sqrt()).all()
    assert scores.ece < 2 * 0.5 * math.sqrt(len(diagram.counts) / rows)


def test_the_regression_diagram_shows_intervals_that_are_too_narrow():
    from matplotlib.figure import Figure

    y = 2 * stats.norm.ppf((np.arange(2000) + 0.5) / 2000)
    diagram = inference.reliability(GaussianMixture(double(0 * y[None]), 0, 1), y, bins=5)
    levels = np.array([0.1, 0.3, 0.5, 0.7, 0.9])
    expected = 2 * stats.norm.cdf(stats.norm.ppf(0.5 + levels / 2) / 2) - 1
    check_close(diagram.observed, expected, atol=1e-3)
    check_close(diagram.plot(Figure().subplots()).lines[-1].get_xydata(), 100 * np.c_[levels, expected], atol=0.1)


@pytest.mark.parametrize(
    ("predictive", "y", "message"),
    [
        ([0.2, 0.9], [0, 1], "rows sum to 1"),
        ([[0.5, 0.5]], [2], "the labels 2"),
        (GaussianMixture(torch.zeros(1, 0).double(), 0, 1), [], "no rows"),
        (GaussianMixture(double([[0, 0]]), 0, 1), [0, np.nan], r"missing value \(row 1\)"),
        (GaussianMixture(double([[0, 0]]), 0, 1), [0, 1, 2], "shape"),
    ],
)
def test_what_cannot_be_scored_is_refused(predictive, y, message):
    with pytest.raises(dubio.InputError, match=message):
        inference.score(predictive, y)

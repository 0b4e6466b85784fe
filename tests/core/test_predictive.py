import numpy as np
import pytest
import torch
from scipy import integrate, stats

import dubio
from dubio.core.distributions.predictive import ClassPredictive, GaussianMixture
from tests.checks import check_close, double

MEANS, LATENT, NOISE = double([[0, 5], [3, 5], [-1, 5]]), double([[0.5], [0.1], [0.0]]), double([[1.0], [0.2], [4.0]])
MIXTURE = GaussianMixture(MEANS, LATENT, NOISE)


def density(y):
    return stats.norm(MEANS[:, 0], (LATENT + NOISE)[:, 0].sqrt()).pdf(y).mean()


def test_a_mixtures_density_moments_and_cdf_match_integration():
    mean = integrate.quad(lambda y: y * density(y), -30, 30)[0]
    check_close(MIXTURE.mean[0], mean, 1e-7)
    check_close(MIXTURE.variance[0], integrate.quad(lambda y: (y - mean) ** 2 * density(y), -30, 30)[0], 1e-7)
    check_close(MIXTURE.log_prob([1.5, 0])[0], np.log(density(1.5)))
    check_close(MIXTURE.cdf(1.5)[0], integrate.quad(density, -30, 1.5)[0], 1e-7)
    check_close(MIXTURE.epistemic_variance[1], LATENT.mean())


@pytest.mark.parametrize("probability", [1e-9, 0.05, 0.5, 0.999])
def test_a_quantile_inverts_the_cdf(probability):
    check_close(MIXTURE.cdf(MIXTURE.quantile(probability)), probability, 1e-9, 0)


def test_a_column_of_targets_is_not_broadcast_and_a_percentage_is_refused():
    assert torch.equal(MIXTURE.log_prob([[1], [2]]), MIXTURE.log_prob([1, 2]))
    with pytest.raises(dubio.InputError, match="shape"):
        MIXTURE.log_prob([1, 2, 3])
    with pytest.raises(dubio.InputError, match="level cannot be 90"):
        MIXTURE.interval(90)


def test_mutual_information_measures_disagreement_not_doubt():
    members = double([[[1, 0], [0.5, 0.5]], [[0, 1], [0.5, 0.5]]])
    check_close(ClassPredictive.from_members(members).mutual_information, [np.log(2), 0])

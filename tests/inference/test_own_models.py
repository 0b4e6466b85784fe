"""A user's Pyro program as a model, with likelihoods other than the Gaussian."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import dubio
from dubio.models import PyroProgram
from tests.checks import check_close

X = np.linspace(0.5, 2, 12)
COUNTS = np.array([1, 0, 3, 2, 2, 4, 3, 6, 2, 5, 7, 5])


def with_likelihood(likelihood):
    def program(x, y=None):
        rate = pyro.sample("rate", dist.Gamma(2.0, 1.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", likelihood(rate * x), obs=y)

    return PyroProgram(program)


def test_a_poisson_predictive_is_the_negative_binomial():
    predictive = dubio.fit(with_likelihood(dist.Poisson), X, COUNTS).predict([3.0])
    exact = stats.nbinom(2 + COUNTS.sum(), (1 + X.sum()) / (1 + X.sum() + 3))
    # The mixture has 1,000 nearly independent draws of a rate with a relative sd of 0.15.
    check_close([predictive.mean[0], predictive.variance[0]], [exact.mean(), exact.var()], rtol=4 * 0.15 / 500**0.5 * 2)
    check_close([predictive.log_prob([8]).exp()[0], predictive.cdf([8])[0]], [exact.pmf(8), exact.cdf(8)], atol=0.03)
    assert predictive.quantile(0.5) == exact.median()
    assert predictive.log_prob([-1]) == -np.inf


@pytest.mark.parametrize(
    ("likelihood", "twin"),
    [
        (lambda mean: dist.StudentT(3.0, mean, 1.0), lambda mean: stats.t(3, mean)),
        (lambda mean: dist.Gamma(2.0, 2 / mean), lambda mean: stats.gamma(2, scale=mean / 2)),
        (lambda mean: dist.Laplace(mean, 1.0), stats.laplace),
    ],
)
def test_the_predictive_is_the_true_mixture(likelihood, twin):
    posterior = dubio.fit(with_likelihood(likelihood), X, COUNTS + 0.5)
    components, predictive = twin(posterior.draw(1000)([1.0, 3.0]).numpy()), posterior.predict([1.0, 3.0])
    check_close(predictive.log_prob([9, 2]), np.log(components.pdf([9, 2]).mean(0)), 1e-7)
    check_close(components.cdf(predictive.quantile(0.02).numpy()).mean(0), 0.02, 1e-6)


def test_bernoulli_and_categorical_sites_give_class_probabilities():
    binary = dubio.fit(with_likelihood(lambda mean: dist.Bernoulli(logits=mean - 2)), X, COUNTS > 2).predict(X)
    labels = dubio.fit(
        with_likelihood(lambda m: dist.Categorical(logits=torch.stack([0 * m, m - 2], -1))), X, COUNTS > 2
    )
    check_close(binary.probs[:, 1], binary.mean)
    check_close(labels.predict(X).probs, binary.probs, atol=4 * 0.25 / 500**0.5)
    assert labels.predict(X).classes == binary.classes == (0, 1)


def test_a_program_for_one_target_is_fitted_to_each_of_several():
    model, y = with_likelihood(lambda mean: dist.Normal(mean, 0.1)), np.stack([X, 3 * X], 1)
    check_close(dubio.fit(model, X, y).predict([1.0]).mean, [[1, 3]], atol=0.01)


def test_programs_that_cannot_predict_new_rows_are_refused_or_flagged():
    local = with_likelihood(lambda mean: dist.Normal(pyro.sample("level", dist.Normal(mean, 1.0)), 1.0))
    with pytest.raises(dubio.InputError, match="'level' has a value for each row"):
        dubio.fit(local, X, COUNTS)
    with pytest.warns(dubio.ConvergenceWarning, match="depends on the other rows"):
        dubio.fit(with_likelihood(lambda mean: dist.Normal(mean - mean.mean(), 1.0)), X, COUNTS)
    with pytest.warns(dubio.ConvergenceWarning, match="depends on the other rows"):
        dubio.fit(with_likelihood(lambda mean: dist.Normal(mean - mean[0], 1.0)), X, COUNTS)
    with pytest.raises(dubio.InputError, match="must observe y itself"):
        dubio.fit(PyroProgram(lambda x, y=None: with_likelihood(dist.Poisson).program(x, 2 * y)), X, COUNTS)

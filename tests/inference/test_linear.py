import math
from itertools import pairwise

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import integrate, linalg, optimize, special, stats
from sklearn import linear_model

import dubio
from dubio import inference
from dubio.inference.gp.sparse.classification import _nodes
from dubio.models import LinearRegression, LogisticRegression, PyroProgram
from tests.checks import check_close, check_moments, double

RNG = np.random.default_rng(0)
X = RNG.normal(size=(40, 3)) * [1, 10, 0.1] + [5, 0, 1]
Y = X @ [1, 0.2, -3] + 2 + 0.5 * RNG.normal(size=40)


@pytest.mark.parametrize("standardize", [True, False])
def test_the_posterior_and_evidence_are_those_of_the_joint_gaussian(standardize):
    model = LinearRegression(prior_variance=2.5, noise_variance=0.3, intercept=False, standardize=standardize)
    posterior, covariance = dubio.fit(model, X, Y), 2.5 * X @ X.T + 0.3 * np.eye(len(X))
    gain = 2.5 * np.linalg.solve(covariance, X).T
    check_close(posterior.weights.mean, gain @ Y, 1e-8)
    check_close(posterior.weights.covariance, 2.5 * (np.eye(3) - gain @ X), 1e-6)
    check_close(posterior.log_evidence, stats.multivariate_normal(cov=covariance).logpdf(Y))
    check_close(posterior.predict(X).epistemic_variance, np.diag(X @ posterior.weights.covariance.numpy() @ X.T))


def test_a_flat_prior_gives_least_squares_with_the_intercept_first():
    weights, design = dubio.fit(LinearRegression(prior_variance=math.inf), X, Y).weights, np.c_[np.ones(40), X]
    solution, residual, *_ = np.linalg.lstsq(design, Y)
    check_close(weights.mean, solution)
    check_close(weights.covariance, residual / (40 - 4) * np.linalg.inv(design.T @ design), 1e-8)
    with pytest.raises(dubio.InputError, match="column 3 of x"):
        dubio.fit(LinearRegression(prior_variance=math.inf), np.c_[X, X[:, 0] + X[:, 1]], Y)


def test_learned_variances_maximise_the_evidence_times_the_hyperpriors():
    # Contrasts leave out the intercept, whose wide prior would fill this loss with rounding error.
    x, y = linalg.helmert(40) @ X / X.std(0), linalg.helmert(40) @ Y / Y.std()

    def loss(logs):
        prior, noise = np.exp(logs)
        evidence = stats.multivariate_normal(cov=prior * x @ x.T + noise * np.eye(39)).logpdf(y)
        return (
            -evidence
            - stats.invgamma(0.5, scale=0.05).logpdf(prior)
            - logs[0]
            - stats.norm(np.log(0.3), 4).logpdf(logs[1])
        )

    best = optimize.minimize(loss, [0, -2], method="BFGS")
    found = dubio.fit(LinearRegression(), X, Y).hyperparameters["noise_variance"]
    check_close(found, np.exp(best.x[1]) * Y.var(), 1e-4)


def test_conditioning_equals_fitting_all_rows_and_leaves_the_first_posterior_alone():
    model = LinearRegression(prior_variance=4.0, noise_variance=0.3, intercept=False)
    first, whole = dubio.fit(model, X[:2], Y[:2]), dubio.fit(model, X, Y)
    before = first.weights.mean
    updated = first.condition(X[20:], Y[20:]).condition(X[2:20], Y[2:20])
    check_close(updated.weights.mean, whole.weights.mean)
    check_close(updated.log_evidence, whole.log_evidence)
    assert torch.equal(first.weights.mean, before)


def test_the_program_on_its_own_has_the_same_posterior():
    model = LinearRegression(prior_variance=2.0, noise_variance=0.3)
    weights, trace = dubio.fit(model, X, Y).weights, dubio.sample(model.program, (X, Y))
    draws = torch.cat([trace["intercept"][..., None], trace["weights"]], -1)
    check_moments(draws, weights.mean, weights.covariance.diag().sqrt())


@pytest.mark.parametrize("y", [[1, 2, 3], [[1], [2], [3]]])
@pytest.mark.parametrize("method", [inference.Exact(), inference.Laplace(), inference.SVI()], ids=repr)
def test_three_points_on_the_diagonal_give_precision_15(y, method):
    model = LinearRegression(prior_variance=1, noise_variance=1, intercept=False, standardize=False)
    weights = dubio.fit(model, [1, 2, 3], y, method).weights
    check_close(weights.mean, [14 / 15], 1e-6)
    check_close(weights.covariance, [[1 / 15]], 1e-6)


def test_two_models_fitted_by_svi_do_not_share_parameters():
    x = np.linspace(-1, 1, 50)
    up, down = (dubio.fit(LinearRegression(noise_variance=0.01), x, slope * x, inference.SVI()) for slope in (3, -3))
    check_close([up.weights.mean[1], down.weights.mean[1]], [3, -3], atol=0.01)


def test_only_exact_posteriors_have_an_evidence():
    posterior = dubio.fit(LinearRegression(), X, Y, inference.MAP())
    assert not hasattr(posterior, "log_evidence")
    with pytest.raises(dubio.InputError, match="no exact update"):
        posterior.condition(X, Y)


@pytest.mark.parametrize("edges", [[4.0], [3.0, 5.0]], ids=["two", "three"])
def test_the_logistic_mode_is_that_of_penalised_logistic_regression(edges):
    x, labels = X - X.mean(0), np.array(["low", "mid", "top"])[np.digitize(Y + RNG.normal(size=40), edges)]
    posterior = dubio.fit(LogisticRegression(prior_variance=0.7, intercept=False), x, labels, inference.MAP())
    peer = linear_model.LogisticRegression(C=0.7, fit_intercept=False, tol=1e-12, solver="newton-cg").fit(x, labels)
    check_close(posterior.weights.mean, peer.coef_.squeeze(), atol=1e-5)
    check_close(posterior.predict(x).probs, peer.predict_proba(x), atol=1e-5)
    assert posterior.predict(x).classes == tuple(peer.classes_)
    check_close(
        posterior.predict(x).log_prob(labels).mean(),
        np.log(peer.predict_proba(x)[labels[:, None] == peer.classes_]).mean(),
        1e-4,
    )


def test_the_logistic_posterior_matches_quadrature_in_two_dimensions():
    x, y = RNG.normal(size=(25, 2)), RNG.integers(2, size=25)
    grid = np.stack(np.meshgrid(*[np.linspace(-5, 5, 301)] * 2), -1).reshape(-1, 2)
    mass = special.softmax(special.log_expit(grid @ x.T * (2 * y - 1)).sum(1) - np.square(grid).sum(1) / 4)
    trace = dubio.sample(LogisticRegression(prior_variance=2, intercept=False).program, (x, y))
    check_moments(trace["weights"], mass @ grid, np.sqrt(mass @ (grid - mass @ grid) ** 2))


@pytest.mark.parametrize("position", [0.1, 1.5, 6.0, 40.0, 2000.0])
def test_the_logistic_predictive_is_the_one_dimensional_integral(position):
    x = np.linspace(-2, 2, 30)
    posterior = dubio.fit(LogisticRegression(prior_variance=1.0), x, np.sin(7 * x) + 0.3 * x > 0, inference.Laplace())
    row, weights = double([1, position]), posterior.weights
    logit = stats.norm(float(row @ weights.mean), float(row @ weights.covariance @ row) ** 0.5)

    def average(function):
        pieces = np.unique(np.r_[logit.ppf([1e-13, 0.5, 1 - 1e-13]), -40, 0, 40])
        return sum(integrate.quad(lambda f: function(f) * logit.pdf(f), a, b)[0] for a, b in pairwise(pieces))

    predictive, probability = posterior.predict([position]), average(special.expit)
    check_close(predictive.probs[0], [1 - probability, probability], atol=1e-7)
    expected_entropy = average(lambda f: special.entr(special.expit([f, -f])).sum())
    check_close(predictive.mutual_information, stats.bernoulli(probability).entropy() - expected_entropy, atol=1e-7)


def test_a_probit_predictive_has_its_closed_form_by_quadrature_and_by_draws():
    def probit(x, y=None):
        chances = torch.special.ndtr(x[:, 0] * pyro.sample("slope", dist.Normal(0.0, 1.0)))
        pyro.sample("y", dist.Bernoulli(chances).to_event(1), obs=y)

    points, weights = _nodes(1, 4096)
    check_close(weights @ torch.special.ndtr(0.7 + 3 * points.flatten()), stats.norm.cdf(0.7 / (1 + 3**2) ** 0.5))
    posterior = dubio.fit(PyroProgram(probit), [0.5, 1, -0.3], [1, 1, 1], inference.Laplace(draws=1000))
    slopes, predictive = posterior._parts[0].belief.draws["slope"], posterior.predict([2.0])
    expected = stats.norm.cdf(2 * slopes.mean() / (1 + 4 * slopes.var()).sqrt())
    assert abs(predictive.probs[0, 1] - expected) < 4 * (predictive.epistemic_variance / 1000).sqrt()


@pytest.mark.parametrize(("y", "message"), [([1, 1, 1], "at least two"), ([0.2, 0.5, 1], "look like measurements")])
def test_labels_that_are_not_classes_are_refused(y, message):
    with pytest.raises(dubio.InputError, match=message):
        dubio.fit(LogisticRegression(), [1, 2, 3], y)

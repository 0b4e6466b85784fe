"""Linear models and Gaussian processes for counts and with Student-t noise."""

import math
from functools import cache, partial

import gpytorch
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import torch
from scipy import optimize, special, stats

import dubio
from dubio import agents, inference, models
from dubio.core.protocols import Data
from dubio.core.scaling import Scaling
from dubio.core.settings import from_table
from dubio.inference.gp.generalised.regressions import exact_regression, sparse_regression
from dubio.inference.gp.hyperparameters.optimise import hyperparameter_search
from dubio.inference.gp.observations import TrainingRows
from dubio.inference.likelihoods.variational import Start, _step, first_sites, fit_sites
from dubio.models.likelihoods import LIKELIHOODS
from tests.checks import check_close, double

Linear, GP = models.LinearRegression, models.GaussianProcess
FAMILIES = {"linear": Linear, "gp": GP, "sparse": partial(models.SparseGP, inducing=15)}
QUERY = np.array([[0.0, 0.0], [1.0, -0.5], [-1.5, 0.7]])
each_likelihood = pytest.mark.parametrize("likelihood", LIKELIHOODS)
each_family = pytest.mark.parametrize("family", FAMILIES)


def observed(likelihood, f, rng):
    if likelihood == "student_t":
        return f + 0.3 * rng.standard_t(3, len(f))
    return rng.poisson(np.exp(f) * (1 if likelihood == "poisson" else rng.gamma(2, 0.5, len(f))))


def data(likelihood, rows):
    x = (rng := np.random.default_rng(0)).normal(size=(rows, 2))
    return x, observed(likelihood, 1.5 + x @ [0.5, -0.3], rng)


@cache
def fitted(family, likelihood):
    return dubio.fit(FAMILIES[family](likelihood=likelihood), *data(likelihood, 80))


def numbers(posterior):
    p = posterior.predict(QUERY)
    return torch.stack([p.mean, p.epistemic_variance, p.aleatoric_variance, *p.interval(0.9), p.log_prob([1, 2, 3])])


@each_likelihood
def test_a_flat_prior_on_many_rows_gives_the_maximum_likelihood_fit_and_its_errors(likelihood):
    x, y = data(likelihood, 3000)
    posterior = dubio.fit(Linear(likelihood=likelihood, prior_variance=math.inf), x, y)
    found, columns = posterior.hyperparameters, sm.add_constant(x)
    if likelihood == "student_t":
        from statsmodels.miscmodels.tmodel import TLinearModel

        peer = TLinearModel(y, columns).fit(method="bfgs", disp=False)
        others = [found["degrees_of_freedom"], found["noise_scale"] * np.sign(peer.params[-1])]  # its scale has a sign
    else:
        peer = (sm.Poisson if likelihood == "poisson" else sm.NegativeBinomial)(y, columns).fit(disp=False)
        others = list(found.values())
    # A posterior mean and the maximum differ by a multiple of 1 / N, and a standard error is one of 1 / sqrt(N).
    assert (np.abs(np.array([*posterior.weights.mean, *others]) - peer.params) < 0.25 * peer.bse).all()
    check_close(posterior.weights.covariance.diagonal().sqrt(), peer.bse[:3], rtol=0.03)


@each_likelihood
def test_the_default_fit_of_a_line_agrees_with_nuts_on_its_program(likelihood):
    exact = dubio.fit(Linear(likelihood=likelihood), *data(likelihood, 80), inference.NUTS()).predict(QUERY)
    found, sd = fitted("linear", likelihood).predict(QUERY), exact.epistemic_variance.sqrt()
    # 1,000 draws give a mean within 0.04 sds and an sd within 3%. The rest is for holding hyperparameters fixed.
    assert ((found.mean - exact.mean).abs() < 0.3 * sd).all()
    check_close(found.epistemic_variance.sqrt(), sd, rtol=0.2)
    check_close(found.cdf(exact.quantile(0.7)), exact.cdf(exact.quantile(0.7)), atol=0.04)


def two_places():
    """A process that is seen at only two places, so that its posterior fits on a grid."""
    x, y = np.repeat([0.0, 1.0], 4), np.array([0, 1, 0, 2, 7, 4, 9, 5])
    model = GP(likelihood="poisson", mean=0.5, kernel=models.kernels.RBF(lengthscale=1.0, variance=2.0))
    prior = stats.multivariate_normal([0.5, 0.5], 2 * np.exp(-0.5 * (1 - np.eye(2))))
    return model, x, y, lambda f: prior.logpdf(f) + stats.poisson.logpmf(y, np.exp(np.repeat(f, 4, -1))).sum(-1)


@pytest.mark.parametrize(("method", "error"), [(None, 0.03), (inference.NUTS(chains=2), 5 / 200**0.5)])
def test_a_process_agrees_with_its_posterior_on_a_grid(method, error):
    model, x, y, log_density = two_places()
    f = np.stack(np.meshgrid(*[np.linspace(-5, 4, 200)] * 2), -1).reshape(-1, 2)
    mean = (weights := special.softmax(log_density(f))) @ np.exp(f)
    sd, found = np.sqrt(weights @ (np.exp(f) - mean) ** 2), dubio.fit(model, x, y, method).predict([0.0, 1.0])
    assert (np.abs(found.mean.numpy() - mean) < error * sd).all()
    check_close(found.epistemic_variance.sqrt(), sd, rtol=0.08 + error)


def test_laplace_on_a_process_is_centred_on_the_mode():
    model, x, y, log_density = two_places()
    mode = optimize.minimize(lambda f: -log_density(f), np.zeros(2)).x
    found = dubio.fit(model, x, y, inference.Laplace()).predict([0.0, 1.0])
    median = found.mean**2 / (found.mean**2 + found.epistemic_variance).sqrt()  # of a log-normal
    check_close(median.log(), mode, atol=1e-3)


@each_likelihood
@pytest.mark.parametrize("sparse", [False, True])
def test_the_gradient_with_the_sites_held_is_that_of_the_elbo(likelihood, sparse):
    (x, y), own = map(double, data(likelihood, 25)), LIKELIHOODS[likelihood]
    scaled = Data(x, y[:, None], Scaling.identity(2))
    with hyperparameter_search(GP(likelihood=likelihood), scaled, TrainingRows(x, y), 0) as search:
        prior = partial(sparse_regression, search, x, x[:6]) if sparse else partial(exact_regression, search, x)

        def solved(both):
            return fit_sites(own, y, prior, Start(both[:4], both[4:], first_sites(own, y, both[4:])))

        at = solved(both := np.linspace(-0.4, 0.3, 4 + len(own.parameters)))
        gradient = [*at.marginals.gradient(), *_step(own, y, at.marginals, at.logs)[2]]
        slopes = [(solved(both + step).elbo - solved(both - step).elbo) / 0.006 for step in 0.003 * np.eye(len(both))]
    check_close(double(gradient), slopes, rtol=5e-3, atol=0.02)


@each_likelihood
def test_a_sparse_process_with_a_point_at_every_row_is_the_exact_one(likelihood):
    sparse = dubio.fit(models.SparseGP(likelihood=likelihood), *data(likelihood, 80))
    check_close(numbers(sparse)[:3], numbers(fitted("gp", likelihood))[:3], rtol=0.02)


def test_a_sparse_process_learns_from_more_rows_than_it_is_tuned_on():
    x = (rng := np.random.default_rng(0)).uniform(0, 6, 12_000)
    posterior = dubio.fit(FAMILIES["sparse"](likelihood="poisson"), x, observed("poisson", np.sin(x), rng))
    found = posterior.predict(new := np.linspace(0.5, 5.5, 9))
    assert ((found.mean - double(np.exp(np.sin(new)))).abs() < 5 * found.epistemic_variance.sqrt()).all()
    assert (found.epistemic_variance < 20 / 12_000 * found.mean).all()


def test_a_gpytorch_kernel_finds_the_signal():
    x, kernel = np.linspace(0, 10, 60), gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())
    y = observed("poisson", 5 + np.sin(x), np.random.default_rng(0))
    check_close(dubio.fit(GP(likelihood="poisson", kernel=kernel), x, y).predict(x).mean.log(), 5 + np.sin(x), atol=0.4)


@each_family
@each_likelihood
def test_draws_agree_with_predict_and_the_posterior_is_saved_and_selects(family, likelihood, tmp_path):
    posterior, count = fitted(family, likelihood), 3000
    functions, predictive = posterior.draw(count), posterior.predict(QUERY)
    for samples, expected in [
        (values := functions(QUERY), predictive.mean),
        ((values - predictive.mean) ** 2, predictive.epistemic_variance),
        (functions.noise_variance(QUERY), predictive.aleatoric_variance),
    ]:
        assert ((samples.mean(0) - expected).abs() <= 5 * samples.std(0) / count**0.5 + 1e-9).all()
    assert torch.autograd.gradcheck(posterior.draw(2), double(QUERY).requires_grad_(), atol=1e-4)
    posterior.save(tmp_path / "model")
    assert torch.equal(numbers(dubio.load(tmp_path / "model")), numbers(posterior))
    assert agents.select(posterior, np.vstack([QUERY, [4.0, -4.0]])).tolist() == [3]
    assert posterior.predict(QUERY[:0]).interval()[0].shape == (0,)


@pytest.mark.parametrize(("goal", "side"), [("maximize", 1), ("minimize", -1)])
def test_the_optimizer_takes_counts_in_either_direction(goal, side):
    space, x = agents.Space({"x": agents.Real(-1, 1)}), np.linspace(-0.6, 0.6, 12)
    optimizer = agents.Optimizer(space, model=Linear(likelihood="poisson"), **{goal: "n"})
    optimizer.tell(pd.DataFrame({"x": x, "n": observed("poisson", 3 + 2 * x, np.random.default_rng(0))}))
    run = optimizer.ask().iloc[0]
    assert side * run["x"] > 0.6
    assert run["n_lower"] % 1 == run["n_upper"] % 1 == 0


@pytest.mark.parametrize("family", ["linear", "gp"])
def test_student_t_noise_ignores_gross_outliers_in_any_units(family):
    x = (rng := np.random.default_rng(0)).uniform(0, 10, 80)
    y = np.where(np.arange(80) % 6 == 0, 1e6, 2 * x + 0.1 * rng.normal(size=80))
    found = dubio.fit(model := FAMILIES[family](likelihood="student_t"), x, y).predict([3.0, 7.0])
    check_close(found.mean, [6, 14], atol=0.2)
    moved = dubio.fit(model, 1e3 * x + 5, 1e-9 * y - 1e-7).predict([3005.0, 7005.0])
    check_close((moved.quantile(0.9) + 1e-7) * 1e9, found.quantile(0.9), rtol=1e-3)


def test_a_student_t_line_is_found_across_many_orders_of_magnitude():
    x = (rng := np.random.default_rng(0)).permutation(np.geomspace(1, 1e12, 200))
    check_close(dubio.fit(Linear(likelihood="student_t"), x, x + rng.normal(size=200)).weights.mean[1], 1, rtol=1e-9)


def test_outliers_that_lie_together_are_pointed_out():
    x, smooth = np.linspace(0, 10, 150), GP(likelihood="student_t", kernel=models.kernels.RBF(lengthscale=10.0))
    with pytest.warns(dubio.ConvergenceWarning, match="lie together"):
        dubio.fit(smooth, x, 100 * (abs(x - 5) < 0.5) + np.random.default_rng(0).normal(size=150))


def test_a_student_t_process_tells_a_peak_from_outliers():
    x = np.linspace(0, 10, 120)
    y = 10 * np.exp(-((x - 5) ** 2) / 0.2) + 0.05 * np.random.default_rng(0).normal(size=120)
    check_close(dubio.fit(GP(likelihood="student_t"), x, y).predict([5.0, 8.0]).mean, [10, 0], atol=0.4)


@pytest.mark.parametrize(
    ("model", "method", "far"),
    [
        (models.LogisticRegression(), inference.NUTS(), 1),
        (Linear(likelihood="poisson"), None, 0),
        (Linear(likelihood="student_t"), None, 0),
    ],
)
def test_one_far_row_does_not_flatten_a_line(model, method, far):
    x = (rng := np.random.default_rng(0)).uniform(0, 10, 200)
    y = x + rng.logistic(size=200) > 5 if model.classifies else observed(model.likelihood, 3 - 0.4 * x, rng)
    without, with_it = dubio.fit(model, x, y, method).weights, dubio.fit(model, [*x, 99_999], [*y, far], method).weights
    assert ((with_it.mean - without.mean).abs() < without.covariance.diagonal().sqrt()).all()


@each_family
@pytest.mark.parametrize(("value", "fault"), [(-1, "negative in row 3"), (2.5, "not a whole number in row 3")])
def test_targets_that_are_not_counts_are_refused_by_row(family, value, fault):
    with pytest.raises(dubio.InputError, match=fault):
        dubio.fit(FAMILIES[family](likelihood="poisson"), range(5), [1, math.nan, 0, value, 4], missing="drop")


def test_settings_and_methods_that_need_gaussian_noise_are_refused():
    assert from_table({"kind": "gaussian_process", "likelihood": "poisson"}, models.Model, "") == GP(
        likelihood="poisson"
    )
    for family in FAMILIES.values():
        with pytest.raises(dubio.InputError, match="noise_variance is for Gaussian noise"):
            family(likelihood="poisson", noise_variance=1.0)
        with pytest.raises(dubio.InputError, match="use Variational"):
            dubio.fit(family(likelihood="student_t"), [1, 2], [1, 2], inference.Exact())


def test_doubtful_poisson_fits_warn():
    with pytest.warns(dubio.ConvergenceWarning, match="negative_binomial"):
        dubio.fit(Linear(likelihood="poisson"), *data("negative_binomial", 300))
    with pytest.warns(dubio.ConvergenceWarning, match="still rising"):
        dubio.fit(Linear(likelihood="poisson", prior_variance=math.inf), [0, 0, 0, 1, 1, 1], [0, 0, 0, 3, 2, 4])

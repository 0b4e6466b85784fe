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
    def looping(x, y=None):
        levels = torch.stack([pyro.sample(f"level_{row}", dist.Normal(0.0, 1.0)) for row in range(len(x))])
        pyro.sample("y", dist.Normal(levels, 1.0).to_event(1), obs=y)

    with pytest.raises(dubio.InputError, match="comes from a Python loop over rows"):
        dubio.fit(PyroProgram(looping), X, COUNTS)
    with pytest.warns(dubio.ConvergenceWarning, match="depends on the other rows"):
        dubio.fit(with_likelihood(lambda mean: dist.Normal(mean - mean.mean(), 1.0)), X, COUNTS)
    with pytest.warns(dubio.ConvergenceWarning, match="depends on the other rows"):
        dubio.fit(with_likelihood(lambda mean: dist.Normal(mean - mean[0], 1.0)), X, COUNTS)
    with pytest.raises(dubio.InputError, match="must observe y itself"):
        dubio.fit(PyroProgram(lambda x, y=None: with_likelihood(dist.Poisson).program(x, 2 * y)), X, COUNTS)


def test_a_latent_value_for_each_row_counts_as_noise():
    y = 2 * X + np.random.default_rng(0).normal(0, 0.5, len(X))
    local = with_likelihood(lambda mean: dist.Normal(pyro.sample("level", dist.Normal(mean, 0.3)), 0.4))
    ours, plain = (dubio.fit(model, X, y) for model in (local, with_likelihood(lambda mean: dist.Normal(mean, 0.5))))
    found, expected = ours.predict([1.0, 3.0]), plain.predict([1.0, 3.0])
    assert ((found.mean - expected.mean).abs() < 0.2 * expected.epistemic_variance.sqrt()).all()
    check_close(found.aleatoric_variance, 0.25, 0.01)
    check_close(found.epistemic_variance, expected.epistemic_variance, 0.25)
    check_close(found.cdf(expected.mean + 0.5), expected.cdf(expected.mean + 0.5), atol=0.025)
    check_close(ours.predict([0.0]).log_prob([1.5]), stats.norm(0, 0.5).logpdf(1.5), atol=0.05)
    with pytest.warns(dubio.ConvergenceWarning, match="rows 1 is rough"):
        ours.predict([0.0, 0.0]).log_prob([0.0, 9.0])
    x = torch.tensor([[1.0], [2.0], [3.0]], requires_grad=True)
    values = ours.draw(4)(x)
    check_close(torch.autograd.grad(values.sum(), x)[0], (values[:, 1] - values[:, 0]).sum().item(), 1e-6)


@pytest.mark.parametrize("method", [None, dubio.inference.SVI(), dubio.inference.MAP()], ids=["nuts", "svi", "map"])
def test_parameters_are_learned_under_any_method_and_saved(method, tmp_path):
    net = torch.nn.Linear(1, 1)

    def program(x, y=None):
        mean = pyro.module("net", net)(x)[:, 0] + pyro.sample("shift", dist.Normal(0.0, 0.1))
        pyro.sample("y", dist.Normal(mean, 0.1).to_event(1), obs=y)

    (posterior := dubio.fit(model := PyroProgram(program), X, 5 * X + 3, method)).save(tmp_path / "model")
    for each in (posterior, dubio.load(tmp_path / "model", model=model)):
        check_close(each.predict([0.0, 1.0]).mean, [3, 8], atol=0.01)


@pytest.mark.parametrize("rows", [1, 7, 70])
def test_native_function_draws_and_their_derivatives_are_those_of_plain_torch(rows, capsys):
    model = with_likelihood(lambda mean: dist.Normal(mean.sin(), 0.1 + mean**2))
    belief = dubio.fit(model, X, np.sin(X), dubio.inference.Laplace(draws=100))._beliefs()[0][0]
    chosen, x = torch.tensor([3, 50]), torch.rand(2, rows, 1, dtype=torch.float64, requires_grad=True)

    def results(function, points):
        mean, variance = function(chosen, points)
        slope = torch.autograd.grad((mean**2 + variance).sum(), x, retain_graph=True)[0]
        kept = torch.autograd.grad((mean**2).sum(), x, create_graph=True)[0]
        return [each.detach() for each in (mean, variance, slope, torch.autograd.grad(kept.sum(), x)[0])]

    for points in (lambda: x, lambda: x[:1]):
        for ours, plain in zip(results(belief._site, points()), results(belief._site.plain, points()), strict=True):
            check_close(ours, plain)
    assert "eagerly" not in capsys.readouterr().err

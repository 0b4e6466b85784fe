"""Each method on a network with no hidden layer, which is Bayesian linear regression, and then on a real curve."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats

import dubio
from dubio import inference
from dubio.core.protocols import Data
from dubio.core.randomness import normal, torch_stream
from dubio.core.scaling import Scaling
from dubio.inference.networks.curvature import diagonal_curvature, last_layer_curvature
from dubio.inference.networks.early_stopping import Noise
from dubio.inference.networks.swag import IterateMoments
from dubio.inference.networks.trainer import Trainer, cosine_rates, row_losses
from dubio.models import NeuralNetwork
from dubio.models.neural_network import mean_and_noise
from tests.checks import check_close, double

RNG = np.random.default_rng(0)
X = RNG.normal(size=(40, 2)) @ [[1, 0.8], [0, 0.6]]
Y = X @ [1.0, -0.5] + 0.5 * RNG.normal(size=40)
X, Y = ((values - values.mean(0)) / values.std(0) for values in (X, Y))
LINEAR = NeuralNetwork(hidden=(), prior_scale=0.5, noise_variance=0.4)
DESIGN = np.c_[X / np.sqrt(2), np.ones(40)]  # a layer's inputs are divided by the root of their number
PRECISION = DESIGN.T @ DESIGN / 0.4 + np.eye(3) / 0.5**2
COVARIANCE = np.linalg.inv(PRECISION)
MEAN, SD = COVARIANCE @ DESIGN.T @ Y / 0.4, np.sqrt(COVARIANCE.diagonal())
ROUNDING = 1e-3  # training sees the data to 1 / 2048 of a standard deviation


def weights(method, model=LINEAR):
    return dubio.fit(model, X, Y, method)._parts[0].belief.members.numpy()


def test_map_is_the_ridge_estimate():
    check_close(weights(inference.MAP())[0], MEAN, atol=ROUNDING)


@pytest.mark.parametrize("structure", ["last_layer", "diagonal"])
def test_laplace_is_exact_or_keeps_the_diagonal_of_the_precision(structure):
    predictive = dubio.fit(LINEAR, X, Y, inference.Laplace(structure=structure)).predict(X)
    covariance = COVARIANCE if structure == "last_layer" else np.diag(1 / PRECISION.diagonal())
    check_close(predictive.mean, DESIGN @ MEAN, atol=ROUNDING)
    check_close(predictive.epistemic_variance, (DESIGN @ covariance * DESIGN).sum(1), rtol=ROUNDING)
    check_close(predictive.aleatoric_variance, 0.4)


def test_bayes_by_backprop_finds_the_mean_and_the_inverse_diagonal_of_the_precision():
    draws = weights(inference.SVI())
    # The answer averages several hundred steps of one draw each.
    assert (np.abs(draws.mean(0) - MEAN) < 4 * SD / 400**0.5).all()
    check_close(draws.std(0), PRECISION.diagonal() ** -0.5, rtol=4 / 400**0.5)


@pytest.mark.parametrize(
    ("method", "effective"),
    [
        (inference.SGLD(chains=64, warmup=50, draws=400), 200),
        (inference.SGLD(warmup=50, draws=4000, decay=0, step=0.1, keep="gaussian"), 80),
    ],
    ids=["sgld", "sgld_gaussian"],
)
def test_chains_match_the_closed_form(method, effective):
    """The slowest direction has a preconditioned curvature of 0.11, so one chain of 16,000 steps of 0.1 is worth
    16,000 * 0.1 * 0.11 / 2 draws. The many chains give 256 draws, of which only four come from each.
    """
    draws = weights(method)
    assert (np.abs(draws.mean(0) - MEAN) < 4 * SD / effective**0.5).all()
    check_close(np.cov(draws.T) / np.outer(SD, SD), COVARIANCE / np.outer(SD, SD), atol=4 * (2 / effective) ** 0.5)


def test_under_a_weak_prior_the_best_constant_noise_is_the_mean_squared_residual():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1000, 1))
    y = x + 0.6 * rng.normal(size=x.shape)
    data, start = Data(double(x), double(y), Scaling.identity(1)), torch.zeros(1, 2)
    trainer = Trainer(NeuralNetwork(hidden=()), data, torch.ones(1, 1000), start, 1000, 0)
    trainer.advance(cosine_rates(0.05, 500))
    check_close(trainer.parameters[0, -1].exp(), np.polyfit(x[:, 0], y, 1, full=True)[1][0] / 1000, rtol=ROUNDING)


@pytest.mark.parametrize("settings", [{}, {"heteroscedastic": True}, {"task": "classification"}], ids=str)
def test_the_curvature_is_the_mean_square_of_the_score(settings):
    """The mean is exact: over three classes, or three Gauss-Hermite nodes, for each of three rows."""
    model, outcomes = NeuralNetwork(hidden=(3,), **settings), torch.cartesian_prod(*[torch.arange(3)] * 3)
    x, labels = double([[0.5, -1.0], [0.25, 1.5], [-1.0, 0.0]]), double([[0], [1], [2]])
    network = model._architecture(model._widths(x, labels))
    point = network.initial(1, 0)
    trainer = Trainer(model, Data(x, labels, Scaling.identity(2)), torch.ones(1, 3), point, 3, 0)
    noise = Noise(*double([[0], [1]] if model.heteroscedastic else [[0.3], [0]]))
    copies = point.expand(len(outcomes), -1).requires_grad_()
    outputs = network.bound(copies)(x[None])
    if model.classifies:
        y, probs = outcomes[..., None], outputs[0].softmax(-1)[torch.arange(3), outcomes].detach()
    else:
        sd = mean_and_noise(outputs[0])[1].sqrt() if model.heteroscedastic else 0.3**0.5
        nodes, probs = double([-(3**0.5), 0, 3**0.5])[outcomes], double([1 / 6, 2 / 3, 1 / 6])[outcomes]
        y = (outputs[0, :, :1] + sd * nodes[..., None]).detach()
    (scores,) = torch.autograd.grad(row_losses(model, outputs, y, noise.constant).sum(), copies)
    last = scores[:, network.last_layer :]
    for curvature, samples in (
        (diagonal_curvature, scores**2),
        (last_layer_curvature, last[:, None] * last[..., None]),
    ):
        expected = torch.tensordot(probs.prod(1), samples, 1)
        check_close(curvature(trainer, 0, point[0], noise), expected, atol=1e-5 * float(expected.max()))  # float32


def test_swag_draws_have_the_mean_of_the_iterates_and_half_of_each_covariance():
    iterates = normal(torch_stream(0), 12, 4).cumsum(0).numpy()
    summary = IterateMoments(double(iterates[:1]), rank=5)
    for iterate in iterates[1:]:
        summary.add(double(iterate[None]))
    deviations = (iterates - iterates.cumsum(0) / np.arange(1, 13)[:, None])[-5:]
    draws = summary.draw(0, 200, torch_stream(1)).numpy()
    check_close(draws.mean(0), iterates.mean(0))
    check_close(np.cov(draws.T, ddof=0), (np.diag(iterates.var(0)) + deviations.T @ deviations / 4) / 2)


def test_dropout_on_a_linear_layer_has_its_closed_form():
    """Kept inputs are scaled up by 1 / (1 - p). Training with it is then ridge regression, by p / (1 - p) a row."""
    rate, odds = 0.3, 0.3 / 0.7
    draws = weights(inference.Dropout(rate=rate, steps=16_000))
    kept = np.where(draws[:, :2] != 0, draws[:, :2], np.nan)
    trained = np.nanmean(kept, 0) * (1 - rate)
    penalty = np.diag([*(odds * np.square(DESIGN[:, :2]).sum(0) / 0.4), 0])
    # One batch's masks move the optimum by about 0.1, and the answer averages some 1,600 of them.
    check_close(trained, np.linalg.solve(PRECISION + penalty, DESIGN.T @ Y / 0.4)[:2], atol=4 * 0.1 / 40)
    squares = np.square((draws[:, :2] - trained) @ DESIGN[0, :2])
    assert abs(squares.mean() - odds * np.square(trained * DESIGN[0, :2]).sum()) < 4 * stats.sem(squares)
    assert np.ptp(weights(inference.Dropout(rate=0, steps=20)), axis=0).max() == 0


def test_the_predictive_is_the_mixture_of_the_members():
    posterior = dubio.fit(NeuralNetwork(heteroscedastic=True), X, Y, inference.Ensemble(steps=60))
    functions, predictive = posterior.draw(5), posterior.predict(X)
    means, noises = functions(X).numpy(), functions.noise_variance(X).numpy()
    each = stats.norm(means, np.sqrt(noises)).logpdf(Y)
    check_close(predictive.log_prob(Y), np.log(np.exp(each).mean(0)))
    check_close(predictive.aleatoric_variance, noises.mean(0))
    check_close(predictive.epistemic_variance, means.var(0))
    assert (predictive.log_prob(Y).numpy() >= each.mean(0)).all()
    belief = posterior._parts[0].belief
    assert replace(belief, members=belief.members[[0, 0]]).predict(double(X)).epistemic_variance.max() < 1e-25


@pytest.mark.parametrize(
    "method",
    [
        inference.MAP(),
        inference.Laplace(),
        inference.Laplace(structure="diagonal"),
        inference.SVI(steps=1500),
        inference.SGLD(warmup=100, draws=200),
        inference.SWAG(),
        inference.Dropout(),
    ],
    ids=lambda method: f"{method.kind}{getattr(method, 'structure', '')}",
)
def test_each_learns_a_curve_with_intervals_that_hold_and_doubts_far_away(method):
    rng = np.random.default_rng(0)
    x = rng.uniform(-3, 3, 1200)
    y = np.sin(2 * x) + 0.1 * rng.normal(size=1200)
    posterior = dubio.fit(NeuralNetwork(), x[:200], y[:200], method)
    predictive = posterior.predict(x[200:])
    assert np.abs(predictive.mean.numpy() - np.sin(2 * x[200:])).mean() < 0.05
    # The noise is estimated from 200 rows, which moves the coverage by about 0.017; the test rows add 0.01.
    assert abs(((predictive.cdf(y[200:]) - 0.5).abs() < 0.45).double().mean() - 0.9) < 4 * 0.02
    far = posterior.predict([-12.0, 12.0]).epistemic_variance.mean()
    assert far == 0 if method.kind == "map" else far > 4 * predictive.epistemic_variance.mean()


@pytest.mark.parametrize("method", ["MAP", "Laplace", "SWAG", "Dropout", "SVI", "SGLD"])
def test_one_row_gives_a_finite_fit_with_wide_intervals(method):
    quick = {"SVI": {"steps": 30}, "SGLD": {"warmup": 3, "draws": 10}, "SWAG": {"steps": 30}, "Dropout": {"steps": 30}}
    low, high = (
        dubio.fit(NeuralNetwork(), [1], [3], getattr(inference, method)(**quick.get(method, {})))
        .predict([2])
        .interval()
    )
    assert 3 < high - low < np.inf


@pytest.mark.parametrize(
    ("model", "method", "message"),
    [
        (NeuralNetwork(hidden=(50, 50)), inference.NUTS(), "up to 2,000 weights, not 2,751"),
        (NeuralNetwork(hidden=(5000,)), inference.Laplace(), 'structure="diagonal"'),
        (NeuralNetwork(), inference.SVI(guide="full_rank"), "mean_field"),
    ],
)
def test_what_a_method_cannot_do_is_refused_at_once(model, method, message):
    with pytest.raises(dubio.InputError, match=message):
        dubio.fit(model, X, Y, method)


@pytest.mark.parametrize("method", [inference.Ensemble(), inference.Laplace(), inference.SWAG()], ids=lambda m: m.kind)
def test_a_far_row_does_not_flatten_the_rest_and_a_file_keeps_it_tamed(method, tmp_path):
    rng = np.random.default_rng(0)
    x, new = np.append(rng.uniform(0, 10, 200), 9999), np.linspace(0.5, 9.5, 50)
    posterior = dubio.fit(NeuralNetwork(), x, np.sin(x) + rng.normal(0, 0.05, 201), method)
    assert np.sqrt(np.mean((posterior.predict(new).mean.numpy() - np.sin(new)) ** 2)) < 0.1  # flattened, it is 0.7
    posterior.save(tmp_path / "far.dubio")
    check_close(dubio.load(tmp_path / "far.dubio").predict(x).mean, posterior.predict(x).mean)

"""A posterior as a BoTorch model, against closed forms and against an equal model of BoTorch's own."""

import pickle
import warnings
from functools import cache

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from botorch import acquisition as acq
from botorch.acquisition.joint_entropy_search import qJointEntropySearch
from botorch.acquisition.multi_objective import qNoisyExpectedHypervolumeImprovement
from botorch.acquisition.objective import ScalarizedPosteriorTransform
from botorch.acquisition.predictive_entropy_search import qPredictiveEntropySearch
from botorch.acquisition.thompson_sampling import PathwiseThompsonSampling
from botorch.acquisition.utils import get_optimal_samples
from botorch.models import SingleTaskGP
from botorch.optim import optimize_acqf
from botorch.sampling import SobolQMCNormalSampler
from botorch.sampling.pathwise import get_matheron_path_model
from gpytorch.kernels import RBFKernel
from gpytorch.means import ZeroMean
from scipy import stats

import dubio
from dubio import agents, inference, models
from dubio.core.isolation import seeded
from tests.checks import check_close, double
from tests.examples import line

RNG = np.random.default_rng(0)
X, POINTS = double(RNG.random((12, 2))), double(RNG.random((5, 3, 2)))
Y = torch.stack([(3 * X).sin().sum(1), X[:, 0] - X[:, 1] ** 2], 1) + 0.1 * double(RNG.normal(size=(12, 2)))
BOUNDS, BEST = double([[0, 0], [1, 1]]), Y[:, 0].max()
FITS = {
    "gp": (models.GaussianProcess(), None),
    "linear": (models.LinearRegression(), None),
    "sparse": (models.SparseGP(inducing=6), None),
    "network": (models.NeuralNetwork(hidden=(8,)), inference.Ensemble(members=4, steps=100)),
    "program": (models.PyroProgram(line), inference.Laplace(draws=128)),
    "auto": (models.Auto(effort=1), None),
}


@cache
def fitted(name, targets=1):
    model, method = FITS[name]
    return dubio.fit(model, X, Y[:, :targets], method)


def twins(targets=1):
    """The same Gaussian process, in dubio and in BoTorch."""
    kernel = models.kernels.RBF(lengthscale=0.4, variance=1.0)
    ours = dubio.fit(
        models.GaussianProcess(kernel=kernel, mean=0.0, noise_variance=0.01, standardize=False), X, Y[:, :targets]
    )
    theirs = SingleTaskGP(X, Y[:, :targets], covar_module=RBFKernel(), mean_module=ZeroMean(), outcome_transform=None)
    theirs.covar_module.lengthscale, theirs.likelihood.noise = double(0.4), double(0.01)
    return agents.to_botorch(ours), theirs.eval()


@pytest.mark.parametrize("targets", [1, 2])
@pytest.mark.parametrize("name", FITS)
def test_its_moments_are_the_posteriors(name, targets):
    posterior = fitted(name, targets)
    model, predictive = agents.to_botorch(posterior), posterior.predict(POINTS.flatten(0, 1))
    latent, noisy = model.posterior(POINTS), model.posterior(POINTS, observation_noise=True)
    assert latent.mean.shape == latent.variance.shape == (5, 3, model.num_outputs) == (5, 3, targets)
    # 512 draws of Auto's functions are independent. The others are exact, or use each member equally often.
    error = 4.5 / 512**0.5 if name == "auto" else 1e-6
    sd = predictive.epistemic_variance.sqrt()
    for found, variance in ((latent, sd**2), (noisy, predictive.variance)):
        assert ((found.mean.flatten(0, 1) - predictive.mean).abs() <= error * sd).all()
        check_close(found.variance.flatten(0, 1), variance, rtol=2**0.5 * error)
    last = model.posterior(POINTS, [targets - 1], torch.full([5, 3, 1], 0.5))
    check_close(last.mean, latent.mean[..., -1:])
    check_close(last.variance, latent.variance[..., -1:] + 0.5)
    check_close(pickle.loads(pickle.dumps(model)).posterior(POINTS).mean, latent.mean)
    assert latent.rsample(torch.Size([7, 2])).shape == (7, 2, 5, 3, targets)
    check_close(model.posterior(POINTS[0].float()).mean, latent.mean[0], atol=1e-5)


ON_ONE_OUTPUT = {
    "log EI": (1, lambda model: acq.LogExpectedImprovement(model, BEST)),
    "PI": (1, lambda model: acq.ProbabilityOfImprovement(model, BEST, maximize=False)),
    "qUCB": (3, lambda model: acq.qUpperConfidenceBound(model, 2.0, X_pending=X[:1] / 2)),
    "qLogEI": (3, lambda model: acq.qLogExpectedImprovement(model, BEST)),
    "qLogNEI": (2, lambda model: acq.qLogNoisyExpectedImprovement(model, X, cache_root=True)),
    "KG": (3, lambda model: acq.qKnowledgeGradient(model, num_fantasies=2)),
    "MES": (1, lambda model: acq.qMaxValueEntropy(model, X / 2, X_pending=X[:1] / 3, train_inputs=X)),
    "GIBBON": (1, lambda model: acq.qLowerBoundMaxValueEntropy(model, X / 2, train_inputs=X)),
    "JES": (2, lambda model: qJointEntropySearch(model, X[:4] / 2, BEST + X[:4, :1], condition_noiseless=False)),
}
WEIGHTS = ScalarizedPosteriorTransform(double([1, -2]), 3.0)
ON_TWO_OUTPUTS = {
    "weighted UCB": (1, lambda model: acq.UpperConfidenceBound(model, 2.0, WEIGHTS)),
    "weighted qEI": (3, lambda model: acq.qLogExpectedImprovement(model, BEST + 3, posterior_transform=WEIGHTS)),
    "constrained": (1, lambda model: acq.analytic.LogConstrainedExpectedImprovement(model, BEST, 0, {1: (0.0, None)})),
    "qNEHVI": (2, lambda model: qNoisyExpectedHypervolumeImprovement(model, [0.0, -1.0], X)),
}


@pytest.mark.parametrize("name", ON_ONE_OUTPUT | ON_TWO_OUTPUTS)
def test_values_and_gradients_are_those_on_an_equal_single_task_gp(name):
    (q, build), found = (ON_ONE_OUTPUT | ON_TWO_OUTPUTS)[name], []
    for model in twins(1 if name in ON_ONE_OUTPUT else 2):
        with seeded(0):
            values = build(model)(points := POINTS[:, :q].clone().requires_grad_())
        found.append(torch.cat([values.detach().flatten(), torch.autograd.grad(values.sum(), points)[0].flatten()]))
    check_close(*found, rtol=1e-5, atol=1e-6)


def test_the_integrated_variance_has_its_whole_gradient_which_botorchs_own_fantasies_cut_short():
    ours, theirs = (acq.qNegIntegratedPosteriorVariance(model, X / 2) for model in twins())
    check_close(ours(POINTS), theirs(POINTS).detach(), 1e-6)
    assert torch.autograd.gradcheck(ours, POINTS.clone().requires_grad_())


def test_fantasies_are_the_posteriors_own_exact_update():
    posterior, new = fitted("gp", 2), double(RNG.normal(size=(4, 2, 2)))
    model = agents.to_botorch(posterior).condition_on_observations(POINTS[0, :1], new[:, :1])
    found = model.condition_on_observations(POINTS[0, 1:2], new[:, 1:]).posterior(POINTS[1])
    for fantasy, y in enumerate(new):
        expected = posterior.condition(POINTS[0, :2], y).predict(POINTS[1])
        check_close(found.mean[fantasy], expected.mean, 1e-6, 1e-7)
        check_close(found.variance[fantasy], expected.epistemic_variance, 1e-5)


@pytest.mark.parametrize("sampler", [None, SobolQMCNormalSampler(torch.Size([64]))], ids=["default", "sobol"])
def test_the_same_draws_score_every_candidate(sampler):
    posterior, points = fitted("network"), POINTS[:, 0].repeat(10, 1)
    values = acq.qSimpleRegret(agents.to_botorch(posterior), sampler)(points[:, None]).reshape(10, 5)
    assert values.std(0).max() < 1e-12
    predictive = posterior.predict(points[:5])
    error = 4 * predictive.epistemic_variance.sqrt()[:, 0] / 8 if sampler else 1e-9
    assert ((values[0] - predictive.mean[:, 0]).abs() < error).all()


def test_a_batch_of_draws_has_the_improvement_of_the_ensembles_members():
    posterior = fitted("network")
    members, best = posterior.draw(4)(POINTS[0])[..., 0], Y[:, 0].mean()
    with warnings.catch_warnings(action="ignore"):  # BoTorch prefers the logarithm
        found = acq.qExpectedImprovement(agents.to_botorch(posterior), best)(POINTS[:1])
    check_close(found, [(members.amax(1) - best).clamp_min(0).mean()])


def test_a_transform_of_draws_is_their_weighted_sum():
    model = agents.to_botorch(fitted("network", 2))
    found = acq.PosteriorMean(model, ScalarizedPosteriorTransform(torch.tensor([1.0, -2.0]), 3.0))(
        POINTS[:, :1].float()
    )
    check_close(found, 3 + fitted("network", 2).predict(POINTS[:, 0]).mean @ double([1, -2]), 1e-5)
    assert qNoisyExpectedHypervolumeImprovement(model, [0.0, -1.0], X)(POINTS).isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", ["gp", "linear", "network", "program"])
def test_botorchs_optimiser_beats_a_grid(name, dtype):
    model, axis = agents.to_botorch(fitted(name)), torch.linspace(0, 1, 9, dtype=dtype)
    with seeded(0):
        for function in acq.UpperConfidenceBound(model, 1.0), acq.qLogNoisyExpectedImprovement(model, X.to(dtype)):
            _, best = optimize_acqf(function, BOUNDS.to(dtype), 1, 8, 128)
            assert best >= function(torch.cartesian_prod(axis, axis)[:, None]).max() - 1e-3


@pytest.mark.parametrize("targets", [1, 2])
def test_botorchs_sample_paths_are_the_posteriors_draws(targets):
    with seeded(0):
        paths = get_matheron_path_model(agents.to_botorch(fitted("gp", targets)), torch.Size([400]))
    values, predictive = paths(POINTS[0]), fitted("gp", targets).predict(POINTS[0])
    assert ((values.mean(0) - predictive.mean).abs() < 4 * values.std(0) / 20).all()
    own = POINTS[0, torch.arange(400) % 3, None]
    check_close(paths(own)[:, 0], values[torch.arange(400), torch.arange(400) % 3])


def test_thompson_sampling_and_predictive_entropy_search_run_on_those_paths():
    model, twin = twins()
    with seeded(0):
        optima, values = get_optimal_samples(model, BOUNDS, 4, raw_samples=64, num_restarts=2)
        batch, value = optimize_acqf(PathwiseThompsonSampling(model), BOUNDS, 2, 2, 32)
    assert min(values.min(), value / len(batch)) > BEST - 0.5
    with pytest.raises(dubio.InputError, match=r"set model\.train_inputs"):
        qPredictiveEntropySearch(model, optima)
    model.train_inputs = (X,)
    with torch.no_grad():
        check_close(*(qPredictiveEntropySearch(each, optima)(POINTS) for each in (model, twin)), rtol=1e-4)


@pytest.mark.parametrize(("shift", "scale", "cause"), [(0, 1e-6, "absolute floors"), (1e9, 1, "float32"), (0, 1e9, "")])
@pytest.mark.parametrize("name", ["gp", "linear"])
def test_extreme_units_give_the_right_moments_and_a_warning_where_botorch_would_fail(name, shift, scale, cause):
    posterior = dubio.fit(FITS[name][0], X, shift + scale * Y[:, :1])
    model, predictive = agents.to_botorch(posterior), posterior.predict(POINTS[:, 0])
    with pytest.warns(UserWarning, match=cause) if cause else warnings.catch_warnings(action="error"):
        found = model.posterior(POINTS[:, :1])
    check_close(found.variance[:, 0], predictive.epistemic_variance, 1e-7, 0)
    repeated = model.posterior(POINTS[0, [0, 0, 1, 1, 2, 2]]).rsample()
    assert (repeated[0, ::2] - repeated[0, 1::2]).abs().max() < 1e-3 * scale
    if scale >= 1:
        sd = predictive.epistemic_variance.sqrt()[:, 0]
        z = (predictive.mean[:, 0] - (best := shift + scale * Y[:, 0].mean())) / sd
        found = acq.LogExpectedImprovement(model, best)(POINTS[:, :1]).exp()
        check_close(found, sd.numpy() * (z.numpy() * stats.norm.cdf(z) + stats.norm.pdf(z)), 1e-4, 1e-9 * scale)


def test_a_table_is_taken_as_its_columns_of_numbers():
    table = pd.DataFrame({"a": X[:, 0], "kind": list("uvw") * 4})
    posterior = dubio.fit(models.GaussianProcess(), table, Y[:, 0])
    model, row = agents.to_botorch(posterior), {"a": 0.3, "kind=v": 1}
    found = model.posterior(double([[row.get(name, 0) for name in posterior.columns]])).mean[0]
    check_close(found, posterior.predict(pd.DataFrame({"a": [0.3], "kind": "v"})).mean)
    with pytest.raises(dubio.InputError, match="4 columns: a, kind=u"):
        model.posterior(POINTS)


def three_classes(x, y=None):
    weights = pyro.sample("weights", dist.Normal(torch.zeros(2, 3), 1.0).to_event(2))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Categorical(logits=x @ weights), obs=y)


def test_what_cannot_work_is_refused_with_the_reason():
    local = dubio.fit(models.LocalGP(), X, Y[:, :1])
    marginal, sampled = agents.to_botorch(local), agents.to_botorch(fitted("network"))
    check_close(marginal.posterior(POINTS[0]).mean, local.predict(POINTS[0]).mean)
    program = dubio.fit(models.PyroProgram(three_classes), X, np.arange(12) % 3, inference.MAP())
    for call, reason in [
        (lambda: acq.qSimpleRegret(marginal)(POINTS), "cannot sample them jointly"),
        (lambda: acq.PosteriorMean(marginal)(POINTS[:, :1].clone().requires_grad_()), "no gradient"),
        (lambda: acq.qKnowledgeGradient(marginal, 2)(POINTS), "no covariance"),
        (lambda: acq.qKnowledgeGradient(sampled, 2)(POINTS), "known only by its draws"),
        (lambda: acq.qMaxValueEntropy(sampled, X)(POINTS[:, :1]), "needs a Gaussian posterior"),
        (lambda: agents.to_botorch(dubio.fit(models.LogisticRegression(), X, X[:, 0] > 0.5)), "predicts classes"),
        (lambda: agents.to_botorch(program).posterior(X), "predicts classes"),
        (lambda: agents.to_botorch(models.GaussianProcess()), "takes a posterior"),
    ]:
        with pytest.raises(dubio.InputError, match=reason):
            call()

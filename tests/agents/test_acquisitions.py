from dataclasses import replace

import numpy as np
import pytest
import torch
from botorch.acquisition import qLogNoisyExpectedImprovement
from botorch.acquisition.analytic import _log_ei_helper
from botorch.sampling import SobolQMCNormalSampler
from scipy import stats

import dubio
from dubio import agents, inference, models
from dubio.agents.optimization.acquisitions import _log_improvement
from dubio.agents.optimization.closed_forms import log_noisy_improvement
from dubio.agents.optimization.local_search import (
    AutogradSearch,
    FiniteDifferenceSearch,
    _ConstrainedAcquisition,
    local_search,
)
from dubio.agents.optimization.surrogates.adapter import surrogate_of
from dubio.agents.optimization.surrogates.rescaling import RescaledPosterior
from dubio.core.scaling import Units
from tests.checks import check_close, double

ACQUISITIONS = [agents.UCB(), agents.Thompson(), agents.ExpectedImprovement()]
LINE, SQUARE = agents.Space({"x": agents.Real(0, 1)}), agents.Space(dict.fromkeys("ab", agents.Real(0, 1)))


def surrogate(model, method=None):
    x = np.linspace(0, 1, 8)
    posterior = dubio.fit(model, x, (1e9 + 1e-3 * np.sin(5 * x))[:, None], method)
    return posterior, surrogate_of(
        RescaledPosterior(posterior, Units.identity(1), Units(double([1e9]), double([1e-3])), 1e-9), 120, 0
    )


def context_for(model, best=0.9, **options):
    tried, best = double([[2 / 7]]), double(best)
    return agents.AcquisitionContext(
        model=model, incumbents=tried, best_predicted=best, best_observed=best, tried=tried, **options
    )


def test_ucb_and_expected_improvement_have_their_closed_forms_in_any_units():
    (posterior, model), points = surrogate(models.GaussianProcess()), double([[0.22], [0.35]])
    predictive, context = posterior.predict(points), context_for(model)
    mean, sd = (predictive.mean[:, 0] - 1e9) / 1e-3, predictive.epistemic_variance[:, 0].sqrt() / 1e-3
    check_close(agents.UCB(multiplier=3).build(context)(points[:, None]), mean + 3 * sd, atol=2e-4)
    z = ((mean - 0.9) / sd).numpy()
    improvement = agents.ExpectedImprovement().build(context)(points[:, None]).exp()
    check_close(improvement, sd.numpy() * (z * stats.norm.cdf(z) + stats.norm.pdf(z)), atol=3e-4)


def test_ucb_runs_from_greedy_to_uncertainty_sampling_and_follows_its_schedule():
    (posterior, model), points = surrogate(models.GaussianProcess()), torch.linspace(0, 1.1, 45).double()[:, None]
    predictive = posterior.predict(points)

    def scores(multiplier, **options):
        return local_search(agents.UCB(multiplier=multiplier), context_for(model, **options), (), LINE)(points)

    assert scores(0).argmax() == predictive.mean.argmax()
    assert scores(1e9).argmax() == agents.select(posterior, points, rule="uncertainty")
    check_close(scores("schedule", step=9, space_size=45), scores(np.sqrt(2 * np.log(45 * 81 * np.pi**2 / 0.6))))
    upper, lower = scores(2), 2 * scores(0) - scores(2)
    assert upper[torch.sin(5 * points).argmax()] >= lower.max()


def test_the_log_improvement_matches_botorch_far_into_both_tails():
    z = np.concatenate([-np.logspace(-3, 9, 200), [0], np.logspace(-3, 9, 50)])
    check_close(_log_improvement(z), _log_ei_helper(torch.from_numpy(z)), 1e-9)


@pytest.mark.parametrize("acquisition", [agents.UCB(), agents.ExpectedImprovement()], ids=repr)
@pytest.mark.parametrize("model", [models.GaussianProcess(), models.LinearRegression()], ids=["gp", "linear"])
def test_the_closed_form_has_botorchs_values_gradients_and_maxima(acquisition, model):
    rng = np.random.default_rng(0)
    x, points = rng.random((15, 2)), torch.from_numpy(rng.random((6, 2)))
    posterior = dubio.fit(model, x, np.sin(3 * x).sum(1, keepdims=True) + 0.05 * rng.normal(size=(15, 1)))
    context = context_for(agents.to_botorch(posterior), 1.9)
    fast, function, free = (
        local_search(acquisition, context, (), SQUARE),
        acquisition.build(context),
        torch.tensor([True, True]),
    )
    assert isinstance(fast, FiniteDifferenceSearch)
    values, gradients = fast.value_and_gradient(points.numpy(), free.numpy())
    expected = function((leaves := points.clone().requires_grad_())[:, None])
    check_close(values, expected.detach(), 1e-8)
    check_close(gradients, torch.autograd.grad(expected.sum(), leaves)[0], 1e-5, atol=1e-6)
    plain = AutogradSearch(_ConstrainedAcquisition(acquisition, context, ()), SQUARE)
    check_close(plain(fast.maximise(points, free)).max(), plain(plain.maximise(points, free)).max(), atol=2e-3)
    assert fast.maximise(points, torch.tensor([True, False]))[:, 1].equal(points[:, 1])


@pytest.mark.parametrize("ends", [(None, 0.2), (0.9, None), (-0.3, 0.4)])
def test_the_closed_form_has_botorchs_values_under_a_limit_and_a_cost(ends):
    (_, model), points = surrogate(models.GaussianProcess(noise_variance=1e-8)), torch.rand(20, 1).double()
    arguments = agents.ExpectedImprovement(), context_for(model), [(model, *ends)]
    fast = local_search(*arguments, LINE, lambda x: 3 * x[:, 0])
    assert isinstance(fast, FiniteDifferenceSearch)
    check_close(fast(points), _ConstrainedAcquisition(*arguments, lambda x: 3 * x[:, 0])(points[:, None]), 1e-6)


def test_the_closed_form_with_pending_runs_is_botorchs_noisy_expected_improvement():
    _, model = surrogate(models.GaussianProcess(noise_variance=1e-7))
    context, points = context_for(model, pending=double([[0.4], [0.15]])), double([[0.22], [0.33], [0.5]])
    exact = (
        qLogNoisyExpectedImprovement(
            model,
            context.incumbents,
            SobolQMCNormalSampler(torch.Size([2**15])),
            X_pending=context.pending,
            cache_root=False,
        )(points[:, None])
        .detach()
        .exp()
    )
    found = torch.stack([log_noisy_improvement(replace(context, seed=seed))(points).exp() for seed in range(20)])
    assert ((found.mean(0) - exact).abs() < 5 * found.std(0) / 20**0.5 + 0.01 * exact).all()
    assert isinstance(local_search(agents.ExpectedImprovement(), context, (), LINE), FiniteDifferenceSearch)


def test_thompson_picks_an_arm_with_the_probability_that_it_is_best():
    _, model = surrogate(models.GaussianProcess(noise_variance=1e-7))
    arms, count = double([[0.2], [0.45]]), 300
    joint = model.posterior(arms).distribution
    difference = double([1, -1])
    chance = stats.norm.cdf(float(difference @ joint.mean / (difference @ joint.covariance_matrix @ difference).sqrt()))
    wins = [
        agents.Thompson().build(context_for(model, seed=seed))(arms[:, None]).argmax() == 0 for seed in range(count)
    ]
    assert 0.1 < chance < 0.9
    assert abs(np.mean(wins) - chance) < 4 * (chance * (1 - chance) / count) ** 0.5


@pytest.mark.parametrize("acquisition", ACQUISITIONS, ids=repr)
def test_a_neural_acquisition_is_a_fixed_differentiable_function(acquisition):
    _, model = surrogate(models.NeuralNetwork(), inference.Ensemble(steps=50))
    score, points = acquisition.build(context_for(model)), double([[[0.4]], [[0.9]], [[0.4]]]).requires_grad_()
    values = score(points)
    check_close(values[[0, 0]].detach(), [values[2].item(), score(points[:1]).item()])
    check_close(score(points.detach()), values.detach())
    assert torch.autograd.grad(values.sum(), points)[0].isfinite().all()

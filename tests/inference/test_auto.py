from functools import cache

import gymnasium
import numpy as np
import pytest
import torch
from scipy import integrate, stats

import dubio
from dubio import agents
from dubio.core.randomness import normal, torch_stream
from dubio.inference.auto import stacking
from dubio.inference.auto.blend import Blend, HeldOut
from dubio.inference.auto.candidates import CandidateFits
from dubio.inference.auto.members import MemberMoments
from dubio.models import Auto
from tests.agents.worlds import Corridor
from tests.checks import check_close, double

RNG = np.random.default_rng(0)
X, NEW = RNG.normal(size=(200, 2)), RNG.normal(size=(2000, 2))
QUICK = Auto(effort=1)
# A coverage rests on 200 held-out rows and is measured on 2,000 new ones.
COVERAGE_ERROR = (0.09 / 200 + 0.09 / 2000) ** 0.5


def covered(predictive, y):
    low, high = predictive.interval(0.9)
    return float(((low.numpy() <= y) & (y <= high.numpy())).mean())


def skewed(x, seed):
    return np.exp(x[:, 0] + 0.5 * np.random.default_rng(seed).normal(size=len(x)))


@cache
def on_skewed():
    return dubio.fit(QUICK, X, skewed(X, 1))


def test_it_transforms_a_skewed_target_and_comes_near_the_true_law():
    report, predictive, y = on_skewed().hyperparameters, on_skewed().predict(NEW), skewed(NEW, 2)
    assert report["transformed"] == 1
    check_close(sum(value for name, value in report.items() if name.startswith("weight_")), 1)
    # It must make up most of what even the true mean and variance lose by being Gaussian.
    truth = stats.lognorm(0.5, scale=np.exp(NEW[:, 0]))
    best, gaussian = truth.logpdf(y).mean(), stats.norm(truth.mean(), truth.std()).logpdf(y).mean()
    assert predictive.log_prob(y).mean() > (best + gaussian) / 2
    assert abs(covered(predictive, y) - 0.9) < 4 * COVERAGE_ERROR
    assert abs(report["held_out_coverage"] - 0.9) < 4 * COVERAGE_ERROR
    assert on_skewed().predict([[1e4, -1e4]]).variance.isfinite()


def test_through_a_warp_the_density_the_quantiles_the_moments_and_the_draws_agree():
    grid, row = np.linspace(-15, 60, 3001), [[0.5, 0.0]]
    density = on_skewed().predict(np.repeat(row, len(grid), 0)).log_prob(grid).exp().numpy()
    predictive, cdf = on_skewed().predict(row), integrate.cumulative_simpson(density, x=grid, initial=0)
    check_close(np.interp(predictive.quantile(0.8), grid, cdf), 0.8, rtol=1e-3)
    check_close(predictive.mean, integrate.simpson(grid * density, x=grid), rtol=1e-3)
    check_close(
        predictive.variance, integrate.simpson((grid - float(predictive.mean)) ** 2 * density, x=grid), rtol=5e-3
    )
    functions = on_skewed().draw(1000)
    values, noises = functions(row), functions.noise_variance(row)
    pairs = (values, predictive.mean), ((values - predictive.mean) ** 2, predictive.epistemic_variance)
    for samples, expected in (*pairs, (noises, predictive.aleatoric_variance)):
        assert (samples.mean() - expected).abs() < 4 * samples.std() / 1000**0.5


def test_the_blend_of_two_independent_errors_weighs_them_by_precision():
    z, first, second = normal(torch_stream(0), 3, 4000)
    means, zeros = torch.stack([z + first, z + 2 * second]), torch.zeros(2, 4000).double()
    members = MemberMoments(means, zeros, zeros + double([[1], [4]]))
    blend = Blend.fitted(HeldOut(members, zeros, z, zeros.T[:, :0]), 0.0, zeros[:, 0])
    check_close(blend.weights, [0.8, 0.2], atol=4 * 0.4 / 4000**0.5)
    check_close(blend.noise_weights @ double([1, 4]), 0.8, rtol=4 * (2 / 4000) ** 0.5)


def test_the_held_out_predictions_of_the_linear_model_are_those_of_refits():
    validation, z = CandidateFits(double(X[:12]), 1, 0), double(X[:12, :1] + RNG.normal(size=(12, 1)))
    member, held_out, _ = validation._linear_member(z)
    belief, scaling = member.posterior._beliefs()[0]
    design, y = np.c_[np.ones(12), scaling.x.to_model(validation.x)], scaling.y.to_model(z)[:, 0].numpy()
    covariance = design * belief.prior_variances.numpy() @ design.T + float(belief.noise) * np.eye(12)
    expected = covariance[0, 1:] @ np.linalg.solve(covariance[1:, 1:], y[1:])
    check_close(held_out.mean[0], scaling.y.to_user(expected), rtol=1e-6)


@pytest.mark.parametrize("shape", [(200, 2), (36, 40)], ids=["long", "wide"])
def test_it_says_when_it_is_no_better_than_the_mean(shape):
    rng = np.random.default_rng(1)
    with pytest.warns(dubio.ConvergenceWarning, match="no better than its mean"):
        dubio.fit(QUICK, rng.normal(size=shape), rng.normal(size=shape[0]))


def test_copies_of_rows_count_once_and_replicates_all_count():
    x, y = double(X[:50]), double(X[:50, :1] ** 2)
    assert stacking.without_copies(x.repeat(3, 1), y.repeat(3, 1)).tolist() == [*range(50)]
    assert len(stacking.without_copies(x.repeat(3, 1), normal(torch_stream(0), 150, 1))) == 150
    assert len(stacking.without_copies(x.repeat(2, 1), (normal(torch_stream(0), 100, 1) > 1).double())) == 100


def test_whole_numbers_get_no_spikes_of_density():
    y = np.round(X[:, 0]).clip(-2, 2)
    predictive = dubio.fit(QUICK, X, y).predict(NEW)
    assert max(predictive.log_prob(value).max() for value in np.linspace(-2, 2, 41)) <= 0


def test_one_wild_target_does_not_spoil_the_rest():
    y = X[:, 0] + 0.3 * RNG.normal(size=200)
    low, high = dubio.fit(QUICK, X, np.r_[1e6, y[1:]]).predict(NEW).interval(0.9)
    assert (high - low).median() < 3 * 2 * 1.645 * 0.3


def test_it_takes_awkward_tables():
    low, high = dubio.fit(Auto(), [1], [3]).predict([2]).interval()
    assert high - low > 3
    assert dubio.fit(Auto(), [1, 2, 3], [7, 7, 7]).predict([2]).mean == pytest.approx(7)
    assert 0.5 < dubio.fit(Auto(), [0, 0, 1, 1], [4, 6, 9, 11]).predict([0]).aleatoric_variance.sqrt() < 3
    assert dubio.fit(Auto(), X, 2 * X[:, 0] + 1).predict([[50, 0]]).mean == pytest.approx(101)
    y = X[:12] * [1, 100]
    y[:3, 1] = np.nan
    check_close(dubio.fit(Auto(), X[:12], y, missing="drop").predict([[1, 2]]).mean, [[1, 200]], rtol=1e-3)


def test_a_large_table_holds_the_same_rows_out_of_every_member():
    x = np.random.default_rng(2).normal(size=(5100, 1))
    posterior = dubio.fit(QUICK, x, np.sin(2 * x[:, 0]) + 0.2 * RNG.normal(size=5100))
    check_close(posterior.hyperparameters["held_out_rmse"], 0.2, rtol=4 / (2 * 850) ** 0.5)
    y = np.sin(2 * NEW[:, 0]) + 0.2 * RNG.normal(size=2000)
    assert abs(covered(posterior.predict(NEW[:, 0]), y) - 0.9) < 4 * (0.09 / 850 + 0.09 / 2000) ** 0.5


@pytest.mark.parametrize(("seconds", "effort"), [(0.5, 1), (11, 9)])
def test_a_budget_in_seconds_buys_the_effort_that_a_first_fit_shows_to_be_affordable(monkeypatch, seconds, effort):
    clock, fit = [0.0], stacking.fit_stack

    def a_second_for_each_effort(training, *rest):
        clock[0] += training.effort
        return fit(training, *rest)

    monkeypatch.setattr(stacking, "working_time", lambda: clock[0])
    monkeypatch.setattr(stacking, "fit_stack", a_second_for_each_effort)
    assert dubio.fit(Auto(seconds=seconds), X[:10], X[:10, 0]).hyperparameters["effort"] == effort
    with pytest.raises(dubio.InputError, match="not both"):
        Auto(effort=1, seconds=1)


def test_it_classifies_what_no_line_can():
    labels = [np.where(x[:, 0] * x[:, 1] > 0, "same", "different") for x in (X, NEW)]
    posterior = dubio.fit(Auto(effort=2, task="classification"), X, labels[0])
    predictive = posterior.predict(NEW)
    assert (np.array(predictive.classes)[predictive.probs.argmax(1)] == labels[1]).mean() > 0.9
    assert posterior.hyperparameters["weight_linear"] < 0.1


def test_the_optimizer_and_the_planner_take_it():
    rng = np.random.default_rng(0)
    optimizer = agents.Optimizer(agents.Space({"a": agents.Real(0, 1)}), minimize="loss", model=QUICK)
    for size in (6, 1, 1):
        batch = optimizer.ask(size)
        optimizer.tell(batch.assign(loss=(batch.a - 0.3) ** 2 + 0.001 * rng.normal(size=size)))
    assert (optimizer.results.a - 0.3).abs().min() < 0.03
    planner, env = agents.CrossEntropy(horizon=3, iterations=3), gymnasium.wrappers.TimeLimit(Corridor(), 5)
    run = agents.train(agents.MPC(model=QUICK, planner=planner, random_steps=40), env, steps=41)
    assert agents.evaluate(run.policy, env, 1).mean() > 8.5


def test_a_target_that_recurring_categories_fix_is_learned():
    products, prices = np.arange(240) % 24, np.random.default_rng(0).normal(0, 25, 24)
    posterior = dubio.fit(Auto(effort=1), np.eye(24)[products], prices[products])
    assert np.abs(posterior.predict(np.eye(24)).mean.numpy() - prices).max() < 1

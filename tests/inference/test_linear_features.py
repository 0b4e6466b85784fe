"""Least squares to the last digit, recursive updates and feature maps."""

import math
import tomllib
from fractions import Fraction

import gymnasium
import numpy as np
import pytest
import torch
from sklearn import linear_model, preprocessing
from statsmodels.datasets import longley

import dubio
from dubio import agents, inference
from dubio.core.protocols import Model
from dubio.core.settings import from_table, to_table
from dubio.inference.fitting import methods_for, refit
from dubio.models import LinearRegression, LogisticRegression, PeriodicFeatures, PolynomialFeatures, RadialFeatures
from tests.agents.worlds import Corridor
from tests.checks import check_close, double

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 2)) * [1, 3] + [2, -1]
Y = 1 + X[:, 0] ** 2 - X[:, 0] * X[:, 1] + 0.3 * RNG.normal(size=60)
NEW = RNG.normal(size=(4, 2))
FLAT = LinearRegression(prior_variance=math.inf)
CENTRES = np.array([[0, 0], [2, -1], [3, 3]])


def own(x):
    return torch.stack([x[:, 0].sin(), x[:, 0] * x[:, 1]], 1)


def waves(x):
    return np.stack([f(2 * np.pi * k * column / 5) for column in x.T for k in (1, 2) for f in (np.sin, np.cos)], 1)


def powers(x, degree=3):
    return preprocessing.PolynomialFeatures(degree, include_bias=False).fit_transform(x)


MAPS = {
    "polynomial": (PolynomialFeatures(degree=3), powers),
    "powers": (PolynomialFeatures(interactions=False), lambda x: np.c_[x, x**2]),
    "joined": (PeriodicFeatures(period=5, harmonics=2) + PolynomialFeatures(), lambda x: np.c_[waves(x), powers(x, 2)]),
    "radial": (
        RadialFeatures(centres=CENTRES, lengthscale=[1, 2]),
        lambda x: np.exp(-np.square((x[:, None] - CENTRES) / [1, 2]).sum(-1) / 2),
    ),
    "own": (own, lambda x: own(double(x)).numpy()),
}
each_map = pytest.mark.parametrize(("features", "plain"), MAPS.values(), ids=MAPS)


def in_fractions(x, y):
    """Least squares with an intercept, with no rounding at all."""
    rows = np.vectorize(Fraction)(np.c_[np.ones(len(y)), x, y])
    system = rows[:, :-1].T @ rows
    for i in range(len(system)):
        pivot = system[i] / system[i, i]
        system -= np.outer(system[:, i], pivot)
        system[i] = pivot
    return system[:, -1].astype(float)


@pytest.mark.parametrize("name", ["longley", "large_residuals", "tenth_degree", "timestamps"])
def test_a_flat_prior_loses_no_digits_on_ill_conditioned_columns(name):
    rng, grid, table = np.random.default_rng(1), np.arange(21.0), longley.load_pandas()
    x, y = {
        "longley": (table.exog.to_numpy(), table.endog.to_numpy()),
        "large_residuals": (grid[:, None] ** np.arange(1, 6), grid**5 + 1e7 * rng.normal(size=21)),
        "tenth_degree": (rng.uniform(-9, -3, (60, 1)) ** np.arange(1, 11), rng.normal(size=60)),
        "timestamps": (1.7e9 + X, 1e9 + Y),
    }[name]
    check_close(dubio.fit(FLAT, x, y).weights.mean, in_fractions(x, y), 1e-12, 0)


@pytest.mark.parametrize("method", [inference.Exact(), inference.MAP()], ids=repr)
def test_the_mode_is_ridge_regression_and_tends_to_least_squares(method):
    for prior, peer in ((0.02, linear_model.Ridge(0.5 / 0.02)), (1e9, linear_model.LinearRegression())):
        weights = dubio.fit(LinearRegression(prior_variance=prior, noise_variance=0.5), X, Y, method).weights
        check_close(weights.mean, [peer.fit(X, Y).intercept_, *peer.coef_], 1e-5)


def test_a_full_set_of_indicators_is_refused_however_many_rows_there_are():
    groups = np.random.default_rng(0).integers(3, size=200_000)
    with pytest.raises(dubio.InputError, match="column 2 of x"):
        dubio.fit(FLAT, np.eye(3)[groups], np.sin(np.arange(len(groups))))


def test_intervals_cover_weights_from_the_prior_and_the_variance_falls_to_the_noise():
    rng, count = np.random.default_rng(2), 500
    model = LinearRegression(prior_variance=2, noise_variance=0.5, intercept=False)
    y = X[:4] @ rng.normal(0, 2**0.5, (2, count)) + rng.normal(0, 0.5**0.5, (4, count))
    posterior = dubio.fit(model, X[:3], y[:3])
    low, high = (edge[0].numpy() for edge in posterior.predict(X[3:4]).interval(0.95))
    assert abs(np.mean((low < y[3]) & (y[3] < high)) - 0.95) < 4 * (0.95 * 0.05 / count) ** 0.5
    check_close(posterior.weights.covariance, posterior.weights.covariance[0].expand(count, 2, 2))
    check_close(dubio.fit(model, rng.normal(size=(20_000, 2)), np.ones(20_000)).predict(NEW).variance, 0.5, 1e-3)


def test_each_target_uses_its_own_rows():
    y = np.c_[Y[:6], Y[6:12]]
    y[[1, 4], 1] = np.nan
    both = dubio.fit(LinearRegression(), X[:6], y, missing="drop")
    for column, rows in enumerate([range(6), [0, 2, 3, 5]]):
        check_close(both.weights.mean[column], dubio.fit(LinearRegression(), X[rows], y[rows, column]).weights.mean)


@pytest.mark.parametrize("prior", [0.7, 1e12])
def test_row_by_row_updates_equal_the_batch_without_factoring_again(prior, monkeypatch):
    rng, inversions, invert = np.random.default_rng(3), [], torch.cholesky_inverse
    x, y = rng.normal(size=(80, 9)), rng.normal(size=(80, 2))
    model = LinearRegression(prior_variance=prior, noise_variance=0.3, intercept=False)
    posterior, whole = dubio.fit(model, x[:1], y[:1]), dubio.fit(model, x, y)
    monkeypatch.setattr(torch, "cholesky_inverse", lambda *a, **k: inversions.append(1) or invert(*a, **k))
    for row in rng.permutation(range(1, 80)):
        posterior = posterior.condition(x[row, None], y[row, None])
        weights = posterior.weights
    assert len(inversions) <= 8
    check_close(weights.mean, whole.weights.mean)
    check_close(weights.covariance, whole.weights.covariance)
    check_close(posterior.predict(x).variance, whole.predict(x).variance)
    check_close(posterior.log_evidence, whole.log_evidence)


def test_an_update_keeps_the_learned_variances():
    x = np.linspace(100, 200, 8)
    first = dubio.fit(LinearRegression(), x, Y[:8])
    learned = {name: value.item() for name, value in first.hyperparameters.items()}
    updated, rebuilt = first.condition([150], [9]), dubio.fit(LinearRegression(**learned), [*x, 150], [*Y[:8], 9])
    check_close(updated.weights.mean, rebuilt.weights.mean, 1e-6)
    check_close(updated.weights.covariance, rebuilt.weights.covariance, 1e-6)


@each_map
def test_features_give_the_process_whose_kernel_is_their_inner_product(features, plain):
    model = LinearRegression(prior_variance=0.7, noise_variance=0.2, intercept=False, features=features)
    predictive = dubio.fit(model, X[:40], Y[:40]).condition(X[40:], Y[40:]).predict(NEW)
    across = 0.7 * plain(NEW) @ plain(X).T
    gain = np.linalg.solve(0.7 * plain(X) @ plain(X).T + 0.2 * np.eye(60), across.T).T
    check_close(predictive.mean, gain @ Y, 1e-6)
    check_close(predictive.epistemic_variance, np.diag(0.7 * plain(NEW) @ plain(NEW).T - gain @ across.T), 1e-6)


@each_map
@pytest.mark.parametrize("options", [{}, {"prior_variance": math.inf}, {"intercept": False}, {"standardize": False}])
def test_weights_are_those_of_the_raw_features(features, plain, options):
    posterior = dubio.fit(LinearRegression(features=features, **options), X, Y)
    design = np.c_[np.ones(60), plain(X)] if options.get("intercept", True) else plain(X)
    weights, predictive = posterior.weights, posterior.predict(X)
    check_close(design @ weights.mean.numpy(), predictive.mean)
    check_close(np.diag(design @ weights.covariance.numpy() @ design.T), predictive.epistemic_variance, 1e-7)


@pytest.mark.parametrize("features", [None, own])
def test_a_general_method_agrees_with_the_exact_fit_under_a_flat_prior(features):
    model = LinearRegression(prior_variance=math.inf, noise_variance=0.4, features=features)
    exact, laplace = (dubio.fit(model, X, Y, method).predict(NEW) for method in (None, inference.Laplace()))
    check_close([laplace.mean, laplace.variance], [exact.mean, exact.variance], 1e-5)


@pytest.mark.parametrize("method", methods_for(FLAT), ids=lambda method: method.kind)
def test_every_method_fits_features_and_saves_them(method, tmp_path):
    model = LinearRegression(prior_variance=math.inf, noise_variance=0.1, features=PeriodicFeatures(period=3))
    method = method(chains=2, warmup=20, draws=1000) if method is inference.Gibbs else method()
    dubio.fit(model, X, Y, method).save(tmp_path / "fit.dubio")
    found, exact = dubio.load(tmp_path / "fit.dubio").predict(NEW), dubio.fit(model, X, Y).predict(NEW)
    # A fit with under 200 effective draws would have warned.
    assert ((found.mean - exact.mean).abs() < 4 * (exact.epistemic_variance / 200).sqrt()).all()


def test_gibbs_is_right_when_an_agent_fixes_units_that_do_not_centre_the_data():
    model = LinearRegression(prior_variance=9, noise_variance=0.4)
    method = inference.Gibbs(chains=2, warmup=50, draws=1500)
    sampled = refit(model, method, double(X), double(Y[:, None]), 0, None, double([[0, -5], [3, 1]])).weights
    exact = dubio.fit(model, X, Y).weights
    # A fit with under 200 effective draws would have warned.
    assert ((sampled.mean - exact.mean).abs() < 4 * (exact.covariance.diag() / 200).sqrt()).all()


def test_the_program_and_the_classifier_use_the_features():
    model, labels = LogisticRegression(prior_variance=1, intercept=False, features=own), Y > 6
    peer = linear_model.LogisticRegression(fit_intercept=False, tol=1e-10).fit(own(double(X)), labels)
    check_close(
        dubio.fit(model, X, labels, inference.MAP()).predict(NEW).probs, peer.predict_proba(own(double(NEW))), 1e-4
    )
    check_close(dubio.sample(model.program, (X, 1.0 * labels), method=inference.MAP())["weights"][0], peer.coef_, 1e-4)


def test_a_bump_far_from_the_data_is_not_magnified():
    model = LinearRegression(features=RadialFeatures(centres=[0, 1, 10], lengthscale=1))
    x = np.linspace(0, 1, 20)
    assert dubio.fit(model, x, np.sin(3 * x)).predict([10]).variance < 1000


@pytest.mark.parametrize("acquisition", [agents.UCB(), agents.Thompson()], ids=repr)
def test_the_optimizer_finds_a_peak_inside_the_range(acquisition):
    model, space = LinearRegression(features=PolynomialFeatures()), agents.Space({"heat": agents.Real(20, 100)})
    optimizer = agents.Optimizer(space, maximize="gain", model=model, acquisition=acquisition)
    for size in (6, 1):
        batch = optimizer.ask(size)
        optimizer.tell(batch.assign(gain=-((batch.heat - 47) ** 2) + np.sin(batch.heat)))
    assert abs(batch.heat.item() - 47) < 1


def test_mpc_plans_through_features():
    planner = agents.CrossEntropy(horizon=3, iterations=3)
    agent = agents.MPC(model=LinearRegression(features=PolynomialFeatures()), planner=planner, random_steps=40)
    env = gymnasium.wrappers.TimeLimit(Corridor(), 5)
    assert agents.evaluate(agents.train(agent, env, steps=55).policy, env, 2).mean() > 8.5


def test_configs_name_feature_maps():
    table = tomllib.loads("""
        kind = "linear_regression"
        features.kind = "joined_features"
        features.first = { kind = "polynomial_features", degree = 1 }
        features.second = { kind = "radial_features", centres = [0, 1], lengthscale = 2 }
    """)
    model = LinearRegression(features=PolynomialFeatures(degree=1) + RadialFeatures(centres=[0, 1], lengthscale=2))
    assert from_table(table, Model, "model") == from_table(to_table(model), Model, "model") == model


def test_your_own_function_is_passed_back_in_and_checked(tmp_path):
    posterior, path = dubio.fit(LinearRegression(features=own), X, Y), tmp_path / "own.dubio"
    posterior.save(path)
    assert torch.equal(dubio.load(path, model=posterior.model).predict(NEW).mean, posterior.predict(NEW).mean)
    for model, message in ((None, "pass it in"), (LinearRegression(features=torch.cos), "not the one")):
        with pytest.raises(dubio.InputError, match=message):
            dubio.load(path, model=model)


@pytest.mark.parametrize(
    ("features", "message"),
    [
        (lambda x: x - x.mean(0), "each row alone"),
        (torch.log, r"features of x has \d+ missing values"),
        (lambda x: x.T, r"should give \[60, features\]"),
        (lambda x: np.square(x.numpy()), "with torch, not NumPy"),
        (PolynomialFeatures(degree=10**6), "the limit is 5,000"),
        (RadialFeatures(centres=[0, 1], lengthscale=1), "centres have 1 column"),
        (PolynomialFeatures, "call it"),
        ("cubic", "should be one of"),
    ],
)
def test_bad_features_are_named(features, message):
    with pytest.raises(dubio.InputError, match=message):
        dubio.fit(LinearRegression(features=features), X, Y).draw()(double(NEW).requires_grad_())

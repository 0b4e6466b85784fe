from dataclasses import replace

import gpytorch
import numpy as np
import pytest
from scipy import optimize, special, stats
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as sk

import dubio
from dubio import inference
from dubio.inference.diagnostics.convergence import diagnose
from dubio.models import GaussianProcess, SparseGP
from dubio.models import kernels as k
from tests.checks import check_close, double
from tests.inference.gp.cases import GIVEN, POINTS, dense_posterior, surface

X, Y = surface(24)
KERNEL, FORMULA = GIVEN["matern_5/2"]
NOISES = np.linspace(0.001, 0.3, 24)


@pytest.mark.parametrize("folds", [None, 5])
@pytest.mark.parametrize("noise", [0.05, NOISES], ids=["common", "each_row"])
def test_cross_validation_equals_refitting(folds, noise):
    posterior = dubio.fit(GaussianProcess(kernel=KERNEL, mean=0, noise_variance=noise), X, Y)
    found, noise = inference.cross_validate(posterior, folds), np.broadcast_to(noise, 24)
    mean, latent = np.zeros((2, 24))
    for number in range(folds or 24):
        out = found.fold.numpy() == number
        mean[out], covariance = dense_posterior(FORMULA, X[~out], Y[~out], noise[~out], X[out])
        latent[out] = covariance.diagonal()
    check_close(found.predictive.mean, mean, 1e-7)
    check_close(found.log_likelihood, stats.norm(mean, np.sqrt(latent + noise)).logpdf(Y).mean(), 1e-7)
    check_close(found.expected_squared_error, np.mean((Y - mean) ** 2 + latent), 1e-7)


def test_only_the_log_score_is_best_at_the_true_variance():
    rng, x = np.random.default_rng(0), np.linspace(0, 300, 600)
    y = rng.multivariate_normal(np.zeros(600), sk.Matern(2, nu=2.5)(x[:, None]) + 0.1 * np.eye(600), method="cholesky")
    models = [
        GaussianProcess(kernel=k.Matern(lengthscale=2, variance=c), mean=0, noise_variance=0.1 * c)
        for c in (0.4, 1, 2.5)
    ]
    found = [inference.cross_validate(dubio.fit(model, x, y)) for model in models]
    assert np.argmax([own.log_likelihood for own in found]) == 1
    assert np.argmin([own.expected_squared_error for own in found]) == 0
    check_close([own.squared_error for own in found], found[0].squared_error)


def test_the_evidence_is_the_sum_of_one_step_predictions_and_variance_never_grows():
    whole = dubio.fit(GaussianProcess(), X, Y)
    belief, total = inference.prior(whole), 0.0
    for row, target in zip(X[:, None], Y[:, None], strict=True):
        total += belief.predict(row).log_prob(target).item()
        before, belief = belief.predict(POINTS).variance, belief.condition(row, target)
        assert (belief.predict(POINTS).variance <= before + 1e-12).all()
    check_close(total, whole.log_evidence)


@pytest.mark.parametrize("model", [GaussianProcess(), SparseGP()], ids=["exact", "sparse"])
def test_known_noise_stays_with_its_row_when_others_are_dropped_or_added(model):
    blanks = np.where(np.arange(20) % 3 == 0, np.nan, Y[:20])
    model = replace(model, kernel=KERNEL, mean=0, noise_variance=NOISES[:20])
    posterior, kept = dubio.fit(model, X[:20], blanks, missing="drop"), np.r_[~np.isnan(blanks), [True] * 4]
    check_close(
        posterior.predict(POINTS).mean,
        dense_posterior(FORMULA, X[kept][:-4], Y[kept][:-4], NOISES[kept][:-4], POINTS)[0],
        1e-6,
    )
    if model.kind == "gaussian_process":  # a sparse one has no inducing points at the new rows
        updated = posterior.condition(X[20:], Y[20:], noise_variance=NOISES[20:])
        check_close(
            updated.predict(POINTS).mean, dense_posterior(FORMULA, X[kept], Y[kept], NOISES[kept], POINTS)[0], 1e-7
        )
    with pytest.raises(dubio.InputError, match="noise_variance="):
        posterior.condition(X[20:], Y[20:])


def test_no_hyperprior_gives_scikit_learns_maximum_and_a_tight_one_its_own_mode():
    x, y = surface(60)
    peer = GaussianProcessRegressor(1.0 * sk.RBF([1, 1]) + sk.WhiteKernel(0.1), alpha=0).fit(x, y)
    flat = dubio.fit(GaussianProcess(kernel=k.RBF(), mean=0, hyperpriors=False), x, y)
    check_close(flat.log_evidence, peer.log_marginal_likelihood_value_, 1e-6)
    check_close(flat.hyperparameters["lengthscale"], peer.kernel_.k1.k2.length_scale, 1e-3)
    tight = GaussianProcess(
        kernel=k.RBF(lengthscale_prior=(3, 1e-4), variance_prior=(7, 1e-4)), noise_prior=(0.2, 1e-4)
    )
    for relative, (spread, variance) in {False: (1, 1), True: (x.std(0), y.var())}.items():
        found = dubio.fit(replace(tight, relative_priors=relative), x, y).hyperparameters
        check_close(found["lengthscale"], 3 * spread * np.ones(2), 1e-4)
        check_close([found["signal_variance"], found["noise_variance"]], [7 * variance, 0.2 * variance], 1e-4)


def test_restarts_find_the_higher_of_two_modes():
    x = np.linspace(0, 10, 70)
    y = np.sin(x / 2) + 0.35 * np.sin(6 * x) + 0.05 * np.random.default_rng(0).normal(size=70)

    def loss(logs):
        covariance = np.exp(logs[0]) * sk.RBF(np.exp(logs[1]))(x[:, None]) + np.exp(logs[2]) * np.eye(70)
        return -stats.multivariate_normal(cov=covariance).logpdf(y)

    smooth, detailed = (optimize.minimize(loss, [0, length, -3], bounds=[(-8, 3)] * 3).fun for length in (1, -1))
    assert detailed < smooth - 5
    found = dubio.fit(GaussianProcess(kernel=k.RBF(), mean=0, hyperpriors=False, restarts=5), x, y)
    check_close(-found.log_evidence, detailed, 1e-5)


def test_the_comparison_ranks_the_kernel_that_made_the_data_first():
    rng, x = np.random.default_rng(0), np.linspace(0, 20, 150)
    y = rng.multivariate_normal(np.zeros(150), sk.Matern(3, nu=0.5)(x[:, None]), method="cholesky")
    table = inference.compare_kernels({"line": k.Linear(), "rough": k.Exponential(), "smooth": k.RBF()}, x, y)
    assert list(table.index) == list(table.log_evidence.sort_values().index[::-1]) == ["rough", "smooth", "line"]
    assert table.behind["line"] > 4 * table.standard_error["line"] > 0
    assert table.posterior["rough"].model.kernel == k.Exponential()


def gpytorch_rbf():
    kernel = gpytorch.kernels.RBFKernel(lengthscale_prior=gpytorch.priors.LogNormalPrior(double(0.5), double(0.75)))
    return kernel.double()


@pytest.mark.parametrize(
    "kernel",
    [k.RBF(isotropic=True, variance=1, lengthscale_prior=(np.exp(0.5), 0.75)), gpytorch_rbf()],
    ids=["own", "gpytorch"],
)
def test_nuts_over_the_lengthscale_matches_quadrature(kernel):
    x, y, logs = X[:6], Y[:6], np.linspace(-4, 5, 300)
    evidence = [stats.multivariate_normal(cov=sk.RBF(np.exp(g))(x) + 0.1 * np.eye(6)).logpdf(y) for g in logs]
    mass = special.softmax(evidence + stats.norm(0.5, 0.75).logpdf(logs))
    model = GaussianProcess(kernel=kernel, mean=0, noise_variance=0.1, standardize=False)
    posterior = dubio.fit(model, x, y, inference.NUTS(chains=2, warmup=100, draws=400))
    draws = next(v for name, v in posterior.hyperparameters.items() if "lengthscale" in name).log().numpy().reshape(-1)
    count = min(100, diagnose(draws.reshape(2, -1, 1)).ess_bulk[0])
    means = np.array([dense_posterior(sk.RBF(np.exp(g)), x, y, 0.1, POINTS)[0] for g in logs])
    for found, values in ((draws.mean(), logs), (posterior.predict(POINTS).mean.numpy(), means)):
        assert np.all(abs(found - mass @ values) < 4 * np.sqrt(mass @ (values - mass @ values) ** 2 / count))

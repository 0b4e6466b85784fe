from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import special, stats

import dubio
from dubio import inference
from dubio.core.devices import CPU
from dubio.core.scaling import Scaling
from dubio.inference.gp.hyperparameters.kernel_search import KernelSearch
from dubio.inference.gp.observations import TrainingRows
from dubio.inference.gp.sparse.fitting import prior_belief
from dubio.inference.gp.sparse.optimise import SparseObjective
from dubio.models import GaussianProcess, LocalGP, RandomFeatureGP, SparseGP
from dubio.models import kernels as k
from tests.checks import check_close, double
from tests.inference.gp.cases import GIVEN, POINTS, check_draws, dense_posterior, surface

X, Y = surface(60)
KERNEL, FORMULA = GIVEN["matern_5/2"]
KNOWN = {"kernel": KERNEL, "mean": 0, "noise_variance": 0.05}
EXACT = dubio.fit(GaussianProcess(**KNOWN), X, Y)
each_approximation = pytest.mark.parametrize("approximation", ["variational", "fitc", "dtc", "sor"])


@pytest.mark.parametrize(
    "model",
    [
        SparseGP(inducing=X, **KNOWN),
        SparseGP(inducing=X, approximation="fitc", **KNOWN),
        SparseGP(inducing=X, approximation="dtc", **KNOWN),
        SparseGP(inducing=60, **KNOWN),
        GaussianProcess(subset=60, placement="clustered", **KNOWN),
        LocalGP(neighbours=None, **KNOWN),
    ],
    ids=["variational", "fitc", "dtc", "counted", "subset", "local"],
)
def test_keeping_every_row_is_exact(model):
    posterior = dubio.fit(model, X, Y)
    check_close(posterior.predict(POINTS).mean, EXACT.predict(POINTS).mean, 1e-5)
    check_close(posterior.predict(POINTS).variance, EXACT.predict(POINTS).variance, 1e-5)
    check_close(getattr(posterior, "log_evidence", EXACT.log_evidence), EXACT.log_evidence, 1e-6)


@each_approximation
@pytest.mark.filterwarnings("ignore:.*beyond its inducing points")
def test_the_sparse_posterior_and_evidence_are_the_dense_formulas(approximation):
    z = X[:9]
    posterior = dubio.fit(SparseGP(inducing=z, approximation=approximation, **KNOWN), X[:40], Y[:40]).condition(
        X[40:], Y[40:]
    )

    def nystrom(a, b):
        return FORMULA(a, z) @ np.linalg.solve(FORMULA(z, z), FORMULA(z, b))

    missed = np.diag(FORMULA(X, X) - nystrom(X, X))
    noise = 0.05 + missed * (approximation == "fitc")
    evidence = stats.multivariate_normal(cov=nystrom(X, X) + noise * np.eye(60)).logpdf(Y)
    check_close(posterior.log_evidence, evidence - missed.sum() / 0.1 * (approximation == "variational"), 1e-7)
    assert approximation != "variational" or posterior.log_evidence < EXACT.log_evidence
    mean, covariance = dense_posterior(nystrom, X, Y, noise, POINTS)
    covariance += (FORMULA(POINTS, POINTS) - nystrom(POINTS, POINTS)) * (approximation != "sor")
    check_close(posterior.predict(POINTS).epistemic_variance, covariance.diagonal(), atol=1e-7)
    check_close(posterior.predict(POINTS).mean, mean, 1e-6)
    check_close(inference.joint(posterior, POINTS).covariance, covariance, atol=1e-7)
    check_draws(posterior.draw(3200)(POINTS), mean, covariance)


@each_approximation
def test_the_bounds_gradient_is_that_of_the_evidence_in_hyperparameters_and_points(approximation):
    model, rows = (
        SparseGP(kernel=k.RBF() + k.Linear(), inducing=5, approximation=approximation),
        TrainingRows(double(X), double(Y)),
    )
    search = KernelSearch(model, Scaling.identity(2), rows, CPU)
    problem = SparseObjective(search, search.initial(), rows.x[:5] + 0.1, double([1, 2]))
    point = problem.start + 0.05

    def collapsed(at):
        belief = prior_belief(model, search, at[: problem.split], problem.points_at(at))
        return belief.updated(rows).log_evidence()[0] + search.log_hyperprior().item()

    value, gradient = problem.objective(point)
    check_close(value, collapsed(point))
    differences = [(collapsed(point + step) - collapsed(point - step)) / 2e-5 for step in 1e-5 * np.eye(len(point))]
    check_close(gradient, differences, 1e-4, 1e-4)


def test_learned_points_beat_fixed_ones_by_either_method():
    x, y = surface(1500)
    bound = {
        place: dubio.fit(SparseGP(inducing=25, placement=place), x, y).log_evidence
        for place in ("random", "clustered", "learned")
    }
    assert bound["learned"] > max(bound["random"], bound["clustered"])
    assert dubio.fit(SparseGP(inducing=25), x, y, inference.SVI(batch_size=200)).log_evidence > max(
        bound["random"], bound["clustered"]
    )
    with pytest.warns(dubio.ConvergenceWarning, match="after 5 steps"):
        dubio.fit(SparseGP(inducing=25), x, y, inference.SVI(steps=5))


@pytest.mark.parametrize(
    "model",
    [
        *(SparseGP(inducing=64, approximation=name) for name in ("variational", "fitc", "dtc")),
        RandomFeatureGP(features=256),
        LocalGP(),
    ],
    ids=lambda m: m.kind,
)
def test_past_the_exact_limit_it_finds_the_function_and_its_intervals_hold(model):
    (x, y), (new, truth) = surface(16_000), surface(1000, seed=1)
    predictive = dubio.fit(model, x, y).predict(new)
    low, high = (end.numpy() for end in predictive.interval(0.9))
    if getattr(model, "approximation", None) == "dtc":
        # Nothing in its objective shrinks the variance that the inducing points leave, so only its noise is judged.
        reach = 1.645 * predictive.aleatoric_variance.sqrt().numpy()
        low, high = predictive.mean.numpy() - reach, predictive.mean.numpy() + reach
    assert abs(np.mean((low < truth) & (truth < high)) - 0.9) < 4 * (0.9 * 0.1 / 1000) ** 0.5
    assert np.std(predictive.mean.numpy() - surface(1000, seed=1, noise=0)[1]) < 0.02


@pytest.mark.parametrize("model", [SparseGP(inducing=6), RandomFeatureGP(features=12)], ids=lambda m: m.kind)
def test_a_basis_too_small_for_the_given_noise_warns(model):
    with pytest.warns(dubio.ConvergenceWarning, match="misses its own rows"):
        dubio.fit(replace(model, noise_variance=1e-6), X, Y)


def test_targets_with_different_rows_report_their_own_inducing_points():
    points = dubio.fit(SparseGP(), X, np.c_[Y, np.r_[Y[:50], [np.nan] * 10]], missing="drop").hyperparameters[
        "inducing"
    ]
    assert points.isnan().any(2).sum(1).tolist() == [0, 10]


def test_rows_beyond_the_inducing_points_become_points_or_warn():
    rng, x = np.random.default_rng(0), np.linspace(0, 10, 1000)
    y, grid = np.sin(x) + 0.05 * rng.normal(size=1000), np.linspace(0.1, 9.9, 30)
    found = dubio.fit(SparseGP(inducing=20), x[:500], y[:500]).condition(x[500:], y[500:]).predict(grid)
    assert (abs(found.mean.numpy() - np.sin(grid)) < 4 * found.epistemic_variance.sqrt().numpy()).all()
    assert found.epistemic_variance.max() < 0.05**2
    with pytest.warns(dubio.ConvergenceWarning, match="beyond its inducing points"):
        dubio.fit(SparseGP(inducing=x[:500:25]), x[:500], y[:500]).condition(x[500:], y[500:])
    grown = dubio.fit(SparseGP(**KNOWN), X[:20], Y[:20]).condition(X[20:23], Y[20:23])
    check_close(grown.predict(POINTS).mean, dense_posterior(FORMULA, X[:23], Y[:23], 0.05, POINTS)[0], 1e-5)


@pytest.mark.parametrize(
    "model", [SparseGP(inducing=128, placement="clustered"), RandomFeatureGP(features=2048)], ids=lambda m: m.kind
)
def test_detail_that_a_thin_sample_takes_for_noise_is_found(model):
    # Random features follow the detail only if some frequencies fall near its own; 512 of them often leave a gap there.
    rng, grid = np.random.default_rng(0), np.linspace(0, 10, 400)
    x = rng.uniform(0, 10, 5000)
    posterior = dubio.fit(model, x, np.sin(x) + 0.3 * np.sin(25 * x) + 0.5 * rng.normal(size=5000))
    error = np.std(posterior.predict(grid).mean.numpy() - np.sin(grid) - 0.3 * np.sin(25 * grid))
    assert error < 0.21 / 2  # 0.21 misses it


def test_too_many_rows_for_an_exact_process_are_refused_naming_the_sparse_one():
    x, y = surface(16_000)
    with pytest.raises(dubio.InputError, match="SparseGP"):
        dubio.fit(GaussianProcess(), x, y)
    assert abs(dubio.fit(GaussianProcess(subset=200), x, y).predict(POINTS[:1]).mean - 0.633) < 0.15


def test_a_clustered_subset_reaches_a_small_group_of_rows():
    x = np.r_[np.linspace(0, 1, 990), np.linspace(9, 10, 10)]
    posterior = dubio.fit(GaussianProcess(subset=15, placement="clustered"), x, np.sin(x))
    assert abs(posterior.predict([9.5]).mean - np.sin(9.5)) < 0.05


@pytest.mark.parametrize("name", ["matern_5/2", "sum_of_products"])
@pytest.mark.parametrize(("neighbours", "threshold"), [(8, 0), (None, 0.4), (8, 0.4)])
def test_a_local_process_is_exact_on_the_most_related_rows(name, neighbours, threshold):
    kernel, formula = GIVEN[name]
    given = KNOWN | {"kernel": kernel}
    posterior = dubio.fit(LocalGP(neighbours=neighbours, threshold=threshold, **given), X, Y)
    found = posterior.predict(POINTS)
    assert len(posterior.predict(X[:0]).mean) == 0
    assert (found.variance >= dubio.fit(GaussianProcess(**given), X, Y).predict(POINTS).variance - 1e-12).all()
    for position, point in enumerate(POINTS[:, None]):
        related = abs(formula(point, X)[0])
        near = [row for row in np.argsort(-related)[:neighbours] if related[row] >= threshold]
        mean, variance = (
            dense_posterior(formula, X[near], Y[near], 0.05, point) if near else ([0], formula(point, point))
        )
        check_close([found.mean[position], found.epistemic_variance[position]], [mean[0], variance[0, 0]], 1e-7)


@pytest.mark.parametrize("name", ["rbf", "matern_3/2", "periodic", "sum_of_products"])
def test_random_features_are_unbiased_with_an_error_that_falls_as_their_root(name):
    kernel, formula = GIVEN[name]

    def errors(features):
        # Under noise this large the data teach nothing, so the joint law is the features' prior.
        model = RandomFeatureGP(kernel=kernel, mean=0, noise_variance=1e12, features=features)
        joints = [inference.joint(dubio.fit(model, X, Y, seed=seed), POINTS) for seed in range(30)]
        return np.stack([law.covariance for law in joints]) - formula(POINTS, POINTS)

    few, many = errors(32), errors(512)
    assert (abs(many.mean(0)) < 4.5 * many.std(0, ddof=1) / 30**0.5 + 1e-9).all()
    assert many.std() < few.std() / 2.5  # a root of 16 is 4, and each sd is known to about a fifth


def test_the_feature_posterior_is_the_process_with_its_own_kernel():
    model = RandomFeatureGP(features=40, **KNOWN)
    both = np.r_[X, POINTS]
    gram = inference.joint(dubio.fit(replace(model, noise_variance=1e14), X, Y), both).covariance.numpy()
    mean, covariance = dense_posterior(lambda a, b: gram[np.ix_(a, b)], np.arange(60), Y, 0.05, np.arange(60, 65))
    posterior = dubio.fit(model, X, Y)
    check_close(posterior.predict(POINTS).mean, mean, 1e-6)
    check_close(posterior.predict(POINTS).epistemic_variance, covariance.diagonal(), 1e-6)
    check_close(
        posterior.log_evidence, stats.multivariate_normal(cov=gram[:60, :60] + 0.05 * np.eye(60)).logpdf(Y), 1e-7
    )


def test_the_classifier_is_close_to_the_posterior_by_importance_sampling():
    rng, x = np.random.default_rng(0), np.linspace(0, 5, 12)[:, None]
    labels, kernel = np.array([0, 0, 1, 0, 1, 1, 1, 1, 0, 1, 0, 0]), k.RBF(lengthscale=1.5, variance=1)
    f = rng.multivariate_normal(np.zeros(12), kernel(x).numpy(), 200_000, method="eigh")
    weights = special.softmax(special.log_expit(f * (2 * labels - 1)).sum(1))
    found = dubio.fit(SparseGP(kernel=kernel, mean=0, task="classification"), x, labels).predict(x)
    # The Monte Carlo error is 0.001; the rest is the allowance for a Gaussian approximation.
    check_close(found.probs[:, 1], weights @ special.expit(f), atol=0.006)


@pytest.mark.parametrize("classes", [2, 3])
def test_the_classifier_nears_the_true_probabilities(classes):
    def sampled(rows, seed):
        x = surface(rows, seed)[0]
        probs = special.softmax(3 * np.c_[np.sin(2 * x[:, 0]), np.cos(x[:, 1]), 0 * x[:, 0]][:, :classes], 1)
        return x, probs, (np.random.default_rng(seed + 9).random((rows, 1)) > probs.cumsum(1)).sum(1)

    (x, _, labels), (new, probs, _) = sampled(2500, 0), sampled(500, 1)
    posterior = dubio.fit(SparseGP(inducing=48, task="classification"), x, np.array(list("abc"))[labels])
    assert special.rel_entr(probs, posterior.predict(new).probs.numpy()).sum(1).mean() < 0.025
    assert posterior.predict([[30, 30]]).mutual_information > 5 * posterior.predict(new).mutual_information.mean()


@pytest.mark.parametrize(
    "model", [SparseGP(inducing=8), RandomFeatureGP(features=64), LocalGP(neighbours=3)], ids=lambda m: m.kind
)
@pytest.mark.parametrize(
    ("x", "y"),
    [
        ([1], [2]),
        ([0, 0, 1, 1] * 5, [4, 6, 9, 11] * 5),
        (range(20), [7] * 20),
        (range(20), range(20)),
        ([3] * 20, range(20)),
    ],
)
def test_degenerate_data_give_a_finite_fit(model, x, y):
    predictive = dubio.fit(model, list(x), list(y)).predict([0.5, 1.0])
    assert (predictive.variance > 0).all()
    assert torch.isfinite(predictive.log_prob([7, 7])).all()


def test_the_sparse_module_has_gpytorchs_own_collapsed_bound():
    import gpytorch

    model = SparseGP(inducing=X[:9], **KNOWN)
    module = model.module(X, Y)
    bound = 60 * gpytorch.mlls.ExactMarginalLogLikelihood(module.likelihood, module)(module(double(X)), double(Y))
    check_close(dubio.fit(model, X, Y).log_evidence, bound.item(), 1e-6)
    assert SparseGP(inducing=5, task="classification").module(X, np.arange(60) % 3)(double(POINTS)).mean.shape == (5, 3)

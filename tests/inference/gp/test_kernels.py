import copy

import gpytorch
import numpy as np
import pytest
import torch
from scipy import special, stats

import dubio
from dubio.core.devices import CPU
from dubio.core.protocols import Model
from dubio.core.scaling import Scaling
from dubio.core.settings import from_table, to_table
from dubio.inference.gp.hyperparameters.evidence import evidence_through_torch
from dubio.inference.gp.hyperparameters.kernel_search import KernelSearch
from dubio.inference.gp.hyperparameters.modules import ModuleSearch
from dubio.inference.gp.hyperparameters.parameters import HyperparameterSearch
from dubio.inference.gp.kernels.prior_process import PriorProcess
from dubio.inference.gp.observations import TrainingRows
from dubio.models import GaussianProcess, LinearRegression
from dubio.models import kernels as k
from tests.checks import check_close, double
from tests.inference.gp.cases import FROM_GPYTORCH, GIVEN, LEARNED, POINTS, dense_posterior, surface

X, Y = surface(30)
ROWS = TrainingRows(double(np.r_[X, X[:1]]), double(np.r_[Y, 0.0]))  # with a repeat, at distance 0


@pytest.mark.parametrize("name", GIVEN)
def test_a_kernel_is_its_formula_in_the_users_units_and_so_is_its_posterior(name):
    kernel, formula = GIVEN[name]
    check_close(kernel(X, POINTS), formula(X, POINTS))
    assert np.linalg.eigvalsh(kernel(X)).min() > -1e-12 * kernel(X).max()
    posterior = dubio.fit(GaussianProcess(kernel=kernel, mean=0, noise_variance=0.02), X, Y + 3)
    mean, covariance = dense_posterior(formula, X, Y + 3, 0.02, POINTS)
    check_close(posterior.predict(POINTS).mean, mean, 1e-7)
    check_close(posterior.predict(POINTS).epistemic_variance, covariance.diagonal(), 1e-7)
    check_close(posterior.log_evidence, stats.multivariate_normal(cov=formula(X, X) + 0.02 * np.eye(30)).logpdf(Y + 3))


def test_the_textbook_identities():
    given, t = {"lengthscale": 2.0, "variance": 3.0}, np.sort(X[:, 0])
    check_close(k.RBF(**given)([0], [2]), [[3 * 0.606531]], 1e-6)
    assert np.abs(np.triu(np.linalg.inv(k.Exponential(**given)(t)), 2)).max() < 1e-8
    check_close(k.Matern(nu=0.5, **given)(X), k.Exponential(**given)(X))
    for nu in (1.5, 2.5):
        z = np.sqrt(2 * nu) * t / 2
        check_close(
            k.Matern(nu=nu, **given)([0], t)[0], 3 * 2 ** (1 - nu) / special.gamma(nu) * z**nu * special.kv(nu, z)
        )
    # The general formula nears its limit as 1 / nu.
    z, limit = np.sqrt(120) * t / 2, k.Matern(nu=np.inf, **given)
    check_close(limit([0], t)[0], 3 * 2.0**-59 / special.gamma(60) * z**60 * special.kv(60, z), atol=1 / 60)
    check_close(limit(X), k.RBF(**given)(X))
    periodic, circle = k.Periodic(period=1.7, **given), np.c_[np.cos(2 * np.pi * t / 1.7), np.sin(2 * np.pi * t / 1.7)]
    check_close(periodic(X, X + np.array([0, 1.7])).diagonal(), 3)
    check_close(periodic(t), k.RBF(**given)(circle))
    assert np.linalg.matrix_rank((k.Linear(variance=2) + 5)(X)) == 3
    rotation = stats.ortho_group.rvs(2, random_state=0)
    check_close(k.Matern(**given)(X @ rotation + 5), k.Matern(**given)(X))
    check_close(GIVEN["periodic"][0](X + 0.37), GIVEN["periodic"][0](X))


def test_a_linear_kernel_and_a_constant_are_linear_regression_with_an_intercept():
    process = dubio.fit(GaussianProcess(kernel=k.Linear(variance=0.5) + 4, mean=0, noise_variance=2), X, Y)
    model = LinearRegression(prior_variance=0.5, noise_variance=2, intercept=False)
    line = dubio.fit(model, np.c_[X, np.full(30, 8**0.5)], Y).predict(np.c_[POINTS, np.full(5, 8**0.5)])
    check_close(process.predict(POINTS).mean, line.mean, 1e-7)
    check_close(process.predict(POINTS).variance, line.variance, 1e-7)


def check_gradient(objective, point):
    def across(step):
        return objective(point + step, False)[0] - objective(point - step, False)[0]

    # A five-point rule, so that the step can be long enough to rise above the evidence's rounding.
    differences = [(8 * across(step) - across(2 * step)) / 12e-4 for step in 1e-4 * np.eye(len(point))]
    check_close(objective(point)[1], differences, 1e-4, 1e-5)


@pytest.mark.parametrize("name", LEARNED)
def test_the_fused_evidence_equals_torchs_and_finite_differences(name):
    search = KernelSearch(GaussianProcess(kernel=LEARNED[name]), Scaling.identity(2), ROWS, CPU)
    point = np.random.default_rng(0).normal(0, 0.3, len(search.initial()))
    value, gradient = search.objective([ROWS])(point)
    check_gradient(search.objective([ROWS]), point)
    check_close(HyperparameterSearch.objective(search, [ROWS])(point)[1], gradient, 1e-8)
    search.set_point(point)
    (process, noise), hyperprior = search.current(), search.log_hyperprior()
    hyperprior.backward()
    plain = evidence_through_torch(_Plain(process.mean, process.expression, process.values), noise, ROWS)
    check_close(value, plain + hyperprior.item())
    check_close(gradient, search.gradient(), 1e-6, 1e-7)


@pytest.mark.parametrize("name", LEARNED)
def test_the_information_is_that_of_dense_derivatives_of_the_covariance(name):
    search = KernelSearch(GaussianProcess(kernel=LEARNED[name], hyperpriors=False), Scaling.identity(2), ROWS, CPU)
    point = np.random.default_rng(0).normal(0, 0.3, len(search.initial()))

    def covariance(at):
        search.set_point(at)
        process, noise = search.current()
        plain = process.expression.covariance(process.values, ROWS.x, ROWS.x)
        return (plain + noise * torch.eye(len(ROWS.x), dtype=torch.float64)).detach().numpy()

    solution = search.residuals(point, ROWS)
    check_close(solution, HyperparameterSearch.residuals(search, point, ROWS), 1e-7, 1e-9)
    steps = 1e-5 * np.eye(len(point))[:-1]
    products = np.array([(covariance(point + step) - covariance(point - step)) @ solution / 2e-5 for step in steps])
    expected = products @ np.linalg.solve(covariance(point), products.T) / 2
    check_close(search.objective([ROWS]).evaluate(point, True, True)[2][:-1, :-1], expected, 1e-4, 1e-5)


class _Plain(PriorProcess):
    def covariance(self, a, b):
        return self.expression.covariance(self.values, a, b)


@pytest.mark.parametrize("name", LEARNED)
def test_the_native_cross_covariance_has_torchs_gradient_in_the_points(name):
    process = KernelSearch(GaussianProcess(kernel=LEARNED[name]), Scaling.identity(2), ROWS, CPU).current()[0]
    a, b = double(POINTS).requires_grad_(), double(surface(600)[0]).requires_grad_()  # longer than one stretch
    weights = double(np.random.default_rng(0).normal(size=(5, 600)))
    results = [process.covariance(a, b), process.expression.covariance(process.values, a, b)]
    check_close(*(result.detach() for result in results))
    gradients = [torch.autograd.grad((result * weights).sum(), [a, b, process.values]) for result in results]
    for native, plain in zip(gradients[0][:2], gradients[1][:2], strict=True):
        check_close(native, plain, 1e-7, 1e-9)


@pytest.mark.parametrize("name", [*FROM_GPYTORCH, "unknown"])
def test_gpytorchs_kernels_get_gpytorchs_evidence_and_predictions(name):
    kernel = copy.deepcopy(
        FROM_GPYTORCH.get(name) or gpytorch.kernels.PiecewisePolynomialKernel(ard_num_dims=2)
    ).double()
    for position, parameter in enumerate(kernel.parameters()):
        parameter.data += torch.linspace(0.3, 1, parameter.numel()).reshape(parameter.shape) * (1 + position) / 2
    model = GaussianProcess(kernel=kernel, mean=gpytorch.means.LinearMean(2), hyperpriors=False, standardize=False)
    search, module = ModuleSearch(model, Scaling.identity(2), ROWS, CPU), model.module(ROWS.x, ROWS.y)
    assert (search.current()[0].expression is None) == (name == "unknown")
    covariance = kernel(ROWS.x).to_dense().detach().numpy() + module.likelihood.noise.item() * np.eye(31)
    expected = stats.multivariate_normal(module.mean_module(ROWS.x).detach(), covariance).logpdf(ROWS.y)
    check_close(search.objective([ROWS])(search.initial())[0], expected, 1e-7)
    check_gradient(search.objective([ROWS]), search.initial())
    fitted = search.freeze(search.initial())[0].on(CPU)
    check_close(fitted.covariance(ROWS.x, double(POINTS)), kernel(ROWS.x, double(POINTS)).to_dense().detach(), 1e-7)


@pytest.mark.parametrize("name", ["isotropic", "rough", "seasonal"])
def test_a_learned_kernel_follows_a_change_of_units_and_survives_a_file_and_a_config(name, tmp_path):
    model = GaussianProcess(kernel=LEARNED[name])
    posterior, moved = dubio.fit(model, X, Y), dubio.fit(model, 3600 * X + 1.7e9, 1e-9 * Y)
    check_close(moved.predict(3600 * POINTS + 1.7e9).mean * 1e9, posterior.predict(POINTS).mean, atol=1e-3)
    posterior.save(tmp_path / "gp")
    assert torch.equal(dubio.load(tmp_path / "gp").predict(POINTS).variance, posterior.predict(POINTS).variance)
    assert dubio.load(tmp_path / "gp").model == from_table(to_table(model), Model, "") == model


def test_a_period_is_found_and_reported_in_the_users_units():
    rng = np.random.default_rng(0)
    days = rng.uniform(0, 200, 150)
    y = 50 + 0.1 * days + 3 * np.exp(np.sin(2 * np.pi * days / 7)) + 0.3 * rng.normal(size=150)
    posterior = dubio.fit(GaussianProcess(kernel=k.Periodic() + k.Linear()), days, y)
    check_close(posterior.hyperparameters["periodic.period"], [7], 2e-3)
    own = gpytorch.kernels.ScaleKernel(gpytorch.kernels.PeriodicKernel()) + gpytorch.kernels.LinearKernel()
    for fitted in (posterior, dubio.fit(GaussianProcess(kernel=own), days, y)):
        assert abs(fitted.predict([250]).mean - (75 + 3 * np.exp(np.sin(2 * np.pi * 250 / 7)))) < 1


def test_dubios_kernels_work_in_the_gpytorch_module_and_with_its_means():
    (kernel, formula), mean = GIVEN["sum_of_products"], gpytorch.means.ZeroMean()
    module = GaussianProcess(kernel=kernel, mean=0, noise_variance=0.02).module(X, Y).eval()
    expected, covariance = dense_posterior(formula, X, Y, 0.02, POINTS)
    check_close(module(double(POINTS)).mean.detach(), expected, 1e-7)
    check_close(module(double(POINTS)).variance.detach(), covariance.diagonal(), 1e-6)
    fits = [dubio.fit(GaussianProcess(kernel=k.RBF(), mean=zero), X, Y - Y.mean()) for zero in (0, mean)]
    check_close(fits[0].hyperparameters["lengthscale"], fits[1].hyperparameters["lengthscale"], 1e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: k.RBF(lengthscale=-1), "lengthscale cannot be -1"),
        (lambda: -2 * k.RBF(), "variance cannot be -2"),
        (lambda: k.RBF() + gpytorch.kernels.RBFKernel(), "cannot be combined"),
        (lambda: k.Sum([k.RBF]), r"call it: RBF\(\)"),
        (lambda: k.Polynomial(k.RBF(), coefficients=[1, -1]), "coefficients"),
        (lambda: k.RBF(variance=1)(X), "learns its lengthscale"),
        (lambda: dubio.fit(GaussianProcess(kernel=k.RBF(columns=[2])), X, Y), "reads column 2"),
        (lambda: dubio.fit(GaussianProcess(kernel=k.RBF(lengthscale=[1, 2, 3])), X, Y), "3 values for 2 columns"),
        (lambda: dubio.fit(GaussianProcess(noise_variance=[1, 2]), X, Y), "2 values, but there are 30 rows"),
        (lambda: GaussianProcess(noise_variance=[1, np.nan]), r"noise_variance has 1 missing value \(row 1\)"),
        (lambda: GaussianProcess(noise_variance=[[1], [-1]]), "negative in row 1"),
    ],
)
def test_bad_kernels_say_what_is_wrong(call, message):
    with pytest.raises(dubio.InputError, match=message):
        call()

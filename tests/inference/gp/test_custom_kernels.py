"""Kernels that users write, against their built-in twins and dense algebra."""

import math
import pickle
from dataclasses import dataclass, replace

import gpytorch
import numpy as np
import pyro
import pytest
import torch

import dubio
from dubio import inference
from dubio.core.protocols import Model
from dubio.core.settings import from_table
from dubio.models import GaussianProcess, LocalGP, RandomFeatureGP, SparseGP
from dubio.models import kernels as k
from tests.checks import check_close, double
from tests.inference.gp.cases import POINTS, check_draws, check_finds_the_minimum, dense_posterior, surface

X, Y = surface(30)
X, Y, NEW = 50 * X + 1000, 20 * Y - 7, 50 * POINTS + 1000  # so that no change of units is the identity


@dataclass(frozen=True, kw_only=True)
class Twin(k.Kernel):
    lengthscale: float | tuple[float, ...] | None = None
    variance: float | None = None
    lengthscale_prior: tuple[float, float] | None = None
    columns: tuple[int, ...] | None = None

    def covariance(self, a, b):
        return self.variance * (-0.5 * ((a[:, None] - b) / self.lengthscale).square().sum(-1)).exp()


@dataclass(frozen=True)
class Brownian(k.Kernel):
    """It has no hyperparameters, an origin and a domain."""

    start: float = 0.0

    def covariance(self, a, b):
        return torch.minimum(a[:, :1], b[:, 0]) - self.start


def check_same(own, twin, tolerance=1e-4):
    check_close(own.predict(NEW).mean, twin.predict(NEW).mean, atol=20 * tolerance)
    check_close(own.predict(NEW).variance, twin.predict(NEW).variance, 10 * tolerance)


COMPOSED = {
    "alone": lambda leaf: leaf(),
    "prior": lambda leaf: leaf(lengthscale_prior=(30, 0.2), variance=100),
    "sum": lambda leaf: leaf(columns=[1]) + k.Matern(columns=[0]),
    "product": lambda leaf: leaf(columns=[1]) * leaf(columns=[0]),
    "polynomial": lambda leaf: k.Polynomial(leaf(), degree=2),
    "exp": lambda leaf: k.Exp(leaf()),
}


@pytest.mark.parametrize("name", COMPOSED)
def test_it_learns_and_reports_what_its_built_in_twin_does(name):
    own, twin = (dubio.fit(GaussianProcess(kernel=COMPOSED[name](leaf)), X, Y) for leaf in (Twin, k.RBF))
    check_same(own, twin)
    assert [name.replace("twin", "rbf") for name in own.hyperparameters] == list(twin.hyperparameters)
    for found, expected in zip(own.hyperparameters.values(), twin.hyperparameters.values(), strict=True):
        check_close(found, expected, 1e-2)


@pytest.mark.parametrize(
    "model",
    [SparseGP(inducing=X[:12]), LocalGP(neighbours=9), GaussianProcess(mean=gpytorch.means.ZeroMean())],
    ids=["sparse", "local", "gpytorch_mean"],
)
def test_every_process_takes_it_and_keeps_it_through_a_file_and_a_pickle(model, tmp_path):
    own, twin = (dubio.fit(replace(model, kernel=leaf()), X, Y) for leaf in (Twin, k.RBF))
    check_same(own, twin, 1e-2)  # the sparse search stops at a relative gain of 1e-6
    own.save(tmp_path / "gp")
    for copy in (dubio.load(tmp_path / "gp", code=Twin), pickle.loads(pickle.dumps(own))):
        check_same(copy, own, 1e-10)
    with pytest.raises(dubio.InputError, match="your own class"):
        dubio.load(tmp_path / "gp")


def test_it_sees_the_users_units_and_its_posterior_is_that_of_dense_algebra():
    def formula(a, b):
        return 3 * (np.minimum(a[:, :1], b[:, 0]) - 990)

    kernel = 3 * Brownian(990)
    check_close(kernel(X, NEW), formula(X, NEW))
    posterior = dubio.fit(GaussianProcess(kernel=kernel, mean=0, noise_variance=4), X[:20], Y[:20])
    posterior = posterior.condition(X[20:], Y[20:])
    mean, covariance = dense_posterior(formula, X, Y, 4, NEW)
    check_close(posterior.predict(NEW).mean, mean, 1e-7)
    check_close(inference.joint(posterior, NEW).covariance, covariance, atol=1e-7)
    # Only the marginals of a rough kernel's draws are exact.
    values = posterior.draw(3200)(NEW)
    for i in range(len(NEW)):
        check_draws(values[:, [i]], mean[[i]], covariance[i, i])


def test_its_program_and_module_are_its_twins():
    own, twin = (GaussianProcess(kernel=leaf()) for leaf in (Twin, k.RBF))
    x, y = map(double, surface(10))
    trace = pyro.poutine.trace(twin.program).get_trace(x, y)
    replayed = pyro.poutine.trace(pyro.poutine.replay(own.program, trace)).get_trace(x, y)
    check_close(replayed.log_prob_sum(), trace.log_prob_sum(), 1e-8)
    check_close(*(model.module(x, y).eval()(double(POINTS)).variance.detach() for model in (own, twin)), 1e-8)


def test_nuts_samples_its_hyperparameters():
    def sampled(leaf):
        model = GaussianProcess(kernel=leaf(variance=400), mean=0, noise_variance=4)
        fitted = dubio.fit(model, X[:, 0], 20 * np.sin(X[:, 0] / 50), inference.NUTS(chains=2, warmup=150, draws=400))
        return fitted.hyperparameters["lengthscale"].log()

    own, twin = sampled(Twin), sampled(k.RBF)  # 100 draws each, thinned until they are nearly independent
    assert abs(own.mean() - twin.mean()) < 4.5 * twin.std() * (2 / 100) ** 0.5
    assert abs((own.std() / twin.std()).log()) < 4.5 / 100**0.5


def test_it_can_be_compared_and_drives_an_optimizer():
    table = inference.compare_kernels([Twin(), k.RBF(), Brownian()], X, Y)
    assert table.index[-1] == "Brownian(start=0.0)"
    check_close(*table["log_likelihood"][:2], atol=1e-4)
    check_finds_the_minimum(GaussianProcess(kernel=Twin()))


def test_a_subclass_of_a_built_in_kernel_uses_its_own_formula():
    class Flat(k.RBF):
        def covariance(self, a, b):
            return self.variance * torch.ones(len(a), len(b), dtype=torch.float64)

    check_close(Flat(lengthscale=1, variance=2)(X), np.full((30, 30), 2))


def test_a_subclass_that_calls_the_formula_it_replaced_is_told_so():
    class Stretched(k.RBF):
        def covariance(self, a, b):
            return super().covariance(2 * a, 2 * b)

    with pytest.raises(dubio.InputError, match=r"Stretched.covariance cannot call super\(\)"):
        dubio.fit(GaussianProcess(kernel=Stretched()), X, Y)


def test_a_variance_for_each_column_is_refused_rather_than_shared():
    @dataclass(frozen=True)
    class Weighted(k.Kernel):
        variance: float | tuple[float, ...] | None = None

        def covariance(self, a, b):
            return (self.variance * a) @ b.T

    with pytest.raises(dubio.InputError, match="Weighted: variance is the whole kernel's scale"):
        Weighted()


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda s, d: (-((s * d) ** 2)).exp().sum(0), r"should return a float64 tensor \[30, 30\]"),
        (lambda s, d: (-((s * d) ** 2)).exp().float(), "should return a float64"),
        (lambda s, d: (-((s * d - 1) ** 2)).exp(), "is not symmetric"),
        (lambda s, d: s * (d.abs() < 60).double(), "is not positive semi-definite"),
        (lambda s, d: s * d.log(), "gives values that are not finite"),
        (lambda s, d: (-((s * d / d.abs().max().clamp_min(1)) ** 2)).exp() * len(d), "depends on the other points"),
        (lambda s, d: (-(d**2) * math.exp(s.detach())).exp(), "has no gradient in rate"),
        (lambda s, d: (-((s * d) ** 2).sqrt()).exp(), "has a gradient in rate that is not finite"),
    ],
)
def test_a_function_that_is_no_covariance_is_refused_by_name(formula, message):
    @dataclass(frozen=True)
    class Broken(k.Kernel):
        rate: float | None = None

        def covariance(self, a, b):
            return formula(self.rate, a[:, :1] - b[:, 0])

    with pytest.raises(dubio.InputError, match=f"Broken.covariance.* {message}"):
        dubio.fit(GaussianProcess(kernel=Broken() + k.Linear()), X, Y)


def test_what_cannot_work_says_why():
    class Empty(k.Kernel):
        pass

    @dataclass(frozen=True)
    class Clash(Brownian):
        noise_variance: float | None = None

    for call, message in [
        (Empty, r"must define covariance\(self, a, b\)"),
        (lambda: Twin(variance=1)(X), "learns its lengthscale"),
        (lambda: Twin(variance=1, lengthscale=-1)(X), "Twin: lengthscale cannot be -1"),
        (lambda: Clash(noise_variance=1)(X), "cannot be called noise_variance"),
        (lambda: dubio.fit(RandomFeatureGP(kernel=Twin()), X, Y), "spectrum"),
    ]:
        with pytest.raises(dubio.InputError, match=message):
            call()


def test_a_config_can_name_a_gpytorch_kernel_with_its_options():
    def resolve(value, annotation):
        return gpytorch.kernels.MaternKernel if annotation is type else value

    table = {"kind": "gaussian_process", "kernel": {"kind": "gpytorch.kernels:MaternKernel", "nu": 1.5}}
    assert from_table(table, Model, "model", resolve).kernel.nu == 1.5
    table["kernel"]["nu"] = 1
    with pytest.raises(dubio.InputError, match="MaternKernel cannot be built"):
        from_table(table, Model, "model", resolve)

"""Gaussian processes: exact, latent, approximate, and from pyro.contrib."""

import math

import pyro
import pyro.distributions as dist
import torch
from pyro.contrib import gp
from pyro.nn import PyroSample

from benchmarks.gallery.example import counts, example, flags, walk


def squared_exponential(a, b, variance, length):
    return variance * torch.exp(-0.5 * ((a[:, None] - b[None, :]) / length) ** 2)


@example(lambda: (torch.linspace(-2, 2, 30), walk(30)))
def exact_regression(x, y):
    variance, length, noise = (pyro.sample(name, dist.LogNormal(0.0, 1.0)) for name in ("variance", "length", "noise"))
    covariance = squared_exponential(x, x, variance, length) + (noise + 1e-6) * torch.eye(len(x))
    pyro.sample("y", dist.MultivariateNormal(torch.zeros(len(x)), covariance_matrix=covariance), obs=y)
    cross = squared_exponential(torch.tensor([2.5, 3.0]), x, variance, length)
    pyro.deterministic("forecast", cross @ torch.linalg.solve(covariance, y))


@example(lambda: (torch.randn(20, 2), flags(20)))
def latent_matern_classifier(x, y):
    lengths = pyro.sample("lengths", dist.InverseGamma(5.0, 5.0).expand([2]).to_event(1))
    distance = math.sqrt(3) * torch.cdist(x / lengths, x / lengths)
    covariance = (1 + distance) * torch.exp(-distance)
    covariance = covariance.clone()
    covariance.diagonal().add_(0.01)
    white = pyro.sample("white", dist.Normal(0.0, 1.0).expand([len(x)]).to_event(1))
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.Bernoulli(logits=torch.linalg.cholesky(covariance) @ white), obs=y)


@example(lambda: (torch.linspace(-1, 1, 50), walk(50)))
def hilbert_space_approximation(x, y):
    size, length = pyro.sample("size", dist.HalfNormal(1.0)), pyro.sample("length", dist.InverseGamma(6.0, 2.0))
    frequencies = torch.arange(1, 13) * torch.pi / 3
    basis = torch.sin(frequencies * (x.unsqueeze(-1) + 1.5)) / 1.5**0.5
    spectrum = size**2 * 4 * (3**0.5 / length) ** 3 / (3 / length**2 + frequencies**2) ** 2
    with pyro.plate("basis", 12):
        beta = pyro.sample("beta", dist.Normal(0.0, 1.0))
    pyro.sample("y", dist.Normal(basis @ (spectrum.sqrt() * beta), 0.3).to_event(1), obs=y)


@example(lambda: (torch.linspace(0, 3, 8), torch.randn(16)))
def coregionalised_outputs(x, y):
    mixing = pyro.sample("mixing", dist.Normal(0.0, 1.0).expand([2, 1]).to_event(2))
    period = pyro.sample("period", dist.LogNormal(0.0, 0.3))
    periodic = torch.exp(-2 * torch.sin(math.pi * (x[:, None] - x).abs() / period) ** 2)
    covariance = torch.kron(mixing @ mixing.t() + 0.1 * torch.eye(2), periodic) + 0.2 * torch.eye(16)
    pyro.sample("y", dist.MultivariateNormal(torch.zeros(16), covariance), obs=y)


@example(lambda: (torch.randn(15, 5), torch.randn(15)))
def sparse_pairwise_interactions(x, y):
    relevance = pyro.sample("relevance", dist.HalfCauchy(torch.ones(5)).to_event(1))
    main, pair = pyro.sample("main", dist.HalfNormal(1.0)), pyro.sample("pair", dist.HalfNormal(0.3))
    scaled = x * relevance / (1 + relevance)
    inner, squares = torch.tensordot(scaled, scaled, dims=([1], [1])), torch.inner(scaled**2, scaled**2)
    covariance = 0.5 * pair**2 * (inner**2 - squares) + main**2 * inner + torch.eye(15)
    pyro.sample("y", dist.MultivariateNormal(torch.zeros(15), covariance), obs=y)


@example(lambda: (counts(8, 8),))
def cox_process_on_a_grid(cells):
    length = pyro.sample("length", dist.LogNormal(0.0, 0.5))
    white = pyro.sample("white", dist.Normal(0.0, 1.0).expand([8, 8]).to_event(2))
    frequency = torch.fft.fftfreq(8)[:, None] ** 2 + torch.fft.rfftfreq(8) ** 2
    field = torch.fft.irfft2(torch.fft.rfft2(white) / (1 + 40 * length**2 * frequency), s=(8, 8))
    pyro.sample("cells", dist.Poisson(field.exp()).to_event(2), obs=cells)


def with_priors(kernel):
    kernel.variance, kernel.lengthscale = PyroSample(dist.LogNormal(0.0, 1.0)), PyroSample(dist.LogNormal(0.0, 1.0))
    return kernel


@example(lambda: (torch.linspace(0, 5, 20), walk(20)))
def contrib_regression(x, y):
    kernel = gp.kernels.Sum(with_priors(gp.kernels.Matern52(1)), with_priors(gp.kernels.RBF(1)))
    model = gp.models.GPRegression(x, y, kernel)
    model.noise = PyroSample(dist.HalfNormal(1.0))
    model.model()


@example(lambda: (torch.linspace(0, 5, 40), walk(40)))
def contrib_inducing_points(x, y):
    kernel = with_priors(gp.kernels.Matern32(1))
    gp.models.SparseGPRegression(x, y, kernel, x[::8].clone(), approx="FITC", jitter=1e-3).model()

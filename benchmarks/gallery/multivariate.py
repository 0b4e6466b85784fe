"""Factors, covariances, copulas, compositions and directions."""

import math

import pyro
import pyro.distributions as dist
import torch
import torch.nn.functional as F
from pyro import poutine
from pyro.infer.reparam import ProjectedNormalReparam

from benchmarks.gallery.example import counts, example, flags, labels, positive


@example(lambda: (torch.randn(25, 5),))
def factor_analysis(y):
    below = pyro.sample("below", dist.Normal(0.0, 1.0).expand([7]).to_event(1))
    diagonal = pyro.sample("diagonal", dist.HalfNormal(1.0).expand([2]).to_event(1))
    unique = pyro.sample("unique", dist.HalfCauchy(1.0).expand([5]).to_event(1))
    loadings = torch.zeros(5, 2)
    rows, columns = torch.tril_indices(5, 2, offset=-1)
    loadings[rows, columns] = below
    loadings[range(2), range(2)] = diagonal
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.LowRankMultivariateNormal(torch.zeros(5), loadings, unique), obs=y)


@example(lambda: (torch.randn(20, 4),))
def principal_components_on_an_orthonormal_frame(y):
    free = pyro.sample("free", dist.Normal(0.0, 1.0).expand([4, 2]).to_event(2))
    sizes = pyro.sample("sizes", dist.HalfNormal(2.0).expand([2]).to_event(1)).sort(descending=True).values
    frame, _ = torch.linalg.qr(free)
    covariance = frame * sizes**2 @ frame.T + 0.5 * torch.eye(4)
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.MultivariateNormal(torch.zeros(4), covariance), obs=y)


@example(lambda: (torch.randn(5, 4),))
def low_rank_matrix_with_a_nuclear_penalty(y):
    signal = pyro.sample("signal", dist.Normal(0.0, 3.0).expand([5, 4]).to_event(2))
    pyro.factor("penalty", -torch.linalg.svdvals(signal).sum())
    pyro.sample("y", dist.Normal(signal, 0.5).to_event(2), obs=y)


@example(lambda: (labels(8, 40), labels(6, 40), counts(40)))
def poisson_matrix_factorisation(user, item, plays):
    tastes = pyro.sample("tastes", dist.Gamma(0.5, 0.5).expand([8, 3]).to_event(2))
    traits = pyro.sample("traits", dist.Gamma(0.5, 0.5).expand([6, 3]).to_event(2))
    with pyro.plate("data", len(plays)):
        rate = (F.embedding(user, tastes) * traits.index_select(0, item)).sum(-1)
        pyro.sample("plays", dist.Poisson(rate), obs=plays)


@example(lambda: (flags(28),))
def latent_space_network(ties):
    base = pyro.sample("base", dist.Normal(0.0, 2.0))
    with pyro.plate("people", 8):
        places = pyro.sample("places", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
    pyro.sample("ties", dist.Bernoulli(logits=base - F.pdist(places)).to_event(1), obs=ties)


@example(lambda: (positive(25, 2),))
def gaussian_copula(y):
    rates = pyro.sample("rates", dist.Gamma(2.0, 4.0).expand([2]).to_event(1))
    factor = pyro.sample("factor", dist.LKJCholesky(2, 1.0))
    margins, standard = dist.Exponential(rates / 2), dist.Normal(0.0, 1.0)
    scores = standard.icdf(margins.cdf(y))
    joint = dist.MultivariateNormal(torch.zeros(2), scale_tril=factor).log_prob(scores)
    pyro.factor("y", joint.sum() + (margins.log_prob(y) - standard.log_prob(scores)).sum())


@example(lambda: (torch.rand(30, 2).clamp(0.05, 0.95),))
def clayton_copula(u):
    theta = pyro.sample("theta", dist.Gamma(2.0, 1.0))
    density = (1 + theta) * u.prod(-1) ** (-1 - theta) * (u.pow(-theta).sum(-1) - 1) ** (-2 - 1 / theta)
    pyro.factor("u", density.log().sum())
    pyro.deterministic("kendall", theta / (theta + 2))


@example(lambda: (torch.randn(20, 3),))
def multivariate_student_t(y):
    correlation = pyro.sample("correlation", dist.LKJ(3, 2.0))
    scales = pyro.sample("scales", dist.LogNormal(0.0, 1.0).expand([3]).to_event(1))
    df = 2 + pyro.sample("df", dist.Exponential(0.1))
    factor = torch.linalg.cholesky(correlation * torch.outer(scales, scales))
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.MultivariateStudentT(df, torch.zeros(3), factor), obs=y)


@example(lambda: (torch.randn(15), counts(15, 4)))
def overdispersed_compositions(x, reads):
    slopes = pyro.sample("slopes", dist.Normal(0.0, 1.0).expand([4]).to_event(1))
    precision = pyro.sample("precision", dist.LogNormal(2.0, 1.0))
    with pyro.plate("samples", len(x)):
        concentration = precision * torch.softmax(x[:, None] * slopes, -1)
        pyro.sample("reads", dist.DirichletMultinomial(concentration, reads.sum(-1)), obs=reads)


@example(lambda: (torch.randn(30), 6 * torch.rand(30) - 3))
def circular_regression(x, angles):
    east, north = pyro.sample("heading", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
    slope, kappa = pyro.sample("slope", dist.Normal(0.0, 1.0)), pyro.sample("kappa", dist.Gamma(2.0, 0.5))
    mean = (torch.atan2(north, east) + 2 * torch.atan(slope * x) + math.pi) % (2 * math.pi) - math.pi
    with pyro.plate("data", len(x)):
        pyro.sample("angles", dist.VonMises(mean, kappa), obs=angles)


@example(lambda: (F.normalize(torch.randn(20, 3), dim=-1),))
def directions_on_a_sphere(directions):
    with poutine.reparam(config={"pole": ProjectedNormalReparam()}):
        pole = pyro.sample("pole", dist.ProjectedNormal(torch.tensor([0.0, 0.0, 1.0])))
    strength = pyro.sample("strength", dist.Gamma(2.0, 1.0))
    with pyro.plate("data", len(directions)):
        pyro.sample("directions", dist.ProjectedNormal(strength * pole), obs=directions)


@example(lambda: (6 * torch.rand(20, 2) - 3,))
def dihedral_angles(angles):
    phi, psi = pyro.sample("phi", dist.VonMises(0.0, 1.0)), pyro.sample("psi", dist.VonMises(0.0, 1.0))
    first, second = pyro.sample("concentrations", dist.Gamma(2.0, 1.0).expand([2]).to_event(1))
    coupling = pyro.sample("coupling", dist.Uniform(-0.9, 0.9))
    with pyro.plate("residues", len(angles)):
        torus = dist.SineBivariateVonMises(phi, psi, first, second, weighted_correlation=coupling)
        pyro.sample("angles", torus, obs=angles)

"""Generalised linear models and their relatives."""

import math

import numpy as np
import pyro
import pyro.distributions as dist
import torch
import torch.nn.functional as F
from pyro.distributions import constraints, transforms
from scipy.interpolate import BSpline

from benchmarks.gallery.example import counts, example, flags, labels, positive, walk


@example(lambda: (torch.randn(50, 3), torch.randn(50)))
def robust_regression(x, y):
    weights = pyro.sample("weights", dist.Normal(torch.zeros(3), 2.0).to_event(1))
    bias = pyro.sample("bias", dist.Normal(0.0, 5.0))
    noise = pyro.sample("noise", dist.HalfCauchy(1.0))
    df = pyro.sample("df", dist.Gamma(2.0, 0.1))
    mean = x.mv(weights) + bias
    pyro.deterministic("r_squared", mean.var() / (mean.var() + noise**2))
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.StudentT(df, mean, noise), obs=y)


@example(lambda: (torch.randn(60, 4), flags(60)))
def probit_with_qr(x, y):
    q, r = torch.linalg.qr(x - x.mean(0))
    theta = pyro.sample("theta", dist.Normal(0.0, 3.0).expand([4]).to_event(1))
    pyro.deterministic("beta", torch.linalg.solve(r, theta))
    chance = dist.Normal(0.0, 1.0).cdf(q @ theta)
    pyro.sample("y", dist.Bernoulli(chance.clamp(1e-6, 1 - 1e-6)).to_event(1), obs=y)


@example(lambda: (torch.randn(40, 2), positive(40), counts(40)))
def negative_binomial_with_exposure(x, exposure, y):
    beta = pyro.sample("beta", dist.Normal(0.0, 1.0).expand([3]).to_event(1))
    dispersion = pyro.sample("dispersion", dist.Exponential(1.0))
    design = torch.cat([torch.ones(len(x), 1), x], dim=1)
    mean = torch.exp(design @ beta + exposure.log())
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.GammaPoisson(1 / dispersion, 1 / (dispersion * mean)), obs=y)


@example(lambda: (torch.randn(45, 3), labels(4, 45)))
def softmax_with_a_reference_class(x, y):
    weights = pyro.sample("weights", dist.Normal(0.0, 1.0).expand([3, 3]).to_event(2))
    logits = F.pad(torch.einsum("nd,dk->nk", x, weights), (1, 0))
    pyro.factor("y", -F.cross_entropy(logits, y, reduction="sum"))


@example(lambda: (torch.randn(50, 2), labels(5, 50)))
def ordered_logistic(x, y):
    beta = pyro.sample("beta", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
    prior = dist.TransformedDistribution(dist.Normal(torch.zeros(4), 1.0).to_event(1), transforms.OrderedTransform())
    cutpoints = pyro.sample("cutpoints", prior)
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.OrderedLogistic(x @ beta, cutpoints), obs=y)


@example(lambda: (labels(4, 50), labels(4, 50)))
def ordered_probit_with_a_monotonic_effect(level, y):
    shares = pyro.sample("shares", dist.Dirichlet(torch.ones(4)))
    cutpoints = dist.Normal(0.0, 1.0).icdf(shares.cumsum(-1)[:-1])
    steps = pyro.sample("steps", dist.Dirichlet(2 * torch.ones(3)))
    size = pyro.sample("size", dist.Normal(0.0, 1.0))
    effect = size * torch.cat([torch.zeros(1), steps]).cumsum(0)[level]
    below = torch.special.ndtr(cutpoints - effect.unsqueeze(-1))
    probs = torch.diff(below, prepend=torch.zeros(len(y), 1), append=torch.ones(len(y), 1))
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.Categorical(probs), obs=y)


@example(lambda: (torch.randn(30, 20), torch.randn(30)))
def regularised_horseshoe(x, y):
    rows, columns = x.shape
    noise = pyro.sample("noise", dist.HalfNormal(1.0))
    tau = pyro.sample("tau", dist.HalfCauchy(3 / (columns - 3) * noise / math.sqrt(rows)))
    slab = pyro.sample("slab", dist.InverseGamma(2.0, 8.0))
    with pyro.plate("columns", columns):
        local = pyro.sample("local", dist.HalfCauchy(1.0))
        raw = pyro.sample("raw", dist.Normal(0.0, 1.0))
    beta = pyro.deterministic("beta", raw * tau * torch.sqrt(slab * local**2 / (slab + tau**2 * local**2)))
    with pyro.plate("rows", rows):
        pyro.sample("y", dist.Normal(torch.matmul(x, beta), noise), obs=y)


@example(lambda: (torch.randn(40, 2), counts(40) * flags(40)))
def zero_inflated_counts(x, y):
    gate, rate = (pyro.sample(name, dist.Normal(0.0, 1.0).expand([2]).to_event(1)) for name in ("gate", "rate"))
    shape = pyro.sample("shape", dist.LogNormal(0.0, 1.0))
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.ZeroInflatedNegativeBinomial(shape, logits=x @ rate, gate_logits=x @ gate), obs=y)


@example(lambda: (torch.randn(40), counts(40) * flags(40)))
def hurdle_poisson(x, y):
    zero = pyro.sample("zero", dist.Beta(1.0, 1.0))
    a, b = pyro.sample("coefficients", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
    rate, some = torch.exp(a + b * x), y > 0
    pyro.factor("zeros", (~some).sum() * zero.log())
    truncated = dist.Poisson(rate[some]).log_prob(y[some]) - torch.log(-torch.expm1(-rate[some]))
    pyro.factor("others", (torch.log1p(-zero) + truncated).sum())


@example(lambda: (torch.randn(30, 2), torch.rand(30).clamp(0.02, 0.98)))
def beta_regression(x, y):
    beta = pyro.sample("beta", dist.Cauchy(0.0, 2.5).expand([2]).to_event(1))
    precision = pyro.sample("precision", dist.Gamma(4.0, 0.5))
    mean = 1 - torch.exp(-torch.exp((x * beta).sum(-1) / 2))
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.Beta(mean * precision, (1 - mean) * precision), obs=y)


def spline_data():
    x = np.linspace(0, 1, 40)
    basis = BSpline.design_matrix(x, np.r_[0, 0, 0, np.linspace(0, 1, 8), 1, 1, 1], 3).toarray()
    return torch.tensor(basis, dtype=torch.float32), walk(40)


@example(spline_data)
def penalised_spline(basis, y):
    smooth = pyro.sample("smooth", dist.HalfNormal(1.0))
    weights = pyro.sample("weights", dist.ImproperUniform(constraints.real_vector, (), (basis.size(1),)).mask(False))
    pyro.factor("penalty", dist.Normal(0.0, smooth).log_prob(weights.diff(n=2)).sum())
    pyro.sample("y", dist.Normal(basis @ weights, 0.3).to_event(1), obs=y)


@example(lambda: (torch.rand(30), torch.randn(30)))
def broken_line_with_free_knots(x, y):
    gaps = pyro.sample("gaps", dist.Dirichlet(3 * torch.ones(4)))
    heights = pyro.sample("heights", dist.Normal(0.0, 1.0).expand([5]).to_event(1))
    knots = F.pad(gaps.cumsum(0), (1, 0))
    right = torch.searchsorted(knots, x).clamp(1, 4)
    fraction = (x - knots[right - 1]) / (knots[right] - knots[right - 1])
    pyro.sample("y", dist.Normal(torch.lerp(heights[right - 1], heights[right], fraction), 0.5).to_event(1), obs=y)


@example(lambda: (torch.randn(40), torch.randn(40)))
def quantile_regression(x, y):
    line = pyro.sample("line", dist.Normal(0.0, 2.0).expand([2]).to_event(1))
    scale = pyro.sample("scale", dist.Exponential(1.0))
    residual = (y - line[0] - line[1] * x) / scale
    pyro.factor("pinball", -torch.max(0.9 * residual, -0.1 * residual).sum() - len(y) * scale.log())


@example(lambda: (torch.randn(30).masked_fill(flags(30, chance=0.3).bool(), math.nan), flags(30)))
def imputed_covariate(age, y):
    missing = torch.isnan(age)
    mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
    filled = age.clone()
    filled[missing] = pyro.sample(
        "imputed", dist.Normal(mean, 1.0).expand([int(missing.sum())]).mask(False).to_event(1)
    )
    slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
    with pyro.plate("data", len(y)):
        pyro.sample("age", dist.Normal(mean, 1.0), obs=filled)
        pyro.sample("y", dist.Bernoulli(logits=slope * filled), obs=y)


@example(lambda: (torch.randn(25), flags(25, chance=0.7).bool(), torch.randn(25)))
def partly_observed_mediator(mediator, seen, y):
    a = pyro.sample("a", dist.Normal(0.0, 1.0))
    b = pyro.sample("b", dist.Normal(0.0, 1.0))
    with pyro.plate("data", len(y)):
        mediator = pyro.sample("mediator", dist.Normal(a, 1.0), obs=mediator, obs_mask=seen)
        pyro.sample("y", dist.Normal(b * mediator, 1.0), obs=y)


@example(lambda: (torch.arange(2.0, 20.0), torch.full((18,), 30.0), counts(18, mean=10.0)))
def golf_putting(distance, tries, successes):
    angle = pyro.sample("angle", dist.HalfNormal(0.5))
    threshold = torch.asin((2.125 - 0.84) / 12 / distance)
    chance = torch.erf(threshold / angle / math.sqrt(2))
    pyro.deterministic("degrees", torch.rad2deg(angle))
    with pyro.plate("distances", len(distance)):
        pyro.sample("successes", dist.Binomial(tries, chance), obs=successes)


@example(lambda: (torch.tensor([0.0, 0.1, 0.3, 1.0, 3.0, 10.0]).repeat(3), torch.randn(18)))
def hill_dose_response(dose, y):
    base, top = pyro.sample("base", dist.Normal(0.0, 1.0)), pyro.sample("top", dist.Normal(1.0, 1.0))
    half, hill = pyro.sample("half", dist.LogNormal(0.0, 1.0)), pyro.sample("hill", dist.Uniform(1.0, 4.0))
    mean = base + top * dose**hill / (half**hill + dose.pow(hill))
    pyro.sample("y", dist.Normal(mean, 0.5).to_event(1), obs=y)

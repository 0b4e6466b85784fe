"""Every distribution of torch and Pyro that has a density compiles, but for the few that the manual lists."""

import inspect

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import reparam

from dubio import inference
from dubio.core.isolation import isolated
from tests.checks import check_close, double
from tests.inference.test_programs import COUNTS, FAMILIES, UNIT

THREE, EYE, SERIES = UNIT[:3], torch.eye(3, dtype=torch.float64), UNIT[:6].outer(UNIT[:3]).sin()
BLANKS = UNIT.where(COUNTS != 2, torch.nan)


def gaussian(a, b, size=3):
    return dist.MultivariateNormal(a * UNIT[:size], b * torch.eye(size) + 0.2)


def linear(a, b):
    return gaussian(a, b), EYE * a.tanh(), gaussian(b, b), EYE, gaussian(a, b + 1)


# Those that FAMILIES lacks, in the same form.
OTHERS = {
    "AVFMultivariateNormal": lambda a, b: (dist.AVFMultivariateNormal(a * THREE, b * EYE, torch.ones(2, 1, 3)), THREE),
    "AffineBeta": lambda a, b: (dist.AffineBeta(b, a.exp(), -b, 1 + 2 * b), UNIT),
    "AsymmetricLaplace": lambda a, b: (dist.AsymmetricLaplace(a, b, b), UNIT),
    "Chi2": lambda a, b: (dist.Chi2(b), UNIT),
    "CoalescentTimes": lambda a, b: (dist.CoalescentTimes(UNIT[:4], b), THREE - 1),
    "CoalescentTimesWithRate": lambda a, b: (dist.CoalescentTimesWithRate(UNIT[:4] + 3, b + UNIT[:5]), THREE * 9),
    "ContinuousBernoulli": lambda a, b: (dist.ContinuousBernoulli(logits=a), UNIT),
    "DirichletMultinomial": lambda a, b: (dist.DirichletMultinomial(b + UNIT, int(COUNTS.sum())), COUNTS),
    "DiscreteHMM": lambda a, b: (dist.DiscreteHMM(a * THREE, b * EYE, dist.Normal(a * THREE, b)), UNIT),
    "ExtendedBetaBinomial": lambda a, b: (dist.ExtendedBetaBinomial(b, a.exp(), 9), COUNTS),
    "ExtendedBinomial": lambda a, b: (dist.ExtendedBinomial(9, logits=a), COUNTS),
    "FisherSnedecor": lambda a, b: (dist.FisherSnedecor(b, a.exp()), UNIT),
    "GammaGaussianHMM": lambda a, b: (dist.GammaGaussianHMM(dist.Gamma(b, b), *linear(a, b), duration=6), SERIES),
    "GaussianHMM": lambda a, b: (dist.GaussianHMM(*linear(a, b), duration=6), SERIES),
    "GaussianMRF": lambda a, b: (
        dist.GaussianMRF(gaussian(a, b), gaussian(a, b, 6).expand([6]), gaussian(b, b, 6)),
        SERIES,
    ),
    "GaussianScaleMixture": lambda a, b: (dist.GaussianScaleMixture(b + THREE, a * UNIT[:2], b + UNIT[:2]), THREE),
    "GeneralizedPareto": lambda a, b: (dist.GeneralizedPareto(-b, 3 * b, 0.1 * a.tanh()), UNIT),
    "Geometric": lambda a, b: (dist.Geometric(logits=a), COUNTS),
    "GroupedNormalNormal": lambda a, b: (dist.GroupedNormalNormal(a + UNIT[:7], b, b + UNIT, COUNTS.long()), UNIT),
    "IndependentHMM": lambda a, b: (
        dist.IndependentHMM(
            dist.GaussianHMM(*(one := [gaussian(a, b, 1), EYE[:1, :1]]), one[0], *one[::-1], duration=6).expand([3])
        ),
        SERIES,
    ),
    "Kumaraswamy": lambda a, b: (dist.Kumaraswamy(b, a.exp()), UNIT),
    "LKJ": lambda a, b: (dist.LKJ(3, b), 0.7 * EYE + 0.3),
    "LogNormalNegativeBinomial": lambda a, b: (dist.LogNormalNegativeBinomial(b, a, b), COUNTS),
    "LogisticNormal": lambda a, b: (dist.LogisticNormal(a * UNIT[:2], b), THREE / THREE.sum()),
    "MaskedMixture": lambda a, b: (dist.MaskedMixture(COUNTS > 2, dist.Normal(a, b), dist.Laplace(b, b)), UNIT),
    "MixtureOfDiagNormals": lambda a, b: (dist.MixtureOfDiagNormals(a * SERIES, b + SERIES, a * UNIT[:6]), THREE),
    "MixtureOfDiagNormalsSharedCovariance": lambda a, b: (
        dist.MixtureOfDiagNormalsSharedCovariance(a * SERIES, b + THREE, a * UNIT[:6]),
        THREE,
    ),
    "MultivariateStudentT": lambda a, b: (dist.MultivariateStudentT(b, a * THREE, b * EYE), SERIES),
    "NanMaskedMultivariateNormal": lambda a, b: (
        dist.NanMaskedMultivariateNormal(a * UNIT, b * torch.eye(11) + 0.3),
        BLANKS,
    ),
    "NanMaskedNormal": lambda a, b: (dist.NanMaskedNormal(a, b), BLANKS),
    "OMTMultivariateNormal": lambda a, b: (dist.OMTMultivariateNormal(a * THREE, b * EYE), THREE),
    "OneHotCategorical": lambda a, b: (dist.OneHotCategorical(logits=a * THREE), EYE),
    "OneOneMatching": lambda a, b: (dist.OneOneMatching(a * SERIES[:3]), torch.tensor([2, 0, 1])),
    "OneTwoMatching": lambda a, b: (dist.OneTwoMatching(a * SERIES[:4, :2]), torch.tensor([1, 0, 0, 1])),
    "ProjectedNormal": lambda a, b: (dist.ProjectedNormal(a + THREE), EYE),
    "RelaxedBernoulli": lambda a, b: (dist.RelaxedBernoulli(b, logits=a), UNIT),
    "RelaxedOneHotCategorical": lambda a, b: (dist.RelaxedOneHotCategorical(b, logits=a * THREE), THREE / THREE.sum()),
    "SineBivariateVonMises": lambda a, b: (
        dist.SineBivariateVonMises(a, a, 1 + b, 1 + b, 0.5 * a.tanh()),
        SERIES[:, :2],
    ),
    "SineSkewed": lambda a, b: (
        dist.SineSkewed(dist.VonMises(a, b).expand([1]).to_event(1), a.tanh()[None]),
        UNIT[:, None],
    ),
    "SkewLogistic": lambda a, b: (dist.SkewLogistic(a, b, b), UNIT),
    "SoftAsymmetricLaplace": lambda a, b: (dist.SoftAsymmetricLaplace(a, b, b, 0.5), UNIT),
    "SoftLaplace": lambda a, b: (dist.SoftLaplace(a, b), UNIT),
    "SpanningTree": lambda a, b: (dist.SpanningTree(a * THREE), torch.tensor([[0, 1], [1, 2]])),
    "Stable": lambda a, b: (dist.Stable(1.2 + 0.7 * a.sigmoid(), 0.5 * a.tanh(), b, a), THREE),
    "Pareto": lambda a, b: (dist.Pareto(0.04 * a.sigmoid(), b), UNIT),
    "TruncatedPolyaGamma": lambda a, b: (dist.TruncatedPolyaGamma(UNIT), UNIT * (1 + a.sigmoid())),
    "VonMises": lambda a, b: (dist.VonMises(a, b * 9 * UNIT), UNIT),
    "VonMises3D": lambda a, b: (dist.VonMises3D(a + THREE), EYE),
    "Wishart": lambda a, b: (dist.Wishart(b + 3, b * EYE + 0.2), 0.7 * EYE + 0.3),
    "ZeroInflatedNegativeBinomial": lambda a, b: (
        dist.ZeroInflatedNegativeBinomial(b, logits=a, gate_logits=a),
        COUNTS,
    ),
}
NO_DENSITY = {"Distribution", "TorchDistribution", "ExponentialFamily", "LinearHMM", "Empirical"}
# These add nothing to the density of one that they wrap, rename or extend.
WRAPPERS = {"ExpandedDistribution", "Independent", "MaskedDistribution", "TransformedDistribution", "Rejector", "Unit"}
WRAPPERS |= {"Delta", "ImproperUniform", "LKJCorrCholesky", "StableWithLogProb", "ZeroInflatedDistribution"}


@pytest.mark.parametrize("name", OTHERS)
def test_it_has_its_own_density_and_gradient_and_compiles(name):
    def log_prob(a, log_b):
        fn, value = OTHERS[name](a, log_b.exp())
        return fn.log_prob(value).sum()

    def program():
        a, b = pyro.sample("ab", dist.ImproperUniform(dist.constraints.real, (), (2,)))
        fn, value = OTHERS[name](a, b.exp())
        pyro.sample("y", fn, obs=value)

    density = inference.log_density(program)
    for point in double([[0.3, 0.2], [-0.8, -0.5]]):
        # GaussianScaleMixture overwrites a result that its backward pass needs.
        with isolated(), torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
            expected = log_prob(*point.requires_grad_())
        check_close(np.hstack(density(point)), [expected.item(), *torch.autograd.grad(expected, point)[0]], 1e-7, 1e-9)
    assert density.compiled


def test_a_users_distribution_need_declare_nothing():
    class Bare(dist.TorchDistribution):
        def __init__(self, loc):
            self.loc = loc
            super().__init__(validate_args=False)

        def log_prob(self, value):
            return -((value - self.loc) ** 4)

    density = inference.log_density(lambda: pyro.sample("y", Bare(pyro.sample("a", Bare(0.0))), obs=double([1, 2])))
    check_close(np.hstack(density([1.0])), [-2, 0])
    assert density.compiled


def test_no_distribution_is_left_out():
    with isolated():
        tested = {type(family(double(0.3), double(1.4))[0]).__name__ for family in FAMILIES.values()} | set(OTHERS)
    known = {name: getattr(module, name) for module in (torch.distributions, dist) for name in module.__all__}
    bases = (torch.distributions.Distribution, dist.Distribution)
    names = {name for name, value in known.items() if inspect.isclass(value) and issubclass(value, bases)}
    assert {name.removesuffix("StraightThrough") for name in names} - tested == NO_DENSITY | WRAPPERS


@pytest.mark.parametrize("length", [16, 21])
@pytest.mark.parametrize(
    "strategy",
    [reparam.DiscreteCosineReparam(smooth=1.0), reparam.HaarReparam(), reparam.LocScaleReparam(0.0)],
    ids=type,
)
def test_reparameterisers_compile(strategy, length):
    def program():
        drift = pyro.sample(
            "drift", dist.Normal(0.0, pyro.sample("scale", dist.HalfNormal(1.0))).expand([length]).to_event(1)
        )
        pyro.sample("y", dist.Normal(drift.cumsum(0), 1.0).to_event(1), obs=torch.arange(length).sin())

    fast, slow = (
        inference.log_density(pyro.poutine.reparam(program, {"drift": strategy}), compile=c) for c in (True, False)
    )
    check_close(np.hstack(fast(point := np.linspace(-1, 1, fast.size))), np.hstack(slow(point)), 1e-8)
    assert fast.compiled

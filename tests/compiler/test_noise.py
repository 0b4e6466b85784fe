import numpy as np
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

from dubio.core.isolation import isolated
from dubio.inference.programs.traced import GRADIENT, TracedFunction
from tests.checks import check_close, check_moments, double

COUNT = 40_000
LEVEL = 1e-4  # of each test of fit; there are about thirty


def draws_of(function, count=COUNT, **options):
    with isolated():
        traced = TracedFunction(lambda: {"x": function()}, [], "the test", **options)
        found = traced.each(count)["x"].numpy()
    assert traced.compiled
    return found


CONTINUOUS = {
    "normal": (lambda: dist.Normal(1.0, 2.0), stats.norm(1, 2)),
    "uniform": (lambda: dist.Uniform(-1.0, 3.0), stats.uniform(-1, 4)),
    "exponential": (lambda: dist.Exponential(4.0), stats.expon(scale=0.25)),
    "cauchy": (lambda: dist.Cauchy(1.0, 0.5), stats.cauchy(1, 0.5)),
    "laplace": (lambda: dist.Laplace(0.0, 2.0), stats.laplace(0, 2)),
    "sparse gamma": (lambda: dist.Gamma(0.05, 2.0), stats.gamma(0.05, scale=0.5)),
    "gamma": (lambda: dist.Gamma(1.0, 1.0), stats.gamma(1)),
    "narrow gamma": (lambda: dist.Gamma(1e6, 1.0), stats.gamma(1e6)),
    "beta": (lambda: dist.Beta(0.5, 3.0), stats.beta(0.5, 3)),
    "student": (lambda: dist.StudentT(3.0), stats.t(3)),
    "weibull": (lambda: dist.Weibull(2.0, 1.5), stats.weibull_min(1.5, scale=2)),
}
WHOLE = {
    "bernoulli": (lambda: dist.Bernoulli(0.2), stats.bernoulli(0.2)),
    "geometric": (lambda: dist.Geometric(0.3), stats.geom(0.3, loc=-1)),
    "categorical": (
        lambda: dist.Categorical(double([0.2, 0, 0.5, 0.3, 0])),
        stats.rv_discrete(values=([0, 2, 3], [0.2, 0.5, 0.3])),
    ),
    "negative binomial": (lambda: dist.NegativeBinomial(3.0, 0.8), stats.nbinom(3, 0.2)),
    **{f"poisson {r}": (lambda r=r: dist.Poisson(r), stats.poisson(r)) for r in (0.01, 9.9, 10.0, 1e9)},
    **{
        f"binomial {n} {p}": (lambda n=n, p=p: dist.Binomial(n, p), stats.binom(n, p))
        for n, p in ((5, 0.9), (20, 0.5), (1000, 0.005), (10**7, 0.7))
    },
}


@pytest.mark.parametrize("name", CONTINUOUS | WHOLE)
def test_native_draws_have_their_distribution(name):
    make, peer = (CONTINUOUS | WHOLE)[name]
    x = draws_of(lambda: make().sample((4,))).ravel()
    jitter = np.random.default_rng(0).random(len(x))
    quantiles = peer.cdf(x) - jitter * peer.pmf(x) if name in WHOLE else peer.cdf(x)
    assert stats.kstest(quantiles, "uniform").pvalue > LEVEL
    assert stats.binomtest(int((np.abs(quantiles - 0.5) > 0.499).sum()), len(x), 0.002).pvalue > LEVEL


def test_draws_are_independent_within_a_run_and_between_runs():
    x = draws_of(lambda: torch.cat([torch.randn(3), *(torch.randn(1) for _ in range(40))]))
    correlations = np.corrcoef(np.hstack([np.sign(x[1:]), np.abs(x[1:]), x[:-1]]).T) - np.eye(3 * 43)
    assert np.abs(correlations).max() < 5.5 / COUNT**0.5


def test_every_order_of_a_permutation_is_as_likely():
    counts = np.unique(draws_of(lambda: torch.randperm(4)), axis=0, return_counts=True)[1]
    assert len(counts) == 24
    assert stats.chisquare(counts).pvalue > LEVEL


def test_stratified_draws_have_one_in_each_stratum():
    x = draws_of(lambda: torch.randn(16, 2), 10, strata=16)
    assert (np.sort(np.floor(stats.norm.cdf(x) * 16), 1) == np.arange(16)[:, None]).all()


@pytest.mark.parametrize(
    ("draw", "slopes"),
    [
        (lambda a: dist.Gamma(a[0], a[1]).rsample() ** 2, [(2 * 0.7 + 1) / 9, -2 * 0.7 * 1.7 / 27]),
        (lambda a: dist.Beta(a[0], a[1]).rsample(), [3 / 3.7**2, -0.7 / 3.7**2]),
        (lambda a: a[0].detach() * a[1] + dist.Normal(a[0], 1.0).sample() + torch.randn(()) * a[0], [0, 0.7]),
    ],
    ids=["gamma", "beta", "cuts"],
)
def test_the_gradient_of_a_draw_has_the_mean_of_the_closed_form(draw, slopes):
    point = double([0.7, 3.0])
    with isolated():
        traced = TracedFunction(lambda a: {GRADIENT: draw(a)}, [point], "the test", differentiate=True)
        found = traced.each(COUNT, point.expand(COUNT, 2))[GRADIENT]
    assert traced.compiled
    errors = found.std(0) / COUNT**0.5
    assert ((found.mean(0) - double(slopes)).abs() <= 4 * errors + 1e-9).all()


def test_numpys_random_numbers_are_not_frozen(capsys):
    with isolated():
        found = TracedFunction(lambda: {"x": torch.randn(()) + np.random.normal()}, [], "this test").each(2000)["x"]
    assert "this test runs eagerly" in capsys.readouterr().err
    check_moments(found[None], 0, 2**0.5)


def test_an_impossible_probability_in_any_row_is_an_error():
    chances = double([[0.5], [1.5], [0.5]])
    with isolated():
        traced = TracedFunction(lambda p: {"x": torch.bernoulli(p)}, [chances[0]], "the test")
        check_close(traced.each(2, double([[0], [1]]))["x"], [[0], [1]])
        with pytest.raises(RuntimeError, match="p_in"):
            traced.each(3, chances)

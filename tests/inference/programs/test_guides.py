import math
from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.distributions import constraints
from pyro.infer import TraceEnum_ELBO, autoguide, config_enumerate
from scipy import special, stats
from torch import nn

import dubio
from dubio.core.isolation import isolated
from dubio.inference import SVI
from dubio.inference.programs.guides.elbo import Elbo
from dubio.inference.programs.program import Program
from dubio.inference.programs.sites import find_sites
from tests.checks import check_close, double

RNG = np.random.default_rng(0)
Y = torch.tensor(RNG.normal(2, 1, 20))
MEAN, SD = Y.sum().item() / 20.01, 20.01**-0.5
# In posterior sds: the last stage averages 1,280 or more gradients, and 4,000 draws add their own error.
ERROR = 4 * math.hypot(1280**-0.5, 4000**-0.5)


def positive(name, value):
    return pyro.param(name, torch.as_tensor(value), constraints.positive)


def check_gaussian(draws, mean, sd):
    draws = draws[0].numpy()
    check_close((draws.mean(0) - mean) / sd, 0, atol=ERROR)
    check_close(draws.std(0) / sd, 1, atol=ERROR)


def level(y, batch=None):
    mu = pyro.sample("mu", dist.Normal(0.0, 10.0))
    with pyro.plate("rows", len(y), subsample_size=batch) as rows:
        pyro.sample("y", dist.Normal(mu, 1.0), obs=y[rows])


def level_guide(y, batch=None):
    pyro.sample("mu", dist.Normal(pyro.param("loc", torch.tensor(0.0)), positive("scale", 1.0)))


def listed(model):
    guide = autoguide.AutoGuideList(model)
    guide.append(autoguide.AutoDiagonalNormal(model))
    return guide


GUIDES = {
    "function": lambda: level_guide,
    "class": lambda: autoguide.AutoNormal,
    "partial": lambda: partial(autoguide.AutoNormal, init_scale=0.5),
    "instance": lambda: autoguide.AutoNormal(level),
    "multivariate": lambda: autoguide.AutoMultivariateNormal(level),
    "low rank": lambda: autoguide.AutoLowRankMultivariateNormal,
    "list": lambda: listed(level),
    "messenger": lambda: autoguide.AutoNormalMessenger(level),
}


@pytest.mark.parametrize("name", GUIDES)
def test_each_form_of_guide_compiles_and_finds_a_conjugate_posterior(name):
    guide = GUIDES[name]()
    trace = dubio.sample(level, (Y,), method=SVI(guide=guide))
    assert trace.compiled
    check_gaussian(trace["mu"], MEAN, SD)
    evidence = stats.multivariate_normal(cov=100 + np.eye(20)).logpdf(Y)
    check_close(trace.statistics["elbo"][-1], evidence, atol=0.05)
    if isinstance(guide, autoguide.AutoGuide):
        assert not list(guide.parameters())
        with pyro.get_param_store().scope():
            assert guide(Y).keys() == {"mu"}


def test_the_eager_path_gives_the_same_posterior():
    check_gaussian(dubio.sample(level, (Y,), method=SVI(guide=level_guide, compile=False))["mu"], MEAN, SD)


@pytest.mark.parametrize("guide", [level_guide, autoguide.AutoNormal, "auto", "flow"])
def test_a_trained_guide_draws_what_the_trace_holds_and_survives_a_file(guide, tmp_path):
    (trace := dubio.sample(level, (Y,), method=SVI(guide=guide))).save(tmp_path / "trace")
    loaded = dubio.load(tmp_path / "trace", model=level, guide=None if isinstance(guide, str) else guide)
    for each in (trace, loaded):
        draws = double([poutine.trace(each.guide).get_trace(Y[:3]).nodes["mu"]["value"] for _ in range(30)])
        assert stats.kstest(draws, stats.norm(MEAN, SD).cdf).pvalue > 1e-4
    assert loaded.params.keys() == trace.params.keys()
    assert loaded.guide(Y).keys() == {"mu"}


def test_minibatches_and_a_common_scale_leave_the_posterior_as_it_is():
    trace = dubio.sample(level, (Y, 5), method=SVI(guide=level_guide, batch_size=5))
    assert trace.compiled
    check_gaussian(trace["mu"], MEAN, SD)
    scaled = dubio.sample(poutine.scale(level, 1e-3), (Y,), method=SVI(guide=poutine.scale(level_guide, 1e-3)))
    check_gaussian(scaled["mu"], MEAN, SD)
    check_close(scaled.loo().elpd, trace.loo().elpd, atol=0.5)


def test_a_full_rank_guide_finds_a_regression_on_a_raw_column():
    x = double(RNG.uniform(1990, 2020, 50))
    y, design = 30_000 + 400 * (x - 2000) + 500 * torch.tensor(RNG.normal(size=50)), torch.stack([x**0, x], 1)

    def program():
        pyro.sample(
            "y",
            dist.Normal(design @ pyro.sample("w", dist.Normal(0.0, 1e7).expand([2]).to_event(1)), 500.0).to_event(1),
            obs=y,
        )

    def guide():
        root = pyro.param("root", torch.eye(2), constraints.lower_cholesky)
        pyro.sample("w", dist.MultivariateNormal(pyro.param("loc", torch.zeros(2)), scale_tril=root))

    covariance = np.linalg.inv((design.T @ design).numpy() / 500**2 + np.eye(2) / 1e14)
    mean = covariance @ (design.T @ y).numpy() / 500**2
    check_gaussian(dubio.sample(program, method=SVI(guide=guide))["w"], mean, covariance.diagonal() ** 0.5)


def test_gamma_and_dirichlet_guides_reach_their_conjugate_posteriors():
    counts = double([3, 0, 9])

    def program():
        pyro.sample("kinds", dist.Multinomial(12, pyro.sample("shares", dist.Dirichlet(torch.ones(3)))), obs=counts)
        pyro.sample(
            "counts", dist.Poisson(pyro.sample("rate", dist.Gamma(2.0, 1.0))).expand([3]).to_event(1), obs=counts
        )

    def guide():
        pyro.sample("shares", dist.Dirichlet(positive("weights", torch.ones(3))))
        pyro.sample("rate", dist.Gamma(positive("shape", 1.0), positive("inverse scale", 1.0)))

    trace = dubio.sample(program, method=SVI(guide=guide))
    assert trace.compiled
    check_gaussian(trace["rate"], 14 / 4, 14**0.5 / 4)
    check_gaussian(trace["shares"], (peer := stats.dirichlet(counts.numpy() + 1)).mean(), peer.var() ** 0.5)


MIXED = double([-2.2, -0.3, 0.1, 0.4, 1.5, 2.8])
CHANCES = special.expit(math.log(0.3 / 0.7) + 2 * MIXED.numpy())


def mixture(y, batch=None, shifts=False):
    shift = pyro.sample("shift", dist.Normal(0.0, 0.3)) if shifts else 0
    with pyro.plate("rows", len(y), subsample_size=batch) as rows:
        z = pyro.sample("z", dist.Bernoulli(0.3))
        pyro.sample("y", dist.Normal(shift + 2 * z - 1, 1.0), obs=y[rows])


def assigning(y, batch=None):
    logits = pyro.param("logits", torch.zeros(len(y)))
    with pyro.plate("rows", len(y), subsample_size=batch) as rows:
        pyro.sample("z", dist.Bernoulli(logits=logits[rows]))


@pytest.mark.parametrize("batch", [None, 3])
@pytest.mark.parametrize("guide", [assigning, config_enumerate(assigning)], ids=["score function", "enumerated"])
def test_a_discrete_guide_learns_each_rows_posterior(guide, batch):
    trace = dubio.sample(mixture, (MIXED, batch), method=SVI(guide=guide, batch_size=batch))
    assert trace.compiled
    check_close(trace.params["logits"].sigmoid(), CHANCES, atol=0.01)


def test_a_count_with_no_reparameterised_draw_finds_its_posterior():
    def program():
        pyro.sample("seen", dist.Binomial(pyro.sample("missed", dist.Poisson(6.0)) + 0.0, 0.4), obs=torch.tensor(0.0))

    trace = dubio.sample(program, method=SVI(guide=lambda: pyro.sample("missed", dist.Poisson(positive("rate", 1.0)))))
    check_close(trace.params["rate"], 6 * 0.6, 0.02)


def shift_guide(y, batch=None, shifts=True):
    pyro.sample("shift", dist.Normal(pyro.param("loc", torch.tensor(0.0)), positive("scale", 1.0)))


@pytest.mark.parametrize("guide", [shift_guide, autoguide.AutoNormal])
@pytest.mark.parametrize("batch", [None, 2])
def test_sites_that_a_guide_leaves_out_are_summed_out(guide, batch):
    grid = np.linspace(-2, 2, 2001)[:, None]
    low, high = 0.7 * stats.norm(grid - 1).pdf(MIXED), 0.3 * stats.norm(grid + 1).pdf(MIXED)
    weights = stats.norm(0, 0.3).pdf(grid[:, 0]) * (low + high).prod(1)
    mean = np.average(grid[:, 0], weights=weights)
    trace = dubio.sample(mixture, (MIXED, batch, True), method=SVI(guide=guide, batch_size=batch))
    assert trace.compiled
    check_gaussian(trace["shift"], mean, np.average((grid[:, 0] - mean) ** 2, weights=weights) ** 0.5)
    check_close(trace["z"][0].mean(0), np.average(high / (low + high), 0, weights), atol=4 * 0.5 / 4000**0.5 + 0.01)


def test_an_estimate_with_scales_and_enumeration_is_pyros():
    def point(y, *_):
        pyro.sample("shift", dist.Delta(pyro.param("loc", torch.tensor(0.2))))

    model = poutine.scale(config_enumerate(mixture), 0.25)
    with isolated():
        program = Program(model, (MIXED, None, True), None)
        ours = Elbo(program, find_sites(program), program.with_function(point)).estimate({})["elbo"]
        check_close(ours.item(), -TraceEnum_ELBO(max_plate_nesting=1).loss(model, point, MIXED, None, True))


def test_an_amortised_guide_learns_the_exact_encoder_and_serves_new_rows():
    encoder, y = nn.Linear(1, 2), torch.tensor(RNG.normal(0, 5**0.5, 300), dtype=torch.float32)

    def program(y):
        with pyro.plate("rows", len(y)) as rows:
            pyro.sample("y", dist.Normal(2 * pyro.sample("z", dist.Normal(0.0, 1.0)), 1.0), obs=y[rows])

    def guide(y):
        pyro.module("encoder", encoder)
        with pyro.plate("rows", len(y), subsample_size=min(len(y), 50)) as rows:
            loc, log_scale = encoder(y[rows, None]).T
            pyro.sample("z", dist.Normal(loc, log_scale.exp()))

    trace = dubio.sample(program, (y,), method=SVI(guide=guide, batch_size=50))
    assert trace.compiled
    check_close(trace.params["encoder$$$weight"][:, 0], [0.4, 0], atol=0.01)
    new = torch.tensor([-5.0, 10.0])
    check_gaussian(trace.predictive((new,))["z"], np.array([-2, 4]), 0.2**0.5)
    assert trace.guide(new)["z"].shape == (2,)


def chained():
    pyro.sample("b", dist.Normal(pyro.sample("a", dist.Normal(0.0, 1.0)), 0.1))


def independent():
    for name in "ab":
        pyro.sample(name, dist.Normal(pyro.param(f"{name}_loc", torch.tensor(0.0)), positive(f"{name}_scale", 1.0)))


@pytest.mark.parametrize("guide", [independent, autoguide.AutoNormal, "mean_field"])
def test_any_guide_that_leaves_out_correlations_warns(guide):
    with pytest.warns(dubio.ConvergenceWarning, match=r"its sds for a, b are up to (9|10)\.\d times too small"):
        dubio.sample(chained, method=SVI(guide=guide))


def funnel():
    scale = pyro.sample("v", dist.Normal(0.0, 3.0)).div(2).exp()
    pyro.sample("x", dist.Normal(0.0, scale).expand([4]).to_event(1))


def banana():
    pyro.sample("x", dist.Normal(pyro.sample("v", dist.Normal(0.0, 3.0)) ** 2 / 3, 0.5))


@pytest.mark.parametrize("program", [funnel, banana])
def test_a_flow_finds_what_a_gaussian_misses(program):
    flow = dubio.sample(program, method=SVI(guide="flow"))
    assert flow.compiled
    # The evidence is 1, so minus the ELBO is the KL divergence. The best Gaussians are over 1 nat away.
    assert abs(flow.statistics["elbo"][-1]) < 0.1
    check_close(flow["v"].std(), 3, 0.1)


@pytest.mark.parametrize(
    ("guide", "message"),
    [
        (lambda y: pyro.param("unused", torch.zeros(1)), "the guide has no site 'mu'"),
        (lambda y: pyro.sample("mu", dist.Normal(0.0, 1.0)), "no parameters to learn"),
        (lambda y: pyro.sample("mu", dist.Normal(pyro.param("m", torch.zeros(20)), 1.0)), r"but \(20,\) in the guide"),
    ],
)
def test_a_guide_that_does_not_match_is_refused(guide, message):
    with pytest.raises(dubio.InputError, match=message):
        dubio.sample(level, (Y,), method=SVI(guide=guide))


def test_a_guide_that_strays_outside_a_support_warns():
    with pytest.warns(dubio.ConvergenceWarning, match="where the program is undefined"):
        dubio.sample(
            lambda y: pyro.sample("mu", dist.Exponential(1.0)), (Y,), method=SVI(guide=level_guide, steps=5000)
        )


def test_a_guide_that_runs_out_of_steps_warns():
    with pytest.warns(dubio.ConvergenceWarning, match="still rising"):
        dubio.sample(level, (Y,), method=SVI(guide=level_guide, steps=100))


def test_an_autoguides_own_methods_have_the_learned_values():
    median = dubio.sample(level, (Y,), method=SVI(guide=autoguide.AutoNormal)).guide.median()
    check_close(median["mu"], MEAN, atol=ERROR * SD)


def test_laplaces_autoguide_is_not_passed_off_as_a_posterior():
    with pytest.warns(dubio.ConvergenceWarning, match=r"use inference\.Laplace"):
        dubio.sample(level, (Y,), method=SVI(guide=autoguide.AutoLaplaceApproximation))


@pytest.mark.parametrize("fixed", [{"loc": MEAN + SD}, {"scale": 2 * SD}], ids=["off centre", "too wide"])
def test_a_guide_that_cannot_reach_the_posterior_warns(fixed):
    def guide(y):
        free = {"loc": pyro.param("loc", torch.tensor(0.0)), "scale": positive("scale", 1.0)}
        pyro.sample("mu", dist.Normal(**free | fixed))

    with pytest.warns(dubio.ConvergenceWarning, match="too wide or off centre for mu"):
        dubio.sample(level, (Y,), method=SVI(guide=guide))

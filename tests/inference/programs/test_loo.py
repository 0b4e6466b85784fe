"""Each form has one continuous parameter, so that every refit without one observation is a sum over a fine grid."""

import itertools
from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from scipy import optimize, special, stats

import dubio
from dubio.inference import MAP, Gibbs, compare
from tests.checks import check_close, double

Y = double([1.3, 0.2, 1.9, 0.8, -0.4, 1.1, 2.4, 0.6, 1.5, 0.9])
X, SHOWN, WEIGHTS = torch.linspace(-1, 1, 10).double(), torch.arange(10) % 4 != 1, torch.linspace(0.5, 2, 10).double()
LIMIT, GRID = 1.4, np.linspace(-6, 8, 2801)[:, None]
CENSORED, NORMAL = Y > LIMIT, stats.norm(GRID).logpdf(Y)
KERNEL = 0.5 * torch.exp(-((X - X[:, None]) ** 2)) + torch.eye(10).double()


def with_mean(observe):
    return lambda: observe(pyro.sample("mu", dist.Normal(0.0, 2.0)))


def in_plate(observe, size=10):
    def plated(mu):
        with pyro.plate("rows", size):
            observe(mu)

    return with_mean(plated)


def usual(mu, y=Y):
    pyro.sample("y", dist.Normal(mu, 1.0), obs=y)


def tail(mu):
    return torch.special.log_ndtr(mu - LIMIT)


def censored_by_mask(mu):
    with poutine.mask(mask=~CENSORED):
        usual(mu)
    pyro.factor("censored", tail(mu) * CENSORED)


def censored_apart(mu):
    with pyro.plate("seen", int((~CENSORED).sum())):
        usual(mu, Y[~CENSORED])
    with pyro.plate("unseen", int(CENSORED.sum())):
        pyro.factor("censored", tail(mu))


def truncated(mu):
    usual(mu)
    pyro.factor("normaliser", -torch.special.log_ndtr(mu + 1))


def mixed(mu):
    usual(mu * pyro.sample("z", dist.Bernoulli(0.7)))


def far_apart(mu):
    z = pyro.sample("z", dist.Bernoulli(0.7))
    pyro.sample("y", dist.Normal(mu + 100 * z, 1.0), obs=Y + 100 * SHOWN)


def zero_inflated(mu):
    z = pyro.sample("z", dist.Bernoulli(0.7))
    pyro.sample("y", dist.Poisson(mu.exp() * z + 1e-300), obs=Y.round().abs())


def switching(mu):
    point = pyro.sample("point", dist.Categorical(torch.ones(10)))
    with pyro.plate("rows", 10):
        usual(mu * (torch.arange(10) >= point))


def markov(mu):
    state = torch.tensor(0.0)
    for t in pyro.markov(range(6)):
        state = pyro.sample(f"state_{t}", dist.Bernoulli(0.2 + 0.6 * state))
        pyro.sample(f"y_{t}", dist.Normal(mu * state, 1.0), obs=Y[t])


def independent(terms):
    """From the rows that are kept to the log likelihood on the grid."""
    return terms.shape[1], lambda kept: terms[:, kept].sum(1)


def summed_over(states, log_priors):
    terms = stats.norm(GRID[..., None] * states).logpdf(Y[: states.shape[1]])
    return states.shape[1], lambda kept: special.logsumexp(terms[..., kept].sum(-1) + log_priors, 1)


PATHS = np.array(list(itertools.product([0, 1], repeat=6)))
TAILS, COUNTS = stats.norm(GRID).logsf(LIMIT), Y.round().abs().numpy()
FORMS = {
    "usual": (in_plate(usual), lambda: independent(NORMAL)),
    "no plate": (with_mean(usual), lambda: independent(NORMAL)),
    "one event": (
        with_mean(lambda mu: pyro.sample("y", dist.Normal(mu, 1.0).expand([10]).to_event(1), obs=Y)),
        lambda: independent(NORMAL),
    ),
    "residual": (in_plate(lambda mu: pyro.sample("y", dist.Normal(0.0, 1.0), obs=Y - mu)), lambda: independent(NORMAL)),
    "factor": (in_plate(lambda mu: pyro.factor("y", dist.Normal(mu, 1.0).log_prob(Y))), lambda: independent(NORMAL)),
    "mask": (in_plate(poutine.mask(usual, SHOWN)), lambda: independent(NORMAL[:, SHOWN])),
    "blanks": (
        in_plate(lambda mu: pyro.sample("y", dist.Normal(mu, 1.0).mask(SHOWN), obs=Y.where(SHOWN, torch.nan))),
        lambda: independent(NORMAL[:, SHOWN]),
    ),
    "obs_mask": (
        in_plate(lambda mu: pyro.sample("y", dist.Normal(mu, 1.0), obs=Y, obs_mask=SHOWN)),
        lambda: independent(NORMAL[:, SHOWN]),
    ),
    "scale": (in_plate(poutine.scale(usual, WEIGHTS)), lambda: independent(NORMAL * WEIGHTS.numpy())),
    "censored by mask": (in_plate(censored_by_mask), lambda: independent(np.where(CENSORED, TAILS, NORMAL))),
    "censored apart": (
        with_mean(censored_apart),
        lambda: independent(np.hstack([NORMAL[:, ~CENSORED], TAILS.repeat(3, 1)])),
    ),
    "truncated": (in_plate(truncated), lambda: independent(NORMAL - stats.norm(GRID).logsf(-1))),
    "mixture": (
        in_plate(mixed),
        lambda: independent(np.logaddexp(np.log(0.7) + NORMAL, np.log(0.3) + stats.norm.logpdf(Y))),
    ),
    "far apart": (in_plate(far_apart), lambda: independent(NORMAL + np.log(np.where(SHOWN, 0.7, 0.3)))),
    "zero inflated": (
        in_plate(zero_inflated),
        lambda: independent(np.log(0.7 * stats.poisson(np.exp(GRID)).pmf(COUNTS) + 0.3 * (COUNTS == 0) + 1e-300)),
    ),
    "switch point": (with_mean(switching), lambda: summed_over(np.triu(np.ones((10, 10))), 0)),
    "markov": (
        with_mean(markov),
        lambda: summed_over(
            PATHS, stats.bernoulli(0.2 + 0.6 * np.c_[0 * PATHS[:, 0], PATHS[:, :-1]]).logpmf(PATHS).sum(1)
        ),
    ),
    "correlated": (
        with_mean(lambda mu: pyro.sample("y", dist.MultivariateNormal(mu.expand(10), KERNEL), obs=Y)),
        lambda: (10, lambda kept: stats.multivariate_normal(cov=KERNEL[kept][:, kept]).logpdf(Y.numpy()[kept] - GRID)),
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_loo_agrees_with_exact_refits(form, capsys):
    program, exact = FORMS[form]
    (count, log_likelihood), prior = exact(), stats.norm(0, 2).logpdf(GRID[:, 0])
    trace = dubio.sample(program, method=dubio.inference.NUTS(draws=4000))
    loo, ess = trace.loo(), trace.summary(["mu"])["ess_bulk"].item()
    assert "eagerly" not in capsys.readouterr().err
    assert loo.pointwise.shape == (count,)
    posterior = special.softmax(prior + (whole := log_likelihood(np.ones(count, bool))))
    for row in range(count):
        weights = np.exp(log_likelihood(np.arange(count) != row) - whole, where=posterior > 1e-100, out=0 * whole)
        mean = posterior @ weights
        error = np.sqrt(posterior @ (weights / mean - 1) ** 2 / ess)
        assert abs(loo.pointwise[row] + np.log(mean)) < 4.5 * error + 1e-6
    check_close(loo.elpd, loo.pointwise.sum())


def test_draws_of_discrete_sites_are_scored_as_they_are_under_gibbs():
    exact = dubio.sample(in_plate(mixed)).loo()
    found = dubio.sample(in_plate(mixed), method=Gibbs(draws=4000)).loo()
    check_close(found.elpd, exact.elpd, atol=0.3)


def test_a_term_that_cannot_be_split_counts_and_is_named():
    def program(mu):
        with pyro.plate("rows", 10):
            usual(mu)
        pyro.factor("pull", -(mu**2) / 20)

    trace = dubio.sample(with_mean(program))
    with pytest.warns(dubio.ConvergenceWarning, match="'pull' cannot be split by row"):
        assert trace.loo().observations[-2:] == ("y[9]", "pull")
    assert len(trace.loo(sites=["y"]).pointwise) == 10


def test_an_outlier_that_moves_the_posterior_is_named():
    trace = dubio.sample(in_plate(lambda mu: pyro.sample("y", dist.Normal(mu, 1.0 / (1 + 30 * (X == 1))), obs=Y)))
    with pytest.warns(dubio.ConvergenceWarning, match=r"unreliable for 1 of 10 observations \(y\[9\]\)"):
        trace.loo()


def test_compare_ranks_by_all_rows_and_weighs_by_stacking():
    traces = {
        "wide": dubio.sample(in_plate(lambda mu: pyro.sample("y", dist.Normal(mu, 1.2), obs=Y))),
        "narrow": dubio.sample(in_plate(lambda mu: pyro.sample("y", dist.Normal(0.0 * mu + 1, 0.5), obs=Y))),
        "residual": dubio.sample(in_plate(lambda mu: pyro.sample("y", dist.Normal(0.0, 9.0), obs=Y - mu))),
    }
    table, scores = compare(traces), {name: trace.loo().pointwise.numpy() for name, trace in traces.items()}
    assert list(table.index) == ["wide", "narrow", "residual"]
    check_close(scores["narrow"], stats.norm(1, 0.5).logpdf(Y), atol=1e-6)
    gaps = scores["wide"] - scores["narrow"]
    check_close(table.loc["narrow", ["difference", "difference_se"]], [gaps.sum(), (10 * gaps.var()) ** 0.5])
    best = optimize.minimize_scalar(lambda w: -np.log(w * np.exp(gaps) + 1 - w).sum(), bounds=(0, 1)).x
    check_close(table["weight"], [best, 1 - best, 0], atol=0.01)


def test_rows_that_a_factor_censors_count_in_a_comparison():
    """The narrow model fits the rows that were seen better, and leaves no room for those beyond the limit."""

    def observe(sd, mu):
        with poutine.mask(mask=~CENSORED):
            pyro.sample("y", dist.Normal(0.7 + 0 * mu, sd), obs=Y)
        pyro.factor("censored", torch.special.log_ndtr((0.7 + 0 * mu - 2.5) / sd) * CENSORED)

    sds = {"narrow": 0.5, "wide": 1.5}
    seen = {name: stats.norm(0.7, sd).logpdf(Y[~CENSORED]).sum() for name, sd in sds.items()}
    whole = {name: seen[name] + 3 * stats.norm(0.7, sd).logsf(2.5) for name, sd in sds.items()}
    table = compare({name: dubio.sample(in_plate(partial(observe, sd))) for name, sd in sds.items()})
    assert seen["narrow"] > seen["wide"]
    assert list(table.index) == ["wide", "narrow"]
    check_close(table["elpd"], [whole["wide"], whole["narrow"]], atol=1e-4)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (poutine.mask(usual, SHOWN), "one has (7|10) and the other (7|10)"),
        (lambda mu: usual(mu, Y / 2), "transformed target"),
        (lambda mu: usual(mu, Y.flip(0)), "in one order"),
    ],
)
def test_models_of_different_observations_are_refused(other, message):
    with pytest.raises(dubio.InputError, match=message):
        compare({"one": dubio.sample(in_plate(usual)), "other": dubio.sample(in_plate(other))})


def test_a_single_draw_cannot_be_cross_validated():
    with pytest.raises(dubio.InputError, match="needs at least 100 posterior draws"):
        dubio.sample(in_plate(usual), method=MAP()).loo()

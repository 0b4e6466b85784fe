"""Every method on one conjugate problem, then the identities that set each apart."""

import math
import signal
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.distributions import constraints
from pyro.infer import autoguide
from scipy import stats

import dubio
from dubio import inference
from dubio.core.isolation import isolated
from dubio.experiments.examples import eight_schools
from dubio.inference import MALA, MAP, NUTS, SGLD, SVI, Gibbs, Laplace, MetropolisHastings, MomentMatching
from dubio.inference.approximations.svi_loop import natural_gradient_steps
from dubio.inference.programs.approximation import RunningMoments
from dubio.inference.programs.minibatches import prepare_minibatches
from dubio.inference.programs.program import Program
from dubio.inference.programs.sites import find_sites
from tests.checks import check_close, check_moments, double

RNG = np.random.default_rng(0)
X = RNG.normal(size=(300, 3)) @ [[1, 0.6, 0], [0, 1, 3], [0, 0, 10]]
Y = X @ [1, -2, 0.1] + RNG.normal(size=300)
PRECISION = X.T @ X + np.eye(3) / 4
COVARIANCE = np.linalg.inv(PRECISION)
MEAN, SD = COVARIANCE @ X.T @ Y, np.sqrt(np.diag(COVARIANCE))
SIGMA, EFFECTS = np.array([15, 10, 16, 11, 9, 11, 10, 18.0]), np.array([28, 8, -3, 7, -1, 1, 18, 12.0])


def conjugate(x, y, subsample_size=None):
    w = pyro.sample("w", dist.Normal(torch.zeros(3), 2.0).to_event(1))
    with pyro.plate("rows", len(x), subsample_size=subsample_size) as rows:
        pyro.sample("y", dist.Normal(x[rows] @ w, 1.0), obs=y[rows])


def single(fn):
    return lambda: pyro.sample("x", fn())


standard_normal = single(partial(dist.Normal, 0.0, 1.0))


def label(value):
    changed = {k: v for k, v in vars(value).items() if v != vars(type(value)())[k]} if hasattr(value, "kind") else None
    return None if changed is None else f"{value.kind}({','.join(changed)})"


@pytest.mark.parametrize(
    "method",
    [
        *(NUTS(mass=mass) for mass in ("auto", "diagonal", "dense", "low_rank")),
        NUTS(compile=False, chains=2, warmup=100, draws=1200),
        MetropolisHastings(),
        MALA(),
        MALA(persistent=False),
        Gibbs(draws=10_000),
        Gibbs(scan="random", draws=20_000),
        SGLD(draws=2500),
        SGLD(batch_size=50, draws=2500),
    ],
    ids=label,
)
def test_samplers_recover_a_conjugate_posterior(method):
    trace = dubio.sample(conjugate, (X, Y), method=method)
    assert trace["w"].shape == (method.chains, method.draws, 3)
    assert trace.compiled == method.compile
    check_moments(trace["w"], MEAN, SD)


@pytest.mark.parametrize(
    ("method", "subsample_size", "tolerance"),
    [
        (Laplace(), None, 1e-6),
        (Laplace(compile=False), None, 1e-6),
        (SVI(), None, 1e-6),
        # From here on the tolerance is twice the stopping rule's, or 4 standard errors of the chains underneath.
        (SVI(guide="low_rank", rank=2), None, 0.08),
        (SVI(batch_size=40), None, 0.08),
        (SVI(), 40, 0.08),
        (MomentMatching(), None, 4 / 3000**0.5),
        (SGLD(keep="gaussian"), 40, 4 / 600**0.5),
    ],
    ids=label,
)
def test_gaussian_approximations_recover_a_conjugate_posterior(method, subsample_size, tolerance):
    trace = dubio.sample(conjugate, (X, Y, subsample_size), method=method)
    (draws,) = trace["w"].numpy()
    check_close((draws.mean(0) - MEAN) / SD, 0, atol=tolerance)
    check_close(draws.std(0), SD, rtol=tolerance)
    check_close(np.corrcoef(draws.T), COVARIANCE / np.outer(SD, SD), atol=tolerance)


def test_reverse_kl_gives_conditional_variances_and_says_so_and_forward_kl_marginal_ones():
    covariance = double([[1, 1.8], [1.8, 4]])
    program = single(lambda: dist.MultivariateNormal(torch.zeros(2), covariance))
    with pytest.warns(dubio.ConvergenceWarning, match="2.3 times too small"):
        reverse = dubio.sample(program, method=SVI(guide="mean_field", tolerance=0.01))
    check_close(reverse["x"][0].std(0), covariance.inverse().diag().rsqrt(), rtol=0.02)
    forward = dubio.sample(program, method=MomentMatching(covariance="diagonal"))
    check_close(forward["x"][0].std(0), [1, 2], rtol=4 / (2 * 1500) ** 0.5)
    check_close(forward["x"][0].T.corrcoef()[0, 1], 0, atol=1e-9)


def test_the_elbo_of_a_full_rank_guide_reaches_the_evidence():
    statistics = dubio.sample(conjugate, (X, Y), method=SVI()).statistics
    evidence = stats.multivariate_normal(cov=4 * X @ X.T + np.eye(300)).logpdf(Y)
    # A step's estimate has the variance of half a chi-square with 3 degrees; the last stage has over half the steps.
    assert abs(statistics["elbo"][-1] - evidence) < 4 * (1.5 / (statistics["steps"] / 2)) ** 0.5


def test_the_elbo_of_a_mean_field_guide_falls_short_by_its_divergence():
    # The evidence is 1, and the best independent Gaussians are -log(1 - rho^2) / 2 from the pair.
    program = single(lambda: dist.MultivariateNormal(torch.zeros(2), double([[1, 0.6], [0.6, 1]])))
    statistics = dubio.sample(program, method=SVI(guide="mean_field", tolerance=0.005)).statistics
    # A step's estimate has a variance of 1 + rho^2, and the last stage has over a quarter of the steps.
    assert abs(statistics["elbo"][-1] - math.log(0.64) / 2) < 4 * (1.36 / (statistics["steps"] / 4)) ** 0.5 < 0.1


def test_the_reparameterised_gradient_of_a_square_is_twice_the_mean_and_twice_the_sd():
    def square():
        pyro.factor("f", -(pyro.sample("x", dist.ImproperUniform(constraints.real, (), ())) ** 2))

    rng, rate, steps, (mean, sd) = np.random.default_rng(0), 1e-10, 100_000, (1.5, 2.0)
    with isolated():
        program = Program(square, (), None)
        setup = prepare_minibatches(program, find_sites(program), None, rng, True)
    guide = np.array([mean]), np.array([sd]), np.zeros((0, 1))
    natural_gradient_steps(
        setup.full.handle(), setup.anchor, 0, guide, rate, steps, rng, setup.full.stop, np.zeros(1, np.int64)
    )
    # Steps are the gradient times the variance, and the entropy adds 1 / sd. A squared normal has a variance of 2.
    by_mean, by_sd = (np.r_[guide[:2]] - [mean, sd]) / (rate * steps * sd**2)
    check_close(-by_mean, 2 * mean, 1e-3)
    check_close(1 / sd - by_sd, 2 * sd, 4 * (2 / steps) ** 0.5)


def test_svi_reaches_the_best_gaussian_where_that_is_not_the_laplace_one():
    # For log x under Gamma(a, 1), the ELBO peaks at variance 1 / a and mean log(a) - 1 / (2 a).
    logs = dubio.sample(single(partial(dist.Gamma, 2.0, 1.0)), method=SVI(tolerance=0.01))["x"].log()
    check_close([logs.mean(), logs.std()], [math.log(2) - 0.25, 0.5**0.5], atol=0.02)


def test_svi_that_runs_out_of_steps_warns():
    with pytest.warns(dubio.ConvergenceWarning, match="still changing"):
        dubio.sample(eight_schools, (SIGMA, EFFECTS), method=SVI(steps=100))


def shifted(slope):
    pyro.sample("y", dist.Normal(pyro.sample("x", dist.Normal(0.0, 1.0)), 1.0), obs=torch.tensor(2.0 * slope))


def own_guide(slope):
    scale = pyro.param("scale", torch.tensor(1.0), constraint=constraints.positive)
    pyro.sample("x", dist.Normal(pyro.param("loc", torch.tensor(0.0)), scale))


ENCODER = torch.nn.Linear(1, 2)
ENCODER.load_state_dict({"weight": torch.zeros(2, 1), "bias": torch.zeros(2)})


def amortised_guide(slope):
    loc, log_scale = pyro.module("encoder", ENCODER)(torch.ones(1))
    pyro.sample("x", dist.Normal(loc, log_scale.exp()))


@pytest.mark.parametrize("guide", [own_guide, autoguide.AutoNormal, amortised_guide], ids=lambda guide: guide.__name__)
def test_a_users_guide_is_fitted_apart_from_other_fits(guide):
    with pyro.get_param_store().scope():
        for slope in (3, -3):
            draws = dubio.sample(shifted, (slope,), method=SVI(guide=guide))["x"]
            # Adam's last rate leaves the parameters wandering by about sqrt(rate / 2) = 0.04.
            check_close([draws.mean(), draws.std()], [slope, 0.5**0.5], atol=4 * 0.04)
        assert not pyro.get_param_store().keys()


def test_map_learns_pyro_params():
    def program():
        x = pyro.sample("x", dist.Normal(pyro.param("centre", torch.tensor(0.0)), 1.0))
        pyro.sample("y", dist.Normal(x, 1.0), obs=torch.tensor(3.0))

    trace = dubio.sample(program, method=MAP())
    check_close([trace["x"].item(), trace["centre"].item()], [3, 3], atol=1e-3)


def test_predictions_use_the_learned_pyro_params():
    def program():
        pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(pyro.param("centre", torch.tensor(0.0)), 0.01), obs=torch.tensor(3.0))

    check_close(dubio.sample(program, method=MAP()).predictive()["y"], [[3]], atol=0.04)


def test_map_is_the_mode_as_written_and_laplace_the_unconstrained_one():
    check_close(dubio.sample(single(partial(dist.Gamma, 3.0, 1.0)), method=MAP())["x"], [[2.0]], 1e-6)
    logits = dubio.sample(single(partial(dist.Beta, 8.0, 5.0)), method=Laplace())["x"].logit()
    check_close([logits.mean(), logits.var(correction=0)], [math.log(8 / 5), 1 / 8 + 1 / 5], 1e-6)


def sum_of_two(prior):
    pyro.sample("c", dist.Normal(0.0, 1.0))
    pyro.sample("y", dist.Normal(pyro.sample("a", prior) + pyro.sample("b", prior), 1.0), obs=torch.tensor(0.0))


def test_laplace_finds_correlations_and_names_what_is_undetermined():
    trace = dubio.sample(sum_of_two, (dist.Normal(0.0, 1.0),), method=Laplace())
    check_close(torch.cat([trace["a"], trace["b"]]).cov(correction=0), [[2 / 3, -1 / 3], [-1 / 3, 2 / 3]], 1e-6)
    with pytest.raises(dubio.InputError, match="of a, b, so"):
        dubio.sample(sum_of_two, (dist.ImproperUniform(constraints.real, (), ()),), method=Laplace())


def centred_schools():
    mu, tau = pyro.sample("mu", dist.Normal(0.0, 5.0)), pyro.sample("tau", dist.HalfCauchy(5.0))
    with pyro.plate("schools", 8):
        pyro.sample("y", dist.Normal(pyro.sample("theta", dist.Normal(mu, tau)), double(SIGMA)), obs=double(EFFECTS))


@pytest.mark.parametrize("seed", range(5))
def test_the_centred_eight_schools_warn(seed):
    with pytest.warns(dubio.ConvergenceWarning, match="do not trust"):
        assert dubio.sample(centred_schools, seed=seed).problems


def test_separate_modes_and_an_improper_posterior_warn():
    mixture = single(
        lambda: dist.MixtureSameFamily(dist.Categorical(torch.ones(2)), dist.Normal(double([-1, 1]), 0.01))
    )
    with pytest.warns(dubio.ConvergenceWarning, match="chains disagree about x"):
        dubio.sample(mixture, method=NUTS(chains=12))
    with pytest.warns(dubio.ConvergenceWarning, match="do not trust"):
        dubio.sample(sum_of_two, (dist.ImproperUniform(constraints.real, (), ()),))


def test_eight_schools_match_quadrature():
    # Given tau everything is Gaussian, which leaves one dimension to integrate.
    tau = np.exp(np.linspace(-10, 7, 2000))[:, None]
    variances = SIGMA**2 + tau**2
    precision = 1 / 25 + (1 / variances).sum(1)
    mu = (EFFECTS / variances).sum(1) / precision
    evidence = -0.5 * (
        np.log(variances).sum(1) + np.log(precision) + (EFFECTS**2 / variances).sum(1) - mu**2 * precision
    )
    mass = np.exp(evidence) * tau[:, 0] / (25 + tau[:, 0] ** 2)
    mass /= mass.sum()
    trace = dubio.sample(eight_schools, (SIGMA, EFFECTS), method=NUTS(draws=10_000))
    assert trace.compiled
    check_moments(trace["mu"], mass @ mu, np.sqrt(mass @ (mu**2 + 1 / precision) - (mass @ mu) ** 2))
    check_moments(trace["tau"], mass @ tau[:, 0])
    check_moments(trace["theta"], mass @ ((tau**2 * EFFECTS + SIGMA**2 * mu[:, None]) / variances))


@pytest.mark.parametrize(
    "method", [NUTS(draws=50_000), MALA(draws=20_000), MetropolisHastings(draws=20_000)], ids=label
)
def test_long_chains_have_the_exact_quantiles_of_a_skewed_target(method):
    draws = dubio.sample(single(lambda: dist.Gamma(double([0.7, 5]), 1.0).to_event(1)), method=method)["x"].numpy()
    for level in (0.02, 0.5, 0.98):
        check_moments(draws < stats.gamma([0.7, 5]).ppf(level), level)


def test_chains_differ_and_do_not_depend_on_the_number_of_threads():
    def local():
        pyro.sample("x", dist.Normal(0.0, 1.0))

    before, runs = torch.get_num_threads(), []
    for threads in (1, 4):
        torch.set_num_threads(threads)
        runs.append(dubio.sample(local, seed=2**40)["x"])
    torch.set_num_threads(before)
    assert torch.equal(*runs)
    assert len(runs[0][:, 0].unique()) == 4


@pytest.mark.parametrize("compile", [True, False])
def test_ctrl_c_stops_a_run_that_would_take_hours(compile):
    script = f"""
import signal, pyro, torch, dubio
signal.signal(signal.SIGINT, signal.default_int_handler)
def program(): pyro.sample("x", pyro.distributions.Normal(0.0, 1.0))
dubio.sample(program, method=dubio.inference.MALA())
print(flush=True)
try:
    dubio.sample(program, method=dubio.inference.MALA(thin=10**9, compile={compile}))
except KeyboardInterrupt:
    print("stopped", torch.get_default_dtype())
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True) as process:
        try:
            process.stdout.readline()
            time.sleep(1)
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=60)[0] == "stopped torch.float32\n"
        finally:
            process.kill()


def test_a_random_walk_recovers_very_different_scales():
    program = single(lambda: dist.Normal(0.0, double([0.01, 100])).to_event(1))
    check_moments(dubio.sample(program, method=MetropolisHastings())["x"], 0, [0.01, 100])


def test_a_fixed_random_walk_accepts_at_the_known_rate():
    trace = dubio.sample(standard_normal, method=MetropolisHastings(step=1.5, thin=1, draws=5000))
    check_moments(trace.statistics["acceptance_rate"], 2 / math.pi * math.atan(2 / 1.5))
    check_moments(trace["x"].diff() != 0, 2 / math.pi * math.atan(2 / 1.5))


def test_an_asymmetric_proposal_is_corrected_for():
    method = MetropolisHastings(
        proposal=lambda state: {"x": dist.LogNormal(state["x"].log() + 0.3, 1.0)}, chains=2, warmup=50, draws=5000
    )
    check_moments(dubio.sample(single(partial(dist.Gamma, 3.0, 1.0)), method=method)["x"], 3, 3**0.5)


def flows(states, count):
    """`[chains, steps, i, j]`: 1 for a move from i to j, and -1 for one from j to i."""
    seen = np.eye(count)[np.asarray(states, int)]
    moves = seen[:, :-1, :, None] * seen[:, 1:, None]
    return moves - moves.swapaxes(2, 3)


def test_metropolis_hastings_balances_a_biased_cycle_however_the_target_is_scaled():
    def program(scale):
        pyro.sample("x", dist.Categorical(double([0.5, 0.3, 0.2])))
        pyro.factor("scale", double(scale).log())

    def onwards(state):
        return {"x": dist.Categorical(double([0, 0.8, 0.2]).roll(int(state["x"])))}

    method = MetropolisHastings(proposal=onwards, chains=1, warmup=10, draws=5000)
    states = dubio.sample(program, (1,), method=method)["x"]
    with pytest.warns(dubio.ConvergenceWarning, match="worth only"):
        assert torch.equal(dubio.sample(program, (1e6,), method=replace(method, draws=60))["x"], states[:, :60])
    check_moments(flows(states, 3)[..., [0, 1, 2], [1, 2, 0]], 0)
    check_moments(np.eye(3)[states.long()], [0.5, 0.3, 0.2])


def ring():
    x = pyro.sample("x", dist.ImproperUniform(constraints.real, (), (2,)))
    pyro.factor("ring", dist.Normal(1.0, 0.04).log_prob(x.square().sum()))


def test_persistent_momentum_moves_farther_along_a_narrow_curved_posterior_and_is_still_exact():
    x = dubio.sample(ring, method=MALA(thin=100, draws=5000))["x"]
    check_moments(x.square().sum(-1), 1, 0.04)  # area is uniform in the squared radius
    check_moments(x, 0, 0.5**0.5)
    with pytest.warns(dubio.ConvergenceWarning, match="worth only"):
        fresh = dubio.sample(ring, method=MALA(thin=100, draws=200, persistent=False))["x"]
    assert x.diff(dim=1).square().mean() > 4 * fresh.diff(dim=1).square().mean()


@pytest.mark.parametrize("method", [SVI(), SVI(guide="low_rank", rank=2), Laplace()], ids=label)
def test_a_rounding_error_does_not_change_the_draws_of_an_approximation(method):
    # Nearly orthogonal columns leave the signs of the Hessian's eigenvectors to the last bits.
    x = np.linalg.qr(np.c_[np.ones(len(X)), X[:, :2]])[0] @ [[9, 0, 0], [0, 9, 3], [0, 0, 9]]
    first, *others = (dubio.sample(conjugate, (x * (1 + k * 1e-15), Y), method=method)["w"] for k in range(6))
    for draws in others:
        check_close(draws, first, atol=1e-5)


def test_mala_is_exact_at_a_step_where_plain_langevin_is_not():
    check_moments(dubio.sample(standard_normal, method=MALA(step=0.5, thin=1, draws=5000))["x"], 0, 1)
    with pytest.warns(dubio.ConvergenceWarning, match="times too large"):
        unadjusted = dubio.sample(
            standard_normal, method=SGLD(step=0.5, decay=0, precondition=False, thin=1, draws=5000)
        )
    check_moments(unadjusted["x"], 0, (4 / 3) ** 0.5)


def bivariate():
    pyro.sample("b", dist.Normal(0.8 * pyro.sample("a", dist.Normal(0.0, 1.0)), 0.6))


CONDITIONALS = {
    "a": lambda state: dist.Normal(0.8 * state["b"], 0.6),
    "b": lambda state: dist.Normal(0.8 * state["a"], 0.6),
}


def test_a_systematic_gibbs_scan_has_autocorrelation_rho_squared():
    a = dubio.sample(bivariate, method=Gibbs(conditionals=CONDITIONALS, warmup=20, draws=2000))["a"]
    check_moments(a, 0, 1)
    check_moments(a[:, 1:] * (a[:, :-1]) - 0.64 * a[:, :-1] ** 2, 0)


def test_a_gibbs_step_has_a_metropolis_hastings_ratio_of_one():
    def proposal(state):
        return {"a": CONDITIONALS["a"](state), "b": dist.Delta(state["b"])}

    trace = dubio.sample(bivariate, method=MetropolisHastings(proposal=proposal, chains=1, warmup=0, draws=1300))
    assert (trace.statistics["acceptance_rate"] == 1).all()


def test_a_random_scan_has_detailed_balance_and_a_systematic_one_has_not():
    def coins():
        pyro.sample("b", dist.Bernoulli(0.2 + 0.6 * pyro.sample("a", dist.Bernoulli(0.5))))

    def net_flow(scan):
        trace = dubio.sample(coins, method=Gibbs(scan=scan, draws=5000))
        return flows(2 * trace["a"] + trace["b"], 4)[..., 0, 1]

    check_moments(net_flow("random"), 0)
    # From (0, 0), a stays and b changes: 0.4 * 0.8 * 0.2. From (0, 1), a stays and b changes: 0.1 * 0.2 * 0.8.
    check_moments(net_flow("systematic"), 0.064 - 0.016)


def test_gibbs_mixes_conditionals_with_metropolis_steps_at_random():
    trace = dubio.sample(
        bivariate, method=Gibbs(conditionals={"a": CONDITIONALS["a"]}, scan="random", warmup=200, draws=5000)
    )
    check_moments(trace["a"] * trace["b"], 0.8)


def test_a_conditional_that_contradicts_the_program_is_refused():
    with pytest.raises(dubio.InputError, match="conditional for 'a' does not match"):
        dubio.sample(bivariate, method=Gibbs(conditionals={"a": lambda state: dist.Normal(0.8 * state["b"], 0.36)}))


@pytest.mark.parametrize("scan", ["systematic", "random"])
@pytest.mark.parametrize("style", ["tables", "branches"])
def test_gibbs_on_the_sprinkler_network_matches_enumeration(scan, style):
    def network():
        def given(table, value):
            return double(table)[value.long()] if style == "tables" else table[int(value)]

        cloudy = pyro.sample("cloudy", dist.Bernoulli(0.5))
        sprinkler = pyro.sample("sprinkler", dist.Bernoulli(given([0.5, 0.1], cloudy)))
        rain = pyro.sample("rain", dist.Bernoulli(given([0.2, 0.8], cloudy)))
        pyro.sample("wet", dist.Bernoulli(given([0.0, 0.9, 0.99], sprinkler + rain)), obs=torch.tensor(1.0))

    trace = dubio.sample(network, method=Gibbs(scan=scan, draws=5000))
    assert trace.compiled
    check_moments(trace["rain"], 0.707928)


def test_gibbs_handles_labels_and_unbounded_counts():
    def program():
        label = pyro.sample("label", dist.Categorical(double([0.2, 0.3, 0.5])))
        count = pyro.sample("count", dist.Poisson(double([3.0, 4.0, 5.0])[label]))
        pyro.sample("seen", dist.Binomial(count, 0.5), obs=torch.tensor(2.0))

    rates = np.array([3, 4, 5])
    chances = np.array([0.2, 0.3, 0.5]) * stats.poisson(rates / 2).pmf(2)
    check_moments(dubio.sample(program, method=Gibbs(draws=10_000))["count"], 2 + chances @ rates / 2 / chances.sum())


def test_conjugate_gibbs_for_linear_regression_matches_the_exact_posterior():
    model = dubio.models.LinearRegression(prior_variance=4.0, noise_variance=1.0)
    exact, sampled = (dubio.fit(model, X + 3, Y, method).weights for method in (None, Gibbs(warmup=10)))
    sd = exact.covariance.diag().sqrt()
    check_close((sampled.mean - exact.mean) / sd, 0, atol=4 / 4000**0.5)
    check_close(sampled.covariance.diag().sqrt(), sd, rtol=4 / 8000**0.5)


@pytest.mark.parametrize("full", [True, False])
def test_running_moments_equal_batch_moments(full):
    parts = [RunningMoments(3, full), RunningMoments(3, full)]
    for position, block in enumerate(np.split(X + 1e6, [1, 50, 220])):
        parts[position % 2].add(block)
    whole = RunningMoments.merged(parts)
    check_close(whole.mean, X.mean(0) + 1e6)
    check_close(whole.covariance, np.cov(X.T, bias=True) if full else X.var(0), 1e-7)


def test_hoeffding_and_robbins_monro():
    assert inference.hoeffding_sample_size(0.01, 0.05) == 18445
    estimate, schedule = 0.0, inference.RobbinsMonro()
    for t, value in enumerate(Y, 1):
        estimate += schedule(t) * (value - estimate)
    check_close(estimate, Y.mean())
    for power in (0.5, 1.01):
        with pytest.raises(dubio.InputError, match="power"):
            inference.RobbinsMonro(power=power)


def test_minibatches_are_chosen_unasked_for_long_data_and_are_right_when_it_is_sorted():
    def program(y):
        pyro.sample("y", dist.Poisson(pyro.sample("rate", dist.Gamma(1.0, 1.0))), obs=y)

    y = np.sort(np.random.default_rng(0).poisson(3, 60_000))
    exact = stats.gamma(1 + y.sum(), scale=1 / (1 + len(y)))
    check_moments(dubio.sample(program, (y,), method=SGLD(draws=2500))["rate"], exact.mean(), exact.std())

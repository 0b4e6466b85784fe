"""Pyro programs as people write them: the compiled density against Pyro's own, and what must not compile."""

import math
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.distributions.transforms import AffineTransform
from pyro.infer.mcmc.util import initialize_model
from pyro.nn import PyroModule, PyroSample
from scipy import special, stats

import dubio
from dubio.compiler import tracing
from dubio.core.isolation import isolated
from dubio.inference import MAP, NUTS, Gibbs, Laplace, MetropolisHastings
from dubio.inference.programs.density import Density
from dubio.inference.programs.program import Program
from dubio.inference.programs.sites import find_sites
from dubio.inference.programs.target import Target
from tests.checks import check_close, check_moments, double

UNIT = torch.linspace(0.05, 0.95, 11, dtype=torch.float64)
COUNTS = (UNIT * 7).floor()
SHORT = NUTS(chains=1, warmup=100, draws=400)

# From a real location a and a positive scale b, a distribution and values that it can observe.
FAMILIES = {
    "normal": lambda a, b: (dist.Normal(a, b), UNIT),
    "log_normal": lambda a, b: (dist.LogNormal(a, b), UNIT),
    "half_normal": lambda a, b: (dist.HalfNormal(b), UNIT),
    "half_cauchy": lambda a, b: (dist.HalfCauchy(b), UNIT),
    "half_t": lambda a, b: (dist.FoldedDistribution(dist.StudentT(b + 1, a, b)), UNIT),
    "cauchy": lambda a, b: (dist.Cauchy(a, b), UNIT),
    "student_t": lambda a, b: (dist.StudentT(b, a, b), UNIT),
    "laplace": lambda a, b: (dist.Laplace(a, b), UNIT),
    "logistic": lambda a, b: (dist.Logistic(a, b), UNIT),
    "gumbel": lambda a, b: (dist.Gumbel(a, b), UNIT),
    "gamma": lambda a, b: (dist.Gamma(b, a.exp()), UNIT),
    "inverse_gamma": lambda a, b: (dist.InverseGamma(b, a.exp()), UNIT),
    "beta": lambda a, b: (dist.Beta(b, a.exp()), UNIT),
    "exponential": lambda a, b: (dist.Exponential(b), UNIT),
    "uniform": lambda a, b: (dist.Uniform(-b, 1 + b), UNIT),
    "weibull": lambda a, b: (dist.Weibull(b, a.exp()), UNIT),
    "dirichlet": lambda a, b: (dist.Dirichlet(b + UNIT[:4]), UNIT[:4] / UNIT[:4].sum()),
    "bernoulli_logits": lambda a, b: (dist.Bernoulli(logits=a + b * UNIT), COUNTS % 2),
    "bernoulli_probs": lambda a, b: (dist.Bernoulli(a.sigmoid()), COUNTS % 2),
    "binomial": lambda a, b: (dist.Binomial(COUNTS + 2, logits=a * UNIT), COUNTS),
    "beta_binomial": lambda a, b: (dist.BetaBinomial(b, a.exp(), 9), COUNTS),
    "categorical": lambda a, b: (dist.Categorical(logits=a * UNIT[:, None] * UNIT[:7]), COUNTS.long()),
    "categorical_probs": lambda a, b: (dist.Categorical(b + UNIT[:7]), COUNTS.long()),
    "multinomial": lambda a, b: (dist.Multinomial(int(COUNTS.sum()), logits=a * UNIT), COUNTS),
    "ordered_logistic": lambda a, b: (dist.OrderedLogistic(a * UNIT, b * UNIT[:6]), COUNTS.long()),
    "poisson": lambda a, b: (dist.Poisson((a + UNIT).exp()), COUNTS),
    "zero_inflated": lambda a, b: (dist.ZeroInflatedPoisson(b, gate=a.sigmoid()), COUNTS),
    "negative_binomial": lambda a, b: (dist.NegativeBinomial(b, logits=a + UNIT), COUNTS),
    "gamma_poisson": lambda a, b: (dist.GammaPoisson(b, a.exp()), COUNTS),
    "multivariate": lambda a, b: (
        dist.MultivariateNormal(a * UNIT, b * torch.eye(11) + 0.3),
        torch.stack([UNIT, -UNIT]),
    ),
    "precision": lambda a, b: (dist.MultivariateNormal(a * UNIT, precision_matrix=b * torch.eye(11) + 0.3), UNIT),
    "low_rank": lambda a, b: (dist.LowRankMultivariateNormal(a * UNIT, a * UNIT[:, None], b + UNIT), UNIT),
    "lkj": lambda a, b: (dist.LKJCholesky(3, b), torch.linalg.cholesky(0.7 * torch.eye(3) + 0.3)),
    "mixture": lambda a, b: (
        dist.MixtureSameFamily(dist.Categorical(b + UNIT[:3]), dist.Normal(a * UNIT[:3], b)),
        UNIT,
    ),
}


def target_of(function, *args):
    program = Program(function, args, None)
    return Target(Density(program, find_sites(program)), np.random.default_rng(0), compile=True)


def check_compiles_to_pyros_density(function, *args):
    with isolated():
        target = target_of(function, *args)
        assert target.compiled
        start, potential, *_ = initialize_model(function, args, init_strategy=pyro.infer.autoguide.init_to_feasible)
        point = torch.randn(target.size).mul(0.7).requires_grad_()
        expected = -potential({name: point[target.density.slices[name]].reshape(v.shape) for name, v in start.items()})
    check_close(target(point.detach().numpy()), [expected.item(), *torch.autograd.grad(expected, point)[0]], 1e-8, 1e-9)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_distribution_compiles_as_a_likelihood_and_as_a_prior(family):
    def program():
        fn, value = FAMILIES[family](
            pyro.sample("a", dist.Normal(0.0, 1.0)), pyro.sample("b", dist.LogNormal(0.0, 1.0))
        )
        pyro.sample("y", fn, obs=value)
        prior, _ = FAMILIES[family](double(0.3), double(1.4))
        if not prior.support.is_discrete and family != "mixture":
            pyro.sample("z", prior)

    check_compiles_to_pyros_density(program)


def varying_slopes(group, x, y):
    scales = pyro.sample("scales", dist.HalfNormal(1.0).expand([2]).to_event(1))
    root = scales[:, None] * pyro.sample("root", dist.LKJCholesky(2, 2.0))
    with pyro.plate("groups", 7):
        effects = pyro.sample("effects", dist.MultivariateNormal(torch.zeros(2), scale_tril=root))
    with pyro.plate("rows", len(y)), pyro.poutine.mask(mask=x > 0.2), pyro.poutine.scale(scale=0.5):
        pyro.sample("y", dist.Normal(effects[group, 0] + effects[group, 1] * x, 1.0), obs=y)


def ordered_and_nested(group, x, y):
    cuts = pyro.sample(
        "cuts", dist.TransformedDistribution(dist.Normal(0.0, 1.0).expand([6]), dist.transforms.OrderedTransform())
    )
    pyro.factor("penalty", -cuts.square().sum())
    with pyro.plate("a", 3, dim=-2), pyro.plate("b", 11, dim=-1):
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
    for i in pyro.plate("few", 3):
        pyro.sample(f"y{i}", dist.OrderedLogistic(pyro.deterministic(f"mean{i}", z[i] @ x), cuts), obs=group[i])


class Network(PyroModule):
    def __init__(self):
        super().__init__()
        self.first, self.second = PyroModule[torch.nn.Linear](1, 4), PyroModule[torch.nn.Linear](4, 1)
        for layer in (self.first, self.second):
            layer.weight = PyroSample(dist.Normal(double(0), 1).expand(layer.weight.shape).to_event(2))
            layer.bias = PyroSample(dist.Normal(double(0), 1).expand(layer.bias.shape).to_event(1))

    def forward(self, group, x, y):
        mean = self.second(self.first(x[:, None]).tanh()).squeeze(-1)
        pyro.sample("y", dist.Normal(mean, 0.5).to_event(1), obs=y)


@pytest.mark.parametrize(
    "program", [varying_slopes, ordered_and_nested, Network()], ids=["slopes", "ordered", "module"]
)
def test_plates_indices_masks_factors_and_modules_compile(program):
    check_compiles_to_pyros_density(program, COUNTS.long(), UNIT, UNIT.cos())


def regression(x, y):
    slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(slope * x, 1.0), obs=y)


def test_data_of_any_type_captured_or_passed_give_the_same_draws():
    x, y = np.array([1, 2, 3]), np.array([1, 2, 3])
    expected = dubio.sample(regression, (double(x), double(y)))["slope"]
    check_moments(expected, 14 / 15, 15**-0.5)
    narrow = torch.tensor(x, dtype=torch.float32)
    traces = [dubio.sample(regression, (form(x), form(y))) for form in (np.float32, np.ndarray.tolist, pd.Series)]
    traces.append(dubio.sample(lambda: regression(narrow, y)))
    traces.append(dubio.sample(lambda a: regression(torch.from_numpy(a).float(), narrow), (x,)))
    traces.append(
        dubio.sample(lambda t: regression(*torch.tensor(t[["x", "y"]].to_numpy().T)), (pd.DataFrame({"x": x, "y": y}),))
    )
    assert all(trace.compiled and torch.equal(trace["slope"], expected) for trace in traces)


@pytest.mark.parametrize(
    "method", [NUTS(), NUTS(chains=1, warmup=100, draws=500, engine="pyro")], ids=["dubio", "pyro"]
)
def test_a_bound_may_depend_on_another_site(method):
    def program():
        pyro.sample("below", dist.Uniform(0.0, pyro.sample("top", dist.Gamma(3.0, 1.0))))

    trace = dubio.sample(program, method=method)
    check_moments(trace["top"], 3.0, 3**0.5)
    check_moments(trace["below"], 1.5)
    assert (trace["below"] < trace["top"]).all()


def test_an_observation_outside_a_moving_support_has_no_density():
    def program():
        pyro.sample("y", dist.Pareto(pyro.sample("least", dist.Uniform(0.0, 10.0)), 3.0), obs=torch.tensor(2.0))

    check_moments(dubio.sample(program, method=MetropolisHastings())["least"], 1.6)


def test_a_subsampling_plate_sees_all_rows_under_nuts():
    def program(y):
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(y), subsample_size=3) as rows:
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y[rows])

    check_moments(dubio.sample(program, (UNIT,))["mean"], UNIT.sum() / 12, 12**-0.5)


@pytest.mark.parametrize("style", ["handler", "method", "obs_mask"])
def test_blanks_under_a_mask_are_ignored(style):
    def program(y):
        mean, seen = pyro.sample("mean", dist.Normal(0.0, 1.0)), ~y.isnan()
        with pyro.plate("rows", 3), pyro.poutine.mask(mask=seen if style == "handler" else True):
            fn = dist.Normal(mean, 1.0).mask(seen) if style == "method" else dist.Normal(mean, 1.0)
            pyro.sample("y", fn, obs=y, obs_mask=seen if style == "obs_mask" else None)

    trace = dubio.sample(program, ([1.0, math.nan, 2.0],))
    assert trace.compiled
    check_moments(trace["mean"], 1.0, 3**-0.5)


@pytest.mark.parametrize("style", ["handler", "method"])
@pytest.mark.parametrize(
    "fn",
    [
        lambda a: dist.Categorical(logits=a * torch.arange(3)),
        lambda a: dist.Poisson(a.exp()),
        lambda a: dist.Gamma(a.exp(), 1.0),
    ],
    ids=["categorical", "poisson", "gamma"],
)
def test_a_masked_stand_in_outside_the_support_counts_as_no_row(fn, style):
    def program(y):
        law = fn(pyro.sample("a", dist.Normal(0.0, 1.0)))
        with pyro.plate("rows", len(y)), pyro.poutine.mask(mask=y >= 0 if style == "handler" else True):
            pyro.sample("y", law.mask(y >= 0) if style == "method" else law, obs=y)

    masked, without = (dubio.sample(program, (double(y),), method=MAP(starts=1)) for y in ([-1, 1, 2], [1, 2]))
    assert masked.compiled
    check_close(masked["a"], without["a"], 1e-6)
    check_close(masked.to_arviz().log_likelihood["y"][0, 0], fn(masked["a"][0, 0]).log_prob(double([1, 2])))


def branching():
    x = pyro.sample("x", dist.Normal(0.0, 1.0))
    pyro.factor("fold", -1.5 * x**2 if x > 0 else 0 * x)


def test_a_branch_on_a_parameter_is_compiled_for_each_side():
    trace = dubio.sample(branching)
    assert trace.compiled
    check_moments(trace["x"] > 0, 1 / 3)


def test_discrete_sites_are_summed_out_and_then_drawn():
    def program():
        shift = pyro.sample("shift", dist.Normal(0.0, 1.0))
        z = pyro.sample("z", dist.Bernoulli(0.3))
        pyro.sample("y", dist.Normal(shift + 2 * z, 1.0), obs=torch.tensor(1.5))

    trace = dubio.sample(program, method=NUTS(chains=1, warmup=100, draws=600))
    chance = special.softmax(np.log([0.7, 0.3]) + stats.norm([0, 2], 2**0.5).logpdf(1.5))[1]
    assert trace.compiled
    check_moments(trace["z"], chance)
    check_moments(trace["shift"], (1.5 - 2 * chance) / 2)


@pytest.mark.parametrize("beyond", [-math.inf, 5.0], ids=["everywhere", "at_the_posterior"])
def test_a_value_read_behind_the_tracers_back_is_noticed(beyond, monkeypatch, capsys):
    monkeypatch.delitem(tracing._READS, "tolist")

    def program():
        x = pyro.sample("x", dist.Normal(10.0, 1.0))
        pyro.factor(
            "pull", -0.5 * (x - 12) ** 2 * (x.tolist() > beyond) + (0 if beyond > 0 else x.tolist() - x.detach())
        )

    trace = dubio.sample(program, method=MAP())
    assert "disagrees" in capsys.readouterr().err
    check_close(trace["x"], [[11.0]], 1e-6)


def observing(fn, value):
    return lambda: pyro.sample("seen", fn(pyro.sample("a", dist.Normal(0.0, 1.0))), obs=torch.as_tensor(value))


def in_a_plate(mean_shape, y_shape):
    def program():
        a = pyro.sample("a", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", 4):
            pyro.sample("seen", dist.Normal(a.expand(mean_shape), 1.0), obs=torch.ones(y_shape))

    return program


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (in_a_plate((4,), (4, 1)), r"'seen' observes shape \(4, 1\)"),
        (in_a_plate((4, 1), (4,)), r"'seen' observes shape \(4,\)"),
        (in_a_plate((4,), (5,)), r"'seen' observes shape \(5,\)"),
        (observing(lambda a: dist.Bernoulli(logits=a), [1.0, 2.0]), r"'seen' observes 2.0 \(at 1\)"),
        (observing(lambda a: dist.Normal(a, 1.0), [math.nan]), "'seen' observes nan"),
        (observing(lambda a: dist.Uniform(a.tanh() - 1, a.tanh() + 1), 9.0), "finite density.*'seen'"),
        (observing(lambda a: dist.Normal(a + torch.randn(()), 1.0), 0.0), "different densities"),
        (lambda: [pyro.sample("a", dist.Normal(0.0, 1.0)) for _ in range(2)], "two sites named 'a'"),
        (lambda: pyro.sample("n", dist.Poisson(3.0)), "'n' cannot be summed out; use inference.Gibbs"),
        (lambda: None, "no continuous latent site"),
        (lambda: pyro.sample("a", dist.Normal), "'a' needs a distribution"),
        (observing(lambda a: dist.Categorical(logits=a.expand(2)), [1, -1]), r"'seen' observes -1.0 \(at 1\)"),
        (
            lambda: pyro.sample("a", dist.Normal(0.0, 1.0)) > 0 and pyro.sample("b", dist.Normal(0.0, 1.0)),
            "'b' exists in some",
        ),
    ],
)
def test_faulty_programs_are_refused_by_site(program, message):
    with pytest.raises(dubio.InputError, match=message):
        dubio.sample(program, method=SHORT)


def test_parameters_outside_their_constraints_warn():
    with pytest.warns(dubio.ConvergenceWarning) as caught:
        dubio.sample(
            observing(lambda a: dist.Dirichlet(0.1 * a.tanh() - 1.5 + double([0, 3])), [0.5, 0.5]), method=MAP()
        )
    assert "not valid at the values" in str(caught[0].message)


def test_an_error_in_the_middle_of_an_eager_run_reaches_the_caller():
    def program():
        if pyro.sample("x", dist.Normal(10.0, 1.0)) > 8:
            raise ZeroDivisionError("mine")

    with pytest.raises(ZeroDivisionError, match="mine"):
        dubio.sample(program)


@pytest.mark.parametrize(
    ("read", "argument", "expected"),
    [
        (lambda x: x.std(), np.array([1.0, 3.0]), 1.0),
        (lambda x: x.repeat(2)[1], np.array([1.0, -1.0]), 1.0),
        (lambda table: table.mean().sum(), pd.DataFrame({"u": [1, 3], "v": [10, 30]}), 22.0),
        (lambda series: series[0], pd.Series([5.0, 7.0], index=[1, 0]), 7.0),
        (lambda numbers: len(numbers + numbers), [1.0, 2.0], 4.0),
    ],
)
def test_arguments_keep_their_own_meaning_where_the_program_can_use_them(read, argument, expected):
    trace = dubio.sample(
        lambda given: pyro.sample("x", dist.Normal(float(read(given)), 1.0)), (argument,), method=MAP()
    )
    check_close(trace["x"], [[expected]], 1e-6)


@pytest.mark.parametrize(
    "observe",
    [
        lambda a: pyro.sample("y", dist.Exponential(1.0), obs=-1 - a),
        lambda a: pyro.sample(
            "y", dist.TransformedDistribution(dist.Exponential(1.0), AffineTransform(a, 1.0)), obs=-1
        ),
    ],
    ids=["moving_value", "shifted"],
)
def test_values_that_put_an_observation_out_of_bounds_have_no_density(observe):
    trace = dubio.sample(lambda: observe(pyro.sample("a", dist.Normal(0.0, 1.0))), method=MetropolisHastings())
    check_moments(trace["a"], stats.truncnorm(-np.inf, -2, loc=1).mean())


def test_a_probability_above_one_has_no_density():
    def program():
        pyro.sample("y", dist.Bernoulli(pyro.sample("a", dist.Uniform(0.0, 2.0))).expand([5]).to_event(1), obs=[1] * 5)

    check_moments(dubio.sample(program, method=MetropolisHastings())["a"], 6 / 7)


def test_bounds_hold_when_sites_are_summed_out():
    def program():
        pyro.sample("w", dist.Normal(pyro.sample("z", dist.Bernoulli(0.5)), 1.0), obs=0)
        pyro.sample("y", dist.Pareto(pyro.sample("least", dist.Uniform(0.0, 3.0)), 3.0), obs=2)

    check_moments(dubio.sample(program, method=MetropolisHastings(chains=1, warmup=200, draws=1500))["least"], 1.6)


@pytest.mark.parametrize("share", [0.5, 1e-9])
def test_a_mixture_of_different_supports_covers_them_all(share):
    """With the small share, every chain ends outside the second component's support."""
    lowest, weights = double([1, 1.2 if share == 0.5 else 100]), double([1 - share, share])
    mixture = dist.MixtureSameFamily(dist.Categorical(weights), dist.Pareto(lowest, 5.0))
    trace = dubio.sample(lambda: pyro.sample("x", mixture), method=MetropolisHastings())
    check_moments(trace["x"].log(), float(weights @ lowest.log()) + 1 / 5)


@pytest.mark.parametrize("seed", range(4))
def test_a_discrete_bound_may_depend_on_another_site(seed):
    def program():
        total = pyro.sample("total", dist.Poisson(10.0))
        pyro.sample("seen", dist.Binomial(total, 0.5), obs=12)
        pyro.sample("hidden", dist.Binomial(total, 0.5))

    trace = dubio.sample(program, method=Gibbs(draws=3000), seed=seed)
    check_moments(torch.stack([trace["total"], trace["hidden"]], -1), [17, 8.5])


@pytest.mark.parametrize("slip", ["mask", "scale", "to_event"])
def test_other_ways_of_counting_a_value_many_times_are_refused(slip):
    def program():
        fn, column = dist.Normal(pyro.sample("a", dist.Normal(0.0, 1.0)), 1.0), torch.ones(3, 1)
        handler = pyro.poutine.mask(mask=column > 0) if slip == "mask" else pyro.poutine.scale(scale=column)
        with pyro.plate("rows", 3), nullcontext() if slip == "to_event" else handler:
            pyro.sample("y", fn.expand([3]).to_event(1) if slip == "to_event" else fn, obs=torch.ones(3))

    with pytest.raises(dubio.InputError, match="count each value many times"):
        dubio.sample(program)


@pytest.mark.parametrize("cut", [lambda x: torch.Tensor([x, x]).mean(), lambda x: x.detach(), lambda x: x.item()])
def test_a_gradient_that_the_program_cuts_is_found_by_differences(cut, capsys):
    def program():
        pyro.sample("y", dist.Normal(cut(pyro.sample("x", dist.Normal(0.0, 1.0))), 1.0), obs=4)

    draws = dubio.sample(program, method=Laplace(draws=200))["x"]
    assert "finite differences" in capsys.readouterr().err
    check_close([draws.mean(), draws.var(correction=0)], [2, 0.5], 1e-4)

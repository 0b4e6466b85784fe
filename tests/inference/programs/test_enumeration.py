"""Discrete sites are summed out natively: the density against Pyro's own, and the draws against brute force."""

import copy
import itertools

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.mcmc.util import initialize_model
from pyro.ops.indexing import Vindex
from scipy import stats

import dubio
from dubio import inference
from dubio.core.isolation import isolated
from tests.checks import check_close, check_moments, double

Y = double([-1.2, 0.3, 2.5, 1.9, -0.4, 0.8]).repeat(20)
SEEN = (double(np.arange(7 * 30).reshape(7, 30)).mul(1.7).sin() > 0.2).double()


def mixture(rows=120):
    weights = pyro.sample("weights", dist.Dirichlet(torch.ones(3)))
    means = pyro.sample("means", dist.Normal(0.0, 2.0).expand([3]).to_event(1))
    with pyro.plate("rows", rows):
        z = pyro.sample("z", dist.Categorical(weights))
        pyro.sample("y", dist.Normal(pyro.deterministic("mean", means[z], event_dim=0), 1.0), obs=Y[:rows])


def hidden_markov(steps=120):
    moves = pyro.sample("moves", dist.Dirichlet(torch.ones(2, 2)).to_event(1))
    means, state = pyro.sample("means", dist.Normal(0.0, 2.0).expand([2]).to_event(1)), 0
    for t in pyro.markov(range(steps)):
        state = pyro.sample(f"z{t}", dist.Categorical(moves[state]))
        pyro.sample(f"y{t}", dist.Normal(means[state], 1.0), obs=Y[t])


def second_order(steps=60):
    moves, states = pyro.sample("moves", dist.Dirichlet(torch.ones(2, 2, 2)).to_event(2)), [0, 0]
    for t in pyro.markov(range(steps), history=2):
        states.append(pyro.sample(f"z{t}", dist.Categorical(Vindex(moves)[states[-2], states[-1]])))
        pyro.sample(f"y{t}", dist.Bernoulli(0.2 + 0.5 * states[-1].double()), obs=(Y[t] > 0).double())


def capture_recapture(animals=7, years=30):
    survival, capture = (pyro.sample(name, dist.Beta(2.0, 2.0)) for name in ("survival", "capture"))
    alive, marked = torch.ones(animals), torch.zeros(animals, dtype=torch.bool)
    with pyro.plate("animals", animals):
        for t in pyro.markov(range(years)):
            with pyro.poutine.mask(mask=marked):
                alive = pyro.sample(f"z{t}", dist.Bernoulli(marked.double() * survival * alive + 1 - marked.double()))
                pyro.sample(f"y{t}", dist.Bernoulli(capture * alive), obs=SEEN[:animals, t])
            marked = marked | SEEN[:animals, t].bool()


def switch_point(rows=120):
    rates = pyro.sample("rates", dist.Exponential(1.0).expand([2]).to_event(1))
    switch = pyro.sample("z", dist.Categorical(torch.ones(rows)))
    with pyro.plate("rows", rows) as t:
        pyro.sample("y", dist.Poisson(torch.where(t < switch, rates[0], rates[1])), obs=Y[:rows].abs().floor())


def nested(groups=4, rows=5):
    shift = pyro.sample("shift", dist.Normal(0.0, 1.0))
    top = pyro.sample("z", dist.OneHotCategorical(double([0.3, 0.7])))[..., 0]
    with pyro.plate("groups", groups, dim=-2):
        middle = pyro.sample("z_group", dist.Binomial(2, logits=shift + top))
        with pyro.plate("rows", rows, dim=-1):
            low = pyro.sample("z_row", dist.Bernoulli(logits=middle - 1))
            pyro.sample("y", dist.Normal(low + shift * top, 1.0), obs=Y[: groups * rows].reshape(groups, rows))


@pytest.mark.parametrize("program", [mixture, hidden_markov, second_order, capture_recapture, switch_point, nested])
def test_the_compiled_density_is_pyros(program):
    density = inference.log_density(program)
    assert density.compiled
    point = torch.randn(density.size, dtype=torch.float64).requires_grad_()
    with isolated():
        start, potential, *_ = initialize_model(program, max_plate_nesting=2)
        slices = density._target.density.slices
        expected = -potential({name: point[slices[name]].reshape(value.shape) for name, value in start.items()})
    check_close(np.hstack(density(point)), [expected.item(), *torch.autograd.grad(expected, point)[0]], 1e-8, 1e-9)
    assert density.compiled


@pytest.mark.parametrize(
    ("program", "args"),
    [(mixture, (2,)), (hidden_markov, (3,)), (second_order, (4,)), (switch_point, (6,)), (nested, (1, 2))],
)
def test_the_draws_have_the_joint_distribution_that_brute_force_gives(program, args):
    density, count = inference.log_density(program, args), 20_000
    drawn = density.constrain(torch.linspace(-1, 1, density.size).expand(count, -1))
    discrete = [name for name in drawn if name.startswith("z")]
    fixed = {name: values[0] for name, values in drawn.items() if name not in (*discrete, "mean")}
    options = [drawn[name].unique(dim=0) for name in discrete]
    chances, counts = [], []
    with isolated():
        for values in itertools.product(*options):
            chosen = dict(zip(discrete, values, strict=True))
            as_given = {name: value if program is nested else value.long() for name, value in chosen.items()}
            chances.append(
                pyro.poutine.trace(pyro.condition(program, fixed | as_given)).get_trace(*args).log_prob_sum()
            )
            counts.append(
                torch.stack([(drawn[n] == v).reshape(count, -1).all(1) for n, v in chosen.items()]).all(0).sum()
            )
    assert stats.chisquare(counts, count * torch.stack(chances).softmax(0)).pvalue > 1e-5
    if program is mixture:
        assert torch.equal(drawn["mean"], fixed["means"][drawn["z"].long()])


@pytest.mark.parametrize("method", [inference.NUTS(), inference.MALA(), inference.Laplace(), inference.SVI()], ids=str)
def test_every_gradient_method_runs_natively(method):
    def program():
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", 2):
            z = pyro.sample("z", dist.Bernoulli(0.5))
            pyro.sample("y", dist.Normal(mean + 100 * z, 1.0), obs=double([1.0, 102.0]))

    trace = dubio.sample(program, method=method)
    assert trace.compiled
    assert (trace["z"] == double([0, 1])).all()
    check_moments(trace["mean"], 1.0)


def test_a_long_chain_is_drawn_natively_and_consistently(capsys):
    trace = dubio.sample(capture_recapture)
    alive = torch.stack([trace[f"z{t}"] for t in range(30)], -1)
    recaptured = (SEEN == 1) & (SEEN.cumsum(1) > 1)
    assert "eagerly" not in capsys.readouterr().err
    assert alive[..., recaptured].all()


def test_data_with_no_plate_are_not_mistaken_for_the_values_of_a_site():
    def program():
        shift = pyro.sample("shift", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(shift + pyro.sample("z", dist.Bernoulli(0.3)), 1.0), obs=Y[:2])

    likelihood = 0.7 * stats.norm.pdf(Y[:2], 0.5).prod() + 0.3 * stats.norm.pdf(Y[:2], 1.5).prod()
    check_close(inference.log_density(program)([0.5])[0], stats.norm.logpdf(0.5) + np.log(likelihood))


def test_a_program_that_means_something_else_when_enumerated_says_so():
    def program():
        shift = pyro.sample("shift", dist.Normal(0.0, 1.0))
        with pyro.plate("items", 3):
            z = pyro.sample("z", dist.Bernoulli(0.3))
        pyro.sample("y", dist.Normal(shift + z.sum() + 0.5, 0.7), obs=2.0)

    with pytest.warns(dubio.ConvergenceWarning, match="summing them out is wrong"):
        dubio.sample(program)


def test_many_discrete_sites_are_drawn_when_first_read_and_from_the_data_as_they_were():
    def program(y):
        shift = pyro.sample("shift", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(y)):
            z = pyro.sample("z", dist.Bernoulli(0.5))
            pyro.sample("y", dist.Normal(shift + pyro.deterministic("gap", 20 * z, 0), 1.0), obs=y)

    labels = (torch.arange(300) % 3 == 0).double()
    trace = dubio.sample(program, (y := 20 * labels,))
    assert "z" not in trace._sites._known
    y.zero_()
    assert (copy.deepcopy(trace)["z"] == labels).all()
    assert (trace["gap"] == 20 * labels).all()


def test_a_masked_site_on_which_later_ones_depend_warns_and_under_a_guide_keeps_its_prior():
    def program():
        stay, alive = pyro.sample("stay", dist.Beta(2.0, 2.0)), 1.0
        for t in pyro.markov(range(3)):
            with pyro.poutine.mask(mask=t > 0):
                alive = pyro.sample(f"alive_{t}", dist.Bernoulli(stay * alive if t else torch.tensor(1.0)))
                pyro.sample(f"seen_{t}", dist.Bernoulli(alive * 0.9), obs=torch.tensor(0.0))

    stay = np.linspace(0, 1, 10_001)
    density = stay * (1 - stay) * (1 - stay + 0.1 * stay * (1 - stay + 0.1 * stay))
    with pytest.warns(dubio.ConvergenceWarning, match="a mask hides the discrete site 'alive_0'"):
        dubio.sample(program)
    trace = dubio.sample(program, method=inference.SVI(guide=pyro.infer.autoguide.AutoDelta))
    check_close(trace["stay"], stay[density.argmax()], atol=2e-4)


def test_values_that_rule_out_an_observation_are_no_cause_for_a_warning():
    def program():
        present = pyro.sample("present", dist.Binomial(5, 0.5))
        pyro.sample("seen", dist.Binomial(present, pyro.sample("p", dist.Beta(2.0, 2.0))), obs=torch.tensor(3.0))

    assert dubio.sample(program)["present"].min() == 3

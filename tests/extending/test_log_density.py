import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import dubio
from dubio import inference
from tests.checks import check_close, double

Y = np.array([0.3, -1.2, 2.0])


def scaled(y, spread=2.0):
    mean, sd = pyro.sample("mean", dist.Normal(0.0, spread)), pyro.sample("sd", dist.Exponential(1.0))
    pyro.deterministic("variance", sd**2)
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(mean, sd), obs=y)


@pytest.mark.parametrize("compile", [True, False])
def test_the_value_and_the_gradient_are_the_closed_forms_with_the_jacobian(compile):
    density = inference.log_density(scaled, args=(Y,), kwargs={"spread": 3.0}, compile=compile)
    assert (density.size, density.compiled) == (2, compile)
    for mean, log_sd in np.random.default_rng(0).normal(size=(6, 2)):
        sd = math.exp(log_sd)
        value, gradient = density([mean, log_sd])
        assert value.dtype == gradient.dtype == torch.float64
        check_close(value, stats.norm.logpdf(mean, 0, 3) - sd + log_sd + stats.norm.logpdf(Y, mean, sd).sum())
        check_close(gradient, [-mean / 9 + (Y - mean).sum() / sd**2, 1 - sd - 3 + np.square((Y - mean) / sd).sum()])
    assert torch.get_default_dtype() == torch.float32


def test_constrain_and_unconstrain_undo_each_other_where_a_bound_moves():
    def program():
        top = pyro.sample("top", dist.LogNormal(0.0, 1.0))
        pyro.sample("inside", dist.Uniform(0.0, top))
        pyro.sample("shares", dist.Dirichlet(torch.ones(3)))
        pyro.deterministic("twice", 2 * top)

    density, z = inference.log_density(program), double([1.0, 0.0, 0.4, -0.7])
    sites = density.constrain(z)
    check_close(
        [sites["top"], sites["inside"], sites["twice"], sites["shares"].sum()], [math.e, math.e / 2, 2 * math.e, 1]
    )
    check_close(density.unconstrain(sites), z)
    assert density.constrain(z.expand(5, 2, 4))["shares"].shape == (5, 2, 3)
    for change, message in [
        ({"inside": 3.0}, "'inside' is not inside its support"),
        ({"shares": [0.5, 0.5]}, r"'shares' has shape \(3,\)"),
        ({"shares": [0.5, 0.4, 0.3]}, "'shares' is not inside"),
        ({"tops": 1.0}, "did you mean 'top'"),
    ]:
        with pytest.raises(dubio.InputError, match=message):
            density.unconstrain(sites | change)
    with pytest.raises(dubio.InputError, match="no value for the site 'inside', 'shares'"):
        density.unconstrain({"top": 1.0})
    with pytest.raises(dubio.InputError, match="size is 4"):
        density([1.0])


def test_discrete_sites_are_summed_out_and_drawn_given_the_rest():
    def mixture():
        shift = pyro.sample("shift", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(shift * pyro.sample("on", dist.Bernoulli(0.3)), 1.0), obs=torch.tensor(2.0))

    density = inference.log_density(mixture)
    on, off = 0.3 * stats.norm.pdf(2, 1.5), 0.7 * stats.norm.pdf(2)
    check_close(density([1.5])[0], stats.norm.logpdf(1.5) + math.log(on + off))
    drawn = sum(int(density.constrain([1.5])["on"]) for _ in range(100))
    assert stats.binomtest(drawn, 100, on / (on + off)).pvalue > 1e-5
    check_close(density.unconstrain(density.constrain([1.5])), [1.5])


def test_a_parameter_keeps_its_first_value_and_stays_out_of_the_global_store():
    def program():
        pyro.sample("a", dist.Normal(pyro.sample("b", dist.Normal(0, 1)) + pyro.param("c", lambda: torch.randn(())), 1))

    fast, slow = (inference.log_density(program, compile=compile) for compile in (True, False))
    check_close(fast([0.1, 0.2])[1], slow([0.1, 0.2])[1])
    assert "c" not in pyro.get_param_store()


def test_compiled_code_that_is_wrong_far_from_where_it_was_traced_is_noticed():
    hidden = {"offset": 0.0}

    def program():
        pyro.sample("a", dist.Normal(hidden["offset"], 1.0))

    density = inference.log_density(program)
    hidden["offset"] = 5.0
    with pytest.warns(dubio.ConvergenceWarning, match="now runs eagerly"):
        check_close(density([0.0])[1], [5.0])
    assert not density.compiled

"""A program means what it means in plain Pyro, on the user's own arguments."""

import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import optimize, stats

import dubio
from dubio import inference
from dubio.compiler import paths
from dubio.inference import MAP, NUTS, Gibbs
from tests.checks import check_close, check_moments, double

DOSES = torch.tensor([0.1, 0.7, 0.3, 0.7, 0.6, 0.9])
both_ways = pytest.mark.parametrize("compile", [True, False])
DECISIONS = {
    "at least": lambda dose: dose >= 0.7,
    "at most": lambda dose: dose <= 0.1,
    "equal to a tensor": lambda dose: dose == torch.tensor(0.7),
    "rescaled": lambda dose: (dose - 0.1) * 10 >= 6,
    "floor": lambda dose: (dose / 0.1).floor(),
    "cast": lambda dose: (dose * 10).long(),
    "bands": lambda dose: torch.bucketize(dose, torch.arange(10) / 10, right=True),
    "members": lambda dose: torch.isin(dose, torch.tensor([0.3, 0.6])),
    "in Python": lambda dose: torch.tensor([1.0 if each >= 0.7 else 0.0 for each in dose]),
    "widened by the user": lambda dose: dose.double() >= 0.7,
    "narrowed by the user": lambda dose: double([0.1, 0.7, 0.3, 0.7, 0.6, 0.9]).float() >= 0.7,
}


@both_ways
@pytest.mark.parametrize("passed", [True, False], ids=["argument", "captured"])
@pytest.mark.parametrize("name", DECISIONS)
def test_what_a_program_decides_about_float32_data_is_what_torch_decides(name, passed, compile):
    def program(dose=DOSES):
        pyro.deterministic("mean", pyro.sample("effect", dist.Normal(0.0, 1.0)) * DECISIONS[name](dose))

    density = inference.log_density(program, (DOSES,) * passed, compile=compile)
    assert density.compiled == compile
    check_close(density.constrain([math.pi])["mean"], math.pi * DECISIONS[name](DOSES).double(), 1e-15)


def test_float32_data_on_the_bound_of_a_support_are_inside_it():
    def program(y):
        pyro.sample("y", dist.Uniform(0.7, 1 + pyro.sample("more", dist.Exponential(1.0))), obs=y)

    check_close(inference.log_density(program, (DOSES[1:2],))([0.0])[0], -1 - math.log(1.3))


@both_ways
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize(
    "threshold",
    [lambda k: k / 100, lambda k: k * 0.01, lambda k: (k + 1) * 0.01 - 0.01, lambda k: (k / 10) ** 2 * 10 / k / 10],
)
def test_a_discrete_site_ties_with_data_exactly_as_in_torch(threshold, dtype, compile):
    times = torch.arange(100, dtype=dtype) / 100

    def program(times):
        k = pyro.sample("k", dist.Categorical(torch.ones(99))) + 1
        pyro.deterministic("after", (times >= threshold(k.to(times.dtype) if dtype is torch.float64 else k)).sum())

    trace = dubio.sample(program, (times,), method=Gibbs(chains=1, warmup=0, draws=300, compile=compile))
    assert trace.compiled == compile
    expected = (times >= threshold((trace["k"][0, :, None] + 1).to(dtype))).sum(1)
    assert trace["after"][0].tolist() == expected.tolist()


def test_each_parameter_keeps_to_its_own_distributions_constraints():
    y = stats.genpareto(-0.3).rvs(400, random_state=np.random.default_rng(0))

    def program(y):
        shape = pyro.sample("shape", dist.Uniform(-1.0, 1.0))
        pyro.sample("y", torch.distributions.GeneralizedPareto(0.0, 1.0, shape), obs=y)

    best = optimize.minimize_scalar(lambda c: -stats.genpareto(c).logpdf(y).sum(), bounds=(-1 / y.max(), 1)).x
    check_close(dubio.sample(program, (y,), method=MAP())["shape"], best, atol=1e-3)
    assert best < -0.2


def test_a_truth_value_that_python_copies_is_not_frozen():
    def program():
        pyro.deterministic("above", torch.Tensor([pyro.sample("mu", dist.Normal(12.0, 1.0)) > 10]))

    trace = dubio.sample(program)
    assert torch.equal(trace["above"][..., 0], (trace["mu"] > 10).double())
    assert 0 < trace["above"].mean() < 1


@both_ways
@pytest.mark.parametrize(
    "look_up",
    [
        lambda t, k: t[0, k],
        lambda t, k: t[torch.tensor([0]), k],
        lambda t, k: t[:, k][0],
        lambda t, k: t[0].gather(0, k[None]),
    ],
)
def test_an_index_past_its_axis_is_an_error_that_names_it(look_up, compile):
    def program():
        k = pyro.sample("k", dist.Categorical(double([1, 1, 1, 0.01])))
        pyro.sample("y", dist.Normal(look_up(torch.arange(6.0).reshape(2, 3), k), 1.0), obs=1.0)

    with pytest.raises((dubio.InputError, IndexError, RuntimeError), match="index 3 is out of bounds"):
        dubio.sample(program, method=Gibbs(compile=compile))


def test_a_proposal_outside_a_support_is_rejected_before_it_is_an_index():
    def program():
        k = pyro.sample("k", dist.Binomial(2, 0.5))
        pyro.sample("y", dist.Bernoulli(double([0.2, 0.4, 0.8])[k.long()]), obs=1.0)

    walk = inference.MetropolisHastings(chains=1, proposal=lambda state: {"k": dist.Binomial(4, 0.4)})
    check_moments(dubio.sample(program, method=walk)["k"], (0.8 + 2 * 0.8) / 1.8)


def test_a_wishart_latent_has_its_moments():
    scale = double([[2.0, 0.5, 0.0], [0.5, 1.0, -0.3], [0.0, -0.3, 0.5]])
    trace = dubio.sample(lambda: pyro.sample("w", dist.Wishart(double(6), scale)))
    assert trace.compiled
    check_moments(trace["w"], 6 * scale, (6 * (scale**2 + scale.diagonal().outer(scale.diagonal()))).sqrt())


def test_an_empty_plate_and_a_latent_point_mass_add_nothing():
    def program(y):
        mean = pyro.sample("mean", dist.Normal(1.0, 2.0))
        twice = pyro.sample("twice", dist.Delta(2 * mean))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(twice + pyro.sample("effect", dist.Normal(0.0, 1.0)), 1.0), obs=y)

    trace = dubio.sample(program, (torch.zeros(0),))
    assert trace.compiled
    assert trace["effect"].shape == trace.predictive()["y"].shape == (4, 1000, 0)
    assert list(trace.summary().index) == ["mean", "twice"]
    check_moments(trace["twice"], 2.0, 4.0)


def steps():
    x = pyro.sample("x", dist.Normal(0.0, 1.0))
    level = sum(1.0 for edge in (-1.0, 0.0, 2.5) if x > edge)
    pyro.factor("weight", torch.tensor(level + 1).log())
    pyro.deterministic("level", x * 0 + level)


def test_each_path_is_found_when_it_is_met_and_the_draws_do_not_depend_on_the_threads():
    threads, traces = torch.get_num_threads(), []
    try:
        for count in (1, 2):
            torch.set_num_threads(count)
            traces.append(dubio.sample(steps, method=inference.MetropolisHastings()))
    finally:
        torch.set_num_threads(threads)
    mass = np.diff(stats.norm.cdf([-np.inf, -1, 0, 2.5, np.inf])) * [1, 2, 3, 4]
    assert traces[0].compiled
    assert torch.equal(traces[0]["x"], traces[1]["x"])
    assert torch.equal(traces[0]["level"], torch.bucketize(traces[0]["x"], double([-1, 0, 2.5])).double())
    check_moments(traces[0]["level"], mass @ np.arange(4) / mass.sum())


@pytest.mark.parametrize(
    "select",
    [lambda x, mask: x[mask], torch.masked_select, lambda x, mask: x[torch.where(mask)], lambda x, m: x[m.nonzero()]],
)
def test_a_mask_that_depends_on_a_parameter_selects_anew_at_each_point(select):
    def program(x):
        edge, weights = pyro.sample("edge", dist.Normal(0.0, 1.0)), torch.ones_like(x)
        weights[x > edge] = edge * select(x, x > edge).flatten()
        pyro.factor("sum", weights.sum())

    density = inference.log_density(program, (x := double([-1.0, 0.5, 1.5]),))
    for edge in (-3.0, 0.0, 1.0, 3.0, 0.2):
        above, below = x[x > edge].sum(), (x <= edge).sum()
        check_close(np.hstack(density([edge])), [stats.norm.logpdf(edge) + edge * above + below, above - edge])
    assert density.compiled


@both_ways
def test_parameters_in_a_tensor_literal_keep_their_gradient(compile, capsys):
    def program():
        a, b = pyro.sample("ab", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
        pyro.factor("determinant", torch.tensor([[a, 2], [b * b, 3.0]], dtype=torch.float32).det())

    density = inference.log_density(program, compile=compile)
    check_close(density([0.5, 2.0])[1], [3 - 0.5, -8 - 2], 1e-13)
    assert density.compiled == compile
    assert "finite differences" not in capsys.readouterr().err


def test_float32_data_on_a_sphere_or_of_correlations_are_inside_their_supports():
    directions = torch.nn.functional.normalize(torch.arange(12.0).reshape(4, 3).sin(), dim=1)
    factor = torch.nn.functional.normalize(torch.tensor([[1.0, 0.0], [0.3, 0.7]]), dim=1)

    def program(directions, factor):
        strength = pyro.sample("strength", dist.Exponential(1.0))
        pyro.sample("directions", dist.ProjectedNormal(strength * torch.ones(4, 3)).to_event(1), obs=directions)
        pyro.sample("factor", dist.LKJCholesky(2, strength), obs=factor)

    conditioned = pyro.poutine.condition(program, {"strength": torch.tensor(1.0)})
    expected = pyro.poutine.trace(conditioned).get_trace(directions, factor).log_prob_sum()
    check_close(inference.log_density(program, (directions, factor))([0.0])[0], expected, 1e-5)


def test_float32_data_may_meet_complex_numbers():
    def program(w):
        spectrum = 1 / (1 - pyro.sample("phi", dist.Normal(0.0, 1.0)) * torch.exp(-1j * w)).abs() ** 2
        pyro.deterministic("spectrum", spectrum)

    density = inference.log_density(program, (DOSES,))
    assert density.compiled
    check_close(density.constrain([0.5])["spectrum"], 1 / (1.25 - DOSES.double().cos()))


@pytest.mark.parametrize("read", [lambda z: z[0].item() + float(z[1]), lambda z: sum(z.tolist())])
def test_python_may_read_a_discrete_site_that_torch_holds_as_floats(read):
    def program():
        z = pyro.sample("z", dist.Bernoulli(0.5).expand([2]).to_event(1))
        pyro.factor("weight", torch.tensor(math.log(1 + read(z))))

    trace = dubio.sample(program, method=Gibbs())
    assert trace.compiled
    check_moments(trace["z"], 5 / 8)


def test_too_many_paths_or_a_side_that_cannot_be_compiled_runs_eagerly_with_that_reason(monkeypatch, capsys):
    def far_side():
        x = pyro.sample("x", dist.Normal(5.0, 1.0))
        pyro.factor("flat", x * 0 * (x.tolist() if x > 4 else 1))

    assert not dubio.sample(far_side, method=MAP()).compiled
    assert "tolist()" in capsys.readouterr().err
    monkeypatch.setattr(paths, "MAX_PATHS", 2)
    density = inference.log_density(steps)
    with pytest.warns(dubio.ConvergenceWarning, match="more than 2 paths"):
        values = [float(density([x])[0]) for x in (-2.0, -0.5, 1.0, 3.0)]
    check_close(values, stats.norm.logpdf([-2, -0.5, 1, 3]) + np.log([1, 2, 3, 4]))


def test_sample_sites_in_a_long_loop_compile_to_the_joint_gaussian():
    y = np.random.default_rng(0).normal(size=150)

    def program(y):
        state = torch.zeros(())
        for t in range(len(y)):
            state = pyro.sample(f"state_{t}", dist.Normal(0.6 * state, 1.0))
            pyro.sample(f"y_{t}", dist.Normal(state, 0.5), obs=y[t])

    shift = np.eye(150) - 0.6 * np.eye(150, k=-1)
    covariance = np.linalg.inv(shift.T @ shift + 4 * np.eye(150))
    trace = dubio.sample(program, (double(y),), method=NUTS(chains=2, warmup=300))
    assert trace.compiled
    for t in (0, 70, 149):
        check_moments(trace[f"state_{t}"], (4 * covariance @ y)[t], covariance[t, t] ** 0.5)


def test_scan_is_a_plain_loop_in_torch_and_compiles():
    def smoothed(rate, y):
        def step(carry, row):
            level = carry[0] + rate * (row[0] - carry[0]) * row[1]
            return (level, carry[1] + 1), (carry[0], level.square())

        return dubio.scan(step, (0.0, 0), (y, torch.ones(len(y))))

    y = double(np.random.default_rng(0).normal(size=300))
    weights = np.tril(0.3 * 0.7 ** np.abs(np.subtract.outer(np.arange(300), np.arange(300))))
    (last, count), (before, squares) = smoothed(0.3, y)
    check_close(squares, (weights @ y.numpy()) ** 2)
    check_close([last, count, before[0]], [weights[-1] @ y.numpy(), 300, 0])

    def program():
        pyro.sample("y", dist.Normal(smoothed(pyro.sample("rate", dist.Beta(2.0, 2.0)), y)[1][0], 1.0), obs=y)

    fast, slow = (inference.log_density(program, compile=compile) for compile in (True, False))
    assert fast.compiled
    check_close(np.hstack(fast([0.4])), np.hstack(slow([0.4])))
    with pytest.raises(dubio.InputError, match=r"lengths are \[2, 3\]"):
        dubio.scan(print, 0.0, (torch.ones(2), torch.ones(3)))


@pytest.mark.parametrize("shape", [0.5, 1.0, 2.0])
def test_a_cdf_that_starts_at_zero_has_a_gradient(shape):
    def program():
        a, b = pyro.sample("ab", dist.ImproperUniform(dist.constraints.real_vector, (), (2,))).abs()
        pyro.factor("mass", dist.Gamma(a, b).cdf(torch.arange(2.0)).diff().sum() + torch.xlogy(a - 1, b))

    def exact(point):
        return stats.gamma(point[0], scale=1 / point[1]).cdf(1) + (point[0] - 1) * np.log(point[1])

    density = inference.log_density(program)
    check_close(density([shape, 1.5])[1], optimize.approx_fprime([shape, 1.5], exact), 1e-5)
    assert density.compiled


def test_a_gradient_that_is_not_the_slope_is_named_as_the_cause():
    def program():
        own, shared = pyro.sample("sds", dist.LogNormal(0.0, 0.5).expand([2]).to_event(1))
        values, vectors = torch.linalg.eigh(own**2 * torch.eye(6) + shared**2)
        pyro.factor("y", -((torch.arange(6.0).sin() @ vectors) ** 2 / values + values.log()).sum() / 2)

    with pytest.warns(dubio.ConvergenceWarning, match="the gradient of its density is undefined or wrong"):
        dubio.sample(program, method=inference.NUTS(warmup=100, draws=100, max_tree_depth=5))

"""`odeint` against closed forms and SciPy, in plain torch and compiled."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy.integrate import solve_ivp

import dubio
from dubio import inference
from tests.checks import check_close, double

TIMES = double([0.0, 0.4, 0.4, 1.5, 4.0])


def forced(t, y, rate):
    return -rate * y + torch.sin(t)


def forced_solution(rate, start, t):
    return (start + 1 / (1 + rate**2)) * torch.exp(-rate * t) + (rate * t.sin() - t.cos()) / (1 + rate**2)


def predators(t, y, rates):
    return [y[0] * (rates[0] - rates[1] * y[1]), y[1] * (rates[2] * y[0] - rates[3])]


def robertson(t, y, k):
    flows = k * y[0], 1e4 * y[1] * y[2], 3e7 * y[1] ** 2
    return [flows[1] - flows[0], flows[0] - flows[1] - flows[2], flows[2]]


@pytest.mark.parametrize("stiff", [False, True])
def test_the_solution_and_its_gradients_are_the_closed_forms(stiff):
    rate, start, stretch = (double(value).requires_grad_() for value in (0.7, [[2.0, -1.0]], 1.0))
    path = dubio.odeint(forced, start, stretch * TIMES, (rate,), stiff=stiff)
    expected = forced_solution(rate, start, stretch * TIMES[:, None, None])
    assert torch.equal(path[0], start)
    check_close(path.detach(), expected.detach(), 1e-7)
    gradients = (torch.autograd.grad(found.square().sum(), (rate, start, stretch)) for found in (path, expected))
    for found, exact in zip(*gradients, strict=True):
        check_close(found, exact, 1e-6)


@pytest.mark.parametrize(
    ("slope", "start", "centre", "times", "stiff"),
    [
        (predators, [1.0, 0.5], [1.1, 0.9, 0.8, 1.0], TIMES * 2, False),
        (robertson, [1.0, 0.0, 0.0], 0.04, TIMES * 10, True),
    ],
)
def test_a_compiled_program_has_the_density_and_gradient_that_scipy_gives(slope, start, centre, times, stiff):
    def program():
        rates = pyro.sample("rates", dist.Normal(torch.zeros(np.shape(centre)), 1.0)).exp() * double(centre)
        path = pyro.deterministic("path", dubio.odeint(slope, start, times, (rates,), stiff=stiff, rtol=1e-7))
        pyro.sample("y", dist.Normal(path[:, 0], 0.1), obs=torch.ones(len(times)))

    def solved(z):
        rates = np.exp(z.reshape(np.shape(centre))) * centre
        options = {"args": (rates,), "dense_output": True, "rtol": 1e-12, "atol": 1e-14}
        return solve_ivp(slope, (0, float(times[-1])), start, "LSODA", **options).sol(times.numpy()).T

    def reference(z):
        return -0.5 * (z @ z + np.square((solved(z)[:, 0] - 1) / 0.1).sum())

    density = inference.log_density(program)
    z = np.linspace(-0.2, 0.3, density.size)
    check_close(density.constrain(z)["path"], solved(z), 1e-5, 1e-9)
    check_close(
        density(z)[1], [(reference(z + step) - reference(z - step)) / 2e-4 for step in 1e-4 * np.eye(len(z))], 1e-4
    )
    assert density.compiled


def test_a_failure_is_nan_with_a_warning_and_zero_density_in_a_program():
    with pytest.warns(dubio.ConvergenceWarning, match="did not reach the time 1.5"):
        path = dubio.odeint(lambda t, y: y * y, 1.0, TIMES, max_steps=100)
    check_close(path, [1, 1 / 0.6, 1 / 0.6, np.nan, np.nan], 1e-7)

    def program():
        start = pyro.sample("start", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(dubio.odeint(lambda t, y: y * y, start, [0, 1], max_steps=100)[1], 1.0), obs=0.0)

    density = inference.log_density(program)
    assert density([3.0])[0].isnan()
    check_close(density([0.5])[1], [-0.5 - 1 * 4], 1e-6)
    assert density.compiled


def test_a_slope_may_look_up_a_forcing_but_a_python_branch_runs_eagerly(capsys):
    def with_slope(slope):
        def program():
            gain = pyro.sample("gain", dist.Normal(0.0, 1.0))
            pyro.factor("end", dubio.odeint(slope, 0.0, [0.0, 1.0, 2.0], (gain,), rtol=1e-7, atol=1e-7)[-1])

        density = inference.log_density(program)
        check_close(density([0.5])[1], [-0.5 + 4], 1e-4)
        return density.compiled

    assert with_slope(lambda t, y, gain: gain * double([1, 3, 3])[t.long()])
    assert not with_slope(lambda t, y, gain: gain if t < 1 else 3 * gain)
    assert "Python branch on the time" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("slope", "times", "message"),
    [(lambda t, y: y, [1, 0], "rising order"), (lambda t, y: y[0], [0, 1], r"shape \(\), but")],
)
def test_bad_input_is_named(slope, times, message):
    with pytest.raises(dubio.InputError, match=message):
        dubio.odeint(slope, [1.0, 2.0], times)

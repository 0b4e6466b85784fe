"""Long scans, whose step is traced once, against the same program in plain Pyro."""

import itertools

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

import dubio
from dubio import inference
from dubio.inference.programs.scans import LONG
from tests.checks import check_close, double

STEPS = LONG + 37
Y, TIMES = torch.arange(STEPS, dtype=torch.float64).mul(0.7).sin(), torch.arange(STEPS)
DOSES = torch.tensor([0.1, 0.7, 0.3], dtype=torch.float32).repeat(STEPS)[:STEPS]


def smoothing(a, b):
    return dubio.scan(lambda level, y: (level + a.sigmoid() * (y - level), level), b, Y)[1]


def nested_carry(a, b):
    def step(carry, item):
        (level, slope), count = carry
        error = item["y"] - level
        following = (level + slope + 0.5 * a.sigmoid() * error, 0.9 * slope + 0.01 * error), count + 1
        return following, (None, level * (count // 7 % 2) + item["b"])

    ((level, _), count), (_, levels) = dubio.scan(step, ((b, 0.0), 0), {"y": Y, "b": b * Y.cos()})
    return levels + level / count


def kalman(a, b):
    transition = torch.stack([a.tanh(), b.tanh(), -b.tanh(), a * 0]).reshape(2, 2) / 2

    def step(carry, y):
        mean, cov = transition @ carry[0], transition @ carry[1] @ transition.T + torch.eye(2)
        gain = torch.linalg.solve(cov[:1, :1] + 1, cov[:1]).T
        return (mean + gain[:, 0] * (y - mean[0]), cov - gain @ cov[:1]), mean[0]

    return dubio.scan(step, (torch.zeros(2), torch.eye(2)), Y)[1]


def indexed(a, b):
    effects = a * Y + b
    return dubio.scan(lambda last, t: (0.5 * last + effects[t] * Y[t - 1], last), 0.0, TIMES)[1]


def float32_threshold(a, b):
    def step(carry, dose):
        level, clock = carry
        return (0.5 * level + a * (dose >= 0.7) + b * (clock >= 100), clock + dose), level

    return dubio.scan(step, (0.0, 0.0), DOSES)[1]


def data_alone(a, b):
    return a * dubio.scan(lambda total, y: (0.9 * total + y, total), 0.0, Y)[1] + b


def branch_on_a_parameter(a, b):
    return dubio.scan(lambda last, y: (0.5 * last + (y * a if a > 0 else y * b), last), 0.0, Y)[1]


def branch_on_the_data(a, b):
    return dubio.scan(lambda last, t: (0.5 * last + (a if t == 333 else b), last), 0.0, TIMES)[1]


def counter(a, b):
    calls = 0

    def step(last, y):
        nonlocal calls
        calls += 1
        return 0.5 * last + (a if calls > 400 else b), last

    return dubio.scan(step, 0.0, Y)[1]


def iterator(a, b):
    calls = itertools.count()
    return dubio.scan(lambda last, y: (0.5 * last + (a if next(calls) > 400 else b), last), 0.0, Y)[1]


def appending(a, b):
    seen = []
    dubio.scan(lambda last, y: (seen.append(last) or 0.5 * last + a * y, None), b, Y)
    return torch.stack(seen)


def observing(a, b):
    def step(last, item):
        pyro.sample(f"y_{int(item[0])}", dist.Normal(last, 1.0), obs=item[1])
        return 0.5 * last + a, last

    return dubio.scan(step, b, (TIMES, Y))[1]


PURE = [smoothing, nested_carry, kalman, indexed, float32_threshold, data_alone, branch_on_a_parameter]


def program_of(loop):
    def program():
        a, b = pyro.sample("ab", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
        pyro.sample("y", dist.Normal(pyro.deterministic("mean", loop(a, b)), 1.0).to_event(1), obs=Y)

    return program


@pytest.mark.parametrize("loop", [*PURE, branch_on_the_data, counter, iterator, appending, observing])
def test_a_long_scan_means_what_it_does_in_plain_pyro(loop):
    density = inference.log_density(program := program_of(loop))
    for point in double([[0.3, -0.4], [-0.6, 0.8]]):
        torch.set_default_dtype(torch.float32 if loop is float32_threshold else torch.float64)
        try:
            trace = pyro.poutine.trace(pyro.condition(program, {"ab": point.requires_grad_()})).get_trace()
        finally:
            torch.set_default_dtype(torch.float32)
        total = trace.log_prob_sum()
        check_close(np.hstack(density(point)), [total.item(), *torch.autograd.grad(total, point)[0]], 1e-7)
        check_close(density.constrain(point)["mean"], trace.nodes["mean"]["value"].detach(), 1e-7, 1e-9)
    assert density.compiled
    assert density._target.density.program.scans.ran_natively == (loop in PURE)


def test_python_runs_few_of_the_steps_of_a_very_long_scan(monkeypatch):
    lengths, loop = [], dubio.inference.programs.scans.python_loop

    def counted(step, carry, inputs):
        lengths.append(len(inputs))
        return loop(step, carry, inputs)

    monkeypatch.setattr(dubio.inference.programs.scans, "python_loop", counted)
    noise = torch.randn(20_000, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    y = noise + 0.3 * (noise.cumsum(0) - noise)

    def program():
        rate = pyro.sample("rate", dist.Uniform(0.0, 1.0))
        _, forecasts = dubio.scan(lambda level, value: (level + rate * (value - level), level), 0.0, y)
        pyro.sample("y", dist.Normal(forecasts, 1.0).to_event(1), obs=y)

    trace = dubio.sample(program, method=inference.NUTS(chains=2, warmup=150, draws=500))
    assert trace.compiled
    assert sum(lengths) < 200
    assert abs(trace["rate"].mean() - 0.3) < 4 * ((1 - 0.7**2) / len(y)) ** 0.5


def test_an_index_that_runs_out_late_is_an_error():
    with pytest.raises(IndexError, match=f"index {STEPS} is out of bounds"):
        inference.log_density(program_of(lambda a, b: dubio.scan(lambda c, t: (c, a * Y[t + 1]), b, TIMES)[1]))

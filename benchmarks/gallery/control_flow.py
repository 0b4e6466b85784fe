"""Programs in which Python itself decides something from a parameter."""

import math

import pyro
import pyro.distributions as dist
import torch

from benchmarks.gallery.example import example, positive


@example(lambda: (positive(30),))
def box_cox_with_a_special_case(y):
    power, mean = pyro.sample("power", dist.Normal(0.0, 1.0)), pyro.sample("mean", dist.Normal(0.0, 1.0))
    transformed = y.log() if abs(power) < 0.2 else (y**power - 1) / power
    pyro.factor("y", (dist.Normal(mean, 1.0).log_prob(transformed) + (power - 1) * y.log()).sum())


@example(lambda: (positive(20),))
def law_of_the_minimum(harvest):
    water, light, soil = (pyro.sample(name, dist.LogNormal(0.0, 1.0)) for name in ("water", "light", "soil"))
    growth = max(min(water, light, soil), 0.5)
    with pyro.plate("plots", len(harvest)):
        pyro.sample("harvest", dist.Normal(growth, 0.5), obs=harvest)


@example(lambda: (torch.linspace(0, 6, 15), torch.randn(15)))
def keplers_equation_by_newtons_method(times, velocities):
    eccentricity = pyro.sample("eccentricity", dist.Uniform(0.0, 0.8))
    mean_anomaly = times + pyro.sample("phase", dist.Normal(0.0, 1.0))
    anomaly = mean_anomaly.clone()
    while (error := anomaly - eccentricity * anomaly.sin() - mean_anomaly).abs().max() > 1e-5:
        anomaly = anomaly - error / (1 - eccentricity * anomaly.cos())
    true = 2 * torch.atan(((1 + eccentricity) / (1 - eccentricity)).sqrt() * torch.tan(anomaly / 2))
    pyro.sample("velocities", dist.Normal(true.cos() + eccentricity, 0.5).to_event(1), obs=velocities)


@example(lambda: (torch.linspace(0, 5, 20), torch.randn(20)))
def oscillator_over_or_under_damped(t, y):
    damping = pyro.sample("damping", dist.LogNormal(0.0, 1.0))
    if damping < 1:
        frequency = torch.sqrt(1 - damping**2)
        shape = torch.cos(frequency * t)
    else:
        shape = torch.cosh(torch.sqrt(damping**2 - 1) * t)
    pyro.sample("y", dist.Normal(torch.exp(-damping * t) * shape, 0.5).to_event(1), obs=y)


@example(lambda: (torch.randn(20), torch.randn(20)))
def threshold_regression_by_masks(x, y):
    threshold = pyro.sample("threshold", dist.Normal(0.0, 1.0))
    low, high = pyro.sample("slopes", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
    mean, above = low * (x - threshold), x > threshold
    mean[above] = high * (x[above] - threshold)
    pyro.sample("y", dist.Normal(mean, 1.0).to_event(1), obs=y)


@example(lambda: (torch.randn(20, 2),))
def covariance_from_a_nested_list(y):
    a, b = pyro.sample("a", dist.HalfNormal(1.0)), pyro.sample("b", dist.HalfNormal(1.0))
    rho = pyro.sample("rho", dist.Uniform(-1.0, 1.0))
    rows = [[a**2, rho * a * b], [rho * a * b, b**2]]
    covariance = torch.stack([torch.stack(row) for row in rows])
    assert torch.det(covariance) > 0
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.MultivariateNormal(torch.zeros(2), covariance), obs=y)


@example(lambda: (torch.tensor([3.0, 8.0, 5.0, 12.0]),))
def capacity_rounded_to_whole_servers(waits):
    demand = pyro.sample("demand", dist.Uniform(1.0, 6.0))
    servers = int(demand) + 1
    idle = sum(demand**k / math.factorial(k) for k in range(servers))
    pyro.sample("waits", dist.Exponential(idle / demand.exp()).expand([4]).to_event(1), obs=waits)

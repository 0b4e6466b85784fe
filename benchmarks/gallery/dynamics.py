"""Differential equations: epidemics, pharmacokinetics, populations and physics."""

import pyro
import pyro.distributions as dist
import torch
import torch.nn.functional as F

import dubio
from benchmarks.gallery.example import counts, example, positive, walk


@example(lambda: (torch.arange(12.0), counts(11, mean=20.0)))
def sir_epidemic(days, cases):
    beta, gamma = pyro.sample("beta", dist.LogNormal(0.0, 0.5)), pyro.sample("gamma", dist.Beta(2.0, 4.0))

    def slope(t, state):
        susceptible, infected, _ = state
        infections = beta * susceptible * infected / 763
        return torch.stack([-infections, infections - gamma * infected, gamma * infected])

    path = dubio.odeint(slope, torch.tensor([758.0, 5.0, 0.0]), days)
    pyro.deterministic("reproduction", beta / gamma)
    pyro.sample("cases", dist.Poisson(path[1:, 1]).to_event(1), obs=cases)


@example(lambda: (torch.linspace(0, 4, 10), positive(10, 2)))
def predator_and_prey(years, pelts):
    rates = pyro.sample("rates", dist.LogNormal(0.0, 0.5).expand([4]).to_event(1))
    start = pyro.sample("start", dist.LogNormal(0.0, 1.0).expand([2]).to_event(1))

    def slope(t, z, a, b, c, d):
        return [(a - b * z[1]) * z[0], (d * z[0] - c) * z[1]]

    path = dubio.odeint(slope, start, years, args=tuple(rates))
    pyro.sample("pelts", dist.LogNormal(path.log(), 0.25).to_event(2), obs=pelts)


@example(lambda: (torch.tensor([0.0, 0.25, 0.5, 1.0, 2.0, 4.0]), positive(5, 3)))
def population_with_saturable_elimination(hours, levels):
    absorption, half = (
        pyro.sample("absorption", dist.LogNormal(0.0, 0.5)),
        pyro.sample("half", dist.LogNormal(1.0, 0.5)),
    )
    with pyro.plate("patients", 3):
        capacity = pyro.sample("capacity", dist.LogNormal(0.0, 0.3))

    def slope(t, amounts):
        change = torch.zeros_like(amounts)
        change[0] = -absorption * amounts[0]
        change[1] = absorption * amounts[0] - capacity * amounts[1] / (half + amounts[1])
        return change

    path = dubio.odeint(slope, torch.tensor([[10.0] * 3, [0.0] * 3]), hours)
    pyro.sample("levels", dist.LogNormal(path[1:, 1].log(), 0.3).to_event(2), obs=levels)


@example(lambda: (torch.tensor([0.0, 0.1, 1.0, 5.0]), torch.rand(4)))
def stiff_reactions(times, product):
    slow, fast = pyro.sample("slow", dist.LogNormal(0.0, 1.0)), 1000 * pyro.sample("fast", dist.LogNormal(0.0, 0.5))

    def slope(t, y):
        return [-slow * y[0], slow * y[0] - fast * y[1] ** 2, fast * y[1] ** 2]

    path = dubio.odeint(slope, [1.0, 0.0, 0.0], times, stiff=True, rtol=1e-7, atol=1e-9)
    pyro.sample("product", dist.Normal(path[:, 2], 0.2).to_event(1), obs=product)


@example(lambda: ([(0.5, 10.0), (1.0, 0.0), (2.0, 5.0), (0.5, 0.0), (3.0, 0.0)], positive(5)))
def two_compartments_with_repeated_doses(events, levels):
    out, there, back = (pyro.sample(name, dist.LogNormal(-1.0, 0.5)) for name in ("out", "there", "back"))
    system = torch.zeros(2, 2)
    system[0, 0], system[0, 1], system[1, 0], system[1, 1] = -out - there, back, there, -back
    amounts = torch.zeros(2)
    for i, (gap, dose) in enumerate(events):
        amounts = torch.linalg.matrix_exp(system * gap) @ (amounts + torch.tensor([dose, 0.0]))
        pyro.sample(f"level_{i}", dist.LogNormal(amounts[0].log(), 0.3), obs=levels[i])


@example(lambda: (walk(30),))
def pendulum_by_runge_kutta(angles):
    pull, drag = pyro.sample("pull", dist.LogNormal(1.0, 0.5)), pyro.sample("drag", dist.HalfNormal(0.5))

    def slope(state):
        return torch.stack((state[1], -pull * state[0].sin() - drag * state[1]))

    state, step, path = torch.tensor([1.0, 0.0]), 0.1, torch.zeros(len(angles), 2)
    for t in range(len(angles)):
        k1 = slope(state)
        k2 = slope(state + step / 2 * k1)
        k3 = slope(state + step / 2 * k2)
        state = state + step / 6 * (k1 + 2 * k2 + 2 * k3 + slope(state + step * k3))
        path[t] = state
    pyro.sample("angles", dist.Normal(path[:, 0], 0.3).to_event(1), obs=angles)


@example(lambda: (torch.rand(12),))
def heat_equation_on_a_rod(final):
    coarse = pyro.sample("coarse", dist.Normal(0.0, 1.0).expand([4]).to_event(1))
    diffusivity = pyro.sample("diffusivity", dist.Uniform(0.0, 0.5))
    heat = F.interpolate(coarse[None, None], size=12, mode="linear", align_corners=True)
    for _ in range(25):
        padded = F.pad(heat, (1, 1), mode="replicate")
        heat = heat + diffusivity * (padded[..., 2:] - 2 * heat + padded[..., :-2])
    pyro.sample("final", dist.Normal(heat.flatten(), 0.1).to_event(1), obs=final)

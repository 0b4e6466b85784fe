"""Recursions through time, with lists, writes in place, scans and Pyro's own state-space distributions."""

import math

import numpy as np
import pyro
import pyro.distributions as dist
import torch
import torch.nn.functional as F
from pyro import poutine
from pyro.infer.reparam import HaarReparam
from pyro.ops.tensor_utils import convolve, periodic_repeat

import dubio
from benchmarks.gallery.example import counts, example, flags, labels, positive, walk


@example(lambda: (walk(60),))
def autoregression_by_windows(y):
    weights = pyro.sample("weights", dist.Normal(0.0, 0.5).expand([3]).to_event(1))
    level, noise = pyro.sample("level", dist.Normal(0.0, 1.0)), pyro.sample("noise", dist.HalfNormal(1.0))
    lags = (y - level).unfold(0, 3, 1)[:-1]
    pyro.sample("y", dist.Normal(level + lags @ weights.flip(0), noise).to_event(1), obs=y[3:])


@example(lambda: (walk(120),))
def arma_with_a_list(y):
    mu, noise = pyro.sample("mu", dist.Normal(0.0, 1.0)), pyro.sample("noise", dist.HalfCauchy(2.5))
    phi, theta = pyro.sample("phi", dist.Uniform(-1.0, 1.0)), pyro.sample("theta", dist.Uniform(-1.0, 1.0))
    errors = [y[0] - mu]
    for t in range(1, len(y)):
        errors.append(y[t] - (mu + phi * y[t - 1] + theta * errors[-1]))
    pyro.sample("errors", dist.Normal(0.0, noise).expand([len(y)]).to_event(1), obs=torch.stack(errors))


@example(lambda: (torch.randn(80),))
def garch_in_place(returns):
    omega, alpha = pyro.sample("omega", dist.HalfNormal(1.0)), pyro.sample("alpha", dist.Uniform(0.0, 1.0))
    beta = pyro.sample("beta", dist.Uniform(0.0, 1.0 - alpha))
    variance = torch.empty(len(returns))
    variance[0] = returns.var()
    for t in range(1, len(returns)):
        variance[t] = omega + alpha * returns[t - 1] ** 2 + beta * variance[t - 1].clone()
    with pyro.plate("days", len(returns)):
        pyro.sample("returns", dist.Normal(0.0, variance.sqrt()), obs=returns)


@example(lambda: (walk(48),))
def holt_winters(y):
    alpha, beta, gamma = (pyro.sample(name, dist.Beta(2.0, 5.0)) for name in ("alpha", "beta", "gamma"))
    seasons = list(pyro.sample("seasons", dist.Normal(0.0, 1.0).expand([4]).to_event(1)))
    level, trend, forecasts = y[0], 0.0, []
    for value in y:
        season = seasons.pop(0)
        forecasts.append(level + trend + season)
        previous, level = level, alpha * (value - season) + (1 - alpha) * (level + trend)
        seasons.append(gamma * (value - previous - trend) + (1 - gamma) * season)
        trend = beta * (level - previous) + (1 - beta) * trend
    pyro.sample("y", dist.Normal(torch.stack(forecasts), 0.5).to_event(1), obs=y)


@example(lambda: (5 + positive(60),))
def seasonal_smoothing_by_scan(y):
    rate, seasonal_rate = pyro.sample("rate", dist.Beta(2.0, 2.0)), pyro.sample("seasonal_rate", dist.Beta(2.0, 2.0))
    first = pyro.sample("first", dist.LogNormal(0.0, 0.3).expand([6]).to_event(1))

    def step(carry, value):
        level, seasons = carry
        updated = rate * value / seasons[0] + (1 - rate) * level
        latest = seasonal_rate * value / updated + (1 - seasonal_rate) * seasons[0]
        return (updated, torch.cat([seasons[1:], latest[None]])), level * seasons[0]

    _, forecasts = dubio.scan(step, (y[0], first), y)
    pyro.sample("y", dist.StudentT(4.0, forecasts, forecasts**0.5).to_event(1), obs=y)


@example(lambda: (torch.randn(40),))
def stochastic_volatility_site_by_site(returns):
    mu, phi = pyro.sample("mu", dist.Normal(0.0, 2.0)), pyro.sample("phi", dist.Uniform(-1.0, 1.0))
    sigma = pyro.sample("sigma", dist.HalfCauchy(1.0))
    h = pyro.sample("h_0", dist.Normal(mu, sigma / torch.sqrt(1 - phi**2)))
    for t, value in enumerate(returns.tolist(), 1):
        h = pyro.sample(f"h_{t}", dist.Normal(mu + phi * (h - mu), sigma))
        pyro.sample(f"return_{t}", dist.Normal(0.0, (h / 2).exp()), obs=torch.tensor(value))


@example(lambda: (torch.randn(50),))
def volatility_in_a_wavelet_basis(returns):
    step = pyro.sample("step", dist.Exponential(5.0))
    with poutine.reparam(config={"shocks": HaarReparam()}):
        shocks = pyro.sample("shocks", dist.Normal(0.0, 0.2).expand([len(returns)]).to_event(1))
    pyro.sample("returns", dist.StudentT(5.0, 0.0, (0.2 * step * shocks.cumsum(-1)).exp()).to_event(1), obs=returns)


@example(lambda: (walk(30, 1).masked_fill(flags(30, 1, chance=0.15).bool(), math.nan),))
def kalman_filter_with_gaps(y):
    drift = pyro.sample("drift", dist.HalfNormal(torch.ones(2)).to_event(1))
    noise = pyro.sample("noise", dist.HalfNormal(1.0))
    move, look = torch.tensor([[1.0, 1.0], [0.0, 1.0]]), torch.tensor([[1.0, 0.0]])
    mean, covariance = torch.zeros(2), torch.eye(2)
    for t in range(len(y)):
        mean, covariance = move @ mean, move @ covariance @ move.T + torch.diag(drift**2)
        if not torch.isnan(y[t]).any():
            innovation = look @ covariance @ look.T + noise**2
            pyro.sample(f"y_{t}", dist.MultivariateNormal(look @ mean, innovation), obs=y[t])
            gain = covariance @ look.T @ torch.inverse(innovation)
            mean, covariance = mean + gain @ (y[t] - look @ mean), (torch.eye(2) - gain @ look) @ covariance


@example(lambda: (walk(21, 2),))
def gaussian_hmm_distribution(y):
    move = pyro.sample("move", dist.Normal(0.0, 0.5).expand([2, 2]).to_event(2))
    drift, noise = (pyro.sample(name, dist.LogNormal(0.0, 1.0).expand([2]).to_event(1)) for name in ("drift", "noise"))
    start = dist.MultivariateNormal(torch.zeros(2), torch.eye(2))
    moves, looks = (dist.Normal(torch.zeros(2), scale).to_event(1) for scale in (drift, noise))
    pyro.sample("y", dist.GaussianHMM(start, move / 2, moves, torch.eye(2), looks, duration=len(y)), obs=y)


@example(lambda: (walk(30, 2),))
def vector_autoregression(y):
    lags = pyro.sample("lags", dist.Normal(0.0, 0.5).expand([2, 2, 2]).to_event(3))
    correlation = pyro.sample("correlation", dist.LKJCholesky(2, 2.0))
    scales = pyro.sample("scales", dist.HalfNormal(1.0).expand([2]).to_event(1))
    mean = torch.einsum("lij,ltj->ti", lags, torch.stack([y[1:-1], y[:-2]]))
    with pyro.plate("time", len(y) - 2):
        pyro.sample("y", dist.MultivariateNormal(mean, scale_tril=scales.diag_embed() @ correlation), obs=y[2:])


@example(lambda: (torch.linspace(0, 1, 56), walk(56)))
def trend_with_change_points_and_seasons(t, y):
    knots = torch.linspace(0.1, 0.8, 6)
    changes = pyro.sample("changes", dist.Laplace(0.0, 0.1).expand([6]).to_event(1))
    weekday = pyro.sample("weekday", dist.Normal(0.0, 1.0).expand([7]).to_event(1))
    waves = pyro.sample("waves", dist.Normal(0.0, 1.0).expand([6]).to_event(1))
    angles = 2 * np.pi * torch.outer(t, torch.arange(1.0, 4.0))
    mean = F.relu(t[:, None] - knots) @ changes + torch.cat([angles.sin(), angles.cos()], -1) @ waves
    pyro.sample("y", dist.Normal(mean + periodic_repeat(weekday, len(t), dim=-1), 0.3).to_event(1), obs=y)


@example(lambda: (positive(2, 40), torch.randn(40)))
def media_mix_with_carry_over(spend, sales):
    with pyro.plate("channels", 2):
        retention = pyro.sample("retention", dist.Beta(2.0, 2.0))
        effect = pyro.sample("effect", dist.HalfNormal(1.0))
    weights = F.normalize(retention[:, None] ** torch.arange(6), p=1, dim=-1)
    stock = F.conv1d(F.pad(spend, (5, 0))[None], weights.flip(-1)[:, None], groups=2)[0]
    pyro.sample("sales", dist.Normal(effect @ torch.tanh(stock), 1.0).to_event(1), obs=sales)


@example(lambda: (counts(30, mean=8.0),))
def renewal_equation(cases):
    interval = torch.tensor([0.1, 0.3, 0.3, 0.2, 0.1])
    weekly = pyro.sample("weekly", dist.Normal(0.0, 0.1).expand([5]).to_event(1))
    reproduction = (0.2 * weekly.cumsum(0)).exp().repeat_interleave(7)
    infections = pyro.sample("seed", dist.LogNormal(2.0, 1.0)).repeat(5)
    for t in range(len(cases)):
        new = reproduction[t] * torch.dot(infections[-5:], interval.flip(0))
        infections = torch.cat([infections, new.unsqueeze(0)])
    reported = convolve(infections, torch.tensor([0.2, 0.5, 0.3]))[5 : 5 + len(cases)]
    pyro.sample("cases", dist.Poisson(reported).to_event(1), obs=cases)


@example(lambda: (labels(2, 50), flags(50)))
def q_learning_in_a_bandit_task(choices, rewards):
    rate, sharpness = pyro.sample("rate", dist.Beta(1.0, 1.0)), pyro.sample("sharpness", dist.Gamma(2.0, 1.0))
    values = torch.zeros(2)
    for t, (choice, reward) in enumerate(zip(choices, rewards, strict=True)):
        pyro.sample(f"choice_{t}", dist.Categorical(logits=sharpness * values), obs=choice)
        values = values.clone()
        values[choice] += rate * (reward - values[choice])

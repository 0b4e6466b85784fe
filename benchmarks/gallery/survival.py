"""Times to an event, censoring, truncation and extremes."""

import math

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.distributions import constraints

import dubio
from benchmarks.gallery.example import counts, example, flags, labels, positive


@example(lambda: (torch.randn(40, 2), positive(40), flags(40, chance=0.7)))
def censored_weibull(x, time, event):
    beta = pyro.sample("beta", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
    shape = pyro.sample("shape", dist.Gamma(2.0, 2.0))
    scale = torch.exp(x @ beta)
    with pyro.plate("patients", len(time)):
        with poutine.mask(mask=event == 1):
            pyro.sample("time", dist.Weibull(scale, shape), obs=time)
        with poutine.mask(mask=event == 0):
            pyro.factor("survived", -((time / scale) ** shape))


@example(lambda: (torch.randn(30, 2), positive(30), flags(30, chance=0.7)))
def cox_partial_likelihood(x, time, event):
    beta = pyro.sample("beta", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
    risk = x @ beta
    at_risk = time.unsqueeze(0) >= time.unsqueeze(1)
    totals = risk.expand(len(time), -1).masked_fill(~at_risk, -float("inf")).logsumexp(1)
    pyro.factor("partial", ((risk - totals) * event).sum())


@example(lambda: (positive(30), flags(30), labels(5, 30)))
def piecewise_hazard_with_frailty(time, event, clinic):
    starts = torch.tensor([0.0, 0.5, 1.0, 2.0])
    hazard = pyro.sample("hazard", dist.Gamma(1.0, 1.0).expand([4]).to_event(1))
    k = pyro.sample("k", dist.LogNormal(1.0, 0.5))
    with pyro.plate("clinics", 5):
        frailty = pyro.sample("frailty", dist.Gamma(k, k))
    exposure = torch.minimum((time[:, None] - starts).clamp(min=0), torch.tensor([0.5, 0.5, 1.0, math.inf]))
    current = hazard[torch.bucketize(time, starts) - 1] * frailty[clinic]
    pyro.factor("events", (torch.xlogy(event, current) - frailty[clinic] * (exposure @ hazard)).sum())


@example(lambda: (torch.randn(40), torch.randn(40).clamp(min=0)))
def tobit(x, y):
    slope, noise = pyro.sample("slope", dist.Normal(0.0, 1.0)), pyro.sample("noise", dist.HalfNormal(1.0))
    censored = torch.special.log_ndtr(-slope * x / noise)
    pyro.factor("y", torch.where(y > 0, dist.Normal(slope * x, noise).log_prob(y), censored).sum())


@example(lambda: (torch.randn(40).clamp(max=0.75),))
def censored_student_t(y):
    df, centre = pyro.sample("df", dist.Gamma(2.0, 0.1)), pyro.sample("centre", dist.Normal(0.0, 1.0))
    scale = pyro.sample("scale", dist.HalfNormal(1.0))
    pyro.sample("y", dist.StudentT(df, centre, scale).expand([int((y < 0.75).sum())]).to_event(1), obs=y[y < 0.75])
    t = (0.75 - centre) / scale
    tail = 0.5 * dubio.betainc(df / 2, 0.5, df / (df + t**2))
    pyro.factor("censored", (y == 0.75).sum() * torch.where(t > 0, tail, 1 - tail).log())


@example(lambda: (counts(30).clamp(max=6),))
def truncated_negative_binomial(y):
    size, chance = pyro.sample("size", dist.LogNormal(1.0, 1.0)), pyro.sample("chance", dist.Beta(2.0, 2.0))
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.NegativeBinomial(size, chance), obs=y)
        pyro.factor("at_most_six", -dubio.betainc(size, 7.0, 1 - chance).log())


@example(lambda: (counts(25, mean=2.0),))
def interval_censored_gamma_delays(days):
    shape, rate = pyro.sample("shape", dist.LogNormal(1.0, 0.5)), pyro.sample("rate", dist.LogNormal(0.0, 0.5))
    delay = dist.Gamma(shape, rate / 3)
    pyro.factor("days", torch.log(delay.cdf(days + 1.5) - delay.cdf(days + 0.5)).sum())


@example(lambda: (positive(30), flags(30)))
def cure_fraction(time, event):
    cured = pyro.sample("cured", dist.Beta(2.0, 2.0))
    others = dist.LogNormal(pyro.sample("mu", dist.Normal(0.0, 1.0)), 1 + pyro.sample("sigma", dist.HalfNormal(1.0)))
    seen = (1 - cured).log() + others.log_prob(time)
    unseen = torch.log(cured + (1 - cured) * (1 - others.cdf(time)))
    pyro.factor("time", (event * seen + (1 - event) * unseen).sum())


class GeneralisedExtremeValue(dist.TorchDistribution):
    arg_constraints = {"scale": constraints.positive}  # noqa: RUF012
    support = constraints.real

    def __init__(self, loc, scale, shape):
        self.loc, self.scale, self.tail = torch.broadcast_tensors(loc, scale, shape)
        super().__init__(self.loc.shape)

    def log_prob(self, value):
        t = (1 + self.tail * (value - self.loc) / self.scale).pow(-1 / self.tail)
        return (self.tail + 1) * t.log() - t - self.scale.log()


@example(lambda: (2 + positive(30),))
def annual_maxima(y):
    loc = pyro.sample("loc", dist.Uniform(0.0, y.min()))
    scale, shape = pyro.sample("scale", dist.HalfNormal(2.0)), pyro.sample("shape", dist.Uniform(0.0, 0.5))
    with pyro.plate("years", len(y)):
        pyro.sample("y", GeneralisedExtremeValue(loc, scale, shape), obs=y)
    pyro.deterministic("century", loc + scale / shape * ((-math.log(0.99)) ** -shape - 1))


@example(lambda: ((10 * torch.rand(25)).sort().values,))
def hawkes_process(times):
    base, jump, decay = (pyro.sample(name, dist.Exponential(1.0)) for name in ("base", "jump", "decay"))
    excitation, total = 0.0, base.log()
    for gap in times.diff():
        excitation = torch.exp(-decay * gap) * (1 + excitation)
        total += torch.log(base + jump * excitation)
    pyro.factor("times", total - 10 * base + jump / decay * torch.expm1(-decay * (10 - times)).sum())

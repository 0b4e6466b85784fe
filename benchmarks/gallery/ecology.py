"""Capture-recapture, occupancy and abundance."""

import pyro
import pyro.distributions as dist
import torch
import torch.nn.functional as F
from pyro import poutine

from benchmarks.gallery.example import counts, example, flags, labels


@example(lambda: (flags(12, 6), flags(12)))
def cormack_jolly_seber(captures, sex):
    female, male = pyro.sample("female", dist.Uniform(0.0, 1.0)), pyro.sample("male", dist.Uniform(0.0, 1.0))
    detection = pyro.sample("detection", dist.Uniform(0.0, 1.0))
    survival = sex * male + (1 - sex) * female
    with pyro.plate("animals", len(captures), dim=-1):
        alive, marked = torch.ones(len(captures)), torch.zeros(len(captures)).bool()
        for t in pyro.markov(range(captures.size(1))):
            with poutine.mask(mask=marked):
                chance = marked.float() * survival * alive + (1 - marked.float())
                alive = pyro.sample(f"alive_{t}", dist.Bernoulli(chance), infer={"enumerate": "parallel"})
                pyro.sample(f"seen_{t}", dist.Bernoulli(detection * alive), obs=captures[:, t])
            marked = marked | captures[:, t].bool()


@example(lambda: (F.pad(flags(10, 5), (1, 0), value=1.0),))
def recapture_by_the_last_sighting(captures):
    survival = pyro.sample("survival", dist.Beta(1.0, 1.0).expand([5]).to_event(1))
    detection = pyro.sample("detection", dist.Beta(1.0, 1.0))
    unseen = torch.ones(6)
    for t in reversed(range(5)):
        unseen[t] = 1 - survival[t] + survival[t] * (1 - detection) * unseen[t + 1].clone()
    for i, history in enumerate(captures):
        last = history.nonzero().max().item()
        between = dist.Bernoulli(detection).log_prob(history[1 : last + 1]).sum()
        pyro.factor(f"animal_{i}", survival[:last].log().sum() + between + unseen[last].log())


@example(lambda: (torch.randn(15), torch.randn(3, 15), flags(3, 15) * flags(15)))
def site_occupancy(forest, wind, detections):
    a, b, c, d = pyro.sample("coefficients", dist.Normal(0.0, 1.5).expand([4]).to_event(1)).unbind()
    with pyro.plate("sites", 15):
        occupied = pyro.sample("occupied", dist.Bernoulli(logits=a + b * forest))
        with pyro.plate("visits", 3):
            pyro.sample("detections", dist.Bernoulli(occupied * torch.sigmoid(c + d * wind)), obs=detections)
    pyro.deterministic("total", occupied.sum(-1))


@example(lambda: (counts(10, 3, mean=2.0),))
def n_mixture(seen):
    rate, detection = pyro.sample("rate", dist.Gamma(2.0, 0.5)), pyro.sample("detection", dist.Beta(2.0, 2.0))
    sizes = torch.arange(25.0)
    with pyro.plate("sites", 10, dim=-2):
        size = pyro.sample("size", dist.Categorical(logits=dist.Poisson(rate).log_prob(sizes)))
        with pyro.plate("visits", 3, dim=-1):
            pyro.sample("seen", dist.ExtendedBinomial(size.float(), detection), obs=seen)


@example(lambda: (torch.cat([1 + labels(3, 10), torch.zeros(15)]),))
def closed_population_by_augmentation(times_caught):
    inclusion = pyro.sample("inclusion", dist.Uniform(0.0, 1.0))
    mean, spread = pyro.sample("mean", dist.Logistic(0.0, 1.0)), pyro.sample("spread", dist.HalfNormal(1.0))
    with pyro.plate("animals", len(times_caught)):
        logits = pyro.sample("logits", dist.Normal(mean, spread))
        likelihood = dist.ZeroInflatedDistribution(dist.Binomial(5, logits=logits), gate=1 - inclusion)
        pyro.sample("times_caught", likelihood, obs=times_caught)


@example(lambda: (torch.cartesian_prod(torch.arange(3.0), torch.arange(3.0)), counts(6, 9, mean=0.5)))
def spatial_capture_recapture(traps, catches):
    rate, reach = pyro.sample("rate", dist.Exponential(1.0)), pyro.sample("reach", dist.LogNormal(0.0, 0.5))
    with pyro.plate("animals", len(catches)):
        home = pyro.sample("home", dist.Uniform(-1.0, 3.0).expand([2]).to_event(1))
        expected = rate * torch.exp(-torch.cdist(home, traps).square() / (2 * reach**2))
        pyro.sample("catches", dist.Poisson(expected).to_event(1), obs=catches)


@example(lambda: (torch.rand(30),))
def distance_sampling(distances):
    scale, shape = pyro.sample("scale", dist.LogNormal(-1.0, 1.0)), pyro.sample("shape", dist.Uniform(1.0, 3.0))

    def detection(distance):
        return 1 - torch.exp(-((distance / scale) ** -shape))

    grid = torch.linspace(0.01, 1, 50)
    pyro.factor("distances", torch.log(detection(distances) / torch.trapezoid(detection(grid), grid)).sum())

"""Mixtures, topics, raters and change points, most with discrete sites that are summed out."""

import pyro
import pyro.distributions as dist
import torch
import torch.nn.functional as F
from pyro.ops.indexing import Vindex

from benchmarks.gallery.example import counts, example, flags, labels


@example(lambda: (torch.randn(40, 2),))
def gaussian_mixture(y):
    weights = pyro.sample("weights", dist.Dirichlet(0.5 * torch.ones(3)))
    with pyro.plate("components", 3):
        means = pyro.sample("means", dist.MultivariateNormal(torch.zeros(2), 4 * torch.eye(2)))
        scales = pyro.sample("scales", dist.LogNormal(0.0, 1.0).expand([2]).to_event(1))
        factors = pyro.sample("factors", dist.LKJCholesky(2, 1.0))
    with pyro.plate("data", len(y)):
        z = pyro.sample("z", dist.Categorical(weights))
        pyro.sample("y", dist.MultivariateNormal(means[z], scale_tril=(scales[..., None] * factors)[z]), obs=y)


@example(lambda: (counts(40),))
def stick_breaking(y):
    alpha = pyro.sample("alpha", dist.Gamma(1.0, 1.0))
    with pyro.plate("sticks", 7):
        breaks = pyro.sample("breaks", dist.Beta(1.0, alpha))
    with pyro.plate("atoms", 8):
        rates = pyro.sample("rates", dist.Gamma(3.0, 0.5))
    weights = F.pad(breaks, (0, 1), value=1) * F.pad((1 - breaks).cumprod(-1), (1, 0), value=1)
    with pyro.plate("data", len(y)):
        z = pyro.sample("z", dist.Categorical(weights), infer={"enumerate": "parallel"})
        pyro.sample("y", dist.Poisson(rates[z]), obs=y)


@example(lambda: (torch.randn(40, 2), torch.randn(40)))
def mixture_of_experts(x, y):
    gates = pyro.sample("gates", dist.Normal(0.0, 1.0).expand([3, 2]).to_event(2))
    slopes = pyro.sample("slopes", dist.Normal(0.0, 1.0).expand([3, 2]).to_event(2))
    experts = dist.Normal(F.linear(x, slopes), torch.tensor([0.5, 1.0, 2.0]))
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.MixtureSameFamily(dist.Categorical(logits=F.linear(x, gates)), experts), obs=y)


@example(lambda: (torch.randn(30),))
def outliers(y):
    share, mean = pyro.sample("share", dist.Beta(1.0, 9.0)), pyro.sample("mean", dist.Normal(0.0, 3.0))
    with pyro.plate("data", len(y)):
        wild = pyro.sample("wild", dist.Bernoulli(share)).bool()
        pyro.sample("y", dist.MaskedMixture(wild, dist.Normal(mean, 1.0), dist.Cauchy(0.0, 5.0)), obs=y)


@example(lambda: (labels(12, 9, 5),))
def latent_dirichlet_allocation(words):
    with pyro.plate("topics", 3):
        vocabulary = pyro.sample("vocabulary", dist.Dirichlet(torch.ones(12) / 2))
    with pyro.plate("documents", 5):
        shares = pyro.sample("shares", dist.Dirichlet(torch.ones(3)))
        with pyro.plate("positions", 9):
            topic = pyro.sample("topic", dist.Categorical(shares), infer={"enumerate": "parallel"})
            pyro.sample("words", dist.Categorical(vocabulary[topic]), obs=words)


@example(lambda: (counts(6, 10),))
def correlated_topics(bags):
    topics = pyro.sample("topics", dist.Normal(0.0, 1.0).expand([3, 10]).to_event(2)).softmax(-1)
    with pyro.plate("documents", len(bags)):
        shares = pyro.sample("shares", dist.LogisticNormal(torch.zeros(2), torch.ones(2)))
        pyro.sample("bags", dist.Multinomial(int(bags.sum(-1).max()), shares @ topics), obs=bags)


@example(lambda: (torch.tensor([0, 0, 1, 2, 3]), labels(3, 20, 5)))
def dawid_skene(raters, ratings):
    with pyro.plate("raters", 4, dim=-2), pyro.plate("classes", 3):
        confusion = pyro.sample("confusion", dist.Dirichlet(torch.ones(3) + 2 * torch.eye(3)))
    prevalence = pyro.sample("prevalence", dist.Dirichlet(torch.ones(3)))
    with pyro.plate("items", len(ratings), dim=-2):
        truth = pyro.sample("truth", dist.Categorical(prevalence))
        with pyro.plate("positions", 5):
            pyro.sample("ratings", dist.Categorical(Vindex(confusion)[raters, truth, :]), obs=ratings)


@example(lambda: (labels(3, 15, 4),))
def raters_who_guess(ratings):
    with pyro.plate("raters", 4):
        habit = pyro.sample("habit", dist.Dirichlet(torch.full((3,), 10.0)))
        care = pyro.sample("care", dist.Beta(0.5, 0.5))
    with pyro.plate("items", len(ratings), dim=-2):
        truth = pyro.sample("truth", dist.Categorical(logits=torch.zeros(3)))
        with pyro.plate("positions", 4):
            guesses = pyro.sample("guesses", dist.Bernoulli(1 - care))
            probs = torch.where(guesses[..., None] == 0, F.one_hot(truth, 3).float(), habit)
            pyro.sample("ratings", dist.Categorical(probs), obs=ratings)


@example(lambda: (flags(30, 5),))
def latent_classes_one_hot(answers):
    shares = pyro.sample("shares", dist.Dirichlet(torch.ones(3)))
    profiles = pyro.sample("profiles", dist.Beta(1.0, 1.0).expand([3, 5]).to_event(2))
    with pyro.plate("people", len(answers)):
        member = pyro.sample("member", dist.OneHotCategorical(shares))
        pyro.sample("answers", dist.Bernoulli(member @ profiles).to_event(1), obs=answers)


@example(lambda: (counts(40),))
def switch_point(y):
    early, late = pyro.sample("early", dist.Exponential(0.3)), pyro.sample("late", dist.Exponential(0.3))
    switch = pyro.sample("switch", dist.Categorical(torch.ones(len(y))))
    pyro.deterministic("year", 1851 + switch)
    with pyro.plate("years", len(y)) as year:
        pyro.sample("y", dist.Poisson(torch.where(year < switch, early, late)), obs=y)


@example(lambda: (counts(30),))
def change_point_at_a_continuous_time(y):
    before, after = pyro.sample("before", dist.Exponential(0.3)), pyro.sample("after", dist.Exponential(0.3))
    day = (pyro.sample("when", dist.Uniform(0.0, 1.0)) * len(y)).long()
    rates = torch.cat([before.expand((day,)), after.expand((len(y) - day,))])
    with pyro.plate("days", len(y)):
        pyro.sample("y", dist.Poisson(rates), obs=y)


@example(lambda: (torch.randn(25, 4), torch.randn(25)))
def spike_and_slab(x, y):
    beta, mean = pyro.sample("beta", dist.Normal(0.0, 1.0).expand([4]).to_event(1)), 0.0
    for j in pyro.plate("columns", 4):
        mean = mean + pyro.sample(f"included_{j}", dist.Bernoulli(0.3)) * beta[j] * x[:, j]
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y)


@example(lambda: (flags(30),))
def sprinkler_network(wet):
    table = pyro.sample("table", dist.Beta(1.0, 1.0).expand([2, 2]).to_event(2))
    with pyro.plate("days", len(wet)):
        cloudy = pyro.sample("cloudy", dist.Bernoulli(0.5)).long()
        rain = pyro.sample("rain", dist.Bernoulli(torch.tensor([0.2, 0.8])[cloudy])).long()
        sprinkler = pyro.sample("sprinkler", dist.Bernoulli(torch.tensor([0.5, 0.1])[cloudy])).long()
        pyro.sample("wet", dist.Bernoulli(table[rain, sprinkler]), obs=wet)

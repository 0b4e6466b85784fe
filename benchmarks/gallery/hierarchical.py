"""Partial pooling, item response, ratings and spatial effects."""

import pyro
import pyro.distributions as dist
import torch
import torch.nn.functional as F
from pyro import poutine
from pyro.distributions import transforms
from pyro.infer.reparam import LocScaleReparam, TransformReparam

from benchmarks.gallery.example import counts, example, flags, labels, positive, ring


@example(lambda: (10 * torch.randn(8), 10 * positive(8)))
def eight_schools(y, error):
    mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = pyro.sample("tau", dist.HalfCauchy(5.0))
    with pyro.plate("schools", 8), poutine.reparam(config={"theta": LocScaleReparam(0.0)}):
        theta = pyro.sample("theta", dist.Normal(mu, tau))
        pyro.sample("y", dist.Normal(theta, error), obs=y)
    pyro.deterministic("ranks", theta.argsort().argsort())


@example(lambda: ())
def neals_funnel():
    y = pyro.sample("y", dist.Normal(0.0, 3.0))
    standard = dist.Normal(torch.zeros(9), 1.0).to_event(1)
    with poutine.reparam(config={"x": TransformReparam()}):
        pyro.sample("x", dist.TransformedDistribution(standard, transforms.AffineTransform(0.0, (y / 2).exp())))


@example(lambda: (labels(6, 60), torch.randn(60), torch.randn(60)))
def correlated_slopes(group, x, y):
    means = pyro.sample("means", dist.Normal(torch.zeros(2), 5.0).to_event(1))
    scales = pyro.sample("scales", dist.Exponential(torch.ones(2)).to_event(1))
    factor = pyro.sample("factor", dist.LKJCholesky(2, torch.tensor(2.0)))
    pyro.deterministic("correlation", (factor @ factor.T)[0, 1])
    with pyro.plate("groups", 6):
        effects = pyro.sample("effects", dist.MultivariateNormal(means, scale_tril=torch.diag(scales) @ factor))
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.Normal(effects[group, 0] + effects[group, 1] * x, 1.0), obs=y)


@example(lambda: (torch.full((18,), 45.0), counts(18, mean=12.0)))
def batting_averages(at_bats, hits):
    mean = pyro.sample("mean", dist.Uniform(0.0, 1.0))
    kappa = pyro.sample("kappa", dist.Pareto(1.0, 1.5))
    with pyro.plate("players", len(hits)):
        ability = pyro.sample("ability", dist.Beta(mean * kappa, (1 - mean) * kappa))
        pyro.sample("hits", dist.Binomial(at_bats, ability), obs=hits)
    pyro.deterministic("is_best", F.one_hot(ability.argmax(), len(hits)))
    pyro.deterministic("quartiles", torch.quantile(ability, torch.tensor([0.25, 0.75])))


@example(lambda: ({"age": labels(4, 80), "region": labels(5, 80)}, flags(80), counts(4, 5, mean=100.0)))
def poststratification(factors, vote, census):
    effects = {}
    for name, index in factors.items():
        scale = pyro.sample(f"{name}_scale", dist.HalfNormal(1.0))
        free = pyro.sample(name, dist.Normal(0.0, 1.0).expand([index.max().item()]).to_event(1))
        effects[name] = scale * torch.cat([free, -free.sum(0, keepdim=True)])
    with pyro.plate("people", len(vote)):
        pyro.sample("vote", dist.Bernoulli(logits=sum(effects[name][factors[name]] for name in factors)), obs=vote)
    age, region = torch.meshgrid(effects["age"], effects["region"], indexing="ij")
    pyro.deterministic("share", (torch.sigmoid(age + region) * census).sum() / census.sum())


@example(lambda: (flags(15, 6), flags(15, 6, chance=0.8).bool()))
def three_parameter_item_response(answers, asked):
    people, items = pyro.plate("people", 15, dim=-2), pyro.plate("items", 6, dim=-1)
    with people:
        ability = pyro.sample("ability", dist.Normal(0.0, 1.0))
    with items:
        difficulty = pyro.sample("difficulty", dist.Normal(0.0, 2.0))
        slope = pyro.sample("slope", dist.LogNormal(0.0, 0.5))
        guess = pyro.sample("guess", dist.Beta(5.0, 17.0))
    with people, items, poutine.mask(mask=asked):
        chance = guess + (1 - guess) * torch.sigmoid(slope * (ability - difficulty))
        pyro.sample("answers", dist.Bernoulli(chance), obs=answers)


@example(lambda: (labels(10, 50), labels(4, 50), labels(4, 50)))
def partial_credit(person, item, score):
    ability = pyro.sample("ability", dist.Normal(0.0, 1.0).expand([10]).to_event(1))
    steps = pyro.sample("steps", dist.Normal(0.0, 2.0).expand([4, 3]).to_event(2))
    gains = torch.hstack([torch.zeros(len(score), 1), ability[person, None] - steps[item]])
    pyro.factor("score", F.log_softmax(gains.cumsum(1), dim=1).gather(1, score[:, None]).sum())


@example(lambda: (torch.rand(12, 6).argsort(1)[:, :4],))
def plackett_luce(rankings):
    skill = pyro.sample("skill", dist.Normal(0.0, 1.0).expand([6]).to_event(1))
    ordered = skill[rankings]
    pyro.factor("rankings", (ordered - ordered.flip(-1).logcumsumexp(-1).flip(-1)).sum())


@example(lambda: (labels(6, 30), labels(6, 30), counts(30, 2, mean=1.4)))
def football_scores(home, away, goals):
    advantage = pyro.sample("advantage", dist.Normal(0.0, 1.0))
    with pyro.plate("teams", 6):
        attack = pyro.sample("attack", dist.Normal(0.0, 1.0))
        defence = pyro.sample("defence", dist.Normal(0.0, 1.0))
    attack = attack - attack.mean()
    rates = torch.column_stack([advantage + attack[home] - defence[away], attack[away] - defence[home]]).exp()
    with pyro.plate("matches", len(goals)):
        pyro.sample("goals", dist.Poisson(rates).to_event(1), obs=goals)


@example(lambda: ([torch.randn(size) for size in (3, 7, 1, 4, 9, 2, 5, 5, 6, 3)],))
def ragged_groups_in_sequential_plates(groups):
    spread = pyro.sample("spread", dist.HalfNormal(1.0))
    for g in pyro.plate("groups", len(groups)):
        mean = pyro.sample(f"mean_{g}", dist.Normal(0.0, spread))
        for i in pyro.plate(f"rows_{g}", len(groups[g])):
            pyro.sample(f"y_{g}_{i}", dist.Normal(mean, 1.0), obs=groups[g][i])


@example(lambda: (ring(15).triu().nonzero().T, 3 * positive(15), counts(15)))
def besag_york_mollie(edges, expected, cases):
    sigma, rho = pyro.sample("sigma", dist.HalfNormal(1.0)), pyro.sample("rho", dist.Beta(0.5, 0.5))
    with pyro.plate("regions", len(cases)):
        noise = pyro.sample("noise", dist.Normal(0.0, 1.0))
        field = pyro.sample("field", dist.Normal(0.0, 1.0).mask(False))
    differences = field[edges[0]] - field[edges[1]]
    pyro.factor("icar", -0.5 * torch.dot(differences, differences))
    pyro.sample("centre", dist.Normal(0.0, 0.01 * len(cases)), obs=field.sum())
    risk = sigma * (torch.sqrt(1 - rho) * noise + torch.sqrt(rho / 0.6) * field)
    pyro.sample("cases", dist.Poisson(expected * risk.exp()).to_event(1), obs=cases)


@example(lambda: (ring(12), counts(12)))
def conditional_autoregression(adjacency, cases):
    tau, alpha = pyro.sample("tau", dist.Gamma(2.0, 2.0)), pyro.sample("alpha", dist.Uniform(0.0, 1.0))
    precision = tau * (torch.diag(adjacency.sum(1)) - alpha * adjacency)
    field = pyro.sample("field", dist.MultivariateNormal(torch.zeros(12), precision_matrix=precision))
    pyro.sample("cases", dist.Poisson(field.exp()).to_event(1), obs=cases)


@example(lambda: (ring(12) / 4, torch.randn(12), torch.randn(12)))
def spatial_lag(weights, x, y):
    rho, beta = pyro.sample("rho", dist.Uniform(-1.0, 1.0)), pyro.sample("beta", dist.Normal(0.0, 1.0))
    system = torch.eye(len(y)) - rho * weights
    pyro.factor("jacobian", torch.slogdet(system).logabsdet)
    pyro.sample("residuals", dist.Normal(beta * x, 1.0).to_event(1), obs=system @ y)

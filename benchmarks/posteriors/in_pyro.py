"""The posteriors as plain Pyro programs. Nothing here is written for dubio's compiler."""

import math

import pyro
import pyro.distributions as dist
import torch
from pyro.distributions import constraints
from torch import Tensor

import dubio

ENUMERATE = {"enumerate": "parallel"}


def _flat(name: str, support: constraints.Constraint = constraints.real, *shape: int) -> Tensor:
    return pyro.sample(name, dist.ImproperUniform(support, (), shape))


def _observe(mean: Tensor, sd: Tensor, y: Tensor) -> None:
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(mean, sd), obs=y)


def eight_schools(sigma: Tensor, y: Tensor) -> None:
    mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = pyro.sample("tau", dist.HalfCauchy(5.0))
    with pyro.plate("schools", len(y)):
        offset = pyro.sample("theta_trans", dist.Normal(0.0, 1.0))
        theta = pyro.deterministic("theta", mu + tau * offset, event_dim=0)
        pyro.sample("y", dist.Normal(theta, sigma), obs=y)


def kidiq(x: Tensor, y: Tensor) -> None:
    beta = _flat("beta", constraints.real, 2)
    _observe(beta[0] + beta[1] * x, pyro.sample("sigma", dist.HalfCauchy(2.5)), y)


def earnings(x: Tensor, y: Tensor) -> None:
    beta = _flat("beta", constraints.real, 2)
    _observe(beta[0] + beta[1] * x, _flat("sigma", constraints.positive), y)


def diamonds(x: Tensor, y: Tensor) -> None:
    b = pyro.sample("b", dist.Normal(0.0, 1.0).expand([x.shape[1]]).to_event(1))
    intercept = pyro.sample("Intercept", dist.StudentT(3.0, 8.0, 10.0))
    _observe(intercept + x @ b, pyro.sample("sigma", dist.FoldedDistribution(dist.StudentT(3.0, 0.0, 10.0))), y)


def kilpisjarvi(x: Tensor, y: Tensor, pmualpha: float, psalpha: float, pmubeta: float, psbeta: float) -> None:
    alpha = pyro.sample("alpha", dist.Normal(pmualpha, psalpha))
    beta = pyro.sample("beta", dist.Normal(pmubeta, psbeta))
    _observe(alpha + beta * x, _flat("sigma", constraints.positive), y)


def blr(x: Tensor, y: Tensor) -> None:
    beta = pyro.sample("beta", dist.Normal(0.0, 10.0).expand([x.shape[1]]).to_event(1))
    _observe(x @ beta, pyro.sample("sigma", dist.HalfNormal(10.0)), y)


def ark(x: Tensor, y: Tensor) -> None:
    alpha = pyro.sample("alpha", dist.Normal(0.0, 10.0))
    beta = pyro.sample("beta", dist.Normal(0.0, 10.0).expand([x.shape[1]]).to_event(1))
    _observe(alpha + x @ beta, pyro.sample("sigma", dist.HalfCauchy(2.5)), y)


def garch(y: Tensor, sigma1: float) -> None:
    mu, alpha0, alpha1 = _flat("mu"), _flat("alpha0", constraints.positive), _flat("alpha1", constraints.unit_interval)
    beta1 = _flat("beta1", constraints.interval(0.0, 1 - alpha1))
    variances = [torch.tensor(sigma1**2)]
    for t in range(1, len(y)):
        variances.append(alpha0 + alpha1 * (y[t - 1] - mu) ** 2 + beta1 * variances[-1])
    _observe(mu, torch.stack(variances).sqrt(), y)


def gauss_mix(y: Tensor) -> None:
    mu = _flat("mu", constraints.ordered_vector, 2)
    pyro.factor("mu_prior", dist.Normal(0.0, 2.0).log_prob(mu).sum())
    sigma = pyro.sample("sigma", dist.HalfNormal(2.0).expand([2]).to_event(1))
    theta = pyro.sample("theta", dist.Beta(5.0, 5.0))
    mixture = dist.MixtureSameFamily(dist.Categorical(torch.stack([theta, 1 - theta])), dist.Normal(mu, sigma))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", mixture, obs=y)


def _kernel(x: Tensor) -> Tensor:
    rho, alpha = pyro.sample("rho", dist.Gamma(25.0, 4.0)), pyro.sample("alpha", dist.HalfNormal(2.0))
    return alpha**2 * torch.exp(-((x[:, None] - x) ** 2) / (2 * rho**2))


def gp_regr(x: Tensor, y: Tensor) -> None:
    covariance = _kernel(x) + pyro.sample("sigma", dist.HalfNormal(1.0)) * torch.eye(len(x))
    pyro.sample("y", dist.MultivariateNormal(torch.zeros(len(x)), covariance), obs=y)


def gp_pois_regr(x: Tensor, k: Tensor) -> None:
    factor = torch.linalg.cholesky(_kernel(x) + 1e-10 * torch.eye(len(x)))
    f = pyro.deterministic("f", factor @ pyro.sample("f_tilde", dist.Normal(0.0, 1.0).expand([len(x)]).to_event(1)))
    with pyro.plate("rows", len(x)):
        pyro.sample("k", dist.Poisson(f.exp()), obs=k)


def _increasing(name: str, support: constraints.Constraint, prior: dist.Normal) -> Tensor:
    value = _flat(name, support, *prior.batch_shape)
    pyro.factor(f"{name}_prior", prior.log_prob(value).sum())
    return value


def hmm_drive_0(u: Tensor, v: Tensor, alpha: Tensor) -> None:
    transition = torch.stack([pyro.sample(f"theta{k + 1}", dist.Dirichlet(alpha[k])) for k in range(2)])
    prior = dist.Normal(torch.tensor([0.0, 3.0]), 1.0)
    phi, lam = (_increasing(name, constraints.positive_ordered_vector, prior) for name in ("phi", "lam"))
    probs = torch.ones(2) / 2
    for t in pyro.markov(range(len(u))):
        state = pyro.sample(f"state_{t}", dist.Categorical(probs), infer=ENUMERATE)
        pyro.sample(f"u_{t}", dist.Exponential(phi[state]), obs=u[t])
        pyro.sample(f"v_{t}", dist.Exponential(lam[state]), obs=v[t])
        probs = transition[state]


def _predation(t: Tensor, z: Tensor, theta: Tensor) -> Tensor:
    prey, predators = z
    return torch.stack([(theta[0] - theta[1] * predators) * prey, (theta[3] * prey - theta[2]) * predators])


def lotka_volterra(times: Tensor, y: Tensor) -> None:
    theta = _flat("theta", constraints.positive, 4)
    prior = dist.Normal(torch.tensor([1.0, 0.05, 1.0, 0.05]), torch.tensor([0.5, 0.05, 0.5, 0.05]))
    pyro.factor("theta_prior", prior.log_prob(theta).sum())
    z_init = pyro.sample("z_init", dist.LogNormal(math.log(10), 1.0).expand([2]).to_event(1))
    sigma = pyro.sample("sigma", dist.LogNormal(-1.0, 1.0).expand([2]).to_event(1))
    z = dubio.odeint(_predation, z_init, times, args=(theta,), rtol=1e-5, atol=1e-3, max_steps=500)
    pyro.sample("y", dist.LogNormal(z.log(), sigma).to_event(2), obs=y)


def radon(county: Tensor, floor: Tensor, y: Tensor) -> None:
    mu, tau = pyro.sample("mu", dist.Normal(0.0, 10.0)), pyro.sample("tau", dist.HalfNormal(1.0))
    with pyro.plate("counties", int(county.max()) + 1):
        intercepts = mu + tau * pyro.sample("offsets", dist.Normal(0.0, 1.0))
    beta = pyro.sample("beta", dist.Normal(0.0, 10.0))
    _observe(intercepts[county] + beta * floor, pyro.sample("sigma", dist.HalfNormal(1.0)), y)


def wells(x: Tensor, y: Tensor) -> None:
    alpha = pyro.sample("alpha", dist.Normal(0.0, 10.0))
    beta = pyro.sample("beta", dist.Normal(0.0, 10.0).expand([x.shape[1]]).to_event(1))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Bernoulli(logits=alpha + x @ beta), obs=y)


def mixture(y: Tensor) -> None:
    weights = pyro.sample("weights", dist.Dirichlet(torch.full((3,), 2.0)))
    mu = _increasing("mu", constraints.ordered_vector, dist.Normal(torch.zeros(3), 5.0))
    with pyro.plate("components", 3):
        sigma = pyro.sample("sigma", dist.LogNormal(0.0, 0.5))
    with pyro.plate("rows", len(y)):
        component = pyro.sample("component", dist.Categorical(weights), infer=ENUMERATE)
        pyro.sample("y", dist.Normal(mu[component], sigma[component]), obs=y)


def hmm(y: Tensor) -> None:
    transition = pyro.sample("transition", dist.Dirichlet(1 + 4 * torch.eye(3)).to_event(1))
    mu = _increasing("mu", constraints.ordered_vector, dist.Normal(torch.zeros(3), 5.0))
    sigma = pyro.sample("sigma", dist.LogNormal(0.0, 0.5))
    probs = torch.ones(3) / 3
    for t in pyro.markov(range(len(y))):
        state = pyro.sample(f"state_{t}", dist.Categorical(probs), infer=ENUMERATE)
        pyro.sample(f"y_{t}", dist.Normal(mu[state], sigma), obs=y[t])
        probs = transition[state]


def cjs(y: Tensor) -> None:
    """Cormack-Jolly-Seber: survival `phi` varies with time, and the chance of recapture `p` does not."""
    animals, occasions = y.shape
    phi = pyro.sample("phi", dist.Uniform(0.0, 1.0).expand([occasions - 1]).to_event(1))
    p = pyro.sample("p", dist.Uniform(0.0, 1.0))
    alive, marked = torch.ones(animals), y[:, 0].bool()
    with pyro.plate("animals", animals):
        for t in pyro.markov(range(1, occasions)):
            # An animal that is not yet marked stays alive for certain, so that summing its state out adds nothing.
            survival = torch.where(marked, phi[t - 1] * alive, 1.0)
            alive = pyro.sample(f"alive_{t}", dist.Bernoulli(survival), infer=ENUMERATE)
            pyro.sample(f"y_{t}", dist.Bernoulli(p * alive).mask(marked), obs=y[:, t])
            marked = marked | y[:, t].bool()


def arma(y: Tensor) -> None:
    mu, sigma = pyro.sample("mu", dist.Normal(0.0, 10.0)), pyro.sample("sigma", dist.HalfCauchy(2.5))
    phi, theta = pyro.sample("phi", dist.Uniform(-1.0, 1.0)), pyro.sample("theta", dist.Uniform(-1.0, 1.0))
    forecast = mu + phi * mu
    for t in range(len(y)):
        pyro.sample(f"y_{t}", dist.Normal(forecast, sigma), obs=y[t])
        forecast = mu + phi * y[t] + theta * (y[t] - forecast)


def volatility(y: Tensor) -> None:
    """The log variance is a stationary AR(1) process, not centred."""
    mu, phi = pyro.sample("mu", dist.Normal(0.0, 5.0)), pyro.sample("phi", dist.Uniform(-1.0, 1.0))
    sigma = pyro.sample("sigma", dist.HalfNormal(1.0))
    shocks = sigma * pyro.sample("shocks", dist.Normal(0.0, 1.0).expand([len(y)]).to_event(1))
    h = [shocks[0] / torch.sqrt(1 - phi**2)]
    for t in range(1, len(y)):
        h.append(phi * h[-1] + shocks[t])
    _observe(torch.zeros(()), torch.exp((mu + torch.stack(h)) / 2), y)


def logistic_mixed(x: Tensor, group: Tensor, y: Tensor) -> None:
    alpha, tau = pyro.sample("alpha", dist.Normal(0.0, 2.5)), pyro.sample("tau", dist.HalfNormal(1.0))
    beta = pyro.sample("beta", dist.Normal(0.0, 2.5).expand([x.shape[1]]).to_event(1))
    with pyro.plate("groups", int(group.max()) + 1):
        intercepts = alpha + tau * pyro.sample("offsets", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Bernoulli(logits=intercepts[group] + x @ beta), obs=y)

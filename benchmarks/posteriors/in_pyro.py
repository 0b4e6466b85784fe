"""The posteriors as plain Pyro programs. Nothing here is written for dubio's compiler."""

import pyro
import pyro.distributions as dist
import torch
from pyro.distributions import constraints
from torch import Tensor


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


def radon(county: Tensor, floor: Tensor, y: Tensor) -> None:
    mu, tau = pyro.sample("mu", dist.Normal(0.0, 10.0)), pyro.sample("tau", dist.HalfNormal(1.0))
    with pyro.plate("counties", int(county.max()) + 1):
        intercepts = mu + tau * pyro.sample("offset", dist.Normal(0.0, 1.0))
    beta = pyro.sample("beta", dist.Normal(0.0, 10.0))
    _observe(intercepts[county] + beta * floor, pyro.sample("sigma", dist.HalfNormal(1.0)), y)


def wells(x: Tensor, y: Tensor) -> None:
    alpha = pyro.sample("alpha", dist.Normal(0.0, 10.0))
    beta = pyro.sample("beta", dist.Normal(0.0, 10.0).expand([x.shape[1]]).to_event(1))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Bernoulli(logits=alpha + x @ beta), obs=y)

"""The posteriors as NumPyro programs."""

from typing import Any

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints


def _flat(name: str, support: Any = constraints.real, *shape: int) -> Array:
    return numpyro.sample(name, dist.ImproperUniform(support, (), shape))


def eight_schools(sigma: Array, y: Array) -> None:
    mu, tau = numpyro.sample("mu", dist.Normal(0, 5)), numpyro.sample("tau", dist.HalfCauchy(5))
    theta = numpyro.deterministic("theta", mu + tau * numpyro.sample("theta_trans", dist.Normal().expand(y.shape)))
    numpyro.sample("y", dist.Normal(theta, sigma), obs=y)


def kidiq(x: Array, y: Array) -> None:
    beta = _flat("beta", constraints.real, 2)
    numpyro.sample("y", dist.Normal(beta[0] + beta[1] * x, numpyro.sample("sigma", dist.HalfCauchy(2.5))), obs=y)


def earnings(x: Array, y: Array) -> None:
    beta = _flat("beta", constraints.real, 2)
    numpyro.sample("y", dist.Normal(beta[0] + beta[1] * x, _flat("sigma", constraints.positive)), obs=y)


def diamonds(x: Array, y: Array) -> None:
    mean = numpyro.sample("Intercept", dist.StudentT(3, 8, 10)) + x @ numpyro.sample(
        "b", dist.Normal().expand(x.shape[1:])
    )
    numpyro.sample(
        "y", dist.Normal(mean, numpyro.sample("sigma", dist.FoldedDistribution(dist.StudentT(3, 0, 10)))), obs=y
    )


def kilpisjarvi(x: Array, y: Array, pmualpha: float, psalpha: float, pmubeta: float, psbeta: float) -> None:
    mean = (
        numpyro.sample("alpha", dist.Normal(pmualpha, psalpha))
        + numpyro.sample("beta", dist.Normal(pmubeta, psbeta)) * x
    )
    numpyro.sample("y", dist.Normal(mean, _flat("sigma", constraints.positive)), obs=y)


def _linear(x: Array) -> Array:
    return x @ numpyro.sample("beta", dist.Normal(0, 10).expand(x.shape[1:]))


def blr(x: Array, y: Array) -> None:
    numpyro.sample("y", dist.Normal(_linear(x), numpyro.sample("sigma", dist.HalfNormal(10))), obs=y)


def ark(x: Array, y: Array) -> None:
    mean = numpyro.sample("alpha", dist.Normal(0, 10)) + _linear(x)
    numpyro.sample("y", dist.Normal(mean, numpyro.sample("sigma", dist.HalfCauchy(2.5))), obs=y)


def garch(y: Array, sigma1: float) -> None:
    mu, alpha0 = _flat("mu"), _flat("alpha0", constraints.positive)
    alpha1 = numpyro.sample("alpha1", dist.Uniform(0, 1))
    beta1 = numpyro.sample("beta1", dist.Uniform(0, 1 - alpha1))
    numpyro.factor("flat_on_the_triangle", jnp.log1p(-alpha1))
    shocks = alpha0 + alpha1 * (y[:-1] - mu) ** 2
    _, variances = jax.lax.scan(lambda last, shock: (shock + beta1 * last,) * 2, jnp.array(sigma1**2), shocks)
    numpyro.sample("y", dist.Normal(mu, jnp.sqrt(jnp.append(sigma1**2, variances))), obs=y)


def gauss_mix(y: Array) -> None:
    mu = _flat("mu", constraints.ordered_vector, 2)
    numpyro.factor("mu_prior", dist.Normal(0, 2).log_prob(mu).sum())
    sigma, theta = numpyro.sample("sigma", dist.HalfNormal(2).expand([2])), numpyro.sample("theta", dist.Beta(5, 5))
    numpyro.sample(
        "y", dist.MixtureSameFamily(dist.Categorical(jnp.stack([theta, 1 - theta])), dist.Normal(mu, sigma)), obs=y
    )


def _kernel(x: Array) -> Array:
    rho, alpha = numpyro.sample("rho", dist.Gamma(25, 4)), numpyro.sample("alpha", dist.HalfNormal(2))
    return alpha**2 * jnp.exp(-((x[:, None] - x) ** 2) / (2 * rho**2))


def gp_regr(x: Array, y: Array) -> None:
    covariance = _kernel(x) + numpyro.sample("sigma", dist.HalfNormal(1)) * jnp.eye(len(x))
    numpyro.sample("y", dist.MultivariateNormal(0, covariance), obs=y)


def gp_pois_regr(x: Array, k: Array) -> None:
    factor = jnp.linalg.cholesky(_kernel(x) + 1e-10 * jnp.eye(len(x)))
    f = numpyro.deterministic("f", factor @ numpyro.sample("f_tilde", dist.Normal().expand(x.shape)))
    numpyro.sample("k", dist.Poisson(jnp.exp(f)), obs=k)


def radon(county: Any, floor: Array, y: Array) -> None:
    mu, tau = numpyro.sample("mu", dist.Normal(0, 10)), numpyro.sample("tau", dist.HalfNormal(1))
    intercepts = mu + tau * numpyro.sample("offset", dist.Normal().expand([int(county.max()) + 1]))
    mean = intercepts[county] + numpyro.sample("beta", dist.Normal(0, 10)) * floor
    numpyro.sample("y", dist.Normal(mean, numpyro.sample("sigma", dist.HalfNormal(1))), obs=y)


def wells(x: Array, y: Array) -> None:
    numpyro.sample("y", dist.Bernoulli(logits=numpyro.sample("alpha", dist.Normal(0, 10)) + _linear(x)), obs=y)

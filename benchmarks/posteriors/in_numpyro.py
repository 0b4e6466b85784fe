"""The posteriors as NumPyro programs. Discrete sites are summed out by hand, which is faster than enumeration."""

from typing import Any

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from jax.experimental.ode import odeint
from numpyro.distributions import constraints

from benchmarks.posteriors.data import capture_summaries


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


def _increasing(name: str, support: Any, prior: dist.Normal) -> Array:
    value = _flat(name, support, *prior.batch_shape)
    numpyro.factor(f"{name}_prior", prior.log_prob(value).sum())
    return value


def _observe_mixture(weights: Any, mu: Array, sigma: Array, y: Array) -> None:
    """Sums densities, which is faster than logsumexp and does not underflow near the posterior."""
    terms = [weights[k] / sigma[k] * jnp.exp(-0.5 / sigma[k] ** 2 * (y - mu[k]) ** 2) for k in range(len(mu))]
    numpyro.factor("y", jnp.log(sum(terms)).sum())


def gauss_mix(y: Array) -> None:
    mu = _increasing("mu", constraints.ordered_vector, dist.Normal(jnp.zeros(2), 2))
    sigma, theta = numpyro.sample("sigma", dist.HalfNormal(2).expand([2])), numpyro.sample("theta", dist.Beta(5, 5))
    _observe_mixture([theta, 1 - theta], mu, sigma, y)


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


def _observe_chain(transition: Array, emissions: Array) -> None:
    """The scaled forward algorithm, from a uniform first state. `emissions` are log densities `[steps, states]`."""
    peaks = jax.lax.stop_gradient(emissions.max(1, keepdims=True))

    def step(predicted: Array, likelihood: Array) -> tuple[Array, Array]:
        joint = predicted * likelihood
        return (joint[:, None] * transition).sum(0) / joint.sum(), joint.sum()

    _, evidence = jax.lax.scan(step, jnp.ones(len(transition)) / len(transition), jnp.exp(emissions - peaks))
    numpyro.factor("y", jnp.log(evidence).sum() + peaks.sum())


def hmm_drive_0(u: Array, v: Array, alpha: Array) -> None:
    transition = jnp.stack([numpyro.sample(f"theta{k + 1}", dist.Dirichlet(jnp.array(alpha[k]))) for k in range(2)])
    prior = dist.Normal(jnp.array([0.0, 3.0]), 1)
    phi, lam = (_increasing(name, constraints.positive_ordered_vector, prior) for name in ("phi", "lam"))
    _observe_chain(transition, jnp.log(phi * lam) - u[:, None] * phi - v[:, None] * lam)


def _predation(z: Array, t: Array, theta: Array) -> Array:
    return jnp.stack([(theta[0] - theta[1] * z[1]) * z[0], (theta[3] * z[0] - theta[2]) * z[1]])


def lotka_volterra(times: Array, y: Array) -> None:
    theta = _flat("theta", constraints.positive, 4)
    prior = dist.Normal(jnp.array([1.0, 0.05, 1.0, 0.05]), jnp.array([0.5, 0.05, 0.5, 0.05]))
    numpyro.factor("theta_prior", prior.log_prob(theta).sum())
    z_init = numpyro.sample("z_init", dist.LogNormal(jnp.log(10), 1).expand([2]))
    sigma = numpyro.sample("sigma", dist.LogNormal(-1, 1).expand([2]))
    z = odeint(_predation, z_init, times, theta, rtol=1e-5, atol=1e-3, mxstep=500)
    numpyro.sample("y", dist.LogNormal(jnp.log(z), sigma), obs=y)


def radon(county: Any, floor: Array, y: Array) -> None:
    mu, tau = numpyro.sample("mu", dist.Normal(0, 10)), numpyro.sample("tau", dist.HalfNormal(1))
    intercepts = mu + tau * numpyro.sample("offsets", dist.Normal().expand([int(county.max()) + 1]))
    mean = intercepts[county] + numpyro.sample("beta", dist.Normal(0, 10)) * floor
    numpyro.sample("y", dist.Normal(mean, numpyro.sample("sigma", dist.HalfNormal(1))), obs=y)


def wells(x: Array, y: Array) -> None:
    numpyro.sample("y", dist.Bernoulli(logits=numpyro.sample("alpha", dist.Normal(0, 10)) + _linear(x)), obs=y)


def mixture(y: Array) -> None:
    weights = numpyro.sample("weights", dist.Dirichlet(jnp.full(3, 2.0)))
    mu = _increasing("mu", constraints.ordered_vector, dist.Normal(jnp.zeros(3), 5))
    _observe_mixture(weights, mu, numpyro.sample("sigma", dist.LogNormal(0, 0.5).expand([3])), y)


def hmm(y: Array) -> None:
    transition = numpyro.sample("transition", dist.Dirichlet(1 + 4 * jnp.eye(3)))
    mu = _increasing("mu", constraints.ordered_vector, dist.Normal(jnp.zeros(3), 5))
    _observe_chain(transition, dist.Normal(mu, numpyro.sample("sigma", dist.LogNormal(0, 0.5))).log_prob(y[:, None]))


def cjs(y: Any) -> None:
    survived, caught, missed, last = capture_summaries(y)
    phi = numpyro.sample("phi", dist.Uniform(0, 1).expand(survived.shape[1:]))
    p = numpyro.sample("p", dist.Uniform(0, 1))
    chi = [jnp.ones(())]  # the chance that an animal alive on each occasion is never seen again
    for survival in phi[::-1]:
        chi.insert(0, 1 - survival + survival * (1 - p) * chi[0])
    known = survived @ jnp.log(phi) + caught * jnp.log(p) + missed * jnp.log1p(-p)
    numpyro.factor("y", (known + jnp.log(jnp.stack(chi))[last]).sum())


def _autoregression(coefficient: Array, inputs: Array) -> Array:
    return jax.lax.scan(lambda last, value: (coefficient * last + value,) * 2, jnp.zeros(()), inputs)[1]


def arma(y: Array) -> None:
    mu, sigma = numpyro.sample("mu", dist.Normal(0, 10)), numpyro.sample("sigma", dist.HalfCauchy(2.5))
    phi, theta = numpyro.sample("phi", dist.Uniform(-1, 1)), numpyro.sample("theta", dist.Uniform(-1, 1))
    errors = _autoregression(-theta, y - mu - phi * jnp.append(mu, y[:-1]))
    numpyro.factor("y", -0.5 * (errors**2).sum() / sigma**2 - len(y) * jnp.log(sigma))


def volatility(y: Array) -> None:
    mu, phi = numpyro.sample("mu", dist.Normal(0, 5)), numpyro.sample("phi", dist.Uniform(-1, 1))
    shocks = numpyro.sample("sigma", dist.HalfNormal(1)) * numpyro.sample("shocks", dist.Normal().expand(y.shape))
    h = mu + _autoregression(phi, shocks.at[0].divide(jnp.sqrt(1 - phi**2)))
    numpyro.factor("y", -0.5 * (h + y**2 * jnp.exp(-h)).sum())


def logistic_mixed(x: Array, group: Any, y: Array) -> None:
    alpha, tau = numpyro.sample("alpha", dist.Normal(0, 2.5)), numpyro.sample("tau", dist.HalfNormal(1))
    beta = numpyro.sample("beta", dist.Normal(0, 2.5).expand(x.shape[1:]))
    intercepts = alpha + tau * numpyro.sample("offsets", dist.Normal().expand([int(group.max()) + 1]))
    numpyro.sample("y", dist.Bernoulli(logits=intercepts[group] + x @ beta), obs=y)

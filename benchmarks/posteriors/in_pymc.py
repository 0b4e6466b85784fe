"""The posteriors as PyMC models. Call each inside `pymc.Model()`.

lotka_volterra is missing: PyMC's ODE solver calls back into Python, so Numba cannot compile it.
"""

from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from numpy import ndarray
from pymc.distributions import transforms

from benchmarks.posteriors.data import capture_summaries


def eight_schools(sigma: ndarray, y: ndarray) -> None:
    theta = pm.Normal("mu", 0, 5) + pm.HalfCauchy("tau", 5) * pm.Normal("theta_trans", shape=len(y))
    pm.Normal("y", pm.Deterministic("theta", theta), sigma, observed=y)


def kidiq(x: ndarray, y: ndarray) -> None:
    beta = pm.Flat("beta", shape=2)
    pm.Normal("y", beta[0] + beta[1] * x, pm.HalfCauchy("sigma", 2.5), observed=y)


def earnings(x: ndarray, y: ndarray) -> None:
    beta = pm.Flat("beta", shape=2)
    pm.Normal("y", beta[0] + beta[1] * x, pm.HalfFlat("sigma"), observed=y)


def diamonds(x: ndarray, y: ndarray) -> None:
    mean = pm.StudentT("Intercept", nu=3, mu=8, sigma=10) + x @ pm.Normal("b", shape=x.shape[1])
    pm.Normal("y", mean, pm.HalfStudentT("sigma", nu=3, sigma=10), observed=y)


def kilpisjarvi(x: ndarray, y: ndarray, pmualpha: float, psalpha: float, pmubeta: float, psbeta: float) -> None:
    mean = pm.Normal("alpha", pmualpha, psalpha) + pm.Normal("beta", pmubeta, psbeta) * x
    pm.Normal("y", mean, pm.HalfFlat("sigma"), observed=y)


def _linear(x: ndarray) -> Any:
    return x @ pm.Normal("beta", 0, 10, shape=x.shape[1])


def blr(x: ndarray, y: ndarray) -> None:
    pm.Normal("y", _linear(x), pm.HalfNormal("sigma", 10), observed=y)


def ark(x: ndarray, y: ndarray) -> None:
    pm.Normal("y", pm.Normal("alpha", 0, 10) + _linear(x), pm.HalfCauchy("sigma", 2.5), observed=y)


def garch(y: ndarray, sigma1: float) -> None:
    mu, alpha0, alpha1 = pm.Flat("mu"), pm.HalfFlat("alpha0"), pm.Uniform("alpha1", 0, 1)
    beta1 = pm.Uniform("beta1", 0, 1 - alpha1)
    pm.Potential("flat_on_the_triangle", pt.log(1 - alpha1))
    first = pt.constant(sigma1**2, dtype="float64")
    shocks = alpha0 + alpha1 * (y[:-1] - mu) ** 2
    variances, _ = pytensor.scan(lambda shock, last, beta: shock + beta * last, [shocks], [first], [beta1])
    pm.Normal("y", mu, pt.sqrt(pt.concatenate([first[None], variances])), observed=y)


def _observe_mixture(weights: list[Any], mu: Any, sigma: Any, y: ndarray) -> None:
    """Sums densities, which is faster than logsumexp and does not underflow near the posterior."""
    terms = [w / sigma[k] * pt.exp(-0.5 / sigma[k] ** 2 * (y - mu[k]) ** 2) for k, w in enumerate(weights)]
    pm.Potential("y", pt.log(sum(terms)).sum())


def gauss_mix(y: ndarray) -> None:
    mu, theta = pm.Normal("mu", 0, 2, shape=2, transform=transforms.ordered), pm.Beta("theta", 5, 5)
    _observe_mixture([theta, 1 - theta], mu, pm.HalfNormal("sigma", 2, shape=2), y)


def _kernel(x: ndarray) -> Any:
    return pm.HalfNormal("alpha", 2) ** 2 * pt.exp(-((x[:, None] - x) ** 2) / (2 * pm.Gamma("rho", 25, 4) ** 2))


def gp_regr(x: ndarray, y: ndarray) -> None:
    pm.MvNormal("y", np.zeros(len(x)), _kernel(x) + pm.HalfNormal("sigma", 1) * np.eye(len(x)), observed=y)


def gp_pois_regr(x: ndarray, k: ndarray) -> None:
    factor = pt.linalg.cholesky(_kernel(x) + 1e-10 * np.eye(len(x)))
    pm.Poisson("k", pt.exp(pm.Deterministic("f", factor @ pm.Normal("f_tilde", shape=len(x)))), observed=k)


def _observe_chain(transition: Any, emissions: Any, states: int) -> None:
    """The scaled forward algorithm, from a uniform first state. `emissions` are log densities `[steps, states]`."""

    def step(likelihood: Any, predicted: Any, transition: Any) -> Any:
        joint = predicted * likelihood
        return (joint[:, None] * transition).sum(0) / joint.sum()

    likelihoods, first = pt.exp(emissions), pt.ones(states) / states
    later, _ = pytensor.scan(step, [likelihoods[:-1]], [first], [transition])
    pm.Potential("y", pt.log((pt.concatenate([first[None], later]) * likelihoods).sum(1)).sum())


def hmm_drive_0(u: ndarray, v: ndarray, alpha: ndarray) -> None:
    transition = pt.stack([pm.Dirichlet(f"theta{k + 1}", alpha[k]) for k in range(2)])
    increasing = transforms.Chain([transforms.log, transforms.ordered])
    phi, lam = (pm.Normal(name, np.array([0.0, 3.0]), 1, transform=increasing) for name in ("phi", "lam"))
    _observe_chain(transition, pt.log(phi * lam) - u[:, None] * phi - v[:, None] * lam, 2)


def radon(county: ndarray, floor: ndarray, y: ndarray) -> None:
    intercepts = pm.Normal("mu", 0, 10) + pm.HalfNormal("tau", 1) * pm.Normal("offsets", shape=int(county.max()) + 1)
    pm.Normal("y", intercepts[county] + pm.Normal("beta", 0, 10) * floor, pm.HalfNormal("sigma", 1), observed=y)


def wells(x: ndarray, y: ndarray) -> None:
    pm.Bernoulli("y", logit_p=pm.Normal("alpha", 0, 10) + _linear(x), observed=y)


def mixture(y: ndarray) -> None:
    weights, mu = pm.Dirichlet("weights", np.full(3, 2.0)), pm.Normal("mu", 0, 5, shape=3, transform=transforms.ordered)
    _observe_mixture([weights[k] for k in range(3)], mu, pm.LogNormal("sigma", 0, 0.5, shape=3), y)


def hmm(y: ndarray) -> None:
    mu, sigma = pm.Normal("mu", 0, 5, shape=3, transform=transforms.ordered), pm.LogNormal("sigma", 0, 0.5)
    emissions = -0.5 * ((y[:, None] - mu) / sigma) ** 2 - pt.log(sigma)
    _observe_chain(pm.Dirichlet("transition", 1 + 4 * np.eye(3)), emissions, 3)


def cjs(y: ndarray) -> None:
    survived, caught, missed, last = capture_summaries(y)
    phi, p = pm.Uniform("phi", 0, 1, shape=survived.shape[1]), pm.Uniform("p", 0, 1)
    chi = [pt.ones(())]  # the chance that an animal alive on each occasion is never seen again
    for t in reversed(range(survived.shape[1])):
        chi.insert(0, 1 - phi[t] + phi[t] * (1 - p) * chi[0])
    known = survived @ pt.log(phi) + caught * pt.log(p) + missed * pt.log1p(-p)
    pm.Potential("y", (known + pt.log(pt.stack(chi))[last]).sum())


def _autoregression(coefficient: Any, inputs: Any) -> Any:
    return pytensor.scan(lambda value, last, a: a * last + value, [inputs], [pt.zeros(())], [coefficient])[0]


def arma(y: ndarray) -> None:
    mu, sigma = pm.Normal("mu", 0, 10), pm.HalfCauchy("sigma", 2.5)
    residuals = y - mu - pm.Uniform("phi", -1, 1) * pt.concatenate([mu[None], y[:-1]])
    errors = _autoregression(-pm.Uniform("theta", -1, 1), residuals)
    pm.Potential("y", -0.5 * (errors**2).sum() / sigma**2 - len(y) * pt.log(sigma))


def volatility(y: ndarray) -> None:
    phi, shocks = pm.Uniform("phi", -1, 1), pm.HalfNormal("sigma", 1) * pm.Normal("shocks", shape=len(y))
    h = pm.Normal("mu", 0, 5) + _autoregression(phi, pt.set_subtensor(shocks[0], shocks[0] / pt.sqrt(1 - phi**2)))
    pm.Potential("y", -0.5 * (h + y**2 * pt.exp(-h)).sum())


def logistic_mixed(x: ndarray, group: ndarray, y: ndarray) -> None:
    offsets = pm.Normal("offsets", shape=int(group.max()) + 1)
    intercepts = pm.Normal("alpha", 0, 2.5) + pm.HalfNormal("tau", 1) * offsets
    pm.Bernoulli("y", logit_p=intercepts[group] + x @ pm.Normal("beta", 0, 2.5, shape=x.shape[1]), observed=y)

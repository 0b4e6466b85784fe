"""The posteriors as PyMC models. Call each inside `pymc.Model()`."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from numpy import ndarray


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


def gauss_mix(y: ndarray) -> None:
    mu = pm.Normal("mu", 0, 2, shape=2, transform=pm.distributions.transforms.ordered)
    theta = pm.Beta("theta", 5, 5)
    pm.NormalMixture("y", pt.stack([theta, 1 - theta]), mu, pm.HalfNormal("sigma", 2, shape=2), observed=y)


def _kernel(x: ndarray) -> Any:
    return pm.HalfNormal("alpha", 2) ** 2 * pt.exp(-((x[:, None] - x) ** 2) / (2 * pm.Gamma("rho", 25, 4) ** 2))


def gp_regr(x: ndarray, y: ndarray) -> None:
    pm.MvNormal("y", np.zeros(len(x)), _kernel(x) + pm.HalfNormal("sigma", 1) * np.eye(len(x)), observed=y)


def gp_pois_regr(x: ndarray, k: ndarray) -> None:
    factor = pt.linalg.cholesky(_kernel(x) + 1e-10 * np.eye(len(x)))
    pm.Poisson("k", pt.exp(pm.Deterministic("f", factor @ pm.Normal("f_tilde", shape=len(x)))), observed=k)


def radon(county: ndarray, floor: ndarray, y: ndarray) -> None:
    intercepts = pm.Normal("mu", 0, 10) + pm.HalfNormal("tau", 1) * pm.Normal("offset", shape=int(county.max()) + 1)
    pm.Normal("y", intercepts[county] + pm.Normal("beta", 0, 10) * floor, pm.HalfNormal("sigma", 1), observed=y)


def wells(x: ndarray, y: ndarray) -> None:
    pm.Bernoulli("y", logit_p=pm.Normal("alpha", 0, 10) + _linear(x), observed=y)


# The ordered transform has no valid default start.
STARTS = {"gauss_mix": {"mu": np.array([-1.0, 1.0])}}

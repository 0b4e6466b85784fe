"""A likelihood's probabilities averaged over `f ~ N(mean, sd^2)`. Arguments are flat arrays of one length.

Most are by the trapezoid rule, which converges geometrically for smooth functions (Trefethen and Weideman, 2014). The
likelihood can be far narrower than the Gaussian or far wider, so each takes a variable in which both are smooth.
"""

import math
from typing import Any

import numpy as np
from scipy import special

from dubio.models.likelihoods import MAX_LOG_RATE

# Gauss-Hermite rules, each for Gaussians up to some fraction of the likelihood's width.
_NORMAL_RULES = [
    (0.1, special.roots_hermitenorm(5)),
    (0.4, special.roots_hermitenorm(10)),
    (1.0, special.roots_hermitenorm(24)),
]
_UNIT_GRID = np.linspace(-1, 1, 129)
_BISECTIONS = 48
_LOG_ROOT_2PI = 0.5 * math.log(2 * math.pi)


def _rate(f: np.ndarray) -> np.ndarray:
    return np.exp(f.clip(max=MAX_LOG_RATE))


def _log_kernel(y: np.ndarray, f: np.ndarray, dispersion: Any = None) -> np.ndarray:
    """The terms of a count's log probability that depend on `f`. No dispersion means Poisson."""
    if dispersion is None:
        return y * f - _rate(f)
    return y * f - (y + 1 / dispersion) * np.log1p(dispersion * _rate(f))


def _log_constant(y: np.ndarray, dispersion: Any = None) -> np.ndarray:
    if dispersion is None:
        return -special.gammaln(y + 1)
    return y * np.log(dispersion) - special.betaln(y + 1, 1 / dispersion) - np.log(y + 1 / dispersion)


def _cdf_given(y: np.ndarray, f: np.ndarray, dispersion: Any = None) -> np.ndarray:
    if dispersion is None:
        return special.pdtr(y, _rate(f))
    return special.betainc(1 / dispersion, y + 1, 1 / (1 + dispersion * _rate(f)))


def _stretched_grid(width: np.ndarray, reach: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Offsets `[nodes, N]` that are even within `width` and ever sparser out to `reach`, and their log weights."""
    end = np.arcsinh(reach / width)
    u = _UNIT_GRID[:, None] * end
    return width * np.sinh(u), np.log(width * np.cosh(u) * end * (_UNIT_GRID[1] - _UNIT_GRID[0]))


def count_log_prob(y: np.ndarray, mean: np.ndarray, sd: np.ndarray, *dispersion: np.ndarray) -> np.ndarray:
    """The integrand is log-concave, so the grid is put at its mode, and spaced by its curvature there."""
    if not sd.any():
        return _log_kernel(y, mean, *dispersion) + _log_constant(y, *dispersion)
    sd, alpha = np.maximum(sd, 1e-7), dispersion[0] if dispersion else 0.0
    own = np.where(y > 0, np.log(y.clip(1)), np.minimum(mean, 0) - 40)
    low, high = np.minimum(mean, own), np.maximum(mean, own)
    for _ in range(_BISECTIONS):
        rate = _rate(mode := (low + high) / 2)
        rising = (y - rate) / (1 + alpha * rate) > (mode - mean) / sd**2
        low, high = np.where(rising, mode, low), np.where(rising, high, mode)
    width = (rate * (1 + alpha * y) / (1 + alpha * rate) ** 2 + sd**-2) ** -0.5
    offsets, log_weights = _stretched_grid(2 * width, np.minimum(9 * sd, 100 * width))
    log_normal = -0.5 * ((mode - mean + offsets) / sd) ** 2 - np.log(sd) - _LOG_ROOT_2PI
    terms = _log_kernel(y, mode + offsets, *dispersion) + log_normal + log_weights
    return special.logsumexp(terms, 0) + _log_constant(y, *dispersion)


def count_cdf(y: np.ndarray, mean: np.ndarray, sd: np.ndarray, *dispersion: np.ndarray) -> np.ndarray:
    """A count is at most y when f is below T, the logarithm of the time of event y + 1. So this is P(f < T).

    The integral is over whichever of the two is narrower.
    """
    if not sd.any():
        return _cdf_given(y, mean, *dispersion)
    alpha = dispersion[0] if dispersion else np.zeros_like(y)
    width = np.sqrt(1 / (y + 1) + alpha).clip(max=1)
    result, narrow = np.empty_like(y), np.zeros(len(y), bool)
    for ratio, (nodes, weights) in _NORMAL_RULES:
        narrow |= (at := ~narrow & (sd <= ratio * width))
        given = _cdf_given(y[at], mean[at] + sd[at] * nodes[:, None], *(own[at] for own in dispersion))
        result[at] = weights @ given / weights.sum()
    events, mean, sd, width, alpha = (part[~narrow] for part in (y + 1, mean, sd, width, alpha))
    offsets, log_weights = _stretched_grid(3 * width, 9 * width + 25 * np.maximum(1 / events, alpha))
    # In offsets from its mode, the log density of T keeps its digits for any count.
    if dispersion:
        # T is the logarithm of a ratio of two gammas, written from the side of the one with the smaller shape.
        smaller, total = np.minimum(events, 1 / alpha), events + 1 / alpha
        t = np.where(smaller == events, offsets, -offsets)
        far = (t - MAX_LOG_RATE).clip(0)
        log_weights += smaller * t - total * (np.log1p(smaller / total * np.expm1(t - far)) + far)
    else:
        log_weights += events * (offsets - np.expm1(offsets))
    result[~narrow] = (special.softmax(log_weights, 0) * special.ndtr((np.log(events) - mean + offsets) / sd)).sum(0)
    return result


def _scale_mixture(sd: np.ndarray, scale: np.ndarray, freedom: np.ndarray, further: Any = 0.0) -> tuple[Any, Any]:
    """Student-t noise is Gaussian with a gamma precision: total sds `[nodes, N]`, and their log weights.

    The logarithm of the precision runs `further` down than its prior alone would need.
    """
    shape = freedom / 2
    step = 0.45 / np.sqrt(shape)
    count = int(((7 / np.sqrt(shape) + 26 / shape + further) / step).max()) + 16
    logs = step * (16 - np.arange(count + 1)[:, None])
    return np.sqrt(sd**2 + scale**2 * np.exp((-logs).clip(max=600))), special.log_softmax(
        shape * (logs - np.expm1(logs)), 0
    )


def student_log_prob(y: np.ndarray, mean: np.ndarray, sd: np.ndarray, scale: np.ndarray, excess: Any) -> np.ndarray:
    freedom = 2 + excess
    surprise = np.log1p(((y - mean) / scale).clip(-1e100, 1e100) ** 2 / freedom)
    if not sd.any():
        return -(freedom + 1) / 2 * surprise - np.log(scale * np.sqrt(freedom)) - special.betaln(0.5, freedom / 2)
    sds, log_weights = _scale_mixture(sd, scale, freedom, surprise)
    return special.logsumexp(log_weights - 0.5 * ((y - mean) / sds) ** 2 - np.log(sds), 0) - _LOG_ROOT_2PI


def student_cdf(y: np.ndarray, mean: np.ndarray, sd: np.ndarray, scale: np.ndarray, excess: Any) -> np.ndarray:
    if not sd.any():
        return special.stdtr(2 + excess, (y - mean) / scale)
    sds, log_weights = _scale_mixture(sd, scale, 2 + excess)
    return (np.exp(log_weights) * special.ndtr((y - mean) / sds)).sum(0)

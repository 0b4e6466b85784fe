"""The plain twin of the Kalman recursions: all states and readings as one joint Gaussian, by dense algebra."""

import numpy as np
from scipy import linalg, stats

from dubio import models


def random_problem(seed, states=3, sensors=2, steps=9, varying=False, **changes):
    """A model with every feature, readings with gaps, and controls."""
    rng, time = np.random.default_rng(seed), (steps,) if varying else ()

    def covariance(size, *batch):
        root = rng.normal(size=(*batch, size, size + 1))
        return root @ root.mT

    arrays = {
        "transition": rng.normal(size=(*time, states, states)) * 0.7 / states**0.5,
        "observation": rng.normal(size=(*time, sensors, states)),
        "transition_cov": covariance(states, *time),
        "observation_cov": covariance(sensors, *time),
        "initial_mean": rng.normal(size=states),
        "initial_cov": covariance(states),
        "control": rng.normal(size=(*time, states, 2)),
        "transition_offset": rng.normal(size=(*time, states)),
        "observation_offset": rng.normal(size=(*time, sensors)),
    }
    y = 3 * rng.normal(size=(steps, sensors))
    y[rng.random(y.shape) < 0.2] = y[2] = np.nan
    return models.LinearGaussian(**arrays | changes), y, rng.normal(size=(steps - 1, 2))


def stacked(model, y, controls=None):
    """The mean `[T, N]` and covariance `[T, N, T, N]` of the states given `y`, and the log likelihood.

    Diffuse states are regression coefficients with a flat prior, found by generalised least squares.
    """
    y = np.reshape(y, (len(y), -1))
    steps, size = len(y), model.transition.shape[-1]

    def at(name, t, rank=2):
        array = getattr(model, name)
        return 0.0 if array is None else array.numpy()[t] if array.ndim > rank else array.numpy()

    start = model.initial_cov.numpy()
    effects, means = [np.eye(size, steps * size)], [at("initial_mean", 0) + np.zeros(size)]
    for t in range(steps - 1):
        effects.append(at("transition", t) @ effects[-1] + np.eye(size, steps * size, (t + 1) * size))
        push = at("transition_offset", t, 1) + (0 if controls is None else at("control", t) @ controls[t])
        means.append(at("transition", t) @ means[-1] + push)
    effect, mean, seen = np.concatenate(effects), np.concatenate(means), ~np.isnan(y.ravel())
    shocks = linalg.block_diag(np.nan_to_num(start, posinf=0), *(at("transition_cov", t) for t in range(steps - 1)))
    prior, flat = effect @ shocks @ effect.T, effect[:, np.flatnonzero(np.isinf(start.diagonal()))]
    sensing = linalg.block_diag(*(at("observation", t) for t in range(steps)))[seen]
    noise = linalg.block_diag(*(at("observation_cov", t) for t in range(steps)))[np.ix_(seen, seen)]
    errors = np.concatenate([y[t] - at("observation_offset", t, 1) for t in range(steps)])[seen] - sensing @ mean
    total, design = sensing @ prior @ sensing.T + noise, sensing @ flat
    gain, weighted = np.linalg.solve(total, sensing @ prior).T, np.linalg.solve(total, design).T
    information, leftover = weighted @ design, flat - gain @ design
    estimate = np.linalg.solve(information, weighted @ errors)
    covariance = prior - gain @ sensing @ prior + leftover @ np.linalg.solve(information, leftover.T)
    density = stats.multivariate_normal(design @ estimate, total).logpdf(errors) if seen.any() else 0.0
    return (
        (mean + gain @ errors + leftover @ estimate).reshape(steps, size),
        covariance.reshape(steps, size, steps, size),
        density - np.linalg.slogdet(information)[1] / 2,
    )


def marginals(covariance):
    return np.einsum("titj->tij", covariance)

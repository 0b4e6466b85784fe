"""Models with simulated data, and textbook filters in NumPy to compare with."""

import numpy as np
import torch

from dubio import models

DRIFT = np.eye(4) + np.eye(4, k=2)
MANOEUVRES = 0.01 * np.kron([[1 / 3, 1 / 2], [1 / 2, 1]], np.eye(2))
SENSOR_NOISE = np.diag([0.5**2, 0.01**2])
_DRIFT = torch.tensor(DRIFT)


def drift(x):
    return _DRIFT @ x


def range_and_bearing(x):
    return torch.stack([torch.sqrt(x[0] ** 2 + x[1] ** 2), torch.atan2(x[1], x[0])])


def radar(start=(100.0, 50.0, 1.0, 0.5), **changes):
    settings = {
        "transition": drift,
        "observation": range_and_bearing,
        "initial_mean": start,
        "initial_cov": [4, 4, 0.1, 0.1],
    }
    return models.StateSpace(**settings | {"transition_cov": MANOEUVRES, "observation_cov": SENSOR_NOISE} | changes)


def track(model, steps, rng):
    """True states `[T, 4]`, and their noisy ranges and bearings, which lie in (-pi, pi]."""
    states = [rng.multivariate_normal(model.initial_mean.numpy(), model.initial_cov.numpy())]
    for shock in rng.multivariate_normal(np.zeros(4), MANOEUVRES, steps - 1):
        states.append(DRIFT @ states[-1] + shock)
    x, errors = np.array(states), rng.multivariate_normal([0, 0], SENSOR_NOISE, steps)
    position = x[:, 0] + 1j * x[:, 1]
    return x, np.stack([abs(position) + errors[:, 0], np.angle(position * np.exp(1j * errors[:, 1]))], 1)


def linear_pair(rng, steps=40, **changes):
    """One model with controls and correlated sensors, as matrices and as functions; and data with gaps."""
    a, b, c = 0.8 * np.linalg.qr(rng.normal(size=(3, 3)))[0], rng.normal(size=(3, 2)), rng.normal(size=(2, 3))
    arrays = {"transition_cov": [[0.3, 0.1, 0], [0.1, 0.2, 0], [0, 0, 0.1]], "observation_cov": [[2, 0.8], [0.8, 1]]}
    arrays |= {"initial_mean": [1, 0, -1], "initial_cov": [1, 2, 0.5]} | changes
    linear = models.LinearGaussian(transition=a, control=b, observation=c, **arrays)
    controls, state, y = (
        rng.normal(size=(steps - 1, 2)),
        rng.multivariate_normal(linear.initial_mean.numpy(), linear.initial_cov.numpy()),
        [],
    )
    for time in range(steps):
        noise, shock = (cov[time] if cov.ndim == 3 else cov for cov in (linear.observation_cov, linear.transition_cov))
        y.append(rng.multivariate_normal(c @ state, noise.numpy()))
        state = rng.multivariate_normal(a @ state + b @ controls[time % len(controls)], shock.numpy())
    y = np.array(y)
    y[[0, 7], 0], y[12, 1], y[20:23] = np.nan, np.nan, np.nan
    a, b, c = map(torch.tensor, (a, b, c))
    return (
        linear,
        models.StateSpace(transition=lambda x, u: a @ x + b @ u, observation=lambda x: c @ x, **arrays),
        y,
        controls,
    )


def taylor(function, mean, covariance):
    """The mean and covariance of the function, and the state's covariance with it."""
    jacobian = torch.autograd.functional.jacobian(function, torch.tensor(mean)).numpy()
    return function(torch.tensor(mean)).numpy(), jacobian @ covariance @ jacobian.T, covariance @ jacobian.T


def sigma_points(function, mean, covariance, alpha=1.0, beta=2.0, kappa=0.0):
    scale = alpha**2 * (len(mean) + kappa)
    root = np.linalg.cholesky(scale * covariance)
    points = np.vstack([mean, mean + root.T, mean - root.T])
    values = np.array([function(point).numpy() for point in torch.tensor(points)])
    weights = np.r_[1 - len(mean) / scale, np.full(2 * len(mean), 0.5 / scale)]
    centre = weights @ values
    weights[0] += 1 - alpha**2 + beta
    return centre, (values - centre).T * weights @ (values - centre), (points - mean).T * weights @ (values - centre)


def textbook(model, y, moments):
    """The filtered and the smoothed (mean, covariance) at each step, and the log likelihood (Särkkä, 2013)."""
    mean, covariance, filtered, moves, total = model.initial_mean.numpy(), model.initial_cov.numpy(), [], [], 0.0
    for time, reading in enumerate(y):
        if time:
            mean, covariance, cross = moments(model.transition, mean, covariance)
            covariance = covariance + model.transition_cov.numpy()
            moves.append((mean, covariance, cross @ np.linalg.inv(covariance)))
        expected, spread, cross = moments(model.observation, mean, covariance)
        spread, error = spread + model.observation_cov.numpy(), reading - expected
        gain = cross @ np.linalg.inv(spread)
        filtered.append((mean := mean + gain @ error, covariance := covariance - gain @ spread @ gain.T))
        total -= (error @ np.linalg.solve(spread, error) + np.linalg.slogdet(2 * np.pi * spread)[1]) / 2
    smoothed = [filtered[-1]]
    for (mean, covariance), (ahead, ahead_cov, gain) in zip(filtered[-2::-1], moves[::-1], strict=True):
        later, later_cov = smoothed[0]
        smoothed.insert(0, (mean + gain @ (later - ahead), covariance + gain @ (later_cov - ahead_cov) @ gain.T))
    return filtered, smoothed, total

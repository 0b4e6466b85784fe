"""Data for the six posteriors that posteriordb does not supply, each simulated from its own model."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.random import Generator
from scipy.special import expit

Data = dict[str, Any]


def mixture(rng: Generator, rows: int = 1000) -> Data:
    component = rng.choice(3, rows, p=[0.3, 0.5, 0.2])
    return {"y": rng.normal(np.array([-3.0, 0.0, 4.0])[component], np.array([0.7, 0.8, 1.0])[component])}


def hmm(rng: Generator, steps: int = 500) -> Data:
    transition, states = 0.05 + 0.85 * np.eye(3), [rng.choice(3)]
    while len(states) < steps:
        states.append(rng.choice(3, p=transition[states[-1]]))
    return {"y": rng.normal(np.array([-2.0, 0.0, 2.5])[states], 0.7)}


def cjs(rng: Generator, animals: int = 300, occasions: int = 7) -> Data:
    """Capture histories `[animals, occasions]`. Each animal is marked on some occasion before the last."""
    survival, first = rng.uniform(0.6, 0.9, occasions - 1), rng.integers(occasions - 1, size=animals)
    y, alive = np.zeros((animals, occasions)), np.zeros(animals, bool)
    for t in range(occasions):
        if t:
            alive &= rng.random(animals) < survival[t - 1]
        y[:, t] = (first == t) | (alive & (rng.random(animals) < 0.6))
        alive |= first == t
    return {"y": y}


def arma(rng: Generator, steps: int = 2000) -> Data:
    shocks, y = rng.normal(0.0, 0.5, steps + 1), [0.5]
    for t in range(1, steps + 1):
        y.append(0.2 + 0.6 * y[-1] + 0.3 * shocks[t - 1] + shocks[t])
    return {"y": np.array(y[1:])}


def volatility(rng: Generator, steps: int = 500) -> Data:
    persistence, scale = 0.95, 0.25
    h = [rng.normal(0.0, scale / np.sqrt(1 - persistence**2))]
    while len(h) < steps:
        h.append(rng.normal(persistence * h[-1], scale))
    return {"y": rng.normal(0.0, np.exp((np.array(h) - 1.0) / 2))}


def logistic_mixed(rng: Generator, rows: int = 100_000, groups: int = 5000) -> Data:
    x, group = rng.normal(size=(rows, 5)), rng.permutation(rows) % groups
    logits = -0.5 + x @ np.array([0.8, -0.5, 0.3, 0.0, 0.1]) + rng.normal(0.0, 0.7, groups)[group]
    return {"x": x, "group": group, "y": (rng.random(rows) < expit(logits)).astype(float)}


SIMULATORS: dict[str, Callable[..., Data]] = {
    simulate.__name__: simulate for simulate in (mixture, hmm, cjs, arma, volatility, logistic_mixed)
}

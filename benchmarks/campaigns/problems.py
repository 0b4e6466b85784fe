"""Four measured campaigns and four functions, all turned into losses to minimise."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from botorch.test_functions import Branin, Hartmann

from dubio.agents import Category, Integer, Pool, Real, Space

_CAMPAIGNS = {
    "crossed_barrel": ("Crossed_barrel_dataset.csv", -1),
    "silver_particles": ("AgNP_dataset.csv", 1),
    "perovskite": ("Perovskite_dataset.csv", 1),
    "arylation": ("direct_arylation.csv", -1),
}
NAMES = (*_CAMPAIGNS, "branin", "hartmann6", "noisy_hartmann3", "mixed_reactor")


@dataclass(frozen=True)
class Problem:
    space: Space
    loss: Callable[[dict[str, Any]], float]  # without noise
    least: float
    noise_sd: float = 0.0
    pool: pd.DataFrame | None = None


class Bench:
    """Runs a campaign's experiments, and keeps the regret of the best setting so far on the noiseless loss."""

    def __init__(self, problem: Problem, seed: int) -> None:
        self._problem, self._noise = problem, np.random.default_rng([seed, 1])
        self.regrets: list[float] = []

    def __call__(self, setting: dict[str, Any]) -> float:
        loss = self._problem.loss(setting)
        self.regrets.append(min([loss - self._problem.least, *self.regrets[-1:]]))
        return loss + self._problem.noise_sd * self._noise.normal()


def replay(path: Path, sign: int) -> Problem:
    """Only the designs that were run are on offer, and each gives the mean of its repeats."""
    table = pd.read_csv(path, encoding="utf-8-sig").drop(columns="entry", errors="ignore")
    names = list(table.columns[:-1])
    losses = sign * table.groupby(names, sort=False)[table.columns[-1]].mean()
    pool, lookup = losses.index.to_frame(index=False), losses.to_dict()
    return Problem(Pool(pool), lambda setting: lookup[tuple(setting[name] for name in names)], losses.min(), pool=pool)


def synthetic(function: Any, noise_sd: float = 0.0) -> Problem:
    factors = {f"x{i}": Real(*ends) for i, ends in enumerate(function.bounds.T.tolist(), 1)}

    def loss(setting: dict[str, Any]) -> float:
        return float(function(torch.tensor([[setting[name] for name in factors]], dtype=torch.float64)))

    return Problem(Space(factors), loss, function.optimal_value, noise_sd)


def reactor() -> Problem:
    """A yield with a peak for each solvent, at its own temperature and rate. The highest peak is the narrowest."""
    peaks = {
        "water": (78, 45, 0.8, 30),
        "ethanol": (88, 60, 2.5, 24),
        "toluene": (95, 82, 1.2, 17),
        "hexane": (60, 35, 3, 35),
    }

    def loss(setting: dict[str, Any]) -> float:
        height, temp, rate, width = peaks[setting["solvent"]]
        hot, fast = (setting["temp"] - temp) / width, np.log(setting["rate"] / rate)
        return -height * np.exp(-(hot**2 + 0.6 * hot * fast + 0.5 * fast**2) / 2 - (setting["cycles"] - 5) ** 2 / 40)

    factors = {"temp": Real(20, 100), "rate": Real(0.3, 5, log=True), "cycles": Integer(1, 8)}
    return Problem(Space({**factors, "solvent": Category(tuple(peaks))}), loss, -95.0)


def problem(name: str, data: Path) -> Problem:
    if name in _CAMPAIGNS:
        return replay(data / "lab" / _CAMPAIGNS[name][0], _CAMPAIGNS[name][1])
    if name == "mixed_reactor":
        return reactor()
    return {
        "branin": synthetic(Branin()),
        "hartmann6": synthetic(Hartmann(6)),
        "noisy_hartmann3": synthetic(Hartmann(3), noise_sd=0.2),
    }[name]

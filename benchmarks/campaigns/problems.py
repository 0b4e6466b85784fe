"""Measured campaigns and functions, as losses to minimise. The defaults are never tuned on those `HELD_OUT`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from botorch.test_functions import Ackley, Branin, BraninCurrin, Hartmann, StyblinskiTang

from dubio.agents import Category, Integer, Pool, Real, Space

_CAMPAIGNS = {
    "crossed_barrel": ("Crossed_barrel_dataset.csv", -1),
    "silver_particles": ("AgNP_dataset.csv", 1),
    "perovskite": ("Perovskite_dataset.csv", 1),
    "arylation": ("direct_arylation.csv", -1),
}
TUNED_ON = (*_CAMPAIGNS, "branin", "hartmann6", "noisy_hartmann3", "mixed_reactor")
HELD_OUT = ("noisy_styblinski3", "catalysts", "limited_gramacy", "branin_currin", "hartmann6_in_50", "ackley4")

Setting = dict[str, Any]


@dataclass(frozen=True)
class Problem:
    """With a `second` loss, `least` is minus the most area that can be dominated below the `reference` point."""

    space: Space
    loss: Callable[[Setting], float]  # without noise
    least: float
    noise_sd: float = 0.0
    pool: pd.DataFrame | None = None
    excess: Callable[[Setting], float] | None = None  # an outcome that must be at most 0
    worst: float = np.inf  # the loss while no run is within that limit
    second: Callable[[Setting], float] | None = None
    reference: tuple[float, float] = (np.inf, np.inf)

    @property
    def objectives(self) -> list[str]:
        return ["loss", "second"] if self.second else ["loss"]

    def outcomes(self, setting: Setting) -> dict[str, float]:
        functions = {"loss": self.loss, "second": self.second, "excess": self.excess}
        return {name: float(function(setting)) for name, function in functions.items() if function}

    def regret(self, outcomes: list[dict[str, float]]) -> float:
        if not self.second:
            return min([self.worst, *(run["loss"] for run in outcomes if run.get("excess", 0) <= 0)]) - self.least
        losses = np.minimum(sorted((run["loss"], run["second"]) for run in outcomes), self.reference)
        heights = self.reference[1] - np.minimum.accumulate(losses[:, 1])
        return -float(np.diff(losses[:, 0], append=self.reference[0]) @ heights) - self.least


class Bench:
    """Runs a campaign's experiments, and keeps the regret after each, on the noiseless outcomes."""

    def __init__(self, problem: Problem, seed: int) -> None:
        self._problem, self._noise = problem, np.random.default_rng([seed, 1])
        self._outcomes: list[dict[str, float]] = []
        self.regrets: list[float] = []

    def __call__(self, setting: Setting) -> dict[str, float]:
        self._outcomes.append(outcomes := self._problem.outcomes(setting))
        self.regrets.append(self._problem.regret(self._outcomes))
        return outcomes | {"loss": outcomes["loss"] + self._problem.noise_sd * self._noise.normal()}


def replay(table: pd.DataFrame, sign: int) -> Problem:
    """Only the designs that were run are on offer, and each gives the mean of its repeats, from the last column."""
    names = list(table.columns[:-1])
    losses = sign * table.groupby(names, sort=False)[table.columns[-1]].mean()
    pool, lookup = losses.index.to_frame(index=False), losses.to_dict()
    return Problem(Pool(pool), lambda setting: lookup[tuple(setting[name] for name in names)], losses.min(), pool=pool)


def synthetic(function: Any, noise_sd: float = 0.0) -> Problem:
    factors = {f"x{i}": Real(*ends) for i, ends in enumerate(function.bounds.T.tolist(), 1)}

    def loss(setting: Setting) -> float:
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

    def loss(setting: Setting) -> float:
        height, temp, rate, width = peaks[setting["solvent"]]
        hot, fast = (setting["temp"] - temp) / width, np.log(setting["rate"] / rate)
        return -height * np.exp(-(hot**2 + 0.6 * hot * fast + 0.5 * fast**2) / 2 - (setting["cycles"] - 5) ** 2 / 40)

    factors = {"temp": Real(20, 100), "rate": Real(0.3, 5, log=True), "cycles": Integer(1, 8)}
    return Problem(Space({**factors, "solvent": Category(tuple(peaks))}), loss, -95.0)


def catalysts() -> Problem:
    """A makes B, which decays to C, at Arrhenius rates. Each catalyst and solvent has its own; B is wanted."""
    rng, rows = np.random.default_rng(0), []
    speeds = rng.normal(0, 0.8, (2, 8, 1)) + rng.normal(0, 0.5, (2, 1, 4)) + rng.normal(0, 0.3, (2, 8, 4))
    energies = rng.uniform(4000, 8000, (2, 8))
    for catalyst, solvent, temp, minutes in product(range(8), range(4), range(30, 111, 20), range(10, 71, 15)):
        heat = energies[:, catalyst] * (1 / 343 - 1 / (273 + temp))
        making, decay = np.exp(speeds[:, catalyst, solvent] + heat) * [0.03, 0.02]
        share = making / (decay - making) * (np.exp(-making * minutes) - np.exp(-decay * minutes))
        rows.append((f"catalyst {catalyst}", f"solvent {solvent}", float(temp), float(minutes), 100 * share))
    return replay(pd.DataFrame(rows, columns=["catalyst", "solvent", "temp", "minutes", "yield"]), -1)


def gramacy() -> Problem:
    """The toy problem of Gramacy et al. (2016), without its second constraint, which is slack at the optimum."""

    def excess(setting: Setting) -> float:
        return 1.5 - setting["a"] - 2 * setting["b"] - np.sin(2 * np.pi * (setting["a"] ** 2 - 2 * setting["b"])) / 2

    space = Space({"a": Real(0, 1), "b": Real(0, 1)})
    return Problem(space, lambda setting: setting["a"] + setting["b"], 0.59978, excess=excess, worst=2.0)


def branin_currin() -> Problem:
    function, space = BraninCurrin(), Space({"a": Real(0, 1), "b": Real(0, 1)})

    def part(position: int) -> Callable[[Setting], float]:
        return lambda s: float(function(torch.tensor([[s["a"], s["b"]]], dtype=torch.float64))[0, position])

    return Problem(space, part(0), -function.max_hv, second=part(1), reference=(18.0, 6.0))


def among_idle_factors(task: Problem, count: int) -> Problem:
    factors = [*task.space.factors.items(), *((f"idle{i}", Real(0, 1)) for i in range(count - len(task.space.factors)))]
    return replace(task, space=Space(dict(factors[i] for i in np.random.default_rng(0).permutation(count))))


def problem(name: str, data: Path) -> Problem:
    if name in _CAMPAIGNS:
        table = pd.read_csv(data / "lab" / _CAMPAIGNS[name][0], encoding="utf-8-sig")
        return replay(table.drop(columns="entry", errors="ignore"), _CAMPAIGNS[name][1])
    return {
        "branin": lambda: synthetic(Branin()),
        "hartmann6": lambda: synthetic(Hartmann(6)),
        "noisy_hartmann3": lambda: synthetic(Hartmann(3), noise_sd=0.2),
        "mixed_reactor": reactor,
        "noisy_styblinski3": lambda: synthetic(StyblinskiTang(3), noise_sd=8.0),
        "catalysts": catalysts,
        "limited_gramacy": gramacy,
        "branin_currin": branin_currin,
        "hartmann6_in_50": lambda: among_idle_factors(synthetic(Hartmann(6)), 50),
        "ackley4": lambda: synthetic(Ackley(4, bounds=[(-5.0, 10.0)] * 4)),
    }[name]()

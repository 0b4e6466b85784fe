"""dubio, and chance. A contender's `ask` gives a batch of settings, and its `tell` takes them back with outcomes."""

import numpy as np
import pandas as pd
import torch

from benchmarks.campaigns.problems import Problem, Setting
from dubio import agents

Outcomes = list[dict[str, float]]


class Dubio:
    def __init__(self, problem: Problem, seed: int) -> None:
        limits = {"excess": (None, 0.0)} if problem.excess else None
        self.optimizer = agents.Optimizer(problem.space, minimize=problem.objectives, limits=limits, seed=seed)
        self._names = list(problem.space.factors)

    def ask(self, n: int) -> list[Setting]:
        return self.optimizer.ask(n)[self._names].to_dict("records")

    def tell(self, settings: list[Setting], outcomes: Outcomes) -> None:
        self.optimizer.tell(pd.DataFrame(settings).join(pd.DataFrame(outcomes)))


class RandomSearch:
    """Uniform settings, or a pool's rows without replacement. The peers share its encoding."""

    def __init__(self, problem: Problem, seed: int) -> None:
        self.problem, self.factors, self.rng = problem, problem.space.factors, np.random.default_rng(seed)
        self.settings: list[Setting] = []
        self.outcomes: Outcomes = []
        self.untried = [] if problem.pool is None else problem.pool.to_dict("records")

    def ask(self, n: int) -> list[Setting]:
        if self.untried:
            return [self.untried.pop(self.rng.integers(len(self.untried))) for _ in range(n)]
        return [self.at_quantiles(row) for row in self.rng.random((n, len(self.factors)))]

    def tell(self, settings: list[Setting], outcomes: Outcomes) -> None:
        self.settings += settings
        self.outcomes += outcomes

    def at_quantiles(self, quantiles: np.ndarray) -> Setting:
        pairs = zip(self.factors.items(), quantiles, strict=True)
        return {name: factor._at_quantiles(np.array([quantile]))[0] for (name, factor), quantile in pairs}

    def encoded(self, settings: list[Setting]) -> torch.Tensor:
        """Numbers on [0, 1], and categories as indicators."""
        return self.problem.space._points([tuple(setting[name] for name in self.factors) for setting in settings])

    def take_nearest(self, point: torch.Tensor) -> Setting:
        return self.untried.pop(int((self.encoded(self.untried) - point).square().sum(1).argmin()))

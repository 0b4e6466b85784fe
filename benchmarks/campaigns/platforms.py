"""Ax and BayBE (0.15 or later, which has no telemetry) as contenders. Each is imported only when it is used."""

import logging
from typing import Any

import numpy as np
import pandas as pd
import torch

from benchmarks.campaigns.contenders import Outcomes, RandomSearch
from benchmarks.campaigns.problems import Problem, Setting
from dubio.agents import Category, Integer

_FEW_LEVELS = 12


class Ax(RandomSearch):
    """It has no pools, so a suggestion becomes the nearest untried row, and it is told that row."""

    def __init__(self, problem: Problem, seed: int) -> None:
        from ax import Client

        super().__init__(problem, seed)
        logging.disable(logging.WARNING)
        torch.manual_seed(seed)
        self.client = Client(random_seed=seed)
        self.client.configure_experiment([self._parameter(*item) for item in self.factors.items()])
        self.client.configure_optimization(
            ", ".join(f"-{name}" for name in problem.objectives), ["excess <= 0"] if problem.excess else None
        )
        self.client.configure_generation_strategy(initialization_random_seed=seed)

    def _parameter(self, name: str, factor: Any) -> Any:
        from ax import ChoiceParameterConfig, RangeParameterConfig

        alias, pool = f"factor_{list(self.factors).index(name)}", self.problem.pool
        if isinstance(factor, Category):
            return ChoiceParameterConfig(alias, list(factor.values), "str", is_ordered=False)
        kind = "int" if type(factor) is Integer else "float"
        if pool is not None and len(levels := np.unique(pool[name]).tolist()) <= _FEW_LEVELS:
            return ChoiceParameterConfig(alias, levels, kind, is_ordered=True)
        return RangeParameterConfig(alias, (factor.low, factor.high), kind, scaling="log" if factor.log else "linear")

    def ask(self, n: int) -> list[Setting]:
        self.trials, batch, aliases = [], [], [f"factor_{i}" for i in range(len(self.factors))]
        while len(batch) < n:
            if not (found := self.client.get_next_trials(n - len(batch))):
                raise RuntimeError("Ax would suggest no more")
            for trial, values in found.items():
                setting = wanted = {name: values[alias] for name, alias in zip(self.factors, aliases, strict=True)}
                if self.untried and (setting := self.take_nearest(self.encoded([wanted]))) != wanted:
                    self.client.mark_trial_failed(trial)  # which its model ignores
                    trial = self.client.attach_trial(dict(zip(aliases, setting.values(), strict=True)))
                self.trials.append(trial)
                batch.append(setting)
        return batch

    def tell(self, settings: list[Setting], outcomes: Outcomes) -> None:
        for trial, run in zip(self.trials, outcomes, strict=True):
            self.client.complete_trial(trial, run)


class BayBE(RandomSearch):
    """It has no limits on outcomes, so a run beyond one is told as the worst loss. Logarithms are taken for it."""

    def __init__(self, problem: Problem, seed: int) -> None:
        from baybe import Campaign, active_settings
        from baybe.objectives import ParetoObjective
        from baybe.searchspace import SearchSpace
        from baybe.targets import NumericalTarget

        super().__init__(problem, seed)
        active_settings.random_seed = seed
        self.logs = [name for name, factor in self.factors.items() if getattr(factor, "log", False)]
        parameters = [self._parameter(*item) for item in self.factors.items()]
        pool, targets = problem.pool, [NumericalTarget(name, minimize=True) for name in problem.objectives]
        space = SearchSpace.from_product(parameters) if pool is None else SearchSpace.from_dataframe(pool, parameters)
        self.campaign = Campaign(space, ParetoObjective(targets) if problem.second else targets[0].to_objective())

    def _parameter(self, name: str, factor: Any) -> Any:
        from baybe import parameters

        if isinstance(factor, Category) and factor.descriptors:
            return parameters.CustomDiscreteParameter(
                name, pd.DataFrame(factor.descriptors, factor.values).rename(columns=str)
            )
        if isinstance(factor, Category):
            return parameters.CategoricalParameter(name, factor.values)
        if self.problem.pool is not None:
            return parameters.NumericalDiscreteParameter(name, self.problem.pool[name].unique())
        if type(factor) is Integer:
            return parameters.NumericalDiscreteParameter(name, range(factor.low, factor.high + 1))
        ends = factor.low, factor.high
        return parameters.NumericalContinuousParameter(name, tuple(np.log(ends)) if factor.log else ends)

    def ask(self, n: int) -> list[Setting]:
        self.batch = self.campaign.recommend(n).reset_index(drop=True)
        return self.batch.assign(**{name: np.exp(self.batch[name]) for name in self.logs}).to_dict("records")

    def tell(self, settings: list[Setting], outcomes: Outcomes) -> None:
        results = pd.DataFrame(outcomes)
        if self.problem.excess:
            results["loss"] = results["loss"].where(results.pop("excess") <= 0, self.problem.worst)
        self.campaign.add_measurements(self.batch.join(results))

"""BoTorch and Optuna as contenders."""

from typing import Any

import numpy as np
import optuna
import torch
from botorch import fit_gpytorch_mll
from botorch.acquisition import LinearMCObjective, qLogNoisyExpectedImprovement
from botorch.acquisition.multi_objective.logei import qLogNoisyExpectedHypervolumeImprovement
from botorch.models import SingleTaskGP
from botorch.optim import optimize_acqf, optimize_acqf_discrete, optimize_acqf_mixed
from botorch.utils.multi_objective import infer_reference_point, is_non_dominated
from gpytorch.mlls import ExactMarginalLogLikelihood

from benchmarks.campaigns.contenders import Outcomes, RandomSearch
from benchmarks.campaigns.problems import Problem, Setting
from dubio.agents import Category, Integer

_START = 8
_LARGEST_JOINT_BATCH = 8  # with two objectives, since a joint hypervolume has 2^n terms


class BoTorchLoop(RandomSearch):
    """The loop of its tutorials: a Sobol start, the default GP fitted afresh, and log noisy expected improvement."""

    def __init__(self, problem: Problem, seed: int) -> None:
        super().__init__(problem, seed)
        torch.manual_seed(seed)
        self.sobol = torch.quasirandom.SobolEngine(len(self.factors), scramble=True, seed=seed)

    def acquisition(self) -> Any:
        x, y = self.encoded(self.settings), -torch.tensor([list(run.values()) for run in self.outcomes]).double()
        model = SingleTaskGP(x, y)
        fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
        if self.problem.second:
            return qLogNoisyExpectedHypervolumeImprovement(
                model, infer_reference_point(y[is_non_dominated(y)]), x, prune_baseline=True
            )
        if self.problem.excess:
            first = LinearMCObjective(y.new_tensor([1, 0]))
            return qLogNoisyExpectedImprovement(model, x, objective=first, constraints=[lambda draws: -draws[..., 1]])
        return qLogNoisyExpectedImprovement(model, x)

    def ask(self, n: int) -> list[Setting]:
        if len(self.settings) < _START:
            return super().ask(n) if self.untried else list(map(self.at_quantiles, self.sobol.draw(n).double().numpy()))
        score, space = self.acquisition(), self.problem.space
        if self.untried:
            return list(map(self.take_nearest, optimize_acqf_discrete(score, n, self.encoded(self.untried))[0]))
        bounds = torch.tensor([[0.0], [1.0]]).double().expand(2, len(space._owners))
        # No problem has more than one category. Its values share the restarts; integers are rounded afterwards.
        if indicators := [i for i, factor in enumerate(space._owners) if isinstance(factor, Category)]:
            choices = [{i: float(i == chosen) for i in indicators} for chosen in indicators]
            points = optimize_acqf_mixed(score, bounds, n, num_restarts=3, fixed_features_list=choices, raw_samples=128)
        else:
            greedy = bool(self.problem.second) and n > _LARGEST_JOINT_BATCH
            points = optimize_acqf(score, bounds, n, 10, 512, options={"maxiter": 200}, sequential=greedy)
        return [dict(zip(self.factors, setting, strict=True)) for setting in space._nearest(points[0].detach())]


def _distribution(factor: Any) -> Any:
    if isinstance(factor, Category):
        return optuna.distributions.CategoricalDistribution(factor.values)
    family = optuna.distributions.IntDistribution if type(factor) is Integer else optuna.distributions.FloatDistribution
    return family(factor.low, factor.high, log=factor.log)


class OptunaGP(RandomSearch):
    """It has no pools. On one, its own acquisition scores every untried row, through the hook that it has for that."""

    def __init__(self, problem: Problem, seed: int) -> None:
        super().__init__(problem, seed)
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.distributions = {name: _distribution(factor) for name, factor in sorted(self.factors.items())}

        sampler = optuna.samplers.GPSampler(seed=seed)
        if self.untried:
            sampler._optimize_acqf = self._best_row
        self.study = optuna.create_study(sampler=sampler, directions=["minimize"] * len(problem.objectives))

    def _best_row(self, acqf: Any, best_params: Any) -> np.ndarray:
        rows = acqf.search_space.get_normalized_params([None] * len(self.untried), self.untried)
        return rows[acqf.eval_acqf_no_grad(rows).argmax()]

    def ask(self, n: int) -> list[Setting]:
        self.trials, batch = [], []
        for _ in range(n):
            if self.untried and len(self.settings) < self.study.sampler._n_startup_trials:
                self.study.enqueue_trial(self.untried[self.rng.integers(len(self.untried))])
            self.trials.append(trial := self.study.ask(self.distributions))
            batch.append(self.take_nearest(self.encoded([trial.params])) if self.untried else trial.params)
        return batch

    def tell(self, settings: list[Setting], outcomes: Outcomes) -> None:
        super().tell(settings, outcomes)
        for trial, run in zip(self.trials, outcomes, strict=True):
            if self.problem.excess:
                trial.set_constraint("excess", run["excess"])
            self.study.tell(trial, [run[name] for name in self.problem.objectives])

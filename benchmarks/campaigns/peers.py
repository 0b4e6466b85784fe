"""The peers. Each is a class whose `ask` gives one setting, and whose `tell` takes it back with its loss."""

from typing import Any

import numpy as np
import optuna
import torch
from botorch import fit_gpytorch_mll
from botorch.acquisition import LogExpectedImprovement, qLogNoisyExpectedImprovement
from botorch.models import SingleTaskGP
from botorch.optim import optimize_acqf, optimize_acqf_mixed
from gpytorch.mlls import ExactMarginalLogLikelihood

from benchmarks.campaigns.problems import Problem
from dubio.agents import Category, Integer

Setting = dict[str, Any]
_START = 10  # Optuna's default number of runs before a model is used


class RandomSearch:
    """Uniform settings, or a pool's rows without replacement. The other peers share its encoding."""

    def __init__(self, problem: Problem, seed: int) -> None:
        self.problem, self.factors, self.rng = problem, problem.space.factors, np.random.default_rng(seed)
        self.settings: list[Setting] = []
        self.losses: list[float] = []
        self.untried = [] if problem.pool is None else problem.pool.to_dict("records")

    def ask(self) -> Setting:
        if self.untried:
            return self.untried.pop(self.rng.integers(len(self.untried)))
        return self.at_quantiles(self.rng.random(len(self.factors)))

    def tell(self, setting: Setting, loss: float) -> None:
        self.settings.append(setting)
        self.losses.append(loss)

    def at_quantiles(self, quantiles: np.ndarray) -> Setting:
        pairs = zip(self.factors.items(), quantiles, strict=True)
        return {name: factor._at_quantiles(np.array([quantile]))[0] for (name, factor), quantile in pairs}

    def encoded(self, settings: list[Setting]) -> torch.Tensor:
        """Numbers on [0, 1], and categories as indicators."""
        return self.problem.space._points([tuple(setting[name] for name in self.factors) for setting in settings])


class BoTorchLoop(RandomSearch):
    """The loop of BoTorch's tutorials: a Sobol start, its default GP fitted afresh, and log expected improvement."""

    def __init__(self, problem: Problem, seed: int) -> None:
        super().__init__(problem, seed)
        torch.manual_seed(seed)
        self.sobol = torch.quasirandom.SobolEngine(len(self.factors), scramble=True, seed=seed)

    def ask(self) -> Setting:
        if len(self.losses) < _START:
            return super().ask() if self.untried else self.at_quantiles(self.sobol.draw(1)[0].double().numpy())
        x, y = self.encoded(self.settings), -torch.tensor(self.losses, dtype=torch.float64)[:, None]
        model = SingleTaskGP(x, y)
        fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
        noisy = self.problem.noise_sd > 0
        score = qLogNoisyExpectedImprovement(model, x) if noisy else LogExpectedImprovement(model, y.max())
        if self.untried:
            with torch.no_grad():
                return self.untried.pop(int(score(self.encoded(self.untried)[:, None]).argmax()))
        bounds, space = x.new_tensor([[0.0], [1.0]]).expand(2, x.shape[1]), self.problem.space
        # No problem has more than one category. Its values share the restarts; integers are rounded afterwards.
        if indicators := [i for i, factor in enumerate(space._owners) if isinstance(factor, Category)]:
            choices = [{i: float(i == chosen) for i in indicators} for chosen in indicators]
            point = optimize_acqf_mixed(score, bounds, 1, num_restarts=3, fixed_features_list=choices, raw_samples=128)
        else:
            point = optimize_acqf(score, bounds, 1, num_restarts=10, raw_samples=512)
        return dict(zip(self.factors, space._nearest(point[0].detach())[0], strict=True))


def _distribution(factor: Any) -> Any:
    if isinstance(factor, Category):
        return optuna.distributions.CategoricalDistribution(factor.values)
    family = optuna.distributions.IntDistribution if type(factor) is Integer else optuna.distributions.FloatDistribution
    return family(factor.low, factor.high, log=factor.log)


class OptunaTPE(RandomSearch):
    """Optuna has no pools, so a suggestion becomes the nearest untried row, and the study is told that row."""

    def __init__(self, problem: Problem, seed: int) -> None:
        super().__init__(problem, seed)
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.distributions = {name: _distribution(factor) for name, factor in sorted(self.factors.items())}
        self.study = optuna.create_study(sampler=self.sampler(seed))

    def sampler(self, seed: int) -> Any:
        return optuna.samplers.TPESampler(seed=seed)

    def ask(self) -> Setting:
        if self.untried and len(self.losses) < _START:
            return super().ask()
        trial = self.study.ask(self.distributions)
        self.study.tell(trial, state=optuna.trial.TrialState.FAIL)  # samplers ignore it; `tell` adds what was run
        if not self.untried:
            return trial.params
        return self.untried.pop(int(torch.cdist(self.encoded([trial.params]), self.encoded(self.untried)).argmin()))

    def tell(self, setting: Setting, loss: float) -> None:
        super().tell(setting, loss)
        self.study.add_trial(optuna.trial.create_trial(params=setting, distributions=self.distributions, value=loss))


class OptunaGP(OptunaTPE):
    """On a pool, its own acquisition scores every untried row, through the hook that it offers for that."""

    def sampler(self, seed: int) -> Any:
        sampler = optuna.samplers.GPSampler(seed=seed)
        if self.untried:
            sampler._optimize_acqf = self._best_row
        return sampler

    def _best_row(self, acqf: Any, best_params: Any) -> np.ndarray:
        rows = acqf.search_space.get_normalized_params([None] * len(self.untried), self.untried)
        return rows[acqf.eval_acqf_no_grad(rows).argmax()]


PEERS = {"BoTorch": BoTorchLoop, "Optuna GP": OptunaGP, "Optuna TPE": OptunaTPE, "random": RandomSearch}

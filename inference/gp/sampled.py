"""Hyperparameters sampled by MCMC, with the function integrated out: a mixture of exact posteriors."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubio.core.dispatch import fits
from dubio.core.distributions.predictive import GaussianMixture
from dubio.core.errors import InputError
from dubio.core.isolation import isolated
from dubio.core.protocols import Belief, Data, Functions
from dubio.core.randomness import balanced_choice, numpy_stream, thinned
from dubio.core.scaling import Scaling
from dubio.inference.diagnostics.trust import chain_problems, warn_of
from dubio.inference.gp.fitting import kept_rows
from dubio.inference.gp.hyperparameters.optimise import hyperparameter_search, maximise_evidence
from dubio.inference.gp.hyperparameters.parameters import Objective
from dubio.inference.gp.kernels.priors import FittedPrior
from dubio.inference.gp.posteriors.exact import ExactBelief
from dubio.inference.programs.callback import PythonCallback
from dubio.inference.programs.threads import in_threads
from dubio.inference.programs.trace import Trace
from dubio.inference.samplers.chains import FullBatchSampler
from dubio.inference.samplers.starts import Start
from dubio.models import GaussianProcess, GPyTorchModel
from dubio.models.likelihoods import is_gaussian

_COMPONENTS = 100
_KEPT_ENTRIES = 2**27  # of all the components' factors together; past this they are recomputed at each use


@dataclass(frozen=True, eq=False)
class HyperparameterMixture(Belief, kind="sampled_process_belief"):
    """An equal mixture of the data of `first` under each of `priors` and `noises`."""

    first: ExactBelief
    priors: tuple[FittedPrior, ...]
    noises: tuple[float, ...]

    def _rebuilt(self, position: int) -> ExactBelief:
        return replace(self.first, prior=self.priors[position], noise=self.noises[position])

    @cached_property
    def _kept(self) -> list[ExactBelief]:
        count = min(len(self.priors), _KEPT_ENTRIES // len(self.first.x) ** 2)
        return [self._rebuilt(position) for position in range(count)]

    def _component(self, position: int) -> ExactBelief:
        return self._kept[position] if position < len(self._kept) else self._rebuilt(position)

    def predict(self, x: Tensor) -> GaussianMixture:
        parts = [self._component(position).predict(x) for position in range(len(self.priors))]
        fields = ("mean", "epistemic_variance", "aleatoric_variance")
        return GaussianMixture(*(torch.stack([getattr(part, name) for part in parts]) for name in fields))

    def draw(self, count: int, generator: torch.Generator) -> Functions:
        chosen = balanced_choice(generator, len(self.priors), count)
        groups = {position: (chosen == position).nonzero()[:, 0] for position in chosen.unique().tolist()}
        paths = [self._component(position).paths(len(group), generator) for position, group in groups.items()]
        order, noise = torch.cat([*groups.values()]).argsort(), torch.tensor(self.noises, dtype=torch.float64)[chosen]

        def evaluate(x: Tensor) -> tuple[Tensor, Tensor]:
            values = [own(x[group] if len(x) > 1 else x) for own, group in zip(paths, groups.values(), strict=True)]
            return torch.cat(values)[order, :, None], noise.clamp_min(1e-16)[:, None, None]

        return evaluate

    def hyperparameters(self, scaling: Scaling) -> dict[str, Tensor]:
        """Each component's values, along a first axis."""
        each = [prior.hyperparameters(scaling) for prior in self.priors]
        noise = torch.tensor(self.noises, dtype=torch.float64) * scaling.y.scale[0] ** 2
        return {name: torch.stack([values[name] for values in each]) for name in each[0]} | {"noise_variance": noise}


class _HyperparameterDensity(PythonCallback):
    """The density of the hyperparameters, for the native sampler."""

    compiled, cost = False, 10**7

    def __init__(self, objective: Objective, size: int) -> None:
        super().__init__(size, 1 + size)
        self._objective, self.size = objective, size

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"), torch.enable_grad():
            value, gradient = self._objective(inputs)
        return np.concatenate([[value], gradient])


@fits(
    FullBatchSampler, GaussianProcess, GPyTorchModel, when=lambda *pair: pair[0]._needs_gradients and is_gaussian(*pair)
)
def sample_hyperparameters(method: FullBatchSampler, model: Any, data: Data, seed: int, start: Belief | None) -> Belief:
    name = type(method).__name__
    if getattr(method, "engine", None) == "pyro" or not model.hyperpriors:
        advice = "use dubio.sample on model.program" if model.hyperpriors else "the posterior would be improper"
        raise InputError(f'{name} fits a GaussianProcess only with engine="dubio" and hyperpriors=True; {advice}')
    if isinstance(method.init, dict):
        raise InputError(f"{name} starts a GaussianProcess near its best hyperparameters; leave out init")
    with isolated(seed), hyperparameter_search(model, data, kept_rows(model, data, seed), seed) as search:
        mode = maximise_evidence(search, [rows := search.rows], seed, final=True)
        belief = ExactBelief(*search.freeze(mode), rows.x, rows.y, rows.noise, device=data.device)
        if not len(mode):
            return belief
        search.for_sampling()
        target: Any = _HyperparameterDensity(search.objective([rows]), len(mode))

        def run(number: int, counter: np.ndarray) -> Any:
            rng = numpy_stream(seed, "chain", number)
            nearby = mode + 0.3 * rng.standard_normal(len(mode))
            first = Start(nearby if np.isfinite(target(nearby)).all() else mode)
            return method._warm_up(target, first, rng, counter).draw(counter)

        chains = in_threads(target, method.chains, method._longest_warmup + method.draws, name, run)
        points, names = np.stack([chain.points for chain in chains]), np.array(search.names())
        sites = {str(site): torch.from_numpy(points[..., names == site]).squeeze(-1) for site in dict.fromkeys(names)}
        keys = chains[0].statistics
        statistics = {key: torch.tensor(np.stack([chain.statistics[key] for chain in chains])) for key in keys}
        warn_of(chain_problems(Trace(sites, tuple(sites), statistics)), method)
        flat = points.reshape(-1, len(mode))
        priors, noises = zip(*map(search.freeze, flat[thinned(len(flat), _COMPONENTS).numpy()]), strict=True)
    return HyperparameterMixture(belief, priors, noises)

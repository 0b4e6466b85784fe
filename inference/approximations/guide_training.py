"""Learns the parameters of a guide and of its program, by maximising their ELBO."""

import math
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dubio.compiler.noise import random_keys
from dubio.core.errors import InputError, listing
from dubio.core.progress import note
from dubio.inference.approximations.annealing import Annealer, Ascent, Schedule
from dubio.inference.approximations.dense_layers import LARGE, DenseLayers
from dubio.inference.programs.density import element_names
from dubio.inference.programs.guides.elbo import Elbo
from dubio.inference.programs.layout import Layout, Values
from dubio.inference.programs.mode import Function, Mode, refine_mode
from dubio.inference.programs.threads import check_running, in_threads
from dubio.inference.programs.traced import TracedFunction

Plates = dict[str, tuple[int, int]]  # the size and the batch of each that is subsampled
USUAL_TOLERANCE = 0.04
_AFFORDABLE = 6 * 10**6  # operations in a step on all rows, below which minibatches would only add noise
_SMALL_NETWORK = 64  # weights
_MOST_FOR_LBFGS, _MOST_FOR_HESSIAN = 5000, 300  # parameters
_OPENING_STEPS, _FIXED_DRAWS, _MOST_FIXED_DRAWS = 200, 16, 1024
_STATISTICS_PASSES = 60  # over which a batch normalisation forgets its first running statistics


class Training(NamedTuple):
    statistics: dict[str, np.ndarray]
    problems: list[str]
    compiled: bool
    compile_seconds: float
    plates: Plates


@dataclass
class Trainer:
    """`train` leaves what it learns in the program's `parameters`."""

    elbo: Elbo
    rng: np.random.Generator
    compile: bool
    steps: int = 100_000
    tolerance: float = USUAL_TOLERANCE
    batch_size: int | None = None

    def __post_init__(self) -> None:
        self._parameters = self.elbo.model.parameters
        self._layout = Layout.of(self._parameters.learned)
        matrices = [math.prod(shape) for name, shape in self._layout.shapes.items() if _is_matrix(name, shape)]
        self._is_network = len(matrices) > 1 and sum(matrices) > _SMALL_NETWORK
        self._is_flow = getattr(self.elbo.guide.function, "family", "") == "flow"

    def train(self) -> Training:
        if not self._layout.size:
            raise InputError("the guide has no parameters to learn; declare them with pyro.param or pyro.module")
        if self._parameters.unregistered:
            kinds = listing(list(self._parameters.unregistered))
            note(f"the weights of a module ({kinds}) are held fixed; to learn them, register it with pyro.module")
        start = self._layout.join(self._parameters.learned).numpy()
        objective, plates = self._objective(start)
        ((ascent, problems, steps),) = in_threads(
            objective, 1, None, "SVI", lambda _, counter: (*self._ascend(objective, plates, start, counter), counter[0])
        )
        objective.confirm(self._row(ascent.point, plates))
        self._parameters.update(self._layout.split(torch.from_numpy(ascent.point)))
        self._update_statistics(plates)
        if not ascent.settled:
            problems.append(f"the ELBO was still rising after {steps} steps; allow more")
        statistics = {"elbo": np.array(ascent.values) * self.elbo.scale, "steps": np.array(steps)}
        return Training(statistics, problems, objective.compiled, objective.compile_seconds, plates)

    def _objective(self, start: np.ndarray) -> tuple[TracedFunction, Plates]:
        plates, multiplications = self._subsampling()
        if plates and not self._is_network and self.batch_size is None:
            whole = self._traced(start, {}, multiplications)
            if whole.cost <= _AFFORDABLE:
                return whole, {}
        return self._traced(start, plates, multiplications), plates

    def _subsampling(self) -> tuple[Plates, int]:
        """The plates that can be subsampled, and the size of the dense layers in a step."""
        sites, plates = self.elbo.sites, self.elbo.model.subsampled | self.elbo.guide.subsampled
        if self.batch_size and sites.plates:
            longest = max(plates.keys() & sites.plates.keys() or sites.plates, key=sites.plates.__getitem__)
            plates[longest] = sites.plates[longest], self.batch_size
        plates = {
            name: (size, batch)
            for name, (size, batch) in sorted(plates.items())
            # The log of a sum over a discrete site is biased unless the sum lies within each row.
            if name in sites.plates and batch < size and all(name in sites.axes[z] for z in self.elbo.summed_out)
        }
        if not plates and not self._parameters.weights:
            return {}, 0
        try:
            with torch.no_grad(), DenseLayers() as layers:
                self.elbo.estimate(self._random_batch(plates))
        except (RuntimeError, ValueError, IndexError) as error:
            if not plates:
                raise
            note(f"each step uses all rows, because a minibatch fails: {str(error).splitlines()[0]}")
            return {}, layers.multiplications
        return plates, layers.multiplications

    def _traced(self, start: np.ndarray, plates: Plates, multiplications: int) -> TracedFunction:
        device, weights = self.elbo.model.device, [entry.original for entry in self._parameters.entries.values()]
        in_torch = device.type == "cuda" or multiplications > LARGE
        is_narrow = any(weight is not None and weight.dtype == torch.float32 for weight in weights)
        if in_torch and self.compile:
            note(f"the ELBO runs in torch, with its large dense layers on the {device.type.upper()}")

        def estimate(flat: Tensor, *rows: Tensor) -> Values:
            layers = DenseLayers(device, torch.float32 if is_narrow else torch.float64) if in_torch else nullcontext()
            with layers, self._parameters.at(self._layout.split(flat)):
                found = self.elbo.estimate(dict(zip(plates, rows, strict=True)))
            return {name: value / self.elbo.scale for name, value in found.items()}  # so that gains are in nats

        examples = [torch.from_numpy(start), *self._random_batch(plates).values()]
        limits = {position: size for position, (size, _) in enumerate(plates.values(), 1)}
        compile = self.compile and not in_torch
        return TracedFunction(estimate, examples, "the ELBO", compile=compile, differentiate=True, limits=limits)

    def _random_batch(self, plates: Plates) -> Values:
        return {name: torch.from_numpy(self.rng.choice(*plate, replace=False)) for name, plate in plates.items()}

    def _row(self, point: np.ndarray, plates: Plates) -> np.ndarray:
        return np.concatenate([point, *self._random_batch(plates).values(), random_keys(self.rng, 1)[0]])

    def _ascend(
        self, objective: TracedFunction, plates: Plates, start: np.ndarray, counter: np.ndarray
    ) -> tuple[Ascent, list[str]]:
        trials = objective.at_rows(np.stack([self._row(start, plates) for _ in range(4)]))
        is_noisy = (trials != trials[0]).any()
        while not np.isfinite(trials).all(1).any():
            if len(trials) > 20:
                raise InputError("the ELBO is not finite; check that the guide stays inside each site's support")
            trials = np.vstack([trials, objective(self._row(start, plates))])
        annealer, schedule = Annealer(objective, list(plates.values()), self.rng, counter), self._schedule(objective)
        latents = sum(math.prod(self.elbo.sites.latent[name].free_shape) for name in self.elbo.drawn)
        # With fewer draws than dimensions, a full covariance could grow without limit where no draw looks.
        draws = max(_FIXED_DRAWS, 2 * latents * (len(start) > 4 * latents)) if is_noisy else 1
        is_small = len(start) <= _MOST_FOR_LBFGS and (not is_noisy or draws * objective.cost <= 16 * _AFFORDABLE)
        if plates or self._is_network or self._is_flow or not (self.elbo.is_smooth and is_small):
            return annealer.ascend(start, schedule, self.steps), []
        return self._ascend_from_mode(objective, annealer, schedule, start, draws)

    def _ascend_from_mode(
        self, objective: TracedFunction, annealer: Annealer, schedule: Schedule, start: np.ndarray, draws: int
    ) -> tuple[Ascent, list[str]]:
        """L-BFGS on fixed `draws` finds the optimum and its scales (Giordano et al., 2024), and Adam refines it."""
        is_noisy = draws > 1
        # A few small steps first keep the search in the basin that the initial values meant.
        opening = annealer.ascend(start, replace(schedule, length=_OPENING_STEPS), min(_OPENING_STEPS, self.steps))
        names = [label for name, shape in self._layout.shapes.items() for label in element_names(name, shape)]
        dense, effort = len(start) <= _MOST_FOR_HESSIAN, (200, 0.1) if is_noisy else (1000, 1e-7)
        averaged = self._on_fixed_draws(objective, draws)
        mode = refine_mode(averaged, opening.point, np.full(len(start), 0.1), names, dense, self.rng, *effort)
        if not is_noisy:
            return Ascent(mode.point, [*opening.values, averaged(mode.point)[0]], True), mode.problems()
        fresh = self._on_fixed_draws(objective, 4 * _FIXED_DRAWS)
        is_better = fresh(mode.point)[0] > fresh(opening.point)[0] - len(start)
        if is_better and dense:
            reach, more = _quadratic_reach(averaged, mode), min(_MOST_FIXED_DRAWS, _AFFORDABLE // objective.cost)
            # Adam is slow along a curved ridge, so there more draws must do its work.
            if more > draws and reach.min() < 0.3:
                many = self._on_fixed_draws(objective, more)
                mode = refine_mode(many, mode.point, mode.sd, names, dense, self.rng, effort[0], 1e-3)
                reach = _quadratic_reach(many, mode)
            root = mode.root() * np.where(reach < 0.3, reach / 4, reach)
            length, rates = math.ceil(400 * (USUAL_TOLERANCE / self.tolerance) ** 2), np.full(len(start), 0.1)
            schedule = replace(schedule, rates=rates, length=length, growth=2, halvings=2, root=root)
        elif is_better:
            schedule = replace(schedule, rates=0.1 * np.minimum(mode.sd, 1 + np.abs(mode.point)), halvings=3)
        ascent = annealer.ascend(mode.point if is_better else opening.point, schedule, self.steps)
        return ascent._replace(values=opening.values + ascent.values), []

    def _on_fixed_draws(self, objective: TracedFunction, count: int) -> Function:
        keys = random_keys(self.rng, count)

        def averaged(point: np.ndarray) -> np.ndarray:
            check_running(objective)
            return objective.at_rows(np.hstack([np.tile(point, (count, 1)), keys])).mean(0)

        return averaged

    def _schedule(self, objective: TracedFunction) -> Schedule:
        rates, may_grow = np.full(self._layout.size, 0.03), np.ones(self._layout.size, bool)
        effort = (USUAL_TOLERANCE / self.tolerance) ** 2
        if self._is_flow:  # whose tails gain too slowly to be seen in a short stage
            length = effort * np.clip(10**8 / objective.cost, 1000, 15_000)
            return Schedule(rates / 10, ~may_grow, math.ceil(length), 1, 5, self.tolerance / 4)
        if not self._is_network:
            length = effort * np.clip(2 * 10**7 / objective.cost, 300, 3000)
            return Schedule(rates, may_grow, math.ceil(length), 1.5, 5, self.tolerance)
        for name, shape in self._layout.shapes.items():
            if _is_matrix(name, shape) or "bias" in name:
                rates[self._layout.slices[name]] = min(0.01, 0.1 / math.sqrt(math.prod(shape[1:])))
                may_grow[self._layout.slices[name]] = False
        # A network gains a little for ever, so its gain is judged by the row.
        rows = max(self.elbo.sites.rows / 20, 1)
        return Schedule(rates, may_grow, 500 if objective.compiled else 200, 1, 4, self.tolerance * rows)

    def _update_statistics(self, plates: Plates) -> None:
        """Those that a module keeps as it runs are not outputs of the compiled ELBO, so they are gathered here."""
        running = {name: entry.value for name, entry in self._parameters.entries.items() if not entry.is_learned}
        with torch.no_grad(), self._parameters.at(running):
            for _ in range(_STATISTICS_PASSES if running else 0):
                self.elbo.estimate(self._random_batch(plates))


def _quadratic_reach(function: Function, mode: Mode) -> np.ndarray:
    """The share of each column of the mode's root along which the function falls about as its Hessian says.

    Where parameters are redundant or tightly coupled the optimum is a curved ridge, and a straight step falls off it.
    """
    reach, top = np.ones(len(mode.point)), function(mode.point)[0]
    for column, step in enumerate(mode.root().T):
        while reach[column] > 1e-9 and not all(
            function(mode.point + side * reach[column] * step)[0] > top - 2 for side in (1, -1)
        ):
            reach[column] /= 2
    return reach


def _is_matrix(name: str, shape: tuple[int, ...]) -> bool:
    return "weight" in name and len(shape) > 1

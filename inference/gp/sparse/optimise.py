"""Maximises the sparse ELBO: by L-BFGS on all rows, or by stochastic steps on minibatches."""

import math
from collections.abc import Iterator
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from dubio.core.errors import InputError, warn
from dubio.core.progress import progress
from dubio.core.randomness import torch_stream
from dubio.inference.approximations.svi import SVI
from dubio.inference.gp.hyperparameters.parameters import HyperparameterSearch
from dubio.inference.gp.kernels.prior_process import block_rows
from dubio.inference.gp.observations import TrainingRows
from dubio.inference.gp.sparse.classification import SoftmaxLikelihood
from dubio.inference.gp.sparse.elbo import (
    GaussianNoise,
    NaturalParameters,
    SparseELBO,
    SparseLikelihood,
    VariationalGaussian,
)
from dubio.inference.lbfgs import minimise
from dubio.models import SparseGP
from dubio.native.adam import BETA1, torch_adam_step

_MONITOR_ROWS, _BATCH_ROWS = 4096, 1024
_CHECK_EVERY, _REDUCTIONS = 40, 3
_RATE, _POINT_RATE, _ROWS_PER_POINT = 0.05, 0.03, 20
_BETA2 = 0.98


class SparseObjective:
    """The hyperparameters and then the inducing points' moves, in lengthscales, as one point."""

    def __init__(self, search: HyperparameterSearch, start: np.ndarray, points: Tensor, lengths: Tensor) -> None:
        model, rows = cast(SparseGP, search.model), search.rows
        self.search, self.rows, self.split = search, rows, len(start)
        self.likelihood: SparseLikelihood = GaussianNoise(model.approximation)
        if model.classifies:
            self.likelihood = SoftmaxLikelihood(int(rows.y.max()) + 1)
        self._origin, self._lengths = points.to(search.device), lengths.to(search.device)
        counted = isinstance(model.inducing, int) and len(points) == model.inducing < len(rows.x)
        self._moving = model.placement == "learned" and counted
        self.start = np.concatenate([start, np.zeros(points.numel() * self._moving)])
        bounded = search.bounds or []
        self.bounds = bounded + [(-math.inf, math.inf)] * (len(self.start) - len(bounded))
        self.points = self._origin

    def points_at(self, point: np.ndarray) -> Tensor:
        if not self._moving:
            return self._origin
        return self._origin + self._lengths * self._origin.new_tensor(point[self.split :]).reshape(self._origin.shape)

    def at(self, point: np.ndarray) -> SparseELBO:
        self.search.set_point(point[: self.split])
        self.points = self.points_at(point).requires_grad_(self._moving)
        return SparseELBO(self.search, self.points, self.likelihood)

    def gradient(self) -> np.ndarray:
        moves = [] if self.points.grad is None else [(self.points.grad * self._lengths).reshape(-1).cpu().numpy()]
        return np.concatenate([self.search.gradient(), *moves])

    def accumulate(
        self, bound: SparseELBO, rows: TrainingRows, q: VariationalGaussian | None, gradient: bool = False
    ) -> tuple[float, NaturalParameters]:
        """The bound's expected log likelihood on `rows`, weighted up to all of them, and their optimal q."""
        size, weight = block_rows(4 * len(self.points) * self.likelihood.functions), len(self.rows.x) / len(rows.x)
        total, sums = 0.0, None
        for begin in range(0, len(rows.x), size):
            value, more = bound.over(rows.at(slice(begin, begin + size)).to(self.search.device), q, weight, gradient)
            total += value
            sums = more if sums is None else NaturalParameters(sums.outer + more.outer, sums.inner + more.inner)
        assert sums is not None
        return total, sums

    def objective(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        """A regression's collapsed bound plus the log hyperprior, and its gradient."""
        bound = self.at(point)
        q = self.accumulate(bound, self.rows, None)[1].gaussian()
        return self.accumulate(bound, self.rows, q, gradient=True)[0] - q.divergence + bound.finish(), self.gradient()


def fit_lbfgs(problem: SparseObjective) -> np.ndarray:
    def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
        try:
            value, gradient = problem.objective(point)
        except InputError:
            return math.nan, point
        return -value, -gradient

    # Inducing points go on creeping for thousands of steps that gain next to nothing, so the limit is no failure.
    options: dict[str, Any] = {"iterations": 100, "tolerance": 1e-6, "description": "fitting the bound"}
    return minimise(loss, problem.start, problem.bounds, **options).point


def _batches(rows: TrainingRows, size: int, seed: int) -> Iterator[TrainingRows]:
    generator = torch_stream(seed, "batches")
    while True:
        yield from map(rows.at, torch.randperm(len(rows.x), generator=generator).tensor_split(-(-len(rows.x) // size)))


def fit_minibatch(problem: SparseObjective, method: SVI, seed: int) -> tuple[np.ndarray, NaturalParameters]:
    """Natural gradients for q and Adam for the rest (Salimbeni et al., 2018), with rates that fall on a plateau."""
    rows, point, bound = problem.rows, problem.start, problem.at(problem.start)
    size, monitored = method.batch_size or max(_BATCH_ROWS, len(problem.points)), rows.sample(_MONITOR_ROWS, seed)
    natural = problem.accumulate(bound, rows.sample(4 * size, seed + 1), None)[1]
    # q rests on the last few batches, which together hold many times more rows than there are points.
    fraction = 0.7 if size >= len(rows.x) else min(0.3, size / max(len(problem.points), 128) / _ROWS_PER_POINT)
    moments = torch.zeros(2, len(point), dtype=torch.float64)
    limits, reductions, last = np.reshape(problem.bounds, (-1, 2)).T, 0, -math.inf
    rates = np.where(np.arange(len(point)) < problem.split, _RATE, _POINT_RATE)
    batches = zip(range(1, method.steps + 1) if len(point) else (), _batches(rows, size, seed), strict=False)
    with progress("fitting the sparse Gaussian process", None) as bar:
        for step, batch in batches:
            q = natural.gaussian()
            if step % _CHECK_EVERY == 0:
                score = (problem.accumulate(bound, monitored, q)[0] - q.divergence) / len(rows.x)
                reductions, last = reductions + (not score > last + method.tolerance / 10), score
                if reductions == _REDUCTIONS:
                    return point, natural
            seen = problem.accumulate(bound, batch, q, gradient=True)[1]
            bound.hold_mean_function(q, seen)
            bound.finish()
            gradient = torch.from_numpy(np.nan_to_num(problem.gradient() / len(rows.x)))
            # The rate warms up, and differs by coordinate, so Adam only gives the direction.
            direction = torch.zeros_like(gradient)
            torch_adam_step(direction, -gradient, moments[0], moments[1], 1 - BETA1**step, step, _BETA2)
            point = np.clip(point + rates / 3**reductions * direction.numpy(), *limits)
            function, bound = bound.function(q, problem.points_at(point)), problem.at(point)
            natural = bound.transported(natural.blend(seen, fraction / 1.5**reductions), q, function)
            bar.update()
    if len(point):
        warn(f"do not trust this SparseGP: its bound was still rising after {method.steps} steps; allow more")
    return point, natural


def refine_natural_gradient(
    problem: SparseObjective, point: np.ndarray, natural: NaturalParameters
) -> NaturalParameters:
    """Natural gradient steps on all rows. Their size halves whenever one lowers the bound."""
    bound, fraction, best, kept = problem.at(point), 1.0, -math.inf, (natural, natural)
    for _ in range(max(3, min(100, 500_000 // len(problem.rows.x)))):
        value, target = problem.accumulate(bound, problem.rows, q := natural.gaussian())
        if not (gain := value - q.divergence - best) > 0:
            fraction /= 2
        else:
            best, kept = value - q.divergence, (natural, target)
        if abs(gain) < 1e-6 * len(problem.rows.x):
            break
        natural = kept[0].blend(kept[1], fraction)
    return kept[0]

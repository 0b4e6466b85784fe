"""Raises a sparse bound: by a quasi-Newton climb on all rows, or by steps on minibatches."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from dubio.core.errors import InputError, warn
from dubio.core.progress import progress
from dubio.core.randomness import torch_stream
from dubio.inference.approximations.svi import SVI
from dubio.inference.gp.hyperparameters.evidence import Rows
from dubio.inference.gp.hyperparameters.optimise import sample_of
from dubio.inference.gp.hyperparameters.parameters import Search
from dubio.inference.gp.kernels.moments import block_rows
from dubio.inference.gp.sparse.classification import Classification
from dubio.inference.gp.sparse.elbo import Bound, Law, Likelihood, Natural, Regression
from dubio.inference.lbfgs import minimise
from dubio.models import SparseGP

_PROBE_ROWS, _BATCH_ROWS = 4096, 1024
_STAGE, _REDUCTIONS = 40, 3
_RATE, _POINT_RATE, _ROWS_PER_POINT = 0.05, 0.03, 20


class Problem:
    """The hyperparameters and then the inducing points' moves, in lengthscales, as one point."""

    def __init__(
        self, model: SparseGP, search: Search, start: np.ndarray, points: Tensor, lengths: Tensor, rows: Rows
    ) -> None:
        self.search, self.rows, self.split = search, rows, len(start)
        self.likelihood: Likelihood = Regression(model.approximation)
        if model.classifies:
            self.likelihood = Classification(int(rows.y.max()) + 1)
        self._origin, self._lengths = points.to(search.device), lengths.to(search.device)
        self._moving = (
            model.placement == "learned"
            and isinstance(model.inducing, int)
            and len(points) == model.inducing < len(rows.x)
        )
        self.start = np.concatenate([start, np.zeros(points.numel() * self._moving)])
        bounded = search.bounds or []
        self.bounds = bounded + [(-math.inf, math.inf)] * (len(self.start) - len(bounded))
        self.points = self._origin

    def points_at(self, point: np.ndarray) -> Tensor:
        if not self._moving:
            return self._origin
        return self._origin + self._lengths * self._origin.new_tensor(point[self.split :]).reshape(self._origin.shape)

    def at(self, point: np.ndarray) -> Bound:
        self.search.move(point[: self.split])
        self.points = self.points_at(point).requires_grad_(self._moving)
        return Bound(self.search, self.points, self.likelihood)

    def gradient(self) -> np.ndarray:
        moves = [] if self.points.grad is None else [(self.points.grad * self._lengths).reshape(-1).cpu().numpy()]
        return np.concatenate([self.search.gradient(), *moves])

    def summed(self, bound: Bound, rows: Rows, law: Law | None, gradient: bool = False) -> tuple[float, Natural]:
        """The bound's expected log likelihood on `rows`, weighted up to all of them, and their best law."""
        size, weight = block_rows(4 * len(self.points) * self.likelihood.functions), len(self.rows.x) / len(rows.x)
        total, sums = 0.0, None
        for begin in range(0, len(rows.x), size):
            value, more = bound.over(rows.at(slice(begin, begin + size)).to(self.search.device), law, weight, gradient)
            total, sums = (
                total + value,
                more if sums is None else Natural(sums.outer + more.outer, sums.inner + more.inner),
            )
        assert sums is not None
        return total, sums

    def objective(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        """A regression's collapsed bound plus the log hyperprior, and its gradient."""
        bound = self.at(point)
        law = self.summed(bound, self.rows, None)[1].law()
        return self.summed(bound, self.rows, law, gradient=True)[0] - law.divergence + bound.finish(), self.gradient()


def climbed(problem: Problem) -> np.ndarray:
    def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
        try:
            value, gradient = problem.objective(point)
        except InputError:
            return math.nan, point
        return -value, -gradient

    # Inducing points go on creeping for thousands of steps that gain next to nothing, so the limit is no failure.
    return minimise(
        loss, problem.start, problem.bounds, iterations=100, tolerance=1e-6, description="fitting the bound"
    ).point


def _batches(rows: Rows, size: int, seed: int) -> Iterator[Rows]:
    generator = torch_stream(seed, "batches")
    while True:
        yield from map(rows.at, torch.randperm(len(rows.x), generator=generator).tensor_split(-(-len(rows.x) // size)))


class _Adam:
    def __init__(self, size: int) -> None:
        self._momentum, self._squares, self._steps = np.zeros(size), np.zeros(size), 0

    def direction(self, gradient: np.ndarray) -> np.ndarray:
        self._steps += 1
        self._momentum += 0.1 * (gradient - self._momentum)
        self._squares += 0.02 * (gradient**2 - self._squares)
        return self._momentum / (np.sqrt(self._squares / (1 - 0.98**self._steps)) + 1e-9)


def stepped(problem: Problem, method: SVI, seed: int) -> tuple[np.ndarray, Natural]:
    """Natural gradient steps for the law, and Adam for the rest. The rate falls when a stage gains too little."""
    rows, point, bound = problem.rows, problem.start, problem.at(problem.start)
    size, probe = method.batch_size or max(_BATCH_ROWS, len(problem.points)), sample_of(rows, _PROBE_ROWS, seed)
    natural = problem.summed(bound, sample_of(rows, 4 * size, seed + 1), None)[1]
    # The law rests on the last few batches, which together hold many times more rows than there are points.
    share = 0.7 if size >= len(rows.x) else min(0.3, size / max(len(problem.points), 128) / _ROWS_PER_POINT)
    adam, limits, reductions, last = _Adam(len(point)), np.reshape(problem.bounds, (-1, 2)).T, 0, -math.inf
    rates = np.where(np.arange(len(point)) < problem.split, _RATE, _POINT_RATE)
    batches = zip(range(1, method.steps + 1) if len(point) else (), _batches(rows, size, seed), strict=False)
    with progress("fitting the sparse Gaussian process", None) as bar:
        for step, batch in batches:
            law = natural.law()
            if step % _STAGE == 0:
                score = (problem.summed(bound, probe, law)[0] - law.divergence) / len(rows.x)
                reductions, last = reductions + (not score > last + method.tolerance / 10), score
                if reductions == _REDUCTIONS:
                    return point, natural
            seen = problem.summed(bound, batch, law, gradient=True)[1]
            bound.hold_function(law, seen)
            bound.finish()
            direction = adam.direction(np.nan_to_num(problem.gradient() / len(rows.x)))
            point = np.clip(point + rates / 3**reductions * direction, *limits)
            function, bound = bound.function(law, problem.points_at(point)), problem.at(point)
            natural = bound.carried(natural.blend(seen, share / 1.5**reductions), law, function)
            bar.update()
    if len(point):
        warn(f"do not trust this SparseGP: its bound was still rising after {method.steps} steps; allow more")
    return point, natural


def settled(problem: Problem, point: np.ndarray, natural: Natural) -> Natural:
    """Natural gradient steps on all rows. Their size halves whenever one lowers the bound."""
    bound, share, best, kept = problem.at(point), 1.0, -math.inf, (natural, natural)
    for _ in range(max(3, min(100, 500_000 // len(problem.rows.x)))):
        value, target = problem.summed(bound, problem.rows, law := natural.law())
        if not (gain := value - law.divergence - best) > 0:
            share /= 2
        else:
            best, kept = value - law.divergence, (natural, target)
        if abs(gain) < 1e-6 * len(problem.rows.x):
            break
        natural = kept[0].blend(kept[1], share)
    return kept[0]

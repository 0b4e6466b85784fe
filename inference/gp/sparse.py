"""Fits a sparse Gaussian process: by a climb on all rows, or by steps on minibatches, and then one exact pass."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from dubio.core.devices import CPU
from dubio.core.errors import InputError, warn
from dubio.core.progress import progress
from dubio.core.protocols import Belief, Data
from dubio.core.randomness import torch_stream
from dubio.core.scaling import Units
from dubio.inference.approximations.svi import SVI
from dubio.inference.gp.bound import Bound, Law, Likelihood, Natural, Regression
from dubio.inference.gp.classifying import Classification, ClassifierBelief
from dubio.inference.gp.evidence import Rows
from dubio.inference.gp.fitting import with_best_noise
from dubio.inference.gp.moments import block_rows
from dubio.inference.gp.placing import placed
from dubio.inference.gp.search import Search
from dubio.inference.gp.tuning import rows_of, sample_of, searching, tuned
from dubio.inference.gp.weighted import SparseBelief, Sums
from dubio.inference.minimising import minimise
from dubio.inference.pairs import fits
from dubio.models import SparseGP
from dubio.models.gp import form

_FULL_BATCH_ROWS = 2048  # up to here a step on all rows costs little more than one on a minibatch
_STARTING_ROWS, _PROBE_ROWS, _BATCH_ROWS = 400, 4096, 1024
_STAGE, _REDUCTIONS = 40, 3
_GRID = 2.0**-24  # of a standard deviation
RATE, ZRATE, SHARE = 0.05, 0.05, 0.15


class Problem:
    """The hyperparameters and then the inducing points' moves, in lengthscales, as one point."""

    def __init__(
        self, model: SparseGP, search: Search, start: np.ndarray, points: Tensor, lengths: Tensor, rows: Rows
    ) -> None:
        self.search, self.rows, self.split = search, rows, len(start)
        self.likelihood: Likelihood = Regression(model.approximation == "fitc")
        if model._classifies:
            self.likelihood = Classification(int(rows.y.max()) + 1)
        self._origin, self._lengths = points.to(search.device), lengths.to(search.device)
        self._moving = (
            model.placement == "learned"
            and isinstance(model.inducing, int)
            and len(points) == model.inducing < len(rows.x)
        )
        self.start = np.concatenate([start, np.zeros(points.numel() * self._moving)])
        self.bounds = (search.bounds or [(-math.inf, math.inf)] * len(start)) + [(-math.inf, math.inf)] * (
            len(self.start) - len(start)
        )
        self.points = self._origin

    def at(self, point: np.ndarray) -> Bound:
        self.search.move(point[: self.split])
        if self._moving:
            moves = self._origin.new_tensor(point[self.split :]).reshape(self._origin.shape)
            self.points = (self._origin + self._lengths * moves).requires_grad_()
        return Bound(self.search, self.points, self.likelihood)

    def gradient(self) -> np.ndarray:
        moves = [(self.points.grad * self._lengths).reshape(-1).cpu().numpy()] if self._moving else []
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

    def frozen(self, point: np.ndarray) -> SparseBelief:
        """With no rows seen yet."""
        self.at(point)
        prior, noise = self.search.frozen(point[: self.split])
        fitc, points = getattr(self.search.model, "approximation", "") == "fitc", self.points.detach().cpu()
        return SparseBelief(prior, noise, Sums.empty(len(points)), points, fitc, device=self.search.device)


def _climbed(problem: Problem) -> np.ndarray:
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


def _batches(rows: Rows, size: int, generator: torch.Generator) -> Iterator[Rows]:
    while True:
        yield from map(rows.at, torch.randperm(len(rows.x), generator=generator).tensor_split(-(-len(rows.x) // size)))


def _stepped(problem: Problem, method: SVI, seed: int) -> tuple[np.ndarray, Natural]:
    """Natural gradient steps for the law, and Adam for the rest. The rate falls when a stage gains too little."""
    rows, point, (low, high) = problem.rows, problem.start.copy(), np.reshape(problem.bounds, (-1, 2)).T
    size, probe = method.batch_size or max(_BATCH_ROWS, len(problem.points)), sample_of(rows, _PROBE_ROWS, seed)
    batches, natural = (
        _batches(rows, size, torch_stream(seed, "batches")),
        problem.summed(problem.at(point), probe, None)[1],
    )
    momentum, squares = np.zeros(len(point)), np.zeros(len(point))
    rates = np.where(np.arange(len(point)) < problem.split, RATE, ZRATE)
    share, reductions, last = (
        min(0.5, SHARE * size / max(len(problem.points), 128) / 2) if size < len(rows.x) else 0.7,
        0,
        -math.inf,
    )
    with progress("fitting the sparse Gaussian process", None) as bar:
        for step, batch in zip(range(1, method.steps + 1) if len(point) else (), batches, strict=False):
            bound, law = problem.at(point), natural.law()
            natural = natural.blend(problem.summed(bound, batch, law, gradient=True)[1], share / 1.5**reductions)
            bound.finish()
            gradient = np.nan_to_num(problem.gradient() / len(rows.x))
            momentum += 0.1 * (gradient - momentum)
            squares += 0.02 * (gradient**2 - squares)
            direction = momentum / (np.sqrt(squares / (1 - 0.98**step)) + 1e-9)
            point = np.clip(point + rates / 3**reductions * direction, low, high)
            bar.update()
            if step % _STAGE == 0:
                law = natural.law()
                score = (problem.summed(problem.at(point), probe, law)[0] - law.divergence) / len(rows.x)
                reductions, last = reductions + (not score > last + method.tolerance / 10), score
                if reductions == _REDUCTIONS:
                    return point, natural
    if len(point):
        warn(f"do not trust this SparseGP: its bound was still rising after {method.steps} steps; allow more")
    return point, natural


def _settled(problem: Problem, point: np.ndarray, natural: Natural) -> Natural:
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


def _lengths(search: Search, x: Tensor) -> Tensor:
    """How far to move in each column for the kernel to change: its lengthscale, if it has just one."""
    moments, spread = search.current()[0], Units.of(x).scale
    leaves = [node for node in moments.form.nodes if node.columns] if moments.form else []
    if len(leaves) == 1 and leaves[0].op not in (form.DOT, form.PERIODIC):
        lengths = (10 * spread).index_put(
            (torch.tensor(leaves[0].columns),), moments.values[list(leaves[0].first)].detach().cpu().exp()
        )
        return lengths.minimum(10 * spread)
    return spread


def _as_regressions(rows: Rows) -> list[Rows]:
    """Each of the commonest classes against the rest, as noisy logits. They give the search its start."""
    labels, counts = rows.y.unique(return_counts=True)
    chosen = labels[counts.argsort(descending=True, stable=True)[: 1 if len(labels) == 2 else 4]]
    return [Rows(rows.x, 4 * ((own := (rows.y == label).double()) - own.mean())) for label in chosen]


def fit_sparse(model: SparseGP, data: Data, seed: int, start: Belief | None, method: SVI | None = None) -> Belief:
    exact = rows = rows_of(model, data)
    if model.standardize:
        # The search amplifies the smallest difference, so the rounding errors of a change of units must not reach it.
        rows = Rows((rows.x / _GRID).round_().mul_(_GRID), (rows.y / _GRID).round_().mul_(_GRID), rows.noise)
    with searching(model, data, rows, seed) as search:
        points = model._given_points(data.scaling)
        complete = points is None and len(rows.x) <= model._count()
        if model._classifies:
            point = tuned(search, _as_regressions(sample_of(rows, _STARTING_ROWS, seed)), seed)
        else:
            point = tuned(search, [rows if complete else sample_of(rows, _STARTING_ROWS, seed)], seed, start)
        search.move(point)
        lengths = _lengths(search, rows.x)
        if points is None:
            points = placed(exact.x if complete else rows.x, model._count(), model.placement != "random", seed, lengths)
        problem = Problem(model, search, point, points, lengths.minimum(2 * Units.of(rows.x).scale), rows)
        if method is not None or len(rows.x) > _FULL_BATCH_ROWS:
            point, natural = _stepped(problem, method or SVI(), seed)
        else:
            point = problem.start if complete or not len(problem.start) else _climbed(problem)
        belief = problem.frozen(point)
        if model._classifies:
            outer, inner = (part.to(CPU) for part in _settled(problem, point, natural))
            sums = itertools.starmap(lambda a, b: Sums(a, b, 0.0, 0.0, 0), zip(outer, inner, strict=True))
            return ClassifierBelief(
                tuple(SparseBelief(belief.prior, 0.0, own, belief.points, device=data.device) for own in sums)
            )
    belief = belief.seeing(exact)
    return belief if belief.fitc else with_best_noise(belief, search)


@fits(SVI, SparseGP)
def _by_minibatches(method: SVI, model: SparseGP, data: Data, seed: int, start: Belief | None) -> Belief:
    return fit_sparse(model, data, seed, start, method)

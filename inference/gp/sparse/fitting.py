"""Fits a sparse Gaussian process: a start from an exact one, a climb of the bound, and one last pass over the rows."""

from dataclasses import replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from dubio.core.devices import CPU
from dubio.core.dispatch import fits
from dubio.core.protocols import Belief, Data
from dubio.core.scaling import Units
from dubio.inference.approximations.svi import SVI
from dubio.inference.exact import Exact
from dubio.inference.gp.fitting import coarse_or_fine, finished
from dubio.inference.gp.hyperparameters.evidence import Rows
from dubio.inference.gp.hyperparameters.optimise import rows_of, sample_of, searching, tuned
from dubio.inference.gp.hyperparameters.parameters import Search
from dubio.inference.gp.inducing import placed
from dubio.inference.gp.posteriors.basis import SparseBelief, Sums
from dubio.inference.gp.sparse.classification import ClassifierBelief
from dubio.inference.gp.sparse.optimise import Problem, climbed, settled, stepped
from dubio.models import SparseGP
from dubio.models.gp import expression as form
from dubio.models.gp.scalable import MAX_BASIS

_FULL_BATCH_ROWS = 2048  # up to here a step on all rows costs little more than one on a minibatch
_STARTING_ROWS = 400
_GRID = 2.0**-24  # of a standard deviation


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


def unseen(model: SparseGP, search: Search, point: np.ndarray, points: Tensor) -> SparseBelief:
    """The belief at the hyperparameters `point` and the inducing `points`, before any rows."""
    sums = Sums.empty(len(points))
    return SparseBelief(*search.frozen(point), sums, points, model.approximation, device=search.device)


@fits(Exact, SparseGP, when=lambda _, model: not model.classifies)
@fits(SVI, SparseGP)
def fit_sparse(requested: Exact | SVI, model: SparseGP, data: Data, seed: int, start: Belief | None) -> Belief:
    method = requested if isinstance(requested, SVI) else None
    exact = rows = rows_of(model, data)
    if model.standardize:
        # The search amplifies the smallest difference, so the rounding errors of a change of units must not reach it.
        rows = Rows((rows.x / _GRID).round_().mul_(_GRID), (rows.y / _GRID).round_().mul_(_GRID), rows.noise)
    with searching(model, data, rows, seed) as search:
        given = model._given_points(data.scaling)
        complete = given is None and len(rows.x) <= model._count()

        @cache
        def placed_for(point: bytes) -> tuple[Tensor, Tensor]:
            search.move(np.frombuffer(point))
            lengths, x = _lengths(search, rows.x), exact.x if complete else rows.x
            if given is not None:
                return given, lengths
            return placed(x, model._count(), model.placement != "random", seed, lengths), lengths

        def at_start(point: np.ndarray) -> SparseBelief:
            return unseen(model, search, point, placed_for(point.tobytes())[0])

        if model.classifies:
            point = tuned(search, _as_regressions(sample_of(rows, _STARTING_ROWS, seed)), seed)
        else:
            point = coarse_or_fine(search, rows, len(rows.x) if complete else _STARTING_ROWS, seed, start, at_start)
        points, lengths = placed_for(point.tobytes())
        problem = Problem(model, search, point, points, lengths.minimum(2 * Units.of(rows.x).scale), rows)
        if method is not None or len(rows.x) > _FULL_BATCH_ROWS:
            point, natural = stepped(problem, method or SVI(), seed)
        else:
            point = problem.start if complete or not len(problem.start) else climbed(problem)
        belief = unseen(model, search, point[: problem.split], problem.points_at(point).cpu())
        if model.classifies:
            outer, inner = (part.to(CPU) for part in settled(problem, point, natural))
            sums = [Sums(*own, 0.0, 0.0, 0) for own in zip(outer, inner, strict=True)]
            return ClassifierBelief(
                tuple(SparseBelief(belief.prior, 0.0, own, belief.points, device=data.device) for own in sums)
            )
    room = 0 if given is not None else min(2 * model._count(), MAX_BASIS) - len(belief.points)
    return finished(replace(belief, room=room), exact, search)

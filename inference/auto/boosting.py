"""Gradient boosting (Friedman, 2001) with oblivious trees, whose every level asks one question, as CatBoost's do.

It departs from both in its randomness: each level sees some of the columns, at a coarse, randomly shifted grid of their
quantiles, as extremely randomised trees would (Geurts, Ernst and Wehenkel, 2006).
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubio.core.progress import progress
from dubio.core.randomness import numpy_stream
from dubio.core.records import Record
from dubio.inference.networks.trainer import quantised
from dubio.native.jit import inner, native_in_place

_BINS, _CUTS = 256, 16  # quantiles of a column, and how many of them a level tries
_RIDGE = 3.0  # on a leaf's value, in rows
_ROUNDS_PER_CHECK = 25


@inner
def _best_cut(histogram: Any, leaves: int, cells: int, gains: Any) -> Any:
    """The cell after which to split all the leaves, and its gain. `histogram` `[leaves, cells, 2 L]` is summed up."""
    gains[:] = 0
    for leaf in range(leaves):
        sums = histogram[leaf]
        for at in range(0, sums.shape[1], 2):
            for cell in range(1, cells):
                sums[cell, at] += sums[cell - 1, at]
                sums[cell, at + 1] += sums[cell - 1, at + 1]
            for cell in range(cells - 1):
                left, weight = sums[cell, at], sums[cell, at + 1]
                right, rest = sums[cells - 1, at] - left, sums[cells - 1, at + 1] - weight
                gains[cell] += left * left / (weight + _RIDGE) + right * right / (rest + _RIDGE)
    best = 0
    for cell in range(cells - 1):
        best = cell if gains[cell] > gains[best] * (1 + 1e-9) else best
    return best, gains[best]


@native_in_place
def _grow(bins: Any, sizes: Any, derivatives: Any, tried: Any, shifts: Any, leaf: Any, splits: Any, work: Any) -> None:
    """One tree, on the rows that have `derivatives` `[n, 2 L]`, which come first in `bins` `[D, N]`.

    Level d chooses among the columns `tried[d]`. It fills in `splits` `[depth, 2]`, and every row's `leaf`.
    """
    histogram, gains = work
    leaf[:] = 0
    for level in range(len(splits)):
        most = -1.0
        for column in tried[level]:
            power = 0
            while sizes[column] > _CUTS << power:
                power += 1
            shift, codes = shifts[level] % (1 << power), bins[column]
            histogram[: 1 << level] = 0
            if derivatives.shape[1] == 2:
                for row in range(len(derivatives)):
                    cell = (codes[row] + shift) >> power
                    histogram[leaf[row], cell, 0] += derivatives[row, 0]
                    histogram[leaf[row], cell, 1] += derivatives[row, 1]
            else:
                for row in range(len(derivatives)):
                    for at in range(derivatives.shape[1]):
                        histogram[leaf[row], (codes[row] + shift) >> power, at] += derivatives[row, at]
            cell, gain = _best_cut(histogram, 1 << level, ((sizes[column] - 1 + shift) >> power) + 1, gains)
            if gain > most * (1 + 1e-9):
                most, splits[level, 0], splits[level, 1] = gain, column, ((cell + 1) << power) - shift
        codes = bins[splits[level, 0]]
        for row in range(len(leaf)):
            leaf[row] += (codes[row] >= splits[level, 1]) << level


@native_in_place
def _boost(
    problem: Any, scores: Any, tried: Any, shifts: Any, splits: Any, values: Any, rate: float, work: Any
) -> None:
    """A tree for each of `splits` `[T, depth, 2]`, with its leaves' `values`, added to `scores` `[N, L]`."""
    (bins, sizes, y, classifies), (derivatives, leaf, totals, histogram, gains) = problem, work
    outputs = scores.shape[1]
    for tree in range(len(splits)):
        for row in range(len(derivatives)):
            total = 1.0  # the first class has the logit 0
            for at in range(outputs):
                derivatives[row, 2 * at] = np.exp(scores[row, at]) if classifies else scores[row, at]
                total += derivatives[row, 2 * at]
            for at in range(outputs):
                fitted = derivatives[row, 2 * at] / total if classifies else scores[row, at]
                derivatives[row, 2 * at] = y[row, at] - fitted
                derivatives[row, 2 * at + 1] = fitted * (1 - fitted) if classifies else 1.0
        _grow(bins, sizes, derivatives, tried[tree], shifts[tree], leaf, splits[tree], (histogram, gains))
        totals[:] = 0
        for row in range(len(derivatives)):
            for at in range(2 * outputs):
                totals[leaf[row], at] += derivatives[row, at]
        for cell in range(len(totals)):
            for at in range(outputs):
                values[tree, cell, at] = rate * totals[cell, 2 * at] / (totals[cell, 2 * at + 1] + _RIDGE)
        for row in range(len(scores)):
            for at in range(outputs):
                scores[row, at] += values[tree, leaf[row], at]


@native_in_place
def _add_trees(bins: Any, splits: Any, values: Any, scores: Any, leaf: Any) -> None:
    for tree in range(len(splits)):
        leaf[:] = 0
        for level in range(splits.shape[1]):
            codes, cut = bins[splits[tree, level, 0]], splits[tree, level, 1]
            for row in range(len(leaf)):
                leaf[row] += (codes[row] >= cut) << level
        for at in range(scores.shape[1]):
            for row in range(len(leaf)):
                scores[row, at] += values[tree, leaf[row], at]


def _binned(x: Tensor, edges: Tensor) -> np.ndarray:
    return torch.searchsorted(edges, x.detach().T.contiguous()).to(torch.uint8).numpy()


def _edges(x: Tensor) -> Tensor:
    """`[D, bins - 1]`: halfway between the distinct values at each column's quantiles, padded with infinity."""
    edges = x.new_full((x.shape[1], _BINS - 1), torch.inf)
    for column, ordered in enumerate(x.T.sort().values):
        distinct = ordered.unique_consecutive()
        if len(distinct) > _BINS:
            distinct = ordered[torch.linspace(0, len(x) - 1, _BINS).round().long()].unique_consecutive()
        edges[column, : len(distinct) - 1] = (distinct[1:] + distinct[:-1]) / 2 + 2**-14  # off the values' own grid
    return edges


@dataclass(frozen=True, eq=False)
class BoostedTrees(Record, kind="boosted_trees"):
    """K sums of T trees. For classes the L outputs are the logits of all but the first."""

    edges: Tensor
    start: Tensor  # [L]
    splits: Tensor  # [K, T, depth, 2]: a column, and the first of its bins that goes right
    values: Tensor  # [K, T, leaves, L]

    def __call__(self, x: Tensor) -> Tensor:
        """`[K, N, L]` at `x` `[N, D]`."""
        scores = self.start.expand(len(self.splits), len(x), -1).clone()
        for first in range(0, len(x), 4096):
            bins = _binned(x[first : first + 4096], self.edges)
            for splits, values, own in zip(self.splits.numpy(), self.values.numpy(), scores.numpy(), strict=True):
                _add_trees(bins, splits, values, own[first : first + 4096], np.empty(bins.shape[1], np.uint16))
        return scores


def with_first_class(logits: Tensor) -> Tensor:
    return torch.nn.functional.pad(logits, (1, 0))


def boost(
    x: Tensor, y: Tensor, classifies: bool, counts: Tensor, depth: int, rounds: int, rate: float, seed: int
) -> tuple[BoostedTrees, float]:
    """One sum for each row of `counts` `[K, N]`, stopped where the rows that each left out are best predicted.

    It also gives the mean loss on those rows: the squared error, or minus the log probability.
    """
    x, rng, members = quantised(x), numpy_stream(seed, "trees"), len(counts)
    targets = (y == torch.arange(1, int(y.max()) + 1)).double() if classifies else quantised(y)
    shares = (targets.sum(0) + 0.5) / (len(y) - targets.sum() + 0.5)
    start, edges, outputs = shares.log() if classifies else targets.mean(0), _edges(x), targets.shape[1]
    bins, sizes = _binned(x, edges), edges.isfinite().sum(1).numpy() + 1
    orders, seen = (counts == 0).byte().argsort(dim=1, stable=True).numpy(), (counts > 0).sum(1).tolist()
    problems = [(np.ascontiguousarray(bins[:, order]), sizes, targets.numpy()[order], classifies) for order in orders]
    scores = start.expand(members, len(y), -1).clone()
    splits = np.zeros((members, rounds, depth, 2), np.int32)
    values = np.zeros((members, rounds, 2**depth, outputs), np.float32)
    derivatives, histogram = np.empty((len(y), 2 * outputs)), np.empty((2 ** (depth - 1), _CUTS + 1, 2 * outputs))
    scratch = np.empty(len(y), np.uint16), np.empty((2**depth, 2 * outputs)), histogram, np.empty(_CUTS + 1)
    truth = torch.cat([y[order[count:], 0] for order, count in zip(orders, seen, strict=True)])
    best, columns = (np.inf, 0), min(x.shape[1], max(2, round(1.3 * x.shape[1] ** 0.5)))
    with progress("boosting for Auto", rounds) as bar:
        for done in range(0, rounds, _ROUNDS_PER_CHECK):
            part, count = slice(done, done + _ROUNDS_PER_CHECK), min(_ROUNDS_PER_CHECK, rounds - done)
            for member, problem in enumerate(problems):
                tried = np.ascontiguousarray(rng.random((count, depth, x.shape[1])).argsort(-1)[..., :columns])
                own = scores[member].numpy(), tried, rng.integers(_BINS, size=(count, depth))
                work = derivatives[: seen[member]], *scratch
                _boost(problem, *own, splits[member, part], values[member, part], rate, work)
            bar.update(count)
            unseen = torch.cat([own[count:] for own, count in zip(scores, seen, strict=True)])
            if classifies:
                loss = torch.nn.functional.cross_entropy(with_first_class(unseen), truth.long())
            else:
                loss = (unseen[:, 0] - truth).square().mean()
            best = min(best, (float(loss), done + count))
            if done + count > 1.2 * best[1] + 2 * _ROUNDS_PER_CHECK - 1:
                break
    kept = (torch.from_numpy(array[:, : best[1]].copy()) for array in (splits, values))
    return BoostedTrees(edges, start, *kept), best[0]

"""Sparse variational classification (Hensman et al., 2015): one logit for two classes, and one for each of more."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor

from dubio.core.distributions.predictive import ClassPredictive
from dubio.core.protocols import Belief, Functions
from dubio.core.scaling import Scaling
from dubio.inference.gp.kernels.prior_process import block_rows
from dubio.inference.gp.posteriors.basis import SparseBelief
from dubio.inference.gp.sparse.elbo import Marginals, SparseLikelihood

_TRAINING_NODES, _PREDICTING_NODES = 32, 4096


@cache
def _nodes(functions: int, count: int) -> tuple[Tensor, Tensor]:
    """Points `[K, C, 1]` and weights `[K]` that average over C standard normals."""
    if functions == 1:  # the trapezoid rule, which is very accurate for smooth functions under a Gaussian
        points = torch.from_numpy(np.linspace(-1, 1, min(count, 513)) * (5 if count < 100 else 8))
        return points[:, None, None], (-0.5 * points**2).softmax(0)
    uniform = torch.quasirandom.SobolEngine(functions, scramble=True, seed=0).draw(count // 2, dtype=torch.float64)
    half = torch.special.ndtri(uniform.clamp_min(1e-10))
    points = torch.cat([half, -half]) / half.square().mean(0).sqrt()
    return points[..., None], points.new_full((count,), 1 / count)


def _all_logits(logits: Tensor) -> Tensor:
    """`[K, C, N]`, with the first of two classes, whose logit is 0, written out."""
    return torch.cat([torch.zeros_like(logits), logits], 1) if logits.shape[1] == 1 else logits


class SoftmaxLikelihood(SparseLikelihood):
    def __init__(self, classes: int) -> None:
        self.functions = classes if classes > 2 else 1

    def _log_probs(self, at: Marginals) -> tuple[Tensor, Tensor]:
        mean, variance = at.mean, at.explained + at.unexplained
        points, weights = (part.to(mean.device) for part in _nodes(self.functions, _TRAINING_NODES))
        return _all_logits(mean + (variance + 1e-12).sqrt() * points).log_softmax(1), weights

    def expected(self, y: Tensor, at: Marginals) -> Tensor:
        log_probs, weights = self._log_probs(at)
        return weights @ log_probs.gather(1, y.long().expand(len(weights), 1, -1)).sum((1, 2))

    def sites(self, y: Tensor, at: Marginals) -> tuple[Tensor, Tensor]:
        log_probs, weights = self._log_probs(at)
        probs, own = log_probs.exp(), slice(-self.functions, None)
        chosen = (y == torch.arange(probs.shape[1], device=y.device)[:, None]).double()
        # The expected curvature is never negative, as an estimate of the derivative in the variance could be.
        return (chosen - probs.movedim(0, -1) @ weights)[own], ((probs * (1 - probs)).movedim(0, -1) @ weights)[own]


@dataclass(frozen=True, eq=False)
class ClassifierBelief(Belief, kind="sparse_classifier_belief"):
    logits: tuple[SparseBelief, ...]

    def predict(self, x: Tensor) -> ClassPredictive:
        (points, weights), parts = _nodes(len(self.logits), _PREDICTING_NODES), []
        latent = [logit.predict(x) for logit in self.logits]
        means = torch.cat([own.mean for own in latent], 1)
        variances = torch.cat([own.epistemic_variance for own in latent], 1)
        size = block_rows(points.numel())
        for mean, variance in zip(means.split(size), variances.split(size), strict=True):
            probs = _all_logits(mean.T + variance.T.sqrt() * points).softmax(1).mT
            parts.append(ClassPredictive.from_members(probs, weights))
        return ClassPredictive._joined(parts)

    def draw(self, count: int, generator: torch.Generator) -> Functions:
        paths = [logit.paths(count, generator) for logit in self.logits]

        def evaluate(x: Tensor) -> tuple[Tensor, Tensor]:
            probs = _all_logits(torch.stack([own(x) for own in paths], 1)).softmax(1).mT
            return probs, probs * (1 - probs)

        return evaluate

    def hyperparameters(self, scaling: Scaling) -> dict[str, Tensor]:
        found = self.logits[0].hyperparameters(scaling)
        return {name: value for name, value in found.items() if name != "noise_variance"}

"""A target that piles up at its limits, as excess zeros do: a hurdle model (Cragg, 1971; Mullahy, 1986)."""

import math
from typing import Any

import torch
from torch import Tensor

from dubio.core.distributions.predictive import RegressionPredictive


def hurdle_moments(atoms: Tensor, probs: Tensor, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """Of a target that is one of the `atoms` `[A]` or else has these moments, with `probs` `[..., A + 1]`."""
    total = probs[..., :-1] @ atoms + probs[..., -1] * mean
    spread = (probs[..., :-1] * (atoms - total[..., None]).square()).sum(-1)
    return total, spread + probs[..., -1] * (variance + (mean - total).square())


class Hurdle(RegressionPredictive):
    """One of the `atoms`, or else a draw from `rest`, which lies between the limits `least` and `most`.

    `each` `[K, N, 1, A + 1]` holds the probabilities under each of the classifiers that `weights` `[K]` mix.
    `log_prob` is a probability at an atom, and a density elsewhere unless `rest` is discrete.
    """

    _has_atoms = True

    def __init__(self, atoms: Tensor, least: float, each: Tensor, weights: Tensor, rest: RegressionPredictive) -> None:
        self._atoms, self._least, self._each, self._weights, self._rest = atoms, least, each, weights, rest
        self._probs = torch.tensordot(weights, each, 1)

    def _flattened(self) -> "Hurdle":
        return Hurdle(self._atoms, self._least, self._each[..., 0, :], self._weights, self._rest._flattened())

    @property
    def _discrete(self) -> bool:
        return self._rest._discrete

    @property
    def mean(self) -> Tensor:
        return self._probs[..., :-1] @ self._atoms + self._probs[..., -1] * self._rest.mean

    @property
    def variance(self) -> Tensor:
        return hurdle_moments(self._atoms, self._probs, self._rest.mean, self._rest.variance)[1]

    @property
    def epistemic_variance(self) -> Tensor:
        means = self._each[..., :-1] @ self._atoms + self._each[..., -1] * self._rest.mean
        each = (means - self.mean).square() + self._each[..., -1].square() * self._rest.epistemic_variance
        return torch.tensordot(self._weights, each, 1)

    @property
    def aleatoric_variance(self) -> Tensor:
        return (self.variance - self.epistemic_variance).clamp_min(0)

    def _at_atoms(self, chosen: Tensor) -> Tensor:
        return (self._probs[..., :-1] * chosen).sum(-1)

    def _log_probs(self, y: Tensor) -> Tensor:
        at = (y.round() if self._discrete else y)[..., None] == self._atoms
        return self._at_atoms(at).log().where(at.any(-1), self._probs[..., -1].log() + self._rest.log_prob(y))[None]

    def _cdf(self, y: Tensor) -> Tensor:
        return (self._at_atoms(self._atoms <= y[..., None]) + self._probs[..., -1] * self._rest._cdf(y)).clamp_max(1)

    def _below(self, y: Tensor) -> Tensor:
        return self._at_atoms(self._atoms < y[..., None]) + self._probs[..., -1] * self._rest._below(y)

    def _quantile(self, probability: Any) -> Tensor:
        share = (probability - self._at_atoms(self._atoms == self._least)) / self._probs[..., -1].clamp_min(1e-300)
        found = self._rest._quantile(share.clamp(1e-15, 1 - 1e-15)).masked_fill(share <= 0, self._least)
        top = float(self._atoms[-1]) if self._atoms[-1] != self._least else math.nan
        return found if math.isnan(top) else found.masked_fill(share > 1, top)

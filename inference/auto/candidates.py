"""Fits each model that Auto may use, at a size set by the effort, and predicts rows that it has not seen."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dubio.core.errors import ConvergenceWarning
from dubio.core.posterior import Posterior
from dubio.core.protocols import Data, Model
from dubio.core.randomness import derive, torch_stream
from dubio.core.scaling import Scaling
from dubio.inference.auto.members import GaussianMember, MemberMoments, NetworkMember, SoftSteps
from dubio.inference.fitting import method_for, refit
from dubio.inference.networks.belief import network_belief
from dubio.inference.networks.early_stopping import default_steps, fold_counts, train
from dubio.inference.networks.trainer import Trainer
from dubio.inference.warping import Warp
from dubio.models import GaussianProcess, LinearRegression, NeuralNetwork, SparseGP

DEFAULT_EFFORT = 10
_NETWORKS_FROM = 40  # rows; with fewer there is too little to judge them on
_LARGE, _MOST_HELD_OUT = 5000, 2500  # rows
_TUNING_ROWS = 700
_PAIR_SHRINKAGE = 0.15
_FOLDS, _ROWS_PER_HYPERPARAMETER = 5, 20
_WARP_ROWS, _WARP_WIDTHS = 250, (4.0, 1.0, 0.25, 0.06)  # widths are in distances from the anchor to the median
_FEW_VALUES = 12  # a target with no more is a scale of scores, which a warp could only put spikes on


class ValidatedMember(NamedTuple):
    member: GaussianMember | NetworkMember
    held_out: MemberMoments
    excess: float = 0.0  # the share of the epistemic variance by which held-out means are noisier than the final one


def _significant_gain(rows: int) -> float:
    """In log evidence: more than chance, and enough for each row to be worth a transform."""
    return 3 + 0.03 * rows


@dataclass(frozen=True, eq=False)
class CandidateFits:
    """Fits the members to `x` `[N, D]`. Every row of a small table is held out in turn; of a large one, a sample."""

    x: Tensor
    effort: int
    seed: int

    @property
    def large(self) -> bool:
        return len(self.x) > _LARGE

    @cached_property
    def _order(self) -> Tensor:
        return torch.randperm(len(self.x), generator=torch_stream(self.seed, "order"))

    @cached_property
    def held_out_rows(self) -> Tensor:
        return self._order[-min(len(self.x) // 6, _MOST_HELD_OUT) :] if self.large else torch.arange(len(self.x))

    @cached_property
    def counts(self) -> Tensor:
        """How often each network trains on each row. Two or more miss each held-out row, to show their disagreement."""
        if self.large:
            return torch.ones(5, len(self.x), dtype=torch.float64).index_fill(1, self.held_out_rows, 0)
        # Two different divisions, so that a row's two networks differ in their rows as any other two do.
        return torch.cat([fold_counts(5, len(self.x), derive(self.seed, division)) for division in range(2)])

    def _affordable(self, rows: int) -> int:
        """This many rows at the default effort, for work that grows as their cube."""
        return round(rows * (self.effort / DEFAULT_EFFORT) ** (1 / 3))

    def _fitted(self, model: Model, rows: Tensor, z: Tensor) -> Posterior:
        # A member that fits badly is no cause for alarm: held-out rows will give it little weight.
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            return refit(model, method_for(model, None), self.x[rows], z[rows], self.seed, None)

    def warp(self, y: Tensor, step: float) -> Warp:
        """The transform under which a Gaussian process on a few rows has the most evidence, if it has clearly more."""
        affine = Warp.affine(y)
        if len(y.unique()) <= _FEW_VALUES:
            return affine
        distances = (y - y.median()).abs()
        reach, outlier = distances.max() / distances[distances > 0].median(), distances.argmax(0)

        def evidence(warp: Warp, count: int) -> float:
            rows, z = self._order[:count], warp.to_model(y)
            if reach > 100:  # a sample without this outlier would not show the need for a transform
                rows = torch.cat([rows, outlier]).unique()
            return self._fitted(GaussianProcess(), rows, z).log_evidence - float(warp.derivative(z[rows]).log().sum())

        few, more = (min(self._affordable(rows), len(y)) for rows in (_WARP_ROWS, _TUNING_ROWS))
        plain = evidence(affine, few)
        best, most = affine, plain + _significant_gain(few)
        for anchor in (y.min(), y.max(), y.median())[: 3 if reach > 10 else 2]:
            distances, last = (y - anchor).abs(), plain
            for share in _WARP_WIDTHS:
                warp = Warp.around(y, anchor, (share * distances[distances > 0].median()).clamp_min(2 * step))
                if (found := evidence(warp, few)) <= last:
                    break
                best, most, last = warp if found > most else best, max(most, found), found
        # A process on too few rows misses a part of the function, and takes its tails for those of the noise.
        doubtful = best.is_nonlinear and more > few and (self._too_few(few) or bool(best.anchor == y.median()))
        return affine if doubtful and evidence(best, more) < evidence(affine, more) + _significant_gain(more) else best

    def _too_few(self, rows: int) -> bool:
        """Whether so many rows leave a Gaussian process's hyperparameters to chance."""
        return rows < _ROWS_PER_HYPERPARAMETER * (self.x.shape[1] + 3)

    def regressors(self, z: Tensor) -> Iterator[tuple[str, ValidatedMember]]:
        yield "linear", (linear := self._linear_member(z))
        if len(z) > self.x.shape[1] + 5 and (linear.held_out.mean - z[self.held_out_rows, 0]).abs().max() < 1e-5:
            return  # it is exact, and the others would only spoil its extrapolation
        yield "gaussian_process", self._sparse_process(z) if self.large else self._exact_process(z)
        if len(self.x) >= _NETWORKS_FROM:
            unseen = 1 - self.counts[:, self.held_out_rows]
            for name, member in self.networks(z, heteroscedastic=True):
                mean, epistemic, noise = member.moments(self.x[self.held_out_rows], unseen)
                if not self.large:
                    # The gap between just two networks is mostly chance, which the stack would pad its noise against.
                    epistemic = torch.lerp(noise * (epistemic / noise).mean(), epistemic, _PAIR_SHRINKAGE)
                excess = float(1 / unseen[:, 0].sum() - 1 / len(unseen))
                yield name, ValidatedMember(member, MemberMoments(mean, epistemic, noise), excess)

    def networks(self, y: Tensor, **settings: Any) -> Iterator[tuple[str, NetworkMember]]:
        width = 96 if self.large else 48
        model = NeuralNetwork(hidden=(width, width), **settings)
        yield "network", self.ensemble(model, SoftSteps.of(self.x, 0), y)
        if len((steps := SoftSteps.of(self.x, min(12, 160 // self.x.shape[1]))).columns):
            yield "stepped_network", self.ensemble(model, steps, y)

    def ensemble(self, model: NeuralNetwork, steps: SoftSteps, y: Tensor) -> NetworkMember:
        x, seed = steps(self.x), derive(self.seed, len(steps.columns), len(model.hidden))
        widths, data = model._widths(x, y), Data(x, y, Scaling.identity(x.shape[1]))
        weights = model._architecture(widths).initial(len(self.counts), seed)
        trainer = Trainer(model, data, self.counts, weights, 128 if self.large else 64, seed)
        best = train(trainer, default_steps(len(x)) * self.effort // DEFAULT_EFFORT, 0.1, "Auto")
        return NetworkMember(network_belief(model, widths, best.parameters[:, :-1], *best.noise), steps)

    def _linear_member(self, z: Tensor) -> ValidatedMember:
        member = GaussianMember(self._fitted(LinearRegression(), self._order, z))
        (mean, epistemic, noise), z = member.moments(self.x[self.held_out_rows]), z[self.held_out_rows, 0]
        # Leaving a row out, in closed form: its leverage is its epistemic variance over the noise.
        rest = (1 - epistemic / noise).clamp_min(1e-6)
        return ValidatedMember(member, MemberMoments(z - (z - mean) / rest, epistemic / rest, noise))

    def _sparse_process(self, z: Tensor) -> ValidatedMember:
        seen = self._order[: -len(self.held_out_rows)][: 10_000 * self.effort]
        model = SparseGP(inducing=min(round(256 * (self.effort / DEFAULT_EFFORT) ** 0.5), 2048))
        member = GaussianMember(self._fitted(model, seen, z))
        return ValidatedMember(member, member.moments(self.x[self.held_out_rows]))

    def _exact_member(self, seen: Tensor, z: Tensor, tuned: int) -> GaussianMember:
        """Its hyperparameters come from some of the rows, because the search takes a hundred factorisations."""
        posterior, rest = self._fitted(GaussianProcess(), seen[:tuned], z), seen[tuned:]
        return GaussianMember(posterior.condition(self.x[rest], z[rest]) if len(rest) else posterior)

    def _exact_process(self, z: Tensor) -> ValidatedMember:
        seen, tuned = self._order[: self._affordable(_LARGE)], self._affordable(_TUNING_ROWS)
        # Leaving one row out is honest only if the hyperparameters are too few to have memorised it.
        refits = len(seen) >= _FOLDS and self._too_few(min(len(seen), tuned))
        tuned = self._affordable(400) if refits else tuned
        member = self._exact_member(seen, z, tuned)
        found = MemberMoments(*self.x.new_zeros(3, len(self.x)))
        found.noise[:] = member.moments(self.x[:1]).noise
        if len(others := self.held_out_rows[~torch.isin(self.held_out_rows, seen)]):
            found.mean[others], found.epistemic[others], _ = member.moments(self.x[others])
        if refits:
            for fold in torch.arange(len(seen)) % _FOLDS == torch.arange(_FOLDS)[:, None]:
                rows, other = seen[fold], self._exact_member(seen[~fold], z, tuned)
                found.mean[rows], found.epistemic[rows], found.noise[rows] = other.moments(self.x[rows])
        else:
            belief, scaling = member.posterior._beliefs()[0]
            mean, variance = belief.held_out()
            found.mean[seen] = scaling.y.to_user(mean)
            found.epistemic[seen] = (variance * scaling.y.scale**2 - found.noise[0]).clamp_min(0)
        return ValidatedMember(member, MemberMoments(*(field[self.held_out_rows] for field in found)))

"""Fits each model that Auto may use, at a size set by the effort, and predicts rows that it has not seen."""

import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from dubio.core.errors import ConvergenceWarning
from dubio.core.holdout import FOLDS, Holdout
from dubio.core.posterior import Posterior
from dubio.core.protocols import Data, Model
from dubio.core.randomness import derive, torch_stream
from dubio.core.scaling import Scaling
from dubio.inference.auto.boosting import boost
from dubio.inference.auto.members import (
    EnsembleMember,
    GaussianMember,
    MemberMoments,
    NetworkMember,
    SoftSteps,
    TreeMember,
    ValidatedMember,
)
from dubio.inference.auto.support import Support
from dubio.inference.auto.transforms import chosen_warp
from dubio.inference.fitting import method_for, refit
from dubio.inference.networks.belief import network_belief
from dubio.inference.networks.early_stopping import default_steps, train
from dubio.inference.networks.trainer import Trainer
from dubio.inference.warping import Warp
from dubio.models import GaussianProcess, LinearRegression, NeuralNetwork

DEFAULT_EFFORT = 10
_ENSEMBLES_FROM = 40  # rows; with fewer there is too little to judge them on
_LARGE, _MOST_HELD_OUT = 5000, 2500  # rows
_WARP_ROWS, _TUNING_ROWS, _REFIT_ROWS, _PROCESS_ROWS = 200, 600, 300, 2000
_ROWS_PER_HYPERPARAMETER = 20
_SLICES, _FEWEST_PAIRED = 40, 40
_LARGE_NETWORKS, _LARGE_SUMS = 4, 2  # in an ensemble; that of a small table has one for each fold
_TREES, _MOST_BOOSTED_CLASSES = 600, 12


@dataclass(frozen=True, eq=False)
class CandidateFits:
    """Fits the members to the features `all_x` `[N, F]`, of which the last `raw` are for the linear member alone.

    Every row of a small table is held out in turn, with its group; of a large one, a sample. `smooth` leaves out trees.
    """

    all_x: Tensor
    effort: int
    seed: int
    raw: int = 0
    groups: Tensor | None = None
    smooth: bool = False

    @cached_property
    def x(self) -> Tensor:
        return self.all_x[:, : self.all_x.shape[1] - self.raw]

    @property
    def large(self) -> bool:
        return len(self.x) > _LARGE

    @cached_property
    def _slices(self) -> Tensor:
        """A division of the rows that is finer than the folds."""
        return Holdout(self.groups).folds(len(self.x), self.seed, _SLICES)

    @cached_property
    def _folds(self) -> Tensor:
        return self._slices % FOLDS

    @cached_property
    def _order(self) -> Tensor:
        return torch.randperm(len(self.x), generator=torch_stream(self.seed, "order"))

    @cached_property
    def _apart(self) -> Tensor:
        """The rows of a large table that no member but the linear one sees."""
        if self.groups is not None and self._folds.any():
            return self._folds == 0
        return self._order.argsort() < min(len(self.x) // 6, _MOST_HELD_OUT)

    @cached_property
    def held_out_rows(self) -> Tensor:
        return self._order[self._apart[self._order]][:_MOST_HELD_OUT] if self.large else torch.arange(len(self.x))

    @cached_property
    def fold_counts(self) -> Tensor:
        """Which rows each of an ensemble trains on. One misses each row, and two miss some, to show how they differ."""
        slices = int(self._slices.max()) + 1
        folds, paired = min(FOLDS, slices), max(1 / 8, min(0.4, _FEWEST_PAIRED / len(self.x)))
        own = torch.arange(FOLDS)[:, None] % folds
        second = (self._slices < max(1, round(paired * slices))) & ((self._folds + 1) % folds == own) & (folds > 2)
        return (((self._folds != own) & ~second) | (slices == 1)).double()

    def _affordable(self, rows: int) -> int:
        """This many rows at the default effort, for work that grows as their cube."""
        return round(rows * (self.effort / DEFAULT_EFFORT) ** (1 / 3))

    def _fitted(self, model: Model, x: Tensor, z: Tensor, start: Posterior | None = None) -> Posterior:
        # A member that fits badly is no cause for alarm: held-out rows will give it little weight.
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            return refit(model, method_for(model, None), x, z, self.seed, start)

    def _process(self, rows: Tensor, z: Tensor, start: Posterior | None) -> Posterior:
        return self._fitted(GaussianProcess(), self.x[rows], z[rows], start)

    def warp(self, y: Tensor, support: Support, step: float) -> tuple[Warp, Posterior | None]:
        few, more = (self._order[: self._affordable(rows)] for rows in (_WARP_ROWS, _TUNING_ROWS))
        return chosen_warp(self.x, y, support, step, few, more, self._process)

    def regressors(self, z: Tensor, start: Posterior | None, validates: bool = True) -> dict[str, ValidatedMember]:
        """`start` is a Gaussian process on some rows. Unless it `validates`, held-out moments are not to be used."""
        found, rows = {"linear": (linear := self._linear_member(z))}, self.held_out_rows
        if len(z) > self.all_x.shape[1] + 5 and (linear.held_out.mean - z[rows, 0]).abs().max() < 1e-5:
            return found  # it is exact, and the others would only spoil its extrapolation
        found["gaussian_process"] = self._process_member(z, start, validates)
        counts = (~self._apart).double().expand(_LARGE_NETWORKS, -1) if self.large else self.fold_counts
        unseen = 1 - counts[:, rows]
        if len(z) >= _ENSEMBLES_FROM and (paired := unseen.sum(0) > 1).any():
            for name, member in self.ensembles(z, counts, NeuralNetwork(heteroscedastic=True)):
                mean, epistemic, noise = member.moments(self.x[rows], unseen[: member.size])
                # The gap between just two functions is mostly chance, so only its average is used.
                epistemic = epistemic if self.large else noise * (epistemic / noise)[paired].mean()
                # Half of what theory gives for independent errors, since that average is itself uncertain.
                excess = float((1 / unseen.sum(0)).mean() - 1 / len(unseen)) / 2
                found[name] = ValidatedMember(member, MemberMoments(mean, epistemic, noise), excess)
        return found

    def ensembles(self, y: Tensor, counts: Tensor, model: NeuralNetwork) -> Iterator[tuple[str, EnsembleMember]]:
        """Each has a function for each row of `counts` `[K, N]`, which trains on the rows that it marks."""
        width, steps = 60 if self.large else 48, SoftSteps.of(self.x, min(12, 160 // self.x.shape[1]))
        # Beside a stepped network the plain one seldom has much weight, so it gets less of the work.
        plain = replace(model, hidden=(width // 2 if len(steps.columns) else width,) * 2)
        yield "network", self.networks(plain, SoftSteps.of(self.x, 0), y, counts, 1.0)
        if len(steps.columns):
            stepped = replace(model, hidden=(width, width))
            yield "stepped_network", self.networks(stepped, steps, y, counts, 1.0 if self.large else 1.5)
        if (
            not self.smooth
            and len(y) >= _ENSEMBLES_FROM
            and not (model.classifies and y.max() >= _MOST_BOOSTED_CLASSES)
        ):
            counts = counts[:_LARGE_SUMS] if self.large and not model.classifies else counts
            depth = min(max(round(0.7 * math.log2(len(y))) - 2, 3), 9)
            rounds = max(_TREES * self.effort // DEFAULT_EFFORT, 50)
            rate = min(0.08 * (len(y) / 1000) ** 0.25 * (_TREES / rounds) ** 0.5, 0.3)
            trees, loss = boost(self.x, y, model.classifies, counts, depth, rounds, rate, self.seed)
            yield "trees", TreeMember(trees, None if model.classifies else loss + 1e-10)

    def networks(self, model: NeuralNetwork, steps: SoftSteps, y: Tensor, counts: Tensor, work: float) -> NetworkMember:
        x, seed = steps(self.x), derive(self.seed, len(steps.columns), len(model.hidden))
        widths, data = model._widths(x, y), Data(x, y, Scaling.identity(x.shape[1]))
        weights = model._architecture(widths).initial(len(counts), seed)
        trainer = Trainer(model, data, counts, weights, 128 if self.large else 64, seed)
        best = train(trainer, round(work * default_steps(len(x)) * self.effort / DEFAULT_EFFORT), 0.07, "Auto", 16)
        belief = network_belief(model, widths, best.parameters[:, :-1], *best.noise)
        return NetworkMember(belief, steps, self.x.shape[1])

    def _refitted(self, fit: Callable[[Tensor], GaussianMember], seen: Tensor) -> MemberMoments:
        """For the rows `seen`, among `[N]`, from a `fit` to those of them that are in other folds."""
        found = MemberMoments(*self.x.new_zeros(3, len(self.x)))
        for fold in self._folds[seen].unique():
            rows, others = seen[self._folds[seen] == fold], seen[self._folds[seen] != fold]
            found.mean[rows], found.epistemic[rows], found.noise[rows] = fit(others).moments(self.all_x[rows])
        return found

    def _linear_member(self, z: Tensor) -> ValidatedMember:
        def fit(rows: Tensor) -> GaussianMember:
            return GaussianMember(self._fitted(LinearRegression(), self.all_x[rows], z[rows]), self.all_x.shape[1])

        member, rows = fit(self._order), self.held_out_rows
        if self.groups is not None and self._folds.any():
            return ValidatedMember(member, self._refitted(fit, self._order).at(rows))
        (mean, epistemic, noise), truth = member.moments(self.all_x[rows]), z[rows, 0]
        # Leaving a row out, in closed form: its leverage is its epistemic variance over the noise.
        rest = (1 - epistemic / noise).clamp_min(1e-6)
        return ValidatedMember(member, MemberMoments(truth - (truth - mean) / rest, epistemic / rest, noise))

    def _exact_member(self, seen: Tensor, z: Tensor, tuned: int, start: Posterior | None) -> GaussianMember:
        """Its hyperparameters come from some of the rows, because the search takes many factorisations."""
        posterior, rest = self._process(seen[:tuned], z, start), seen[tuned:]
        return GaussianMember(posterior.condition(self.x[rest], z[rest]) if len(rest) else posterior, self.x.shape[1])

    def _process_member(self, z: Tensor, start: Posterior | None, validates: bool) -> ValidatedMember:
        most, tuned = self._affordable(_PROCESS_ROWS), self._affordable(_TUNING_ROWS)
        if self.large:
            member = self._exact_member(self._order[~self._apart[self._order]][:most], z, tuned, start)
            return ValidatedMember(member, member.moments(self.x[self.held_out_rows]))
        seen = self._order[:most]
        if self.groups is not None and len(z) > most:  # a group is seen whole, or not at all
            seen = self._order[self._slices[self._order] < max(3, int(self._slices.max() + 1) * most // len(z))]
        # Leaving rows out of the final fit is honest only if its hyperparameters are too few to have memorised them.
        too_few = min(len(seen), tuned) < _ROWS_PER_HYPERPARAMETER * (self.x.shape[1] + 3)
        refits = validates and too_few and len(seen) >= FOLDS and len(self._folds[seen].unique()) > 2
        tuned = self._affordable(_REFIT_ROWS) if refits else tuned
        member = self._exact_member(seen, z, tuned, start)
        found = MemberMoments(*self.x.new_ones(3, len(z)))
        if refits:
            found = self._refitted(lambda rows: self._exact_member(rows, z, tuned, None), seen)
        elif validates:
            (belief, scaling), folds = member.posterior._beliefs()[0], self._folds[seen]
            blocks = [(folds == fold).nonzero()[:, 0] for fold in folds.unique()]
            mean, variance = belief.held_out(None if self.groups is None else blocks)
            found.mean[seen], found.noise[seen] = scaling.y.to_user(mean), member.moments(self.x[:1]).noise
            found.epistemic[seen] = (variance * scaling.y.scale**2 - found.noise[seen]).clamp_min(0)
        if validates and len(others := self._order[~torch.isin(self._order, seen)]):
            found.mean[others], found.epistemic[others], found.noise[others] = member.moments(self.x[others])
        return ValidatedMember(member, found)

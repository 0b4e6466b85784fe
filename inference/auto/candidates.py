"""Fits each model that Auto may use, at a size set by the effort, and predicts rows that it has not seen."""

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dubio.core.errors import ConvergenceWarning
from dubio.core.holdout import FOLDS, Holdout
from dubio.core.posterior import Posterior
from dubio.core.protocols import Data, Model
from dubio.core.randomness import derive, torch_stream
from dubio.core.scaling import Scaling
from dubio.inference.auto.boosting import boost
from dubio.inference.auto.members import EnsembleMember, TreeMember, GaussianMember, MemberMoments, NetworkMember, SoftSteps
from dubio.inference.auto.support import Support
from dubio.inference.auto.transforms import chosen_warp
from dubio.inference.fitting import method_for, refit
from dubio.inference.networks.belief import network_belief
from dubio.inference.networks.early_stopping import default_steps, train
from dubio.inference.networks.trainer import Trainer
from dubio.inference.warping import Warp
from dubio.models import GaussianProcess, LinearRegression, NeuralNetwork

K = dict(  # noqa: C408
    trees=600, depth=0.7, rate=0.08, lsums=2,
    nets=5,
    width=48,
    batch=64,
    steps=1.0,
    lr=0.1,
    lwidth=96,
    lbatch=128,
    lsteps=1.0,
    lnets=5,
    few=200,
    tune=500,
    inducing=128,
    plain=1.0,
    paired=0.125,
    restarts=1,
    gprows=2000,
)

DEFAULT_EFFORT = 10
_NETWORKS_FROM = 40  # rows; with fewer there is too little to judge them on
_LARGE, _MOST_HELD_OUT = 5000, 2500  # rows
_ROWS_PER_HYPERPARAMETER = 20
_MOST_BOOSTED_CLASSES = 12
_SLICES, _FEWEST_PAIRED = 40, 40


class ValidatedMember(NamedTuple):
    member: GaussianMember | EnsembleMember
    held_out: MemberMoments
    excess: float = 0.0  # the share of the epistemic variance by which held-out means are noisier than the final one


@dataclass(frozen=True, eq=False)
class CandidateFits:
    """Fits the members to the features `all_x` `[N, F]`, of which the last `raw` are for the linear member alone.

    Every row of a small table is held out in turn, with its group; of a large one, a sample.
    """

    all_x: Tensor
    effort: int
    seed: int
    raw: int = 0
    holdout: Holdout = Holdout()  # noqa: RUF009

    @cached_property
    def x(self) -> Tensor:
        return self.all_x[:, : self.all_x.shape[1] - self.raw]

    @property
    def large(self) -> bool:
        return len(self.x) > _LARGE

    @cached_property
    def _slices(self) -> Tensor:
        """A division of the rows that is finer than the folds."""
        return self.holdout.folds(len(self.x), self.seed, _SLICES)

    @cached_property
    def _folds(self) -> Tensor:
        return self._slices % FOLDS

    @cached_property
    def _apart(self) -> Tensor:
        """The rows of a large table that no member but the linear one sees."""
        if self.holdout.groups is not None:
            return self._folds == 0
        count = min(len(self.x) // 6, _MOST_HELD_OUT)
        return torch.randperm(len(self.x), generator=torch_stream(self.seed, "apart")) < count

    @cached_property
    def _order(self) -> Tensor:
        return torch.randperm(len(self.x), generator=torch_stream(self.seed, "order"))

    @cached_property
    def held_out_rows(self) -> Tensor:
        return self._order[self._apart[self._order]][:_MOST_HELD_OUT] if self.large else torch.arange(len(self.x))

    @cached_property
    def fold_counts(self) -> Tensor:
        """How often each network trains on each row. One misses each, and two miss some, to show how they differ."""
        slices = int(self._slices.max()) + 1
        folds, paired = min(FOLDS, slices), max(K["paired"], min(0.4, _FEWEST_PAIRED / len(self.x)))
        own = torch.arange(K["nets"])[:, None] % folds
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
        return self._fitted(
            GaussianProcess(restarts=K["restarts"] if start or len(rows) > 150 else None), self.x[rows], z[rows], start
        )

    def warp(self, y: Tensor, support: Support, step: float) -> tuple[Warp, Posterior | None]:
        few, more = (self._order[: self._affordable(rows)] for rows in (K["few"], K["tune"]))
        return chosen_warp(self.x, y, support, step, few, more, self._process)

    def regressors(self, z: Tensor, start: Posterior | None, validates: bool = True) -> dict[str, ValidatedMember]:
        """`start` is a Gaussian process on some rows. Unless it `validates`, held-out moments are not to be used."""
        found = {"linear": (linear := self._linear_member(z))}
        if len(z) > self.all_x.shape[1] + 5 and (linear.held_out.mean - z[self.held_out_rows, 0]).abs().max() < 1e-5:
            return found  # it is exact, and the others would only spoil its extrapolation
        found["gaussian_process"] = (
            self._sparse_process(z, start) if self.large else self._exact_process(z, start, validates)
        )
        counts = (~self._apart).double().expand(K["lnets"], -1) if self.large else self.fold_counts
        unseen = 1 - counts[:, self.held_out_rows]
        paired = unseen.sum(0) > 1
        if len(self.x) >= _NETWORKS_FROM and paired.any():
            for name, member in self.networks(z, counts, heteroscedastic=True):
                mean, epistemic, noise = member.moments(self.all_x[self.held_out_rows], unseen[: member.size])
                epistemic = epistemic if self.large else noise * (epistemic / noise)[paired].mean()
                excess = 0.0 if self.large else float((1 / unseen.sum(0)).mean() - 1 / len(unseen))
                found[name] = ValidatedMember(member, MemberMoments(mean, epistemic, noise), excess)
        return found

    def networks(self, y: Tensor, counts: Tensor, **settings: Any) -> Iterator[tuple[str, EnsembleMember]]:
        width = K["lwidth"] if self.large else K["width"]
        model = NeuralNetwork(hidden=(width, width), **settings)
        steps = SoftSteps.of(self.x, min(12, 160 // self.x.shape[1]))
        if K["plain"] or not len(steps.columns):
            yield "network", self.ensemble(model, SoftSteps.of(self.x, 0), y, counts, K["plain"] or 1)
        if len(steps.columns):
            yield "stepped_network", self.ensemble(model, steps, y, counts)
        if K["trees"] and len(y) >= _NETWORKS_FROM and not (model.classifies and y.max() >= _MOST_BOOSTED_CLASSES):
            depth = min(max(round(math.log2(len(y)) * K["depth"]) - 2, 3), 9)
            rounds = max(K["trees"] * self.effort // DEFAULT_EFFORT, 50)
            rate = min(K["rate"] * (len(y) / 1000) ** 0.25 * (K["trees"] / rounds) ** 0.5, 0.3)
            trees, loss = boost(self.x, y, model.classifies, counts[:K["lsums"]] if self.large and not model.classifies else counts, depth, rounds, rate, self.seed)
            yield "trees", TreeMember(trees, None if model.classifies else loss + 1e-10)

    def ensemble(
        self, model: NeuralNetwork, steps: SoftSteps, y: Tensor, counts: Tensor, share: float = 1
    ) -> NetworkMember:
        x, seed = steps(self.x), derive(self.seed, len(steps.columns), len(model.hidden))
        widths, data = model._widths(x, y), Data(x, y, Scaling.identity(x.shape[1]))
        weights = model._architecture(widths).initial(len(counts), seed)
        trainer = Trainer(model, data, counts, weights, K["lbatch"] if self.large else K["batch"], seed)
        best = train(
            trainer,
            round(
                share * K["lsteps" if self.large else "steps"] * default_steps(len(x)) * self.effort / DEFAULT_EFFORT
            ),
            K["lr"],
            "Auto",
        )
        return NetworkMember(
            network_belief(model, widths, best.parameters[:, :-1], *best.noise), steps, self.x.shape[1]
        )

    def _refitted(self, fit: Any, seen: Tensor) -> MemberMoments:
        """For the rows `seen`, `[N]` each, from `fit` on those of them that are in other folds."""
        found = MemberMoments(*self.x.new_zeros(3, len(self.x)))
        for fold in self._folds[seen].unique():
            rows, others = seen[self._folds[seen] == fold], seen[self._folds[seen] != fold]
            found.mean[rows], found.epistemic[rows], found.noise[rows] = fit(others).moments(self.all_x[rows])
        return found

    def _linear_member(self, z: Tensor) -> ValidatedMember:
        def fit(rows: Tensor) -> GaussianMember:
            return GaussianMember(self._fitted(LinearRegression(), self.all_x[rows], z[rows]))

        member, rows = fit(self._order), self.held_out_rows
        if self.holdout.groups is not None:
            return ValidatedMember(member, self._refitted(fit, self._order).at(rows))
        (mean, epistemic, noise), truth = member.moments(self.all_x[rows]), z[rows, 0]
        # Leaving a row out, in closed form: its leverage is its epistemic variance over the noise.
        rest = (1 - epistemic / noise).clamp_min(1e-6)
        return ValidatedMember(member, MemberMoments(truth - (truth - mean) / rest, epistemic / rest, noise))

    def _sparse_process(self, z: Tensor, start: Posterior | None) -> ValidatedMember:
        seen = self._order[~self._apart[self._order]][: self._affordable(K["gprows"])]
        member = self._exact_member(seen, z, self._affordable(K["tune"]), start)
        return ValidatedMember(member, member.moments(self.all_x[self.held_out_rows]))

    def _exact_member(self, seen: Tensor, z: Tensor, tuned: int, start: Posterior | None) -> GaussianMember:
        """Its hyperparameters come from some of the rows, because the search takes many factorisations."""
        posterior, rest = self._process(seen[:tuned], z, start), seen[tuned:]
        return GaussianMember(posterior.condition(self.x[rest], z[rest]) if len(rest) else posterior, self.x.shape[1])

    def _exact_process(self, z: Tensor, start: Posterior | None, validates: bool) -> ValidatedMember:
        seen, tuned = self._order[: self._affordable(K["gprows"])], self._affordable(K["tune"])
        if self.holdout.groups is not None and len(seen) < len(z):  # a group is seen whole, or not at all
            seen = self._order[self._slices[self._order] <= max(2, (self._slices.max() + 1) * len(seen) // len(z) - 1)]
        # Leaving rows out of the final fit is honest only if its hyperparameters are too few to have memorised them.
        too_few = min(len(seen), tuned) < _ROWS_PER_HYPERPARAMETER * (self.x.shape[1] + 3)
        refits = validates and too_few and len(self._folds[seen].unique()) >= min(FOLDS, 3) and len(seen) >= FOLDS
        tuned = min(tuned, self._affordable(300)) if refits else tuned
        member = self._exact_member(seen, z, tuned, start)
        if refits:
            found = self._refitted(lambda rows: self._exact_member(rows, z, tuned, None), seen)
        else:
            found = MemberMoments(*self.x.new_zeros(3, len(self.x)))
            found.noise[:] = member.moments(self.x[:1]).noise
        if validates and not refits:
            (belief, scaling), folds = member.posterior._beliefs()[0], self._folds[seen]
            blocks = [(folds == fold).nonzero()[:, 0] for fold in folds.unique()]
            mean, variance = belief.held_out(None if self.holdout.groups is None else blocks)
            found.mean[seen] = scaling.y.to_user(mean)
            found.epistemic[seen] = (variance * scaling.y.scale**2 - found.noise[0]).clamp_min(0)
        if validates and len(others := self._order[~torch.isin(self._order, seen)]):
            found.mean[others], found.epistemic[others], found.noise[others] = member.moments(self.x[others])
        return ValidatedMember(member, found)

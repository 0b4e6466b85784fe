"""The posteriors that Auto gives."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from dubio.core.distributions.derived import joined
from dubio.core.distributions.predictive import ClassPredictive, RegressionPredictive
from dubio.core.protocols import Belief, Functions
from dubio.core.records import Record
from dubio.core.scaling import Scaling
from dubio.inference.auto.blend import Blend
from dubio.inference.auto.features import Features
from dubio.inference.auto.hurdle import Hurdle, hurdle_moments
from dubio.inference.auto.limits import mixture_through
from dubio.inference.auto.members import EnsembleMember, GaussianMember, MemberMoments
from dubio.inference.warping import Warp, WarpedMixture


@dataclass(frozen=True, eq=False)
class StackedClassifier(Belief, kind="stacked_classifier"):
    """A mixture of all its members' networks, whose logits are multiplied by `sharpness`."""

    members: tuple[EnsembleMember, ...]
    weights: Tensor  # of each network
    sharpness: float
    report: dict[str, float]
    features: Features | None = None

    def predict(self, x: Tensor) -> ClassPredictive:
        return ClassPredictive.from_members(self.each(x), self.weights)

    def draw(self, count: int, generator: torch.Generator) -> Functions:
        chosen = torch.multinomial(self.weights, count, replacement=True, generator=generator)

        def evaluate(x: Tensor) -> tuple[Tensor, Tensor]:
            each = self.each(x.flatten(0, 1)).unflatten(1, x.shape[:2])
            probs = each[chosen, torch.arange(count) % len(x)]
            return probs, probs * (1 - probs)

        return evaluate

    def hyperparameters(self, scaling: Scaling) -> dict[str, Tensor]:
        return _as_tensors([self.report])

    def each(self, x: Tensor) -> Tensor:
        """Every network's probabilities, `[K, N, C]`."""
        x = x if self.features is None else self.features(x)
        return sharpened(torch.cat([member.each(x)[0] for member in self.members]), self.sharpness)


@dataclass(frozen=True, eq=False)
class Forecast(Record, kind="stack_forecast"):
    """The blend for rows whose time, in `column`, lies outside the training rows'. Its last terms are the drift."""

    column: int
    first: float
    last: float
    horizon: float  # the farthest that was checked
    blend: Blend

    def distance(self, x: Tensor) -> Tensor:
        times = x[..., self.column].nan_to_num(self.last)
        return (times - times.clamp(self.first, self.last)).abs() / self.horizon


def with_drift(terms: Tensor, distance: Tensor) -> Tensor:
    """The variance of a wandering level grows with the distance, and that of a mistaken slope with its square."""
    return torch.cat([terms, torch.stack([distance, distance.square()], -1)], -1)


@dataclass(frozen=True, eq=False)
class Gate(Record, kind="stack_gate"):
    """Tells whether the target is at one of its limits, the `atoms`. The last class is for any other value."""

    atoms: Tensor
    least: float
    classifier: StackedClassifier

    def hurdle(self, each: Tensor, weights: Tensor, rest: RegressionPredictive) -> Hurdle:
        return Hurdle(self.atoms, self.least, each[:, :, None], weights, rest)


@dataclass(frozen=True, eq=False)
class Stack(Record, kind="stack"):
    """The belief about one target."""

    warp: Warp
    members: tuple[GaussianMember | EnsembleMember, ...]
    blend: Blend
    report: dict[str, float]
    features: Features | None = None
    forecast: Forecast | None = None
    gate: Gate | None = None

    def predict(self, x: Tensor) -> RegressionPredictive:
        rest = predictive_of(self.warp, *self.mixture(x))
        if self.gate is None:
            return rest
        return self.gate.hurdle(self.gate.classifier.each(x), self.gate.classifier.weights, rest)

    def mixture(self, x: Tensor) -> list[Tensor]:
        """Before the warp: the components' means `[J, N]`, the epistemic variance `[N]`, their noise and shares."""
        seen, terms = self._inputs(x)
        members = MemberMoments.stacked([member.moments(seen) for member in self.members])
        parts = [*self.blend.mixture(members, terms), self.blend.shares[:, None].expand(-1, len(x))]
        if self.forecast is not None:
            blend, distance = self.forecast.blend, self.forecast.distance(x)
            ahead = *blend.mixture(members, with_drift(terms, distance)), blend.shares[:, None]
            parts = [later.where(distance > 0, part) for later, part in zip(ahead, parts, strict=True)]
        return parts

    def draw(self, count: int, generator: torch.Generator) -> Functions:
        within = self._draw(self.blend, count, generator)
        ahead = self.forecast and self._draw(self.forecast.blend, count, generator)
        probs = self.gate and self.gate.classifier.draw(count, generator)

        def evaluate(x: Tensor) -> tuple[Tensor, Tensor]:
            seen, terms = self._inputs(x)
            mean, variance = within(seen, terms)
            if self.forecast and ahead and (distance := self.forecast.distance(x)).any():
                later = ahead(seen, with_drift(terms, distance))
                mean, variance = later[0].where(distance > 0, mean), later[1].where(distance > 0, variance)
            if self.gate and probs:
                mean, variance = hurdle_moments(self.gate.atoms, probs(x)[0], mean, variance)
            return mean[..., None], variance[..., None]

        return evaluate

    def _inputs(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """What the members see, and the causes of further noise."""
        return (x, x[..., :0]) if self.features is None else (self.features(x), self.features.causes_of_noise(x))

    def _draw(self, blend: Blend, count: int, generator: torch.Generator) -> Callable[..., tuple[Tensor, Tensor]]:
        each = zip(self.members, blend.weights.tolist(), blend.spreads.tolist(), strict=True)
        parts = [member.draw(count, generator, weight, spread) for member, weight, spread in each]

        def evaluate(seen: Tensor, terms: Tensor) -> tuple[Tensor, Tensor]:
            values = torch.stack([values(seen) for values, _ in parts]).sum(0)
            noise = torch.stack([noise(seen).expand_as(values) for _, noise in parts], -1) @ blend.noise_weights
            mean, variance = self.warp.moments(*blend.around(values, noise, terms), blend.shares[:, None, None])
            return self.warp.anchor + mean, variance

        return evaluate


def predictive_of(warp: Warp, means: Tensor, latent: Tensor, noises: Tensor, shares: Tensor) -> WarpedMixture:
    return mixture_through(warp, *(part[..., None] for part in (means, latent, noises, shares)))


@dataclass(frozen=True, eq=False)
class StackedBelief(Belief, kind="stacked_belief"):
    """It is in the user's units, because a warp does not commute with a change of them."""

    stacks: tuple[Stack, ...]  # one for each target

    @property
    def forecasts(self) -> bool:
        """Whether its intervals beyond the training dates were checked there."""
        return all(stack.forecast for stack in self.stacks)

    def predict(self, x: Tensor) -> RegressionPredictive:
        return joined([stack.predict(x) for stack in self.stacks])

    def draw(self, count: int, generator: torch.Generator) -> Functions:
        functions = [stack.draw(count, generator) for stack in self.stacks]

        def evaluate(x: Tensor) -> tuple[Tensor, Tensor]:
            values, noises = zip(*(function(x) for function in functions), strict=True)
            return torch.cat(values, -1), torch.cat(noises, -1)

        return evaluate

    def hyperparameters(self, scaling: Scaling) -> dict[str, Tensor]:
        return _as_tensors([stack.report for stack in self.stacks])


def sharpened(probs: Tensor, sharpness: Tensor | float) -> Tensor:
    return (sharpness * probs.clamp_min(1e-100).log()).softmax(-1)


def _as_tensors(reports: list[dict[str, float]]) -> dict[str, Tensor]:
    names = dict.fromkeys(name for report in reports for name in report)
    columns = {name: [report.get(name, torch.nan) for report in reports] for name in names}
    return {name: torch.tensor(values, dtype=torch.float64).squeeze(0) for name, values in columns.items()}

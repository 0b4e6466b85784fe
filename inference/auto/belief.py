"""The posteriors that Auto gives."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dubio.core.distributions.derived import joined
from dubio.core.distributions.predictive import ClassPredictive, RegressionPredictive
from dubio.core.protocols import Belief, Functions
from dubio.core.records import Record
from dubio.core.scaling import Scaling
from dubio.inference.auto.blend import Blend
from dubio.inference.auto.members import GaussianMember, MemberMoments, NetworkMember
from dubio.inference.warping import Warp, WarpedMixture


@dataclass(frozen=True, eq=False)
class Stack(Record, kind="stack"):
    """The belief about one target."""

    warp: Warp
    members: tuple[GaussianMember | NetworkMember, ...]
    blend: Blend
    report: dict[str, float]

    def predictive(self, members: MemberMoments) -> WarpedMixture:
        parts = (*self.blend.mixture(members), self.blend.shares[:, None])
        return WarpedMixture(self.warp, *(part[..., None] for part in parts))

    def draw(self, count: int, generator: torch.Generator) -> Functions:
        blend = self.blend
        each = zip(self.members, blend.weights.tolist(), blend.spreads.tolist(), strict=True)
        parts = [member.draw(count, generator, weight, spread) for member, weight, spread in each]

        def evaluate(x: Tensor) -> tuple[Tensor, Tensor]:
            values = torch.stack([values(x) for values, _ in parts]).sum(0)
            noise = torch.stack([noise(x).expand_as(values) for _, noise in parts], -1) @ blend.noise_weights
            mean, variance = self.warp.moments(*blend.around(values, noise), blend.shares[:, None, None])
            return (self.warp.anchor + mean)[..., None], variance[..., None]

        return evaluate


@dataclass(frozen=True, eq=False)
class StackedBelief(Belief, kind="stacked_belief"):
    """It is in the user's units, because a warp does not commute with a change of them."""

    stacks: tuple[Stack, ...]  # one for each target

    def predict(self, x: Tensor) -> RegressionPredictive:
        each = [
            stack.predictive(MemberMoments.stacked([one.moments(x) for one in stack.members])) for stack in self.stacks
        ]
        return joined(each)

    def draw(self, count: int, generator: torch.Generator) -> Functions:
        functions = [stack.draw(count, generator) for stack in self.stacks]

        def evaluate(x: Tensor) -> tuple[Tensor, Tensor]:
            values, noises = zip(*(function(x) for function in functions), strict=True)
            return torch.cat(values, -1), torch.cat(noises, -1)

        return evaluate

    def hyperparameters(self, scaling: Scaling) -> dict[str, Tensor]:
        return _as_tensors([stack.report for stack in self.stacks])


@dataclass(frozen=True, eq=False)
class StackedClassifier(Belief, kind="stacked_classifier"):
    """A mixture of all its members' networks, whose logits are multiplied by `sharpness`."""

    members: tuple[NetworkMember, ...]
    weights: Tensor  # of each network
    sharpness: float
    report: dict[str, float]

    def predict(self, x: Tensor) -> ClassPredictive:
        return ClassPredictive.from_members(self._each(x), self.weights)

    def draw(self, count: int, generator: torch.Generator) -> Functions:
        chosen = torch.multinomial(self.weights, count, replacement=True, generator=generator)

        def evaluate(x: Tensor) -> tuple[Tensor, Tensor]:
            each = self._each(x.flatten(0, 1)).unflatten(1, x.shape[:2])
            probs = each[chosen, torch.arange(count) % len(x)]
            return probs, probs * (1 - probs)

        return evaluate

    def hyperparameters(self, scaling: Scaling) -> dict[str, Tensor]:
        return _as_tensors([self.report])

    def _each(self, x: Tensor) -> Tensor:
        return sharpened(torch.cat([member.each(x)[0] for member in self.members]), self.sharpness)


def sharpened(probs: Tensor, sharpness: Tensor | float) -> Tensor:
    return (sharpness * probs.clamp_min(1e-100).log()).softmax(-1)


def _as_tensors(reports: list[dict[str, float]]) -> dict[str, Tensor]:
    return {name: torch.tensor([each[name] for each in reports], dtype=torch.float64).squeeze(0) for name in reports[0]}

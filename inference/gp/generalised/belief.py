"""The posterior of a Gaussian process that is seen through a likelihood."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dubio.core.protocols import Belief, Functions
from dubio.core.randomness import balanced_choice
from dubio.core.scaling import Scaling
from dubio.inference.gp.posteriors.latent import LatentGaussianBelief
from dubio.inference.likelihoods.predictive import LatentPredictive, predictive_of
from dubio.models.likelihoods import LIKELIHOODS


@dataclass(frozen=True, eq=False)
class GeneralisedProcessBelief(Belief, kind="generalised_process_belief"):
    """An equal mixture of K beliefs about the latent function, each with the likelihood's parameters `values[k]`."""

    latent: tuple[LatentGaussianBelief, ...]
    likelihood: str
    values: Tensor

    def predict(self, x: Tensor) -> LatentPredictive:
        parts = [own.predict(x) for own in self.latent]
        means, variances = torch.stack([p.mean for p in parts]), torch.stack([p.epistemic_variance for p in parts])
        return predictive_of(self.likelihood, means, variances, self.values)

    def draw(self, count: int, generator: torch.Generator) -> Functions:
        chosen = balanced_choice(generator, len(self.latent), count)
        groups = {position: (chosen == position).nonzero()[:, 0] for position in chosen.unique().tolist()}
        paths = [self.latent[position].paths(len(group), generator) for position, group in groups.items()]
        order, values = torch.cat([*groups.values()]).argsort(), self.values[chosen].T[..., None, None]

        def evaluate(x: Tensor) -> tuple[Tensor, Tensor]:
            f = [own(x[group] if len(x) > 1 else x) for own, group in zip(paths, groups.values(), strict=True)]
            return LIKELIHOODS[self.likelihood].moments(torch.cat(f)[order, :, None], *values)

        return evaluate

    def hyperparameters(self, scaling: Scaling) -> dict[str, Tensor]:
        """Several components add a first axis."""
        each = [
            {name: value for name, value in own.hyperparameters(scaling).items() if name != "noise_variance"}
            | LIKELIHOODS[self.likelihood].hyperparameters(scaling.y.scale[0], *values)
            for own, values in zip(self.latent, self.values, strict=True)
        ]
        return each[0] if len(each) == 1 else {name: torch.stack([own[name] for own in each]) for name in each[0]}

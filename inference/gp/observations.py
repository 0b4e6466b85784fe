"""The training rows of one Gaussian process."""

from typing import NamedTuple

import torch
from torch import Tensor

from dubio.core.protocols import Data
from dubio.core.randomness import torch_stream
from dubio.models.gp.process import BaseGP


class TrainingRows(NamedTuple):
    """`x` `[N, D]`, `y` `[N]`, and each row's noise variance if it is known."""

    x: Tensor
    y: Tensor
    noise: Tensor | None = None

    @classmethod
    def of(cls, model: BaseGP, data: Data) -> "TrainingRows":
        return cls(data.x, data.y[:, 0], model._row_noise(data.scaling, len(data.x), data.kept))

    def at(self, index: Tensor | slice) -> "TrainingRows":
        return TrainingRows(self.x[index], self.y[index], None if self.noise is None else self.noise[index])

    def to(self, device: torch.device) -> "TrainingRows":
        return TrainingRows(self.x.to(device), self.y.to(device), None if self.noise is None else self.noise.to(device))

    def sample(self, count: int, seed: int) -> "TrainingRows":
        """At most `count` random rows, in their order."""
        if len(self.x) <= count:
            return self
        return self.at(torch.randperm(len(self.x), generator=torch_stream(seed, "sample"))[:count].sort().values)

"""What a model sees of a setting."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from dubio.agents.optimization.factors import Category
from dubio.agents.optimization.spaces import Space
from dubio.core.scaling import Units


@dataclass(frozen=True, eq=False)
class ModelInputs:
    """Maps a space's features `[..., F]` to a model's inputs `[..., D + J]`, differentiably.

    A category's descriptors replace its indicators. Then come the J `trends`: what each earlier campaign predicts.
    """

    space: Space
    trends: Sequence[Callable[[Tensor], Tensor]] = ()

    @cached_property
    def _descriptors(self) -> list[Tensor | None]:
        tables = (factor._coordinates() for factor in self.space.factors.values())
        return [None if table is None else torch.from_numpy(table) for table in tables]

    @cached_property
    def plain(self) -> bool:
        """Whether the inputs are the features themselves."""
        return not self.trends and all(table is None for table in self._descriptors)

    def __call__(self, features: Tensor) -> Tensor:
        if self.plain:
            return features
        pairs = zip(features.split(self.space._widths, -1), self._descriptors, strict=True)
        own = [block if table is None else block @ table for block, table in pairs]
        return torch.cat([*own, *(trend(features) for trend in self.trends)], -1)

    @cached_property
    def embedding(self) -> np.ndarray:
        """`[F, D]`, from points of the space's cube to the first D inputs in theirs."""
        pairs = zip(self.space._widths, self._descriptors, strict=True)
        return torch.block_diag(*(torch.eye(n).double() if table is None else table for n, table in pairs)).numpy()

    @cached_property
    def cube(self) -> Units:
        """From the unit cube to the first D inputs."""
        parts = []
        for factor, table in zip(self.space.factors.values(), self._descriptors, strict=True):
            ends = torch.from_numpy(factor._bounds())
            parts.append(ends if table is None else ends[:, :1].expand(2, table.shape[1]))
        low, high = torch.cat(parts, 1)
        return Units(low, high - low)

    @cached_property
    def indicators(self) -> list[bool]:
        """Which of the first D inputs stand for one value of a category."""
        marks: list[bool] = []
        for factor, width, table in zip(
            self.space.factors.values(), self.space._widths, self._descriptors, strict=True
        ):
            marks += [isinstance(factor, Category)] * width if table is None else [False] * table.shape[1]
        return marks

    @cached_property
    def groups(self) -> list[int]:
        """A label for each of the first D inputs, which those of one factor share."""
        pairs = enumerate(zip(self.space._widths, self._descriptors, strict=True))
        return [label for label, (width, table) in pairs for _ in range(width if table is None else table.shape[1])]

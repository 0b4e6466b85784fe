"""Named tensors as one flat vector, and back."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

Values = dict[str, Tensor]


class Layout:
    """Named tensors side by side along one axis."""

    def __init__(self, shapes: Mapping[str, Sequence[int]]) -> None:
        self.shapes, self.slices, self.size = {name: tuple(shape) for name, shape in shapes.items()}, {}, 0
        for name, shape in self.shapes.items():
            self.slices[name] = slice(self.size, self.size + math.prod(shape))
            self.size += math.prod(shape)

    @classmethod
    def of(cls, values: Mapping[str, Tensor], leading: int = 0) -> "Layout":
        return cls({name: value.shape[leading:] for name, value in values.items()})

    def split(self, flat: Tensor) -> Values:
        return {name: flat[..., at].reshape(flat.shape[:-1] + self.shapes[name]) for name, at in self.slices.items()}

    def join(self, values: Mapping[str, Tensor], *leading: int) -> Tensor:
        parts = [values[name].reshape(*leading, at.stop - at.start).double() for name, at in self.slices.items()]
        return torch.cat([torch.zeros(*leading, 0, dtype=torch.float64), *parts], -1)

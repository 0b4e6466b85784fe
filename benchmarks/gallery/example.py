"""The register of programs, and their data: float32, as torch makes it, and unrelated to any true parameters."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Example(NamedTuple):
    program: Callable[..., Any]
    data: Callable[[], tuple[Any, ...]]

    @property
    def theme(self) -> str:
        return self.program.__module__.rpartition(".")[2].replace("_", " ")


EXAMPLES: dict[str, Example] = {}


def example(data: Callable[[], tuple[Any, ...]]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register a program. `data` makes its arguments from torch's global generator."""

    def register(program: Callable[..., Any]) -> Callable[..., Any]:
        EXAMPLES[program.__name__] = Example(program, data)
        return program

    return register


def flags(*shape: int, chance: float = 0.5) -> Tensor:
    return (torch.rand(shape) < chance).float()


def counts(*shape: int, mean: float = 3.0) -> Tensor:
    return torch.poisson(torch.full(shape, mean))


def labels(classes: int, *shape: int) -> Tensor:
    return torch.randint(classes, shape)


def positive(*shape: int) -> Tensor:
    return (0.5 * torch.randn(shape)).exp()


def walk(*shape: int) -> Tensor:
    return 0.3 * torch.randn(shape).cumsum(0)


def ring(size: int) -> Tensor:
    """The adjacency matrix of regions on a circle, each of which borders the two on either side."""
    steps = torch.arange(size)
    return torch.isin((steps[:, None] - steps) % size, torch.tensor([1, 2, size - 2, size - 1])).float()

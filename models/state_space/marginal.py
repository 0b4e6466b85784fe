"""A state-space model as one term of a Pyro program, with its states summed out."""

import sys
from abc import ABC, abstractmethod
from functools import partial
from typing import Any, ClassVar

import pyro
import torch
from pyro.distributions import TorchDistribution, constraints
from pyro.poutine.runtime import am_i_wrapped
from torch import Tensor

from dubio.core.arrays import as_tensor, column_names
from dubio.core.errors import InputError
from dubio.core.settings import Count, checked
from dubio.models.state_space.timeline import Timeline, on_grid


def running_tracer() -> Any:
    """The compiler's tracer, if one is recording. Nothing can be traced before it is imported, and that loads Numba."""
    tracing = sys.modules.get("dubio.compiler.tracing")
    return tracer if tracing and (tracer := tracing.TRACER.get()) and not tracer.is_paused else None


def refuse_tracing() -> None:
    if tracer := running_tracer():
        raise tracer.refuse("it draws a series from a linear Gaussian model, which is done in NumPy")


def is_traced(value: Any) -> bool:
    """Whether a tensor, or any in nested lists, stands for a compiled program's parameters, and so cannot be read."""
    return (tracer := running_tracer()) is not None and tracer.varies(value)


def is_live(value: Any) -> bool:
    """Whether gradients must flow through a tensor, or through any in nested lists."""
    if isinstance(value, list | tuple):
        return any(map(is_live, value))
    return isinstance(value, Tensor) and (value.requires_grad or is_traced(value))


def may_be_sampled(value: Any) -> bool:
    """Whether a sampler may have proposed it. If so, a value outside its range has no density, and is no error."""
    if isinstance(value, list | tuple):
        return any(map(may_be_sampled, value))
    return isinstance(value, Tensor) and (am_i_wrapped() or is_live(value))


def live_tensor(value: Any, name: str = "an array") -> Tensor:
    """A float64 tensor that keeps its gradients, from one or from nested lists of tensors and numbers."""
    if not is_live(value):
        return as_tensor(value, name)
    if isinstance(value, Tensor):
        return value.double()
    parts = [live_tensor(item, name) for item in value]
    if len({part.shape for part in parts}) > 1:
        raise InputError(f"{name} must be rectangular, but its parts have shapes {[tuple(p.shape) for p in parts]}")
    return torch.stack(parts)


class Marginal(ABC):
    """A model whose hidden states can be summed out. Build it inside a Pyro program, from sampled parameters."""

    @property
    @abstractmethod
    def _reading_shape(self) -> tuple[int, ...]:
        """That of one step's observation."""

    @abstractmethod
    def _log_prob(self, y: Tensor, controls: Any) -> Tensor: ...

    @abstractmethod
    def _simulate(self, steps: int, controls: Any) -> Tensor: ...

    def _replicate(self, y: Tensor, controls: Any) -> Tensor:
        """Another series like `y`, which a model with no start of its own needs to see."""
        return self._simulate(len(y), controls)

    def _on_grid(self, y: Any, controls: Any) -> tuple[Any, Any, Timeline | None]:
        return on_grid(y, controls)

    def log_prob(self, y: Any, controls: Any = None) -> Tensor:
        """The log density of the series `y` under its `controls`; NaN is missing. It is differentiable."""
        y, controls, _ = self._on_grid(y, controls)
        return self._log_prob(torch.atleast_1d(live_tensor(y, "y")), controls)

    def distribution(self, steps: int, controls: Any = None) -> TorchDistribution:
        """The Pyro distribution of a whole series of as many `steps`, under these `controls`."""
        return SeriesDistribution(
            self, (checked(steps, Count, "steps"), *self._reading_shape), controls, columns=column_names(controls)
        )

    def observe(self, name: str, y: Any, controls: Any = None) -> Tensor:
        """Make `y` the observed site `name` of a Pyro program, under its `controls`. A pandas index is respected."""
        y, moves, timeline = self._on_grid(y, controls)
        readings = torch.atleast_1d(live_tensor(y, "y"))
        series = SeriesDistribution(self, readings.shape, moves, timeline, readings, column_names(controls))
        return pyro.sample(name, series, obs=readings)


class SeriesDistribution(TorchDistribution):
    """One event is a whole series."""

    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(
        self,
        model: Marginal,
        shape: Any,
        controls: Any,
        timeline: Timeline | None = None,
        y: Tensor | None = None,
        columns: tuple[str, ...] | None = None,
    ) -> None:
        self.columns = columns  # of the controls
        self.model, self.controls, self.timeline, self._y = model, controls, timeline, y
        super().__init__(torch.Size(), torch.Size(shape), validate_args=False)

    @property
    def support(self) -> Any:
        return constraints.independent(constraints.real, len(self.event_shape))

    def series_in(self, value: Tensor) -> tuple[torch.Size, Tensor]:
        """The batch shape of `value`, and its series along one axis. One sensor may have an axis of its own."""
        event = tuple(self.event_shape)
        for shape in (event, (*event, 1)) if len(event) == 1 else (event, event[:1]) if event[1:] == (1,) else (event,):
            if value.shape[-len(shape) :] == shape:
                return value.shape[: -len(shape)], value.double().reshape(-1, *event)
        raise InputError(f"y has shape {tuple(value.shape)}, but the distribution is of series of shape {event}")

    def log_prob(self, value: Tensor) -> Tensor:
        batch, series = self.series_in(live_tensor(value, "y"))
        return torch.stack([self.model._log_prob(each, self.controls) for each in series]).reshape(batch)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        draw: Any = (
            partial(self.model._simulate, self.event_shape[0])
            if self._y is None
            else partial(self.model._replicate, self._y)
        )
        with torch.no_grad():
            draws = [draw(self.controls) for _ in range(torch.Size(sample_shape).numel())]
        return torch.stack(draws).reshape(*sample_shape, *self.event_shape)

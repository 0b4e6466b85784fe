"""Any regression posterior as a BoTorch model. Points are `[..., q, D]`, and there are M outputs."""

from abc import abstractmethod
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from botorch.models.model import FantasizeMixin, Model
from botorch.sampling import MCSampler
from botorch.sampling.pathwise.paths import SamplePath
from botorch.sampling.pathwise.posterior_samplers import DrawMatheronPaths
from torch import Size, Tensor

from dubio.agents.optimization.surrogates.rescaling import RescaledPosterior
from dubio.core.errors import InputError, Unavailable, counted
from dubio.core.protocols import Functions


class Surrogate(FantasizeMixin, Model):
    """The base checks BoTorch's arguments. `on_first_use` is called with the first points `[N, D]` that it is given."""

    likelihood = None  # `fantasize` looks there for known noise
    num_outputs, batch_shape, gaussian = 1, Size(), False
    on_first_use: Callable[[Tensor], None] | None = None

    def __init__(self, source: RescaledPosterior, seed: int) -> None:
        super().__init__()
        self.source, self.seed, self.num_outputs = source, seed, source.outputs

    transform_inputs = Model.transform_inputs

    def __getattr__(self, name: str) -> Any:
        if name == "train_inputs":
            raise Unavailable("a posterior does not keep its training inputs; set model.train_inputs = (X,)")
        return super().__getattr__(name)

    def posterior(
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: Any = None,
    ) -> Any:
        points = self._checked(X)
        if self.on_first_use:
            self.on_first_use(points.detach().flatten(0, -2))
            self.on_first_use = None
        outputs, noise = slice(None) if output_indices is None else list(output_indices), None
        if isinstance(observation_noise, Tensor):
            noise = observation_noise.to(points)
            noise = noise[..., outputs] if noise.shape[-1:] == (self.num_outputs,) else noise
        elif observation_noise:
            noise = self._noise(points)[..., outputs]
        # An analytic acquisition casts its transform to the type of X, but results are float64 whatever that is.
        transform = posterior_transform and deepcopy(posterior_transform).to(points)
        return self._posterior(points, outputs, noise, transform)

    def _checked(self, X: Tensor) -> Tensor:
        if X.shape[-1:] != (width := self.source.width,) or X.ndim < 2:
            names = self.source.posterior.columns
            columns = counted(width, "column") + (f": {', '.join(names)}" if names else "")
            raise InputError(f"X has shape {tuple(X.shape)}, but should be [..., q, {width}], for {columns}")
        return X.to("cpu", torch.float64)

    @abstractmethod
    def _posterior(self, points: Tensor, outputs: Any, noise: Tensor | None, transform: Any) -> Any: ...

    @abstractmethod
    def _noise(self, points: Tensor) -> Tensor:
        """The variance of an observation, `[..., q, M]`."""

    @abstractmethod
    def sampler(self) -> MCSampler:
        """A small one, for the Optimizer."""

    @abstractmethod
    def believing(self, points: Tensor) -> "Surrogate":
        """As if runs at `[P, D]` had come out as predicted."""

    def draw(self, count: int, seed: int) -> Functions:
        return self.source.draw(count, seed)


@DrawMatheronPaths.register(Surrogate)
class _Paths(SamplePath):
    """A surrogate's draws, for BoTorch's pathwise sampling, in which points broadcast against the paths."""

    def __init__(self, model: Surrogate, sample_shape: Size, **_: Any) -> None:
        super().__init__()
        self._shape, self._several = sample_shape, model.num_outputs > 1
        self._functions = model.draw(sample_shape.numel(), int(torch.randint(2**62, ())))

    def set_ensemble_as_batch(self, ensemble_as_batch: bool) -> None:
        """A surrogate is one model, and no ensemble."""

    def forward(self, X: Tensor) -> Tensor:
        """`[..., n, D]` to `[..., n]`; with several outputs, `[..., 1, n, D]` to `[..., M, n]`."""
        points = X.double().squeeze(-3) if self._several and X.ndim > 2 else X.double()
        batch, (n, width) = torch.broadcast_shapes(points.shape[:-2], self._shape), points.shape[-2:]
        own = points.expand(*batch, n, width).reshape(-1, self._shape.numel(), n, width).transpose(0, 1)
        values = self._functions(own.flatten(1, 2))[0].unflatten(1, (-1, n)).transpose(0, 1).reshape(*batch, n, -1)
        return values.mT if self._several else values[..., 0]

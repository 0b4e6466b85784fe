"""A program's log density and gradient, for a sampler or an optimiser of the user's own."""

import itertools
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyro
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor

from dubio.compiler.graph import Unsupported
from dubio.core.arrays import as_tensor
from dubio.core.errors import InputError, listing, nearest, warn
from dubio.core.isolation import isolated
from dubio.core.randomness import numpy_stream
from dubio.inference.programs.density import Density
from dubio.inference.programs.program import Program
from dubio.inference.programs.sites import Message, find_sites, transform_of
from dubio.inference.programs.supports import support_of
from dubio.inference.programs.target import Target
from dubio.inference.programs.threads import check_running


class Evaluator:
    """A target as a function of tensors."""

    def __init__(self, target: Target) -> None:
        self._target = target

    @property
    def size(self) -> int:
        """The number of unconstrained coordinates."""
        return self._target.size

    @property
    def compiled(self) -> bool:
        """Whether calls run as native code."""
        return self._target.compiled

    def __call__(self, z: Any) -> tuple[Tensor, Tensor]:
        """The log density, with the Jacobian, and its gradient `[size]` at the unconstrained point `z` `[size]`."""
        if (point := self._points(z)).ndim != 1:
            raise InputError(f"z has shape {point.shape}, but this takes one point at a time: [{self.size}]")
        result = torch.tensor(self._evaluate(point))
        return result[0], result[1:]

    def _evaluate(self, point: np.ndarray) -> np.ndarray:
        check_running(self._target)
        return self._target(point)

    def _points(self, z: Any) -> np.ndarray:
        points = as_tensor(z, "z").numpy()
        if points.shape[-1:] != (self.size,):
            raise InputError(f"z has shape {points.shape}, but the density's size is {self.size}")
        return points


class LogDensity(Evaluator):
    """The unnormalised log posterior of a Pyro program, on one flat vector of unconstrained coordinates."""

    def __init__(self, program: Program, compile: bool) -> None:
        with isolated():
            super().__init__(Target(Density(program, find_sites(program)), numpy_stream(0, "check"), compile=compile))
        self._calls, self._next_check = 0, 1
        self._constrained = itertools.count()

    def constrain(self, z: Any) -> dict[str, Tensor]:
        """Every latent and deterministic site at `z` `[..., size]`.

        A summed-out site is drawn given the others, afresh at each call. The same calls give the same draws.
        """
        points = self._points(z)
        with isolated(zlib.crc32(points.tobytes(), next(self._constrained))):
            return self._target.values(points)

    def unconstrain(self, sites: Mapping[str, Any]) -> Tensor:
        """The point `[size]` at which the continuous latent `sites` have these values. Other sites are ignored."""
        density = self._target.density
        for name in sites.keys() - density.sites.latent.keys() - density.sites.deterministic.keys():
            raise InputError(f"the program has no latent site {name!r}; {nearest(str(name), density.shapes)}")
        if missing := [repr(name) for name in density.shapes if name not in sites]:
            raise InputError(f"there is no value for the site {listing(missing)}")
        with isolated(), torch.no_grad(), pyro.validation_enabled(False), _Invert(density, sites) as inverse:
            density.program()
        return torch.cat([inverse.free[name].reshape(-1) for name in density.shapes])

    def _evaluate(self, point: np.ndarray) -> np.ndarray:
        self._calls += 1
        # No run ends here, after which compiled code could be checked. So it is checked now and then on the way.
        checks = self.compiled and self._calls >= self._next_check
        if not checks and self._target.has_path_for(point):
            return self._target(point)
        with isolated():
            try:
                if checks:
                    self._next_check = 4 * self._calls
                    self._target.require_faithful(point)
                return self._target(point)
            except Unsupported as reason:
                warn(f"this density now runs eagerly, and its earlier values are in doubt, because {reason}")
                self._target = Target(self._target.density, numpy_stream(0, "check"), compile=False)
                return self._target(point)

    def __repr__(self) -> str:
        return f"LogDensity(size={self.size}, compiled={self.compiled})"


class _Invert(Messenger):
    """Takes each site's transform as the program runs, because a bound may depend on another site."""

    def __init__(self, density: Density, values: Mapping[str, Any]) -> None:
        super().__init__()
        self._density, self._values = density, values
        self.free: dict[str, Tensor] = {}

    def _pyro_sample(self, message: Message) -> None:
        if (name := message["name"]) not in self._density.shapes:
            return
        value, shape = as_tensor(self._values[name], f"the site {name!r}"), self._density.sites.latent[name].shape
        if value.shape != shape:
            raise InputError(f"the site {name!r} has shape {tuple(shape)}, but its value has {tuple(value.shape)}")
        support = support_of(message["fn"])
        self.free[name], message["value"] = transform_of(message).inv(value), value
        if not (support.check(value).all() and self.free[name].isfinite().all()):
            raise InputError(f"the value of the site {name!r} is not inside its support, {support}")


def log_density(
    program: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    compile: bool = True,
) -> LogDensity:
    """The log posterior of a Pyro program, up to a constant: `value, gradient = density(z)`.

    The coordinates are unconstrained and the Jacobian is included. Discrete sites are summed out.

    Args:
        program: The Pyro program.
        args: Its positional arguments.
        kwargs: Its keyword arguments.
        compile: False runs it in plain Pyro.
    """
    return LogDensity(Program(program, args, kwargs), compile)

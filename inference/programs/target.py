"""A density as native loops call it: compiled if that can be done with_eager_fallback, and otherwise through Python.

Either way the call maps `[point, rows]` to `[log density, gradient]`, so each sampler is written once.
"""

import ctypes
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubio.compiler import tracing
from dubio.compiler.executable import Executable, Handle
from dubio.compiler.gradient import gradient
from dubio.compiler.graph import Unsupported
from dubio.core.errors import InputError, listing, warn
from dubio.core.progress import note, progress
from dubio.inference.programs.density import Density

_CALLBACK = ctypes.CFUNCTYPE(None, *[ctypes.POINTER(ctypes.c_double)] * 4)
_DIFFERENCE = 1e-5
_START_RADII = [2.0] * 40 + [0.5, 0.1, 5.0, 10.0, 20.0] * 12


class Miscompiled(Exception):
    """The compiled density differed from the eager one where the method ended up; the run must be repeated."""


class PythonCallback(ABC):
    """A Python function from `inputs` numbers to `outputs`, which native loops call through a pointer."""

    def __init__(self, inputs: int, outputs: int) -> None:
        self._inputs, self.outputs = inputs, outputs
        self.stop = np.zeros(1, np.int64)  # native loops return once it is set
        self.failure: BaseException | None = None
        self._callback = _CALLBACK(self._called_back)

    @abstractmethod
    def __call__(self, inputs: np.ndarray) -> np.ndarray: ...

    def handle(self) -> Handle:
        return ctypes.cast(self._callback, ctypes.c_void_p).value or 0, 0, 0

    def _called_back(self, inputs: Any, outputs: Any, *_: Any) -> None:
        results = np.ctypeslib.as_array(outputs, (self.outputs,))
        try:
            results[:] = self(np.ctypeslib.as_array(inputs, (self._inputs,)))
        except BaseException as error:  # an exception cannot cross native code
            results[:], self.stop[0], self.failure = np.nan, 1, self.failure or error


class Target(PythonCallback):
    def __init__(self, density: Density, rng: np.random.Generator, *, compile: bool, gradients: bool = True) -> None:
        self.density, self.size, self.gradients = density, density.size, gradients
        self.batch = density.batching.size if density.batching else 0
        super().__init__(self.size + self.batch, 1 + self.size if gradients else 1)
        self._native: Executable | None = None
        self._native_values: Executable | None = None
        self._rng, self._finite_differences = rng, False
        # Chains over discrete sites return to the same few states.
        self._memoised = lru_cache(maxsize=2**14 if density.raw else 0)(lambda key: self._eager(np.frombuffer(key)))
        began = time.perf_counter()
        if compile:
            try:
                self._compile()
            except Unsupported as reason:
                self._native = self._native_values = None
                note(f"this program runs eagerly, which is much slower, because {reason}")
        if not self.compiled:
            self._check_eager()
        self.compile_seconds = time.perf_counter() - began

    @property
    def compiled(self) -> bool:
        return self._native is not None

    @property
    def cost(self) -> int:
        """Roughly the arithmetic of one call, as a count, so that choices based on it are repeatable."""
        return self._native.cost if self._native else 10**7

    def handle(self) -> Handle:
        return self._native.handle() if self._native else super().handle()

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        """`[log density, gradient]` at one vector of inputs."""
        return self._native(inputs[None])[0] if self._native else self._memoised(inputs.tobytes())

    def at_rows(self, points: np.ndarray) -> np.ndarray:
        return self._native(points) if self._native else np.array([self(point) for point in points])

    def values(self, points: np.ndarray) -> dict[str, Tensor]:
        """Every recorded site at `points` `[..., size]`, in float64."""
        flat, shapes = points.reshape(-1, self.size), self.density.recorded
        if self._native_values is not None:
            table = torch.from_numpy(self._native_values(flat))
        else:
            with progress("recording sites", len(flat), "draw") as bar:
                table = torch.stack([(self._eager_values(point), bar.update())[0] for point in flat])
        columns = table.split([math.prod(shape) for shape in shapes.values()], 1)
        pairs = zip(shapes.items(), columns, strict=True)
        return {name: column.reshape(points.shape[:-1] + shape) for (name, shape), column in pairs}

    def start(self, rng: np.random.Generator) -> np.ndarray:
        """A random point with a finite density and gradient."""
        for radius in _START_RADII:
            inputs = self._random_inputs(rng, radius)
            if np.isfinite(self(inputs)).all():
                return inputs[: self.size]
        raise self._no_start(inputs)

    def confirm(self, point: np.ndarray) -> None:
        """Check the compiled code, and the distributions' own constraints, at a point that the method has reached."""
        inputs = np.concatenate([point, self._random_rows(self._rng)])
        try:
            expected = self._eager(inputs, validate=not self.density.sites.fillers)
        except ValueError as error:
            warn(f"the program is not valid at the values that were found: {str(error).splitlines()[0]}")
            expected = self._eager(inputs)
        if self.compiled and not _agree(self(inputs), expected):
            raise Miscompiled

    def is_faithful(self, inputs: np.ndarray) -> bool:
        """Whether the compiled code agrees with the program here."""
        return _agree(self(inputs), self._eager(inputs))

    def _compile(self) -> None:
        density = self.density
        if density.summed_out:
            raise Unsupported(f"its discrete sites ({listing(density.summed_out)}) are enumerated")

        def outputs(point: Tensor, rows: Tensor) -> list[Tensor]:
            run = density.run(point, rows if self.batch else None)
            return [run.log_density, *(() if self.batch else (run.values[name] for name in density.recorded))]

        probes = [self._random_inputs(self._rng, radius) for radius in (0.5, 2.0)]
        try:
            (point, _), (log_density, *values) = tracing.trace(outputs, self._split(probes[0]))
            self._native = Executable([log_density, *([gradient(log_density, point)] if self.gradients else [])])
            self._native_values = Executable(values) if values else None
        except (Unsupported, InputError):
            raise
        except Exception as error:
            # If the fault is the program's own, the eager path raises it again.
            raise Unsupported(f"tracing it failed ({type(error).__name__}: {error})".splitlines()[0]) from error
        recorded = self._native_values(probes[1][None])[0] if self._native_values else None
        if not self.is_faithful(probes[1]) or (
            recorded is not None and density.sites.deterministic and not _close(recorded, self._eager_values(probes[1]))
        ):
            raise Unsupported("its compiled form disagrees with it, so it must read parameters outside torch")

    def _split(self, inputs: np.ndarray) -> tuple[Tensor, Tensor]:
        return torch.tensor(inputs[: self.size]), torch.tensor(inputs[self.size :]).long()

    def _random_rows(self, rng: np.random.Generator) -> np.ndarray:
        return rng.integers(self.density.batching.rows, size=self.batch) if self.density.batching else np.zeros(0)

    def _random_inputs(self, rng: np.random.Generator, radius: float) -> np.ndarray:
        point = rng.uniform(-radius, radius, self.size)
        if self.density.raw:
            self.density.draw_raw(point)
        return np.concatenate([point, self._random_rows(rng)])

    def _eager(self, inputs: np.ndarray, *, validate: bool = False) -> np.ndarray:
        result = self._through_torch(inputs, self.gradients and not self._finite_differences, validate)
        if self._finite_differences and np.isfinite(result[0]):
            result[1:] = [
                self._directional_derivative(inputs, direction) for direction in np.eye(self.size, len(inputs))
            ]
        return result

    def _through_torch(self, inputs: np.ndarray, autograd: bool, validate: bool = False) -> np.ndarray:
        (point, rows), result = self._split(inputs), np.zeros(self.outputs)
        try:
            with torch.set_grad_enabled(autograd):
                run = self.density.run(point.requires_grad_(autograd), rows if self.batch else None, validate=validate)
                log_density = run.log_density
        except torch.linalg.LinAlgError:
            return result * np.nan
        result[0] = log_density.item()
        if autograd and log_density.requires_grad:
            result[1:] = torch.autograd.grad(log_density, point)[0].numpy()
        return result

    def _directional_derivative(self, inputs: np.ndarray, direction: np.ndarray) -> float:
        step = _DIFFERENCE * max(1.0, np.abs(inputs * direction).max())
        ahead, behind = (self._through_torch(inputs + sign * step * direction, False)[0] for sign in (1, -1))
        return float(ahead - behind) / (2 * step)

    def _eager_values(self, point: np.ndarray) -> Tensor:
        values = self.density.values(torch.tensor(point))
        return torch.cat([values[name].double().reshape(-1) for name in self.density.recorded])

    def _check_eager(self) -> None:
        inputs = np.concatenate([self.start(self._rng), self._random_rows(self._rng)])
        if not _agree(result := self._eager(inputs), self._eager(inputs)):
            raise InputError(
                "the program gives different densities at the same values; draw its random numbers with pyro.sample, "
                "subsample with pyro.plate, and do not change its arguments in place"
            )
        if not self.gradients:
            return
        # A parameter that passes through math, NumPy or torch.tensor([...]) loses its gradient without any error.
        direction = np.concatenate([self._rng.uniform(-1, 1, self.size), np.zeros(self.batch)])
        parts = result[1:] * direction[: self.size]
        allowed = 1e-3 * np.abs(parts).sum() + 1e-8 * (1 + abs(result[0]))
        if np.inf > abs(parts.sum() - self._directional_derivative(inputs, direction)) > allowed:
            self._finite_differences = True
            note("autograd misses a part of this program's gradient, so that is found by finite differences")

    def _no_start(self, inputs: np.ndarray) -> InputError:
        problem = f"none of {len(_START_RADII)} random starts gives the program a finite density"
        try:
            terms = self.density.run(self._split(inputs)[0]).terms
        except torch.linalg.LinAlgError as error:
            return InputError(f"{problem}: {error}")
        if infinite := [repr(name) for name, term in terms.items() if not term.isfinite()]:
            return InputError(f"{problem}: look at the data and the parameters of the site {listing(infinite)}")
        advice = "a blank input does this even in a masked row, as does a NaN in the unused side of torch.where"
        names = np.array(self.density.coordinate_names())[~np.isfinite(self(inputs)[1:])]
        return InputError(f"{problem} and gradient: the gradient fails for {listing(names.tolist())}; {advice}")


def _close(actual: np.ndarray, expected: Any, tolerance: float = 1e-5) -> bool:
    """Loose enough for the rounding of an ill-conditioned factorisation, and far below any real difference."""
    expected = np.asarray(expected)
    floor = tolerance * (1 + 0.01 * np.abs(expected[np.isfinite(expected)]).max(initial=0))
    return bool(np.allclose(actual, expected, rtol=tolerance, atol=floor, equal_nan=True))


def _agree(actual: np.ndarray, expected: np.ndarray) -> bool:
    if not np.isfinite(expected[0]):
        return not np.isfinite(actual[0])
    defined = np.isfinite(expected)
    return _close(actual[:1], expected[:1], 1e-7) and _close(actual[defined][1:], expected[defined][1:])


def with_eager_fallback(run: Callable[[bool], Any], compile: bool) -> Any:
    """`run(compile)`, repeated eagerly if the compiled density turns out to be wrong where the posterior lies."""
    try:
        return run(compile)
    except Miscompiled:
        note("this program runs again eagerly, because its compiled form disagrees with it at the posterior")
        return run(False)

"""A density as native loops call it: compiled if that can be done faithfully, and otherwise through Python.

Either way the call maps `[point, rows]` to `[log density, gradient]`, so each sampler is written once.
"""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubio.compiler import tracing
from dubio.compiler.codegen.executable import Handle
from dubio.compiler.gradient import gradient
from dubio.compiler.graph import Unsupported
from dubio.compiler.paths import Path, Paths
from dubio.core.errors import InputError
from dubio.core.progress import note, progress, waiting
from dubio.core.randomness import thinned
from dubio.inference.programs import refits
from dubio.inference.programs.callback import PythonCallback
from dubio.inference.programs.deferred import DeferredSites
from dubio.inference.programs.density import Density
from dubio.inference.programs.eager import EagerDensity, agree, close
from dubio.inference.programs.layout import Layout
from dubio.inference.programs.random_start import RADII, random_start

_CHECKED_DRAWS, _MANY_SITES = 4, 200  # with more sites a run in Python is slow, and half as many draws are checked
_NEAR_OVERFLOW, _NUDGE = 1e100, 1e-14
_PROBE_SHRINKAGE = (1e-2, 1e-5, 1e-9)
_FAR_OUT, _UNDERFLOW = -1e100, -700.0  # log densities
_BLOCK = 2**20  # values recorded at a time, which bounds the memory besides the result
_DENSITY, _SITES = range(2)  # the groups of a path's outputs


class Target(PythonCallback):
    """Any call may raise `Unsupported`, if it meets a branch that cannot be compiled. The run must then be repeated."""

    def __init__(self, density: Density, rng: np.random.Generator, *, compile: bool, gradients: bool = True) -> None:
        density.require_coordinates()
        self.density, self.size, self.gradients = density, density.size, gradients
        self.batch = density.batching.size if density.batching else 0
        super().__init__(self.size + self.batch, 1 + self.size if gradients else 1)
        self._rng, self._eager = rng, EagerDensity(density, gradients)
        self._native: Paths | None = None
        self._native_draws: Paths | None = None  # every site, where discrete ones have to be drawn
        self._draws_compile = bool(density.summed_out)
        # Chains over discrete sites return to the same few states.
        self._memoised = lru_cache(maxsize=2**14 if density.raw else 0)(lambda key: self._eager(np.frombuffer(key)))
        self.compile_seconds = 0.0
        self.problems: dict[str, str] = {}  # by their kind, so that each is told once
        with self._compiling():
            if compile:
                try:
                    self._compile()
                except Unsupported as reason:
                    self._native = None
                    note(f"this program runs eagerly, which is much slower, because {reason}")
            if not self.compiled:
                self._eager.check(np.concatenate([self.start(rng), self._random_rows(rng)]), rng)

    @property
    def compiled(self) -> bool:
        return self._native is not None

    @property
    def _reference(self) -> EagerDensity:
        """A check through autograd would need every step of a long scan in Python."""
        return EagerDensity(self.density, False) if self.density.program.scans.ran_natively else self._eager

    def has_path_for(self, inputs: np.ndarray) -> bool:
        """Whether a call there needs no run of the program."""
        return self._native is not None and self._native.covers(inputs)

    @property
    def cost(self) -> int:
        """Roughly the arithmetic of one call, as a count, so that choices based on it are repeatable."""
        return self._native.first.group(_DENSITY).cost if self._native else 10**7

    def handle(self) -> Handle:
        return self._native.handle(super().handle()) if self._native else super().handle()

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        """`[log density, gradient]` at one vector of inputs."""
        return self.at_rows(inputs[None])[0] if self._native else self._plain(inputs)

    def at_rows(self, points: np.ndarray) -> np.ndarray:
        return (
            self._native(points, _DENSITY, self._plain) if self._native else np.array([self(point) for point in points])
        )

    def values(self, points: np.ndarray) -> dict[str, Tensor]:
        """Every recorded site at `points` `[..., size]`, in float64."""
        flat, layout = points.reshape(-1, self.size), Layout(self.density.recorded)
        table, block = np.empty((len(flat), layout.size)), max(1, _BLOCK // layout.size if self.compiled else len(flat))
        for start in range(0, len(flat), block):
            table[start : start + block] = self._site_table(self._with_uniforms(flat[start : start + block]))
        return layout.split(torch.from_numpy(table).reshape(*points.shape[:-1], layout.size))

    def draws(self, points: np.ndarray, *, gradient: bool) -> Mapping[str, Tensor]:
        """`values`, confirmed. Many summed-out sites can cost more to draw than the sampling did, so they wait."""
        flat = points.reshape(-1, self.size)
        self.confirm(flat, gradient=gradient)
        if (
            not (self._native and self._native_draws and self._draws_compile)
            or len(flat) * self.density.discrete_size < _BLOCK
        ):
            return self.values(points)
        shapes = {name: self.density.recorded[name] for name in self.density.shapes}

        def plain(row: np.ndarray) -> np.ndarray:
            return np.concatenate([self.values(row)[name].numpy().ravel() for name in shapes])

        known = Layout(shapes).split(
            torch.from_numpy(self._native(flat, _SITES, plain)).reshape(*points.shape[:-1], -1)
        )
        return DeferredSites(self.density.recorded, known, partial(self.values, points))

    def start(self, rng: np.random.Generator) -> np.ndarray:
        """A random point with a finite density and gradient."""
        inputs, found = random_start(self, partial(self._random_inputs, rng))
        if found:
            return inputs[: self.size]
        problem = f"none of {len(RADII)} random starts gives the program a finite density"
        raise InputError(problem + self._eager.why_not_finite(inputs))

    def confirm(self, points: np.ndarray, *, gradient: bool = True) -> None:
        """Check the compiled code, and the distributions' own constraints, at a few of a method's points."""
        flat = points.reshape(-1, self.size)
        is_long = len(self.density.sites.latent) + len(self.density.sites.observed) > _MANY_SITES
        *others, last = flat[thinned(len(flat), _CHECKED_DRAWS // (1 + is_long)).numpy()]
        inputs = np.concatenate([last, self._random_rows(self._rng)])
        reference = self._reference if gradient else EagerDensity(self.density, False)
        try:
            expected = reference(inputs, validate=not self.density.sites.fillers)
        except ValueError as error:
            reason = str(error).partition(", but found")[0].splitlines()[0][:300]
            # Some values of a summed-out site may well rule out an observation.
            if not (self.density.summed_out and reason.startswith("Expected value")):
                self.problems["invalid"] = f"the program is not valid at the values that were found: {reason}"
            expected = reference(inputs)
        if self.compiled:
            self.require_faithful(inputs, expected)
        for problem in self.density.mask_problems(np.stack([last, others[0] if others else last + 0.1])):
            self.problems["mask"] = problem
        if self.density.summed_out or (self.compiled and not self.batch):
            for point in others or [last]:
                self._confirm_sites(self._with_uniforms(point))

    def require_faithful(self, inputs: np.ndarray, expected: np.ndarray | None = None) -> None:
        expected = self._reference(inputs) if expected is None else expected
        found = self(inputs)[: len(expected)]
        if agree(found, expected) or np.abs(expected[np.isfinite(expected)]).max(initial=0) > _NEAR_OVERFLOW:
            return
        nudged = np.r_[inputs[: self.size] * (1 + _NUDGE), inputs[self.size :]]
        if not self.density.raw and not agree(self(nudged)[: len(found)], found):
            return  # as in a chaotic recursion, rounding decides here
        if not agree(found[:1], expected[:1]):
            raise Unsupported(f"its compiled density disagrees with it ({found[0]:.9g} for {expected[0]:.9g})")
        raise Unsupported("its compiled gradient disagrees with torch's, which detach() or a kink can cause")

    def _confirm_sites(self, inputs: np.ndarray) -> None:
        plain = self._eager.recorded(inputs[0], checked=True)
        if self.compiled:
            self.require_faithful(inputs[0, : self.size], np.array([plain.log_density.item()]))
            found, start = self._site_table(inputs)[0], 0
            for name in self.density.recorded:
                expected = plain.values[name].double().numpy().reshape(-1)
                if not close(found[start : (start := start + len(expected))], expected):
                    raise Unsupported(f"its compiled form disagrees with it about the site {name!r}")

    @contextmanager
    def _compiling(self) -> Iterator[None]:
        began = time.perf_counter()
        with waiting("compiling the program"):
            yield
        self.compile_seconds += time.perf_counter() - began

    def _compile(self) -> None:
        example, probe = (self._random_inputs(self._rng, radius) for radius in (0.5, 2.0))

        def adopt(path: Path) -> None:
            self._native = Paths(path, self._discover)
            self.require_faithful(*self._telling_probe(probe))

        refits.reuse(self.density, self.gradients, lambda: self._trace(example), adopt)

    def _telling_probe(self, probe: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The probe and its eager result, moved inwards from where an exponential overflows or underflows."""
        expected = self._reference(probe)
        for factor in _PROBE_SHRINKAGE:
            if expected[0] > _FAR_OUT or self(probe)[0] > _UNDERFLOW:
                break
            # A copy, so that later random numbers do not depend on whether an earlier trace was tried first.
            nearer, found = random_start(self, partial(self._random_inputs, deepcopy(self._rng)), factor)
            if found:
                probe, expected = nearer, self._reference(nearer)
        return probe, expected

    def _trace(self, inputs: np.ndarray) -> Path:
        density = self.density

        def outputs(point: Tensor, rows: Tensor) -> list[Tensor]:
            run = density.run(point, rows)
            names = () if self.batch else density.recorded if self._traces_sites else density.shapes
            return [run.log_density, *(run.values[name] for name in names)]

        point, rows = self._eager.split(inputs)
        limits = {1: density.batching.rows} if density.batching else {}
        (source, _), (log_density, *values), guard = traced(outputs, (point, rows.long()), limits)
        return Path(guard, [log_density, *([gradient(log_density, source)] if self.gradients else [])], values)

    def _discover(self, inputs: np.ndarray) -> Path | None:
        return self._trace(inputs) if np.isfinite(self._reference(inputs)[0]) else None

    @property
    def _traces_sites(self) -> bool:
        """Whether the sites come from the density's own trace."""
        return not self.batch and not self.density.summed_out

    def _trace_draws(self, inputs: np.ndarray) -> Path:
        def outputs(point: Tensor, uniforms: Tensor) -> list[Tensor]:
            values = self.density.record(point, uniforms).values
            return [values[name] for name in self.density.recorded]

        _, values, guard = traced(outputs, self._eager.split(inputs), {})
        return Path(guard, [], values)

    def _adopt_draws(self, path: Path) -> None:
        self._native_draws = Paths(path, self._trace_draws)
        (path.guarded if path.has_guard else path.group)(_SITES)

    def _site_table(self, inputs: np.ndarray) -> np.ndarray:
        def plain(row: np.ndarray) -> np.ndarray:
            return self._eager.flat(self._eager.recorded(row))

        if self._native and self._traces_sites:
            return self._native(inputs, _SITES, plain)
        if self._native and self._draws_compile:
            try:
                if self._native_draws is None:
                    with self._compiling():
                        refits.reuse(self.density, "draws", lambda: self._trace_draws(inputs[0]), self._adopt_draws)
                assert self._native_draws is not None
                return self._native_draws(inputs, _SITES, plain)
            except Unsupported as reason:
                self._draws_compile = False
                note(f"this program's sites are recorded eagerly, because {reason}")
        with progress("recording sites", len(inputs), "draw") as bar:
            return np.stack([(plain(row), bar.update())[0] for row in inputs])

    def _plain(self, inputs: np.ndarray) -> np.ndarray:
        return self._memoised(np.ascontiguousarray(inputs, np.float64).tobytes())

    def _with_uniforms(self, points: np.ndarray) -> np.ndarray:
        flat = points.reshape(-1, self.size)
        if not self.density.discrete_size:
            return flat
        uniforms = np.random.default_rng(int(torch.randint(2**62, ()))).random((len(flat), self.density.discrete_size))
        return np.concatenate([flat, uniforms], 1)

    def _random_rows(self, rng: np.random.Generator) -> np.ndarray:
        return rng.integers(self.density.batching.rows, size=self.batch) if self.density.batching else np.zeros(0)

    def _random_inputs(self, rng: np.random.Generator, radius: float) -> np.ndarray:
        point = rng.uniform(-radius, radius, self.size)
        if self.density.raw:
            self.density.draw_raw(point)
        return np.concatenate([point, self._random_rows(rng)])


def traced(function: Callable[..., Any], examples: Any, limits: dict[int, int]) -> tracing.Traced:
    try:
        return tracing.trace(function, examples, limits)
    except (Unsupported, InputError):
        raise
    except Exception as error:
        # If the fault is the program's own, the eager path raises it again.
        raise Unsupported(f"tracing it failed ({type(error).__name__}: {error})".splitlines()[0]) from error


def with_eager_fallback(run: Callable[[bool], Any], compile: bool) -> Any:
    """`run(compile)`, repeated eagerly if the compiled density turns out to be unfit where the posterior lies."""
    try:
        return run(compile)
    except Unsupported as reason:
        refits.KEPT.clear()
        note(f"this program runs again eagerly, which is much slower, because {reason}")
        return run(False)

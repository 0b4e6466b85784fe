"""A nonlinear model's parameters, by maximising the likelihood that its Gaussian filter gives."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubio.compiler.codegen.executable import Executable
from dubio.compiler.gradient import gradient
from dubio.compiler.graph import Unsupported
from dubio.core.errors import InputError, counted, nearest, warn
from dubio.core.isolation import in_float64
from dubio.core.progress import note, progress, waiting
from dubio.core.randomness import numpy_stream
from dubio.inference.programs.layout import Layout
from dubio.inference.programs.precision import Float64Mode
from dubio.inference.programs.target import traced
from dubio.inference.state_space.fits import StateSpaceFit, fitter
from dubio.inference.state_space.nonlinear.gaussian import run
from dubio.inference.state_space.nonlinear.inputs import gathered, moves_of, readings, require_state_space
from dubio.inference.state_space.nonlinear.likelihood import filtered, log_prob, rule_of
from dubio.inference.state_space.parameters import Parameterisation, _covariance, _free, named_parameters
from dubio.inference.state_space.search import best_of
from dubio.models.state_space import StateSpace

_NOISES = ("transition_cov", "observation_cov")
_MOST_STARTS = 6


@fitter.register(StateSpace)
def _fit(
    first: StateSpace, y: Any, controls: Any, *, build: Any, learn: Any, bounds: Any, starts: int | None, seed: int
) -> StateSpaceFit:
    rows, moves, _ = first._on_grid(y, controls)
    rows = readings(rows)
    parameters = named_parameters(build, learn, bounds) if build else _own_arrays(first, rows, moves, learn, bounds)
    if (count := int(np.isfinite(rows).sum())) < len(parameters.start):
        raise InputError(
            f"there are {counted(len(parameters.start), 'number')} to learn from only {counted(count, 'reading')}; "
            "add observations, or learn less"
        )
    with in_float64(), progress("fitting", None, "evaluation") as bar:
        likelihood = _Likelihood(parameters, rows, moves, bar)
        points = _starting_points(likelihood, parameters, starts or _MOST_STARTS, numpy_stream(seed, "starts"))
        best = best_of(likelihood, points, parameters.logarithmic, starts or 2)
        model = likelihood.model(flat := likelihood.flat(best.point))
    if not best.converged:
        warn("the likelihood was still rising when the search stopped; try other starting values, or learn less")
    # The filter also checks its errors against their covariances, which a poor local maximum fails.
    return StateSpaceFit(
        model, likelihood.layout.split(flat), run(model, rule_of(model), y, controls, smoothed=False).log_likelihood
    )


def _own_arrays(model: StateSpace, y: np.ndarray, controls: Any, learn: Any, bounds: Any) -> Parameterisation:
    if bounds is not None or isinstance(learn, Mapping):
        raise InputError("starting values and bounds go with a function that builds the model; give learn= as names")
    absent = [name for name in _NOISES if getattr(model, name) is None]
    names = (absent or _NOISES) if learn is None else [*absent, *([learn] if isinstance(learn, str) else learn)]
    observation = gathered(model, y, moves_of(controls, len(y) - 1, spare=1))[0].observation
    changes = (
        observation.wrapped(torch.from_numpy(np.diff(y, axis=0))).square().nanmedian(0).values if len(y) > 1 else y[0]
    )
    sensors, states = (
        np.where(each > 0, each, 1.0) for each in (np.asarray(changes), model.initial_cov.numpy().diagonal())
    )
    blocks = {}
    for name in names:
        if name not in (*_NOISES, "initial_mean"):
            raise InputError(
                f"{name!r} cannot be learned; {nearest(str(name), (*_NOISES, 'initial_mean'))}. For what is inside the "
                "functions, give a function that builds the model, and learn={name: starting value}"
            )
        given, typical = getattr(model, name), sensors if name == "observation_cov" else states / 100
        if name == "initial_mean":
            blocks[name] = _free(given.numpy(), np.sqrt(states))
        elif given is not None and given.ndim == 3:
            raise InputError(f"{name} varies in time; to learn it, give a function that builds the model")
        else:
            start = np.diag(typical) if given is None else given.numpy() * (1 if given.ndim else np.eye(len(typical)))
            blocks[name] = _covariance(start, name)
    if not any(len(block.start) for block in blocks.values()):
        raise InputError("there is nothing to learn: name an array in learn=, or start a variance above zero")
    return Parameterisation(partial(replace, model), blocks)  # type: ignore[arg-type]


class _Likelihood:
    """The objective of the search. The whole filter is compiled with its gradient in the parameters' values."""

    def __init__(self, parameters: Parameterisation, y: np.ndarray, controls: Any, bar: Any) -> None:
        self._parameters, self._y, self._controls, self._bar = parameters, y, controls, bar
        self.layout = Layout({name: np.shape(value) for name, value in parameters.values(parameters.start).items()})
        start, self._native = self.flat(parameters.start), None
        expected = filtered(self.model(start), y, controls).log_likelihood  # which names any fault of the model's
        try:
            with waiting("compiling the likelihood"):
                self._native = self._compiled(start)
            self._check(parameters.start, expected)
        except Unsupported as reason:
            self._native = None
            note(f"this likelihood's gradient is found by finite differences, which is much slower, because {reason}")

    def flat(self, point: np.ndarray) -> Tensor:
        return torch.from_numpy(np.concatenate([np.ravel(each) for each in self._parameters.values(point).values()]))

    def model(self, flat: Tensor) -> Any:
        with Float64Mode():
            return self._parameters.build(**{name: each.clone() for name, each in self.layout.split(flat).items()})

    def _compiled(self, start: Tensor) -> Executable:
        y = torch.from_numpy(self._y)
        (flat,), (value,), guard = traced(lambda flat: [log_prob(self.model(flat), y, self._controls)], [start], {})
        if guard is not None:
            raise Unsupported("it branches on its parameters, or looks up values by them")
        return Executable([value, gradient(value, flat)])

    def _check(self, point: np.ndarray, expected: float) -> None:
        if not math.isclose(found := self.value(point), expected, rel_tol=1e-6, abs_tol=1e-6):
            raise Unsupported(f"its compiled form disagrees with it ({found:.9g} for {expected:.9g})")
        if not np.isfinite(self(point)[1]).all():
            raise Unsupported("its gradient is not finite at the starting values")

    def value(self, point: np.ndarray) -> float:
        """Minus infinity where there is no valid model."""
        try:
            if self._native:
                return float(
                    np.nan_to_num(self._native(self.flat(point).numpy()[None])[0, 0], nan=-math.inf, neginf=-math.inf)
                )
            return filtered(require_state_space(self.model(self.flat(point))), self._y, self._controls).log_likelihood
        except (InputError, np.linalg.LinAlgError):
            return -math.inf

    def __call__(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        self._bar.update()
        sizes = np.where(self._parameters.logarithmic, 1e-5, 1e-5 * np.maximum(np.abs(point), 0.01))
        if self._native is None:
            rises = [self.value(point + step) - self.value(point - step) for step in np.diag(sizes)]
            value = self.value(point)
        else:  # only the smooth map from the search's coordinates to the values is differenced
            value, *slopes = self._native(self.flat(point).numpy()[None])[0]
            rises = [(self.flat(point + step) - self.flat(point - step)).numpy() @ slopes for step in np.diag(sizes)]
        return (value if np.isfinite(rises).all() else math.nan), np.array(rises) / (2 * sizes)


def _starting_points(
    likelihood: _Likelihood, parameters: Parameterisation, count: int, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """The given one, and the best that has other sizes of noise, as the given ones may be in quite the wrong units."""
    yield (point := parameters.start)
    owners = np.repeat(list(parameters.blocks), [len(block.start) for block in parameters.blocks.values()])
    logs = [parameters.logarithmic & (owners == name) for name in parameters.blocks]
    for chosen in filter(np.any, [parameters.logarithmic, *logs]):
        point = max((point + shift * chosen for shift in sorted(range(-30, 31, 3), key=abs)), key=likelihood.value)
    for number in range(1, count):
        is_new = number == 1 and not np.array_equal(point, parameters.start)
        yield point + (not is_new) * rng.normal(size=len(point)) * np.where(parameters.logarithmic, 1.5, 0.3)

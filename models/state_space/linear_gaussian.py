"""The linear Gaussian state-space model."""

import math
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from dubio.core.arrays import as_rows, require_finite, warn_if_shuffled
from dubio.core.distributions.covariances import lyapunov, triangular_root
from dubio.core.errors import InputError, counted
from dubio.core.settings import Count, checked
from dubio.core.storage import Saveable
from dubio.models.state_space.marginal import (
    Marginal,
    is_live,
    is_traced,
    live_tensor,
    may_be_sampled,
    refuse_tracing,
)
from dubio.models.state_space.shapes import (
    AXES,
    OBSERVATION_AXES,
    TRANSITION_AXES,
    as_array,
    checked_values,
    shaped,
    sizes_of,
)
from dubio.models.state_space.timeline import Timeline, by_position, on_grid

CHECKING = ContextVar("whether a new model's values are checked", default=True)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class LinearGaussian(Saveable, Marginal, kind="linear_gaussian"):
    """N hidden states, M sensors and U controls, at steps t = 0, 1, ...

        x[0]     ~ N(initial_mean, initial_cov)
        y[t]     = observation[t] @ x[t] + observation_offset[t] + N(0, observation_cov[t])
        x[t + 1] = transition[t] @ x[t] + transition_offset[t] + control[t] @ controls[t] + N(0, transition_cov[t])

    So slot t of the transition, and row t of the controls, lead from step t to step t + 1. An array varies in time if
    it has an extra first axis. A number stands for that multiple of the identity, and a flat covariance for a diagonal.
    Covariances may be singular. Arrays can be read back as tensors. Inside a Pyro program they may be made of sampled
    values, and `observe` then makes the model a term of that program.

    Args:
        transition: `[N, N]`.
        observation: `[M, N]`.
        transition_cov: `[N, N]`. None leaves it for `inference.maximum_likelihood` to learn.
        observation_cov: `[M, M]`. None leaves it to be learned too.
        initial_mean: `[N]`. None is zero, or the stationary mean.
        initial_cov: `[N, N]`. A variance of `math.inf` is an exact diffuse start for that state, and None is that for
            all. "stationary" is the distribution that a stable transition converges to.
        control: `[N, U]`. With None there are no controls.
        transition_offset: `[N]`. None is zero.
        observation_offset: `[M]`. None is zero.
    """

    transition: Any
    observation: Any
    transition_cov: Any = None
    observation_cov: Any = None
    initial_mean: Any = None
    initial_cov: Any = None
    control: Any = None
    transition_offset: Any = None
    observation_offset: Any = None

    if TYPE_CHECKING:
        _live: ClassVar[dict[str, Tensor]]  # the arrays through which gradients flow
        _fault: ClassVar[str]  # what is wrong with a value that a sampler may have proposed

    def __post_init__(self) -> None:
        stationary = isinstance(self.initial_cov, str)
        if stationary and self.initial_cov != "stationary":
            raise InputError(f'initial_cov cannot be {self.initial_cov!r}: give a matrix, math.inf or "stationary"')
        if self.initial_cov is None and self.initial_mean is not None:
            raise InputError("initial_mean needs an initial_cov: without one the start is diffuse, and ignores it")
        given = {name: getattr(self, name) for name in (*AXES, "initial_mean")}
        given["initial_cov"] = None if stationary else math.inf if self.initial_cov is None else self.initial_cov
        arrays = {
            name: live_tensor(value, name) if is_live(value) else as_array(value, name)
            for name, value in given.items()
            if value is not None or name in ("transition", "observation")
        }
        sizes, live, fault = sizes_of(arrays), {}, ""
        for name, values in arrays.items():
            values = shaped(name, values, sizes)
            if isinstance(values, Tensor):
                live[name] = values
                values = values if is_traced(values) else values.numpy(force=True).copy()
            if not isinstance(values, Tensor):
                try:
                    values = checked_values(name, values) if CHECKING.get() else values
                except InputError as error:
                    if not may_be_sampled(given[name]):
                        raise
                    fault = str(error)
                values = torch.from_numpy(values)
            object.__setattr__(self, name, values)
        vars(self).update(_live=live, _fault=fault)
        if (
            stationary
            and self.transition_cov is not None
            and CHECKING.get()
            and not may_be_sampled(given["transition"])
            and not (live or fault)
        ):
            self._start()  # so that an unstable transition is refused now

    def _with(self, **arrays: np.ndarray) -> "LinearGaussian":
        """A copy with other arrays, which are trusted to be of full shape and valid."""
        changed = object.__new__(type(self))
        vars(changed).update(vars(self))
        vars(changed).update({name: torch.from_numpy(values) for name, values in arrays.items()}, _live={})
        return changed

    @property
    def _states(self) -> int:
        return self.transition.shape[-1]

    @property
    def _sensors(self) -> int:
        return self.observation.shape[-2]

    def _varies(self, name: str) -> bool:
        return (values := getattr(self, name)) is not None and values.ndim > len(AXES[name])

    def _slots(self, name: str, start: int, stop: int) -> np.ndarray:
        """The array's slots from `start` up to `stop`; just one if it is constant."""
        if (values := getattr(self, name)) is None:
            return np.zeros((1, self._sensors if name in OBSERVATION_AXES else self._states))
        return values.numpy()[start:stop] if self._varies(name) else values.numpy()[None]

    def _require_steps(self, steps: int) -> None:
        """That the model is fully known up to step `steps - 1`."""
        if self._fault:
            raise InputError(self._fault)
        for name in ("transition_cov", "observation_cov"):
            if getattr(self, name) is None:
                raise InputError(f"the model has no {name}; give one, or learn it with inference.maximum_likelihood")
        for name in filter(self._varies, AXES):
            if (slots := len(getattr(self, name))) < (needed := steps - (name in TRANSITION_AXES)):
                raise InputError(f"{name} varies over {counted(slots, 'slot')}, but {steps} steps need {needed}")

    def _start(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The first state's mean `[N]`, a root `[N, N]` of its finite covariance, and which states are diffuse."""
        mean, covariance = np.zeros(self._states), self.initial_cov
        if isinstance(covariance, str):
            matrix, noise, offset = (self._slots(name, 0, 1)[0] for name in list(TRANSITION_AXES)[:3])
            if (radius := np.abs(np.linalg.eigvals(matrix)).max()) > 1 - 1e-12:
                raise InputError(f"there is no stationary law: transition has an eigenvalue of size {radius:.6g}")
            mean = np.linalg.solve(np.eye(len(matrix)) - matrix, offset)
            covariance = lyapunov(matrix, noise)
        covariance = np.asarray(covariance)
        mean = mean if self.initial_mean is None else self.initial_mean.numpy()
        return mean, triangular_root(np.nan_to_num(covariance, posinf=0.0)), np.isinf(covariance.diagonal())

    def _on_grid(self, y: Any, controls: Any) -> tuple[Any, Any, Timeline | None]:
        if not (varying := set(filter(self._varies, AXES))):
            return on_grid(y, controls)
        warn_if_shuffled(y, controls, "y and controls")
        return y, controls, by_position(y, uneven_allowed=bool(varying & {"transition", "transition_cov"}))

    def _observations(self, y: Any) -> np.ndarray:
        """`[T, M]`, with NaN where a reading is missing."""
        values = np.atleast_1d(as_array(y, "y"))
        rows = values[:, None] if values.ndim == 1 else values
        if rows.ndim != 2 or rows.shape[1] != self._sensors or not len(rows):
            raise InputError(
                f"y has shape {tuple(values.shape)}, but it should be [steps, {self._sensors}], with at least one step"
            )
        if np.isinf(rows).any():
            require_finite(
                torch.from_numpy(rows), "y", blanks_allowed=True, advice=", or mark them as missing with NaN"
            )
        return rows

    def _controls(self, controls: Any, moves: int, spare: int = 0) -> np.ndarray | None:
        """`[moves, U]`, from as many rows, or from up to `spare` more that are left out."""
        if self.control is None:
            if controls is not None:
                raise InputError("controls were given, but the model has no control matrix; add control= to it")
            return None
        width = self.control.shape[-1]
        if controls is None and moves:
            raise InputError("the model has a control matrix, so it needs controls; give zeros if there were none")
        rows = np.zeros((0, width)) if controls is None else as_rows(controls, "controls").numpy()
        if rows.shape[1] != width or not moves <= len(rows) <= moves + spare:
            raise InputError(
                f"controls has shape {rows.shape}, but it should be {(moves, width)}: one row for each move"
            )
        return rows[:moves]

    def _drifts(self, controls: np.ndarray | None, start: int, stop: int) -> np.ndarray:
        """What the offset and the `controls` add to the state in these slots: `[stop - start or 1, N]`."""
        offset = self._slots("transition_offset", start, stop)
        if controls is None:
            return offset
        return offset + np.einsum("...nu,...u->...n", self._slots("control", start, stop), controls)

    @property
    def _reading_shape(self) -> tuple[int, ...]:
        return () if self._sensors == 1 else (self._sensors,)

    def _log_prob(self, y: Tensor, controls: Any) -> Tensor:
        from dubio.models.state_space import score  # it loads Numba

        if not is_traced(y):
            self._observations(y)
        if self._fault:
            return sum(
                (0 * values.nan_to_num(0, 0, 0).sum() for values in self._live.values()), y.new_tensor(-math.inf)
            )
        self._require_steps(steps := len(y))

        def slots(name: str) -> Tensor:
            if (values := self._live.get(name, getattr(self, name))) is None:
                return torch.from_numpy(self._slots(name, 0, 1))
            values = values[: max(steps - (name in TRANSITION_AXES), 1)] if self._varies(name) else values[None]
            return (values + values.mT) / 2 if name in self._live and name.endswith("cov") else values

        transition, noise, drift = map(slots, ("transition", "transition_cov", "transition_offset"))
        mean, covariance = (self._live.get(name, getattr(self, name)) for name in ("initial_mean", "initial_cov"))
        if isinstance(covariance, str):
            covariance = score.stationary_covariance(transition[0], noise[0])
            if mean is None and self.transition_offset is not None:
                mean = torch.linalg.solve(torch.eye(self._states, dtype=y.dtype) - transition[0], drift[0])
            diffuse = y.new_zeros(self._states)
        else:
            flat = covariance == math.inf
            covariance, diffuse = torch.where(flat, 0.0, covariance), flat.diagonal().double()
        if is_live(controls):
            rows = live_tensor(controls, "controls")
            self._controls(np.zeros(tuple(rows.shape)), steps - 1, spare=1)
            moves: Any = rows.reshape(len(rows), -1)[: steps - 1]
        else:
            moves = self._controls(controls, steps - 1, spare=1)
        if moves is not None and steps > 1:
            drift = drift + (slots("control") * torch.as_tensor(moves)[:, None]).sum(-1)
        start = y.new_zeros(self._states) if mean is None else mean, (covariance + covariance.T) / 2, diffuse
        return score.log_likelihood(
            start, [transition, noise, drift, *map(slots, OBSERVATION_AXES)], y.reshape(steps, -1)
        )

    def _simulate(self, steps: int, controls: Any) -> Tensor:
        refuse_tracing()
        self._require_steps(steps)
        mean, root, diffuse = self._start()
        if diffuse.any():
            raise InputError("a diffuse start cannot be simulated; give the model a finite initial_cov")

        def noise(name: str, count: int) -> np.ndarray:
            roots = triangular_root(self._slots(name, 0, count))
            return (roots @ torch.randn(count, roots.shape[-1], 1, dtype=torch.float64).numpy())[..., 0]

        states = np.empty((steps, self._states))
        states[0] = mean + root @ torch.randn(len(mean), dtype=torch.float64).numpy()
        states[1:] = self._drifts(self._controls(controls, steps - 1, 1), 0, steps - 1)
        states[1:] += noise("transition_cov", steps - 1)
        matrices = self._slots("transition", 0, steps - 1)
        for t in range(steps - 1):
            states[t + 1] += matrices[t % len(matrices)] @ states[t]
        signal = (self._slots("observation", 0, steps) @ states[..., None])[..., 0]
        return torch.from_numpy(signal + self._slots("observation_offset", 0, steps) + noise("observation_cov", steps))

    def _replicate(self, y: Tensor, controls: Any, unknown: np.ndarray | None = None) -> Tensor:
        """The `unknown` states, or the diffuse ones, start from their smoothed mean, which is `m + P dL/dm`."""
        refuse_tracing()
        mean, root, diffuse = self._start()
        if not (unknown := diffuse if unknown is None else unknown).any():
            return self._simulate(len(y), controls)
        prior = root @ root.T + np.diag(1e100 * diffuse)
        with torch.enable_grad():
            wide, start = self._with(initial_cov=prior), torch.tensor(mean, requires_grad=True)
            wide._live["initial_mean"] = start
            (slope,) = torch.autograd.grad(wide._log_prob(y.detach(), controls), start)
        known = self._with(
            initial_mean=mean + prior @ slope.numpy() * unknown, initial_cov=prior * np.outer(~unknown, ~unknown)
        )
        return known._simulate(len(y), controls)

    def program(self, y: Any = None, controls: Any = None, *, steps: int | None = None) -> Tensor:
        """The model as a plain Pyro program over `y` `[T, M]` and its `controls`; without `y`, over as many `steps`.

        The latent sites "start" and "shocks" are standard normal, which allows singular covariances. The site "states"
        `[T, N]` follows from them. The observed site is "y". A diffuse state has a flat prior, at the site "diffuse".
        """
        seen = None if y is None else torch.from_numpy(self._observations(y))
        steps = checked(steps, Count, "without y, steps") if seen is None else len(seen)
        self._require_steps(steps)
        moves, size = steps - 1, self._states
        mean, root, diffuse = map(torch.from_numpy, self._start())

        def standard(*shape: int) -> dist.Distribution:
            return dist.Normal(mean.new_zeros(shape), 1.0).to_event(len(shape))

        def slots(name: str, count: int) -> Tensor:
            return torch.from_numpy(self._slots(name, 0, count))

        states = [mean + root @ pyro.sample("start", standard(size))]
        if diffuse.any():
            if seen is None:
                raise InputError("a diffuse start cannot be simulated; give the model a finite initial_cov")
            axes = torch.eye(size, dtype=mean.dtype)[:, diffuse]
            states[0] = states[0] + axes @ pyro.sample("diffuse", standard(axes.shape[1]).mask(False))
        if moves:
            roots = torch.from_numpy(triangular_root(self._slots("transition_cov", 0, moves)))
            drifts = torch.from_numpy(self._drifts(self._controls(controls, moves, 1), 0, moves))
            drifts = drifts + (roots @ pyro.sample("shocks", standard(moves, size))[..., None])[..., 0]
            for matrix, drift in zip(slots("transition", moves).expand(moves, -1, -1), drifts, strict=True):
                states.append(matrix @ states[-1] + drift)
        path = pyro.deterministic("states", torch.stack(states))
        signal = (slots("observation", steps) @ path[..., None])[..., 0] + slots("observation_offset", steps)
        noise = slots("observation_cov", steps)
        if seen is not None:
            # A missing reading becomes an independent 0 whose density is exactly 1.
            present = ~seen.isnan()
            signal, seen = signal * present, seen.nan_to_num()
            noise = noise * (present[:, None] & present[..., None]) + torch.diag_embed((~present).double() / math.tau)
        factor, singular = torch.linalg.cholesky_ex(noise)
        if singular.any():
            raise InputError("the program needs an observation_cov that is not singular, or y has no density")
        with pyro.plate("steps", steps):
            return pyro.sample("y", dist.MultivariateNormal(signal, scale_tril=factor), obs=seen)

    def __repr__(self) -> str:
        varying = "".join(f", {name} varying" for name in filter(self._varies, AXES))
        return f"LinearGaussian({counted(self._states, 'state')}, {counted(self._sensors, 'sensor')}{varying})"

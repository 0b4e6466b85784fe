"""The state-space model whose transition and observation are any torch functions."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from dubio.core.distributions.covariances import checked_covariance
from dubio.core.errors import InputError, counted, listing, warn
from dubio.core.settings import Natural, Settings, checked
from dubio.core.snapshot import Snapshot
from dubio.core.storage import Saveable
from dubio.models.state_space.marginal import Marginal, is_traced, live_tensor, may_be_sampled
from dubio.models.state_space.timeline import Timeline, by_position

COVARIANCES = ("transition_cov", "observation_cov", "initial_cov")
_STORED = (*COVARIANCES, "initial_mean", "covariates", "state_angles", "observation_angles", "likelihood")
_MOST_NUMBERS = 100


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class StateSpace(Settings, Saveable, Marginal, kind="state_space"):
    """N hidden states, M sensors and U controls, at steps t = 0, 1, ...

        x[0]     ~ N(initial_mean, initial_cov)
        y[t]     = observation(x[t]) + N(0, observation_cov)
        x[t + 1] = transition(x[t], controls[t]) + N(0, transition_cov)

    The functions are plain torch, on one state. They are compiled, and their Jacobians are found for you. A number
    stands for that multiple of the identity, and a flat covariance for a diagonal. Covariances may be singular, and the
    two of the noise vary in time if they have an extra first axis.

    Args:
        transition: `f(x)`, or `f(x, control)` if the filter is given controls; `[N]` from `[N]` and `[U]`. For the
            particle filter it may return the next state's distribution instead.
        observation: `h(x)`, or `h(x, covariate)` if there are `covariates`; `[M]` from `[N]` and `[C]`. For the
            particle filter it may return the reading's distribution instead.
        initial_mean: `[N]`.
        initial_cov: `[N, N]`.
        transition_cov: `[N, N]`. None leaves it for `inference.maximum_likelihood` to learn.
        observation_cov: `[M, M]`. None leaves it to be learned too.
        transition_noise: For the particle filter, any Pyro distribution, in place of `transition_cov`. One over a
            single number is drawn for each state independently.
        observation_noise: Likewise, in place of `observation_cov`.
        covariates: `[steps, C]`: what else is known at each reading, such as where the sensor is.
        state_angles: The positions of the states that are angles in radians, whose differences wrap round. None finds
            those that `transition` takes from `atan2`, or reduces by a full turn.
        observation_angles: Likewise for the sensors.
        likelihood: The filter that sums out the states, for `log_prob`, in a Pyro program and in `maximum_likelihood`.
    """

    transition: Callable[..., Any]
    observation: Callable[..., Any]
    initial_mean: Any
    initial_cov: Any
    transition_cov: Any = None
    observation_cov: Any = None
    transition_noise: Any = None
    observation_noise: Any = None
    covariates: Any = None
    state_angles: Any = None
    observation_angles: Any = None
    likelihood: Literal["unscented", "extended"] = "unscented"

    _stands_for_functions = False
    _fault = ""  # what is wrong with values that a sampler may have proposed, which then only have no density

    def __post_init__(self) -> None:
        checked(self.likelihood, Literal["unscented", "extended"], "likelihood")
        for part in ("transition", "observation"):
            self._check_part(part)
        for name in ("state_angles", "observation_angles"):
            if (angles := getattr(self, name)) is not None:
                object.__setattr__(self, name, checked(np.atleast_1d(angles).tolist(), tuple[Natural, ...], name))
        optional = [name for name in (*COVARIANCES[:2], "covariates") if getattr(self, name) is not None]
        arrays = {name: _array(getattr(self, name), name) for name in ("initial_mean", "initial_cov", *optional)}
        shown = (arrays.get(name) for name in ("initial_mean", "initial_cov", "transition_cov"))
        size = next((each.shape[-1] for each in shown if each is not None and each.ndim), 1)
        for name, values in arrays.items():
            values = _shaped(name, values, size)
            try:
                values = _checked(name, values)
            except InputError as error:
                if not may_be_sampled(getattr(self, name)):
                    raise
                vars(self)["_fault"] = str(error)
            object.__setattr__(self, name, values)

    def _check_part(self, part: str) -> None:
        function, covariance, noise = (getattr(self, part + suffix) for suffix in ("", "_cov", "_noise"))
        if not callable(function):
            raise InputError(f"{part} should be a function of the state; for matrices, use models.LinearGaussian")
        if isinstance(covariance, Distribution):
            raise InputError(f"{part}_cov should be a covariance; give a distribution as {part}_noise")
        if noise is not None and not isinstance(noise, Distribution):
            raise InputError(f"{part}_noise should be a distribution; give a covariance as {part}_cov")
        if noise is not None and covariance is not None:
            raise InputError(f"give {part}_cov or {part}_noise, not both")

    def _holds_own_code(self) -> bool:
        return self._stands_for_functions

    def _state(self) -> dict[str, Any]:
        """The arrays, which may have been learned, are stored. The rest comes from the model that is passed back in."""
        vars(functions := copy.copy(self))["_stands_for_functions"] = True
        return {name: getattr(self, name) for name in _STORED} | {"functions": functions, "numbers": self._numbers()}

    @classmethod
    def _restore(cls, state: dict[str, Any]) -> Any:
        model = replace(state["functions"], **{name: state[name] for name in _STORED})
        if absent := sorted(set(state["numbers"]) - set(model._numbers())):
            warn(
                "the functions of the StateSpace that was passed in are used, but they lack numbers that the saved "
                f"ones had ({listing(absent)}); build it with the same parameters"
            )
        return model

    def _numbers(self) -> list[float]:
        """The sizes of the real numbers that the functions close over, rounded, and summed for each tensor."""
        reached = Snapshot(self.transition, self.observation)._objects
        reals = (
            each for each in reached if isinstance(each, float) or (torch.is_tensor(each) and each.is_floating_point())
        )
        totals = (each if isinstance(each, float) else each.detach().double().abs().sum().item() for each in reals)
        return sorted({float(f"{abs(total):.10g}") for total in totals if math.isfinite(total)})[:_MOST_NUMBERS]

    @property
    def _states(self) -> int:
        return len(self.initial_mean)

    @property
    def _reading_shape(self) -> tuple[int, ...]:
        return () if (sensors := _filters().sensors(self)) == 1 else (sensors,)

    def _log_prob(self, y: Tensor, controls: Any) -> Tensor:
        return _filters().log_prob(self, y, controls)

    def _simulate(self, steps: int, controls: Any) -> Tensor:
        return _filters().simulate(self, steps, controls).squeeze(1)

    def _on_grid(self, y: Any, controls: Any) -> tuple[Any, Any, Timeline | None]:
        slots = [each for each in (self.transition_cov, self.observation_cov) if each is not None and each.ndim == 3]
        if slots or self.covariates is not None:
            return y, controls, by_position(y, uneven_allowed=True)
        return super()._on_grid(y, controls)

    def __repr__(self) -> str:
        return f"StateSpace({counted(self._states, 'state')})"


def _filters() -> Any:
    """The likelihood is a filter's, so it comes from the layer above, and loads with the compiler when first used."""
    return import_module("dubio.inference.state_space.nonlinear.likelihood")


def _array(value: Any, name: str) -> Tensor:
    if value is None:
        raise InputError(f"a StateSpace needs an {name}: its functions are approximated around the state")
    return live_tensor(value, name)


def _checked(name: str, values: Tensor) -> Tensor:
    if not is_traced(values) and not values.isfinite().all():
        place = (~values.isfinite()).nonzero()[0].tolist()
        raise InputError(f"{name} must be finite, but its entry {place} is {values[tuple(place)].item()}")
    if name not in COVARIANCES:
        return values
    matrices = torch.atleast_2d(values)
    if not is_traced(values):
        checked_covariance(matrices.detach().numpy(), name)
    return (matrices / 2 + matrices.mT / 2).reshape(values.shape)


def _shaped(name: str, values: Tensor, states: int) -> Tensor:
    """The number of sensors is not known yet, so an `observation_cov` that is a number stays one."""
    given, most = tuple(values.shape), {"initial_mean": 1, "initial_cov": 2, "covariates": 2}.get(name, 3)
    if values.ndim > most or not values.numel():
        raise InputError(f"{name} has shape {given}, but it should have 1 to {most} axes, and not be empty")
    if name == "covariates":
        return values.reshape(len(torch.atleast_1d(values)), -1)
    size = states if name != "observation_cov" else given[-1] if given else 1
    values = values.expand(size).clone() if not given else values
    values = values.diag() if values.ndim == 1 and name in COVARIANCES else values
    if any(length != size for length in values.shape[-2:]):
        expected = "square" if name == "observation_cov" else f"{(size, size)}, for {counted(size, 'state')}"
        raise InputError(f"{name} has shape {given}, but it should be {expected}")
    return values.reshape(()) if name == "observation_cov" and not given else values

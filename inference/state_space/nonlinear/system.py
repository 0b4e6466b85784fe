"""A model's functions, made ready for a filter: checked once, and with the code that was compiled for them."""

import inspect
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from dubio.compiler.graph import Unsupported
from dubio.core.errors import InputError
from dubio.core.isolation import isolated
from dubio.core.snapshot import Snapshot
from dubio.inference.programs.target import traced
from dubio.inference.state_space.nonlinear.functions import StateFunction
from dubio.inference.state_space.nonlinear.recursion import Recursion
from dubio.models.state_space import StateSpace

_MOST_KEPT = 32
_LOCK = threading.Lock()


@dataclass(frozen=True)
class System:
    """`parameters` are tensors that the functions close over, and that the compiled `code` takes as inputs."""

    transition: StateFunction
    observation: StateFunction
    distributions: tuple[str, ...]  # the functions that return one
    random: tuple[str, ...]  # those that draw random numbers themselves
    parameters: Sequence[Tensor] = ()
    code: dict[Any, Recursion] = field(default_factory=partial(defaultdict, partial(Recursion, "filtering")))

    def functions(self, values: Sequence[Tensor]) -> tuple[StateFunction, StateFunction]:
        """The transition and the observation, with these `values` of the parameters."""
        stand_ins = dict(zip(map(id, self.parameters), values, strict=True))
        return replace(self.transition, stand_ins=stand_ins), replace(self.observation, stand_ins=stand_ins)

    def recursion(self, *purpose: Any) -> Recursion:
        return self.code[threading.get_ident(), *purpose]

    def uses(self, part: str) -> bool:
        """A filter's first step makes no move, and so has no use for the transition."""
        return getattr(self, part).function is not stay

    def parameter_rows(self) -> list[np.ndarray]:
        return [tensor.detach().double().numpy()[None] for tensor in self.parameters]


@dataclass(frozen=True)
class _Kept:
    key: Any
    snapshot: Snapshot
    varying: frozenset[int]  # the positions in the snapshot of the system's parameters
    system: System
    last_used: list[Any]  # the functions. Others that only look the same are checked against the code once more


_KEPT: list[_Kept] = []


def prepared(model: StateSpace, control: np.ndarray | None, covariate: np.ndarray, *, shares: bool = True) -> System:
    """The system, given an example of each function's second argument. A `control` of None is for no move at all.

    Code is reused while nothing that the functions can reach has changed. If only the values of tensors have, and it
    `shares`, those become inputs; so models that differ in their parameters compile twice in all.
    """
    transition = stay if control is None else model.transition
    control = np.empty(0) if control is None else control
    key = model._states, control.size, covariate.size, model.state_angles, model.observation_angles, shares
    noises = () if shares else (model.transition_noise, model.observation_noise)
    snapshot, varying = Snapshot(transition, model.observation, *noises), frozenset[int]()
    with _LOCK:
        known = [kept for kept in _KEPT if kept.key == key]
    for kept in known:
        if (changed := kept.snapshot.changed_tensors(snapshot)) is None:
            continue
        if kept.varying.issuperset(changed):
            if kept.last_used != (functions := [transition, model.observation]):
                kept.last_used[:] = functions
                for recursion in list(kept.system.code.values()):
                    recursion.check_again()
            return replace(
                kept.system,
                transition=replace(kept.system.transition, function=transition),
                observation=replace(kept.system.observation, function=model.observation),
                parameters=[snapshot[at] for at in sorted(kept.varying)],
            )
        varying |= {*kept.varying, *changed} if shares else set()
    examples = model.initial_mean.detach(), torch.tensor(control), torch.tensor(covariate)
    with isolated():
        system = examined(model, *examples, transition)
        shared = replace(system, parameters=[snapshot[at] for at in sorted(varying)])
        system, varying = (shared, varying) if varying and _traces(shared, *examples) else (system, frozenset())
    with _LOCK:
        _KEPT[:] = [*_KEPT[1 - _MOST_KEPT :], _Kept(key, snapshot, varying, system, [transition, model.observation])]
    return system


def stay(x: Tensor) -> Tensor:
    return x


def examined(model: StateSpace, x: Tensor, control: Tensor, covariate: Tensor, transition: Any) -> System:
    """Calls the functions at `x`, for their sizes and angles, and so that their faults show at once."""
    _require_arguments(transition, "transition", "controls", "pass them to the filter", bool(control.numel()))
    _require_arguments(model.observation, "observation", "covariates", "give the model them", bool(covariate.numel()))
    parts = (
        (StateFunction(transition, "transition", len(x)), control, model.state_angles),
        (StateFunction(model.observation, "observation", 0), covariate, model.observation_angles),
    )
    functions, distributions, random = [], [], []
    with torch.no_grad():
        for function, extra, angles in parts:
            before, value = torch.get_rng_state(), _first_call(function, x, extra)
            random += [function.name] * (not before.equal(torch.get_rng_state()))
            distributions += [function.name] * isinstance(value, Distribution)
            shape = value.batch_shape + value.event_shape if isinstance(value, Distribution) else value.shape
            if len(shape) > 1 or function.size not in (0, shape.numel()):
                raise InputError(
                    f"{function.name} returned a distribution of shape {tuple(shape)}, but it should be "
                    f"[{function.size or 'sensors'}]"
                )
            functions.append(replace(function, size=shape.numel()).with_angles(angles, x, extra))
    return System(functions[0], functions[1], tuple(distributions), tuple(random))


def _first_call(function: StateFunction, x: Tensor, extra: Tensor) -> Any:
    try:
        return function(x, extra)
    except TypeError as error:
        if "ndarray" not in str(error):
            raise
        raise InputError(
            f"{function.name} is given a tensor, which it mixes with a NumPy array ({str(error).splitlines()[0]}); "
            "convert its arrays with torch.tensor"
        ) from error


def _require_arguments(function: Callable[..., Any], name: str, extras: str, remedy: str, has_extra: bool) -> None:
    try:
        inspect.signature(getattr(function, "forward", function)).bind(*range(1 + has_extra))
    except ValueError:  # torch's own functions show no signature
        return
    except TypeError:
        if has_extra:
            raise InputError(f"there are {extras}, but {name} does not take a state and one of them") from None
        raise InputError(f"{name} needs more than a state; if it takes {extras}, {remedy}") from None


def _traces(system: System, x: Tensor, control: Tensor, covariate: Tensor) -> bool:
    """Whether the functions keep the parameters in torch. Those that read one as a number need it as a constant."""

    def both(x: Tensor, *values: Tensor) -> list[Tensor]:
        transition, observation = system.functions(values)
        return [transition(x, control), observation(x, covariate)]

    try:
        traced(both, [x, *(tensor.detach().double() for tensor in system.parameters)], {})
    except Unsupported:
        return False
    return True

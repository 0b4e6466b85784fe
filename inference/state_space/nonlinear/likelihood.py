"""A nonlinear model's likelihood, with its states summed out by a Gaussian filter; its simulation; and its futures."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubio.compiler import long_scan
from dubio.control_flow import LOOP, python_loop, scan
from dubio.core.distributions.covariances import triangular_root
from dubio.core.errors import InputError
from dubio.core.randomness import numpy_stream
from dubio.inference.programs.scans import Scans
from dubio.inference.state_space.fits import future_draws
from dubio.inference.state_space.nonlinear.conditionals import Conditional
from dubio.inference.state_space.nonlinear.inputs import (
    Inputs,
    covariances,
    covariates_of,
    gathered,
    moves_of,
    readings,
    require_gaussian,
    require_noise,
    require_sensors,
    require_state_space,
)
from dubio.inference.state_space.nonlinear.passes import FilterFailure, Pass
from dubio.inference.state_space.nonlinear.steps import Extended, GaussianSteps, Rule, Unscented, cholesky, widened
from dubio.inference.state_space.nonlinear.system import System, examined, stay
from dubio.models.state_space import StateSpace
from dubio.models.state_space.marginal import is_live, live_tensor, may_be_sampled, running_tracer

_SHORT = 20  # steps


def rule_of(model: StateSpace) -> Rule:
    return Extended() if model.likelihood == "extended" else Unscented()


@contextmanager
def _as_constants() -> Iterator[None]:
    """For looking at the present values of tensors, even in a program that is being traced."""
    with tracer.paused() if (tracer := running_tracer()) else nullcontext(), torch.no_grad():
        yield


def _root(covariance: Tensor) -> Tensor:
    return cholesky(covariance) if is_live(covariance) else torch.from_numpy(triangular_root(covariance.numpy()))


def _live_inputs(model: StateSpace, y: Tensor | int, controls: Any) -> tuple[System, Any]:
    """As `inputs.gathered`, in tensors that keep their gradients."""
    steps = y if isinstance(y, int) else len(y)
    moves, covariates = torch.empty(1, 0, dtype=torch.float64), covariates_of(model, 0, steps)
    if controls is not None and steps > 1:
        moves = live_tensor(controls, "controls")
        with _as_constants():
            moves_of(moves, steps - 1, spare=1)
        moves = moves.reshape(len(moves), -1)
        moves = torch.cat([moves[:1], moves[: steps - 1]])
    with _as_constants():
        system = examined(model, model.initial_mean, moves[0], covariates[0], model.transition if steps > 1 else stay)
        rows = torch.full((1, system.observation.size), math.nan) if isinstance(y, int) else y.reshape(steps, -1)
        require_sensors(rows if isinstance(y, int) else readings(y), system)
    transition, observation = (
        _root(covariances(model, f"{each.name}_cov", each.size, 0, steps))
        for each in (system.transition, system.observation)
    )
    rows = rows if isinstance(y, int) else y.reshape(steps, -1)
    given: list[Any] = [(torch.arange(steps) == 0).double(), moves, transition, rows, covariates, observation]
    return system, Inputs(*given)


def sensors(model: StateSpace) -> int:
    with torch._C.DisableTorchFunction(), _as_constants():
        covariate = covariates_of(model, 0, 1)[0]
        return examined(model, model.initial_mean, covariate[:0], covariate, stay).observation.size


def log_prob(model: StateSpace, y: Tensor, controls: Any) -> Tensor:
    """One loop in a program that is being traced, plain torch where autograd must follow, and otherwise native."""
    if model._fault:
        return torch.tensor(-math.inf, dtype=torch.float64)
    with torch._C.DisableTorchFunction():
        system, inputs = _live_inputs(model, y, controls)
        require_gaussian(model, system)
        mean, loop = model.initial_mean, LOOP.get(None)
        outputs = (
            system.transition.traced(mean, inputs.controls[0]),
            system.observation.traced(mean, inputs.covariates[0]),
        )
        varies = is_live([*outputs, *inputs, mean, model.initial_cov])
        is_native = not torch.is_grad_enabled() or (isinstance(loop, Scans) and loop.allowed)
        if varies and isinstance(loop, Scans) and len(y) > _SHORT:
            loop.ran_natively = True  # so the compiled gradient is checked by differences, and not by a slow autograd
        if varies and (running_tracer() or not is_native):
            return _in_torch(GaussianSteps(rule_of(model), system.transition, system.observation), model, inputs)
        with _as_constants():
            try:
                value = filtered(model, y, controls).log_likelihood
            except FilterFailure:
                if not (varies or may_be_sampled(mean)):
                    raise
                value = -math.inf  # a sampler must be free to try such parameters
        # Nothing flows back through it, but a program's first run reads from the flag what depends on a latent site.
        return torch.tensor(value, dtype=torch.float64, requires_grad=varies and torch.is_grad_enabled()).clone()


def filtered(model: StateSpace, y: Any, controls: Any) -> Any:
    """The filter's position after `y`."""
    rows = readings(y)
    return Pass(model, rule_of(model), rows, moves_of(controls, len(rows) - 1, spare=1)).forward()[1]


def _in_torch(steps: GaussianSteps, model: StateSpace, inputs: Any) -> Tensor:
    carries, length = [model.initial_mean, widened(_root(model.initial_cov), steps.sources)], len(inputs.is_first)
    varying = {name: each for name, each in inputs._asdict().items() if len(each) == length}

    def step(arguments: list[Tensor]) -> list[Tensor]:
        given = {name: each[0] for name, each in inputs._asdict().items()} | dict(
            zip(varying, arguments[2:], strict=True)
        )
        return list(steps.forward(*arguments[:2], *given.values())[0].values())

    if tracer := running_tracer():
        with torch._C._DisableTorchDispatch():  # these only stand in for the values
            shapes = [*(each.shape for each in carries), *[inputs.y.shape[1:]] * 2]
            results = [torch.ones(length, *shape, dtype=torch.float64) for shape in shapes]
        branches = tracer.branches
        long_scan.record_as(results, step, carries, list(varying.values()))
        if tracer.branches > branches:
            raise tracer.refuse(
                "the functions of its StateSpace have too many branches, or one that raises; use torch.where"
            )
        residuals, variances = results[2:]
    else:
        outputs = []
        for items in zip(*varying.values(), strict=True):
            *carries, residual, variance = step([*carries, *items])
            outputs.append((residual, variance))
        residuals, variances = map(torch.stack, zip(*outputs, strict=True))
    return -(residuals.square() + (math.tau * variances).where(variances != 0, 1.0).log()).sum() / 2


def simulate(model: StateSpace, steps: int, controls: Any) -> Tensor:
    """`[steps, M]`, from torch's global generator."""
    with torch._C.DisableTorchFunction():
        system, inputs = _live_inputs(require_state_space(model), steps, controls)
        require_noise(model, system)
        moving = Conditional(system.transition, model.transition_noise)
        reading = Conditional(system.observation, model.observation_noise)
        start = model.initial_mean + _root(model.initial_cov) @ torch.randn(model._states, dtype=torch.float64)
        shocks, errors = (
            (root @ torch.randn(steps, root.shape[-1], 1, dtype=torch.float64))[..., 0]
            for root in (inputs.transition_root, inputs.observation_root)
        )

        def step(x: Tensor, given: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
            is_first, control, shock, covariate, error = given
            with torch._C.DisableTorchFunction():
                x = x.where(is_first != 0, moving.draw(x, control, shock))
                return x, reading.draw(x, covariate, error)

        # Only a step that draws nothing itself can be traced just once.
        draws = system.distributions or system.random or moving.noise or reading.noise
        controls, covariates = (each.expand(steps, -1) for each in (inputs.controls, inputs.covariates))
        return (python_loop if draws else scan)(step, start, (inputs.is_first, controls, shocks, covariates, errors))[1]


@future_draws.register(StateSpace)
def _futures(
    model: StateSpace, y: Tensor, controls: Any, steps: int, future_controls: Any, n: int, seed: int
) -> Tensor:
    """The last state is the filter's Gaussian. From there on the model itself is simulated, as one long loop."""
    end, rng = filtered(model, y, controls), numpy_stream(seed, "futures")
    system, inputs = gathered(model, steps, moves_of(future_controls, steps), end.steps)

    def shocks(roots: np.ndarray) -> np.ndarray:
        return (roots @ rng.standard_normal((n, steps, roots.shape[-1], 1))).reshape(n * steps, -1)

    def step(
        x: Tensor, begins: Tensor, start: Tensor, control: Tensor, covariate: Tensor, shock: Tensor, *others: Tensor
    ) -> dict[str, Tensor]:
        transition, observation = system.functions(others)
        x = transition(start.where(begins != 0, x), control) + shock
        return {"state": x, "reading": observation(x, covariate)}

    repeated = (np.tile(each, (n if len(each) > 1 else 1, 1)) for each in (inputs.controls, inputs.covariates))
    given = [1.0 * (np.arange(n * steps) % steps == 0), end.mean + shocks(end.root), *repeated]
    given += [shocks(inputs.transition_root), *system.parameter_rows()]
    found, _, done = system.recursion("futures").run(step, [end.mean], given, n * steps, ["reading"])
    if done < n * steps or not np.isfinite(found["reading"]).all():
        raise InputError(f"the model gives values that are not finite within {steps} steps of the last reading")
    paths = (found["reading"] + shocks(inputs.observation_root)).reshape(n, steps, -1)
    # Angles go on from the last reading without a jump, so that paths can be averaged.
    for sensor in np.flatnonzero(periods := system.observation.periods):
        last = (column := readings(y)[:, sensor])[~np.isnan(column)][-1:]
        joined = np.hstack([np.tile(last, (n, 1)), paths[..., sensor]])
        paths[..., sensor] = np.unwrap(joined, period=periods[sensor])[:, len(last) :]
    return torch.from_numpy(paths).reshape(n, steps, *y.shape[1:])

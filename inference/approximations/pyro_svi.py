"""Pyro's own SVI, for a user's guide and for programs with `pyro.param` sites, which the native path cannot learn."""

import copy
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pyro
import torch
from pyro import poutine
from pyro.infer import autoguide
from torch import Tensor

from dubio.core.errors import InputError, listing
from dubio.core.progress import note, progress
from dubio.inference.programs.method import Result
from dubio.inference.programs.program import Program
from dubio.inference.programs.replay import Values, for_each_draw, replay
from dubio.inference.programs.sites import Sites

_WINDOW = 100  # steps
_INITIAL_RATE, _FINAL_RATE = 0.1, 0.002


def _autoguide(family: str, model: Callable[..., Any], sites: Sites, rank: int) -> Any:
    if not sites.latent:
        return lambda *_, **__: None
    size = sum(math.prod(latent.free_shape) for latent in sites.latent.values())
    start = {"init_loc_fn": autoguide.init_to_feasible}
    if family == "low_rank" or (family == "auto" and size > 32):
        return autoguide.AutoLowRankMultivariateNormal(model, rank=rank, **start)
    simple = {"point": autoguide.AutoDelta, "mean_field": autoguide.AutoNormal}
    return simple.get(family, autoguide.AutoMultivariateNormal)(model, **start)


def fit_guide(
    program: Program, sites: Sites, guide: str | Callable[..., Any], draws: int, steps: int = 100_000, rank: int = 1
) -> Result:
    """Adam, whose rate falls each time that the loss stops falling. Learned parameters are recorded as sites."""
    cause = "it has pyro.param sites" if isinstance(guide, str) else "its guide is your own"
    note(f"this program runs eagerly, which is much slower, because {cause}")
    # Modules hold their own parameters. Fitting copies leaves the user's objects as they were.
    function: Any = program.function
    if isinstance(function, torch.nn.Module) or isinstance(guide, torch.nn.Module):
        function, guide = copy.deepcopy((function, guide))
        function, guide = (part.double() if isinstance(part, torch.nn.Module) else part for part in (function, guide))
    if isinstance(guide, str | type):
        guide = _autoguide(guide, function, sites, rank) if isinstance(guide, str) else guide(function)
    model, proposal = program.with_function(function), program.with_function(guide)
    elbo = pyro.infer.Trace_ELBO(max_plate_nesting=sites.plate_nesting or math.inf)

    def loss() -> Tensor:
        return elbo.differentiable_loss(model.subsampling, proposal.subsampling)

    missing = sites.latent.keys() - poutine.trace(proposal).get_trace().nodes.keys()
    if missing:
        raise InputError(f"the guide has no site {listing(sorted(missing))}, which the program has")
    with poutine.trace(param_only=True) as found:
        loss()
    parameters = [site["value"].unconstrained() for site in found.trace.nodes.values()]
    if not parameters:
        raise InputError("the guide has no parameters to learn; declare them with pyro.param")
    originals = [parameter.detach().clone() for parameter in parameters]
    try:
        losses, problems = _fit_adam(loss, parameters, steps)
        values = _draws(model, proposal, sites, draws)
        values |= {name: _learned(name, draws) for name in sites.parameters}
    finally:
        for parameter, original in zip(parameters, originals, strict=True):
            parameter.data, parameter.grad = original, None
    statistics = {"elbo": -np.array(losses), "steps": np.array(_WINDOW * len(losses))}
    return Result({name: value[None].contiguous() for name, value in values.items()}, statistics, tuple(problems))


def _learned(name: str, draws: int) -> Tensor:
    value = pyro.param(name).detach().double().clone()
    return value.expand(draws, *value.shape)


def _fit_adam(loss: Callable[[], Tensor], parameters: list[Tensor], steps: int) -> tuple[list[float], list[str]]:
    optimiser, rate = torch.optim.Adam(parameters, _INITIAL_RATE, betas=(0.9, 0.99)), _INITIAL_RATE
    means: list[float] = []
    with pyro.validation_enabled(False), torch.enable_grad(), progress("SVI", None) as bar:
        while rate >= _FINAL_RATE and _WINDOW * len(means) < steps:
            window = []
            for _ in range(_WINDOW):
                optimiser.zero_grad()
                (value := loss()).backward()
                if not value.isfinite():
                    raise InputError("the ELBO is not finite; check that the guide stays inside each site's support")
                optimiser.step()
                window.append(value.item())
                bar.update()
            means.append(float(np.mean(window)))
            # Against an earlier window than the last, so that a slow but steady rise still counts.
            if len(means) > 3 and means[-1] > means[-4] - np.std(np.diff(window)) / math.sqrt(_WINDOW) - 1e-6:
                optimiser.param_groups[0]["lr"] = rate = rate * 0.7
    return means, [f"the ELBO was still rising after {steps} steps; allow more"] * (rate >= _FINAL_RATE)


def _draws(model: Program, guide: Program, sites: Sites, count: int) -> Values:
    def once(_: Any) -> Values:
        drawn = replay(guide, {})
        values = {name: drawn[name]["value"] for name in sites.latent}
        derived = replay(model, values) if sites.deterministic else {}
        return {
            name: value.double()
            for name, value in (values | {n: derived[n]["value"] for n in sites.deterministic}).items()
        }

    with torch.no_grad():
        return for_each_draw(once, {}, count, "drawing from the guide") if sites.latent or sites.deterministic else {}

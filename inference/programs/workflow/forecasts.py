"""Finds the series that a program observes, and its model at each of a trace's draws."""

from collections.abc import Iterable, Iterator
from functools import singledispatch
from typing import Any

import pyro
import torch
from torch import Tensor

from dubio.core.errors import InputError, listing, nearest
from dubio.core.progress import progress
from dubio.inference.programs.layout import Values
from dubio.inference.programs.program import Program
from dubio.inference.programs.replay import Holding
from dubio.inference.programs.supports import unwrapped
from dubio.inference.programs.workflow.fit import Fit
from dubio.models.state_space.marginal import SeriesDistribution

Observed = tuple[SeriesDistribution, Tensor]


@singledispatch
def mixed_forecast(first: Any, each: Iterable[Observed], steps: int, controls: Any, seed: int) -> Any:
    """The filters register this for `SeriesDistribution`. They run programs, so this folder cannot import them."""
    raise NotImplementedError


class _Finding(Holding):
    def __init__(self, given: Values) -> None:
        super().__init__(given)
        self.series: dict[str, Observed] = {}

    def _pyro_post_sample(self, message: Any) -> None:
        if message["is_observed"] and isinstance(fn := unwrapped(message["fn"]), SeriesDistribution):
            self.series[message["name"]] = fn, message["value"]


def _series(program: Program, draw: Values) -> dict[str, Observed]:
    with _Finding(draw) as run, pyro.validation_enabled(False), torch.no_grad():
        program()
    return run.series


def forecasted(fit: Fit, draws: Values, count: int, steps: int, controls: Any, site: str | None, seed: int) -> Any:
    """From the latent sites' `draws` `[count, ...]`. Call it inside `isolated`."""
    program, _ = fit.program()
    found = _series(program, {name: values[0] for name, values in draws.items()})
    if not found:
        raise InputError("the program observes no series; call `observe` on a state-space model inside it")
    if site is None and len(found) > 1:
        raise InputError(f"the program observes the series {listing(list(map(repr, found)))}; choose one with site=")
    if (name := next(iter(found)) if site is None else site) not in found:
        raise InputError(f"the program observes no series {name!r}; {nearest(str(name), found)}")

    def each() -> Iterator[Observed]:
        with progress("forecasting", count, "draw") as bar:
            for at in range(count):
                yield _series(program, {key: values[at] for key, values in draws.items()})[name]
                bar.update()

    return mixed_forecast(found[name][0], each(), steps, controls, seed)

"""Fits a guide that is a Pyro program, checks it, and draws from it."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from pyro.infer.autoguide import AutoLaplaceApproximation

from dubio.core.progress import note
from dubio.inference.approximations.accuracy import check_guide
from dubio.inference.approximations.guide_training import Trainer, Training
from dubio.inference.programs.density import Density
from dubio.inference.programs.guides.elbo import Elbo
from dubio.inference.programs.guides.families import HIDDEN, CoordinateGuide
from dubio.inference.programs.layout import Layout, Values
from dubio.inference.programs.method import Result
from dubio.inference.programs.program import Program
from dubio.inference.programs.sites import Sites
from dubio.inference.programs.traced import TracedFunction

_MOST_VALUES = 2**27  # in all draws together


def train_guide(program: Program, sites: Sites, guide: Callable[..., Any], **settings: Any) -> tuple[Elbo, Training]:
    """The `settings` are a `Trainer`'s. A built-in guide is replaced by one that holds what it has learned."""
    elbo = Elbo(program, sites, program.with_function(guide))
    training = Trainer(elbo, **settings).train()
    if isinstance(guide, CoordinateGuide):
        elbo.guide.function = guide.having(program.parameters.constrained())
    return elbo, training


def result_of(elbo: Elbo, training: Training, draws: int, compile: bool) -> Result:
    density = Density(elbo.model, elbo.sites, raw=elbo.sites.latent)
    size = Layout(density.recorded).size
    if draws * size > _MOST_VALUES:
        draws = max(_MOST_VALUES // size, 1)
        note(f"the trace holds {draws:,} draws, because each has {size:,} values; trace.guide gives more")

    def draw() -> Values:
        values = elbo.draw()
        if values.keys() != density.recorded.keys():
            values = density.record(density.layout.join(values), torch.zeros(0)).values
        return {name: values[name] for name in density.recorded}

    drawing = TracedFunction(draw, [], "drawing from the guide", compile=compile and draws > 1)
    sites = {name: values[None] for name, values in drawing.each(draws).items()}
    is_point = all((sites[name] == sites[name][:, :1]).all() for name in elbo.drawn)
    statistics, problems, seconds = ({}, [], 0.0) if is_point else check_guide(elbo, training.plates, compile)
    if isinstance(elbo.guide.function, AutoLaplaceApproximation):
        problems = [
            "AutoLaplaceApproximation is a point mass as a guide; for the Gaussian around it, use inference.Laplace()"
        ]
    return Result(
        sites,
        training.statistics | statistics,
        (*training.problems, *problems),
        guide=elbo.guide.function,
        summed_out=tuple(elbo.summed_out),
        scale=elbo.scale,
        shape=(1, draws),
        compiled=training.compiled,
        compile_seconds=training.compile_seconds + drawing.compile_seconds + seconds,
    )


def first_guide(program: Program, sites: Sites, family: str, rank: int, rng: np.random.Generator) -> CoordinateGuide:
    """A built-in guide, narrow and at the origin."""
    guide = CoordinateGuide.of(program.function, sites, family, {})
    size = guide.layout.size
    values = {"mean": np.zeros(size), "sd": np.full(size, 0.1)}
    if family == "full_rank":
        values["lower"] = np.zeros(size * (size - 1) // 2)
    if family == "low_rank":
        values["factor"] = rng.normal(0, 0.3 / math.sqrt(size), (size, min(rank, size)))
    return guide.having({HIDDEN + name: torch.tensor(value) for name, value in values.items()})

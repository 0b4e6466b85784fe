"""Unbiased gradients from a few rows at a time, with a control variate that keeps their noise small."""

from typing import Any, NamedTuple

import numpy as np

from dubio.inference.programs.density import Batching, Density
from dubio.inference.programs.mode import Mode, find_mode
from dubio.inference.programs.program import Program
from dubio.inference.programs.sites import Sites
from dubio.inference.programs.target import Target
from dubio.native.jit import call, copy, inner

_DEFAULT_BATCH = 512
_RUN, _RUNS_FROM = 4, 50_000


class ControlVariate(NamedTuple):
    """A point at which the full result is known. A batch's error there is most of its error nearby."""

    rows: int  # to choose among; 0 for the full data
    point: np.ndarray  # empty if there is no useful anchor
    result: np.ndarray


class MinibatchTargets(NamedTuple):
    full: Target
    batched: Target  # the same, when every step uses all rows
    mode: Mode
    anchor: ControlVariate


def _batching(program: Program, sites: Sites, batch_size: int | None) -> Batching | None:
    """`batch_size` rows if given; else what the program's plate asks for; else a default for very long data."""
    for plate, (rows, wanted) in sorted(program.subsampled.items(), key=lambda item: -item[1][0]):
        if plate not in sites.plates_of_latents and (batch_size or wanted) < rows:
            return Batching(rows, batch_size or wanted, plate)
        batch_size = batch_size or wanted
    size = batch_size or (_DEFAULT_BATCH if sites.rows > 20 * _DEFAULT_BATCH else sites.rows)
    return Batching(sites.rows, size, None) if size < sites.rows else None


def prepare_minibatches(
    program: Program, sites: Sites, batch_size: int | None, rng: np.random.Generator, compile: bool
) -> MinibatchTargets:
    """Finding the mode takes some passes over all the data. After it, no step's cost depends on the number of rows."""
    full = batched = Target(Density(program, sites), rng, compile=compile)
    mode = find_mode(full, rng, starts=1)
    batching = None if full.density.summed_out else _batching(program, sites, batch_size)
    if batching is None:
        return MinibatchTargets(full, full, mode, ControlVariate(0, np.zeros(0), np.zeros(0)))
    batched = Target(Density(program, sites, batching=batching), rng, compile=full.compiled)
    full.compile_seconds += batched.compile_seconds
    batched.problems = full.problems  # a result tells only the full target's
    point = np.zeros(0) if mode.unconverged else mode.point
    return MinibatchTargets(full, batched, mode, ControlVariate(batching.rows, point, full(mode.point)))


@inner
def next_batch(density: Any, anchor: Any, rng: Any, inputs: Any, correction: Any) -> None:
    """Put fresh rows at the end of `inputs`, and in `correction` what to add to any result on those rows."""
    first = len(correction) - 1
    # On long data, waiting for memory is most of a step. Short runs of neighbours are still unbiased, and wait less.
    run = _RUN if anchor.rows >= _RUNS_FROM else 1
    for i in range(first, len(inputs)):
        row = inputs[i - 1] + 1 if (i - first) % run else np.floor(rng.random() * anchor.rows)
        inputs[i] = row if row < anchor.rows else 0.0
    if len(anchor.point):
        copy(anchor.point, inputs)
        call(density, inputs, correction)
        for i in range(len(correction)):
            correction[i] = anchor.result[i] - correction[i]

"""Running the native loops a chunk at a time, so that long series show progress and can be interrupted."""

import math
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from dubio.core.distributions.covariances import triangular_root
from dubio.core.errors import InputError, listing
from dubio.core.progress import progress
from dubio.core.records import Record
from dubio.inference.state_space import smoother_loop
from dubio.inference.state_space.filter_loop import FilterOutputs, KalmanChunk, SmootherTape, forward
from dubio.models.state_space import LinearGaussian, Structural
from dubio.native.quads import pad, padded

MAX_ENTRIES = 2**28  # in one result, which is then 2 GiB
_CHUNK_ENTRIES = 2**20
_NO_OUTPUTS = FilterOutputs()
_NO_TAPE = SmootherTape(np.empty(0, np.int64), np.empty((0, 0)), np.empty((0, 0, 0)), np.empty((0, 0, 0)))


@dataclass(frozen=True, eq=False)
class FilterState(Record, kind="kalman_position"):
    """The filter after `steps` steps: the state is `mean + z @ root`, and the sources z from `proper` on are flat."""

    mean: np.ndarray
    root: np.ndarray
    proper: int
    steps: int = 0
    log_likelihood: float = 0.0

    @classmethod
    def first(cls, model: LinearGaussian) -> Self:
        if not isinstance(model, LinearGaussian):
            hint = "; its states are maximum_likelihood(model, y).states" * isinstance(model, Structural)
            raise InputError(f"the model should be a models.LinearGaussian, not {model!r}{hint}")
        model._require_steps(1)
        mean, root, diffuse = model._start()
        return cls(mean, np.concatenate([root.T, np.eye(len(mean))[diffuse]]), len(mean))

    def undetermined(self) -> list[int]:
        """The states whose variance is still infinite."""
        return np.flatnonzero(self.root[self.proper :].any(0)).tolist()

    def require_determined(self, purpose: str, *, throughout: bool = False) -> None:
        if self.undetermined() or (throughout and self.proper < len(self.root)):
            which = f"state {listing(self.undetermined())}" if self.undetermined() else "all of the first state"
            raise InputError(
                f"the start is diffuse and the observations so far do not determine {which}, so there is no {purpose}; "
                "add observations, or give a finite initial_cov"
            )


def allocate(*shape: int, fill: float | None = None) -> np.ndarray:
    if math.prod(shape) > MAX_ENTRIES:
        raise InputError(
            f"a result of shape {shape} is over the limit of {MAX_ENTRIES:,} entries; ask for less at a time, or "
            "follow a long series with inference.KalmanFilter, which keeps only the present"
        )
    return np.empty(shape) if fill is None else np.full(shape, fill)


def _bar(description: str, total: int, long: bool) -> Any:
    return progress(description, total) if long else nullcontext()


def _chunk(model: LinearGaussian, y: np.ndarray, controls: np.ndarray | None, step: int) -> KalmanChunk:
    stop, size = step + len(y), model._states
    if step == 0:  # the first observation meets the prior, with no move
        transition, noise, drift = np.eye(size)[None], np.zeros((1, size, size)), np.zeros((1, size))
    else:
        transition = model._slots("transition", step - 1, stop - 1)
        noise = triangular_root(model._slots("transition_cov", step - 1, stop - 1))
        drift = model._drifts(controls, step - 1, stop - 1)
    covariance = np.ascontiguousarray(model._slots("observation_cov", step, stop))
    correlated = bool(np.count_nonzero(covariance) > np.count_nonzero(np.diagonal(covariance, axis1=1, axis2=2)))
    observation, offset = (model._slots(name, step, stop) for name in ("observation", "observation_offset"))
    return KalmanChunk(
        pad(transition.mT), pad(noise.mT), pad(drift), pad(observation), covariance, correlated, y - offset
    )


def run_filter(
    model: LinearGaussian,
    y: np.ndarray,
    controls: np.ndarray | None,
    outputs: FilterOutputs = _NO_OUTPUTS,
    tapes: list[SmootherTape] | None = None,
    state: FilterState | None = None,
) -> FilterState:
    """Filter `y` `[T, M]` from `state`, or from the prior. `controls` has a row for each move, so none into step 0."""
    state = state or FilterState.first(model)
    model._require_steps(state.steps + len(y))
    size, top, done, skipped = model._states, padded(model._states), 0, int(state.steps == 0)
    longest = max(16, _CHUNK_ENTRIES // (top + model._sensors) ** 2)
    with _bar("filtering", len(y), len(y) > longest) as bar:
        while done < len(y):
            sources = len(state.root)
            # A diffuse start is usually over in a few steps, so its chunks begin short.
            length = 1 if state.steps == 0 else longest if sources == size else min(longest, 2 * size + 2 + done)
            rows = slice(done, done + length)
            moves = None if controls is None else controls[max(done - skipped, 0) : done + length - skipped]
            chunk = _chunk(model, y[rows], moves, state.steps)
            width, tape = top, _NO_TAPE
            if tapes is not None:
                steps, extra = len(chunk.y), padded(sources)
                shapes = (steps, extra), (steps, sources, top + extra), (steps, sources, extra)
                width, tape = top + extra, SmootherTape(np.empty(steps, np.int64), *map(np.empty, shapes))
            mean, root = np.zeros((1, width)), np.zeros((sources, width))
            mean[0, :size], root[:, :size] = state.mean, state.root
            parts = FilterOutputs(*(array[rows] for array in outputs))
            taken, proper, gained, impossible = forward(chunk, mean, root, state.proper, parts, tape)
            reached = state.steps + taken
            if impossible:
                raise InputError(
                    f"y is impossible at step {reached}: the model gives a reading there no variance, but predicts "
                    "another value; add noise to observation_cov or transition_cov"
                )
            if not (math.isfinite(gained) and np.abs(root).max() < 1e153 and np.isfinite(mean).all()):
                raise InputError(
                    f"the filter overflowed by step {reached - 1}: a state that is not observed grows without bound, "
                    "or the numbers are too large to square"
                )
            if tapes is not None:
                tapes.append(tape._replace(slots=tape.slots[:taken]))
            kept = sources if proper < sources or root[size:].any() else size
            total = state.log_likelihood + gained
            state = FilterState(mean[0, :size], root[:kept, :size], min(proper, kept), reached, total)
            done += taken
            if bar is not None:
                bar.update(taken)
    return state


def _widened(values: np.ndarray, rows: int, tape: SmootherTape) -> np.ndarray:
    """Earlier chunks may have had more sources, for their diffuse start."""
    result = np.zeros((rows, tape.shifts.shape[1]))
    result[: len(values), : values.shape[1]] = values
    return result


def smooth(tapes: list[SmootherTape], mean: np.ndarray, covariance: np.ndarray) -> None:
    """Turn the filtered `mean` `[T, N]` into the smoothed one, and fill `covariance`."""
    stop, sources, source_cov = len(mean), np.zeros((1, 0)), np.eye(tapes[-1].roots.shape[1])
    with _bar("smoothing", stop, covariance.size > _CHUNK_ENTRIES) as bar:
        while tapes:
            tape = tapes.pop()
            sources, source_cov = _widened(sources, 1, tape), _widened(source_cov, tape.roots.shape[1], tape)
            rows, stop = slice(stop - len(tape.slots), stop), stop - len(tape.slots)
            smoother_loop.smooth(tape, sources, source_cov, mean[rows], covariance[rows])
            if bar is not None:
                bar.update(len(tape.slots))


def sample(tapes: list[SmootherTape], paths: np.ndarray, rng: np.random.Generator) -> None:
    """Turn `paths` `[S, T, N]`, each the filtered mean, into draws from the posterior."""
    count, stop = paths.shape[:2]
    sources = rng.standard_normal((count, tapes[-1].roots.shape[1]))
    with progress("drawing paths", stop) as bar:
        for tape in reversed(tapes):
            sources, stop = _widened(sources, count, tape), stop - len(tape.slots)
            noise = rng.standard_normal((count, len(tape.slots), tape.roots.shape[1]))
            smoother_loop.sample(tape, sources, noise, paths, stop, np.zeros((1, tape.roots.shape[2])))
            bar.update(len(tape.slots))

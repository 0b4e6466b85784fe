"""Repeats one step, given as a torch function, in a native loop. The step is compiled, and checked against itself."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubio.compiler.graph import Unsupported
from dubio.compiler.noise import FIRST_KEY
from dubio.compiler.paths import Path, Paths
from dubio.compiler.scalars import as_scalars
from dubio.core.isolation import in_float64
from dubio.core.progress import note, progress, waiting
from dubio.inference.programs.callback import PythonCallback
from dubio.inference.programs.eager import close
from dubio.inference.programs.target import traced
from dubio.inference.state_space.recursion import allocate
from dubio.native.jit import call, native

Step = Callable[..., dict[str, Tensor]]  # the carries and then the inputs, to the carries and then other results
Arrays = dict[str, np.ndarray]
_MOST_TRACES = 24  # each for one way through the step's branches
_CHECKS = 4  # steps that are compared with plain torch
_NUDGE = 1e-14
_CHUNK_COST, _EAGER_CHUNK = 10**8, 100


class Recursion(PythonCallback):
    """It keeps compiled code, and no step: each run brings its own, which must mean the same as the first.

    It belongs to one thread.
    """

    def __init__(self, what: str) -> None:
        self._what = what
        self._paths: Paths | None = None
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._traces = self._checks = 0

    @property
    def compiled(self) -> bool:
        return self._paths is not None

    def check_again(self) -> None:
        """Compare the next run's last step with plain torch."""
        self._checks = min(self._checks, _CHECKS - 1)

    def run(
        self,
        step: Step,
        carries: Sequence[np.ndarray],
        inputs: Sequence[np.ndarray],
        length: int,
        wanted: Sequence[str],
        *,
        reverse: bool = False,
    ) -> tuple[Arrays, list[np.ndarray], int]:
        """The `wanted` results `[length, ...]`, the last carries, and the number of steps that left those finite.

        Each input has a first axis of `length`, or of 1 if it is constant.
        """
        row = self._first_row(step, [*carries, *(each[-reverse] for each in inputs)])
        try:
            return self._run(row, len(carries), inputs, length, wanted, reverse)
        except Unsupported as reason:
            self._give_up(reason)
            return self.run(step, carries, inputs, length, wanted, reverse=reverse)

    def natively(self, step: Step, inputs: Sequence[np.ndarray]) -> Arrays | None:
        """All results of a step that carries nothing. None if it is not compiled, as the caller may then do better."""
        row = self._first_row(step, [each[0] for each in inputs])
        try:
            return self._run(row, 0, inputs, len(inputs[0]), list(self._shapes), False)[0] if self._paths else None
        except Unsupported as reason:
            self._give_up(reason)
            return None

    def _first_row(self, step: Step, arrays: list[np.ndarray]) -> np.ndarray:
        self._step, self._examples = step, [each.shape for each in arrays]
        row = np.concatenate([each.ravel() for each in arrays])
        if not self._shapes:
            self._prepare(row)
        return row

    def _run(
        self,
        row: np.ndarray,
        count: int,
        inputs: Sequence[np.ndarray],
        length: int,
        wanted: Sequence[str],
        reverse: bool,
    ) -> tuple[Arrays, list[np.ndarray], int]:
        places = _starts(dict(enumerate(self._examples)))
        varying = {place: each for place, each in enumerate(inputs, count) if len(each) > 1}
        source = np.concatenate([np.empty(0), *(each.ravel() for each in varying.values())])
        reads = _blocks([(places[place], each[0].size) for place, each in varying.items()], length)
        writes = _blocks([(self._starts[name], math.prod(self._shapes[name])) for name in wanted], length)
        store, results, done = np.empty(length * int(writes[:, 1].sum())), np.empty(self.outputs), 0
        if store.size > 2**28:
            allocate(length, max(writes[:, 1]))
        chunk = 1 + _CHUNK_COST // (self._paths.first.group(0).cost + 1) if self._paths else _EAGER_CHUNK
        with progress(self._what, length) if length > chunk else nullcontext() as bar:
            while done < length:
                # The first steps are checked, and the last, where the state has moved on.
                checks = self.compiled * (_CHECKS - self._checks)
                is_checked = checks > 0 and (done == length - 1 or (done < 3 and checks > 1))
                steps = 1 if is_checked else min(chunk, length - done - (checks > 0))
                time, entering = (length - 1 - done if reverse else done), row[: places[count]].copy()
                handle = self._paths.handle(self.handle()) if self._paths else self.handle()
                taken = _repeat(
                    handle, row, places[count], results, source, reads, store, writes, time, steps, reverse, self.stop
                )
                if self.failure is not None:
                    failure, self.failure, self.stop[0] = self.failure, None, 0
                    raise failure
                if is_checked:
                    self._check(np.concatenate([entering, row[places[count] :]]), results)
                done += taken
                if taken < steps:
                    break
                if bar is not None:
                    bar.update(taken)
        found = {
            name: store[start : start + length * size].reshape(length, *self._shapes[name])
            for name, (_, size, start) in zip(wanted, writes.tolist(), strict=True)
        }
        return found, [row[places[at] : places[at + 1]].reshape(self._examples[at]) for at in range(count)], done

    def __call__(self, row: np.ndarray) -> np.ndarray:
        """The native loop calls this where it has no code."""
        return self._paths(row[None], 0, self._flat)[0] if self._paths else self._flat(row)

    def _prepare(self, row: np.ndarray) -> None:
        shapes = {name: tuple(value.shape) for name, value in self._plain(row).items()}
        self._starts = _starts(shapes)
        super().__init__(len(row), self._starts[len(shapes)])
        try:
            with waiting("compiling the filter"):
                self._paths = Paths(self._trace(row), self._discover)
        except Unsupported as reason:
            self._give_up(reason)
        self._shapes = shapes

    def _give_up(self, reason: Unsupported) -> None:
        self._paths = None
        reason_text = str(reason).replace("a parameter", "the state")
        note(f"this state-space model runs eagerly, which is much slower, because {reason_text}")

    def _split(self, row: np.ndarray) -> list[Tensor]:
        parts = torch.tensor(row).split(list(map(math.prod, self._examples)))
        return [part.reshape(shape) for part, shape in zip(parts, self._examples, strict=True)]

    def _plain(self, row: np.ndarray) -> dict[str, Tensor]:
        with in_float64(), torch.no_grad():
            return self._step(*self._split(row))

    def _flat(self, row: np.ndarray) -> np.ndarray:
        return torch.cat([value.reshape(-1) for value in self._plain(row).values()]).numpy()

    def _trace(self, row: np.ndarray) -> Path:
        self._traces += 1
        with in_float64():
            _, outputs, guard = traced(lambda *tensors: list(self._step(*tensors).values()), self._split(row), {})
        return Path(guard and as_scalars([guard])[0], as_scalars(outputs))

    def _discover(self, row: np.ndarray) -> Path | None:
        if self._traces >= _MOST_TRACES:
            note("some steps of this filter run eagerly, because of branches on the state; torch.where avoids that")
            return None
        if (path := self._trace(row)).holds(row[None])[0]:
            self._check(row, path.group(0)(row[None])[0])
            return path
        return None

    def _check(self, row: np.ndarray, found: np.ndarray) -> None:
        self._checks += 1
        for name, value in self._plain(row).items():
            expected, place = value.numpy().ravel(), slice(self._starts[name], self._starts[name] + value.numel())
            if np.isfinite(expected).all() and not close(found[place], expected):
                # Rounding can explain it, as when sigma points lie very near the mean. Then a nudge does as much.
                nudges = np.random.default_rng(0).normal(0, _NUDGE, (2, len(row))) * (np.abs(row) < FIRST_KEY)
                moved = max(np.abs(self._flat(row * (1 + each))[place] - expected).max() for each in nudges)
                if (
                    self._flat(row)[place].tobytes() != expected.tobytes()
                    or not np.abs(found[place] - expected).max() < 30 * moved
                ):
                    raise Unsupported(f"its compiled form disagrees with it about the {name}")


def _starts(shapes: Mapping[Any, tuple[int, ...]]) -> dict[Any, int]:
    """Where each array begins in a flat one. The key after the last, their number, has the end."""
    starts, total = {}, 0
    for key, shape in shapes.items():
        starts[key], total = total, total + math.prod(shape)
    return starts | {len(shapes): total}


def _blocks(arrays: list[tuple[int, int]], length: int) -> np.ndarray:
    """For each array: its place in one step's row, its size there, and where all its steps begin in a flat store."""
    table, start = [], 0
    for place, size in arrays:
        table.append((place, size, start))
        start += length * size
    return np.array(table, np.int64).reshape(-1, 3)


@native
def _repeat(
    handle: Any,
    row: Any,
    carried: int,
    results: Any,
    source: Any,
    reads: Any,
    store: Any,
    writes: Any,
    time: int,
    steps: int,
    reverse: bool,
    stop: Any,
) -> int:
    """Returns the number of steps that left the carries finite. Unsigned indices need no test for wrapping round."""
    for taken in range(steps):
        for block in range(len(reads)):
            place, size, start = reads[block, 0], reads[block, 1], reads[block, 2]
            for i in range(size):
                row[np.uint64(place + i)] = source[np.uint64(start + time * size + i)]
        call(handle, row, results)
        for block in range(len(writes)):
            place, size, start = writes[block, 0], writes[block, 1], writes[block, 2]
            for i in range(size):
                store[np.uint64(start + time * size + i)] = results[np.uint64(place + i)]
        faults = stop[0]
        for i in range(carried):
            row[i] = results[i]
            faults += not abs(results[i]) < 1e153
        if faults:
            return taken
        time += -1 if reverse else 1
    return steps

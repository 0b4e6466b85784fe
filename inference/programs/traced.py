"""Any torch function of a few tensors, random or not, run natively on many inputs and checked against itself."""

import math
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubio.compiler.codegen import team
from dubio.compiler.codegen.executable import Handle
from dubio.compiler.gradient import gradient
from dubio.compiler.graph import Unsupported
from dubio.compiler.noise import KeepingCuts, KeyedNoise, random_keys
from dubio.compiler.paths import Path, Paths
from dubio.core.errors import InputError
from dubio.core.progress import note, progress, waiting
from dubio.inference.programs.callback import PythonCallback
from dubio.inference.programs.eager import close
from dubio.inference.programs.layout import Layout, Values
from dubio.inference.programs.target import traced

GRADIENT = "gradient"
_BLOCK = 2**18  # values at a time on each thread, which bounds the memory besides the result
_WORTH_THREADS, _BLOCK_COST = 10**7, 10**8  # operations


class TracedFunction(PythonCallback):
    """`function(*inputs)` gives named tensors. A row holds the inputs, flat, and then a key that fixes its randomness.

    With `differentiate`, the scalar named GRADIENT is replaced by its gradient in the first input. The input at each
    position in `limits` is an index below it. Build it and call it inside `isolated`.
    """

    def __init__(
        self,
        function: Callable[..., Values],
        examples: Sequence[Tensor],
        what: str,
        *,
        compile: bool = True,
        differentiate: bool = False,
        limits: Mapping[int, int] = {},
        strata: int = 0,
    ) -> None:
        self._function, self._examples, self._what = function, examples, what
        self._differentiate, self._limits, self._strata = differentiate, limits, strata
        self._native: Paths | None = None
        self._group = int(
            not differentiate
        )  # a path's first group is for native loops, and others share its guard's work
        self._vectorises, began = True, time.perf_counter()
        row = np.concatenate([*(example.detach().numpy().ravel() for example in examples), _keys(1)[0]])
        expected, tolerance = self._plain(row, keyed=compile)
        self.layout = Layout.of(expected)
        super().__init__(len(row), self.layout.size)
        if compile and self.layout.size:
            try:
                with waiting(f"compiling {what}"):
                    self._native = Paths(self._trace(row), self._trace)
                    self._compare(self.at_rows(row[None])[0], expected, tolerance)
            except Unsupported as reason:
                self.give_up(reason)
        self.compile_seconds = time.perf_counter() - began

    @property
    def compiled(self) -> bool:
        return self._native is not None

    @property
    def never_runs_python(self) -> bool:
        """Whether it is compiled and has no branch, so that a call needs no isolation."""
        return self._native is not None and not self._native.first.has_guard

    @property
    def cost(self) -> int:
        """Roughly the arithmetic of one call, as a count, so that choices based on it are repeatable."""
        if self._native is None:
            return 10**7
        path = self._native.first
        return (path.guarded if path.has_guard and self._group else path.group)(self._group).cost

    def give_up(self, reason: Unsupported) -> None:
        self._native = None
        note(f"{self._what} runs eagerly, which is much slower, because {reason}")

    def handle(self) -> Handle:
        if self._native and self.never_runs_python:
            return self._native.first.group(self._group).handle()
        return self._native.handle(super().handle()) if self._native else super().handle()

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        return self.at_rows(inputs[None])[0]

    def at_rows(self, rows: np.ndarray) -> np.ndarray:
        """The flat outputs. It may raise `Unsupported`, at a branch that cannot be compiled."""
        return (
            self._native(rows, self._group, self._flat) if self._native else np.array([self._flat(row) for row in rows])
        )

    def confirm(self, row: np.ndarray) -> None:
        if self._native:
            self._compare(self(row), *self._plain(row, keyed=True))

    def each(self, count: int, *inputs: Tensor) -> Values:
        """The outputs `[count, ...]` for inputs `[count, ...]`, each with fresh randomness."""
        if self._native:
            try:
                return self._natively([*(each.reshape(count, -1).numpy() for each in inputs), _keys(count)])
            except Unsupported as reason:
                self.give_up(reason)
        if self._differentiate or not self.layout.size:
            rows = np.hstack([*(each.reshape(count, -1).numpy() for each in inputs), _keys(count)])
            return self.layout.split(torch.from_numpy(self.at_rows(rows) if self.layout.size else rows[:, :0]))
        with torch.no_grad():
            found = for_each_draw(lambda one: self._function(*one), inputs, count, self._what, self._vectorises)
        return {name: value.double().contiguous() for name, value in found.items()}

    def _natively(self, columns: list[np.ndarray]) -> Values:
        count = len(columns[-1])
        results = {name: np.empty((count, at.stop - at.start)) for name, at in self.layout.slices.items()}
        block = max(1, min(_BLOCK // (self._inputs + self.outputs), _BLOCK_COST // (self.cost + 1)))

        def fill(start: int) -> int:
            table = self.at_rows(np.hstack([column[start : start + block] for column in columns]))
            for name, at in self.layout.slices.items():
                results[name][start : start + block] = table[:, at]
            return len(table)

        workers = team.cores() if count * self.cost > _WORTH_THREADS else 1
        pool = ThreadPoolExecutor(workers, initializer=team.CORES.set, initargs=(1,))
        try:
            with progress(self._what, count, "draw") as bar:
                for done in pool.map(fill, range(0, count, block)):
                    bar.update(done)
        finally:
            pool.shutdown(cancel_futures=True)
        last = np.concatenate([column[-1] for column in columns])
        self._compare(np.concatenate([each[-1] for each in results.values()]), *self._plain(last, keyed=True))
        return {
            name: torch.from_numpy(each).reshape(count, *self.layout.shapes[name]) for name, each in results.items()
        }

    def _split(self, row: np.ndarray) -> list[Tensor]:
        *parts, key = torch.tensor(row).split([*(example.numel() for example in self._examples), 1])
        inputs = [part.reshape(like.shape).to(like.dtype) for part, like in zip(parts, self._examples, strict=True)]
        return [*inputs, key.reshape(())]

    def _noise(self, key: Tensor) -> KeyedNoise:
        # A check is a branch, and a gradient behind one would do its work twice.
        return KeyedNoise(key, strata=self._strata, checks=not self._differentiate)

    def _plain(self, row: np.ndarray, *, keyed: bool) -> tuple[Values, float]:
        """The outputs through torch, and the tolerance of its gradient. Only `keyed` draws are the native ones."""
        *inputs, key = self._split(row)
        noise = self._noise(key)
        with torch.random.fork_rng([]), noise if keyed or self._strata else nullcontext():
            torch.default_generator.manual_seed(int(row[-1]))
            with torch.set_grad_enabled(self._differentiate):
                inputs[:1] = [each.requires_grad_() if self._differentiate else each for each in inputs[:1]]
                outputs = self._function(*inputs)
                if self._differentiate:
                    outputs[GRADIENT] = torch.autograd.grad(outputs[GRADIENT] + 0 * inputs[0].sum(), inputs[0])[0]
        return {name: value.detach() for name, value in outputs.items()}, 1e-2 if noise.drew_gammas else 1e-5

    def _flat(self, row: np.ndarray) -> np.ndarray:
        try:
            return self.layout.join(self._plain(row, keyed=self.compiled)[0]).numpy()
        except torch.linalg.LinAlgError:
            return np.full(self.outputs, math.nan)

    def _trace(self, row: np.ndarray) -> Path:
        def outputs(*inputs: Tensor) -> list[Tensor]:
            with KeepingCuts() if self._differentiate else nullcontext(), self._noise(inputs[-1]):
                found = self._function(*inputs[:-1])
            if Layout.of(found).shapes | {GRADIENT: ()} != self.layout.shapes | {GRADIENT: ()}:
                raise Unsupported("its sites or their shapes change from run to run")
            return [found[name] for name in self.layout.shapes]

        inputs, nodes, guard = traced(outputs, self._split(row), dict(self._limits))
        if self._differentiate:
            position = list(self.layout.shapes).index(GRADIENT)
            nodes[position] = gradient(nodes[position], inputs[0])
        return Path(guard, *[[]] * self._group, nodes)

    def _compare(self, flat: np.ndarray, expected: Values, tolerance: float) -> None:
        is_finite = all(value.isfinite().all() for value in expected.values())
        for name, at in self.layout.slices.items():
            plain = expected[name].double().numpy().ravel() if name in expected else np.zeros(0)
            if name == GRADIENT and self._differentiate:
                if is_finite and not close(flat[at], plain, tolerance):
                    raise Unsupported("its compiled gradient disagrees with torch's, which no_grad() can cause")
            elif plain.shape != flat[at].shape or not close(flat[at], plain):
                self._vectorises = False  # the cause may be NumPy's random numbers, which vmap would draw only once
                raise Unsupported(f"its compiled form disagrees with it about {name!r}")


def _keys(count: int) -> np.ndarray:
    return random_keys(np.random.default_rng(int(torch.randint(2**62, ()))), count)


def for_each_draw(
    function: Callable[[Any], Values], draws: Any, count: int, description: str, vectorise: bool = True
) -> Values:
    """`function` of each slice of `draws`, a nest of tensors with a leading axis `count`, stacked along that axis."""
    if vectorise:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "There is a performance drop")  # users did not ask for vmap
                return torch.vmap(lambda one, _: function(one), randomness="different")(draws, torch.empty(count))
        except InputError:
            raise
        except (RuntimeError, TypeError, ValueError):
            pass  # vmap cannot follow a branch on a value, a write in place, or some of the samplers
    results = []
    with progress(description, count, "draw") as bar:
        for position in range(count):
            results.append(function(torch.utils._pytree.tree_map(lambda leaf, at=position: leaf[at], draws)))
            bar.update()
    if changing := set.union(*map(set, results)) - set.intersection(*map(set, results)):
        raise InputError(f"the site {min(changing)!r} exists in some runs of the program but not in others")
    return {name: torch.stack([result[name] for result in results]) for name in results[0]}

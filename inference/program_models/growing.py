"""The posterior of a program's few parameters as its rows grow in number, with no new code and no Markov chain.

The density is compiled once, for a block of any rows. Draws from a Student-t around its mode are resampled by their
importance weights (Rubin, 1987), and those weights say whether the result can be trusted.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pyro
import torch
from pyro.poutine.messenger import Messenger
from scipy.special import logsumexp, softmax
from torch import Tensor

from dubio.compiler.graph import Unsupported
from dubio.core.isolation import isolated
from dubio.core.protocols import Model
from dubio.core.randomness import numpy_stream
from dubio.inference.program_models.kept import kept
from dubio.inference.programs.density import Density
from dubio.inference.programs.layout import Values
from dubio.inference.programs.mode import Mode, refine_mode
from dubio.inference.programs.program import Program
from dubio.inference.programs.sites import Message, Sites, transform_of
from dubio.inference.programs.traced import GRADIENT, TracedFunction
from dubio.ode import ROUGH, short_spans

_BLOCK, _MOST_PARAMETERS = 32, 40
_FIRST_STARTS = 4  # from the prior; a later fit has one of those, and the last fit's draws
_DRAWS, _FEWEST_EFFECTIVE, _FREEDOM = 256, 25, 10.0
_ROUNDS = 4  # of importance sampling, each from the weighted moments of the last
_RIVAL = 5.0  # another mode matters unless its log mass is lower by this much
_ASIDE = 0.05  # at a very narrow mode itself, the density would be all rounding
_VALUE = "log density"


class _Unconstraining(Messenger):
    """Runs the program at the `given` values, or else at a draw from the prior, and keeps their coordinates."""

    def __init__(self, density: Density, given: Values) -> None:
        super().__init__()
        self.point, self._density, self._given = np.zeros(density.size), density, given

    def _pyro_sample(self, message: Message) -> None:
        if (name := message["name"]) in self._density.shapes:
            message["value"] = self._given[name] if name in self._given else message["fn"].sample()
            self.point[self._density.slices[name]] = transform_of(message).inv(message["value"]).reshape(-1).numpy()


class _Posterior:
    """The log density and its gradient on all rows, from code for one block."""

    def __init__(self, code: TracedFunction, x: Tensor, y: Tensor) -> None:
        blocks, self.code = -(-len(x) // _BLOCK), code
        # The last block is filled up with copies of the first row, and one more block takes those away again.
        rows = np.r_[np.arange(len(x)), np.zeros((blocks + 1) * _BLOCK - len(x), int)]
        shares = np.zeros((blocks + 1, 3))  # of the likelihood and of the prior; and a key, for which there is no use
        shares[:, 0], shares[0, 1] = [*[1.0] * blocks, len(x) / _BLOCK - blocks], 1.0
        size = code.layout.shapes[GRADIENT][0]
        parts = [each.numpy()[rows].reshape(blocks + 1, -1) for each in (x, y)]
        self._table, self._summed = np.hstack([np.zeros((blocks + 1, size)), *parts, shares]), 1 + size

    @np.errstate(invalid="ignore", over="ignore")
    def outputs(self, point: np.ndarray) -> np.ndarray:
        """The log density, its gradient and the sites' values."""
        self._table[:, : len(point)] = point
        found = self.code.at_rows(self._table)
        found[0, : self._summed] = found[:, : self._summed].sum(0)
        found[0, 0] = found[0, 0] if np.isfinite(found[0, : self._summed]).all() else -np.inf
        return found[0]

    def __call__(self, point: np.ndarray) -> np.ndarray:
        return self.outputs(point)[: self._summed]


def _compiled(block: Density, point: np.ndarray) -> TracedFunction:
    def outputs(point: Tensor, x: Tensor, y: Tensor, shares: Tensor) -> Values:
        run = Density(block.program.on((x, y)), block.sites).run(point)
        total = shares[0] * run.terms.pop("y") + shares[1] * run.log_density
        return {_VALUE: total, GRADIENT: total} | {f"site {name}": run.values[name] for name in block.shapes}

    examples = [torch.from_numpy(point), *block.program.arguments[0], torch.ones(2)]
    return TracedFunction(outputs, examples, "the program", differentiate=True)


def resampled(model: Model, program: Program, sites: Sites, seed: int, earlier: Values | None) -> Values | None:
    """Draws `[1, K, ...]` of the sites, which all rows share; or None if they need a sampler."""
    (x, y), rng = program.arguments[0], numpy_stream(seed, "resampling")
    if sites.has_discrete() or sites.parameters or sites.fillers or not sites.latent:
        return None
    rows, whole = torch.arange(_BLOCK) % len(x), Density(program, replace(sites, deterministic={}))
    block = Density(program.on((x[rows], y[rows])), whole.sites)
    if whole.size > _MOST_PARAMETERS:
        return None

    def coordinates(given: Values) -> np.ndarray:
        with torch.no_grad(), pyro.validation_enabled(False), short_spans(ROUGH), _Unconstraining(block, given) as run:
            block.program()
        return np.nan_to_num(run.point, posinf=0.0, neginf=0.0)

    with isolated(seed), short_spans():
        try:
            warm = [coordinates({name: values[0] for name, values in earlier.items()})] if earlier else []
            starts = [*warm, *(coordinates({}) for _ in range(1 if earlier else _FIRST_STARTS))]
            # Beside the last mode, or amid the prior: a wild point can take an ODE hundreds of steps in Python.
            usual = warm[0] + _ASIDE if warm else np.mean(starts, 0)
            with torch.no_grad():
                plain = ((start, float(whole.run(torch.from_numpy(start)).log_density)) for start in (usual, *starts))
                probe, expected = next(pair for pair in plain if np.isfinite(pair[1]))

            def is_right(code: TracedFunction) -> bool:
                """It is not if a row's density depends on the other rows, or the prior on any."""
                return code.compiled and bool(np.isclose(_Posterior(code, x, y)(probe)[0], expected, 1e-5, 1e-3))

            form = (x.shape[1:], y.shape[1:], tuple(whole.shapes.items()))
            if (code := kept(model, form, lambda: _compiled(block, probe), is_right)) is None:
                return None
            posterior = _Posterior(code, x, y)
            mode = _only_mode(posterior, starts, whole.coordinate_names(), rng)
            table = None if mode is None else _importance_resampled(posterior.outputs, mode, rng)
        except (Unsupported, StopIteration, RuntimeError, IndexError, ValueError):
            return None  # if the fault is the program's own, the sampler raises it again
    if table is None:
        return None
    found = code.layout.split(torch.from_numpy(table)[None])
    return {name: found[f"site {name}"].clone() for name in whole.shapes}


@np.errstate(all="ignore")
def _only_mode(
    posterior: _Posterior, starts: list[np.ndarray], names: list[str], rng: np.random.Generator
) -> Mode | None:
    """The highest mode that is reached from the starts, unless another has a like mass."""
    usable = [start for start in starts if np.isfinite(posterior(start)[0])]
    modes = [refine_mode(posterior, start, np.ones(len(start)), names, True, rng, 100, 1e-2) for start in usable]
    if not modes:
        return None
    heights = np.array([posterior(mode.point)[0] for mode in modes])
    best = modes[int(heights.argmax())]
    for mode, height in zip(modes, heights, strict=True):
        distance = np.square(np.linalg.solve(best.root(), mode.point - best.point)).sum()
        if height > heights.max() - _RIVAL and distance > 4 * _RIVAL + len(names):
            return None
    return best


def _importance_resampled(
    outputs: Callable[[np.ndarray], np.ndarray], mode: Mode, rng: np.random.Generator
) -> np.ndarray | None:
    centre, root, size = mode.point, mode.root(), len(mode.point)
    for _ in range(_ROUNDS):
        half = rng.standard_normal((_DRAWS // 2, size)) / np.sqrt(rng.chisquare(_FREEDOM, (_DRAWS // 2, 1)) / _FREEDOM)
        offsets = np.concatenate([half, -half])
        table = np.array([outputs(centre + root @ offset) for offset in offsets])
        logs = table[:, 0] + (_FREEDOM + size) / 2 * np.log1p(np.square(offsets).sum(1) / _FREEDOM)
        if not np.isfinite(logsumexp(logs)):
            return None
        weights = softmax(logs)
        if (effective := 1 / np.square(weights).sum()) >= _FEWEST_EFFECTIVE:
            chosen = weights.cumsum().searchsorted((np.arange(_DRAWS) + rng.random()) / _DRAWS)
            return table[rng.permutation(chosen.clip(max=_DRAWS - 1))]
        mean, trust = weights @ offsets, effective / (effective + size)
        spread = trust * (weights * (offsets - mean).T) @ (offsets - mean) + (1 - trust) * np.eye(size)
        centre, root = centre + root @ mean, root @ np.linalg.cholesky(spread)
    return None

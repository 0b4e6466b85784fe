"""Stochastic variational inference: the guide's start, its learning-rate schedule, and when to stop."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from dubio.core.errors import InputError
from dubio.core.isolation import isolated
from dubio.core.randomness import numpy_stream
from dubio.core.settings import Count, Positive
from dubio.inference.approximations.accuracy import check_gaussian
from dubio.inference.approximations.guide_fitting import first_guide, result_of, train_guide
from dubio.inference.approximations.svi_loop import natural_gradient_steps
from dubio.inference.programs.approximation import Approximation
from dubio.inference.programs.guides.families import CoordinateGuide
from dubio.inference.programs.guides.own import prepared
from dubio.inference.programs.method import ProgramMethod, Result
from dubio.inference.programs.minibatches import MinibatchTargets, prepare_minibatches
from dubio.inference.programs.program import Program
from dubio.inference.programs.sites import Sites
from dubio.inference.programs.target import with_eager_fallback
from dubio.inference.programs.threads import check_running, in_threads, single_threaded_blas

_FULL_RANK_UP_TO, _FLOW_UP_TO = 32, 500
_SNAPSHOTS = 10  # in each stage
_STAGE_LENGTH = 20.0  # steps times rate


@dataclass(frozen=True, kw_only=True)
class SVI(ProgramMethod, kind="svi"):
    """Fits a Gaussian on the unconstrained sites by maximising the ELBO, as in ADVI (Kucukelbir et al., 2017).

    Unlike ADVI it starts from Laplace's approximation where that is best, takes natural-gradient steps with antithetic
    draws and the path derivative (Roeder, Wu and Duvenaud, 2017), and averages its iterates. The low-rank guide is that
    of Ong, Nott and Smith (2018). For a `NeuralNetwork` this is Bayes by backprop (Blundell et al., 2015).

    Any other guide, and any program with parameters to learn, is fitted by Adam at a rate that it sets itself, after
    L-BFGS on fixed draws where the ELBO is smooth and cheap (as in Giordano, Ingram and Broderick, 2024).

    Args:
        guide: The family; your own Pyro guide; or a Pyro autoguide, as a class or an instance. "auto" is full-rank up
            to 32 dimensions, and low-rank beyond. "flow" bends that Gaussian with an inverse autoregressive flow
            (Kingma et al., 2016), for skewed, curved or funnel-shaped posteriors in up to 500 dimensions.
        rank: That of a low-rank guide.
        batch_size: The rows in each step. None is a plate's `subsample_size`; or else, for a Gaussian guide and no
            parameters, 512 if there are over 10,240.
        steps: The most steps to take.
        tolerance: It stops when no mean moves by this share of its sd, and no sd by this share of itself. Under
            Adam it stops when a stage gains fewer nats than this; for a network, than this for every 20 rows.
        draws: How many draws to take from the fitted guide.
    """

    guide: Literal["auto", "mean_field", "low_rank", "full_rank", "flow"] | Callable[..., Any] = "auto"
    rank: Count = 8
    batch_size: Count | None = None
    steps: Count = 400_000
    tolerance: Positive = 0.04
    draws: Count = 4000

    _learns_parameters = True

    def _run(self, program: Program, sites: Sites, seed: int, compile: bool) -> Result:
        rng = numpy_stream(seed, "svi")
        settings = self._training(rng, compile)
        if callable(self.guide):
            guide = prepared(self.guide, program.function, sites)
            return result_of(*train_guide(program, sites, guide, **settings), self.draws, compile)
        size = _coordinates(sites)
        if self.guide == "flow" and size > _FLOW_UP_TO:
            raise InputError(f'guide="flow" takes at most {_FLOW_UP_TO} latent values, not {size:,}; use NUTS')
        if sites.parameters:
            guide = first_guide(program, sites, self._family(size), self.rank, rng)
            elbo, training = train_guide(program, sites, guide, **settings)
            gaussian: Any = elbo.guide.function
        else:
            result = self._fit_gaussian(program, sites, rng, compile)
            if self.guide != "flow":
                return result
            gaussian = result.guide
        if self.guide == "flow" and size:
            program.parameters.forget(gaussian.values)
            elbo, training = train_guide(program, sites, gaussian.as_flow(), **settings)
        return result_of(elbo, training, self.draws, compile)

    def _learn_parameters(self, program: Program, sites: Sites, seed: int) -> list[str]:
        """Trains the program's parameters for another method, and gives the reasons to doubt them."""

        def train(compile: bool) -> list[str]:
            rng = numpy_stream(seed, "svi")
            guide = first_guide(program, sites, self._family(_coordinates(sites)), self.rank, rng)
            return train_guide(program, sites, guide, **self._training(rng, compile))[1].problems

        with isolated(seed), single_threaded_blas():
            return with_eager_fallback(train, self.compile)

    def _training(self, rng: np.random.Generator, compile: bool) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("steps", "tolerance", "batch_size")}
        return own | {"rng": rng, "compile": compile}

    def _family(self, size: int) -> str:
        automatic = "full_rank" if size <= _FULL_RANK_UP_TO else "low_rank"
        return "point" if not size else automatic if self.guide in ("auto", "flow") else str(self.guide)

    def _fit_gaussian(self, program: Program, sites: Sites, rng: np.random.Generator, compile: bool) -> Result:
        setup = prepare_minibatches(program, sites, self.batch_size, rng, compile)
        start = self._start(setup, rng)
        ((gaussian, statistics, problems),) = in_threads(
            setup.batched, 1, None, "SVI", lambda _, counter: self._optimise(setup, *start, rng, counter)
        )
        points = gaussian.draw(self.draws, rng)
        if setup.batched is not setup.full:
            setup.batched.confirm(points[-1])
        diagnostics, more_problems = check_gaussian(setup.full, gaussian, points)
        result = Result.of(setup.full, points[None], statistics | diagnostics, problems + more_problems, gaussian)
        return replace(result, guide=CoordinateGuide.from_gaussian(program.function, sites, gaussian))

    def _start(self, setup: MinibatchTargets, rng: np.random.Generator) -> tuple[Approximation, float]:
        """The best of several guides, and its ELBO. The mode gives all scales, but can lie far from the mass."""
        mode, size = setup.mode, setup.full.size
        family = self._family(size)
        rank = {"mean_field": 0, "low_rank": min(self.rank, size), "full_rank": size}[family]

        def guide_at(mean: np.ndarray, sd: np.ndarray) -> Approximation:
            if family == "full_rank":
                return Approximation(mean, np.zeros(size), np.diag(sd))
            return Approximation(mean, sd, sd[:, None] * rng.normal(0, 0.3 / math.sqrt(size), (size, rank)))

        starts = [guide_at(setup.full.start(rng), np.full(size, 0.1)), guide_at(np.zeros(size), np.full(size, 0.1))]
        if not mode.unconverged:
            starts.append(guide_at(mode.point, mode.sd))
        if not mode.unconverged and mode.vectors is not None and rank:
            widest = _aligned(mode.root()[:, :rank], starts[-1].factor, mode.sd[:, None])
            starts.append(starts[-1]._replace(factor=widest))

        def elbo(guide: Approximation) -> float:
            points = guide.draw(9, rng)
            # Subtracting the guide's own log density removes the noise wherever the guide fits.
            values = setup.full.at_rows(points)[:, 0] + (guide.squared_distances(points) - size) / 2
            return float(np.nan_to_num(values, nan=-1e300, neginf=-1e300).mean()) + guide.entropy()

        return max(((guide, elbo(guide)) for guide in starts), key=lambda start: start[1])

    def _optimise(
        self, setup: MinibatchTargets, guide: Approximation, elbo: float, rng: np.random.Generator, counter: np.ndarray
    ) -> tuple[Approximation, dict[str, np.ndarray], list[str]]:
        """Works in stages. The rate halves, and a stage doubles, once the ELBO has stopped rising."""
        size = len(guide.mean)
        rate, margin = min(0.1, 0.5 / (guide.factor.shape[1] + 2)), 2 + size / 4
        elbos, change, undefined = [elbo], math.inf, 0.0
        while counter[0] < self.steps and change > self.tolerance:
            steps = min(_STAGE_LENGTH / rate, self.steps - counter[0])
            with np.errstate(all="ignore"):
                snapshots, elbo, undefined = _stage(setup, guide, rate, steps, elbos[-1] - 10 * margin, rng, counter)
            if not elbo > elbos[-1] - margin:
                # The noise was too much for this rate. The margin grows in case the last ELBO was merely lucky.
                rate, margin = rate / 2, margin * 1.5
                continue
            previous, guide = guide, _average(snapshots)
            sd = guide.marginal_sd
            changes = np.abs([(guide.mean - previous.mean) / sd, np.log(sd / previous.marginal_sd)])
            change = changes.max() if len(elbos) > 1 else math.inf
            rate /= 1 if len(elbos) > 1 and elbo > elbos[-1] + 1 else 2
            elbos.append(elbo)
        problems = []
        if not change <= self.tolerance:
            problems.append(f"the guide was still changing after {self.steps} steps; allow more, or larger batches")
        if undefined > 0.01:
            problems.append("the guide covers values at which the program is undefined; constrain those sites")
        constant = size / 2 * math.log(2 * math.pi * math.e)
        return guide, {"elbo": np.array(elbos) + constant, "steps": np.array(counter[0])}, problems


def _stage(
    setup: MinibatchTargets,
    guide: Approximation,
    rate: float,
    steps: float,
    abort_below: float,
    rng: np.random.Generator,
    counter: np.ndarray,
) -> tuple[list[Approximation], float, float]:
    """Snapshots of the guide, their mean ELBO less a constant, and the share of steps with no finite density."""
    target, length = setup.batched, math.ceil(steps / _SNAPSHOTS)
    state = guide.mean.copy(), guide.sd.copy(), guide.factor.T.copy(order="C")
    snapshots, elbos, failures = [], [], 0
    for _ in range(_SNAPSHOTS):
        (mean, sd), value, failed = natural_gradient_steps(
            target.handle(), setup.anchor, target.batch, state, rate, length, rng, target.stop, counter
        )
        check_running(target)
        snapshots.append(Approximation(mean, sd, state[2].T.copy()))
        elbos.append(value + snapshots[-1].entropy() if failed < length else -math.inf)
        failures += failed
        if not elbos[-1] > abort_below:
            return snapshots, -math.inf, failures / (length * len(snapshots))
    return snapshots, float(np.mean(elbos)), failures / (length * _SNAPSHOTS)


def _average(guides: list[Approximation]) -> Approximation:
    """The guide with the average mean and covariance. Factors cannot be averaged, as each may be rotated."""
    mean, sd = np.mean([g.mean for g in guides], 0), np.sqrt(np.mean([g.sd**2 for g in guides], 0))
    rank, scale = guides[0].factor.shape[1], guides[0].marginal_sd[:, None]
    stacked = np.nan_to_num(np.concatenate([g.factor for g in guides], 1) / scale) / math.sqrt(len(guides))
    left, lengths, _ = np.linalg.svd(stacked, full_matrices=False)
    parts = scale * left * lengths
    factor = _aligned(parts[:, :rank], guides[0].factor, scale)
    return Approximation(mean, np.sqrt(sd**2 + np.square(parts[:, rank:]).sum(1)), factor)


def _aligned(factor: np.ndarray, reference: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """The factor of the same covariance that is nearest to `reference` (orthogonal Procrustes), in units of `scale`.

    A rounding error can flip or turn the vectors of a decomposition. The same noise would then give other draws.
    """
    left, _, right = np.linalg.svd(np.nan_to_num((factor / scale).T @ (reference / scale)))
    return factor @ left @ right


def _coordinates(sites: Sites) -> int:
    return sum(math.prod(latent.free_shape) for latent in sites.latent.values() if not latent.discrete)

"""Fits one outcome as results arrive. A fit depends on the rows alone, so a campaign resumes exactly from its table."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor

from dubio.agents.optimization.fitting import hyperparameters, wild
from dubio.agents.optimization.fitting.forecast import ModelAverage
from dubio.agents.optimization.fitting.hyperparameters import Hyperposterior, NoiseAlone
from dubio.agents.optimization.fitting.inputs import ModelInputs
from dubio.agents.optimization.fitting.mixture import ProcessMixture
from dubio.agents.optimization.fitting.outcomes import UNBOUNDED, OutcomeModel, WildResults
from dubio.agents.optimization.spaces import Space
from dubio.agents.optimization.threads import threads_for
from dubio.core.layout import Layout
from dubio.core.posterior import Part, Posterior
from dubio.core.protocols import Method, Model
from dubio.core.randomness import derive, numpy_stream
from dubio.core.scaling import Scaling, Units
from dubio.core.storage import uses_own_class
from dubio.inference import Exact
from dubio.inference.fitting import refit
from dubio.inference.warping import Warp, YeoJohnsonWarp
from dubio.models import GaussianProcess, kernels
from dubio.models.likelihoods import models_counts

_FIRST_CHECKPOINT = 8
_MOST_INFLATION = 3.0
# Up to so many results: the sampler's steps, the draws that figures use, and those that acquisitions use. The more
# results, the more each draw costs and the less the draws differ.
_EFFORT = {30: (48, 24, 6), 80: (24, 12, 4), 160: (12, 6, 3), 500: (4, 2, 2), math.inf: (0, 1, 1)}
# Acquisitions see one Gaussian with the mixture's variance, which its roughest draw dominates, so they would explore
# more than the mixture warrants. Their draws are therefore this share as far from the mode.
_TEMPERING = 0.5
_DECADES = 1000  # results of one sign that span this ratio may be smoother on a log scale
_CERTAIN = 0.99
_BORROWED_RUNS = 4  # what earlier campaigns count for in the outcome's scale
# An earlier campaign whose spread is this far from the present one's may be in other units. That reading has a free
# scale, for which it pays these nats.
_OTHER_SCALE, _COST_OF_A_SCALE = 1.6, 3.0
_UNEXPLAINED = 0.1  # the share of an earlier campaign's variance that is taken to be left where its prediction is flat


def default_model(space: Space) -> Model:
    """The default as a model that any method can fit."""
    median, sd = hyperparameters.LENGTHSCALE_PRIOR
    lengths = median * math.sqrt(len(ModelInputs(space).groups)), sd
    kernel = kernels.Matern(lengthscale_prior=lengths, variance_prior=hyperparameters.VARIANCE_PRIOR)
    return GaussianProcess(kernel=kernel, noise_prior=hyperparameters.NOISE_PRIOR, relative_priors=True, restarts=1)


class Fitter(ABC):
    """`sign` is 1 where more is better, -1 where less is, and 0 where neither is."""

    def __init__(self, inputs: ModelInputs, sign: float, seed: int, bounds: tuple[float, float] = UNBOUNDED) -> None:
        self._inputs, self._sign, self._seed, self._bounds = inputs, sign, seed, bounds

    def __call__(self, features: Tensor, values: Tensor, needed: Tensor | None = None) -> OutcomeModel | None:
        """None until two of the `values` `[N]` are not blank. The runs marked as `needed` are not too bad to use."""
        if (known := ~values.isnan()).sum() < 2:
            return None
        with threads_for(len(values)):
            fit = self._fit(features[known], values[known], (~known if needed is None else needed)[known])
        ordinary = torch.ones_like(known)
        if fit.ordinary is not None:
            ordinary[known] = fit.ordinary
        return replace(fit, bounds=self._bounds, ordinary=ordinary)

    @abstractmethod
    def _fit(self, features: Tensor, values: Tensor, needed: Tensor) -> OutcomeModel: ...


class GivenFitter(Fitter):
    """Any model and method, on rows that only ever grow.

    A fit starts from the one at the last checkpoint (8, 12, 18, ... rows), not from whichever came before.
    """

    def __init__(
        self,
        inputs: ModelInputs,
        sign: float,
        seed: int,
        bounds: tuple[float, float] = UNBOUNDED,
        *,
        model: Model,
        method: Method,
        warp: bool = False,
        inflate: bool = False,
    ) -> None:
        super().__init__(inputs, sign or 1.0, seed, bounds)
        self._model, self._method, self._warp = model, method, warp and bool(sign)
        self._hyperparameters = len(inputs.space.factors) + 3 if inflate else 0
        # Built-in models fit the negated outcome when minimising, so that both directions give the same picks.
        # A user's code, a given mean or a likelihood for counts speaks of the outcome as it is.
        own = sign < 0 and (model._has_own_program or model._holds_own_code() or uses_own_class([model, method]))
        as_it_is = own or getattr(model, "mean", None) is not None or models_counts(model)
        self._orientation = 1.0 if as_it_is else self._sign
        # Two points with the mean and the spread of a uniform design fix the scaling, wherever the runs cluster.
        sides = torch.tensor([[-1.0], [1.0]], dtype=torch.float64)
        self._reference = inputs.cube.to_user(0.5 + sides / math.sqrt(12))
        if inputs.trends:
            trends = inputs(inputs.space._cube.to_user(inputs.space._sample(256, 0)))[:, len(inputs.groups) :]
            self._reference = torch.cat([self._reference, Units.of(trends).to_user(sides)], 1)
        self._checkpoint: tuple[int, OutcomeModel] | None = None

    def _fit(self, features: Tensor, values: Tensor, needed: Tensor) -> OutcomeModel:
        x, y, rows = self._inputs(features), self._orientation * values[:, None], _FIRST_CHECKPOINT
        if len(y) < rows or self._model._has_own_program:  # a program's methods start afresh
            return self._refit(x, y, None)
        while rows + rows // 2 <= len(y):
            rows += rows // 2
        if self._checkpoint is None or self._checkpoint[0] != rows:
            self._checkpoint = rows, self._refit(x[:rows], y[:rows], None)
        return self._checkpoint[1] if rows == len(y) else self._refit(x, y, self._checkpoint[1].posterior)

    def _refit(self, x: Tensor, y: Tensor, start: Posterior | None) -> OutcomeModel:
        warp = YeoJohnsonWarp.of(y) if self._warp else None
        y = warp.to_model(y) if warp else y
        posterior = refit(self._model, self._method, x, y, derive(self._seed, len(y)), start, self._reference)
        units = Units.of(y)
        standard = Units(units.shift, units.scale * self._sign * self._orientation)
        # Hyperparameters that were tuned on a few runs overfit them. This is Akaike's (1970) final prediction error.
        inflation = min((len(y) + self._hyperparameters) / max(len(y) - self._hyperparameters, 1), _MOST_INFLATION)
        return OutcomeModel(posterior, self._inputs, self._orientation, warp, standard, inflation=inflation)


def event_fitter(space: Space, seed: int) -> GivenFitter:
    """For a regression of zeros and ones. Events with no pattern end up in its noise."""
    return GivenFitter(ModelInputs(space), 1.0, seed, model=GaussianProcess(), method=Exact())


class DefaultFitter(Fitter):
    """Averages over a Gaussian process's hyperparameters and over noise alone, and leaves out wild results.

    `spreads` are the variances of the results of the earlier campaigns that are among the `inputs`.
    """

    def __init__(
        self,
        inputs: ModelInputs,
        sign: float,
        seed: int,
        bounds: tuple[float, float] = UNBOUNDED,
        spreads: Sequence[float] = (),
    ) -> None:
        super().__init__(inputs, sign, seed, bounds)
        self._model, self._orientation = default_model(inputs.space), sign or 1.0
        self._spreads = torch.tensor(spreads, dtype=torch.float64)

    def _fit(self, features: Tensor, values: Tensor, needed: Tensor) -> OutcomeModel:
        space, x, y = self._inputs.space, self._inputs(features), self._orientation * values
        points, sample = space._cube.to_model(features), cache(lambda: space._sample(256, 0))
        peak = wild.lone_peak(y, points, sample) if self._sign else None
        kept = torch.arange(len(y)) != (peak[0] if peak else -1)
        bad = torch.zeros_like(kept)
        for side in (1,) if self._sign else (1, -1):
            rest = kept & ~bad
            bad[rest] = wild.far_below(side * y[rest], points[rest], sample)
        if (bad & needed).any():
            bad[:] = False
        fit, evidence = self._averaged(x, y)
        for ordinary in [~bad] * bool(bad.any()) + [kept & ~bad] * bool(peak):
            other, score = self._averaged(x[ordinary], y[ordinary])
            # A peak may be real, so it goes only if a run beside it or a clear pattern in the others speaks against it.
            doubted = bool(ordinary[~kept].all()) or (peak and peak[1]) or other.average.signal > _CERTAIN  # type: ignore[union-attr]
            if doubted and (score := score + _log_density_if_wild(y, ordinary)) > evidence:
                fit, evidence = replace(other, ordinary=ordinary), score
        if fit.ordinary is None or bad.sum() < 2:  # one wild result makes no pattern
            return fit
        regression = event_fitter(space, self._seed)(features, bad.double())
        assert regression is not None
        return replace(fit, wild=WildResults(values[bad], regression))

    def _averaged(self, x: Tensor, y: Tensor) -> tuple[OutcomeModel, float]:
        """The model of the oriented results `y` `[N]`, and their log evidence."""
        same = torch.ones_like(self._spreads)
        if not len(self._spreads):
            found = self._on_scale(x, y, YeoJohnsonWarp.of(y[:, None]) if self._sign else None, same)
            if not self._spans_decades(y):
                return found
            fit, evidence = self._on_scale(x, y, _logarithm(y[:, None]), same)
            return max(found, (replace(fit, on_log_scale=True), evidence), key=itemgetter(1))
        found = self._on_scale(x, y, None, same)  # a trend is in the outcome's own units, which a warp would bend
        if y.min() == y.max():
            return found
        ratios = y.std() / (x[:, len(self._inputs.groups) :].var(0) + _UNEXPLAINED * self._spreads).sqrt()
        if (far := ratios.log().abs() > math.log(_OTHER_SCALE)).any():
            fit, evidence = self._on_scale(x, y, None, ratios.where(far, 1.0))
            return max(found, (fit, evidence - _COST_OF_A_SCALE), key=itemgetter(1))
        return found

    def _spans_decades(self, y: Tensor) -> bool:
        """Where large is good, a logarithm would flatten the differences among the best, so that does not count."""
        of_one_sign = (y < 0).all() or (not self._sign and (y > 0).all())
        return bool(of_one_sign and y.abs().max() > _DECADES * y.abs().min())

    def _on_scale(self, x: Tensor, y: Tensor, warp: Warp | None, factors: Tensor) -> tuple[OutcomeModel, float]:
        """`_averaged` under one `warp`, if `factors` `[J]` convert the earlier campaigns' units to this one's."""
        trends = x[:, len(self._inputs.groups) :]
        target = warp.to_model(y[:, None]) if warp else y[:, None]
        units, cube = Units.of(target), self._inputs.cube
        if trends.shape[1]:
            spread = (factors**2 * self._spreads).mean()
            pooled = (len(y) * y.var(correction=0) + _BORROWED_RUNS * spread) / (len(y) + _BORROWED_RUNS)
            units = Units(units.shift, pooled.sqrt()[None])
            scales = self._orientation * units.scale / factors
            cube = Units(torch.cat([cube.shift, trends.mean(0)]), torch.cat([cube.scale, scales]))
        rows, z = cube.to_model(x).numpy(), units.to_model(target)[:, 0].numpy()
        density, alone = Hyperposterior(rows, z, self._inputs.groups, self._inputs.indicators), NoiseAlone.of(z)
        steps, kept, few = next(effort for most, effort in _EFFORT.items() if len(z) <= most)
        root, evidence = density.laplace(mode := density.mode())
        points = density.sample(mode, root, steps, numpy_stream(self._seed, "draws", len(z))) if steps else mode[None]
        points = points[::-1][:: len(points) // kept]
        either = float(np.logaddexp(evidence, alone.log_evidence))
        signal = math.exp(evidence - either) if y.min() < y.max() else 0.0
        processes, scaling = ProcessMixture(density.hyperparameters(points), rows, z), Scaling(cube, units)
        tempered = mode + _TEMPERING * (points[:: kept // few] - mode)
        part = Part(for_choosing := ProcessMixture(density.hyperparameters(tempered), rows, z), scaling)
        posterior = Posterior(self._model, Exact(), (part,), Layout(x.shape[1], None, None, False, None))
        average = ModelAverage(processes, alone, signal, scaling, for_choosing)
        stretch = units.scale * (warp.derivative(target) if warp else torch.ones_like(target))
        fit = OutcomeModel(posterior, self._inputs, self._orientation, warp, units, average)
        return fit, either - float(stretch.log().sum())


def _logarithm(y: Tensor) -> Warp:
    """It stays a logarithm well below the least result, where the best may lie."""
    log = Warp.around(y, y.new_zeros(1), y.abs().min() / 30)
    return replace(log, low=log.low.clamp(max=0), high=log.high.clamp(min=0))


def _log_density_if_wild(y: Tensor, ordinary: Tensor) -> float:
    """Wild results come at a rate that is uniform a priori, and their distances are log-uniform over ten e-folds."""
    count, wild_count = len(y), int((~ordinary).sum())
    distances = (y[~ordinary] - y[ordinary].median()).abs()
    return -math.log((count + 1) * math.comb(count, wild_count)) - float((10 * distances).log().sum())

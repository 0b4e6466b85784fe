"""Predictives for a user's program whose observed site is not Gaussian."""

import math
from collections.abc import Callable
from typing import Any

import torch
from pyro import distributions as dist
from torch import Tensor, distributions

from dubio.core.distributions.predictive import ClassPredictive, RegressionPredictive
from dubio.core.errors import Unavailable, listing, warn
from dubio.inference.programs.layout import Values
from dubio.inference.programs.supports import unwrapped

Reader = Callable[[Any], Values]
Runner = Callable[[Reader], Values]
_FEWEST_COMPONENTS = 10  # that carry a row's density

# Families whose distribution function torch lacks: SciPy's name for each, and its arguments.
_THROUGH_SCIPY: dict[type, tuple[str, Callable[[Any], tuple[Tensor, ...]]]] = {
    distributions.StudentT: ("t", lambda fn: (fn.df, fn.loc, fn.scale)),
    distributions.Beta: ("beta", lambda fn: (fn.concentration1, fn.concentration0)),
    distributions.Poisson: ("poisson", lambda fn: (fn.rate,)),
    distributions.Bernoulli: ("bernoulli", lambda fn: (fn.probs,)),
    distributions.Binomial: ("binom", lambda fn: (fn.total_count, fn.probs)),
    distributions.NegativeBinomial: ("nbinom", lambda fn: (fn.total_count, 1 - fn.probs)),
    dist.GammaPoisson: ("nbinom", lambda fn: (fn.concentration, fn.rate / (1 + fn.rate))),
    dist.BetaBinomial: ("betabinom", lambda fn: (fn.total_count, fn.concentration1, fn.concentration0)),
}


def elementwise(fn: Any, rows: int) -> Any:
    """The distribution of single elements, with a first axis for the rows."""
    fn = unwrapped(fn)
    return fn if fn.batch_shape or fn.event_shape else fn.expand((rows,))


def moments(fn: Any) -> Values:
    if isinstance(fn, distributions.Categorical):
        return {"mean": fn.probs, "variance": fn.probs * (1 - fn.probs)}
    try:
        return {"mean": fn.mean, "variance": fn.variance}
    except NotImplementedError:
        raise Unavailable(f'the site "y" has a {type(fn).__name__} distribution, which has no known mean') from None


class SitePredictive(RegressionPredictive):
    """The true mixture over draws. `each(read)` gives `read` of the site's distribution under each, `[K, N, L]`.

    Where rows have latent sites the mixture is a sample, and `many` is a larger one for the log density.
    """

    def __init__(self, means: Tensor, variances: Tensor, each: Runner, many: Runner | None = None) -> None:
        self._means, self._variances, self._run, self._many = means, variances, each, many

    def _flattened(self) -> "SitePredictive":
        return type(self)(self._means[..., 0], self._variances[..., 0], self._run, self._many)

    @property
    def mean(self) -> Tensor:
        return self._means.mean(0)

    @property
    def epistemic_variance(self) -> Tensor:
        return self._means.var(0, correction=0)

    @property
    def aleatoric_variance(self) -> Tensor:
        return self._variances.mean(0)

    def _each(self, read: Reader, run: Runner | None = None) -> Values:
        with torch.no_grad():
            found = (run or self._run)(read)
        return {name: value if self._means.ndim == 3 else value[..., 0] for name, value in found.items()}

    def _log_probs(self, y: Tensor) -> Tensor:
        def read(fn: Any) -> Values:
            value = y.reshape(fn.batch_shape + fn.event_shape)
            return {"": fn.log_prob(value).where(fn.support.check(value), -math.inf)}

        found = self._each(read, self._many)[""]
        if self._many and (
            rows := (found.softmax(0).square().sum(0) > 1 / _FEWEST_COMPONENTS).nonzero()[:, 0].tolist()
        ):
            warn(f"the log density of the rows {listing(rows)} is rough and may be far too low: few draws reach them")
        return found

    def _cdf(self, y: Tensor) -> Tensor:
        family: list[str] = []

        def read(fn: Any) -> Values:
            for cls, (name, arguments) in _THROUGH_SCIPY.items():
                if isinstance(fn, cls):
                    family.append(name)
                    return {str(position): argument for position, argument in enumerate(arguments(fn))}
            value = y.reshape(fn.batch_shape + fn.event_shape)
            try:
                return {"": fn.cdf(value).where(value > getattr(fn.support, "lower_bound", -math.inf), 0.0)}
            except NotImplementedError:
                raise Unavailable(f"a {type(fn).__name__} distribution has no cdf, and so no intervals") from None

        found = self._each(read)
        if not family:
            return found[""].mean(0)
        from scipy import stats

        return torch.as_tensor(getattr(stats, family[0]).cdf(y.numpy(), *(v.numpy() for v in found.values()))).mean(0)

    def _quantile(self, probability: float) -> Tensor:
        centre, width = self.mean.nan_to_num(0, 0, 0), self.variance.sqrt().nan_to_num(1, 1) + 1e-300
        for _ in range(200):
            covered = (self._cdf(centre - width) < probability) & (self._cdf(centre + width) >= probability)
            if covered.all():
                break
            width = width.where(covered, 4 * width + 1e-3 * centre.abs() + 1e-12)
        quantile = self._bisect(probability, centre - width, centre + width)
        return quantile.round() + 0.0 if self._discrete else quantile

    @property
    def _discrete(self) -> bool:
        return bool(self._each(lambda fn: {"": torch.full(fn.batch_shape, fn.support.is_discrete)})[""].all())


class BinaryPredictive(SitePredictive):
    """A Bernoulli site is both a number with a mean and a choice between the classes 0 and 1."""

    classes = (0, 1)

    def _as_classes(self) -> ClassPredictive:
        ones = self._means.flatten(1)
        return ClassPredictive.from_members(torch.stack([1 - ones, ones], -1))

    @property
    def probs(self) -> Tensor:
        return self._as_classes().probs.reshape(*self.mean.shape, 2)

    @property
    def mutual_information(self) -> Tensor:
        return self._as_classes().mutual_information.reshape(self.mean.shape)

"""The distributions of a target around a latent function, other than the Gaussian."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, NamedTuple

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from dubio.core.errors import InputError
from dubio.core.scaling import Units

LikelihoodName = Literal["gaussian", "poisson", "negative_binomial", "student_t"]
MAX_LOG_RATE = 150.0  # so that the square of a rate's square is still a number


class Parameter(NamedTuple):
    """A positive parameter with a log-normal prior. A search for its logarithm stays within `bounds`."""

    name: str
    centre: float
    sd: float
    bounds: tuple[float, float]


class Likelihood(ABC):
    """`f` is the latent function, and `values` are the `parameters`, each of which broadcasts to it."""

    parameters: ClassVar[tuple[Parameter, ...]] = ()
    counts: ClassVar[bool] = True  # if so, f is the logarithm of their mean

    @abstractmethod
    def distribution(self, f: Tensor, *values: Tensor) -> dist.Distribution: ...

    @abstractmethod
    def moments(self, f: Tensor, *values: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the variance of an observation."""

    def units(self, y: Tensor, *, centre: bool = True) -> Units:
        """Those in which the targets `[N, 1]` are fitted."""
        return Units.identity(1)

    def hyperparameters(self, scale: Tensor, *values: Tensor) -> dict[str, Tensor]:
        """As users see them, where the target's unit is `scale`."""
        return {parameter.name: value for parameter, value in zip(self.parameters, values, strict=True)}

    def observe(self, f: Tensor, y: Tensor | None) -> Tensor:
        """Samples a site for each parameter, and observes `y` around `f` `[N]`."""
        values = [pyro.sample(own.name, dist.LogNormal(f.new_tensor(own.centre), own.sd)) for own in self.parameters]
        with pyro.plate("rows", len(f)):
            return pyro.sample("y", self.distribution(f, *values), obs=None if y is None else y.to(f).reshape(len(f)))

    def draws(self, sites: Mapping[str, Tensor], other: str) -> Tensor:
        """The parameters `[K, H]` among a method's `sites`. There may be none, so the site `other` tells K."""
        columns = [sites[own.name].reshape(-1, 1) for own in self.parameters]
        return torch.cat([sites[other].flatten(0, 1)[:, :0], *columns], 1)


def rate(f: Tensor) -> Tensor:
    limit = MAX_LOG_RATE if f.dtype == torch.float64 else 80.0
    return f.clamp(-limit, limit).exp()


class Poisson(Likelihood):
    def distribution(self, f: Tensor, *values: Tensor) -> dist.Distribution:
        return dist.Poisson(rate(f))

    def moments(self, f: Tensor, *values: Tensor) -> tuple[Tensor, Tensor]:
        return rate(f), rate(f)


class NegativeBinomial(Likelihood):
    """The variance is `mean + dispersion * mean^2` (NB2 in Cameron and Trivedi, 2013)."""

    parameters = (Parameter("dispersion", math.log(0.3), 3.0, (-16.0, 8.0)),)

    def distribution(self, f: Tensor, *values: Tensor) -> dist.Distribution:
        return dist.NegativeBinomial(1 / values[0], logits=f + values[0].log())

    def moments(self, f: Tensor, *values: Tensor) -> tuple[Tensor, Tensor]:
        return rate(f), rate(f) + values[0] * rate(f) ** 2


class StudentT(Likelihood):
    """The degrees of freedom are 2 plus their excess, so that predictions have the variance that decisions need."""

    parameters = (
        Parameter("noise_scale", math.log(0.3), 2.0, (-24.0, 30.0)),
        Parameter("excess_degrees_of_freedom", math.log(4.0), 1.5, (-6.0, 6.0)),
    )
    counts = False

    def units(self, y: Tensor, *, centre: bool = True) -> Units:
        """By quantiles, which outliers cannot move until they are 30% of the rows. A Gaussian's is about its sd."""
        shift = y.median(0).values * centre
        spread = (y - shift).abs().kthvalue(math.ceil(0.7 * len(y)), 0).values
        return Units(shift, spread.where(spread > 1e-12 * shift.abs(), Units.of(y, centre=centre).scale))

    def distribution(self, f: Tensor, *values: Tensor) -> dist.Distribution:
        return dist.StudentT(2 + values[1], f, values[0])

    def moments(self, f: Tensor, *values: Tensor) -> tuple[Tensor, Tensor]:
        return f, values[0] ** 2 * (1 + 2 / values[1])

    def hyperparameters(self, scale: Tensor, *values: Tensor) -> dict[str, Tensor]:
        noise = self.moments(scale, *values)[1] * scale**2
        return {"noise_scale": values[0] * scale, "degrees_of_freedom": 2 + values[1], "noise_variance": noise}


LIKELIHOODS: dict[str, Likelihood] = {
    "poisson": Poisson(),
    "negative_binomial": NegativeBinomial(),
    "student_t": StudentT(),
}


def likelihood_of(model: Any) -> Likelihood | None:
    """None for Gaussian noise, and for a model that has no such setting."""
    name = getattr(model, "likelihood", None)
    return LIKELIHOODS.get(name) if isinstance(name, str) else None


def is_gaussian(method: type, model: Any) -> bool:
    """A condition for the dispatch table, as is the next."""
    return likelihood_of(model) is None


def is_not_gaussian(method: type, model: Any) -> bool:
    return likelihood_of(model) is not None


def models_counts(model: Any) -> bool:
    return (likelihood := likelihood_of(model)) is not None and likelihood.counts


def refuse_noise_settings(model: Any, *names: str) -> None:
    for name in names if likelihood_of(model) else ():
        if getattr(model, name) is not None:
            advice = f"leave it out with likelihood={model.likelihood!r}"
            raise InputError(f"{type(model).__name__}: {name} is for Gaussian noise; {advice}")

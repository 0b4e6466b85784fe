"""Gaussian processes for more rows than an exact one can take."""

from dataclasses import dataclass
from typing import Any, Literal

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from dubio.core.arrays import as_rows
from dubio.core.errors import InputError
from dubio.core.scaling import Scaling, Units
from dubio.core.settings import Count, NonNegative, checked, plain
from dubio.models.gp.process import Process

MAX_BASIS = 8192  # inducing points, features or neighbours


Approximation = Literal["variational", "fitc", "dtc", "sor"]


def _require_small(count: int, name: str) -> None:
    if count > MAX_BASIS:
        raise InputError(f"{name} cannot be {count:,}: the limit is {MAX_BASIS:,}")


@dataclass(frozen=True, kw_only=True)
class SparseGP(Process, kind="sparse_gp"):
    """A Gaussian process summarised by its values at `inducing` points: a count, or the points `[M, D]` themselves.

    A count of points is placed at random rows, at the centres of clusters, or is learned from there; given points stay
    where they are. `approximation` is the collapsed variational bound, FITC, the deterministic training conditional
    (DTC) or the subset of regressors (SoR), which has no doubt far from its points. Classifiers are fitted by `SVI`.
    The other settings are those of `GaussianProcess`.
    """

    inducing: Any = 512
    placement: Literal["learned", "clustered", "random"] = "learned"
    approximation: Approximation = "variational"
    task: Literal["regression", "classification"] = "regression"

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(given := plain(self.inducing), list | tuple):
            object.__setattr__(self, "inducing", tuple(map(tuple, as_rows(given, "SparseGP: inducing").tolist())))
            checked(len(given), Count, "SparseGP: the number of inducing points")
        else:
            object.__setattr__(self, "inducing", checked(given, Count, "SparseGP: inducing"))
        _require_small(self._count(), "SparseGP: inducing")
        noisy = self.noise_variance is not None or self.noise_prior
        if self.classifies and (noisy or self.approximation != "variational"):
            raise InputError("SparseGP: a classifier has no noise variance, and its approximation is variational")

    @property
    def classifies(self) -> bool:  # type: ignore[override]
        return self.task == "classification"

    @property
    def default_method(self) -> str:  # type: ignore[override]
        return "svi" if self.classifies else "exact"

    def _count(self) -> int:
        return len(self.inducing) if isinstance(self.inducing, tuple) else self.inducing

    def _given_points(self, scaling: Scaling) -> Tensor | None:
        if not isinstance(self.inducing, tuple):
            return None
        if len(self.inducing[0]) != len(scaling.x.scale):
            raise InputError(
                f"the inducing points have {len(self.inducing[0])} columns, but x has {len(scaling.x.scale)}"
            )
        return scaling.x.to_model(torch.tensor(self.inducing, dtype=torch.float64))

    def _given_noise(self, scaling: Scaling) -> float | None:
        return 1.0 if self.classifies else super()._given_noise(scaling)

    def _laid_out(self, scaling: Scaling, x: Tensor, y: Tensor) -> Any:
        if not self.classifies:
            return super()._laid_out(scaling, x, y)
        builder, noise, mean = super()._laid_out(scaling, x, x.new_tensor([-2.0, 2.0]))  # the usual spread of logits
        return builder, noise._replace(sd=0.0), mean

    def _scaling(self, x: Tensor, y: Tensor) -> Scaling:
        scaling = super()._scaling(x, y)
        return Scaling(scaling.x, Units.identity(1)) if self.classifies else scaling

    def _public_module(self, x: Tensor, y: Tensor) -> Any:
        from dubio.models.gp.module import sparse_module

        points = self._given_points(Scaling.identity(x.shape[1]))
        if points is None:
            distinct = x.unique(dim=0)
            points = distinct[torch.linspace(0, len(distinct) - 1, min(self._count(), len(distinct))).long()]
        return sparse_module(super()._public_module(x, y), points, int(y.max()) + 1 if self.classifies else 0)

    def _program(self, scaling: Scaling, x: Tensor, y: Tensor | None) -> Tensor:
        if not self.classifies:
            return super()._program(scaling, x, y)
        mean, covariance, _ = self._prior_sites(scaling, x.double())
        root = torch.linalg.cholesky(covariance + 1e-6 * covariance.diagonal().diag())
        classes = 2 if y is None else max(2, int(y.max()) + 1)
        white = dist.Normal(mean.new_zeros(len(x), 1 if classes == 2 else classes), 1.0).to_event(2)
        logits = mean[:, None] + root @ pyro.sample("whitened", white)
        likelihood = dist.Bernoulli(logits=logits[:, 0]) if classes == 2 else dist.Categorical(logits=logits)
        with pyro.plate("rows", len(x)):
            return pyro.sample("y", likelihood, obs=None if y is None else y.double().reshape(len(x)))


@dataclass(frozen=True, kw_only=True)
class RandomFeatureGP(Process, kind="random_feature_gp"):
    """Linear regression on `features` random sines and cosines, whose products average to the kernel.

    Its draws are cheap, but it is overconfident far from the data when there are many more rows than features.
    The other settings are those of `GaussianProcess`.
    """

    features: Count = 1024

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_small(self.features, "RandomFeatureGP: features")


@dataclass(frozen=True, kw_only=True)
class LocalGP(Process, kind="local_gp"):
    """Predicts at each point by an exact Gaussian process on the rows most related to it. It cannot draw functions.

    Those are the `neighbours` rows of largest absolute covariance with the point (None: all), less any whose
    covariance is below `threshold`, in your units. The other settings are those of `GaussianProcess`.
    """

    neighbours: Count | None = 128
    threshold: NonNegative = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_small(self.neighbours or 0, "LocalGP: neighbours")

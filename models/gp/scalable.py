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
from dubio.models.gp.process import KernelGP, LikelihoodGP

MAX_BASIS = 8192  # inducing points, features or neighbours


Approximation = Literal["variational", "fitc", "dtc", "sor"]


def _require_small(count: int, name: str) -> None:
    if count > MAX_BASIS:
        raise InputError(f"{name} cannot be {count:,}: the limit is {MAX_BASIS:,}")


@dataclass(frozen=True, kw_only=True)
class SparseGP(LikelihoodGP, kind="sparse_gp"):
    """A Gaussian process summarised by its values at inducing points (Titsias, 2009; Hensman et al., 2013).

    Minibatches only find the hyperparameters and the points: one last pass gives a regression's optimal posterior.

    Args:
        inducing: A count of points, or the points `[M, D]` themselves in your units, which stay where they are.
        placement: Where a count of points goes: at random rows, at k-means centres, or learned from those.
        approximation: The collapsed variational bound; FITC (Snelson and Ghahramani, 2006); the deterministic training
            conditional (DTC); or the subset of regressors (SoR), which has no variance far from its points.
        task: "regression", or "classification", which is fitted by `SVI`.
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
        if self.likelihood != "gaussian" and (self.classifies or self.approximation != "variational"):
            raise InputError(f"SparseGP: likelihood={self.likelihood!r} is for regression by the variational bound")

    @property
    def classifies(self) -> bool:  # type: ignore[override]
        return self.task == "classification"

    @property
    def default_method(self) -> str:  # type: ignore[override]
        return "svi" if self.classifies else super().default_method

    def _count(self) -> int:
        return len(self.inducing) if isinstance(self.inducing, tuple) else self.inducing

    def _given_points(self, scaling: Scaling) -> Tensor | None:
        if not isinstance(self.inducing, tuple):
            return None
        if (width := len(self.inducing[0])) != len(scaling.x.scale):
            raise InputError(f"the inducing points have {width} columns, but x has {len(scaling.x.scale)}")
        return scaling.x.to_model(torch.tensor(self.inducing, dtype=torch.float64))

    def _given_noise(self, scaling: Scaling) -> float | None:
        return 1.0 if self.classifies else super()._given_noise(scaling)

    def _hyperpriors(self, scaling: Scaling, x: Tensor, y: Tensor) -> Any:
        if not self.classifies:
            return super()._hyperpriors(scaling, x, y)
        priors = super()._hyperpriors(scaling, x, x.new_tensor([-2.0, 2.0]))  # the usual spread of logits
        return priors._replace(noise=priors.noise._replace(sd=0.0))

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
class RandomFeatureGP(KernelGP, kind="random_feature_gp"):
    """Linear regression on random Fourier features (Rahimi and Recht, 2007), here with stratified frequencies.

    Its draws are cheap, but it is overconfident far from the data when there are many more rows than features.

    Args:
        features: How many sines and cosines. An odd count is rounded up.
    """

    features: Count = 1024

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_small(self.features, "RandomFeatureGP: features")


@dataclass(frozen=True, kw_only=True)
class LocalGP(KernelGP, kind="local_gp"):
    """Predicts at each point by an exact Gaussian process on the rows most related to it. It cannot draw functions.

    Args:
        neighbours: How many rows are used: those of largest absolute covariance with the point. None is all.
        threshold: Rows whose covariance is below this, in squared units of the target, are left out.
    """

    neighbours: Count | None = 128
    threshold: NonNegative = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_small(self.neighbours or 0, "LocalGP: neighbours")

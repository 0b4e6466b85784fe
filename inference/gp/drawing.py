"""A Gaussian process's prior, and its exact draws on chosen points: all at once, or one point after another."""

from typing import Any

import torch
from torch import Tensor

from dubio.core.distributions.gaussian import Gaussian
from dubio.core.errors import InputError, Unavailable
from dubio.core.posterior import Part, Posterior
from dubio.core.protocols import Data, JointlyGaussian
from dubio.core.randomness import normal, torch_stream
from dubio.core.settings import Count, checked
from dubio.inference.exact import Exact
from dubio.inference.gp.cholesky import jittered_cholesky, whitened
from dubio.inference.gp.hyperparameters.optimise import hyperparameter_search
from dubio.inference.gp.observations import TrainingRows
from dubio.inference.gp.posteriors.exact import ExactBelief, require_affordable
from dubio.inference.gp.posteriors.latent import ProcessBelief
from dubio.inference.preparation import prepare_data
from dubio.models.gp.process import KernelGP
from dubio.models.likelihoods import likelihood_of

_JITTER = 1e-10  # of the variance at each point


def prior(source: Any, x: Any = None) -> Posterior:
    """A Gaussian process before any data, as a `Posterior` that predicts, draws and can be conditioned.

    Args:
        source: A fitted posterior, whose hyperparameters are kept; or a model. What a model would learn is then at the
            median of its hyperprior, for targets of mean 0 and sd 1.
        x: With a model, points `[N, D]` that set its columns and their units.
    """
    if isinstance(source, Posterior):
        if not source._offers(ProcessBelief):
            raise Unavailable("this takes a regression Gaussian process with one setting of its hyperparameters")
        return source._with_beliefs(_prior_belief(b.prior, b.noise, b._support_points()) for b, _ in source._beliefs())
    if not isinstance(source, KernelGP) or source.classifies or x is None:
        raise InputError("prior takes a fitted Gaussian process, or a regression one with some points: prior(model, x)")
    if likelihood_of(source):
        raise InputError("prior takes a Gaussian process with Gaussian noise; leave out likelihood=")
    points, _, layout = prepare_data(source, x, torch.zeros(len(x)))
    targets = points.new_tensor([[-1.0], [1.0]])
    scaling = source._scaling(points, targets)
    rows = TrainingRows(scaling.x.to_model(points), targets[:, 0])
    with hyperparameter_search(source, Data(rows.x, targets, scaling), rows, 0) as search:
        belief = _prior_belief(*search.freeze(search.initial()), rows.x)
    return Posterior(source, Exact(), (Part(belief, scaling),), layout)


def _prior_belief(fitted: Any, noise: float, region: Tensor) -> ExactBelief:
    thinned = region[:: 1 + len(region) // 256].clone()
    return ExactBelief(fitted, noise, region[:0].clone(), region.new_zeros(0), region=thinned)


def _only_part(posterior: Posterior) -> tuple[Any, Any]:
    if not isinstance(posterior, Posterior):
        raise InputError(f"this takes a Posterior, from dubio.fit or inference.prior, not a {type(posterior).__name__}")
    parts = posterior._beliefs(JointlyGaussian, "joint Gaussian distribution; use posterior.draw")
    if len(parts) > 1:
        raise InputError("this takes a posterior with one target; targets are independent, so fit them one by one")
    return parts[0]


def joint(posterior: Posterior, x: Any) -> Gaussian:
    """The joint distribution of the noise-free function at some points.

    Args:
        posterior: A Gaussian process or an exact linear fit, with one target.
        x: The points `[N, D]`.
    """
    (belief, scaling), rows = _only_part(posterior), posterior._layout.rows(x)
    require_affordable(len(rows))
    with torch.no_grad():
        mean, covariance = belief.joint(scaling.x.to_model(rows))
    # What is left of a prior variance near the data can be rounding alone, of either sign.
    values, vectors = torch.linalg.eigh(covariance)
    root = vectors * values.clamp_min(0).sqrt() * scaling.y.scale
    return Gaussian._of(scaling.y.to_user(mean).numpy(), root.numpy())


class ExactDraws:
    """Exact draws of the noise-free function, revealed wherever they are asked for.

    Each call takes points `[N, D]` and gives `[n, N]`, drawn jointly and given all earlier values. So one call
    with all the points and a call for each point give the same paths. Unlike `posterior.draw` it involves no
    approximation, but its cost is cubic in the points so far.

    Args:
        posterior: A Gaussian process or an exact linear fit, with one target.
        n: How many functions.
        seed: The same seed gives the same functions.
    """

    def __init__(self, posterior: Posterior, n: int = 1, seed: int = 0) -> None:
        self._belief, self._scaling = _only_part(posterior)
        self._posterior, self._count = posterior, checked(n, Count, "the number of draws")
        self._generator = torch_stream(seed, "exact draws")
        self._points = torch.zeros(0, len(self._scaling.x.scale), dtype=torch.float64)
        self._factor, self._noise = self._points.new_zeros(0, 0), self._points.new_zeros(0, self._count)
        self._values: dict[tuple[float, ...], Tensor] = {}

    def __call__(self, x: Any) -> Tensor:
        """The values `[n, N]` at the points `x` `[N, D]`."""
        keys = [tuple(row) for row in self._posterior._layout.rows(x).tolist()]
        if new := [key for key in dict.fromkeys(keys) if key not in self._values]:
            self._values.update(zip(new, self._sample_at(self._points.new_tensor(new)), strict=True))
        return torch.stack([self._values[key] for key in keys], 1) if keys else self._noise.new_zeros(self._count, 0)

    @torch.no_grad()
    def _sample_at(self, rows: Tensor) -> Tensor:
        """Extends the Cholesky factor by these rows."""
        seen, points = len(self._points), torch.cat([self._points, new := self._scaling.x.to_model(rows)])
        require_affordable(len(points))
        if isinstance(self._belief, ProcessBelief):
            belief: Any = self._belief
            mean, covariance = belief.predict(new).mean[:, 0], belief.covariance(points, new)
            size = belief._on_cpu.variance(new)
        else:
            mean, covariance = (part[..., seen:] for part in self._belief.joint(points))
            size = covariance[seen:].diagonal()
        known = whitened(self._factor, covariance[:seen]).T
        own, _ = jittered_cholesky(covariance[seen:] - known @ known.T, _JITTER * size + 1e-300)
        self._factor = torch.cat([torch.nn.functional.pad(self._factor, (0, len(new))), torch.cat([known, own], 1)])
        # A point at a time, so that the noise does not depend on how the points are grouped into calls.
        self._noise = torch.cat([self._noise, *(normal(self._generator, 1, self._count) for _ in new)])
        self._points = points
        return self._scaling.y.to_user(mean[:, None] + self._factor[seen:] @ self._noise)

    def __repr__(self) -> str:
        return f"ExactDraws(n={self._count}, revealed at {len(self._points)} points)"

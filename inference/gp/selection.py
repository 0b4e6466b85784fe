"""Scores that choose between exact Gaussian processes without refitting them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

from dubio.core.arrays import warn_if_noise_shuffled
from dubio.core.distributions.predictive import GaussianMixture
from dubio.core.errors import InputError
from dubio.core.posterior import Posterior
from dubio.core.progress import progress
from dubio.core.randomness import torch_stream
from dubio.core.settings import Count, checked
from dubio.inference.fitting import fit
from dubio.inference.gp.posteriors.exact import ExactBelief
from dubio.models import GaussianProcess

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class Validation:
    """Held-out predictions. The scores are means over rows; only `log_likelihood` is best at the true variance.

    Args:
        predictive: The distribution of each training target, given the rows outside its fold.
        y: The targets `[N]` or `[N, M]`.
        fold: The number of each row's fold `[N]`.
    """

    predictive: GaussianMixture
    y: Tensor
    fold: Tensor

    @property
    def log_likelihood(self) -> float:
        return float(self.predictive.log_prob(self.y).mean())

    @property
    def squared_error(self) -> float:
        return float((self.y - self.predictive.mean).square().mean())

    @property
    def expected_squared_error(self) -> float:
        """That of a draw of the function: the squared error plus the epistemic variance."""
        return self.squared_error + float(self.predictive.epistemic_variance.mean())

    def __repr__(self) -> str:
        return f"Validation(log_likelihood={self.log_likelihood:.4g}, squared_error={self.squared_error:.4g})"


def cross_validate(posterior: Posterior, folds: int | None = None, seed: int = 0) -> Validation:
    """Cross-validation of an exact Gaussian process in closed form (Rasmussen and Williams, 2006, section 5.4.2).

    The hyperparameters stay as they were fitted to all rows, which flatters a kernel that has many.

    Args:
        posterior: A `GaussianProcess` or `GPyTorchModel` fitted by `Exact`.
        folds: How many random folds. None is leave-one-out.
        seed: Of the folds.
    """
    if not isinstance(posterior, Posterior):
        raise InputError(f"cross_validate takes a fitted Gaussian process, not a {type(posterior).__name__}")
    parts = posterior._beliefs(ExactBelief, "closed-form cross-validation; that needs GaussianProcess and Exact")
    rows = len(parts[0][0].y)
    if any(not torch.equal(belief.x, parts[0][0].x) for belief, _ in parts):
        raise InputError("these targets were fitted to different rows; fit and validate them one by one")
    fold, groups = torch.arange(rows), None
    if folds is not None:
        folds = checked(folds, Annotated[Count, Field(ge=2, le=rows)], "folds")
        fold = torch.randperm(rows, generator=torch_stream(seed, "folds")) % folds
        groups = [(fold == number).nonzero()[:, 0] for number in range(folds)]
    mixtures = []
    for belief, scaling in parts:
        (mean, variance), noise = belief.held_out(groups), belief._row_noise()
        mixture = GaussianMixture(mean[None, :, None], (variance - noise).clamp_min(0)[:, None], noise[:, None])
        mixtures.append(mixture._rescaled(scaling.y.shift, scaling.y.scale))
    predictive = GaussianMixture.side_by_side(mixtures)
    y = torch.stack([scaling.y.to_user(belief.y) for belief, scaling in parts], 1)
    if posterior._layout.flat_target:
        return Validation(predictive._flattened(), y[:, 0], fold)
    return Validation(predictive, y, fold)


def compare_kernels(
    kernels: Mapping[str, Any] | Sequence[Any], x: Any, y: Any, *, model: GaussianProcess | None = None, seed: int = 0
) -> "pd.DataFrame":
    """Fits `model` with each kernel. A row for each, the best leave-one-out `log_likelihood` first.

    `behind` is the gap to the best in that score, with its `standard_error` over the rows. `posterior` holds the fit.

    Args:
        kernels: A list of kernels, or a dictionary of them by name.
        x: The inputs `[N]` or `[N, D]`.
        y: The targets `[N]` or `[N, M]`.
        model: The `GaussianProcess` whose other settings are used. None is the default one.
        seed: Of each fit.
    """
    import pandas as pd

    if not isinstance(model := GaussianProcess() if model is None else model, GaussianProcess):
        raise InputError(f"the model must be a models.GaussianProcess, not {model!r}")
    if not isinstance(kernels, Mapping | list | tuple) or not kernels:
        raise InputError("kernels must be a list of kernels, or a dictionary of them by name")
    names = list(kernels) if isinstance(kernels, Mapping) else [" ".join(repr(kernel).split()) for kernel in kernels]
    warn_if_noise_shuffled(x, y, getattr(model, "_noise_index", None))
    models = [replace(model, kernel=k) for k in (kernels.values() if isinstance(kernels, Mapping) else kernels)]
    with progress("comparing kernels", len(models), "kernel") as bar:
        posteriors = [(fit(own, x, y, seed=seed), bar.update())[0] for own in models]
    found = [cross_validate(posterior) for posterior in posteriors]
    scores = torch.stack([own.predictive.log_prob(own.y).flatten() for own in found])
    gaps = scores[scores.mean(1).argmax()] - scores
    columns = {
        "log_likelihood": scores.mean(1).numpy(),
        "behind": gaps.mean(1).numpy(),
        "standard_error": (gaps.var(1, correction=min(1, gaps.shape[1] - 1)) / gaps.shape[1]).sqrt().numpy(),
        "rmse": [own.squared_error**0.5 for own in found],
        "log_evidence": [posterior.log_evidence for posterior in posteriors],
        "posterior": posteriors,
    }
    return pd.DataFrame(columns, index=pd.Index(names, name="kernel")).sort_values("behind", kind="stable")

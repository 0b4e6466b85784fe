"""A user's own GPyTorch model as a dubio model."""

import copy
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dubio.core.errors import InputError
from dubio.core.scaling import Scaling
from dubio.core.settings import Count
from dubio.models.gp.process import BaseGP


@dataclass(frozen=True, kw_only=True)
class GPyTorchModel(BaseGP):
    """The base of a model that you write in GPyTorch. Subclass it as a frozen dataclass, and define `module`.

    Its parameters maximise the marginal likelihood times its priors. Output scales and lengthscales that have no prior
    get a weak log-normal one, and the weights of torch's own layers a normal one of sd 1, all around their starts.
    """

    standardize: bool = True
    hyperpriors: bool = True
    restarts: Count | None = None

    @abstractmethod
    def module(self, x: Tensor, y: Tensor) -> Any:
        """A `gpytorch.models.ExactGP` on the float64 rows `x` `[N, D]` and `y` `[N]`, with any `forward`.

        Its likelihood is a `GaussianLikelihood` or, with `standardize=False`, a `FixedNoiseGaussianLikelihood`.
        """

    def _exact_module(self, scaling: Scaling, x: Tensor, y: Tensor, row_noise: Tensor | None = None) -> Any:
        from dubio.models.gp.module import WEAK_SDS, add_weak_priors

        module = self.module(x.clone(), y.clone())
        if problem := self._problem_with(module, x, y):
            raise InputError(f"{type(self).__name__}.module {problem}")
        # A copy, because the user may keep a part of it, such as a network, and a fit must not train theirs.
        add_weak_priors(module := copy.deepcopy(module).double(), WEAK_SDS)
        return module

    def _problem_with(self, module: Any, x: Tensor, y: Tensor) -> str | None:
        from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, GaussianLikelihood
        from gpytorch.models import ExactGP

        if not isinstance(module, ExactGP):
            return f"should return a gpytorch.models.ExactGP, not a {type(module).__name__}; or else use SparseGP"
        if any(getattr(part, "_added_loss_terms", None) for part in module.modules()):
            return "adds terms to its loss, so it is not an exact Gaussian process; for inducing points use SparseGP"
        if type(module).__call__ is not ExactGP.__call__:
            return "overrides __call__, but only its forward would be used"
        if type(likelihood := module.likelihood) not in (GaussianLikelihood, FixedNoiseGaussianLikelihood):
            found = type(likelihood).__name__
            return f"needs a GaussianLikelihood or a fixed-noise one, not a {found}; each target gets its own fit"
        held = (*(module.train_inputs or ()), module.train_targets)
        if len(held) != 2 or not all(map(_same, (x, y), held)):
            return "should hold x and y as its training data, with no batch, second input or transform; use forward"
        fixed = isinstance(likelihood, FixedNoiseGaussianLikelihood)
        if likelihood.noise.shape != ((len(x),) if fixed else (1,)):
            return f"has a noise of shape {list(likelihood.noise.shape)}: give one value for each row, and no batch"
        if fixed and likelihood.second_noise_covar is not None:
            return "cannot have learn_additional_noise=True: its noise is either learned or fixed"
        if fixed and self.standardize:
            return "has fixed noise variances, which would not match the standardised targets; set standardize=False"
        return None


def _same(given: Tensor, held: Tensor | None) -> bool:
    return held is not None and held.shape == given.shape and torch.allclose(held.to(given), given)

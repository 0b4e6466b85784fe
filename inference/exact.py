"""Inference in closed form."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dubio.core.protocols import Belief, Data, Method, Model
from dubio.inference.gp.fitting import fit_exact, fit_features, fit_local
from dubio.inference.gp.sparse.fitting import fit_sparse
from dubio.inference.linear.conjugate import fit_linear
from dubio.models import GaussianProcess, LinearRegression, LocalGP, RandomFeatureGP, SparseGP

_FITTERS: dict[type, Callable[[Any, Data, int, Belief | None], Belief]] = {
    LinearRegression: lambda model, data, *_: fit_linear(model, data),
    GaussianProcess: fit_exact,
    SparseGP: fit_sparse,
    RandomFeatureGP: fit_features,
    LocalGP: fit_local,
}


@dataclass(frozen=True, kw_only=True)
class Exact(Method, kind="exact"):
    """The model's closed-form posterior. Variances and lengthscales that were not given are set by the evidence."""

    def _supports(self, model: Model) -> bool:
        return isinstance(model, tuple(_FITTERS)) and not model._classifies

    def _fit(self, model: Model, data: Data, seed: int, start: Belief | None) -> Belief:
        return next(fit for cls, fit in _FITTERS.items() if isinstance(model, cls))(model, data, seed, start)

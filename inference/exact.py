"""Inference in closed form."""

from dataclasses import dataclass

from dubio.core.protocols import Belief, Data, Method, Model
from dubio.inference.beliefs.conjugate import fit_linear
from dubio.inference.gp.fitting import fit_process
from dubio.models import GaussianProcess, LinearRegression


@dataclass(frozen=True, kw_only=True)
class Exact(Method, kind="exact"):
    """The closed-form posterior. Variances and lengthscales that were not given are set by the evidence."""

    def _supports(self, model: Model) -> bool:
        return isinstance(model, LinearRegression | GaussianProcess)

    def _fit(self, model: LinearRegression | GaussianProcess, data: Data, seed: int, start: Belief | None) -> Belief:
        return fit_linear(model, data) if isinstance(model, LinearRegression) else fit_process(model, data, seed, start)

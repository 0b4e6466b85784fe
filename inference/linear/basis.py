"""The columns that a linear model's weights multiply, and the way back to the user's own."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from dubio.core.arrays import require_finite
from dubio.core.errors import InputError
from dubio.core.protocols import Data, Fingerprinted
from dubio.core.scaling import Scaling, Units
from dubio.models.features import FeatureMap, evaluate
from dubio.models.linear import LinearModel

_PROBES = 8


@dataclass(frozen=True, eq=False)
class Basis(Fingerprinted, kind="feature_basis"):
    """A model's features of the user's raw `x`, computed in the units `inputs` and then put in `units`."""

    model: LinearModel
    inputs: Units
    units: Units
    probes: Tensor  # a few rows of x, at which to recognise the user's own function

    @classmethod
    def of(cls, model: LinearModel, x: Tensor) -> Self:
        # Powers of standardised columns are far better conditioned, and serve unless the prior is on the raw ones.
        free = model.prior_variance == math.inf or (model.prior_variance is None and model.standardize)
        units_of = Units.of if model._is_least_squares else Units.robust
        inputs = units_of(x, centre=model.intercept) if free else Units.identity(x.shape[1])
        values = _features(model, x, inputs)
        picked = torch.linspace(0, len(x) - 1, _PROBES).long().clamp_max(len(x) - 1)
        units, own = model._input_units(values), model._holds_own_code()
        if free and not own:
            # These features are already of size 1. One that is nearly 0 on all the data must not be magnified.
            units = Units(units.shift, units.scale.clamp_min(1.0))
        for row in picked.tolist() if own else ():
            alone = evaluate(model.features or torch.clone, x[row, None], inputs)[0]
            if (
                alone.shape != values[row].shape
                or not ((alone - values[row]).abs() <= 1e-5 * values.abs().amax(0)).all()
            ):
                raise InputError(
                    f"the features of row {row} change with the other rows, so predictions would too; the function "
                    "must treat each row alone, without means or ranges of x"
                )
        return cls(model, inputs, units, x[picked] if own else x[:0])

    def __call__(self, x: Tensor) -> Tensor:
        return self.units.to_model(_features(self.model, x, self.inputs))

    def to_raw(self, weights: Tensor) -> Tensor:
        """Weights `[..., P]` on the features as computed, the intercept first if there is one, on the raw features."""
        if not isinstance(self.model.features, FeatureMap):
            return weights
        absent = int(not self.model.intercept)
        return self.model.features._to_raw(self.inputs, torch.nn.functional.pad(weights, (absent, 0)))[..., absent:]

    def _fingerprint(self) -> Tensor:
        return self(self.probes)


def _features(model: LinearModel, x: Tensor, inputs: Units) -> Tensor:
    assert model.features is not None
    values = evaluate(model.features, x, inputs)
    require_finite(values.flatten(0, -2), "the features of x", advice=", or change the feature map")
    return values


def expand_features(model: LinearModel, data: Data) -> tuple[Basis | None, Data]:
    """The data with the model's features, if it has any, in place of `x`."""
    if model.features is None:
        return None, data
    basis = Basis.of(model, data.x)
    return basis, replace(data, x=basis(data.x), scaling=Scaling(basis.units, data.scaling.y))


def standardise(model: LinearModel, data: Data) -> tuple[Scaling, Data]:
    """A flat prior's data come in exact units. This is the further change to standard ones, and its result."""
    if not model._is_least_squares:
        return Scaling.identity(data.x.shape[1]), data
    change = Scaling(model._input_units(data.x), Units.of(data.y, centre=model.intercept))
    scaling = Scaling(data.scaling.x.then(change.x), data.scaling.y.then(change.y))
    return change, replace(data, x=change.x.to_model(data.x), y=change.y.to_model(data.y), scaling=scaling)


def unscale_weights(weights: Tensor, scaling: Scaling, intercept: bool, *, shifted: bool = False) -> Tensor:
    """Weights `[..., P]` for the data before `scaling`. Without the target's shift, this is linear in them."""
    slopes = weights[..., int(intercept) :] * (scaling.y.scale / scaling.x.scale)
    if not intercept:
        return slopes
    constant = weights[..., :1] * scaling.y.scale - (slopes @ scaling.x.shift)[..., None]
    return torch.cat([constant + scaling.y.shift if shifted else constant, slopes], -1)

"""Predictions of runs that the model has not seen."""

import math

import numpy as np
import torch

from dubio.agents.optimization.modelling import Modeller
from dubio.core.progress import progress
from dubio.core.randomness import numpy_stream

_FOLDS, _DEFAULT_MODEL_FOLDS = 10, 30


def cross_validate(modeller: Modeller, folds: int | None) -> dict[str, np.ndarray]:
    """All is fitted again without each fold. A setting's replicates stay together, or they would vouch for it."""
    runs, needed = modeller.runs, modeller.needed()
    columns: dict[str, np.ndarray] = {}
    features, distinct = runs.space._features(runs.settings), list(dict.fromkeys(runs.settings))
    ranks = dict(zip(distinct, numpy_stream(modeller.seed, "folds").permutation(len(distinct)).tolist(), strict=True))
    for name, values in zip(runs.goals.outcomes, runs.values.T, strict=True):
        cheap = modeller.is_default(name) and len(values) <= 100
        count = min(folds or (_DEFAULT_MODEL_FOLDS if cheap else _FOLDS), len(distinct))
        labels = torch.tensor([ranks[setting] % count for setting in runs.settings])
        found = values.new_full([len(values), 3], math.nan)
        with progress(f"cross-validating {name}", count, "fold") as bar:
            for held in (labels == fold for fold in range(count)):
                if fit := modeller.fitter(name)(features[~held], values[~held], needed[~held]):
                    found[held] = fit.summary(fit.predict(features[held]))
                bar.update()
        columns.update(zip((f"{name}_{end}" for end in ("mean", "lower", "upper")), found.numpy().T, strict=True))
    return columns

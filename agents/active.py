"""Active learning: which candidates are most worth a label."""

from typing import Any, Literal

import torch
from torch import Tensor

from dubio.core.errors import InputError
from dubio.core.posterior import Posterior
from dubio.core.predictive import ClassPredictive
from dubio.core.settings import Count, checked

Rule = Literal["uncertainty"]


def select(posterior: Posterior, candidates: Any, n: int = 1, rule: Rule = "uncertainty") -> Tensor:
    """The row positions of the `n` best candidates, best first.

    "uncertainty" ranks by the variance of the noise-free function, or for a classifier by the label's entropy.
    Several targets count alike, each relative to its mean predictive variance. Rows are ranked one by one, so
    neighbours can be picked together; to avoid that, pick one, label it and update the posterior.
    """
    n = checked(n, Count, "n")
    checked(rule, Rule, "rule")
    predictive = posterior.predict(candidates)
    if isinstance(predictive, ClassPredictive):
        scores = predictive.entropy
    else:
        scores = predictive.epistemic_variance
        scores = scores if scores.ndim == 1 else (scores / predictive.variance.mean(0)).sum(1)
    if n > len(scores):
        raise InputError(f"cannot select {n} of {len(scores)} candidates")
    return torch.argsort(scores, descending=True, stable=True)[:n]

"""The rules that rank unlabelled rows."""

from typing import Any, Literal

import torch
from torch import Tensor

from dubio.agents.active.information import lazy_greedy, outputs_of
from dubio.core.distributions.predictive import ClassPredictive
from dubio.core.errors import InputError, warn
from dubio.core.posterior import Posterior
from dubio.core.protocols import Model
from dubio.core.randomness import torch_stream
from dubio.core.settings import Count, checked
from dubio.inference.calibration.diagrams import as_predictive
from dubio.models import LocalGP

Rule = Literal["information_gain", "uncertainty", "heteroscedastic", "entropy", "bald", "random"]
_LARGEST_GREEDY_BATCH = 5000
_POWER = 3


def rule_for(model: Model, rule: Rule | None, classifies: bool | None = None) -> Rule:
    """`rule`, or the default for this kind of model. Whether a program `classifies` shows only once it is fitted."""
    if classifies is None and not model._has_own_program:
        classifies = model.classifies
    if checked(rule, Rule | None, "rule") is None:
        return "entropy" if classifies else "uncertainty" if isinstance(model, LocalGP) else "information_gain"
    if rule == "heteroscedastic" and classifies:
        raise InputError('the heteroscedastic rule is for regression; for a classifier use "bald" or "entropy"')
    if rule == "entropy" and classifies is False:
        raise InputError('label entropy is for classifiers; for regression use "information_gain" or "uncertainty"')
    return rule  # type: ignore[return-value]


def select(posterior: Posterior, candidates: Any, n: int = 1, rule: Rule | None = None, *, seed: int = 0) -> Tensor:
    """The row positions of the candidates most worth a label, best first.

    For regression, "information_gain" picks greedily, each row for what it adds to the earlier picks (MacKay 1992).
    "uncertainty" ranks by the variance of the noise-free function, and "heteroscedastic" by that over the noise's. For
    a classifier, "entropy" (also called "uncertainty") ranks by the label's entropy. A ranking can put neighbours in
    one batch. "bald" (or "information_gain") scores the part of that entropy which is about the model (Houlsby et al.
    2011). It draws a batch in proportion to the cubes of the scores, as the power sampling of Kirsch et al. (2023)
    does, but always takes the best row.

    Args:
        posterior: What `dubio.fit` returned.
        candidates: Unlabelled rows `[N, D]`, laid out as the training inputs were.
        n: How many to pick.
        rule: One of the above, or "random". None is "information_gain" for regression ("uncertainty" for `LocalGP`),
            and "entropy" for a classifier.
        seed: Fixes what is random in the rule.
    """
    if not isinstance(posterior, Posterior):
        raise InputError(f"select takes a posterior from dubio.fit, not a {type(posterior).__name__}")
    n, rows = checked(n, Count, "n"), posterior._layout.usable(posterior._layout.rows(candidates))
    if n > len(rows):
        raise InputError(f"cannot select {n} of {len(rows)} candidates")
    # A Bernoulli site is a number with a variance too, and counts as a class only under a rule for classes.
    first = posterior.predict(rows[:1])
    classifies = isinstance(as_predictive(first) if rule in ("entropy", "bald") else first, ClassPredictive)
    if (chosen := rule_for(posterior.model, rule, classifies)) == "random":
        return torch.randperm(len(rows), generator=torch_stream(seed, "select"))[:n]
    if classifies:
        predictive: Any = as_predictive(posterior.predict(rows))
        by_entropy = chosen in ("entropy", "uncertainty")
        return _top(predictive.entropy if by_entropy else _power_sampling_keys(predictive.mutual_information, seed), n)
    picks = _for_regression(posterior, rows, n, chosen, seed)
    best = posterior.predict(rows[picks[:1]])
    if (best.epistemic_variance <= 1e-20 * best.aleatoric_variance).all():
        warn("this posterior has no doubt about any candidate, so the picks are arbitrary; MAP never has any")
    return picks


def _top(scores: Tensor, n: int) -> Tensor:
    return scores.argsort(descending=True, stable=True)[:n]


@torch.no_grad()
def _for_regression(posterior: Posterior, rows: Tensor, n: int, rule: Rule, seed: int) -> Tensor:
    if rule in ("information_gain", "bald"):
        if n > _LARGEST_GREEDY_BATCH:
            raise InputError(f'information gain picks at most {_LARGEST_GREEDY_BATCH:,} rows; use rule="uncertainty"')
        try:
            outputs = [output for pair in posterior._beliefs() for output in outputs_of(*pair, rows, seed)]
        except InputError as error:  # the model has no joint distribution
            raise InputError(f'information gain needs function draws; use rule="uncertainty" ({error})') from None
        return lazy_greedy(outputs, len(rows), n)[0]
    predictive = posterior.predict(rows)
    variance = predictive.epistemic_variance.reshape(len(rows), -1)
    if rule == "heteroscedastic":
        return _top((variance / predictive.aleatoric_variance.reshape(len(rows), -1)).nan_to_num(0).log1p().sum(1), n)
    # Several targets count alike, each relative to its mean predictive variance.
    return _top((variance / predictive.variance.reshape(len(rows), -1).mean(0)).sum(1), n)


def _power_sampling_keys(scores: Tensor, seed: int) -> Tensor:
    """Keys that put the best first, and draw the rest in proportion to a power of their scores.

    The top of a plain ranking is often many near copies of one row, and can teach less than random rows.
    """
    if not scores.max() > 1e-12:
        raise InputError('BALD needs a posterior whose draws disagree, and these do not; use rule="entropy"')
    exponentials = torch.empty_like(scores).exponential_(generator=torch_stream(seed, "select"))
    return (_POWER * scores.log() - exponentials.log()).index_fill(0, scores.argmax(), torch.inf)

"""From a posterior and held-out rows to a posterior whose confidence matches those rows."""

from dataclasses import replace
from typing import Any

import torch

from dubio.core.arrays import as_targets, by_name, require_paired, warn_if_shuffled
from dubio.core.distributions.predictive import ClassPredictive
from dubio.core.errors import InputError, counted, warn
from dubio.core.posterior import Posterior
from dubio.core.protocols import Belief
from dubio.core.settings import kinds_of, not_one_of
from dubio.inference.calibration.classes import CalibratedClassifier, Temperature
from dubio.inference.calibration.diagrams import as_predictive
from dubio.inference.calibration.protocols import ForClasses, ForRegression, Recalibration
from dubio.inference.calibration.residuals import CalibratedRegressor, VarianceScaling
from dubio.inference.fitting import digest

MIN_ROWS = 5


def calibrate(posterior: Posterior, x: Any, y: Any, method: Recalibration | None = None) -> Posterior:
    """A new posterior whose confidence matches held-out rows. It predicts, draws and saves as any other.

    Args:
        posterior: What `dubio.fit` returned.
        x: At least 5 rows that it was not fitted to.
        y: Their targets or labels. Each target is corrected alone.
        method: The recalibration. None is `VarianceScaling()` for regression and `Temperature()` for classes.
    """
    if not isinstance(posterior, Posterior):
        raise InputError(f"calibrate takes what dubio.fit returned, not a {type(posterior).__name__}")
    rows = posterior._layout.usable(posterior._layout.rows(x))
    if len(rows) < MIN_ROWS:
        raise InputError(f"x has {counted(len(rows), 'row')}, but calibrating takes {MIN_ROWS}, and is better with 100")
    warn_if_shuffled(x, y)
    fitted = posterior._beliefs()
    with torch.no_grad():
        found = [belief.predict(scaling.x.to_model(rows)) for belief, scaling in fitted]
    found = [as_predictive(found[0])] if len(found) == 1 else found
    classifies = isinstance(found[0], ClassPredictive)
    chosen = recalibration_for(method, classifies)
    if classifies:
        classes = posterior._layout.classes or tuple(range(found[0].probs.shape[1]))
        labels = replace(found[0], classes=classes)._positions(y)
        corrected: list[Belief] = [CalibratedClassifier(fitted[0][0], chosen._for_classes(found[0].probs, labels))]
        targets = labels.double()[:, None]
    else:
        if found[0]._discrete and not posterior.model._reads_tables:
            raise InputError("predictions of whole numbers cannot be stretched; change the model's likelihood")
        targets = as_targets(by_name(y, posterior._layout.target_names, "y"))
        require_paired(rows, targets)
        targets, widths = targets.reshape(len(rows), -1), [predictive.mean.shape[1] for predictive in found]
        if targets.shape[1] != sum(widths):
            raise InputError(f"y has {counted(targets.shape[1], 'column')}, but the model has {sum(widths)}")
        if not all(predictive.variance.isfinite().all() for predictive in found):
            raise InputError("these predictions have no finite variance by which to measure their residuals")
        corrected = [
            CalibratedRegressor(belief, chosen._for_regression(predictive, scaling.y.to_model(own)))
            for (belief, scaling), predictive, own in zip(fitted, found, targets.split(widths, 1), strict=True)
        ]
    if digest(rows, targets) == posterior._layout.digest:
        warn("these are the rows that the model was fitted to, so the result will be overconfident; hold some out")
    return replace(posterior._with_beliefs(corrected), _recalibrated=(*posterior._recalibrated, chosen))


def recalibration_for(method: Recalibration | None, classifies: bool) -> Any:
    """`method`, or the default. One that does not suit the task fails here."""
    family = ForClasses if classifies else ForRegression
    if method is None:
        return Temperature() if classifies else VarianceScaling()
    if not isinstance(method, Recalibration):
        raise not_one_of(family, method, "the method")
    if not isinstance(method, family):
        fitting = ", ".join(f"{cls.__name__} (kind {kind!r})" for kind, cls in kinds_of(family).items())
        raise InputError(
            f"{type(method).__name__} is not for {'classes' if classifies else 'regression'}; use {fitting}"
        )
    return method

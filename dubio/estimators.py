"""Any model as a scikit-learn regressor or classifier."""

from dataclasses import fields, replace
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d, validate_data

from dubio.core.arrays import is_table
from dubio.core.errors import InputError, nearest
from dubio.core.protocols import Method, Model
from dubio.core.settings import Settings
from dubio.inference.fitting import default_model, fit, method_for

__all__ = ["Classifier", "Regressor"]


def _nested(settings: Any, prefix: str) -> dict[str, Any]:
    """Every field under scikit-learn's name for it, such as `model__kernel__nu`."""
    found = {}
    for field in fields(settings) if isinstance(settings, Settings) else ():
        found[key := f"{prefix}__{field.name}"] = value = getattr(settings, field.name)
        found |= _nested(value, key)
    return found


def _replaced(settings: Any, changes: dict[str, Any], place: str) -> Any:
    """Settings are frozen, so a change makes new ones. All of it is made at once, since fields may have to agree."""
    if not isinstance(settings, Settings):
        raise InputError(f"{place} is {settings!r}, which has no {next(iter(changes))!r}; give {place} a value first")
    known = {field.name: getattr(settings, field.name) for field in fields(settings)}
    return replace(settings, **_resolved(changes, known, f"{place}__"))


def _resolved(changes: dict[str, Any], current: dict[str, Any], prefix: str) -> dict[str, Any]:
    """The new value of each name that `changes` sets, whole or in part."""
    values = {key: value for key, value in changes.items() if "__" not in key}
    for name in dict.fromkeys(key.partition("__")[0] for key in changes):
        if name not in current:
            raise InputError(f"there is no parameter {prefix + name!r}; {nearest(name, current)}")
        if inner := {key.partition("__")[2]: value for key, value in changes.items() if key.startswith(f"{name}__")}:
            values[name] = _replaced(values.get(name, current[name]), inner, prefix + name)
    return values


class _Estimator(BaseEstimator):
    def __init__(self, model: Model | None = None, method: Method | None = None, seed: int = 0) -> None:
        self.model, self.method, self.seed = model, method, seed

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The arguments, and with `deep` the settings inside them, such as `model__noise_variance`."""
        inside = _nested(self.model, "model") | _nested(self.method, "method") if deep else {}
        return super().get_params(deep) | inside

    def set_params(self, **params: Any) -> Self:
        """Set any `params` that `get_params` names, as a grid search does."""
        current = self.get_params(deep=False)
        if self.model is None:
            current["model"] = default_model(classifies=isinstance(self, ClassifierMixin))
        return super().set_params(**_resolved(params, current, ""))

    def _inputs(self, X: Any, reset: bool) -> Any:
        # A DataFrame goes through as it is, so that its text and dates are kept.
        finite = "allow-nan" if self.__sklearn_tags__().input_tags.allow_nan else True
        return validate_data(self, X, reset=reset, skip_check_array=is_table(X), ensure_all_finite=finite)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self.model is None or getattr(self.model, "_reads_tables", False)
        return tags

    def _fit(self, X: Any, y: np.ndarray, classifies: bool) -> Self:
        model = default_model(classifies=classifies) if self.model is None else self.model
        method = method_for(model, self.method)
        if model.classifies != classifies:
            other = f"dubio.estimators.{'Regressor' if classifies else 'Classifier'}"
            raise InputError(f"{model} needs {other}" + ", or another task=" * hasattr(model, "task"))
        self.posterior_ = fit(model, X, y, method, self.seed)
        return self

    def _targets(self, y: Any) -> np.ndarray:
        if y is None:
            raise InputError(f"{type(self).__name__} requires y to be passed, but the target y is None")
        return check_array(y, ensure_2d=False, dtype=None, input_name="y", estimator=self)

    def predict_distribution(self, X: Any) -> Any:
        """What `posterior_.predict` gives at `X`: the whole predictive, with its epistemic part."""
        check_is_fitted(self, "posterior_")
        return self.posterior_.predict(self._inputs(X, reset=False))


class Regressor(RegressorMixin, _Estimator):
    """A scikit-learn regressor. After `fit`, `posterior_` is the `Posterior`.

    Args:
        model: The model. None is `Auto()`.
        method: How to fit it. None is its default.
        seed: Fixes whatever is random in the fit.
    """

    def fit(self, X: Any, y: Any) -> Self:
        """Fit to inputs `X` `[N, D]` and targets `y` `[N]` or `[N, M]`."""
        return self._fit(self._inputs(X, reset=True), self._targets(y), classifies=False)

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The mean at `X`, and with `return_std` also the standard deviation of a new observation."""
        predictive = self.predict_distribution(X)
        return (predictive.mean.numpy(), predictive.variance.sqrt().numpy()) if return_std else predictive.mean.numpy()

    def predict_interval(self, X: Any, level: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """The lower and upper ends of the intervals that hold a new observation at `X` with probability `level`."""
        low, high = self.predict_distribution(X).interval(level)
        return low.numpy(), high.numpy()

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


class Classifier(ClassifierMixin, _Estimator):
    """A scikit-learn classifier. After `fit`, `posterior_` is the `Posterior`.

    Args:
        model: The model. None is `Auto(task="classification")`.
        method: How to fit it. None is its default.
        seed: Fixes whatever is random in the fit.
    """

    def fit(self, X: Any, y: Any) -> Self:
        """Fit to inputs `X` `[N, D]` and labels `y` `[N]`."""
        X, labels = self._inputs(X, reset=True), column_or_1d(self._targets(y), warn=True)
        check_classification_targets(labels)
        self.classes_ = np.unique(labels)
        if len(self.classes_) < 2:
            raise InputError("y has only one class, but a classifier needs at least two")
        return self._fit(X, labels, classifies=True)

    def predict_proba(self, X: Any) -> np.ndarray:
        """The class probabilities `[N, C]` at `X`, with columns in the order of `classes_`."""
        return self.predict_distribution(X).probs.numpy()

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest class at each row of `X`."""
        likeliest = self.predict_proba(X).argmax(1)
        return self.classes_[likeliest]

"""Any model as a scikit-learn regressor or classifier."""

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d, validate_data

from dubio.core.arrays import is_table
from dubio.core.errors import InputError
from dubio.core.protocols import Method, Model
from dubio.inference.fitting import default_model, fit, method_for

__all__ = ["Classifier", "Regressor"]


class _Estimator(BaseEstimator):
    def __init__(self, model: Model | None = None, method: Method | None = None, seed: int = 0) -> None:
        self.model, self.method, self.seed = model, method, seed

    def _inputs(self, X: Any, reset: bool) -> Any:
        # A DataFrame goes through as it is, so that its text and dates are kept.
        return validate_data(self, X, reset=reset, skip_check_array=is_table(X))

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
        """What `posterior_.predict` gives: the whole predictive, with its epistemic part."""
        check_is_fitted(self, "posterior_")
        return self.posterior_.predict(self._inputs(X, reset=False))


class Regressor(RegressorMixin, _Estimator):
    """`model=None` is `Auto()`, and `method=None` the model's default. `posterior_` is the fitted `Posterior`."""

    def fit(self, X: Any, y: Any) -> Self:
        return self._fit(self._inputs(X, reset=True), self._targets(y), classifies=False)

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The mean, and with `return_std` also the standard deviation of a new observation."""
        predictive = self.predict_distribution(X)
        return (predictive.mean.numpy(), predictive.variance.sqrt().numpy()) if return_std else predictive.mean.numpy()

    def predict_interval(self, X: Any, level: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """The lower and upper ends of the intervals that hold a new observation with probability `level`."""
        low, high = self.predict_distribution(X).interval(level)
        return low.numpy(), high.numpy()

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


class Classifier(ClassifierMixin, _Estimator):
    """`model=None` is `Auto(task="classification")`. `posterior_` is the fitted `Posterior`."""

    def fit(self, X: Any, y: Any) -> Self:
        X, labels = self._inputs(X, reset=True), column_or_1d(self._targets(y), warn=True)
        check_classification_targets(labels)
        self.classes_ = np.unique(labels)
        if len(self.classes_) < 2:
            raise InputError("y has only one class, but a classifier needs at least two")
        return self._fit(X, labels, classifies=True)

    def predict_proba(self, X: Any) -> np.ndarray:
        """`[N, C]`, with columns in the order of `classes_`."""
        return self.predict_distribution(X).probs.numpy()

    def predict(self, X: Any) -> np.ndarray:
        likeliest = self.predict_proba(X).argmax(1)
        return self.classes_[likeliest]

"""Checks that the author of a model or a method runs on it, as scikit-learn has `check_estimator`."""

import pickle
import sys
import tempfile
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from dubio.core import storage
from dubio.core.contracts import global_state, require, require_all
from dubio.core.dispatch import fitter_for
from dubio.core.errors import InputError, Unavailable
from dubio.core.posterior import Posterior
from dubio.core.protocols import Method, Model
from dubio.core.randomness import normal, torch_stream
from dubio.core.settings import not_one_of
from dubio.inference.diagnostics.convergence import diagnose
from dubio.inference.fitting import fit, method_for
from dubio.inference.samplers.chains import FullBatchSampler
from dubio.inference.sampling import sample
from dubio.models import LinearRegression

_DRAWS = 4000
_STANDARD_ERRORS = 5  # a right answer fails one comparison in a million or so


def check_model(model: Model, x: Any = None, y: Any = None, method: Method | None = None) -> None:
    """Raise an `AssertionError` that lists every promise of a `Posterior` which this model breaks.

    A fit is repeatable and leaves global state alone. Predictions are finite and do not depend on the batch. Function
    draws are fixed, differentiable, and agree with the predictions. A saved or pickled posterior predicts the same.

    Args:
        model: The model.
        x: Inputs that suit it. None is 40 rows of one column, between 0.1 and 2.
        y: Their targets. None is a noisy line, or for a classifier two classes.
        method: How to fit it. None is its default.
    """
    contract = _Contract(model, method_for(model, method), x, y)
    require_all(type(model).__name__, contract.checks())


def check_method(method: Method, model: Model | None = None, x: Any = None, y: Any = None) -> None:
    """As `check_model`, for a method. If it can, it must also find posteriors that are known in closed form.

    Any method for `LinearRegression` must find its mean. A sampler must match the moments of a correlated Gaussian and
    of a gamma distribution within Monte Carlo error.

    Args:
        method: The method.
        model: A model that it fits. None is `LinearRegression()`.
        x: As in `check_model`.
        y: As in `check_model`.
    """
    if not isinstance(method, Method):
        raise not_one_of(Method, method, "the method")
    model = LinearRegression() if model is None else model
    contract = _Contract(model, method_for(model, method), x, y)
    known = [contract.conjugate_mean] * bool(fitter_for(type(method), LinearRegression()))
    known += [contract.known_moments] * isinstance(method, FullBatchSampler)
    require_all(type(method).__name__, [*contract.checks(), *known])


def _line(classifies: bool = False) -> tuple[Tensor, Tensor]:
    x = torch.linspace(0.1, 2, 40, dtype=torch.float64)
    noise = normal(torch_stream(0, "contract"), len(x))
    return x, (x + 0.5 * noise > 1).long() if classifies else 1 + x + 0.2 * noise


def _gaussian_and_gamma() -> None:
    first = pyro.sample("first", dist.Normal(1.0, 1.0))
    pyro.sample("second", dist.Normal(0.6 * first, 0.8))
    pyro.sample("positive", dist.Gamma(4.0, 2.0))


def _same(actual: Tensor, expected: Tensor, otherwise: str) -> None:
    require(actual.shape == expected.shape, f"{otherwise}: shape {tuple(actual.shape)} for {tuple(expected.shape)}")
    require(torch.allclose(actual, expected, 1e-6, 1e-9 * float(expected.abs().max())), otherwise)


class _Contract:
    """Each check's docstring is the promise that the report quotes."""

    def __init__(self, model: Model, method: Method, x: Any, y: Any) -> None:
        if (x is None) != (y is None):
            raise InputError("give both x and y, or neither")
        self.model, self.method = model, method
        data: tuple[Any, Any] = _line(model.classifies) if x is None else (x, y)
        self.x, self.y = data

    def checks(self) -> list[Callable[[], None]]:
        require_all(f"{type(self.model).__name__} fitted by {type(self.method).__name__}", [self.predicts])
        checks = [self.repeats, self.any_batch, self.stores]
        try:
            self.posterior.draw()
        except (Unavailable, InputError):  # as a local Gaussian process, it says that it has no functions to draw
            return checks
        except Exception:  # the checks of the draws will report it
            pass
        return [*checks, self.fixed_draws, self.draws_agree, self.differentiable]

    @cached_property
    def posterior(self) -> Posterior:
        return fit(self.model, self.x, self.y, self.method)

    @cached_property
    def rows(self) -> Tensor:
        rows = self.posterior._layout.rows(self.x)
        return rows[:: max(1, len(rows) // 5)][:5]

    def summary(self, posterior: Posterior, rows: Tensor) -> Tensor:
        """What the predictive says, with a row for each point: the mean, then its two variances."""
        found = posterior.predict(rows)
        if not hasattr(found, "mean"):
            return found.probs[:, None]
        return torch.stack([found.mean, found.epistemic_variance, found.aleatoric_variance], 1)

    def predicts(self) -> None:
        """It fits, and predicts finite float64 numbers for each row."""
        found = self.summary(self.posterior, self.rows)
        require(len(found) == len(self.rows), f"{len(self.rows)} rows got {len(found)} predictions")
        require(found.dtype == torch.float64 and found.isfinite().all(), f"it gave {found[0]}")
        require((found[:, 1:] >= 0).all(), "a variance is negative")

    def repeats(self) -> None:
        """The same seed gives the same posterior, and a fit leaves global state as it was."""
        before = global_state()
        again = fit(self.model, self.x, self.y, self.method)
        changed = [name for name, value in global_state().items() if value != before[name]]
        require(not changed, f"it changed {' and '.join(changed)}")
        _same(self.summary(again, self.rows), self.summary(self.posterior, self.rows), "a second fit differs")

    def any_batch(self) -> None:
        """A row gets the same prediction in any batch."""
        alone = torch.cat([self.summary(self.posterior, row) for row in self.rows.split(1)])
        _same(alone, self.summary(self.posterior, self.rows), "rows on their own get other predictions")

    def stores(self) -> None:
        """A saved or pickled posterior predicts the same."""
        with tempfile.TemporaryDirectory() as folder:
            self.posterior.save(path := Path(folder) / "posterior.dubio")
            homes = [sys.modules[type(belief).__module__] for belief, _ in self.posterior._beliefs()]
            loaded = storage.load(path, [self.model, self.method, *homes])
        for copy in (loaded, pickle.loads(cloudpickle.dumps(self.posterior))):
            _same(self.summary(copy, self.rows), self.summary(self.posterior, self.rows), "the copy differs")

    def fixed_draws(self) -> None:
        """Drawn functions are fixed by their seed, and each can be given points of its own."""
        count = len(self.rows)
        functions = self.posterior.draw(count)
        values = functions(self.rows)
        require(values.shape[:2] == (count, count), f"{count} draws at {count} rows have shape {tuple(values.shape)}")
        _same(functions(self.rows.flip(0)).flip(1), values, "they change from call to call")
        _same(self.posterior.draw(count)(self.rows), values, "the same seed draws others; use the generator")
        _same(functions(self.rows[:, None])[:, 0], values[range(count), range(count)], "their own points differ")

    def draws_agree(self) -> None:
        """Function draws have the mean, the epistemic variance and the noise of `predict`."""
        functions, expected = self.posterior.draw(_DRAWS), self.summary(self.posterior, self.rows).unbind(1)
        values = functions(self.rows)
        samples = {"mean": values, "spread": (values - expected[0]).square()}
        samples["noise"] = functions.noise_variance(self.rows)
        for (name, drawn), predicted in zip(samples.items(), expected, strict=False):
            allowed = _STANDARD_ERRORS * drawn.std(0) / _DRAWS**0.5 + 1e-6 * predicted.abs() + 1e-12
            message = f"their {name} is {drawn.mean(0).numpy()}, not {predicted.numpy()}"
            require(((drawn.mean(0) - predicted).abs() <= allowed).all(), message)

    def differentiable(self) -> None:
        """Drawn functions have the right gradient in x, which optimizers and planners follow."""
        functions, spread = self.posterior.draw(2), self.posterior._layout.rows(self.x).std(0).nan_to_num()
        direction = spread * normal(torch_stream(0, "direction"), *self.rows.shape)

        def along(steps: Tensor) -> Tensor:
            """One number for each row, which depends on that row's step alone."""
            return functions(self.rows + steps[:, None] * direction).reshape(2, len(self.rows), -1)[..., -1].sum(0)

        steps = torch.zeros(len(self.rows), dtype=torch.float64, requires_grad=True)
        require((values := along(steps)).requires_grad, "autograd does not reach x")
        found = torch.autograd.grad(values.sum(), steps)[0]
        coarse, fine = ((along(steps + size) - along(steps - size)) / (2 * size) for size in (1e-4, 1e-6))
        # Where the two differences disagree, the function is rough or has a kink, and has no one right gradient.
        allowed = 10 * (coarse - fine).abs() + 1e-3 * fine.abs().max() + 1e-8 * values.abs().max()
        require(((found - fine).abs() <= allowed).all(), "autograd disagrees with finite differences")

    def conjugate_mean(self) -> None:
        """It finds the mean of a conjugate linear regression, to within the posterior's own sd."""
        model, (x, y) = LinearRegression(prior_variance=4.0, noise_variance=0.04), _line()
        exact, found = (fit(model, x, y, method).predict(x) for method in (None, self.method))
        distance = float(((found.mean - exact.mean).abs() / exact.epistemic_variance.sqrt()).max())
        require(distance < 1, f"it is {distance:.1f} sds away")

    def known_moments(self) -> None:
        """Its draws have the right means and variances, within Monte Carlo error."""
        trace = sample(_gaussian_and_gamma, method=self.method)  # type: ignore[arg-type]
        for site, mean in {"first": 1.0, "second": 0.6, "positive": 2.0}.items():  # each variance is 1
            draws = trace[site].numpy()
            for name, values, expected in (("mean", draws, mean), ("variance", np.square(draws - mean), 1.0)):
                error = values.std() / np.sqrt(diagnose(values[..., None]).ess_bulk[0])
                message = f"a {name} of {expected} came out as {values.mean():.3f} ± {error:.3f}"
                require(abs(values.mean() - expected) < _STANDARD_ERRORS * error, message)

"""A density through torch's autograd: the plain twin of the compiled one, and what runs when that cannot."""

import math

import numpy as np
import torch
from torch import Tensor

from dubio.core.errors import InputError, listing
from dubio.core.progress import note
from dubio.inference.programs.density import Density, Evaluation

_DIFFERENCE = 1e-5


class EagerDensity:
    """Its inputs are a point, and then a minibatch's rows or the uniforms by which discrete sites are drawn."""

    def __init__(self, density: Density, gradients: bool) -> None:
        self._density, self._size, self._gradients = density, density.size, gradients
        self._finite_differences = False

    def __call__(self, inputs: np.ndarray, *, validate: bool = False) -> np.ndarray:
        """`[log density, gradient]`."""
        result = self._through_torch(inputs, self._gradients and not self._finite_differences, validate)
        if self._finite_differences and np.isfinite(result[0]):
            result[1:] = [self._directional_derivative(inputs, axis) for axis in np.eye(self._size, len(inputs))]
        return result

    def split(self, inputs: np.ndarray) -> tuple[Tensor, Tensor]:
        return torch.tensor(inputs[: self._size]), torch.tensor(inputs[self._size :])

    def recorded(self, inputs: np.ndarray, *, checked: bool = False) -> Evaluation:
        point, uniforms = self.split(inputs)
        with torch.no_grad():
            return self._density.record(point, uniforms, checked=checked)

    def flat(self, evaluation: Evaluation) -> np.ndarray:
        return torch.cat([evaluation.values[name].double().reshape(-1) for name in self._density.recorded]).numpy()

    def check(self, inputs: np.ndarray, rng: np.random.Generator) -> None:
        """That the density is a function of its inputs, and that autograd sees all of it."""
        if not agree(result := self(inputs), self(inputs)):
            raise InputError(
                "the program gives different densities at the same values; draw its random numbers with pyro.sample, "
                "subsample with pyro.plate, and do not change its arguments in place"
            )
        if not self._gradients:
            return
        # A parameter that passes through math or NumPy loses its gradient without any error.
        direction = np.concatenate([rng.uniform(-1, 1, self._size), np.zeros(len(inputs) - self._size)])
        parts = result[1:] * direction[: self._size]
        allowed = 1e-3 * np.abs(parts).sum() + 1e-8 * (1 + abs(result[0]))
        if np.inf > abs(parts.sum() - self._directional_derivative(inputs, direction)) > allowed:
            self._finite_differences = True
            note("autograd misses a part of this program's gradient, so that is found by finite differences")

    def why_not_finite(self, inputs: np.ndarray) -> str:
        """The end of a sentence that says that no start gives the program a finite density."""
        try:
            terms = self._density.run(self.split(inputs)[0]).terms
        except torch.linalg.LinAlgError as error:
            return f": {error}"
        if infinite := [repr(name) for name, term in terms.items() if not term.isfinite()]:
            return f": look at the data and the parameters of the site {listing(infinite)}"
        advice = "a blank input does this even in a masked row, as does a NaN in the unused side of torch.where"
        names = np.array(self._density.coordinate_names())[~np.isfinite(self(inputs)[1:])]
        return f" and gradient: the gradient fails for {listing(names.tolist())}; {advice}"

    def _through_torch(self, inputs: np.ndarray, autograd: bool, validate: bool = False) -> np.ndarray:
        (point, rows), result = self.split(inputs), np.zeros(1 + self._size * self._gradients)
        if not np.isfinite(inputs).all():
            return result * math.nan
        try:
            with torch.set_grad_enabled(autograd):
                log_density = self._density.run(
                    point.requires_grad_(autograd), rows.long(), validate=validate
                ).log_density
        except torch.linalg.LinAlgError:
            return result * math.nan
        result[0] = log_density.item()
        if autograd and log_density.requires_grad:
            try:
                result[1:] = torch.autograd.grad(log_density, point)[0].numpy()
            except RuntimeError:  # as when the program overwrites a tensor that the backward pass needs
                self._finite_differences = True
        return result

    def _directional_derivative(self, inputs: np.ndarray, direction: np.ndarray) -> float:
        step = _DIFFERENCE * max(1.0, np.abs(inputs * direction).max())
        ahead, behind = (self._through_torch(inputs + sign * step * direction, False)[0] for sign in (1, -1))
        return float(ahead - behind) / (2 * step)


def close(actual: np.ndarray, expected: np.ndarray, tolerance: float = 1e-5) -> bool:
    """Loose enough for the rounding of an ill-conditioned factorisation, and far below any real difference."""
    floor = tolerance * (1 + 0.01 * np.abs(expected[np.isfinite(expected)]).max(initial=0))
    return bool(np.allclose(actual, expected, rtol=tolerance, atol=floor, equal_nan=True))


def agree(actual: np.ndarray, expected: np.ndarray) -> bool:
    """Of two results `[log density, gradient]`."""
    if not np.isfinite(expected[0]):
        return not np.isfinite(actual[0])
    defined = np.isfinite(expected)
    return close(actual[:1], expected[:1], 1e-7) and close(actual[defined][1:], expected[defined][1:])

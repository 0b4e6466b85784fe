"""A Gaussian process's hyperparameters as one flat vector: the starts of their search, and its objective."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from dubio.core.devices import CPU
from dubio.core.scaling import Scaling
from dubio.inference.gp.cholesky import jittered_cholesky
from dubio.inference.gp.hyperparameters.evidence import FusedEvidence, add_gradient, evidence_through_torch
from dubio.inference.gp.hyperparameters.residuals import MissedSignal
from dubio.inference.gp.kernels.prior_process import PriorProcess
from dubio.inference.gp.kernels.priors import FittedPrior
from dubio.inference.gp.observations import TrainingRows
from dubio.inference.gp.posteriors.latent import ProcessBelief
from dubio.models.gp.process import BaseGP

Objective = Callable[..., tuple[float, np.ndarray]]  # (point, gradient=True) to a log density and its gradient
PERIOD_STEP = 0.02  # of its logarithm; a longer step could leap to a multiple of the period
_LENGTHS_IN_GAPS = (2.0, 6.0, 20.0, 60.0, 200.0)


class HyperparameterSearch(ABC):
    """Its torch side is mutable: `set_point` sets `free`, from which `current` and `log_hyperprior` are computed."""

    free: list[Tensor]
    bounds: list[tuple[float, float]] | None = None
    multimodal: bool = False
    has_network: bool = False
    step_scales: np.ndarray | float = 1.0  # of L-BFGS in each coordinate, if there are no bounds

    def __init__(self, model: BaseGP, scaling: Scaling, rows: TrainingRows, device: torch.device) -> None:
        self.model, self.rows, self.device, self.inputs = model, rows, device, rows.x.shape[1]
        self.scaling, self.priors = scaling, model._hyperpriors(scaling, rows.x, rows.y)
        self.given, self.floor = self.priors.given_noise, self.priors.noise_floor
        self.min_noise = 1e-4 * self.floor  # a given noise of 0 would leave the evidence undefined nearly everywhere

    @abstractmethod
    def initial(self) -> np.ndarray:
        """The point that the user's settings describe."""

    @abstractmethod
    def starts(self, rows: TrainingRows, rng: np.random.Generator) -> list[np.ndarray]:
        """Points to screen, beginning with the initial one."""

    def warm_start(self, earlier: ProcessBelief) -> np.ndarray | None:
        """The point of an earlier fit of the same model."""
        return None

    def with_lengthscales_reset(self, point: np.ndarray) -> np.ndarray | None:
        """If `point` ignores some columns, a start that uses them and has less noise."""
        return None

    def restarts_for(self, point: np.ndarray, missed: MissedSignal) -> list[list[np.ndarray]]:
        """Groups of starts at the scale of a signal that `point` takes for noise. The best of each is tried."""
        return []

    def restarts_at_periods(self, point: np.ndarray, x: np.ndarray, residuals: np.ndarray) -> list[list[np.ndarray]]:
        """Likewise, at the period of a cycle that `point` leaves in its residuals."""
        return []

    def for_sampling(self) -> None:  # noqa: B027
        """Make `objective` a proper density of the point, if it is not one already."""

    @abstractmethod
    def current(self) -> tuple[PriorProcess, Tensor]:
        """The prior and the common noise variance."""

    @abstractmethod
    def log_hyperprior(self) -> Tensor: ...

    @abstractmethod
    def _prior(self) -> FittedPrior: ...

    @abstractmethod
    def names(self) -> list[str]:
        """A name for each coordinate of the point."""

    def set_point(self, point: np.ndarray) -> None:
        pieces = torch.tensor(point).split([tensor.numel() for tensor in self.free])
        for tensor, piece in zip(self.free, pieces, strict=True):
            tensor.data, tensor.grad = piece.reshape(tensor.shape).to(tensor.device), None

    def gradient(self) -> np.ndarray:
        return flattened([torch.zeros_like(tensor) if tensor.grad is None else tensor.grad for tensor in self.free])

    def freeze(self, point: np.ndarray) -> tuple[FittedPrior, float]:
        """The prior and the noise variance at `point`, as they are stored."""
        self.set_point(point)
        process, noise = self.current()
        if process.expression and not process.expression.is_native:
            self.priors.kernel.check(process.values, self.rows.x.to(self.device))
        return self._prior(), noise.item() if self.given is None else self.given

    def noise_of(self, rows: TrainingRows, common: Tensor) -> Tensor:
        return (common if rows.noise is None else rows.noise).clamp_min(self.min_noise)

    def residuals(self, point: np.ndarray, rows: TrainingRows) -> np.ndarray:
        """`K^-1 (y - mean)`: each row's leave-one-out error, over its variance."""
        self.set_point(point)
        with torch.no_grad():
            (process, common), rows = self.current(), rows.to(self.device)
            factor, _ = jittered_cholesky(process.gram(rows.x), self.noise_of(rows, common))
            return torch.cholesky_solve((rows.y - process.mean(rows.x))[:, None], factor)[:, 0].cpu().numpy()

    def objective(self, blocks: Sequence[TrainingRows]) -> Objective:
        """The log hyperprior plus the evidence of each of `blocks`, as if they were independent."""
        expression, blocks = self.current()[0].expression, [rows.to(self.device) for rows in blocks]
        native = expression and expression.is_native and self.device == CPU
        fused = [FusedEvidence(expression, rows.x.numpy()) if expression and native else None for rows in blocks]

        def evaluate(point: np.ndarray, gradient: bool = True) -> tuple[float, np.ndarray]:
            self.set_point(point)
            (process, common), surrogate = self.current(), self.log_hyperprior()
            total = surrogate.item()
            for rows, evidence in zip(blocks, fused, strict=True):
                noise = self.noise_of(rows, common)
                if evidence is None:
                    total += evidence_through_torch(process, noise, rows, gradient)
                    continue
                mean = process.mean(rows.x)
                values, variances, residual = (part.detach().numpy() for part in (process.values, noise, rows.y - mean))
                found = evidence(values, variances, residual, gradient)
                total += found.evidence
                # A linear function with the native gradients as its coefficients hands them on to autograd.
                surrogate = surrogate + process.values @ torch.from_numpy(found.values)
                surrogate = surrogate + mean @ torch.from_numpy(found.mean) + common * found.noise
            if gradient:
                add_gradient(surrogate)
            return total, self.gradient()

        return evaluate


def likely_lengths(missed: MissedSignal, x: Tensor) -> list[dict[int, float]]:
    """A ladder of lengthscales by column, from the gaps between neighbours up to the columns' ranges."""
    ranges = np.ptp(x.numpy()[:, missed.columns], axis=0)
    ladder = {tuple(np.minimum(factor * missed.gaps, ranges)) for factor in _LENGTHS_IN_GAPS}
    return [{c: own for c, own in zip(missed.columns, rung, strict=True) if own > 0} for rung in sorted(ladder)]


def flattened(tensors: Sequence[Tensor]) -> np.ndarray:
    return np.concatenate([np.zeros(0), *(tensor.detach().cpu().reshape(-1).numpy() for tensor in tensors)])

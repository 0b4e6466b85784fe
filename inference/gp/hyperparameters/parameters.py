"""A Gaussian process's hyperparameters as one flat vector: the starts of their search, and its objective."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from dubio.core.devices import CPU
from dubio.core.scaling import Scaling
from dubio.inference.gp.hyperparameters.evidence import FusedEvidence, add_gradient, evidence_through_torch
from dubio.inference.gp.hyperparameters.scoring import ScoredObjective
from dubio.inference.gp.kernels.prior_process import PriorProcess
from dubio.inference.gp.kernels.priors import FittedPrior, KernelPrior
from dubio.inference.gp.observations import TrainingRows
from dubio.inference.gp.posteriors.latent import ProcessBelief
from dubio.models.gp.process import BaseGP, KernelGP

Objective = Callable[..., tuple[float, np.ndarray]]  # (point, gradient=True) to a log density and its gradient
_BOUND_SDS = 8  # sds of the default hyperprior
_IRRELEVANT_SDS = 1.5  # sds above its hyperprior's centre, where a lengthscale leaves its column next to no effect
PERIOD_STEP = 0.02  # of its logarithm; a longer step could leap to a multiple of the period
_RANDOM_STARTS = 16


class HyperparameterSearch(ABC):
    """Its torch side is mutable: `set_point` sets `free`, from which `current` and `log_hyperprior` are computed."""

    free: list[Tensor]
    bounds: list[tuple[float, float]] | None = None
    multimodal: bool = False
    has_network: bool = False
    step_scales: np.ndarray | float = 1.0  # of L-BFGS in each coordinate, if there are no bounds

    def __init__(self, model: BaseGP, scaling: Scaling, rows: TrainingRows, device: torch.device) -> None:
        self.model, self.rows, self.device, self.inputs = model, rows, device, rows.x.shape[1]
        self.priors = model._hyperpriors(scaling, rows.x, rows.y)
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


class KernelSearch(HyperparameterSearch):
    """For dubio's kernels. The point is in steps from each prior's centre, so it is the same whatever the units."""

    model: KernelGP

    def __init__(self, model: KernelGP, scaling: Scaling, rows: TrainingRows, device: torch.device) -> None:
        super().__init__(model, scaling, rows, device)
        self._hyperparameters = [*self.priors.kernel.hyperparameters, self.priors.noise, self.priors.mean]
        self._expression = self.priors.kernel.expression()
        owners = [parameter for parameter in self._hyperparameters for _ in parameter.centre]
        self._centres = np.concatenate([parameter.centre for parameter in self._hyperparameters])
        self._learned = np.flatnonzero([parameter.sd for parameter in owners])
        self._owners = [owners[position] for position in self._learned]
        self._roles = np.array([_role(parameter.name) for parameter in self._owners], str)
        sds, default = np.array([own.sd for own in self._owners]), np.array([own.default_sd for own in self._owners])
        self._steps = np.minimum(sds, np.where(self._roles == "period", PERIOD_STEP, default))
        self._precisions = (self._steps / sds) ** 2 * model.hyperpriors
        self._spreads = np.minimum(sds, default) / self._steps
        self.bounds = [(-reach, reach) for reach in _BOUND_SDS * default / self._steps]
        self.free = [torch.zeros(len(self._learned), dtype=torch.float64, requires_grad=True)]
        self.multimodal = sum(bool(node.columns) for node in self._expression.nodes) > 1 or "period" in self._roles

    def names(self) -> list[str]:
        return [parameter.name for parameter in self._owners]

    def initial(self) -> np.ndarray:
        return np.zeros(len(self._learned))

    def starts(self, rows: TrainingRows, rng: np.random.Generator) -> list[np.ndarray]:
        lengths, noise = self._roles == "lengthscale", self._roles == "noise_variance"
        starts = [self.initial()]
        starts += [length * lengths + level * noise for length in (0.5, -0.3, -1.2, -2) for level in (0.4, -1)]
        if self.multimodal or self.model.restarts:
            count = max(_RANDOM_STARTS, 2 * (self.model.restarts or 0))
            shift, spread = -0.5 * (lengths | noise), self._spreads * (self._roles != "mean")
            starts += list(rng.normal(shift, spread, (count, len(lengths))))
        for parameter in self._hyperparameters:
            if parameter.columns and parameter.sd:
                slots = [slot for slot, owner in enumerate(self._owners) if owner is parameter]
                for slot, column, centre in zip(slots, parameter.columns, parameter.centre, strict=True):
                    likely = (np.log(strongest_periods(rows.x[:, column], rows.y)) - centre) / self._steps[slot]
                    options = [*likely, *([0.0] * 2 if parameter.sd < parameter.default_sd or not len(likely) else [])]
                    for number, start in enumerate(starts[1:]):
                        start[slot] = options[number % len(options)]
        return [np.clip(start, *np.transpose(self.bounds or np.zeros((0, 2)))) for start in starts]

    def warm_start(self, earlier: ProcessBelief) -> np.ndarray | None:
        if not isinstance(prior := earlier.prior, KernelPrior) or prior.kernel != self.model._dubio_kernel():
            return None
        noise = math.log(max(earlier.noise - self.floor, self.min_noise))
        values = np.concatenate([*(value.numpy() for value in prior.values.values()), [noise, prior.constant]])
        return (values - self._centres)[self._learned] / self._steps if prior.inputs == self.inputs else None

    def with_lengthscales_reset(self, point: np.ndarray) -> np.ndarray | None:
        ignored = (self._roles == "lengthscale") & (point > _IRRELEVANT_SDS)
        return np.where(ignored, 0.3, point - 0.4 * (self._roles == "noise_variance")) if ignored.any() else None

    def _values(self) -> Tensor:
        moved = self.free[0] * torch.from_numpy(self._steps)
        return torch.from_numpy(self._centres).index_add(0, torch.from_numpy(self._learned), moved).to(self.device)

    def current(self) -> tuple[PriorProcess, Tensor]:
        values = self._values()
        noise = self.floor + values[-2].exp() if self.given is None else values.new_tensor(self.given)
        process = PriorProcess(lambda x: values[-1].expand(x.shape[:-1]), self._expression, values[:-2], learning=True)
        return process, noise

    def log_hyperprior(self) -> Tensor:
        return -0.5 * (self.free[0].square() @ torch.from_numpy(self._precisions)).to(self.device)

    def _prior(self) -> FittedPrior:
        *pieces, _, constant = self._values().detach().cpu().split([len(own.centre) for own in self._hyperparameters])
        values = {own.name: piece.clone() for own, piece in zip(self._hyperparameters, pieces, strict=False)}
        return KernelPrior(self.model._dubio_kernel(), self.inputs, values, constant.item())

    def objective(self, blocks: Sequence[TrainingRows]) -> Objective:
        if self.device != CPU or not self._expression.is_native:
            return super().objective(blocks)
        return _NativeObjective(self, blocks)


class _NativeObjective(ScoredObjective):
    """`KernelSearch.objective` without torch, whose overhead is most of the time at a few hundred rows."""

    def __init__(self, search: KernelSearch, blocks: Sequence[TrainingRows]) -> None:
        self._search = search
        self._known = [None if own.noise is None else own.noise.clamp_min(search.min_noise).numpy() for own in blocks]
        self._parts = [(FusedEvidence(search._expression, rows.x.numpy()), rows.y.numpy()) for rows in blocks]

    def evaluate(self, point: np.ndarray, gradient: bool, information: bool) -> tuple[float, np.ndarray, np.ndarray]:
        search = self._search
        values, learned, penalty = search._centres.copy(), search._learned, search._precisions * point
        values[learned] += search._steps * point
        total, excess = -0.5 * penalty @ point, np.exp(values[-2])
        common = search.floor + excess if search.given is None else max(search.given, search.min_noise)
        gradients, curvature = np.zeros(len(values)), np.diag(search._precisions if information else ())
        chain = search._steps * np.where(learned == len(values) - 2, excess, 1.0)
        for (evidence, y), noise in zip(self._parts, self._known, strict=True):
            found = evidence(values[:-2], common if noise is None else noise, y - values[-1], gradient, information)
            total += found.evidence
            gradients += np.concatenate([found.values, (found.noise, found.mean.sum())])
            if found.information is not None:
                curvature += chain[:, None] * found.information[learned][:, learned] * chain
        return total, chain * gradients[learned] - penalty, curvature


def _role(name: str) -> str:
    return next((role for role in ("lengthscale", "period") if name.endswith(role)), name)


def flattened(tensors: Sequence[Tensor]) -> np.ndarray:
    return np.concatenate([np.zeros(0), *(tensor.detach().cpu().reshape(-1).numpy() for tensor in tensors)])


def strongest_periods(x: Tensor, y: Tensor, count: int = 3) -> np.ndarray:
    """The highest peaks of the Lomb-Scargle periodogram of `y`, less its trend, along one column."""
    from scipy.signal import find_peaks, lombscargle

    times, values = (part[:: 1 + len(x) // 2000].numpy() for part in (x - x.min(), y))
    if len(distinct := np.unique(times)) < 6:
        return np.zeros(0)
    residual = values - np.polynomial.Polynomial.fit(times, values, 2)(times)
    cycles = np.arange(1.0, len(distinct) / 2, 0.2) / distinct[-1]
    bands = np.array_split(2 * np.pi * cycles, 8)
    power = np.concatenate([np.atleast_1d(lombscargle(times, residual, band)) for band in bands])
    peaks = find_peaks(power)[0]
    return 1 / cycles[peaks[np.argsort(-power[peaks])[:count]]]

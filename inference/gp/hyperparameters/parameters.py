"""The hyperparameters of a Gaussian process as one point to move: where to start, and the density to climb."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from dubio.core.devices import CPU
from dubio.core.scaling import Scaling
from dubio.inference.gp.hyperparameters.evidence import FusedEvidence, Rows, add_gradient, evidence_through_torch
from dubio.inference.gp.kernels.moments import Moments
from dubio.inference.gp.kernels.priors import KernelPrior, Prior
from dubio.inference.gp.posteriors.latent import ProcessBelief
from dubio.models.gp.expression import Form
from dubio.models.gp.process import LEAST_NOISE, Process

Objective = Callable[..., tuple[float, np.ndarray]]  # (point, gradient=True) to a log density and its gradient
_REACH = 8  # sds of the default hyperprior
_IGNORED = 1.5  # sds above its hyperprior's centre, where a lengthscale leaves its column next to no effect
PERIOD_STEP = 0.02  # of its logarithm; a longer step could leap to a multiple of the period
_RANDOM_STARTS = 16


class Search(ABC):
    """Its torch side is mutable: `move` sets `free`, from which `current` and `log_hyperprior` are computed."""

    free: list[Tensor]
    bounds: list[tuple[float, float]] | None = None
    has_many_modes: bool = False
    strides: np.ndarray | float = 1.0  # of a climb in each coordinate, if there are no bounds

    def __init__(self, model: Process, scaling: Scaling, rows: Rows, device: torch.device) -> None:
        self.model, self.device, self.inputs = model, device, rows.x.shape[1]
        self.builder, self.noise, self.mean = model._laid_out(scaling, rows.x, rows.y)
        self.given = model._given_noise(scaling)
        self.floor = LEAST_NOISE * math.exp(self.builder.log_variance)
        self.least = 1e-4 * self.floor  # a given noise of 0 would leave the evidence undefined nearly everywhere

    @abstractmethod
    def described(self) -> np.ndarray:
        """The point that the user's settings describe."""

    @abstractmethod
    def starts(self, rows: Rows, rng: np.random.Generator) -> list[np.ndarray]:
        """Points to screen, beginning with the described one."""

    def resumed(self, earlier: ProcessBelief) -> np.ndarray | None:
        """The point of an earlier fit of the same model."""
        return None

    def revived(self, point: np.ndarray) -> np.ndarray | None:
        """If `point` ignores some columns, a start that uses them and has less noise."""
        return None

    def for_sampling(self) -> None:  # noqa: B027
        """Make `objective` a proper density of the point, if it is not one already."""

    @abstractmethod
    def current(self) -> tuple[Moments, Tensor]:
        """The prior and the common noise variance."""

    @abstractmethod
    def log_hyperprior(self) -> Tensor: ...

    @abstractmethod
    def _prior(self) -> Prior: ...

    @abstractmethod
    def names(self) -> list[str]:
        """A name for each coordinate of the point."""

    def move(self, point: np.ndarray) -> None:
        pieces = torch.tensor(point).split([tensor.numel() for tensor in self.free])
        for tensor, piece in zip(self.free, pieces, strict=True):
            tensor.data, tensor.grad = piece.reshape(tensor.shape).to(tensor.device), None

    def gradient(self) -> np.ndarray:
        slopes = [torch.zeros_like(tensor) if tensor.grad is None else tensor.grad for tensor in self.free]
        return np.concatenate([np.zeros(0), *(slope.reshape(-1).cpu().numpy() for slope in slopes)])

    def frozen(self, point: np.ndarray) -> tuple[Prior, float]:
        self.move(point)
        return self._prior(), self.current()[1].item() if self.given is None else self.given

    def noise_of(self, rows: Rows, common: Tensor) -> Tensor:
        return (common if rows.noise is None else rows.noise).clamp_min(self.least)

    def objective(self, blocks: Sequence[Rows]) -> Objective:
        """The log hyperprior plus the evidence of each of `blocks`, as if they were independent."""
        form, blocks = self.current()[0].form, [rows.to(self.device) for rows in blocks]
        fused = [FusedEvidence(form, rows.x.numpy()) if form and self.device == CPU else None for rows in blocks]

        def evaluate(point: np.ndarray, gradient: bool = True) -> tuple[float, np.ndarray]:
            self.move(point)
            (moments, common), carrier = self.current(), self.log_hyperprior()
            total = carrier.item()
            for rows, evidence in zip(blocks, fused, strict=True):
                noise = self.noise_of(rows, common)
                if evidence is None:
                    total += evidence_through_torch(moments, noise, rows, gradient)
                    continue
                mean = moments.mean(rows.x)
                values, variances, residual = (part.detach().numpy() for part in (moments.values, noise, rows.y - mean))
                found = evidence(values, variances, residual, gradient)
                total += found.evidence
                carrier = (
                    carrier + moments.values @ torch.from_numpy(found.values) + mean @ torch.from_numpy(found.mean)
                )
                carrier = carrier + common * found.noise
            if gradient:
                add_gradient(carrier)
            return total, self.gradient()

        return evaluate


class KernelSearch(Search):
    """For dubio's kernels. The point is in steps from each prior's centre, so it is the same whatever the units."""

    def __init__(self, model: Process, scaling: Scaling, rows: Rows, device: torch.device) -> None:
        super().__init__(model, scaling, rows, device)
        self._hypers, self._form = [*self.builder.hypers, self.noise, self.mean], Form(tuple(self.builder.nodes))
        owners = [hyper for hyper in self._hypers for _ in hyper.centre]
        self._centres = np.concatenate([hyper.centre for hyper in self._hypers])
        self._learned = np.flatnonzero([hyper.sd for hyper in owners])
        self._owners = [owners[position] for position in self._learned]
        self._roles = np.array([hyper.name.rpartition(".")[2] for hyper in self._owners], str)
        sds, usual = (np.array([getattr(hyper, name) for hyper in self._owners]) for name in ("sd", "usual_sd"))
        self._steps = np.minimum(sds, np.where(self._roles == "period", PERIOD_STEP, usual))
        self._pull = (self._steps / sds) ** 2 * model.hyperpriors
        self._spreads = np.minimum(sds, usual) / self._steps
        self.bounds = [(-reach, reach) for reach in _REACH * usual / self._steps]
        self.free = [torch.zeros(len(self._learned), dtype=torch.float64, requires_grad=True)]
        self.has_many_modes = sum(bool(node.columns) for node in self._form.nodes) > 1 or "period" in self._roles

    def names(self) -> list[str]:
        return [hyper.name for hyper in self._owners]

    def described(self) -> np.ndarray:
        return np.zeros(len(self._learned))

    def starts(self, rows: Rows, rng: np.random.Generator) -> list[np.ndarray]:
        lengths, noise = self._roles == "lengthscale", self._roles == "noise_variance"
        starts = [self.described()] + [
            length * lengths + level * noise for length in (0.5, -0.3, -1.2, -2) for level in (0.4, -1)
        ]
        if self.has_many_modes or self.model.restarts:
            count = max(_RANDOM_STARTS, 2 * (self.model.restarts or 0))
            shift, spread = -0.5 * (lengths | noise), self._spreads * (self._roles != "mean")
            starts += list(rng.normal(shift, spread, (count, len(lengths))))
        for hyper in self._hypers:
            if hyper.columns and hyper.sd:
                slots = [slot for slot, owner in enumerate(self._owners) if owner is hyper]
                for slot, column, centre in zip(slots, hyper.columns, hyper.centre, strict=True):
                    likely = (np.log(strongest_periods(rows.x[:, column], rows.y)) - centre) / self._steps[slot]
                    options = [*likely, *([0.0] * 2 if hyper.sd < hyper.usual_sd or not len(likely) else [])]
                    for number, start in enumerate(starts[1:]):
                        start[slot] = options[number % len(options)]
        return [np.clip(start, *np.transpose(self.bounds or np.zeros((0, 2)))) for start in starts]

    def resumed(self, earlier: ProcessBelief) -> np.ndarray | None:
        if not isinstance(prior := earlier.prior, KernelPrior) or prior.kernel != self.model._own_kernel():
            return None
        noise = math.log(max(earlier.noise - self.floor, self.least))
        values = np.concatenate([*(value.numpy() for value in prior.values.values()), [noise, prior.constant]])
        return (values - self._centres)[self._learned] / self._steps if prior.inputs == self.inputs else None

    def revived(self, point: np.ndarray) -> np.ndarray | None:
        ignored = (self._roles == "lengthscale") & (point > _IGNORED)
        return np.where(ignored, 0.3, point - 0.4 * (self._roles == "noise_variance")) if ignored.any() else None

    def _values(self) -> Tensor:
        moved = self.free[0] * torch.from_numpy(self._steps)
        return torch.from_numpy(self._centres).index_add(0, torch.from_numpy(self._learned), moved).to(self.device)

    def current(self) -> tuple[Moments, Tensor]:
        values = self._values()
        noise = self.floor + values[-2].exp() if self.given is None else values.new_tensor(self.given)
        return Moments(lambda x: values[-1].expand(x.shape[:-1]), self._form, values[:-2], learning=True), noise

    def log_hyperprior(self) -> Tensor:
        return -0.5 * (self.free[0].square() @ torch.from_numpy(self._pull)).to(self.device)

    def _prior(self) -> Prior:
        *pieces, _, constant = self._values().detach().cpu().split([len(hyper.centre) for hyper in self._hypers])
        values = {hyper.name: piece.clone() for hyper, piece in zip(self._hypers, pieces, strict=False)}
        return KernelPrior(self.model._own_kernel(), self.inputs, values, constant.item())

    def objective(self, blocks: Sequence[Rows]) -> Objective:
        if self.device != CPU:
            return super().objective(blocks)
        # The same without torch, whose overhead is most of the time at a few hundred rows.
        known = [None if rows.noise is None else rows.noise.clamp_min(self.least).numpy() for rows in blocks]
        parts = [(FusedEvidence(self._form, rows.x.numpy()), rows.y.numpy()) for rows in blocks]

        def evaluate(point: np.ndarray, gradient: bool = True) -> tuple[float, np.ndarray]:
            values, slopes, pull = self._centres.copy(), np.zeros(len(self._centres)), self._pull * point
            values[self._learned] += self._steps * point
            total, excess = -0.5 * pull @ point, np.exp(values[-2])
            common = self.floor + excess if self.given is None else max(self.given, self.least)
            for (evidence, y), noise in zip(parts, known, strict=True):
                found = evidence(values[:-2], common if noise is None else noise, y - values[-1], gradient)
                total += found.evidence
                slopes += np.concatenate([found.values, (excess * found.noise, found.mean.sum())])
            return total, self._steps * slopes[self._learned] - pull

        return evaluate


def strongest_periods(x: Tensor, y: Tensor, count: int = 3) -> np.ndarray:
    """The highest peaks of the periodogram of `y`, less its trend, along one column."""
    from scipy.signal import find_peaks, lombscargle

    times, values = (part[:: 1 + len(x) // 2000].numpy() for part in (x - x.min(), y))
    if len(distinct := np.unique(times)) < 6:
        return np.zeros(0)
    residual = values - np.polynomial.Polynomial.fit(times, values, 2)(times)
    cycles = np.arange(1.0, len(distinct) / 2, 0.2) / distinct[-1]
    power = np.concatenate(
        [np.atleast_1d(lombscargle(times, residual, 2 * np.pi * part)) for part in np.array_split(cycles, 8)]
    )
    peaks = find_peaks(power)[0]
    return 1 / cycles[peaks[np.argsort(-power[peaks])[:count]]]

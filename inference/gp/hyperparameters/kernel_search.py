"""The search for the hyperparameters of dubio's own kernels: its starts, its restarts and its native objective."""

import math
from collections.abc import Sequence
from itertools import islice, permutations

import numpy as np
import torch
from torch import Tensor

from dubio.core.devices import CPU
from dubio.core.scaling import Scaling
from dubio.inference.gp.hyperparameters.evidence import EvidenceGradient, FusedEvidence
from dubio.inference.gp.hyperparameters.parameters import PERIOD_STEP, HyperparameterSearch, Objective, likely_lengths
from dubio.inference.gp.hyperparameters.periods import strongest_periods
from dubio.inference.gp.hyperparameters.residuals import MissedSignal
from dubio.inference.gp.hyperparameters.scoring import ScoredObjective
from dubio.inference.gp.kernels.prior_process import PriorProcess
from dubio.inference.gp.kernels.priors import FittedPrior, KernelPrior
from dubio.inference.gp.observations import TrainingRows
from dubio.inference.gp.posteriors.latent import ProcessBelief
from dubio.models.gp.process import KernelGP

_BOUND_SDS = 8  # sds of the default hyperprior; a lengthscale may go twice as far down, for clusters far apart
_IRRELEVANT_SDS = 1.5  # sds above its hyperprior's centre, where a lengthscale leaves its column next to no effect
_RANDOM_STARTS, _PERIOD_CHOICES = 16, 8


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
        reach = _BOUND_SDS * default / self._steps
        self.bounds = list(zip(-reach * (1 + (self._roles == "lengthscale")), reach, strict=True))
        # The columns along which each coordinate is a length: one, all for a shared lengthscale, or none.
        along = [
            own.columns if len(own.centre) == 1 else own.columns[place : place + 1]
            for own in self._hyperparameters
            for place in range(len(own.centre))
        ]
        self._along = [along[position] for position in self._learned]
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
        for column, slots in self._period_slots().items():
            choices = self._period_choices(slots, rows.x[:, column].numpy(), rows.y.numpy())
            for number, start in enumerate(starts[1:]):
                start[slots] = choices[number % len(choices)]
        return [self._bounded(start) for start in starts]

    def _bounded(self, point: np.ndarray) -> np.ndarray:
        return np.clip(point, *np.transpose(self.bounds or np.zeros((0, 2))))

    def _coordinate(self, slot: int, value: float) -> float:
        return (math.log(value) - self._centres[self._learned[slot]]) / self._steps[slot]

    def _period_slots(self) -> dict[int, list[int]]:
        """The coordinates that are periods, by their column."""
        slots: dict[int, list[int]] = {}
        for slot, columns in enumerate(self._along):
            if columns and self._roles[slot] == "period":
                slots.setdefault(columns[0], []).append(slot)
        return slots

    def _period_choices(self, slots: list[int], times: np.ndarray, y: np.ndarray) -> list[list[float]]:
        """Ways to give each of `slots` a cycle of its own, the strongest first. A user's prior counts as one."""
        peaks: list[float | None] = [peak.period for peak in strongest_periods(times, y, len(slots) + 2)]
        hinted = any(self._owners[slot].sd < self._owners[slot].default_sd for slot in slots)
        peaks += [None] * max(len(slots) - len(peaks), hinted)
        orders = islice(permutations(range(len(peaks)), len(slots)), 720)
        choices = [
            [self._coordinate(slot, own) if (own := peaks[at]) else 0.0 for slot, at in zip(slots, order, strict=True)]
            for order in sorted(orders, key=sum)[:_PERIOD_CHOICES]
        ]
        return choices + [[0.0] * len(slots)] * hinted

    def _term(self, slot: int, field: str) -> list[int]:
        """The coordinates of another field of the kernel to which `slot` belongs."""
        prefix = "".join(self._owners[slot].name.rpartition(".")[:2])
        return [other for other, owner in enumerate(self._owners) if owner.name == prefix + field]

    def _with_noise_as_signal(self, point: np.ndarray, slot: int, share: float) -> np.ndarray:
        """`point` with that share of its noise taken away, and given to the term of `slot` if there are several."""
        point = point.copy()
        for noise in np.flatnonzero(self._roles == "noise_variance").tolist():
            variance = math.exp(self._centres[-2] + self._steps[noise] * point[noise])
            point[noise] = self._coordinate(noise, variance * (1 - share))
            for scale in self._term(slot, "signal_variance") if self.multimodal else ():
                point[scale] = self._coordinate(scale, variance * share)
        return point

    def restarts_for(self, point: np.ndarray, missed: MissedSignal) -> list[list[np.ndarray]]:
        lengths = self._roles == "lengthscale"
        groups: list[list[np.ndarray]] = []
        terms: dict[str, list[int]] = {}
        for slot, columns in enumerate(self._along):
            if lengths[slot] and set(columns) & set(missed.columns):
                terms.setdefault(self._owners[slot].name, []).append(slot)
        for slots in terms.values():
            bases = [self._with_noise_as_signal(point, slots[0], min(missed.correlation, 0.9))]
            # The other columns may have been shortened to imitate noise, so one group starts afresh without them.
            bases += [1.0 * lengths] * (not self.multimodal)
            for base in bases:
                groups.append([])
                for rung in likely_lengths(missed, self.rows.x):
                    start = base.copy()
                    for slot in slots:
                        if own := [rung[column] for column in self._along[slot] if column in rung]:
                            start[slot] = self._coordinate(slot, min(own))
                    groups[-1].append(self._bounded(start))
        return groups

    def restarts_at_periods(self, point: np.ndarray, x: np.ndarray, residuals: np.ndarray) -> list[list[np.ndarray]]:
        groups: list[list[np.ndarray]] = []
        for column, slots in self._period_slots().items():
            peaks = [peak.period for peak in strongest_periods(x[:, column], residuals, 1) if peak.significant]
            for slot in slots if peaks else ():
                groups.append([])
                # A peak may be a harmonic of the period, and the term may or may not have caught part of the cycle.
                for base in (point, self._with_noise_as_signal(point, slot, 0.5)):
                    for multiple in (1, 2, 3):
                        start = base.copy()
                        start[slot] = self._coordinate(slot, multiple * peaks[0])
                        start[self._term(slot, "lengthscale")] = 0.0
                        groups[-1].append(self._bounded(start))
        return groups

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

    def residuals(self, point: np.ndarray, rows: TrainingRows) -> np.ndarray:
        objective = self.objective([rows])
        return objective.solution(point) if isinstance(objective, _NativeObjective) else super().residuals(point, rows)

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

    def _found(self, point: np.ndarray, gradient: bool, information: bool) -> tuple[float, list[EvidenceGradient]]:
        """The noise variance above its floor, and the evidence of each block."""
        search, values = self._search, self._search._centres.copy()
        values[search._learned] += search._steps * point
        excess = np.exp(values[-2])
        common = search.floor + excess if search.given is None else max(search.given, search.min_noise)
        return excess, [
            evidence(values[:-2], common if noise is None else noise, y - values[-1], gradient, information)
            for (evidence, y), noise in zip(self._parts, self._known, strict=True)
        ]

    def solution(self, point: np.ndarray) -> np.ndarray:
        """`K^-1 (y - mean)` in the first block."""
        return self._found(point, False, False)[1][0].mean

    def evaluate(self, point: np.ndarray, gradient: bool, information: bool) -> tuple[float, np.ndarray, np.ndarray]:
        search, (excess, blocks) = self._search, self._found(point, gradient, information)
        learned, size, penalty = search._learned, len(search._centres), search._precisions * point
        total = -0.5 * penalty @ point
        gradients, curvature = np.zeros(size), np.diag(search._precisions if information else ())
        chain = search._steps * np.where(learned == size - 2, excess, 1.0)
        for found in blocks:
            total += found.evidence
            gradients += np.concatenate([found.values, (found.noise, found.mean.sum())])
            if found.information is not None:
                curvature += chain[:, None] * found.information[learned][:, learned] * chain
        return total, chain * gradients[learned] - penalty, curvature


def _role(name: str) -> str:
    return next((role for role in ("lengthscale", "period") if name.endswith(role)), name)

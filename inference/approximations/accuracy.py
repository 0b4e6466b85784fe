"""Checks an approximation by the posterior's density and gradient at its draws.

The Pareto k diagnostic is that of Yao et al. (2018). Here it warns only if the importance ESS is low as well.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dubio.core.errors import listing
from dubio.core.randomness import thinned
from dubio.inference.diagnostics.psis import MAX_PARETO_K, pareto_smoothed
from dubio.inference.programs.approximation import Approximation
from dubio.inference.programs.density import element_names
from dubio.inference.programs.guides.elbo import Elbo, by_row
from dubio.inference.programs.layout import Layout, Values
from dubio.inference.programs.replay import Scoring
from dubio.inference.programs.sites import Message, transform_of
from dubio.inference.programs.target import Target
from dubio.inference.programs.traced import GRADIENT, TracedFunction

Statistics = dict[str, np.ndarray]
_MIN_DRAWS, _MAX_DRAWS, _ROW_BUDGET, _BUDGET = 100, 1000, 1e8, 1e9  # the last is in operations
_MAX_SD_RATIO, _MAX_SHIFT = 1.5, 0.5
_MIN_RELATIVE_ESS = 0.05
_MAX_UNDEFINED = 0.1
_CHECKED_ROWS = 100
_FLOW_ADVICE = 'use SVI(guide="flow"), or NUTS'


def check_gaussian(target: Target, gaussian: Approximation, points: np.ndarray) -> tuple[Statistics, list[str]]:
    """The statistic "pareto_k", and a problem if the approximation is too narrow or misses much of the posterior."""
    # On very long data fewer draws are checked, so that this stays a small part of the work.
    points = points[: int(np.clip(_ROW_BUDGET / (target.density.sites.rows + 1), _MIN_DRAWS, _MAX_DRAWS))]
    if len(points) < _MIN_DRAWS:
        return {}, []
    results = target.at_rows(points)
    defined = np.isfinite(results).all(1)
    if defined.mean() < 1 - _MAX_UNDEFINED:
        return {}, ["the Gaussian covers values at which the program is undefined; constrain those sites"]
    points, results = points[defined], results[defined]
    shape, is_poor = _importance(results[:, 0] + gaussian.squared_distances(points) / 2)
    names = target.density.coordinate_names()
    problems = (
        _Implied.of(points, results[:, 1:], names, gaussian.marginal_sd).too_narrow() if gaussian.sd.any() else []
    )
    return {"pareto_k": np.array(shape)}, problems or [_misses("Gaussian", shape, _FLOW_ADVICE)] * is_poor


def check_guide(
    elbo: Elbo, batches: Mapping[str, tuple[int, int]], compile: bool
) -> tuple[Statistics, list[str], float]:
    """The same for a guide that is a Pyro program, and the seconds spent compiling.

    If each row has latent sites of its own and there are no others, each row has its own posterior and its own check.
    """
    sites = elbo.sites
    shared = set.intersection(*({plate for plate in sites.axes[name] if plate} for name in sites.latent))
    plate = max(shared, key=sites.plates.__getitem__) if shared and not elbo.summed_out else None
    batch = {plate: thinned(sites.plates[plate], _CHECKED_ROWS)} if plate in batches and plate else {}
    layout = Layout({name: sites.latent[name].free_shape for name in elbo.drawn if not sites.latent[name].discrete})
    layout = layout if 5 * layout.size <= _MAX_DRAWS and not batch else Layout({})

    def assess(shift: Tensor) -> Values:
        run = elbo.run_guide(batch)
        shifting = _Shifting(elbo, run.values, layout.split(shift))
        costs = elbo.costs(run, shifting, batch)
        rows = next(({plate: cost.plates[plate]} for cost in costs if plate and plate in cost.plates), {})
        ratios = by_row([cost for cost in costs if not rows or plate in cost.plates], rows).flatten() / run.scale
        found = {"ratios": ratios, "points": layout.join(shifting.points)}
        return found | ({GRADIENT: ratios.sum() + shifting.log_jacobian} if layout.size else {})

    zero = torch.zeros(layout.size)
    function = TracedFunction(assess, [zero], "checking the guide", compile=compile, differentiate=layout.size > 0)
    count = int(np.clip(_BUDGET / (function.cost + 1), _MIN_DRAWS, _MAX_DRAWS))
    found = {name: value.numpy() for name, value in function.each(count, zero.expand(count, -1)).items()}
    ratios = found["ratios"][:, thinned(found["ratios"].shape[1], _CHECKED_ROWS).numpy()]
    if (undefined := 1 - np.isfinite(ratios).mean()) > _MAX_UNDEFINED / 10:
        problem = (
            f"{undefined:.0%} of the guide's draws lie where the program is undefined; keep it inside each support"
        )
        return {}, [problem], function.compile_seconds
    shapes, are_poor = zip(*(_importance(row[np.isfinite(row)]) for row in ratios.T), strict=True)
    shape, names = float(np.median(shapes)), [n for site in layout.shapes.items() for n in element_names(*site)]
    implied = _Implied.of(found["points"], found.get(GRADIENT, found["points"]), names, None)
    problems = implied.misplaced() or implied.too_narrow()
    advice = "use NUTS" if getattr(elbo.guide.function, "family", "") == "flow" else _FLOW_ADVICE
    advice = "give it a richer family" if plate else advice
    problems = problems or [_misses("guide", shape, advice)] * bool(np.mean(are_poor) > 0.5)
    return {"pareto_k": np.array(shape)}, problems, function.compile_seconds


class _Shifting(Scoring):
    """Adds `shifts` to those sites' unconstrained values, so that the gradient in them is that of the density."""

    def __init__(self, elbo: Elbo, values: Values, shifts: Values) -> None:
        super().__init__(elbo.sites, {name: values[name] for name in elbo.drawn}, elbo.summed_out, elbo.rank)
        self.shifts, self.points, self.log_jacobian = shifts, Values(), torch.zeros(())

    def _value(self, message: Message, given: Tensor) -> Tensor:
        if (name := message["name"]) not in self.shifts:
            return super()._value(message, given)
        transform = transform_of(message)
        point = self.points[name] = transform.inv(given).detach().reshape(self.shifts[name].shape)
        # Some inverses clamp, and a draw outside the support must stay there.
        value = transform(free := point + self.shifts[name]) + (given - transform(point)).detach()
        self.log_jacobian = self.log_jacobian + transform.log_abs_det_jacobian(free, value).sum()
        return value


def _importance(log_ratios: np.ndarray) -> tuple[float, bool]:
    """Pareto k, and whether the weights show that much is missed."""
    shape, ratios = pareto_smoothed(log_ratios)[1], np.exp(log_ratios - log_ratios.max())
    return shape, bool(shape > MAX_PARETO_K and ratios.mean() ** 2 < _MIN_RELATIVE_ESS * np.square(ratios).mean())


def _misses(subject: str, shape: float, advice: str) -> str:
    return (
        f"the {subject} misses much of the posterior (Pareto k is {shape:.2f}), so its intervals are unreliable; "
        + advice
    )


class _Implied(NamedTuple):
    """What regressing the gradients on the draws says of the posterior. By Stein's identity an exact guide agrees."""

    names: np.ndarray
    least: np.ndarray  # its sds over the guide's, at least
    most: np.ndarray
    shift: np.ndarray  # of its mean from the guide's, in its own sds, at least

    @classmethod
    def of(cls, points: np.ndarray, gradients: np.ndarray, names: Sequence[str], sd: np.ndarray | None) -> "_Implied":
        defined = np.isfinite(points).all(1) & np.isfinite(gradients).all(1)
        if defined.sum() < 5 * points.shape[1] or not (varies := np.ptp(points[defined], axis=0) > 0).any():
            return cls(np.array([]), *np.ones((3, 0)))
        points, gradients = points[defined][:, varies], gradients[defined][:, varies]
        sd = points.std(0) if sd is None else sd[varies]
        points, gradients, slope = (
            (points - points.mean(0)) / sd,
            (gradients - gradients.mean(0)) * sd,
            gradients.mean(0) * sd,
        )
        hessian = np.linalg.lstsq(points, gradients)[0]
        values, vectors = np.linalg.eigh(-(hessian + hessian.T) / 2)
        # A curvature or a slope within the regression's own error cannot be told from that error.
        along, residuals, errors = points @ vectors, (gradients - points @ hessian) @ vectors, 3 / np.sqrt(len(points))
        doubt, floor = errors * (along * residuals).std(0) / along.var(0), np.linalg.norm(hessian - hessian.T, 2) / 2
        high, low = np.maximum(values + doubt, max(floor, 1e-12)), np.maximum(values - doubt - floor, 1e-12)
        least, most = (np.sqrt(np.square(vectors) @ (1 / curvatures)) for curvatures in (high, low))
        slope = slope @ vectors
        slope = np.sign(slope) * (np.abs(slope) - errors * (gradients @ vectors).std(0)).clip(0)
        return cls(np.array(names)[varies], least, most, np.abs(vectors @ (slope / high)) / most)

    def too_narrow(self) -> list[str]:
        narrow = self.names[self.least > _MAX_SD_RATIO].tolist()
        problem = (
            f"its sds for {listing(narrow, 4)} are up to {self.least.max(initial=0):.1f} times too small, because it "
            'leaves out correlations; use guide="full_rank", or NUTS'
        )
        return [problem] * bool(narrow)

    def misplaced(self) -> list[str]:
        """No guide that is free to move and to shrink is so at its optimum."""
        off = self.names[(self.most < 1 / _MAX_SD_RATIO) | (self.shift > _MAX_SHIFT)].tolist()
        problem = (
            f"the guide is too wide or off centre for {listing(off, 4)}; give it a free location and scale there, or "
            "if it has them, lower the tolerance or scale the data"
        )
        return [problem] * bool(off)

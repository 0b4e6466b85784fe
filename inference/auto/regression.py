"""The stack for one numeric target."""

from dataclasses import replace
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor

from dubio.core.distributions.predictive import GaussianMixture, RegressionPredictive
from dubio.core.scaling import Units
from dubio.inference.auto.belief import Forecast, Gate, Stack, predictive_of, with_drift
from dubio.inference.auto.blend import Blend, HeldOut, lattice_step, variance_floor
from dubio.inference.auto.candidates import CandidateFits
from dubio.inference.auto.classification import FittedClassifier, fit_classifier
from dubio.inference.auto.features import Features
from dubio.inference.auto.limits import RoundedWarp
from dubio.inference.auto.members import MemberMoments
from dubio.inference.auto.support import Support
from dubio.inference.auto.training import Training, no_better, weights_by_name
from dubio.inference.auto.transforms import to_model
from dubio.inference.warping import Warp

_UNSURE = 6.0  # with this many independent errors, the variance of a forecast is doubled


class Check(NamedTuple):
    """Predictions of some training `rows` by members that had not seen them."""

    rows: Tensor
    held_out: HeldOut

    def mixture(self, blend: Blend) -> list[Tensor]:
        members, excess, _, terms, _ = self.held_out
        means, latent, noises = blend.mixture(members, terms)
        return [means, latent + blend.weights.square() @ excess, noises, blend.shares[:, None].expand_as(means)]


class FittedStack(NamedTuple):
    stack: Stack
    useless: bool
    scored: dict[str, tuple[Tensor, list[Tensor]]]  # by the report's prefix: rows, and their held-out mixture


def fit_stack(training: Training, y: Tensor, support: Support) -> tuple[Stack, bool]:
    """The stack for `y` `[N, 1]`, and whether it is no better than the mean."""
    atoms = y.new_tensor(support.atoms(y))
    between, gate = ~torch.isin(y[:, 0], atoms), None
    stack, useless, scored = _fit_between(training.at(between), y[between], support.without(atoms.tolist()))
    if len(atoms):
        gate = fit_classifier(training, torch.cat([y == atoms, between[:, None]], 1).double().argmax(1, True).double())
        stack, useless = replace(stack, gate=Gate(atoms, support.least, gate.belief)), useless and gate.useless
    report, units = dict(stack.report), Units.of(y)
    for prefix, (rows, mixture) in scored.items():
        rows, predictive = _with_atoms(stack, gate, training, between, between.nonzero()[rows, 0], mixture, prefix)
        truth, (low, high) = y[rows], predictive.interval(0.9)
        report |= {
            f"{prefix}_coverage": float(((low <= truth) & (truth <= high)).double().mean()),
            f"{prefix}_log_likelihood": float(predictive.log_prob(truth).mean()),
            f"{prefix}_rmse": _root_mean_square(truth - predictive.mean, units),
        }
        if prefix == "held_out":
            baseline = GaussianMixture(units.shift[None], 0, units.scale**2)._log_probs(truth).mean()
            report["baseline_log_likelihood"] = float(baseline)
            report["baseline_rmse"] = _root_mean_square(truth - units.shift, units)
    return replace(stack, report=report | {"effort": float(training.effort)}), useless


def _root_mean_square(errors: Tensor, units: Units) -> float:
    return float((errors / units.scale).square().mean().sqrt() * units.scale)


def _with_atoms(
    stack: Stack,
    gate: FittedClassifier | None,
    training: Training,
    between: Tensor,
    rows: Tensor,
    mixture: list[Tensor],
    prefix: str,
) -> tuple[Tensor, RegressionPredictive]:
    """The held-out `rows` that lie `between` the limits, and as large a share of the rest; their predictive."""
    if gate is None or stack.gate is None:
        return rows, predictive_of(stack.warp, *mixture)
    pool = torch.ones_like(between)
    if prefix == "forecast" or training.by_time:
        later = torch.stack([origin.after for origin in training.origins]).any(0)
        pool = later if (later & between).any() else pool  # else the members were judged on folds
    others = (pool & ~between).nonzero()[:, 0]
    count = round(len(others) * len(rows) / int((pool & between).sum()))
    others = others[torch.arange(count) * len(others) // max(count, 1)]
    if count:  # the members have seen none of them
        mixture = [torch.cat(pair, -1) for pair in zip(mixture, stack.mixture(training.x[others]), strict=True)]
    rows = torch.cat([rows, others])
    probs = gate.held_out[rows]
    probs = probs.where(~probs.isnan(), gate.belief.predict(training.x[rows]).probs)
    return rows, stack.gate.hurdle(probs[None], probs.new_ones(1), predictive_of(stack.warp, *mixture))


def _normal_scores(y: Tensor) -> Tensor:
    """A target with no skew and no far values, for choices that come before its warp."""
    _, position, counts = y.unique(return_inverse=True, return_counts=True)
    return torch.special.ndtri((counts.cumsum(0) - counts.double() / 2) / len(y))[position]


def _observed(warp: Warp, y: Tensor) -> Tensor:
    if isinstance(warp, RoundedWarp):
        return torch.stack([warp.edge(y - 1), warp.edge(y)])[..., 0]
    return to_model(warp, y)[:, 0]


def _for_warp(fits: CandidateFits, warp: Warp) -> CandidateFits:
    """Through an exponential, a line in a far value would run away."""
    return replace(fits, all_x=fits.x, raw=0) if warp.is_nonlinear else fits


def _fit_between(training: Training, y: Tensor, support: Support) -> FittedStack:
    features, fits = training.candidates(_normal_scores(y))
    step = 1.0 if support.whole else lattice_step(y)
    warp, process = fits.warp(y, support, step / 2 if support.whole else step)
    z = to_model(warp, y)
    if features.pooled or features.cycles:  # now that the scale on which effects add up is known
        features, fits, process = *training.candidates(z), None
    fits = _for_warp(fits, warp)
    # The probability of a whole number cannot be inflated, so its floor need only keep the neighbours possible.
    floor = variance_floor(step / float(warp.derivative(z).max()) / (3 if support.whole else 1))
    candidates, rows = fits.regressors(z, process, validates=not training.by_time), fits.held_out_rows
    names, checks = list(candidates), {}
    if not training.by_time:
        members = MemberMoments.stacked([each.held_out for each in candidates.values()])
        excess = z.new_tensor([each.excess for each in candidates.values()])[:, None] * members.epistemic
        checks["held_out"] = Check(
            rows, HeldOut(members, excess, _observed(warp, y[rows]), features.causes_of_noise(training.x[rows]))
        )
    horizon = 0.0
    if training.origins:
        check, horizon = _forecasts(training, warp, y, names, features)
        checks["held_out" if training.by_time else "forecast"] = check

    # Where the rows cannot decide, the Gaussian process has the safest uncertainty.
    log_prior = z.new_tensor([1.5 * (name == "gaussian_process") for name in names])
    blends = {
        prefix: Blend.fitted(check.held_out, floor, log_prior, len(features.indicators))
        for prefix, check in checks.items()
    }
    if training.origins:
        # Few independent errors leave the variance itself uncertain, as in Student's t, and flatter the chosen weights.
        prefix, (at, held_out) = list(checks.items())[-1]
        blends[prefix] = blends[prefix].widened(1 + _UNSURE / (held_out.weight * len(at)))
    scored = {prefix: (check.rows, check.mixture(blends[prefix])) for prefix, check in checks.items()}
    # Judged where the models work, since a few huge values would hide any gain in the user's units.
    truth, means = z[checks["held_out"].rows, 0], blends["held_out"].weights @ checks["held_out"].held_out.members.mean
    useless = len(y.unique()) > 1 and no_better((truth - z.mean()).square() - (truth - means).square())

    kept = torch.stack([blends[prefix].matters(check.held_out.members) for prefix, check in checks.items()]).any(0)
    names = list(compress(names, kept))
    blends = {prefix: blend.of_members(kept) for prefix, blend in blends.items()}
    blend, forecast = blends["held_out"], None
    if horizon and training.clock is not None and blend.term_weights is not None:
        times, ahead = training.x[:, training.clock], blends.get("forecast", blend)
        times, blanks = times[~times.isnan()], len(features.flagged) + len(features.blank_labels)
        forecast = Forecast(training.clock, float(times.min()), float(times.max()), horizon, ahead)
        blend = replace(blend, term_weights=blend.term_weights[:blanks])
    report = weights_by_name(names, blend.weights) | {"transformed": float(warp.is_nonlinear)}
    stack = Stack(warp, tuple(candidates[name].member for name in names), blend, report, features, forecast)
    return FittedStack(stack, useless, scored)


def _forecasts(training: Training, warp: Warp, y: Tensor, names: list[str], final: Features) -> tuple[Check, float]:
    """What members that are fitted afresh at each origin predict for the rows after it; and the farthest horizon."""
    found, rows, distances, z = [], [], [], to_model(warp, y)
    for before, ahead in training.origins:
        after = ahead.nonzero()[:, 0]
        after = after[training.times[after].argsort(stable=True)]
        features, fits = training.at(before).candidates(z[before])
        members, seen = _for_warp(fits, warp).regressors(z[before], None, validates=False), features(training.x[after])
        found.append(
            MemberMoments.stacked([members.get(name, members["linear"]).member.moments(seen) for name in names])
        )
        rows.append(after)
        if training.clock is not None:
            times = training.x[:, training.clock]
            distances.append((times[after] - times[before].nan_to_num(-torch.inf).max()).nan_to_num().clamp_min(0))
    at, moments = torch.cat(rows), MemberMoments(*(torch.cat(field, -1) for field in zip(*found, strict=True)))
    terms, horizon = final.causes_of_noise(training.x[at]), float(torch.cat(distances).max()) if distances else 0.0
    terms = with_drift(terms, torch.cat(distances) / horizon) if horizon else terms
    weight = len(at.unique()) / len(at) / _design_effect(z[at, 0] - moments.mean, [len(each) for each in rows])
    return Check(at, HeldOut(moments, torch.zeros_like(moments.mean), _observed(warp, y[at]), terms, weight)), horizon


def _design_effect(errors: Tensor, sizes: list[int]) -> float:
    """How many of the best member's `errors` `[members, N]` are worth one, by the means of half of each origin's."""
    best = errors[errors.square().sum(1).argmin()]
    halves = [half for origin in best.split(sizes) for half in origin.chunk(2)]
    between = torch.stack([len(half) * half.mean().square() for half in halves]).mean()
    return max(1.0, float(between / (best.square().mean() + 1e-300)))

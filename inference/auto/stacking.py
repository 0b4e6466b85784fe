"""Stacking: the method of `models.Auto`."""

import math
from dataclasses import dataclass, replace
from time import perf_counter

import numpy as np
import torch
from torch import Tensor

from dubio.core.dispatch import fits
from dubio.core.distributions.predictive import GaussianMixture
from dubio.core.errors import warn
from dubio.core.protocols import Belief, Data, Method
from dubio.core.randomness import derive
from dubio.core.scaling import Units
from dubio.inference.auto.belief import Stack, StackedBelief, StackedClassifier, sharpened
from dubio.inference.auto.blend import Blend, lattice_step, map_estimate, variance_floor, worth_keeping
from dubio.inference.auto.candidates import DEFAULT_EFFORT, CandidateFits
from dubio.inference.auto.members import MemberMoments, SoftSteps
from dubio.models.auto import Auto
from dubio.models.neural_network import NeuralNetwork

_NAMES = ("linear", "gaussian_process", "network", "stepped_network")
_MOST_EFFORT = 40  # that a budget in seconds is spent on
_FEWEST_TO_TEST = 20  # rows; with fewer, not beating the mean says little


@dataclass(frozen=True, kw_only=True)
class Stacking(Method, kind="stacking"):
    """Fits the members of `models.Auto`, and weighs them by the log score of their held-out predictions.

    It is stacking (Wolpert 1992) by the log score (Yao, Vehtari, Simpson and Gelman 2018). They mix the members'
    densities; for regression this averages their means and variances, and the weights have a weak prior.
    """


@fits(Stacking, Auto)
def fit_stacking(method: Stacking, model: Auto, data: Data, seed: int, start: Belief | None) -> Belief:
    def at(effort: int) -> tuple[Belief, list[bool]]:
        if model.classifies:
            return _classifier(CandidateFits(data.x, effort, seed), data.y, without_copies(data.x, data.y))
        found = []
        for position, y in enumerate(data.y.split(1, 1)):
            rows = without_copies(data.x, y)
            found.append(_stack(CandidateFits(data.x[rows], effort, derive(seed, position)), y[rows]))
        return StackedBelief(tuple(stack for stack, _ in found)), [useless for _, useless in found]

    effort = 1 if model.seconds else model.effort or DEFAULT_EFFORT
    deadline = perf_counter() + (model.seconds or 0)
    while True:
        began = perf_counter()
        belief, useless = at(effort)
        # Some of the time does not grow with the effort, so this errs on the safe side.
        now = perf_counter()
        affordable = min(int(0.9 * effort * (deadline - now) / (now - began)), _MOST_EFFORT)
        if affordable < 1.5 * effort:
            break
        effort = affordable
    for position in (position for position, flag in enumerate(useless) if flag):
        target = "y" if len(useless) == 1 else f"column {position} of y"
        guess = "the frequency of each class" if model.classifies else "its mean"
        warn(f"on held-out rows, Auto predicts {target} no better than {guess} does; x says little or nothing of it")
    return belief


def without_copies(x: Tensor, y: Tensor) -> Tensor:
    """The rows to use. A held-out row whose copy was trained on would reward memorising.

    Rows with equal inputs are copies only if their targets mostly agree; replicates, whose targets vary, all stay.
    """
    found = np.unique(x.numpy(), axis=0, return_index=True, return_inverse=True, return_counts=True)
    firsts, group, sizes = (torch.from_numpy(part).reshape(-1) for part in found[1:])
    # Where a few settings recur many times, new rows will repeat them too, so memorising is right.
    if len(x) >= 5 * len(sizes) and 2 * max(len(column.unique()) for column in x.T) <= len(sizes):
        return torch.arange(len(x))
    position, first = torch.arange(len(x)), firsts[group]
    unanimous = torch.zeros_like(sizes).scatter_add(0, group, (y != y[first])[:, 0].long()) == 0
    # Where targets often agree by chance, groups must disagree ten times more rarely than that would have them.
    chance = float((y.unique(return_counts=True)[1] / len(y)).square().sum())
    repeated = unanimous[sizes > 1].double()
    if len(sizes) < _FEWEST_TO_TEST or not repeated.mean() >= (0.5 if chance < 0.1 else 1 - (1 - chance) / 10):
        return position
    return position[(first == position) | ~unanimous[group]]


def _no_better(gains: Tensor) -> bool:
    """Whether each row's gain over the baseline is, on average, within two standard errors of none."""
    return len(gains) >= _FEWEST_TO_TEST and bool(gains.mean() < 2 * gains.std() / math.sqrt(len(gains)))


def _weights(names: list[str], weights: Tensor) -> dict[str, float]:
    found = dict(zip(names, weights.tolist(), strict=True))
    return {f"weight_{name}": found.get(name, 0.0) for name in _NAMES}


def _stack(validation: CandidateFits, y: Tensor) -> tuple[Stack, bool]:
    """The stack for `y` `[N, 1]`, and whether it is no better than the mean."""
    step = lattice_step(y)
    warp = validation.warp(y, step)
    z, rows = warp.to_model(y), validation.held_out_rows
    candidates, floor = dict(validation.regressors(z)), variance_floor(step / float(warp.derivative(z).max()))

    def blended(names: list[str]) -> tuple[Blend, MemberMoments]:
        held_out = MemberMoments.stacked([candidates[name].held_out for name in names])
        excess = z.new_tensor([candidates[name].excess for name in names])[:, None] * held_out.epistemic
        # Where the rows cannot decide, the Gaussian process has the safest uncertainty.
        log_prior = z.new_tensor([1.5 * (name == "gaussian_process") for name in names])
        blend = Blend.fitted(held_out, excess, z[rows, 0], floor, log_prior)
        epistemic = held_out.epistemic + (blend.weights**2 / blend.spreads)[:, None] * excess
        return blend, held_out._replace(epistemic=epistemic)

    names = list(candidates)
    blend, held_out = blended(names)
    if len(kept := worth_keeping(blend.weights)) < len(names):
        names = [names[position] for position in kept]
        blend, held_out = blended(names)
    stack = Stack(warp, tuple(candidates[name].member for name in names), blend, {})

    predictive, truth, units = stack.predictive(held_out), y[rows], Units.of(y)
    errors, plain = units.to_model(truth) - units.to_model(predictive.mean), units.to_model(truth)
    baseline = GaussianMixture(units.shift[None], 0, units.scale**2)
    report = _weights(names, blend.weights) | {
        "transformed": float(warp.is_nonlinear),
        "held_out_coverage": float(((predictive.cdf(truth) - 0.5).abs() <= 0.45).double().mean()),
        "held_out_log_likelihood": float(predictive.log_prob(truth).mean()),
        "held_out_rmse": float(errors.square().mean().sqrt() * units.scale),
        "baseline_log_likelihood": float(baseline._log_probs(truth).mean()),
        "baseline_rmse": float(plain.square().mean().sqrt() * units.scale),
        "effort": float(validation.effort),
    }
    # Judged where the models work, since a few huge values would hide any gain in the user's units.
    gains = z[rows, 0].square() - (z[rows, 0] - blend.weights @ held_out.mean).square()
    return replace(stack, report=report), len(y.unique()) > 1 and _no_better(gains)


def _classifier(validation: CandidateFits, y: Tensor, rows: Tensor) -> tuple[StackedClassifier, list[bool]]:
    validation, y = replace(validation, x=validation.x[rows]), y[rows]
    linear = validation.ensemble(NeuralNetwork(hidden=(), task="classification"), SoftSteps.of(validation.x, 0), y)
    members = {"linear": linear, **dict(validation.networks(y, task="classification"))}
    labels, unseen = y[validation.held_out_rows, 0].long(), 1 - validation.counts[:, validation.held_out_rows, None]
    each = torch.stack([member.each(validation.x[validation.held_out_rows])[0] for member in members.values()])

    def mixed(parameters: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        weights, sharpness = (2 * parameters[1:]).softmax(0), (0.3 * parameters[0]).exp()
        probs = torch.tensordot(weights, (sharpened(each, sharpness) * unseen).sum(1) / unseen.sum(0), 1)
        return weights, sharpness, probs

    def log_probs(probs: Tensor) -> Tensor:
        return probs[torch.arange(len(labels)), labels].log()

    weights, sharpness, probs = mixed(map_estimate(lambda at: log_probs(mixed(at)[2]).sum(), 1 + len(members)))
    frequencies = y[:, 0].long().bincount().double() / len(y)
    report = _weights(list(members), weights) | {
        "held_out_accuracy": float((probs.argmax(1) == labels).double().mean()),
        "held_out_log_likelihood": float(log_probs(probs).mean()),
        "baseline_accuracy": float(frequencies.max()),
        "baseline_log_likelihood": float(frequencies[labels].log().mean()),
        "effort": float(validation.effort),
    }
    shares = weights.repeat_interleave(len(unseen)) / len(unseen)
    belief = StackedClassifier(tuple(members.values()), shares, float(sharpness), report)
    return belief, [_no_better(log_probs(probs) - frequencies[labels].log())]

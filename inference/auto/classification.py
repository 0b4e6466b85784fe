"""The stack for classes: a mixture of ensembles with one temperature."""

from typing import NamedTuple

import torch
from torch import Tensor

from dubio.inference.auto.belief import StackedClassifier, sharpened
from dubio.inference.auto.blend import map_estimate
from dubio.inference.auto.candidates import CandidateFits
from dubio.inference.auto.features import Features
from dubio.inference.auto.members import EnsembleMember, SoftSteps
from dubio.inference.auto.training import Training, no_better, weights_by_name
from dubio.models.neural_network import NeuralNetwork

_MOST_EFFECTS = 8  # classes for which a pooled label gets an effect
_MOST_SCORED = 20_000  # rows


class FittedClassifier(NamedTuple):
    belief: StackedClassifier
    held_out: Tensor  # [N, C], NaN in the rows that were not held out
    useless: bool


def _members(training: Training, y: Tensor) -> tuple[Features, CandidateFits, dict[str, EnsembleMember]]:
    commonest = y[:, 0].long().bincount().argsort(descending=True, stable=True)[:-1][:_MOST_EFFECTS]
    features, fits = training.candidates((y == commonest).double())
    model, counts = NeuralNetwork(hidden=(), task="classification"), fits.fold_counts
    linear = fits.networks(model, SoftSteps.of(fits.x, 0), y, counts, 1.0)
    return features, fits, {"linear": linear, **dict(fits.ensembles(y, counts, model))}


def _forecasts(training: Training, y: Tensor, names: list[str]) -> tuple[Tensor, Tensor] | None:
    """The rows after each origin `[R]`, and the probabilities `[members, K, R, C]` from the rows before it."""
    rows, found, classes = [], [], int(y.max()) + 1
    for before, after in training.origins:
        if y[before].max() > 0:
            features, _, members = _members(training.at(before), y[before])
            each = torch.stack(
                [members.get(name, members["linear"]).each(features(training.x[after]))[0] for name in names]
            )
            each = torch.nn.functional.pad(each, (0, classes - each.shape[-1]), value=0.5 / int(before.sum()))
            rows.append(after.nonzero()[:, 0])
            found.append(each)
    return (torch.cat(rows), torch.cat(found, 2)) if rows else None


def fit_classifier(training: Training, y: Tensor) -> FittedClassifier:
    features, fits, members = _members(training, y)
    if training.by_time and (ahead := _forecasts(training, y, list(members))):
        rows, each = ahead
    else:
        rows = torch.arange(0, len(y), -(-len(y) // _MOST_SCORED))
        # Only the first network that missed a row speaks for it, so that all rows are judged alike.
        unseen = fits.fold_counts[:, rows].argmin(0), torch.arange(len(rows))
        each = torch.stack([member.each(fits.x[rows])[0][unseen] for member in members.values()])[:, None]
    labels = y[rows, 0].long()

    def mixed(parameters: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        weights, sharpness = (2 * parameters[1:]).softmax(0), (0.3 * parameters[0]).exp()
        return weights, sharpness, torch.tensordot(weights, sharpened(each, sharpness).mean(1), 1)

    def log_probs(probs: Tensor) -> Tensor:
        return probs[torch.arange(len(labels)), labels].log()

    weights, sharpness, probs = mixed(map_estimate(lambda at: log_probs(mixed(at)[2]).sum(), 1 + len(members)))
    frequencies = y[:, 0].long().bincount().double() / len(y)
    report = weights_by_name(list(members), weights) | {
        "held_out_accuracy": float((probs.argmax(1) == labels).double().mean()),
        "held_out_log_likelihood": float(log_probs(probs).mean()),
        "baseline_accuracy": float(frequencies.max()),
        "baseline_log_likelihood": float(frequencies[labels].log().mean()),
        "effort": float(training.effort),
    }
    shares = weights.repeat_interleave(len(fits.fold_counts)) / len(fits.fold_counts)
    belief = StackedClassifier(tuple(members.values()), shares, float(sharpness), report, features)
    held_out = probs.new_full((len(y), probs.shape[1]), torch.nan).index_copy(0, rows, probs)
    return FittedClassifier(belief, held_out, no_better(log_probs(probs) - frequencies[labels].log()))

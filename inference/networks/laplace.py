"""A network at its mode, alone or with a Gaussian over its last layer or over each of its weights."""

from functools import cache, partial

import torch
from torch import Tensor

from dubio.core.dispatch import fits
from dubio.core.errors import InputError
from dubio.core.protocols import Belief, Data
from dubio.inference.approximations.point import MAP, Laplace
from dubio.inference.networks.belief import network_belief
from dubio.inference.networks.curvature import diagonal_curvature, last_layer_curvature
from dubio.inference.networks.validation import Rehearsal, most_doubtful, shocks
from dubio.models.neural_network import NeuralNetwork

_WIDEST_LAST_LAYER = 4096
_TIGHTENINGS = (1, 4, 16, 64, 256, 1024, 4096)


@fits(MAP, NeuralNetwork)
def fit_mode(method: MAP, model: NeuralNetwork, data: Data, seed: int, start: Belief | None) -> Belief:
    run = Rehearsal(model, data, seed, "MAP")
    return network_belief(model, run.trainer.widths, run.weights[:1], *run.stop.noise)


@fits(Laplace, NeuralNetwork)
def fit_laplace(method: Laplace, model: NeuralNetwork, data: Data, seed: int, start: Belief | None) -> Belief:
    """The precision is the curvature plus the prior's. An unknown prior is the evidence's, tightened if need be."""
    network, diagonal = model._architecture(model._widths(data.x, data.y)), method.structure == "diagonal"
    first = 0 if diagonal else network.last_layer
    if not diagonal and network.size - first > _WIDEST_LAST_LAYER:
        raise InputError(
            f"the last layer has {network.size - first:,} weights, and the limit is {_WIDEST_LAST_LAYER:,}; "
            'use Laplace(structure="diagonal")'
        )
    run = Rehearsal(model, data, seed, "Laplace")

    @cache
    def spectrum(member: int) -> tuple[Tensor, Tensor | None, Tensor | float]:
        arguments = run.trainer, member, run.weights[member], run.stop.noise
        values, vectors = (
            (diagonal_curvature(*arguments), None) if diagonal else torch.linalg.eigh(last_layer_curvature(*arguments))
        )
        values = values.clamp_min(0)
        prior = model.prior_scale**-2 if model.prior_scale else _by_evidence(values, run.weights[member, first:])
        return values, vectors, prior

    def sample(tightening: float, member: int, count: int) -> tuple[Tensor, Tensor | None]:
        (values, vectors, prior), centre = spectrum(member), run.weights[member].double()
        offsets = shocks(run.generator, count, len(values)).to(values) * (values + tightening * prior).rsqrt()
        if vectors is None:
            # The Gaussian is the posterior of the linearised network; in the real one its draws would fit nothing.
            return centre + offsets, centre
        return centre + torch.nn.functional.pad(offsets @ vectors.T, (first, 0)), None

    tightenings = _TIGHTENINGS[:1] if model.prior_scale else _TIGHTENINGS
    return most_doubtful(run.judged(partial(sample, tightening), method.draws) for tightening in tightenings)


def _by_evidence(curvatures: Tensor, weights: Tensor) -> Tensor:
    """MacKay's fixed point for the prior precision, with one more weight of size 1 to keep it finite."""
    precision = curvatures.new_ones(())
    for _ in range(50):
        precision = (1 + (curvatures / (curvatures + precision)).sum()) / (1 + weights.square().sum())
    return precision

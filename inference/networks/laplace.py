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
from dubio.inference.networks.validation import ValidationFit, antithetic_normals, most_uncertain
from dubio.models.neural_network import NeuralNetwork

_WIDEST_LAST_LAYER = 4096
_PRECISION_FACTORS = (1, 4, 16, 64, 256, 1024, 4096)


@fits(MAP, NeuralNetwork)
def fit_mode(method: MAP, model: NeuralNetwork, data: Data, seed: int, start: Belief | None) -> Belief:
    fit = ValidationFit(model, data, seed, "MAP")
    return network_belief(model, fit.trainer.widths, fit.weights[:1], *fit.stop.noise)


@fits(Laplace, NeuralNetwork)
def fit_laplace(method: Laplace, model: NeuralNetwork, data: Data, seed: int, start: Belief | None) -> Belief:
    """MacKay (1992), over the last layer (Kristiadi et al., 2020) or a linearised network (Immer et al., 2021).

    The precision is the Gauss-Newton matrix plus the prior's. An unknown prior precision maximises the evidence, and,
    unlike theirs, is then raised if held-out rows ask. The centre is the early stop, and not an exact mode.
    """
    network, diagonal = model._architecture(model._widths(data.x, data.y)), method.structure == "diagonal"
    first = 0 if diagonal else network.last_layer
    if not diagonal and network.size - first > _WIDEST_LAST_LAYER:
        raise InputError(
            f"the last layer has {network.size - first:,} weights, and the limit is {_WIDEST_LAST_LAYER:,}; "
            'use Laplace(structure="diagonal")'
        )
    fit = ValidationFit(model, data, seed, "Laplace")

    @cache
    def spectrum(member: int) -> tuple[Tensor, Tensor | None, Tensor | float]:
        arguments = fit.trainer, member, fit.weights[member], fit.stop.noise
        values, vectors = (
            (diagonal_curvature(*arguments), None) if diagonal else torch.linalg.eigh(last_layer_curvature(*arguments))
        )
        values = values.clamp_min(0)
        prior = model.prior_scale**-2 if model.prior_scale else _evidence_precision(values, fit.weights[member, first:])
        return values, vectors, prior

    def sample(factor: float, member: int, count: int) -> tuple[Tensor, Tensor | None]:
        (values, vectors, prior), centre = spectrum(member), fit.weights[member].double()
        offsets = antithetic_normals(fit.generator, count, len(values)).to(values) * (values + factor * prior).rsqrt()
        if vectors is None:
            # The Gaussian is the posterior of the linearised network; in the real one its draws would fit nothing.
            return centre + offsets, centre
        return centre + torch.nn.functional.pad(offsets @ vectors.T, (first, 0)), None

    factors = _PRECISION_FACTORS[:1] if model.prior_scale else _PRECISION_FACTORS
    return most_uncertain(fit.evaluate(partial(sample, factor), method.draws) for factor in factors)


def _evidence_precision(curvatures: Tensor, weights: Tensor) -> Tensor:
    """MacKay's fixed point for the prior precision, with one more weight of size 1 to keep it finite."""
    precision = curvatures.new_ones(())
    for _ in range(50):
        precision = (1 + (curvatures / (curvatures + precision)).sum()) / (1 + weights.square().sum())
    return precision

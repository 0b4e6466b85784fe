"""The Gauss-Newton curvature of a network's loss, `sum J^T F J`, where F is a row's Fisher information."""

from collections.abc import Iterator

import torch
from torch import Tensor

from dubio.core.randomness import thinned
from dubio.inference.networks.early_stopping import Noise
from dubio.inference.networks.trainer import Trainer, repeatable
from dubio.models.neural_network import NeuralNetwork, mean_and_noise

_BLOCK, _MOST_NUMBERS, _LEAST_ROWS = 2**21, 2**27, 256


def diagonal_curvature(trainer: Trainer, member: int, weights: Tensor, noise: Noise) -> Tensor:
    """`[P]`, over the rows that `member` trains on."""
    return sum((root.square().sum(0) for root in _roots(trainer, member, weights, noise)), torch.tensor(0.0))


def last_layer_curvature(trainer: Trainer, member: int, weights: Tensor, noise: Noise) -> Tensor:
    """The whole matrix for the last layer's weights."""
    roots = (root[:, trainer.network.last_layer :] for root in _roots(trainer, member, weights, noise))
    return sum((root.T @ root for root in roots), torch.tensor(0.0))


def _roots(trainer: Trainer, member: int, weights: Tensor, noise: Noise) -> Iterator[Tensor]:
    """Blocks `[rows, P]` whose Gram matrices add up to it. Where there are very many rows, a sample stands for all."""
    rows = trainer.counts[member].nonzero()[:, 0]
    most = min(len(rows), max(_LEAST_ROWS, _MOST_NUMBERS // (len(weights) * trainer.widths[-1])))
    used = rows[thinned(len(rows), most)]
    for x in trainer.x[used].split(max(1, _BLOCK // len(weights))):
        with torch.enable_grad(), repeatable():
            # With a copy of the weights for each row, one backward pass gives every row's own gradient.
            copies = weights.float().expand(len(x), -1).requires_grad_()
            outputs = _whitened(trainer.model, trainer.network.bound(copies)(x[:, None])[:, 0], noise)
            slopes = [torch.autograd.grad(column.sum(), copies, retain_graph=True)[0] for column in outputs.T]
        yield from (slope.double() * (len(rows) / most) ** 0.5 for slope in slopes)


def _whitened(model: NeuralNetwork, outputs: Tensor, noise: Noise) -> Tensor:
    """Functions of the outputs in which each row's Fisher information is the identity."""
    if model.classifies:
        return 2 * (0.5 * outputs.log_softmax(-1)).exp()
    if not model.heteroscedastic:
        return outputs / noise.constant.sqrt()
    mean, shape = mean_and_noise(outputs)
    variance = noise.constant + noise.factor * shape
    return torch.cat([mean / variance.detach().sqrt(), variance.log() / 2**0.5], -1)

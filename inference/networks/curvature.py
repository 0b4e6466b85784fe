"""The generalised Gauss-Newton matrix of a network's loss, `sum J^T F J`, where F is a row's Fisher information."""

from collections.abc import Iterator

import torch
from torch import Tensor

from dubio.core.randomness import thinned
from dubio.inference.networks.early_stopping import Noise
from dubio.inference.networks.trainer import Trainer, deterministic_cudnn
from dubio.models.neural_network import NeuralNetwork, mean_and_noise

_BLOCK, _MAX_NUMBERS, _MIN_ROWS = 2**21, 2**27, 256


def diagonal_curvature(trainer: Trainer, member: int, weights: Tensor, noise: Noise) -> Tensor:
    """`[P]`, over the rows that `member` trains on."""
    blocks = _jacobian_blocks(trainer, member, weights, noise)
    return sum((block.square().sum(0) for block in blocks), torch.tensor(0.0))


def last_layer_curvature(trainer: Trainer, member: int, weights: Tensor, noise: Noise) -> Tensor:
    """The whole matrix for the last layer's weights."""
    blocks = (block[:, trainer.network.last_layer :] for block in _jacobian_blocks(trainer, member, weights, noise))
    return sum((block.T @ block for block in blocks), torch.tensor(0.0))


def _jacobian_blocks(trainer: Trainer, member: int, weights: Tensor, noise: Noise) -> Iterator[Tensor]:
    """Blocks `[rows, P]` whose Gram matrices add up to it. Where there are very many rows, a sample stands for all."""
    rows = trainer.counts[member].nonzero()[:, 0]
    most = min(len(rows), max(_MIN_ROWS, _MAX_NUMBERS // (len(weights) * trainer.widths[-1])))
    used = rows[thinned(len(rows), most)]
    for x in trainer.x[used].split(max(1, _BLOCK // len(weights))):
        with torch.enable_grad(), deterministic_cudnn(x.device):
            # With a copy of the weights for each row, one backward pass gives every row's own gradient.
            copies = weights.float().expand(len(x), -1).requires_grad_()
            outputs = _whitened(trainer.model, trainer.network.bound(copies)(x[:, None])[:, 0], noise)
            gradients = [torch.autograd.grad(column.sum(), copies, retain_graph=True)[0] for column in outputs.T]
        yield from (gradient.double() * (len(rows) / most) ** 0.5 for gradient in gradients)


def _whitened(model: NeuralNetwork, outputs: Tensor, noise: Noise) -> Tensor:
    """Functions of the outputs in which each row's Fisher information is the identity."""
    if model.classifies:
        return 2 * (0.5 * outputs.log_softmax(-1)).exp()
    if not model.heteroscedastic:
        return outputs / noise.constant.sqrt()
    mean, shape = mean_and_noise(outputs)
    variance = noise.constant + noise.factor * shape
    return torch.cat([mean / variance.detach().sqrt(), variance.log() / 2**0.5], -1)

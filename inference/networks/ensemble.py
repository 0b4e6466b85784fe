"""Deep ensembles whose members train together."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dubio.core.dispatch import fits
from dubio.core.protocols import Belief, Data, Method
from dubio.core.randomness import torch_stream
from dubio.core.settings import Count, Positive
from dubio.inference.networks.belief import NetworkBelief, network_belief
from dubio.inference.networks.early_stopping import BATCH_SIZE, LEARNING_RATE, default_steps, fold_counts, train
from dubio.inference.networks.trainer import Trainer
from dubio.models.neural_network import NeuralNetwork

_WARM_SHARE = 6  # a warm start takes this many times fewer steps
_SAMPLED_ROWS = 500


@dataclass(frozen=True, kw_only=True)
class Ensemble(Method, kind="ensemble"):
    """A deep ensemble (Lakshminarayanan, Pritzel and Blundell, 2017): networks trained from different starts.

    Unlike theirs, each member holds out some rows. Their errors decide when training stops and how large the noise is,
    so that intervals do not rest on training errors. There is a prior on the weights, and no adversarial training.

    Args:
        members: The number of networks.
        steps: The most steps of Adam. None is 2,400 up to 2,000 rows, and grows as their square root beyond.
        batch_size: The rows in each member's minibatch.
        learning_rate: The peak of a cosine schedule, for weights that start at about N(0, 1).
        bootstrap: Whether a member trains on a resample and holds out the rows that it misses, instead of a fold.
    """

    members: Count = 5
    steps: Count | None = None
    batch_size: Count = BATCH_SIZE
    learning_rate: Positive = LEARNING_RATE
    bootstrap: bool = False

    def _row_counts(self, rows: int, seed: int) -> Tensor:
        """How often each member trains on each row, `[K, N]`."""
        if not self.bootstrap:
            return fold_counts(self.members, rows, seed, max(self.members, 5))
        picks = torch.randint(rows, (self.members, rows), generator=torch_stream(seed, "rows"))
        return torch.zeros(picks.shape, dtype=torch.float64).scatter_add(1, picks, torch.ones(picks.shape).double())


@fits(Ensemble, NeuralNetwork)
def fit_ensemble(method: Ensemble, model: NeuralNetwork, data: Data, seed: int, start: Belief | None) -> Belief:
    widths, steps = model._widths(data.x, data.y), method.steps or default_steps(len(data.x))
    weights = model._architecture(widths).initial(method.members, seed)
    if isinstance(start, NetworkBelief) and start.members.shape == weights.shape:
        weights, steps = start.members, max(1, steps // _WARM_SHARE)
    counts = method._row_counts(len(data.x), seed)
    trainer = Trainer(model, data, counts, weights, method.batch_size, seed)
    best = train(trainer, steps, method.learning_rate, "Ensemble")
    belief = network_belief(model, widths, best.parameters[:, : weights.shape[1]], *best.noise)
    return belief if model.classifies or model.noise_variance else _without_member_variance(belief, data.x, counts)


def _without_member_variance(belief: NetworkBelief, x: Tensor, counts: Tensor) -> NetworkBelief:
    """One member's held-out errors include its own variance. The mixture averages that out, and then adds it again as
    epistemic variance, so it leaves the noise twice. It is measured where members trained, which understates it.
    """
    rows = slice(None, None, len(x) // _SAMPLED_ROWS + 1)
    (values, noise), seen = belief.each(x[rows]), (counts[:, rows, None] > 0).double()
    centre = (seen * values).sum(0) / seen.sum(0).clamp_min(1)
    share = (seen * (values - centre).square() / noise).sum((0, 1)) / seen.sum().clamp_min(1)
    kept = (1 - 2 * share).clamp_min(0.5)
    return replace(belief, noise=kept * belief.noise, noise_factor=kept * belief.noise_factor)

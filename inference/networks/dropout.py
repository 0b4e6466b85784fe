"""Monte Carlo dropout."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field
from torch import Tensor

from dubio.core.dispatch import fits
from dubio.core.protocols import Belief, Data, Method
from dubio.core.settings import Count, NonNegative
from dubio.inference.networks.early_stopping import BATCH_SIZE
from dubio.inference.networks.validation import ScoredBelief, ValidationFit, most_uncertain
from dubio.models.neural_network import NeuralNetwork

_RATES = (0.2, 0.04, 0.005)


@dataclass(frozen=True, kw_only=True)
class Dropout(Method, kind="dropout"):
    """Monte Carlo dropout (Gal and Ghahramani, 2016): units are dropped in training and in prediction.

    A function draw is one mask. Unlike theirs, it leaves the inputs alone unless there is no hidden layer, and it takes
    the noise variance and the time to stop from held-out rows.

    Args:
        rate: The probability that a unit is dropped. None tries 0.2, 0.04 and 0.005 on held-out rows.
        steps: The most steps of Adam. None is as in `Ensemble`.
        batch_size: The rows in a minibatch.
    """

    rate: Annotated[NonNegative, Field(lt=1)] | None = None
    steps: Count | None = None
    batch_size: Count = BATCH_SIZE


@fits(Dropout, NeuralNetwork)
def fit_dropout(method: Dropout, model: NeuralNetwork, data: Data, seed: int, start: Belief | None) -> Belief:
    def at(rate: float) -> ScoredBelief:
        fit = ValidationFit(
            model, data, seed, "Dropout", steps=method.steps, batch_size=method.batch_size, dropout=rate
        )

        def masked(member: int, count: int) -> tuple[Tensor, None]:
            return fit.network.dropped(fit.weights[member].expand(count, -1), rate, fit.generator), None

        return fit.evaluate(masked)

    return most_uncertain(map(at, _RATES if method.rate is None else [method.rate]))

"""Monte Carlo dropout."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field
from torch import Tensor

from dubio.core.dispatch import fits
from dubio.core.protocols import Belief, Data, Method
from dubio.core.settings import Count, NonNegative
from dubio.inference.networks.early_stopping import BATCH_SIZE
from dubio.inference.networks.validation import Rehearsal, Verdict, most_doubtful
from dubio.models.neural_network import NeuralNetwork

_RATES = (0.2, 0.04, 0.005)


@dataclass(frozen=True, kw_only=True)
class Dropout(Method, kind="dropout"):
    """Drops each hidden unit with probability `rate`, in training and in prediction. A function draw is one mask.

    `rate=None` tries 0.2, 0.04 and 0.005 on held-out rows. `steps` is as in `Ensemble`.
    """

    rate: Annotated[NonNegative, Field(lt=1)] | None = None
    steps: Count | None = None
    batch_size: Count = BATCH_SIZE


@fits(Dropout, NeuralNetwork)
def fit_dropout(method: Dropout, model: NeuralNetwork, data: Data, seed: int, start: Belief | None) -> Belief:
    def at(rate: float) -> Verdict:
        run = Rehearsal(model, data, seed, "Dropout", steps=method.steps, batch_size=method.batch_size, dropout=rate)

        def masked(member: int, count: int) -> tuple[Tensor, None]:
            return run.network.dropped(run.weights[member].expand(count, -1), rate, run.generator), None

        return run.judged(masked)

    return most_doubtful(map(at, _RATES if method.rate is None else [method.rate]))

"""Stochastic policies as functions of an actor's outputs `[..., L]`, with the derivatives that their agents need."""

import math
from typing import Any

import numpy as np

from dubio.agents.control.spaces import Actions, BoxActions

LOG_SD_RANGE = (-5.0, 1.0)
_MIDDLE, _HALF = sum(LOG_SD_RANGE) / 2, (LOG_SD_RANGE[1] - LOG_SD_RANGE[0]) / 2
OFFSET = math.atanh((-0.3 - _MIDDLE) / _HALF)  # an output of 0 gives choices that are about uniform


class Softmax:
    """The outputs are logits, and a draw is an index."""

    def __init__(self, size: int) -> None:
        self.outputs, self._indices = size, np.arange(size)

    def draw(self, outputs: np.ndarray, rng: np.random.Generator) -> tuple[int, int]:
        """For one state: the choice, and the draw that the other methods take."""
        choice = int((outputs + rng.gumbel(size=self.outputs)).argmax())
        return choice, choice

    def derivatives(self, outputs: np.ndarray, draws: Any) -> tuple[np.ndarray, np.ndarray]:
        """In the outputs: of each draw's log probability (the score), and of a bonus for exploring.

        The bonus is the mean log probability of the actions. Unlike the entropy, it pulls at the rarest one too.
        """
        probs = np.exp(outputs - np.logaddexp.reduce(outputs, -1, keepdims=True))
        return np.equal.outer(draws, self._indices) - probs, 1 / self.outputs - probs

    def features(self, outputs: np.ndarray, score: np.ndarray) -> np.ndarray:
        """The score, in units that do not grow as the policy sharpens. Its mean over draws is 0."""
        return score


class SquashedGaussian:
    """The outputs are means and then spreads. A draw is `u = mean + sd * noise`, and its choice is `tanh(u)`."""

    def __init__(self, size: int) -> None:
        self.outputs, self._size = 2 * size, size

    def parameters(self, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The means, the log sds, and the derivatives of the latter in their outputs."""
        bounded = np.tanh(outputs[..., self._size :] + OFFSET)
        return outputs[..., : self._size], _MIDDLE + _HALF * bounded, _HALF * (1 - bounded * bounded)

    def draw(self, outputs: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        mean, log_sd, _ = self.parameters(outputs)
        draw = mean + np.exp(log_sd) * rng.standard_normal(self._size)
        return np.tanh(draw), draw

    def derivatives(self, outputs: np.ndarray, draws: Any) -> tuple[np.ndarray, np.ndarray]:
        """As for `Softmax`. The bonus is the choice's entropy, whose derivative is estimated from the draw."""
        mean, log_sd, log_sd_gradient = self.parameters(outputs)
        sd = np.exp(log_sd)
        noise = (draws - mean) / sd
        score = np.concatenate((noise / sd, (noise * noise - 1) * log_sd_gradient), -1)
        return score, -self.reparameterised(outputs, noise, 0.0, 1.0)

    def features(self, outputs: np.ndarray, score: np.ndarray) -> np.ndarray:
        _, log_sd, _ = self.parameters(outputs)
        return np.concatenate((score[: self._size] * np.exp(log_sd), score[self._size :] / (2 * _HALF)))

    def choices(self, outputs: np.ndarray, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The choices for standard normal `noise` `[B, A]`, and their log densities `[B]`."""
        mean, log_sd, _ = self.parameters(outputs)
        draws = mean + np.exp(log_sd) * noise
        size = np.abs(draws)
        log_jacobian = 2 * (math.log(2) - size - np.log1p(np.exp(-2 * size)))  # log(1 - tanh(u)**2), but never -inf
        return np.tanh(draws), -(0.5 * noise * noise + log_sd + 0.5 * math.log(2 * math.pi) + log_jacobian).sum(-1)

    def reparameterised(
        self, outputs: np.ndarray, noise: np.ndarray, choice_gradient: Any, log_prob_gradient: float
    ) -> np.ndarray:
        """The derivative in the outputs, at fixed noise, of a loss with these derivatives in what `choices` gives."""
        mean, log_sd, log_sd_gradient = self.parameters(outputs)
        spread = np.exp(log_sd) * noise
        choices = np.tanh(mean + spread)
        draw_gradient = choice_gradient * (1 - choices * choices) + 2 * log_prob_gradient * choices
        return np.concatenate((draw_gradient, (draw_gradient * spread - log_prob_gradient) * log_sd_gradient), -1)


def distribution_for(actions: Actions) -> Softmax | SquashedGaussian:
    return SquashedGaussian(actions.size) if isinstance(actions, BoxActions) else Softmax(actions.size)

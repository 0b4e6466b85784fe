"""A bandit that chooses arms and learns from their rewards, one pull at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from dubio.agents.bandits.posteriors import (
    ArmBeliefs,
    BetaBeliefs,
    Context,
    CorrelatedBeliefs,
    ModelBeliefs,
    NormalBeliefs,
)
from dubio.agents.optimization.acquisitions import BanditPolicy, Thompson
from dubio.core.arrays import as_rows, as_tensor, by_label, by_name, column_names, is_series, require_finite
from dubio.core.errors import InputError, counted, nearest
from dubio.core.protocols import Method, Model
from dubio.core.randomness import numpy_stream
from dubio.core.settings import Count, Discount, Positive, checked, not_one_of
from dubio.core.storage import Saveable
from dubio.inference.fitting import method_for

if TYPE_CHECKING:
    import pandas as pd

Rewards = Literal["gaussian", "bernoulli"]
MOST_ARMS = 100_000


@dataclass(frozen=True, kw_only=True)
class EpsilonGreedy(BanditPolicy, kind="epsilon_greedy"):
    """Mostly the arm with the best mean, and sometimes a random one (Sutton and Barto 2018, chapter 2).

    Args:
        epsilon: The probability of a random arm. At 1 it is uniform play.
    """

    epsilon: Discount = 0.1

    def _arm_scores(self, beliefs: ArmBeliefs, context: Context, step: int, rng: np.random.Generator) -> np.ndarray:
        return np.zeros(len(beliefs.counts)) if rng.random() < self.epsilon else beliefs.moments(context)[0]


class Bandit(Saveable, kind="bandit_agent"):
    """A Bayesian multi-armed bandit, which chooses arms and learns from their rewards.

    Args:
        arms: How many, or a list of their names.
        policy: `Thompson`, `UCB` or `EpsilonGreedy`. None is `Thompson()`.
        rewards: "gaussian", or "bernoulli" for rewards of 0 or 1.
        noise_sd: The sd of a Gaussian reward about its mean. None learns it.
        covariance: `[K, K]`: a zero-mean Gaussian prior on the means, which lets arms inform each other. It needs
            `noise_sd`.
        model: Makes it contextual: every pull has a context, and each arm has its own posterior from context to reward.
            A classifier makes the rewards Bernoulli.
        method: How that is fitted. None is the model's default.
        seed: Fixes every random choice.
    """

    def __init__(
        self,
        arms: int | Sequence[Any],
        *,
        policy: BanditPolicy | None = None,
        rewards: Rewards = "gaussian",
        noise_sd: float | None = None,
        covariance: Any = None,
        model: Model | None = None,
        method: Method | None = None,
        seed: int = 0,
    ) -> None:
        named = np.ndim(arms) == 1 and not isinstance(arms, str)
        if (count := checked(len(arms) if named else arms, Count, "the number of arms")) > MOST_ARMS:  # type: ignore[arg-type]
            raise InputError(f"a bandit has at most {MOST_ARMS:,} arms; for more settings, use an Optimizer")
        self._arms = list(arms) if named else list(range(count))  # type: ignore[arg-type]
        self._positions = {arm: position for position, arm in enumerate(self._arms)}
        if len(self._positions) < count:
            raise InputError("the arms' names must be distinct")
        if not isinstance(policy, BanditPolicy | None):
            raise not_one_of(BanditPolicy, policy, "the policy")
        self._policy, self._rng = policy or Thompson(), numpy_stream(seed, "bandit")
        self._binary = checked(rewards, Rewards, "rewards") == "bernoulli"
        covariance = by_label(covariance, self._arms)
        self._beliefs = self._prior(checked(noise_sd, Positive | None, "noise_sd"), covariance, model, method, seed)
        self._options: dict[str, Any] = {"rewards": rewards, "noise_sd": noise_sd, "model": model, "seed": seed}
        self._options["method"] = None if model is None else method_for(model, method)
        self._options["covariance"] = None if covariance is None else as_rows(covariance, "covariance")
        self._pulls: list[tuple[int, float, Context]] = []
        self._width: int | None = None
        self._names: tuple[str, ...] | None = None
        self._waiting = np.zeros(count, int)

    def _prior(self, noise_sd: Any, covariance: Any, model: Model | None, method: Any, seed: int) -> ArmBeliefs:
        count = len(self._arms)
        if (model is not None or self._binary) and (noise_sd is not None or covariance is not None):
            raise InputError("noise_sd and covariance are for Gaussian rewards with no model")
        if model is not None:
            method = method_for(model, method)
            self._binary |= model.classifies
            return ModelBeliefs(count, model, method, seed)
        if method is not None:
            raise InputError("a method needs a model to fit; pass model= too")
        if covariance is None:
            return BetaBeliefs(count) if self._binary else NormalBeliefs(count, noise_sd)
        matrix = as_rows(covariance, "covariance").numpy()
        if noise_sd is None or matrix.shape != (count, count):
            raise InputError(f"covariance must have shape ({count}, {count}), and needs noise_sd beside it")
        rounding = 1e-6 * np.abs(matrix).max()
        if np.abs(matrix - matrix.T).max() > rounding or np.linalg.eigvalsh(matrix)[0] < -rounding:
            raise InputError("covariance must be symmetric and positive semidefinite")
        return CorrelatedBeliefs(matrix, noise_sd)

    def choose(self, context: Any = None) -> Any:
        """The arm to pull next, given the `context` `[D]` if there is a model. Several may be out at once."""
        beliefs, row = self._beliefs, self._context(context)
        if len(unexplored := beliefs.unexplored()):
            position = unexplored[(beliefs.counts + self._waiting)[unexplored].argmin()]
        else:
            scores = self._policy._arm_scores(beliefs, row, int(beliefs.counts.sum()) + 1, self._rng)
            best = np.flatnonzero(scores == scores.max())
            position = best[self._rng.integers(len(best))]
        self._waiting[position] += 1
        return self._arms[position]

    def update(self, arm: Any, reward: float, context: Any = None) -> None:
        """Learn from the `reward` of one pull of `arm` in its `context`, whoever chose it."""
        if np.ndim(arm) or arm not in self._positions:
            raise InputError(f"there is no arm {arm!r}; {nearest(str(arm), map(str, self._arms[:50]))}")
        value = reward if isinstance(reward, float) else as_tensor(reward, "the reward").squeeze().numpy()
        if np.ndim(value) or not np.isfinite(value) or (self._binary and value not in (0, 1)):
            raise InputError(f"the reward must be {'0 or 1' if self._binary else 'one finite number'}, not {reward!r}")
        position, row = self._positions[arm], self._context(context)
        self._beliefs.update(position, float(value), row)
        self._pulls.append((position, float(value), row))
        self._waiting[position] = max(0, self._waiting[position] - 1)

    def summary(self, context: Any = None) -> "pd.DataFrame":
        """Each arm's `pulls`, and the `mean` and `sd` of its expected reward in `context`, once all are explored."""
        import pandas as pd

        row = self._context(context)
        mean, sd = (np.nan, np.nan) if len(self._beliefs.unexplored()) else self._beliefs.moments(row)
        return pd.DataFrame({"pulls": self._beliefs.counts, "mean": mean, "sd": sd}, index=self._arms, copy=True)

    def _state(self) -> dict[str, Any]:
        pulls = np.array([[arm, reward, *(() if row is None else row)] for arm, reward, row in self._pulls])
        progress = {"pulls": pulls, "waiting": self._waiting, "generator": self._rng.bit_generator.state}
        return self._options | {"arms": self._arms, "policy": self._policy, "names": self._names} | progress

    @classmethod
    def _restore(cls, state: dict[str, Any]) -> "Bandit":
        pulls, waiting, generator = (state.pop(name) for name in ("pulls", "waiting", "generator"))
        names = state.pop("names", None)
        bandit = cls(**state)
        bandit._names = names
        for arm, reward, *context in pulls.tolist():
            bandit.update(bandit._arms[int(arm)], reward, context or None)
        bandit._waiting, bandit._rng.bit_generator.state = waiting, generator
        return bandit

    def _context(self, context: Any) -> Context:
        if (context is None) == isinstance(self._beliefs, ModelBeliefs):
            raise InputError("a bandit with a model needs a context at every call, and one without a model takes none")
        if context is None:
            return None
        if is_series(context) and context.index.inferred_type == "string":
            context = context.to_frame().T
        context = by_name(context, self._names, "the context")
        row = as_tensor(context, "the context").squeeze()
        require_finite(row, "the context")
        if row.ndim > 1 or not row.numel() or self._width not in (None, row.numel()):
            wanted = counted(self._width, "number") if self._width else "numbers"
            raise InputError(f"the context must be one row of {wanted}, but its shape is {tuple(row.shape)}")
        self._width, self._names = row.numel(), self._names or column_names(context)
        return row.reshape(-1).numpy()

    def __repr__(self) -> str:
        pulls = counted(int(self._beliefs.counts.sum()), "pull")
        return f"Bandit({counted(len(self._arms), 'arm')}, {self._policy}, {pulls})"

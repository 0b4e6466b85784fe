"""Policy optimisation through a model: an actor that ascends imagined rewards and a critic's value after them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from dubio.agents.control.protocols import Policy, Setup, Transition
from dubio.agents.model_based.experience import TransitionLog
from dubio.agents.model_based.history import Episodes
from dubio.agents.model_based.imagination import Imagination, Imagined, TapedSimulator
from dubio.agents.model_based.logs import logged_transitions
from dubio.agents.model_based.regression import Regression
from dubio.agents.model_based.soap import Soap
from dubio.agents.model_based.world import NETWORK, ModelBased, WorldModel
from dubio.agents.model_free.passes import GRADIENT, WEIGHTS
from dubio.agents.model_free.td3 import DDPG, TD3Learner
from dubio.core.errors import InputError
from dubio.core.progress import progress
from dubio.core.randomness import derive
from dubio.core.settings import Count, Natural, Positive
from dubio.models import NeuralNetwork
from dubio.native.products import WIDTH

_UNITS_PER_INPUT, _WIDEST = 6, 192  # in each layer of the default model
_REFIT_ROOTS, _REFIT_SHARE = 5, 0.25  # between fits come this many roots of the rows so far, or this share if less
_GROWN = 2000  # rows of data, with which rollouts have their full length, and the most of a log that is practised on
_GO_ON = 0.4  # the chance that a rollout which has not ended is continued by the next
_FIRST_STATES, _RECENCY = 0.5, 2  # of the real starts: the most that begin episodes; the power of the others' density
_CRITIC_ROWS, _NUDGE = 5, 0.15  # for each rollout; and the sd by which they are moved, in the networks' units


def _deep(width: int) -> NeuralNetwork:
    return NeuralNetwork(hidden=(width,) * 3, heteroscedastic=True)


@dataclass(frozen=True, kw_only=True)
class ModelBasedActorCritic(ModelBased, DDPG, kind="model_based_actor_critic"):
    """An actor that ascends imagined rewards and then a critic's value (after Clavera et al., 2020), for a Box.

    Unlike theirs, the actor is deterministic and acts without planning, and both networks learn from imagined steps
    alone. The gradient runs back through functions drawn from the posterior. For each real step it imagines about
    `updates_per_step * batch_size * horizon`. `noise` is added to imagined actions too, and is annealed.

    Args:
        horizon: The imagined steps of a rollout, at first. With 0 no model is fitted and this is `DDPG` exactly; only
            then are `n_step`, `target_rate`, `target_noise`, `delay` and `buffer_size` used.
        horizon_growth: The factor by which rollouts lengthen, and so become fewer, over the first 2,000 steps of data.
    """

    horizon: Natural = 6
    hidden: tuple[Count, ...] = (64, 64)
    learning_rate: Positive = 3e-3
    horizon_growth: Annotated[Positive, Field(ge=1, le=100)] = 3.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.horizon and (self.encoder is not None or (self.memory or 1) > 1):
            raise InputError("ModelBasedActorCritic: the model predicts one flat state; leave out encoder and memory")

    def learner(self, setup: Setup) -> TD3Learner:
        return _ModelBasedACLearner(self, setup) if self.horizon else TD3Learner(self, setup)

    def _horizon(self, rows: int) -> int:
        return round(self.horizon * (1 + (self.horizon_growth - 1) * min(rows / _GROWN, 1)))

    def _stale(self, world: WorldModel | None, rows: int) -> bool:
        if world is None:
            return True
        return rows - world.rows >= max(
            self.refit_every, min(_REFIT_ROOTS * world.rows**0.5, _REFIT_SHARE * world.rows)
        )

    def _steps(
        self, data: Episodes, x: Tensor, kept: Tensor, usual_reward: Tensor, seed: int, start: Any, structure: Any
    ) -> tuple[Regression, Regression | None]:
        """No planner has to wait for the default network here, so it is deeper and predicts its own noise. The reward
        gets one of its own: the likelihood would favour the states, which are often nearly free of noise.
        """
        method, goes_on = ModelBasedActorCritic().method, ~data.ended
        if method is None or (self.model, self.method) != (NETWORK, method) or not goes_on.any():
            return super()._steps(data, x, kept, usual_reward, seed, start, structure)
        width = min(max(WIDTH * math.ceil(_UNITS_PER_INPUT * x.shape[1] / WIDTH), NETWORK.hidden[0]), _WIDEST)
        changes = torch.from_numpy(data.changes)[kept, : 0 if self.dynamics else None]
        steps, reward = Regression.fitted(_deep(width), method, x[kept], changes, seed, start and start.steps), None
        if not self.reward:
            rewards = torch.from_numpy(data.rewards[goes_on, None])
            reward = Regression.fitted(_deep(width // 2), method, x[goes_on], rewards, seed, start and start.reward)
        return steps, reward

    def _require_model(self) -> None:
        if not self.horizon:
            raise InputError("with horizon=0 there is no model to learn from a log; use a horizon of 1 or more")

    def _take_log(self, learner: Any, setup: Setup, log: Any) -> None:
        self._require_model()
        learner.begin_from(logged_transitions(log, setup))

    def _from_log(self, setup: Setup, transitions: Iterable[Transition]) -> Policy:
        self._require_model()
        learner = _ModelBasedACLearner(self, setup, pessimistic=True)
        learner.begin_from(transitions)
        learner.train_offline()
        return learner.policy()


class _ModelBasedACLearner(TD3Learner):
    agent: ModelBasedActorCritic

    def __init__(self, agent: ModelBasedActorCritic, setup: Setup, *, pessimistic: bool = False) -> None:
        super().__init__(agent, setup)
        self.log, self._pessimistic = TransitionLog(setup.observations.size, setup.actions), pessimistic
        self._world: WorldModel | None = None
        self._simulator: TapedSimulator | None = None
        self._states = self._firsts = self._ends = np.zeros((0, setup.observations.size))
        each = -(-agent.batch_size // agent.particles)
        rows = agent.particles * (each // WIDTH * WIDTH or each)  # the native loops work on whole tiles
        self._imagine = Imagination(self.actor, self.critic, self.normaliser, self.scale, agent._horizon(_GROWN), rows)
        self._actor_optimiser, self._critic_optimiser = Soap(self.actor), Soap(self.critic)
        self._owed, self._per_step = 0.0, agent.updates_per_step * agent.batch_size * agent.horizon  # imagined steps
        self.keep("_world", "_ends", "_owed", "_actor_optimiser", "_critic_optimiser", rows="log")

    def restore(self, snapshot: dict[str, Any]) -> None:
        super().restore(self.snapshot() | snapshot)  # older files lack some parts

    def act(self, state: np.ndarray, env_index: int) -> Any:
        self._practise()  # on a log
        x, size = self.inputs(state, env_index), self.setup.actions.size
        if len(self.log) < self.warmup:
            return self.rng.uniform(-1, 1, size)
        return (np.tanh(self.actor.forward_one(x)) + self._noise * self.rng.standard_normal(size)).clip(-1, 1)

    def update(self, transition: Transition) -> None:
        self.count(transition)
        self.log.add(transition)
        self._owed += self._per_step * (len(self.log) > self.warmup)
        self._practise()

    def begin_from(self, transitions: Iterable[Transition]) -> None:
        for transition in transitions:
            self.normaliser.observe(transition.state)
            self.scale.observe(transition.reward, transition.terminated)
            self.log.add(transition)
        self._owed = self._per_step * min(len(self.log), _GROWN) * (len(self.log) >= self.warmup)

    def train_offline(self) -> None:
        """The updates of a whole run, on the transitions that are already stored."""
        with progress("learning from the log", self.setup.steps, "update") as bar:
            for step in range(self.setup.steps):
                self.step = step + 1
                self._improve(self.agent._horizon(len(self.log)))
                bar.update()

    @property
    def _noise(self) -> float:
        return self.agent.noise * self.annealing

    def _practise(self) -> None:
        horizon = self.agent._horizon(len(self.log))
        while self._owed >= horizon * self._imagine.rows:
            self._owed -= horizon * self._imagine.rows
            self._improve(horizon)

    def _improve(self, horizon: int) -> None:
        with torch.inference_mode(False), torch.enable_grad():
            simulator = self._current_simulator()
            imagined = self._imagine(simulator, self._starts(horizon), horizon, self._noise, self.annealing, self.rng)
        self.actor.state[GRADIENT] = torch.from_numpy(imagined.gradient)
        self._actor_optimiser.step(self.rate)
        self._fit_critic(imagined)
        goes_on = self.rng.random(len(imagined.ends)) < _GO_ON * imagined.reached[-1]
        self._ends = imagined.ends[goes_on & np.isfinite(imagined.ends).all(1)]

    def _starts(self, horizon: int) -> np.ndarray:
        """Where the actor will be: where episodes begin, where it has been of late, and where its rollouts ended."""
        rng, rows, states, firsts = self.rng, self._imagine.rows, self._states, self._firsts
        starts = states[(len(states) * rng.power(_RECENCY + 1, rows)).astype(int).clip(max=len(states) - 1)]
        begins = rng.random(rows) < min(2 * horizon * len(firsts) / len(states), _FIRST_STATES)
        starts[begins] = firsts[rng.integers(len(firsts), size=begins.sum())]
        starts[rng.permutation(rows)[: len(self._ends)]] = self._ends
        return starts

    def _fit_critic(self, imagined: Imagined) -> None:
        """The actor needs the critic's slope, which values along its own paths do not show. So each input is moved a
        little, and its return with it, by the derivative that backpropagation found (Fairbank and Alonso, 2012).
        """
        horizon, rows = imagined.returns.shape
        at = self.rng.integers(horizon, size=_CRITIC_ROWS * rows), np.arange(_CRITIC_ROWS * rows) % rows
        nudges = _NUDGE * self.rng.standard_normal((len(at[0]), imagined.inputs.shape[2]), np.float32)
        targets = imagined.returns[at] + (imagined.slopes[at] * nudges).sum(1)
        inputs = np.where(usable := np.isfinite(targets)[:, None], imagined.inputs[at] + nudges, 0)
        errors = self.critic.forward(*np.hsplit(inputs, [self.setup.observations.size])) - targets[:, None]
        errors, weights = np.where(usable, errors, 0), np.where(usable, imagined.reached[at][:, None], 0)
        # The values' common level moves far, and hidden units that chased it would bend the slopes. The bias takes it.
        level = (weights * errors).sum(1, keepdims=True) / (weights.sum() or 1)
        self.critic.backward((errors - level) * weights / len(targets))
        self._critic_optimiser.step(self.rate)
        biases = self.critic.state[WEIGHTS].view(len(errors), -1)[:, -1]
        biases -= torch.from_numpy(level.ravel()).to(biases)

    def _current_simulator(self) -> TapedSimulator:
        agent, seed = self.agent, self.setup.seed
        if agent._stale(self._world, len(self.log)):
            self._world = agent._world(self.log.experience(), self.setup.actions, seed, self._world)
        assert self._world is not None
        if self._simulator is None or self._simulator.world is not self._world:
            draw, rows = derive(seed, "draws", self._world.rows), self.log.snapshot()[: self._world.rows]
            self._simulator = TapedSimulator(agent, self._world, agent.particles, draw, pessimistic=self._pessimistic)
            self._states = rows[:, : self._simulator.size]
            self._firsts = self._states[rows[:, -1] < 0]
        return self._simulator

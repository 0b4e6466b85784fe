"""Policy optimisation through a model: an actor that ascends imagined rewards and a critic's value after them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubio.agents.control.protocols import Policy, Setup, Transition
from dubio.agents.model_based.experience import TransitionLog
from dubio.agents.model_based.logs import logged_transitions
from dubio.agents.model_based.simulator import WorldSimulator
from dubio.agents.model_based.world import ModelBased, WorldModel
from dubio.agents.model_free.passes import GRADIENT, TARGET, WEIGHTS
from dubio.agents.model_free.replay import Batch
from dubio.agents.model_free.scales import LIMIT
from dubio.agents.model_free.td3 import DDPG, SATURATION, SATURATION_PENALTY, TD3Learner
from dubio.core.errors import InputError
from dubio.core.progress import progress
from dubio.core.randomness import derive, torch_stream
from dubio.core.settings import Count, Natural, Positive


@dataclass(frozen=True, kw_only=True)
class ModelBasedActorCritic(ModelBased, DDPG, kind="model_based_actor_critic"):
    """`DDPG` whose actor ascends imagined rewards and then the critic's value (after Clavera et al., 2020), for a Box.

    Unlike theirs, the actor is deterministic and acts without planning. The gradient runs back through functions drawn
    from the posterior. The critic learns from those rollouts as well as from real steps.

    Args:
        horizon: The imagined steps. With 0 no model is fitted, and this is `DDPG` exactly.
    """

    horizon: Natural = 6
    hidden: tuple[Count, ...] = (64, 64)
    learning_rate: Positive = 3e-3

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.horizon and (self.encoder is not None or (self.memory or 1) > 1):
            raise InputError("ModelBasedActorCritic: the model predicts one flat state; leave out encoder and memory")

    def learner(self, setup: Setup) -> TD3Learner:
        return _ModelBasedACLearner(self, setup) if self.horizon else TD3Learner(self, setup)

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
        self._simulator: WorldSimulator | None = None
        self.keep("_world", rows="log")

    def update(self, transition: Transition) -> None:
        self.log.add(transition)
        super().update(transition)

    def begin_from(self, transitions: Iterable[Transition]) -> None:
        for transition in transitions:
            alone = transition._replace(truncated=True)  # so that no return of several steps runs into the next
            self.inputs(alone.state, 0)
            self.count(alone)
            self.replay.add(alone)
            self.log.add(alone)

    def train_offline(self) -> None:
        """The updates of a whole run, on the transitions that are already stored."""
        with progress("learning from the log", self.setup.steps, "update") as bar:
            for step in range(self.setup.steps):
                self.step = step + 1
                self.learn(self.sample())
                bar.update()

    def update_actor(self, batch: Batch) -> None:
        with torch.inference_mode(False), torch.enable_grad():
            weights = self.actor.state[WEIGHTS].clone().requires_grad_()
            objective, states, choices, targets = self._imagined(weights, batch.states)
            self.actor.state[GRADIENT] = torch.autograd.grad(-objective, weights)[0].nan_to_num(0, 0, 0)
        self.actor.step(self.rate)
        steps = self.critic.steps  # `delay` counts the updates on real steps
        self.critic.regress(states, choices, targets, self.rate)
        self.critic.steps = steps

    def _imagined(self, weights: Tensor, starts: np.ndarray) -> tuple[Tensor, np.ndarray, np.ndarray, np.ndarray]:
        """The actor's objective; and a state, its choice and their return from each rollout, in the networks' units."""
        simulator, horizon = self._current_simulator(), self.agent.horizon
        generator = torch_stream(self.setup.seed, "imagination", self.actor.steps)
        shift, gain = torch.tensor(self.normaliser.units)
        rows = np.resize(starts, (simulator.particles, -(-len(starts) // simulator.particles), starts.shape[1]))
        states = shift + torch.from_numpy(rows) / gain.where(gain > 0, torch.inf)
        visits, gains, penalty = [], [], states.new_zeros(())
        for step in range(horizon + 1):
            x = ((states - shift) * gain).clamp(-LIMIT, LIMIT).flatten(0, 1)
            outputs = self.actor.differentiable(weights, x)[0].to(x)
            excess = outputs - outputs.clamp(-SATURATION, SATURATION)
            penalty = penalty + SATURATION_PENALTY / 2 * excess.square().sum(1).mean()
            visits.append(torch.cat([x, choices := outputs.tanh()], 1).detach())
            if step < horizon:
                rewards, carries, states = simulator.step(states, choices.unflatten(0, states.shape[:2]), generator)
                carries = carries.flatten() if isinstance(carries, Tensor) else carries
                gains.append((self.scale.rewards(rewards.flatten(), carries), carries))
        value = self.critic.differentiable(self.critic.state[WEIGHTS], x, choices)[0, :, 0].to(x)
        with torch.no_grad():
            targets = [self.critic.differentiable(self.critic.state[TARGET], x, choices)[..., 0].amin(0).to(x)]
        for reward, carries in reversed(gains):
            value = reward + carries * value
            targets.append((reward + carries * targets[-1]).detach())
        picked = torch.arange(len(x)) % horizon, torch.arange(len(x))
        inputs, size = torch.stack(visits)[picked].float().numpy(), x.shape[1]
        returns = torch.stack(targets[::-1])[picked].float().numpy()
        return value.mean() - penalty, inputs[:, :size], inputs[:, size:], returns

    def _current_simulator(self) -> WorldSimulator:
        agent, seed = self.agent, self.setup.seed
        if agent._stale(self._world, len(self.log)):
            self._world = agent._world(self.log.experience(), self.setup.actions, seed, self._world)
        assert self._world is not None
        if self._simulator is None or self._simulator.world is not self._world:
            draw = derive(seed, "draws", self._world.rows)
            self._simulator = WorldSimulator(agent, self._world, agent.particles, draw, pessimistic=self._pessimistic)
        return self._simulator

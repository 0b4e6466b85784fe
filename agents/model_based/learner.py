"""`MPC` at work: it gathers steps, fits its model again now and then, and plans."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from dubio.agents.control.baselines import Controller
from dubio.agents.control.checkpoints import Resumable
from dubio.agents.control.protocols import Learner, Setup, Transition
from dubio.agents.control.spaces import BoxActions
from dubio.agents.model_based.controller import Decision, Search
from dubio.agents.model_based.diagnostics import warn_if_useless, warn_of_log
from dubio.agents.model_based.estimation import remembered
from dubio.agents.model_based.experience import Experience, TransitionLog
from dubio.agents.model_based.history import Episodes, Memory
from dubio.agents.model_based.identification import Identification
from dubio.agents.model_based.known import as_taken, called, margins_of
from dubio.agents.model_based.opening import Opening, imagined
from dubio.agents.model_based.policy import UNSAFE, PredictivePolicy, first_choice
from dubio.agents.model_based.regression import Regression
from dubio.agents.model_based.simulator import WorldSimulator
from dubio.agents.model_based.spikes import without_spikes
from dubio.agents.model_based.structure import Structure
from dubio.agents.model_based.values import learned_value
from dubio.agents.model_based.world import WorldModel
from dubio.core.errors import warn
from dubio.core.randomness import derive, torch_stream
from dubio.core.scaling import Units

_SWEEPS, _FINAL_SWEEPS = 4, 25  # of value iteration: after each refit, and for a policy
_GROWTH = 1.4  # of the data, after which the structure is chosen again
_REWARD_STEPS = 30  # the most opening steps, where only the reward is to be learned
_DITHER = 0.1  # its sd after the opening. Under feedback alone, the data cannot tell the plant from the controller
_REPLAYED = 300  # steps of an episode, after which a memory has forgotten how it began


@dataclass
class _Episode:
    number: int
    opening: Opening
    steps: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)  # each state, and the action taken there
    memory: Memory | None = None
    world: WorldModel | None = None  # the one that the memory is of
    decision: Decision | None = None


class MPCLearner(Resumable, Learner):
    def __init__(self, agent: Any, setup: Setup) -> None:
        self._agent, self._setup = agent, setup
        self._log = TransitionLog(setup.observations.size, setup.actions)
        self._world: WorldModel | None = None
        self._value: Regression | None = None
        self._running: dict[int, _Episode] = {}
        self._episodes, self._warned = 0, False
        self._controllers = agent.initial_policy and Controller.for_each_env(agent.initial_policy, setup.num_envs)
        self._opening = agent.random_steps
        if agent.dynamics:
            self._opening = 0 if agent.reward else min(agent.random_steps, _REWARD_STEPS)
        self.keep("_world", "_value", "_episodes", rows="_log")

    def begin_from(self, transitions: Iterable[Transition]) -> None:
        for transition in transitions:
            self._log.add(transition)

    def reset(self, env_index: int) -> None:
        if controller := self._controllers[env_index] if self._controllers else None:
            controller.reset()
        self._running[env_index] = _Episode(self._episodes, Opening(self._agent, self._setup, controller))
        self._episodes += 1

    def act(self, state: Any, env_index: int) -> Any:
        actions, episode = self._setup.actions, self._running[env_index]
        generator = torch_stream(self._setup.seed, "acting", len(self._log), env_index)
        opens = len(self._log) < self._opening
        choice = episode.opening.choice(state, generator) if opens else self._planned(state, episode, generator)
        if isinstance(actions, BoxActions):
            taken = actions.features(torch.from_numpy(choice)).numpy()
            if episode.steps and self._agent.max_rate is not None:
                last, rates = episode.steps[-1][1], self._agent._rates(actions)
                choice = actions.choices(taken := taken.clip(last - rates, last + rates))
        else:
            taken = np.eye(actions.size)[choice]
        episode.steps.append((state, taken))
        episode.memory = episode.memory and episode.memory.acted(taken)
        return choice

    def _planned(self, state: np.ndarray, episode: _Episode, generator: torch.Generator) -> Any:
        agent, seen, seed, actions = self._agent, len(self._log), self._setup.seed, self._setup.actions
        if agent._stale(self._world, seen):
            self._world, self._value = self._refitted(_SWEEPS, state=state)
        assert self._world is not None
        thompson = agent.exploration == "thompson"
        draw = derive(seed, "episode", episode.number) if thompson else derive(seed, "draws", seen)
        optimism = agent._optimism(self._world)
        simulator = WorldSimulator(agent, self._world, agent.particles, draw, shared=thompson, optimism=optimism)
        if episode.world is not self._world:  # a new model makes its own sense of the episode so far
            episode.world, episode.memory = self._world, None
            for earlier, taken in episode.steps[-_REPLAYED if self._world.history else -1 :]:
                episode.memory = remembered(simulator, episode.memory, earlier).acted(taken)
        episode.memory = remembered(simulator, episode.memory, state)
        with torch.no_grad():
            decision = Search(simulator, self._value, episode.memory, generator).decision(episode.decision)
        episode.decision = decision if agent.warm_start else None
        if not (decision.safe or self._warned):
            self._warned = True
            warn(f"MPC, after {seen:,} steps: {UNSAFE}")
        choice = first_choice(actions, decision.plan)
        if decision.trajectory and self._world.history and not (agent.limits or agent.dynamics):
            noise = torch.randn(len(choice), generator=generator, dtype=torch.float64).numpy()
            return (choice + _DITHER * min(1, agent.random_steps / seen) ** 0.5 * noise).clip(-1, 1)
        return choice

    def update(self, transition: Transition) -> None:
        self._log.add(transition)

    def policy(self) -> PredictivePolicy:
        world, value = self._refitted(_FINAL_SWEEPS)
        seed = derive(self._setup.seed, "policy")
        return PredictivePolicy(self._agent, self._setup.observations, world, value, seed, self._log.snapshot())

    def policy_from_log(self) -> PredictivePolicy:
        """With no step of its own, it has only the log to go by, so the log is checked."""
        policy, earlier = self.policy(), self._world.structure if self._world else None
        assert policy._world.structure is not None
        data = Episodes.of(self._log.experience())
        warn_of_log(self._agent, data, self._setup.actions, policy._world.structure, earlier)
        return policy

    def _refitted(self, sweeps: int, *, state: np.ndarray | None = None) -> tuple[WorldModel, Regression | None]:
        """For acting in a `state`, or else for a policy."""
        agent, actions, seed, start = self._agent, self._setup.actions, self._setup.seed, self._world
        if state is not None and not len(self._log):
            data = imagined(agent, actions, torch.from_numpy(state)[None], torch_stream(seed, "imagined"))
            structure = Structure(
                actions.features(torch.zeros(actions.size).double()).numpy(), np.zeros(len(state), bool)
            )
            return replace(agent._world(data, actions, seed, None, self._scaled(structure, data)), rows=0), None
        data = without_spikes(self._log.experience())
        world = agent._world(data, actions, seed, start, self._structure(data, final=state is None))
        optimism = 0.0 if state is None else agent._optimism(world)
        if not agent._learns_value(world, optimism):
            return world, None
        particles = 2 if optimism else 1  # optimism needs two draws to compare
        simulators = partial(WorldSimulator, agent, world, particles, optimism=optimism, pessimistic=state is None)
        rows = torch.from_numpy(Episodes.of(data).rows(world.history, world.structure.rest))
        starts = torch.cat([data.states, rows[:, data.states.shape[1] + actions.size :]], 1)
        value = self._value if start and start.history == world.history else None
        return world, learned_value(simulators, starts, sweeps, derive(seed, "value", world.rows), value)

    def _structure(self, data: Experience, *, final: bool) -> Structure:
        episodes, rows, structure = Episodes.of(data), len(data.states), self._world.structure if self._world else None
        identification = Identification(
            self._agent, episodes, self._setup.actions, derive(self._setup.seed, "structure")
        )
        current = structure and np.array_equal(structure.setpoints, episodes.setpoints)
        if final or not (structure and current) or rows >= _GROWTH * structure.rows:
            structure = identification.structure(structure, final=final)
        if final:
            warn_if_useless(structure := identification.held_out(structure))
        return self._scaled(structure, data)

    def _scaled(self, structure: Structure, data: Experience) -> Structure:
        """With the spreads that set the steps of differences and the price of a breach."""
        agent, actions = self._agent, self._setup.actions
        states, rewards = data.states, data.rewards
        if agent.dynamics:  # the real steps may all be at one point
            more = imagined(agent, actions, states, torch_stream(self._setup.seed, "imagined"))
            states = torch.cat([states, more.next_states])
            if agent.reward:
                arguments = more.states, as_taken(actions, more.actions), more.next_states
                rewards = called(agent.reward, "reward(states, actions, next_states)", None, *arguments).nan_to_num(
                    0, 0, 0
                )
        margins = margins_of(agent.limits, states).nan_to_num(0, 0, 0) if agent.limits else states[:, :0]
        going_on = data.rewards[~data.terminated] if not data.terminated.all() else data.rewards
        return replace(
            structure,
            spread=Units.robust(states).scale.numpy(),
            reward_spread=float(Units.robust(rewards[:, None]).scale),
            good_reward=float(going_on.quantile(0.9)),
            margin_spread=Units.robust(margins).scale.numpy() if agent.limits else np.ones(0),
        )

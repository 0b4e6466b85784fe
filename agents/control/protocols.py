"""What the one interaction loop asks of every agent."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import Any, ClassVar, NamedTuple

from gymnasium import Env, Space

from dubio.agents.control.raw import RawActions, RawObservations
from dubio.agents.control.spaces import Observations, actions_of
from dubio.core.errors import InputError
from dubio.core.records import Record
from dubio.core.settings import Settings
from dubio.core.storage import Saveable


class Transition(NamedTuple):
    """One step, as a learner is told of it.

    Args:
        state: What `act` was given.
        choice: What `act` returned.
        reward: What the step paid.
        next_state: The state that followed, at the end of an episode too.
        terminated: Whether the task ended. Only this stops bootstrapping.
        truncated: Whether a time limit ended the episode. Both can be true.
        env_index: The member of a vector environment, from 0.
    """

    state: Any
    choice: Any
    reward: float
    next_state: Any
    terminated: bool
    truncated: bool = False
    env_index: int = 0


@dataclass(frozen=True, eq=False)
class Setup(Record, kind="agent_setup"):
    """What a learner is told before its first step. A policy can hold it, and is saved with it.

    Args:
        observations: `observations.space` is their Gymnasium space, and `observations.size` the length of a state.
        actions: `actions.space` is their Gymnasium space. `actions.size` is the number of discrete actions, or else
            the length of a choice.
        steps: The length of the whole run, for schedules.
        seed: The source of all the learner's randomness.
        num_envs: The number of members of a vector environment, or 1.
    """

    observations: Any
    actions: Any
    steps: int
    seed: int
    num_envs: int = 1

    def encode(self, observation: Any) -> Any:
        """The state for an `observation`: a flat float64 array, with one-hot columns for whatever is discrete."""
        return self.observations.encode(observation)

    def decode(self, choice: Any) -> Any:
        """The environment's action for a `choice`: an index from 0, or for a Box a flat array in [-1, 1]."""
        return self.actions.decode(choice)


class Policy(Saveable, ABC):
    """A fixed function from an observation to an action that the environment accepts.

    A subclass's attributes are what is saved: arrays, tensors, plain values, a `Setup` or an agent, and lists and dicts
    of those. Hold a torch module as its `state_dict()`, or define `__getstate__` and `__setstate__`.
    """

    @abstractmethod
    def __call__(self, observation: Any) -> Any:
        """The action for an `observation`, both as the environment has them."""

    def reset(self) -> None:
        """Call this when an episode begins: a policy with a memory forgets the last one."""


class Learner(Record, ABC):
    """An agent at work, which changes as data arrive. Define `act`, `update` and `policy`.

    For checkpoints, also define `snapshot()`, which is called between episodes and gives a dict of arrays, tensors and
    plain values; and `restore(snapshot)`, which makes a new learner go on exactly from it. Lists come back as tuples.
    """

    _policy_is_a_copy = True

    def reset(self, env_index: int) -> None:
        """An episode begins in the environment `env_index`. A learner for one environment may omit that argument."""

    @abstractmethod
    def act(self, state: Any, env_index: int) -> Any:
        """The choice in `state`. `Setup.encode` and `Setup.decode` say what those are.

        A learner that omits the argument `env_index` is refused vector environments. In those, each member acts, and
        then their transitions follow in the same order.
        """

    @abstractmethod
    def update(self, transition: Transition) -> None:
        """Learn from one `transition`."""

    @abstractmethod
    def policy(self) -> Policy:
        """A copy of what has been learned. Asking for it never changes what the learner does next."""


class ExternalLearner(Record, ABC):
    """A learner that runs its own loop, as those of other libraries do. It has no checkpoints or vector environments.

    The global generators of torch, NumPy and Python are seeded while it learns, and restored afterwards.
    """

    _policy_is_a_copy = True

    @abstractmethod
    def learn(self, env: Env) -> None:
        """Take `setup.steps` steps in `env`, which seeds its own episodes and ends this call at any further step."""

    @abstractmethod
    def policy(self) -> Policy:
        """A copy of what has been learned. It is also asked for from within the environment's `step`."""


class Agent(Settings, ABC):
    """An agent's settings. To write one, subclass this as a frozen dataclass, and define `learner`.

    Attributes:
        raw_spaces: If true, states and choices are the environment's own observations and actions, in any spaces.
    """

    raw_spaces: ClassVar[bool] = False

    @abstractmethod
    def learner(self, setup: Setup) -> Learner | ExternalLearner:
        """A new learner for the run that `setup` describes."""

    def _spaces(self, observations: Space, actions: Space) -> tuple[Any, Any]:
        """The `observations` and `actions` of a `Setup`. Spaces that the agent cannot use are refused here."""
        if self.raw_spaces:
            return RawObservations(observations), RawActions(actions)
        return Observations.of(observations), actions_of(actions)

    def _take_log(self, learner: Any, setup: Setup, log: Any) -> None:
        """Give a new learner what `train` was given as `log`."""
        raise InputError(f"{type(self).__name__} cannot begin from a log; MPC and ModelBasedActorCritic can")

    def _holds_own_code(self) -> bool:
        values = [getattr(self, field.name) for field in fields(self)]
        return any(callable(value) and not isinstance(value, Record) for value in values)

"""Model predictive control on a posterior over the dynamics and the reward."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import numpy as np
from gymnasium import Space
from pydantic import BeforeValidator, Field

from dubio.agents.control.protocols import Learner, Policy, Setup, Transition
from dubio.agents.control.spaces import Actions, DiscreteActions
from dubio.agents.model_based.learner import MPCLearner
from dubio.agents.model_based.logs import logged_transitions
from dubio.agents.model_based.planners import CrossEntropy, GradientAscent, Planner
from dubio.agents.model_based.regression import Regression
from dubio.agents.model_based.world import NETWORK, ModelBased, WorldModel
from dubio.core.errors import InputError, counted
from dubio.core.records import is_users
from dubio.core.settings import Count, Fraction, Natural, Positive, PositiveOrInfinite, keys_at_default, plain
from dubio.inference.fitting import regression_method_for
from dubio.models import LinearRegression, NeuralNetwork

_LONGEST_HISTORY = 100


@dataclass(frozen=True, kw_only=True)
class MPC(ModelBased, kind="mpc"):
    """Model predictive control on a learned posterior, as in PETS (Chua et al., 2018).

    Unlike PETS it takes any model, learns rewards and terminations too, and can add a terminal value. It refines
    its plans by iterative LQR, and removes steady error as offset-free MPC does (Pannocchia and Rawlings, 2003). Given
    functions take float64 tensors: flat observations `[N, D]`; actions `[N, A]` in their units or `[N]` if discrete.

    Args:
        planner: How the best sequence of actions is searched for.
        random_steps: The first steps, which are random or follow `initial_policy`. Steps in a log count. With
            `dynamics` there are at most 30, to learn the reward, and none if that is given too.
        terminal_value: What a plan's last state is worth: "none", "learned" by fitted value iteration, or a function of
            the states. "auto" learns one under optimism, or once an episode has terminated.
        exploration: In training, plan for the posterior "mean" return, for one model an episode ("thompson"), or with
            a bonus for information ("optimism"). "mean" takes that bonus too until some step pays or ends differently.
        optimism: That bonus, in standard deviations of the reward for each nat that a step would teach.
        warm_start: Whether each search in training begins from the last plan.
        history: How many past observations and actions the model reads. "auto" takes as many as improve its held-out
            predictions, and none for a model of your own. With any, a disturbance is estimated too.
        limits: `limits(states)` gives `[N, K]` margins, each safe while it is at least 0.
        risk: The chance, at each step and over the posterior, that a limit may be broken.
        initial_policy: A function from observation to action, such as a PID. With some dither, it takes the first
            `random_steps`. Its `reset()`, if it has one, is called when an episode begins.
        max_rate: The most that an action may differ from the one before, in its units: one number, or one for each.
        deadline: The seconds within which a trained policy gives the best action so far. One round always runs.
        simplify: Whether linear and gently curved dynamics take the place of `model` unless a network predicts better.
            "auto" is true while `model`, `method` and `exploration` are left at their defaults.
        refine: Whether iterative LQR refines the planner's plan. "auto" is true for the built-in planners.
    """

    planner: Planner = field(default_factory=CrossEntropy)
    random_steps: Count = 150
    terminal_value: Literal["auto", "learned", "none"] | Callable[..., Any] = "auto"
    exploration: Literal["mean", "thompson", "optimism"] = "mean"
    optimism: Positive = 10.0
    warm_start: bool = True
    history: Literal["auto"] | Annotated[Natural, Field(le=_LONGEST_HISTORY)] = "auto"
    limits: Callable[..., Any] | None = None
    risk: Fraction = 0.05
    initial_policy: Callable[..., Any] | None = None
    max_rate: Annotated[Positive | tuple[PositiveOrInfinite, ...] | None, BeforeValidator(plain)] = None
    deadline: Positive | None = None
    simplify: Literal["auto"] | bool = "auto"
    refine: Literal["auto"] | bool = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.exploration == "optimism" and self.particles < 2:
            raise InputError("MPC: optimism measures how particles disagree, so it needs at least 2 of them")

    def _spaces(self, observations: Space, actions: Space) -> tuple[Any, Actions]:
        found = super()._spaces(observations, actions)
        differentiates = isinstance(self.planner, GradientAscent) and isinstance(found[1], DiscreteActions)
        if differentiates and (self.dynamics or self.reward):
            raise InputError("MPC: a given function has no gradient in a discrete action; use CrossEntropy()")
        if self.max_rate is not None and isinstance(found[1], DiscreteActions):
            raise InputError("MPC: max_rate needs a Box of actions; discrete ones have no rate")
        if isinstance(self.max_rate, tuple) and len(self.max_rate) not in (1, found[1].size):
            rates, size = counted(len(self.max_rate), "number"), counted(found[1].size, "number")
            raise InputError(f"MPC: max_rate holds {rates}, but an action holds {size}")
        return found

    def learner(self, setup: Setup) -> Learner:
        return MPCLearner(self, setup)

    def _take_log(self, learner: Any, setup: Setup, log: Any) -> None:
        learner.begin_from(logged_transitions(log, setup))

    def _from_log(self, setup: Setup, transitions: Iterable[Transition]) -> Policy:
        return self._continued(setup, np.zeros(0), None, None, transitions)

    def _continued(
        self,
        setup: Setup,
        rows: np.ndarray,
        world: WorldModel | None,
        value: Regression | None,
        more: Iterable[Transition],
    ) -> Policy:
        learner = MPCLearner(self, setup)
        learner.restore({"world": world, "value": value, "episodes": 0, "rows": rows})
        learner.begin_from(more)
        return learner.policy_from_log()

    def _optimism(self, world: WorldModel) -> float:
        """In training. While every step has paid the same and none has ended, all plans have the same mean."""
        told = self.reward or self.termination or self.dynamics or callable(self.terminal_value)
        varied = (
            len(world.last_rewards)
            or (world.structure and world.structure.costs)
            or (world.reward or world.steps).varies[-1:].any()
        )
        blind = self.exploration == "mean" and self.particles > 1 and not (told or varied or self.limits)
        return self.optimism if blind or self.exploration == "optimism" else 0.0

    def _learns_value(self, world: WorldModel, optimism: float) -> bool:
        if self.terminal_value == "auto":
            ended = len(world.last_rewards)
            return ended < world.rows and (ended > 0 or optimism > 0 or self.exploration == "optimism")
        return self.terminal_value == "learned"

    @property
    def _simplifies(self) -> bool:
        if self.simplify != "auto":
            return self.simplify
        default = self.model == NETWORK and self.method == regression_method_for(NETWORK, None)
        return default and self.exploration == "mean"

    @property
    def _reads_history(self) -> bool:
        """Whether a history is sought for the agent's own model. One that counts on its columns can take no more."""
        model = self.model
        if self.history != "auto" or model._has_own_program or model._holds_own_code() or is_users(type(model)):
            return False
        defaults = keys_at_default(model, "model")
        return isinstance(model, NeuralNetwork | LinearRegression) or "model.kernel" in defaults

    @property
    def _refines(self) -> bool:
        return not is_users(type(self.planner)) if self.refine == "auto" else self.refine

    def _remembers(self, history: int) -> bool:
        """Whether an action depends on earlier ones, under a model with this much history."""
        return history > 0 or self.max_rate is not None

    def _rates(self, actions: Actions) -> np.ndarray:
        return np.full(actions.size, np.inf if self.max_rate is None else self.max_rate, np.float64)

    def _holds_own_code(self) -> bool:
        own_policy = isinstance(self.initial_policy, Policy) and is_users(type(self.initial_policy))
        return own_policy or super()._holds_own_code()

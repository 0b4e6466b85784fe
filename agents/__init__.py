"""From a posterior to a decision: which label to buy, which experiment to run, which action to take."""

from dubio.agents import plants  # noqa: F401  (it registers the environments)
from dubio.agents.active.loop import learn_actively
from dubio.agents.active.selection import select
from dubio.agents.bandits.arms import BernoulliArms, ContextualArms, GaussianArms, ProcessArms
from dubio.agents.bandits.bandit import Bandit, EpsilonGreedy
from dubio.agents.bandits.regret import play
from dubio.agents.control.baselines import Fixed, Random
from dubio.agents.control.contract import check_agent
from dubio.agents.control.evaluation import evaluate
from dubio.agents.control.loop import Run, train
from dubio.agents.control.pid import PID
from dubio.agents.control.protocols import Agent, ExternalLearner, Learner, Policy, Setup, Transition
from dubio.agents.mdp import backward_induction, policy_evaluation, policy_iteration, solve, value_iteration
from dubio.agents.model_based import (
    MPC,
    CrossEntropy,
    GradientAscent,
    ModelBasedActorCritic,
    RandomShooting,
    learn_from_log,
)
from dubio.agents.model_based.planners import Planner
from dubio.agents.model_free import A2C, DDPG, DQN, REINFORCE, SAC, TD3, ActorCritic, DoubleDQN, SemiGradientTD
from dubio.agents.optimization.acquisitions import UCB, Acquisition, AcquisitionContext, ExpectedImprovement, Thompson
from dubio.agents.optimization.constraints import Cardinality, LinearConstraint, Mixture
from dubio.agents.optimization.costs import Cost
from dubio.agents.optimization.factors import Category, Integer, Real
from dubio.agents.optimization.from_botorch import FromBoTorch
from dubio.agents.optimization.loop import minimize
from dubio.agents.optimization.optimizer import Optimizer
from dubio.agents.optimization.spaces import Pool, Space
from dubio.agents.optimization.surrogates.adapter import to_botorch
from dubio.agents.pomdp import BeliefMDP, incremental_pruning, point_based
from dubio.agents.tabular import TD0, EpsilonGreedyModel, OptimisticQLearning, PosteriorSampling, QLearning, RMax

__all__ = [
    "A2C",
    "DDPG",
    "DQN",
    "MPC",
    "PID",
    "REINFORCE",
    "SAC",
    "TD0",
    "TD3",
    "UCB",
    "Acquisition",
    "AcquisitionContext",
    "ActorCritic",
    "Agent",
    "Bandit",
    "BeliefMDP",
    "BernoulliArms",
    "Cardinality",
    "Category",
    "ContextualArms",
    "Cost",
    "CrossEntropy",
    "DoubleDQN",
    "EpsilonGreedy",
    "EpsilonGreedyModel",
    "ExpectedImprovement",
    "ExternalLearner",
    "Fixed",
    "FromBoTorch",
    "GaussianArms",
    "GradientAscent",
    "Integer",
    "Learner",
    "LinearConstraint",
    "Mixture",
    "ModelBasedActorCritic",
    "OptimisticQLearning",
    "Optimizer",
    "Planner",
    "Policy",
    "Pool",
    "PosteriorSampling",
    "ProcessArms",
    "QLearning",
    "RMax",
    "Random",
    "RandomShooting",
    "Real",
    "Run",
    "SemiGradientTD",
    "Setup",
    "Space",
    "Thompson",
    "Transition",
    "backward_induction",
    "check_agent",
    "evaluate",
    "incremental_pruning",
    "learn_actively",
    "learn_from_log",
    "minimize",
    "play",
    "point_based",
    "policy_evaluation",
    "policy_iteration",
    "select",
    "solve",
    "to_botorch",
    "train",
    "value_iteration",
]

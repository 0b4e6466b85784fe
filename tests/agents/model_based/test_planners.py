"""The planners on objectives, and `MPC` on worlds that it is given, where the best plan is known."""

import itertools

import numpy as np
import pytest
import torch
from gymnasium import spaces

import dubio
from dubio import agents
from dubio.core.randomness import torch_stream
from tests.agents.worlds import Cliff, Ledge, OneShot, Regulator
from tests.checks import check_close

GOLDEN = 1.618034
KNOWN = {"dynamics": lambda x, a: x + a, "reward": lambda x, a, after: -(x**2 + a**2), "particles": 1}
THOROUGH = [
    agents.CrossEntropy(horizon=6, candidates=600, iterations=25),
    agents.GradientAscent(horizon=6, candidates=2, iterations=150, learning_rate=0.1),
]


def planned(planner, objective, size=1):
    return planner.plan(objective, torch.zeros(planner.horizon, size, dtype=torch.float64), torch_stream(0))


def given(env=None, **settings):
    return agents.train(agents.MPC(**KNOWN | settings), env or Regulator(), steps=30).policy


@pytest.mark.parametrize("planner", THOROUGH, ids=lambda planner: planner.kind)
def test_mpc_finds_the_linear_quadratic_optimum(planner):
    policy = given(planner=planner, discount=1)
    check_close([policy([1.2])[0], policy.value([1.2])], [1.2 * (1 - GOLDEN), -GOLDEN * 1.2**2], atol=0.01)


@pytest.mark.parametrize("horizon", [1, 3])
def test_the_true_terminal_value_is_optimal_at_every_horizon(horizon):
    planner = agents.CrossEntropy(horizon=horizon, candidates=300, iterations=15)
    policy = given(planner=planner, discount=1, terminal_value=lambda x: -GOLDEN * x**2)
    check_close([policy([1.0])[0], policy.value([1.0])], [1 - GOLDEN, -GOLDEN], atol=0.005)


def test_a_learned_terminal_value_sees_past_a_horizon_of_one_step():
    settings = {"planner": agents.CrossEntropy(horizon=1), "discount": 0.9, "dynamics": lambda x, a: x + 0.1 * a}
    settings["reward"] = lambda x, a, after: -((x - 2) ** 2) - 0.01 * a**2
    env = Ledge(goal=np.inf, pit=-np.inf)
    assert given(env, **settings)([0.0]) == pytest.approx(0, abs=0.05)
    policy = given(env, **settings, terminal_value="learned")
    assert policy([0.0]) == pytest.approx(1, abs=0.05)
    # Its own plans are the best of a dozen random ones, so it is a little below the value of full speed.
    best = -sum(0.9**step * ((2 - step / 10) ** 2 + 0.01) for step in range(20))
    assert 1.15 * best < policy.value([0.0]) < 0.98 * best


def test_random_shooting_keeps_the_best_of_its_candidates_and_one_round_of_cross_entropy_is_the_same():
    tried = []

    def objective(plans):
        tried.append(scores := -(plans - 0.3).square().sum((1, 2)))
        return scores

    plan = planned(agents.RandomShooting(horizon=4, candidates=50), objective)
    assert len(tried[0]) == 50
    assert objective(plan[None]) == tried[0].max()
    assert torch.equal(plan, planned(agents.CrossEntropy(horizon=4, candidates=50, iterations=1), objective))


def test_the_best_score_never_falls_as_candidates_are_added():
    def objective(plans):
        return (3 * plans).sin().sum((1, 2))

    plans = [planned(agents.RandomShooting(horizon=5, candidates=count), objective) for count in range(1, 200, 7)]
    gains = objective(torch.stack(plans)).diff()
    assert gains.min() >= 0 < gains.sum()


def test_shooting_that_covers_every_sequence_is_exhaustive_search():
    payoffs = torch.rand(3, 3, 3, generator=torch_stream(1))
    plan = planned(
        agents.RandomShooting(horizon=3, candidates=3000), lambda plans: payoffs[plans.argmax(2).unbind(1)], size=3
    )
    assert tuple(plan.argmax(1).tolist()) == max(itertools.product(range(3), repeat=3), key=payoffs.__getitem__)


@pytest.mark.parametrize("planner", [agents.RandomShooting, agents.CrossEntropy, agents.GradientAscent])
def test_a_warm_start_is_never_made_worse(planner):
    guess = torch.linspace(-0.9, 0.9, 20, dtype=torch.float64)[:, None]
    assert torch.equal(planner().plan(lambda plans: -(plans - guess).abs().sum((1, 2)), guess, torch_stream(0)), guess)


@pytest.mark.parametrize("planner", [agents.RandomShooting, agents.CrossEntropy, agents.GradientAscent])
def test_every_planner_chooses_among_discrete_actions(planner):
    env = OneShot(spaces.Discrete(3, start=5), lambda action: float(action == 6))
    agent = agents.MPC(model=dubio.models.LinearRegression(), planner=planner(horizon=2), terminal_value="none")
    assert agents.evaluate(agents.train(agent, env, steps=25).policy, env, 2).tolist() == [1, 1]


def test_given_functions_get_discrete_actions_as_the_environment_does():
    rules = {"reward": lambda x, a, after: 1.0 + a, "termination": lambda x, a, after: a == 1}
    rules["terminal_value"] = "learned"  # "auto" would wait for an episode to end, which 30 steps need not bring
    for discount, action, value in ((0.9, 0, 10), (0.4, 1, 2)):
        planner = agents.CrossEntropy(horizon=3)
        policy = given(Cliff(), dynamics=lambda x, a: x, planner=planner, discount=discount, **rules)
        assert (policy(0), policy.value(0)) == (action, pytest.approx(value, abs=0.01))


def test_gradients_cannot_reach_a_discrete_action_through_a_given_function():
    with pytest.raises(dubio.InputError, match="use CrossEntropy"):
        given(Cliff(), planner=agents.GradientAscent())


def test_a_policy_with_given_functions_is_loaded_with_its_agent(tmp_path):
    policy = given()
    policy.save(tmp_path / "policy")
    with pytest.raises(dubio.InputError, match="holds your own code"):
        dubio.load(tmp_path / "policy")
    assert dubio.load(tmp_path / "policy", model=agents.MPC(**KNOWN))([0.7]) == policy([0.7])


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"reward": lambda x, a: x}, dubio.InputError, r"reward\(states, actions, next_states\) is given batches"),
        ({"reward": lambda x, a, after: x.sum()}, dubio.InputError, r"should give \[\d+\], not \[\]"),
        ({"dynamics": lambda x, a: x[0] + a[0]}, dubio.InputError, r"dynamics.* should give \[\d+, 1\]"),
        ({"reward": lambda x, a, after: x * torch.nan}, FloatingPointError, "every plan's return is NaN"),
        ({"reward": lambda x, a, after: x.numpy(), "planner": THOROUGH[1]}, dubio.InputError, "requires grad"),
    ],
)
def test_a_faulty_function_is_named(settings, error, message):
    with pytest.raises(error, match=message):
        given(**settings)([1.0])

import gymnasium
import numpy as np
import pytest

import dubio
from benchmarks import mdp_families as families
from dubio import agents, models
from tests.agents.mdp.problems import random_arrays
from tests.checks import check_close

every_solver = pytest.mark.parametrize("solver", [agents.value_iteration, agents.policy_iteration, agents.solve])


def certain(targets, rewards, **options):
    return models.MDP(np.eye(len(targets))[np.array(targets)], rewards, 1, **options)


@every_solver
@pytest.mark.parametrize("terminal", [(), [2]])
def test_a_chain_that_costs_one_a_step(solver, terminal):
    mdp = certain([[1], [2], [2]], [[-1], [-1], [-1 if terminal else 0]], terminal=terminal)
    assert solver(mdp).values.tolist() == [-2, -1, 0]
    for method in ("auto", "direct", "iterative"):
        assert agents.policy_evaluation(mdp, [0, 0, 0], method).tolist() == [-2, -1, 0]


@every_solver
def test_a_free_cycle_is_left_for_a_reward_but_not_for_a_cost(solver):
    targets = [[1, 0], [0, 2], [2, 2]]
    rewarded = solver(certain(targets, [[0, 0], [0, 5], [0, 0]], terminal=[2]))
    assert (rewarded.values.tolist(), rewarded.policy[:2].tolist()) == ([5, 5, 0], [0, 1])
    charged = solver(certain(targets, [[0, 0], [0, -5], [0, 0]], terminal=[2]))
    assert (charged.values.tolist(), charged.policy[1]) == ([0, 0, 0], 0)


@every_solver
def test_episodes_that_do_not_end_are_refused(solver):
    with pytest.raises(dubio.InputError, match="from state 1 no policy ends"):
        solver(certain([[2], [1], [2]], [[-1], [-1], [0]]))
    with pytest.raises(dubio.InputError, match="unbounded: from state 0, 1 "):
        solver(certain([[1, 2], [0, 2], [2, 2]], [[-1, 0], [1.001, 0], [0, 0]]))


def test_a_policy_that_never_ends_has_no_value():
    with pytest.raises(dubio.InputError, match="from state 0 its episodes never end"):
        agents.policy_evaluation(certain([[0, 1], [1, 1]], [[-1, -1], [0, 0]]), [0, 0])


@every_solver
@pytest.mark.parametrize(("name", "start", "value"), [("FrozenLake-v1", 0, 14 / 17), ("CliffWalking-v1", 36, -13)])
def test_toy_text_values(solver, name, start, value):
    mdp = models.MDP.from_env(name, 1)
    solution = solver(mdp)
    check_close(solution.values[start], value)
    check_close(agents.policy_evaluation(mdp, solution), solution.values)


@every_solver
def test_a_slippery_grid_is_the_limit_of_long_horizons(solver):
    mdp = models.MDP(*families.shuffled(families.grid(20, 1)))
    check_close(solver(mdp).values, agents.backward_induction(mdp, 400).values[0])


@pytest.mark.parametrize("sign", [-1, 1])
def test_random_mdps_with_many_free_cycles_are_the_limit_of_long_horizons_or_have_none(sign):
    rng, solved = np.random.default_rng(0), 0
    for _ in range(30):
        transitions, rewards = random_arrays(rng, 8, 2, rng.choice([1, 1, 2]))
        transitions = (transitions > 0) / (transitions > 0).sum(2, keepdims=True)
        mdp = models.MDP(transitions, sign * (rewards > 1.2 * sign), 1, terminal=[0])
        long = agents.backward_induction(mdp, 3000).values
        if abs(long[0] - long[100]).max() > 1:
            with pytest.raises(dubio.InputError, match="discount 1"):
                agents.solve(mdp)
        else:
            solution, solved = agents.solve(mdp), solved + 1
            check_close(solution.values, long[0], atol=1e-9)
            check_close(agents.policy_evaluation(mdp, solution), long[0], atol=1e-9)
    assert 5 < solved < 30


@pytest.mark.parametrize("side", [80, 100, 120])
def test_rounding_among_many_ties_is_not_taken_for_an_endless_gain(side):
    layout = ["S" + "." * (side - 1), *["." * side] * (side - 2), "." * (side - 1) + "G"]
    mdp = models.MDP.from_env(gymnasium.make("dubio/GridWorld-v0", layout=layout, step_reward=0), 1)
    solution = agents.solve(mdp)
    for values in (solution.values, agents.policy_evaluation(mdp, solution)):
        assert abs(values[:-1] - 1).max() <= solution.error_bound < 1e-6

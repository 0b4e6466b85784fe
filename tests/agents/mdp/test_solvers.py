import itertools

import numpy as np
import pytest

import dubio
from benchmarks import mdp_families as families
from dubio import agents, models
from dubio.agents.mdp import bellman, evaluation
from tests.agents.mdp.problems import (
    all_policies,
    arrays_of,
    exact_values,
    forest,
    plain_policy_iteration,
    random_arrays,
)
from tests.checks import check_close

every_solver = pytest.mark.parametrize("solver", [agents.value_iteration, agents.policy_iteration, agents.solve])
FAMILIES = {
    "grid": lambda: families.shuffled(families.grid(19)),
    "ice": lambda: families.grid(19, 0.999, 2 / 3, "pits"),
    "random rewards": lambda: families.grid(19, rewards="random"),
    "certain grid": lambda: families.grid(19, slip=0),
    "sparse": lambda: families.random_sparse(350, 3, 4, 0.999),
    "wide": lambda: families.random_sparse(120, 20, 30),
    "deterministic": lambda: families.random_sparse(350, 3, 1),
    "dense": lambda: families.dense(70, 3),
    "river": lambda: families.shuffled(families.river(120)),
    "savings": lambda: families.savings(30),
}


@every_solver
def test_the_forest_has_its_published_values(solver):
    solution = solver(models.MDP(*forest()), tolerance=1e-9)
    check_close(solution.values, [26.244, 29.484, 33.484], rtol=0, atol=1e-9)
    assert solution.policy.tolist() == [0, 0, 0]


@every_solver
@pytest.mark.parametrize(("reward", "discount"), [(0, 0.9), (1, 0.9), (-3, 0), (1e9, 0.5), (1e-12, 0.99)])
def test_a_constant_reward_is_worth_its_geometric_series(solver, reward, discount):
    transitions, _ = random_arrays(np.random.default_rng(0), 5, 2, 3)
    solution = solver(models.MDP(transitions, np.full((5, 2), reward), discount))
    check_close(solution.values, [reward / (1 - discount)] * 5, atol=0)


@every_solver
def test_the_solution_is_the_best_of_all_policies_and_only_it_is_greedy_for_itself(solver):
    arrays = (*random_arrays(np.random.default_rng(1), 4, 3, 2), 0.8)
    mdp = models.MDP(*arrays)
    values = {tuple(policy): exact_values(*arrays, policy) for policy in all_policies(4, 3)}
    solution = solver(mdp)
    check_close(solution.values, np.max(list(values.values()), 0), atol=1e-6)
    greedy = [policy for policy, own in values.items() if tuple(mdp.action_values(own).argmax(1)) == policy]
    assert greedy == [tuple(solution.policy)]


@every_solver
@pytest.mark.parametrize("family", FAMILIES)
def test_values_and_policy_are_within_the_bound_and_the_bound_within_the_tolerance(solver, family):
    mdp = models.MDP(*FAMILIES[family]())
    arrays = arrays_of(mdp)
    best = plain_policy_iteration(*arrays)
    for tolerance in (1.0, 1e-3, 1e-7):
        solution = solver(mdp, tolerance)
        allowed = solution.error_bound + 1e-12 * abs(best).max()  # the reference is rounded too
        assert solution.error_bound <= tolerance
        assert abs(solution.values.numpy() - best).max() <= allowed
        assert (best - exact_values(*arrays, solution.policy)).max() <= allowed


def test_solve_on_random_mdps_with_endings_forbidden_actions_and_any_scale():
    rng = np.random.default_rng(2)
    for _ in range(300):
        states, actions = int(rng.choice([1, 2, 5, 20, 120])), rng.integers(1, 5)
        transitions, rewards = random_arrays(rng, states, actions, rng.choice([1, 2, 3, 40]))
        rewards = (rewards.round(rng.choice([0, 9])) + rng.choice([0, -5, 5])) * 10.0 ** rng.integers(-8, 8)
        allowed = rng.random(rewards.shape) < 0.8
        allowed[:, 0] = True
        options = {"allowed": allowed, "terminal": rng.random(states) < rng.choice([0, 0.1])}
        mdp = models.MDP(transitions, rewards, rng.choice([0, 0.5, 0.95, 0.9999]), **options)
        best, solution = plain_policy_iteration(*arrays_of(mdp)), agents.solve(mdp)
        assert abs(solution.values.numpy() - best).max() <= solution.error_bound + 1e-11 * abs(best).max()
        assert solution.error_bound <= 1e-6 * abs(rewards).max()
        assert (solution.values[options["terminal"]] == 0).all()


def test_policy_iteration_never_lowers_a_value(monkeypatch):
    seen = []

    def recorded(*arguments):
        seen.append(evaluation.solve_exactly(*arguments))
        return seen[-1]

    monkeypatch.setattr("dubio.agents.mdp.dynamic_programming.solve_exactly", recorded)
    agents.policy_iteration(models.MDP(*families.grid(8, rewards="random")))
    assert len(seen) > 3
    assert np.diff(seen, axis=0).min() > -1e-10


def test_a_sweep_shrinks_the_error_by_the_discount():
    transitions, rewards = random_arrays(np.random.default_rng(3), 6, 1, 3)
    mdp, exact = models.MDP(transitions, rewards, 0.7), exact_values(transitions, rewards, 0.7, [0] * 6)
    values, following = np.zeros((2, 6))
    for _ in range(20):
        bellman.backup(mdp._table, 0.7, values, following, np.zeros(6, np.int64), 0.0)
        assert abs(following - exact).max() <= 0.7 * abs(values - exact).max() + 1e-15
        values, following = following, values


@pytest.mark.parametrize("method", ["auto", "direct", "iterative"])
@pytest.mark.parametrize("states", [6, 400])
def test_policy_evaluation_matches_rollouts(method, states):
    rng = np.random.default_rng(4)
    transitions, rewards = random_arrays(rng, states, 3, 2)
    mdp, policy = models.MDP(transitions, rewards, 0.9, start=0), rng.dirichlet(np.ones(3), states)
    values, returns = agents.policy_evaluation(mdp, policy, method), mdp.simulate(policy, 4000)
    assert abs(returns.mean() - values[0]) < 4 * returns.std() / 4000**0.5
    chain = np.einsum("sa,sat->st", policy, transitions)
    check_close(values, np.linalg.solve(np.eye(states) - 0.9 * chain, (policy * rewards).sum(1)), atol=1e-6)


def test_backward_induction_beats_every_plan_of_a_tiny_mdp():
    transitions, rewards = random_arrays(np.random.default_rng(5), 3, 2, 2)
    mdp, final, states = models.MDP(transitions, rewards, 1, start=0), np.array([3.0, -1, 0]), np.arange(3)

    def worth(plan):
        values = final
        for policy in plan[::-1]:
            values = rewards[states, policy] + transitions[states, policy] @ values
        return values

    solution = agents.backward_induction(mdp, 3, final_values=final)
    check_close(
        solution.values[0], np.max([worth(plan) for plan in itertools.product(all_policies(3, 2), repeat=3)], 0)
    )
    check_close(solution.values[0], worth(solution.policy.numpy()))
    plain = agents.backward_induction(mdp, 3)
    returns = mdp.simulate(plain, 4000)
    # The best plan may leave nothing to chance, and then the only error is rounding.
    assert abs(returns.mean() - plain.values[0, 0]) < 4 * returns.std() / 4000**0.5 + 1e-12


@every_solver
def test_a_tolerance_that_rounding_forbids_warns_and_gives_a_true_bound(solver):
    mdp = models.MDP(*families.grid(6, rewards="random"))
    with pytest.warns(dubio.ConvergenceWarning, match="rounding"):
        solution = solver(mdp, tolerance=1e-300)
    assert 0 < solution.error_bound < 1e-8


def test_bad_arguments_are_named():
    mdp = models.MDP(*forest(), allowed=[[1, 1], [1, 0], [1, 1]])
    for call, message in [
        (lambda: agents.solve("FrozenLake-v1"), "from_env"),
        (lambda: agents.solve(mdp, 0), "tolerance"),
        (lambda: agents.policy_evaluation(mdp, [0, 1, 0]), "forbidden: state 1, action 1"),
        (lambda: agents.policy_evaluation(mdp, [0, 2, 0]), "2 at position 1"),
        (lambda: agents.policy_evaluation(mdp, np.ones((3, 2))), "sum to 1"),
        (lambda: agents.policy_evaluation(mdp, agents.backward_induction(mdp, 3)), "changes with the step"),
        (lambda: agents.backward_induction(mdp, 10**12), "limit"),
    ]:
        with pytest.raises(dubio.InputError, match=message):
            call()


def test_the_number_of_threads_changes_nothing(monkeypatch):
    mdp, found = models.MDP(*families.random_sparse(3000, 4, 5)), []
    monkeypatch.setattr("dubio.agents.mdp.modified_policy_iteration._WORK_FOR_A_THREAD", 100)
    for threads in (1, 3):
        monkeypatch.setattr("torch.get_num_threads", lambda count=threads: count)
        found.append(agents.solve(mdp))
    assert (found[0].values.equal(found[1].values), found[0].policy.equal(found[1].policy)) == (True, True)


@every_solver
def test_a_penalty_that_drowns_the_other_rewards_warns(solver):
    transitions = np.eye(3)[[[0, 1], [0, 2], [2, 2]]]
    with pytest.warns(dubio.ConvergenceWarning, match="rounding"):
        solver(models.MDP(transitions, [[1, 0], [5, 0], [-1e15, -1e15]], 0.9))
    solver(models.MDP(transitions, [[1e15, 0], [5e15, 0], [-1e15, -1e15]], 0.9))


@pytest.mark.parametrize("seed", range(4))
def test_solve_finishes_where_states_hardly_mix_and_the_discount_is_nearly_one(seed):
    rng, steps = np.random.default_rng(seed), np.clip(np.arange(200)[:, None] + [-1, 1], 0, 199)
    transitions = np.eye(200)[steps] + 1e-6 * np.eye(200)[rng.integers(200, size=(200, 2))]
    mdp = models.MDP(transitions / (1 + 1e-6), rng.normal(size=(200, 2)), 1 - 1e-7)
    solution, exact = agents.solve(mdp, 1), agents.policy_iteration(mdp, 1)
    assert solution.iterations < 200
    assert abs(solution.values - exact.values).max() <= solution.error_bound + exact.error_bound

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env

import dubio
from dubio import agents, models
from dubio.agents.control.protocols import Setup, Transition
from dubio.agents.tabular.environments import TableEnvironment
from dubio.agents.tabular.tables import epsilon_greedy
from tests.checks import check_close

KINDS = [agents.QLearning, agents.OptimisticQLearning, agents.EpsilonGreedyModel, agents.RMax, agents.PosteriorSampling]
every_agent = pytest.mark.parametrize("kind", KINDS)


class Guess(gymnasium.Env):
    """Pays `scale` for the action that the observation calls for, and `offset` for any."""

    def __init__(self, observations, answer, scale=1.0, offset=0.0):
        self.observation_space, self.action_space = observations, spaces.Discrete(3, start=5)
        self.answer, self.scale, self.offset = answer, scale, offset

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.shown = self.observation_space.sample()
        return self.shown, {}

    def step(self, action):
        assert action in (5, 6, 7)
        return self.shown, self.offset + self.scale * (action == self.answer(self.shown)), True, False, {}


def learner_of(agent, states, actions):
    return agent.learner(Setup(*agent._spaces(spaces.Discrete(states), spaces.Discrete(actions)), 1000, 0))


def shortfall(policy, env, discount):
    mdp = models.MDP.from_env(env, discount)
    return abs(float(agents.policy_evaluation(mdp, policy) @ mdp.start / (agents.solve(mdp).values @ mdp.start)) - 1)


@pytest.mark.parametrize("name", ["RiverSwim", "Chain", "GridWorld"])
def test_an_environment_passes_the_checker_and_follows_its_table(name):
    env = gymnasium.make(f"dubio/{name}-v0", render_mode="ansi", max_episode_steps=60)
    check_env(env.unwrapped)
    mdp = models.MDP.from_env(env, 0.9)
    solution = agents.solve(mdp)
    returns = agents.evaluate(lambda state: solution.policy[state], env, 300, discount=0.9)
    assert abs(returns.mean() - solution.values[0]) < 4 * returns.std() / 300**0.5 + 0.9**60 * 10.001


@pytest.mark.parametrize("kind", [*KINDS, agents.TD0])
@pytest.mark.parametrize(("terminated", "value"), [(False, 10), (True, 1)])
def test_a_time_limit_is_not_the_end(kind, terminated, value):
    env = gymnasium.wrappers.TimeLimit(TableEnvironment([[[(1.0, 0, 1.0, terminated)]]], ["S"], None), 5)
    check_close(agents.train(kind(discount=0.9), env, 1500).policy.value(0), value, rtol=0.01)


@every_agent
@pytest.mark.parametrize(
    ("space", "answer"),
    [
        (spaces.Discrete(3, start=-1), lambda shown: 6 + shown),
        (spaces.Tuple([spaces.Discrete(2, start=9), spaces.Discrete(3)]), lambda shown: 5 + sum(shown) % 3),
        (spaces.MultiDiscrete([[2], [2]], start=[[-4], [3]]), lambda shown: 5 + (shown.T @ [1, 2]).item() % 3),
    ],
)
def test_spaces_with_any_start(kind, space, answer):
    policy = agents.train(kind(discount=0.5), Guess(space, answer), 500).policy
    assert agents.evaluate(policy, Guess(space, answer), 30).min() == 1
    for stranger in (-2, 0.5, (9, 3), "left", None):
        with pytest.raises(dubio.InputError, match="does not fit"):
            policy(stranger)


@every_agent
@pytest.mark.parametrize(("scale", "offset"), [(1e-9, 0), (1e6, 0), (1e3, -1e4)])
def test_rewards_in_any_units(kind, scale, offset):
    env = Guess(spaces.Discrete(3), lambda shown: 5 + shown, scale, offset)
    bound = {"reward_max": offset + scale} if kind in (agents.RMax, agents.OptimisticQLearning) else {}
    assert [agents.train(kind(discount=0.5, **bound), env, 300).policy(state) for state in range(3)] == [5, 6, 7]


@pytest.mark.parametrize("kind", [agents.RMax, agents.OptimisticQLearning])
def test_a_reward_above_the_bound_warns_once(kind):
    with pytest.warns(UserWarning, match="above reward_max=1") as caught:
        policy = agents.train(kind(discount=0.5), Guess(spaces.Discrete(2), lambda shown: 7, 50, 2), 200).policy
    assert (len(caught), policy(0), policy(1)) == (1, 7, 7)


def test_what_a_table_cannot_hold_is_refused():
    with pytest.raises(dubio.InputError, match="DiscretizeObservation"):
        agents.train(agents.QLearning(), "CartPole-v1", 10)
    with pytest.raises(dubio.InputError, match="limit"):
        agents.train(agents.RMax(), Guess(spaces.MultiDiscrete([1000] * 9), None), 10)
    with pytest.raises(dubio.InputError, match="below 1"):
        agents.RMax(discount=1)


def test_epsilon_greedy_shares_out_its_probability():
    draws = (np.arange(1200) + 0.5) / 1200
    for q_values, expected in [([0, 2, 1, 0], [0.05, 0.85, 0.05, 0.05]), ([2, 0, 1, 2], [0.45, 0.05, 0.05, 0.45])]:
        check_close(np.bincount([epsilon_greedy(np.array(q_values, float), 0.2, u) for u in draws]) / 1200, expected)


def test_td0_learns_the_values_of_the_random_walk_and_of_a_given_policy():
    table = [[[(1.0, min(max(to, 0), 4), float(to == 5), to in (-1, 5))] for to in (s - 1, s + 1)] for s in range(5)]
    env = TableEnvironment(table, ["..S.."], None)
    policy = agents.train(agents.TD0(discount=1, learning_rate=lambda visits: 10 / (9 + visits)), env, 40_000).policy
    # 4,400 episodes give a standard error of 0.0075, and steps of ten over the count up to twice that.
    check_close([policy.value(state) for state in range(5)], np.arange(1, 6) / 6, atol=0.05)
    rightwards = agents.train(agents.TD0(policy=lambda state: 1, discount=0.5), env, 300).policy
    check_close(rightwards.values, [np.nan, np.nan, 0.25, 0.5, 1], atol=1e-3)


def test_q_learning_from_uniformly_random_behaviour_matches_value_iteration():
    env = gymnasium.make("dubio/GridWorld-v0", layout=["S.X", "..G"], slip=0)
    mdp, policy = (
        models.MDP.from_env(env, 0.9),
        agents.train(agents.QLearning(discount=0.9, epsilon=1), env, 4000).policy,
    )
    floor = [0, 1, 3, 4]
    check_close(policy.action_values[floor], mdp.action_values(agents.value_iteration(mdp).values)[floor], atol=1e-5)


@pytest.mark.parametrize("learning_rate", [None, 0.1])
def test_optimism_lasts_through_the_first_updates_and_no_longer(learning_rate):
    agent = agents.OptimisticQLearning(discount=0.9, reward_max=2, optimistic_updates=7, learning_rate=learning_rate)
    learner, values = learner_of(agent, 1, 1), []
    for _ in range(8):
        learner.update(Transition(0, 0, 0.0, 0, terminated=True))
        values.append(learner.policy().value(0))
    assert min(values[:7]) >= 20 - 1e-9 > values[7]


@pytest.mark.parametrize("kind", KINDS[2:])
def test_counts_are_exact_after_one_visit_to_each_pair_of_a_deterministic_mdp(kind):
    rng, learner = np.random.default_rng(0), learner_of(kind(discount=0.9), 30, 3)
    targets, rewards = rng.integers(30, size=(30, 3)), rng.uniform(-1, 1, (30, 3))
    for state, action in np.ndindex(30, 3):
        learner.update(Transition(state, action, rewards[state, action], int(targets[state, action]), False))
    mdp = models.MDP(np.eye(30)[targets], rewards, 0.9)
    best = agents.policy_iteration(mdp)
    check_close(learner.policy().action_values, mdp.action_values(best.values), atol=1e-6)
    if kind is agents.EpsilonGreedyModel:  # its plan, kept a little at a time, is the same
        learner.act(0, 0)
        check_close(learner.counts.states["value"][:30], best.values, atol=1e-3)


def test_rmax_starts_at_the_highest_value_and_replans_once_for_each_pair(monkeypatch):
    learner, replans = learner_of(agents.RMax(discount=0.9, reward_max=2, visits=3), 4, 2), []
    check_close(learner.counts.states["value"][:4], [20] * 4)
    use_estimates = learner.counts.use_estimates
    monkeypatch.setattr(learner.counts, "use_estimates", lambda pair: (replans.append(pair), use_estimates(pair)))
    state = 0
    for _ in range(500):
        action = learner.act(state, 0)
        learner.update(Transition(state, action, 0.1, state := (state + action) % 4, False))
    assert sorted(replans) == list(range(8))


def test_posterior_draws_have_the_dirichlets_mean_and_variance():
    learner = learner_of(agents.PosteriorSampling(discount=0.5, concentration=2), 2, 1)
    for state, target in [(0, 0)] * 5 + [(0, 1)] * 3 + [(1, 1)]:
        learner.update(Transition(state, 0, 0.0, target, False))
    weights, edges = [], learner.counts.edges
    for _ in range(500):
        learner._draw_all()
        weights.append(edges["weight"][edges["count"] == 5].item())
    assert abs(np.mean(weights) - 0.5) < 4 * (0.25 / 11 / 500) ** 0.5
    assert abs(np.var(weights) * 44 - 1) < 4 * (2 / 500) ** 0.5


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(("kind", "finds"), [(kind, kind is not KINDS[2]) for kind in KINDS[2:]])
def test_only_directed_exploration_finds_the_end_of_a_long_chain(kind, finds, seed):
    run = agents.train(kind(discount=0.95), "dubio/Chain-v0", 4000, seed)
    assert (run.returns.max() > 100, shortfall(run.policy, "dubio/Chain-v0", 0.95) < 1e-6) == (finds, finds)


@every_agent
def test_a_gridworld_is_learned_in_several_lanes(kind):
    options = {"layout": ["S..", ".#X", "..G"], "slip": 0, "step_reward": -1, "pit_reward": -20}
    run = agents.train(kind(discount=0.9), gymnasium.make_vec("dubio/GridWorld-v0", 3, **options), 2000)
    assert shortfall(run.policy, gymnasium.make("dubio/GridWorld-v0", **options), 0.9) < 1e-6


@pytest.mark.parametrize("kind", [*KINDS, agents.TD0])
def test_a_resumed_run_and_a_saved_policy_equal_an_unbroken_run(kind, tmp_path):
    env, path = "dubio/GridWorld-v0", tmp_path / "checkpoint"
    whole = agents.train(kind(), env, 2500, callback=lambda episode: episode.policy and None)
    agents.train(kind(), env, 2500, checkpoint=path, callback=lambda episode: episode.step > 700)
    assert 700 < dubio.load(path).step < 2500
    resumed = agents.train(kind(), env, 2500, checkpoint=path)
    resumed.policy.save(tmp_path / "policy")
    assert resumed.returns.equal(whole.returns)
    for policy in (resumed.policy, dubio.load(tmp_path / "policy")):
        check_close([policy.value(s) for s in range(40)], [whole.policy.value(s) for s in range(40)], rtol=0, atol=0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", [agents.RMax, agents.OptimisticQLearning])
def test_a_float32_reward_at_the_bound_does_not_warn(kind):
    env = TableEnvironment([[[(1.0, 0, np.float32(0.1), True)]]], ["S"], None)
    check_close(agents.train(kind(reward_max=0.1, discount=0), env, 200).policy.value(0), 0.1, rtol=1e-3)


def test_a_schedule_that_gives_no_number_is_refused():
    with pytest.raises(dubio.InputError, match="epsilon gave None"):
        agents.train(agents.QLearning(epsilon=lambda visits: None), "dubio/Chain-v0", 1)

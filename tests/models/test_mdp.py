import gymnasium
import numpy as np
import pytest
import scipy.sparse
import torch
from matplotlib.figure import Figure

import dubio
from dubio import agents, models
from tests.agents.mdp.problems import forest, random_arrays
from tests.checks import check_close


def changed(array, at, value):
    array = np.array(array, float)
    array[at] = value
    return array


def flat(array):
    return array.reshape(-1, array.shape[-1])


@pytest.mark.parametrize("successors", [2, 30])
@pytest.mark.parametrize(
    "form",
    [
        np.ndarray.tolist,
        torch.tensor,
        flat,
        scipy.sparse.coo_array,
        lambda array: scipy.sparse.csc_matrix(flat(array)),
        lambda array: torch.tensor(flat(array)).to_sparse(),
    ],
)
def test_every_form_gives_the_same_mdp(form, successors):
    rng = np.random.default_rng(0)
    transitions, rewards = random_arrays(rng, 9, 2, successors)[0], rng.normal(size=(9, 2, 9))
    mdp = models.MDP(form(transitions), form(rewards), 0.9)
    check_close(mdp.transitions.toarray(), flat(transitions))
    check_close(mdp.rewards, (transitions * rewards).sum(2))


def test_the_arrays_are_copied_and_left_as_they_were():
    transitions, rewards, discount = forest()
    given, rewards = scipy.sparse.csr_array(flat(transitions) * (1 + 1e-7)), rewards.astype(float)
    mdp = models.MDP(given, rewards, discount, terminal=[2])
    assert (given.sum() > 6 + 1e-7, rewards[2, 0]) == (True, 4)
    given.data[:], rewards[:] = 0, 0
    check_close(mdp.action_values([1, 1, 1]), [[0.9, 0.9], [0.9, 1.9], [0, 0]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"transitions": changed(forest()[0], (2, 1, 0), 0.9)}, "state 2, action 1 sum to 0.9"),
        ({"transitions": changed(forest()[0], (1, 0), [-0.5, 1.5, 0])}, "state 1, action 0 .* -0.5"),
        ({"transitions": changed(forest()[0], (1, 1, 2), np.nan)}, "state 1, action 1 .* nan"),
        ({"transitions": scipy.sparse.csr_array(flat(changed(forest()[0], 2, 0)))}, "state 2, action 0 .*terminal="),
        ({"transitions": forest()[0].swapaxes(0, 1)}, "swap the first two axes"),
        ({"transitions": []}, "shape"),
        ({"rewards": forest()[1].T}, r"should be \(3, 2\)"),
        ({"rewards": changed(forest()[1], (0, 1), np.nan)}, "reward of state 0, action 1 is nan"),
        ({"rewards": changed(forest()[1], 1, -np.inf)}, "no action is allowed in state 1"),
        ({"discount": 1.1}, "discount"),
        ({"terminal": [3]}, "states are 0 to 2"),
        ({"terminal": [0, 0, 1]}, "True and False"),
        ({"start": [0.5, 0.4, 0]}, "sum 0.9"),
        ({"allowed": [True, False]}, "allowed"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(dubio.InputError, match=message):
        models.MDP(**dict(zip(["transitions", "rewards", "discount"], forest(), strict=True)) | options)


def test_a_forbidden_action_is_neither_read_nor_chosen():
    transitions, rewards, discount = forest()
    transitions[2, 0] = np.nan
    by_mask = models.MDP(transitions, rewards, discount, allowed=rewards != 4)
    by_reward = models.MDP(transitions, changed(rewards, (2, 0), -np.inf), discount)
    assert agents.solve(by_mask).policy.tolist() == agents.solve(by_reward).policy.tolist() == [0, 0, 1]


def test_cliff_walking_stops_where_it_is_terminated():
    check_close(agents.solve(models.MDP.from_env("CliffWalking-v1", 0.9)).values[36], -7.458134, atol=1e-6)


def test_the_frozen_lake_of_the_table_is_that_of_the_environment():
    env = gymnasium.make("FrozenLake-v1", max_episode_steps=10_000)
    mdp = models.MDP.from_env(env, discount=0.95)
    solution = agents.solve(mdp)
    real = agents.evaluate(lambda state: int(solution.policy[state]), env, 500, discount=0.95)
    for returns in (real, mdp.simulate(solution, 20_000)):
        assert abs(returns.mean() - solution.values @ mdp.start) < 4 * returns.std() / len(returns) ** 0.5
    assert set(mdp.rollout(solution, 1000).rewards.tolist()) <= {0, 1}


def test_environments_that_their_tables_do_not_describe():
    with pytest.raises(dubio.InputError, match="no toy-text table"):
        models.MDP.from_env("Blackjack-v1", 0.9)
    with pytest.warns(UserWarning, match="leaves out TransformReward"):
        models.MDP.from_env(gymnasium.wrappers.TransformReward(gymnasium.make("FrozenLake-v1"), abs), 0.9)


def charging(parent):
    class Charging(parent):
        def step(self, action):
            state, reward, *rest = super().step(action)
            return state, reward - 0.1, *rest

    return Charging


def test_a_charge_that_the_table_lacks_is_warned_of_whoever_makes_it():
    lake = gymnasium.make("FrozenLake-v1")
    for wrapper in (gymnasium.Wrapper, gymnasium.wrappers.RecordEpisodeStatistics):
        with pytest.warns(UserWarning, match="leaves out Charging"):
            models.MDP.from_env(gymnasium.wrappers.TimeLimit(charging(wrapper)(lake), 50), 0.9)
    with pytest.warns(UserWarning, match=r"Charging.step does not follow it: .* paid -0.1 beyond"):
        models.MDP.from_env(charging(type(lake.unwrapped))(), 0.9)


@pytest.mark.filterwarnings("error")
def test_wrappers_that_change_nothing_and_noise_about_the_table_are_not_warned_of():
    lake = gymnasium.make("FrozenLake-v1")

    class Noisy(type(lake.unwrapped)):
        def step(self, action):
            state, reward, *rest = super().step(action)
            return state, reward + self.np_random.normal(0, 0.01), *rest

    models.MDP.from_env(gymnasium.Wrapper(gymnasium.wrappers.RecordEpisodeStatistics(lake)), 0.9)
    models.MDP.from_env(noisy := Noisy(), 0.9)
    assert not hasattr(noisy, "s")  # only a copy was run


def test_a_rollout_follows_the_policy_to_the_end_and_repeats_with_its_seed():
    mdp = models.MDP(np.eye(3)[[[0, 1], [0, 2], [2, 2]]], [[0, 1], [0, 2], [9, 9]], 0.5, terminal=[2])
    path = mdp.rollout(lambda state: 1, start=0)
    assert (path.states.tolist(), path.actions.tolist(), path.rewards.tolist()) == ([0, 1, 2], [1, 1], [1, 2])
    first, again, other = (mdp.simulate(np.full((3, 2), 0.5), 20, seed, start=0).tolist() for seed in (1, 1, 2))
    assert first == again != other
    with pytest.raises(dubio.InputError, match="start="):
        mdp.simulate([0, 0, 0])


def test_the_picture_has_the_values_and_arrows_that_point_along_the_cliff():
    mdp = models.MDP.from_env("CliffWalking-v1", 0.9)
    solution = agents.solve(mdp)
    axes = mdp.plot(solution, axes=Figure().subplots())
    check_close(axes.images[0].get_array()[2], solution.values[24:36])
    arrows = axes.collections[0]
    places = zip(arrows.X, arrows.Y, np.sign(arrows.U), np.sign(arrows.V), strict=True)
    directions = {(round(row), round(column)): (down, right) for column, row, right, down in places}
    assert [directions[cell] for cell in [(3, 0), (2, 5), (2, 11)]] == [(-1, 0), (0, 1), (1, 0)]


def test_repeated_sparse_rewards_warn():
    places = [0, 0, 0, 1], [0, 1, 1, 1]
    transitions, rewards = (scipy.sparse.coo_array((data, places)) for data in ([0.5, 0.25, 0.25, 1], [-1, -1, -1, 0]))
    with pytest.warns(UserWarning, match="added up"):
        models.MDP(transitions, rewards, 0.9)
    with pytest.warns(UserWarning, match="added up"):
        models.POMDP(transitions, np.eye(2), rewards, 0.9)


def test_a_random_function_is_not_taken_for_a_fixed_policy():
    rng = np.random.default_rng(0)
    with pytest.raises(dubio.InputError, match="two different answers"):
        agents.policy_evaluation(models.MDP(*forest()), lambda state: rng.integers(2))


def test_a_simulated_plan_earns_its_final_values():
    mdp = models.MDP(*forest(), start=0)
    plan = agents.backward_induction(mdp, 3, final_values=[0, 50, 100])
    returns = mdp.simulate(plan, 4000)
    assert abs(returns.mean() - plan.values[0, 0]) < 4 * returns.std() / 4000**0.5


@pytest.mark.filterwarnings("error")
def test_a_simulation_stops_where_nothing_more_is_paid():
    # State 1 is a fair bet, whose mean reward is 0. States 2 and 3 are a free cycle.
    transitions = [[[0, 1, 0, 0]], [[0, 0, 0.5, 0.5]], [[0, 0, 0, 1]], [[0, 0, 1, 0]]]
    rewards = changed(np.zeros((4, 1, 4)), (1, 0), [0, 0, 1, -1])
    assert set(models.MDP(transitions, rewards, 1, start=0).simulate([0] * 4, 50).tolist()) == {-1, 1}
    assert not models.MDP(transitions, np.zeros((4, 1)), 1, start=0).simulate([0] * 4, 50).any()


def test_an_empty_list_of_outcomes_is_explained():
    env = gymnasium.make("FrozenLake-v1")
    env.unwrapped.P[5][1] = []
    with pytest.raises(dubio.InputError, match=r"P\[5\]\[1\] is empty"):
        models.MDP.from_env(env, 0.9)

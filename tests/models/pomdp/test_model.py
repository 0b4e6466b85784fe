import pickle

import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from scipy import sparse

import dubio
from dubio import agents, inference, models
from tests.agents.pomdp.problems import check_mean, check_same, random_pomdp, tables
from tests.checks import check_close

TIGER = models.POMDP.tiger()


def test_hearing_the_tiger_twice():
    once = TIGER.update(TIGER.start, "listen", "hear-left")
    check_close(once, [0.85, 0.15])
    check_close(TIGER.update(once, 0, torch.tensor(0))[0], 0.85**2 / (0.85**2 + 0.15**2))
    check_close(TIGER.observation_probs(once, "listen"), [0.745, 0.255])


def test_only_an_impossible_observation_is_an_error():
    sure = models.POMDP.tiger(accuracy=1)
    check_close(sure.update([1e-300, 1], "listen", "hear-left"), [1, 0])
    with pytest.raises(dubio.InputError, match="'hear-left' is impossible after the action 'listen'"):
        sure.update([0, 1], "listen", "hear-left")


def test_with_one_action_the_update_is_the_hidden_markov_filter():
    pomdp, seen = random_pomdp(0, states=4, actions=1, observations=3), [0, 2, 2, 1, 0]
    transitions, emissions, _ = tables(pomdp)
    chain = models.HiddenMarkov(
        transitions=transitions[:, 0], emissions=emissions[:, 0], initial=pomdp.start.numpy() @ transitions[:, 0]
    )
    belief = pomdp.start
    for observation, expected in zip(seen, inference.hmm_filter(chain, seen).probs, strict=True):
        check_close(belief := pomdp.update(belief, 0, observation), expected)


def test_every_form_of_the_arrays_gives_one_problem():
    rng, (transitions, emissions, _) = np.random.default_rng(0), tables(random_pomdp(1, 4, 3, 2, density=0.6))
    full = rng.normal(size=(4, 3, 4, 2))
    by_next = np.einsum("sato,tao->sat", full, emissions)
    plain = models.POMDP(transitions, emissions, (by_next * transitions).sum(2), discount=0.9)
    rows = [table.reshape(12, -1) for table in (transitions, emissions, by_next)]
    for arrays in (
        (transitions, emissions, full),
        (transitions.tolist(), torch.tensor(emissions), by_next),
        [sparse.coo_matrix(table) for table in rows],
        [torch.tensor(table).to_sparse() for table in rows],
    ):
        check_same(models.POMDP(*arrays, discount=0.9), plain)
    shared = models.POMDP(transitions, emissions[:, 0], by_next, 0.9, start=2)
    check_close(shared.start, [0, 0, 1, 0])
    check_close(shared.emissions, emissions[:, [0, 0, 0]])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"transitions": np.full((2, 3, 2), 0.4)}, "state 'a' and action 0.* 0.8"),
        ({"transitions": np.ones((3, 2, 2)) / 2}, r"\(3, 2, 2\).*swap"),
        ({"transitions": []}, "shape"),
        ({"emissions": [[0.5, 0.5], [1.5, -0.5]]}, "state 'b' and action 0.*negative"),
        ({"emissions": [[0.5, 0.5], [np.nan, 1]]}, "state 'b' and action 0.*nan"),
        ({"emissions": np.ones((3, 2, 1))}, r"\[S, A, O\].*\(3, 2, 1\)"),
        ({"rewards": np.ones((3, 2))}, r"\(2, 3\).*\(3, 2\)"),
        ({"rewards": [[0, 0, 0], [0, -np.inf, 0]]}, "state 'b' and action 1 is -inf"),
        ({"start": [1, 1]}, "start must be probabilities.*sum is 2"),
        ({"start": "c"}, "no start state 'c'"),
        ({"discount": 1.5}, "discount"),
        ({"actions": ["x", "x", "y"]}, "named 'x'"),
        ({"actions": "xyz"}, "list of 3 names"),
    ],
)
def test_bad_arrays_are_refused_by_place(change, message):
    good = dict(zip(("transitions", "emissions", "rewards"), tables(TIGER), strict=True))
    with pytest.raises(dubio.InputError, match=message):
        models.POMDP(**good | {"discount": 0.9, "states": ["a", "b"]} | change)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0.5, 0.6], 0, 0), "sum is 1.1"),
        (([1], 0, 0), "each of 2 states"),
        (([1, 0], -1, 0), "from 0 to 2"),
        (([1, 0], 0, 0.5), "from 0 to 1"),
        (([1, 0], "lisen", 0), "did you mean 'listen'"),
    ],
)
def test_a_bad_update_is_refused(arguments, message):
    with pytest.raises(dubio.InputError, match=message):
        TIGER.update(*arguments)


def test_saving_and_pickling_keep_the_problem(tmp_path):
    for pomdp in (TIGER, random_pomdp(2, density=0.5)):
        pomdp.save(tmp_path / "problem.dubio")
        for copy in (dubio.load(tmp_path / "problem.dubio"), pickle.loads(pickle.dumps(pomdp))):
            check_same(copy, pomdp, 0)
            assert (copy.states, copy.actions, copy.observations) == (pomdp.states, pomdp.actions, pomdp.observations)


@pytest.mark.filterwarnings("error")
def test_the_belief_mdp_passes_the_checker_and_follows_the_update():
    check_env(env := agents.BeliefMDP(pomdp := random_pomdp(3, density=0.7), max_steps=5), skip_render_check=True)
    belief, _ = env.reset(seed=0, options={"belief": [0.2, 0.3, 0.5]})
    for step in range(5):
        following, reward, terminated, truncated, info = env.step(step % 2)
        check_close(reward, belief @ pomdp.rewards[:, step % 2].numpy())
        check_close(following, pomdp.update(belief, step % 2, info["observation"]))
        assert (terminated, truncated) == (False, step == 4)
        belief = following


def test_the_belief_mdp_pays_what_the_hidden_states_would():
    plan = agents.incremental_pruning(TIGER, 4)
    steps = iter(plan.policies * 1000)
    returns = agents.evaluate(lambda b: next(steps)(b), agents.BeliefMDP(TIGER, max_steps=4), 1000, discount=0.95)
    check_mean(returns, plan.value, plan.value)


def test_policy_gradients_on_beliefs_beat_always_listening():
    policy = agents.train(agents.REINFORCE(discount=0.95), agents.BeliefMDP(TIGER), 100_000, seed=0).policy
    # A belief is a count of how much more often the tiger was heard on the left, so the policy's value is exact.
    counts = np.arange(-30, 31)
    chain, rewards = np.zeros((61, 61)), np.zeros(61)
    for row, left in enumerate(1 / (1 + (0.15 / 0.85) ** counts)):
        rewards[row] = [left, 1 - left] @ TIGER.rewards[:, action := policy([left, 1 - left])].numpy()
        following = [30, 30] if action else [min(row + 1, 60), max(row - 1, 0)]
        np.add.at(chain[row], following, TIGER.observation_probs([left, 1 - left], action).numpy())
    assert -19 < np.linalg.solve(np.eye(61) - 0.95 * chain, rewards)[30] < 19.3714

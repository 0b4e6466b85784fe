import itertools
import math

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import dubio
from dubio import agents, models
from dubio.agents import Bandit, BernoulliArms, ContextualArms, GaussianArms, ProcessArms, play
from dubio.agents.bandits.regret import greedy_information
from tests.checks import check_close

UNIFORM = agents.EpsilonGreedy(epsilon=1)
WORLDS = [
    BernoulliArms([0.2, 0.5, 0.8]),
    GaussianArms([1e6, 1e6 + 1e-3, 1e6 + 2e-3], noise_sd=1e-3),
    ProcessArms(20),
    ContextualArms([[1, 0], [0, 1], [-1, -1]], noise_sd=0.3),
]


@pytest.mark.parametrize("policy", [agents.UCB(), agents.Thompson(), agents.EpsilonGreedy()], ids=lambda p: p.kind)
@pytest.mark.parametrize("arms", WORLDS, ids=lambda arms: arms.kind)
def test_every_policy_learns_every_kind_of_arm(arms, policy):
    run, (means, _) = play(arms, 300, policy=policy), arms._rounds(300, dubio.core.randomness.numpy_stream(0, "arms"))
    assert run.regret[200:].mean() < 0.4 * (means.max(1) - means.mean(1)).mean()
    assert (run.cumulative_regret.diff() >= 0).all()
    assert run.simple_regret[-1] == run.regret.min()
    check_close(run.average_regret[-1], run.regret.mean())


def test_uniform_play_loses_the_best_mean_less_the_average():
    means = np.array([0.1, 0.2, 0.9])
    run = play(BernoulliArms(means), 4000, policy=UNIFORM)
    check_close(run.average_regret[-1], 0.5, atol=4 * means.std() / 4000**0.5)
    check_close(run.rewards.mean(), 0.4, atol=4 * 0.5 / 4000**0.5)


def test_correlated_arms_have_the_exact_posterior_and_thompson_its_chance_of_being_best():
    prior, pulls, rewards = np.array([[1, 0.6], [0.6, 2]]), [0, 1, 0], np.array([0.9, 0.1, 0.4])
    bandit = Bandit(2, covariance=prior, noise_sd=0.7)
    for arm, reward in zip(pulls, rewards, strict=True):
        bandit.update(arm, reward)
    gain = prior[:, pulls] @ np.linalg.inv(prior[pulls][:, pulls] + 0.49 * np.eye(3))
    mean, covariance = gain @ rewards, prior - gain @ prior[pulls]
    check_close(bandit.summary()[["mean", "sd"]], np.c_[mean, np.sqrt(covariance.diagonal())])
    chance = stats.norm.cdf((mean[0] - mean[1]) / np.sqrt([1, -1] @ covariance @ [1, -1]))
    check_close(np.mean([bandit.choose() == 0 for _ in range(3000)]), chance, atol=4 * 0.5 / 3000**0.5)


def test_a_diagonal_prior_gives_independent_arms_and_bernoulli_arms_a_beta_posterior():
    bandit, coin = Bandit(["u", "v"], covariance=np.eye(2), noise_sd=1), Bandit(1, rewards="bernoulli")
    bandit.update("u", 3)
    check_close(bandit.summary()[["mean", "sd"]], [[1.5, 0.5**0.5], [0, 1]])
    for reward in (1, 0, True):
        coin.update(0, reward)
    check_close(coin.summary().iloc[0], [3, stats.beta(3, 2).mean(), stats.beta(3, 2).std()])


def test_regret_stays_under_its_bound_and_uniform_play_does_not():
    arms, schedule = ProcessArms(12, lengthscale=0.3, noise_sd=0.1), agents.UCB(multiplier="schedule", delta=0.1)
    runs = [play(arms, 60, policy=schedule, seed=seed) for seed in range(30)]
    assert np.mean([(run.cumulative_regret > run.bound).any() for run in runs]) <= 0.1
    independent = ProcessArms(12, lengthscale=0, noise_sd=0.1)
    bound, uniform = play(independent, 6000, policy=schedule).bound, play(independent, 6000, policy=UNIFORM)
    assert uniform.cumulative_regret[-1] > bound[-1]
    assert uniform.bound is None
    # One arm's information is known, and so is its bound.
    expected = np.sqrt(2 * np.log(25 * np.pi**2 / 0.6) * 8 * 5 * 0.5 * np.log(6) / (1 - 1 / np.e) / np.log(2))
    check_close(play(ProcessArms(1, noise_sd=1), 5, policy=schedule).bound[-1], expected)


def test_the_greedy_information_brackets_the_most_there_is_and_grows_as_theory_says():
    covariance = ProcessArms(6, lengthscale=0.3)._covariance()
    choices = map(list, itertools.combinations_with_replacement(range(6), 4))
    most = max(0.5 * np.linalg.slogdet(np.eye(4) + covariance[rows][:, rows] / 0.25)[1] for rows in choices)
    gained = greedy_information(covariance, 0.5, 4)[-1]
    assert gained <= most + 1e-12 <= gained / (1 - 1 / math.e)
    x = np.random.default_rng(0).normal(size=(40, 3))
    x /= np.linalg.norm(x, axis=1, keepdims=True)
    ceiling = 1.5 * np.log1p(np.arange(1, 201) / (3 * 0.25))
    linear = greedy_information(x @ x.T, 0.5, 200)
    assert (linear <= ceiling + 1e-9).all()
    assert linear[-1] > 0.99 * ceiling[-1]


def test_a_classifier_learns_which_arm_suits_which_context():
    bandit, rng, wins = Bandit(["left", "right"], model=models.LogisticRegression()), np.random.default_rng(0), []
    for context in rng.normal(size=120):
        arm = bandit.choose(context)
        wins.append((arm == "right") == (context > 0))
        bandit.update(arm, rng.random() < (0.9 if wins[-1] else 0.1), context)
    assert np.mean(wins[60:]) > 0.8
    assert bandit.summary(2.0)["mean"].idxmax() == "right"


def test_arms_that_wait_for_their_first_rewards_take_turns():
    bandit = Bandit(3)
    assert sorted(bandit.choose() for _ in range(6)) == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: Bandit(["red", "blue"]).update("rad", 1), "did you mean 'red'"),
        (lambda: Bandit(2, rewards="bernoulli").update(0, 0.5), "0 or 1"),
        (lambda: Bandit(2).update(0, np.nan), "one finite number"),
        (lambda: Bandit(2).choose([1.0]), "takes none"),
        (lambda: Bandit(2, model=models.LinearRegression()).choose(), "needs a context"),
        (lambda: Bandit(2, covariance=[[1, 2], [2, 1]], noise_sd=1), "positive semidefinite"),
        (lambda: Bandit(2, policy=agents.ExpectedImprovement()), "the policy cannot be"),
        (lambda: BernoulliArms([0.5, 1.5]), "probabilities cannot be"),
        (lambda: play(WORLDS[0], 5, model=models.LinearRegression()), "does not have"),
    ],
)
def test_bad_input_is_refused(act, message):
    with pytest.raises(dubio.InputError, match=message):
        act()


@pytest.mark.parametrize("arms", WORLDS, ids=lambda arms: arms.kind)
def test_a_saved_bandit_resumes_exactly(arms, tmp_path):
    bandit, context = play(arms, 30).bandit, [0.1, 0.1] if isinstance(arms, ContextualArms) else None
    bandit.save(tmp_path / "bandit")
    opened = dubio.load(tmp_path / "bandit")
    assert opened.summary(context).equals(bandit.summary(context))
    assert [opened.choose(context) for _ in range(20)] == [bandit.choose(context) for _ in range(20)]


def test_an_arm_that_starts_with_equal_rewards_is_tried_again():
    bandit, rng = (
        Bandit(2, rewards="bernoulli", model=models.LinearRegression(), policy=agents.UCB()),
        np.random.default_rng(0),
    )
    for step in range(8):
        bandit.update(0, 0, [rng.normal()])
        bandit.update(1, step % 2, [rng.normal()])
    chosen = []
    for _ in range(120):
        chosen.append(arm := bandit.choose(context := [rng.normal()]))
        bandit.update(arm, float(rng.random() < (0.9, 0.3)[arm]), context)
    assert 0 in chosen


def test_a_named_context_is_matched_by_name():
    bandit, rng = Bandit(2, model=models.LinearRegression()), np.random.default_rng(0)
    for step in range(20):
        context = pd.Series({"age": rng.uniform(20, 80), "dose": rng.random()})
        bandit.update(step % 2, context.age + rng.normal(), context)
    pd.testing.assert_frame_equal(bandit.summary(context), bandit.summary(context[::-1]))


def test_a_named_covariance_is_matched_by_name():
    covariance = pd.DataFrame(np.diag([1.0, 9.0]), index=["u", "v"], columns=["u", "v"])
    assert Bandit(["v", "u"], covariance=covariance, noise_sd=1).summary()["sd"].to_dict() == {"u": 1, "v": 3}

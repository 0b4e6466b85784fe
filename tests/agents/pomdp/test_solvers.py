import itertools
from functools import cache

import numpy as np
import pytest
import torch
from scipy.optimize import linprog

import dubio
from dubio import agents, models
from dubio.agents.pomdp import initial_bounds, solver, supports
from dubio.agents.pomdp.bounds import UpperBound
from dubio.agents.pomdp.pruning import lark_filter
from dubio.experiments.problems.pomdps import RockSample
from tests.agents.pomdp.problems import check_mean, distributions, expectimax, random_pomdp, tables
from tests.checks import check_close

TIGER = models.POMDP.tiger()
SEARCHES = ["mixed", "hsvi", "pbvi", "perseus"]


def check_promises(plan, steps=30):
    """Along the policy's own paths, its value is at most a step's reward and its value after. So it earns that."""
    rng, pomdp, policy = np.random.default_rng(0), plan.pomdp, plan.policy
    check_close(policy.value(pomdp.start), plan.lower)
    slack = 1e-10 * float(pomdp.rewards.abs().max())
    for step in range(5 * steps):
        if step % steps == 0:
            belief = pomdp.start
        probs = pomdp.observation_probs(belief, action := policy(belief)).numpy()
        following = torch.stack([pomdp.update(belief, action, seen) for seen in np.flatnonzero(probs)])
        after = probs[probs > 0] @ policy.value(following).numpy()
        assert policy.value(belief) <= belief @ pomdp.rewards[:, action] + pomdp.discount * after + slack
        belief = following[rng.choice(len(following), p=probs[probs > 0])]


@pytest.mark.parametrize(("seed", "discount", "density"), [(0, 1, 1), (1, 0.9, 1), (2, 0.9, 0.5), (3, 0, 1)])
def test_exact_backups_equal_expectimax_at_every_belief(seed, discount, density):
    pomdp = random_pomdp(seed, states=4, actions=3, observations=3, discount=discount, density=density)
    plan, beliefs = agents.incremental_pruning(pomdp, 4), distributions(np.random.default_rng(0), (40, 4), 0.8)
    for step, policy in enumerate(plan.policies):
        check_close(policy.value(beliefs), expectimax(pomdp, beliefs, 4 - step), atol=1e-7)
    values = plan.policies[0].value(beliefs)
    assert (plan.policies[0].value((beliefs[:20] + beliefs[20:]) / 2) <= (values[:20] + values[20:]) / 2 + 1e-12).all()
    check_mean(plan.simulate(4000), plan.value, plan.value)


def test_exact_backups_on_tiger_find_the_known_vectors():
    plan = agents.incremental_pruning(models.POMDP.tiger(discount=0.75), 60)
    check_close(plan.value, 1.933439, atol=1e-6)
    assert [len(policy.vectors) for policy in plan.policies[:-4:-1]] == [3, 5, 9]
    assert len(plan.policies[0].vectors) == 9


@pytest.mark.parametrize("whole", [False, True])
def test_pruning_keeps_just_what_a_linear_program_does(whole):
    rng = np.random.default_rng(0)
    vectors = np.unique(rng.integers(0, 4, (60, 4)), axis=0) * 1.0 if whole else rng.normal(size=(60, 4))
    vectors = vectors[vectors.sum(1) <= 7]

    def margin(row):
        others = np.delete(vectors, row, 0) - vectors[row]
        rules = np.c_[others, np.ones(len(others))]
        bounds = [(0, None)] * 4 + [(None, None)]
        return -linprog([0, 0, 0, 0, -1], rules, np.zeros(len(others)), [[1, 1, 1, 1, 0]], [1], bounds).fun

    expected = [row for row in range(len(vectors)) if margin(row) > 1e-7]
    assert sorted(lark_filter(np.r_[vectors, vectors], 1e-9) % len(vectors)) == expected


def test_too_many_exact_vectors_are_refused(monkeypatch):
    monkeypatch.setattr("dubio.agents.pomdp.pruning.MAX_NUMBERS", 100)
    with pytest.raises(dubio.InputError, match=r"a horizon of \d+ needs.*point_based"):
        agents.incremental_pruning(TIGER, 20)


def test_the_native_sawtooth_is_the_plain_one():
    rng = np.random.default_rng(0)
    planes, points, beliefs = (
        rng.normal(size=(3, 6)),
        distributions(rng, (25, 6), 0.5),
        distributions(rng, (50, 6), 0.9),
    )
    bound, values = UpperBound(planes), (points @ planes.T).max(1) - rng.random(25)
    for point, value in zip(points, values, strict=True):
        bound.tighten(bound.add(point), value)
    expected = (beliefs @ planes.T).max(1)
    for (row, belief), (point, value) in itertools.product(enumerate(beliefs), zip(points, values, strict=True)):
        share = (belief[point > 0] / point[point > 0]).min()
        expected[row] = min(expected[row], share * value + (planes @ (belief - share * point)).max())
    check_close(bound.at(beliefs / 3), expected / 3)
    assert (expected < (beliefs @ planes.T).max(1) - 0.01).mean() > 0.5


def test_tiger_is_solved():
    plan = agents.point_based(TIGER)
    assert plan.converged
    assert 19.3712 < plan.lower < 19.371369
    assert 19.371367 < plan.upper < 19.3716
    assert plan.policy([[0.5, 0.5], [0.85, 0.15], [0.97, 0.03], [0.03, 0.97]]).tolist() == [0, 0, 2, 1]
    check_mean(plan.simulate(4000), plan.lower, plan.upper)
    check_mean(agents.evaluate(plan.policy, agents.BeliefMDP(TIGER), 30, discount=0.95), plan.lower, plan.upper)


@cache
def solved_exactly(seed, density, scale, shift):
    pomdp = random_pomdp(seed, 3, 3, 2, discount=0.6, density=density, scale=scale, shift=shift)
    return pomdp, agents.incremental_pruning(pomdp, 45, tolerance=1e-8 * scale).value


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize(("seed", "density", "scale", "shift"), [(4, 1, 1, 0), (5, 0.5, 1e-6, 0), (6, 0.7, 1e6, -1e7)])
def test_the_bounds_hold_at_any_budget_and_close_on_the_exact_value(search, seed, density, scale, shift):
    (pomdp, truth), slack = solved_exactly(seed, density, scale, shift), 1e-6 * scale
    # PBVI and Perseus are only as good as their sampled beliefs, of which they add one for every 16 backups.
    for backups in (1, 30, 1000, *[8000] * (search in ("pbvi", "perseus"))):
        plan = agents.point_based(pomdp, backups=backups, search=search)
        assert plan.backups == backups or plan.converged
        assert (plan.history[:, 1] <= truth + slack).all()
        assert (plan.history[:, 2] >= truth - slack).all()
        check_promises(plan, 4)
    assert truth - plan.lower < 1e-3 * scale
    assert plan.upper - truth < 1e-3 * scale or search in ("pbvi", "perseus")


@pytest.mark.parametrize("sweeps", [0, 1, 3])
def test_the_initial_bounds_hold_when_cut_short(sweeps):
    pomdp = random_pomdp(7, states=5, discount=0.95)
    transitions, _, rewards = tables(pomdp)
    calls = itertools.count()
    blind = initial_bounds.blind_policy_bound(pomdp, lambda: next(calls) >= sweeps)
    assert (blind <= rewards.T + 0.95 * np.einsum("sat,at->as", transitions, blind) + 1e-12).all()
    calls = itertools.count()
    cut = initial_bounds.fast_informed_bound(pomdp, lambda: next(calls) >= sweeps)
    assert (cut >= initial_bounds.fast_informed_bound(pomdp, lambda: False) - 1e-7).all()


@pytest.mark.parametrize("states", [4, 150])
def test_perfect_observations_give_the_mdp(states):
    transitions, _, rewards = tables(random_pomdp(8, states, 3, density=0.02))
    values = np.zeros(states)
    for _ in range(200):
        values = (rewards + 0.8 * transitions @ values).max(1)
    pomdp = models.POMDP(transitions, np.eye(states), rewards, discount=0.8, start=np.eye(states)[1])
    plan = agents.point_based(pomdp, tolerance=1e-2)
    assert values[1] - 1e-2 <= plan.lower <= values[1] + 1e-9
    check_close(plan.upper, values[1])
    check_promises(plan, 10)


def test_supports_change_no_value_and_keep_every_promise(monkeypatch):
    pomdp = RockSample(size=4, rocks=4).pomdp
    split = agents.point_based(pomdp, tolerance=0.05)
    monkeypatch.setattr(supports, "_FEW_STATES", 10**6)
    whole = agents.point_based(pomdp, tolerance=0.05)
    assert len(split.policy._blocks) > len(whole.policy._blocks) == 1
    assert max(split.lower, whole.lower) <= min(split.upper, whole.upper) + 1e-9
    check_promises(split)
    check_mean(split.simulate(300, steps=40), split.lower, split.upper)
    beliefs = torch.tensor(distributions(np.random.default_rng(0), (20, len(pomdp.states)), 0.01))
    check_close(split.policy.value(beliefs), (beliefs @ split.policy.vectors.T).amax(1))


def test_an_unfinished_plan_keeps_its_promises():
    plan = agents.point_based(random_pomdp(9, 12, 4, 4, discount=0.95, density=0.3), backups=2000)
    assert not plan.converged
    assert (plan.history.diff(dim=0)[:, 1] >= -1e-12).all()
    check_promises(plan)
    check_mean(plan.simulate(1000), plan.lower, plan.upper)


@pytest.mark.parametrize(("reward", "discount", "value"), [(0, 0.9, 0), (1, 0.9, 10), (-3, 0, -3)])
@pytest.mark.parametrize("size", [1, 3])
def test_a_constant_reward(reward, discount, value, size):
    uniform = np.full((size, size, size), 1 / size)
    plan = agents.point_based(models.POMDP(uniform, uniform, np.full((size, size), reward), discount=discount))
    check_close([plan.lower, plan.upper], value)
    check_close(plan.simulate(3), value, rtol=1e-4)


def test_counted_work_repeats_and_a_spent_clock_still_gives_bounds():
    pomdp = random_pomdp(9, 12, 4, 4, discount=0.95, density=0.3)
    timed = agents.point_based(pomdp, seconds=1e4, backups=300, seed=1)
    assert torch.equal(timed.history, agents.point_based(pomdp, backups=300, seed=1).history)
    assert not torch.equal(timed.history, agents.point_based(pomdp, backups=300, seed=2).history)
    with pytest.warns(dubio.ConvergenceWarning, match="known only to lie from"):
        hurried = agents.point_based(pomdp, seconds=1e-9)
    assert hurried.backups == 0
    assert hurried.lower <= timed.lower < timed.upper <= hurried.upper


def test_stopping_short_of_what_was_asked_warns(monkeypatch):
    monkeypatch.setattr(solver, "DEFAULT_BACKUPS", 50)
    with pytest.warns(dubio.ConvergenceWarning, match="after 50 backups"):
        agents.point_based(TIGER, tolerance=1e-3)
    monkeypatch.setattr(solver, "MAX_BYTES", 5000)
    with pytest.warns(dubio.ConvergenceWarning, match="stopped early"):
        agents.point_based(TIGER, backups=1000)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: agents.point_based(models.POMDP.tiger(discount=1)), "discount below 1.*incremental_pruning"),
        (lambda: agents.point_based("tiger.pomdp"), r"POMDP.read"),
        (lambda: agents.point_based(TIGER, seconds=0), "seconds"),
        (lambda: agents.point_based(TIGER, search="sarsop"), "'hsvi'"),
        (lambda: agents.point_based(TIGER, backups=1).policy(0), "each of 2 states"),
        (lambda: agents.incremental_pruning(TIGER, 0), "horizon"),
        (lambda: agents.BeliefMDP(models.POMDP.tiger(discount=1)), "give max_steps="),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(dubio.InputError, match=message):
        call()


def test_plans_and_policies_save(tmp_path):
    plan, finite = agents.point_based(RockSample().pomdp, backups=300), agents.incremental_pruning(TIGER, 3)
    for name, saved in {"plan": plan, "policy": plan.policy, "finite": finite}.items():
        saved.save(tmp_path / name)
    assert torch.equal(dubio.load(tmp_path / "plan").simulate(20, steps=20), plan.simulate(20, steps=20))
    assert dubio.load(tmp_path / "policy").value(plan.pomdp.start) == plan.policy.value(plan.pomdp.start)
    assert torch.equal(dubio.load(tmp_path / "finite").simulate(20), finite.simulate(20))


@pytest.mark.parametrize(("penalty", "offset"), [(1e9, 0), (1e30, 0), (100, 1e9)])
def test_a_huge_penalty_or_offset_does_not_coarsen_the_solvers(penalty, offset):
    moves, emissions = (torch.cat([table, table[:, :1]], 1) for table in (TIGER.transitions, TIGER.emissions))
    pomdp = models.POMDP(moves, emissions, np.column_stack([TIGER.rewards, [-penalty] * 2]) + offset, 0.95)
    assert abs(agents.incremental_pruning(pomdp, 10).value - offset * (1 - 0.95**10) / 0.05 - 6.693368) < 1e-4
    plan = agents.point_based(pomdp, tolerance=0.1, backups=300)
    assert plan.backups == 300 or plan.upper - plan.lower <= 0.1


def test_too_many_episodes_are_refused():
    with pytest.raises(dubio.InputError, match="limit"):
        agents.point_based(TIGER, backups=1).simulate(10**13)

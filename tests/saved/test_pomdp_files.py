"""POMDP plans and a policy, as format 1 wrote them."""

from pathlib import Path

import numpy as np

import dubio
from dubio import models
from tests.agents.pomdp.problems import check_same
from tests.checks import check_close

FOLDER = Path(__file__).parent / "format-1"


def test_a_plan_keeps_its_problem_bounds_and_policy():
    plan = dubio.load(FOLDER / "pomdp_plan.dubio")
    check_same(plan.pomdp, models.POMDP.tiger())
    assert (plan.lower, plan.upper, plan.backups) == (19.371367510327648, 19.371538956697304, 4622)
    assert [plan.pomdp.actions[plan.policy([left, 1 - left])] for left in (0.85, 0.97)] == ["listen", "open-right"]
    check_close(plan.simulate(3, steps=10), [10.413829097267579, 8.616017791798825, -80.79935838710742])


def test_a_finite_plan_keeps_a_policy_for_each_step():
    plan = dubio.load(FOLDER / "pomdp_finite_plan.dubio")
    check_close(plan.value, 2.3098)
    assert [len(policy.vectors) for policy in plan.policies] == [9, 5, 3]


def test_a_policy_in_blocks_keeps_its_value():
    policy, belief = dubio.load(FOLDER / "belief_policy.dubio"), (np.arange(257) // 16 == 2) / 16
    assert policy(belief) == 1
    check_close(policy.value(belief), 19.82197614825891)

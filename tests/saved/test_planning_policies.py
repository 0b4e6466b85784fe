"""Policies and checkpoints of the model-based agents, as format 1 wrote them."""

from pathlib import Path

import numpy as np

import dubio
from tests.checks import check_close

FOLDER = Path(__file__).parent / "format-1"
SWINGS = [[np.cos(angle), np.sin(angle), v] for angle, v in [(0, 0), (1, -2), (2, 1), (3, 0), (-2, 3), (-2.5, -1)]]


def test_the_first_policies_act_as_they_did():
    policy = dubio.load(FOLDER / "policy_network.dubio")
    check_close([policy(state)[0] for state in SWINGS], [2, 2, 1.7825449705, 1.6948956251, -2, -2], 1e-6)
    assert dubio.load(FOLDER / "policy.dubio")([0.13]) == 20
    assert dubio.load(FOLDER / "policy_discrete.dubio")({"level": [-0.97, 0.11], "mode": 1}) == 7

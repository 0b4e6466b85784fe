"""Logs as they come from a real plant: rounded, out of order, or short of what a model needs."""

import numpy as np
import pytest

import dubio
from dubio.agents.control.protocols import Setup
from dubio.agents.model_based.logs import logged_transitions
from tests.agents.model_based.test_plant_control import KNOWN, Heater, from_log, logged

LOG = logged(Heater(shocks=0.02), 3)
SHUFFLE = np.random.default_rng(0).permutation(150)


def reordered(log, order):
    return {name: column[order] for name, column in log.items() if name != "episode"}


def coarse(log):
    return log | {name: log[name].round(1) for name in ("observations", "next_observations")}


SINGLE = LOG | {"next_observations": LOG["next_observations"].astype(np.float32)}


@pytest.mark.parametrize(
    "log",
    [
        SINGLE,
        reordered(SINGLE, SHUFFLE),
        LOG | {"next_observations": LOG["next_observations"].round(4)},
        reordered(coarse(LOG), np.arange(150)[::-1]),
    ],
)
def test_rounded_and_reordered_rows_are_joined_into_their_episodes(log):
    spaces = dubio.agents.MPC()._spaces(Heater.observation_space, Heater.action_space)
    steps = logged_transitions(log, Setup(*spaces, 1, 0))
    ends = [row for row in range(149) if not np.array_equal(steps[row].next_state, steps[row + 1].state)]
    assert ends == [49, 99]


@pytest.mark.filterwarnings("ignore:.*nothing changes")
@pytest.mark.parametrize(
    ("log", "message"),
    [
        (LOG | {"actions": 0 * LOG["actions"]}, "action never varies"),
        (LOG | {"rewards": 0 * LOG["rewards"]}, "reward never varies"),
        (LOG | {"next_observations": LOG["observations"]}, "shows no dynamics"),
        (LOG | {"actions": np.diff(LOG["observations"])}, "one linear law"),
        (reordered(coarse(LOG), SHUFFLE), "cannot be joined"),
    ],
)
def test_a_log_that_cannot_serve_is_warned_of(log, message):
    with pytest.warns(dubio.ConvergenceWarning, match=message):
        from_log(log, model=dubio.models.LinearRegression())


def test_new_steps_of_a_plant_that_has_changed_are_warned_of():
    policy = from_log(LOG, reward=KNOWN["reward"], history=0)
    with pytest.warns(dubio.ConvergenceWarning, match="disagree with the old"):
        policy.condition(LOG | {"actions": LOG["actions"] / 2})


def test_a_target_that_training_never_moved_is_warned_of_when_it_moves():
    log = LOG | {name: LOG[name] * [1, 0] + [0, 0.7] for name in ("observations", "next_observations")}
    policy = from_log(log | {"rewards": -np.abs(log["next_observations"][:, 0] - 0.7)}, history=0)
    assert policy([0.7, 0.7]) == pytest.approx(0.7, abs=0.1)
    with pytest.warns(dubio.ConvergenceWarning, match="never varied in training"):
        policy([0.7, 0.2])

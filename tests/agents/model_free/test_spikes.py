"""Rare wild readings must not flatten the rest."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import dubio
from dubio import agents
from dubio.agents.model_free.scales import Normaliser
from dubio.core.randomness import numpy_stream
from tests.checks import check_close

LINE = spaces.Box(-np.inf, np.inf, (1,), np.float64)


class Sign(gymnasium.Env):
    """The right action is the sign of a reading, which is now and then replaced by 9999."""

    observation_space, action_space = LINE, spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-1, 1)
        return np.array([9999.0 if self.np_random.random() < 0.005 else self.x]), {}

    def step(self, action):
        return np.zeros(1), float(action == (self.x > 0)), True, False, {}


def after(readings, normaliser=None):
    normaliser = normaliser or Normaliser(LINE)
    for reading in readings:
        normaliser.observe(np.array([reading]))
    return normaliser


@pytest.mark.parametrize("agent", [agents.DQN(), agents.A2C()], ids=lambda agent: agent.kind)
def test_an_agent_learns_the_sign_of_a_reading_that_spikes(agent, tmp_path):
    agents.train(agent, Sign(), 4000).policy.save(tmp_path / "policy.dubio")
    policy = dubio.load(tmp_path / "policy.dubio")
    assert [policy([x]) for x in (-0.9, -0.6, -0.35, 0.35, 0.6, 0.9)] == [0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize("places", [slice(0, 1), slice(900, 901), slice(5, None, 200), slice(3, None, 25)])
@pytest.mark.parametrize("spike", [9999, -3e38])
def test_spikes_leave_the_bulk_its_spread_whenever_they_come(places, spike):
    readings = numpy_stream(0).normal(20, 0.01, 2000)
    readings[places] = spike
    low, high = after(readings)(np.array([[19.99], [20.01]]))[:, 0]
    assert 0.75 < high - low < 1.25
    assert abs(low + high) < 1.5


def test_rare_large_readings_can_still_be_told_apart():
    readings = numpy_stream(0).normal(size=2000)
    readings[::100] = 1000
    assert np.diff(after(readings)(np.array([[3.0], [30], [300], [3000]]))[:, 0]).min() > 0.5


@pytest.mark.parametrize("kind", ["ordinary", "rare flag", "drift"])
def test_other_columns_keep_their_plain_moments(kind):
    steps = np.arange(3000.0)
    readings = {"ordinary": numpy_stream(0).exponential(size=3000), "rare flag": steps % 400 == 7, "drift": steps}[kind]
    check_close(after(readings.astype(float)).tamed_units[:, 0], [readings.mean(), 1 / readings.std()])


def test_a_snapshot_goes_on_exactly():
    readings = numpy_stream(0).standard_cauchy(1500)
    (resumed := Normaliser(LINE)).restore(after(readings[:700]).snapshot())
    assert np.array_equal(after(readings[700:], resumed).tamed_units, after(readings).tamed_units)

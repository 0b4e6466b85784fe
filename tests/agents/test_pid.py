import numpy as np
import pytest
from gymnasium.spaces import Box
from scipy import signal

import dubio
from dubio import InputError, agents


def test_within_its_bounds_it_is_the_textbook_transfer_function():
    readings = np.r_[0, np.random.default_rng(0).normal(size=30)]
    pid = agents.PID(kp=2, ki=0.7, kd=0.3, dt=0.1, setpoint=1.5, bias=4, derivative_filter=0.25, setpoint_weight=0.6)
    derivative = signal.lfilter([1, -1], [0.25 + 0.1, -0.25], readings)  # s / (1 + 0.25 s) by backward differences
    expected = 4 + 2 * (0.6 * 1.5 - readings) + 0.07 * (1.5 - readings).cumsum() - 0.3 * derivative
    for _ in range(2):
        assert [pid(reading).item() for reading in readings] == pytest.approx(expected, abs=1e-5)
        pid.reset()


def test_the_integral_does_not_wind_up_and_actions_stay_in_a_box_of_either_precision():
    pid = agents.PID(kp=0.01, ki=0.02, low=-0.1, high=0.1, setpoint=1)
    held = [pid(0.0) for _ in range(200)][-1]
    assert held == pytest.approx(0.1)
    assert all(held in Box(-0.1, 0.1, dtype=dtype) for dtype in (np.float32, np.float64))
    assert pid(2.0) == pytest.approx(0.09 - 0.02 - 0.01)


def test_a_matrix_of_gains_maps_errors_to_actions():
    pid = agents.PID(kp=[[2, 3]], measured=[1, 0], target=[2, None], setpoint=[0, 5])
    assert pid([1.0, 2.0, 6.0]) == pytest.approx([2 * (6 - 2) + 3 * (5 - 1)])
    assert agents.PID(kp=[2, 3], measured=[0, 1])([1.0, 1.0]) == pytest.approx([-2, -3])


def test_it_controls_the_servo_and_is_the_same_after_saving(tmp_path):
    pid = agents.PID(kp=40, kd=9, dt=0.05, target=1, low=-5, high=5, derivative_filter=0)
    returns = agents.evaluate(pid, "dubio/Servo-v0", 5)
    assert returns.mean() > -15  # doing nothing gives about -54
    agents.train(agents.Fixed(policy=pid), "dubio/Servo-v0", 10).policy.save(tmp_path / "fixed.dubio")
    pid.save(tmp_path / "pid.dubio")
    for name in ("pid", "fixed"):
        assert agents.evaluate(dubio.load(tmp_path / f"{name}.dubio"), "dubio/Servo-v0", 5).equal(returns)


@pytest.mark.parametrize(
    ("settings", "observation", "message"),
    [
        ({"kp": [1, 2]}, 0, "kp has shape"),
        ({"ki": np.nan}, 0, "ki cannot be"),
        ({"low": 1, "high": 0}, 0, "must be below"),
        ({"dt": 0}, 0, "dt cannot be"),
        ({"target": [1, 2]}, 0, "one place for each"),
        ({"target": 3}, [0, 1], "has no numbers at"),
        ({}, [np.nan], "not finite"),
    ],
)
def test_bad_input_is_named(settings, observation, message):
    with pytest.raises(InputError, match=message):
        agents.PID(**{"kp": 1} | settings)(observation)

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from scipy import integrate, optimize, signal

from dubio import InputError
from dubio.agents.plants import PLANTS

NAMES = [plant.__name__ for plant in PLANTS]


def quiet(name):
    plant = gymnasium.make(f"dubio/{name}-v0", noise=0, drift=0).unwrapped
    plant.reset(seed=0)
    plant.state = np.array(plant.rest)
    return plant


def steady_state(plant, action, guess):
    return optimize.fsolve(plant.slope, guess, (action, 0.0))


@pytest.mark.filterwarnings("ignore::UserWarning")  # Gymnasium would rather have no physical units
@pytest.mark.parametrize("name", NAMES)
def test_a_plant_keeps_gymnasiums_contract_and_rests_at_its_operating_point(name):
    check_env(gymnasium.make(f"dubio/{name}-v0").unwrapped, skip_render_check=True)
    plant = quiet(name)
    plant.step(plant.rest_action)
    assert plant.state == pytest.approx(plant.rest, rel=1e-4, abs=1e-4)


@pytest.mark.parametrize("name", NAMES[1:])
def test_steps_agree_with_a_stiff_solver_under_random_actions(name):
    plant, random = quiet(name), np.random.default_rng(0)
    for _ in range(12):
        before = plant.state
        plant.step(random.uniform(plant.low, plant.high))
        u = plant.delayed(plant.actions)
        exact = integrate.solve_ivp(lambda _, x, u=u: plant.slope(x, u, 0.0), (0, plant.dt), before, "LSODA", rtol=1e-9)
        assert plant.state == pytest.approx(exact.y[:, -1], rel=5e-3, abs=5e-4)


def test_the_reactor_has_its_three_published_steady_states_and_survives_ignition():
    plant = quiet("Reactor")
    for published in ([0.877, 324.5], [0.5, 350.0], [0.209, 369.7]):
        assert steady_state(plant, [300.0], published) == pytest.approx(published, rel=2e-3)
    assert np.linalg.eigvals(optimize.approx_fprime(plant.rest, plant.slope, 1e-6, [300.0], 0.0)).real.max() > 2
    steps = [plant.step([330.0]) for _ in range(10)]
    exact = integrate.solve_ivp(lambda _, x: plant.slope(x, [330.0], 0.0), (0, 0.5), plant.rest, "Radau", rtol=1e-8)
    assert exact.y[1].max() > 430
    assert plant.state == pytest.approx(exact.y[:, -1], rel=5e-3)
    assert [step[4]["broken"] for step in steps] == [
        bool(plant.limits(torch.tensor(step[0])[None]) < 0) for step in steps
    ]
    assert steps[-1][4]["broken"]


def test_the_tanks_and_the_car_are_near_their_published_operating_points():
    assert steady_state(quiet("Tanks"), [3.0, 3.0], [10, 10, 1, 1]) == pytest.approx([12.4, 12.7, 1.8, 1.4], abs=0.2)
    assert steady_state(quiet("Cruise"), [0.1687], [25.0]) == pytest.approx([20.0], abs=0.02)


@pytest.mark.parametrize(
    ("action", "channels"),
    [([0.1, 0], [(12.8, 16.7, 1), (6.6, 10.9, 7)]), ([0, 0.1], [(-18.9, 21, 3), (-19.4, 14.4, 3)])],
)
def test_the_columns_step_responses_are_wood_and_berrys(action, channels):
    plant = quiet("Column")
    found = np.array([plant.step(action)[0][:2] for _ in range(30)])
    for readings, (gain, lag, delay) in zip(found.T, channels, strict=True):
        response = 0.1 * signal.step(([gain], [lag, 1]), T=np.arange(31.0 - delay))[1][1:]
        assert readings == pytest.approx(np.r_[np.zeros(delay), response], abs=1e-5)


def test_the_cranes_energy_changes_by_the_work_done_on_its_trolley():
    def energy(x):
        return x[1] ** 2 + ((x[1] + x[3] * np.cos(x[2])) ** 2 + (x[3] * np.sin(x[2])) ** 2) / 2 - 9.8 * np.cos(x[2])

    x, force = np.array([0.3, 0.7, 0.9, -1.2]), 2.0
    power = optimize.approx_fprime(x, energy) @ quiet("Crane").slope(x, [force], 0.0)
    assert power == pytest.approx((force - x[1]) * x[1], abs=1e-5)


def test_the_servo_takes_its_defining_step_and_pays_for_error_and_effort():
    plant = quiet("Servo")
    plant.state = np.array([0.2, 1.0])
    observation, reward, *_ = plant.step([9.0])
    assert observation[0] == pytest.approx(0.2 + 0.05 * (1 + 0.05 * (5 - 0.3)))
    assert reward == pytest.approx(-abs(observation[0] - observation[1]) - 0.025)
    with pytest.raises(InputError, match="does not fit"):
        plant.step([np.nan])

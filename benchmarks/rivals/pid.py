"""A PID tuned on the true plant, with its noise and its disturbance: the better of two searches' results.

Every sensor feeds every input through all three terms. The bias, the derivative's filter and the setpoint's weight are
tuned too. The episodes of the search are not those of the score.
"""

import numpy as np
from scipy.optimize import differential_evolution

from dubio.agents.control.pid import Law
from dubio.agents.plants import EPISODE_STEPS

EPISODES, GENERATIONS, POPULATION = 32, 250, 80
LOST = 100.0  # the most that a step can cost, since bad gains make the equations blow up
SAFE_SHARE = 0.8  # of the distance from the operating point to a limit, which a cautious PID keeps within


class Tuning:
    def __init__(self, plant, cautious):
        self.plant, self.cautious, starts = plant, cautious, []
        for seed in range(EPISODES):
            plant.reset(seed=seed)
            starts.append((plant.state, plant.targets, plant.disturbance))
        self.starts, self.targets, first = (np.array(part).T for part in zip(*starts, strict=True))
        random, self.drift, memory = np.random.default_rng(0), [first], plant.drift_memory
        for shock in random.standard_normal((EPISODE_STEPS, EPISODES)):
            self.drift.append(memory * self.drift[-1] + plant.drift_sd * np.sqrt(1 - memory**2) * shock)
        self.noise = random.standard_normal((EPISODE_STEPS, EPISODES, len(plant.sensors))) * plant.noise_sds
        self.tracks = np.array([sensor.targets is not None for sensor in plant.sensors])
        self.rest = np.array(plant.rest)[plant.measured]
        self.shape = (3, len(plant.inputs), len(plant.sensors))
        # A gain of 1 swings the action over its range for an error as large as the reading's usual range.
        usual = [np.ptp(sensor.targets) if sensor.targets else 100 * sensor.noise for sensor in plant.sensors]
        self.units = np.multiply.outer(
            [1, 0.05 / plant.dt, 3 * plant.dt], np.outer(plant.high - plant.low, 1 / np.array(usual))
        )
        self.size = self.units.size + len(plant.inputs) + 2

    def law(self, points):
        """For points `[..., size]` in [-1, 1]. Gains of either sign are on a scale that is logarithmic away from 0."""
        plant, count = self.plant, self.units.size
        gains = 0.1 * np.sinh(6.5 * points[..., :count]).reshape(*points.shape[:-1], *self.shape) * self.units
        bias = plant.rest_action + points[..., count:-2] * (plant.high - plant.low) / 4
        lag, weight = plant.dt * 3 * (points[..., -2:-1] + 1) ** 2, 1 + points[..., -1:]
        return Law(gains, bias, plant.low, plant.high, plant.dt, lag, weight)

    @np.errstate(all="ignore")
    def costs(self, points):
        """The mean cost of an episode, for each of the points `[size, P]`."""
        plant, law, memory, cases = self.plant, self.law(points.T[:, None]), None, (points.shape[1], EPISODES)
        x, total = [np.broadcast_to(start, cases) for start in self.starts], np.zeros(cases)
        actions = [plant.rest_action] * len(plant.actions)
        setpoints = np.tile(self.rest, (EPISODES, 1))
        setpoints[:, self.tracks] = self.targets.T
        for noise, drift in zip(self.noise, self.drift, strict=False):
            action, memory = law.step(memory, np.stack([x[state] for state in plant.measured], -1) + noise, setpoints)
            actions = [np.moveaxis(action, -1, 0), *actions[:-1]]
            x = plant.smooth_step(x, plant.delayed(actions), drift)
            total += np.fmin(plant.cost(x, actions[0], self.targets), LOST)
            if self.cautious:
                margins = plant.margins([x[state] for state in plant.measured])
                for margin, room in zip(margins, plant.margins(self.rest), strict=True):
                    total += np.fmin(200 * np.maximum(1 - SAFE_SHARE - margin / room, 0), LOST)
        return total.mean(1)


def by_evolution(tuning):
    return differential_evolution(
        tuning.costs,
        [(-1, 1)] * tuning.size,
        strategy="currenttobest1bin",
        init=np.random.default_rng(0).uniform(-0.6, 0.6, (POPULATION, tuning.size)),
        maxiter=GENERATIONS,
        mutation=(0.4, 0.9),
        recombination=0.9,
        tol=3e-4,
        polish=False,
        vectorized=True,
        updating="deferred",
        rng=0,
    ).x


def by_cross_entropy(tuning):
    random, mean, covariance = np.random.default_rng(1), np.zeros(tuning.size), 0.09 * np.eye(tuning.size)
    for _ in range(120):
        points = random.multivariate_normal(mean, covariance, 100).clip(-1, 1)
        elite = points[tuning.costs(points.T).argsort()[:20]]
        mean, covariance = elite.mean(0), 0.8 * covariance + 0.2 * (elite - mean).T @ (elite - mean) / len(elite)
    return mean


def tuned(plant, cautious=False):
    """The arguments of the best `PID` found. A `cautious` one keeps clear of the plant's limits."""
    tuning = Tuning(plant, cautious)
    found = np.stack([by_evolution(tuning), by_cross_entropy(tuning)])
    law, places = tuning.law(found[tuning.costs(found.T).argmin()]), len(plant.sensors) - 1 + tuning.tracks.cumsum()
    return dict(zip(("kp", "ki", "kd"), law.gains.tolist(), strict=True)) | {
        "dt": plant.dt,
        "measured": list(range(len(plant.sensors))),
        "target": [int(place) if tracks else None for place, tracks in zip(places, tuning.tracks, strict=True)],
        "setpoint": tuning.rest.tolist(),
        "low": plant.low.tolist(),
        "high": plant.high.tolist(),
        "bias": law.bias.tolist(),
        "derivative_filter": law.derivative_filter.item(),
        "setpoint_weight": law.setpoint_weight.item(),
    }

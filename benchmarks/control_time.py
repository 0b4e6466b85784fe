"""The time of one action of `MPC`: on each plant, and with a Pyro program as the dynamics.

With the `--resume` file of benchmarks/control.py, it takes the policies that were trained there.
"""

import time

import gymnasium
import numpy as np
import pyro
import pyro.distributions as dist
import torch

import dubio
from benchmarks.control import GROUPS, STEPS, policy_file
from benchmarks.harness import arguments, cases, one_thread, show
from dubio import agents, models


def pendulum(x, y=None):
    gravity, torque = pyro.sample("gravity", dist.LogNormal(2.0, 1.0)), pyro.sample("torque", dist.LogNormal(0.0, 1.0))
    noise = pyro.sample("noise", dist.HalfNormal(0.1))
    cos, sin, speed, action = x.unbind(1)
    following = (speed + 0.05 * (gravity * sin + torque * action)).clamp(-8, 8)
    angle = torch.atan2(sin, cos) + 0.05 * following
    change = torch.stack([angle.cos() - cos, angle.sin() - sin, following - speed], 1)
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(change, noise).to_event(1), obs=y)


def tanks(x, y=None):
    holes = pyro.sample("holes", dist.LogNormal(-2.5, 0.5).expand([4]).to_event(1))
    noise = pyro.sample("noise", dist.HalfNormal(0.1))
    inflow = x[:, 6:] @ torch.tensor([[2.33, 0.0, 0.0, 1.0], [0.0, 2.01, 1.34, 0.0]])

    def slope(_, levels):
        drains = holes * (2 * 981 * levels.clamp(min=0.01)).sqrt()
        from_above = torch.nn.functional.pad(drains[:, 2:], (0, 2))
        return (inflow + from_above - drains) / torch.tensor([28.0, 32.0, 28.0, 32.0])

    change = dubio.odeint(slope, x[:, :4], [0.0, 3.0])[-1] - x[:, :4]
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(torch.nn.functional.pad(change, (0, 2)), noise).to_event(1), obs=y)


def swing(states, actions):
    """Pendulum-v1's own equations, as a plain function."""
    cos, sin, speed = states.unbind(1)
    speed = (speed + 0.05 * (15 * sin + 3 * actions[:, 0])).clamp(-8, 8)
    angle = torch.atan2(sin, cos) + 0.05 * speed
    return torch.stack([angle.cos(), angle.sin(), speed], 1)


def upright(states, actions, next_states):
    return -(torch.atan2(states[:, 1], states[:, 0]) ** 2 + 0.1 * states[:, 2] ** 2 + 0.001 * actions[:, 0] ** 2)


def pumpless(x, y=None):
    """The tanks with the first pump left out, which a residual must make up for."""
    tanks(x * torch.tensor([1.0] * 6 + [0.0, 1.0]), y)


RESIDUAL = models.NeuralNetwork(hidden=(32, 32))
CASES = {name: (agents.MPC(), f"dubio/{name}-v0", STEPS) for group in GROUPS.values() for name in group} | {
    "program": (agents.MPC(model=models.PyroProgram(pendulum)), "Pendulum-v1", 300),
    "ode": (agents.MPC(model=models.PyroProgram(tanks)), "dubio/Tanks-v0", 300),
    "ode-and-residual": (agents.MPC(model=models.PyroProgram(tanks, residual=RESIDUAL)), "dubio/Tanks-v0", 300),
    "wrong-ode-and-residual": (
        agents.MPC(model=models.PyroProgram(pumpless, residual=RESIDUAL)),
        "dubio/Tanks-v0",
        300,
    ),
    "limits": (agents.MPC(limits=gymnasium.make("dubio/Tanks-v0").unwrapped.limits), "dubio/Tanks-v0", 500),
    "functions": (agents.MPC(dynamics=swing, reward=upright), "Pendulum-v1", 10),
}


def timed(policy, name):
    """The milliseconds of each action of one episode, and its return."""
    env, times, total = gymnasium.make(name), [], 0.0
    observation, ended = env.reset(seed=0)[0], False
    policy(observation)  # loads the native code
    policy.reset()
    while not ended:
        began = time.perf_counter()
        action = policy(observation)
        times.append(1000 * (time.perf_counter() - began))
        observation, reward, _, ended, _ = env.step(action)
        total += reward
    return times, total


def main():
    one_thread()
    options, rows = arguments(__doc__, needs_data=False), []
    for name in options.only or cases(CASES):
        (agent, env, steps), path = CASES[name], policy_file(options.resume, name)
        if path and path.exists():
            policy = dubio.load(path, model=agent)
        else:
            policy = agents.train(agent, env, steps).policy
            if path:
                policy.save(path)
        times, total = timed(policy, env)
        rows.append([name, *(f"{each:.1f}" for each in np.percentile(times, [50, 95, 100])), f"{total:.3g}"])
    show(["Case", "Median ms", "95th percentile", "Longest", "Return of that episode"], rows, "control_time:actions")


if __name__ == "__main__":
    main()

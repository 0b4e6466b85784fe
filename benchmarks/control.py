"""`MPC()` after 1,000 steps on the shipped plants, beside a PID that was tuned on each true plant.

`--only` takes the names of plants; "tuning" or "held-out" for those four; and any of the parts "pid", "do-mpc",
"defaults" and "limits". Seeds go round the plants, so the table of an interrupted run is balanced.
The PID's gains are kept in rivals/pid_gains.json. Delete an entry to have it tuned again.
"""

import argparse
import json
import time
import warnings
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np

from benchmarks.harness import Ledger, arguments, cases, one_thread, show, sized
from benchmarks.rivals.oracle import Oracle
from benchmarks.rivals.pid import tuned
from dubio import agents

# The second four were fixed before any agent met them. Never choose a setting by their results.
GROUPS = {
    "tuning": ("Servo", "HeatedRoom", "Reactor", "Tanks"),
    "held-out": ("Column", "BallAndBeam", "Cruise", "Crane"),
}
PARTS = ("pid", "do-mpc", "defaults", "limits")
STEPS, EPISODES, SEEDS = sized(1000, 160), sized(5, 1), cases(range(5))
GAINS = Path(__file__).parent / "rivals" / "pid_gains.json"


class Counted(gymnasium.Wrapper):
    """A plant that keeps whether each step broke a limit."""

    def __init__(self, name):
        super().__init__(gymnasium.make(f"dubio/{name}-v0"))
        self.broken = []

    def step(self, action):
        result = super().step(action)
        self.broken.append(result[4]["broken"])
        return result


def scored(make_policy, name, seed):
    """Every controller meets the same episodes for one seed: their starts, targets, noise and disturbances."""
    env = Counted(name)
    policy, began = make_policy(env.unwrapped), time.process_time()
    cost = -float(agents.evaluate(policy, env, EPISODES, seed).mean())
    return {"cost": cost, "broken": np.mean(env.broken), "action": (time.process_time() - began) / len(env.broken)}


def policy_file(resume, name):
    """Where benchmarks/control_time.py finds a trained policy."""
    return resume and resume.with_name(f"{resume.stem}-{name}.dubio")


def learned(agent, name, seed, keep=None):
    env, began = Counted(name), time.process_time()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        policy = agents.train(agent, env, STEPS, seed).policy
        training = {"seconds": time.process_time() - began, "broken in training": np.mean(env.broken)}
        found = scored(lambda _: policy, name, seed) | training
    if keep:
        policy.save(keep)
    return found | {"warnings": sorted({str(warning.message) for warning in caught})}


def gains(label, tune):
    kept = json.loads(GAINS.read_bytes())
    if label not in kept:
        kept[label] = tune()
        lines = ",\n".join(f" {json.dumps(name)}: {json.dumps(found)}" for name, found in kept.items())
        GAINS.write_text(f"{{\n{lines}\n}}\n")
    return kept[label]


def measure(ledger, part, name, seed, keep):
    plant = Counted(name).unwrapped

    def pid(label, cautious):
        controller = agents.PID(**gains(f"{name}: {label}", partial(tuned, plant, cautious)))
        ledger.get(f"{name}: {label}, seed {seed}", partial(scored, lambda _: controller, name, seed))
        return controller

    if part == "limits":
        if plant.has_limits:
            agent = agents.MPC(limits=plant.limits, initial_policy=pid("cautious PID", True))
            ledger.get(f"{name}: MPC with limits, seed {seed}", partial(learned, agent, name, seed))
        return
    pid("PID", False)
    if part == "defaults":
        ledger.get(f"{name}: MPC, seed {seed}", partial(learned, agents.MPC(), name, seed, keep))
    elif part == "do-mpc":
        ledger.get(f"{name}: do-mpc, seed {seed}", partial(scored, Oracle, name, seed))
    elif plant.has_limits:
        pid("cautious PID", True)


def report(ledger, names, seeds):
    def column(name, label, key="cost", among=None):
        """Over the seeds that `among` has finished, so that the figures of a row are of the same episodes."""
        done = [seed for seed in seeds if ledger.find(f"{name}: {among or label}, seed {seed}")]
        return np.array([run[key] for seed in done if (run := ledger.find(f"{name}: {label}, seed {seed}"))])

    def shown(values, style=".3g", summary=np.median):
        return format(summary(values), style) if len(values) else ""

    rows, known, limited = [], [], []
    for name in names:
        if len(ours := column(name, "MPC")):
            pid, held_out = column(name, "PID", among="MPC"), "Yes" * (name in GROUPS["held-out"])
            ratios = f"{np.median(ours) / np.median(pid):.2f}", ", ".join(f"{each:.2f}" for each in ours / pid)
            rows.append(
                [name, held_out, shown(pid), shown(ours), *ratios, shown(column(name, "MPC", "seconds"), ".0f")]
            )
        if len(limit := column(name, "do-mpc")):
            rivals = (shown(column(name, rival, among="do-mpc")) for rival in ("PID", "MPC"))
            known.append([name, len(limit), *rivals, shown(limit)])
        of_limited = partial(column, name, among="MPC with limits")
        if len(costs := of_limited("MPC with limits")):
            shares = [of_limited("MPC with limits", key) for key in ("broken in training", "broken")]
            shares = [f"{shown(share, '.1%', np.mean)} ({shown(share, '.1%', np.max)})" for share in shares]
            free = shown(column(name, "PID", "broken"), ".1%", np.mean)
            limited.append([name, len(costs), shown(of_limited("cautious PID")), shown(costs), *shares, free])
    headings = ["Plant", "Held out", "PID", "MPC()", "Ratio", "Ratio for each seed", "CPU seconds to train"]
    show(headings, rows, "control:pid")
    show(["Plant", "Seeds", "PID", "MPC()", "do-mpc"], known, "control:known")
    broken = ["Broken in training (worst seed)", "Broken afterwards", "Broken by the best PID"]
    show(["Plant", "Seeds", "Cautious PID", "MPC with limits", *broken], limited, "control:limits")


def main():
    one_thread()
    own = argparse.ArgumentParser(add_help=False)
    own.add_argument("--seeds", type=int, nargs="*", default=SEEDS)
    options = arguments(__doc__, needs_data=False, parents=[own])
    ledger, only = Ledger(options.resume), set(options.only or ())
    everything = [name for group in GROUPS.values() for name in group]
    if unknown := only - {*everything, *GROUPS, *PARTS}:
        raise SystemExit(f"--only does not know {', '.join(sorted(unknown))}")
    names = [name for label, group in GROUPS.items() for name in group if only & {label, name}] or sized(
        everything, ["Reactor"]
    )
    for seed in options.seeds:
        for part in [part for part in PARTS if part in only] or PARTS:
            for name in names:
                measure(ledger, part, name, seed, None if seed else policy_file(options.resume, name))
    report(ledger, names, options.seeds)


if __name__ == "__main__":
    main()

"""`point_based` on the standard POMDPs: its bounds, and what its policy earns in simulation.

DIR/pomdp holds the files named below. Each is solved in a fresh process with an empty cache of compiled code.
"""

import json
import os
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest import mock

import dubio
from benchmarks.harness import Ledger, arguments, cases, in_process, one_thread, show
from dubio import agents, models

# The seconds allowed, and the published value where one is confirmed.
CASES = {
    "Tiger": (5, "19.3711 to 19.3721"),
    "tiger.aaai": (5, "1.933439"),
    "cheese.95": (5, "3.486207"),
    "4x3.95": (5, ""),
    "Hallway": (60, ""),
    "Hallway2": (60, ""),
    "TagAvoid": (60, ""),
}


def solve(path: str, seconds: float, saved: str) -> None:
    pomdp = models.POMDP.read(path)
    began = time.perf_counter()
    plan = agents.point_based(pomdp, seconds=seconds, seed=0)
    print(json.dumps({"seconds": time.perf_counter() - began, "states": len(pomdp.states)}))
    plan.save(saved)


def timed(path: Path, seconds: float, saved: Path) -> dict:
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, DUBIO_CACHE=cache):
        return in_process("benchmarks.pomdps", "solve", path, seconds, saved)[0]


def simulated(saved: Path) -> list:
    plan = dubio.load(saved)
    episodes = 2000 if saved.stem.startswith("Hallway") else 10_000  # their returns vary little
    returns, early = plan.simulate(episodes, seed=1), plan.history[plan.history[:, 0] <= plan.backups / 10][-1, 1]
    earned = f"{returns.mean():.3f} ± {returns.std() / episodes**0.5:.3f}"
    return [*(f"{value:.6f}" for value in (plan.lower, plan.upper, early)), earned, f"{len(plan.policy.actions):,}"]


def main() -> None:
    args = arguments(__doc__)
    one_thread()
    ledger, rows = Ledger(args.resume), []
    with tempfile.TemporaryDirectory() as folder:
        for name in args.only or cases(CASES):
            (seconds, published), path = CASES[name], args.data / "pomdp" / f"{name}.pomdp"
            saved = (args.resume.parent if args.resume else Path(folder)) / f"{name}.dubio"
            found = ledger.get(f"pomdps/{name}/time", partial(timed, path, seconds, saved))
            rest = ledger.get(f"pomdps/{name}/values", partial(simulated, saved))
            rows.append([name, found["states"], f"{found['seconds']:.1f}", published, *rest])
    headings = ["Problem", "States", "Seconds", "Published", "Lower", "Upper", "At a tenth", "Simulated", "Vectors"]
    show(headings, rows, "pomdps:bounds")


if __name__ == "__main__":
    if sys.argv[1:2] == ["solve"]:
        solve(sys.argv[2], float(sys.argv[3]), sys.argv[4])
    else:
        main()

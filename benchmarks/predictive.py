"""4,000 posterior predictive draws of 10,000 rows, beside NumPyro's; and the memory that they take."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

import dubio
from benchmarks.compiling import never_compiled, seconds
from benchmarks.guides.problems import in_numpyro, in_pyro
from benchmarks.harness import Ledger, arguments, best_time, cases, in_process, show, sized

ROWS, COLUMNS, DRAWS = sized(10_000, 200), 5, 4000
LIKELIHOODS = ("normal", "bernoulli", "poisson")


def program(side: SimpleNamespace, likelihood: str) -> Any:
    def model(x: Any, y: Any = None) -> None:
        mean = x @ side.ppl.sample("weights", side.dist.Normal(0.0, 1.0).expand([COLUMNS]).to_event(1))
        choices = {
            "normal": lambda: side.dist.Normal(mean, side.ppl.sample("noise", side.dist.HalfNormal(1.0))),
            "bernoulli": lambda: side.dist.Bernoulli(logits=mean),
            "poisson": lambda: side.dist.Poisson(side.exp(1 + mean / 3)),
        }
        fn = choices[likelihood]()
        with side.ppl.plate("rows", len(x)):
            side.ppl.sample("y", fn, obs=y)

    return model


def megabytes(name: str) -> float:
    return int(Path("/proc/self/status").read_text().split(f"{name}:")[1].split()[0]) / 1024


def measure(peer: str, likelihood: str) -> dict[str, float]:
    x, side = np.random.default_rng(0).normal(size=(ROWS, COLUMNS)), in_pyro()
    trace = dubio.sample(program(side, likelihood), (side.array(x[:50]), side.array(x[:50, 0] > 0)))
    if peer == "dubio":
        run = lambda rows: trace.predictive((side.array(x[:rows]),))  # noqa: E731
    else:
        import jax

        side = in_numpyro()
        draws = {name: side.array(trace[name].flatten(0, 1).numpy()) for name in trace}
        predict = jax.jit(side.ppl.infer.Predictive(program(side, likelihood), draws, parallel=peer == "vectorised"))
        run = lambda rows: jax.block_until_ready(predict(jax.random.key(0), side.array(x[:rows])))  # noqa: E731
    run(20)
    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    with never_compiled():  # NumPyro has no cache on disk either
        before, first = megabytes("VmRSS"), seconds(lambda: run(ROWS))
    return {
        "first": first,
        "memory": megabytes("VmHWM") - before,
        "again": best_time(lambda: run(ROWS)),
    }


def main() -> None:
    ledger, rows = Ledger(arguments(__doc__, needs_data=False).resume), []
    for likelihood in cases(LIKELIHOODS):
        ours, *peers = (
            ledger.get(
                f"predictive/{likelihood}/{peer}", lambda job=(peer, likelihood): in_process(__spec__.name, *job)[0]
            )
            for peer in ("dubio", "vectorised", "sequential")
        )
        best = {key: min(peer[key] for peer in peers) for key in ours}
        times = [f"{ours[key]:.2f} | {best[key]:.2f} | {best[key] / ours[key]:.1f}" for key in ("first", "again")]
        rows.append([likelihood, *times, f"{ours['memory'] / (8 * ROWS * DRAWS / 2**20):.2f}"])
    pairs = [heading for stage in ("first call", "again") for heading in (f"dubio, {stage}, s", "NumPyro, s", "ratio")]
    show(["likelihood", *pairs, "dubio's peak memory over the result"], rows, "predictive:times")


if __name__ == "__main__":
    if sys.argv[-1] in LIKELIHOODS and len(sys.argv) == 3:
        print(json.dumps(measure(*sys.argv[1:])))
    else:
        main()

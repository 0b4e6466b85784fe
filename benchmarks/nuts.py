"""NUTS on thirteen posteriors: accuracy against posteriordb, and effective draws a second beside NumPyro and nutpie."""

from functools import partial
from statistics import geometric_mean, median
from typing import Any

from benchmarks.harness import Ledger, arguments, in_process, show
from benchmarks.posteriors.data import FILES

# The setting that copes with correlations goes first, so that the time limit only cuts off a hopeless one.
SETTINGS = {"dubio": ["default"], "numpyro": ["dense", "diagonal"], "nutpie": ["low_rank", "diagonal"]}
LIMIT = 75  # seconds for one library on one posterior


def best_rate(runs: list[dict[str, Any]]) -> tuple[float, str]:
    """The best setting's median, over seeds, of the smallest bulk ESS per second."""
    settings = {run["setting"] for run in runs}
    return max((median(r["ess"] / r["seconds"] for r in runs if r["setting"] == s), s) for s in settings)


def main() -> None:
    options = arguments(__doc__)
    ledger, rows, ratios = Ledger(options.resume), [], []
    for name in options.only or FILES:
        runs = {}
        for library, settings in SETTINGS.items():
            command = ("benchmarks.posteriors.worker", library, name, options.data, *settings)
            runs[library] = ledger.get(f"{name} {library}", partial(in_process, *command, limit=LIMIT))
        # A peer that gave another posterior would mean that its program here is wrong, not that it is slow.
        assert all(min(run["z"] for run in found) < 5 for found in runs.values()), name
        (ours, _), *peers = (best_rate(found) for found in runs.values())
        ratios.append([ours / rate for rate, _ in peers])
        z, sd_error = (max(run[key] for run in runs["dubio"]) for key in ("z", "sd_error"))
        rates = [f"{ours:,.0f}", *(f"{rate:,.0f} ({setting})" for rate, setting in peers)]
        accuracy = [f"{z:.1f}", f"{sd_error:.1%}"] if z else ["", ""]
        rows.append([name, *rates, *(f"{ratio:.1f}" for ratio in ratios[-1]), *accuracy])
    rows.append(
        ["geometric mean", "", "", "", *(f"{geometric_mean(r):.1f}" for r in zip(*ratios, strict=True)), "", ""]
    )
    show(["posterior", "dubio", "NumPyro", "nutpie", "over NumPyro", "over nutpie", "worst mean", "worst sd"], rows)


if __name__ == "__main__":
    main()

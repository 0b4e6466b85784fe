"""Seconds from a fresh process to the summary, for a program that has not been compiled before, beside NumPyro.

dubio's cache holds only its own sampler, as it does after the first use on a machine.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.harness import Ledger, arguments, cases, show

OPENING = """
import pathlib, sys
from benchmarks.posteriors.data import load
name, data = sys.argv[1], load(pathlib.Path(sys.argv[2]), sys.argv[1])[0]
"""
WITH_DUBIO = """
import dubio
from benchmarks.posteriors import in_pyro
print(dubio.sample(getattr(in_pyro, name), kwargs=data).summary())
"""
WITH_NUMPYRO = """
import numpyro
numpyro.set_host_device_count(4)
numpyro.enable_x64()
import jax
from benchmarks.posteriors import in_numpyro
kernel = numpyro.infer.NUTS(getattr(in_numpyro, name), dense_mass=sys.argv[3] == "dense")
mcmc = numpyro.infer.MCMC(kernel, num_warmup=1000, num_samples=1000, num_chains=4, progress_bar=False)
mcmc.run(jax.random.key(0), **data)
mcmc.print_summary()
"""
CASES = ("eight_schools", "kidiq", "garch", "gauss_mix", "gp_pois_regr", "radon", "wells")


def seconds(script: str, cache: Path, *args: object) -> float:
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"DUBIO_CACHE": str(shutil.copytree(cache, Path(folder) / "cache"))}
        began = time.perf_counter()
        command = [sys.executable, "-c", OPENING + script, *map(str, args)]
        subprocess.run(command, env=environment, capture_output=True, check=True)
        return time.perf_counter() - began


def measure(cache: Path, name: str, data: Path) -> list[float]:
    """The faster of two runs each: for NumPyro, one with each mass matrix."""
    ours = min(seconds(WITH_DUBIO, cache, name, data) for _ in cases(range(2)))
    return [ours, min(seconds(WITH_NUMPYRO, cache, name, data, mass) for mass in cases(("diagonal", "dense")))]


def main() -> None:
    options = arguments(__doc__)
    ledger = Ledger(options.resume)
    with tempfile.TemporaryDirectory() as cache:
        # This program uses the sampler and the library routines, and is not one of the cases.
        command = [sys.executable, "-c", OPENING + WITH_DUBIO, "gp_regr", str(options.data)]
        subprocess.run(command, env=os.environ | {"DUBIO_CACHE": cache}, capture_output=True, check=True)
        times = {
            name: ledger.get(f"cold start, {name}", partial(measure, Path(cache), name, options.data))
            for name in options.only or cases(CASES)
        }
    rows = [[name, f"{ours:.1f}", f"{theirs:.1f}", f"{theirs / ours:.2f}"] for name, (ours, theirs) in times.items()]
    middle = median(theirs / ours for ours, theirs in times.values())
    rows.append(["median", "", "", f"{middle:.2f}"])
    show(["posterior", "dubio, s", "NumPyro, s", "ratio"], rows, "cold_start:times")


if __name__ == "__main__":
    main()

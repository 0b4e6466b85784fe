"""One program under dubio, beside plain Pyro."""

import contextlib
import io
import time
from typing import Any

import torch
from torch import Tensor

from benchmarks.gallery.example import Example
from benchmarks.gallery.oracle import PlainPyro, default_type
from benchmarks.harness import best_time
from dubio import inference
from dubio.core.progress import note

POINTS = 5
# In float32 the difference is plain Pyro's own rounding. That run is there to show any change of meaning.
TOLERANCES = {"float64": 1e-6, "float32": 5e-3}


def _difference(found: Tensor, expected: Tensor) -> float:
    """The largest error, relative to the largest element. Anything that is not finite counts as a disagreement."""
    error = (found - expected).abs().max() / (1 + expected.abs().max())
    return float(error.nan_to_num(torch.inf))


def compare(example: Example, *, timed: bool = True, seed: int = 0) -> dict[str, Any]:
    """Whether it compiled, and the worst difference in the density, its gradient or a site at a few random points."""
    with torch.random.fork_rng(), default_type(torch.float32), contextlib.redirect_stderr(io.StringIO()) as notes:
        torch.manual_seed(seed)
        note.cache_clear()  # or a reason that an earlier program gave would not be repeated
        args = example.data()
        oracles = {name: PlainPyro(example.program, args, getattr(torch, name)) for name in TOLERANCES}
        began = time.perf_counter()
        density = inference.log_density(example.program, args)
        result: dict[str, Any] = {"set-up": time.perf_counter() - began, "size": density.size}
        points = 2 * torch.rand(POINTS, density.size).double() - 1
        for name, oracle in oracles.items():
            pairs = []
            for point in points:
                sites = density.constrain(point)
                pairs += zip(density(point), oracle(point), strict=True)
                pairs += zip(sites.values(), oracle.sites(point, sites).values(), strict=True)
            result[name] = max(_difference(*pair) for pair in pairs)
        if timed:
            result["dubio"] = best_time(lambda: density(points[0]), 0.1)
            result["Pyro"] = best_time(lambda: oracles["float32"](points[0]), 0.1)
    agrees = all(result[name] <= tolerance for name, tolerance in TOLERANCES.items())
    reason = "; ".join(line.partition("because ")[2] for line in notes.getvalue().splitlines() if "because " in line)
    return result | {"compiled": density.compiled and not reason, "reason": reason, "agrees": agrees}

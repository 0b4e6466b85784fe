"""Each posterior's data, as the arguments that every library's program takes."""

import json
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.posteriors.simulated import SIMULATORS, Data


def _lagged(d: Data) -> Data:
    return {"x": np.stack([d["y"][d["K"] - lag : -lag] for lag in range(1, d["K"] + 1)], 1), "y": d["y"][d["K"] :]}


def _wells(d: Data) -> Data:
    return {"x": np.stack([d[name] for name in ("arsenic", "dist", "assoc", "educ")], 1), "y": d["switched"]}


FILES: dict[str, tuple[str, Callable[[Data], Data]]] = {
    "eight_schools": ("eight_schools-eight_schools_noncentered", lambda d: {"sigma": d["sigma"], "y": d["y"]}),
    "kidiq": ("kidiq-kidscore_momiq", lambda d: {"x": d["mom_iq"], "y": d["kid_score"]}),
    "earnings": ("earnings-logearn_height", lambda d: {"x": d["height"], "y": np.log(d["earn"])}),
    "diamonds": ("diamonds-diamonds", lambda d: {"x": d["X"][:, 1:] - d["X"][:, 1:].mean(0), "y": d["Y"]}),
    "kilpisjarvi": (
        "kilpisjarvi_mod-kilpisjarvi",
        lambda d: {name: d[name] for name in ("x", "y", "pmualpha", "psalpha", "pmubeta", "psbeta")},
    ),
    "blr": ("sblrc-blr", lambda d: {"x": d["X"], "y": d["y"]}),
    "ark": ("arK-arK", _lagged),
    "garch": ("garch-garch11", lambda d: {"y": d["y"], "sigma1": d["sigma1"]}),
    "gauss_mix": ("low_dim_gauss_mix-low_dim_gauss_mix", lambda d: {"y": d["y"]}),
    "gp_regr": ("gp_pois_regr-gp_regr", lambda d: {"x": d["x"], "y": d["y"]}),
    "gp_pois_regr": ("gp_pois_regr-gp_pois_regr", lambda d: {"x": d["x"], "k": d["k"]}),
    "hmm_drive_0": ("bball_drive_event_0-hmm_drive_0", lambda d: {name: d[name] for name in ("u", "v", "alpha")}),
    "lotka_volterra": (
        "hudson_lynx_hare-lotka_volterra",
        lambda d: {"times": np.append(0.0, d["ts"]), "y": np.vstack([d["y_init"], d["y"]])},
    ),
    "radon": (
        "radon_mn",
        lambda d: {"county": d["county_idx"].astype(int) - 1, "floor": d["floor_measure"], "y": d["log_radon"]},
    ),
    "wells": ("wells", _wells),
}
REFERENCES = tuple(name for name in FILES if name not in ("radon", "wells"))
POSTERIORS = (*FILES, *SIMULATORS)

# From their default starts the peers' chains can stick in a minor mode, which would be counted as slowness. So they are
# given the rough values that an expert would give them. dubio is given none.
STARTS: dict[str, Data] = {
    "gauss_mix": {"mu": np.array([-2.0, 2.0]), "sigma": np.ones(2)},
    "hmm_drive_0": {"phi": np.array([2.0, 6.0]), "lam": np.array([0.03, 0.08])},
    "lotka_volterra": {
        "theta": np.array([0.6, 0.03, 0.8, 0.03]),
        "z_init": np.array([30.0, 5.0]),
        "sigma": np.full(2, 0.4),
    },
    "mixture": {"weights": np.ones(3) / 3, "mu": np.array([-3.0, 0.0, 3.0]), "sigma": np.ones(3)},
    "hmm": {"mu": np.array([-2.0, 0.0, 2.0]), "sigma": np.array(1.0)},
}


def capture_summaries(y: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Each animal's known survivals `[animals, occasions - 1]`, its recaptures and misses, and its last capture."""
    first, last = y.argmax(1), y.shape[1] - 1 - y[:, ::-1].argmax(1)
    intervals = np.arange(y.shape[1] - 1)
    survived = ((first[:, None] <= intervals) & (intervals < last[:, None])).astype(float)
    caught = y.sum(1) - 1
    return survived, caught, survived.sum(1) - caught, last


def load(folder: Path, name: str) -> tuple[Data, Data]:
    """The program's keyword arguments, and the reference summaries under our 0-based labels, if there are any."""
    if name in SIMULATORS:
        return SIMULATORS[name](np.random.default_rng(0)), {}
    file, prepare = FILES[name]
    contents = json.loads((folder / "posteriordb" / f"{file}.json").read_text(encoding="utf-8"))
    data = {
        key: np.array(value, float) if isinstance(value, list) else value for key, value in contents["data"].items()
    }
    reference = {}
    for label, summary in contents.get("reference", {}).items():
        site, _, index = label.rstrip("]").partition("[")
        site = "lam" if site == "lambda" else site  # a keyword in Python
        reference[f"{site}[{int(index) - 1}]" if index else site] = summary
    return prepare(data), reference

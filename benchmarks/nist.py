"""Correct digits of NIST's certified regression coefficients, beside NumPy, SciPy and statsmodels."""

import json
import math
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.linalg
import statsmodels.api as sm

import dubio
from benchmarks.harness import arguments, show
from dubio import models


def digits(found: np.ndarray, certified: np.ndarray) -> float:
    """The log relative error of the worst coefficient. NIST gives 15 digits."""
    return float(np.clip(-np.log10(np.abs(np.asarray(found) / certified - 1).max() + 1e-300), 0, 15))


def measure(folder: Path, name: str, coefficients: dict[str, dict[str, float]]) -> dict[str, float | None]:
    table = pd.read_csv(folder / f"{name}.csv").astype(float)
    x, y, intercept = table.drop(columns="y").to_numpy(), table["y"].to_numpy(), "B0" in coefficients
    degree = len(coefficients) - intercept if x.shape[1] == 1 else None
    columns = x ** np.arange(1, degree + 1) if degree else x
    design = np.c_[np.ones(len(y)), columns] if intercept else columns
    certified = np.array([entry["estimate"] for entry in coefficients.values()])

    def ours(inputs: np.ndarray, features: models.PolynomialFeatures | None = None) -> float:
        model = models.LinearRegression(prior_variance=math.inf, intercept=intercept, features=features)
        return digits(dubio.fit(model, inputs, y).weights.mean.numpy(), certified)

    drivers = ("gelsd", "gelsy", "gelss")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {
            "dubio": ours(columns),
            "NumPy": max(digits(np.linalg.lstsq(design, y, rcond)[0], certified) for rcond in (None, -1)),
            "SciPy": max(digits(scipy.linalg.lstsq(design, y, lapack_driver=d)[0], certified) for d in drivers),
            "statsmodels": max(digits(sm.OLS(y, design).fit(method).params, certified) for method in ("pinv", "qr")),
            "dubio, from x": ours(x, models.PolynomialFeatures(degree=degree)) if degree else None,
        }


def main() -> None:
    options = arguments(__doc__)
    folder, rows = options.data / "nist", []
    for name, entry in json.loads((folder / "certified.json").read_text()).items():
        if name in (options.only or [name]):
            found = measure(folder, name, entry["coefficients"])
            ours, *peers, from_x = found.values()
            figures = [f"{value:.1f}" for value in (ours, *peers)]
            rows.append([name, *figures, f"{ours - max(peers):+.1f}", "" if from_x is None else f"{from_x:.1f}"])
    show(["set", "dubio", "NumPy", "SciPy", "statsmodels", "over the best peer", "dubio, from x"], rows, "nist:digits")


if __name__ == "__main__":
    main()

"""Auto, and each network method alone, on the standard UCI regression splits. `--only auto` or `methods` runs one."""

import json
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import dubio
from benchmarks.harness import Ledger, arguments, cases, one_thread, show, sized
from dubio import inference, models

# The number of splits, then the published log likelihoods: tuned MC dropout's, and the best found in print.
SETS = {
    "concrete": (20, -2.93, -2.83),
    "energy": (20, -1.21, -0.53),
    "wine-quality-red": (20, -0.93, -0.89),
    "yacht": (20, -1.25, -0.16),
    "power-plant": (5, -2.80, -2.60),
    "protein": (3, -2.87, -2.63),
}
NETWORK, SMALL = models.NeuralNetwork(), models.NeuralNetwork(hidden=(8,))
METHODS = {
    "MAP": (NETWORK, inference.MAP()),
    "Laplace, last layer": (NETWORK, inference.Laplace()),
    "Laplace, diagonal": (NETWORK, inference.Laplace(structure="diagonal")),
    "SVI": (NETWORK, inference.SVI()),
    "SWAG": (NETWORK, inference.SWAG()),
    "Dropout": (NETWORK, inference.Dropout()),
    "SGLD": (NETWORK, inference.SGLD()),
    "Ensemble": (NETWORK, inference.Ensemble()),
    "Ensemble, bootstrap": (NETWORK, inference.Ensemble(bootstrap=True)),
    "Ensemble, heteroscedastic": (models.NeuralNetwork(heteroscedastic=True), inference.Ensemble()),
    "NUTS, 8 units": (SMALL, inference.NUTS(chains=2, warmup=200, draws=200, max_tree_depth=7)),
    "MALA, 8 units": (SMALL, inference.MALA(chains=2, warmup=1000, draws=1000)),
}
METHOD_SETS, METHOD_SPLITS = ("concrete", "energy", "wine-quality-red", "yacht"), 2


def measure(folder: Path, name: str, split: int, model: object, method: object, repeats: bool = True) -> dict:
    table = pd.read_csv(folder / "uci" / f"{name}.csv")
    tested = table.index.isin(json.loads((folder / "uci" / f"{name}.splits.json").read_bytes())["test"][split])
    kept = repeats | ~table.duplicated().to_numpy()
    train, test = table[kept & ~tested].to_numpy(), table[kept & tested].to_numpy()
    train = train[: sized(None, 100)]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        began = time.process_time()
        posterior = dubio.fit(model, train[:, :-1], train[:, -1], method, seed=split)
        seconds = time.process_time() - began
    predictive, y = posterior.predict(test[:, :-1]), test[:, -1]
    low, high = (end.numpy() for end in predictive.interval(0.9))
    return {
        "log likelihood": float(predictive.log_prob(y).mean()),
        "rmse": float(np.sqrt(np.mean((predictive.mean.numpy() - y) ** 2))),
        "coverage": float(np.mean((low <= y) & (y <= high))),
        "seconds": seconds,
        "warned": any(issubclass(warning.category, dubio.ConvergenceWarning) for warning in caught),
        # For whole-number scores. A probability cannot be inflated by a spike, as a density can.
        "rounded": float((predictive.cdf(y + 0.5) - predictive.cdf(y - 0.5)).clamp_min(1e-300).log().mean()),
        "density": float(predictive.log_prob(y).max().exp()),
    } | {key: float(value) for key, value in posterior.hyperparameters.items()}


def with_error(values: pd.Series, digits: int = 2) -> str:
    return f"{values.mean():.{digits}f} ± {values.sem():.{digits}f}"


def main() -> None:
    options = arguments(__doc__)
    one_thread()
    ledger = Ledger(options.resume)

    def runs(label: str, name: str, splits: int, *rest: object) -> pd.DataFrame:
        each = (partial(measure, options.data, name, split, *rest) for split in cases(range(splits)))
        return pd.DataFrame([ledger.get(f"{label}, {name}, {split}", run) for split, run in enumerate(each)])

    def summary(found: pd.DataFrame) -> list[str]:
        figures = with_error(found["log likelihood"], 3), with_error(found.rmse), with_error(100 * found.coverage, 1)
        return [*figures, f"{found.seconds.mean():.1f}"]

    headings = ["log likelihood", "RMSE", "90% coverage", "seconds"]
    if "auto" in (options.only or ["auto"]):
        found = {name: runs("Auto", name, splits, models.Auto(), None) for name, (splits, *_) in SETS.items()}
        rows = [
            [name, len(table), *summary(table), *map("{:.2f}".format, SETS[name][1:])] for name, table in found.items()
        ]
        show(["set", "splits", *headings, "MC dropout", "best in print"], rows, "uci:auto")
        shares = [key for key in found["yacht"] if key.startswith("weight_") or key in ("transformed", "warned")]
        rows = [[name, *table[shares].mean().round(2)] for name, table in found.items()]
        show(["set", *(key.removeprefix("weight_").replace("_", " ") for key in shares)], rows, "uci:weights")
        for name in ("wine-quality-red", "protein"):
            for label, pair in (("Auto", (models.Auto(), None)), ("Dropout", METHODS["Dropout"])):
                found[f"{name} without repeats, {label}"] = runs(
                    f"{label}, no repeats", name, SETS[name][0], *pair, False
                )
        rows = [[name, *summary(table)] for name, table in found.items() if "without" in name]
        show(["set", *headings], rows, "uci:without_repeats")
        wines = {name: table for name, table in found.items() if name.startswith("wine")}
        rows = [[name, with_error(table.rounded, 3), f"{table.density.max():.2f}"] for name, table in wines.items()]
        show(["set", "log probability of the whole number", "highest density"], rows, "uci:wine")
    if "methods" in (options.only or ["methods"]):
        rows = []
        for label, pair in cases(METHODS.items()):
            each = [runs(label, name, METHOD_SPLITS, *pair) for name in METHOD_SETS]
            pooled = pd.concat(each)
            overall = f"{100 * pooled.coverage.mean():.0f}", f"{pooled.seconds.mean():.1f}", pooled.warned.sum()
            rows.append([label, *(with_error(table["log likelihood"]) for table in each), *overall])
        show(["method", *METHOD_SETS, "90% coverage", "seconds", "warned"], rows, "uci:methods")


if __name__ == "__main__":
    main()

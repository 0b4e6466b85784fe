"""Whether each program of the gallery compiles and agrees with plain Pyro, and the time of a gradient in both."""

from functools import partial

from benchmarks.gallery import EXAMPLES
from benchmarks.gallery.comparison import TOLERANCES, compare
from benchmarks.harness import Ledger, arguments, cases, show

THEMES = {
    "regression": ("Regression", "Ordinal, horseshoe, zero-inflated, splines, imputation"),
    "hierarchical": ("Hierarchical", "Varying slopes, item response, ICAR and CAR, Neal's funnel"),
    "survival": ("Survival", "Censoring, truncation, Cox, Hawkes"),
    "mixtures": ("Mixtures", "Stick-breaking, LDA, Dawid-Skene, change points"),
    "markov": ("Markov", "Masked, factorial and second-order chains, `DiscreteHMM`"),
    "ecology": ("Ecology", "Capture-recapture, occupancy, N-mixtures"),
    "time series": ("Time series", "ARMA, GARCH, Holt-Winters, volatility, Kalman filters"),
    "gaussian processes": ("Gaussian processes", "Exact, latent, Hilbert space, `pyro.contrib.gp`"),
    "multivariate": ("Multivariate", "Factor analysis, copulas, angles and directions"),
    "networks": ("Networks", "`PyroModule`, convolutions, recurrent cells, attention"),
    "dynamics": ("Dynamics", "SIR, pharmacokinetics, stiff reactions"),
    "control flow": ("Control flow", "`if`, `while`, `max()` and masks on parameters"),
}
PRECISIONS = {
    "float64": ("float64, on widened data", "The arithmetic"),
    "float32": ("float32, as its user would run it", "That float64 changes no meaning"),
}


def main() -> None:
    options = arguments(__doc__, needs_data=False)
    ledger, chosen = Ledger(options.resume), options.only or cases(EXAMPLES)
    results = {name: ledger.get(f"gallery {name}", partial(compare, EXAMPLES[name])) for name in chosen}
    rows = [
        [
            name,
            found["size"],
            "yes" if found["compiled"] else f"no: {found['reason']}",
            "yes" if found["agrees"] else "NO",
            *(f"{found[precision]:.0e}" for precision in TOLERANCES),
            f"{found['set-up']:.2f}",
            *(f"{found[runner] * 1e6:,.0f}" for runner in ("dubio", "Pyro")),
        ]
        for name, found in results.items()
    ]
    show(["program", "size", "compiled", "agrees", *TOLERANCES, "set-up, s", "dubio, µs", "Pyro, µs"], rows)

    themes: dict[str, list[dict]] = {theme: [] for theme in THEMES}
    for name, found in results.items():
        themes[EXAMPLES[name].theme].append(found)
    rows = [
        [*THEMES[theme], len(group), *(sum(found[outcome] for found in group) for outcome in ("compiled", "agrees"))]
        for theme, group in themes.items()
    ]
    show(["Theme", "Among them", "Programs", "Compile", "Agree"], rows, "gallery:themes")
    rows = [
        [*PRECISIONS[precision], f"{allowed:.0e}", f"{max(found[precision] for found in results.values()):.0e}"]
        for precision, allowed in TOLERANCES.items()
    ]
    show(["Plain Pyro runs in", "Which checks", "Allowed", "Largest found"], rows, "gallery:differences")


if __name__ == "__main__":
    main()

"""Whether each program of the gallery compiles and agrees with plain Pyro, and the time of a gradient in both."""

from functools import partial
from statistics import median

from benchmarks.gallery import EXAMPLES
from benchmarks.gallery.comparison import TOLERANCES, compare
from benchmarks.harness import Ledger, arguments, show


def main() -> None:
    options = arguments(__doc__, needs_data=False)
    ledger, chosen = Ledger(options.resume), options.only or EXAMPLES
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

    themes: dict[str, list[dict]] = {}
    for name, found in results.items():
        themes.setdefault(EXAMPLES[name].theme, []).append(found)
    rows = [
        [
            theme,
            len(group),
            *(sum(found[outcome] for found in group) for outcome in ("compiled", "agrees")),
            f"{median(found['set-up'] for found in group):.2f}",
            f"{median(found['Pyro'] / found['dubio'] for found in group):,.0f}",
        ]
        for theme, group in (themes | {"all": list(results.values())}).items()
    ]
    show(["theme", "programs", "compiled", "agree", "median set-up, s", "median speed over Pyro"], rows)


if __name__ == "__main__":
    main()

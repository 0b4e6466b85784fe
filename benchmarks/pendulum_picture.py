"""The picture of MPC and SAC learning Pendulum-v1."""

import numpy as np
from matplotlib.figure import Figure

from benchmarks.harness import show

INK, FAINT, OURS, THEIRS = "#1f2933", "#7b8794", "#0b6fc2", "#d9730d"
SOLVED = -200


def draw(ours, theirs, path):
    """Each curve maps a number of steps to the returns of some episodes, and there is one curve for each seed."""
    figure = Figure(figsize=(8, 4), dpi=150, layout="constrained")
    axes = figure.subplots()
    for curves, colour, name in ((theirs, THEIRS, "Stable-Baselines3 SAC"), (ours, OURS, "dubio MPC")):
        steps = np.array([int(step) for step in curves[0]])
        means = np.array([[np.mean(returns) for returns in curve.values()] for curve in curves])
        median = np.median(means, 0)
        show([name, *steps], [["median", *median.round().astype(int)]])
        axes.fill_between(steps, means.min(0), means.max(0), color=colour, alpha=0.14, linewidth=0)
        axes.plot(steps, median, "o-", color=colour, linewidth=2.5, markersize=6, markeredgecolor="white")
        axes.text(steps[-1] + 80, -60, name, color=colour, fontsize=12, fontweight="bold", ha="right")
    axes.axhline(SOLVED, color=FAINT, linewidth=0.8, linestyle=(0, (4, 4)), zorder=0)
    axes.text(1700, SOLVED - 25, "swings up and balances", color=FAINT, fontsize=9, ha="center", va="top")
    axes.set_title("Learning to swing up a pendulum", loc="left", color=INK, fontsize=14, fontweight="bold", pad=20)
    caption = f"Pendulum-v1, dynamics and reward unknown. Median and range of {len(ours)} seeds, on fresh episodes."
    axes.text(0, 1.02, caption, transform=axes.transAxes, color=FAINT, fontsize=9)
    axes.set(xlim=(0, None), ylim=(-1850, 90), yticks=range(-1600, 0, 400))
    axes.set_xlabel("steps in the environment", color=INK)
    axes.set_ylabel("return", color=INK)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.tick_params(colors=FAINT, length=0)
    axes.grid(axis="y", color="#e9edf1", linewidth=0.8)
    axes.set_axisbelow(True)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.spines["bottom"].set_color(FAINT)
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path)

"""Self-contained HTML pages. A template extends "page.html.j2" and fills its blocks `title` and `body`."""

import base64
import io
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from dubio.experiments.reports.summaries import MAX_LABEL_LENGTH

_STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "axes.prop_cycle": cycler(
        color=["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#444444", "#8C6D31"]
    ),
    "legend.frameon": False,
    "svg.fonttype": "none",  # the browser draws the text, and has the letters of every script
    "svg.hashsalt": "dubio",
}


def svg_image(draw: Callable[[Figure], Any], size: tuple[float, float] = (9, 3.6)) -> str:
    """The `src` of an image of what `draw(figure)` plots. `size` is in inches.

    Users' names go through `summaries.as_text` before they become labels.
    """
    buffer = io.BytesIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure = Figure(figsize=size, layout="constrained")
        draw(figure)
        _move_wide_legends_below(figure)
        figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _move_wide_legends_below(figure: Figure) -> None:
    """One that would hide the curves becomes the figure's own."""
    entries: dict[str, Any] = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        if (legend := axes.get_legend()) and (len(labels) > 5 or max(map(len, labels), default=0) > MAX_LABEL_LENGTH):
            entries |= dict(zip(labels, handles, strict=True))
            legend.remove()
    if entries:
        columns = max(1, min(4, 110 // (8 + max(map(len, entries)))))
        figure.set_figheight(figure.get_figheight() + 0.2 * -(-len(entries) // columns))
        figure.legend(entries.values(), entries, loc="outside lower center", ncols=columns, fontsize="small")


def render(template: str, **values: Any) -> str:
    """The page that `template`, a file in templates/, makes of `values`. All of them are escaped."""
    loader = jinja2.FileSystemLoader(Path(__file__).parent / "templates")
    pages = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    return pages.get_template(template).render(**values)

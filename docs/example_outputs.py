"""Runs a page's Python examples as one script, and puts what each prints and plots beneath it in the site."""

import base64
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

EXAMPLE = re.compile(r"^```python\n(.*?)^```$", re.DOTALL | re.MULTILINE)
_SEPARATOR = "\f"
_PREAMBLE = f"""
def _finish(number):
    from matplotlib import pyplot

    for figure in pyplot.get_fignums():
        pyplot.figure(figure).savefig(f"figure-{{number}}-{{figure}}.png", dpi=110, bbox_inches="tight")
    pyplot.close("all")
    print(end={_SEPARATOR!r})

__import__("pyro").set_rng_seed(0)
"""


class Output(NamedTuple):
    text: str
    pictures: list[bytes]

    def as_markdown(self) -> str:
        text = [f"```{{.text .output}}\n{self.text.rstrip()}\n```"] if self.text.strip() else []
        sources = (base64.b64encode(picture).decode() for picture in self.pictures)
        pictures = [f'<img alt="The plot that this code draws" src="data:image/png;base64,{each}">' for each in sources]
        return "".join(f"\n\n{part}" for part in (*text, *pictures))


def run(examples: Sequence[str]) -> tuple[list[Output], str]:
    """Each example's output, and all that was written to standard error."""
    script = _PREAMBLE + "".join(f"{code}\n_finish({number})\n" for number, code in enumerate(examples))
    environment = os.environ | {"MPLBACKEND": "agg", "PYTHONUTF8": "1", "COLUMNS": "110"}
    with tempfile.TemporaryDirectory() as folder:
        finished = subprocess.run(
            [sys.executable, "-c", script], cwd=folder, env=environment, capture_output=True, encoding="utf-8"
        )
        if finished.returncode:
            raise RuntimeError(f"example {finished.stdout.count(_SEPARATOR) + 1} failed:\n{finished.stderr}")
        outputs = [
            Output(text, [path.read_bytes() for path in sorted(Path(folder).glob(f"figure-{number}-*.png"))])
            for number, text in enumerate(finished.stdout.split(_SEPARATOR)[:-1])
        ]
    return outputs, finished.stderr


def with_outputs(markdown: str) -> str:
    if not (examples := EXAMPLE.findall(markdown)):
        return markdown
    outputs = iter(run(examples)[0])
    return EXAMPLE.sub(lambda example: example[0] + next(outputs).as_markdown(), markdown)


def on_page_markdown(markdown: str, *, page, config, **_) -> str:
    if not config.extra["run_examples"]:
        return markdown
    print(f"running the examples of {page.file.src_uri}", file=sys.stderr)
    return with_outputs(markdown)

"""Runs a page's Python examples as one script, and puts what each prints and plots beneath it in the site."""

import atexit
import base64
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

EXAMPLE = re.compile(r"^```python\n(.*?)^```$", re.DOTALL | re.MULTILINE)
_SEPARATOR = "\f"
# One thread, because a pool of them does not survive a fork, and spins when the tests keep the other cores busy.
_THREADS = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
_SETTINGS = {"MPLBACKEND": "agg", "PYTHONUTF8": "1", "COLUMNS": "110", **_THREADS}
_PREAMBLE = f"""
def _finish(number):
    from matplotlib import pyplot

    for figure in pyplot.get_fignums():
        pyplot.figure(figure).savefig(f"figure-{{number}}-{{figure}}.png", dpi=110, bbox_inches="tight")
    pyplot.close("all")
    print(end={_SEPARATOR!r})

__import__("pyro").set_rng_seed(0)
__import__("matplotlib").rcParams["figure.figsize"] = 7, 3.2
"""


class Output(NamedTuple):
    text: str
    pictures: list[bytes]

    def as_markdown(self) -> str:
        text = [f"```{{.text .output}}\n{self.text.rstrip()}\n```"] if self.text.strip() else []
        sources = (base64.b64encode(picture).decode() for picture in self.pictures)
        pictures = [f'<img alt="The plot that this code draws" src="data:image/png;base64,{each}">' for each in sources]
        return "".join(f"\n\n{part}" for part in (*text, *pictures))


@cache
def _server() -> subprocess.Popen[str]:
    command = [sys.executable, Path(__file__).resolve().with_name("example_server.py")]
    server = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | _SETTINGS, encoding="utf-8"
    )
    atexit.register(server.communicate, "\n")
    return server


def _exit_status(folder: Path) -> int:
    """Runs the folder's `examples.py`, and leaves what it wrote in the files `stdout` and `stderr`."""
    if sys.platform == "linux":  # elsewhere a fork is absent or unsafe
        print(folder, file=_server().stdin, flush=True)
        return int(_server().stdout.readline())
    with (folder / "stdout").open("w") as out, (folder / "stderr").open("w") as errors:
        command = [sys.executable, "examples.py"]
        return subprocess.call(command, cwd=folder, env=os.environ | _SETTINGS, stdout=out, stderr=errors)


def run(examples: Sequence[str]) -> tuple[list[Output], str]:
    """Each example's output, and all that was written to standard error."""
    script = _PREAMBLE + "".join(f"{code}\n_finish({number})\n" for number, code in enumerate(examples))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "examples.py").write_text(script, "utf-8")
        status = _exit_status(folder)
        printed, messages = ((folder / stream).read_text("utf-8") for stream in ("stdout", "stderr"))
        if status:
            raise RuntimeError(f"example {printed.count(_SEPARATOR) + 1} failed:\n{messages}")
        outputs = [
            Output(text, [path.read_bytes() for path in sorted(folder.glob(f"figure-{number}-*.png"))])
            for number, text in enumerate(printed.split(_SEPARATOR)[:-1])
        ]
    return outputs, messages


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

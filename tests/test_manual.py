import re
import runpy
from functools import cache
from pathlib import Path

import pytest

import dubio
from dubio import estimators
from dubio.experiments.commands.catalogue import pairs_table
from dubio.experiments.config.parsing import parse_config
from tests.checks import python

ROOT = Path(__file__).parent.parent
PACKAGES = [dubio, dubio.models, dubio.models.kernels, dubio.inference, dubio.agents, dubio.experiments, estimators]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
HOOK = runpy.run_path(ROOT / "docs/example_outputs.py")
EXAMPLES = {page: found for page in PAGES if (found := HOOK["EXAMPLE"].findall(page.read_text("utf-8")))}
# Other libraries' names, and those that the code puts together from parts.
NOT_IN_THE_CODE = re.compile(
    r"greenlet|jobqueue|scheduler_address|embedding_bag|from_predictions|bernoulli_logit_glm|hmm_marginal|var_name"
    r"|[A-Z]+|(weight|forecast)_\w+"
)


def test_every_link_in_the_manual_leads_to_a_file():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\(([\w./-]+\.md)", page.read_text("utf-8"))]
    assert len(links) > 30
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


def test_every_test_file_that_the_index_of_methods_names_exists():
    named = re.findall(r"`([\w/]*test_\w+\.py)`", (ROOT / "docs/methods.md").read_text("utf-8"))
    assert len(named) > 50
    assert {name for name in named if not (ROOT / "tests" / name).exists()} == set()


def test_the_manual_builds_with_every_public_name_and_fetches_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("RUN_EXAMPLES", "false")  # each page's are run below
    finished = python("-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path, cwd=ROOT)
    assert finished.returncode == 0, finished.stderr
    site = "".join(page.read_text("utf-8") for page in tmp_path.rglob("*.html"))
    assert "<math" in site
    assert re.findall(r'class="arithmatex"|<(?:script|link|img)[^>]*="(?:https?:)?//[^"]*', site) == []
    anchors = set(re.findall(r'id="([\w.]+)"', site))
    names = {f"{package.__name__}.{name}" for package in PACKAGES for name in package.__all__}
    assert names - anchors == set()


def test_the_manuals_table_of_pairs_is_the_codes():
    assert pairs_table() in (ROOT / "docs/models.md").read_text("utf-8"), f"paste this in:\n{pairs_table()}"


def test_the_configs_in_the_manual_are_valid(tmp_path):
    dubio.models.POMDP.tiger().write(tmp_path / "maze.pomdp")
    texts = [page.read_text("utf-8") for page in (ROOT / "docs").glob("*.md")]
    configs = [
        block for text in texts for block in re.findall(r"```toml\n(.*?)```", text, re.DOTALL) if "[[task]]" in block
    ]
    assert len([parse_config(config, "", tmp_path) for config in configs]) >= 2


def mentions(page):
    """The code within a page's sentences and tables, but for the column that quotes another library."""
    text = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    text = re.sub(r"(?m)^\|[^|]*", "", text) if page.name.startswith("coming-from") else text
    return re.findall(r"`([^`]+)`", text)


def attributes(page):
    return {found.groups() for code in mentions(page) for found in re.finditer(r"(?<![\w./])(\w+)\.(\w+)\b", code)}


@pytest.mark.parametrize("page", EXAMPLES, ids=lambda page: page.name)
def test_a_pages_examples_run_and_their_objects_have_what_its_text_mentions(page):
    wanted = sorted(pair for pair in attributes(page) if pair[0] in ("posterior", "trace", "optimizer"))
    lacking = f"print([(a, b) for a, b in {wanted} if a in globals() and b not in dir(globals()[a])])"
    outputs, messages = HOOK["run"]([*EXAMPLES[page], lacking])
    assert "Warning" not in messages
    assert outputs[-1].text == "[]\n"


@cache
def words_of_the_code():
    folders = ["dubio", "models", "inference", "agents", "experiments", "benchmarks", "examples", "tests"]
    files = [path for name in folders for path in (ROOT / name).rglob("*") if path.suffix in (".py", ".toml")]
    texts = [path.read_text("utf-8") for path in (*files, ROOT / "Makefile", ROOT / "mkdocs.yml")]
    return set(re.findall(r"\w+", " ".join([*texts, *(path.stem for path in files)])))


def test_every_name_that_the_manual_mentions_exists():
    packages = {package.__name__.split(".")[-1]: package for package in PACKAGES}
    missing = set()
    for page in PAGES:
        inside = ((packages[owner], name) for owner, name in attributes(page) if owner in packages and name != "py")
        missing |= {(page.name, name) for package, name in inside if not hasattr(package, name)}
        own = set(re.findall(r"\w+", " ".join(EXAMPLES.get(page, ()))))
        names = {name for code in mentions(page) for name in re.findall(r"(?a)\b[A-Za-z]\w*(?=[(=]|$)", code)}
        missing |= {
            (page.name, name) for name in names - own - words_of_the_code() if not NOT_IN_THE_CODE.fullmatch(name)
        }
    assert not missing, ", ".join(f"{name} in {page}" for page, name in sorted(missing))


def test_the_build_puts_each_examples_text_and_plot_beneath_it():
    examples = ["x = 6 * 7\nprint(x)\n", "from matplotlib import pyplot\npyplot.plot([x])\n", "x += 1\n"]
    page = HOOK["with_outputs"]("".join(f"```python\n{code}```\nNext.\n" for code in examples)).split("Next.")
    assert [("\n42\n" in part, "<img" in part) for part in page[:3]] == [(True, False), (False, True), (False, False)]


def test_a_failing_example_is_named_and_leaves_nothing_for_the_next_page():
    with pytest.raises(RuntimeError, match=r"(?s)example 2 failed.*ZeroDivisionError"):
        HOOK["run"](["import dubio\ndubio.left_over = 1\n", "1 / 0\n"])
    outputs, messages = HOOK["run"](
        ["import dubio, warnings\nprint(hasattr(dubio, 'left_over'))\nwarnings.warn('x')\n"]
    )
    assert outputs[0].text == "False\n"
    assert "UserWarning" in messages

import re
from pathlib import Path

import pytest

import dubio
from dubio import estimators
from dubio.agents.optimization.constraints import Constraint
from dubio.agents.optimization.factors import Factor
from dubio.core.settings import Settings, kinds_of
from dubio.experiments.commands.catalogue import FAMILIES, pairs_table
from dubio.experiments.config.parsing import parse_config
from tests.checks import python

ROOT = Path(__file__).parent.parent
PACKAGES = [dubio, dubio.models, dubio.models.kernels, dubio.inference, dubio.agents, dubio.experiments, estimators]


@pytest.mark.parametrize("code", ["import dubio", "from dubio.experiments.cli import app"])
def test_importing_and_the_help_load_nothing_heavy(code):
    finished = python(
        "-c", f"import sys; {code}; print(*sorted({{'torch', 'numpy', 'pandas', 'numba'}} & set(sys.modules)))"
    )
    assert (finished.returncode, finished.stdout.strip()) == (0, "")


def test_every_link_in_the_manual_leads_to_a_file():
    pages = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\(([\w./-]+\.md)", page.read_text("utf-8"))]
    assert len(links) > 30
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


def test_every_test_file_that_the_index_of_methods_names_exists():
    named = re.findall(r"`([\w/]*test_\w+\.py)`", (ROOT / "docs/methods.md").read_text("utf-8"))
    assert len(named) > 50
    assert {name for name in named if not (ROOT / "tests" / name).exists()} == set()


def test_the_manual_builds_with_every_public_name_in_its_reference(tmp_path):
    finished = python("-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path, cwd=ROOT)
    assert finished.returncode == 0, finished.stderr
    anchors = set(re.findall(r'id="([\w.]+)"', "".join(page.read_text("utf-8") for page in tmp_path.rglob("*.html"))))
    names = {f"{package.__name__}.{name}" for package in PACKAGES for name in package.__all__}
    assert names - anchors == set()


def test_the_manuals_table_of_pairs_is_the_codes():
    assert pairs_table() in (ROOT / "docs/models.md").read_text("utf-8"), f"paste this in:\n{pairs_table()}"


def test_whatever_a_config_can_name_is_listed():
    families = tuple(FAMILIES.values())
    assert {
        kind for kind, cls in kinds_of(Settings).items() if not issubclass(cls, (*families, Factor, Constraint))
    } == set()


def test_the_configs_in_the_manual_are_valid(tmp_path):
    dubio.models.POMDP.tiger().write(tmp_path / "maze.pomdp")
    texts = [page.read_text("utf-8") for page in (ROOT / "docs").glob("*.md")]
    configs = [
        block for text in texts for block in re.findall(r"```toml\n(.*?)```", text, re.DOTALL) if "[[task]]" in block
    ]
    assert len([parse_config(config, "", tmp_path) for config in configs]) >= 2


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))], ids=lambda page: page.name
)
def test_the_examples_in_the_manual_run(page, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    if not blocks:
        pytest.skip("no examples")
    seeds = "import pyro as _pyro; _pyro.set_rng_seed(0)"  # so that a page that fails does so again
    finished = python("-c", "\n".join([seeds, *blocks]), cwd=tmp_path)
    assert finished.returncode == 0, finished.stderr
    assert "Warning" not in finished.stderr

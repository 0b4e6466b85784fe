import re
from pathlib import Path

import pytest

import dubio
from tests.checks import python

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("code", ["import dubio", "from dubio.experiments.cli import app"])
def test_importing_and_the_help_load_nothing_heavy(code):
    finished = python(
        "-c", f"import sys; {code}; print(*sorted({{'torch', 'numpy', 'pandas', 'numba'}} & set(sys.modules)))"
    )
    assert (finished.returncode, finished.stdout.strip()) == (0, "")


@pytest.mark.parametrize("package", [dubio, dubio.models, dubio.models.kernels, dubio.inference, dubio.agents])
def test_every_public_name_exists_and_is_documented(package):
    assert [name for name in package.__all__ if not getattr(package, name).__doc__] == []


def test_every_link_in_the_manual_leads_to_a_file():
    pages = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\(([\w./-]+\.md)", page.read_text("utf-8"))]
    assert len(links) > 30
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))], ids=lambda page: page.name
)
def test_the_examples_in_the_manual_run(page, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    if not blocks:
        pytest.skip("no examples")
    finished = python("-c", "\n".join(blocks), cwd=tmp_path)
    assert finished.returncode == 0, finished.stderr
    assert "Warning" not in finished.stderr

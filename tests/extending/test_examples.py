"""The examples of extensions show that public names are enough. `.ci/installed` runs them against the wheel."""

import ast
from pathlib import Path

import pytest

from tests.interface import PACKAGES, public_names

EXAMPLES = sorted((Path(__file__).parents[2] / "examples/extending").glob("*.py"))


def private_names(source):
    """Names that begin with one underscore, and whatever is taken from dubio but is not in an `__all__`."""
    public, found = {*PACKAGES, *public_names()}, set()
    packages = {".".join(name.split(".")[skipped:]): name for name in PACKAGES for skipped in range(3)}
    for node in ast.walk(ast.parse(source)):
        names = [getattr(node, field, None) for field in ("id", "attr", "name", "arg")]
        found |= {name for name in names if name and name[0] == "_" and name != "_" and not name.endswith("__")}
        if isinstance(node, ast.ImportFrom | ast.Import):
            paths = {f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names}
            found |= {path for path in paths - public if path.startswith("dubio")}
        if isinstance(node, ast.Attribute) and (package := packages.get(ast.unparse(node.value))):
            found |= {f"{package}.{node.attr}"} - public
    return found


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_an_example_uses_public_names_alone(path):
    assert private_names(path.read_text("utf-8")) == set()


def test_the_check_sees_hooks_attributes_and_submodules_that_are_private():
    source = "from dubio.core import storage\ndef _fit(posterior): posterior._parts, inference.fitting, inference.NUTS"
    assert private_names(source) == {"dubio.core.storage", "_fit", "_parts", "dubio.inference.fitting"}

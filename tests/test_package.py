import pytest

from dubio.agents.optimization.constraints import Constraint
from dubio.agents.optimization.factors import Factor
from dubio.core.settings import Settings, kinds_of
from dubio.experiments.commands.catalogue import FAMILIES
from dubio.models import StateSpace
from tests.checks import python


@pytest.mark.parametrize("code", ["import dubio", "from dubio.experiments.cli import app"])
def test_importing_and_the_help_load_nothing_heavy(code):
    finished = python(
        "-c", f"import sys; {code}; print(*sorted({{'torch', 'numpy', 'pandas', 'numba'}} & set(sys.modules)))"
    )
    assert (finished.returncode, finished.stdout.strip()) == (0, "")


def test_whatever_a_config_can_name_is_listed():
    families = tuple(FAMILIES.values())
    assert {
        kind
        for kind, cls in kinds_of(Settings).items()
        if not issubclass(cls, (*families, Factor, Constraint, StateSpace))
    } == set()

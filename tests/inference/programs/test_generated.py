import os

import pytest

from tests.inference.programs.generator import check_program

FIRST = 1000 * int(os.environ.get("SEED_SHIFT", 0))


@pytest.mark.parametrize("seed", range(FIRST, FIRST + 40))
def test_a_random_program_has_plain_pyros_density_gradient_and_sites(seed):
    check_program(seed)

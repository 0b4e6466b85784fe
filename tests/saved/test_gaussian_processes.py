"""Format-1 files of the Gaussian process kinds. Never write them again."""

import json
import pickle
from pathlib import Path

import pytest

import dubio
from tests.checks import check_close
from tests.saved.test_format_1 import results

FOLDER = Path(__file__).parent / "format-1"


@pytest.mark.parametrize(("name", "expected"), json.loads((FOLDER / "gaussian_processes.json").read_text()).items())
def test_it_opens_and_gives_what_it_gave(name, expected):
    posterior = dubio.load(FOLDER / f"{name}.dubio")
    check_close(results(posterior), expected, 1e-7)
    check_close(results(pickle.loads(pickle.dumps(posterior))), expected, 1e-7)

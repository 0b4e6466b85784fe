"""A program written against any release keeps working. Each JSON file here is the record of one, and never changes."""

import json
from pathlib import Path

import pytest

from tests.interface import breaks, record

RECORDS = sorted(Path(__file__).parent.glob("*.json"))


@pytest.mark.parametrize("path", RECORDS, ids=lambda path: path.stem)
def test_every_name_argument_config_key_and_flag_of_a_release_is_still_there(path):
    released = json.loads(path.read_bytes())
    assert len(released) > 500
    assert list(breaks(released, record())) == []


def test_the_comparison_sees_each_kind_of_break_and_allows_additions():
    assert RECORDS
    released = {"f": {"x": [0, True], "y": [1, False], "z": [None, False]}, "g": {}}
    grown = {"f": {"x": [0, False], "y": [1, False], "z": [2, False], "w": [None, False]}, "g": {}, "h": {}}
    assert list(breaks(released, grown)) == []
    assert list(breaks(released, {"f": {"y": [0, True], "x": [1, True], "w": [None, True]}})) == [
        "f takes x in another position",
        "f takes y in another position",
        "f no longer takes z",
        "f now requires y",
        "f now requires w",
        "g is gone",
    ]

"""Models of real tables in format 1, with blanks, limits, forecasts and other likelihoods. Never write them again."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import dubio
from tests.checks import check_close

FOLDER = Path(__file__).parent / "format-1"
NEW = pd.DataFrame(
    {
        "size": [0.5, np.nan, 40.0],
        "shop": ["shop 3", "shop 4", "new"],
        "day": ["2024-02-01", "2024-03-01", "2024-05-01"],
    }
)


def summary(posterior):
    predictive = posterior.predict(NEW if posterior.columns else [0.5, 40.0])
    return [value for part in (predictive.mean, *predictive.interval(0.8)) for value in part.tolist()]


@pytest.mark.parametrize(("name", "expected"), json.loads((FOLDER / "table_models.json").read_text()).items())
def test_it_opens_and_gives_what_it_gave(name, expected):
    check_close(summary(dubio.load(FOLDER / f"{name}.dubio")), expected, 1e-6)

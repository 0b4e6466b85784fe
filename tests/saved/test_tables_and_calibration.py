"""Saved models with encoded columns, and with each recalibration. Never write these files again."""

import json
from pathlib import Path

import pandas as pd
import pytest

import dubio
from tests.checks import check_close

FOLDER = Path(__file__).parent / "format-1"
QUERY = pd.DataFrame({"temp": [30, 900], "lot": ["u", "v"], "dry": [True, False], "day": ["2024-01-09", "2024-02-01"]})


def results(posterior):
    p = posterior.predict(QUERY)
    found = [p.probs] if posterior.model.classifies else [p.mean, p.variance, *p.interval(0.9)]
    return [float(value) for values in [*found, posterior.outside(QUERY)] for value in values.flatten()]


@pytest.mark.parametrize(("name", "expected"), json.loads((FOLDER / "table_results.json").read_text()).items())
def test_it_opens_and_gives_what_it_gave(name, expected):
    check_close(results(dubio.load(FOLDER / f"{name}.dubio")), expected, 1e-7)


def test_bands_of_time_are_still_the_classes():
    predictive = dubio.load(FOLDER / "logistic_bands.dubio").predict([1])
    assert predictive.classes == tuple(pd.interval_range(pd.Timestamp("2024-01-01"), periods=2, freq="MS"))
    check_close(predictive.probs, [[0.6175454801029854, 0.38245451989701446]])

"""Auto and the network methods in format 1. Never write these files again."""

from pathlib import Path

import pytest
from torch import nn

import dubio
from tests.checks import check_close

FOLDER = Path(__file__).parent / "format-1"
EXPECTED = {
    "auto": [84.52191754616837, 170.9003288938785],
    "auto_classifier": [0.2924564888015549, 0.12853996829130437],
    "network_module": [0.8501080876718815, 1.7285572682651091],
    "network_linearised": [1.575501038460947, 2.556443394869529],
    "network_dropout": [2.8691884860730537, 4.255864786591098],
    "network_nuts": [1.5893069517269836, 2.3906507164537856],
}


def own_network():
    return dubio.models.NeuralNetwork(module=nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 1)))


def summary(posterior):
    p = posterior.predict([[1.0, -0.5]])
    numbers = (p.probs[0, 0], p.mutual_information) if posterior.model.classifies else (p.mean, p.quantile(0.9))
    return [float(number) for number in numbers]


@pytest.mark.parametrize("name", EXPECTED)
def test_it_opens_and_gives_what_it_gave(name):
    check_close(summary(dubio.load(FOLDER / f"{name}.dubio", model=own_network())), EXPECTED[name], 1e-7)

"""Files written in format 1 must open for ever. Never write them again; add new ones for new kinds."""

import json
from pathlib import Path

import pytest

import dubio
from tests.checks import check_close
from tests.examples import MODELS, QUERY

FOLDER = Path(__file__).parent / "format-1"


def results(saved):
    if isinstance(saved, dubio.Posterior):
        p = saved.predict(QUERY)
        return (p.probs if saved.model.classifies else p.mean + p.variance).flatten().tolist()
    if isinstance(saved, dubio.Trace):
        return saved.summary()["mean"].tolist()
    if isinstance(saved, dubio.agents.Optimizer):
        return [*saved.results["y"], len(saved.ask(1))]
    return saved._dynamics.posterior.predict([[0.5] * saved._dynamics.posterior._layout.inputs]).mean[0].tolist()


@pytest.mark.parametrize(("name", "expected"), json.loads((FOLDER / "results.json").read_text()).items())
def test_it_opens_and_gives_what_it_gave(name, expected):
    check_close(results(dubio.load(FOLDER / f"{name}.dubio", model=MODELS["program"])), expected, 1e-7)

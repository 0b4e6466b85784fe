"""The study that names every example of an extension."""

import importlib
import re
import sys
from pathlib import Path

import pytest

import dubio
from dubio import agents, experiments

FOLDER = Path(__file__).parents[2] / "examples/extending"
MODULES = sorted({path.stem for path in FOLDER.glob("*.py")} - {"stable_baselines"})


@pytest.fixture
def imported(monkeypatch):
    """Imports an example as its user would, after a run."""

    def module(name):
        monkeypatch.syspath_prepend(FOLDER)
        return importlib.import_module(name)

    yield module
    for name in (*MODULES, "stable_baselines"):
        sys.modules.pop(name, None)


def test_it_names_every_example():
    assert set(re.findall(r'"(\w+):\w+"', (FOLDER / "study.toml").read_text("utf-8"))) == set(MODULES)


def test_it_gives_the_same_file_here_in_processes_and_on_a_cluster_and_all_that_it_saves_loads(
    tmp_path, cluster, imported
):
    ways = {"serial": {}, "jobs": {"jobs": 2}, "cluster": {"cluster": cluster[0]}}
    runs = [experiments.run(FOLDER / "study.toml", tmp_path / name, **way) for name, way in ways.items()]
    assert [run.failures for run in runs] == [{}] * 3
    assert len({(run.folder / "results.csv").read_bytes() for run in runs}) == 1
    returns = runs[0].table.query("metric == 'evaluation_return'").set_index("arm").value
    assert returns["pid"] == 100 > returns["random"]
    assert "could not be drawn" not in (tmp_path / "serial/report.html").read_text("utf-8")

    code, fixed = [*map(imported, MODULES)], agents.Fixed(policy=imported("controller").pid)
    loaded = [dubio.load(path, code=code, model=fixed) for path in tmp_path.glob("cluster/trials/*/*/*/*.dubio")]
    assert len(loaded) == len(runs[0].table.groupby(["task", "arm", "seed"]))


def test_a_stable_baselines_agent_is_an_arm(tmp_path, imported):
    pytest.importorskip("stable_baselines3")
    results = experiments.run(FOLDER / "stable_baselines.toml", tmp_path, overrides={"task.*.steps": 512})
    assert results.table.query("metric == 'evaluation_return'").arm.tolist() == ["ppo", "dqn"]
    policy = dubio.load(tmp_path / "trials/cartpole/ppo/seed-0/policy.dubio", code=imported("stable_baselines"))
    assert policy([0.0] * 4) in (0, 1)

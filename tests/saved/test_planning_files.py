"""An MDP's solution, and the policies and checkpoints of the tabular agents, as format 1 wrote them."""

import shutil
from pathlib import Path

import gymnasium
import pytest

import dubio
from dubio import agents
from tests.checks import check_close

FOLDER = Path(__file__).parent / "format-1"


def test_a_solution_and_two_policies():
    solution, table, followed = (
        dubio.load(FOLDER / f"{n}.dubio") for n in ("mdp_solution", "table_policy", "td0_policy")
    )
    check_close(solution.values[36], -7.458134, atol=1e-6)
    assert solution.policy[[36, 24, 35]].tolist() == [0, 1, 2]
    assert [(table(state), round(table.value(state), 5)) for state in range(3)] == [(1, 0.5), (1, 1), (1, 2)]
    check_close(followed.value(2), 0.4819219854756639)


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (agents.QLearning, 1.9554961195462965),
        (agents.OptimisticQLearning, 2),
        (agents.EpsilonGreedyModel, 2),
        (agents.RMax, 2),
        (agents.PosteriorSampling, 2),
    ],
)
def test_a_checkpoint_holds_what_was_learned_and_goes_on(kind, value, tmp_path):
    path = shutil.copy(FOLDER / f"checkpoint_{kind.kind}.dubio", tmp_path)
    env = gymnasium.make("dubio/Chain-v0", states=3, max_episode_steps=20)
    check_close(agents.train(kind(discount=0.5), env, 100, checkpoint=path).policy.value(2), value, atol=1e-6)
    assert agents.train(kind(discount=0.5), env, 140, checkpoint=path).steps.tolist() == list(range(20, 141, 20))

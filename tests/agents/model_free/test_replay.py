"""The buffer's linked frames against a plain list of transitions."""

from collections import Counter

import numpy as np
import pytest

from dubio.agents.control.protocols import Transition
from dubio.agents.model_free.replay import ReplayBuffer
from dubio.agents.model_free.scales import ValueScale


def sample(replay, rows, size, gain):
    units = np.array([np.zeros(size), np.full(size, gain)])
    return replay.sample(rows, np.random.default_rng(1), units, ValueScale(0.5))


def filled(replay, lanes, count):
    """Each frame is a new number. Gives each transition's episode, and its place there, by its first frame."""
    rng, episodes, places = np.random.default_rng(0), [[] for _ in range(lanes)], {}
    for step in range(count):
        episode = episodes[step % lanes]
        state = episode[-1].next_state if episode else np.array([2.0 * step])
        ends = rng.random(2) < 0.15
        episode.append(Transition(state, step, rng.normal(), np.array([2.0 * step + 1]), *ends.tolist(), step % lanes))
        replay.add(episode[-1])
        places[state[0]] = (episode, len(episode) - 1)
        if ends.any():
            episodes[step % lanes] = []
    return places


@pytest.mark.parametrize(("lanes", "steps", "memory"), [(1, 1, 1), (3, 4, 1), (2, 2, 3)])
@pytest.mark.parametrize("capacity", [2, 40, 1000])
def test_a_batch_holds_true_returns_and_windows(lanes, steps, memory, capacity):
    replay = ReplayBuffer(capacity, 1, 1, 0.5, steps, memory)
    places = filled(replay, lanes, 300)
    for state, choice, reward, discount, following in zip(*sample(replay, 200, 1, 1 / 64), strict=True):
        episode, place = places[64 * state[-1]]
        ahead = episode[place : place + steps]
        assert choice == ahead[0].choice
        assert 300 - choice <= capacity
        assert reward == pytest.approx(sum(0.5**k * step.reward for k, step in enumerate(ahead)), abs=1e-6)
        assert discount == (0 if ahead[-1].terminated else 0.5 ** len(ahead))
        assert 64 * following[-1] == ahead[-1].next_state
        if capacity == 1000:
            frames = [episode[0].state[0]] * memory + [step.next_state[0] for step in episode]
            assert (64 * state).tolist() == frames[place:][:memory]
            assert (64 * following).tolist() == frames[place + len(ahead) :][:memory]


def test_every_transition_is_as_likely():
    replay = ReplayBuffer(1000, 1, 1, 0.5)
    filled(replay, 2, 50)
    counts = Counter(sample(replay, 50_000, 1, 1).choices[:, 0].tolist())
    assert len(counts) == 50
    assert max(abs(count - 1000) for count in counts.values()) < 4 * 1000**0.5


def test_images_take_a_byte_a_pixel_until_one_would_be_changed():
    replay, kinds = ReplayBuffer(1000, 100, 1, 0.5), []
    for value in (255, 0.5, -1 / 3):
        replay.add(Transition(np.full(100, 7.0), 0, 0.0, np.full(100, value), True))
        kinds.append(replay.snapshot()["stored"][0].dtype)
    assert kinds == [np.uint8, np.float32, np.float64]
    assert replay.snapshot()["stored"][0][:, 0].tolist() == [7, 255, 7, 0.5, 7, -1 / 3]

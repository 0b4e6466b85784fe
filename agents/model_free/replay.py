"""The replay buffer. It keeps each observation once, in the narrowest type that holds it exactly."""

from typing import Any, NamedTuple

import numpy as np

from dubio.agents.control.protocols import Transition
from dubio.agents.model_free.scales import ValueScale, normalise_frame
from dubio.native.jit import native_in_place

_BEFORE, _AFTER, _TERMINATED = range(3)  # the columns of `links`
_WIDE = 64  # narrower frames stay in float64, where they cost little


class Batch(NamedTuple):
    """Float32, in the networks' units. A target is `rewards + discounts * value(next_states)`."""

    states: np.ndarray  # [B, D]
    choices: np.ndarray  # [B, A]; an index is one column
    rewards: np.ndarray  # [B]
    discounts: np.ndarray  # [B]; 0 after a termination
    next_states: np.ndarray


@native_in_place
def _pick(links: Any, written: int, key: Any, picks: Any) -> None:
    """Uniform among the frames that end a stored transition. The generator is SplitMix64."""
    oldest, found = max(written - len(links), 0), 0
    while found < len(picks):
        key += np.uint64(0x9E3779B97F4A7C15)
        bits = (key ^ (key >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        picks[found] = oldest + np.int64((bits ^ (bits >> np.uint64(31))) % np.uint64(written - oldest))
        found += links[picks[found] % len(links), _BEFORE] >= oldest


@native_in_place
def _gather(stored: Any, written: int, picks: Any, steps: int, factors: Any, units: Any, batch: Any) -> None:
    frames, links, choices, rewards = stored
    (discount, level, unit), (states, chosen, totals, discounts, next_states) = factors, batch
    room, size, oldest = len(links), frames.shape[1], max(written - len(links), 0)
    for row in range(len(picks)):
        end = picks[row] % room
        start, total, carried = links[end, _BEFORE] % room, 0.0, 1.0
        for column in range(choices.shape[1]):
            chosen[row, column] = choices[end, column]
        for step in range(steps):
            total += carried * rewards[end]
            carried *= 0.0 if links[end, _TERMINATED] else discount
            if step + 1 == steps or links[end, _AFTER] < 0:
                break
            end = links[end, _AFTER] % room
        totals[row], discounts[row] = (total + (carried - 1) * level) / unit, carried
        for slot, window in ((start, states[row]), (end, next_states[row])):
            for at in range(len(window) - size, -1, -size):
                normalise_frame(frames[slot], units, window[at:])
                if links[slot, _BEFORE] >= oldest:
                    slot = links[slot, _BEFORE] % room


class ReplayBuffer:
    """A ring of the last `capacity` frames, each with the choice and the reward that led to it.

    Frames are numbered as they are written, and linked to those before and after them in their episode. Sampling
    follows the links to a sum of `steps` rewards, and to a window of `memory` frames.
    """

    def __init__(
        self, capacity: int, size: int, choice_size: int, discount: float, steps: int = 1, memory: int = 1
    ) -> None:
        self._capacity, self._discount, self._steps, self._memory = capacity, discount, steps, memory
        frames = np.zeros((0, size), np.uint8 if size >= _WIDE else np.float64)
        links, choices = np.zeros((0, 3), np.int64), np.zeros((0, choice_size), np.float32)
        self._stored: tuple[np.ndarray, ...] = (frames, links, choices, np.zeros(0))
        self._written = 0
        self._latest: dict[int, int] = {}  # each environment's last frame, while its episode goes on

    def __len__(self) -> int:
        return min(self._written, self._capacity)

    def add(self, transition: Transition) -> None:
        """An environment's transitions must follow one another until one is terminated or truncated."""
        before = self._latest.pop(transition.env_index, -1)
        if before <= max(self._written - self._capacity, -1):
            before = self._write(transition.state, -1, False, 0, 0.0)
        number = self._write(transition.next_state, before, transition.terminated, transition.choice, transition.reward)
        self._stored[1][before % self._capacity, _AFTER] = number
        if not (transition.terminated or transition.truncated):
            self._latest[transition.env_index] = number

    def sample(self, rows: int, rng: np.random.Generator, units: np.ndarray, scale: ValueScale) -> Batch:
        """Transitions drawn with replacement. `units` are a `Normaliser`'s."""
        assert self._written, "the buffer is empty"
        frames, links, choices, _ = self._stored
        picks, (rewards, discounts) = np.empty(rows, np.int64), np.empty((2, rows), np.float32)
        states, next_states = np.empty((2, rows, self._memory * frames.shape[1]), np.float32)
        batch = (states, np.empty((rows, choices.shape[1]), np.float32), rewards, discounts, next_states)
        _pick(links, self._written, np.uint64(rng.bit_generator.random_raw()), picks)
        factors = (self._discount, scale.level, scale.unit)
        _gather(self._stored, self._written, picks, self._steps, factors, units, batch)
        return Batch(*batch)

    def _write(self, frame: np.ndarray, before: int, terminated: bool, choice: Any, reward: float) -> int:
        slot = self._written % self._capacity
        if slot == len(self._stored[0]):
            added = min(max(slot, 256), self._capacity - slot)
            self._stored = tuple(np.pad(part, [(0, added), (0, 0)][: part.ndim]) for part in self._stored)
        while not _holds(self._stored[0].dtype, frame):
            wider = np.float32 if self._stored[0].dtype == np.uint8 else np.float64
            self._stored = (self._stored[0].astype(wider), *self._stored[1:])
        frames, links, choices, rewards = self._stored
        frames[slot], links[slot], choices[slot], rewards[slot] = frame, (before, -1, terminated), choice, reward
        self._written += 1
        return self._written - 1

    def snapshot(self) -> dict[str, Any]:
        return {"stored": [part[: len(self)] for part in self._stored], "written": self._written}

    def restore(self, snapshot: dict[str, Any]) -> None:
        self._stored, self._written = tuple(snapshot["stored"]), snapshot["written"]


def _holds(dtype: np.dtype, frame: np.ndarray) -> bool:
    if dtype == np.float64:
        return True
    with np.errstate(invalid="ignore", over="ignore"):
        return bool((frame.astype(dtype) == frame).all())

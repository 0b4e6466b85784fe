"""A run's state between two episodes, in a file from which it goes on exactly."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch

from dubio.agents.control.episodes import sizes_of
from dubio.agents.control.protocols import Agent
from dubio.core import storage
from dubio.core.errors import InputError, listing
from dubio.core.records import Record
from dubio.core.settings import differences, keys_at_default, to_table

_SHARE_OF_TIME = 0.05


class Resumable:
    """A learner, or a part of one, whose `snapshot` and `restore` cover the attributes that it names to `keep`.

    Each is a value that can be saved, a NumPy generator, or a part with a `snapshot` and a `restore` of its own.
    """

    _kept: Mapping[str, str] = {}  # each attribute's name, by its key in the file

    def keep(self, *names: str, **names_by_key: str) -> None:
        """A key that is not given is the name without its leading underscore. Keys are part of the file format."""
        self._kept = {**self._kept, **{name.removeprefix("_"): name for name in names}, **names_by_key}

    def snapshot(self) -> dict[str, Any]:
        snapshot = {key: getattr(self, name) for key, name in self._kept.items()}
        for key, part in snapshot.items():
            if isinstance(part, np.random.Generator):
                snapshot[key] = part.bit_generator.state
            elif hasattr(part, "snapshot"):
                snapshot[key] = part.snapshot()
        return snapshot

    def restore(self, snapshot: dict[str, Any]) -> None:
        for key, name in self._kept.items():
            if isinstance(part := getattr(self, name), np.random.Generator):
                part.bit_generator.state = snapshot[key]
            elif hasattr(part, "restore"):
                part.restore(snapshot[key])
            else:
                setattr(self, name, snapshot[key])


@dataclass(frozen=True, eq=False, repr=False)
class Checkpoint(Record, kind="checkpoint"):
    """`step` is how far the run had come. Passing the file to `train` goes on from there."""

    step: int
    _settings: dict[str, Any]
    _history: dict[str, Any]
    _learner: dict[str, Any]

    def __repr__(self) -> str:
        return f"Checkpoint(agent={self._settings['agent']['kind']}, step={self.step})"


def _plain(value: Any) -> Any:
    """Settings that can be stored and compared. Of a user's code, only the name is."""
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        return _plain(value.tolist())
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if value is None or isinstance(value, bool | int | float | str):
        return value
    return getattr(value, "__name__", type(value).__name__)


def _wrappers(env: gymnasium.Env) -> list[str]:
    """The names of those that change what the agent sees, does or earns."""
    if not isinstance(env, gymnasium.Wrapper):
        return []
    changes = isinstance(env, gymnasium.ObservationWrapper | gymnasium.ActionWrapper | gymnasium.RewardWrapper)
    return [type(env).__name__] * changes + _wrappers(env.env)


class Checkpointer:
    """Writes a run's checkpoints to one path, and reads the last one back."""

    def __init__(
        self, path: str | PathLike[str], every: int | None, agent: Agent, env: gymnasium.Env, run: dict[str, Any]
    ) -> None:
        self.path, self._every, self._agent = Path(path), every, agent
        if not self.path.parent.is_dir():
            raise InputError(f"cannot keep a checkpoint at {path}: there is no folder {self.path.parent}")
        spec = env.spec
        environment = {
            "name": spec.id if spec else type(env.unwrapped).__name__,
            "options": spec.kwargs if spec else {},
            "time_limit": spec.max_episode_steps if spec else None,
            "shapes": sizes_of(env),
            "wrappers": _wrappers(env),
        }
        self._settings = _plain({"agent": to_table(agent), "environment": environment, **run})
        self._step, self._due = 0, 0.0

    def resume(self, learner: Any, steps: int) -> tuple[int, dict[str, Any]] | None:
        """Restore `learner`, and give the step and the history, if there is a checkpoint."""
        if not self.path.exists():
            return None
        stored = storage.load(self.path, self._agent)
        if not isinstance(stored, Checkpoint):
            raise InputError(f"{self.path} is not a checkpoint, and would be overwritten; choose another path")
        optional = keys_at_default(self._agent, "agent") | {"environment.wrappers"}  # which older files lack
        if changed := differences(stored._settings, self._settings, optional):
            raise InputError(f"{self.path} is from a run with another {listing(changed)}; choose another path")
        if stored.step > steps:
            raise InputError(f"{self.path} is already at step {stored.step}, which is past steps={steps}")
        learner.restore(stored._learner)
        self._step = stored.step
        return stored.step, stored._history

    def offer(self, step: int, last: bool, learner: Any, history: dict[str, Any]) -> None:
        """An episode has ended. When checkpoints are written has no effect on the run."""
        began = time.perf_counter()
        if last or (began >= self._due if self._every is None else step - self._step >= self._every):
            storage.save(Checkpoint(step, self._settings, history, learner.snapshot()), self.path)
            self._step, self._due = step, began + (time.perf_counter() - began) / _SHARE_OF_TIME

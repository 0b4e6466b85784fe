"""The partially observable Markov decision process, and its belief update."""

from functools import cached_property
from numbers import Integral
from operator import index
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubio.core.errors import InputError, nearest
from dubio.core.files import write_whole
from dubio.core.settings import Discount, checked
from dubio.core.storage import Saveable
from dubio.models.mdp.table import numbers, transition_rows
from dubio.models.pomdp import arrays, parser, writer
from dubio.models.pomdp.arrays import Names

_MAX_DENSE = 2**28  # entries


class POMDP(Saveable, kind="pomdp_model"):
    """A decision process over S states and A actions, whose state is seen only through O kinds of observation.

    `transitions` and `emissions` may also be sparse matrices, whose row `s * A + a` is for state s and action a.

    Args:
        transitions: `[S, A, S]`, where `[s, a, t]` is the probability that action a leads from s to t.
        emissions: `[S, A, O]`, where `[t, a, o]` is the probability of observing o on arriving in t by a; or `[S, O]`.
        rewards: `[S, A]`, `[S, A, S]` or `[S, A, S, O]`. Only their mean for each state and action is kept.
        discount: From 0 to 1.
        start: The first belief `[S]`, or one state. None is uniform.
        states: Their names. With None they are numbered.
        actions: Their names, likewise.
        observations: Their names, likewise.
    """

    def __init__(
        self,
        transitions: Any,
        emissions: Any,
        rewards: Any,
        discount: float,
        *,
        start: Any = None,
        states: Names | None = None,
        actions: Names | None = None,
        observations: Names | None = None,
    ) -> None:
        moves, seen = transition_rows(transitions), numbers(emissions, "emissions")
        size, choices = moves.shape[1], moves.shape[0] // moves.shape[1]
        if seen.shape[:-1] not in ((size,), (size, choices), (size * choices,)) or not seen.shape[-1]:
            raise InputError(
                f"emissions must be [S, A, O], [S, O] or [S * A, O], with S = {size} and A = {choices}, "
                f"but their shape is {seen.shape}"
            )
        seen = seen.reshape(size * choices, -1) if seen.ndim == 3 else seen
        seen = seen[np.arange(size * choices) // choices] if seen.shape[0] == size else seen
        self._names = names = (
            arrays.names_of(states, size, "states"),
            arrays.names_of(actions, choices, "actions"),
            arrays.names_of(observations, seen.shape[1], "observations"),
        )
        self._discount: float = checked(discount, Discount, "discount")
        self._transitions = arrays.distributions(moves, "transitions", *names[:2])
        self._emissions = arrays.distributions(seen, "emissions", *names[:2])
        self._rewards = arrays.expected_rewards(rewards, self._transitions, self._emissions, *names[:2])
        if isinstance(start, str | Integral):
            start = np.arange(size) == _position(start, self.states, "start state")
        self._start = self._belief(np.full(size, 1 / size) if start is None else start, "start")

    @classmethod
    def read(cls, path: str | PathLike[str], *, discount: float | None = None) -> "POMDP":
        """Read Cassandra's .pomdp format at `path`. Costs become negative rewards. `discount` replaces the file's."""
        if not isinstance(path, str | PathLike):
            raise InputError(f"path cannot be {path!r:.80}: it should be the path of a file")
        try:
            with Path(path).open("rb") as file:
                contents = file.read(parser.MAX_FILE_BYTES + 1)
            if len(contents) > parser.MAX_FILE_BYTES:
                raise InputError(f"it is larger than the limit of {parser.MAX_FILE_BYTES // 2**20} MiB")
            return cls(**parser.parse(contents.decode("utf-8-sig", "backslashreplace"), discount))
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        except OSError as error:
            raise InputError(f"cannot read {path!s:.300}: {error.strerror}") from error

    @classmethod
    def tiger(cls, *, accuracy: float = 0.85, discount: float = 0.95) -> "POMDP":
        """The tiger problem (Kaelbling, Littman and Cassandra, 1998), at this `discount`.

        Listening costs 1 and is right with probability `accuracy`. The tiger's door costs 100, and the other pays 10.
        """
        right, even = checked(accuracy, Discount, "accuracy"), np.full((2, 2), 0.5)
        return cls(
            np.stack([np.eye(2), even, even], 1),
            np.stack([[[right, 1 - right], [1 - right, right]], even, even], 1),
            [[-1, -100, 10], [-1, 10, -100]],
            discount=discount,
            states=["tiger-left", "tiger-right"],
            actions=["listen", "open-left", "open-right"],
            observations=["hear-left", "hear-right"],
        )

    def write(self, path: str | PathLike[str]) -> None:
        """Write Cassandra's format to `path`. Names that it does not allow become numbers, and go in comments."""
        lines = writer.lines_of(
            self._names, self._transitions, self._emissions, self._rewards, self.discount, self._start
        )
        try:
            write_whole(Path(path), "".join(f"{line}\n" for line in lines).encode())
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}") from error

    @property
    def discount(self) -> float:
        return self._discount

    @property
    def states(self) -> Names:
        """Their names, or `range(S)`. `actions` and `observations` are alike."""
        return self._names[0]

    @property
    def actions(self) -> Names:
        return self._names[1]

    @property
    def observations(self) -> Names:
        return self._names[2]

    @property
    def start(self) -> Tensor:
        """`[S]`: the first belief."""
        return torch.tensor(self._start)

    @property
    def rewards(self) -> Tensor:
        """`[S, A]`: the mean reward."""
        return torch.tensor(self._rewards)

    @property
    def transitions(self) -> Tensor:
        """`[S, A, S]`, as a dense copy."""
        return self._dense(self._transitions)

    @property
    def emissions(self) -> Tensor:
        """`[S, A, O]`, as a dense copy."""
        return self._dense(self._emissions)

    def update(self, belief: Any, action: int | str, observation: int | str) -> Tensor:
        """Bayes' rule: `belief` `[S]` after an `action` and its `observation`, each given by name or by position."""
        chosen = _position(action, self.actions, "action")
        seen = _position(observation, self.observations, "observation")
        joint = self._joint(self._predicted(self._belief(belief), chosen), chosen, seen)
        if not joint.any():
            raise InputError(
                f"the observation {self.observations[seen]!r} is impossible after the action "
                f"{self.actions[chosen]!r} from this belief"
            )
        return torch.from_numpy(joint / joint.sum())

    def observation_probs(self, belief: Any, action: int | str) -> Tensor:
        """`[O]`: the probability of each observation after taking `action` at `belief`."""
        chosen = _position(action, self.actions, "action")
        return torch.from_numpy(self._by_action[chosen][1] @ self._predicted(self._belief(belief), chosen))

    @cached_property
    def _by_action(self) -> list[tuple[Any, Any]]:
        """Transposed tables for each action: `[S', S]` and `[O, S']`."""
        count = len(self.actions)
        return [(self._transitions[a::count].T.tocsr(), self._emissions[a::count].T.tocsr()) for a in range(count)]

    def _predicted(self, belief: np.ndarray, action: int) -> np.ndarray:
        return self._by_action[action][0] @ belief

    def _joint(self, predicted: np.ndarray, action: int, observation: int) -> np.ndarray:
        """`[S]`: the probability of each next state together with this observation."""
        likelihoods, joint = self._by_action[action][1], np.zeros(len(predicted))
        entries = slice(*likelihoods.indptr[observation : observation + 2])
        joint[likelihoods.indices[entries]] = likelihoods.data[entries]
        return joint * predicted

    def _belief(self, values: Any, name: str = "the belief") -> np.ndarray:
        if (belief := arrays.as_beliefs(values, len(self.states), name)).ndim > 1:
            raise InputError(f"{name} must be flat, but its shape is {belief.shape}")
        return belief

    def _dense(self, matrix: Any) -> Tensor:
        if matrix.shape[0] * matrix.shape[1] > _MAX_DENSE:
            raise InputError(f"a dense copy would have more than the limit of {_MAX_DENSE:,} entries")
        return torch.from_numpy(matrix.toarray()).reshape(*self._rewards.shape, -1)

    def _state(self) -> dict[str, Any]:
        names = {"states": self.states, "actions": self.actions, "observations": self.observations}
        tables = {"transitions": self._transitions, "emissions": self._emissions}
        return (
            {name: (table.data, table.indices, table.indptr, table.shape) for name, table in tables.items()}
            | {"rewards": self._rewards, "discount": self.discount, "start": self._start}
            | {noun: None if isinstance(given, range) else given for noun, given in names.items()}
        )

    @classmethod
    def _restore(cls, state: dict[str, Any]) -> "POMDP":
        from scipy.sparse import csr_array

        tables = {name: csr_array(state[name][:3], state[name][3]) for name in ("transitions", "emissions")}
        for table in tables.values():
            table.check_format()
        return cls(**state | tables)

    def __repr__(self) -> str:
        states, actions, observations = map(len, self._names)
        return f"POMDP({states=}, {actions=}, {observations=}, discount={self.discount})"


def _position(value: Any, names: Names, noun: str) -> int:
    if isinstance(value, str) and not isinstance(names, range):
        if value not in names:
            raise InputError(f"there is no {noun} {value!r}; {nearest(value, names[:200])}")
        return names.index(value)
    try:
        return range(len(names)).index(index(value))
    except (TypeError, ValueError):
        raise InputError(f"the {noun} cannot be {value!r:.80}: it should be from 0 to {len(names) - 1}") from None

"""Small environments whose tables are known, so that what an agent has learned can be judged exactly."""

from collections.abc import Sequence
from typing import Any, ClassVar

import gymnasium
import numpy as np

from dubio.agents.tabular.tables import Probability
from dubio.core.errors import InputError
from dubio.core.settings import Count, Finite, checked

MAX_STATES = 1_000_000
Outcome = tuple[float, int, float, bool]  # probability, next state, reward, terminated
_MOVES = ((0, -1), (1, 0), (0, 1), (-1, 0))
_LAYOUT = ("S...#...", ".##.#.X.", ".#......", ".#.X.##.", "......#G")


class TableEnvironment(gymnasium.Env):
    """Follows a toy-text table, `P[state][action]`. `cells` has a character for each state, row by row."""

    metadata: ClassVar[dict[str, Any]] = {"render_modes": ["ansi"], "render_fps": 4}  # type: ignore[misc]

    def __init__(self, table: list[list[list[Outcome]]], cells: Sequence[str], render_mode: str | None) -> None:
        self.P = {state: dict(enumerate(actions)) for state, actions in enumerate(table)}
        self.observation_space = gymnasium.spaces.Discrete(len(table))
        self.action_space = gymnasium.spaces.Discrete(len(table[0]))
        self.shape, self.render_mode, self._cells = (len(cells), len(cells[0])), render_mode, cells
        self._starts = [state for state, cell in enumerate("".join(cells)) if cell == "S"]
        self.initial_state_distrib = np.bincount(self._starts, minlength=len(table)) / len(self._starts)
        self.state = self._starts[0]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self.state = self._starts[self.np_random.integers(len(self._starts))]
        return self.state, {}

    def step(self, action: Any) -> tuple[int, float, bool, bool, dict[str, Any]]:
        if (outcomes := self.P[self.state].get(int(action))) is None:
            raise InputError(f"the action {action} is not in {self.action_space}")
        draw = self.np_random.random()
        for outcome in outcomes:
            if (draw := draw - outcome[0]) < 0:
                break
        _, self.state, reward, terminated = outcome
        return self.state, reward, terminated, False, {}

    def render(self) -> Any:
        rows, (row, column) = list(self._cells), divmod(self.state, self.shape[1])
        rows[row] = f"{rows[row][:column]}@{rows[row][column + 1 :]}"
        return "\n".join(rows) if self.render_mode == "ansi" else None


class RiverSwim(TableEnvironment):
    """A row of states. Action 0 drifts back one, or with `restart` to the first, where it pays `near_reward`.

    Action 1 advances with probability `forward`, slips back with `backward`, and else stays. In the last state it pays
    `far_reward`. Episodes never terminate.
    """

    def __init__(
        self,
        states: int = 6,
        forward: float = 0.35,
        backward: float = 0.05,
        near_reward: float = 0.005,
        far_reward: float = 1.0,
        restart: bool = False,
        render_mode: str | None = None,
    ) -> None:
        if not 2 <= (states := checked(states, Count, "states")) <= MAX_STATES:
            raise InputError(f"states cannot be {states}: it should be from 2 to {MAX_STATES:,}")
        forward, backward = checked(forward, Probability, "forward"), checked(backward, Probability, "backward")
        if forward + backward > 1:
            raise InputError(f"forward={forward} and backward={backward} add up to more than 1")
        near, far = checked(near_reward, Finite, "near_reward"), checked(far_reward, Finite, "far_reward")
        table = []
        for state in range(states):
            behind, ahead, paid = max(state - 1, 0), min(state + 1, states - 1), far * (state == states - 1)
            moves = (forward, ahead), (1 - forward - backward, state), (backward, behind)
            drift = [(1.0, 0 if restart else behind, near * (state == 0), False)]
            table.append([drift, [(chance, to, paid, False) for chance, to in moves if chance > 0]])
        super().__init__(table, ["S" + "." * (states - 2) + "G"], render_mode)


class GridWorld(TableEnvironment):
    """`layout` has a text for each row: S is a start, G a goal, X a pit, # a wall and . the floor.

    Actions 0 to 3 go left, down, right and up, and veer to one side or the other with probability `slip`. A step into
    a goal or a pit pays its reward and ends the episode, and any other pays `step_reward`.
    """

    def __init__(
        self,
        layout: Sequence[str] = _LAYOUT,
        slip: float = 0.2,
        step_reward: float = -0.01,
        goal_reward: float = 1.0,
        pit_reward: float = -1.0,
        render_mode: str | None = None,
    ) -> None:
        rows = checked(layout.split() if isinstance(layout, str) else layout, tuple[str, ...], "layout")
        cells, slip = "".join(rows), checked(slip, Probability, "slip")
        if len(set(map(len, rows))) != 1 or "S" not in cells or set(cells) - set("SGX#.") or len(cells) > MAX_STATES:
            raise InputError(
                f"layout must be rows of one length, of S, G, X, # and ., with an S and at most {MAX_STATES:,} cells"
            )
        endings = {"G": checked(goal_reward, Finite, "goal_reward"), "X": checked(pit_reward, Finite, "pit_reward")}
        step_reward, width = checked(step_reward, Finite, "step_reward"), len(rows[0])

        def outcome(state: int, direction: int, chance: float) -> Outcome:
            if cells[state] in "GX#":
                return chance, state, 0.0, True
            row, column = state // width + _MOVES[direction % 4][0], state % width + _MOVES[direction % 4][1]
            is_open = 0 <= row < len(rows) and 0 <= column < width and rows[row][column] != "#"
            target = row * width + column if is_open else state
            return chance, target, endings.get(cells[target], step_reward), cells[target] in endings

        veers = [(turn, chance) for turn, chance in ((0, 1 - slip), (-1, slip / 2), (1, slip / 2)) if chance > 0]
        table = [
            [[outcome(state, action + turn, chance) for turn, chance in veers] for action in range(4)]
            for state in range(len(cells))
        ]
        super().__init__(table, rows, render_mode)


def register() -> None:
    chain = {"states": 20, "forward": 1.0, "backward": 0.0, "restart": True}
    variants = [("RiverSwim", RiverSwim, {}), ("Chain", RiverSwim, chain), ("GridWorld", GridWorld, {})]
    for name, kind, options in variants:
        gymnasium.register(f"dubio/{name}-v0", f"{__name__}:{kind.__name__}", max_episode_steps=500, kwargs=options)

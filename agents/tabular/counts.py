"""A count-based model, solved by asynchronous value iteration: prioritised sweeping with a first-in, first-out queue.

The plan is for a model of its own: each pair's `payoff` and each edge's `weight`, which an agent sets from the counts.
A state whose value changes puts the states that lead to it in a queue. Each step pays for a fixed amount of work on
that queue, so a small problem is always solved and a large one never holds the agent up.
"""

from typing import Any

import numpy as np

from dubio.agents.mdp import solve
from dubio.agents.tabular.tables import epsilon_greedy
from dubio.models import MDP
from dubio.models.mdp.table import Table
from dubio.native.jit import inner, native_in_place


def _fields(whole: str, real: str = "") -> np.dtype:
    return np.dtype([(name, np.int64) for name in whole.split()] + [(name, np.float64) for name in real.split()])


# Edges are in two linked lists, by the pair that they leave and by the state that they enter. Edge 0 ends a list.
_PAIR = _fields("count edge", "mean squares payoff")
_EDGE = _fields("pair target count next_out next_in", "weight")
_STATE = _fields("edge queued", "value announced")
_TALLY = _fields("edges front length credit")
_BUDGET_PER_STEP, _MAX_BUDGET = 300, 3_000_000  # edges and pairs read
_TOLERANCE = 1e-6  # of a value


@inner
def _enqueue(model: Any, state: int) -> None:
    _, _, states, queue, tally = model
    if not states[state].queued:
        states[state].queued, queue[(tally[0].front + tally[0].length) % len(queue)] = 1, state
        tally[0].length += 1


@inner
def _back_up(model: Any, state: int, discount: float, q_values: Any) -> None:
    pairs, edges, states, _, tally = model
    best, work = -np.inf, len(q_values)
    for action in range(len(q_values)):
        pair = pairs[state * len(q_values) + action]
        total, stay, at = 0.0, 0.0, pair.edge
        while at:
            if edges[at].target == state:
                stay += edges[at].weight
            else:
                total += edges[at].weight * states[edges[at].target].value
            at, work = edges[at].next_out, work + 1
        q_values[action] = (pair.payoff + discount * total) / (1 - discount * stay)
        best = max(best, q_values[action])
    states[state].value = best
    if abs(best - states[state].announced) > _TOLERANCE * abs(best):
        states[state].announced, at = best, states[state].edge
        while at:
            _enqueue(model, edges[at].pair // len(q_values))
            at, work = edges[at].next_in, work + 1
    tally[0].credit -= work


@native_in_place
def _choose(model: Any, state: int, discount: float, q_values: Any, epsilon: float, draw: float) -> int:
    _, _, states, queue, tallies = model
    tally = tallies[0]
    tally.credit = min(tally.credit + _BUDGET_PER_STEP, _MAX_BUDGET)
    while tally.length and tally.credit > 0:
        waiting, tally.front, tally.length = queue[tally.front], (tally.front + 1) % len(queue), tally.length - 1
        states[waiting].queued = 0
        _back_up(model, waiting, discount, q_values)
    _back_up(model, state, discount, q_values)
    return epsilon_greedy(q_values, epsilon, draw)


@inner
def _new_edge(model: Any, pair: int, target: int) -> int:
    pairs, edges, states, _, tally = model
    at, tally[0].edges = tally[0].edges, tally[0].edges + 1
    edges[at].pair, edges[at].target = pair, target
    edges[at].next_out, edges[at].next_in = pairs[pair].edge, states[target].edge
    pairs[pair].edge = states[target].edge = at
    return at


@native_in_place
def _record(model: Any, pair: int, reward: float, target: int, spare_edges: int) -> tuple[int, int]:
    pairs, edges, _, _, tally = model
    found = pairs[pair]
    for _ in range(spare_edges if found.count == 0 else 0):
        _new_edge(model, pair, len(model[2]) - 1)
    at = found.edge
    while at and not (edges[at].target == target and edges[at].count):
        at = edges[at].next_out
    edges[at if at else _new_edge(model, pair, target)].count += 1
    found.count, deviation = found.count + 1, reward - found.mean
    found.mean += deviation / found.count
    found.squares += deviation * (reward - found.mean)
    return found.count, tally[0].edges


@native_in_place
def _use_estimates(model: Any, pair: int, actions: int) -> None:
    pairs, edges = model[:2]
    pairs[pair].payoff, at = pairs[pair].mean, pairs[pair].edge
    while at:
        edges[at].weight, at = edges[at].count / pairs[pair].count, edges[at].next_out
    _enqueue(model, pair // actions)


@native_in_place
def _enqueue_all(model: Any, stale: Any) -> None:
    for state in stale:
        _enqueue(model, state)


@native_in_place
def _relink(model: Any) -> None:
    _, edges, states, _, tally = model
    for at in range(1, tally[0].edges):
        states[edges[at].target].edge = 0
    for at in range(1, tally[0].edges):
        edges[at].next_in, states[edges[at].target].edge = states[edges[at].target].edge, at


class CountModel:
    """Pair `s * A + a` is action a in state s. One more state, `end`, stands for the end of an episode."""

    def __init__(self, states: int, actions: int, discount: float, initial_value: float) -> None:
        self.end, self.actions, self.discount, self._q_values = states, actions, discount, np.empty(actions)
        self.pairs, self.states = np.zeros(states * actions, _PAIR), np.zeros(states + 1, _STATE)
        self._edges, self._queue, self._tally = np.zeros(64, _EDGE), np.zeros(states, np.int64), np.zeros(1, _TALLY)
        self._tally["edges"], self._tally["credit"] = 1, _MAX_BUDGET
        self.pairs["payoff"] = self.states["value"][:-1] = self.states["announced"][:-1] = initial_value

    @property
    def _model(self) -> tuple[np.ndarray, ...]:
        return self.pairs, self._edges, self.states, self._queue, self._tally

    @property
    def edges(self) -> np.ndarray:
        return self._edges[1 : self._tally["edges"][0]]

    def choose(self, state: int, epsilon: float, draw: float) -> int:
        """Plans for as long as one step pays for, and chooses an action."""
        return _choose(self._model, state, self.discount, self._q_values, epsilon, draw)

    def record(self, pair: int, reward: float, target: int, spare_edges: int = 0) -> int:
        """Counts a transition, and gives the pair's count. A new pair also gets some edges with no count."""
        count, used = _record(self._model, pair, reward, target, spare_edges)
        if used + spare_edges + 1 >= len(self._edges):
            self._edges = np.concatenate([self._edges, np.zeros_like(self._edges)])
        return count

    def use_estimates(self, pair: int) -> None:
        """From now on, plan with the pair's frequencies and mean reward as they now stand."""
        _use_estimates(self._model, pair, self.actions)

    def edges_of(self, pair: int) -> list[int]:
        """Positions in `edges`."""
        found, at, following = [], self.pairs["edge"].item(pair), self._edges["next_out"]
        while at:
            found.append(at - 1)
            at = following.item(at)
        return found

    def enqueue(self, states: np.ndarray) -> None:
        """The payoffs or weights of these states have changed."""
        _enqueue_all(self._model, states)

    def retarget(self, edges: np.ndarray, targets: np.ndarray) -> None:
        """Points some edges at other states."""
        self.states["edge"][self.edges["target"][edges]] = 0
        self.edges["target"][edges] = targets
        _relink(self._model)

    def replan(self, seen: np.ndarray) -> None:
        """Solves the plan's model outright, on states that no edge leaves."""
        payoffs = self.pairs["payoff"].reshape(self.end, -1)[seen]
        mdp = self._mdp(seen, payoffs, self.edges, self.edges["weight"], 0.0)
        values = solve(mdp, _TOLERANCE * mdp._reward_scale / (1 - self.discount)).values.numpy()
        self.states["value"][seen] = self.states["announced"][seen] = values[:-1]

    def estimated_values(self) -> np.ndarray:
        """`[S, A]`: the best use of the actions that have been tried, if their frequencies are the truth. Else NaN."""
        counts, result = self.pairs["count"].reshape(self.end, -1), np.full((self.end, self.actions), np.nan)
        if len(left := np.flatnonzero(counts.any(1))):
            edges, tried, means = self.edges, counts[left] > 0, self.pairs["mean"].reshape(self.end, -1)[left]
            # A state that was entered but never left is taken to be as bad as any.
            shares, worst = edges["count"] / self.pairs["count"][edges["pair"]], means[tried].min(initial=0)
            mdp = self._mdp(left, np.where(tried, means, -np.inf), edges, shares, worst / (1 - self.discount))
            result[left] = np.where(tried, mdp.action_values(solve(mdp).values).numpy()[:-1], np.nan)
        return result

    def _mdp(self, states: np.ndarray, payoffs: np.ndarray, edges: Any, weights: np.ndarray, elsewhere: float) -> MDP:
        """On `states`, and one more that stands for all others and is worth `elsewhere`."""
        from scipy.sparse import csr_array

        numbers, on = np.full(self.end, len(states)), (edges["target"] < self.end) & (weights > 0)
        numbers[states], (sources, actions) = np.arange(len(states)), np.divmod(edges["pair"][on], self.actions)
        rewards = np.vstack([payoffs, np.full(self.actions, elsewhere)])
        places = numbers[sources] * self.actions + actions, numbers[edges["target"][on]]
        matrix = csr_array((weights[on], places), shape=(rewards.size, len(rewards)))
        return MDP._unchecked(Table.of(matrix, rewards), self.discount)

    @property
    def _tables(self) -> dict[str, np.ndarray]:
        return {"pairs": self.pairs, "edges": self._edges, "states": self.states, "tally": self._tally}

    def snapshot(self) -> dict[str, Any]:
        fields = {key: {name: table[name] for name in table.dtype.names or ()} for key, table in self._tables.items()}
        return fields | {"queue": self._queue}

    def restore(self, snapshot: dict[str, Any]) -> None:
        self._edges, self._queue = np.zeros(len(snapshot["edges"]["pair"]), _EDGE), snapshot["queue"].copy()
        for key, table in self._tables.items():
            for name, values in snapshot[key].items():
                table[name] = values

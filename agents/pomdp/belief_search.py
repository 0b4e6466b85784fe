"""HSVI, PBVI and Perseus: which beliefs to back up. Each is a generator that yields after every backup."""

from collections.abc import Iterator

import numpy as np

from dubio.agents.pomdp.backups import BeliefPoint, Lookahead
from dubio.agents.pomdp.controllers import FiniteStateController
from dubio.agents.pomdp.simulation import reward_scale, sample_index, steps_until
from dubio.agents.pomdp.supports import SupportIndex

Backups = Iterator[None]
_MAX_LINKS = 10_000_000  # in a controller, counted for each state


class BeliefSearch:
    def __init__(self, index: SupportIndex, tolerance: float | None, rng: np.random.Generator) -> None:
        self.root = BeliefPoint(index.first, index.pomdp._start[index.first.states])
        self._index, self._rng, self._tolerance = index, rng, tolerance
        self._discount, self._reward_range = index.pomdp.discount, np.ptp(index.pomdp._rewards)
        self._horizon = steps_until(0.05, index.pomdp, "")
        self._usual_value = reward_scale(index.pomdp) / (1 - self._discount)
        self.backups = self._in_beliefs = self._in_vectors = 0
        self.lower, self.upper = -np.inf, np.inf
        self._visited(self.root)
        self.update_bounds()

    def update_bounds(self) -> None:
        """Renew the bounds at the start belief."""
        self.lower = float(self.root.lower())
        self.upper = float(max(self.lower, min(self.upper, self.root.upper())))

    @property
    def numbers(self) -> int:
        """About how many are held."""
        return self._in_beliefs + self._in_vectors

    @property
    def tolerance(self) -> float:
        size = max(abs(self.lower), abs(self.upper))
        default, rounding = 1e-5 * min(self._reward_range, size), 1e-14 * max(self._usual_value, size)
        return max(default if self._tolerance is None else self._tolerance, rounding)

    @property
    def converged(self) -> bool:
        return self.upper - self.lower <= self.tolerance

    def mixed(self) -> Backups:
        """HSVI trials close the gap. Policy rollouts and policy iteration raise the lower bound sooner."""
        due = 200
        while True:
            if (began := self.backups) >= due:
                yield from self._policy_iteration()
                due = self.backups + max(3 * (self.backups - began), self._horizon // 4, self.backups // 10, 200)
            began = self.backups
            yield from self._hsvi_trial()
            until = 2 * self.backups - began
            while self.backups < until:
                yield from self._policy_rollout()

    def hsvi(self) -> Backups:
        """Heuristic search value iteration (Smith and Simmons, 2005). Each trial aims to halve the gap at the root."""
        while True:
            yield from self._hsvi_trial()

    def pbvi(self) -> Backups:
        """Pineau, Gordon and Thrun (2003), but backups are in place, and new beliefs are sampled, not the farthest."""
        return self._point_based_sweeps(randomized=False)

    def perseus(self) -> Backups:
        """Spaan and Vlassis (2005): skips the beliefs that another's backup has improved. Here their set grows."""
        return self._point_based_sweeps(randomized=True)

    def _hsvi_trial(self) -> Backups:
        """Follows the upper bound's action. The observation is drawn by its excess uncertainty, not maximised."""
        path, point, allowed = [], self.root, max(0.5 * (self.upper - self.lower), 0.9 * self.tolerance)
        for _ in range(self._max_depth()):
            path.append(visit := self._visited(point))
            lookahead = self._lookahead(visit[0])
            action, uppers = lookahead.backup_upper(*visit[1:])
            yield
            successors, allowed = lookahead.successors(action), allowed / max(self._discount, 1e-9)
            excess = uppers - lookahead.lower_after(action) - successors.probs * allowed
            if excess.max() <= 0:
                break
            point = successors.point(sample_index(np.maximum(excess, 0), self._rng))
        for point, position, q_bounds in reversed(path):
            lookahead = self._lookahead(point)
            lookahead.backup_upper(position, q_bounds)
            self._backup_lower(lookahead, self._margin())
            yield
        self.update_bounds()

    def _policy_rollout(self) -> Backups:
        """Follow the policy, epsilon-greedily, and then back up the beliefs met in reverse order."""
        path, epsilon = [self.root], self._rng.random() ** 2 / 2
        for _ in range(self._rng.integers(min(self._horizon, self._max_depth()))):
            path.append(self._sample_successor(path[-1], epsilon))
            yield
        for point in reversed(path):
            self._backup_lower(self._lookahead(point), self._margin())
            yield
        self.update_bounds()

    def _policy_iteration(self) -> Backups:
        """Adopt the controller that the current vectors make, if it is better at the start."""
        controller = FiniteStateController([support for support in self._index.supports if "lower" in vars(support)])
        for position, point in controller.nodes():
            lookahead = self._lookahead(point)
            controller.add_node(point.support, position, lookahead.plan(int(lookahead.lower_values().argmax())))
            yield
            if controller.links > _MAX_LINKS:
                return
        if controller.links:
            yield from controller.evaluate(self._discount, self._index.floor, self._margin() / 10, 4 * self._horizon)
            if controller.at(self.root) > self.root.lower():
                controller.adopt()
                self._in_vectors = 3 * len(controller.values)
                self.update_bounds()

    def _point_based_sweeps(self, randomized: bool) -> Backups:
        found, walked = {(self.root.support, self.root.key): self.root}, 0
        while True:
            while walked <= 20 + self.backups // 16:  # slowly enough for values to settle as the set grows
                point = self.root
                for _ in range(1 + self._rng.integers(min(self._horizon, self._max_depth()))):
                    point, walked = self._sample_successor(point, 0.5), walked + 1
                    if found.setdefault((point.support, point.key), point) is point:
                        self._in_beliefs += 2 * len(point.belief)
                    yield
            points, margin = list(found.values()), 0.1 * (1 - self._discount) * self.tolerance
            before = [point.lower() + margin for point in points] if randomized else []
            for at in self._rng.permutation(len(points)) if randomized else reversed(range(len(points))):
                if not randomized or points[at].lower() <= before[at]:
                    self._backup_lower(self._lookahead(points[at]), margin)
                    yield
            self.update_bounds()

    def _max_depth(self) -> int:
        """Early paths are short, so that the start belief gains something from even a small budget."""
        return 10 + self.backups // 8

    def _margin(self) -> float:
        """The least gain that is worth a vector. All such losses together cannot keep the gap from halving."""
        return min(0.02, 50 / (1 + self.backups)) * (1 - self._discount) * max(self.upper - self.lower, self.tolerance)

    def _lookahead(self, point: BeliefPoint) -> Lookahead:
        lookahead, self.backups = Lookahead(point, self._discount), self.backups + 1
        return lookahead

    def _backup_lower(self, lookahead: Lookahead, margin: float) -> None:
        if alpha := lookahead.backup_lower(margin):
            self._in_vectors += 3 * len(alpha.vector) + 60

    def _sample_successor(self, point: BeliefPoint, epsilon: float) -> BeliefPoint:
        """A successor, by the policy's action or, with probability `epsilon`, by a random one."""
        lookahead, lower = self._lookahead(point), point.support.lower
        if self._rng.random() < epsilon:
            action = int(self._rng.integers(len(point.support.rewards)))
        else:
            action = lower.alphas[lower.best(point.belief[None])[1][0]].action
        successors = lookahead.successors(action)
        return successors.point(sample_index(successors.probs, self._rng))

    def _visited(self, point: BeliefPoint) -> tuple[BeliefPoint, int, np.ndarray]:
        """The belief as it was first met, its position in the upper bound, and bounds on the value of its actions."""
        support, key = point.support, point.key
        if key not in support.visited:
            support.visited[key] = point, support.upper.add(point.belief), point.belief @ support.upper.planes
            self._in_beliefs += 4 * len(point.belief) + 60
        return support.visited[key]

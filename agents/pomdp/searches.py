"""Ways of choosing the beliefs to back up. Each is a generator that yields after every backup, and can stop there."""

from collections.abc import Iterator

import numpy as np

from dubio.agents.pomdp.backups import Lookahead, Point
from dubio.agents.pomdp.controllers import Controller
from dubio.agents.pomdp.regions import Atlas
from dubio.agents.pomdp.simulation import reward_scale, steps_until

Work = Iterator[None]
_MAX_LINKS = 10_000_000  # in a controller, counted for each state


class Search:
    def __init__(self, atlas: Atlas, tolerance: float | None, rng: np.random.Generator) -> None:
        self.root = Point(atlas.first, atlas.pomdp._start[atlas.first.states])
        self._atlas, self._rng, self._given = atlas, rng, tolerance
        self._discount, self._spread = atlas.pomdp.discount, np.ptp(atlas.pomdp._rewards)
        self._reach = steps_until(0.05, atlas.pomdp, "")
        self._usual_value = reward_scale(atlas.pomdp) / (1 - self._discount)
        self.backups = self._in_beliefs = self._in_vectors = 0
        self.lower, self.upper = -np.inf, np.inf
        self._visited(self.root)
        self.measure()

    def measure(self) -> None:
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
        default, rounding = 1e-5 * min(self._spread, size), 1e-14 * max(self._usual_value, size)
        return max(default if self._given is None else self._given, rounding)

    @property
    def converged(self) -> bool:
        return self.upper - self.lower <= self.tolerance

    def mixed(self) -> Work:
        """Trials of HSVI close the gap. Walks of the policy, and policy iteration, raise the lower bound sooner."""
        due = 200
        while True:
            if (began := self.backups) >= due:
                yield from self._iterate()
                due = self.backups + max(3 * (self.backups - began), self._reach // 4, self.backups // 10, 200)
            began = self.backups
            yield from self._trial()
            until = 2 * self.backups - began
            while self.backups < until:
                yield from self._walk()

    def hsvi(self) -> Work:
        while True:
            yield from self._trial()

    def pbvi(self) -> Work:
        """Sweeps over all of a growing set of reachable beliefs."""
        return self._sweeps(skipping=False)

    def perseus(self) -> Work:
        """Sweeps in random order, which skip the beliefs that another's backup has improved."""
        return self._sweeps(skipping=True)

    def _trial(self) -> Work:
        """Smith and Simmons: take the most hopeful action, and the observation that adds most to the gap."""
        path, point, allowed = [], self.root, max(0.5 * (self.upper - self.lower), 0.9 * self.tolerance)
        for _ in range(self._deepest()):
            path.append(visit := self._visited(point))
            ahead = self._ahead(visit[0])
            action, uppers = ahead.lower_upper(*visit[1:])
            yield
            successors, allowed = ahead.successors(action), allowed / max(self._discount, 1e-9)
            excess = uppers - ahead.lower_after(action) - successors.chances * allowed
            if excess.max() <= 0:
                break
            point = successors.point(self._drawn(np.maximum(excess, 0)))
        for point, position, ceilings in reversed(path):
            ahead = self._ahead(point)
            ahead.lower_upper(position, ceilings)
            self._raise(ahead, self._margin())
            yield
        self.measure()

    def _walk(self) -> Work:
        """Follow the policy, but for a few random actions, and then back up the beliefs met from the last."""
        path, daring = [self.root], self._rng.random() ** 2 / 2
        for _ in range(self._rng.integers(min(self._reach, self._deepest()))):
            path.append(self._sampled(path[-1], daring))
            yield
        for point in reversed(path):
            self._raise(self._ahead(point), self._margin())
            yield
        self.measure()

    def _iterate(self) -> Work:
        """Adopt the controller that the current vectors make, if it is better at the start."""
        controller = Controller([region for region in self._atlas.regions if "lower" in vars(region)])
        for position, point in controller.nodes():
            ahead = self._ahead(point)
            controller.wire(point.region, position, ahead.choice(int(ahead.lower_values().argmax())))
            yield
            if controller.links > _MAX_LINKS:
                return
        if controller.links:
            yield from controller.evaluate(self._discount, self._atlas.floor, self._margin() / 10, 4 * self._reach)
            if controller.at(self.root) > self.root.lower():
                controller.adopt()
                self._in_vectors = 3 * len(controller.values)
                self.measure()

    def _sweeps(self, skipping: bool) -> Work:
        found, walked = {(self.root.region, self.root.key): self.root}, 0
        while True:
            while walked <= 20 + self.backups // 16:  # slowly enough for values to settle as the set grows
                point = self.root
                for _ in range(1 + self._rng.integers(min(self._reach, self._deepest()))):
                    point, walked = self._sampled(point, 0.5), walked + 1
                    if found.setdefault((point.region, point.key), point) is point:
                        self._in_beliefs += 2 * len(point.belief)
                    yield
            points, margin = list(found.values()), 0.1 * (1 - self._discount) * self.tolerance
            before = [point.lower() + margin for point in points] if skipping else []
            for at in self._rng.permutation(len(points)) if skipping else reversed(range(len(points))):
                if not skipping or points[at].lower() <= before[at]:
                    self._raise(self._ahead(points[at]), margin)
                    yield
            self.measure()

    def _deepest(self) -> int:
        """Early paths are short, so that the start belief gains something from even a small budget."""
        return 10 + self.backups // 8

    def _margin(self) -> float:
        """The least gain that is worth a vector. All such losses together cannot keep the gap from halving."""
        return min(0.02, 50 / (1 + self.backups)) * (1 - self._discount) * max(self.upper - self.lower, self.tolerance)

    def _ahead(self, point: Point) -> Lookahead:
        ahead, self.backups = Lookahead(point, self._discount), self.backups + 1
        return ahead

    def _raise(self, ahead: Lookahead, margin: float) -> None:
        if alpha := ahead.raise_lower(margin):
            self._in_vectors += 3 * len(alpha.vector) + 60

    def _sampled(self, point: Point, daring: float) -> Point:
        """A successor, by the policy's action or, with probability `daring`, by a random one."""
        ahead, lower = self._ahead(point), point.region.lower
        if self._rng.random() < daring:
            action = int(self._rng.integers(len(point.region.rewards)))
        else:
            action = lower.alphas[lower.best(point.belief[None])[1][0]].action
        successors = ahead.successors(action)
        return successors.point(self._drawn(successors.chances))

    def _drawn(self, weights: np.ndarray) -> int:
        totals = weights.cumsum()
        return int(totals.searchsorted(totals[-1] * (1 - self._rng.random())))

    def _visited(self, point: Point) -> tuple[Point, int, np.ndarray]:
        """The belief as it was first met, its position in the upper bound, and bounds on the value of its actions."""
        region, key = point.region, point.key
        if key not in region.visited:
            region.visited[key] = point, region.upper.add(point.belief), point.belief @ region.upper.planes
            self._in_beliefs += 4 * len(point.belief) + 60
        return region.visited[key]

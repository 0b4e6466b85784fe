"""The search among a hidden Markov model's local maxima, by short runs of EM (Biernacki, Celeux and Govaert, 2003)."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from dubio.inference.state_space.markov.baum_welch import BaumWelch, Optimum, Point
from dubio.inference.state_space.markov.clusters import guessed_states
from dubio.inference.state_space.markov.families import probability_roots

UNUSED = 0.5  # expected visits, below which a state is not in use
_TOLERANCE, _MOST_STEPS = 1e-5, 3000
_TRIAL_TOLERANCE, _TRIAL_STEPS = 0.05, 80
_MIN_GAIN = 0.01  # for which a restart displaces the user's own start
_SAME = 0.3  # the most by which a short run's log likelihood misses the maximum that it leads to
_QUICK = 40  # steps. EM crawls where two states share one regime, which is the usual sign of a poor maximum
_MOST_STARTS = 6
_EXTRA_STARTS = 5  # while the best has a state that is unused or has collapsed
_SAMPLE, _PIECES = 1000, 10  # the fewest steps on which restarts are tried, and the stretches that they come in
_FEW_READINGS = 8  # a collapse onto so few is an accident of the search, and not a feature of the data


class Search:
    """EM from the `start`, and then from guesses. On a long series a guess must first win on a sample of it."""

    def __init__(self, em: BaumWelch, start: Point, rng: np.random.Generator, bar: Any) -> None:
        self._em, self._start, self._rng, self._bar = em, start, rng, bar
        self._is_doubtful = False

    def best(self, starts: int | None) -> Optimum:
        """With None, it stops early if the first start converged quickly and a second has reached the best maximum."""
        best = replace(self._em.maximise(self._start, _TOLERANCE, _MOST_STEPS, self._bar), is_first=True)
        to_beat, is_confirmed = None, False
        self._is_doubtful = best.steps > _QUICK or starts is not None
        for attempt in range((starts or _MOST_STARTS) - 1 + _EXTRA_STARTS * (starts != 1)):
            is_sound = self._is_sound(best)
            if is_sound and (attempt >= (starts or _MOST_STARTS) - 1 or (is_confirmed and not self._is_doubtful)):
                break
            trial = self._trial(self._guess(attempt))
            if is_sound:
                if to_beat is None:
                    to_beat = (best if self._sampled is self._em else self._trial(best.point)).log_likelihood
                is_confirmed = abs(trial.log_likelihood - to_beat) < _SAME
                # A short run may still be climbing.
                hope = 10 * trial.gain if trial.steps >= _TRIAL_STEPS else 0.0
                if not trial.log_likelihood + hope > to_beat + (_MIN_GAIN if self._sampled is self._em else _SAME):
                    continue
            found = self._em.maximise(trial.point, _TOLERANCE, _MOST_STEPS, self._bar)
            is_confirmed = abs(found.log_likelihood - best.log_likelihood) < _SAME
            if self._displaces(found, best):
                best, to_beat = found, None
            elif to_beat is not None and is_confirmed:
                to_beat = max(to_beat, trial.log_likelihood)
        return best

    def _trial(self, point: Point) -> Optimum:
        return self._sampled.maximise(point, _TRIAL_TOLERANCE, _TRIAL_STEPS, self._bar)

    def _collapsed(self, found: Optimum) -> np.ndarray:
        return self._em.family.collapsed(found.point[1])

    def _is_sound(self, found: Optimum) -> bool:
        is_used = np.isfinite(found.log_likelihood) and found.visits.min() >= UNUSED
        return is_used and not self._collapsed(found).any()

    def _displaces(self, found: Optimum, best: Optimum) -> bool:
        """A collapsed state's likelihood is as high as its floor allows, so it cannot be compared with others."""
        if not np.isfinite([found.log_likelihood, best.log_likelihood]).all():
            return found.log_likelihood > best.log_likelihood
        few = _FEW_READINGS + len(self._em.family.y)
        spurious = [bool((each.visits[self._collapsed(each)] < few).any()) for each in (found, best)]
        if spurious[0] != spurious[1]:
            return spurious[1]
        if self._collapsed(found).any() and self._is_sound(best):
            return False
        return found.log_likelihood > best.log_likelihood + _MIN_GAIN

    @cached_property
    def _sampled(self) -> BaumWelch:
        """Whole sequences where they are short. A chain with structural zeros may forbid a start in mid-sequence."""
        em, (roots, values) = self._em, self._start
        wanted, lengths = max(_SAMPLE, 10 * (roots.size + values.size), em.ends[-1] // 50), np.diff(em.ends, prepend=0)
        if em.ends[-1] < 2 * (wanted := wanted * (3 if self._is_doubtful else 1)):
            return em
        starts = em.ends - lengths
        if (roots > 0).all():
            edges = np.union1d(starts, np.arange(0, em.ends[-1], wanted // _PIECES))
            starts, lengths = edges, np.diff(edges, append=em.ends[-1])
        chosen = np.linspace(0, len(starts) - 1, -(-wanted * len(starts) // em.ends[-1])).round().astype(int)
        if len(chosen) == len(starts):
            return em
        steps = np.concatenate([np.arange(starts[i], starts[i] + lengths[i]) for i in chosen])
        return BaumWelch(em.family.at(steps), lengths[chosen].cumsum(), em.free)

    def _guess(self, attempt: int) -> Point:
        em, roots, size = self._sampled, self._start[0], len(self._start[1])
        labels = guessed_states(em.family.features(self._rng), em.ends, size, attempt, self._rng)
        probs = (labels == np.arange(size)[:, None]) + em.family.doubt
        counts = np.ones_like(roots)
        moves = np.bincount(labels[:-1] * size + labels[1:], minlength=size**2).reshape(size, size)
        counts[:-1] += moves + 0.1 * moves.mean(1, keepdims=True)
        return probability_roots(counts * em.free, roots), em.family.restarted(probs, self._rng)

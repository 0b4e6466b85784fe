"""Which of the suspected rows are summaries. The less a row looks like one, the more its numbers have to prove."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np

from dubio.experiments.tables.summaries.arithmetic import Match, Profile, compare, last_place
from dubio.experiments.tables.summaries.words import TOTALS

SUSPICIOUS = 0.1  # the chance below which a row without a word is taken for a summary, for the time being
CONVINCING = 1e-3  # what the chances of all such rows must multiply to
ODD = 0.02  # what a row's chance is multiplied by if it lacks cells that most rows have
_ANY_AGREEMENT = 0.3  # the chance that a cell with few possible values is at their mean
_NESTED = 30  # how many subtotals a larger one may span; the grand total spans any number
_MOST_RESTORED = 4  # rows of data that may have passed for statistics below one summary


@dataclass(frozen=True, eq=False)
class Suspect:
    row: int  # in the file
    position: int  # among the rows that have a number
    values: np.ndarray  # [C]
    neighbour: np.ndarray  # the row above; for the first, the one below
    above: np.ndarray  # [2, C]: the counts and the sums of all rows above
    word: tuple[int, str] | None  # with its column
    odd: bool
    labelled: bool  # whether it has text wherever most rows do

    @cached_property
    def places(self) -> np.ndarray:
        return last_place(self.values)

    @cached_property
    def own(self) -> np.ndarray:
        return np.stack([~np.isnan(self.values), np.nan_to_num(self.values)])


@dataclass(frozen=True, eq=False)
class Whole:
    """The table: the counts and sums `[2, C]` of its `rows`, and how many of those are odd."""

    tally: np.ndarray
    rows: int
    odd: int
    like: Profile


def judge(suspects: list[Suspect], whole: Whole) -> tuple[list[int], list[int]]:
    """The summaries, and the rows that stay in spite of a doubt. A hint that ordinary rows share is withdrawn."""
    trial = _Trial(suspects, whole)
    # "Average" may be a grade, and then one such row in many will agree with a mean.
    confirmed = Counter(suspect.word for suspect in trial.found)
    if ordinary := {
        word
        for word, uses in trial.uses.items()
        if uses > 1 and (3 * confirmed[word] < 2 * uses or trial.word_chances.get(word, 0) > SUSPICIOUS / 10)
    }:
        # A person called Max does not make data of the Max that stands with a Mean.
        spared = {suspect for suspect, word in trial.stands_with.items() if word not in ordinary}
        suspects = [replace(s, word=None) if s.word in ordinary and s not in spared else s for s in suspects]
        trial = _Trial(suspects, whole)
    if 0 < 3 * sum(suspect.odd for suspect in trial.found) < 2 * whole.odd:
        trial = _Trial(suspects, whole, odd=1)
    doubtful = trial.doubtful
    if trial.chances and math.prod(trial.chances) > CONVINCING:
        doubtful += [int(suspect.row) for suspect in trial.found if suspect.position == whole.rows - 1]
        trial = _Trial(suspects, whole, by_numbers_alone=False)
    found = sorted(int(suspect.row) for suspect in trial.found)
    return found, sorted(set(doubtful) - set(found))


class _Trial:
    """Goes down the suspects. A summary ends a block of rows, and is left out of every later sum."""

    def __init__(self, suspects: list[Suspect], whole: Whole, odd: float = ODD, by_numbers_alone: bool = True) -> None:
        self.found: list[Suspect] = []
        self.doubtful: list[int] = []
        self.chances: list[float] = []  # of the summaries that have no word
        self.word_chances: dict[Any, float] = {}  # of all the rows that have a word and no other hint
        self.uses: Counter[Any] = Counter(suspect.word for suspect in suspects if suspect.word)
        self._like, self._rows, self._odd, self._by_numbers_alone = whole.like, whole.rows, odd, by_numbers_alone
        self.stands_with: dict[Suspect, Any] = {}  # the word, in the same column, of the row that matches in its run
        self._left_out, self._cuts = np.zeros_like(whole.tally), [np.zeros_like(whole.tally)]
        self._tail: list[Suspect] = []  # the last rows found, if they only follow one that matches
        top, *runs = _runs(suspects)
        for run in runs:
            self._consider(run)
        below = whole.tally - self._left_out - sum(suspect.own for suspect in top)
        if any(self._is_summary(suspect, top, below[:, None], False) for suspect in top):
            self.found += top

    def _consider(self, run: list[Suspect]) -> None:
        run, restored, matching = self._bounded(run)
        blocks, follows = self._blocks(run, restored), self._follows(run)
        if not any(self._is_summary(suspect, run, blocks, follows) for suspect in run):
            return
        self.found[len(self.found) - len(restored) :] = run
        self._left_out = self._left_out - sum(suspect.own for suspect in restored)
        self._cuts += [] if follows else [run[0].above - self._left_out]
        self._left_out = self._left_out + sum(suspect.own for suspect in run)
        self._tail = run[run.index(matching) + 1 :] if matching else [*self._tail, *run] * follows
        if matching and matching.word:
            self.stands_with |= {s: matching.word for s in run if s.word and s.word[0] == matching.word[0]}

    def _bounded(self, run: list[Suspect]) -> tuple[list[Suspect], list[Suspect], Suspect | None]:
        """A row with "5 min late" passes for a statistic if it adjoins a mean, which then matches only with it as data.

        Returns the run without such rows at its start, those at the end of the last run, and the row that matches.
        """
        if len(run) == 1 and not (self._tail or self._follows(run)):
            return run, [], None
        tail = [] if self._follows(run) else self._tail[-_MOST_RESTORED:]
        for count, start in product(range(len(tail) + 1), range(len(run))):
            blocks = self._blocks(rest := run[start:], restored := tail[len(tail) - count :])
            for suspect in rest:
                if self._compare(suspect, rest, blocks).is_exact.any():
                    return rest, restored, suspect
        return run, [], None

    def _follows(self, run: list[Suspect]) -> bool:
        return bool(self.found) and self.found[-1].position + 1 == run[0].position

    def _blocks(self, run: list[Suspect], restored: list[Suspect]) -> np.ndarray:
        """The counts and sums of the data since each recent summary, and since the start."""
        cuts, above = self._cuts, run[0].above - self._left_out + sum(suspect.own for suspect in restored)
        starts = cuts[max(1, len(cuts) - _NESTED) : len(cuts) - self._follows(run)]
        return above[:, None] - np.stack([*reversed(starts), cuts[0]], 1)

    def _compare(self, suspect: Suspect, run: list[Suspect], blocks: np.ndarray) -> Match:
        return compare(suspect.values, suspect.places, run[0].neighbour, blocks, self._like)

    def _is_summary(self, suspect: Suspect, run: list[Suspect], blocks: np.ndarray, follows: bool) -> bool:
        match = self._compare(suspect, run, blocks)
        to_end = self._rows - 1 - run[-1].position
        if suspect.word:
            return follows or self._confirms_word(suspect, match, blocks, not to_end or not run[0].position)
        if not match.is_exact.any():
            return False
        best = int(np.where(match.is_exact, match.chance, np.inf).argmin())
        chance, has_sum, rows = float(match.chance[best]), match.sums[best] > 0, int(match.rows[best])
        at_edge = to_end <= 1 or not suspect.position
        if not has_sum and not follows and (suspect.labelled or match.numbered[best] or not (at_edge or suspect.odd)):
            # A run with a name of its own can lie at the mean of the others, by design or by luck.
            self.doubtful += [int(suspect.row)] * (at_edge and chance < CONVINCING)
            return False
        if chance == 1 or not self._by_numbers_alone:
            return False
        chance *= (1 if at_edge or follows else rows) * (self._odd if suspect.odd else 1)
        self.chances += [chance] * (chance < SUSPICIOUS)
        return chance < SUSPICIOUS

    def _confirms_word(self, suspect: Suspect, match: Match, blocks: np.ndarray, at_edge: bool) -> bool:
        says_total, once = suspect.word and suspect.word[1] in TOTALS, self.uses[suspect.word] == 1
        hinted = says_total or suspect.odd
        agreeing = match.sums + match.means
        confirmed = (agreeing > 0) & (match.misses <= (agreeing if hinted else 0))
        if not hinted and confirmed.any():
            chance = float(np.minimum(match.chance, _ANY_AGREEMENT**agreeing)[confirmed].min())
            self.word_chances[suspect.word] = self.word_chances.get(suspect.word, 1) * chance
            if once and chance * (1 if at_edge else match.rows.max()) > SUSPICIOUS:
                self.doubtful += [int(suspect.row)] * at_edge
                return False
            return once or suspect.position > 0
        if confirmed.any() or (says_total and self._rows > 2 and ((match.rows == 1) & (match.misses == 0)).any()):
            return True
        if once and at_edge:
            # A total that was not brought up to date still stands out. A firm that is called Total does not.
            count, total = blocks[:, -1]
            near_sum = (np.abs(suspect.values - total) < np.abs(total) / 3) & (count > 2)
            if says_total and (suspect.odd or near_sum.any()):
                return True
            self.doubtful += [int(suspect.row)] * bool(hinted)
        return False


def _runs(suspects: list[Suspect]) -> list[list[Suspect]]:
    """Neighbours with different words, such as Min, Max and Mean, stand or fall together."""
    runs: list[list[Suspect]] = []
    for suspect in suspects:
        last = runs[-1] if runs else []
        adjoins = last and last[-1].word and last[-1].position + 1 == suspect.position
        # The first may be data by someone called Max, so its word may come again.
        if adjoins and suspect.word and suspect.word not in [other.word for other in last[1:] or last]:
            last.append(suspect)
        else:
            runs.append([suspect])
    return runs

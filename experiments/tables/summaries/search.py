"""One pass over a table that keeps the few rows which might be summaries, each with the running sums above it."""

from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dubio.core.errors import listing
from dubio.core.progress import note
from dubio.experiments.tables.options import ReadOptions, has_decimal_comma
from dubio.experiments.tables.summaries.arithmetic import Profile, compare
from dubio.experiments.tables.summaries.verdict import ODD, SUSPICIOUS, Suspect, Whole, judge
from dubio.experiments.tables.summaries.words import TOTALS, summary_words
from dubio.experiments.tables.units import blank_words, split_units, text_cells

_LAST_ROWS = 4  # of a chunk, which may be the table's last
_MOST_TOTALS, _MOST_MEANS = 50_000, 5_000  # rows that are kept for one word in one column


class SummarySearch:
    def __init__(self, options: ReadOptions) -> None:
        self._decimal_comma = has_decimal_comma(options)
        self._blanks = pa.array(blank_words(options.blank or ()))
        self._suspects: list[Suspect] = []
        self._worded: Counter[tuple[int, str]] = Counter()
        self._seen = 0  # rows with a number
        self._odd = 0  # those that lack a cell which most have

    def add(self, chunk: pd.DataFrame) -> None:
        if chunk.empty:
            return
        texts = [text_cells(column) for _, column in chunk.items()]
        filled = chunk.notna().to_numpy()
        if not self._seen:
            self._choose_columns(chunk, texts, filled)
        values = np.full((len(chunk), len(self._numeric)), np.nan, order="F")
        for at, column in enumerate(self._numeric):
            values[:, at] = self._numbers(chunk.iloc[:, column], texts[column])
        if not (used := ~np.isnan(values).all(1)).any():  # a footnote has no number
            return
        if not self._seen:
            self._like = Profile.of(values[used][:2000])
            self._tally, self._start = np.zeros((2, 2, len(self._numeric)))
            self._previous = values[used][:2][-1]
        values, filled, rows = values[used], filled[used], chunk.index[used]
        present = filled.copy()
        present[:, self._numeric] = ~np.isnan(values)
        words = self._words([text.filter(used) for text in texts], filled & ~present)
        odd = ~present[:, self._full].all(1)
        self._odd += int(odd.sum())
        labelled = present[:, self._labels].all(1) & bool(self._labels)
        own = np.stack([~np.isnan(values), np.nan_to_num(values)])
        tallies = np.concatenate([self._tally[:, None], own], 1).cumsum(1)
        neighbours = np.vstack([self._previous, values])
        ends = [*range(len(values))[: 2 * (not self._seen)], *range(len(values))[-_LAST_ROWS:]]
        for at in sorted({*words, *ends, *self._subtotals(values, neighbours, tallies, odd)}):
            numbers = values[at].copy(), neighbours[at].copy(), tallies[:, at].copy()
            self._suspects.append(Suspect(rows[at], self._seen + at, *numbers, words.get(at), odd[at], labelled[at]))
        self._tally, self._previous, self._seen = tallies[:, -1].copy(), values[-1].copy(), self._seen + len(values)

    def rows(self, path: Path) -> np.ndarray:
        """The numbers of the rows to leave out, of which the user is told."""
        if not self._seen:
            return np.array([], int)
        found, doubtful = judge(self._suspects, Whole(self._tally, self._seen, self._odd, self._like))
        if found:
            which = "row {}, which sums or averages" if len(found) == 1 else "rows {}, which sum or average"
            note(f"{path}: left out {which.format(listing(found))} other rows (--keep-totals keeps such rows)")
        for row in doubtful:
            note(f"warning: {path}, row {row} counts as data; delete it if it is a summary of other rows")
        return np.array(found, int)

    def _choose_columns(self, chunk: pd.DataFrame, texts: list[pa.Array], filled: np.ndarray) -> None:
        named = [at for at, name in enumerate(chunk.columns) if name]
        counts = {at: (~np.isnan(self._numbers(chunk.iloc[:500, at], texts[at][:500]))).sum() for at in named}
        self._numeric = [at for at in named if 2 * counts[at] >= max(1, filled[:500, at].sum())]
        self._full = [at for at in named if filled[:, at].mean() > 0.6]
        self._labels = [at for at in self._full if at not in self._numeric]

    def _numbers(self, column: pd.Series, text: pa.Array) -> np.ndarray:
        """NaN for whatever is no finite number. A doubtful spelling is refused later, if the column is used."""
        if column.dtype.kind in "iuf":
            values = column.to_numpy(np.float64, na_value=np.nan)
        else:
            values = self._parsed(text).to_numpy(zero_copy_only=False)
        if column.dtype == object:
            values = np.fmax(values, [cell if type(cell) in (int, float) else np.nan for cell in column])
        return np.where(np.abs(values) < 1e100, values, np.nan)

    def _parsed(self, text: pa.Array) -> pa.Array:
        if not self._decimal_comma:
            with suppress(pa.ArrowInvalid):
                return text.cast(pa.float64())
        # Only for full-width digits, since it would also make 10m2 of 10m².
        text = pc.if_else(pc.match_substring_regex(text, "[\uff10-\uff19]"), pc.utf8_normalize(text, "NFKC"), text)
        text = pc.replace_substring(split_units(text)[0], "\u2212", "-")
        text = pc.replace_substring_regex(text, r"[^-\d,eE]" if self._decimal_comma else r"[^-\d.eE]", "")
        text = pc.replace_substring(text, ",", ".")
        return pc.if_else(pc.match_substring_regex(text, r"^-?\d*\.?\d+([eE]-?\d+)?$"), text, None).cast(pa.float64())

    def _words(self, texts: list[pa.Array], not_numbers: np.ndarray) -> dict[int, tuple[int, str]]:
        """The column and the word, by position, of the rows that are called a summary."""
        found: dict[int, tuple[int, str]] = {}
        for column, text in enumerate(texts):
            if text.null_count == len(text) or (column in self._numeric and not not_numbers[:, column].any()):
                continue
            for word, positions in summary_words(text, self._blanks).items():
                self._worded[column, word] += len(positions)
                # An ordinary label is in many rows, or in neighbouring ones; only totals are nested.
                common = 2 * len(positions) > len(text) + 2 or (
                    word not in TOTALS and (np.diff(positions) == 1).sum() > 1
                )
                if not common and self._worded[column, word] <= (_MOST_TOTALS if word in TOTALS else _MOST_MEANS):
                    for at in positions.tolist():
                        if at not in found or self._worded[column, word] < self._worded[found[at]]:
                            found[at] = (column, word)
        return found

    def _subtotals(self, values: np.ndarray, neighbours: np.ndarray, tallies: np.ndarray, odd: np.ndarray) -> list[int]:
        """The rows that, with no word to say so, agree with those since the last such row."""
        found, at, width = [], 0, 64
        while at < len(values):
            part = slice(at, min(at + width, len(values)))
            block = tallies[:, part] - self._start[:, None]
            match = compare(values[part], self._like.place, neighbours[part], block, self._like)
            surprise = match.chance * match.rows * np.where(odd[part], ODD, 1)
            hits = (match.misses == 0) & (match.chance < 1) & (surprise < SUSPICIOUS) & ((match.sums > 0) | odd[part])
            if hits.any():
                found.append(at + int(hits.argmax()))
                at, width, self._start = found[-1] + 1, 64, tallies[:, found[-1] + 1].copy()
            else:
                at, width = part.stop, 4 * width
        return found

"""From a column of cells, as people type them, to numbers, dates, booleans or text. Nothing ambiguous is guessed."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from numbers import Real
from typing import Any, Literal

import numpy as np
import pandas as pd

from dubio.core.errors import InputError

Kind = Literal["number", "date", "boolean", "text"]

# These are blank in every kind of column but text, where "NA" may be a region and "None" an additive.
BLANKS = ("na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none")
_BOOLEANS = {"true": True, "false": False}
_NUMBER = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)", re.IGNORECASE)
_DECORATED_NUMBER = re.compile(r"[^\w]{0,3}\d([\d.,:' ]*\d)?(e[-+]?\d+)?(?!-\w)(?P<unit>\D{0,8})", re.IGNORECASE)
_CURRENCY = re.compile(r"^([A-Z]{1,2}\$|USD|EUR|GBP|CHF|INR|JPY|CNY|CAD|AUD|Rs\.?|kr\.?) ?(?=\d)")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_TIME = r"(?P<time>,?[t ]\d\d?:\d\d.*)?"
_TWO_WAY_DATE = re.compile(rf"(\d\d?)([-/.])(\d\d?)\2(\d{{4}}|\d\d){_TIME}", re.IGNORECASE)
_PLAIN_DATE = re.compile(
    rf"(\d{{4}}([-/.])\d\d?\2\d\d?|(19|20)\d\d-(0\d|1[012])|\d\d?[-. ]+{_MONTH}[-, ]+(\d\d){{1,2}}"
    rf"|{_MONTH}( \d\d?,)?[- ]\d{{4}}|{_MONTH} \d\d? \d{{4}}){_TIME}",
    re.IGNORECASE,
)


@dataclass(frozen=True, kw_only=True)
class Spelling:
    """How a table writes its values, and how its owner can settle a doubt.

    `remedies` ends the messages about "decimal_comma", "thousands", "day_first", "blank" and "text".
    """

    remedies: Mapping[str, str]
    decimal_comma: bool = False
    thousands: str | None = None
    day_first: bool | None = None


def tidy(text: str) -> str:
    """Text without the differences that cannot be seen: spaces of any kind, and two ways to store an accent."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def as_label(cell: Any) -> str:
    """A cell as a category. A code is the same one whether it is stored as 3, 3.0 or "3"."""
    if isinstance(cell, float | np.floating) and float(cell).is_integer():
        return str(int(cell))
    return tidy(str(cell))


def typed(cells: pd.Series, kind: Kind | None, spelling: Spelling, place: Callable[[Any], str]) -> pd.Series:
    """`cells` as float64, datetime64 in UTC, boolean or text objects; `kind=None` goes by what most cells hold.

    `place(label)` names the row with that index label, and the column, in a message.
    """
    if cells.dtype.kind in "iuf" and kind in (None, "number"):
        return pd.Series(cells.to_numpy(np.float64, na_value=np.nan), cells.index, name=cells.name)
    if cells.dtype.kind == "m" and kind in (None, "number"):
        return cells / pd.Timedelta(days=1)
    if cells.dtype.kind == "M" and kind in (None, "date"):
        return pd.to_datetime(cells, utc=True).dt.tz_localize(None).astype("datetime64[us]")
    if isinstance(cells.dtype, pd.ArrowDtype) and (plain := _cast(cells, kind, spelling)) is not None:
        return plain
    column = _Column(cells, spelling, place, kind_is_open=kind is None)
    if kind in (None, "number") and (numbers := column.plain_numbers()) is not None:
        return column.spread(numbers, np.float64)
    kind = kind or likeliest_kind(column.values)
    if kind == "text":
        return column.spread([as_label(value) or None for value in column.values], object)
    if kind == "date":
        return column.spread(column.dates(), "datetime64[us]")
    read, dtype = (column.number, np.float64) if kind == "number" else (column.boolean, "boolean")
    return column.spread([None if _is_blank(value) else read(value) for value in column.values], dtype)


def _cast(cells: pd.Series, kind: Kind | None, spelling: Spelling) -> pd.Series | None:
    """Arrow's reading of a column of text that holds only plain numbers or only ISO dates, and blanks."""
    if cells.dtype.kind != "U" or kind not in (None, "number", "date"):
        return None
    if kind != "date" and not spelling.decimal_comma:
        with suppress(ValueError):
            return _numbers(cells)
    cells = cells.mask(cells.str.lower().isin(BLANKS))
    with suppress(ValueError):
        if kind != "date" and not spelling.decimal_comma:
            return _numbers(cells)
        if kind != "date" and not cells.str.contains(".", regex=False).any():
            return _numbers(cells.str.replace(",", ".", regex=False))
    if kind != "number" and cells.str.fullmatch(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d)?)?").all():
        with suppress(ValueError):
            return cells.astype("timestamp[us][pyarrow]").astype("datetime64[us]")
    return None


def _numbers(cells: pd.Series) -> pd.Series:
    numbers = cells.astype("float64[pyarrow]").to_numpy(np.float64, na_value=np.nan)
    return pd.Series(numbers, cells.index, name=cells.name, copy=False)


def kind_of(column: pd.Series) -> Kind:
    """The kind of a column that `typed` returned."""
    kinds: dict[str, Kind] = {"f": "number", "M": "date", "b": "boolean"}
    return kinds.get(column.dtype.kind, "text")


def _plain(text: str) -> str:
    return unicodedata.normalize("NFKC", text).replace("\u2212", "-").strip()


def _is_blank(value: Any) -> bool:
    return isinstance(value, str) and (not value.strip() or value.strip().lower() in BLANKS)


def looks_like(value: Any) -> str:
    """A kind, or the letters that follow a number, after a "#"."""
    if isinstance(value, bool | np.bool_):
        return "boolean"
    if isinstance(value, Real | Decimal):
        return "number"
    if isinstance(value, date | np.datetime64 | pd.Period):
        return "date"
    text = _plain(str(value))
    if _NUMBER.fullmatch(text):
        return "number"
    if text.lower() in _BOOLEANS:
        return "boolean"
    if _PLAIN_DATE.fullmatch(text) or _TWO_WAY_DATE.fullmatch(text):
        return "date"
    text = _CURRENCY.sub("", text)
    if match := _DECORATED_NUMBER.fullmatch(text):
        return f"#{match['unit']}" if match["unit"][:1].isalpha() else "number"
    return "text"


def likeliest_kind(values: Sequence[Any]) -> Kind:
    """Each distinct value has one vote, so that one word cannot outvote the numbers by being repeated."""
    looks = [looks_like(value) for value in values if not _is_blank(value)]
    if not looks:
        return "number"
    # "12kg" and "15kg" are measurements, but "1a" and "1b" are labels.
    one_unit = len({look for look in looks if look[0] == "#"}) == 1
    # So are "900g" and "1.2kg": labels have no decimals.
    one_unit |= any(re.fullmatch(r"\d+[.,]\d+[^\W\d]+", _plain(str(value))) for value in values)
    looks = ["number" if one_unit and look[0] == "#" else look for look in looks]
    kinds: tuple[Kind, ...] = ("number", "date", "boolean")
    return next((kind for kind in kinds if 2 * looks.count(kind) >= len(looks)), "text")


def day_comes_first(texts: Iterable[str]) -> bool | None:
    """What the first date that can be read in only one way shows, if there is one."""
    for text in texts:
        if (match := _TWO_WAY_DATE.fullmatch(_plain(text))) and (int(match[1]) > 12 or int(match[3]) > 12):
            return int(match[1]) > 12
    return None


class _Column:
    """A column's distinct values, so that each is read once."""

    def __init__(self, cells: pd.Series, spelling: Spelling, place: Callable[[Any], str], kind_is_open: bool) -> None:
        self._cells, self._spelling, self._place, self._kind_is_open = cells, spelling, place, kind_is_open
        try:
            self._codes, values = pd.factorize(cells if cells.dtype.kind == "U" else cells.to_numpy(object))
        except TypeError:
            raise InputError(f"{place(cells.index[0])} holds a list or a record, not one value") from None
        self.values = list(values)

    def spread(self, results: list[Any], dtype: Any) -> pd.Series:
        # A blank has the code -1.
        column = pd.Series([*results, None], dtype=dtype).iloc[self._codes]
        return column.set_axis(self._cells.index).rename(self._cells.name)

    def plain_numbers(self) -> list[float] | None:
        """The quick way for the usual column, which Python's `float` reads as `number` does, but for "1_000"."""
        try:
            plain = not self._spelling.decimal_comma and "_" not in "".join(self.values)
            return list(map(float, self.values)) if plain else None
        except (TypeError, ValueError):
            return None

    def _refuse(self, value: Any, problem: str, *remedies: str) -> InputError:
        row = int(np.argmax(self._codes == self.values.index(value)))
        advice = [self._spelling.remedies.get(key, "") for key in remedies if key != "text" or self._kind_is_open]
        ending = ", or ".join(["correct it", *filter(None, advice)])
        return InputError(f"{self._place(self._cells.index[row])}: {str(value)[:60]!r} {problem}; {ending}")

    def number(self, value: Any) -> float:
        if isinstance(value, Real | Decimal | np.bool_):
            return float(value)
        text, comma = _plain(str(value)), self._spelling.decimal_comma
        group = re.escape(self._spelling.thousands or " ")
        if re.fullmatch(rf"[-+]?[1-9]\d{{0,2}}({group}\d{{3}})+({',' if comma else '[.]'}\d*)?", text):
            text = re.sub(group, "", text)
        if _NUMBER.fullmatch(number := text.translate(str.maketrans(",.", ".,")) if comma else text):
            return float(number)
        if re.match(r"[<>≤≥]=?\s*[-+.,]?\d", text):  # as a blank it would lose what it does say
            raise self._refuse(value, "is not a number but a limit of detection, for which one must stand in", "text")
        if not re.fullmatch(r"[-+]?[\d.,' ]*\d(e[-+]?\d+)?", text, re.IGNORECASE):
            raise self._refuse(value, "is not a number", "blank", "text")
        if comma:
            raise self._refuse(value, "is not a number with a decimal comma", "thousands")
        raise self._refuse(value, "is not a number with a decimal point", "decimal_comma", "thousands", "text")

    def boolean(self, value: Any) -> bool:
        label = as_label(value).lower()
        if label not in (*_BOOLEANS, "0", "1"):
            raise self._refuse(value, "is neither true nor false", "blank", "text")
        return label in ("true", "1")

    def dates(self) -> list[Any]:
        two_way = {
            value: match
            for value in self.values
            if isinstance(value, str) and (match := _TWO_WAY_DATE.fullmatch(_plain(value)))
        }
        day_first = self._day_comes_first(two_way)
        return [None if _is_blank(value) else self._date(value, two_way.get(value), day_first) for value in self.values]

    def _day_comes_first(self, two_way: dict[str, re.Match[str]]) -> bool:
        if self._spelling.day_first is not None:
            return self._spelling.day_first
        if (shown := day_comes_first(two_way)) is not None:
            return shown
        for value, match in two_way.items():
            # No country writes the month first with dots.
            if match[2] != "." and int(match[1]) != int(match[3]):
                raise self._refuse(value, "could have its day or its month first", "day_first")
        return True

    def _date(self, value: Any, two_way: re.Match[str] | None, day_first: bool) -> Any:
        if looks_like(value) != "date":
            raise self._refuse(value, "is not a date such as 2024-01-31", "blank", "text")
        spelled = _plain(value) if isinstance(value, str) else value
        if two_way:
            day, month = (two_way[1], two_way[3]) if day_first else (two_way[3], two_way[1])
            if int(month) > 12:
                raise self._refuse(value, f"does not have its {'day' if day_first else 'month'} first", "day_first")
            spelled = f"{month}/{day}/{two_way[4]}{two_way['time'] or ''}"
        try:
            moment = spelled.to_timestamp() if isinstance(spelled, pd.Period) else pd.Timestamp(spelled)
        except (ValueError, OverflowError):
            raise self._refuse(value, "is not a date such as 2024-01-31", "blank", "text") from None
        if isinstance(value, str) and str(moment.year) not in value and moment.year > date.today().year + 10:
            raise self._refuse(
                value, f"could be in {moment.year - 100} or {moment.year}, so it needs a four-digit year"
            )
        return moment if moment.tzinfo is None else moment.tz_convert(None)

"""Numbers that are written with their unit, and a row of units under the header."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dubio.core.columns.cells import BLANKS, looks_like
from dubio.experiments.tables.formats import TEXT

# In RE2's syntax, which Arrow runs. A unit has digits only after a space or a slash: "10 m2" has one, "2x4" has none.
_SPACE = r"[ \x{a0}\x{202f}\x{2009}]"
_SIGNS = r"$¢-¥\x{20a0}-\x{20cf}"
_CURRENCY = rf"[A-Z]{{0,2}}[{_SIGNS}]|USD|EUR|GBP|CHF|INR|JPY|CNY|CAD|AUD|Rs\.?|kr\.?"
# Ranges, since RE2 takes 40 ms to compile this with its class of all letters.
_LETTERS = rf"A-Za-z{_SIGNS}%‰°µºÀ-ÖØ-\x{{52f}}\x{{2100}}-\x{{214f}}\x{{3040}}-\x{{d7af}}"
_LETTER, _REST = f"[{_LETTERS}]", rf"[{_LETTERS}\d¹²³/^·*.()⁻-]"
_QUANTITY = (
    rf"^(?P<sign>[-+\x{{2212}}]?)(?P<before>{_CURRENCY})?{_SPACE}?"
    rf"(?P<number>[-+\x{{2212}}]?[.,]?\d(?:(?:[\d.,']|{_SPACE})*\d)?(?:[eE][-+]?\d+)?)"
    rf"(?P<after>{_SPACE}+(?:{_LETTER}|1?/){_REST}{{0,11}}(?: [A-Za-z]{{1,3}})?"
    rf"|{_LETTER}{{1,8}}[²³]?|{_LETTER}{{0,8}}/{_LETTER}{_REST}{{0,8}})?$"
)
_LOSS = rf"^\((.*[{_SIGNS}].*)\)$"  # accountants put a negative sum of money in brackets
_NO_UNIT = r"[(\[]?[-\u2013\u2014]*[)\]]?"
_UNIT = re.compile(
    r"[(\[].*[)\]]|[^#]*([%‰°$€£¥^·]|\w\w/\w|[\w]/\w\w|[gm1]/[lLsh]).*"
    r"|[kMGcdmμunp]?(m[23]?|g|s|[lL]|M|mol|Pa|bar|Hz|V|A|Wh?|J|N|K|eV)"
    r"|(?i:deg ?[cf]?|[cf]|h|hrs?|min|sec|(second|minute|hour|day|week|month|year)s?|rpm|pp[mb]|psi|atm|eq(uiv)?\.?"
    r"|percent|pct|usd|eur|gbp|lbs?|oz|ft|in|mph|k?cal|db|pcs)"
)


def text_cells(column: pd.Series) -> pa.Array:
    """A column's cells that are text; the others are null."""
    if column.dtype == TEXT:
        return pa.chunked_array(pa.array(column)).combine_chunks() if column.size else pa.array([], pa.string())
    if column.dtype.kind != "O":
        return pa.nulls(len(column), pa.string())
    return pa.array([cell if isinstance(cell, str) else None for cell in column.to_numpy(object)], pa.string())


def split_units(text: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Each cell's number, as it is spelled, and its unit, which may be "". Both are null where there is no number."""
    text = pc.replace_substring_regex(text, _LOSS, r"-\1")
    parts = pc.extract_regex(text, _QUANTITY)
    sign, before, number, after = (pc.struct_field(parts, name) for name in ("sign", "before", "number", "after"))
    unit = pc.binary_join_element_wise(before, pc.utf8_trim_whitespace(after), "")
    return pc.binary_join_element_wise(sign, number, ""), unit


def same_unit(unit: str) -> str:
    """What two spellings of one unit share: the two signs for micro, and "day" and "days". Case counts."""
    unit = unicodedata.normalize("NFKC", unit).replace("º", "°")
    return unit.removesuffix("s") if unit.isalpha() and (len(unit) > 3 or unit in ("hrs", "lbs")) else unit


def blank_words(given: Sequence[str]) -> list[str]:
    """All that stand for no value among numbers, in lower case."""
    return [*BLANKS, *(word.lower() for word in given)]


def row_of_units(cells: pd.DataFrame, blank: Sequence[str]) -> dict[str, str] | None:
    """The units by column, if the first row holds no value, and has units above the columns of numbers."""
    if cells.empty:
        return None
    dashes = [bool(re.fullmatch(_NO_UNIT, str(cell))) for cell in cells.iloc[0].dropna()]
    if len(dashes) > 1 and all(dashes):
        return {}
    words = blank_words(blank)
    units, others = {}, []
    for (name, column), cell in zip(cells.iloc[1:50].items(), cells.iloc[0], strict=True):
        if pd.isna(cell) is True or str(cell).lower() in words or not name or re.fullmatch(_NO_UNIT, str(cell)):
            continue
        if not isinstance(cell, str) or (looks_like(cell) != "text" and not cell.startswith("1/")):
            return None
        if _holds_numbers(column):
            units[name] = cell
        else:
            others.append(cell in set(map(str, column)))
    known = any(_UNIT.fullmatch(unicodedata.normalize("NFKC", unit)) for unit in units.values())
    # A run with "failed" for its outcomes has labels beside them.
    plausible = (known and not any(others)) or (len(set(units.values())) > 1 and not others and len(cells) > 1)
    return units if plausible else None


def _holds_numbers(column: Any) -> bool:
    looks = [looks_like(cell) for cell in column.dropna()]
    return 2 * looks.count("number") >= len(looks)

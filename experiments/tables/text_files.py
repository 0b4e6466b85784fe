"""The rows of a CSV file and its relatives, a line at a time."""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

from dubio.core.arrays import loosely
from dubio.core.errors import InputError
from dubio.core.progress import note
from dubio.experiments.tables.formats import HEADER_WITHIN, Sheet
from dubio.experiments.tables.options import ReadOptions, has_decimal_comma

_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_SIGNATURES = {
    b"PK\x03\x04": "it is a workbook or a zip archive; end its name in .xlsx, or unpack it",
    b"PAR1": "it is a Parquet file; end its name in .parquet",
    b"\x1f\x8b": "it is compressed; end its name in .gz",
    b"\xd0\xcf\x11\xe0": "it is an old Excel workbook; save it as xlsx or CSV first",
    b"\x28\xb5\x2f\xfd": "it is compressed with zstd; unpack it first",
}
_DECIMAL_POINT = re.compile(r"(?<![\d.])(0\.\d+|\d+\.(\d\d?|\d{4,})|\d{4,}\.\d+)(?![\d.])")
_COUNTER = re.compile(r"run|trial|exp(eriment)?|sample|row|index|id|n[or]?\.?|#")


def text_sheet(path: Path, needed: Sequence[str], options: ReadOptions) -> Sheet:
    lines = _lines(path, options.encoding)
    head = list(islice(lines, HEADER_WITHIN))
    if options.separator is None:
        separator = _separator(head, needed, has_decimal_comma(options))
    else:
        separator = {"tab": "\t", r"\t": "\t", "space": " "}.get(options.separator, options.separator)
        if len(separator) != 1 or separator in '"\r\n':
            raise InputError(f"--separator takes one mark, such as ';', or tab or space, but not {separator!r}")
    if _has_row_names(head, separator):
        head[0] = f'""{separator}{head[0]}'
    in_doubt = separator == ";" and not _DECIMAL_POINT.search("".join(head[1:]))
    return Sheet(_rows(chain(head, lines), separator, path), separator=separator, point_in_doubt=in_doubt)


def _lines(path: Path, encoding: str) -> Iterator[str]:
    count = 0
    try:
        with _OPENERS.get(path.suffix.lower(), open)(path, "rb") as file:
            start = file.peek(4)[:4]
            if cause := next((cause for mark, cause in _SIGNATURES.items() if start.startswith(mark)), None):
                raise InputError(cause)
            encoding = json.detect_encoding(start) if encoding == "utf-8" else encoding  # by the byte-order mark
            with io.TextIOWrapper(file, encoding) as text:
                for count, line in enumerate(text, 1):
                    yield line.removeprefix("\ufeff") if count == 1 else line
    except LookupError:
        raise InputError(f"{encoding!r} is not an encoding; try --encoding cp1252 or --encoding utf-16") from None
    except UnicodeDecodeError as error:
        row = count + error.object.count(b"\n", 0, error.start) + 1
        near = error.object[error.object.rfind(b"\n", 0, error.start) + 1 : error.end + 12]
        raise InputError(
            f"row {row} is not {encoding.removesuffix('-sig')} text, near {near.decode(encoding, 'replace')[-30:]!r}; "
            "name the file's encoding, such as --encoding cp1252 or --encoding utf-16, or save it as CSV UTF-8"
        ) from None
    except UnicodeError as error:
        raise InputError(f"it is not {encoding} text ({error}); give another --encoding") from None
    except (EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"it is damaged or cut short ({error})") from None


def _split(line: str, separator: str, **dialect: Any) -> list[str]:
    return next(csv.reader([line[:100_000].strip(" \n")], delimiter=separator, skipinitialspace=True, **dialect))


def _separator(head: list[str], needed: Sequence[str], decimal_comma: bool) -> str:
    """DuckDB's choice for the header. Titles and ragged rows mislead it, so it sees one likely line at a time."""
    import duckdb

    keys = {loosely(name) for name in needed}
    lines = [line[:100_000].rstrip("\n") for line in head if line.strip()]
    mentions = {line: sum(map(loosely(line).__contains__, keys)) for line in lines}
    query = "SELECT Delimiter FROM sniff_csv(?, ignore_errors = true, all_varchar = true)"
    found = [(0, True, 0, ",")]
    with tempfile.TemporaryDirectory() as folder, duckdb.connect() as connection:
        sample = Path(folder) / "header.csv"
        for line in sorted(mentions, key=lambda line: -mentions[line])[:5]:
            sample.write_text(line + "\n", encoding="utf-8")
            marks = [","]
            with suppress(duckdb.Error):
                [marks[0]] = connection.execute(query, [str(sample)]).fetchall()[0]
            # DuckDB never tries spaces. They are the separator only where the next line has as many cells, or one more.
            below = lines[min(lines.index(line) + 1, len(lines) - 1)]
            if len(_split(line, marks[0])) == 1 and len(_split(below, " ")) - len(_split(line, " ")) in (0, 1):
                marks.append(" ")
            for mark in marks:
                names = _split(line, mark)
                found.append((len(keys & set(map(loosely, names))), mark != " ", len(names), mark))
    *_, columns, mark = max(found, key=lambda result: result[:3])
    # One column has no separator, and then a decimal comma must not be taken for one.
    return "\t" if columns == 1 and decimal_comma else mark


def _has_row_names(head: list[str], separator: str) -> bool:
    """R's `write.table` starts each row with its name, and gives that column no place in the header.

    A last column without a name and a decimal comma also make rows one cell too long. So the names must be quoted, as
    R has them, or count the rows under a header that does not start with a counter of its own.
    """
    lines = [line for line in head if line.strip()]
    if len(lines) < 2 or lines[0] != head[0]:
        return False
    header, *rows = (_split(line, separator) for line in lines)
    if any(len(row) != len(header) + 1 for row in rows) or not any(row[-1] for row in rows):
        return False
    names = [row[0] for row in rows]
    if all(line.startswith('"') for line in lines):
        return len(set(names)) == len(names)
    counts = len(rows) > 1 and names == [str(number + 1) for number in range(len(rows))]
    decimal_commas = separator == "," and all(row[-1].isdigit() for row in rows)
    return counts and not decimal_commas and not _COUNTER.fullmatch(loosely(header[0]))


def _rows(lines: Iterable[str], separator: str, path: Path) -> Iterator[list[str]]:
    # DuckDB's and Arrow's readers drop empty lines, and with them the row numbers that messages give.
    taken: list[str] = []
    number = 0

    def remembered() -> Iterator[str]:
        # An open quotation mark swallows every later line, and so the empty one that is added.
        for line in chain(lines, [""]):
            taken.append(line)
            yield line

    with suppress(csv.Error):
        for row in csv.reader(remembered(), delimiter=separator, skipinitialspace=True):
            if len(taken) == 1:
                number += 1
                yield row
            elif not taken[-1]:
                break
            else:
                rows = _swallowed_rows(taken, row, separator, number + 1, path) or [row]
                number += len(rows)
                yield from rows
            taken.clear()
        else:
            return
    raise InputError(f"row {number + 1} has a cell that never ends; close its quotation mark")


def _swallowed_rows(lines: list[str], row: list[str], separator: str, number: int, path: Path) -> list[list[str]]:
    """The rows between two stray quotation marks; none if the marks do enclose one cell of several lines."""
    rows = [_split(line, separator, quoting=csv.QUOTE_NONE) for line in lines]
    filled = [cells for cells in rows if cells]
    try:
        list(csv.reader([re.sub('" +', '"', line) for line in lines], delimiter=separator, strict=True))
        stray = False
    except csv.Error:
        stray = separator != " "
    if len({len(cells) for cells in filled}) == 1 and len(filled[0]) >= max(2, len(row)):
        numeric = [all(re.fullmatch(r"[-+]?[\d.,]+", cell) for cell in cells) for cells in zip(*filled, strict=True)]
        if stray or any(numeric):
            note(f"{path}: the quotation marks in rows {number} and {number + len(rows) - 1} are read as plain text")
            return rows
    if stray and any(len(cells) > 1 for cells in rows[1:]):
        raise InputError(
            f"a quotation mark in row {number} makes one cell of the next {len(rows)} lines; close it or delete it"
        )
    return []

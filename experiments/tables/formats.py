"""The rows of a text file or a workbook, before anything is known of their meaning."""

import csv
import io
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from dubio.core.arrays import loosely
from dubio.core.errors import InputError, nearest
from dubio.experiments.tables.options import ReadOptions

HEADER_WITHIN = 100  # rows
MAX_BYTES = 2**30

RawRows = list[Sequence[Any]]


def text_rows(path: Path, needed: Sequence[str], options: ReadOptions) -> RawRows:
    text = _decoded(path, options.encoding)
    if options.separator is None:
        separator = _separator(text, needed, options.decimal_comma)
    else:
        separator = "\t" if options.separator in ("tab", r"\t") else options.separator
        if len(separator) != 1 or separator in '"\r\n':
            raise InputError(f"--separator takes one mark, such as ';', or the word tab, but not {separator!r}")
    # DuckDB's own reader drops empty lines, and with them the row numbers that messages give.
    rows: RawRows = []
    with suppress(csv.Error):
        rows.extend(csv.reader(io.StringIO(text + "\n\n"), delimiter=separator, skipinitialspace=True))
        # An open quotation mark swallows every later line, and so the empty one that was added.
        if rows.pop() == []:
            return rows
    raise InputError(f"row {len(rows) + 1} has a cell that never ends; close its quotation mark")


def _decoded(path: Path, encoding: str) -> str:
    try:
        text = path.read_bytes().decode(encoding)
    except LookupError:
        raise InputError(f"{encoding!r} is not an encoding; try --encoding cp1252 or --encoding utf-16") from None
    except UnicodeDecodeError as error:
        row = error.object.count(b"\n", 0, error.start) + 1
        line = error.object[error.object.rfind(b"\n", 0, error.start) + 1 : error.end + 12]
        raise InputError(
            f"row {row} is not {encoding} text, near {line.decode(encoding, 'replace')[-30:]!r}; name the file's "
            "encoding, such as --encoding cp1252 or --encoding utf-16, or save it as CSV UTF-8"
        ) from None
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _separator(text: str, needed: Sequence[str], decimal_comma: bool) -> str:
    """DuckDB's choice for the header. Titles and ragged rows mislead it, so it sees one likely line at a time."""
    import duckdb

    keys = {loosely(name) for name in needed}
    lines = [line[:100_000] for line in text.split("\n", HEADER_WITHIN)[:HEADER_WITHIN] if line.strip()]
    mentions = {line: sum(map(loosely(line).__contains__, keys)) for line in lines}
    query = "SELECT Delimiter FROM sniff_csv(?, ignore_errors = true, all_varchar = true)"
    found = [(0, 0, ",")]
    with tempfile.TemporaryDirectory() as folder, duckdb.connect() as connection:
        sample = Path(folder) / "header.csv"
        for line in sorted(mentions, key=lambda line: -mentions[line])[:5]:
            sample.write_text(line + "\n", encoding="utf-8")
            with suppress(duckdb.Error):
                [(mark,)] = connection.execute(query, [str(sample)]).fetchall()
                names = next(csv.reader([line], delimiter=mark, skipinitialspace=True))
                found.append((len(keys & set(map(loosely, names))), len(names), mark))
    _, columns, mark = max(found, key=lambda result: result[:2])
    # One column has no separator, and then a decimal comma must not be taken for one.
    return "\t" if columns == 1 and decimal_comma else mark


def sheet_rows(path: Path, sheet: str | None) -> Iterator[tuple[str, RawRows]]:
    """The name and rows of the wanted sheet, or of each visible one in turn."""
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_BYTES:
                raise InputError(f"it unpacks to more than the limit of {MAX_BYTES // 2**30} GiB")
        book = openpyxl.load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True)
        pages = {page.title.lower(): page for page in book.worksheets if sheet or page.sheet_state == "visible"}
        if sheet and sheet.lower() not in pages:
            raise InputError(f"it has no sheet {sheet!r}; {nearest(sheet, pages)}")
        for page in [pages[sheet.lower()]] if sheet else pages.values():
            page.reset_dimensions()  # some programs write a wrong size, and rows past it would be lost
            yield page.title, list(page.iter_rows(values_only=True))
    except InputError:
        raise
    except (zipfile.BadZipFile, KeyError, SyntaxError, TypeError, ValueError) as error:
        raise InputError(f"it is damaged or is not an xlsx workbook ({error})") from None

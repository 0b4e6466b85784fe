"""The tables of docs/benchmarks. Each stands between two comments, in a page as in its benchmark's output.

So may a sentence with figures in it. A note on how a table was measured goes inside too, and is replaced with it.
"""

import re
from pathlib import Path

from dubio.core.files import write_whole

PAGES = Path(__file__).parent.parent / "docs" / "benchmarks"
TABLE = re.compile(r"^<!-- table (\S+) -->\n((?:(?!<!--).*\n)*)<!-- end -->", re.MULTILINE)


def marked(name: str, table: str) -> str:
    return f"<!-- table {name} -->\n\n{table}\n\n<!-- end -->"


def tables_in(text: str) -> dict[str, str]:
    return {name: table.strip() for name, table in TABLE.findall(text)}


def published(benchmark: str, pages: Path = PAGES) -> dict[str, str]:
    """The tables of one benchmark, as the pages have them."""
    every = tables_in("\n".join(page.read_text("utf-8") for page in sorted(pages.glob("*.md"))))
    return {name: table for name, table in every.items() if name.startswith(f"{benchmark}:")}


def publish(tables: dict[str, str], pages: Path = PAGES) -> list[Path]:
    """Put each table in place of its namesake. Returns the pages that changed."""
    changed = []
    for page in sorted(pages.glob("*.md")):
        before = page.read_text("utf-8")
        after = TABLE.sub(lambda old: marked(old[1], tables[old[1]]) if old[1] in tables else old[0], before)
        if after != before:
            write_whole(page, after.encode())
            changed.append(page)
    return changed

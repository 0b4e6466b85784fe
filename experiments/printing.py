"""A command's table on standard output."""

import sys


def print_table(table: str) -> None:
    # As bytes, because a redirected stream's own encoding may lack the user's letters.
    sys.stdout.flush()
    sys.stdout.buffer.write(table.encode())
    sys.stdout.flush()

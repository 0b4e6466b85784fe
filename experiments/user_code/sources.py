"""The files that a user's module is made of: itself, and what it imports from the same folders."""

import ast
import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class SourceFile(NamedTuple):
    path: Path
    contents: bytes
    digest: str  # of all but its `if __name__ == "__main__":` block, which no trial runs


def module_of(file: str) -> str:
    return file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def local_sources(module: str, folders: Sequence[Path]) -> dict[str, SourceFile]:
    """By path below the folder. Imports that are not written as statements are not found."""
    found: dict[str, SourceFile] = {}
    pending = [module]
    while pending:
        for name, path in _files(pending.pop(), folders):
            if name not in found:
                contents = path.read_bytes()
                kept, imports = _scanned(contents, name.split("/")[:-1])
                found[name] = SourceFile(path, contents, hashlib.sha256(kept).hexdigest())
                pending += imports
    return found


def _files(module: str, folders: Sequence[Path]) -> Iterator[tuple[str, Path]]:
    """A module's file, and those of the packages around it."""
    parts = module.split(".")
    for folder in folders if parts[0] != "dubio" else ():
        for own in ("/".join([*parts, "__init__.py"]), "/".join(parts) + ".py"):
            if (folder / own).is_file():
                names = [*("/".join([*parts[:depth], "__init__.py"]) for depth in range(1, len(parts))), own]
                yield from ((name, folder / name) for name in names if (folder / name).is_file())
                return


def _scanned(contents: bytes, package: list[str]) -> tuple[bytes, list[str]]:
    """The lines that an import runs, and the modules that they may import."""
    lines, imports = contents.splitlines(), []
    with suppress(SyntaxError, ValueError):  # importing the module will say what is wrong with it
        for statement in reversed(ast.parse(contents).body):
            guard = isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'"
            if guard and not getattr(statement, "orelse", None):
                del lines[statement.lineno - 1 : statement.end_lineno]
                continue
            for node in ast.walk(statement):
                if isinstance(node, ast.Import):
                    imports += [alias.name for alias in node.names]
                elif isinstance(node, ast.ImportFrom):
                    base = package[: len(package) + 1 - node.level] if node.level else []
                    base = base + (node.module.split(".") if node.module else [])
                    imports += [".".join(base), *(".".join([*base, alias.name]) for alias in node.names)]
    return b"\n".join(lines), [name for name in imports if name]

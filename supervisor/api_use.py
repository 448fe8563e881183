"""Tells from its source whether a script calls `ftsup.init()`, itself or in its own modules."""

import ast
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

# The launch waits for this, and parsing takes about a second a megabyte.
_MOST_BYTES = 1 << 20
_MOST_FILES = 50


def calls_init(script: Path, root: Path) -> bool:
    """`root` is the folder in which Python would find the script's own modules."""
    files, bytes_left = [script], _MOST_BYTES
    for path in files:
        source = _read(path, bytes_left)
        bytes_left -= len(source)
        try:
            with warnings.catch_warnings(action="ignore"):
                nodes = list(ast.walk(ast.parse(source)))
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            # Cut off, or written for a newer Python.
            if b"ftsup.init(" in source:
                return True
            continue
        if _has_call(nodes):
            return True
        for module in _imported_files(nodes, path, root):
            if module not in files and len(files) < _MOST_FILES:
                files.append(module)
    return False


def _read(path: Path, limit: int) -> bytes:
    try:
        if not os.path.isfile(path):
            return b""
        with path.open("rb") as file:
            return file.read(limit)
    except OSError:
        return b""


def _has_call(nodes: list[ast.AST]) -> bool:
    modules, functions = {"ftsup"}, set()
    for node in nodes:
        if isinstance(node, ast.Import):
            modules |= {each.asname for each in node.names if each.name == "ftsup" and each.asname}
        elif isinstance(node, ast.ImportFrom) and node.module == "ftsup":
            names = (each for each in node.names if each.name in ("init", "*"))
            functions |= {each.asname or "init" for each in names}
    for node in nodes:
        match node:
            case ast.Attribute(ast.Name(module), "init") if module in modules:
                return True
            case ast.Name(function) if function in functions:
                return True
    return False


def _imported_files(nodes: list[ast.AST], path: Path, root: Path) -> Iterator[Path]:
    for node in nodes:
        if isinstance(node, ast.Import):
            folder, names = root, [each.name for each in node.names]
        elif isinstance(node, ast.ImportFrom):
            folder = path.parent.joinpath(*[".."] * (node.level - 1)) if node.level else root
            package = node.module or ""
            names = [package, *(f"{package}.{each.name}" for each in node.names)]
        else:
            continue
        for name in names:
            # ftsup's own source can lie beside the script.
            if name.partition(".")[0] != "ftsup":
                stem = os.path.normpath(folder.joinpath(*name.split(".")))
                yield from map(Path, filter(os.path.isfile, (f"{stem}.py", f"{stem}/__init__.py")))

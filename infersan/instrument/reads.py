"""Looks up in an engine's source each attribute that our hooks read of its objects.

Most such objects exist only in a running server with a GPU or a peer. The list of reads comes from
the hooks' own source, so it cannot fall behind them.
"""

import array
import ast
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import infersan

_WORD = re.compile(rb"[A-Za-z_]\w*")


class Read(NamedTuple):
    receiver: str  # the variable or attribute ahead of the dot, less its leading underscores
    name: str
    place: str


def of(path: Path) -> Iterator[Read]:
    """Left out are a function that probes for a feature, since it is written for several releases,
    and what is read straight from an imported name."""
    tree = ast.parse(path.read_bytes())
    imported = {
        (alias.asname or alias.name).partition(".")[0]
        for node in ast.walk(tree)
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    }
    excused = {
        id(inner)
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef) and any(map(_is_probe, ast.walk(node)))
        for inner in ast.walk(node)
    }
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
            receiver = getattr(node.value, "id", "") or getattr(node.value, "attr", "")
            if id(node) not in excused and receiver not in imported:
                yield Read(receiver.lstrip("_"), node.attr, f"{path.name}:{node.lineno}")


def own_names() -> set[str]:
    """What infersan itself defines or sets, and the methods of Python's own types."""
    kinds = (int, str, bytes, list, dict, set, array.array)
    names = {name for kind in kinds for name in dir(kind)}
    for path in Path(infersan.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                names.add(node.name)
            elif isinstance(getattr(node, "ctx", None), ast.Store):
                names.add(getattr(node, "id", "") or getattr(node, "attr", ""))
    return names


def words(paths: Iterable[Path]) -> set[str]:
    found: set[bytes] = set()
    for path in paths:
        found.update(_WORD.findall(path.read_bytes()))
    return {word.decode() for word in found}


def _is_probe(node: ast.AST) -> bool:
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name)):
        return False
    return (node.func.id, len(node.args)) in (("hasattr", 2), ("getattr", 3))

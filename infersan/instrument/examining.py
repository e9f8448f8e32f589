"""What `infersan doctor` asks of any engine. It runs in a process of its own, with no model."""

import importlib
import inspect
import sys
from collections.abc import Collection, Iterator, Mapping
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from infersan.catalog import FIXES
from infersan.fixes import installation
from infersan.instrument import reads, releases
from infersan.instrument.hooks import Row

Record = dict[str, Any]


def examine(engine: str, table: ModuleType) -> Iterator[Record]:
    """A `doing` record goes ahead of each use of the engine, to name the place of a crash."""
    is_tested = releases.is_tested(engine, releases.installed(engine))
    yield {"kind": "release", "supported": is_tested, "range": releases.span(engine)}
    yield {"kind": "doing", "what": f"importing {engine}"}
    importlib.import_module(engine)
    for row in rows(table):
        module, _, cls = row.owner.partition(":")
        for name in row.methods.split():
            yield {"kind": "doing", "what": f"looking for {row.target(name)}"}
            found = _find(module, f"{cls}.{name}".lstrip("."))
            is_spare = row.lacks == "method" or (
                row.lacks == "module" and module not in sys.modules
            )
            if found["found"] or not is_spare:
                yield {"kind": "hook", "target": row.target(name), "rules": [*row.rules], **found}
    for name, entry in FIXES.items():
        if fix := entry.within(engine):
            yield {"kind": "doing", "what": f"probing for the defect of {name}"}
            try:
                present, reason = installation.present(fix), ""
            except Exception as error:
                present, reason = None, told(error)
            yield {"kind": "defect", "fix": name, "present": present, "reason": reason}


def rows(table: ModuleType) -> list[Row]:
    return [row for row in vars(table).values() if isinstance(row, Row)]


def look_up_reads(
    engine: str,
    classes: Mapping[str, str],
    foreign: Collection[str],
    unused: Collection[str] = (),
) -> Iterator[Record]:
    """Which attributes that the engine's hooks read are gone from it.

    What is read from a variable named in `classes` must be in the source of that `module:Class`,
    and the rest anywhere in the engine. `foreign` attributes are those of other libraries, and
    `unused` are the files of hooks that have no use on this release.
    """
    yield {"kind": "doing", "what": "looking up what the hooks read"}
    package = Path(inspect.getfile(importlib.import_module(engine))).parent
    anywhere = reads.words(package.rglob("*.py")) | reads.own_names()
    known = {receiver: _words_of(target) for receiver, target in classes.items()}
    files = sorted(Path(__file__).with_name(engine).rglob("*.py"))
    found = [read for path in files if path.stem not in unused for read in reads.of(path)]
    missing = [
        {"name": f"{read.receiver}.{read.name}", "place": read.place}
        for read in found
        if read.name not in (known.get(read.receiver) or anywhere) and read.name not in foreign
    ]
    yield {"kind": "reads", "count": len(found), "missing": missing}


def _words_of(target: str) -> set[str]:
    """Empty for a class that cannot be imported, which the search for targets reports."""
    module, _, name = target.partition(":")
    if not _find(module, name)["found"]:
        return set()
    cls = getattr(importlib.import_module(module), name)
    bases = (base for base in cls.__mro__ if base.__module__.startswith(module.split(".")[0]))
    return reads.words(Path(inspect.getfile(base)) for base in bases) | set(dir(cls))


def _find(module: str, name: str) -> Record:
    try:
        imported = importlib.import_module(module)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            return {"found": False, "reason": f"there is no module {error.name}"}
        return {"found": None, "reason": told(error)}
    try:
        attrgetter(name)(imported)
    except AttributeError:
        return {"found": False, "reason": f"the module has no {name}"}
    return {"found": True, "reason": ""}


def told(error: Exception) -> str:
    """With its text, unlike `errors.describe`: this process has seen no prompt."""
    return f"{type(error).__name__}: {error}"[:300]

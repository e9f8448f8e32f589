"""Methods of a worker's class, for a probe that may not import it: that can initialise CUDA."""

import re
import sys
from importlib import resources
from typing import Any


def source(owner: str) -> str:
    """The text of the module in "module:Class", or nothing if this vLLM has no such module."""
    package, _, path = owner.partition(":")[0].partition(".")
    file = resources.files(package).joinpath(path.replace(".", "/") + ".py")
    return file.read_text(encoding="utf-8") if file.is_file() else ""


def imported(owner: str) -> Any:
    """The class itself, if vLLM has imported it."""
    module, name = owner.split(":")
    return getattr(sys.modules[module], name) if module in sys.modules else None


def excerpt(owner: str, methods: list[str], scope: dict[str, Any]) -> Any:
    """A class with only these methods, which find their globals in `scope`."""
    name = owner.partition(":")[2]
    onwards = "".join(re.split(rf"\nclass {name}\b", source(owner))[1:])
    text = onwards.partition("\nclass ")[0]
    if missing := [each for each in methods if f"    def {each}(" not in text]:
        raise LookupError(f"this release has no {missing[0]} in {owner}")
    # Parsing all of so long a file would slow every process's start.
    method = rf"^(?:    @.*\n)*    def (?:{'|'.join(methods)})\(.*\n(?:(?:     .*|    [\])].*|)\n)+"
    body = "".join(re.findall(method, text + "\n", re.MULTILINE))
    exec(f"from __future__ import annotations\nclass {name}:\n{body}", scope)
    return scope[name]

"""Runs what a page of the manual shows, as it is written."""

import os
import re
import subprocess
from collections.abc import Mapping
from pathlib import Path

from lab.cache import CHECKOUT


def commands(page: str, heading: str) -> list[str]:
    """Those of the section whose heading begins so."""
    section = _text(page).split(f"\n## {heading}")[1].split("\n## ")[0]
    return re.findall(r"^    (infersan .*)", section, re.MULTILINE)


def run(command: str, trace: Path, names: Mapping[str, str]) -> subprocess.CompletedProcess[str]:
    """`names` stand for the placeholders. Files are written beside the trace folder."""
    for placeholder, name in names.items():
        command = command.replace(placeholder, name)
    variables = {**os.environ, "INFERSAN_DIR": str(trace)}
    return subprocess.run(
        command, shell=True, cwd=trace.parent, env=variables, capture_output=True, text=True
    )


def program(page: str) -> str:
    return _text(page).split("```python\n")[1].split("```")[0]


def _text(page: str) -> str:
    return (CHECKOUT / "docs" / page).read_text()

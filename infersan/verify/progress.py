"""Says on stderr what a run is doing."""

import sys
from typing import Any

from tqdm import tqdm


def stage(title: str, total: int | None = None) -> Any:
    """A bar on a terminal, and one line in a log."""
    style = "{desc} {percentage:3.0f}%|{bar:24}| {elapsed}<{remaining}" if total else "{desc}"
    bar = tqdm(
        desc=title, total=total, bar_format=style, file=sys.stderr, disable=None, leave=False
    )
    if bar.disable:
        print(f"infersan: {title}", file=sys.stderr, flush=True)
    return bar

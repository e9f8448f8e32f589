"""The lab's SGLang plugin, loaded in every process of a server before infersan's."""

import os
import pkgutil


def register() -> None:
    from lab.sglang import cpu

    cpu.register()
    inject()


def inject() -> None:
    """All that a GPU needs."""
    # LAB_FAULT reaches the processes that a test cannot patch: the schedulers.
    for fault in os.environ.get("LAB_FAULT", "").split(","):
        if fault.strip():
            pkgutil.resolve_name(fault.strip())()

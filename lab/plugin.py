"""The lab's vLLM plugin, loaded in every process of an engine before infersan's."""

import os
import pkgutil


def register() -> None:
    from lab import kernels

    kernels.register()
    inject()


def inject() -> None:
    """All that a GPU needs."""
    # LAB_FAULT reaches the processes that a test cannot patch: `vllm serve`'s core and workers.
    for fault in os.environ.get("LAB_FAULT", "").split(","):
        if fault.strip():
            pkgutil.resolve_name(fault.strip())()

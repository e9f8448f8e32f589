"""The lab's vLLM plugin, loaded in every process of an engine before infersan's."""

import os
import pkgutil

from lab import kernels


def register() -> None:
    kernels.register()
    # LAB_FAULT reaches the processes that a test cannot patch: `vllm serve`'s core and workers.
    for fault in os.environ.get("LAB_FAULT", "").split(","):
        if fault.strip():
            pkgutil.resolve_name(fault.strip())()

"""The lab's SGLang plugin, loaded in every process of a server before infersan's."""

import os
import pkgutil

from lab.faults import patch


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


def without_cutlass() -> None:
    """On a GPU, SGLang's Llama imports CUTLASS's Python compiler to choose a fused kernel."""
    patch("sglang.srt.layers.dual_gemm:DualGemm._select_mode")(lambda *_: None)

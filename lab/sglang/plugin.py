"""The lab's SGLang plugin, loaded in every process of a server before infersan's."""

import os
import pkgutil
from typing import Any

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


def whole_window() -> None:
    """Mends SGLang's Triton backend, whose decodes see one position fewer than its prefills."""

    @patch("sglang.srt.layers.attention.triton_backend:TritonAttnBackend._window_lengths")
    def _(lengths: Any, _: Any, args: Any, kwargs: Any) -> dict[str, int]:
        return {pool: length + 1 for pool, length in lengths(*args, **kwargs).items()}

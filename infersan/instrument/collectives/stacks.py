"""Reads from a thread's Python stack what it is doing. Works while that thread is stuck."""

import linecache
import re
import sys
import traceback
from types import TracebackType
from typing import NamedTuple

_DEPTH = 40
_EXCUSES = {
    "compiling": re.compile(
        r"torch/(_dynamo/(convert_frame|output_graph)|_inductor/(compile_fx|async_compile|codecache)"
        r"|utils/cpp_extension)|triton/(compiler/|runtime/build)|flashinfer/jit/"
        r"|tilelang/(jit|engine)|cutlass/base_dsl|numba/core/compiler"
        r"|vllm/compilation/(backends|compiler_interface)|tvm_ffi/cpp/"
        # DeepGEMM compiles inside the call that first launches a kernel.
        r"|/deep_gemm/|vllm/utils/deep_gemm|deep_gemm_warmup|deep_gemm_wrapper/compile_utils"
        r"|sglang/(kernels/jit/utils/compile/|srt/compilation/compiler_interface)"
    ),
    "loading": re.compile(
        r"model_loader/|safetensors/|torch/serialization|weight_transfer/|huggingface_hub/"
        r"|vllm/lora/(worker_manager|lora_model)|distributed/checkpoint/|<frozen importlib"
    ),
    "sleeping": re.compile(r"scheduler_components/idle_sleeper"),
}
_AUTOTUNING = re.compile(r"_bench|benchmark|precompile|autotune_to_one_config")
_WAITS = re.compile(r"(work|handle|req|async_op=True\))[\w\[\]]*\.wait\(")
_COLLECTIVE = re.compile(
    r"distributed_c10d|device_communicators/(?!shm_broadcast)"
    r"|instrument/(torch/(groups|fingerprints)|(vllm|sglang)/distributed/communicators)"
)


class StackSample(NamedTuple):
    stack: list[str]  # innermost first
    inside: bool
    excuse: str


def sample_stack(thread: int) -> StackSample:
    frame = sys._current_frames().get(thread)
    if frame is None:
        return StackSample([], False, "")
    frames = [
        (f.f_code.co_filename, line, f.f_code.co_name) for f, line in traceback.walk_stack(frame)
    ]
    del frame
    path, line, _ = frames[0]
    inside = _is_collective(path, line)
    excuse = next((name for each in frames if (name := _excuse(each[0], each[2]))), "")
    shown = [
        f"{name} ({'/'.join(path.split('/')[-2:])}:{line})"[:150] for path, line, name in frames
    ]
    return StackSample(
        [entry for entry in shown if "(modules/module.py" not in entry][:_DEPTH], inside, excuse
    )


def raised_in_collective(trace: TracebackType | None) -> bool:
    steps = list(traceback.walk_tb(trace))
    return any(_is_collective(frame.f_code.co_filename, line) for frame, line in steps[-1:])


def _is_collective(path: str, line: int | None) -> bool:
    return bool(_COLLECTIVE.search(path) or _WAITS.search(linecache.getline(path, line or 0)))


def _excuse(path: str, function: str) -> str:
    """Every launch of a tuned kernel passes through its tuner, and every compiled graph through
    vLLM's backend. Only some of their functions take long."""
    if path.endswith(("autotuner.py", "triton_heuristics.py")):
        return "compiling" if _AUTOTUNING.search(function) else ""
    if "vllm/compilation/" in path and "compile" not in function:
        return ""
    return next((name for name, pattern in _EXCUSES.items() if pattern.search(path)), "")

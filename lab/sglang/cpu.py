"""What SGLang needs to serve on a CPU without its compiled kernels."""

import contextlib
import importlib
import os
import tempfile
import time
import uuid
from unittest import mock

import torch

from lab.faults import patch
from lab.sglang import attention

# The defaults of the command line.
DEFAULTS = {
    "device": "cpu",
    "attention_backend": "torch_native",
    "grammar_backend": "none",
    "lora_backend": "torch_native",
    "dtype": "float32",
    # Left alone, SGLang sizes its pools to fill the machine's memory.
    "max_total_tokens": 8192,
    "max_running_requests": 16,
    "max_mamba_cache_size": 128,
    "mem_fraction_static": 0.9,
    "disaggregation_decode_retraction_backup": "cpu_tensor",  # a host pool is pinned with CUDA
}


def register() -> None:
    # Set by the launcher, and inherited by its children.
    store = os.environ.setdefault("LAB_STORE", f"{tempfile.gettempdir()}/lab-{uuid.uuid4().hex}")

    @patch("sglang.srt.server_args:ServerArgs.add_cli_args")
    def with_defaults(wrapped, _, args, kwargs):
        wrapped(*args, **kwargs)
        args[0].set_defaults(**DEFAULTS)

    @patch("sglang.srt.distributed.bootstrap:_resolve_dist_init_method")
    def through_a_file(wrapped, _, args, kwargs):
        """torch's TCP store listens on every address."""
        return f"file://{store}-{kwargs['dist_port']}"

    @patch("sglang.srt.distributed.bootstrap:_bind_threads_if_cpu")
    def unbound(wrapped, _, args, kwargs):
        """SGLang wants a NUMA node for each rank."""

    @patch("sglang.srt.disaggregation.nixl.transport:_mem_kind")
    def in_host_memory(wrapped, _, args, kwargs):
        """SGLang tells NIXL that the cache is on a GPU."""
        return "DRAM"

    @patch("sglang.srt.disaggregation.nixl.transport:NixlTransport.create")
    def with_one_calm_thread(wrapped, _, args, kwargs):
        """NIXL's progress threads spin unless they are given a delay, and SGLang asks for eight."""
        importlib.import_module("nixl._api")

        @patch("nixl_cu12._bindings:nixlAgent")
        def delayed(create, _, arguments, options):
            arguments[-1].pthrDelay = 20_000  # microseconds; an event ends the wait
            return create(*arguments, **options)

        return wrapped(*args, **kwargs | {"num_threads": 0})

    @patch("sglang.srt.lora.lora_manager:LoRAManager.__init__")
    def with_unpinned_memory(wrapped, _, args, kwargs):
        unpinned()
        return wrapped(*args, **kwargs)

    attention.register()

    @patch("sglang.srt.arg_groups.speculative_hook:_disable_overlap_schedule_for_cpu")
    def overlapping(wrapped, _, args, kwargs):
        """Speculation is to be scheduled as on a GPU."""

    @patch("sglang.srt.managers.scheduler:Scheduler.maybe_init_draft_worker")
    def with_drafters(wrapped, scheduler, args, kwargs):
        if not scheduler.spec_algorithm.is_none():
            unpinned()
            attention.register_drafters()
            patch("sglang.srt.managers.overlap_utils:gather_spec_extras")(
                lambda _, __, a, ___: [each if each is None else each[a[0]] for each in a[1:]]
            )
        return wrapped(*args, **kwargs)

    @patch("sglang.srt.managers.scheduler:Scheduler.on_idle")
    def resting(wrapped, _, args, kwargs):
        """An idle scheduler spins, and would keep a core from the one that has work."""
        time.sleep(0.003)
        return wrapped(*args, **kwargs)


def unpinned() -> None:
    """For SGLang's code that pins host tensors on any device, which takes an accelerator."""
    for name in "tensor", "zeros", "empty":
        patch(f"torch:{name}")(lambda make, _, a, kw: make(*a, **kw | {"pin_memory": False}))
    torch.Tensor.pin_memory = lambda tensor: tensor


def memory_saver() -> None:
    """For `--enable-memory-saver`, in place of torch-memory-saver. It releases nothing."""
    from sglang.srt.utils import torch_memory_saver_adapter as adapter

    adapter.import_error = None
    adapter._memory_saver = adapter.torch_memory_saver = mock.MagicMock(enabled=True)
    adapter._memory_saver.region = lambda **_: contextlib.nullcontext()

"""SGLang's real pools and counter on CPU tensors, with a late loader and no model or scheduler.

Make a `Bench` inside `lab.isolate.isolated`, then run any number of steps.
"""

import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt import runtime_context
from sglang.srt.managers.cache_controller import LayerDoneCounter
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.mem_cache import memory_pool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.server_args import ServerArgs

from infersan.events import Identity, StepHeader, WorkerSchedule
from infersan.fixes import installation
from infersan.instrument.links import WorkerLink
from infersan.instrument.recorder import Recorder
from infersan.instrument.sglang.transfer import layers
from infersan.settings import Mode, Settings
from infersan.trace.reader import read
from lab.sglang.faults.layers import CopyStream

LAYERS = 4
FULL = [1, 3]  # in the mixed pools: the layers with full attention, or with an indexer
LOADED = 7  # what the loader writes over the zeros
_COMMON = {"page_size": 64, "device": "cpu", "enable_memory_saver": False}
_SIZED = {**_COMMON, "size": 128, "dtype": torch.bfloat16}
_LATENT = {"kv_lora_rank": 8, "qk_rope_head_dim": 8}
_SPARSE = {**_LATENT, "index_head_dim": 128, "kv_cache_dim": 16}
_HEADS = {"head_num": 1, "head_dim": 8}

# A pool, and for each of its layers the tensors that a load fills.
Built = tuple[Any, list[list[Any]]]


def mha(cls: Any = memory_pool.MHATokenToKVPool, start: int = 0) -> Built:
    pool = cls(**_SIZED, **_HEADS, layer_num=LAYERS, start_layer=start)
    return pool, [list(pair) for pair in zip(pool.k_buffer, pool.v_buffer, strict=True)]


def mla() -> Built:
    pool = memory_pool.MLATokenToKVPool(**_SIZED, **_LATENT, layer_num=LAYERS)
    return pool, [[buffer] for buffer in pool.kv_buffer]


def dsa(cls: Any = memory_pool.DSATokenToKVPool, **options: Any) -> Built:
    pool = cls(**_SIZED, **_SPARSE, layer_num=LAYERS, **options)
    return pool, list(_sparse(pool))


def sliding() -> Built:
    pool = SWAKVPool(
        **_SIZED,
        **_HEADS,
        size_swa=128,
        swa_attention_layer_ids=[0, 2],
        full_attention_layer_ids=FULL,
        full_kv_pool_class=memory_pool.DSATokenToKVPool,
        swa_kv_pool_class=memory_pool.MLATokenToKVPool,
        full_kv_pool_kwargs={**_COMMON, **_SPARSE},
        swa_kv_pool_kwargs={**_COMMON, **_LATENT},
    )
    window, full = pool.swa_kv_pool.kv_buffer, list(_sparse(pool.full_kv_pool))
    return pool, [[window[0]], full[0], [window[1]], full[1]]


def hybrid() -> Built:
    from sglang.srt.configs.mamba_utils import Mamba2CacheParams, Mamba2StateShape
    from sglang.srt.mem_cache.kv.decl import STATE_PART

    sizes = {"intermediate_size": 8, "n_groups": 1, "num_heads": 2, "head_dim": 4}
    shape = Mamba2StateShape.create(tp_world_size=1, **sizes, state_size=4, conv_kernel=4)
    states = memory_pool.MambaPool(
        size=2,
        spec_state_size=2,
        cache_params=Mamba2CacheParams(shape=shape, layers=[0, 2]),
        mamba_layer_ids=[0, 2],
        device="cpu",
    )
    pool = memory_pool.HybridLinearKVPool(
        **_SIZED, **_HEADS, full_attention_layer_ids=FULL, mamba_pool=states
    )
    pool.layer_router.bind_part(
        sub_pool="state", part=STATE_PART, view=states, indices={0: 0, 2: 1}
    )
    pool.layer_router.load_parts_layer_wise()
    cache, full = states.mamba_cache, pool.full_kv_pool
    state = [[cache.temporal[n], cache.conv[0][n]] for n in range(2)]
    keys = [[full.k_buffer[n], full.v_buffer[n]] for n in range(2)]
    return pool, [state[0], keys[0], state[1], keys[1]]


def deepseek_v4() -> Built:
    from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4TokenToKVPool

    pool = DeepSeekV4TokenToKVPool(
        **{**_COMMON, "page_size": 256},
        max_num_reqs=1,
        swa_size=256,
        c4_size=64,
        c128_size=2,
        c4_state_pool_size=16,
        c128_state_pool_size=128,
        swa_page_size=256,
        dtype=torch.float8_e4m3fn,
        c4_state_dtype=torch.float32,
        c128_state_dtype=torch.float32,
        qk_nope_head_dim=448,
        qk_rope_head_dim=64,
        indexer_head_dim=128,
        layer_num=LAYERS,
        compression_ratios=[0, 4, 128, 4],
    )
    filled = [[buffer] for buffer in pool.swa_kv_pool.kv_buffer]
    for layer, keys in zip(FULL, pool.index_pools[4].index_k_with_scale_buffer, strict=True):
        filled[layer].append(keys)
    return pool, filled


def _sparse(pool: Any) -> Iterator[list[Any]]:
    return map(list, zip(pool.kv_buffer, pool.index_k_with_scale_buffer, strict=True))


def request(name: str, tokens: list[int], there: int = 0, loads: int = 0) -> Any:
    return SimpleNamespace(
        rid=name,
        origin_input_ids=tokens,
        extra_key=None,
        prefix_len=there + loads,
        host_loaded_length=loads,
        needs_host_load_back=lambda: loads > 0,
    )


@dataclass
class Outcome:
    result: Any  # the forward's
    violations: list[Any]
    waits: list[int]


class BareScheduler(Scheduler):
    def __init__(self, runner: Any) -> None:
        self.tp_worker = SimpleNamespace(model_runner=runner)


class Bench:
    """A real checker, and SGLang's `run_batch` with its body replaced by a given forward."""

    def __init__(self, folder: Path, fixed: bool) -> None:
        runtime_context.publish(ServerArgs(model_path="dummy", device="cpu"), role="test")
        self.stream = CopyStream()
        self.monitor = Recorder(Settings(Mode.REPORT, folder), "run", {}, logging.getLogger("lab"))
        self.fix_states: list[Any] = []
        self.rank = WorkerLink(self.monitor.open("worker"), 0, 0, [])
        self._steps = 0
        Scheduler.run_batch = lambda _, batch: batch.run()
        installation.install(
            ["layer-gate"] if fixed else [], self.fix_states.append, engine="sglang"
        )

    def step(
        self,
        built: Built,
        forward: Callable[[Any], Any],
        *,
        won: bool = False,
        loads: bool = True,
        announces: bool = True,
        graphs: Any = None,
        counter: Any = None,
    ) -> Outcome:
        """`won`: the load ends before the forward starts. `graphs` runs it, as a prefill runner."""
        pool, filled = built
        counter = counter or LayerDoneCounter(LAYERS)
        pool.register_layer_transfer_counter(counter)
        index = counter.update_producer() if loads else -1
        for layer, buffers in enumerate(filled if loads and hasattr(counter, "events") else ()):
            for buffer in buffers:
                self.stream.put(partial(buffer.fill_, LOADED))
            counter.events[index].complete(layer)
        if won:
            self.stream.drain()
        waits, wait = [], counter.wait_until
        counter.wait_until = lambda layer: (waits.append(layer), wait(layer))[1]

        def run() -> Any:
            if announces:
                counter.set_consumer(index)
            return graphs.execute(forward, pool) if graphs else forward(pool)

        requests = [
            request("loader", [1, 2, 3, 4, 5], there=1, loads=3),
            request("bystander", [1, 9, 9], there=1),
            request("follower", [1, 2, 3, 8], there=3),
        ]
        batch = SimpleNamespace(
            hicache_consumer_index=index, forward_mode=ForwardMode.EXTEND, reqs=requests, run=run
        )
        runner = SimpleNamespace(token_to_kv_pool=pool, prefill_cuda_graph_runner=graphs)
        result = self._run(BareScheduler(runner), batch)
        self.stream.drain()
        assert self.monitor.sync()
        (recorded,) = read(self.monitor.settings.directory, patience=0)
        return Outcome(result, [v for v in recorded.violations if v.step == self._steps], waits)

    def _run(self, scheduler: Any, batch: Any) -> Any:
        self._steps += 1
        header = StepHeader(Identity("run", str(os.getpid()), 0, relayed=False), self._steps)
        # The last step's requests have finished, so that these are named anew.
        self.rank.send(WorkerSchedule(header, [], [], [], [], {}, {}, [r.rid for r in batch.reqs]))
        watch = layers.attach(self.monitor, scheduler, self.rank)
        watch.begin(batch)
        try:
            return scheduler.run_batch(batch)
        finally:
            watch.end()

"""Host time that the check and the fix of layer-wise loads add to a step, on a 61-layer DSA pool.

scripts/engine sglang-1.0 python benchmarks/sglang_layer_gate.py
"""

import tempfile
import timeit
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from infersan.instrument.sglang.transfer import layers
from lab.isolate import isolated
from lab.sglang import layerwise

LAYERS = layerwise.LAYERS = 61


def measure(folder, fixed):
    bench = layerwise.Bench(folder, fixed)
    built = layerwise.dsa()
    pool = built[0]
    bench.step(built, lambda _: pool.get_key_buffer(0))  # opens the rank's first step
    counter = layerwise.LayerDoneCounter(LAYERS)
    pool.register_layer_transfer_counter(counter)
    scheduler = layerwise.BareScheduler(SimpleNamespace(token_to_kv_pool=pool))
    watch = layers.attach(bench.monitor, scheduler, bench.rank)

    def forward(index):
        counter.set_consumer(index)
        for layer in range(LAYERS if index >= 0 else 0):
            pool.get_index_k_with_scale_buffer(layer)
            pool.get_key_buffer(layer)

    def watched(batch):
        watch.begin(batch)
        scheduler.run_batch(batch)
        watch.end()

    added = {}
    for name, index in (("no load", -1), ("load", 0)):
        batch = SimpleNamespace(
            hicache_consumer_index=index,
            forward_mode=layerwise.ForwardMode.EXTEND,
            reqs=[layerwise.request("loader", [1, 2], loads=1)],
            run=partial(forward, index),
        )
        bare, ours = (
            min(timeit.repeat(step, number=1, repeat=300))
            for step in (batch.run, partial(watched, batch))
        )
        added[name] = f"{(ours - bare) * 1e6:.1f} us"
    return added


if __name__ == "__main__":
    for label, fixed in (("check", False), ("check and fix", True)):
        with tempfile.TemporaryDirectory() as folder:
            print(label, isolated(measure, Path(folder), fixed))

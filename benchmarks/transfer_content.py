"""The cost of the checksums behind `transfer.content`, beside the transfer's own time.

    scripts/engine vllm-0.35 python benchmarks/transfer_content.py [TOKENS...]

The cache has Llama 3 8B's shape. On a CPU, the transfer is a NIXL READ between two agents over
loopback. On a GPU, one pinned host-to-device copy of as many bytes stands in for it.
"""

import argparse
import itertools
import os
import random
import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from infersan.instrument.kernels.checksums import BlockChecksums

_LAYERS, _HEADS, _HEAD_SIZE, _BLOCK_TOKENS = 32, 8, 128, 16
_KEY = 0x1234_5678_9ABC_DEF0
_BUSY_CYCLES = 4_000_000  # about 2 ms, longer than the host takes to enqueue anything timed here


def cache(blocks: int, device: str) -> torch.Tensor:
    shape = _LAYERS, blocks, _HEADS, _BLOCK_TOKENS, 2 * _HEAD_SIZE
    return torch.empty(shape, dtype=torch.int16, device=device).random_().view(torch.bfloat16)


def timed(work: Callable[[], object], on_gpu: bool, repeats: int) -> tuple[float, float]:
    """Median milliseconds: the device's, and the calling thread's. On a CPU they are the same."""
    device, host = [], []
    for _ in range(1 + repeats):
        if on_gpu:
            begun, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            # Behind other work, as in a server, the device never waits for the host.
            torch.cuda._sleep(_BUSY_CYCLES)
            begun.record()
        start = time.perf_counter()
        work()
        host.append((time.perf_counter() - start) * 1e3)
        if on_gpu:
            ended.record()
            ended.synchronize()
            device.append(begun.elapsed_time(ended))
    return statistics.median((device or host)[1:]), statistics.median(host[1:])


def pinned_copy(size: int, repeats: int) -> float:
    source = torch.empty(size, dtype=torch.uint8, pin_memory=True)
    target = torch.empty_like(source, device="cuda")
    return timed(partial(target.copy_, source, non_blocking=True), True, repeats)[0]


def nixl_read(source: torch.Tensor, blocks: list[int], repeats: int) -> float:
    os.environ.update(UCX_TLS="tcp,self", UCX_NET_DEVICES="lo")
    os.environ.setdefault("NIXL_LOG_LEVEL", "ERROR")
    from nixl import nixl_agent

    target = torch.zeros_like(source)
    reader, holder = nixl_agent("reader"), nixl_agent("holder")
    reader.register_memory(target)
    holder.register_memory(source)
    peer = reader.add_remote_agent(holder.get_agent_metadata())
    local, remote = (
        reader.get_xfer_descs([layer[block] for layer in side for block in blocks])
        for side in (target, source)
    )
    handle = reader.initialize_xfer("READ", local, remote, peer)

    def read() -> None:
        state = reader.transfer(handle)
        while state == "PROC":
            time.sleep(1e-4)  # leaves the cores to the agents' own threads
            state = reader.check_xfer_state(handle)
        if state != "DONE":
            raise RuntimeError(f"the NIXL READ ended as {state}")

    elapsed = timed(read, False, repeats)[0]
    handle.release()
    reader.remove_remote_agent(peer)
    sent, received = (
        BlockChecksums(side.unbind()).start(range(_LAYERS), blocks, _KEY)()
        for side in (source, target)
    )
    if not np.array_equal(sent, received):
        raise RuntimeError("the NIXL READ did not deliver the blocks")
    return elapsed


def measure(tokens: int, on_gpu: bool, repeats: int) -> list[str]:
    count = -(-tokens // _BLOCK_TOKENS)
    pool = cache(2 * count, "cuda" if on_gpu else "cpu")
    blocks = random.Random(0).sample(range(2 * count), count)
    size = pool.nbytes // 2
    checksums = BlockChecksums(pool.unbind())
    layers = itertools.cycle(range(_LAYERS))  # the same one each time would stay in cache

    transfer = pinned_copy(size, repeats) if on_gpu else nixl_read(pool, blocks, repeats)
    rows = []
    for title, share, work in (
        ("All layers", 1, lambda: checksums.start(range(_LAYERS), blocks, _KEY)),
        ("One layer", 1 / _LAYERS, lambda: checksums.start([next(layers)], blocks, _KEY)),
    ):
        device, host = timed(work, on_gpu, repeats)
        rows.append(
            f"| {tokens} | {size / 2**20:.0f} | {transfer:.1f} | {title} | {device:.3f} "
            f"| {host:.3f} | {size * share / device / 1e6:.1f} | {device / transfer:.2%} |"
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "tokens",
        nargs="*",
        type=int,
        metavar="TOKENS",
        help="default: 1024 8192 32768 on a GPU, 256 1024 4096 on a CPU",
    )
    parser.add_argument("--repeats", type=int, default=21, help="timings behind each median")
    options = parser.parse_args()
    if min([options.repeats, *options.tokens]) < 1:
        parser.error("TOKENS and --repeats must be 1 or more")

    torch.set_num_threads(1)
    on_gpu = torch.cuda.is_available()
    print(f"{torch.cuda.get_device_name() if on_gpu else 'CPU'}, torch {torch.__version__}\n")
    print(
        f"| Tokens | MiB | {'Copy' if on_gpu else 'NIXL READ'}, ms | Checksum of | Device, ms "
        "| Host, ms | GB/s | Of the transfer |"
    )
    print("|--:|--:|--:|---|--:|--:|--:|--:|", flush=True)
    for tokens in options.tokens or ((1024, 8192, 32_768) if on_gpu else (256, 1024, 4096)):
        print(*measure(tokens, on_gpu, options.repeats), sep="\n", flush=True)


if __name__ == "__main__":
    main()

"""The cases of `scripts/gpu` for weights.content."""

import time
from typing import Any

import torch
from msgspec.structs import replace

from infersan.instrument.kernels.weight_sums import BATCH_PARTS, Batch, parts
from lab.faults import weights
from lab.gpu.catalog import ON_CPU
from lab.scenarios import weights as scenarios


def damaged(options: dict[str, Any]) -> dict[str, Any]:
    """After a sleep at each level and a reload, which must be silent."""

    def updates(llm: Any) -> None:
        for level in 1, 2:
            llm.sleep(level=level)
            assert scenarios.checked(llm) == []
            llm.wake_up()
            if level == 2:
                llm.collective_rpc("reload_weights")
            assert scenarios.checked(llm) == []

    sleeps = {} if ON_CPU else {"enable_sleep_mode": True}
    return scenarios.on_patrol(weights.zero_rows, updates, **options, **sleeps)


def sums() -> dict[str, Any]:
    """The device's sums are the host's, and an 8B model's take under 1% of half a minute."""
    device, count = ("cpu", 1) if ON_CPU else ("cuda", 12)
    host = torch.randn((1 << 25) + 4099).bfloat16()
    tensor = host.to(device)

    def summed(data: torch.Tensor) -> Any:
        batch = Batch([("w", data, part) for part in parts(data)])
        batch.wait()
        return [replace(each, version=0) for each in batch.read()]

    agree = summed(tensor[1:]) == summed(host[1:])
    host[5000], host[8192:65536] = torch.nan, 0
    signs = summed(host.to(device))
    agree &= signs == summed(host) and signs[0].is_wild and signs[0].blank > 0
    many = [tensor.clone() for _ in range(BATCH_PARTS)]  # more than the device's cache holds
    chosen = [("w", each, next(parts(each))) for each in many]
    Batch(chosen).wait()
    began = time.perf_counter()
    for batch in [Batch(chosen) for _ in range(count)]:
        batch.wait()
        batch.read()
    seconds = (time.perf_counter() - began) * 16e9 / (count * BATCH_PARTS << 26)
    return {"passed": agree and (ON_CPU or seconds < 0.3), "seconds for 16 GB": seconds}

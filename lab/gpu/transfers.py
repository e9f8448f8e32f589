"""The case of `scripts/gpu` for a NIXL pair whose buffers are on the GPU."""

import os
from pathlib import Path
from typing import Any

from lab.engines import disaggregated, server
from lab.engines.disaggregated import Options
from lab.gpu import nodes
from lab.gpu.catalog import ON_CPU, seconds_left
from lab.models import wide
from lab.scenarios.defects import prompt
from lab.waiting import eventually

_RULES = *(f"transfer.{each}" for each in ("order", "identity", "content")), "model.replay"
_ENV = {"LAB_FAULT": "", "UCX_TLS": "tcp,self" + ",cuda_copy,cuda_ipc" * (not ON_CPU)}


def nixl_pair() -> dict[str, Any]:
    """The decode server must answer as the prefill server does alone, and neither may object."""
    both = Options(connector={"kv_buffer_device": "cpu" if ON_CPU else "cuda"}, model=wide.llama())
    with disaggregated.pair(
        Path(os.environ["INFERSAN_DIR"]).parent,
        env=_ENV | {"UCX_NET_DEVICES": "lo", "INFERSAN_DEEP": str(int(ON_CPU))},
        args=nodes.flags(),
        prefill=both,
        decode=both,
        timeout=min(400, seconds_left()),
        launch=server.launch,
    ) as pair:
        prompts = [prompt(0, 64) + prompt(n + 1, 5 + 31 * n) for n in range(2 if ON_CPU else 10)]
        answers = [pair.ask(f"moved-{n}", each, 10).tokens for n, each in enumerate(prompts)]
        alone = [pair.producer.complete(f"alone-{n}", p, 1).tokens for n, p in enumerate(prompts)]
        eventually(lambda: all(map(pair.consumer.report()["checks"].get, _RULES)), 20)
        found, report = [each["message"] for each in pair.violations()], pair.consumer.report()
    same = sum(answer[:1] == own for answer, own in zip(answers, alone, strict=True))
    checks = {rule: report["checks"].get(rule, 0) for rule in _RULES}
    seen = {"same first token": same, "violations": found, **checks, "audits": report["audits"]}
    passed = not found and all(checks.values()) and same >= 0.8 * len(prompts)  # the rest may tie
    return {"tokens": {}, "passed": passed, "seen": seen}

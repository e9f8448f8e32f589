"""A block whose bytes meant something else to its last holder."""

from typing import Any

from lab import models
from lab.engines import driver
from lab.engines.driver import Job
from lab.faults import device, patch
from lab.faults.source import rewrite
from lab.models import oracle
from lab.scenarios.defects import ANSWER, prompt
from lab.scorecard.case import Case, Seen, judged, struck


def state_read_as_attention(defective: bool) -> Seen:
    """Half of each float32 of a recurrent state is noise to float16, and some of that is NaN."""
    if defective:
        rewrite(
            "vllm.v1.kv_cache_interface:KVCacheConfig.__post_init__",
            ("self.has_mamba_layers or self.has_mixed_precision_kv_cache", "False"),
        )
    device.whole_block_reads()

    @patch("vllm.v1.attention.backends.cpu_attn:ops.cpu_attention_with_kv_cache")
    def _(attend: Any, _: Any, args: Any, kwargs: Any) -> None:
        attend(*args, **kwargs)
        if kwargs["output"].isnan().any():
            struck()

    model = models.tiny("hybrid")
    # The first takes more attention blocks than state blocks, so the next ones' roles shift.
    lengths = 40, 6, 6, 6, 6, 6
    jobs = [Job(f"request-{n}", prompt(n, length), ANSWER) for n, length in enumerate(lengths)]
    right = [oracle.greedy(model, job.prompt, ANSWER) for job in jobs]
    llm = driver.start(
        model,
        dtype="float16",
        mamba_ssm_cache_dtype="float32",
        enable_prefix_caching=False,
        max_model_len=128,
        num_gpu_blocks_override=16,
    )
    results = [driver.run(llm, [job])[job.name] for job in jobs]
    return judged(zip(results, right, strict=True))


CASES = [
    Case(
        21,
        "vllm-0.35",
        "New attention blocks are not zeroed on a hybrid model",
        state_read_as_attention,
        stand_in="attention that reads whole blocks, as tiled kernels do",
    )
]

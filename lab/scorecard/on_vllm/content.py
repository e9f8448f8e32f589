"""Keys and values that never reach the cache."""

from lab import models
from lab.engines import driver
from lab.engines.driver import Job
from lab.models import oracle
from lab.scenarios.content import ANSWER, QUESTION
from lab.scorecard.case import Case, Seen, judged, struck


def never_stored(defective: bool) -> Seen:
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

    model = models.tiny("llama")
    right = oracle.greedy(model, QUESTION, ANSWER)
    CPUAttentionBackend.forward_includes_kv_cache_update = defective
    llm = driver.start(model)
    struck()
    return judged([(driver.run(llm, [Job("victim", QUESTION, ANSWER)])["victim"], right)])


CASES = [Case(71, "vllm-0.35", "The backend claims that its forward pass stores KV", never_stored)]

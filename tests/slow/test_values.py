"""`device.inputs` and `sampler.choice` on layouts that take longer to start."""

import pytest

from lab import faults, models
from lab.engines import driver
from lab.engines.driver import Job
from lab.engines.versions import VLLM
from lab.faults import values
from lab.gpu.device import CROWD
from lab.scenarios import sampling
from lab.trial import trial

V2 = {"VLLM_USE_V2_MODEL_RUNNER": "1"}
newest = pytest.mark.skipif(VLLM < (0, 36), reason="the later release covers this")


@pytest.mark.parametrize(
    "options",
    [{}, {"dtype": "bfloat16", "num_gpu_blocks_override": 17}, {"tensor_parallel_size": 2}],
    ids=["float32", "bfloat16-preempted", "tp2"],
)
def test_random_settings_are_silent(options):
    def scenario():
        llm = driver.start(models.tiny("llama"), **sampling.ENGINE, **options)
        results = driver.run(llm, sampling.jobs(1, 16, 44, models.VOCABULARY, 0.7, drafts=False))
        return sum(len(each.tokens) for each in results.values())

    result = trial(scenario, "contain", V2)
    assert result.violations == []
    assert result.report["checks"]["sampler.choice"] >= result.value


@newest
def test_a_neighbours_state_slot_is_named_and_contained():
    def scenario():
        llm = driver.start(models.tiny("hybrid"))
        values.foreign_state_slot()
        tokens = driver.run(llm, CROWD)["victim"].tokens
        assert faults.fired["foreign_state_slot"]
        return tokens == driver.run(llm, CROWD)["victim"].tokens

    result = trial(scenario, "contain")
    assert result.value and "victim" in result.violations[0]["requests"]


@newest
def test_a_custom_logits_processor_leaves_only_its_own_requests_uncovered():
    def scenario():
        from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsProcessor

        class Contrary(LogitsProcessor):
            def __init__(self, *_):
                self.slots = {}

            def add_request(self, slot, params):
                self.slots[slot] = bool(params.extra_args)
                return self.slots[slot]

            def apply(self, logits, context):
                for line, slot in enumerate(context.expanded_idx_mapping.tolist()):
                    logits[line] *= -1 if self.slots[slot] else 1
                return logits

        llm, text = driver.start(models.tiny("llama"), logits_processors=[Contrary]), [1, 2, 3]
        jobs = [Job("plain", text, 5), Job("custom", text, 9, params={"extra_args": {"on": 1}})]
        return [each.tokens[0] for each in driver.run(llm, jobs).values()]

    result = trial(scenario, "contain")
    assert len({*result.value}) == 2 and result.violations == []
    assert result.report["checks"]["sampler.choice"] == 5
    assert "custom logits processor" in str(result.report["not_covered"])


@pytest.mark.parametrize("kind", ["llama", "mixed"])
def test_a_table_that_is_split_into_kernel_blocks_is_silent_and_still_checked(kind):
    def scenario():
        from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

        CPUAttentionBackend.get_supported_kernel_block_sizes = staticmethod(lambda *_, **__: [32])
        llm = driver.start(models.tiny(kind), block_size=64)
        driver.run(llm, [Job("sound", models.prompt(1, 200), 4)])
        values.backend_table(entry=3)
        driver.run(llm, CROWD)

    (violation,) = trial(scenario, "1", V2).violations
    assert (violation["invariant"], violation["requests"]) == ("device.inputs", ["victim"])
    assert "at entry 1 of" in violation["expected"]

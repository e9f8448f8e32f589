"""No false alarms with the features that are cheapest to run. The rest are in tests/slow."""

from lab import models
from lab.engines import driver
from lab.engines.driver import Job
from lab.features import GENERATING, unchanged
from lab.models import oracle
from lab.scenarios.defects import prompt


def test_parallel_samples_share_a_prompt_through_preemptions(runner):
    def scenario():
        from vllm import SamplingParams

        llm = driver.start(models.tiny("llama"), max_model_len=128, num_gpu_blocks_override=6)
        params = SamplingParams(n=3, temperature=1, seed=5, max_tokens=8, ignore_eos=True)
        (output,) = llm.generate({"prompt_token_ids": prompt(1, 93)}, params, use_tqdm=False)
        return [tuple(sample.token_ids) for sample in output.outputs]

    run = unchanged(scenario, runner.env, (*GENERATING, "kv.identity"))
    assert len(set(run.value)) == 3
    assert run.report["paths"]["preemption"] > 0


def test_a_prefix_cache_reset_under_running_requests(runner):
    model = models.tiny("llama")
    jobs = [Job("a", prompt(1, 70), 6), Job("b", prompt(1, 70) + prompt(2, 9), 6)]

    def scenario():
        llm = driver.start(model, async_scheduling=False)
        step, resets = llm.llm_engine.step, []

        def step_and_reset():
            outputs = step()
            if any(len(output.outputs[0].token_ids) == 3 for output in outputs):
                resets.append(llm.reset_prefix_cache())
                resets.append(llm.reset_prefix_cache(reset_running_requests=True))
            return outputs

        llm.llm_engine.step = step_and_reset
        return driver.run(llm, jobs), resets

    run = unchanged(scenario, runner.env, (*GENERATING, "kv.identity"))
    results, resets = run.value
    assert resets == [False, True]
    assert run.report["paths"]["preemption"] == 2
    for job in jobs:
        assert results[job.name].tokens == oracle.greedy(model, job.prompt, job.tokens)

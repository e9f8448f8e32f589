"""The summaries of requests agree with what a real engine served."""

from infersan.trace.reader import read
from lab import models
from lab.engines import driver
from lab.engines.driver import Job
from lab.isolate import isolated
from lab.scenarios.defects import prompt


def test_each_request_is_summed_up_under_its_clients_id(tmp_path):
    model = models.tiny("llama")
    jobs = [Job("short", prompt(8, 100), 3), Job("long", prompt(20, 101), 9, wait=1)]

    def scenario():
        llm = driver.start(model)
        results = driver.run(llm, jobs)
        llm.llm_engine.engine_core.shutdown()
        return [len(results[job.name].tokens) for job in jobs]

    sent = isolated(scenario, env={"INFERSAN": "1", "INFERSAN_DIR": str(tmp_path)})
    (run,) = read(tmp_path)
    assert [(each.request, each.prompt, each.generated) for each in run.requests()] == [
        (job.name, len(job.prompt), tokens) for job, tokens in zip(jobs, sent, strict=True)
    ]

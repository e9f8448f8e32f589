"""With several API servers vLLM has another registry, and spawns its processes."""

from lab import models
from lab.engines.disaggregated import Side
from lab.engines.server import serve
from lab.scenarios.defects import prompt
from lab.watch import scrape


def test_every_api_server_shows_the_whole_run(tmp_path):
    env = {
        "INFERSAN": "1",
        "INFERSAN_DIR": str(tmp_path),
        "LAB_FAULT": "lab.faults.worker:stale_position",
    }
    with serve(models.tiny("llama"), "--api-server-count=2", env=env) as server:
        Side(server, tmp_path).complete("victim", prompt(8, 100), 6)
        # Each scrape is a new connection, which either server may accept.
        scrapes = [scrape(server.url) for _ in range(30)]
    assert {each["violations_total{step.inputs,corruption}"] for each in scrapes} == {1}
    assert {each["steps_total"] for each in scrapes} == {6}

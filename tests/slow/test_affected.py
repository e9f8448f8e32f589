"""A flood of victims on the real scheduler, with the default budget."""

import json
from collections import Counter

from infersan.cli import main
from lab.isolate import isolated
from lab.scenarios import crowds

VICTIMS = 100_000


def test_none_is_lost_and_each_ones_tokens_are_those_that_it_was_sent(tmp_path, capsys):
    def scenario():
        crowd, sent = crowds.Crowd(256, 64, 2, async_scheduling=False), Counter()
        steps = crowd.turn_over()
        next(steps)
        crowds.stray_write(crowd)
        while len(sent) < VICTIMS:
            sent.update({output.request_id: len(output.new_token_ids) for output in next(steps)})
        while crowd.engine.busy:
            sent.update({each.request_id: len(each.new_token_ids) for each in crowd.engine.step()})
        crowd.engine.core.shutdown()
        return sent

    sent = isolated(scenario, env={"INFERSAN": "1", "INFERSAN_DIR": str(tmp_path)}, timeout=900)
    assert main(["affected", str(tmp_path), "--json"]) == 1
    found = json.loads(capsys.readouterr().out)
    hurt = [each for each in found["responses"] if each["role"] == "hurt"]
    assert {each["id"]: each["tokens_escaped"] for each in hurt} == sent
    assert found["complete"] and len(hurt) >= VICTIMS

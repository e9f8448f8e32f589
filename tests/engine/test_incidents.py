"""A spoiled block in a hot prefix, on the real scheduler."""

import itertools
from collections import Counter

from lab.scenarios import crowds
from lab.trial import trial


def test_every_later_request_joins_one_violation_and_every_token_is_counted():
    def scenario():
        crowd, sent = crowds.Crowd(16, 64, 8, async_scheduling=False), Counter()
        steps = crowd.turn_over()
        next(steps)
        crowds.stray_write(crowd)
        for outputs in itertools.islice(steps, 100):
            sent.update({output.request_id: len(output.new_token_ids) for output in outputs})
        while crowd.engine.busy:
            sent.update({each.request_id: len(each.new_token_ids) for each in crowd.engine.step()})
        crowd.engine.core.shutdown()
        return sent

    run = trial(scenario, "report")
    [violation] = run.report["violations"]
    assert run.report["violations_seen"] == 1
    assert violation["victims"] == len(run.value) > len(violation["requests"])
    assert violation["tokens_escaped"] == run.value.total()

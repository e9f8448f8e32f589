"""Workers in processes of their own tell the scheduler what became of their memory."""

import functools

from lab.scenarios import memory
from lab.trial import trial


def test_a_change_of_weights_on_two_ranks_is_one_hazard():
    scenario = functools.partial(memory.changed_weights, False, tensor_parallel_size=2)
    run = trial(scenario, "1")
    assert [(v["severity"], v["requests"]) for v in run.violations] == [
        ("hazard", [name]) for name in run.value if "victim" in name
    ]

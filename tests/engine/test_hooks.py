"""What is really patched in a running engine is what the table and the record of patches say."""

import functools
import gc
import inspect

from benchmarks.switch import Switch
from infersan import patches
from infersan.instrument import examining
from infersan.instrument.vllm import table
from lab import models
from lab.engines import driver
from lab.engines.driver import Job
from lab.scenarios.defects import prompt
from lab.trial import trial

JOBS = [Job("only", prompt(8, 40), 4)]


def is_ours(value):
    """By its code, since a hook may bear the original's name."""
    if type(value).__name__ == "FunctionWrapper":
        value = value._self_wrapper
    while type(value) is functools.partial:
        value = value.func
    function = value.__func__ if type(value).__name__ == "method" else value
    is_code = type(function).__name__ == "function"
    return is_code and function.__globals__.get("__name__", "").startswith("infersan.")


def found_in_engine():
    """The owner and name of each of our functions on a module, a class or an object of vLLM's."""
    gc.unfreeze()
    found = set()
    for owner in gc.get_objects():
        kind = type(owner)
        home = owner.__module__ if issubclass(kind, type) else kind.__module__
        home = owner.__name__ if kind is type(gc) else home
        if isinstance(home, str) and home.startswith("vllm"):
            attributes = [*getattr(owner, "__dict__", {}).items()]
            found |= {(id(owner), name) for name, value in attributes if is_ours(value)}
    return found


def is_in_table(owner, name):
    """The row's class may be only one of several that have the method, such as a model's."""
    cls = owner if inspect.isclass(owner) else type(owner)
    for row in examining.rows(table):
        own = row.owner.partition(":")[2]
        if name in row.methods.split():
            if inspect.ismodule(owner):
                if owner.__name__ == row.owner:
                    return True
            elif row.lacks == "object" or own in {base.__name__ for base in cls.__mro__}:
                return True
    return owner.__name__.startswith("torch.distributed") if inspect.ismodule(owner) else False


def test_every_hook_is_in_the_table_and_the_switch_takes_all_off_and_puts_them_back(runner):
    def scenario():
        llm = driver.start(models.tiny("llama"))
        right = driver.run(llm, JOBS)["only"].tokens
        applied, found = patches.applied(), found_in_engine()
        assert len(found) > 20 and found <= {(id(each.owner()), each.name) for each in applied}
        assert [each.name for each in applied if not is_in_table(each.owner(), each.name)] == []

        scheduler = llm.llm_engine.engine_core.engine_core.scheduler
        queues, switch, steps = scheduler._infersan.queues, Switch(), []
        for on in False, False, True:
            switch.turn(on)
            assert found_in_engine() == (found if on else set())
            assert ("schedule" in vars(scheduler)) == on
            before = queues.dispatched
            if on or not steps:
                job = Job(
                    f"turn-{on}", JOBS[0].prompt, 4, params={"skip_reading_prefix_cache": True}
                )
                assert driver.run(llm, [job])[job.name].tokens == right
                steps.append(queues.dispatched > before)
        return steps

    assert trial(scenario, "1", runner.env).value == [False, True]

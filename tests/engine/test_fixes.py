"""Each fix against the defect that it is for, in the real engine."""

import functools
import inspect
import logging
import shutil
from types import SimpleNamespace
from unittest import mock

import pytest
from vllm.lora.request import LoRARequest
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.core import EngineCore
from vllm.v1.request import Request

from infersan.catalog import FIXES
from infersan.fixes.patching import Hook
from infersan.fixes.vllm import embedding_mask, preemption_cache
from infersan.fixes.vllm.support import probing
from infersan.trace.reader import read
from lab import models
from lab.engines import driver
from lab.engines.driver import Job
from lab.engines.versions import VLLM
from lab.fixes import counted, import_awaited, install
from lab.isolate import isolated
from lab.models import adapters
from lab.scenarios import defects
from lab.standin import Engine, Group, PhysicalModel, Setup

SCENARIOS = {
    "preemption-cache": defects.priority_preemption,
    "lora-reload": defects.lora_reload,
    "embedding-mask": defects.embedding_mask,
}

# One needs batch invariance on. `lora-reload`, which comes first, mends the other's defect too.
ABSENT = {"batch-invariance", "salt-tag"}
if VLLM > (0, 30):
    ABSENT |= {"allowed-mask", "parked-loads"}
if VLLM > (0, 31):
    ABSENT |= {"block-join", "prompt-state", "state-column"}
if VLLM >= (0, 34):  # there is no V1 runner
    ABSENT |= {"phase-dispatch", "accepted-counts", "drafter-table"}
if VLLM >= (0, 35):
    ABSENT |= {"state-chunks", "lapsed-lease"}
if VLLM >= (0, 36):
    ABSENT |= {"partial-hit", "rejected-load", "lone-shard"}
OF_VLLM = [name for name, fix in FIXES.items() if "torch" not in fix.engines and name not in ABSENT]


@pytest.fixture
def fixed(tmp_path):
    def env(name):
        return {"INFERSAN": "1", "INFERSAN_FIXES": name, "INFERSAN_DIR": str(tmp_path / "runs")}

    return env


@pytest.mark.parametrize("name", SCENARIOS)
def test_answer_is_wrong_without_the_fix_and_right_with_it(name, runner, fixed, tmp_path):
    stock = isolated(SCENARIOS[name], env=runner.env)
    assert stock.tokens != stock.oracle
    outcome = isolated(SCENARIOS[name], env={**runner.env, **fixed(name)})
    assert outcome.tokens == outcome.oracle
    assert read(tmp_path / "runs")[0].counters[f"fixes/{name}"] == 1
    if name == "preemption-cache":
        assert stock.later.tokens != stock.oracle
        assert outcome.later.tokens == outcome.oracle
        assert outcome.later.cached_tokens == stock.later.cached_tokens
    if name == "embedding-mask":
        assert outcome.cached_tokens == 32  # the masks differ from the second block on


@pytest.mark.parametrize("name", ["lora-reload", "embedding-mask"])
def test_same_weights_or_mask_still_hit(name, fixed, tmp_path):
    outcome = isolated(SCENARIOS[name], True, env=fixed(name))
    assert (outcome.tokens, outcome.cached_tokens) == (outcome.oracle, 96)
    assert read(tmp_path / "runs")[0].counters["fixes/lora-reload"] == 0


# preemption-cache

LAYOUTS = {
    "sync": {"async_scheduling": False},
    "pipeline": {"pipeline_depth": 2},
    "drafts": {"drafts": 2},
    "full and sliding": {"groups": (Group("full", 32), Group("sliding", 16, 40))},
    "mamba": {"groups": (Group(), Group("mamba"))},
    "partial hashes": {"groups": (Group(), Group("mamba")), "hash_block_size": 4},
}


def cached_after_withdrawal(layout):
    """For each pool size that preempts the victim: its (group, length) entries in the cache, as
    those that a dispatched step covered and those that none did."""
    found = {}
    for blocks in range(16, 34):
        options = {"max_length": 208, "chunk_threshold": 64, "dense_checkpoints": True, **layout}
        setup = Setup(blocks=blocks, policy="priority", reserve_prompt=False, **options)
        try:
            engine = Engine(setup, PhysicalModel(setup))
        except ValueError:  # too small for one request
            continue
        scheduler = engine.core.scheduler
        engine.add(engine.request("background", [1], 8))
        engine.add(engine.request("victim", defects.prompt(0, 190), 8, priority=9))
        victim, dispatched = scheduler.requests["victim"], 0
        for step in range(8):
            if step == 1:
                engine.add(engine.request("urgent", defects.prompt(1, 79), 2))
            dispatched = victim.num_computed_tokens
            engine.step()
            if victim.num_preemptions:
                pool = scheduler.kv_cache_manager.block_pool
                entries = {
                    (group, index * pool.hash_block_size)
                    for index, block_hash in enumerate(victim.block_hashes, 1)
                    for group in range(len(setup.groups))
                    if pool.get_cached_block(block_hash, [group])
                }
                unwritten = {entry for entry in entries if entry[1] > dispatched}
                found[blocks] = entries - unwritten, unwritten
                break
    return found


@pytest.mark.parametrize("layout", LAYOUTS)
def test_only_unwritten_entries_leave_the_cache(layout, fixed):
    stock = isolated(cached_after_withdrawal, LAYOUTS[layout])
    outcome = isolated(cached_after_withdrawal, LAYOUTS[layout], env=fixed("preemption-cache"))
    assert any(written and unwritten for written, unwritten in stock.values())
    assert outcome.keys() == stock.keys()
    for blocks, (written, unwritten) in outcome.items():
        assert not unwritten
        assert written >= stock[blocks][0]


# lora-reload

QUESTION = defects.prompt(0, 100)


class Tenant:
    """Asks one question of one adapter name whose weights keep changing. Numbers are seeds."""

    def __init__(self, root):
        self.model, self.root, self.answers = models.tiny("llama"), root, {}
        self.llm = driver.start(self.model, max_loras=1, max_cpu_loras=1, **defects.LORA)
        self.engine = self.llm.llm_engine

    def write(self, seed, folder="a"):
        adapters.write(self.model, self.root / folder, seed)

    def lora(self, lora_id, folder="a", **fields):
        return LoRARequest("adapter", lora_id, str(self.root / folder), **fields)

    def ask(self, case, seed, lora, meanwhile=None, question=QUESTION):
        step = self.engine.step

        def first_step():
            self.engine.step = step
            meanwhile()
            return step()

        if meanwhile:
            self.engine.step = first_step
        result = driver.run(self.llm, [Job(case, question, 3, lora=lora)])[case]
        right = result.tokens == adapters.greedy(self.model, seed, question, 3)
        self.answers[case] = ("hit" if result.cached_tokens else "miss") if right else "wrong"

    def reload(self, seed, lora_id, folder="a"):
        self.write(seed, folder)
        self.engine.add_lora(self.lora(lora_id, folder, load_inplace=True))

    def evict(self):
        self.write(99, "other")
        self.engine.add_lora(LoRARequest("other", 99, str(self.root / "other")))


def change_weights_every_way(root):
    t = Tenant(root)
    t.write(1)
    t.ask("first", 1, t.lora(1))
    t.ask("same weights, new id", 1, t.lora(2))

    t.write(2)
    t.ask("new id", 2, t.lora(3))
    t.write(3, "b")
    t.ask("new id and path", 3, t.lora(4, "b"))

    t.engine.remove_lora(4)
    t.write(4, "b")
    t.ask("removed", 4, t.lora(4, "b"))

    t.write(5, "b")
    t.ask("request loads in place", 5, t.lora(4, "b", load_inplace=True))
    t.ask("request loads in place, again", 5, t.lora(4, "b", load_inplace=True))

    t.write(6, "b")
    t.ask("rewritten but resident", 5, t.lora(4, "b"))
    t.evict()
    t.ask("evicted", 6, t.lora(4, "b"))
    t.ask("evicted, again", 6, t.lora(4, "b"))

    t.ask("queued across an eviction", 7, t.lora(4, "b"), lambda: (t.write(7, "b"), t.evict()))
    t.ask("queued across a reload", 8, t.lora(4, "b"), lambda: t.reload(8, 4, "b"))
    t.ask("queued across a reload, again", 8, t.lora(4, "b"))

    t.ask("queued across a move", 9, t.lora(4, "b"), lambda: t.reload(9, 4, "c"))
    t.ask("moved", 9, t.lora(4, "c"))
    shutil.rmtree(root / "c")
    t.ask("moved, and the folder deleted", 9, t.lora(4, "c"))
    return t.answers


def test_no_way_of_changing_weights_hits_the_old_cache(tmp_path, fixed):
    assert isolated(change_weights_every_way, tmp_path, env=fixed("lora-reload")) == {
        "first": "miss",
        "same weights, new id": "hit",
        "new id": "miss",
        "new id and path": "miss",
        "removed": "miss",
        "request loads in place": "miss",
        "request loads in place, again": "hit",
        "rewritten but resident": "miss",
        "evicted": "miss",
        "evicted, again": "hit",
        "queued across an eviction": "miss",
        "queued across a reload": "miss",
        "queued across a reload, again": "hit",
        "queued across a move": "miss",
        "moved": "miss",
        "moved, and the folder deleted": "hit",
    }


def test_stock_engine_is_wrong_after_these_changes(tmp_path):
    answers = isolated(change_weights_every_way, tmp_path)
    cases = "new id", "removed", "request loads in place", "evicted", "queued across a reload"
    assert {answers[case] for case in cases} == {"wrong"}


def reload_in_mid_prefill(root):
    t = Tenant(root)
    t.engine.engine_core.engine_core.scheduler.max_num_scheduled_tokens = 32
    t.write(1, "a")

    def reload_after_one_chunk():
        t.engine.step()
        t.reload(2, 1, "b")

    t.ask("straddles", 1, t.lora(1, "a"), reload_after_one_chunk)
    t.ask("new", 2, t.lora(1, "b"))
    t.engine.add_lora(t.lora(1, "a", load_inplace=True))
    t.ask("old", 1, t.lora(1, "a"))
    return t.answers


def test_request_that_straddles_a_reload_pollutes_neither_version(tmp_path, fixed):
    assert isolated(reload_in_mid_prefill, tmp_path)["old"] == "wrong"
    answers = isolated(reload_in_mid_prefill, tmp_path, env=fixed("lora-reload"))
    assert (answers["new"], answers["old"]) == ("miss", "hit")


# Hashes


def hashes_before_and_after_install(**fields):
    def hashes():
        with probing.scheduler() as scheduler:
            core = EngineCore.__new__(EngineCore)
            core.scheduler, core.model_executor = scheduler, mock.MagicMock()
            request = probing.request("r", QUESTION, **fields)
            core.add_request(request)
            return list(request.block_hashes)

    before = hashes()
    assert all(state.applied for state in install(*OF_VLLM))
    return before, hashes()


def test_ordinary_prompts_keep_their_hashes():
    before, after = isolated(functools.partial(hashes_before_and_after_install, cache_salt="s"))
    assert before == after != []


@pytest.mark.skipif(VLLM < (0, 34), reason="front ends do not send hashes")
@pytest.mark.parametrize(
    "fields",
    [{"lora_request": LoRARequest("a", 1, "hub/a")}, {"prompt_is_token_ids": [True] * 100}],
    ids=["lora", "mask"],
)
def test_hashes_from_a_front_end_are_replaced(fields):
    sent = [bytes([index]) * 32 for index in range(len(QUESTION) // probing.BLOCK)]
    call = functools.partial(hashes_before_and_after_install, block_hashes=list(sent), **fields)
    before, after = isolated(call)
    assert before == sent
    assert len(after) == len(sent) and not set(after) & set(sent)


# remote-window


def loads(layers, lengths):
    """Which of these prompts are loaded, with the fix."""
    counts = counted()
    assert install("remote-window")[0].applied
    loaded = []
    for length in lengths:
        with probing.scheduler(layers=layers) as scheduler:
            scheduler.connector = probing.Connector()
            scheduler.add_request(probing.request("loaded", [1] * length))
            loaded.append(not scheduler.schedule().num_scheduled_tokens)
    assert counts["remote-window"] == loaded.count(False)
    return loaded


def test_only_a_window_that_falls_short_declines_a_load_and_no_recurrent_state_does():
    short = probing.BLOCK + probing.WINDOW - 1
    lengths = short - 1, short, short + 1, short + 2
    assert isolated(loads, ("SlidingWindow",), lengths) == [True, False, True, True]
    assert isolated(loads, ("FullAttention", "Mamba"), lengths) == [True] * 4


# The mechanism


def patched_names():
    owners = Scheduler, EngineCore, Request, kv_cache_utils
    return [id(inspect.getattr_static(owner, name)) for owner in owners for name in dir(owner)]


def mend_preemption():
    """Unlike the fix, publishes blocks one step late."""
    allocate = KVCacheManager.allocate_slots

    def allocate_slots(self, request, *args, **kwargs):
        self.cache_blocks(request, request.num_computed_tokens)
        return allocate(self, request, *args, **{**kwargs, "delay_cache_blocks": True})

    KVCacheManager.allocate_slots = allocate_slots


def mend_lora():
    """Unlike the fix, counts loads."""
    loads = []
    EngineCore.add_lora = lambda self, lora: loads.append(lora)
    kv_cache_utils._gen_lora_extra_hash_keys = lambda request: [("loads", len(loads))]


def mend_mask():
    kv_cache_utils._gen_prompt_embeds_extra_hash_keys = lambda request, start, end: [
        ("mask", tuple(request.prompt_is_token_ids[start:end]))
    ]


def break_probe():
    Scheduler.schedule = None


def break_hooks():
    hooks = preemption_cache.hooks()
    preemption_cache.hooks = lambda: [*hooks, Hook(Scheduler, "renamed")]


def break_cure():
    preemption_cache._evict_unwritten = lambda *args, **kwargs: None


def install_after(change, name):
    change()
    before = patched_names()
    return install(name), patched_names() == before


@pytest.mark.parametrize(
    ("change", "name", "reason"),
    [
        (mend_preemption, "preemption-cache", "absent"),
        (mend_lora, "lora-reload", "absent"),
        (mend_mask, "embedding-mask", "absent"),
        (break_probe, "lora-reload", "could not probe"),
        (break_hooks, "preemption-cache", "did not work: AttributeError"),
        (break_cure, "preemption-cache", "the probe still shows it"),
    ],
)
def test_fix_that_is_not_needed_or_does_not_work_changes_nothing(change, name, reason):
    (state,), untouched = isolated(install_after, change, name)
    assert not state.applied and reason in state.reason
    assert untouched


def install_twice():
    import_awaited(*OF_VLLM)  # vLLM logs as it imports NIXL
    logged = []
    logger = logging.getLogger("vllm")
    logger.setLevel(logging.DEBUG)
    logger.addHandler(SimpleNamespace(level=0, handle=logged.append))
    counts, first = counted(), install(*OF_VLLM)
    assert not counts  # probes are no interventions
    once = patched_names()
    return first, install(*OF_VLLM), patched_names() == once, [line.msg for line in logged]


def test_every_other_probe_can_tell_that_its_defect_is_absent():
    states = isolated(install, *(name for name in FIXES if name in {*OF_VLLM, *ABSENT}))
    reasons = {state.name: state.reason for state in states if not state.applied}
    assert {name for name, why in reasons.items() if "is absent" in why} == ABSENT, reasons


def test_install_is_quiet_states_the_cost_and_can_be_repeated():
    first, second, untouched, logged = isolated(install_twice)
    assert [state.name for state in first if state.applied] == OF_VLLM
    assert all(FIXES[state.name].cost in state.reason for state in first)
    assert (second, untouched, logged) == (first, True, [])


def fail_while_serving():
    states = install("embedding-mask")
    embedding_mask.hashlib = None
    with probing.scheduler():
        request = probing.request("r", QUESTION, prompt_is_token_ids=[True] * 100)
    return states, len(request.block_hashes)


def test_error_in_a_fix_switches_it_off_and_spares_the_engine():
    states, hashes = isolated(fail_while_serving)
    assert [state.applied for state in states] == [True, False]
    assert "AttributeError at embedding_mask.py" in states[1].reason
    assert hashes == len(QUESTION) // probing.BLOCK

"""A fix that is installed and does not work is undone, and a probe that cannot tell says so."""

import importlib
import sys
from unittest import mock

import pytest
import wrapt
from vllm.v1.core.kv_cache_manager import KVCacheManager

from infersan.catalog import FIXES
from infersan.fixes import installation
from lab.engines.versions import VLLM
from lab.fixes import install
from lab.isolate import isolated

ON = {"VLLM_BATCH_INVARIANT": "1"}
UNDONE = "the defect is present and the fix did not work"


def nothing(*_, **__):
    pass


def error(*_, **__):
    raise AttributeError


def unjoined(_worker, _ratio, loads, *_, **__):
    loads.clear()


def table_without_slots(built, runner, **_):
    built[1].block_table_tensor = runner.input_batch.block_table[1].get_device_tensor(2)


def one_too_many(indices, lengths):
    rows = indices[: len(lengths)]
    rows.masked_fill_(rows > lengths[:, None], -1)


# A fix, the last release that has its defect, one of its functions, and a wrong body for that.
ANY = (1, 0)
BREAKS = [
    ("accepted-counts", (0, 33), "_sent", nothing),
    ("accepted-counts", (0, 33), "_await", nothing),
    ("accepted-counts", (0, 33), "_put_back", nothing),
    ("batch-invariance", ANY, "_refuse", nothing),
    ("batch-invariance", ANY, "_ground_v1", nothing),
    ("batch-invariance", ANY, "_ground_v2", nothing),
    ("block-join", (0, 31), "_join", nothing),
    ("block-join", (0, 31), "_join", unjoined),
    ("drafter-table", (0, 33), "_own_group", error),
    ("drafter-table", (0, 33), "_own_group", table_without_slots),
    ("lone-shard", (0, 35), "_attach", nothing),
    ("lone-shard", (0, 35), "_gather", lambda _layer, _inputs, outputs: outputs),
    ("sparse-indices", ANY, "_mask", error),
    ("sparse-indices", ANY, "_bound", one_too_many),
    ("sparse-indices", ANY, "_clamp", nothing),
    ("state-column", (0, 31), "_verify_moved_states", nothing),
    ("state-column", (0, 31), "_verify_moved_states", lambda *_, **__: {"use_spec_decode": True}),
]
HERE = [(name, function, body) for name, last, function, body in BREAKS if last >= VLLM]


def module(name):
    return importlib.import_module(FIXES[name].module)


def outcome(name):
    installation._states.clear()
    return install(name)[-1].reason


def test_a_fix_with_a_wrong_body_is_undone_and_the_right_one_is_applied():
    def play():
        broken = []
        for name, function, body in HERE:
            with mock.patch.object(module(name), function, body):
                broken.append((name, function, outcome(name).partition(":")[0]))
        return broken, {name: outcome(name) for name in {name for name, *_ in HERE}}

    broken, whole = isolated(play, env=ON)
    assert broken == [(name, function, UNDONE) for name, function, _ in HERE]
    assert all(reason.startswith("the defect was present") for reason in whole.values()), whole


def test_no_fix_passes_with_hooks_that_do_nothing():
    def play():
        reasons = {}
        for name in FIXES:
            if installation.present(FIXES[name]):
                idle = [
                    hook._replace(before=nothing, after=nothing, then=None, finds=None)
                    for hook in module(name).hooks()
                ]
                with mock.patch.object(module(name), "hooks", idle.copy):
                    reasons[name] = outcome(name)
        return reasons

    reasons = isolated(play, env=ON)
    assert len(reasons) >= 12
    assert reasons == dict.fromkeys(reasons, f"{UNDONE}: the probe still shows it")


def no_hits():
    def miss(manager, _request):
        found = hit(manager, _request)
        return type(found)((manager.empty_kv_cache_blocks, 0, *found[2:]))

    hit = KVCacheManager.get_computed_blocks
    return mock.patch.object(KVCacheManager, "get_computed_blocks", miss)


def moved_modules():
    return mock.patch.object(installation, "_exists", lambda _: False)


@pytest.mark.parametrize(
    ("change", "names"),
    [
        (no_hits, ["salt-tag", "partial-hit", "rejected-load", "state-chunks"]),
        (moved_modules, ["block-join", "lapsed-lease", "lone-shard", "sparse-indices"]),
    ],
)
def test_a_probe_that_cannot_set_its_case_up_does_not_say_absent(change, names):
    def play():
        with change():
            return {name: outcome(name).partition(":")[0] for name in names}

    assert isolated(play) == dict.fromkeys(names, "could not probe for the defect")


@pytest.mark.parametrize("is_broken", [False, True])
def test_a_fix_for_a_workers_code_is_probed_when_the_engine_imports_that(is_broken):
    fix = FIXES["lapsed-lease"]

    def play():
        for name in [name for name in sys.modules if ".v1.nixl" in name or name == fix.module]:
            del sys.modules[name]
        if is_broken:
            wrapt.register_post_import_hook(lambda m: setattr(m, "_date", nothing), fix.module)
        states = []
        installation.install([fix.name], states.append)
        assert fix.after_import[0] not in sys.modules
        importlib.import_module(fix.after_import[0])
        return states

    waiting, probed = isolated(play)
    assert waiting.is_deferred and not waiting.applied
    present = UNDONE if is_broken else "the defect was present"
    assert probed.reason.startswith(present if VLLM < (0, 35) else "the defect is absent")

"""The per-layer gate of `transfer.order`, and the `layer-gate` fix, on SGLang's real pools."""

import functools
import threading
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from sglang.kernels.ops.kvcache import dsa_index_k_cache
from sglang.srt.mem_cache.kv.decl import STATE_PART
from sglang.srt.mem_cache.memory_pool import DSATokenToKVPool, KVWriteLoc, MHATokenToKVPool
from sglang.srt.mem_cache.unified_cache.unified_cache_linker import LayerWiseLoadCounter
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from infersan.dashboards.report import summarize
from infersan.fixes import installation
from infersan.fixes.gating import sglang_load, sglang_pools
from infersan.instrument.sglang.transfer import host_tier, layers
from infersan.trace.reader import read
from lab.isolate import isolated
from lab.models import prompt
from lab.sglang import layerwise, sparse
from lab.sglang.faults import layers as faults
from lab.sglang.layerwise import FULL, LAYERS, LOADED
from lab.sglang.server import serve

EVERY = range(LAYERS)


def fresh(tensor):
    return bool((tensor == LOADED).all())


def keys(pool, layer):
    return fresh(pool.get_key_buffer(layer))


def index_keys(pool, layer):
    return fresh(pool.get_index_k_with_scale_buffer(layer))


def gathered(pool, layer):
    """SGLang's own Triton kernel, interpreted."""
    kernel = InterpretedFunction(dsa_index_k_cache._get_k_and_s_triton_kernel.fn)
    with (
        mock.patch.object(dsa_index_k_cache, "_get_k_and_s_triton_kernel", kernel),
        mock.patch.object(JITFunction, "__call__", lambda f, *a: InterpretedFunction(f.fn)(*a)),
    ):
        pages = torch.zeros(1, 1, dtype=torch.int32)
        return fresh(pool.get_index_k_scale_buffer(layer, torch.tensor([2]), pages, 2, 2)[0])


def natively(pool, layer):
    """As a compiled kernel takes a tensor: with no call that Python could see."""
    buffer = pool.get_index_k_with_scale_buffer(layer).view(-1)
    with torch._C.DisableTorchFunctionSubclass():
        return fresh(buffer)


def model(indexer, attention=keys, indexed=EVERY, start=0):
    """Whether every read saw the loaded data. An indexer runs before its layer's attention."""

    def forward(pool):
        seen = []
        for layer in range(start, start + LAYERS):
            if indexer and layer - start in indexed:
                seen.append(indexer(pool, layer))
            seen.append(attention(pool, layer))
        return all(seen)

    return forward


def v4_keys(pool, layer):
    return fresh(pool.get_swa_key_buffer_radix(layer).view(torch.uint8))


def stored_then_read(pool, layer):
    new = torch.full((1, 1, 8), LOADED, dtype=torch.bfloat16)
    pool.set_kv_buffer(SimpleNamespace(layer_id=layer), KVWriteLoc(torch.tensor([5])), new, new)
    return all(map(fresh, pool.get_kv_buffer(layer)))


def state_or_keys(pool, layer, waits=True):
    if layer in FULL:
        return stored_then_read(pool, layer)
    router = pool.layer_router
    state = (router.read if waits else router.layer)(layer, STATE_PART)
    return fresh(state.view.mamba2_layer_cache(state.view_layer_id).temporal)


class Private(DSATokenToKVPool):
    """Keeps its index keys a second time in bf16, as a list, a table and one tensor."""

    def __init__(self, **options):
        super().__init__(**options)
        self.wide = [torch.zeros(3, 8) for _ in EVERY]
        self.table = {self.start_layer + n: torch.zeros(3, 8) for n in EVERY}
        self.block = torch.zeros(LAYERS, 3, 8)

    def mean_key(self, *, depth):
        return self.wide[depth - self.start_layer].mean()

    def rows(self, attention):
        return self.table[attention.layer_id]

    def first_row(self, n):
        return self.block[n - self.start_layer, 0]


def private(start=0):
    pool, filled = layerwise.dsa(Private, start_layer=start)
    for n in EVERY:
        filled[n] += [pool.wide[n], pool.table[start + n], pool.block[n]]
    return pool, filled


def patched_later(bench, **options):
    built = layerwise.mha()
    assert bench.step(built, model(None)).result
    peek = lambda me, which: me.v_buffer[which][:2]  # noqa: E731
    with mock.patch.object(MHATokenToKVPool, "peek", peek, create=True):
        forward = model(lambda pool, layer: fresh(pool.peek(layer)))
        built[0].v_buffer[0].zero_()
        return bench.step(built, forward, **options)


def case(build, forward, fault=mock.MagicMock):
    def run(bench, **options):
        with fault():
            return bench.step(build(), forward, **options)

    return run


# The step, the first buffer that it reads early, and who reads it.
FAULTS = {
    "incident B": (
        case(layerwise.dsa, model(index_keys), faults.index_wait_removed),
        "layers.0.index_key_cache.buffer",
        "DSATokenToKVPool.get_index_k_with_scale_buffer",
    ),
    "incident B, native kernel": (
        case(layerwise.dsa, model(natively), faults.index_wait_removed),
        "layers.0.index_key_cache.buffer",
        "DSATokenToKVPool.get_index_k_with_scale_buffer",
    ),
    "incident B, DeepSeek-V4": (
        case(layerwise.deepseek_v4, model(index_keys, v4_keys, FULL), faults.v4_index_wait_removed),
        "layers.1.c4_indexer_kv_pool.index_k_with_scale_buffer",
        "DeepSeekV4TokenToKVPool.get_index_k_with_scale_buffer",
    ),
    "stock sliding window, buffer": (
        case(layerwise.sliding, model(index_keys, indexed=FULL)),
        "layers.1.full_kv_pool.index_key_cache.buffer",
        "SWAKVPool.get_index_k_with_scale_buffer",
    ),
    "stock sliding window, gather": (
        case(layerwise.sliding, model(gathered, indexed=FULL)),
        "layers.1.full_kv_pool.index_key_cache.buffer",
        "SWAKVPool.get_index_k_scale_buffer",
    ),
    "subclass that computes": (
        case(private, model(lambda pool, layer: fresh(pool.mean_key(depth=layer)))),
        "layers.0.wide",
        "Private.mean_key",
    ),
    "table, on a later pipeline stage": (
        case(
            lambda: private(start=10),
            model(lambda pool, layer: fresh(pool.rows(SimpleNamespace(layer_id=layer))), start=10),
        ),
        "layers.10.table",
        "Private.rows",
    ),
    "stacked tensor": (
        case(private, model(lambda pool, layer: fresh(pool.first_row(layer)))),
        "layers.0.block",
        "Private.first_row",
    ),
    "patched on later": (patched_later, "layers.0.v_buffer", "MHATokenToKVPool.peek"),
    "no accessor": (
        case(layerwise.mla, model(lambda pool, layer: fresh(pool.kv_buffer[layer]))),
        "layers.0.kv_buffer",
        "fresh (test_layers.py",
    ),
    "recurrent state": (
        case(layerwise.hybrid, model(None, functools.partial(state_or_keys, waits=False))),
        "layers.0.mamba_cache.temporal",
        "MambaPool.mamba2_layer_cache",
    ),
    "consumer never set": (
        lambda bench, **options: bench.step(
            layerwise.mla(), model(None), announces=False, **options
        ),
        "layers.0.kv_buffer",
        "MLATokenToKVPool.get_key_buffer",
    ),
}


def held_over_the_wait(pool, layer):
    held = pool.get_index_k_with_scale_buffer(layer)
    pool.get_key_buffer(layer)
    return fresh(held)


def only_measured(pool, layer):
    return pool.get_index_k_with_scale_buffer(layer).shape[0] > 0


def only_written(pool, layer):
    pool.get_index_k_with_scale_buffer(layer)[0] = LOADED
    return True


def last_layer_first(pool):
    return keys(pool, LAYERS - 1) and all(fresh(buffer) for buffer in pool.kv_buffer)


def from_another_thread(pool, layer):
    thread = threading.Thread(target=lambda: pool.kv_buffer[layer].add_(0))
    thread.start()
    thread.join()
    return True


def tail_first(pool, layer):
    return not pool.get_compress_tail_buffers(layer)[0].any()


def with_tails():
    options = {"index_kpool": 2, "index_kpool_compress": True, "max_running_requests": 1}
    with mock.patch.dict(layerwise._SIZED, page_size=128):
        return layerwise.dsa(**options)


HEALTHY = {
    "MHA": case(layerwise.mha, model(None, stored_then_read)),
    "MHA, later stage": case(
        lambda: layerwise.mha(start=8), model(None, stored_then_read, start=8)
    ),
    "MLA": case(layerwise.mla, model(None)),
    "DSA": case(layerwise.dsa, model(index_keys)),
    "DSA, gather": case(layerwise.dsa, model(gathered)),
    "DSA, a request's own tail": case(with_tails, model(tail_first)),
    "DeepSeek-V4": case(layerwise.deepseek_v4, model(index_keys, v4_keys, FULL)),
    "hybrid": case(layerwise.hybrid, model(None, state_or_keys)),
    "an earlier wait": case(
        layerwise.sliding, model(keys, lambda p, n: n not in FULL or index_keys(p, n))
    ),
    "a later layer's wait": case(layerwise.mla, last_layer_first),
    "held over the wait": case(layerwise.sliding, model(held_over_the_wait, indexed=FULL)),
    "only measured": case(layerwise.sliding, model(only_measured, indexed=FULL)),
    "only written": case(layerwise.sliding, model(only_written, indexed=FULL)),
    "the loader's thread": case(layerwise.mla, model(from_another_thread)),
}


def graph(bench, backend):
    """A stand-in for the prefill runner, whose replay reads through addresses that it captured."""
    built = layerwise.mla()
    captured = list(built[0].kv_buffer)
    attributes = {"backend": type(backend, (), {})(), "execute": lambda _, run, pool: run(pool)}
    runner = type("GraphRunner", (), attributes)()
    return bench.step(
        built, lambda pool: (all(map(fresh, captured)), type(pool.kv_buffer)), graphs=runner
    )


def linker(bench):
    """Its futures resolve in any order, and its wait fills the buffers through the pool."""
    pool, filled = layerwise.mla()
    counter = LayerWiseLoadCounter(LAYERS, lambda _, layer: pool.kv_buffer[layer].add_(LOADED))

    def forward(pool):
        for layer in EVERY:
            counter.complete(0, layer)
        return keys(pool, 1), fresh(pool.kv_buffer[0])

    return bench.step((pool, filled), forward, counter=counter)


def traces(bench):
    def look(pool):
        counter = pool.layer_transfer_counter
        return type(pool.kv_buffer), "wait" in vars(counter.events[0])

    built = layerwise.mla()
    before = built[0].kv_buffer
    idle = bench.step(built, look, loads=False).result
    bench.step(built, model(None))
    return idle, look(built[0]), built[0].kv_buffer is before


def grown(bench):
    pool, filled = private()
    extra = torch.zeros(1, 1)

    def forward(pool):
        pool.wide.append(extra)
        pool.table.setdefault(LAYERS, extra)
        return model(None)(pool), len(pool.wide), len(pool.table)

    return bench.step((pool, filled), forward).result, pool.wide[-1] is pool.table[LAYERS] is extra


def everything(folder, fixed):
    bench = layerwise.Bench(folder, fixed)
    got = {name: run(bench) for name, run in HEALTHY.items()}
    got |= {name: run(bench) for name, (run, _, _) in FAULTS.items()}
    got["won"] = FAULTS["incident B"][0](bench, won=True)
    got |= {backend: graph(bench, backend) for backend in ("FullBackend", "BreakableBackend")}
    got |= {"linker": linker(bench), "traces": traces(bench), "grown": grown(bench)}
    kept, filled = layerwise.mla()
    got["kept"] = bench.step((kept, filled), lambda _: fresh(filled[0][0]))
    got["report"] = summarize(read(folder))
    got["states"] = list(bench.fix_states)
    with mock.patch.object(sglang_load.Load, "hears", side_effect=ZeroDivisionError):
        got["broken"] = HEALTHY["DSA"](bench), summarize(read(folder)), bench.fix_states
    return got


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return isolated(everything, tmp_path_factory.mktemp("plain"), False)


@pytest.fixture(scope="module")
def fixed(tmp_path_factory):
    return isolated(everything, tmp_path_factory.mktemp("fixed"), True)


@pytest.mark.parametrize("name", FAULTS)
def test_an_early_read_is_stale_and_is_caught_with_its_layer_and_accessor(plain, name):
    _, buffer, accessor = FAULTS[name]
    assert plain[name].result is False
    [violation] = plain[name].violations
    assert (violation.invariant, violation.fix) == ("transfer.order", "layer-gate")
    assert violation.requests == ["loader", "follower"]
    assert violation.step > 0
    assert f'"{buffer}"' in violation.message
    assert accessor in violation.details[0]


@pytest.mark.parametrize("name", FAULTS)
def test_the_fix_makes_it_right_and_silent(fixed, name):
    assert (fixed[name].result, fixed[name].violations) == (True, [])


@pytest.mark.parametrize("name", HEALTHY)
def test_a_step_that_waits_before_it_reads_is_silent(plain, fixed, name):
    for run in (plain, fixed):
        assert (run[name].result, run[name].violations) == (True, [])


def test_a_race_that_was_won_is_caught_too(plain):
    assert plain["won"].result is True
    assert len(plain["won"].violations) == 1


def test_a_step_with_no_wait_at_all_is_caught_though_its_reads_are_unseen(plain):
    [violation] = plain["kept"].violations
    assert "never waited" in violation.details[0]


def test_the_fix_keeps_the_overlap_and_adds_no_wait_to_a_getter_that_has_one(plain, fixed):
    assert fixed["DSA"].waits == plain["DSA"].waits
    assert fixed["incident B"].waits == [0, 0, 1, 1, 2, 2, 3, 3]
    assert fixed["the loader's thread"].waits == [0, 1, 2, 3]


@pytest.mark.parametrize("backend", ["FullBackend", "BreakableBackend"])
def test_a_graph_replay_is_a_stated_gap_and_the_fix_waits_ahead_of_it(plain, fixed, backend):
    assert plain[backend].violations == fixed[backend].violations == []
    assert (plain[backend].result[0], fixed[backend].result[0]) == (False, True)
    assert any("graph" in gap["reason"] for gap in plain["report"]["not_covered"])


def test_compiled_code_meets_the_pool_as_it_was(fixed):
    assert fixed["FullBackend"].result[1] is list


def test_a_linkers_later_layer_covers_no_earlier_one_and_its_own_writes_pass(plain, fixed):
    assert plain["linker"].result == (True, False)
    assert '"layers.0.kv_buffer"' in plain["linker"].violations[0].message
    assert (fixed["linker"].result, fixed["linker"].violations) == ((True, True), [])


def test_nothing_is_hooked_in_a_step_with_no_load_or_after_one_with(fixed):
    assert fixed["traces"] == ((list, False), (list, False), True)


def test_a_buffer_that_the_step_adds_to_the_pool_stays(fixed):
    assert fixed["grown"] == ((True, LAYERS + 1, LAYERS + 1), True)


def test_checks_are_counted_and_the_fix_reports_itself(plain, fixed):
    for run in (plain, fixed):
        assert run["report"]["internal_errors"] == 0
        assert run["report"]["checks"]["transfer.order"] > 0
    [state] = fixed["states"]
    assert state.applied
    assert "the defect was present" in state.reason


def test_an_error_of_ours_is_reported_and_stays_out_of_the_step(fixed):
    outcome, report, states = fixed["broken"]
    assert (outcome.result, outcome.violations, report["internal_errors"]) == (True, [], 1)
    assert "switched off" in states[-1].reason


def left_out(build, copied):
    """With stand-ins for the host pools, each of which holds what `copied` gives it."""
    pool, _ = build()
    hosts = [SimpleNamespace(host_pool=SimpleNamespace(held=held)) for held in copied(pool)]
    anchor = SimpleNamespace(device_pool=getattr(pool, "full_kv_pool", pool))
    group = SimpleNamespace(entries=hosts, anchor_entry=anchor)
    return host_tier.left_out(group, sglang_pools.survey(pool, LAYERS).containers)


def declared(pool):
    return [info.buffer_info for info in pool.get_device_pool_infos()]


def omissions(folder):
    layerwise.Bench(folder, False)
    return [
        left_out(layerwise.dsa, lambda pool: [pool.kv_buffer]),
        left_out(layerwise.dsa, lambda pool: [None, pool.index_key_cache.buffer]),
        *(left_out(build, declared) for build in (layerwise.mha, layerwise.mla, layerwise.dsa)),
        left_out(layerwise.sliding, lambda pool: declared(pool.full_kv_pool)),
    ]


def test_only_a_buffer_of_the_loaded_tokens_counts_as_left_out(tmp_path):
    found, unknown, *healthy = isolated(omissions, tmp_path)
    assert (found, unknown, healthy) == ({"index_key_cache.buffer"}, None, [set()] * 4)


def test_there_is_no_watch_without_a_counter():
    runner = SimpleNamespace(token_to_kv_pool=SimpleNamespace(layer_transfer_counter=None))
    scheduler = SimpleNamespace(tp_worker=SimpleNamespace(model_runner=runner))
    monitor = mock.Mock(settings=SimpleNamespace(skip=()))
    assert layers.attach(monitor, scheduler, None) is None
    assert not monitor.method_calls


def test_a_fix_named_for_another_engine_is_reported_as_not_applied():
    states = []
    installation.install(["lora-reload"], states.append, engine="sglang")
    assert [(s.applied, s.reason) for s in states] == [
        (False, "it is for vLLM, and this is SGLang")
    ]


def load_back(folder, fault, fix="", is_sparse=False):
    """Pushes a prompt out to host memory, and asks for it again."""
    shims = ",".join(f"{faults.__name__}:{name}" for name in ("hicache", *fault))
    shims += f",{sparse.__name__}:install" * is_sparse
    env = {"INFERSAN": "1", "INFERSAN_FIXES": fix, "LAB_FAULT": shims}
    tokens, flags = prompt(0, 200), faults.HICACHE + sparse.FLAGS * is_sparse
    with serve(folder, *flags, "--max-total-tokens=512", env=env) as server:
        for seed in range(5):
            server.generate(f"filler-{seed}", prompt(seed, 200), 2)
        answer = server.generate("victim", tokens, 6)
        assert answer.cached > 100
        report = server.report()
        assert report["internal_errors"] == 0
        return answer.tokens == server.right(tokens, 6), report


@pytest.mark.parametrize("is_sparse", [False, True], ids=["MHA", "DSA"])
def test_a_real_server_that_loads_back_is_right_and_silent(tmp_path, is_sparse):
    right, report = load_back(tmp_path, [], is_sparse=is_sparse)
    assert (right, report["violations"]) == (True, [])
    assert report["checks"]["transfer.order"] and report["checks"]["transfer.outcome"]


def test_a_buffer_that_the_host_tier_leaves_out_gives_wrong_tokens_and_is_caught(tmp_path):
    right, report = load_back(tmp_path, ["index_keys_left_out"], is_sparse=True)
    [violation] = report["violations"]
    assert not right
    assert (violation["invariant"], violation["requests"]) == ("transfer.outcome", ["victim"])
    assert '"index_key_cache.buffer"' in violation["message"]


def test_a_private_accessor_on_a_real_server_gives_wrong_tokens_and_is_caught(tmp_path):
    right, report = load_back(tmp_path, ["private_keys"])
    [violation] = report["violations"]
    assert not right
    assert (violation["invariant"], violation["requests"]) == ("transfer.order", ["victim"])
    assert '"layers.0.k_buffer"' in violation["message"]


def test_auto_repairs_that_server(tmp_path):
    right, report = load_back(tmp_path, ["private_keys"], "auto")
    assert (right, report["violations"]) == (True, [])
    assert sum(run.counters["fixes/layer-gate"] for run in read(tmp_path)) == 1

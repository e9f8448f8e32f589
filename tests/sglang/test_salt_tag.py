"""A defect of the unmodified server: a caller's `extra_key` can name an adapter's cache."""

import pytest
from sglang.srt.lora.lora_registry import LoRARef

from infersan.trace.reader import read
from lab import models
from lab.models import adapters, prompt
from lab.sglang.server import serve


@pytest.mark.parametrize("fix", ["", "salt-tag"], ids=["stock", "fixed"])
def test_a_key_that_ends_with_an_adapters_id_hits_its_cache_unless_fixed(tmp_path, fix):
    path, tokens = adapters.write(models.tiny("llama"), tmp_path / "adapter", 1), prompt(0, 100)
    key, env = f"k{LoRARef.deterministic_id('tuned', path)}", {"INFERSAN_FIXES": fix}
    flags = "--enable-lora", f"--lora-paths=tuned={path}"
    with serve(tmp_path, *flags, env={"INFERSAN": "1", **env}) as server:
        server.generate("tuned", tokens, 1, lora_path="tuned", extra_key="k")
        base = server.generate("base", tokens, 6, extra_key=key)
        report = server.report()
        assert server.generate("base-again", tokens, 1, extra_key=key).cached
        assert server.generate("tuned-again", tokens, 1, lora_path="tuned", extra_key="k").cached
    found = [(each["invariant"], each["requests"], each["fix"]) for each in report["violations"]]
    assert (base.tokens == server.right(tokens, 6), base.cached) == (bool(fix), 0 if fix else 99)
    assert found == ([] if fix else [("kv.identity", ["base"], "salt-tag")])
    assert report["errors"] == []
    assert sum(run.counters["fixes/salt-tag"] for run in read(tmp_path)) == bool(fix)

"""SGLang's options that change what a rule reads, on the real server."""

from infersan.instrument.options import lookup
from infersan.instrument.sglang import options
from lab.faults import patch
from lab.models import prompt
from lab.sglang.server import serve


def print_unknown_names():
    @patch("sglang.srt.managers.scheduler:Scheduler.run_event_loop")
    def _(run, _, args, kwargs):
        from sglang.srt import runtime_context

        def exists(part, *path, name):
            owner = getattr(runtime_context, f"get_{part}")()
            return hasattr(lookup(owner, ".".join(path)) if path else owner, name)

        paths = [each.name.split(".") for each in options.TABLE]
        print("unknown:", [p for p in paths if not exists(*p[:-1], name=p[-1])], flush=True)
        return run(*args, **kwargs)


def test_an_option_switches_off_only_its_own_rules_and_every_row_names_a_real_one(tmp_path):
    env, tokens = {"INFERSAN": "1", "LAB_FAULT": f"{__name__}:print_unknown_names"}, prompt(1, 40)
    with serve(tmp_path, "--enable-pd-role-switch", env=env) as server:
        assert server.generate("one", tokens, 4).tokens == server.right(tokens, 4)
        report = server.report()
    assert "unknown: []" in server.log.read_text()
    gaps = {gap["invariant"]: gap["reason"] for gap in report["not_covered"]}
    assert gaps["kv.written"].startswith("off under enable_pd_role_switch")
    assert not report["checks"].get("kv.written") and report["checks"]["device.finite"]
    assert (report["violations"], report["internal_errors"]) == ([], 0)

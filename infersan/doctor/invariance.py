"""The section on settings that let neighbours choose a request's path under batch invariance."""

from infersan import settings
from infersan.doctor.section import Case, Level, Section
from infersan.fixes.vllm.invariance_policy import FIX, Verdict

_LEVELS: dict[tuple[str, bool], Level] = {
    ("refuse", True): "problem",  # the server would not start
    ("change", True): "note",
}


def policy(case: Case) -> Section:
    section = Section("Batch invariance", facts={"on": None, "verdicts": None})
    try:
        fixed = FIX in settings.read(case.environ).fixes
    except settings.SettingsError:
        fixed = False
    for found in case.engine.of("invariance") if case.engine else []:
        section.facts.update(on=found["on"], verdicts=found["verdicts"])
        if found["reason"]:
            section.add("unknown", "the server's configuration could not be built", found["reason"])
        elif not found["on"]:
            section.add("ok", "VLLM_BATCH_INVARIANT is off, so no setting is judged")
        elif found["verdicts"] is None:
            how = "infersan doctor -- MODEL FLAGS"
            section.add("unknown", "VLLM_BATCH_INVARIANT is on; give the server's arguments", how)
        elif not found["verdicts"]:
            section.add("ok", "no setting is known to let neighbours choose a request's path")
        for verdict in (Verdict(**fields) for fields in found["verdicts"] or ()):
            level = _LEVELS.get((verdict.action, fixed), "warning")
            gap = "not covered: " if verdict.action == "gap" else ""
            section.add(level, f"{gap}{verdict.setting}", verdict.told(fixed))
    return section

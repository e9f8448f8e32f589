"""The sections on the installed engine: its release, our hooks' targets and its known defects."""

import sys

from infersan import catalog, settings
from infersan.dashboards.text import counted
from infersan.doctor.section import Case, Section


def release(case: Case) -> Section:
    section = Section("Engine", facts={"name": None, "version": None, "supported": None})
    if (engine := case.engine) is None:
        message = f"vLLM is not installed for {sys.executable}, nor is SGLang"
        return section.add("note", message, "hooks and defects need the server's environment")
    section.facts.update(name=engine.package, version=engine.version)
    for found in engine.of("release"):
        section.facts["supported"] = found["supported"]
        if found["supported"]:
            section.add("ok", f"{engine.title} {engine.version} is supported ({found['range']})")
        else:
            message = f"{engine.title} {engine.version} is outside the supported {found['range']}"
            section.add("problem", message, "a hook may attach and still misread this release")
    if engine.failure:
        message = f"the examination of {engine.title} {engine.version} {engine.failure}"
        section.add("unknown", message, *engine.last_output)
    return section


def hooks(case: Case) -> Section:
    targets = case.engine.of("hook") if case.engine else []
    section = Section("Hooks", facts={"targets": targets})
    if found := [hook["target"] for hook in targets if hook["found"]]:
        section.add("ok", f"{len(found)} of {counted(len(targets), 'target')} found", *_by(found))
    unreadable: dict[str, list[str]] = {}
    for hook in targets:
        if hook["found"] is None:
            unreadable.setdefault(hook["reason"], []).append(hook["target"])
        elif not hook["found"]:
            rules = hook["rules"]
            names = "every rule" if set(rules) >= set(catalog.RULES) else ", ".join(rules)
            lost = [f"needed by: {names}"] if rules else []
            section.add("problem", f"{hook['target']} is missing", hook["reason"], *lost)
    for reason, unseen in unreadable.items():
        message = f"{counted(len(unseen), 'target')} could not be imported: {reason}"
        section.add("unknown", message, *_by(unseen))
    for reads in case.engine.of("reads") if case.engine else ():
        section.facts["missing_reads"] = missing = reads["missing"]
        for read in missing:
            loss = f"the hook at {read['place']} would be switched off when it gets there"
            section.add("problem", f"{read['name']} is read by a hook, and is gone", loss)
        if not missing:
            section.add("ok", f"{counted(reads['count'], 'read')} of attributes found")
    return section


def selftest(case: Case) -> Section:
    outcomes = case.engine.of("selftest") if case.engine else []
    section = Section("Self-test", facts={"outcomes": outcomes})
    for outcome in outcomes:
        if outcome["failure"]:
            section.add("problem", f"{outcome['what']}: failed", outcome["failure"])
        else:
            section.add("ok", outcome["what"])
    return section


def _by(targets: list[str]) -> list[str]:
    """One line for each class or module."""
    owners: dict[str, dict[str, None]] = {}
    for target in targets:
        *_, owner, name = target.split(".")
        owners.setdefault(owner, {})[name] = None
    return [f"{owner}: {', '.join(names)}" for owner, names in owners.items()]


def defects(case: Case) -> Section:
    try:
        asked = settings.read(case.environ).fixes
    except settings.SettingsError:
        asked = ()
    probed = case.engine.of("defect") if case.engine else []
    section = Section("Known defects", facts={"fixes": probed})
    for probe in probed:
        name = probe["fix"]
        fix = catalog.FIXES[name].within(case.engine.package) if case.engine else None
        assert fix is not None
        probe |= {"enabled": name in asked, "defect": fix.defect, "cost": fix.cost}
        if probe["present"] is None:
            section.add("unknown", f"{name}: the probe failed", probe["reason"])
        elif not probe["present"]:
            section.add("ok", f"{name}: absent")
        elif probe["enabled"]:
            section.add("ok", f"{name}: present, and INFERSAN_FIXES turns its fix on")
        else:
            section.add("warning", f"{name}: present", fix.defect, f"Cost of the fix: {fix.cost}")
    if any(probe["present"] and not probe["enabled"] for probe in probed):
        names = ",".join(probe["fix"] for probe in probed if probe["present"])
        section.add(
            "note", "to apply the fixes, turn INFERSAN on and set", f"INFERSAN_FIXES={names}"
        )
    return section

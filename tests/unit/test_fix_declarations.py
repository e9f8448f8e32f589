"""A fix is known by the declaration in its module, which is read without an engine."""

import runpy
from pathlib import Path

from infersan import catalog
from infersan.catalog import FIXES, Fix

EVERY = [fix for first in FIXES.values() for fix in (first, *first.elsewhere)]


def test_every_module_with_a_probe_declares_a_fix():
    root = Path(catalog.__file__).parent.parent
    modules = {
        ".".join(path.relative_to(root).with_suffix("").parts)
        for path in (root / "infersan" / "fixes").rglob("*.py")
        if "\ndef present() " in path.read_text()
    }
    assert {fix.module for fix in EVERY} == modules


def test_a_declaration_is_read_without_running_its_module(tmp_path):
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner" / "short.py").write_text(
        'import no_such_engine\nFIX = Fix(name="a", defect="d", cost="c")\nprint(\n    1\n)\n'
    )
    (tmp_path / "long.py").write_text(
        '\nFIX = Fix(\n    name="b",\n    defect="d (x)"\n    "!",\n    cost="c",\n'
        '    cures=(("kv.written", "s"),),\n)\nraise SystemExit()\n'
    )
    assert sorted(catalog._declared(tmp_path, "p")) == [
        Fix("a", "d", "c", module="p.inner.short"),
        Fix("b", "d (x)!", "c", cures=(("kv.written", "s"),), module="p.long"),
    ]


def test_engines_that_share_a_name_each_get_their_own_module():
    fix = FIXES["salt-tag"]
    assert fix.module == fix.within("vllm").module == "infersan.fixes.vllm.salt_tag"
    assert fix.within("sglang").module == "infersan.fixes.sglang.salt_tag"
    assert fix.within("torch") is None


def test_the_manuals_table_has_a_row_for_each(capsys):
    runpy.run_module("infersan.fixes", run_name="__main__")
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[2:]]
    assert [(name, defect, cost) for name, _, defect, cost in rows] == [
        (f"`{fix.name}`", fix.defect, fix.cost) for fix in EVERY
    ]

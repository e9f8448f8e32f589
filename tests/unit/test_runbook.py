"""The runbook, the dashboard, and the commands that hand them out."""

import contextlib
import itertools
import json
import re
from pathlib import Path

import pytest
import yaml

from infersan import catalog
from infersan.cli import main
from infersan.dashboards import alert_rules, grafana, runbook
from infersan.dashboards.metrics.series import METRICS

RULES = yaml.safe_load(alert_rules.render())["groups"][0]["rules"]
ALERTS = {rule["alert"]: rule for rule in RULES if "alert" in rule}
DASHBOARD = json.loads(grafana.render())
WRITTEN = ["infersan-dashboard.json", "infersan-rules.yml", "runbook.html"]


def test_every_rule_and_alert_has_a_whole_entry_and_an_anchor():
    assert runbook.names() == [*catalog.RULES, *ALERTS]
    for name in runbook.names():
        labels = [line.partition(":")[0] for line in runbook.entry(name).splitlines()]
        assert labels == ["Means", "Now", "Cause", "Fix"], name
        assert runbook.page().count(f'id="{runbook.anchor(name)}"') == 1
    assert runbook.entry("kv.unknown") == ""


def test_every_alert_links_to_its_rule_or_to_itself():
    assert all(runbook.anchor(name) == name for name in runbook.names())
    for name, rule in ALERTS.items():
        assert rule["annotations"]["runbook_url"].partition("#")[2] in (name, "{{ $labels.rule }}")


def test_the_runbook_names_every_fix_and_no_other():
    text = " ".join(map(runbook.entry, runbook.names()))
    named = ",".join(re.findall(r"INFERSAN_FIXES=([\w,-]+)", text)).split(",")
    assert set(named) == {*catalog.FIXES, "auto"}


def test_every_command_in_the_runbook_exists(capsys):
    commands = set(re.findall(r"<code>infersan ([^<]+)</code>", runbook.page()))
    assert "control evict" in commands
    for command in commands:
        words = command.split()
        with contextlib.suppress(SystemExit):
            main([*(word for word in words if word.isalpha() and word.islower()), "--help"])
        usage = capsys.readouterr().out
        assert usage.startswith(f"usage: infersan {words[0]}"), command
        assert all(word in usage for word in words if word.startswith("--")), command


def test_the_page_loads_nothing_and_shows_no_markdown():
    assert not re.search(r'src=|href="[^#]|url\(|`|\*\*', runbook.page())


@pytest.mark.parametrize(
    ("typed", "shown"),
    [
        ("kv.written", ["kv.written"]),
        (" KV_written: ", ["kv.written"]),
        ("http://a:8000/infersan/runbook#device.finite", ["device.finite"]),
        ("stalled", ["InfersanStalled"]),
        ("step", ["step.inputs", "step.progress"]),
    ],
)
def test_an_entry_is_found_as_people_type_its_name(typed, shown, capsys):
    assert main(["runbook", typed]) == 0
    out = capsys.readouterr().out
    assert re.findall(r"^\S+", out, re.MULTILINE) == shown
    assert out.count("Now:") == len(shown)


def test_no_name_lists_the_entries_and_a_wrong_one_gets_the_nearest(capsys):
    assert main(["runbook"]) == 0
    assert capsys.readouterr().out.split("\n  ", 1)[1].split() == runbook.names()
    assert main(["runbook", "kv.writen\x1b"]) == 2
    assert '"kv.writen\\x1b"; did you mean kv.written?' in capsys.readouterr().err
    assert main(["runbook", ""]) == 2


def test_rules_and_dashboard_use_only_real_metrics_and_the_dashboard_uses_all():
    real = {each.name + "_total" * (each.kind == "counter") for each in METRICS}
    assert set(re.findall(r"infersan_\w+", json.dumps(RULES))) <= real
    assert set(re.findall(r"infersan_\w+", json.dumps(DASHBOARD))) == real


def test_the_panels_fit_the_grid_and_follow_the_variables():
    panels = DASHBOARD["panels"]
    assert len({panel["id"] for panel in panels}) == len(panels)
    cells = [
        cell
        for at in (panel["gridPos"] for panel in panels)
        for cell in itertools.product(
            range(at["x"], at["x"] + at["w"]), range(at["y"], at["y"] + at["h"])
        )
    ]
    assert sorted(cells) == list(itertools.product(range(24), range(len(cells) // 24)))
    variables = [each["name"] for each in DASHBOARD["templating"]["list"]]
    assert variables == ["datasource", "job", "instance"]
    for panel in (panel for panel in panels if panel["type"] != "row"):
        assert panel["targets"]
        for target in panel["targets"]:
            assert target["datasource"]["uid"] == panel["datasource"]["uid"] == "${datasource}"
            query = target["expr"]
            assert query.count('job=~"$job", instance=~"$instance"') == query.count("infersan_")


def test_assets_are_written_and_writing_again_changes_nothing(tmp_path, capsys):
    folder = tmp_path / "new" / "folder"
    assert main(["assets", str(folder)]) == 0
    assert sorted(path.name for path in folder.iterdir()) == WRITTEN
    assert (folder / "runbook.html").read_text() == runbook.page()
    assert main(["assets", str(folder)]) == 0
    assert capsys.readouterr().out.count("up to date") == 3


def test_an_edited_file_is_replaced_only_by_force(tmp_path, capsys):
    edited = tmp_path / "infersan-dashboard.json"
    edited.write_text("mine")
    assert main(["assets", str(tmp_path)]) == 2
    assert "a different infersan-dashboard.json" in capsys.readouterr().err
    assert (list(tmp_path.iterdir()), edited.read_text()) == ([edited], "mine")
    assert main(["assets", str(tmp_path), "--force"]) == 0
    assert json.loads(edited.read_text()) == DASHBOARD


def test_every_link_takes_the_given_url(tmp_path):
    assert main(["assets", str(tmp_path), "--runbook-url", " https://wiki/r.html "]) == 0
    rules = yaml.safe_load((tmp_path / "infersan-rules.yml").read_text())["groups"][0]["rules"]
    links = [rule["annotations"]["runbook_url"] for rule in rules if "alert" in rule]
    assert {link.partition("#")[0] for link in links} == {"https://wiki/r.html"}


@pytest.mark.parametrize("url", ["", "wiki/r", "https://w/#x", "https://w/{{ x", "http://a\nb"])
def test_a_url_that_would_break_the_rules_is_refused(url, tmp_path, capsys):
    assert main(["assets", str(tmp_path), "--runbook-url", url]) == 2
    assert "--runbook-url takes" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_folder_that_cannot_be_one_is_named(tmp_path, capsys):
    (tmp_path / "file").touch()
    (tmp_path / "runbook.html").mkdir()
    for folder in (tmp_path / "file", tmp_path / "file" / "below", tmp_path):
        assert main(["assets", str(folder), "--force"]) == 2
        assert str(folder) in capsys.readouterr().err


def test_the_kubernetes_example_restarts_vllm_by_the_sidecars_verdict():
    page = (Path(__file__).parents[2] / "docs" / "rollout.md").read_text()
    blocks = re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)
    objects = {each["kind"]: each for block in blocks for each in yaml.safe_load_all(block)}
    pod = objects["Deployment"]["spec"]["template"]["spec"]
    (vllm,), (watch,) = pod["containers"], pod["initContainers"]
    port = watch["ports"][0]["containerPort"]
    assert watch["command"][-1].endswith(f":{port}")
    assert vllm["livenessProbe"]["httpGet"] == {"path": "/health", "port": port}
    assert "httpGet" not in watch["livenessProbe"]
    assert {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"} in watch["env"]
    (mount,) = watch["volumeMounts"]
    assert mount in vllm["volumeMounts"]
    for container in (vllm, watch):
        assert {"name": "INFERSAN_DIR", "value": mount["mountPath"]} in container["env"]

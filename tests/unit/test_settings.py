import subprocess
import sys
import traceback
from pathlib import Path

import pytest

from infersan import catalog
from infersan.settings import Mode, SettingsError, read


def on(**variables):
    return read({"INFERSAN": "1"} | {f"INFERSAN_{k}": v for k, v in variables.items()})


@pytest.mark.parametrize(
    ("mode", "spellings"),
    [
        (Mode.OFF, ["", "0", "off", "False", " no "]),
        (Mode.REPORT, ["1", "true", "On", "yes", '"1"', "report\r"]),
        (Mode.CONTAIN, ["contain", " 'Contain' "]),
        (Mode.STRICT, ["STRICT\n"]),
    ],
)
def test_modes_are_read_as_people_type_them(mode, spellings):
    assert {read({"INFERSAN": text}).mode for text in spellings} == {mode}


def test_a_wrong_mode_lists_the_right_ones():
    with pytest.raises(SettingsError, match=r"did you mean contain.*off.*report.*contain.*strict"):
        read({"INFERSAN": "contian"})


def test_defaults():
    settings = read({"INFERSAN": "1", "HOME": "/home/ada"})
    assert settings.directory == Path("/home/ada/.local/state/infersan")
    assert (settings.deep, settings.stall_seconds, settings.max_bytes) == (0, 120, 1 << 30)
    assert not (settings.fixes or settings.skip or settings.alert_url or settings.warnings)


def test_the_directory_is_absolute():
    assert on(DIR="traces").directory == Path.cwd() / "traces"
    assert read({"INFERSAN_DIR": '"~/t"', "HOME": "/home/ada"}).directory == Path("/home/ada/t")
    assert read({"XDG_STATE_HOME": "/state"}).directory == Path("/state/infersan")


def test_off_validates_nothing_but_warns_of_fixes_that_will_not_apply():
    assert read({"INFERSAN_DEEP": "x", "INFERSAN_TYPO": "1"}).warnings == ()
    settings = read({"INFERSAN_FIXES": "auto"})
    assert settings.fixes == ()
    assert "INFERSAN is off" in settings.warnings[0]


def test_fixes_keep_their_order_and_auto_means_all():
    named = on(FIXES="LoRA_reload, preemption-cache,lora-reload,")
    assert (named.fixes, named.fixes_auto) == (("lora-reload", "preemption-cache"), False)
    auto = on(FIXES="Auto")
    assert (auto.fixes, auto.fixes_auto) == (tuple(catalog.FIXES), True)


def test_skip_expands_families_and_accepts_reserved_names():
    assert on(SKIP="KV, step_inputs,graph.shadow").skip == {
        *("kv.written", "kv.identity", "kv.ownership", "kv.content", "step.inputs", "graph.shadow")
    }
    assert on(SKIP="kv.*").skip == on(SKIP="kv").skip


@pytest.mark.parametrize(
    ("name", "text", "field", "value"),
    [
        ("DEEP", "5%", "deep", 0.05),
        ("DEEP", "100 %", "deep", 1),
        ("DEEP", "1e-3", "deep", 0.001),
        ("STALL_SECONDS", "30s", "stall_seconds", 30),
        ("STALL_SECONDS", "2m", "stall_seconds", 120),
        ("STALL_SECONDS", ".5", "stall_seconds", 0.5),
        ("MAX_DISK", "500MB", "max_bytes", 500_000_000),
        ("MAX_DISK", "2g", "max_bytes", 2 << 30),
        ("MAX_DISK", "1.5 GiB", "max_bytes", 3 << 29),
    ],
)
def test_numbers_take_units(name, text, field, value):
    assert getattr(on(**{name: text}), field) == pytest.approx(value)


@pytest.mark.parametrize(
    ("name", "text", "advice"),
    [
        *(("DEEP", text, "0 to 1") for text in ("nan", "inf", "-0.1", "5", "101%")),
        *(("STALL_SECONDS", text, "30s") for text in ("0", "-1", "1e999", "2 weeks")),
        *(("MAX_DISK", text, "500MB") for text in ("500", "lots")),
        ("FIXES", "preemption", "lora-reload"),
        ("SKIP", "kv.writen", "did you mean kv.written"),
    ],
)
def test_wrong_values_are_refused_with_advice(name, text, advice):
    with pytest.raises(SettingsError, match=f"INFERSAN_{name}.*{advice}"):
        on(**{name: text})


def test_an_unknown_variable_gets_its_nearest_match():
    (warning,) = on(FIX="auto", RUN="r1").warnings
    assert warning.startswith("INFERSAN_FIX ")
    assert warning.endswith("INFERSAN_FIXES?")


@pytest.mark.parametrize(
    "url", ["ftp://u:s3cret@h/", "h/s3cret", "http://u:s3cret/", "http://[s3cret"]
)
def test_a_wrong_alert_url_is_not_echoed(url):
    with pytest.raises(SettingsError) as caught:
        on(ALERT_URL=url)
    assert "s3cret" not in "".join(traceback.format_exception(caught.value))


def test_the_alert_url_stays_out_of_the_repr():
    settings = on(ALERT_URL="https://u:s3cret@127.0.0.1/hook")
    assert settings.alert_url == "https://u:s3cret@127.0.0.1/hook"
    assert "s3cret" not in repr(settings)


def test_settings_need_only_the_standard_library():
    code = "import infersan.settings; print(infersan.settings.read({}).mode.value)"
    root = Path(__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-S", "-c", code], cwd=root) == b"off\n"


def test_the_alert_format_and_the_runbook_are_read_as_typed():
    settings = on(ALERT_FORMAT=' "Slack" ', RUNBOOK_URL="https://wiki.example/runbook#top")
    assert (settings.alert_format, settings.warnings) == ("slack", ())
    assert settings.runbook_url == "https://wiki.example/runbook"
    assert on(ALERT_FORMAT="auto").alert_format is None


@pytest.mark.parametrize("name", ["ALERT_FORMAT", "RUNBOOK_URL"])
def test_a_secret_in_the_wrong_variable_is_refused_and_not_echoed(name):
    with pytest.raises(SettingsError, match=name) as error:
        on(**{name: "https://u:s3cret@wiki.example/"})
    assert "s3cret" not in str(error.value)


@pytest.mark.parametrize(
    ("name", "texts", "field", "value"),
    [
        ("DEEP", ["off", "OFF", "false", "no", "none", "0", "'disabled'", "default"], "deep", 0),
        ("DEEP", ["on", "True", "yes", "all", "1"], "deep", 1),
        ("STALL_SECONDS", ["off", "never", "none", "inf", "False"], "stall_seconds", 1e9),
        ("STALL_SECONDS", ["on", "default", "auto", "1m60s", "1 min 60 s"], "stall_seconds", 120),
        ("MAX_DISK", ["unlimited", "inf"], "max_bytes", 10**18),
        ("MAX_DISK", ["default", "auto"], "max_bytes", 1 << 30),
    ],
)
def test_numbers_take_words(name, texts, field, value):
    assert {getattr(on(**{name: text}), field) for text in texts} == {value}


def test_audits_and_the_reference_are_read_as_people_type_them():
    shares = {"": 0.005, "on": 0.005, "0": 0, "Off": 0, "0%": 0, "2 %": 0.02, "0.01": 0.01}
    assert {text: on(AUDIT=text).audit for text in shares} == shares
    with pytest.raises(SettingsError, match="INFERSAN_AUDIT"):
        on(AUDIT="5")
    folders = {"": "auto", "Auto": "auto", "OFF": "off", "0": "off", "'/My Model/'": "/My Model"}
    assert {text: on(REFERENCE=text).reference for text in folders} == folders

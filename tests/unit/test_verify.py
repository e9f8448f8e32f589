"""What `infersan verify` says before it needs torch, and how it reads token ids."""

import importlib.util
import json

import pytest

from infersan.probe.replies import Reader
from lab.engines.processes import free_port
from lab.verifying import run
from tests.unit.openai_server import serving


@pytest.fixture(autouse=True)
def no_key_and_an_empty_hub_cache(monkeypatch, tmp_path):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))


@pytest.fixture
def checkpoint(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    (tmp_path / "model.safetensors").write_bytes((2).to_bytes(8, "little") + b"{}")
    return tmp_path


def test_a_wrong_url_is_bad_usage():
    code, _, err = run(f"127.0.0.1:{free_port()}")
    assert code == 2 and "cannot reach" in err
    with serving() as fake:
        code, _, err = run(f"{fake.url}/elsewhere")
    assert code == 2 and "check the URL, or give --served-model-name" in err


def test_a_missing_checkpoint_says_how_to_get_it_and_the_servers_name_stays_text():
    with serving() as fake:
        code, _, err = run(fake.url)
    assert code == 2 and "hf download" in err and "--model" in err
    assert "\x1b" not in err and not fake.prompts


@pytest.mark.skipif(importlib.util.find_spec("torch"), reason="torch is installed")
def test_without_torch_it_says_what_to_install(checkpoint):
    with serving() as fake:
        code, _, err = run(fake.url, "--model", checkpoint)
    assert code == 2 and "lacks torch" in err and "`reference` extra" in err


def test_a_server_without_logprobs_gives_no_verdict(checkpoint):
    with serving(logprobs=False) as fake:
        code, out, _ = run(fake.url, "--model", checkpoint, "--json")
    assert code == 3 and "gives no logprobs" in json.loads(out)["verdict"]


def test_a_server_that_fails_on_nan_differs(checkpoint):
    nan = 400, "Out of range float values are not JSON compliant: nan"
    with serving(fails=lambda *_: nan) as fake:
        code, out, _ = run(fake.url, "--model", checkpoint)
    assert code == 1 and "its model is dead" in out


def test_the_key_is_sent_and_never_shown(checkpoint):
    with serving(key="right") as fake:
        code, _, err = run(fake.url, "--model", checkpoint, "--api-key=mistaken")
    assert code == 2 and "refused the API key" in err and "mistaken" not in err
    assert fake.keys == {"Bearer mistaken"}


@pytest.mark.parametrize("value", ["{rope: 1}", "[1]"])
def test_overrides_must_be_a_json_object(value):
    with pytest.raises(SystemExit, match="2"):
        run(f"127.0.0.1:{free_port()}", "--hf-overrides", value)


def scored(*names, **fields):
    return {"logprobs": {"tokens": list(names), "token_logprobs": [-1] * len(names)}, **fields}


@pytest.mark.parametrize(
    ("choice", "ids"),
    [
        (scored("a", "b", token_ids=[0, 7]), [0, 7]),
        (scored("a", "b", response_token_ids=[0, 7]), [0, 7]),
        (scored("token_id:0", "token_id:7"), [0, 7]),
        ({"logprobs": {"content": [{"token": "a", "id": 0}, {"token": "b", "id": 7}]}}, [0, 7]),
        (scored("token_id:0", "b"), []),
        (scored("a", "b"), []),
    ],
)
def test_ids_are_read_however_a_server_gives_them(choice, ids):
    reader = Reader(echoed=False)
    reader.add(json.dumps({"choices": [choice]}).encode())
    assert reader.end(True).ids == ids

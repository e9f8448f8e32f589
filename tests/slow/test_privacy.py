"""What a client sent appears in nothing that infersan writes, on a real server with real faults."""

import base64
import itertools
import json
import re
import struct
import subprocess
import urllib.error
import urllib.request
import zlib

import msgspec
import pytest

from lab.collector import collector
from lab.engines import parallel
from lab.engines.disaggregated import eventually
from lab.watch import get, watching
from tests.unit.receivers import receiver

__all__ = ["receiver"]

# In the tiny models, token n is the character chr(n).
PROMPT = (
    "Qz#Kv~Mj_Dg9Nq4sYx:Wx{Jr}Yp!Ac7Ku2t=Zq|Xk^Vj&Hw@Bf"
    "%Gm*Uy+Tl?Nd;Rc<Ps>Oe[Ia]Mh(Lg)Fb$Eo/Cn-Su.At,DzQw"
)
SALT, KEY = "salt-7f3e9a1c5b", "sk-4d2b8e6f0a9c"
FAULTS = "worker:foreign_prompt", "worker:stale_position", "scheduler:dropped_salt"
WINDOW = 6  # tokens; fewer would be found by chance


def leaks(data: bytes, tokens: list[int]) -> list[str]:
    """The encodings in which `data` holds some stretch of the tokens."""
    numbers = b" " + b" ".join(re.findall(rb"\d+", data)) + b" "
    found = set()
    for at in range(len(tokens) - WINDOW + 1):
        some = tokens[at : at + WINDOW]
        if len(set(some)) < 3:  # a tiny model repeats itself, and so does any file
            continue
        forms = {
            f"{order}{code}": struct.pack(f"{order}{WINDOW}{code}", *some)
            for order, code in itertools.product("<>", "BHIQfd")
        }
        forms["msgpack"] = msgspec.msgpack.encode(some)[1:]
        forms["utf-8"] = "".join(map(chr, some)).encode()
        forms["hex"], forms["base64"] = bytes(some).hex().encode(), base64.b64encode(bytes(some))
        found |= {name for name, form in forms.items() if form in data}
        if f" {' '.join(map(str, some))} ".encode() in numbers:
            found.add("decimal")
    return sorted(found)


def unpacked(page: bytes) -> bytes:
    """The viewer's data is compressed, and in base64."""
    parts = re.findall(rb"eF[A-Za-z0-9+/=]{40,}", page)
    assert len(parts) == 2
    return page + b"".join(zlib.decompress(base64.b64decode(part)) for part in parts)


def test_the_search_finds_a_leak():
    tokens = list(PROMPT.encode())
    for leak in (
        repr(tokens[9:20]).encode(),
        struct.pack("<9i", *tokens[:9]),
        PROMPT[50:60].encode(),
    ):
        assert leaks(b"before " + leak + b" after", tokens)


@pytest.mark.parametrize("form", ["json", "slack", "alertmanager"])
def test_no_output_holds_a_prompt_an_answer_a_salt_or_a_key(form, tmp_path, receiver):
    def ask(name, salt, text=PROMPT):
        body = {"request_id": name, "prompt": text, "max_tokens": 12, "temperature": 0}
        body |= {"cache_salt": salt, "ignore_eos": True, "return_token_ids": True}
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {KEY}"}
        url = f"{engine.server.url}/v1/completions"
        request = urllib.request.Request(url, json.dumps(body).encode(), headers)
        with urllib.request.urlopen(request, timeout=90) as response:
            choice = json.load(response)["choices"][0]
        assert choice["prompt_token_ids"][-len(text) :] == list(text.encode())
        return choice["token_ids"]

    env = {
        "INFERSAN": "contain" if form == "slack" else "report",
        "INFERSAN_ALERT_URL": receiver.url,
        "INFERSAN_ALERT_FORMAT": form,
        "INFERSAN_DEEP": "1",
        "LAB_FAULT": ",".join(f"lab.faults.{fault}" for fault in FAULTS),
        "OTEL_TRACES_SAMPLER": "always_on",
    }
    flags = f"--api-key={KEY}", "--max-num-batched-tokens=32"
    with (
        collector(tmp_path) as otlp,
        parallel.engine(tmp_path, *flags, env=env | otlp.env("http/protobuf")) as engine,
        watching(engine.trace) as watch,
    ):
        answers = [
            ask("tenant", SALT),
            ask("other", f"{SALT}-2"),
            ask("victim", SALT, PROMPT[::-1]),
        ]
        rules = {each["invariant"] for each in engine.report()["violations"]}
        assert rules >= {"step.inputs", "kv.identity"}
        outputs = {"metrics": get(f"{engine.server.url}/metrics")[1]}
        outputs["sidecar"] = get(f"{watch.url}/metrics")[1] + get(f"{watch.url}/health")[1]
        assert eventually(
            lambda: len(receiver.requests) > 1 and otlp.received("infersan.violation"), 60
        )
        assert engine.stop() == 0
        outputs["watch"] = watch.stop()[1]
        outputs["otlp"] = json.dumps(otlp.received(), ensure_ascii=False)
        assert "infersan.step" in outputs["otlp"]
    outputs["alerts"] = repr([(dict(headers), body) for _, headers, body in receiver.requests])
    # vLLM's line of its own arguments is its own business.
    lines = engine.server.log.read_text(errors="replace").splitlines()
    outputs["log"] = "\n".join(line for line in lines if "non-default args" not in line)
    outputs = {name: text.encode() for name, text in outputs.items()}
    for words in (
        "report",
        "report --json",
        "list --json",
        "view -o -",
        "export",
        "export -f perfetto",
    ):
        done = subprocess.run(["infersan", *words.split(), engine.trace], capture_output=True)
        outputs[words] = unpacked(done.stdout) if "view" in words else done.stdout
    files = [re.sub(rb"\0{64,}", bytes(64), path.read_bytes()) for path in engine.trace.glob("*/*")]
    outputs["trace"] = b"".join(files)

    for name, data in outputs.items():
        assert b"step.inputs" in data, name
        assert not [secret for secret in (SALT, KEY) if secret.encode() in data], name
        for tokens in list(PROMPT.encode()), list(PROMPT[::-1].encode()), *answers:
            assert leaks(data, tokens) == [], name
    assert {path.stat().st_mode & 0o077 for path in (engine.trace, *engine.trace.rglob("*"))} == {0}

"""The user's own prompts, from a text or JSON Lines file."""

import codecs
import json
import os
import re
import sys
from typing import Any

from infersan.errors import UsageError
from infersan.probe.model import Case

MAX_BYTES = 16 << 20
MAX_PROMPTS = 1000
_KEYS = ("messages", "prompt", "text")
_JSON = re.compile(r'\s*(\{\s*"|\[\s*[{"])')


def read(path: str) -> tuple[Case, ...]:
    """Cases are named for their line. Errors name the line too, and never quote it."""
    text = re.sub(r"\r\n?", "\n", _text(path))
    lines = [(n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
    records: list[tuple[str, Any]] = [(f"line-{n}", line.strip()) for n, line in lines]
    if records and (path.lower().endswith((".json", ".jsonl", ".ndjson")) or _JSON.match(text)):
        try:
            whole = json.loads(text)
        except (ValueError, RecursionError) as error:
            is_array = text.lstrip().startswith("[")
            if is_array and isinstance(error, json.JSONDecodeError) and error.msg != "Extra data":
                raise _not_json(path, f"line-{error.lineno}", error) from None
            records = [(name, _parsed(path, name, line)) for name, line in records]
        else:
            items = whole if isinstance(whole, list) else [whole]
            records = [(f"item-{n}", item) for n, item in enumerate(items, 1)]
    if not records:
        raise UsageError(f"{path} holds no prompt")
    if len(records) > MAX_PROMPTS:
        raise UsageError(f"{path} holds {len(records):,} prompts; the limit is {MAX_PROMPTS:,}")
    return tuple(_case(path, name, record) for name, record in records)


def _text(path: str) -> str:
    try:
        if path == "-":
            data = sys.stdin.buffer.read(MAX_BYTES + 1)
        else:
            with open(os.path.expanduser(path), "rb") as file:
                data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise UsageError(f"{path} is larger than the limit of {MAX_BYTES >> 20} MiB")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise UsageError(f"{path} is not text in UTF-8 or UTF-16; save it as UTF-8")
    return text


def _parsed(path: str, name: str, line: str) -> Any:
    try:
        return json.loads(line.lstrip("\ufeff"))  # files that were joined keep their marks
    except (ValueError, RecursionError) as error:
        raise _not_json(path, name, error) from None


def _not_json(path: str, name: str, error: Exception) -> UsageError:
    why = "nested too deeply"
    if isinstance(error, json.JSONDecodeError):
        why = error.msg
        if error.doc.startswith(("#", "//", "/*", "```"), error.pos):
            why = "remove the comment or the Markdown fence"
        elif error.doc[: error.pos].rstrip().endswith(",") and error.doc[error.pos :][:1] in "]}":
            why = "remove the comma before the end"
    return UsageError(f"{path}, {name.replace('-', ' ')}: not JSON ({why})")


def _case(path: str, name: str, record: Any) -> Case:
    prompt, tools = record, None
    if isinstance(record, dict):
        body = record.get("body")  # a line of OpenAI's batch format
        fields = {
            k.strip().lower(): v for k, v in (body if isinstance(body, dict) else record).items()
        }
        prompt = next((fields[key] for key in _KEYS if fields.get(key)), None)
        tools = fields.get("tools") if isinstance(fields.get("tools"), list) else None
    if isinstance(prompt, str) and prompt.strip():
        return Case(name, prompt)
    is_list = isinstance(prompt, list) and prompt
    if is_list and all(isinstance(each, dict) and "role" in each for each in prompt):
        return Case(name, prompt, tools)
    raise UsageError(
        f'{path}, {name.replace("-", " ")}: expected a text under "prompt" or "text", '
        'or "messages" that each have a "role"'
    )

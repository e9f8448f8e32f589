"""Check that a live server computes the model in its checkpoint."""

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from infersan.cli.numbers import real, whole
from infersan.cli.probe import api_key
from infersan.errors import UsageError
from infersan.probe import address, prompts

if TYPE_CHECKING:
    from infersan.verify.model import Options

_DTYPES = "auto", "bfloat16", "float16", "half", "float32", "float"


def configure(parser: argparse.ArgumentParser) -> None:
    def number(flag: str, kind: Any, unit: str, text: str, default: float | None = None) -> None:
        text += f" (default: {default:g})" if default else ""
        add(flag, type=kind, metavar=unit, help=text, default=default)

    add = parser.add_argument
    add("url", metavar="URL", help="the server, such as localhost:8000")
    add(
        "--model",
        metavar="PATH",
        help="a folder, or a cached Hub name (default: as served)",
    )
    add("--served-model-name", metavar="NAME", help="default: the first that the server lists")
    add("--adapter", metavar="PATH", help="the folder of that LoRA adapter (default: as served)")
    add("--device", default="cpu", help="for the reference, such as cuda:1 (default: cpu)")
    add("--json", action="store_true", help="print JSON")

    title = "the server's own flags, which its API does not reveal"
    add = parser.add_argument_group(title).add_argument
    add("--dtype", default="auto", type=str.lower, choices=_DTYPES, help="default: auto")
    add("--kv-cache-dtype", default="auto", type=str.lower, metavar="TYPE", help="such as fp8")
    add("--quantization", "-q", default="", type=str.lower, metavar="METHOD", help="done at load")
    add("--hf-overrides", type=_object, default={}, metavar="JSON", help="changes to config.json")
    add("--trust-remote-code", action="store_true", help="run the checkpoint's own Python here")
    add("--revision", help="of a checkpoint in the Hub's cache")
    add("--tokenizer", metavar="PATH", help="default: the checkpoint's")
    add("--chat-template", metavar="FILE", help="or the template itself")
    text = "arguments of the template"
    add("--default-chat-template-kwargs", type=_object, default={}, metavar="JSON", help=text)
    number("--max-num-batched-tokens", whole(1, 10**7), "N", "the longest prompt goes past it")

    add = parser.add_argument_group("workload").add_argument
    limit = f"up to {prompts.MAX_PROMPTS:,} in {prompts.MAX_BYTES >> 20} MiB"
    add("--prompts", metavar="FILE", help=f"your own, as text or JSON Lines, {limit}; - for stdin")
    add("--no-chat", action="store_true", help="send no chats")
    number("--concurrency", whole(1, 512), "N", "of the crowd", 8)
    number("--max-tokens", whole(2, 4096), "N", "of an answer", 64)
    number("--prompt-tokens", whole(32, 200_000), "N", "of the longest prompt, however slow")
    text = "lengthen the longest prompt while the reference takes less than about this"
    number("--time-budget", real(0, 86_400, "s"), "SECONDS", text, 120)

    add = parser.add_argument_group("access").add_argument
    add("--api-key", metavar="KEY", help="default: $OPENAI_API_KEY")
    add("--api-key-env", metavar="NAME", help="the variable that holds the key")
    number("--timeout", real(0.001, 86_400, "s"), "SECONDS", "for each request", 120)
    parser.epilog = (
        "Exit codes: 0 agrees; 1 differs; 2 bad usage, unreachable, or no checkpoint or torch "
        "here; 3 no verdict."
    )


def run(args: argparse.Namespace) -> tuple[str, int]:
    from infersan.verify import session, summary

    target = address.Target(address.parse(args.url), args.served_model_name, key=api_key(args))
    outcome = session.verify(target, _options(args))
    text = json.dumps(outcome, indent=2) if args.json else summary.render(outcome)
    return text, outcome["exit_code"]


def _options(args: argparse.Namespace) -> "Options":
    from infersan.reference.settings import Choices
    from infersan.verify.model import Options

    if args.prompts is not None and args.prompt_tokens:
        raise UsageError("--prompts are sent as they are, so they take no --prompt-tokens")
    return Options(
        checkpoint=args.model,
        revision=args.revision,
        adapter=args.adapter,
        choices=Choices(
            dtype={"half": "float16", "float": "float32"}.get(args.dtype, args.dtype),
            kv_cache_dtype=args.kv_cache_dtype,
            quantization=args.quantization,
            overrides=args.hf_overrides,
            trust_remote_code=args.trust_remote_code,
        ),
        tokenizer=args.tokenizer,
        chat_template=args.chat_template and _template(args.chat_template),
        template_arguments=args.default_chat_template_kwargs,
        chunk=args.max_num_batched_tokens,
        prompts=prompts.read(args.prompts) if args.prompts is not None else (),
        chat=not args.no_chat,
        concurrency=args.concurrency,
        max_tokens=args.max_tokens,
        prompt_tokens=args.prompt_tokens,
        time_budget=args.time_budget,
        timeout=args.timeout,
        device=args.device.strip().lower(),
    )


def _object(text: str) -> dict[str, Any]:
    try:
        found = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"not JSON ({error})") from None
    if not isinstance(found, dict):
        raise argparse.ArgumentTypeError('expected a JSON object, such as {"name": 1}')
    return found


def _template(typed: str) -> str:
    """As vLLM reads it, so a byte order mark stays a part of the template."""
    if "{" in typed:
        return typed
    try:
        return Path(typed).expanduser().read_text("utf-8")
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(f"cannot read the chat template: {error}") from None

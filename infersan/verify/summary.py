"""The result of `verify`, for people."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from infersan.dashboards.text import counted, printable

_SHOWN = 3  # requests, in a row that lists them
Rows = Iterator[tuple[str, str]]


def render(outcome: dict[str, Any]) -> str:
    lines = []
    if requests := outcome["requests"]:
        rows = [
            *_setup(outcome),
            *_traffic(requests),
            *_tokenization(requests),
            *_logprobs(outcome["logprobs"], requests),
            *(("not tested", gap) for gap in outcome["not_tested"]),
            *(("doubt", each) for each in outcome["doubts"] if outcome["outcome"] == "differs"),
        ]
        lines = [f"{outcome['url']}  {outcome['model']}", *(f"  {k:<12} {v}" for k, v in rows), ""]
    lines.append(outcome["verdict"])
    if outcome["explanations"]:
        lines.append("Before you look for a defect, check whether verify needs one of these:")
        lines += [f"  {each}" for each in outcome["explanations"]]
    return "\n".join(printable(line, 2000) for line in lines)


def _setup(outcome: dict[str, Any]) -> Rows:
    yield "checkpoint", outcome["checkpoint"]
    if outcome["adapter"]:
        yield "adapter", outcome["adapter"]
    chosen = {k: value for k, value in outcome["choices"].items() if value and value != "auto"}
    if chosen:
        yield "assuming", ", ".join(f"{name} {value}" for name, value in chosen.items())


def _traffic(requests: list[dict[str, Any]]) -> Rows:
    phases = Counter(each["phase"] for each in requests)
    errors = Counter(each["error"] for each in requests if each["error"])
    lengths = [each["prompt_tokens"] for each in requests if each["prompt_tokens"]]
    sizes = f"; prompts of {min(lengths):,} to {max(lengths):,} tokens" if lengths else ""
    yield "requests", ", ".join(f"{n:,} {phase}" for phase, n in phases.items()) + sizes
    for error, n in errors.most_common(_SHOWN):
        yield "errors", f"{n:,}: {error}"


def _tokenization(requests: list[dict[str, Any]]) -> Rows:
    for kind in "text", "chat":
        compared = [each for each in requests if each["kind"] == kind and each["tokenization"]]
        wrong = [each for each in compared if each["tokenization"].endswith("differs")]
        total = counted(len(compared), kind)
        if wrong:
            first = wrong[0]
            at = first["first_difference"]
            yield (
                f"{kind} tokens",
                f"differ in {len(wrong):,} of {total}: {first['name']} has "
                f"{first['prompt_tokens']:,} tokens, against {first['tokenizer_tokens']:,}"
                + ("" if at is None else f"; they part at position {at:,}"),
            )
        elif compared:
            exactly = all(each["tokenization"] == "same" for each in compared)
            yield f"{kind} tokens", f"{'' if exactly else 'as many as '}the tokenizer's, in {total}"


def _logprobs(values: dict[str, Any] | None, requests: list[dict[str, Any]]) -> Rows:
    if not values:
        return
    yield (
        "logprobs",
        f"{counted(values['tokens'], 'generated token')}, off by {values['error']:.2g} nats on "
        f"average; the reference's own rounding is {values['rounding']:.2g}",
    )
    yield (
        "ratio",
        f"{values['ratio']:,.2f} times what rounding explains; the limit is {values['limit']:.2f}",
    )
    if values["outcome"] == "agrees":
        return
    prefill, decode = values["prefill_error"], values["decode_error"]
    yield "by step", f"off by {prefill:.2g} nats after a prefill, and {decode:.2g} after a decode"
    scored = sorted((r for r in requests if r["ratio"] is not None), key=lambda r: -r["ratio"])
    shown = [("worst", each) for each in scored[:_SHOWN]]
    for label, each in shown + [("best", each) for each in scored[_SHOWN:][-1:]]:
        size = f", prompt of {each['prompt_tokens']:,}" if each["prompt_tokens"] else ""
        yield label, f"{each['ratio']:,.2f}: {each['name']} ({each['phase']}{size})"

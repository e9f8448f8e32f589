"""From the evidence to a verdict, with what could explain it and what it leaves open."""

from collections import Counter
from typing import Any

from infersan.dashboards.text import counted
from infersan.probe.client import TIMED_OUT, TOO_LONG
from infersan.probe.model import IMPOSSIBLE
from infersan.verify.model import Evidence, Exchange, Options

_CODES = {"agrees": 0, "differs": 1, "no verdict": 3}
_REMEDIES = {TOO_LONG: "; lower --prompt-tokens", TIMED_OUT: "; raise --timeout"}
_UNRELATED = 1.0  # nats: a mean error that no choice of precision gives


def outcome(evidence: Evidence, options: Options) -> dict[str, Any]:
    requests = list(map(_request, evidence.exchanges))
    miscut = [each for each in requests if each["tokenization"] in ("differs", "length differs")]
    findings, causes = _findings(evidence, options, miscut)
    doubts = _doubts(evidence)
    if findings:
        word = "differs"
        sentence = f"The server differs from the checkpoint: {'; '.join(findings)}."
    elif doubts:
        word, sentence = "no verdict", f"No verdict: {'; '.join(doubts)}."
    else:
        word, sentence = "agrees", "The server agrees with the checkpoint."
    return {
        "format": 1,
        "outcome": word,
        "exit_code": _CODES[word],
        "verdict": sentence,
        "url": evidence.url,
        "model": evidence.model,
        "checkpoint": evidence.checkpoint,
        "adapter": evidence.adapter,
        "choices": _choices(options),
        "logprobs": evidence.values,
        "requests": requests,
        "explanations": causes,
        "doubts": doubts,
        "not_tested": evidence.not_tested + _untested(evidence, options),
    }


def _request(exchange: Exchange) -> dict[str, Any]:
    """Holds no text and no token ids, since the prompts may be the user's."""
    answer, expected = exchange.answer, exchange.expected
    length = len(answer.prompt_ids) or answer.prompt_length
    tokenization, position = None, None
    if expected and answer.prompt_ids:
        tokenization = "same" if answer.prompt_ids == expected else "differs"
        if tokenization == "differs":
            pairs = enumerate(zip(expected, answer.prompt_ids, strict=False))
            shorter = min(len(expected), len(answer.prompt_ids))
            position = next((n for n, (ours, theirs) in pairs if ours != theirs), shorter)
    elif expected and length:
        tokenization = "same length" if length == len(expected) else "length differs"
    return {
        "name": exchange.case.name,
        "kind": "chat" if exchange.is_chat else "text",
        "phase": exchange.phase,
        "prompt_tokens": length,
        "tokenizer_tokens": expected and len(expected),
        "tokenization": tokenization,
        "first_difference": position,
        "scored_tokens": len(exchange.decoded) if exchange.ratio is not None else 0,
        "ratio": exchange.ratio,
        "error": answer.error and ": ".join(filter(None, (answer.error, answer.detail))),
    }


def _findings(
    evidence: Evidence, options: Options, miscut: list[dict[str, Any]]
) -> tuple[list[str], list[str]]:
    """What differs, and what other than a defect could explain it."""
    if evidence.dead:
        return [f"its model is dead ({evidence.dead})"], []
    other = f"--model: the server says that it serves {evidence.listed_path}"
    if not options.checkpoint:
        other = "--model or --revision, if the server's copy of the checkpoint is not this one"
    if evidence.foreign:
        return [f"this seems to be another model's checkpoint, since {evidence.foreign}"], [other]
    findings, causes, values = [], [], evidence.values
    # The reference caps the largest errors, so a few of these would pass it.
    tokens = [token for each in evidence.exchanges for token in each.answer.tokens]
    if n := sum(token.logprob == IMPOSSIBLE for token in tokens):
        findings.append(f"the logprob of {counted(n, 'token')} that it generated is not finite")
    elif values and values["outcome"] == "differs":
        findings.append("its logprobs are further from the reference's than rounding explains")
        if values["error"] > _UNRELATED:
            findings[-1] += ", so far that this may be another model's checkpoint"
        causes += [other, *_undeclared(evidence, options)]
    kinds = {each["kind"] for each in miscut}
    if "text" in kinds:
        findings.append("its tokens for a text are not the tokenizer's")
        if not options.tokenizer:
            causes.append("--tokenizer, if the server was given another")
    elif kinds:
        findings.append("its tokens for a chat are not those of the chat template")
        if not options.chat_template:
            causes.append("--chat-template, if the server was given another")
        if not options.template_arguments:
            causes.append("--default-chat-template-kwargs, such as one that switches thinking off")
        causes.append("--no-chat, if it renders chats by code, as for gpt-oss and Mistral's format")
    return findings, causes


def _undeclared(evidence: Evidence, options: Options) -> list[str]:
    choices = options.choices
    # For any other checkpoint, the reference already allows for bfloat16's rounding.
    finer = choices.dtype == "auto" and evidence.dtype == "float16"
    flags = {
        "--dtype, if it runs this float16 checkpoint in bfloat16": finer,
        "--kv-cache-dtype, if its KV cache is quantized": choices.kv_cache_dtype == "auto",
        "--quantization, if it quantizes the weights at load": not choices.quantization,
        "--hf-overrides, if it changes the config, as for rotary scaling": not choices.overrides,
        "--trust-remote-code, if it runs the checkpoint's own code": (
            evidence.has_code and not choices.trust_remote_code
        ),
    }
    return [flag for flag, is_open in flags.items() if is_open]


def _doubts(evidence: Evidence) -> list[str]:
    doubts = [evidence.stopped] if evidence.stopped else []
    failures = Counter(each.answer.error for each in evidence.exchanges if each.answer.error)
    doubts += [
        f"{counted(n, 'request')} failed ({kind}{_REMEDIES.get(kind, '')})"
        for kind, n in failures.items()
    ]
    if evidence.stopped or evidence.dead or evidence.foreign:
        return doubts
    values, answered = evidence.values, [e for e in evidence.exchanges if not e.answer.error]
    unscored = sum(not each.decoded for each in answered)
    if unscored > len(answered) / 2:
        doubts.append(f"{unscored} of {counted(len(answered), 'answer')} could not be scored")
    elif values and all(len(each.decoded) < 2 for each in answered):
        doubts.append("no answer went beyond its first token, so decoding was not tested")
    elif values and values["outcome"] == "unsure":
        doubts.append(
            f"{counted(values['tokens'], 'token')} did not tell a fault from rounding; send more "
            "with --max-tokens or --prompts"
        )
    return doubts


def _untested(evidence: Evidence, options: Options) -> list[str]:
    answered = [each for each in evidence.exchanges if not (each.answer.error or each.answer.empty)]
    if not (answered and evidence.values):
        return []
    notes = []
    if n := sum(not each.answer.tokens for each in answered):
        notes.append(f"{counted(n, 'answer')} that came without a logprob for each token")
    if n := sum(len(each.answer.tokens) - len(each.decoded) for each in answered if each.prompt):
        notes.append(f"{counted(n, 'token')} from where an answer's text named no single id")
    if n := sum(not each.prompt for each in answered):
        notes.append(f"the answers to {counted(n, 'prompt')} whose tokens are unknown")
    if n := sum(not each.expected for each in answered):
        notes.append(f"the tokens of {counted(n, 'chat')} with more than roles and plain text")
    if not any(each.answer.prompt_ids for each in answered):
        counts = any(each.answer.prompt_length for each in answered)
        given = "only their number" if counts else "neither them nor their number"
        notes.append(f"the prompts' tokens: the server gives {given}")
    kinds = {each.is_chat for each in answered}
    if False not in kinds or (options.prompts and True not in kinds):
        notes.append("chats" if False in kinds else "texts outside a chat")
    longest = max(len(each.prompt) + len(each.decoded) for each in answered if each.decoded)
    return [*notes, f"contexts over {longest:,} tokens; sampling, tool calls, images and sound"]


def _choices(options: Options) -> dict[str, Any]:
    choices = options.choices
    return {
        "dtype": choices.dtype,
        "kv_cache_dtype": choices.kv_cache_dtype,
        "quantization": choices.quantization,
        "hf_overrides": choices.overrides,
        "trust_remote_code": choices.trust_remote_code,
    }

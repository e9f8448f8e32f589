"""The requests to send: real text of several lengths, alone and in a crowd."""

import itertools
import random
from collections.abc import Iterator
from importlib import resources

from infersan.dashboards.text import counted
from infersan.errors import UsageError
from infersan.probe.model import Case
from infersan.verify.local import Local
from infersan.verify.model import ALONE, CROWD, Exchange, Options
from infersan.verify.tokens import Vocabulary

_PARAGRAPHS = (
    resources.files(__package__).joinpath("texts.txt").read_text("utf-8").strip().split("\n\n")
)
# What tokenizers disagree about: leading and repeated spaces, digits, accents and rare scripts.
_AWKWARD = "  Don't\tre-order 1234567.89 naïve cafe\u0301s,\r\n\n   東京 Привет 🙂 I'LL say"
_CHATS = {
    "chat": [("user", "Why does a river bend? Answer in a few sentences.")],
    "conversation": [
        ("system", "You help a gardener, briefly."),
        ("user", "My tomatoes have split."),
        ("assistant", "That often follows heavy rain."),
        ("user", "What should I do next year?"),
    ],
}
_ALONE = 4, 40, 160  # tokens of prompt
_CROWD = 9, 130, 33, 70, 17, 260, 50
_CHUNKS = {"a small prefill chunk": 2048, "a large prefill chunk": 8192}  # usual defaults
_LONG = 1024  # the longest prompt, where no window or chunk asks for more
_PAST = 128  # how far past a window or a chunk the longest prompt goes
_SPARE = 4  # a text that was cut may encode to a few more tokens
_OWN_ALONE = 3  # of the user's prompts


def plan(
    local: Local, context: int | None, completions: bool, chat_problem: str | None, options: Options
) -> tuple[list[Exchange], list[str]]:
    """The requests, and what they leave untested."""
    vocabulary = local.vocabulary
    context = context or local.config.get("max_position_embeddings") or 2048
    notes: list[str] = []
    if local.reach and local.reach.tokens < context:
        context = local.reach.tokens
        notes.append(f"contexts over {context:,} tokens, where {local.reach.reason}")
    room = context - options.max_tokens
    if chat_problem:
        chat_problem = f"the server refuses them ({chat_problem})"
    elif not vocabulary.has_template:
        chat_problem = "the tokenizer has no chat template; give the server's with --chat-template"
    elif not options.chat:
        chat_problem = "--no-chat was given"
    if chat_problem and not completions:
        raise UsageError(f"the server scores only chats, and {chat_problem}")

    def exchange(case: Case, phase: str) -> Exchange:
        prompt = case.prompt
        if isinstance(prompt, str) and not completions:
            prompt = [{"role": "user", "content": prompt}]
        case = Case(case.name, prompt, case.tools)
        return Exchange(case, phase, vocabulary.prompt(case))

    if options.prompts:
        own = [exchange(case, CROWD) for case in options.prompts]
        for each in own:
            _check_own(each, room, chat_problem)
        return [exchange(each.case, ALONE) for each in own[:_OWN_ALONE]] + own, notes

    spare = _SPARE + len(exchange(Case("", "a"), ALONE).expected or [])
    longest = min(room - spare, options.prompt_tokens or room)
    if longest < 1:
        raise UsageError(f"a context of {context:,} has no room for a prompt; lower --max-tokens")
    texts = _Texts(vocabulary, longest)
    alone = [texts.next(length) for length in _ALONE]
    # The first of the crowd finds most of its prompt in the prefix cache.
    crowd = [Case("cached-prefix", alone[-1].prompt[:-12] or alone[-1].prompt)]
    crowd += map(texts.next, itertools.islice(itertools.cycle(_CROWD), options.concurrency - 1))
    alone.append(Case("awkward-text", _AWKWARD))
    if chat_problem:
        notes.append(f"chats: {chat_problem}")
    else:
        alone += [
            Case(name, [{"role": role, "content": text} for role, text in turns])
            for name, turns in _CHATS.items()
        ]
    exchanges = [exchange(case, ALONE) for case in alone] + [exchange(c, CROWD) for c in crowd]
    exchanges = [each for each in exchanges if each.expected and len(each.expected) <= room]
    if not chat_problem and not any(each.is_chat for each in exchanges):
        notes.append("chats: the template refuses them, or they do not fit in the context")

    used = sum(len(each.expected or []) + options.max_tokens for each in exchanges)

    def affordable(length: int) -> bool:
        total = used + length + options.max_tokens
        within = local.seconds(total) <= options.time_budget and local.fits(total)
        return within or bool(options.prompt_tokens)

    marks = {f"the model's {name}": size for name, size in local.windows.items()}
    if options.chunk:
        marks["a prefill chunk"] = options.chunk
    else:
        marks |= _CHUNKS
    marks = {name: size for name, size in marks.items() if size < room - spare}
    wanted = [longest] if options.prompt_tokens else [size + _PAST for size in marks.values()]
    length = max(filter(affordable, (min(each, longest) for each in [*wanted, _LONG])), default=0)
    if options.prompt_tokens or length > max(len(each.expected or []) for each in exchanges):
        # Among the first, so that its chunks are prefilled while its neighbours decode.
        at = max(len(exchanges) - len(crowd) + 2, 0)
        exchanges.insert(at, exchange(texts.next(length), CROWD))
        used += length + options.max_tokens
    for size in sorted(set(local.windows.values())):
        # This answer begins within the window and ends beyond it.
        start = size - options.max_tokens // 2
        if 0 < start <= longest and affordable(start):
            exchanges.insert(0, exchange(texts.next(start), ALONE))
            used += start + options.max_tokens
    reached = max(len(each.expected or []) for each in exchanges)
    remedy = "raise --prompt-tokens"
    if not options.prompt_tokens:
        remedy = f"they need more --time-budget, or more memory, on --device {options.device}"
    missed = [f"{name} of {size:,}" for name, size in marks.items() if size >= reached]
    if missed:
        notes.append(f"prompts longer than {' or '.join(missed)}; {remedy}")
    return exchanges, notes


def _check_own(exchange: Exchange, room: int, chat_problem: str | None) -> None:
    case = exchange.case
    where = f"--prompts, {case.name.replace('-', ' ')}"
    if not isinstance(case.prompt, str):
        if chat_problem:
            raise UsageError(f"{where}: this is a chat, and {chat_problem}")
        contents = (message.get("content") for message in case.prompt)
        parts = [part for each in contents if isinstance(each, list) for part in each]
        if any(isinstance(part, dict) and part.get("type") != "text" for part in parts):
            raise UsageError(f"{where}: the reference reads only text, not images or sound")
    if exchange.expected and len(exchange.expected) > room:
        raise UsageError(
            f"{where}: {counted(len(exchange.expected), 'token')}, but the context has room for "
            f"{max(room, 0):,} beside the answer; shorten it, or lower --max-tokens"
        )


class _Texts:
    """Prompts of a given length, each of which ends in another paragraph."""

    def __init__(self, vocabulary: Vocabulary, longest: int) -> None:
        self._vocabulary, self._longest, self._count = vocabulary, longest, itertools.count()

    def next(self, length: int) -> Case:
        number, length = next(self._count), min(length, self._longest)
        others = list(_PARAGRAPHS)
        last = others.pop(number % len(others))
        # The end occurs nowhere earlier, or the model would copy it with no doubt left to measure.
        ending = self._vocabulary.encode(last)
        before: list[int] = []
        for paragraph in _shuffled(others, number):
            if len(before) + len(ending) >= length:
                break
            before += self._vocabulary.encode(f"{paragraph}...\n\n")
        tokens = (before + ending)[-length:] if before else ending[:length]
        return Case(f"text-{number + 1}", self._vocabulary.decode(tokens).strip("\ufffd"))


def _shuffled(paragraphs: list[str], seed: int) -> Iterator[str]:
    rng = random.Random(seed)
    while True:
        yield from rng.sample(paragraphs, len(paragraphs))

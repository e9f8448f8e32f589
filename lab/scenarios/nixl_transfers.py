"""Traffic for a prefill and a decode server: healthy, or such that one transfer goes wrong."""

import json
import zlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from lab.engines.disaggregated import OFFER, Pair, Reply, eventually, reply
from lab.faults.transfers import LINKS
from lab.models import oracle
from lab.scenarios.defects import prompt

TOKENS = 8


@dataclass(frozen=True)
class Outcome:
    name: str
    question: Sequence[int]
    reply: Reply
    expected: list[int]

    @property
    def is_right(self) -> bool:
        return (self.reply.status, self.reply.tokens) == (200, self.expected)

    @property
    def is_wrong(self) -> bool:
        """A wrong answer that passes for a good one."""
        return self.reply.status == 200 and not self.is_right


def question_for(name: str, length: int = 110) -> list[int]:
    """Each name has its own, so that no scenario finds another's blocks in a prefix cache."""
    return prompt(zlib.crc32(name.encode()), length)


def judged(pair: Pair, name: str, question: Sequence[int], got: Reply, n: int = TOKENS) -> Outcome:
    return Outcome(name, question, got, oracle.greedy(pair.model, question, n))


def plain(pair: Pair, name: str, length: int = 110) -> Outcome:
    question = question_for(name, length)
    return judged(pair, name, question, pair.ask(name, question, TOKENS))


def struck_by(fault: str, pair: Pair) -> Outcome:
    outcome = plain(pair, fault)
    assert pair.consumer.struck(fault, fault), f"{fault} did not strike"
    if LINKS.get(fault) == "slow_link":  # or its bytes would land in the next scenario's blocks
        assert eventually(lambda: pair.consumer.struck("late_read", fault))
    return outcome


def after_a_hit(fault: str, pair: Pair) -> Outcome:
    """The decode server has the prompt's first 64 tokens, and loads only the rest."""
    question = question_for(f"{fault} after a hit", 150)
    pair.consumer.complete("warm", question[:70], 1)
    outcome = judged(pair, fault, question, pair.ask(fault, question, TOKENS))
    assert pair.consumer.struck(fault, fault), f"{fault} did not strike"
    return outcome


def misoffered(pair: Pair) -> Outcome:
    """The producer's connector lists the right blocks in the wrong order."""
    name, question = "misoffered", question_for("misoffered")
    params = pair.prefill(name, question)
    params["remote_block_ids"] = [group[::-1] for group in params["remote_block_ids"]]
    return judged(pair, name, question, pair.decode(name, question, params, TOKENS))


def mispaired(pair: Pair, name: str = "mispaired", other_length: int = 110) -> Outcome:
    """A router sends one request's prompt with another's parameters."""
    question = question_for(name)
    params = pair.prefill(f"other-{other_length}", question_for(f"not {name}", other_length))
    return judged(pair, name, question, pair.decode(name, question, params, TOKENS))


def replayed(pair: Pair) -> Outcome:
    """A router retries with parameters that have been used, within the time of their lease."""
    question = question_for("replayed")
    params = pair.prefill("first-try", question)
    assert pair.decode("first-try", question, params, TOKENS).status == 200
    pair.producer.churn(1)
    pair.consumer.churn(1)
    return judged(pair, "replayed", question, pair.decode("replayed", question, params, TOKENS))


def other_salt(pair: Pair) -> Outcome:
    """The tokens are right, but one tenant's blocks now serve another."""
    name, question = "other_salt", question_for("other_salt")
    params = pair.prefill(name, question, cache_salt="one")
    return judged(
        pair, name, question, pair.decode(name, question, params, TOKENS, cache_salt="two")
    )


def freed_source(pair: Pair) -> Outcome:
    name, question = "freed_source", question_for("freed_source")
    params = pair.prefill(name, question)
    assert pair.producer.struck(name, name)
    pair.producer.churn(2)
    return judged(pair, "reader", question, pair.decode("reader", question, params, TOKENS))


def freed_destination(pair: Pair) -> Outcome:
    """The outcome is that of a bystander, into whose blocks an aborted request's read arrives."""
    name, consumer, n = "freed_destination", pair.consumer, 24
    abort_in_flight(pair, name)
    assert eventually(lambda: consumer.struck(name, name))
    # It is nearly as long as the pool allows, to get the freed blocks wherever they are listed.
    question, tokens, status = question_for("bystander", 480), [], 200
    with consumer.sent("bystander", question, n, stream=True) as connection:
        for line in connection.getresponse():
            if line.startswith(b"data: {"):
                event = json.loads(line.removeprefix(b"data: "))
                if not tokens:
                    consumer.open_link(name)
                if "error" in event:
                    status = 500
                else:
                    tokens += event["choices"][0]["token_ids"]
    assert eventually(lambda: consumer.struck("late_read", name))
    return judged(pair, "bystander", question, Reply(status, tokens, None), n)


def abort_in_flight(pair: Pair, name: str) -> None:
    """`name` must give the request a held link. It is still held on return."""
    question = question_for(name, 200)
    params = pair.prefill("to-be-aborted", question)
    with pair.consumer.sent(name, question, TOKENS, kv_transfer_params=params):
        assert eventually(lambda: pair.consumer.struck("held_link", name))


def undeferred_free(pair: Pair) -> Outcome:
    """A load waits for the blocks of a request that stops while its next step is scheduled.

    The decode server's pool must hold only one request of 400 tokens.
    """
    name, hog = "undeferred_free", question_for("hog", 400)
    answer = oracle.greedy(pair.model, hog, 40)
    stop = max(answer, key=answer.index)
    question = question_for("successor", 400)
    params = pair.prefill("successor", question)
    with pair.consumer.sent(name, hog, 60, stop_token_ids=[stop], stream=True) as connection:
        stream = connection.getresponse()
        stream.readline()
        got = pair.decode("successor", question, params, TOKENS)
    assert pair.consumer.struck(name, name)
    return judged(pair, "successor", question, got)


def healthy(pair: Pair) -> list[Outcome]:
    """Shared prefixes, repeats and odd lengths at concurrency, among aborts at every stage."""
    stem = question_for("stem", 70)
    questions = [
        *(stem + prompt(seed, length) for seed, length in enumerate((1, 26, 27, 58, 130))),
        stem[:64],
        stem[:65],
        stem + prompt(1, 26),
        prompt(9, 2),
        prompt(10, 32),
        [5, 6, 7, 8] * 25,
    ]

    def ask(i: int) -> Reply:
        return pair.ask(f"healthy-{i}", questions[i], TOKENS)

    with ThreadPoolExecutor(5) as pool:
        aborts = pool.submit(_aborts, pair, stem)
        replies = list(pool.map(ask, range(len(questions))))
        aborts.result()
    # Alone and again, so that the decode server's own cache holds all but the last block.
    replies += [pair.ask(f"again-{i}", questions[i], TOKENS) for i in (1, 4)]
    asked = [*questions, questions[1], questions[4]]
    return [judged(pair, f"healthy-{i}", asked[i], got) for i, got in enumerate(replies)]


def _aborts(pair: Pair, stem: list[int]) -> None:
    question = stem + prompt(20, 90)
    with pair.producer.sent(
        "left-prefill", question, 1, kv_transfer_params=OFFER, stream=True
    ) as c:
        c.getresponse()
    for name, lines in ("left-at-once", 0), ("left-decoding", 3):
        question = stem + question_for(name, 40)
        params = pair.prefill(name, question)
        with pair.consumer.sent(name, question, 99, kv_transfer_params=params, stream=True) as c:
            stream = c.getresponse()
            for _ in range(lines):
                stream.readline()


def crowded(pair: Pair) -> list[Outcome]:
    """Four requests that fill a pool of 16 blocks with their loads, and then need more."""
    n, questions = 24, {f"crowded-{i}": question_for(f"crowded-{i}", 116) for i in range(4)}
    offers = {name: pair.prefill(name, question) for name, question in questions.items()}

    def decode(name: str) -> Reply:
        return pair.decode(name, questions[name], offers[name], n)

    with ThreadPoolExecutor(len(questions)) as pool:
        replies = dict(zip(questions, pool.map(decode, questions), strict=True))
    return [judged(pair, name, questions[name], got, n) for name, got in replies.items()]


def conversation(pair: Pair) -> list[Outcome]:
    """Three turns, in which the prefill server reads back what the decode server has computed."""
    question, params, outcomes = question_for("turn", 40), OFFER, []
    for turn in range(3):
        name = f"turn-{turn}"
        offer = pair.prefill(name, question, kv_transfer_params=params)
        got = pair.decode(name, question, offer, 40)
        outcomes.append(judged(pair, name, question, got, 40))
        question, params = [*question, *got.tokens, *prompt(turn, 21)], got.params
    return outcomes


def dead_link(pair: Pair, patience: float) -> Reply | None:
    """None if no reply has come after `patience` seconds."""
    name, question = "dead_link", question_for("dead_link")
    params = pair.prefill(name, question)
    with pair.consumer.sent(name, question, TOKENS, patience, kv_transfer_params=params) as sent:
        assert eventually(lambda: pair.consumer.struck(name, name))
        try:
            return reply(sent)
        except TimeoutError:
            return None


@dataclass(frozen=True)
class Fault:
    run: Callable[[Pair], Outcome]
    rule: str  # the one that it breaks
    changes_tokens: bool = True


def _patched(name: str, rule: str, changes_tokens: bool = True) -> tuple[str, Fault]:
    return name, Fault(partial(struck_by, name), rule, changes_tokens)


# Those that corrupt a transfer between two default servers.
FAULTS: Mapping[str, Fault] = dict(
    [
        _patched("early_completion", "transfer.order"),
        _patched("dropped_layer", "transfer.outcome"),
        _patched("ignored_failure", "transfer.outcome"),
        _patched("credited_failure", "transfer.outcome"),
        _patched("shifted_blocks", "transfer.geometry"),
        _patched("reversed_blocks", "transfer.geometry"),
        _patched("swapped_layers", "transfer.geometry"),
        _patched("reordered_table", "transfer.geometry"),
        _patched("damaged_layer", "transfer.content"),
        _patched("swapped_unseen", "transfer.content"),
    ],
    wrong_end=Fault(partial(after_a_hit, "wrong_end"), "transfer.geometry"),
    misoffered=Fault(misoffered, "transfer.geometry"),
    mispaired=Fault(mispaired, "transfer.identity"),
    mispaired_longer=Fault(
        partial(mispaired, name="longer", other_length=170), "transfer.identity"
    ),
    mispaired_shorter=Fault(
        partial(mispaired, name="shorter", other_length=100), "transfer.identity"
    ),
    other_salt=Fault(other_salt, "transfer.identity", changes_tokens=False),
    replayed=Fault(replayed, "transfer.lease"),
    freed_source=Fault(freed_source, "transfer.lease"),
    freed_destination=Fault(freed_destination, "transfer.lease"),
)

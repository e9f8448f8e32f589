"""A seeded client that does to a stand-in engine whatever a front end may."""

import random
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field

from vllm.v1.engine import EngineCoreOutput, FinishReason

from lab.engines.versions import VLLM
from lab.standin import Engine, PhysicalModel, Setup, oracle

# Defects of stock vLLM that the client steers around unless it is told to provoke them.
DEFECTS = {
    "id-reuse": "a step in flight gives its token to a new request with a finished request's id",
    "session-hash": "0.30: a session's block stays hashed with the token that the session dropped",
    "session-rollback": "0.30: a session keeps the drafts and steps in flight past an answer's end",
    "session-state": "a session's recurrent state keeps the token that the session dropped",
}
_OLD_SESSIONS = VLLM < (0, 35)

_TICKS = 150
_PATIENCE = 60  # ticks without output before sessions, which are never preempted, are given up
_STOP = range(0, oracle.VOCABULARY, 12)


@dataclass
class Turn:
    """One answer. A streaming session has several; its `prompt` is then the whole context."""

    client_id: str
    prompt: list[int]
    max_tokens: int
    stop: range
    output: list[int] = field(default_factory=list)
    end: str = ""  # finished, aborted or failed

    def is_right(self, setup: Setup) -> bool:
        expected = oracle.answer(setup, self.prompt, self.max_tokens, self.stop)
        return self.output == (expected if self.end == "finished" else expected[: len(self.output)])


@dataclass
class _Live:
    turn: Turn
    salt: str | None
    priority: int
    session: bool
    closed: bool = False  # the session has been told that no more input will come
    queued: list[int] | None = None  # input sent before the current turn ended


class Client:
    """Sends nothing new while more than `backlog` requests wait. A queue keeps the pool under
    pressure, but also recycles a preempted request's blocks before it can hit them again."""

    def __init__(self, setup: Setup, seed: int, backlog: int, provoke: Collection[str]) -> None:
        self.turns: list[Turn] = []
        self._setup, self._seed, self._backlog, self._provoke = setup, seed, backlog, provoke
        self._random = random.Random(seed)
        model = PhysicalModel(setup, seed)
        self.seen: Counter[str] = model.seen
        self._engine = Engine(setup, model)
        self._scheduler = self._engine.core.scheduler
        self._live: dict[str, _Live] = {}
        self._retired: list[str] = []
        self._prefixes = [self._tokens(setup.max_length) for _ in range(2)]
        self._paused = False

    def run(self) -> None:
        rate = self._random.uniform(0.1, 0.6)
        actions = [
            (rate, self._arrive),
            (0.5, self._overtake),
            (rate / 8, self._abort_one),
            (0.2, self._feed_session),
            (0.01, self._reset_cache),
            (0.005, self._pause),
        ]
        for _ in range(_TICKS):
            if not self._paused:
                for chance, action in actions:
                    if self._chance(chance):
                        action()
            elif self._chance(0.3):
                self._resume()
            self._step()
        self._resume()
        self._drain()

    def _drain(self) -> None:
        silent = 0
        while self._live or self._engine.busy:
            self._feed_session(close=True)
            silent = 0 if self._step() else silent + 1
            if silent == _PATIENCE and (session := self._session()):
                self._abort(session)
            if silent > 10 * _PATIENCE:
                raise TimeoutError(f"no output for {silent} steps; live: {list(self._live)}")

    def _step(self) -> bool:
        outputs = self._engine.step() if self._engine.busy else []
        for output in outputs:
            self._receive(output)
        return bool(outputs)

    def _receive(self, output: EngineCoreOutput) -> None:
        live = self._live[output.request_id]
        turn = live.turn
        turn.output += output.new_token_ids
        if output.finish_reason is None:
            return
        failed = output.finish_reason == FinishReason.ERROR
        turn.end = "failed" if failed else "finished"
        self.seen["stop tokens"] += output.finish_reason == FinishReason.STOP
        if failed or not live.session or live.closed:
            self._retire(output.request_id)
        elif live.queued is not None:
            self._next_turn(live, live.queued)

    def _arrive(self) -> None:
        if not self._may_send():
            return
        max_tokens = self._random.choice([1, 2, 5, 12, 30])
        # One session at a time: two that each wait for the other's blocks would wait for ever.
        session = self._sessions_work() and not self._session() and self._chance(0.1)
        room = self._setup.max_length - max_tokens
        stop = _STOP if self._chance(0.3) else range(0)
        salt = self._random.choice([None] * 6 + ["a", "b"])
        prompt = self._prompt()[: room // 2 if session else room]
        priority = self._random.randint(1, 3) if self._setup.policy == "priority" else 0
        # Twins are admitted together, so the second hits what the first is about to write.
        for _ in range(2 if not session and self._chance(0.15) else 1):
            self._start(_Live(self._turn(prompt, max_tokens, stop), salt, priority, session))

    def _overtake(self) -> None:
        """Sends an urgent request of two chunks after one that is prefilling. Where the second
        chunk finds the pool full, the other request is withdrawn from a step it was already in."""
        chunk = self._setup.chunk_threshold
        prefilling = any(request.is_prefill_chunk for request in self._scheduler.running)
        if self._setup.policy == "priority" and chunk and prefilling and self._may_send():
            prompt = self._tokens(chunk + self._random.randint(1, 2 * chunk // 3))
            self._start(_Live(self._turn(prompt, 1, range(0)), None, 0, False))

    def _may_send(self) -> bool:
        return len(self._scheduler.waiting) <= self._backlog

    def _turn(self, prompt: list[int], max_tokens: int, stop: range) -> Turn:
        return Turn(f"{self._seed}/{len(self.turns)}", prompt, max_tokens, stop)

    def _start(self, live: _Live) -> None:
        request = self._request_id()
        self._live[request] = live
        self.turns.append(live.turn)
        self._send(request, live.turn.prompt, resumable=live.session)

    def _prompt(self) -> list[int]:
        longest = self._setup.max_length
        tail = self._tokens(self._random.choice([0, 1, 3, 10, longest // 2]))
        finished = [turn for turn in self.turns[-12:] if turn.end == "finished"]
        if finished and self._chance(0.35):
            self.seen["follow-ups"] += 1
            earlier = self._random.choice(finished)
            return earlier.prompt + earlier.output + tail
        if self._chance(0.6):
            return self._random.choice(self._prefixes)[: self._random.randint(1, longest)] + tail
        return self._tokens(self._random.randint(1, longest))

    def _request_id(self) -> str:
        steps = [step for _, step, _ in self._engine.core.batch_queue or ()]
        if self._retired and self._chance(0.4):
            request = self._retired.pop()
            in_flight = any(request in step.num_scheduled_tokens for step in steps)
            if not in_flight or "id-reuse" in self._provoke:
                self.seen["reused ids"] += 1
                return request
        return f"request-{len(self.turns)}"

    def _send(self, request: str, tokens: list[int], resumable: bool) -> None:
        live = self._live[request]
        message = self._engine.request(
            request,
            tokens,
            live.turn.max_tokens,
            client_id=live.turn.client_id,
            priority=live.priority,
            salt=live.salt,
            resumable=resumable,
            stop_token_ids=list(live.turn.stop),
            skip_reading_prefix_cache=self._chance(0.08),
        )
        self._engine.add(message)

    def _sessions_work(self) -> bool:
        runs_ahead = self._setup.async_scheduling or self._setup.drafts
        if runs_ahead and any(group.kind == "mamba" for group in self._setup.groups):
            return "session-state" in self._provoke
        return not (_OLD_SESSIONS and runs_ahead) or "session-rollback" in self._provoke

    def _session(self) -> str | None:
        return next((request for request, live in self._live.items() if live.session), None)

    def _feed_session(self, close: bool = False) -> None:
        request = self._session()
        if request is None or (live := self._live[request]).queued or live.closed:
            return
        turn, tokens = live.turn, self._tokens(self._random.randint(1, 12))
        fits = len(turn.prompt) + len(tokens) + 2 * turn.max_tokens <= self._setup.max_length
        if close or not fits or self._chance(0.2):
            self._send(request, [0], resumable=False)
            live.closed = True
            if turn.end:
                self._retire(request)
            return
        if _OLD_SESSIONS and "session-hash" not in self._provoke:
            if not turn.end:
                return
            tokens[0] = turn.output[-1]
        self._send(request, tokens, resumable=True)
        live.queued = tokens
        if turn.end:
            self._next_turn(live, tokens)

    def _next_turn(self, live: _Live, tokens: list[int]) -> None:
        self.seen["session turns"] += 1
        last = live.turn
        # A session drops the last token of each answer.
        context = last.prompt + last.output[:-1] + tokens
        live.turn, live.queued = Turn(last.client_id, context, last.max_tokens, last.stop), None
        self.turns.append(live.turn)

    def _abort_one(self) -> None:
        if self._live:
            self._abort(self._random.choice(list(self._live)))

    def _abort(self, request: str) -> None:
        self.seen["aborts"] += 1
        self._engine.core.abort_requests([request])
        self._retire(request)

    def _retire(self, request: str) -> None:
        turn = self._live.pop(request).turn
        turn.end = turn.end or "aborted"
        self._retired.append(request)

    def _reset_cache(self) -> None:
        # vLLM raises when it is told to preempt everything and a session keeps its blocks.
        preempt = not self._session() and self._chance(0.7)
        self.seen["cache resets"] += self._engine.core.reset_prefix_cache(preempt)

    def _pause(self) -> None:
        self.seen["pauses"] += 1
        mode = self._random.choice(["keep", "keep", "abort"])
        clear_cache = not self._session() and self._chance(0.5)
        self._engine.core.pause_scheduler(mode, clear_cache)
        self._paused = True
        if mode == "abort":
            for request in list(self._live):
                self._retire(request)

    def _resume(self) -> None:
        self._engine.core.resume_scheduler()
        self._paused = False

    def _tokens(self, count: int) -> list[int]:
        return self._random.choices(range(oracle.VOCABULARY), k=count)

    def _chance(self, probability: float) -> bool:
        return self._random.random() < probability

"""Tries the scheduler's hooks, and containment, on the installed vLLM.

The scheduler, the block pool and the front end's handling of outputs are vLLM's own. The model is a
hash of what a request's blocks hold, so a wrong slot gives a wrong token.
"""

import inspect
import logging
import tempfile
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
from vllm import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher
from vllm.v1.engine import EngineCoreOutputs, EngineCoreRequest
from vllm.v1.engine.llm_engine import LLMEngine
from vllm.v1.engine.output_processor import OutputProcessor
from vllm.v1.outputs import LogprobsLists
from vllm.v1.request import Request
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

from infersan import settings
from infersan.events import Finding
from infersan.events.reports import RankReport
from infersan.fixes.vllm.support import probing
from infersan.fixes.vllm.support.probing import BLOCK, Blank
from infersan.instrument.examining import told
from infersan.instrument.recorder import Recorder
from infersan.instrument.vllm import compat
from infersan.instrument.vllm.scheduler import steps as hooks
from infersan.instrument.vllm.worker import graph_shadow, relay
from infersan.instrument.vllm.worker.device import coverage
from infersan.records import Violation
from infersan.trace import reader

_VICTIM = "faulty"
_ANSWER = 8
_MOST_STEPS = 200
_SHARED = list(range(1, 2 * BLOCK + 4))
# The step at which each arrives, and its prompt. The last hits what the victim has cached.
_TRAFFIC = {
    "first": (0, [*range(100, 100 + BLOCK + 2)]),
    _VICTIM: (0, _SHARED),
    "last": (0, [*range(200, 205)]),
    "heir": (30, [*_SHARED, 7]),
}


class Outcome(NamedTuple):
    what: str
    failure: str  # empty if it held


def run() -> Iterator[Outcome]:
    """Takes about a second, with a checker of its own, and leaves no trace, log line or alert."""
    with tempfile.TemporaryDirectory() as folder:
        recorder = _Witness(folder)
        trials = {what: partial(_drill, recorder, *drill) for what, drill in _DRILLS.items()}
        trials["reading the cache groups"] = partial(_read_groups, recorder)
        outcomes = []
        for what, trial in trials.items():
            try:
                outcomes.append(Outcome(what, trial()))
            except Exception as error:
                outcomes.append(Outcome(what, told(error)))
        recorder.close()
    return iter(outcomes)


def _drill(recorder: "_Witness", layers: tuple[str, ...], fault: Any, victims_end: str) -> str:
    failures = (
        _Drill(recorder, fault).run(layers, runs_ahead, victims_end) for runs_ahead in (False, True)
    )
    return next(filter(None, failures), "")


class _Witness(Recorder):
    def __init__(self, folder: str) -> None:
        given = {"INFERSAN": "contain", "INFERSAN_DIR": folder, "INFERSAN_WAIT_SECONDS": "10"}
        log = logging.Logger("infersan.selftest", logging.CRITICAL)
        super().__init__(settings.read(given), "self-test", {}, log)
        self.errors: list[str] = []
        self._told: set[object] = set()

    def new_violations(self) -> list[Violation]:
        """Also adds the checker's own errors to `errors`."""
        [run] = reader.read(self.settings.directory, patience=0)
        self.errors += [
            f"{e.where} raised {e.error}" for e in run.errors if e.time not in self._told
        ]
        new = [violation for violation in run.violations if violation.id not in self._told]
        self._told.update((violation.id for violation in new), (e.time for e in run.errors))
        return new

    def expect(self, rules: Iterable[str], occasion: str = "", number: int = 0) -> None:
        pass

    def broke(self, where: str, error: Exception, invariants: Iterable[str]) -> None:
        self.errors.append(f"{where} raised {told(error)}")


class _Drill:
    def __init__(self, recorder: _Witness, fault: "Callable[[_Drill, Any], None] | None") -> None:
        self._recorder, self._fault = recorder, fault
        self._requests: dict[str, Any] = {}
        self._tables: dict[str, list[int]] = {}  # of the first cache group
        self._slots: dict[tuple[int, int], int] = {}  # by block and offset
        self._newest: dict[str, int] = {}  # tokens that the scheduler may not have yet
        self._has_struck = False

    def run(self, layers: tuple[str, ...], runs_ahead: bool, victims_end: str) -> str:
        recorder = self._recorder
        recorder.errors = []
        options: dict[str, Any] = {"runs_ahead": runs_ahead, "checkpoints": runs_ahead}
        with probing.scheduler(32, 0, layers, **options) as scheduler:
            self._scheduler = scheduler
            _complete(scheduler.vllm_config)
            hooks.attach(recorder, scheduler)
            try:
                answers = self._serve(1 + runs_ahead)
            finally:
                scheduler.shutdown()
        violations = recorder.new_violations()
        if recorder.errors:
            return recorder.errors[0]
        if violations and not self._fault:
            first = violations[0]
            return f"{first.invariant} raised a false alarm: {first.message}"
        if self._fault and not violations:
            return "the fault was not noticed"
        flaws = (
            _flaw(name, answers.get(name), victims_end if name == _VICTIM else "length")
            for name in _TRAFFIC
        )
        flaw = next(filter(None, flaws), "")
        # Whether a checkpoint from inside a prefill can be hit depends on the release.
        if flaw or self._fault or options["checkpoints"] or answers["heir"].num_cached_tokens:
            return flaw
        return "the traffic had no prefix hit"

    def _serve(self, depth: int) -> dict[str, Any]:
        scheduler, front_end = self._scheduler, _front_end()
        in_flight: deque[tuple[Any, Any]] = deque()
        answers: dict[str, Any] = {}
        for number in range(_MOST_STEPS):
            for name, (arrival, prompt) in _TRAFFIC.items():
                if arrival == number:
                    self._requests[name] = _request(name, prompt, front_end)
                    scheduler.add_request(self._requests[name])
            if scheduler.has_requests():
                step = scheduler.schedule()
                in_flight.append((step, self._execute(step)))
            if in_flight and (len(in_flight) == depth or not scheduler.has_requests()):
                for outputs in scheduler.update_from_output(*in_flight.popleft()).values():
                    answers |= {o.request_id: o for o in _deliver(outputs, front_end) if o.finished}
        return answers

    def _execute(self, step: Any) -> Any:
        *running, resumed = compat.split_resumed(step.scheduled_cached_reqs)
        new = [(r.req_id, r.num_computed_tokens, r.block_ids) for r in step.scheduled_new_reqs]
        self._tables |= {name: [] for name, _, _ in (*resumed, *new)}
        starts = {}
        for name, start, blocks in (*zip(*running, strict=True), *resumed, *new):
            starts[name] = start
            self._tables[name] += blocks[0] if blocks else []
        rows = list(step.num_scheduled_tokens)
        sampled = [self._row(r, starts[r], step.num_scheduled_tokens[r]) for r in rows]
        tops = np.array([tokens * 2 or [0, 0] for tokens in sampled], np.int32).reshape(-1, 2)
        logprobs = LogprobsLists(tops, -tops.astype(np.float32), np.ones(len(rows), np.int32))
        output = probing.runner_output(rows, sampled, logprobs=logprobs)
        if self._fault and _VICTIM in rows and sampled[rows.index(_VICTIM)]:
            self._fault(self, output)
        return output

    def _row(self, name: str, start: int, count: int) -> list[int]:
        known, table = [*self._requests[name].all_token_ids], self._tables[name]
        slots = [(table[p // BLOCK], p % BLOCK) for p in range(start + count)]
        inputs = [*known, self._newest.get(name, 0)][start : start + count]
        self._slots.update(zip(slots[start:], inputs, strict=True))
        if start + count < len(known):
            return []
        self._newest[name] = _next_token([self._slots.get(slot, 0) for slot in slots])
        return [self._newest[name]]

    def _is_due(self) -> bool:
        """Once, when the victim has some tokens."""
        is_due = not self._has_struck and self._requests[_VICTIM].num_output_tokens > 1
        self._has_struck |= is_due
        return is_due

    def spoil_always(self, output: Any) -> None:
        """A worker overwrites the victim's first block, and says so."""
        block = self._tables[_VICTIM][0]
        self._slots[block, 0] = -1
        output.sampled_token_ids[output.req_ids.index(_VICTIM)] = [0]
        finding = Finding("step.inputs", [_VICTIM], "a block was overwritten", "", "")
        finding.spoiled = [block]
        output.num_nans_in_logits = {relay.KEY: [RankReport(0, [finding])]}

    def spoil_once(self, output: Any) -> None:
        if self._is_due():
            self.spoil_always(output)

    def free_in_use(self, _: Any) -> None:
        if self._is_due():
            pool = self._scheduler.kv_cache_manager.block_pool
            pool.free_blocks([pool.blocks[self._tables[_VICTIM][0]]])

    def cross_outputs(self, _: Any) -> None:
        """The scheduler gives the victim a token that was not sampled for it."""
        if self._is_due():
            take = self._scheduler._update_request_with_output

            def crossed(request: Any, tokens: list[int], *args: Any, **kwargs: Any) -> Any:
                tokens = [0] if request.request_id == _VICTIM else tokens
                return take(request, tokens, *args, **kwargs)

            self._scheduler._update_request_with_output = crossed


def _complete(config: Any) -> None:
    """What the hooks read of a configuration, and a scheduler does not."""
    parallel = config.parallel_config
    parallel.world_size = parallel.tensor_parallel_size = parallel.data_parallel_size = 1
    parallel.data_parallel_index = 0
    config.model_config.get_vocab_size = lambda: probing.STOP + 1
    config.device_config, config.compilation_config = Blank(device_type="cpu"), Blank()


def _read_groups(recorder: Recorder) -> str:
    """As a worker's hooks do ahead of the captures, which only a GPU makes."""
    with probing.scheduler(32, 0, (*_FULL, "SlidingWindow", "Mamba")) as scheduler:
        config, cache = scheduler.vllm_config, scheduler.kv_cache_config
    _complete(config)
    runner = Blank(vllm_config=config, kv_cache_config=cache, get_model=torch.nn.Module)
    if obstacle := graph_shadow.obstacle(runner):
        return f"plain cache groups were taken for {obstacle}"
    paged = [each[:2] for each in coverage.shape(runner, recorder, [coverage.SLOTS]).groups]
    return "" if paged == [(0, BLOCK), (1, BLOCK)] else f"the paged groups were read as {paged}"


def _next_token(context: list[int]) -> int:
    return 1 + zlib.crc32(np.array(context, np.int32).tobytes()) % (probing.STOP - 1)


def _front_end() -> Any:
    """With no tokenizer and no statistics, by whatever names."""
    parameters = inspect.signature(OutputProcessor).parameters.values()
    return OutputProcessor(**{p.name: None for p in parameters if p.default is p.empty})


def _request(name: str, prompt: list[int], front_end: Any) -> Any:
    fields = {f.name: None for f in msgspec.structs.fields(EngineCoreRequest) if f.required}
    params = SamplingParams(max_tokens=_ANSWER, logprobs=1)
    given = {"request_id": name, "external_req_id": name, "arrival_time": 0.0}
    request = EngineCoreRequest(
        **fields | given | {"prompt_token_ids": [*prompt], "sampling_params": params}
    )
    front_end.add_request(request, None)
    hasher = get_request_block_hasher(BLOCK, sha256)
    return Request.from_engine_core_request(request, hasher)


def _deliver(outputs: Any, front_end: Any) -> Any:
    """As from the core's process to the front end's, whose own `step` reads them."""
    received = MsgpackDecoder(EngineCoreOutputs).decode(MsgpackEncoder().encode(outputs))
    core = Blank(get_output=lambda: received, abort_requests=lambda _: None)
    return LLMEngine.step(Blank(engine_core=core, output_processor=front_end, renderer=Blank()))


def _flaw(name: str, answer: Any, end: str) -> str:
    if answer is None:
        return f'request "{name}" never ended'
    [got], context = answer.outputs, [*_TRAFFIC[name][1]]
    for _ in got.token_ids:
        context.append(_next_token(context))
    if context[len(context) - len(got.token_ids) :] != [*got.token_ids]:
        return f'request "{name}" was sent a wrong token'
    if [[*top] for top in got.logprobs] != [[token] for token in got.token_ids]:
        return f'request "{name}" was sent logprobs that are not its own'
    if got.finish_reason != end:
        return f'request "{name}" ended with "{got.finish_reason}", not "{end}"'
    return ""


_FULL = ("FullAttention",)
# The cache groups, the fault, and how the victim is to end.
_DRILLS: dict[str, tuple[tuple[str, ...], Callable[[_Drill, Any], None] | None, str]] = {
    "healthy traffic with sliding windows": ((*_FULL, "SlidingWindow"), None, "length"),
    "healthy traffic with recurrent state": ((*_FULL, "Mamba"), None, "length"),
    "recomputing a request": (_FULL, _Drill.spoil_once, "length"),
    "taking back a block that was freed in use": (_FULL, _Drill.free_in_use, "length"),
    "failing a request": (_FULL, _Drill.spoil_always, "error"),
    "withholding a finished output": (_FULL, _Drill.cross_outputs, "error"),
}

"""Follows a sample of requests from the output processor's input to the engine's caller."""

import contextlib
import multiprocessing
import weakref
from collections.abc import AsyncGenerator
from contextvars import ContextVar
from time import perf_counter
from typing import Any

from infersan.events.process import PROCESS
from infersan.instrument.hooks import Guard
from infersan.instrument.recorder import Recorder
from infersan.instrument.values.decoding import Decoding, backend
from infersan.instrument.values.text_sample import MOST_AT_ONCE, SAMPLE
from infersan.instrument.vllm import table
from infersan.instrument.vllm.output.choices import Choice
from infersan.patches import Call, around

RULES = ["output.text"]
Outputs = AsyncGenerator[Any, None]
Choices = dict[int, Choice]  # of one request, by index
# Clients may share an id, so a stream knows its request by being the one that adds it.
_adding: ContextVar[Choices | None] = ContextVar("infersan_adding", default=None)
# A route that checks its response is given those of each prompt that it starts a stream for.
prompts_of_route: ContextVar[list[Choices] | None] = ContextVar("infersan_prompts", default=None)


def attach(recorder: Recorder, engine: Any) -> None:
    """For an `AsyncLLM` or an `LLMEngine` that is complete. A core in this process has by then
    started the checker, and one that is forked has left."""
    if RULES[0] in recorder.settings.skip or engine.model_config.runner_type != "generate":
        return
    if not recorder.is_open:
        recorder.open("front end").channel.on_stop = _end_engine_cores
    recorder.expect(RULES)
    processor, is_offline = engine.output_processor, hasattr(engine, "step")
    follower = Follower(recorder, processor)
    guard = follower.guard
    table.PROCESSOR.patch(
        processor,
        add_request=guard.before(follower.add_offline if is_offline else follower.add_to_stream),
        process_outputs=guard.before(follower.sampled),
    )
    if is_offline:
        table.PROCESSOR.patch(processor, abort_requests=guard.after(follower.sweep))
        table.OFFLINE.patch(engine, step=guard.after(follower.stepped))
    else:
        table.ONLINE.patch(engine, generate=around(follower.generate))


def _end_engine_cores() -> None:
    """They would outlive a front end that `strict` stops, and keep their devices."""
    for child in multiprocessing.active_children():
        if child.name.startswith("EngineCore"):
            child.terminate()


class Follower:
    def __init__(self, recorder: Recorder, processor: Any) -> None:
        self.guard = Guard(recorder, "the hook on outputs", RULES)
        self._recorder, self._processor = recorder, weakref.proxy(processor)
        self._followed: dict[str, Choice] = {}  # by the engine's id
        self._offline: dict[str, Choices] = {}  # by the client's id
        self._tokenizer = backend(processor.tokenizer)
        added = self._tokenizer.get_added_tokens_decoder() if self._tokenizer else {}
        self._added_tokens = {number: token.content for number, token in added.items()}
        if processor.tokenizer is not None and not self._tokenizer:
            reason = "only token ids are compared, since the tokenizer is not from `tokenizers`"
            recorder.not_covered(RULES, reason)

    def sampled(self, engine_core_outputs: Any, *_: Any, **__: Any) -> None:
        if followed := self._followed:
            # The core runs on for a step or two after a stop string or an abort.
            began, unfinished = perf_counter(), self._processor.request_states
            for output in engine_core_outputs:
                if output.request_id in followed and output.request_id in unfinished:
                    followed[output.request_id].sampled(output)
            SAMPLE.credit -= perf_counter() - began

    def generate(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        outputs = call(*args, **kwargs)
        choices: Choices = {}
        if (prompts := prompts_of_route.get()) is not None:
            prompts.append(choices)
        return self._stream(outputs, choices) if self.guard.on and SAMPLE.has_time() else outputs

    async def _stream(self, outputs: Outputs, choices: Choices) -> Outputs:
        try:
            async with contextlib.aclosing(outputs):
                _adding.set(choices)
                try:
                    output = await anext(outputs, None)
                finally:
                    _adding.set(None)
                while output is not None:
                    self.guard(self._sent, choices, output)
                    yield output
                    output = await anext(outputs, None)
        finally:
            self.guard(self._conclude, choices, False)

    def add_to_stream(self, *args: Any, **kwargs: Any) -> None:
        added, index = _arguments(*args, **kwargs)
        # Unless vLLM randomises ids, one may return while a slow client still reads its last use.
        self._followed.pop(added.request_id, None)
        if (choices := _adding.get()) is not None and (choices if index else self._takes()):
            self._follow(choices, added, index)

    def add_offline(self, *args: Any, **kwargs: Any) -> None:
        added, index = _arguments(*args, **kwargs)
        name = added.external_req_id
        if index == 0:
            # The outputs of two requests with one id cannot be told apart.
            self._conclude(self._offline.pop(name, {}), False)
            if not self._processor.external_req_ids.get(name) and self._takes():
                self._offline[name] = {}
        if name in self._offline:
            self._follow(self._offline[name], added, index)

    def stepped(self, outputs: Any) -> None:
        if offline := self._offline:
            for output in outputs:
                if output.request_id in offline:
                    self._sent(offline[output.request_id], output)
                    if output.finished:
                        del offline[output.request_id]
            if not self._processor.request_states:
                self._end_offline([*offline], is_finished=True)  # their last output is lost

    def sweep(self, aborted: Any, *_: Any, **__: Any) -> None:
        """An offline request that is aborted gets no last output."""
        if aborted:
            unfinished = self._processor.external_req_ids
            gone = [name for name in self._offline if not unfinished.get(name)]
            self._end_offline(gone, is_finished=False)

    def _end_offline(self, names: list[str], *, is_finished: bool) -> None:
        for name in names:
            self._conclude(self._offline.pop(name), is_finished)

    def _takes(self) -> bool:
        return SAMPLE.takes(len(self._followed))

    def _follow(self, choices: Choices, added: Any, index: int) -> None:
        began, params = perf_counter(), added.sampling_params
        is_new = added.request_id not in self._processor.request_states  # or it ends an input
        if added.resumable:
            self._recorder.not_covered(RULES, "requests with streaming input")
        elif params and is_new and index < MOST_AT_ONCE:
            mute, decoding = self._processor.tokenizer is None or not params.detokenize, None
            if self._tokenizer and not mute:
                skips = params.skip_special_tokens
                joined = {} if skips or params.spaces_between_special_tokens else self._added_tokens
                prompt = added.prompt_token_ids or ()
                decoding = Decoding(self._tokenizer, prompt, skips=skips, joined=joined)
            choice = Choice(added, index, decoding, mute=mute)
            choices[index] = self._followed[choice.request] = choice
        SAMPLE.credit -= perf_counter() - began

    def _sent(self, choices: Choices, output: Any) -> None:
        began = perf_counter()
        for completion in output.outputs if choices else ():
            if choice := choices.get(completion.index):
                choice.sent(completion)
        SAMPLE.credit -= perf_counter() - began
        if output.finished:
            self._conclude(choices, True)

    def _conclude(self, choices: Choices, is_finished: bool) -> None:
        began = perf_counter()
        for choice in choices.values():
            if not choice.concluded:
                if self._followed.get(choice.request) is choice:
                    del self._followed[choice.request]
                self._recorder.channel.send(PROCESS, choice.conclude(is_finished=is_finished))
        SAMPLE.credit -= perf_counter() - began


def _arguments(
    request: Any,
    prompt: Any = None,
    parent_req: Any = None,
    request_index: int = 0,
    *_: Any,
    **__: Any,
) -> tuple[Any, int]:
    """Of `OutputProcessor.add_request`."""
    return request, request_index

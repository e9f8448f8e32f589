"""Follows the text on, through the two routes that pass it to the client unchanged."""

import contextlib
from collections import defaultdict
from collections.abc import AsyncGenerator
from time import perf_counter
from typing import Any

import msgspec

from infersan.events.output import Served
from infersan.events.process import PROCESS
from infersan.instrument.hooks import Guard
from infersan.instrument.recorder import Recorder
from infersan.instrument.values.text_sample import SAMPLE
from infersan.instrument.vllm import table
from infersan.instrument.vllm.output.requests import RULES, Choices, prompts_of_route
from infersan.patches import Call, around

_STOCK = ("OpenAIServingCompletion", "OpenAIServingChat")  # a subclass may rewrite the text


def install(recorder: Recorder) -> None:
    guard = Guard(recorder, "the hook on responses", RULES)
    for row in (table.COMPLETE, table.CHAT):
        row.on_import(recorder, around(_respond, recorder, guard))


async def _respond(
    recorder: Recorder, guard: Guard, call: Call, /, *args: Any, **kwargs: Any
) -> Any:
    response = guard(_begin, recorder, args, kwargs)
    token = prompts_of_route.set(response.prompts if response else None)
    try:
        result = await call(*args, **kwargs)
    finally:
        prompts_of_route.reset(token)
    if not (response and response.prompts):
        return result
    if isinstance(result, AsyncGenerator):
        return _stream(guard, response, result)
    guard(response.whole, result)
    return result


def _begin(recorder: Recorder, args: Any, kwargs: Any) -> "_Response | None":
    route, request = args[0], args[1] if len(args) > 1 else kwargs["request"]
    is_parsed = getattr(route, "parser_cls", None) or getattr(request, "tools", None)
    if type(route).__name__ not in _STOCK or is_parsed or request.echo or request.use_beam_search:
        return None
    return _Response(recorder, request.n or 1) if SAMPLE.has_time() else None


async def _stream(
    guard: Guard, response: "_Response", frames: AsyncGenerator[str, None]
) -> AsyncGenerator[str, None]:
    try:
        async with contextlib.aclosing(frames):
            async for frame in frames:
                guard(response.frame, frame)
                yield frame
    finally:
        guard(response.conclude)


class _Response:
    def __init__(self, recorder: Recorder, choices_each: int) -> None:
        self.prompts: list[Choices] = []
        self._recorder, self._choices_each = recorder, choices_each
        self._texts: defaultdict[int, list[str]] = defaultdict(list)  # by the response's index
        self._is_whole = self._has_failed = False

    def whole(self, response: Any) -> None:
        for choice in getattr(response, "choices", ()):  # an error has none
            text = choice.message.content if hasattr(choice, "message") else choice.text
            self._texts[choice.index].append(text or "")
            self._is_whole = True
        self.conclude()

    def frame(self, events: str) -> None:
        """Given server-sent events."""
        began = perf_counter()
        for line in events.split("\n") if any(self.prompts) else ():
            if line == "data: [DONE]":
                self._is_whole = not self._has_failed
            elif line.startswith("data: "):
                self._chunk(line.removeprefix("data: "))
        SAMPLE.credit -= perf_counter() - began

    def _chunk(self, data: str) -> None:
        try:
            chunk = msgspec.json.decode(data)
        except ValueError:  # no client can read it either, so its text is missing
            return
        self._has_failed |= "error" in chunk
        for choice in chunk.get("choices", ()):
            text = choice["delta"].get("content") if "delta" in choice else choice.get("text")
            self._texts[choice["index"]].append(text or "")

    def conclude(self) -> None:
        began = perf_counter()
        for number, choices in enumerate(self.prompts):
            for index, choice in choices.items():
                if answer := choice.concluded:
                    text = "".join(self._texts[number * self._choices_each + index])
                    served = Served(answer.name, index, answer.text, text, self._is_whole)
                    served.marks = answer.marks
                    self._recorder.channel.send(PROCESS, served)
        SAMPLE.credit -= perf_counter() - began

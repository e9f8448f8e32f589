"""Defects between the engine core's output and the client."""

from collections.abc import Callable
from typing import Any

from lab.faults import named, patch, strikes

_PROCESSOR = "vllm.v1.engine.output_processor"
_CHAT = "vllm.entrypoints.openai.chat_completion.serving:OpenAIServingChat"
_COMPLETIONS = "vllm.entrypoints.openai.completion.serving:OpenAIServingCompletion"
_DETOKENIZER = "vllm.v1.engine.detokenizer:BaseIncrementalDetokenizer"


def delta_sliced_twice(struck: Callable[[], None] = lambda: None) -> None:
    """Text that is already a delta is cut again by the length sent so far."""

    @patch(f"{_DETOKENIZER}.get_next_output_text")
    def _(get: Any, detokenizer: Any, args: Any, kwargs: Any) -> str:
        text, sent = get(*args, **kwargs), getattr(detokenizer, "length_sent", 0)
        if args[1] and sent and named([detokenizer.request_id]) and strikes("delta_sliced_twice"):
            struck()
            text = text[sent:]
        detokenizer.length_sent = sent + len(text)
        return text


def foreign_text() -> None:
    """A request's third token gets the text that was last decoded for another request."""
    last = [""]

    @patch("vllm.v1.engine.detokenizer:FastIncrementalDetokenizer.decode_next")
    def _(decode: Any, detokenizer: Any, args: Any, kwargs: Any) -> str:
        text = decode(*args, **kwargs)
        if not named([detokenizer.request_id]):
            last[0] = text
        elif detokenizer.num_output_tokens() == 3 and text != last[0] and strikes("foreign_text"):
            return last[0]
        return text


def changed_token() -> None:
    """A request's third token changes before it is decoded, so its text and its ids agree."""

    @patch(f"{_DETOKENIZER}.update")
    def _(update: Any, detokenizer: Any, args: Any, kwargs: Any) -> Any:
        is_due = args[0] and detokenizer.num_output_tokens() == 2
        if is_due and named([detokenizer.request_id]) and strikes("changed_token"):
            args[0][0] ^= 1
        return update(*args, **kwargs)


def lost_output() -> None:
    """A request's third output is never handed over."""

    @patch(f"{_PROCESSOR}:RequestState.make_request_output")
    def _(make: Any, state: Any, args: Any, kwargs: Any) -> Any:
        output = make(*args, **kwargs)
        is_due = named([state.request_id]) and state.detokenizer.num_output_tokens() == 3
        return None if is_due and strikes("lost_output") else output


def merged_backwards() -> None:
    """When a client is slow, the text of a later delta is put before that of an earlier one."""

    @patch("vllm.outputs:RequestOutput.add")
    def _(add: Any, output: Any, args: Any, kwargs: Any) -> None:
        earlier, later = output.outputs[0].text, args[0].outputs[0].text
        add(*args, **kwargs)
        is_visible = earlier + later != later + earlier
        if is_visible and named([output.request_id]) and strikes("merged_backwards"):
            output.outputs[0].text = later + earlier


def repeated_frame() -> None:
    """The chat route sends the fourth event of a stream twice."""

    @patch(f"{_CHAT}.chat_completion_stream_generator")
    async def _(stream: Any, route: Any, args: Any, kwargs: Any) -> Any:
        number = 0
        async for frame in stream(*args, **kwargs):
            number += 1
            if number == 4 and named([args[2]]) and strikes("repeated_frame"):
                yield frame
            yield frame


def swapped_choices() -> None:
    """A response that is not streamed has each of two prompts' texts in the other's place."""

    @patch(f"{_COMPLETIONS}.request_output_to_completion_response")
    def _(respond: Any, route: Any, args: Any, kwargs: Any) -> Any:
        response = respond(*args, **kwargs)
        if len(response.choices) == 2 and named([response.id]) and strikes("swapped_choices"):
            first, second = response.choices
            first.text, second.text = second.text, first.text
        return response

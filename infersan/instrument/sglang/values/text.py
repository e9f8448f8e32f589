"""Follows a sample of requests from the tokenizer manager's input to its caller."""

import contextlib
import weakref
from collections.abc import AsyncGenerator
from time import perf_counter
from typing import Any

from infersan.events.process import PROCESS
from infersan.instrument.hooks import Guard
from infersan.instrument.recorder import Recorder
from infersan.instrument.sglang import options, table
from infersan.instrument.sglang.values.choices import Choice, Detokenizing
from infersan.instrument.values.decoding import backend
from infersan.instrument.values.text_sample import SAMPLE
from infersan.patches import Call, around

RULES = ["output.text"]
_CLEANS_BPE = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
Outputs = AsyncGenerator[Any, None]


def install(recorder: Recorder) -> None:
    guard = Guard(recorder, "the hook on outputs", RULES)

    def attach(_: Any, manager: Any, *args: Any, **kwargs: Any) -> None:
        if manager.is_generation:
            Follower(recorder, manager, guard)

    if RULES[0] not in recorder.settings.skip:
        table.FRONT_END.on_import(recorder, guard.after(attach))


class Follower:
    def __init__(self, recorder: Recorder, manager: Any, guard: Guard) -> None:
        recorder.open("front end").expect(RULES)
        self._recorder, self._manager, self._guard = recorder, weakref.proxy(manager), guard
        self._followed: weakref.WeakSet[Choice] = weakref.WeakSet()  # each lives in its `ReqState`
        tokenizer = manager.tokenizer
        plain = backend(tokenizer) if _adds_nothing(tokenizer) else None
        if tokenizer is not None and not plain:
            reason = "only token ids are compared, since the text is not that of `tokenizers`"
            recorder.not_covered(RULES, reason)
        has_tools = bool(options.read("serving.tool_call_parser"))
        size = len(tokenizer) if plain else 0
        self._how = Detokenizing(plain, size, manager.incremental_streaming_output, has_tools)
        table.ANSWERS.patch(
            manager,
            _send_one_request=guard.before(self._sending),
            _send_batch_request=guard.before(self._sending_all),
            _handle_batch_output=guard.before(self._sampled),
            _stream_one_response=around(self._on_stream),
        )

    def _sending_all(self, tokenized_objs: Any, *_: Any, **__: Any) -> None:
        for each in tokenized_objs:
            self._sending(each)

    def _sending(self, tokenized_obj: Any, *_: Any, **__: Any) -> None:
        began, state = perf_counter(), self._manager.rid_to_state.get(tokenized_obj.rid)
        if not (state and hasattr(tokenized_obj, "stream") and SAMPLE.takes(len(self._followed))):
            return
        if tokenized_obj.session_params or (tokenized_obj.sampling_params.beam_width or 1) > 1:
            self._recorder.not_covered(RULES, "requests with a session or beam search")
        else:
            state._infersan = Choice(tokenized_obj, self._how)
            self._followed.add(state._infersan)
        SAMPLE.credit -= perf_counter() - began

    def _sampled(self, recv_obj: Any, *_: Any, **__: Any) -> None:
        if not (self._followed and hasattr(recv_obj, "output_ids_flat")):
            return
        began, states, stats = perf_counter(), self._manager.rid_to_state, recv_obj.request_stats
        for row, name in enumerate(recv_obj.rids):
            choice = getattr(state := states.get(name), "_infersan", None)
            # A first row has stats. Any other is a late one, of an earlier request with this id.
            if choice and (state.request_stats is not None or (stats and stats[row] is not None)):
                start, end = recv_obj.output_ids_offsets[row : row + 2]
                text = recv_obj.output_strs[row] if hasattr(recv_obj, "output_strs") else ""
                tokens = recv_obj.output_ids_flat[start:end]
                choice.sampled(tokens, text, recv_obj.finished_reasons[row])
        SAMPLE.credit -= perf_counter() - began

    def _on_stream(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        outputs, choice = call(*args, **kwargs), getattr(kwargs.get("state"), "_infersan", None)
        return self._stream(outputs, choice) if choice and self._guard.on else outputs

    async def _stream(self, outputs: Outputs, choice: Choice) -> Outputs:
        try:
            async with contextlib.aclosing(outputs):
                async for output in outputs:
                    self._guard(self._sent, choice, output)
                    yield output
        finally:
            self._guard(self._conclude, choice)

    def _sent(self, choice: Choice, output: Any) -> None:
        began = perf_counter()
        choice.sent(output)
        SAMPLE.credit -= perf_counter() - began
        if output["meta_info"].get("finish_reason"):  # its caller need not ask for more
            self._conclude(choice)

    def _conclude(self, choice: Choice) -> None:
        if not choice.concluded:
            began = perf_counter()
            self._followed.discard(choice)
            self._recorder.channel.send(PROCESS, choice.conclude(is_finished=False))
            SAMPLE.credit -= perf_counter() - began


def _adds_nothing(tokenizer: Any) -> bool:
    """SGLang decodes through transformers, whose tokenizers may edit the text."""
    from transformers import PreTrainedTokenizerFast as Fast

    names = "decode", "_decode", "batch_decode"
    is_stock = all(getattr(type(tokenizer), name, None) is getattr(Fast, name) for name in names)
    if not (is_stock and tokenizer.clean_up_tokenization_spaces):
        return is_stock
    is_bpe = type(tokenizer.backend_tokenizer.model).__name__ == "BPE"
    return is_bpe and not getattr(tokenizer, _CLEANS_BPE, True)

"""vLLM's own front end under seeded random tokens, with no model behind it."""

import asyncio
import contextlib
import random
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from vllm.sampling_params import RequestOutputKind, SamplingParams
from vllm.v1.engine import EngineCoreOutput, EngineCoreRequest, FinishReason
from vllm.v1.engine.output_processor import OutputProcessor, RequestOutputCollector
from vllm.v1.engine.parallel_sampling import ParentRequest

from infersan import plugin
from infersan.instrument.values import text_sample
from infersan.instrument.vllm.output import requests

_PROSE = (
    "Él said: “naïve café” , isn't it ? 你好世界 🙂🙂 \ufffd ሰላም ዓለም\n\n  def f(x):\treturn x ."
)
_ENDS = [FinishReason.STOP, FinishReason.LENGTH]
_SPECIAL = ["<s>", "</s>", "<|tool|>"]


def built(family: str) -> Any:
    """A small tokenizer with the decoder of Llama 2 and Gemma, or of GPT-2 and Qwen."""
    if family == "byte-fallback":
        pieces = [*(f"<0x{n:02X}>" for n in range(256)), "▁", "▁▁", "▁\ufffd", *"abcdefinrst,."]
        pieces += [f"▁{letter}" for letter in "adirst"]
        model = models.BPE({piece: n for n, piece in enumerate(pieces)}, [], byte_fallback=True)
        tokenizer = Tokenizer(model)
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
        steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
        tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    else:
        letters = sorted(pre_tokenizers.ByteLevel.alphabet())
        pieces = [*letters, *(a + b for a in letters[::16] for b in letters[::16])]
        tokenizer = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, []))
        tokenizer.pre_tokenizer, tokenizer.decoder = (
            pre_tokenizers.ByteLevel(),
            decoders.ByteLevel(),
        )
    tokenizer.add_special_tokens(_SPECIAL)
    tokenizer.add_tokens(["<think>", "▁▁▁"])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)


class FrontEnd:
    """Stands where `AsyncLLM` does, and plays the engine core's part itself."""

    model_config = SimpleNamespace(runner_type="generate")

    def __init__(self, tokenizer: Any, rng: random.Random) -> None:
        quiet = "log_stats" if "log_stats" in OutputProcessor.__init__.__code__.co_varnames else ""
        self.output_processor = OutputProcessor(tokenizer, **{quiet or "collect_stats": False})
        self._rng = rng

    async def generate(
        self, name: str, prompt: list[int], params: SamplingParams, answers: Sequence[list[int]]
    ) -> Any:
        rng, processor = self._rng, self.output_processor
        queue = RequestOutputCollector(params.output_kind, name)
        parent = ParentRequest(_request(name, name, prompt, params)) if params.n > 1 else None
        left = {}
        for index, answer in enumerate(answers):
            own, its = parent.get_child_info(index) if parent else (name, params)
            processor.add_request(_request(own, name, prompt, its), None, parent, index, queue)
            left[own] = answer
        try:
            while True:
                outputs = []
                for own, answer in left.items():
                    size = rng.choice([1, 1, 1, 2, 5])
                    tokens, left[own] = answer[:size], answer[size:]
                    end = None if left[own] else rng.choice(_ENDS)
                    outputs += [EngineCoreOutput(own, tokens, finish_reason=end)] * bool(tokens)
                processor.process_outputs(outputs)
                if rng.random() < 0.002:
                    processor.abort_requests([name], False)
                if rng.random() < 0.7 and (output := queue.get_nowait()):  # or they are merged
                    yield output
                    if output.finished:
                        return
        finally:
            processor.abort_requests([name], False)


def _request(own: str, name: str, prompt: list[int], params: SamplingParams) -> EngineCoreRequest:
    absent = ("mm_features", "pooling_params", "lora_request", "cache_salt", "data_parallel_rank")
    return EngineCoreRequest(
        request_id=own,
        external_req_id=name,
        prompt_token_ids=prompt,
        sampling_params=params,
        arrival_time=0,
        **dict.fromkeys(absent),
    )


def _tokens(tokenizer: Any, rng: random.Random, length: int) -> list[int]:
    """Prose that is cut anywhere, added tokens, and any ids, some beyond the vocabulary."""
    prose = tokenizer.encode(_PROSE, add_special_tokens=False)
    added, noise = sorted(tokenizer.get_added_vocab().values()), rng.choice([0, 0.2, 0.9])
    tokens: list[int] = []
    while len(tokens) < length:
        if rng.random() < noise:
            tokens += [rng.randrange(len(tokenizer) + 3) for _ in range(rng.choice([1, 2, 20]))]
        elif rng.random() < 0.2:
            tokens += rng.choices(added, k=rng.choice([1, 1, 2, 3, 80]))
        else:
            start = rng.randrange(len(prose)) if noise else 0
            tokens += prose[start : rng.randint(start, len(prose)) if noise else None]
    return tokens[:length]


def play(tokenizer: Any, seed: int, count: int) -> int:
    """Runs random requests, every one checked. Returns how many choices they had."""
    plugin.register()
    text_sample.SHARE, rng = 1e6, random.Random(seed)
    engine = FrontEnd(tokenizer, rng)
    requests.attach(plugin._attached["vllm"], engine)

    async def ask(name: str) -> int:
        lengths = [rng.choice([1, 3, 20, 90, 200]) for _ in range(rng.choice([1, 1, 1, 3]))]
        answers = [_tokens(tokenizer, rng, length) for length in lengths]
        text, detokenize = tokenizer.decode(answers[0]), rng.random() < 0.95
        cuts = [rng.randrange(len(text) + 1) for _ in range(rng.choice([0, 0, 1, 3]) * detokenize)]
        params = SamplingParams(
            n=len(answers),
            max_tokens=200,
            min_tokens=rng.choice([0, 0, 10]),
            detokenize=detokenize,
            stop=[text[cut : cut + rng.randint(1, 9)] or "never" for cut in cuts],
            include_stop_str_in_output=rng.random() < 0.3,
            skip_special_tokens=rng.random() < 0.5,
            spaces_between_special_tokens=rng.random() < 0.5,
            output_kind=rng.choice([*RequestOutputKind]),
        )
        engine.output_processor.stream_interval = rng.choice([1, 1, 4])
        prompt = _tokens(tokenizer, rng, rng.choice([1, 5, 30, 100]))
        async with contextlib.aclosing(engine.generate(name, prompt, params, answers)) as outputs:
            async for _ in outputs:
                if rng.random() < 0.002:
                    break
        return len(answers)

    async def ask_all() -> int:
        return sum([await ask(f"r{number}") for number in range(count)])

    return asyncio.run(ask_all())

"""A request's settings as its summary in the trace has them: with no text, token id or secret."""

from typing import Any

from infersan.ids import shorten

# By vLLM's names and SGLang's, each with the values that change nothing.
_NUMBERS = {
    "temperature": (),
    "top_p": (1,),
    "top_k": (0, -1, 1 << 30),
    "min_p": (0,),
    "repetition_penalty": (1,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "min_tokens": (0,),
    "min_new_tokens": (0,),
    "max_tokens": (),
    "max_new_tokens": (),
    "logprobs": (),
    "prompt_logprobs": (),
}
_USED = (
    *("ignore_eos", "logit_bias", "allowed_token_ids", "bad_words"),
    *("structured_outputs", "json_schema", "regex", "ebnf"),
)
_LARGEST = 2**53  # a client may ask for any number, and MessagePack has 64 bits


def summary(params: Any, adapter: str | None, salt: object) -> dict[str, float | bool | str]:
    found: dict[str, float | bool | str] = {}
    for name, usual in _NUMBERS.items():
        if isinstance(value := getattr(params, name, None), int | float) and value not in usual:
            found[name] = float(min(max(value, -_LARGEST), _LARGEST))
    found |= {name: True for name in _USED if getattr(params, name, None)}
    if getattr(params, "seed", getattr(params, "sampling_seed", None)) is not None:
        found["seed"] = True
    if adapter:
        found["adapter"] = shorten(adapter)
    return found | ({"cache_salt": True} if salt else {})

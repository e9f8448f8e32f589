"""Traffic whose text has stop strings, special tokens and partial characters."""

import contextlib
import random
import string
from pathlib import Path

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from lab.models import VOCABULARY, prompt
from lab.sglang.server import Server

_SPECIAL = ["</s>", "<s>", "<|tool|>"]
_WORDS = [a + b for a in " abcde" for b in string.ascii_lowercase]


def tokenizer(folder: Path, family: str) -> str:
    """Of the tiny models' size, with the decoder of Llama 2 and Gemma or of GPT-2 and Qwen. A few
    of the model's tokens lie beyond it. Returns the flag that serves it."""
    if family == "byte-fallback":
        rare = [f"<0x{n:02X}>" for n in "é你".encode()]
        texts = [*_WORDS, *string.printable[:70], "  ", "你", "好"]
        pieces = [*rare, *(text.replace(" ", "▁") for text in [" ", *texts])]
        steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
        decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    else:
        spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
        texts = ["é你🙂", "你", "好", " ", "\n", " .", *_WORDS, *string.printable[:66]]
        whole = [spell(text)[0][0] for text in texts]
        pieces, decoder = [*whole[0], *whole], decoders.ByteLevel()
    pieces = [*dict.fromkeys([*_SPECIAL, *pieces])][: VOCABULARY - 4]
    made = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, []))
    made.decoder = decoder
    made.add_special_tokens(_SPECIAL)
    whole = transformers.PreTrainedTokenizerFast(tokenizer_object=made, eos_token=_SPECIAL[0])
    whole.save_pretrained(folder)
    return f"--tokenizer-path={folder}"


def crowd(server: Server, seed: int, size: int = 16) -> None:
    draw = random.Random(seed)
    with contextlib.ExitStack() as stack:
        sent = []
        for n in range(size):
            stops = ["".join(draw.choices("abcde ", k=draw.randint(1, 3))) for _ in range(2)]
            sampling = {
                "temperature": 2,
                "ignore_eos": draw.random() < 0.3,
                "skip_special_tokens": draw.random() < 0.5,
                "no_stop_trim": draw.random() < 0.3,
                "n": draw.choice([1, 1, 1, 2]),
                "min_new_tokens": draw.choice([0, 0, 8]),
                "logit_bias": {str(token): draw.choice([0, 4]) for token in range(1, 14)},
                **draw.choice([{}, {"stop": stops}, {"stop_regex": "[0-4]."}]),
                "stop_token_ids": draw.sample(range(VOCABULARY), 2),
            }
            how = {"sampling_params": sampling, "stream": draw.random() < 0.6}
            tokens, length = prompt(seed + n, draw.choice([1, 3, 20])), draw.choice([8, 70, 110])
            sent.append(stack.enter_context(server.sent(f"{seed}-{n}-", tokens, length, **how)))
            if draw.random() < 0.15:
                server.abort(f"{seed}-{draw.randrange(n + 1)}-")
        for connection in sent:
            connection.getresponse().read()

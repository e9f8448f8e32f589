"""Token strings are turned back into ids, for the two families of real tokenizers."""

import pytest
import transformers
from tokenizers import ByteLevelBPETokenizer, Tokenizer, decoders, models

from infersan.probe.model import Answer, Token
from infersan.verify.tokens import Vocabulary

PIECES = ["a", "▁a", "the", "▁the", "▁cat", ".", "<0x2E>", "<0x0A>", "<0xC3>", "<0xA9>"]


def wrapped(tokenizer):
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)
    return Vocabulary(fast, len(fast))


@pytest.fixture
def sentencepiece():
    tokenizer = Tokenizer(models.BPE({p: n for n, p in enumerate(PIECES)}, [], byte_fallback=True))
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return wrapped(tokenizer)


def answer(names, text):
    return Answer(text, tokens=[Token(name, -1.0, {}) for name in names])


@pytest.mark.parametrize(
    "names",
    [
        ["▁the", "the", "▁cat", ".", "<0x0A>"],
        [" the", "the", " cat", ".", "\n"],
        ["the", "the", "cat", ".", "\n"],
    ],
)
def test_each_way_of_naming_a_piece_gives_its_id(sentencepiece, names):
    assert sentencepiece.decoded(answer(names, " thethe cat.\n"), [0], False) == [3, 2, 4, 5, 7]


def test_a_chats_first_token_is_not_guessed_from_text_that_may_be_stripped(sentencepiece):
    assert sentencepiece.decoded(answer(["the", "cat"], "the cat"), [0], True) == []


@pytest.mark.parametrize("halves", [["\ufffd", "\ufffd"], ["", "é"]])
def test_an_answer_is_followed_up_to_a_part_of_a_character(halves):
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator(["the cat sat"] * 3, show_progress=False)
    vocabulary = wrapped(Tokenizer.from_str(trained.to_str()))
    said = answer([" cat", " sat", *halves, " cat"], " cat saté cat")
    assert vocabulary.decoded(said, vocabulary.encode("the"), False) == vocabulary.encode(
        " cat sat"
    )

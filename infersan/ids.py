"""Bounds the strings whose length a client chooses: request ids, salts and adapter names."""

import hashlib
from collections.abc import Iterable

LONGEST = 256  # what proxies and engines make of a UUID stays whole
_HEAD, _DIGITS = 64, 16


def shorten(text: str) -> str:
    """A long text becomes its head and a digest of the whole. The viewer's search does the same."""
    if len(text) <= LONGEST:
        return text
    digest = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
    return f"{text[:_HEAD]}...{digest[:_DIGITS]}"


def encodable(name: str) -> str:
    """A client's id may hold a lone surrogate, which a record cannot."""
    return name if name.isascii() else name.encode(errors="backslashreplace").decode()


def shorten_in(text: str, names: Iterable[str]) -> str:
    for name in names if len(text) > LONGEST else ():
        if len(name) > LONGEST and name in text:
            text = text.replace(name, shorten(name))
    return text


def restorer(whole: Iterable[str]) -> dict[str, str]:
    """Each of these, by its short form."""
    return {shorten(text): text for text in whole}

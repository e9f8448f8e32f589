"""The input and the output of the commands that turn traces into a file."""

import contextlib
import gzip
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, cast

from infersan import settings
from infersan.errors import UsageError
from infersan.trace.format import MAGIC, SUFFIX
from infersan.trace.reader import Run, read

STANDARD_OUTPUT = "-", "/dev/stdout"


def read_all(paths: list[str]) -> list[Run]:
    """The runs under all of `paths`, or else under INFERSAN_DIR, oldest first. May be empty."""
    if "" in paths:
        raise UsageError("a PATH is empty")
    return read(*map(os.path.expanduser, paths)) if paths else read(settings.directory())


@contextlib.contextmanager
def writing(path: str) -> Iterator[BinaryIO]:
    """A file that appears whole or not at all, with mode 0600, and never in place of a trace.

    `-` is standard output, and a name that ends in `.gz` is compressed. Raises UsageError.
    """
    try:
        with _opened(path) as file:
            if path.lower().endswith(".gz"):
                with gzip.GzipFile("", "wb", compresslevel=4, fileobj=file) as packed:
                    yield cast(BinaryIO, packed)
            else:
                yield file
    except BrokenPipeError:  # as with `| head`: the reader has what it wanted
        pass
    except OSError as error:
        name = "the output" if path == "-" else path
        raise UsageError(f"cannot write {name}: {error.strerror or error}") from None


def _opened(path: str) -> contextlib.AbstractContextManager[BinaryIO]:
    if path in STANDARD_OUTPUT:
        return _standard_output()
    if not path:
        raise UsageError("the output's name is empty")
    named = Path(os.path.expanduser(path))
    if path.endswith(os.sep) or named.is_dir():
        raise UsageError(f"cannot write {path}: it is a folder; name a file in it")
    if named.exists() and not named.is_file():  # renaming would replace the pipe or the device
        return named.open("wb")
    target = Path(os.path.realpath(named))
    if SUFFIX in (named.suffix, target.suffix):
        raise UsageError(f"will not write {path}: names that end in {SUFFIX} are for traces")
    if target.exists():
        with target.open("rb") as file:
            if file.read(len(MAGIC)) == MAGIC:
                raise UsageError(f"will not overwrite {path}: it is a trace")
    if not target.parent.is_dir():
        raise UsageError(f"cannot write {path}: there is no folder {target.parent}")
    return replacing(target)


@contextlib.contextmanager
def _standard_output() -> Iterator[BinaryIO]:
    yield sys.stdout.buffer
    sys.stdout.buffer.flush()


@contextlib.contextmanager
def replacing(target: Path, mode: int = 0o600) -> Iterator[BinaryIO]:
    """The file appears whole or not at all. The umask applies to `mode`."""
    partial = target.with_name(f".infersan-{os.urandom(8).hex()}.partial")
    try:
        with open(partial, "xb", opener=lambda path, flags: os.open(path, flags, mode)) as file:
            yield file
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)

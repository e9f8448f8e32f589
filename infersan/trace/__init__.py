"""The flight recorder: a file and an archive a process. docs/trace-format.md has the bytes."""

from infersan.trace.writer import BaseWriter, NullWriter, Writer

__all__ = ["BaseWriter", "NullWriter", "Writer"]

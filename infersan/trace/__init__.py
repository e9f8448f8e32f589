"""The flight recorder: a file and an archive a process. docs/traces.md has the bytes."""

from infersan.trace.writer import BaseWriter, NullWriter, Writer

__all__ = ["BaseWriter", "NullWriter", "Writer"]

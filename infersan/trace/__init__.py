"""The flight recorder: one mmap file a process. docs/trace-format.md describes the bytes."""

from infersan.trace.writer import BaseWriter, NullWriter, Writer

__all__ = ["BaseWriter", "NullWriter", "Writer"]

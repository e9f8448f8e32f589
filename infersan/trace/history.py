"""One process's records, with the request ids that its steps know only by number."""

from collections.abc import Iterator

from infersan.records import Admitted, Decodes, Record, Step
from infersan.trace.process import Process


class History(dict[tuple[int, int], str | None]):
    """Request ids by engine and sequence; None if the trace has lost the name."""

    def __init__(self, process: Process, *, recent: bool) -> None:
        self._process, self._recent = process, recent
        self._late: dict[tuple[int, int], str] | None = None

    def records(self) -> Iterator[Record]:
        """With each step as a `Step`. Only the names that the last one needs are held."""
        for record in self._process.records(recent=self._recent):
            if isinstance(record, Admitted):
                self[record.engine, record.sequence] = record.request
            yield from record.steps() if isinstance(record, Decodes) else (record,)
            if isinstance(record, Step):
                for sequence in record.released:
                    self.pop((record.engine, sequence), None)

    def __missing__(self, key: tuple[int, int]) -> str | None:
        if self._late is None:
            self._late = self._late_names()
        return self._late.get(key)

    def _late_names(self) -> dict[tuple[int, int], str]:
        """Where older steps are gone, a long sequence's name comes after its first rows."""
        late, named, unnamed = {}, set[tuple[int, int]](), set[tuple[int, int]]()
        for record in self._process.records(recent=self._recent):
            if isinstance(record, Admitted):
                named.add(key := (record.engine, record.sequence))
                if key in unnamed:
                    late[key] = record.request
            elif isinstance(record, Step | Decodes):
                unnamed |= {(record.engine, sequence) for sequence in record.sequences} - named
                if isinstance(record, Step):
                    named -= {(record.engine, sequence) for sequence in record.released}
        return late

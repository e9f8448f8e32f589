"""graph.batch: a replayed graph was captured for this class of batch, and reads its buffers."""

from collections.abc import Mapping

from infersan.events import Finding
from infersan.events.graphs import Replay
from infersan.invariants.rule import Handler, Rule, quoted


class GraphBatch(Rule):
    """A fresh row of the right length is sound where no layer tells a prefill from a decode."""

    name = "graph.batch"

    def handlers(self) -> Mapping[type, Handler]:
        return {Replay: self.on_replay}

    def on_replay(self, replay: Replay) -> list[Finding]:
        self.count(1)
        key, counts, fix = replay.key, replay.counts, ""
        if counts.count(key.longest) != len(counts) if key.uniform else max(counts) > key.longest:
            actual = f"rows of {min(counts)} to {max(counts)} tokens"
        elif len(counts) > key.rows or (
            not key.uniform and (replay.tokens or sum(counts)) > key.tokens
        ):
            actual = f"{len(counts)} rows with {replay.tokens or sum(counts)} tokens"
        elif replay.adapters > key.adapters:
            actual = f"{replay.adapters} adapters"
        elif replay.prefills:
            actual, fix = f"{replay.prefills} rows that are prefills", "phase-dispatch"
        elif replay.stale:
            actual = f"metadata in other buffers than the graph reads: {quoted(replay.stale)}"
        else:
            return []
        finding = Finding(
            self.name,
            list(replay.requests),
            f"a graph captured for {key.describe()} is replayed on {actual}",
            expected=f"a batch of at most {key.describe()}, prepared in the graph's buffers",
            actual=actual,
            fix=fix,
        )
        return [finding]


RULE = GraphBatch

from infersan.events import Finding
from infersan.events.graphs import Replay
from infersan.invariants.rule import Rule, Runbook, quoted


class GraphBatch(Rule):
    """A fresh row of the right length is sound where no layer tells a prefill from a decode."""

    name = "graph.batch"
    holds_when = "A replayed graph was captured for this class of batch, with its buffers refreshed"
    order = 180
    graphs_off = "for the retry"
    runbook = Runbook(
        means="A CUDA graph was replayed for a batch that it was not captured for, or read "
        "buffers that the step did not fill. That step's tokens are suspect.",
        now="Run with `INFERSAN=contain`, which recomputes without the graph. `--enforce-eager` "
        "avoids all graphs, and is slower.",
        cause="Expected and actual give the captured batch and the real one. Under speculation "
        "with k drafts, look for a prompt or a chunk of exactly 1 + k tokens.",
    )

    def on_replay(self, replay: Replay) -> list[Finding]:
        self.count(1)
        key, counts, symptom = replay.key, replay.counts, ""
        if counts.count(key.longest) != len(counts) if key.uniform else max(counts) > key.longest:
            actual = f"rows of {min(counts)} to {max(counts)} tokens"
        elif len(counts) > key.rows or (
            not key.uniform and (replay.tokens or sum(counts)) > key.tokens
        ):
            actual = f"{len(counts)} rows with {replay.tokens or sum(counts)} tokens"
        elif replay.adapters > key.adapters:
            actual = f"{replay.adapters} adapters"
        elif replay.prefills:
            actual = f"{replay.prefills} rows that are prefills"
            symptom = "a prefill in a decode graph"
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
            symptom=symptom,
        )
        return [finding]

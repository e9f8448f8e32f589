"""The per-layer gate of `transfer.order`: a buffer is read only after the wait for its layer.

This is about order alone, so it holds or fails whether or not the load won the race.
"""

from collections.abc import Mapping

from infersan.events import Finding
from infersan.events.layers import LayerStep, LayerWait
from infersan.invariants.rule import quoted


def judge(step: LayerStep) -> list[Finding]:
    waited: set[str] = set()
    early: dict[str, str] = {}
    for access in step.accesses:
        if isinstance(access, LayerWait):
            waited.add(access.layer)
        elif access.buffer in step.gates and waited.isdisjoint(step.gates[access.buffer]):
            early.setdefault(access.buffer, access.by)
    # Where the model ran every layer, this needs no sight of the read.
    read = step.gates if step.reads_all else early
    never = [buffer for buffer in read if waited.isdisjoint(step.gates[buffer])]
    return [_finding(step, early, never)] if early or never else []


def _finding(step: LayerStep, early: Mapping[str, str], never: list[str]) -> Finding:
    buffers = list(dict.fromkeys([*early, *never]))
    first = buffers[0]
    details = [f'"{first}" was read by {early[first]}'] if early else []
    if late := [buffer for buffer in early if buffer not in never]:
        details.append(f"the wait came after the read for {quoted(late)}")
    if never:
        details.append(f"the step never waited for {quoted(never)}")
    if step.full_graph:
        details.append("the step replayed a full CUDA graph, which skips the waits")
    return Finding(
        "transfer.order",
        [load.request for load in step.loads],
        f'"{first}" is read without waiting for {step.connector} to load its layer',
        expected=f"a wait before the first read of each of {len(step.gates)} loaded buffers",
        actual=f"no such wait for {len(buffers)} of them",
        details=details,
        symptom="a layer read before its layer-wise load",
        spoiled=sorted({block for load in step.loads for table in load.blocks for block in table}),
    )

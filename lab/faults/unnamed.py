"""Defects that strike by the engine's state, whatever a request is called, for `infersan probe`.

`install` puts them all in. Only the one named in the file `LAB_FAULT_SWITCH` is active, so that
one server can show each in turn. A strike is noted in the file of that name with `.fired` added.
"""

import os
from pathlib import Path
from typing import Any

from lab.engines.versions import VLLM
from lab.faults import patch
from lab.faults.scheduler import HASHING, SCHEDULER
from lab.faults.worker import V1, V2, Rows

DEAD = {"zero_logits": 0.0, "nan_logits": float("nan")}
NAMES = ("foreign_block", "colliding_hashes", "stale_position", "crossed_outputs", *DEAD)
_CROWD = 4
_INTO_ANSWER = 4  # tokens


def install() -> None:
    switch = Path(os.environ["LAB_FAULT_SWITCH"])

    def strikes(name: str) -> bool:
        if switch.read_text() != name:
            return False
        switch.with_suffix(".fired").write_text(name)
        return True

    @patch(f"{HASHING}:hash_block_tokens")
    def _(hash_block: Any, _: Any, args: Any, kwargs: Any) -> Any:
        """Only the first token of each block is hashed."""
        function, parent, tokens, *rest = args
        kept = tokens[:1] if strikes("colliding_hashes") else tokens
        return hash_block(function, parent, kept, *rest, **kwargs)

    @patch(f"{SCHEDULER}.update_from_output")
    def _(update: Any, scheduler: Any, args: Any, kwargs: Any) -> Any:
        """In a crowd, two requests get each other's token, with its logprobs."""
        output = args[1]
        known = [scheduler.requests.get(name) for name in output.req_ids]
        decoding = [each for each in known if each and each.num_output_tokens]
        due = len(decoding) >= _CROWD and decoding[0].num_output_tokens == _INTO_ANSWER
        if due and strikes("crossed_outputs"):
            a, b = decoding[0].request_id, decoding[-1].request_id
            output.req_ids = [{a: b, b: a}.get(name, name) for name in output.req_ids]
            if hasattr(output, "req_id_to_index"):  # 0.35 has only the list
                output.req_id_to_index = {name: row for row, name in enumerate(output.req_ids)}
        return update(*args, **kwargs)

    @patch("vllm.model_executor.layers.logits_processor:LogitsProcessor.forward")
    def _(forward: Any, _: Any, args: Any, kwargs: Any) -> Any:
        """As after weights that never loaded, or an overflow."""
        logits = forward(*args, **kwargs)
        for name, value in DEAD.items():
            if logits is not None and strikes(name):
                logits.fill_(value)
        return logits

    def in_runner(update: Any, runner: Any, args: Any, kwargs: Any) -> Any:
        result = update(*args, **kwargs)
        cached, rows = args[0].scheduled_cached_reqs, Rows(runner)
        states = zip(
            cached.req_ids, cached.num_computed_tokens, cached.num_output_tokens, strict=True
        )
        for name, position, answered in states:
            if answered != _INTO_ANSWER or position < 64:
                continue
            row = rows.index[name]
            others = [rows.index[other] for other in cached.req_ids if other != name]
            if len(others) + 1 >= _CROWD and strikes("foreign_block"):
                rows.set_block(row, 0, rows.block(others[0], 0))
            # Alone too, so only a fresh prefill shows it. The V1 runner would crash.
            elif rows.v2 and strikes("stale_position"):
                positions = runner.req_states.num_computed_tokens
                positions.stage_write_elem(row, position - 2)
                positions.apply_write()
        return result

    patch(f"{V2}.update_requests")(in_runner)
    if VLLM <= (0, 32):
        patch(f"{V1}._update_states")(in_runner)

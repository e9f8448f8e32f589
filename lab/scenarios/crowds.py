"""A large batch that shares a prefix, on the real scheduler, and faults that strike the prefix."""

import itertools
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from vllm.config import KVTransferConfig

from infersan.events import Finding
from infersan.events.reports import RankReport
from infersan.instrument.vllm.worker import relay
from lab import standin
from lab.connectors.store import Store
from lab.faults import patch
from lab.standin.oracle import VOCABULARY, answer
from lab.standin.setup import Group

Strike = Callable[["Crowd"], None]


@dataclass
class Tally:
    computed: int = 0  # tokens scheduled
    failed: int = 0
    wrong: int = 0  # requests that were sent a wrong token, where the model can tell
    pause: float = 0  # the longest that the scheduler waited at a gate, in seconds


class Crowd:
    """Each request has the prefix and eight tokens of its own."""

    def __init__(
        self,
        size: int,
        prefix: int,
        tokens: int,
        *,
        physical: bool = False,
        groups: tuple[Group, ...] = (Group(),),
        **setup: Any,
    ) -> None:
        own = size * (tokens // 16 + 4) + 4 * prefix // 16
        setup = {"blocks": 2 * own * len(groups), "max_length": prefix + tokens + 16, **setup}
        self.setup = standin.Setup(groups, max_sequences=size + 4, **setup)
        self.model = (standin.PhysicalModel if physical else standin.NullModel)(self.setup)
        self.engine = standin.Engine(self.setup, self)
        self.scheduler = self.engine.core.scheduler
        self.pool = self.scheduler.kv_cache_manager.block_pool
        self.prefix = [i * 7 % VOCABULARY for i in range(prefix)]
        self.prompts = {f"r{i}": [*self.prefix, *divmod(i, 100), *[1] * 6] for i in range(size)}
        self.tally = Tally()
        self.blames: Callable[[Any], list[Finding]] = lambda step: []  # as a worker's rules would
        self._tokens, self._physical = tokens, physical
        self._answers: dict[str, list[int]] = {name: [] for name in self.prompts}
        executor = self.engine.core.model_executor
        execute = executor.execute_model

        def with_findings(step: Any, **kwargs: Any) -> Any:
            done = execute(step, **kwargs)
            if findings := self.blames(step):
                executor._output.num_nans_in_logits = {relay.KEY: [RankReport(0, findings)]}
            return done

        executor.execute_model = with_findings
        link = self.scheduler._infersan.link
        gate = link.gate

        def timed(*args: Any) -> Any:
            began = time.monotonic()
            answer = gate(*args)
            self.tally.pause = max(self.tally.pause, time.monotonic() - began)
            return answer

        link.gate = timed

    def run(self, step: Any) -> list[list[int]]:
        self.tally.computed += step.total_num_scheduled_tokens
        return self.model.run(step)

    def serve(self, strikes: Mapping[int, Strike] | None = None) -> Tally:
        """Each strike comes once all requests have as many tokens as its key."""
        due = sorted((strikes or {}).items())
        for name, prompt in self.prompts.items():
            self.engine.add(self.engine.request(name, prompt, self._tokens, ignore_eos=True))
        while self.engine.busy:
            if due and min(map(len, self._answers.values())) >= due[0][0]:
                due.pop(0)[1](self)
            self.step()
        for name, got in self._answers.items() if self._physical else ():
            self.tally.wrong += got != answer(self.setup, self.prompts[name], len(got))
        return self.tally

    def step(self) -> None:
        for output in self.engine.step():
            self._answers.get(output.request_id, []).extend(output.new_token_ids)
            self.tally.failed += output.finished and output.finish_reason.name == "ERROR"

    def turn_over(self) -> Iterator[list[Any]]:
        """Endless steps in which a new request replaces each that ends. Yields their outputs."""
        numbers = itertools.count()
        while True:
            for _ in range(len(self.prompts) - len(self.scheduler.requests)):
                i = next(numbers)
                prompt = [*self.prefix, *divmod(i % 10_000, 100), *[1] * 6]
                self.engine.add(self.engine.request(f"r{i}", prompt, 1 + i % self._tokens))
            yield self.engine.step()

    def shared_block(self) -> Any:
        """The third block of the prefix, or the oldest that a window still holds."""
        request = self.scheduler.running[len(self.scheduler.running) // 2].request_id
        table = self.scheduler.kv_cache_manager.get_blocks(request).blocks[0]
        return [block for block in table if not block.is_null][2]


def freed(crowd: Crowd) -> None:
    """The block goes to the end of the free list, and is not handed out for a long time."""
    block = crowd.shared_block()
    block.ref_cnt = 1
    crowd.pool.free_blocks([block])


def overwritten(crowd: Crowd) -> None:
    """The block goes to the head of the free list, in a step that allocates."""
    grant = crowd.pool.get_new_blocks

    def once(*args: Any, **kwargs: Any) -> Any:
        crowd.pool.get_new_blocks = grant
        crowd.pool.evict_blocks({crowd.shared_block().block_id})
        freed(crowd)
        return grant(*args, **kwargs)

    crowd.pool.get_new_blocks = once


def not_finite(crowd: Crowd, times: int = 1) -> None:
    """A worker reports NaN logits for every row of the next steps."""

    def blames(step: Any) -> list[Finding]:
        nonlocal times
        if times <= 0 or not (rows := [*step.num_scheduled_tokens]):
            return []
        times -= 1
        return [Finding("device.finite", rows, "NaN", "", "", ranks=[0])]

    crowd.blames = blames


def stray_write(crowd: Crowd) -> None:
    """A worker reports that a row of the next step overwrote the block, which stays cached."""
    due = [crowd.shared_block().block_id]

    def blames(step: Any) -> list[Finding]:
        rows = [*step.num_scheduled_tokens][:1]
        return [Finding("step.inputs", rows, "stray", "", "", spoiled=[due.pop()])] if due else []

    crowd.blames = blames


def with_store() -> None:
    """Engines started from now on have a KV connector, whose store is empty."""

    @patch("lab.standin.config:vllm_config")
    def _(configure: Any, _: Any, args: Any, kwargs: Any) -> Any:
        config = configure(*args, **kwargs)
        config.kv_transfer_config = KVTransferConfig(
            kv_connector="EmptyStore", kv_connector_module_path=__name__, kv_role="kv_both"
        )
        config.scheduler_config.disable_hybrid_kv_cache_manager = True
        return config


class EmptyStore(Store):
    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, Any]:
        return False, None
